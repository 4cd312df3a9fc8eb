//! Telling valgrind what it cannot see.

/// Has it count bytes as initialised that another process is about to write. Without valgrind it does nothing.
#[inline(always)]
pub fn mark_written(start: *const u8, len: usize) {
    /// `VG_USERREQ__MAKE_MEM_DEFINED_IF_ADDRESSABLE`.
    const MAKE_DEFINED: usize = 0x4d43_000b;
    let _request = [MAKE_DEFINED, start.addr(), len, 0, 0, 0];
    #[cfg(all(target_arch = "x86_64", not(miri)))]
    // SAFETY: the rotations add up to two whole turns, and the exchange is of a register with itself.
    // valgrind takes them for a client request, and answers in rdx.
    unsafe {
        std::arch::asm!(
            "rol rdi, 3", "rol rdi, 13", "rol rdi, 61", "rol rdi, 51", "xchg rbx, rbx",
            in("rax") _request.as_ptr(), inout("rdx") 0usize => _, options(nostack),
        );
    }
}
