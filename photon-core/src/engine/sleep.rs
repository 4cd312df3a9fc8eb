//! What lets a program stay away from an idle engine: by sleeping, or by watching it from outside.

use super::idle::IdleSnapshot;
use super::parts::Engine;
use super::scheduler::{Flag, Queue};
use crate::Filter;
use crate::counters::Stat;

impl Engine {
    /// Prepares for the program's sleep. After it returns true, a neighbour's news wakes the shared
    /// port's sleeper, and the network's makes its port readable. False means that there is
    /// something to do: an event that `filter` takes, if there is a filter, or work for `progress`.
    pub fn arm(&mut self, filter: Option<Filter>) -> bool {
        let before = self.activity();
        self.progress();
        if self.activity() != before || self.cx.scheduler.is_raised(Flag::Closed) {
            return false;
        }
        self.stop_polling(false);
        self.datagrams.polling.prepare_for_sleep(&mut self.cx);
        self.cx.transport.doorbell().inspect(|doorbell| doorbell.sleep());
        let quiet = !self.cx.transport.is_rung()
            && self.arm_network()
            && self.activity() == before
            && !filter.is_some_and(|filter| self.has_event(filter));
        self.stats.add(Stat::Sleeps, quiet.into());
        quiet
    }

    /// Withdraws the request to be woken.
    pub fn disarm(&mut self) {
        self.cx.transport.doorbell().inspect(|doorbell| doorbell.rise());
    }

    /// Arms the network port alone. False means that it has to be polled first.
    pub fn arm_network(&mut self) -> bool {
        let port = self.cx.transport.net_mut().map(|net| net.port_mut());
        port.is_none_or(|port| port.descriptor().is_none() || port.arm())
    }

    /// Whether a peer that refused a post has room for it now. To `take` that news uses it up.
    #[inline(always)]
    pub fn has_room_again(&mut self, take: bool) -> bool {
        self.cx.scheduler.has(Queue::Refused) && self.find_room(take)
    }

    fn find_room(&mut self, take: bool) -> bool {
        let mut found = false;
        for _ in 0..self.cx.scheduler.queue(Queue::Refused).len() {
            let Some(rank) = self.cx.scheduler.pop(Queue::Refused) else { break };
            let room = self
                .peers
                .get_mut(rank)
                .is_none_or(|peer| peer.channel.gone().is_some() || peer.has_room_again(&self.cx));
            found |= room;
            if !(room && take) {
                self.cx.scheduler.push(Queue::Refused, rank);
            }
        }
        found
    }

    fn has_nothing_to_report(&self) -> bool {
        self.cx.scheduler.is_idle() && !self.cx.completions.has_events()
    }

    /// Publishes the engine's snapshot, if only a neighbour's write can give a probe something to do.
    /// From then on, [`review_idle`](Self::review_idle) must end every use of the engine.
    pub fn publish_idle(&mut self, snapshot: &IdleSnapshot) {
        self.review_idle(snapshot);
        let (cx, idle) = (&self.cx, self.has_nothing_to_report() && self.idle_since.is_none());
        let idle = idle && cx.transport.net().is_none() && !cx.scheduler.is_due();
        let Some(doorbell) = cx.transport.doorbell().filter(|_| idle) else { return };
        let links =
            cx.scheduler.polled().filter_map(|rank| Some(&self.peers.get(rank)?.channel.link));
        let rings = links.flat_map(|link| [&link.rings.ledger_in, &link.rings.control_in]);
        let words = rings.map(|ring| ring.silence()).chain([Some((doorbell.summary(), 0))]);
        self.idle_since = snapshot.publish(words).map(|()| cx.scheduler.clock());
    }

    /// Withdraws the snapshot, unless only posts that were finished on the spot have happened since.
    #[inline(always)]
    pub fn review_idle(&mut self, snapshot: &IdleSnapshot) {
        if let Some(then) = self.idle_since
            && !(then == self.cx.scheduler.clock() && self.has_nothing_to_report())
        {
            crate::sync::rarely();
            self.idle_since = None;
            snapshot.flip();
        }
    }
}
