//! The six functions of `yardstick.h`, on Photon's public API. The variant is the backend's name.
//!
//! The driver is one thread, and calls `ys_open` first and `ys_close` last. That is the safety
//! condition of every function here.

#![expect(clippy::missing_safety_doc, reason = "it is stated once, above")]

use std::cell::UnsafeCell;
use std::ffi::{CStr, CString, c_char, c_int};
use std::fmt::Debug;
use std::mem::MaybeUninit;

use photon::{AtomicOp, Bootstrap, Config, Endpoint, Event, Notify, Photon, Region, RemoteRegion};

/// `struct ys_config`.
#[repr(C)]
pub struct YardstickConfig {
    variant: *const c_char,
    user_memory: bool,
    bytes: usize,
}

unsafe extern "C" {
    static ys_rank: c_int;
    safe fn ys_fork();
    fn ys_exchange(mine: *const u8, len: usize, theirs: *mut u8, capacity: usize) -> usize;
    safe fn ys_barrier(progress: Option<extern "C" fn()>);
    safe fn ys_malloc(bytes: usize) -> *mut u8;
    fn ys_die(format: *const c_char, ...) -> !;
}

struct Contestant {
    photon: Photon,
    endpoint: Endpoint,
    mine: Region,
    theirs: RemoteRegion,
    peer: usize,
}

struct Global(UnsafeCell<MaybeUninit<Contestant>>);

// SAFETY: the driver is one thread.
unsafe impl Sync for Global {}

static GLOBAL: Global = Global(UnsafeCell::new(MaybeUninit::uninit()));

#[inline(always)]
fn contestant() -> &'static mut Contestant {
    // SAFETY: `ys_open` has filled it, and each call of the driver takes it once.
    unsafe { (*GLOBAL.0.get()).assume_init_mut() }
}

#[cold]
#[inline(never)]
fn die(cause: impl Debug) -> ! {
    let text = CString::new(format!("{cause:?}")).unwrap_or_default();
    // SAFETY: the format takes one string.
    unsafe { ys_die(c"%s".as_ptr(), text.as_ptr()) }
}

#[inline(always)]
fn check<T>(result: photon::Result<T>) -> T {
    result.unwrap_or_else(|error| die(error))
}

/// Forks, connects, and returns the region.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ys_open(config: &YardstickConfig) -> *mut u8 {
    ys_fork();
    // SAFETY: the fork has set the rank, and the variant is a C string.
    let (rank, variant) = unsafe { (ys_rank as usize, CStr::from_ptr(config.variant)) };
    let peer = 1 - rank;
    let bootstrap = Bootstrap::custom(rank, 2, move |mine, all| {
        let len = mine.len();
        all[rank * len..][..len].copy_from_slice(mine);
        // SAFETY: both blocks have `len` bytes.
        unsafe { ys_exchange(mine.as_ptr(), len, all[peer * len..].as_mut_ptr(), len) };
        Ok(())
    });
    let settings = check(Config::from_env()).backend(&variant.to_string_lossy());
    let photon = check(Photon::init_with(settings, bootstrap));
    let mine = check(match config.user_memory {
        // SAFETY: the memory is never freed, and only reached through pointers.
        true => unsafe { photon.register(ys_malloc(config.bytes), config.bytes) },
        false => photon.alloc(config.bytes),
    });
    let (theirs, start) = (check(photon.exchange(&mine))[peer], mine.as_ptr());
    let endpoint = check(photon.endpoint(0));
    // SAFETY: nothing else refers to it yet.
    unsafe { (*GLOBAL.0.get()).write(Contestant { photon, endpoint, mine, theirs, peer }) };
    start
}

/// Posts a put with a remote id.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ys_put(local: usize, remote: usize, len: usize, id: u64) {
    let Contestant { endpoint, mine, theirs, peer, .. } = contestant();
    let from = check(mine.source(local..local + len));
    if let Err(error) =
        endpoint.put_with_completion(*peer, from, theirs.at(remote), Notify::remote(id))
    {
        put_again(error, local, remote, len, id);
    }
}

/// The driver's window is of messages, so longer ones can fill the ledger.
#[cold]
#[inline(never)]
fn put_again(mut error: photon::Error, local: usize, remote: usize, len: usize, id: u64) {
    let Contestant { endpoint, mine, theirs, peer, .. } = contestant();
    while error.is_busy() {
        if let Some(event) = check(endpoint.probe(photon::Filter::LOCAL)) {
            die(event);
        }
        let from = check(mine.source(local..local + len));
        match endpoint.put_with_completion(*peer, from, theirs.at(remote), Notify::remote(id)) {
            Ok(()) => return,
            Err(again) => error = again,
        }
    }
    die(error)
}

/// Probes once.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ys_poll(found: &mut u64) -> bool {
    match contestant().endpoint.probe_completion() {
        Ok(None) => false,
        Ok(Some(Event::Remote { id, id_bytes, .. })) => {
            *found = id;
            id_bytes.is_none()
        }
        other => die(other),
    }
}

/// A blocking get.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ys_get(local: usize, remote: usize, len: usize) {
    let Contestant { endpoint, mine, theirs, peer, .. } = contestant();
    check(endpoint.get(*peer, check(mine.destination(local..local + len)), theirs.at(remote)));
}

/// A blocking fetch-add.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ys_fetch_add(remote: usize, value: u64) -> u64 {
    let Contestant { endpoint, theirs, peer, .. } = contestant();
    check(endpoint.atomic(*peer, theirs.at(remote), AtomicOp::Add(value)))
}

/// Meets the peer, and finalizes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ys_close() {
    extern "C" fn progress() {
        check(contestant().endpoint.probe_completion());
    }
    ys_barrier(Some(progress));
    check(contestant().photon.finalize());
}
