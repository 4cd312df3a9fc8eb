//! Datagrams on their way out, and looking for those that come in.
//!
//! Nothing here lasts for a peer: what waits for one is in an outbox whose size does not depend on the job's.

mod carriage;
mod membership;
mod outbox;
mod polling;
mod stalls;

use std::collections::VecDeque;
use std::time::Duration;

use self::carriage::{Outcome, carry};
use self::membership::{Membership, id_of};
use self::outbox::{Outbox, Parcel};
use self::polling::Polling;
use self::stalls::Stalls;
use super::context::Context;
use super::peer::Peers;
use super::scheduler::Flag;
use crate::Route;
use crate::backend::datagram::Destination;
use crate::coverage::Path;
use crate::memory::Span;
use crate::wire::datagram::{Addressee, Head, identity_on, sign};

/// How many ranks a fan-out reaches in one call, and how many of the outbox's lanes one round tries.
const BATCH: usize = 32;
/// For how long finalize goes on sending.
const LAST_CALL: Duration = Duration::from_secs(1);

/// A multicast that goes to each other rank in turn, since only a member knows that it is one.
struct FanOut {
    packet: Vec<u8>,
    /// How many have had it. It starts at the next rank, so that senders do not all start at the same.
    reached: usize,
}

#[derive(Default)]
pub struct Datagrams {
    pub polling: Polling,
    pub membership: Membership,
    outbox: Outbox,
    stalls: Stalls,
    /// At most `PHOTON_QUEUE_DEPTH`.
    fan_outs: VecDeque<FanOut>,
    /// Room for the packet that is being sent.
    packet: Vec<u8>,
    /// When a rank that finalizes gives up what is left.
    last_call: Option<Duration>,
}

impl Datagrams {
    /// Sends what has been checked, or keeps it for later, or counts it as unsent.
    pub fn send(&mut self, to: Addressee, bytes: Span<'_>, peers: &mut Peers, cx: &mut Context) {
        let (mut packet, rank) = (std::mem::take(&mut self.packet), cx.env.rank);
        packet.clear();
        Head { identity: cx.env.registrar.identity, endpoint: cx.env.index, to }
            .write(bytes, &mut packet);
        cx.arrivals.counters.datagrams += 1;
        self.stalls.begin_call();
        let own_copy = &packet[packet.len() - bytes.len..];
        cx.arrivals.add((rank, to), own_copy, &cx.env, &mut cx.scheduler);
        match to {
            Addressee::Rank(peer) if peer == rank => {}
            Addressee::Rank(peer) => self.dispatch(Destination::Rank(peer), &mut packet, peers, cx),
            Addressee::Group(group) if cx.transport.datagrams().multicast => {
                self.dispatch(Destination::Group(id_of(group, &cx.env)), &mut packet, peers, cx)
            }
            Addressee::Group(_) => self.start_fan_out(packet.clone(), cx),
        }
        self.packet = packet;
        self.fan_out(peers, cx);
        if self.has_unsent() {
            cx.scheduler.set(Flag::Datagrams, true);
            cx.scheduler.want_progress_thread();
        }
    }

    fn dispatch(
        &mut self,
        to: Destination,
        packet: &mut [u8],
        peers: &mut Peers,
        cx: &mut Context,
    ) {
        let route = if let Destination::Rank(rank) = to {
            cx.transport.route(rank)
        } else {
            Route::Network
        };
        sign(packet, identity_on(route, cx.env.registrar.identity));
        if self.outbox.has_lane(to) || self.try_to_send(to, (packet, 1), peers, cx).is_none() {
            Path::DatagramKept.taken();
            let is_kept = self.outbox.push(to, packet, carriage::longest_parcel(to, cx), &cx.env);
            cx.arrivals.count_unsent((!is_kept).into());
        }
    }

    /// Gives nothing if so many packets have to wait.
    fn try_to_send(
        &mut self,
        to: Destination,
        (packets, count): (&[u8], usize),
        peers: &mut Peers,
        cx: &mut Context,
    ) -> Option<()> {
        match (self.carry_timed(to, packets, peers, cx), to) {
            (Outcome::Sent(None), _) => {}
            (Outcome::Sent(Some(route)), _) => self.polling.note_use(route, cx),
            (Outcome::Again, _) => return None,
            (Outcome::Failed, Destination::Group(_)) => self.start_fan_out(packets.to_vec(), cx),
            (Outcome::Failed, _) => cx.arrivals.count_unsent(count),
        }
        Some(())
    }

    fn carry_timed(
        &mut self,
        to: Destination,
        packets: &[u8],
        peers: &mut Peers,
        cx: &mut Context,
    ) -> Outcome {
        let rank = match to {
            Destination::Rank(rank) if cx.transport.route(rank) == Route::Network => rank,
            _ => return carry(to, packets, peers, cx),
        };
        let start = cx.env.host.now();
        if self.stalls.is_paused(rank, start) {
            return Outcome::Failed;
        }
        let outcome = carry(to, packets, peers, cx);
        self.stalls.note(rank, [start, cx.env.host.now()], matches!(outcome, Outcome::Failed));
        outcome
    }

    fn start_fan_out(&mut self, packet: Vec<u8>, cx: &mut Context) {
        if self.fan_outs.len() < cx.env.limits.queue_depth {
            self.fan_outs.push_back(FanOut { packet, reached: 0 });
        } else {
            cx.arrivals.count_unsent(cx.env.layout.ranks - 1);
        }
    }

    /// Takes the oldest fan-outs a batch further. They pause while the outbox is full.
    fn fan_out(&mut self, peers: &mut Peers, cx: &mut Context) {
        let (ranks, mut budget) = (cx.env.layout.ranks, BATCH);
        while let Some(mut oldest) = self.fan_outs.pop_front() {
            while oldest.reached < ranks - 1 {
                if budget == 0 || self.stalls.has_stalled() || self.outbox.is_full(&cx.env) {
                    return self.fan_outs.push_front(oldest);
                }
                Path::FanOut.taken();
                (oldest.reached, budget) = (oldest.reached + 1, budget - 1);
                let to = Destination::Rank((cx.env.rank + oldest.reached) % ranks);
                self.dispatch(to, &mut oldest.packet, peers, cx);
                cx.scheduler.note_activity();
            }
        }
    }

    pub fn has_unsent(&self) -> bool {
        !self.outbox.is_empty() || !self.fan_outs.is_empty()
    }

    /// The work of a round, while [`Flag::Datagrams`] is raised.
    #[inline(never)]
    pub fn advance(&mut self, peers: &mut Peers, cx: &mut Context) {
        let now = cx.env.host.now();
        self.stalls.begin_call();
        self.polling.poll(now, cx);
        if cx.scheduler.is_raised(Flag::Closed) {
            let patience = LAST_CALL.min(cx.env.limits.timeout / 2);
            if now >= *self.last_call.get_or_insert(now + patience) {
                self.give_up(cx);
            }
        }
        for _ in 0..self.outbox.lanes().min(BATCH) {
            self.outbox.next_due(now).inspect(|&to| self.empty_lane(to, now, peers, cx));
        }
        self.fan_out(peers, cx);
        cx.scheduler.set(Flag::Datagrams, self.has_unsent() || self.polling.is_on());
    }

    fn empty_lane(&mut self, to: Destination, now: Duration, peers: &mut Peers, cx: &mut Context) {
        for _ in 0..BATCH {
            if self.stalls.has_stalled() {
                return;
            }
            let Some(Parcel { packets, count }) = self.outbox.take_first(to) else { return };
            if self.try_to_send(to, (&packets, count), peers, cx).is_none() {
                let expired = self.outbox.put_back(to, Parcel { packets, count }, now, &cx.env);
                return cx.arrivals.count_unsent(expired);
            }
            self.outbox.confirm(to, count, now);
            cx.scheduler.note_activity();
        }
    }

    /// Counts all that waits as unsent.
    pub fn give_up(&mut self, cx: &mut Context) {
        let unreached = |fan_out: FanOut| cx.env.layout.ranks - 1 - fan_out.reached;
        let unsent = self.outbox.clear() + self.fan_outs.drain(..).map(unreached).sum::<usize>();
        cx.arrivals.count_unsent(unsent);
    }
}
