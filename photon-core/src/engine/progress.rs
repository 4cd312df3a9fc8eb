//! The work that probes, tests and the progress thread all do, whatever they wait for.

use std::time::Duration;

use super::control::{ALL, serve};
use super::parts::Engine;
use super::scheduler::{Flag, MAX_POLLED, Queue};
use super::transport::{News, WriteKind};
use crate::coverage::Path;
use crate::host::{LinkEvent, Scope};
use crate::{Counters, Event, Result, Route, error};

/// How many busy peers one round advances, and how many status blocks it looks at.
const PEERS_PER_ROUND: usize = 32;
/// Rounds between looks at the clock, and between sweeps of the polled peers.
const CLOCK_EVERY: u32 = 16;
const SWEEP_EVERY: u32 = 1 << 14;
/// So few peers cost less to poll than to stop polling.
const ALWAYS_POLLED: usize = 2;
/// The timeout is cut into periods. A heartbeat leaves in every fourth, and a peer is lost after 15
/// without one. Counting periods, and not time, forgives peers for this process's own pauses.
const PERIODS: u32 = 16;
/// Buffers for long messages are kept for at least this long after their last use, and at most twice.
const TRIM_EVERY: Duration = Duration::from_secs(1);
const MAX_DEVICE_EVENTS: usize = 1024;

/// When the progress thread has to come back unasked.
#[derive(Clone, Copy, Debug)]
pub struct Agenda {
    /// A port has timers running, so [`Engine::slow_progress`] is due at every tick.
    pub timers: bool,
    /// The network has nothing to sleep on, and has to be polled on a timer.
    pub polled: bool,
    /// When that is due for heartbeats or for a look at the open collectives, by the host's clock.
    pub heartbeat: Option<Duration>,
}

impl Engine {
    /// Serves control rings, polls the device, and moves open operations on.
    #[inline(never)]
    pub fn progress(&mut self) {
        self.round();
    }

    /// The same in line, and returns the round's number. Over TCP a poll is a system call, after
    /// which each return on the stack is mispredicted, so the way to the port is kept flat.
    #[inline(always)]
    pub(super) fn round(&mut self) -> u32 {
        let round = self.cx.scheduler.begin_round();
        for index in 0..self.cx.scheduler.polled_count() {
            if let Some(peer) = self.peers.get_mut(self.cx.scheduler.polled_at(index))
                && peer.has_control_record()
            {
                serve(peer, ALL, &mut self.cx);
            }
        }
        if self.cx.transport.is_rung() {
            self.answer_doorbell();
        }
        if self.cx.scheduler.has(Queue::Busy) {
            self.retry_busy(round.is_multiple_of(CLOCK_EVERY));
        }
        self.poll_network();
        if self.cx.scheduler.has_either(Flag::Collectives, Flag::Datagrams) {
            self.advance_flagged();
        }
        if round.is_multiple_of(SWEEP_EVERY) && self.cx.scheduler.polled_count() > ALWAYS_POLLED {
            Path::Sweep.taken();
            self.stop_polling(true);
        }
        round
    }

    /// In line, since a collective's frames are the deepest that a call has.
    #[inline(always)]
    fn advance_flagged(&mut self) {
        if self.cx.scheduler.is_raised(Flag::Collectives) {
            self.advance_collectives();
        }
        if self.cx.scheduler.is_raised(Flag::Datagrams) {
            self.datagrams.advance(&mut self.peers, &mut self.cx);
        }
    }

    #[inline(never)]
    fn answer_doorbell(&mut self) {
        Path::Doorbell.taken();
        self.note_activity();
        self.cx.transport.doorbell().inspect(|doorbell| doorbell.answer(|rank| self.attend(rank)));
    }

    /// Looks at all that a peer has written, and polls it from now on if that can be done.
    fn attend(&mut self, rank: usize) {
        self.peers.get_mut(rank).into_iter().for_each(|peer| peer.start_polling(&mut self.cx));
        self.look_once(rank);
    }

    #[inline(never)]
    fn look_once(&mut self, rank: usize) {
        let Some(peer) = self.peers.get_mut(rank) else { return };
        serve(peer, ALL, &mut self.cx);
        peer.advance(&mut self.cx, true);
        peer.note_records(&mut self.cx);
    }

    /// Stops polling every neighbour, or only those that have been `silent` since the last time.
    #[cold]
    pub(super) fn stop_polling(&mut self, silent: bool) {
        let (mut stopped, mut count) = ([0; MAX_POLLED], 0);
        self.cx.scheduler.stop_polling(|rank, swept| {
            let Some(link) = self.peers.get_mut(rank).map(|peer| &mut peer.channel.link) else {
                return true;
            };
            let read =
                link.rings.ledger_in.position().wrapping_add(link.rings.control_in.position());
            let stops = std::mem::replace(swept, read) == read || !silent;
            if stops {
                link.set_polled(false, &self.cx.transport);
                (stopped[count], count) = (rank, count + 1);
            }
            stops
        });
        if count > 0 {
            self.cx.env.host.heavy_fence(Scope::Host);
            stopped[..count].iter().for_each(|&rank| self.look_once(rank));
        }
    }

    /// Gives busy peers a turn. With `clock` it also sees whether they have waited too long.
    #[inline(never)]
    fn retry_busy(&mut self, clock: bool) {
        if self.cx.transport.net().is_some_and(|net| net.blocked() > 0) {
            self.retry_blocked();
        }
        for _ in 0..self.cx.scheduler.queue(Queue::Busy).len().min(PEERS_PER_ROUND) {
            let Some(rank) = self.cx.scheduler.pop(Queue::Busy) else { return };
            let Some(peer) = self.peers.get_mut(rank) else { continue };
            if let Some(fault) = peer.channel.take_fault() {
                self.lose(rank, fault);
                continue;
            }
            if peer.has_control_record() {
                serve(peer, ALL, &mut self.cx);
            }
            peer.retry(&mut self.cx);
            if clock && peer.channel.wake_if_unanswered(&mut self.cx.transport) {
                peer.read_unanswered(&mut self.cx);
            }
        }
    }

    /// Gives room that has come free in the send queue to records and heartbeats first. Long
    /// transfers would take it all, and peers would hear nothing until they gave this rank up.
    #[cold]
    fn retry_blocked(&mut self) {
        for _ in 0..self.cx.transport.net().map_or(0, |net| net.blocked()).min(PEERS_PER_ROUND) {
            let rank = self.cx.transport.net_mut().and_then(|net| net.take_blocked());
            if let Some(peer) = rank.and_then(|rank| self.peers.get_mut(rank)) {
                peer.channel.link.unblock();
                peer.channel.push(&mut self.cx, true);
            }
        }
    }

    #[inline(always)]
    fn poll_network(&mut self) {
        let Some(net) = self.cx.transport.net_mut() else { return };
        // A poll may use up the arming that the sleeping progress thread relies on.
        self.cx.scheduler.want_progress_thread();
        let (news, scanned) = (net.poll(), net.is_scanned());
        if net.blocked() > 0 {
            self.retry_blocked();
        }
        if scanned {
            self.scan();
        }
        if news {
            self.note_activity();
            while let Some(news) = self.cx.transport.net_mut().and_then(|net| net.take_news()) {
                self.take_news(news);
            }
        }
    }

    /// Without immediates, news is found by looking: at the mailbox, and at each status block.
    #[inline(never)]
    fn scan(&mut self) {
        Path::StatusScan.taken();
        if self.cx.transport.net().is_some_and(|net| net.take_wireup_flag()) {
            (0..self.cx.env.layout.ranks).for_each(|rank| self.take_wireup(rank));
        }
        let count = self.contacted().len();
        for _ in 0..count.min(PEERS_PER_ROUND) {
            let index = self.cx.transport.net_mut().map_or(0, |net| net.next_to_scan(count));
            self.read_status(self.contacted()[index]);
        }
    }

    fn read_status(&mut self, rank: usize) {
        if self.peers.get_mut(rank).is_some_and(|peer| peer.channel.link.read_status()) {
            self.note_activity();
            self.look_once(rank);
        }
    }

    #[inline(always)]
    fn take_news(&mut self, news: News) {
        let News::Arrival(rank, kind, code) = news else { return self.take_report(news) };
        if kind == WriteKind::Wireup {
            return self.take_wireup(rank);
        }
        let Some(peer) = self.peers.get_mut(rank) else { return };
        peer.channel.link.arrived(code);
        match kind {
            WriteKind::Ledger if !code.low.packed && !peer.owes_replies() => {
                peer.note_records(&mut self.cx)
            }
            // Serving advances the peer, and no ledger record has come.
            WriteKind::Control if peer.has_control_record() => {
                serve(peer, ALL, &mut self.cx);
            }
            _ => self.look_once(rank),
        }
    }

    #[inline(never)]
    fn take_report(&mut self, news: News) {
        let (rank, fault) = match news {
            News::Written(rank, kind, result) => {
                self.peers
                    .get_mut(rank)
                    .into_iter()
                    .for_each(|peer| peer.channel.link.reported(kind));
                (rank, result.err())
            }
            News::Fragment(rank, number, result) => {
                let Some(peer) = self.peers.get_mut(rank) else { return };
                let fault = result.as_ref().err().cloned();
                let sound = peer.end_device(number, result, &mut self.cx);
                (rank, fault.filter(|_| !sound))
            }
            News::Lost(rank, error) => {
                if self.cx.transport.net().is_some_and(|net| net.is_scanned()) {
                    self.read_status(rank);
                }
                (rank, Some(error))
            }
            News::Declined(rank, error) => return self.peers.suspend(rank, error, &mut self.cx),
            News::Device(event) => {
                tracing::info!(?event.kind, event.description, "a device event");
                if self.alerts.len() < MAX_DEVICE_EVENTS + self.contacted().len() {
                    self.alerts.push_back(Event::Device(event));
                    self.cx.scheduler.set(Flag::Alerts, true);
                }
                return;
            }
            News::Datagram(packet) => {
                return self.datagrams.polling.take_packet(&packet, &mut self.cx);
            }
            News::Arrival(..) => return,
        };
        let Some(peer) = self.peers.get_mut(rank) else { return };
        // Giving up waits for the next round, as the peer's goodbye may be in this batch.
        match fault.filter(|_| !peer.channel.link.is_closed()) {
            Some(fault) => peer.channel.set_fault(fault, &mut self.cx),
            None if peer.channel.is_clear() && peer.is_idle() => {}
            None => peer.advance(&mut self.cx, true),
        }
    }

    /// Takes the wireup of a rank on the network, and answers it if this side has not made contact.
    #[cold]
    fn take_wireup(&mut self, rank: usize) {
        let cx = &mut self.cx;
        let area = cx.transport.net().and_then(|net| net.wireup_of(rank));
        let Some(area) = area.filter(|_| cx.env.check_rank(rank).is_ok()) else { return };
        if cx.transport.route(rank) != Route::Network {
            return;
        }
        match self.peers.contact(rank, cx) {
            Ok(peer) => {
                if peer.channel.link.take_wireup(area) {
                    cx.scheduler.note_activity();
                    peer.advance(cx, true);
                }
            }
            Err(error) => {
                tracing::warn!(peer = rank, %error, "cannot answer a first contact yet");
                cx.transport.net_mut().into_iter().for_each(|net| net.defer_wireup(rank));
                cx.scheduler.want_progress_thread();
            }
        }
    }

    /// The progress thread's own work: connections, departures, device events and heartbeats.
    pub fn slow_progress(&mut self) -> Agenda {
        let mut events = Vec::new();
        let mut timers = self.cx.transport.meet_neighbours(&mut events);
        for event in events {
            self.note_activity();
            match event {
                LinkEvent::Up(rank) => {
                    self.meet(rank).unwrap_or_else(|error| self.lose(rank, error))
                }
                LinkEvent::Down(rank, error) => self.lose(rank, error),
                LinkEvent::Declined(rank, error) => self.peers.suspend(rank, error, &mut self.cx),
                LinkEvent::Wake => {}
                LinkEvent::Datagrams => self.datagrams.polling.take_messages(&mut self.cx),
            }
        }
        if let Some(net) = self.cx.transport.net_mut() {
            timers |= net.slow_progress();
            let ended = net.take_period(PERIODS);
            net.take_deferred().into_iter().for_each(|rank| self.take_wireup(rank));
            for (rank, recall) in self.cx.regions.take_recalls(self.cx.env.index) {
                if let Some(peer) = self.peers.get_mut(rank) {
                    peer.recall(recall, &mut self.cx);
                }
            }
            self.poll_network();
            for index in 0..if ended { self.contacted().len() } else { 0 } {
                self.count_period(self.contacted()[index]);
            }
        }
        self.retry_busy(true);
        if self.collectives.is_look_due(&self.cx) {
            let Counters { puts, gets, atomics, messages, collectives, received, .. } =
                self.counters(None);
            let work = puts + gets + atomics + messages + collectives + received;
            self.collectives.look(work, &mut self.peers, &mut self.cx);
        }
        let net = self.cx.transport.net();
        Agenda {
            timers: timers || net.is_some_and(|net| net.has_deferred()),
            polled: net.is_some_and(|net| net.port().descriptor().is_none() || net.is_scanned()),
            heartbeat: net
                .map(|net| net.period_end())
                .into_iter()
                .chain(self.collectives.next_look())
                .min(),
        }
    }

    /// Opens the link to a neighbour whose arena has become available.
    fn meet(&mut self, rank: usize) -> Result<()> {
        self.peers.get_or_add(rank, &self.cx).channel.link.map(&mut self.cx.transport)?;
        self.attend(rank);
        Ok(())
    }

    fn count_period(&mut self, rank: usize) {
        let Some(channel) = self.peers.get_mut(rank).map(|peer| &mut peer.channel) else { return };
        let Some((age, silence)) = channel.link.count_period(&mut self.cx.transport) else {
            return;
        };
        if channel.gone().is_some() {
            // It has said goodbye, and the answer has had time to leave.
            if silence > 2 {
                self.lose(rank, error!(PeerLeft, "rank {rank} has finalized"));
            }
        } else if silence >= PERIODS {
            let how = if channel.link.is_open() { "has been silent" } else { "has not answered" };
            let at = self.port().and_then(|port| port.describe(rank));
            let at = at.map(|address| format!(" at {address}")).unwrap_or_default();
            let timeout = self.cx.env.limits.timeout;
            self.lose(
                rank,
                error!(PeerLost, "rank {rank}{at} {how} for PHOTON_TIMEOUT ({timeout:?})"),
            );
        } else if channel.link.is_open() {
            if age.is_multiple_of(4) {
                channel.link.send_heartbeat();
            }
            channel.push(&mut self.cx, true);
        }
    }

    /// Gives back the memory of bursts that are over, and unmaps released regions. Returns when to call it again, by the host's clock.
    pub fn shrink(&mut self) -> Option<Duration> {
        self.cx.completions.shrink();
        self.cx.scheduler.retain(Queue::Swollen, |rank| {
            self.peers.get_mut(rank).is_some_and(|peer| !peer.shrink())
        });
        let now = self.cx.env.host.now();
        if self.next_trim.is_none_or(|due| now >= due) {
            let mut kept = self.cx.transport.trim() | self.collectives.trim() | self.spares.trim();
            kept |= self.cx.rkeys.sweep();
            self.peers.for_each(|peer| kept |= peer.channel.link.trim());
            self.next_trim = kept.then_some(now + TRIM_EVERY);
        }
        self.next_trim
    }

    /// Whether some peer has unfinished work, datagrams have, or a collective is open for which nobody waits.
    pub fn is_busy(&self) -> bool {
        self.cx.scheduler.has(Queue::Busy)
            || self.cx.scheduler.is_raised(Flag::Datagrams)
            || self.collectives.are_unattended(&self.cx.completions)
    }

    /// Says whether the progress thread will look again within a tick. If not, new work wakes it.
    pub fn set_ticking(&mut self, ticking: bool) {
        self.cx.scheduler.set_ticking(ticking);
    }
}
