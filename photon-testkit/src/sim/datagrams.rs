//! The simulated devices' datagrams, which are refused, lost and reordered at random.

use std::collections::BTreeMap;

use photon_core::backend::datagram::{
    DatagramPort, DatagramSupport, Destination, GroupId, MAX_GROUPS,
};
use photon_core::backend::{PortEvent, Refusal};
use photon_core::error;

use super::Network;
use super::state::{End, Health, State};

/// What the devices offer, and how well. The default is no datagrams.
#[derive(Clone, Copy, Debug, Default)]
pub struct Datagrams {
    /// What they say of themselves.
    pub support: DatagramSupport,
    /// One copy in this many is lost, at random; 0 for none.
    pub lose_one_in: u32,
}

impl Datagrams {
    /// Packets of up to `max_len` bytes.
    pub fn new(max_len: usize, multicast: bool, lose_one_in: u32) -> Self {
        Self { support: DatagramSupport { max_len, multicast, subnet: 0 }, lose_one_in }
    }
}

#[derive(Default)]
pub(super) struct Switch {
    pub offer: Datagrams,
    /// Each port's groups, and whether it has finished joining.
    groups: BTreeMap<(End, GroupId), bool>,
    pub lost: u64,
}

impl State {
    fn happens(&mut self, one_in: u32) -> bool {
        one_in > 0 && self.random.u32(..one_in) == 0
    }

    fn deliver(&mut self, from: End, to: End, bytes: &[u8]) {
        let is_up = |end: End| self.nodes[end.0].health == Health::Good;
        if !(is_up(from) && is_up(to)) || self.queues(to).closed {
            return;
        } else if self.happens(self.switch.offer.lose_one_in) {
            self.switch.lost += 1;
            return;
        }
        let waiting = self.queues(to).events.len();
        let place = self.random.usize(..=waiting);
        self.queues(to).events.insert(place, PortEvent::Datagram(bytes.to_vec()));
        self.queues(to).wake();
    }
}

pub(super) struct Side {
    pub network: Network,
    pub end: End,
}

impl DatagramPort for Side {
    fn send(&mut self, to: Destination, bytes: &[u8]) -> Result<(), Refusal> {
        let (state, (rank, index)) = (&mut *self.network.lock(), self.end);
        let (support, again) = (state.switch.offer.support, state.faults.again_one_in);
        state.require(
            rank,
            (1..=support.max_len).contains(&bytes.len()),
            "a datagram's size is wrong",
        );
        if state.happens(again) {
            return Err(Refusal::Again);
        }
        match to {
            Destination::Rank(peer) => {
                state.require(rank, peer != rank, "a datagram goes to its own rank");
                state.deliver(self.end, (peer, index), bytes);
            }
            Destination::Group(_) if state.happens(again) => {
                return Err(Refusal::Failed(error!(Transport, "a simulated fault of multicast")));
            }
            Destination::Group(group) => {
                state.require(rank, support.multicast, "a device without multicast is given one");
                let joined =
                    state.switch.groups.iter().filter(|(key, is_in)| key.1 == group && **is_in);
                let members: Vec<_> = joined.map(|(key, _)| key.0).collect();
                members.into_iter().for_each(|member| state.deliver(self.end, member, bytes));
            }
        }
        Ok(())
    }

    /// The first call only starts it.
    fn join(&mut self, group: GroupId) -> Result<(), Refusal> {
        let (state, key) = (&mut *self.network.lock(), (self.end, group));
        let before = state.switch.groups.get(&key).copied();
        state.switch.groups.insert(key, before.is_some());
        let count = state.switch.groups.keys().filter(|other| other.0 == self.end).count();
        let is_allowed = state.switch.offer.support.multicast && count <= MAX_GROUPS;
        state.require(self.end.0, is_allowed && before != Some(true), "a join is one too many");
        before.map(drop).ok_or(Refusal::Again)
    }

    fn leave(&mut self, group: GroupId) {
        let mut state = self.network.lock();
        let had = state.switch.groups.remove(&(self.end, group)).is_some();
        state.require(self.end.0, had, "a group is left that was not joined");
    }
}
