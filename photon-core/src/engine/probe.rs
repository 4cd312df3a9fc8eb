//! Taking events, and the results of requests.

use super::completions::{Output, Peeked, Request};
use super::control::{ALL, LOOKS, serve, take_answer};
use super::parts::Engine;
use super::scheduler::{Flag, Queue};
use crate::coverage::Path;
use crate::host::Mark;
use crate::{Event, Filter, Result};

impl Engine {
    /// The next event that `filter` takes, after a bounded amount of work.
    #[inline(always)]
    pub fn probe(&mut self, filter: Filter) -> Result<Option<Event>> {
        if self.is_traced {
            return self.probe_traced(filter);
        }
        self.probe_inline(filter).or_else(
            #[inline(always)]
            || self.probe_everywhere(filter),
        )
    }

    #[cold]
    #[inline(never)]
    fn probe_traced(&mut self, filter: Filter) -> Result<Option<Event>> {
        let found = self.probe_inline(filter).or_else(|| self.probe_everywhere(filter))?;
        let Some(event) = &found else { return Ok(None) };
        let number = |id: &u64, bytes: &Option<_>| bytes.is_none().then_some(*id);
        let (name, bytes, ids) = match event {
            Event::Local { id, id_bytes, len, .. } => {
                ("local id", Some(*len), [number(id, id_bytes), None])
            }
            Event::Remote { id, id_bytes, len, .. } => {
                ("remote id", Some(*len), [None, number(id, id_bytes)])
            }
            Event::Message { id, data, .. } => ("message", Some(data.len()), [None, Some(*id)]),
            Event::Received { id, len, receive_id, .. } => {
                ("received", Some(*len), [Some(*receive_id), Some(*id)])
            }
            Event::Failed { id, .. } => ("failed", None, [*id, None]),
            Event::Rejected { id, id_bytes, .. } => {
                ("rejected", None, [None, number(id, id_bytes)])
            }
            Event::PeerLost { .. } => ("peer lost", None, [None; 2]),
            Event::Collective { id, .. } => ("collective ended", None, [Some(*id), None]),
            Event::Posted { id, .. } => ("posted event", None, [Some(*id), None]),
            Event::Datagram { data, .. } => ("datagram", Some(data.len()), [None; 2]),
            Event::Device(_) => ("device event", None, [None; 2]),
        };
        let (env, peer) = (&self.cx.env, event.peer());
        env.host.trace(Mark { name, endpoint: env.index, peer, bytes, ids, ..Mark::default() });
        Ok(found)
    }

    /// The start of a [`probe`](Self::probe), to be compiled into a program's own loop: the oldest
    /// local id, or the next record of the polled peer whose turn it is.
    #[inline(always)]
    pub fn probe_inline(&mut self, filter: Filter) -> Peeked {
        let Self { cx, peers, posted, .. } = self;
        if !cx.scheduler.count_probe() || filter.only().is_some() {
            return Peeked::Unsure;
        }
        if filter.local && cx.completions.has_events() {
            let Some(completion) = cx.completions.take_plain() else { return Peeked::Unsure };
            Path::InlineLocal.taken();
            peers.get_mut(completion.peer).into_iter().for_each(|peer| peer.admission.release());
            return Peeked::Local(completion);
        }
        let turn = filter.remote.then(|| cx.scheduler.take_turn());
        let Some(peer) = turn.and_then(|rank| peers.get_mut(rank)) else { return Peeked::Unsure };
        match peer.inbox.take_inline(&mut peer.channel, cx) {
            Peeked::Empty if cx.scheduler.polled_count() > 0 => {}
            Peeked::Empty | Peeked::Unsure => {
                cx.scheduler.repeat_turn();
                return Peeked::Unsure;
            }
            found => {
                let polled = cx.scheduler.polled_count() > 0;
                if polled { Path::InlineRemote } else { Path::InlineReady }.taken();
                return found;
            }
        }
        if !peer.channel.link.rings.control_in.is_silent() {
            serve(peer, ALL, cx);
            return Peeked::Unsure;
        }
        let alone = cx.scheduler.polls_one() && cx.transport.net().is_none();
        if !(alone && cx.scheduler.is_idle() && !cx.transport.is_rung() && posted.is_empty()) {
            return Peeked::Unsure;
        }
        Path::InlineIdle.taken();
        // A tight loop of probes would keep taking the line back from a sender who is writing it.
        std::hint::spin_loop();
        Peeked::Empty
    }

    #[inline(always)]
    fn probe_everywhere(&mut self, filter: Filter) -> Result<Option<Event>> {
        if let Some(rank) = filter.only() {
            self.cx.env.check_rank(rank)?;
        }
        let due = self.cx.scheduler.take_due();
        if !due {
            // Only a reply can give such a probe anything.
            if !filter.remote
                && !self.cx.completions.has_events()
                && let busy = self.cx.scheduler.queue(Queue::Busy)
                && let (1, Some(&rank)) = (busy.len(), busy.front())
                && self.peers.get(rank).is_some_and(|peer| peer.channel.inflight.commands() > 0)
            {
                self.spin_for_reply(rank, LOOKS / 4);
            }
            if let Some(event) = self.take(filter) {
                return Ok(Some(event));
            }
        }
        let round = self.round();
        // What is passed over in line goes first now, so that nothing starves.
        let overdue = if due { self.take_overdue(filter, round) } else { None };
        match overdue.or_else(|| self.take(filter)) {
            None => self.check_open().map(|()| None),
            event => Ok(event),
        }
    }

    /// Makes progress for a request, and gives its result if it has ended. With `spin`, it first
    /// waits a moment for the neighbour whose answer is due.
    #[inline(always)]
    pub fn test(&mut self, request: Request, spin: bool) -> Option<Result<Output>> {
        let spins = spin && self.cx.scheduler.count_test();
        match self.cx.completions.awaited(request) {
            Some(rank) if spins && self.spin_for_reply(rank, LOOKS) => {}
            None if spins => {}
            _ => _ = self.round(),
        }
        self.cx.completions.take(request)
    }

    /// Whether a [`test`](Self::test) would give the result.
    pub fn has_ended(&self, request: Request) -> bool {
        self.cx.completions.awaited(request).is_none()
    }

    /// Gives up a request. Its operation goes on, and reports a failure as an event. A collective's
    /// outcome is dropped.
    pub fn detach(&mut self, request: Request) {
        Path::Detach.taken();
        self.cx.completions.detach(request);
        self.cx.scheduler.want_progress_thread();
        self.note_activity();
    }

    /// Withdraws the oldest posted receive with this id, unless a message has claimed it.
    pub fn cancel_receive(&mut self, id: u64) -> bool {
        self.cx.receives.cancel(id)
    }

    /// Looks at a polled peer's control ring so many times, if this side has nothing else to do for
    /// that peer. Says whether something came, which it has then served.
    #[inline(always)]
    fn spin_for_reply(&mut self, rank: usize, looks: usize) -> bool {
        let Some(peer) = self.peers.get_mut(rank) else { return false };
        let ring = &peer.channel.link.rings.control_in;
        let waits = self.cx.scheduler.is_polled(rank) && peer.only_waits();
        if !waits || (0..looks).all(|_| ring.is_silent()) {
            return false;
        }
        Path::SpinForReply.taken();
        // Only that record: a look at the next would take its cache line from the peer.
        let until = ring.position() + 1;
        if take_answer(peer, &mut self.cx).is_none() {
            serve(peer, until, &mut self.cx);
        }
        if self.cx.scheduler.is_raised(Flag::Collectives) {
            self.advance_collectives();
        }
        true
    }

    #[inline(always)]
    fn take(&mut self, filter: Filter) -> Option<Event> {
        let (scheduler, any) = (&self.cx.scheduler, filter.only().is_none());
        // Most probes of a network end here.
        let nothing = scheduler.is_idle() && scheduler.polled_count() == 0 && any;
        if nothing && !self.cx.completions.has_events() && self.posted.is_empty() {
            return None;
        }
        self.take_any(filter)
    }

    #[inline(never)]
    fn take_any(&mut self, filter: Filter) -> Option<Event> {
        self.take_local(filter)
            .or_else(|| self.take_remote(filter))
            .or_else(|| self.take_posted(filter))
            .or_else(|| {
                let flagged = self.cx.scheduler.has_either(Flag::Alerts, Flag::Arrivals);
                flagged.then(|| self.take_flagged(filter))?
            })
    }

    #[inline(never)]
    fn take_flagged(&mut self, filter: Filter) -> Option<Event> {
        self.take_alert(filter).or_else(|| self.take_arrival(filter))
    }

    fn take_arrival(&mut self, filter: Filter) -> Option<Event> {
        filter.datagrams.then(|| self.take_datagram(|event| filter.matches(event)))?
    }

    fn take_datagram(&mut self, wanted: impl Fn(&Event) -> bool) -> Option<Event> {
        let event = self.cx.arrivals.take(wanted, &mut self.cx.scheduler)?;
        self.datagrams.polling.note_taken(&mut self.cx);
        Some(event)
    }

    /// A probe for the oldest datagram that is `wanted`.
    pub fn probe_datagram(&mut self, wanted: impl Fn(&Event) -> bool) -> Result<Option<Event>> {
        self.progress();
        self.take_datagram(wanted)
            .map_or_else(|| self.check_open().map(|()| None), |it| Ok(Some(it)))
    }

    #[inline(never)]
    fn take_overdue(&mut self, filter: Filter, round: u32) -> Option<Event> {
        self.take_alert(filter).or_else(|| match round % 3 {
            0 if round % 2 == 1 => self.take_arrival(filter).or_else(|| self.take_posted(filter)),
            0 => self.take_posted(filter).or_else(|| self.take_arrival(filter)),
            1 if filter.remote && filter.only().is_none() => self.take_ready(),
            _ => self.take_remote(filter),
        })
    }

    #[inline(always)]
    fn find_local(&self, filter: Filter) -> Option<usize> {
        filter.local.then(|| self.cx.completions.find(filter.only()))?
    }

    fn take_local(&mut self, filter: Filter) -> Option<Event> {
        let (event, holder) = self.cx.completions.remove(self.find_local(filter)?)?;
        holder
            .and_then(|rank| self.peers.get_mut(rank))
            .into_iter()
            .for_each(|peer| peer.admission.release());
        Some(event)
    }

    fn has_posted(&self, filter: Filter) -> bool {
        filter.local && filter.only().is_none() && !self.posted.is_empty()
    }

    fn take_posted(&mut self, filter: Filter) -> Option<Event> {
        let (id, data) = self.has_posted(filter).then(|| self.posted.pop())??;
        Some(Event::Posted { id, data })
    }

    /// A peer's loss comes after the ids that it left, for a probe that takes those.
    #[inline(always)]
    fn find_alert(&self, filter: Filter) -> Option<usize> {
        self.alerts.iter().position(|event| {
            filter.matches(event)
                && !(filter.remote && event.peer().is_some_and(|p| self.has_record(p)))
        })
    }

    #[inline(always)]
    fn take_alert(&mut self, filter: Filter) -> Option<Event> {
        let alert = self.alerts.remove(self.find_alert(filter)?);
        self.cx.scheduler.set(Flag::Alerts, !self.alerts.is_empty());
        alert
    }

    fn has_record(&self, rank: usize) -> bool {
        self.peers.get(rank).is_some_and(|peer| peer.has_record())
    }

    fn take_from(&mut self, rank: usize) -> Option<Event> {
        self.has_record(rank).then(|| self.read_ledger(rank))?
    }

    #[inline(never)]
    fn read_ledger(&mut self, rank: usize) -> Option<Event> {
        let peer = self.peers.get_mut(rank)?;
        loop {
            match peer.inbox.take(&mut peer.receiving, &mut peer.channel, &mut self.cx) {
                Err(position) if serve(peer, position, &mut self.cx) => {}
                taken => {
                    if peer.channel.gone().is_some() {
                        peer.fail_receives(&mut self.cx);
                    }
                    return taken.ok()?;
                }
            }
        }
    }

    #[inline(always)]
    fn take_remote(&mut self, filter: Filter) -> Option<Event> {
        filter.remote.then_some(())?;
        if let Some(rank) = filter.only() {
            return self.take_from(rank);
        }
        for _ in 0..self.cx.scheduler.polled_count() {
            let rank = self.cx.scheduler.take_turn();
            if let Some(event) = self.take_from(rank) {
                return Some(event);
            }
        }
        self.take_ready()
    }

    #[inline(always)]
    fn take_ready(&mut self) -> Option<Event> {
        for _ in 0..self.cx.scheduler.queue(Queue::Ready).len() {
            let rank = self.cx.scheduler.pop(Queue::Ready)?;
            let event = self.read_ledger(rank);
            self.peers.get(rank).inspect(|peer| peer.note_records(&mut self.cx));
            if event.is_some() {
                return event;
            }
        }
        None
    }

    /// The peers whose ledgers may hold records.
    fn watched(&self) -> impl Iterator<Item = usize> {
        self.cx.scheduler.polled().chain(self.cx.scheduler.queue(Queue::Ready).iter().copied())
    }

    /// Whether a probe with `filter` has something to take.
    pub fn has_event(&self, filter: Filter) -> bool {
        let remote = || match filter.only() {
            Some(rank) => self.has_record(rank),
            None => self.watched().any(|rank| self.has_record(rank)),
        };
        (filter.remote && remote())
            || self.has_posted(filter)
            || self.find_local(filter).is_some()
            || self.find_alert(filter).is_some()
            || (filter.datagrams && self.cx.arrivals.has(|event| filter.matches(event)))
    }

    /// Copies every eager put that has arrived to its place, and leaves the ids waiting.
    pub fn place_arrived(&mut self) {
        let scheduler = &self.cx.scheduler;
        for rank in scheduler.polled().chain(scheduler.queue(Queue::Ready).iter().copied()) {
            if let Some(peer) = self.peers.get_mut(rank) {
                let ledger = &mut peer.channel.link.rings.ledger_in;
                peer.inbox.place_ahead(u64::MAX, ledger, &self.cx.regions);
            }
        }
    }
}
