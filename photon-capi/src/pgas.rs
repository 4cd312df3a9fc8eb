//! Ordering, waiting for a word, and the limit on all waits.

use std::ffi::c_int;
use std::sync::atomic::AtomicU64;

use api::internal::c::{self, error};

use crate::abi::{self, Descriptor, Out, rank, rank_or_any};
use crate::errors::guard;
use crate::library::{self, library};
use crate::memory::Held;

#[unsafe(no_mangle)]
extern "C" fn photon_fence(endpoint: c_int, proc: c_int) -> c_int {
    guard(|| library::endpoint(endpoint)?.shared.fence(rank(proc)))
}

#[unsafe(no_mangle)]
extern "C" fn photon_flush(endpoint: c_int, proc: c_int) -> c_int {
    guard(|| {
        let endpoint = &library::endpoint(endpoint)?.shared;
        rank_or_any(proc).map_or_else(|| endpoint.flush_all(), |peer| endpoint.flush(peer))
    })
}

#[unsafe(no_mangle)]
extern "C" fn photon_wait_until(
    endpoint: c_int,
    word: *mut u64,
    comparison: c_int,
    value: u64,
    timeout: i64,
    seen: Out<u64>,
) -> c_int {
    guard(|| {
        let endpoint = &library::endpoint(endpoint)?.shared;
        let holds = [u64::eq, u64::ne, u64::lt, u64::le, u64::gt, u64::ge];
        let holds = holds.get((comparison as usize).wrapping_sub(1)).ok_or_else(|| {
            error!(InvalidArgument, "cmp is {comparison}, which is not a PHOTON_CMP_")
        })?;
        let local = Descriptor { address: word as usize, ..Descriptor::default() };
        let _held = Held::new(library()?, &local, 8)?;
        if !word.is_aligned() {
            return Err(error!(InvalidArgument, "the word at {word:p} is not aligned to 8 bytes"));
        }
        // SAFETY: the word is aligned, and its memory is held.
        let word = unsafe { AtomicU64::from_ptr(word) };
        let condition = |now| {
            seen.set(now);
            holds(&now, &value)
        };
        c::wait_until(endpoint, word, condition, abi::timeout(timeout)).map(drop)
    })
}

#[unsafe(no_mangle)]
extern "C" fn photon_set_time_limit(endpoint: c_int, limit: i64) -> c_int {
    guard(|| library::endpoint(endpoint).map(|it| it.shared.set_time_limit(abi::timeout(limit))))
}
