//! The cases. Every rank runs each as a function of its [`Rank`].
//!
//! To add a file, give it a list `CASES`, and name it in `ALL`.

mod accumulates;
#[cfg(feature = "tokio")]
mod asynchronous;
mod atomics;
mod checks;
mod collective_forms;
mod collectives;
mod counters;
mod datagrams;
mod departures;
mod faults;
mod flow;
mod get;
mod long_messages;
mod mapped;
mod messages;
mod one_sided;
mod overlap;
mod pgas;
mod probing;
mod put;
mod read_only;
mod receives;
mod recovery;
mod reductions;
mod shapes;
mod streams;
mod threads;
mod updates;

use super::rank::Rank;

pub const ALL: &[&[Case]] = &[
    put::CASES,
    get::CASES,
    atomics::CASES,
    updates::CASES,
    accumulates::CASES,
    probing::CASES,
    flow::CASES,
    one_sided::CASES,
    streams::CASES,
    messages::CASES,
    long_messages::CASES,
    receives::CASES,
    pgas::CASES,
    shapes::CASES,
    mapped::CASES,
    overlap::CASES,
    read_only::CASES,
    collectives::CASES,
    collective_forms::CASES,
    reductions::CASES,
    recovery::CASES,
    checks::CASES,
    threads::CASES,
    counters::CASES,
    datagrams::CASES,
    #[cfg(feature = "tokio")]
    asynchronous::CASES,
    faults::CASES,
    departures::CASES,
];

/// Lengths on both sides of every limit of a path: cells, inline writes, records, slices, staging
/// slots and bounce buffers.
const SIZES: [usize; 22] = [
    0, 1, 2, 3, 7, 8, 9, 24, 40, 63, 65, 257, 1000, 2048, 2049, 4096, 4097, 16_385, 32_768, 65_539,
    262_145, LARGEST,
];
const LARGEST: usize = 600_001;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Needs {
    Nothing,
    Simulator,
    /// A network, which then fails as [`Rank::faults`] says.
    FaultyNetwork,
    Gigabytes,
    /// The last rank dies, which ends the job.
    Victim,
}

pub struct Case {
    pub name: &'static str,
    pub run: fn(&mut Rank),
    pub both_memories: bool,
    /// Present if the case has an instance of Photon to itself.
    pub settings: Option<&'static [(&'static str, &'static str)]>,
    pub needs: Needs,
}

impl Case {
    const fn new(name: &'static str, run: fn(&mut Rank)) -> Self {
        Self { name, run, both_memories: true, settings: None, needs: Needs::Nothing }
    }

    /// The kind of memory does not matter.
    const fn once(self) -> Self {
        Self { both_memories: false, ..self }
    }

    /// It starts on a new instance with these settings, and may leave it in any state.
    const fn alone(self, settings: &'static [(&'static str, &'static str)]) -> Self {
        Self { settings: Some(settings), ..self }
    }

    const fn needs(self, needs: Needs) -> Self {
        Self { needs, ..self }
    }
}

/// A case that shares its instance with others, and runs on both kinds of memory.
macro_rules! case {
    ($function:ident) => {
        Case::new(concat!(module_path!(), "::", stringify!($function)), $function)
    };
}
use case;

/// What most files of cases use.
mod prelude {
    pub use std::time::Duration;

    pub use photon::{AtomicOp, ErrorKind, Event, Filter, Notify};

    pub use super::Case;
    pub(super) use super::case;
    pub use crate::conformance::rank::{Rank, assert_holds, assert_same, pattern};
}
