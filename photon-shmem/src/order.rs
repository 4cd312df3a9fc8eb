//! Fences and quiets.

use std::ffi::c_int;
use std::sync::atomic::Ordering::{Release, SeqCst};
use std::sync::atomic::fence as order_stores;

use crate::contexts::{self, Handle};
use crate::routine::Routine;
use crate::world::{self, World};

/// Completes all of this PE's operations. A later get is not served before an earlier put is visible.
#[inline(always)]
pub fn complete(world: &World, routine: Routine) {
    world.link.complete(routine);
    order_stores(SeqCst);
}

/// A later store to mapped memory could pass anything that the endpoint still has, so that is completed.
#[inline(never)]
pub fn fence(routine: Routine, ctx: Handle) {
    if contexts::is_valid(routine, ctx) {
        world::get(routine).link.complete(routine);
        order_stores(Release);
    }
}

#[inline(never)]
pub fn quiet(routine: Routine, ctx: Handle) {
    if contexts::is_valid(routine, ctx) {
        complete(world::get(routine), routine);
    }
}

/// # Safety
/// `pes` has `count` elements.
pub unsafe fn pe_quiet(routine: Routine, ctx: Handle, pes: *const c_int, count: usize) {
    for index in (0..count).take_while(|_| contexts::is_valid(routine, ctx)) {
        routine.require(pes, count);
        // SAFETY: the caller's.
        let (world, pe) = contexts::target(routine, ctx, unsafe { pes.add(index).read() });
        world.link.flush(routine, Some(pe));
    }
    order_stores(SeqCst);
}
