//! What a rank is doing, and what it waits for.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use photon_core::PeerState;
use photon_core::engine;
use photon_core::host::Host;
use serde::{Deserialize, Serialize};

use crate::endpoint_state::EndpointState;
use crate::system::System;

/// How many entries of each list are given.
const MOST: usize = 500;
/// For how many milliseconds it is watched whether the program probes.
const WATCH_MS: usize = 20;

/// One rank of one job. The fields' names are those of `photon status --json`.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Status {
    /// Its rank.
    pub rank: usize,
    /// The number of ranks.
    pub size: usize,
    /// The job's backend.
    pub backend: String,
    /// The calls that its threads wait in.
    pub blocked: Vec<BlockedCall>,
    /// If there are none, the endpoints that it probes.
    pub probing: Vec<usize>,
    /// What is unfinished.
    pub open: Vec<Open>,
    /// The peers that have died.
    pub lost: Vec<usize>,
    /// The peers that have finalized.
    pub left: Vec<usize>,
    /// How many entries these lists leave out.
    pub omitted: usize,
}

/// A call that waits.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct BlockedCall {
    /// Which one.
    pub call: String,
    /// The endpoint that it is on.
    pub endpoint: Option<usize>,
    /// The peer that it names.
    pub peer: Option<usize>,
    /// For how long it has waited.
    pub seconds: f64,
}

/// Unfinished work of one kind, with one peer, that waits for the same thing.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Open {
    /// The endpoint that it is on.
    pub endpoint: usize,
    /// Its kind.
    pub what: String,
    /// The peer, if it has one.
    pub peer: Option<usize>,
    /// How many there are.
    pub count: usize,
    /// Their lengths in all, where those are known.
    pub bytes: usize,
    /// The id of one of them.
    pub id: Option<u64>,
    /// What they wait for.
    pub awaits: String,
}

impl Open {
    pub(crate) fn new(endpoint: usize, open: engine::Open) -> Self {
        let engine::Open { what, peer, count, bytes, id, awaits } = open;
        Self { endpoint, what: what.into(), peer, count, bytes, id, awaits: awaits.into() }
    }
}

impl Status {
    /// Fills in the lists. It is for the progress thread, and may take a moment.
    pub(crate) fn observe(mut self, states: &[Arc<EndpointState>], system: &System) -> Self {
        for (call, since) in system.blocked.list() {
            let (endpoint, peer, seconds) =
                (call.endpoint, call.peer, system.now().saturating_sub(since).as_secs_f64());
            self.blocked.push(BlockedCall { call: call.name.into(), endpoint, peer, seconds });
        }
        if self.blocked.is_empty() {
            states.iter().for_each(|state| state.probed.store(false, Relaxed));
            for _ in 0..WATCH_MS {
                std::thread::sleep(Duration::from_millis(1));
            }
            self.probing =
                (0..states.len()).filter(|&index| states[index].probed.load(Relaxed)).collect();
        }
        for (index, state) in states.iter().enumerate() {
            let mut locked = state.lock.lock_unbiased();
            self.open.extend(
                locked.engine.open_operations().into_iter().map(|open| Open::new(index, open)),
            );
            for &peer in locked.engine.contacted() {
                match locked.engine.peer_state(peer) {
                    Ok(PeerState::Lost) => self.lost.push(peer),
                    Ok(PeerState::Left) => self.left.push(peer),
                    _ => {}
                }
            }
            state.wake_if_changed(&mut locked);
        }
        for ranks in [&mut self.lost, &mut self.left] {
            ranks.sort_unstable();
            ranks.dedup();
        }
        self.omitted = cut(&mut self.blocked)
            + cut(&mut self.open)
            + cut(&mut self.lost)
            + cut(&mut self.left);
        self
    }
}

fn cut<T>(list: &mut Vec<T>) -> usize {
    list.drain(MOST.min(list.len())..).count()
}

/// Writes `before`, the value and `after`, if there is a value.
fn optional(
    f: &mut fmt::Formatter<'_>,
    before: &str,
    value: Option<impl fmt::Display>,
    after: &str,
) -> fmt::Result {
    value.map_or(Ok(()), |value| write!(f, "{before}{value}{after}"))
}

fn listed(numbers: &[usize]) -> Option<String> {
    (!numbers.is_empty())
        .then(|| numbers.iter().map(usize::to_string).collect::<Vec<_>>().join(", "))
}

impl fmt::Display for Open {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        optional(f, "", Some(self.count).filter(|&count| count > 1), " x ")?;
        f.write_str(&self.what)?;
        optional(f, " with rank ", self.peer, "")?;
        optional(f, ", ", Some(self.bytes).filter(|&bytes| bytes > 0), " bytes")?;
        optional(f, ", id ", self.id, "")?;
        write!(f, ": waits for {}", self.awaits)
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "rank {} of {}, on {}", self.rank, self.size, self.backend)?;
        for BlockedCall { call, endpoint, peer, seconds } in &self.blocked {
            write!(f, "\n  blocked for {seconds:.1} s in {call}")?;
            optional(f, " with rank ", *peer, "")?;
            optional(f, ", on endpoint ", *endpoint, "")?;
        }
        optional(f, "\n  probing endpoint ", listed(&self.probing), "")?;
        if self.blocked.is_empty() && self.probing.is_empty() {
            f.write_str("\n  neither blocked in Photon nor probing")?;
        }
        self.open
            .iter()
            .try_for_each(|open| write!(f, "\n  endpoint {}: {open}", open.endpoint))?;
        optional(f, "\n  lost: rank ", listed(&self.lost), "")?;
        optional(f, "\n  finalized: rank ", listed(&self.left), "")?;
        optional(f, "\n  and ", Some(self.omitted).filter(|&count| count > 0), " more")
    }
}
