//! The values of `PHOTON_*` variables.

use photon::Config;
use photon::internal::{all_settings, check_config};
use photon_core::{Error, ErrorKind};
use photon_sys::settings::{Kind, Settings, parse_size, parse_time, size_text};

use super::expand;

const WORDS: &str = "0|1|8|64|.5|0x|_|-|..|e9|18446744073709551615|K|KiB|T|ms|µs|min|h| |\"|'|\r|\u{a0}|\
                     yes|Off|auto|Verbs|–";

fn assert_names(error: &Error, name: &str) {
    assert!(error.kind() == ErrorKind::Setting && error.to_string().contains(name), "{error:?}");
}

pub fn settings(input: &[u8]) -> bool {
    let Some((&choice, input)) = input.split_first() else { return false };
    let words: Vec<_> = WORDS.split('|').map(str::as_bytes).collect();
    let text = String::from_utf8_lossy(&expand(input, &words)).into_owned();
    // What is read can be written, and is then read as the same.
    if let Some(size) = parse_size(&text) {
        assert_eq!(parse_size(&size_text(size)), Some(size), "{text:?}");
    }
    if let Some(time) = parse_time(&text) {
        assert!((1..=3_600_000_000).contains(&time.as_millis()), "{text:?}");
        check_config(&Config::new().timeout(time)).unwrap();
    }

    let mut ports = Settings::default();
    ports.set("PHOTON_FABRIC_PORTS", &text);
    match photon_backend_fabric::ports(&ports) {
        Ok(range) => assert!(range.is_none_or(|range| !range.is_empty() && !range.contains(&0))),
        Err(error) => assert_names(&error, "PHOTON_FABRIC_PORTS"),
    }

    let setting = all_settings().nth(usize::from(choice) % all_settings().count()).unwrap();
    let mut config = Config::new().set(setting.name, &text);
    let outcome = check_config(&config).inspect_err(|error| assert_names(error, setting.name));
    if let (Ok(()), Kind::Number(least, most)) = (&outcome, setting.kind) {
        let number = photon::internal::settings(&mut config).number(setting).unwrap();
        assert!(number.is_none_or(|number| (least..=most).contains(&number)), "{text:?}");
    }
    outcome.is_ok()
}
