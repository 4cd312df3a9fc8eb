//! The writes that a link makes from its mirror: wireup, runs of records, and status blocks.
//!
//! Where a post is costly, the first record that may wait leaves at once, and those that follow closely are
//! coalesced until the next probe, a full batch or the progress thread's tick. For a program that
//! flushes its nameless posts the first waits too, and shares the flush's write.

use std::sync::atomic::Ordering::{Relaxed, Release};
use std::sync::atomic::{AtomicU64, fence};
use std::time::Duration;

use super::codes::{STATUS_WORDS, WriteKind, both_marks, guard, token};
use super::mailbox::{WIREUP_BYTES, wireup};
use super::port::Net;
use super::windows::WINDOW_BYTES;
use crate::Result;
use crate::backend::{LocalPlace, Refusal, RemotePlace, Report, Write};
use crate::counters::{Stat, Stats};
use crate::coverage::Path;
use crate::engine::env::Env;
use crate::engine::transport::rings::Rings;
use crate::layout::Layout;
use crate::rcq::Cursor;
use crate::ring::{CELL, Writer};

/// Where the wireup is kept, behind the mirror's status block.
const WIREUP: usize = 64;
/// The longest pause after a write that still counts as part of a burst.
const LONGEST_PAUSE: Duration = Duration::from_micros(8);
/// How many posts in a row may fail before the peer counts as lost.
const MAX_FAILURES: u32 = 16;

/// How much of a mirrored ring has left. Invariant: `landed <= sent <= written`.
#[derive(Default)]
struct Outbound {
    sent: u64,
    /// The cell of the mirror at `sent`, which may be in the spill.
    cell: u64,
    /// What a later write can rely on having landed first.
    landed: u64,
}

/// Bytes of a mirror that go to the peer.
struct Run {
    kind: WriteKind,
    from: LocalPlace,
    len: usize,
    to: RemotePlace,
    /// For a ring, the position at which the bytes end.
    position: u64,
    /// Whether it has a code. If not, it is noticed with a write that follows it.
    coded: bool,
}

#[derive(Default)]
pub struct Sender {
    peer: usize,
    mirror: LocalPlace,
    /// Whether the device has no immediates.
    scanned: bool,
    /// The peer's ring area, once its wireup has come.
    remote: Option<RemotePlace>,
    /// The mirror of the peer's window, and the window.
    window: (LocalPlace, RemotePlace),
    /// Of the ledger, the control ring and the window.
    outbound: [Outbound; 3],
    /// By kind: whether a write awaits its report.
    in_flight: [bool; 6],
    /// The next write of this side's wireup, until it is over.
    wireup: Option<WriteKind>,
    /// Whether control records have left whose mark the ledger's next code has to bring.
    unmarked: bool,
    status_due: bool,
    statuses_sent: u32,
    /// The control ring's mark in the last of them.
    control_marked: u64,
    /// Whether records wait for the next probe.
    coalescing: bool,
    /// When it is too late for the first of them, by the host's clock.
    burst_end: Duration,
    /// Whether some do, and the progress thread has been told.
    told: bool,
    /// Whether the last records that could wait were followed by a flush, before any probe.
    flushed_lately: bool,
    /// Whether the port has it down as having found the send queue full.
    blocked: bool,
    failures: u32,
}

impl Sender {
    /// A sender whose wireup will name the ring area `own`.
    ///
    /// # Safety
    /// The mirror is a zeroed ring area that outlives both this and the port.
    pub unsafe fn new(peer: usize, mirror: LocalPlace, own: RemotePlace, scanned: bool) -> Self {
        // SAFETY: the status block's room holds it, aligned.
        unsafe { mirror.address.add(WIREUP).cast::<[u64; 4]>().write(wireup(own)) };
        Self { peer, mirror, scanned, wireup: Some(WriteKind::Wireup), ..Self::default() }
    }

    pub fn is_wired_up(&self) -> bool {
        self.remote.is_some()
    }

    /// Writes to `area` from now on, unless it has one already.
    pub fn aim(&mut self, area: RemotePlace) -> bool {
        let new = self.remote.is_none();
        self.remote.get_or_insert(area);
        new
    }

    pub fn set_window(&mut self, mirror: LocalPlace, window: RemotePlace) {
        self.window = (mirror, window);
    }

    pub fn control_landed(&self) -> u64 {
        self.outbound[1].landed
    }

    fn mirror(&self, offset: usize) -> LocalPlace {
        LocalPlace { address: self.mirror.address.wrapping_add(offset), ..self.mirror }
    }

    /// Asks for a status block to be sent, which returns credit and is a heartbeat.
    pub fn want_status(&mut self) {
        self.status_due = true;
    }

    pub fn unblock(&mut self) {
        self.blocked = false;
    }

    #[inline(always)]
    pub fn is_idle(&self, rings: &Rings) -> bool {
        self.wireup.is_none()
            && !self.coalescing
            && !self.status_due
            && self.outbound[0].landed == rings.ledger_out.written()
            && self.outbound[1].landed == rings.control_out.written()
    }

    /// Whether every control record has landed, and the device has been given its mark.
    pub fn has_posted_control(&self, rings: &Rings) -> bool {
        let marked = if self.scanned { self.control_marked } else { self.control_landed() };
        marked == rings.control_out.written() && !self.unmarked
    }

    pub fn set_coalescing(&mut self, coalescing: bool) {
        (self.coalescing, self.burst_end) = (coalescing, Duration::MAX);
        self.flushed_lately &= !self.told;
    }

    pub fn note_flush(&mut self) {
        self.flushed_lately |= self.coalescing;
    }

    /// Leaves a record that was just published to wait for more, if it can.
    #[inline(always)]
    pub fn coalesces(&mut self, rings: &Rings, env: &Env) -> bool {
        let [ledger, control, window] = &self.outbound;
        // A program that has been away for half as long as a write takes is not streaming.
        self.coalescing = self.coalescing && (self.told || env.host.now() <= self.burst_end);
        let waits = self.coalescing
            && rings.ledger_out.written() - ledger.sent < rings.ledger_out.capacity() / 4
            && rings.control_out.written() - control.sent < Layout::CONTROL_CELLS / 2
            && rings.bounce_out.written() - window.sent < WINDOW_BYTES as u64 / 8;
        if waits && !std::mem::replace(&mut self.told, true) {
            Path::Coalesced.taken();
            env.host.note_coalescing(env.index);
        }
        waits
    }

    /// Posts whatever is due and can be posted. Says whether records are being coalesced.
    pub fn transmit(
        &mut self,
        rings: &Rings,
        net: &mut Net,
        stats: &mut Stats,
        urgent: bool,
    ) -> Result<bool> {
        if self.wireup.is_some() {
            self.send_wireup(net)?;
        }
        let mut began = None;
        if let Some(area) = self.remote {
            let ledger = self.outbound[0].sent != rings.ledger_out.written();
            let control = self.outbound[1].sent != rings.control_out.written();
            if self.flushed_lately && control && !ledger && !urgent {
                (self.coalescing, self.burst_end) = (true, Duration::MAX);
            }
            if (ledger || control) && (urgent || !self.coalesces(rings, net.env())) {
                began = (!urgent && net.can().costly_posts).then(|| net.env().host.now());
                if self.status_due && net.joins_writes() {
                    Path::StatusRides.taken();
                    self.send_status(rings, area, false, net)?;
                }
                let (window, mut writes) = (rings.bounce_out.written(), 0);
                if control
                    && (self.outbound[2].landed == window || self.send_window(window, net)?)
                {
                    writes += self.send_ring(
                        (WriteKind::Control, ledger),
                        &rings.control_out,
                        area,
                        net,
                    )?;
                }
                // Where writes land in order, a ledger record relies on following control records.
                let passes = net.can().ordered_writes
                    && self.outbound[1].sent != rings.control_out.written();
                if ledger && !passes {
                    let count =
                        self.send_ring((WriteKind::Ledger, false), &rings.ledger_out, area, net)?;
                    stats.add(Stat::LedgerWrites, count);
                    writes += count;
                }
                self.told = false;
                began = began.filter(|_| writes > 0);
            }
            if self.status_due && self.send_status(rings, area, true, net)? {
                stats.count(Stat::CreditWrites);
            }
        }
        net.port_mut().submit();
        if let Some(began) = began {
            let now = net.env().host.now();
            (self.coalescing, self.burst_end) =
                (true, now + ((now - began) / 2).min(LONGEST_PAUSE));
        }
        Ok(self.coalescing)
    }

    #[cold]
    fn send_wireup(&mut self, net: &mut Net) -> Result<()> {
        while let Some(kind) = self.wireup {
            // The wireup's last word raises the flag.
            let (offset, len, slot) = match kind {
                WriteKind::Wireup => (WIREUP, WIREUP_BYTES, Some(net.env().rank)),
                _ => (WIREUP + WIREUP_BYTES - 8, 8, None),
            };
            let to = net.mailbox().place(self.peer, slot)?;
            if !self.post(
                Run { kind, from: self.mirror(offset), len, to, position: 0, coded: true },
                net,
            )? {
                break;
            }
        }
        Ok(())
    }

    /// Returns the number of writes. Where they are joined only the last has a code, and none if the
    /// ledger's `follow`.
    #[inline(always)]
    fn send_ring(
        &mut self,
        (kind, follow): (WriteKind, bool),
        writer: &Writer,
        area: RemotePlace,
        net: &mut Net,
    ) -> Result<usize> {
        let start = if kind == WriteKind::Ledger { Layout::LEDGER } else { Layout::CONTROL };
        // A run is short enough for the 13-bit cursor to tell its end.
        let longest = (Cursor::LIMIT / 2).min((net.can().max_transfer / CELL) as u64);
        let mut writes = 0;
        loop {
            let Outbound { sent, cell, .. } = self.outbound[kind as usize];
            let stop = if writer.lap_end() > sent { writer.lap_end() } else { writer.written() };
            let end = stop.min(sent + longest);
            let (offset, len) = (start + cell as usize * CELL, (end - sent) as usize * CELL);
            let (from, to) = (self.mirror(offset), area.offset(offset as u64));
            let coded = !net.joins_writes() || (end == writer.written() && !follow);
            let run = Run { kind, from, len, to, position: end, coded };
            if len == 0 || !self.post(run, net)? {
                return Ok(writes);
            }
            writes += 1;
            self.outbound[kind as usize].cell =
                if end == writer.lap_end() { end % writer.capacity() } else { cell + (end - sent) };
        }
    }

    /// Writes what the window's mirror holds, and says whether control records may follow.
    #[inline(never)]
    fn send_window(&mut self, written: u64, net: &mut Net) -> Result<bool> {
        while self.outbound[2].sent < written {
            let ((mirror, window), sent) = (self.window, self.outbound[2].sent);
            let at = sent as usize % WINDOW_BYTES;
            let len =
                ((written - sent) as usize).min(WINDOW_BYTES - at).min(net.can().max_transfer);
            let (from, to) = (
                LocalPlace { address: mirror.address.wrapping_add(at), ..mirror },
                window.offset(at as u64),
            );
            if !self.post(
                Run {
                    kind: WriteKind::Bounce,
                    from,
                    len,
                    to,
                    position: sent + len as u64,
                    coded: false,
                },
                net,
            )? {
                break;
            }
        }
        Ok(self.outbound[2].landed == written)
    }

    #[inline(never)]
    fn send_status(
        &mut self,
        rings: &Rings,
        to: RemotePlace,
        coded: bool,
        net: &mut Net,
    ) -> Result<bool> {
        let kind = WriteKind::Status;
        if self.in_flight[kind as usize] {
            return Ok(false);
        }
        self.statuses_sent = self.statuses_sent.wrapping_add(1);
        let values = [
            rings.ledger_in.returned(),
            rings.control_in.returned(),
            self.outbound[0].landed,
            self.outbound[1].landed,
            rings.bounce_in.position(),
            self.statuses_sent.into(),
        ];
        // SAFETY: the mirror starts with an aligned status block.
        let words = unsafe { &*self.mirror.address.cast::<[AtomicU64; STATUS_WORDS]>() };
        words.iter().zip(values).for_each(|(word, value)| word.store(guard(value), Relaxed));
        let run = Run { kind, from: self.mirror, len: STATUS_WORDS * 8, to, position: 0, coded };
        self.status_due = !self.post(run, net)?;
        if !self.status_due {
            self.control_marked = self.outbound[1].landed;
        }
        Ok(!self.status_due)
    }

    /// Posts one write from the mirror. Returns false if it has to be tried again later.
    #[inline(always)]
    fn post(&mut self, run: Run, net: &mut Net) -> Result<bool> {
        let (Run { kind, from, len, to, position, coded }, peer) = (run, self.peer);
        if self.in_flight[kind as usize] {
            return Ok(false);
        }
        // A ring's cells are rewritten only after their credit is back, so they need no report
        // unless that is the only way to order them.
        let token = token(peer, kind.number());
        let report = match kind {
            _ if !net.can().ordered_writes => Report::Delivered(token),
            WriteKind::Status if len > net.can().inline => Report::SourceFree(token),
            _ => Report::Never,
        };
        let immediate = match kind {
            _ if !coded => None,
            WriteKind::Ledger if self.unmarked => {
                Path::BothMarks.taken();
                Some(both_marks(net.env().rank, position, self.outbound[1].sent))
            }
            _ => kind.immediate(net.env().rank, position, net.can().immediate),
        };
        let write = Write { peer, from, to, len, immediate, report };
        // A device's own barrier orders only stores. Credit must also follow the reads of its cells.
        fence(Release);
        // SAFETY: the mirror outlives the port, and these bytes stay until they have landed.
        let mut attempt = || unsafe { net.port_mut().write(&write) };
        // Trying again at once keeps a fault that comes at intervals from hitting this link each time.
        let outcome = match attempt() {
            Err(Refusal::Failed(_)) => attempt(),
            outcome => outcome,
        };
        match outcome {
            Ok(()) => self.failures = 0,
            Err(Refusal::Again) => {
                Path::SendQueueFull.taken();
                if !std::mem::replace(&mut self.blocked, true) {
                    net.block(peer);
                }
                return Ok(false);
            }
            Err(Refusal::Failed(error)) => {
                self.failures += 1;
                return if self.failures < MAX_FAILURES { Ok(false) } else { Err(error) };
            }
        }
        if let Some(outbound) = self.outbound.get_mut(kind as usize) {
            outbound.sent = position;
        }
        self.unmarked = match kind {
            WriteKind::Control => !coded,
            WriteKind::Ledger => self.unmarked && !coded,
            _ => self.unmarked,
        };
        match report {
            Report::Never => self.reported(kind),
            _ => self.in_flight[kind as usize] = true,
        }
        Ok(true)
    }

    /// Notes that whatever is written from now on lands after the last write of this kind.
    #[inline(always)]
    pub fn reported(&mut self, kind: WriteKind) {
        self.in_flight[kind as usize] = false;
        match kind {
            WriteKind::Ledger | WriteKind::Control | WriteKind::Bounce => {
                let outbound = &mut self.outbound[kind as usize];
                outbound.landed = outbound.sent;
                self.status_due |= self.scanned && kind != WriteKind::Bounce;
            }
            WriteKind::Wireup if self.scanned => self.wireup = Some(WriteKind::WireupFlag),
            WriteKind::Wireup | WriteKind::WireupFlag => self.wireup = None,
            WriteKind::Status => {}
        }
    }
}
