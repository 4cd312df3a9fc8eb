//! The datagrams that wait for a probe, and the groups for which they are kept.

use std::collections::VecDeque;

use super::env::Env;
use super::scheduler::{Flag, Scheduler};
use crate::coverage::Path;
use crate::wire::datagram::{Addressee, Head, identity_on};
use crate::{Counters, Data, Event, MulticastAddress, Payload, Route};

#[derive(Default)]
pub struct Arrivals {
    /// At most `PHOTON_QUEUE_DEPTH`.
    queue: VecDeque<Event>,
    groups: Vec<MulticastAddress>,
    /// All that is counted of datagrams, which is for no peer.
    pub counters: Counters,
}

impl Arrivals {
    /// Takes in packets that have come by `route`. Those that are not for this endpoint are ignored.
    #[inline(never)]
    pub fn accept(
        &mut self,
        mut packets: &[u8],
        route: Route,
        env: &Env,
        scheduler: &mut Scheduler,
    ) {
        while let Some((head, bytes, rest)) = Head::parse(packets) {
            let sender = head.identity as u16 as usize;
            // A device may hand a multicast back to its sender, who has had it.
            if head.identity >> 16 == identity_on(route, env.registrar.identity) >> 16
                && head.endpoint == env.index
                && sender < env.layout.ranks
                && sender != env.rank
            {
                self.add((sender, head.to), bytes, env, scheduler);
            }
            packets = rest;
        }
    }

    /// Queues a datagram of `peer`, if it is for this rank and there is room.
    pub fn add(
        &mut self,
        (peer, to): (usize, Addressee),
        bytes: &[u8],
        env: &Env,
        scheduler: &mut Scheduler,
    ) {
        let group = match to {
            Addressee::Rank(rank) if rank == env.rank => None,
            Addressee::Group(group) if self.is_member(group) => Some(group),
            _ => return,
        };
        if self.queue.len() >= env.limits.queue_depth || self.queue.try_reserve(1).is_err() {
            Path::DatagramDropped.taken();
            self.counters.datagrams_dropped += 1;
            return;
        }
        self.counters.datagrams_received += 1;
        self.queue.push_back(Event::Datagram {
            peer,
            group,
            data: Payload(Data::from_slice(bytes)),
        });
        scheduler.set(Flag::Arrivals, true);
        scheduler.note_activity();
    }

    pub fn count_unsent(&mut self, count: usize) {
        self.counters.datagrams_unsent += count as u64;
    }

    pub fn has(&self, wanted: impl Fn(&Event) -> bool) -> bool {
        self.queue.iter().any(wanted)
    }

    /// The oldest that is `wanted`.
    pub fn take(
        &mut self,
        wanted: impl Fn(&Event) -> bool,
        scheduler: &mut Scheduler,
    ) -> Option<Event> {
        let event = self.queue.remove(self.queue.iter().position(wanted)?);
        scheduler.set(Flag::Arrivals, !self.queue.is_empty());
        event
    }

    pub fn is_member(&self, group: MulticastAddress) -> bool {
        self.groups.contains(&group)
    }

    pub fn groups(&self) -> usize {
        self.groups.len()
    }

    pub fn join(&mut self, group: MulticastAddress) {
        self.groups.push(group);
    }

    /// Also withdraws what has come for it.
    pub fn leave(&mut self, left: MulticastAddress, scheduler: &mut Scheduler) {
        self.groups.retain(|&group| group != left);
        self.queue.retain(
            |event| !matches!(*event, Event::Datagram { group, .. } if group == Some(left)),
        );
        scheduler.set(Flag::Arrivals, !self.queue.is_empty());
    }
}
