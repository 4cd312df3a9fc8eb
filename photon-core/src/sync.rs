//! Atomics that `loom` can stand in for, and the cheap half of an asymmetric fence.

#[cfg(loom)]
pub mod weakening;

use std::sync::atomic::Ordering::SeqCst;
#[cfg(not(loom))]
pub use std::sync::atomic::{AtomicU64, compiler_fence, fence};

// The heavy fence makes a compiler fence as good as a real one, which is how it is modelled.
#[cfg(loom)]
pub use self::weakening::{AtomicU64, fence, fence as compiler_fence};

/// The frequent side of a store-load fence whose rare side is [`crate::host::Host::heavy_fence`].
#[derive(Clone, Copy, Debug)]
pub struct LightFence {
    /// Whether the rare side interrupts every other CPU, which leaves this side nothing to do.
    pub asymmetric: bool,
}

impl LightFence {
    /// Orders earlier stores before later loads, as seen by a thread that runs the heavy fence.
    #[inline(always)]
    pub fn run(self) {
        if self.asymmetric {
            compiler_fence(SeqCst);
        } else {
            rarely();
            fence(SeqCst);
        }
    }
}

/// Tells the compiler that this branch is seldom taken.
#[cold]
#[inline(always)]
pub fn rarely() {}

/// Asks for a cache line that is about to be read. Any address is harmless.
#[inline(always)]
pub(crate) fn prefetch(_address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults, and SSE is part of x86-64.
    unsafe {
        std::arch::x86_64::_mm_prefetch(_address.cast(), std::arch::x86_64::_MM_HINT_T0);
    }
}

/// Whether [`prefetch_write`] gains nothing for a line that another CPU has read from this one. Each
/// such line then costs a stream's writer a whole trip. That is so on AMD's Zen 4.
#[inline(always)]
pub(crate) fn shared_lines_stall() -> bool {
    // Only AMD has the first, and from Zen 4 on the second.
    #[cfg(target_arch = "x86_64")]
    return is_x86_feature_detected!("sse4a") && is_x86_feature_detected!("avx512f");
    #[cfg(not(target_arch = "x86_64"))]
    false
}

/// Asks for a cache line that is about to be written. Any address is harmless.
#[inline(always)]
pub(crate) fn prefetch_write(_address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults, and CPUs without this one take it for a no-op.
    unsafe {
        std::arch::asm!("prefetchw [{}]", in(reg) _address, options(nostack, readonly, preserves_flags));
    }
}
