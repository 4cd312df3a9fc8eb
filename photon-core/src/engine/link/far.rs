//! A link over a network. Records are built in a local mirror of the peer's window, and written
//! across in runs.
//!
//! Each write carries an RCQ code. The *notify* type moves the ledger's arrival mark to the
//! cursor. The *data* type is the library's own traffic: with the lead bit a grant, with the flag
//! bit a status block, and with neither the control ring's mark. A device without immediates gets
//! the marks in the status block, which its target has to look at.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, fence};

use super::network::{GRANT_BYTES, Network, grant};
use super::{Link, Medium, Rings};
use crate::backend::{Access, Immediate, Refusal, RemotePlace, Report, Token, Write};
use crate::engine::Context;
use crate::layout::Layout;
use crate::memory::Memory;
use crate::rcq::{Code32, Code64, Cursor};
use crate::ring::{CELL, Reader, Writer};
use crate::{Counters, Result};

/// The words of a status block: two credits, two marks, and a count of the blocks sent.
const STATUS_WORDS: usize = 5;
/// Where the grant is kept, behind the mirror's status block.
const GRANT: usize = 64;
/// How many posts in a row may fail before the peer counts as lost.
const MAX_FAILURES: u32 = 16;

/// The kinds of write that a link makes. At most one of each awaits its report.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lane {
    Ledger,
    Control,
    Status,
    Grant,
    Knock,
}

impl Lane {
    const ALL: [Self; 5] = [Self::Ledger, Self::Control, Self::Status, Self::Grant, Self::Knock];

    /// A token is a rank and a number. Lanes take the top numbers, and operations' pieces the rest.
    fn token(self, peer: usize) -> Token {
        (peer as u64) << 32 | u64::from(u32::MAX - self as u32)
    }

    pub fn of_token(token: Token) -> Option<Self> {
        Self::ALL.get(!(token as u32) as usize).copied()
    }

    pub fn of_code(code: Code32) -> Self {
        match code {
            Code32 { notify: true, .. } => Self::Ledger,
            Code32 { packed: true, .. } => Self::Grant,
            Code32 { two_puts: true, .. } => Self::Status,
            _ => Self::Control,
        }
    }

    fn immediate(self, rank: usize, position: u64, width: Immediate) -> Option<u64> {
        let low = Code32 {
            notify: self == Self::Ledger,
            packed: self == Self::Grant,
            two_puts: self == Self::Status,
            cursor: Cursor::wrapping(position),
            rank: rank as u16,
        };
        match width {
            Immediate::None => None,
            Immediate::Bits32 => Some(low.encode().into()),
            Immediate::Bits64 => Some(Code64 { low, cursor: position as u32 }.encode()),
        }
    }
}

/// How much of a mirrored ring has left. Invariant: `landed <= sent <= written`.
#[derive(Default)]
struct Outbound {
    sent: u64,
    /// The cell of the mirror at `sent`, which may be in the spill.
    cell: u64,
    /// What a later write can rely on having landed first.
    landed: u64,
}

pub struct Far {
    /// The inbound window, and then the mirror.
    window: Memory,
    mirror: usize,
    /// The peer's window, once it is granted.
    remote: Option<RemotePlace>,
    outbound: [Outbound; 2],
    /// By lane: whether a write awaits its report.
    in_flight: [bool; 5],
    /// The next write of the greeting, until it is over.
    greeting: Option<Lane>,
    status_due: bool,
    statuses_sent: u32,
    statuses_seen: u32,
    /// Whether ledger records wait for the next probe.
    pub gathering: bool,
    /// Whether it is in [`Network::choked`].
    pub choked: bool,
    failures: u32,
    /// The beats since anything was heard.
    pub silence: u32,
    /// The beats since the link was made.
    pub beats: u32,
}

/// A counter beside its complement, so that a torn word is not taken for a whole one.
fn guard(value: u64) -> u64 {
    u64::from(value as u32) | !value << 32
}

/// The counter in a guarded word: the first value from `known` on that has those low bits.
fn unguard(word: u64, known: u64) -> Option<u64> {
    (guard(word) == word).then(|| known + u64::from((word as u32).wrapping_sub(known as u32)))
}

impl Link {
    /// Makes a window for a distant rank, and starts to connect.
    pub fn open_far(peer: usize, network: &mut Network, cx: &Context) -> Result<Self> {
        let mirror = cx.layout.rings_bytes().next_multiple_of(128);
        let window = cx.registrar.allocate(&*cx.host, 2 * mirror, Access::Remote)?;
        network.port.connect(peer)?;
        // SAFETY: the memory is zeroed, holds both, and lives as long as the link.
        let rings = unsafe {
            let outbound = window.start().add(mirror);
            outbound.add(GRANT).cast().write(grant(window.remote(cx.index)));
            Rings::new(&cx.layout, window.start(), outbound, Reader::marked)
        };
        let far = Far {
            window,
            mirror,
            remote: None,
            outbound: Default::default(),
            in_flight: [false; 5],
            greeting: Some(Lane::Grant),
            status_due: false,
            statuses_sent: 0,
            statuses_seen: 0,
            gathering: false,
            choked: false,
            failures: 0,
            silence: 0,
            beats: 0,
        };
        Ok(Self { rings, medium: Medium::Far(far), ..Self::pending(peer, &cx.layout) })
    }
}

impl Far {
    #[inline]
    pub fn is_granted(&self) -> bool {
        self.remote.is_some()
    }

    pub fn take_grant(&mut self, window: RemotePlace) {
        self.remote.get_or_insert(window);
    }

    pub fn registered_bytes(&self) -> usize {
        self.window.size()
    }

    pub(super) fn into_window(self) -> Memory {
        self.window
    }

    fn status(&self, offset: usize) -> &[AtomicU64; STATUS_WORDS] {
        // SAFETY: both the window and the mirror start with an aligned status block.
        unsafe { self.window.start().add(offset).cast().as_ref() }
    }

    /// Asks for a status block to be sent, which is also a sign of life.
    pub fn beat(&mut self) {
        self.status_due = true;
    }

    pub(super) fn return_credit(&mut self, rings: &mut Rings) {
        rings.ledger_in.take_credit();
        rings.control_in.take_credit();
        self.status_due = true;
    }

    pub(super) fn is_idle(&self, rings: &Rings) -> bool {
        self.greeting.is_none()
            && !self.gathering
            && !self.status_due
            && self.outbound[0].landed == rings.ledger_out.written()
            && self.outbound[1].landed == rings.control_out.written()
    }

    /// Whether a record that was just published can wait for more.
    #[inline(always)]
    pub fn gathers(&self, ledger: &Writer) -> bool {
        self.gathering && ledger.written() - self.outbound[0].sent < ledger.capacity() / 4
    }

    /// Takes in a write's immediate.
    pub fn arrived(&mut self, rings: &mut Rings, code: Code64, width: Immediate) {
        self.silence = 0;
        let reader = match Lane::of_code(code.low) {
            Lane::Ledger => &mut rings.ledger_in,
            Lane::Control => &mut rings.control_in,
            _ => {
                self.read_status(rings, width);
                return;
            }
        };
        let mark = reader.arrived();
        reader.mark(match width {
            Immediate::Bits64 => mark + u64::from(code.cursor.wrapping_sub(mark as u32)),
            _ => mark + code.low.cursor.get().wrapping_sub(mark) % Cursor::LIMIT,
        });
    }

    /// Takes in the peer's status block, and says whether it held news.
    pub fn read_status(&mut self, rings: &mut Rings, width: Immediate) -> bool {
        let [ledger_credit, control_credit, ledger_mark, control_mark, count] =
            self.status(0).each_ref().map(|word| word.load(Acquire));
        let mut news = false;
        for (writer, word) in
            [(&mut rings.ledger_out, ledger_credit), (&mut rings.control_out, control_credit)]
        {
            news |= unguard(word, writer.freed()).is_some_and(|freed| writer.credit(freed));
        }
        if width == Immediate::None {
            for (reader, word) in
                [(&mut rings.ledger_in, ledger_mark), (&mut rings.control_in, control_mark)]
            {
                let before = reader.arrived();
                reader.mark(unguard(word, before).unwrap_or(before));
                news |= reader.arrived() != before;
            }
        }
        if std::mem::replace(&mut self.statuses_seen, count as u32) != count as u32 {
            self.silence = 0;
        }
        news
    }

    /// Takes in the report of one of the link's own writes.
    pub fn reported(&mut self, lane: Lane, width: Immediate) {
        self.in_flight[lane as usize] = false;
        self.land(lane, width);
    }

    fn land(&mut self, lane: Lane, width: Immediate) {
        match lane {
            Lane::Ledger | Lane::Control => {
                let outbound = &mut self.outbound[lane as usize];
                outbound.landed = outbound.sent;
                self.status_due |= width == Immediate::None;
            }
            Lane::Grant if width == Immediate::None => self.greeting = Some(Lane::Knock),
            Lane::Grant | Lane::Knock => self.greeting = None,
            Lane::Status => {}
        }
    }

    /// Posts whatever is due and can be posted. An error means that the peer is lost.
    pub(super) fn transmit(
        &mut self,
        rings: &Rings,
        peer: usize,
        cx: &mut Context,
        counters: &mut Counters,
        urgent: bool,
    ) -> Result<()> {
        let Some(network) = &mut cx.far else { return Ok(()) };
        let mut sender = Sender { network, peer, rank: cx.rank, index: cx.index };
        while let Some(lane) = self.greeting
            && self.greet(lane, &mut sender)?
        {}
        if let Some(remote) = self.remote {
            if urgent || !self.gathers(&rings.ledger_out) {
                let writes =
                    self.send_ring(Lane::Ledger, &rings.ledger_out, remote, &mut sender)?;
                counters.ledger_writes += writes;
                self.gathering |= !urgent && writes > 0 && sender.network.capabilities.costly_posts;
            }
            self.send_ring(Lane::Control, &rings.control_out, remote, &mut sender)?;
            if self.status_due && self.send_status(rings, remote, &mut sender)? {
                counters.credit_writes += 1;
            }
        }
        sender.network.port.submit();
        Ok(())
    }

    fn greet(&mut self, lane: Lane, sender: &mut Sender<'_>) -> Result<bool> {
        // A knock is the grant's last word, which is never 0.
        let (offset, len, to) = match lane {
            Lane::Grant => {
                (GRANT, GRANT_BYTES, sender.network.slot_place(sender.peer, sender.rank))
            }
            _ => (GRANT + GRANT_BYTES - 8, 8, sender.network.knock_place(sender.peer)),
        };
        self.post(Run { lane, offset, len, to, position: 0 }, sender)
    }

    fn send_ring(
        &mut self,
        lane: Lane,
        writer: &Writer,
        remote: RemotePlace,
        sender: &mut Sender<'_>,
    ) -> Result<u64> {
        let start = if lane == Lane::Ledger { Layout::LEDGER } else { Layout::CONTROL };
        // A run is short enough for the 13-bit cursor to tell its end.
        let longest =
            (Cursor::LIMIT / 2).min((sender.network.capabilities.max_transfer / CELL) as u64);
        let mut writes = 0;
        loop {
            let Outbound { sent, cell, .. } = self.outbound[lane as usize];
            let stop = if writer.lap_end() > sent { writer.lap_end() } else { writer.written() };
            let end = stop.min(sent + longest);
            let (offset, len) = (start + cell as usize * CELL, (end - sent) as usize * CELL);
            let to = RemotePlace { address: remote.address.wrapping_add(offset as u64), ..remote };
            if len == 0 || !self.post(Run { lane, offset, len, to, position: end }, sender)? {
                return Ok(writes);
            }
            writes += 1;
            self.outbound[lane as usize].cell =
                if end == writer.lap_end() { end % writer.capacity() } else { cell + (end - sent) };
        }
    }

    fn send_status(
        &mut self,
        rings: &Rings,
        to: RemotePlace,
        sender: &mut Sender<'_>,
    ) -> Result<bool> {
        if self.in_flight[Lane::Status as usize] {
            return Ok(false);
        }
        self.statuses_sent = self.statuses_sent.wrapping_add(1);
        let values = [
            rings.ledger_in.returned(),
            rings.control_in.returned(),
            self.outbound[0].landed,
            self.outbound[1].landed,
            self.statuses_sent.into(),
        ];
        for (word, value) in self.status(self.mirror).iter().zip(values) {
            word.store(guard(value), Relaxed);
        }
        let run = Run { lane: Lane::Status, offset: 0, len: STATUS_WORDS * 8, to, position: 0 };
        let posted = self.post(run, sender)?;
        self.status_due = !posted;
        Ok(posted)
    }

    /// Posts one write from the mirror. Returns false if it has to be tried again later.
    fn post(&mut self, run: Run, sender: &mut Sender<'_>) -> Result<bool> {
        let Run { lane, offset, len, to, position } = run;
        if self.in_flight[lane as usize] {
            return Ok(false);
        }
        let (capabilities, token) = (sender.network.capabilities, lane.token(sender.peer));
        // A ring's cells are rewritten only after their credit is back, so they need no report
        // unless that is the only way to order them.
        let report = match lane {
            _ if !capabilities.ordered_writes => Report::Delivered(token),
            Lane::Status if len > capabilities.inline => Report::SourceFree(token),
            _ => Report::Never,
        };
        let address = self.window.start().as_ptr().wrapping_add(self.mirror + offset);
        let write = Write {
            peer: sender.peer,
            from: self.window.local(sender.index, address),
            to,
            len,
            immediate: lane.immediate(sender.rank, position, capabilities.immediate),
            report,
        };
        // A device's own barrier orders only stores. Credit must also follow the reads of its cells.
        fence(Release);
        // SAFETY: the window outlives the port, and these bytes stay until they have landed.
        match unsafe { sender.network.port.write(&write) } {
            Ok(()) => self.failures = 0,
            Err(Refusal::Again) => {
                if !std::mem::replace(&mut self.choked, true) {
                    sender.network.choked.push_back(sender.peer);
                }
                return Ok(false);
            }
            Err(Refusal::Failed(error)) => {
                self.failures += 1;
                return if self.failures < MAX_FAILURES { Ok(false) } else { Err(error) };
            }
        }
        if let Some(outbound) = self.outbound.get_mut(lane as usize) {
            outbound.sent = position;
        }
        match report {
            Report::Never => self.land(lane, capabilities.immediate),
            _ => self.in_flight[lane as usize] = true,
        }
        Ok(true)
    }
}

struct Sender<'a> {
    network: &'a mut Network,
    peer: usize,
    rank: usize,
    index: usize,
}

/// Bytes of the mirror that go to the peer, and the ring position at which they end.
struct Run {
    lane: Lane,
    offset: usize,
    len: usize,
    to: RemotePlace,
    position: u64,
}
