//! A stand-in for the `libugni.so.0` of an Aries NIC, which works between processes of one host.
//!
//! It shares no declaration with the backend. It refuses what uGNI refuses, loses events when a
//! queue overruns, reads sources late, reorders transfers, pushes back, and fails one transfer in
//! fifty in a way that may be repeated. A misuse that uGNI would not detect aborts the process.

mod api;
mod nic;
mod process;
mod queue;

use std::path::PathBuf;

/// The only protection tag that the stand-in accepts.
pub const PTAG: u8 = 42;

/// Where Cargo has put the shared library, for a test that depends on this crate.
pub fn path() -> PathBuf {
    let test = std::env::current_exe().expect("the path of the test");
    test.with_file_name("libugni_standin.so")
}

fn misuse(what: &str) -> ! {
    eprintln!("uGNI stand-in: {what}");
    std::process::abort()
}
