//! What Photon's tests share: a simulated network, and the conformance suite of every backend.
//!
//! This crate is internal: its interface changes without notice.

use std::io::Write;

pub use stack::stack_used;

pub mod conformance;
pub mod headers;
pub mod scratch;
pub mod sim;
mod stack;

/// Says that the calling test is skipped for lack of `what`. The caller then returns.
///
/// # Panics
/// When the variable `CI` is set, because there every test must run.
#[track_caller]
pub fn missing(what: &str) {
    let ci = std::env::var_os("CI").is_some_and(|value| !value.is_empty());
    assert!(!ci, "this test needs {what}, and may not be skipped when CI is set");
    let thread = std::thread::current();
    let test = thread.name().unwrap_or("a test");
    // Unlike `eprintln!`, this is not captured, so it shows for a test that passes.
    let _ = writeln!(std::io::stderr(), "skipped: {test} needs {what}");
}
