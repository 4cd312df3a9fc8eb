//! `loom`'s atomics, with one ordering that a model can weaken while it runs.

use std::cell::{Cell, RefCell};
use std::panic::Location;
use std::sync::atomic::Ordering::{self, Relaxed};

/// The place in the source at which an ordering is asked for.
pub type Site = &'static Location<'static>;

// All the threads of a model run on one thread of the system.
thread_local! {
    static WEAKENED: Cell<Option<Site>> = const { Cell::new(None) };
    static USED: RefCell<Vec<Site>> = const { RefCell::new(Vec::new()) };
}

/// Makes the access at `site` relaxed, or leaves the fence there out. `None` restores it.
pub fn weaken(site: Option<Site>) {
    WEAKENED.set(site);
}

/// The sites that have asked for more than `Relaxed` since the last call.
pub fn take_used() -> Vec<Site> {
    USED.take()
}

#[track_caller]
fn granted(ordering: Ordering) -> Ordering {
    let site = Location::caller();
    if ordering != Relaxed {
        USED.with_borrow_mut(|used| used.extend((!used.contains(&site)).then_some(site)));
    }
    if WEAKENED.get() == Some(site) { Relaxed } else { ordering }
}

/// A fence, unless it is the one that is weakened.
#[track_caller]
pub fn fence(ordering: Ordering) {
    if granted(ordering) != Relaxed {
        loom::sync::atomic::fence(ordering);
    }
}

/// As much of the standard library's type as the protocol uses.
#[derive(Default)]
pub struct AtomicU64(loom::sync::atomic::AtomicU64);

#[expect(missing_docs, reason = "they are the standard library's")]
impl AtomicU64 {
    #[track_caller]
    pub fn load(&self, ordering: Ordering) -> u64 {
        self.0.load(granted(ordering))
    }

    #[track_caller]
    pub fn store(&self, value: u64, ordering: Ordering) {
        self.0.store(value, granted(ordering));
    }

    #[track_caller]
    pub fn swap(&self, value: u64, ordering: Ordering) -> u64 {
        self.0.swap(value, granted(ordering))
    }

    #[track_caller]
    pub fn fetch_or(&self, value: u64, ordering: Ordering) -> u64 {
        self.0.fetch_or(value, granted(ordering))
    }
}
