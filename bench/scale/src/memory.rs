//! This process's memory.

use std::io::{BufRead, BufReader};

/// The sum of a field, in KiB, over the mappings whose name is `wanted`. Unlike the figures in
/// `/proc/self/status`, it is exact.
fn sum(field: &str, wanted: fn(&str) -> bool) -> f64 {
    let (mut total, mut counts) = (0.0, false);
    for line in BufReader::new(std::fs::File::open("/proc/self/smaps").expect("/proc")).lines() {
        let line = line.expect("a line of /proc");
        match line.split_whitespace().collect::<Vec<_>>()[..] {
            [name, size, "kB"] if counts && name == field => {
                total += size.parse::<f64>().expect("a size");
            }
            [range, _, _, _, _, ref name @ ..] if !range.ends_with(':') => {
                counts = wanted(name.first().unwrap_or(&""));
            }
            _ => {}
        }
    }
    total
}

fn is_data(name: &str) -> bool {
    !name.starts_with('/') || name.starts_with("/memfd:")
}

/// The KiB that are resident, code and shared pages included.
pub fn resident() -> f64 {
    sum("Rss:", |_| true)
}

/// The resident KiB without code, which comes in whenever a path first runs.
pub fn data() -> f64 {
    sum("Rss:", is_data)
}

/// The same, with each page divided among the processes that map it.
pub fn proportional_data() -> f64 {
    sum("Pss:", is_data)
}

/// Has the C library give back the memory that is free.
pub fn trim() {
    // SAFETY: it has no preconditions.
    unsafe { libc::malloc_trim(0) };
}

/// The bytes that have been allocated and not freed.
pub fn heap() -> f64 {
    // SAFETY: it has no preconditions.
    let counts = unsafe { libc::mallinfo2() };
    (counts.uordblks + counts.hblkhd) as f64
}
