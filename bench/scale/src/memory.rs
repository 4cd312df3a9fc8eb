//! This process's memory.

/// A sum over all mappings, in KiB. Unlike the figures in `/proc/self/status`, it is exact.
fn rollup(field: &str) -> f64 {
    let text = std::fs::read_to_string("/proc/self/smaps_rollup").expect("Linux 4.14 or later");
    let rest = text.lines().find_map(|line| line.strip_prefix(field));
    rest.and_then(|rest| rest.split_whitespace().next()?.parse().ok()).expect(field)
}

/// The KiB that are resident, code and shared pages included.
pub fn resident() -> f64 {
    rollup("Rss:")
}

/// The same, with each page divided among the processes that map it.
pub fn proportional() -> f64 {
    rollup("Pss:")
}

/// The bytes that have been allocated and not freed.
pub fn heap() -> f64 {
    // SAFETY: it has no preconditions.
    let counts = unsafe { libc::mallinfo2() };
    (counts.uordblks + counts.hblkhd) as f64
}
