//! The exported functions.

#![allow(non_snake_case, unused_variables, unused_unsafe, dead_code, clippy::all)]
#![allow(clippy::undocumented_unsafe_blocks, reason = "each passes its C caller's promise on")]

use std::ffi::{c_char, c_int};

use crate::arithmetic::{self, ComplexDouble, ComplexFloat, LongDouble};
use crate::collectives::{self, Extent};
use crate::routine::Routine;
use crate::{
    atomics, contexts, ending, heap, locks, order, setup, splits, teams, transfers, waits, world,
};

/// Exports a function of `arithmetic.c`, which Rust's shared libraries would otherwise hide.
macro_rules! jump {
    ($name:ident => $target:ident) => {
        #[unsafe(naked)]
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name() {
            unsafe extern "C" {
                fn $target();
            }
            #[cfg(target_arch = "x86_64")]
            std::arch::naked_asm!("jmp {}", sym $target);
            #[cfg(target_arch = "aarch64")]
            std::arch::naked_asm!("b {}", sym $target);
        }
    };
}

#[unsafe(no_mangle)]
unsafe extern "C" fn photon_shmem_put_long_double(
    routine: Routine,
    ctx: contexts::Handle,
    dest: *mut LongDouble,
    source: *const LongDouble,
    pe: c_int,
) {
    unsafe { transfers::put::<_, false>(routine, ctx, dest, source, 1, pe) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn photon_shmem_get_long_double(
    routine: Routine,
    ctx: contexts::Handle,
    dest: *mut LongDouble,
    source: *const LongDouble,
    pe: c_int,
) {
    unsafe { transfers::get::<_, false>(routine, ctx, dest, source, 1, pe) }
}

include!(concat!(env!("OUT_DIR"), "/entries.rs"));
