//! `PHOTON_*` settings, read as people type them.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::ops::RangeInclusive;
use std::time::Duration;

use photon_core::{Error, Result, error};

/// The description of one variable.
#[derive(Clone, Copy, Debug)]
pub struct Setting {
    /// Its full name, such as `PHOTON_TIMEOUT`.
    pub name: &'static str,
    /// The text that stands in when it is unset; empty if Photon then chooses for itself.
    pub default: &'static str,
    /// What it accepts.
    pub kind: Kind,
    /// One line on what it does.
    pub help: &'static str,
}

impl Setting {
    /// Reads `value` for the attribute `name`, which changes this number in a running job.
    pub fn read_attribute(self, name: &'static str, value: &str) -> Result<u64> {
        let (setting, mut given) = (Self { name, default: "", ..self }, Settings::default());
        given.set(name, value);
        given.number(&setting)?.ok_or_else(|| wrong(&setting, value, "a number"))
    }
}

/// The values that a [`Setting`] accepts.
#[derive(Clone, Copy, Debug)]
pub enum Kind {
    /// Any text.
    Text,
    /// One of these words, in any case.
    Choice(&'static [&'static str]),
    /// A count or a size within these bounds: `64`, `0x40`, `64K`, `64 KiB`.
    Number(u64, u64),
    /// A positive time: `30`, `30s`, `500ms`, `1.5 min`.
    Time,
    /// `yes` or `no`, and their usual synonyms.
    Switch,
}

/// The variables that were given a value, and hints that a backend is free to ignore.
#[derive(Clone, Debug, Default)]
pub struct Settings {
    values: BTreeMap<String, String>,
    hints: BTreeMap<String, String>,
}

impl Settings {
    /// Sets a variable. Spaces and a pair of quotes around the value are dropped, and an empty
    /// value unsets it.
    pub fn set(&mut self, name: &str, value: &str) {
        store(&mut self.values, name, value);
    }

    /// Suggests a value that is to be used only if the variable is unset and the value works.
    pub fn set_hint(&mut self, name: &str, value: &str) {
        store(&mut self.hints, name, value);
    }

    /// The suggestion for `setting`, if there is one.
    pub fn hint(&self, setting: &Setting) -> Option<&str> {
        self.hints.get(setting.name).map(String::as_str)
    }

    /// The variables that are set, with their values.
    pub fn given(&self) -> impl Iterator<Item = (&str, &str)> {
        self.values.iter().map(|(name, value)| (name.as_str(), value.as_str()))
    }

    /// The value, or else the default; `None` if there is neither.
    pub fn text(&self, setting: &Setting) -> Option<&str> {
        let value = self.values.get(setting.name).map_or(setting.default, String::as_str);
        (!value.is_empty()).then_some(value)
    }

    /// Fails if the value is not one that `setting` accepts.
    pub fn check(&self, setting: &Setting) -> Result<()> {
        match setting.kind {
            Kind::Text => Ok(()),
            Kind::Choice(_) => self.choice(setting).map(drop),
            Kind::Number(..) => self.number(setting).map(drop),
            Kind::Time => self.time(setting).map(drop),
            Kind::Switch => self.switch(setting).map(drop),
        }
    }

    /// The value of a [`Kind::Choice`], as the setting spells it.
    pub fn choice(&self, setting: &Setting) -> Result<Option<&'static str>> {
        let choices = if let Kind::Choice(choices) = setting.kind { choices } else { &[] };
        let find = |text: &str| choices.iter().copied().find(|c| c.eq_ignore_ascii_case(text));
        self.read(setting, find, format_args!("one of {}", choices.join(", ")))
    }

    /// The value of a [`Kind::Number`].
    pub fn number(&self, setting: &Setting) -> Result<Option<u64>> {
        let range: RangeInclusive<u64> = match setting.kind {
            Kind::Number(least, most) => least..=most,
            _ => 0..=u64::MAX,
        };
        let (least, most) = (range.start(), range.end());
        let parse = |text: &str| parse_size(text).filter(|number| range.contains(number));
        self.read(setting, parse, format_args!("a number from {least} to {most} (1K is 1024)"))
    }

    /// The same, for a setting that has a default.
    pub fn count(&self, setting: &Setting) -> Result<u64> {
        self.number(setting).map(Option::unwrap_or_default)
    }

    /// The value of a [`Kind::Time`].
    pub fn time(&self, setting: &Setting) -> Result<Option<Duration>> {
        self.read(setting, parse_time, "a time from 1ms to 1000h, such as 30s, 500ms or 2min")
    }

    /// The value of a [`Kind::Switch`].
    pub fn switch(&self, setting: &Setting) -> Result<Option<bool>> {
        self.read(setting, parse_switch, "yes or no")
    }

    fn read<T>(
        &self,
        setting: &Setting,
        parse: impl Fn(&str) -> Option<T>,
        wanted: impl Display,
    ) -> Result<Option<T>> {
        let read = |text| parse(text).ok_or_else(|| wrong(setting, text, &wanted));
        self.text(setting).map(read).transpose()
    }
}

/// The error for a value that `setting` does not accept; `wanted` says what it does.
pub fn wrong(setting: &Setting, value: &str, wanted: impl Display) -> Error {
    error!(Setting, "{} is \"{value}\", but must be {wanted}", setting.name)
}

fn store(map: &mut BTreeMap<String, String>, name: &str, value: &str) {
    let value = value.trim();
    let unquoted = ['"', '\''].iter().find_map(|&q| value.strip_prefix(q)?.strip_suffix(q));
    match unquoted.unwrap_or(value).trim() {
        "" => map.remove(name),
        value => map.insert(name.to_owned(), value.to_owned()),
    };
}

/// Splits `1.5 KiB` into `1.5` and `kib`.
fn split_unit(text: &str) -> (String, String) {
    let text = text.trim();
    let end = text.find(|c: char| !c.is_ascii_digit() && c != '.' && c != '_');
    let (number, unit) = text.split_at(end.unwrap_or(text.len()));
    (number.replace('_', ""), unit.trim().to_ascii_lowercase())
}

/// Reads a count or a size. `K`, `KB` and `KiB` all mean 1024, as they do for memory.
pub fn parse_size(text: &str) -> Option<u64> {
    if let Some(digits) = text.trim().to_ascii_lowercase().strip_prefix("0x") {
        return u64::from_str_radix(digits, 16).ok();
    }
    let (number, unit) = split_unit(text);
    let scale: u64 = match unit.as_str() {
        "" | "b" | "byte" | "bytes" => 1,
        "k" | "kb" | "ki" | "kib" => 1 << 10,
        "m" | "mb" | "mi" | "mib" => 1 << 20,
        "g" | "gb" | "gi" | "gib" => 1 << 30,
        "t" | "tb" | "ti" | "tib" => 1 << 40,
        _ => return None,
    };
    if let Ok(whole) = number.parse::<u64>() {
        return whole.checked_mul(scale);
    }
    // A fraction needs a unit: a bare `1.024` may be somebody's thousand.
    let size = number.parse::<f64>().ok()? * scale as f64;
    (scale > 1 && size.fract() == 0.0 && size < u64::MAX as f64).then_some(size as u64)
}

/// Reads a time from a millisecond to 1000 hours. A bare number is seconds.
pub fn parse_time(text: &str) -> Option<Duration> {
    let (number, unit) = split_unit(text);
    let scale = match unit.as_str() {
        "us" | "µs" | "usec" => 1e-6,
        "ms" | "msec" | "millisecond" | "milliseconds" => 1e-3,
        "" | "s" | "sec" | "secs" | "second" | "seconds" => 1.0,
        "m" | "min" | "mins" | "minute" | "minutes" => 60.0,
        "h" | "hr" | "hour" | "hours" => 3600.0,
        _ => return None,
    };
    let seconds = number.parse::<f64>().ok()? * scale;
    (1e-3..=3.6e6).contains(&seconds).then(|| Duration::from_secs_f64(seconds))
}

/// Reads `yes` or `no`.
fn parse_switch(text: &str) -> Option<bool> {
    match text.trim().to_ascii_lowercase().as_str() {
        "1" | "y" | "yes" | "true" | "on" => Some(true),
        "0" | "n" | "no" | "false" | "off" => Some(false),
        _ => None,
    }
}

/// Writes a size as an error message would: `256 MiB`, `1000 bytes`.
pub fn size_text(bytes: u64) -> String {
    let units = [(40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")];
    match units.iter().find(|(shift, _)| bytes > 0 && bytes.trailing_zeros() >= *shift) {
        Some((shift, unit)) => format!("{} {unit}", bytes >> shift),
        None => format!("{bytes} bytes"),
    }
}

/// The end of an error that the locked-memory limit, of `limit` bytes, may have caused.
pub fn lock_limit_text(limit: u64) -> String {
    format!("the locked-memory limit is {}. Raise it with `ulimit -l unlimited`", size_text(limit))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn given(kind: Kind, value: &str) -> (Settings, Setting) {
        let mut settings = Settings::default();
        settings.set("PHOTON_X", value);
        (settings, Setting { name: "PHOTON_X", default: "", kind, help: "" })
    }

    #[test]
    fn sizes_are_read_as_people_type_them() {
        for text in ["65536", " 64K", "64k", "64KiB", "64 kB\r", "0x10000", "65_536", "0.0625M"] {
            assert_eq!(parse_size(text), Some(65536), "{text:?}");
        }
        for text in ["", "K", "-1", "1.5", "1.024", "1,024", "64Q", "99999999999T", "1e3", "0.3K"] {
            assert_eq!(parse_size(text), None, "{text:?}");
        }
    }

    #[test]
    fn times_are_read_as_people_type_them() {
        for text in ["90", "90s", "90 Seconds", "1.5min", "90000ms"] {
            assert_eq!(parse_time(text), Some(Duration::from_secs(90)), "{text:?}");
        }
        for text in ["0", "-1", "soon", "1,5s", "inf", "99999999h"] {
            assert_eq!(parse_time(text), None, "{text:?}");
        }
    }

    #[test]
    fn a_choice_ignores_case_spaces_and_quotes() {
        let (settings, setting) = given(Kind::Choice(&["shm", "verbs"]), " \"Verbs\" ");
        assert_eq!(settings.choice(&setting), Ok(Some("verbs")));
    }

    #[test]
    fn an_empty_value_is_unset() {
        let (settings, setting) = given(Kind::Switch, "  ");
        assert_eq!(settings.switch(&setting), Ok(None));
        assert_eq!(settings.switch(&Setting { default: "yes", ..setting }), Ok(Some(true)));
    }

    #[test]
    fn a_wrong_value_is_named_with_the_choices() {
        let (settings, setting) = given(Kind::Choice(&["shm", "verbs"]), "tcp");
        let text = settings.check(&setting).unwrap_err().to_string();
        assert_eq!(text, "PHOTON_X is \"tcp\", but must be one of shm, verbs");
        let (settings, setting) = given(Kind::Number(1, 8), "9");
        assert!(settings.check(&setting).unwrap_err().to_string().contains("from 1 to 8"));
    }
}
