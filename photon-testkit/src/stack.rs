//! Measuring how much stack a call takes.

/// How far below this function's frame `call` writes to the stack.
#[inline(never)]
pub fn stack_used(call: &mut dyn FnMut()) -> usize {
    const PAINT: u64 = 0x5a17_c0de_5a17_c0de;
    const WORDS: usize = 32 << 10;
    /// Left to this function's own frame and calls.
    const MARGIN: usize = 128;
    let marker = 0u64;
    let top = std::hint::black_box(&raw const marker).expose_provenance();
    let word = |depth: usize| std::ptr::with_exposed_provenance_mut::<u64>(top - 8 * depth);
    for depth in MARGIN..WORDS {
        // SAFETY: the thread's stack is longer than this, and nothing lives in its unused part.
        unsafe { word(depth).write_volatile(PAINT) };
    }
    call();
    // SAFETY: as above.
    8 * (MARGIN..WORDS).rfind(|&depth| unsafe { word(depth).read_volatile() } != PAINT).unwrap_or(0)
}
