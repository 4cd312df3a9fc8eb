//! Sizes, times and figures as people read and write them.

use std::time::Duration;

use photon_sys::settings::{parse_time, size_text};

pub(crate) fn time(text: &str) -> Result<Duration, &'static str> {
    parse_time(text).ok_or("a time is at least 1ms, and is written like 500ms or 2s")
}

pub(crate) fn size_label(bytes: usize) -> String {
    size_text(bytes as u64).replace("bytes", "B")
}

pub(crate) fn time_label(seconds: f64) -> String {
    let units = [(1.0, "s"), (1e-3, "ms"), (1e-6, "µs")];
    let (unit, name) = units.into_iter().find(|&(unit, _)| seconds >= unit).unwrap_or((1e-9, "ns"));
    format!("{} {name}", figure(seconds / unit))
}

/// At least three significant digits.
pub(crate) fn figure(value: f64) -> String {
    let decimals = (2.0 - value.log10().floor()).clamp(0.0, 6.0);
    format!("{value:.*}", decimals as usize)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn figures_keep_three_digits_at_any_scale() {
        let figures = [0.001234, 1.234, 12.34, 123.4, 12345.6].map(figure);
        assert_eq!(figures, ["0.00123", "1.23", "12.3", "123", "12346"]);
        assert_eq!([2.5e-7, 0.01234, 3.0].map(time_label), ["250 ns", "12.3 ms", "3.00 s"]);
    }
}
