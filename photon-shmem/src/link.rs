//! The endpoint, through which goes whatever is not mapped, and what it has yet to complete.
//!
//! All contexts share it, so a quiet on one completes the others' operations too.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Mutex, MutexGuard, PoisonError};

use photon::{Destination, Event, Filter, Notify, Photon, Region, Result, SharedEndpoint};

use crate::copying::Blocks;
use crate::routine::Routine;

/// The room for gets that are left open, and whose destinations are not registered.
pub const STAGING: usize = 256 << 10;

pub struct Link {
    /// Whether anything was ever posted.
    is_used: AtomicBool,
    pub endpoint: SharedEndpoint,
    pub staging: Region,
    /// The gets that lie in the staging region, one after the other.
    landings: Mutex<Vec<Landing>>,
    has_landings: AtomicBool,
    /// The atomics whose results have yet to be stored, and a lock that is held from an event to that store.
    fetches: AtomicUsize,
    probing: Mutex<()>,
}

struct Landing {
    offset: usize,
    to: usize,
    /// Their source is packed.
    blocks: Blocks,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Link {
    pub fn new(routine: Routine, photon: &Photon) -> Self {
        let (is_used, landings, has_landings, fetches, probing) = Default::default();
        let (endpoint, staging) = (
            routine.expect(photon.endpoint(0)).into_shared(0),
            routine.expect(photon.alloc(STAGING)),
        );
        Self { is_used, endpoint, staging, landings, has_landings, fetches, probing }
    }

    /// Makes a call that a quiet has to complete, and makes it again while there is no room.
    #[inline(always)]
    pub fn post(&self, routine: Routine, mut call: impl FnMut(&SharedEndpoint) -> Result<()>) {
        if !self.is_used.load(Relaxed) {
            self.is_used.store(true, Relaxed);
        }
        loop {
            match call(&self.endpoint) {
                Err(error) if error.is_busy() => self.progress(routine),
                result => return routine.expect(result),
            }
        }
    }

    /// Posts an atomic whose result is stored by the next quiet.
    ///
    /// # Safety
    /// `result` may be written until then, and `T` has 4 or 8 bytes.
    pub unsafe fn fetch<T>(
        &self,
        routine: Routine,
        result: *mut T,
        call: impl Fn(&SharedEndpoint, Notify<'_>) -> Result<()>,
    ) {
        let id = (result as u64) << 1 | u64::from(size_of::<T>() == 8);
        self.fetches.fetch_add(1, Relaxed);
        self.post(routine, |endpoint| call(endpoint, Notify::local(id)));
    }

    /// Posts a get into the staging region. The next quiet moves its blocks to `to`.
    ///
    /// # Safety
    /// They may be written there until then, and are no more than [`STAGING`] bytes.
    pub unsafe fn stage(
        &self,
        routine: Routine,
        to: *mut u8,
        blocks: Blocks,
        call: impl Fn(&SharedEndpoint, Destination<'_>) -> Result<()>,
    ) {
        let mut landings = lock(&self.landings);
        let mut offset = landings
            .last()
            .map_or(0, |last| (last.offset + last.blocks.bytes()).next_multiple_of(8));
        if offset + blocks.bytes() > STAGING {
            self.land(routine, &mut landings);
            offset = 0;
        }
        self.post(routine, |endpoint| {
            call(endpoint, self.staging.destination(offset..offset + blocks.bytes())?)
        });
        landings.push(Landing {
            offset,
            to: to as usize,
            blocks: Blocks { from: blocks.len as isize, ..blocks },
        });
        self.has_landings.store(true, Relaxed);
    }

    fn land(&self, routine: Routine, landings: &mut Vec<Landing>) {
        routine.expect(self.endpoint.flush_all());
        for Landing { offset, to, blocks } in landings.drain(..) {
            // SAFETY: the get has ended, and `stage` was promised the destination.
            unsafe { blocks.copy(self.staging.as_ptr().add(offset), to as *mut u8) };
        }
    }

    /// Serves peers, and takes the events that there are.
    #[inline(never)]
    pub fn progress(&self, routine: Routine) {
        let _probing = lock(&self.probing);
        while let Some(event) = routine.expect(self.endpoint.probe(Filter::ANY)) {
            match event {
                Event::Local { id, value, .. } => {
                    // SAFETY: only `fetch` gives local ids, and it was promised the place.
                    unsafe {
                        match id & 1 {
                            1 => ((id >> 1) as *mut u64).write_unaligned(value),
                            _ => ((id >> 1) as *mut u32).write_unaligned(value as u32),
                        }
                    }
                    self.fetches.fetch_sub(1, Release);
                }
                Event::Failed { error, .. } | Event::PeerLost { error, .. } => {
                    routine.expect(Err(error))
                }
                _ => {}
            }
        }
    }

    /// Completes all that was posted.
    #[inline(always)]
    pub fn complete(&self, routine: Routine) {
        if self.is_used.load(Relaxed) {
            self.flush(routine, None);
        }
    }

    /// Completes what was posted to `pe`, or with `None` to all.
    #[inline(never)]
    pub fn flush(&self, routine: Routine, pe: Option<usize>) {
        if self.has_landings.load(Acquire) {
            let mut landings = lock(&self.landings);
            self.land(routine, &mut landings);
            self.has_landings.store(false, Release);
        } else {
            routine
                .expect(pe.map_or_else(|| self.endpoint.flush_all(), |pe| self.endpoint.flush(pe)));
        }
        if self.fetches.load(Acquire) > 0 {
            self.progress(routine);
        }
    }
}
