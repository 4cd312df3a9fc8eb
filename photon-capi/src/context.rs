//! Contexts: the places where jobs run, and which of them each thread's calls go to.

use std::cell::Cell;
use std::ffi::c_int;
use std::ptr::null_mut;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};
use std::sync::{Mutex, OnceLock};

use api::internal::c::error;
use api::{Error, Result};
use photon_sys::lock;

use crate::abi::Out;
use crate::errors::guard;
use crate::library::Library;
use crate::registry::Registry;

const SLOTS: usize = 256;
const DEFAULT: usize = 0;

/// A slot, which one context after another uses.
pub struct Context {
    /// A number that is never used twice, and that modulo [`SLOTS`] is the slot; or 0.
    handle: AtomicUsize,
    library: AtomicPtr<Library>,
    /// It is made by the slot's first init, and stays.
    pub registry: OnceLock<&'static Mutex<Registry>>,
}

static CONTEXTS: [Context; SLOTS] = [const {
    Context {
        handle: AtomicUsize::new(0),
        library: AtomicPtr::new(null_mut()),
        registry: OnceLock::new(),
    }
}; SLOTS];
/// How many have been created. Its lock also orders the changes to the statics below.
static CREATED: Mutex<usize> = Mutex::new(0);
static HAS_CREATED: AtomicBool = AtomicBool::new(false);
static HAS_FREED_MEMORY: AtomicBool = AtomicBool::new(false);
static SOLE: AtomicPtr<Library> = AtomicPtr::new(null_mut());
static PLAIN: AtomicPtr<Library> = AtomicPtr::new(null_mut());

thread_local! {
    static CURRENT: Cell<usize> = const { Cell::new(DEFAULT) };
}

#[inline(always)]
fn follow(pointer: &AtomicPtr<Library>) -> Option<&'static Library> {
    // SAFETY: only finalize frees it, and no other call in its context runs beside that.
    // Acquire: pairs with the stores in `replace` and `publish`.
    unsafe { pointer.load(Acquire).as_ref() }
}

/// The default context's job, for as long as the process has made no other context. This spares a call
/// the look at its thread's, which in a shared library takes another call.
#[inline(always)]
pub fn sole() -> Option<&'static Library> {
    follow(&SOLE)
}

/// The same, but only until `photon_free` has unmapped something that a descriptor may still name.
#[inline(always)]
pub fn plain() -> Option<&'static Library> {
    follow(&PLAIN)
}

/// The job of the calling thread's context.
#[inline(always)]
pub fn running() -> Option<&'static Library> {
    sole().or_else(of_thread)
}

// Never inlined: a callback may move the caller's stack to another thread.
#[inline(never)]
fn of_thread() -> Option<&'static Library> {
    find(current_handle())?.library()
}

#[inline(always)]
fn current_handle() -> usize {
    if HAS_CREATED.load(Relaxed) { CURRENT.get() } else { DEFAULT }
}

#[inline(always)]
fn find(handle: usize) -> Option<&'static Context> {
    Some(&CONTEXTS[handle % SLOTS]).filter(|context| context.handle.load(Acquire) == handle)
}

#[inline(never)]
pub fn current() -> Result<&'static Context> {
    find(current_handle()).ok_or_else(|| {
        error!(InvalidArgument, "this thread's context was freed: call photon_context_switch")
    })
}

pub fn all() -> impl Iterator<Item = &'static Context> {
    CONTEXTS.iter()
}

/// Makes a change, and has [`sole`] and [`plain`] follow it.
fn publish<T>(change: impl FnOnce(&mut usize) -> T) -> T {
    let mut created = lock(&CREATED);
    let result = change(&mut created);
    let sole = if *created == 0 { CONTEXTS[DEFAULT].library.load(Acquire) } else { null_mut() };
    HAS_CREATED.store(*created > 0, Relaxed);
    SOLE.store(sole, Release);
    PLAIN.store(if has_freed_memory() { null_mut() } else { sole }, Release);
    result
}

pub fn has_freed_memory() -> bool {
    HAS_FREED_MEMORY.load(Relaxed)
}

pub fn note_freed_memory() {
    if !has_freed_memory() {
        publish(|_| HAS_FREED_MEMORY.store(true, Relaxed));
    }
}

impl Context {
    #[inline(always)]
    pub fn library(&self) -> Option<&'static Library> {
        follow(&self.library)
    }

    /// Starts or ends its job, and gives the one that it had.
    ///
    /// # Safety
    /// No other call runs in this context.
    pub unsafe fn replace(&self, new: Option<Box<Library>>) -> Option<Box<Library>> {
        let old = publish(|_| self.library.swap(new.map_or(null_mut(), Box::into_raw), AcqRel));
        // SAFETY: it came from a box, and the caller says that nobody uses it.
        (!old.is_null()).then(|| unsafe { Box::from_raw(old) })
    }
}

fn unknown(handle: usize) -> Error {
    error!(InvalidArgument, "there is no context {handle:#x}: it was freed, or never existed")
}

#[unsafe(no_mangle)]
extern "C" fn photon_context_create(context: Out<usize>) -> c_int {
    guard(|| {
        // A caller who ignores a failure must not end up in the default context.
        context.set(SLOTS);
        context.require("context")?;
        let made = publish(|created| {
            let slot = (1..SLOTS).find(|&slot| CONTEXTS[slot].handle.load(Relaxed) == 0)?;
            *created += 1;
            CONTEXTS[slot].handle.store(*created * SLOTS + slot, Release);
            Some(*created * SLOTS + slot)
        });
        made.map(|handle| context.set(handle)).ok_or_else(|| {
            error!(Exhausted, "a process creates at most {} contexts at once", SLOTS - 1)
        })
    })
}

#[unsafe(no_mangle)]
extern "C" fn photon_context_switch(context: usize, previous: Out<usize>) -> c_int {
    guard(|| {
        previous.set(current_handle());
        find(context).map(|_| CURRENT.set(context)).ok_or_else(|| unknown(context))
    })
}

#[unsafe(no_mangle)]
extern "C" fn photon_context_free(context: usize) -> c_int {
    guard(|| {
        if context == DEFAULT {
            return Err(error!(InvalidArgument, "the default context cannot be freed"));
        }
        publish(|_| {
            let found = find(context).ok_or_else(|| unknown(context))?;
            if found.library().is_some() {
                return Err(error!(
                    InvalidArgument,
                    "the context has a job: call photon_finalize in it first"
                ));
            }
            found.handle.store(0, Release);
            Ok(())
        })
    })
}
