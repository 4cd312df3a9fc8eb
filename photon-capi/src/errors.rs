//! Turning errors and panics into result codes, and what each thread remembers of its last one.

use std::cell::RefCell;
use std::ffi::{c_char, c_int};
use std::fmt;
use std::io::Write;
use std::panic::{AssertUnwindSafe, catch_unwind};

use api::internal::c::{error, rarely};
use api::{Error, ErrorKind, Result};

use crate::abi::{Cid, ERROR, ERROR_NOINIT, ERROR_RESOURCE, OK, Out};
use crate::ids::{Id, IdBytes};

const TEXT: usize = 1024;

/// It has no destructor, since registering one would call `malloc`.
struct Last {
    text: [u8; TEXT],
    cause: c_int,
    peer: Option<usize>,
    id: Option<Cid>,
    id_bytes: IdBytes,
}

thread_local! {
    static LAST: RefCell<Last> = const {
        RefCell::new(Last { text: [0; TEXT], cause: 0, peer: None, id: None, id_bytes: IdBytes::EMPTY })
    };
}

/// The value of `photon_cause`.
pub fn cause(kind: ErrorKind) -> c_int {
    match kind {
        ErrorKind::Busy => 1,
        ErrorKind::InvalidArgument => 2,
        ErrorKind::OutOfBounds => 3,
        ErrorKind::InvalidKey => 4,
        ErrorKind::Setting => 5,
        ErrorKind::Bootstrap => 6,
        ErrorKind::Unavailable => 7,
        ErrorKind::Exhausted => 8,
        ErrorKind::PeerLost => 9,
        ErrorKind::PeerLeft => 10,
        ErrorKind::Finalized => 11,
        ErrorKind::Timeout => 12,
        ErrorKind::Revoked => 14,
        ErrorKind::Deadlock => 15,
        _ => 13,
    }
}

/// Remembers a failure without allocating, and gives its result code.
// Never inlined: a callback may move the caller's stack to another thread.
#[inline(never)]
pub fn note(kind: ErrorKind, peer: Option<usize>, text: fmt::Arguments<'_>) -> c_int {
    LAST.with_borrow_mut(|last| {
        let mut room = &mut last.text[..TEXT - 1];
        // A longer text is cut short.
        let _ = room.write_fmt(text);
        let len = TEXT - 1 - room.len();
        (last.text[len], last.cause, last.peer, last.id) = (0, cause(kind), peer, None);
    });
    match kind {
        ErrorKind::Finalized => ERROR_NOINIT,
        ErrorKind::Busy => ERROR_RESOURCE,
        _ => ERROR,
    }
}

#[cold]
pub fn report(error: &Error) -> c_int {
    note(error.kind(), error.peer(), format_args!("{error}"))
}

/// Reports an operation that failed after it was accepted.
#[cold]
#[inline(never)]
pub fn report_operation(error: &Error, peer: Option<usize>, id: Option<Id<'_>>) -> c_int {
    note(error.kind(), peer, format_args!("{error}"));
    LAST.with_borrow_mut(|last| last.id = id.map(|id| id.copy_into(&mut last.id_bytes)));
    ERROR
}

/// Runs a call that chooses its own result code. No panic gets past it.
#[inline(always)]
pub fn guard_code(call: impl FnOnce() -> Result<c_int>) -> c_int {
    let coded = AssertUnwindSafe(
        #[inline(always)]
        || call().unwrap_or_else(|error| report(&error)),
    );
    catch_unwind(coded).unwrap_or_else(panicked)
}

#[inline(always)]
pub fn guard(call: impl FnOnce() -> Result<()>) -> c_int {
    guard_code(
        #[inline(always)]
        || call().map(|()| OK),
    )
}

/// As [`guard_code`], for a call that may leave its work to another function.
#[inline(always)]
pub fn attempt(call: impl FnOnce() -> Option<c_int>) -> Option<c_int> {
    let code =
        catch_unwind(AssertUnwindSafe(call)).unwrap_or_else(|payload| Some(panicked(payload)));
    code.or_else(|| (rarely(), None).1)
}

#[cold]
fn panicked(payload: Box<dyn std::any::Any + Send>) -> c_int {
    let text = payload.downcast_ref::<String>().map(String::as_str);
    let text = text.or(payload.downcast_ref::<&str>().copied()).unwrap_or("no message");
    report(&error!(Transport, "an internal error of Photon: {text}"))
}

#[unsafe(no_mangle)]
extern "C" fn photon_last_error() -> *const c_char {
    LAST.with_borrow(|last| last.text.as_ptr().cast())
}

#[unsafe(no_mangle)]
extern "C" fn photon_last_failure(peer: Out<c_int>, has_id: Out<c_int>, id: Out<Cid>) -> c_int {
    LAST.with_borrow(|last| {
        peer.set(last.peer.map_or(-1, |peer| peer as c_int));
        has_id.set(last.id.is_some().into());
        id.set(last.id.unwrap_or_default());
        last.cause
    })
}

#[cfg(test)]
mod tests {
    use std::ffi::CStr;

    use super::*;

    fn last_error() -> String {
        // SAFETY: the text is always terminated.
        unsafe { CStr::from_ptr(photon_last_error()) }.to_string_lossy().into()
    }

    #[test]
    fn a_panic_becomes_an_error_with_its_message() {
        assert_eq!(guard(|| panic!("out of {}", std::hint::black_box("luck"))), ERROR);
        assert!(last_error().ends_with("out of luck"));
    }

    #[test]
    fn a_long_text_is_cut_short_and_stays_on_its_thread() {
        report(&error!(Setting, "{}", "x".repeat(5000)));
        assert_eq!(last_error().len(), TEXT - 1);
        assert_eq!(std::thread::spawn(last_error).join().unwrap(), "");
    }
}
