//! The promises that every backend keeps, written once, on the public API.
//!
//! A backend joins with a line in one of its test files:
//!
//! ```text
//! photon_testkit::conformance!(shm, Target::processes("shm"));
//! ```
//!
//! A job runs many cases, and most of them share one instance of Photon. `CONFORMANCE_CASE` picks
//! cases by a part of their name, and `CONFORMANCE_TIMES` prints how long each takes. To add cases,
//! see `cases/mod.rs`.

mod cases;
mod faulty;
mod job;
mod line;
mod orders;
mod rank;
mod target;
pub mod trials;

use std::fmt;

use self::cases::{Case, Needs};
pub use self::target::Target;

/// Set in a process that is a rank.
const CHILD: &str = "CONFORMANCE_RANK";
/// How many failures are collected before the suite gives up.
const MAX_FAILURES: usize = 4;

/// Defines the module `$name` with the tests `two_ranks` and `four_ranks`, which run the suite.
///
/// `$target` is a [`Target`](crate::conformance::Target), or an `Option` of one that is `None` after
/// a call of [`missing`](crate::missing). The ranks do not evaluate it. Attributes before the name
/// go on both tests.
#[macro_export]
macro_rules! conformance {
    ($(#[$attribute:meta])* $name:ident, $target:expr) => {
        mod $name {
            use super::*;

            $crate::conformance!(@test $(#[$attribute])* two_ranks, 2, $target);
            $crate::conformance!(@test $(#[$attribute])* four_ranks, 4, $target);
        }
    };
    (@test $(#[$attribute:meta])* $test:ident, $ranks:literal, $target:expr) => {
        #[test]
        $(#[$attribute])*
        fn $test() {
            let path = concat!(module_path!(), "::", stringify!($test));
            $crate::conformance::run(path, $ranks, || $target.into());
        }
    };
}

/// A case, on one kind of memory.
#[derive(Clone, Copy)]
struct Run {
    case: &'static Case,
    /// Whether regions are the caller's own memory, and not from `alloc`.
    own_memory: bool,
}

impl fmt::Display for Run {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = self.case.name.split_once("cases::").map_or(self.case.name, |name| name.1);
        write!(f, "{name}/{}", if self.own_memory { "own" } else { "alloc" })
    }
}

/// Every run. Those that share an instance come first, and those that end a job last.
fn runs() -> Vec<Run> {
    let kinds = |case: &'static Case| {
        let kinds = [false, true].into_iter().take(if case.both_memories { 2 } else { 1 });
        kinds.map(move |own_memory| Run { case, own_memory })
    };
    let mut runs: Vec<_> = cases::ALL.iter().copied().flatten().flat_map(kinds).collect();
    runs.sort_by_key(|run| (run.case.needs == Needs::Victim, run.case.settings.is_some()));
    runs
}

fn is_wanted(run: &Run, target: &Target) -> bool {
    let (name, part) = (run.to_string(), std::env::var("CONFORMANCE_CASE").unwrap_or_default());
    let has_proxy = target.environment.iter().any(|(name, _)| name == "PHOTON_PROXY");
    let possible = match run.case.needs {
        Needs::Nothing | Needs::Victim => true,
        // Those cases open the device themselves.
        Needs::FaultyNetwork => !target.is_shared_memory() && !has_proxy,
        Needs::Simulator => target.simulated.is_some(),
        Needs::Gigabytes => target.huge,
    };
    let listed = target.only.is_empty() || target.only.iter().any(|part| name.contains(part));
    possible && listed && name.contains(&part)
}

/// Runs the suite on `size` ranks, from the test whose full path, crate included, is `test`.
///
/// # Panics
/// If a case fails.
pub fn run(test: &str, size: usize, target: impl FnOnce() -> Option<Target>) {
    if std::env::var_os(CHILD).is_some() {
        return orders::obey_parent();
    }
    let Some(mut target) = target() else { return };
    // The transfer is the same between any two ranks.
    target.huge &= size == 2;
    let (test, runs) = (test.split_once("::").map_or(test, |path| path.1), runs());
    let mut plan: Vec<_> = (0..runs.len()).filter(|&i| is_wanted(&runs[i], &target)).collect();
    let mut failures = Vec::new();
    while !plan.is_empty() && failures.len() < MAX_FAILURES {
        let fatal = plan.iter().position(|&index| runs[index].case.needs == Needs::Victim);
        let part = &plan[..fatal.map_or(plan.len(), |position| position + 1)];
        let last = match job::run(&target, test, size, part) {
            Ok(()) => part[part.len() - 1],
            Err(job::Failure { run: Some(run), message }) => {
                failures.push(format!("{}: {message}", runs[run]));
                run
            }
            Err(failure) => panic!("the job does not start: {}", failure.message),
        };
        plan.retain(|&index| index > last);
    }
    assert!(failures.is_empty(), "with {size} ranks, these fail:\n{}", failures.join("\n"));
}
