//! Ranks behind a proxy, over TCP. A client has a network namespace of its own, with no interface.

mod daemon;
mod jobs;
mod suites;
#[expect(dead_code, reason = "the other tests of the command use the rest")]
#[path = "../command/support.rs"]
mod support;
