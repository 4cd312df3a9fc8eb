//! The specification's environment variables.

use photon::Photon;

const HEAP: usize = 1 << 30;
/// The default where a device pins the whole heap at once.
const PINNED_HEAP: usize = 128 << 20;

pub const HELP: &str = "\
SHMEM_VERSION         if set, print the library's version at init
SHMEM_INFO            if set, print this list at init
SHMEM_DEBUG           if set, each PE prints how it reaches the others
SHMEM_SYMMETRIC_SIZE  the bytes of each PE's symmetric heap, such as 20m, 3.1M or .5g
Each may start with SMA_ instead. `photon info` lists the PHOTON_ variables, which apply too.
";

/// The full name and the value of `SHMEM_NAME`, or else of its deprecated form.
pub fn variable(name: &str) -> Option<(String, String)> {
    ["SHMEM_", "SMA_"].into_iter().find_map(|prefix| {
        let name = format!("{prefix}{name}");
        let value = std::env::var_os(&name)?.to_string_lossy().trim().to_owned();
        Some((name, value))
    })
}

/// Whether registering memory commits it.
pub fn pins_memory(photon: &Photon) -> bool {
    let is_tcp =
        |provider: &str| provider.split(';').any(|part| ["tcp", "net", "sockets"].contains(&part));
    let over_tcp =
        || photon.attributes().iter().any(|it| it.name == "provider" && is_tcp(&it.value));
    photon.backend() != "shm" && !over_tcp()
}

pub fn heap_size(is_pinned: bool) -> Result<usize, String> {
    match variable("SYMMETRIC_SIZE").filter(|(_, value)| !value.is_empty()) {
        None => Ok(if is_pinned { PINNED_HEAP } else { HEAP }),
        Some((name, value)) => parse_size(&value).ok_or_else(|| {
            format!("{name} is {value:?}, but must be a size such as 20m, 3.1M or .5g")
        }),
    }
}

/// A number and a scale. Whatever follows the scale is ignored.
fn parse_size(text: &str) -> Option<usize> {
    let (number, rest) =
        text.split_at(text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len()));
    let scale = rest
        .trim_start()
        .chars()
        .next()
        .map_or(Some(0), |letter| "bkmgt".find(letter.to_ascii_lowercase()))?;
    let bytes = (number.parse::<f64>().ok()? * 1024f64.powi(scale as i32)).ceil();
    (bytes < 2f64.powi(60)).then_some(bytes as usize)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_read_as_people_type_them() {
        let right = [
            ("20m", 20 << 20),
            ("3.1M", 3_250_586),
            (".5g", 1 << 29),
            ("20kk", 20 << 10),
            ("2 GiB", 2 << 30),
            ("4096", 4096),
        ];
        right
            .into_iter()
            .for_each(|(text, bytes)| assert_eq!(parse_size(text), Some(bytes), "{text}"));
        ["-1m", "m", "1x", "1.2.3k", "1e9", "9999999999t"]
            .into_iter()
            .for_each(|text| assert_eq!(parse_size(text), None, "{text}"));
    }
}
