//! A link over a network. Records are built in a local mirror of the peer's window, and written
//! across in runs.
//!
//! Each write carries an RCQ code. The *notify* type moves the ledger's arrival mark to the
//! cursor. The *data* type is the library's own traffic: with the lead bit a grant, with the flag
//! bit a status block, and with neither the control ring's mark. A device without immediates gets
//! the marks in the status block, which its target has to look at. Where the port joins writes, a
//! status block rides in front of a ring's write, with no code of its own.

mod send;

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed};

use super::network::{Network, grant};
use super::{Link, Medium, Rings};
use crate::Result;
use crate::backend::{Access, Immediate, RemotePlace, Token};
use crate::engine::Context;
use crate::host::Host;
use crate::memory::Memory;
use crate::rcq::{Code32, Code64, Cursor};
use crate::ring::{Reader, Writer};

/// The words of a status block: two credits, two marks, and a count of the blocks sent.
const STATUS_WORDS: usize = 5;
/// Where the grant is kept, behind the mirror's status block.
const GRANT: usize = 64;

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

    #[inline(always)]
    pub fn of_code(code: Code32) -> Self {
        match code {
            Code32 { notify: true, .. } => Self::Ledger,
            Code32 { packed: true, .. } => Self::Grant,
            Code32 { two_puts: true, .. } => Self::Status,
            _ => Self::Control,
        }
    }

    #[inline(always)]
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
    /// Whether some do, and the service thread has been told.
    hurried: bool,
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
            hurried: false,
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

    #[inline]
    pub(super) fn is_idle(&self, rings: &Rings) -> bool {
        self.greeting.is_none()
            && !self.gathering
            && !self.status_due
            && self.outbound[0].landed == rings.ledger_out.written()
            && self.outbound[1].landed == rings.control_out.written()
    }

    /// Leaves a record that was just published to wait for more, if it can.
    #[inline(always)]
    pub fn gathers(&mut self, ledger: &Writer, host: &dyn Host, index: usize) -> bool {
        let waits =
            self.gathering && ledger.written() - self.outbound[0].sent < ledger.capacity() / 4;
        if waits && !std::mem::replace(&mut self.hurried, true) {
            host.note_coalescing(index);
        }
        waits
    }

    /// Takes in a write's immediate.
    #[inline(always)]
    pub fn arrived(&mut self, rings: &mut Rings, code: Code64, width: Immediate) {
        self.silence = 0;
        let lane = Lane::of_code(code.low);
        let count = self.status(0)[STATUS_WORDS - 1].load(Relaxed);
        if lane == Lane::Status || count as u32 != self.statuses_seen {
            self.read_status(rings, width);
        }
        let reader = match lane {
            Lane::Ledger => &mut rings.ledger_in,
            Lane::Control => &mut rings.control_in,
            _ => return,
        };
        let mark = reader.arrived();
        reader.mark(match width {
            Immediate::Bits64 => mark + u64::from(code.cursor.wrapping_sub(mark as u32)),
            _ => mark + code.low.cursor.get().wrapping_sub(mark) % Cursor::LIMIT,
        });
    }

    /// Takes in the peer's status block, and says whether it held news.
    #[inline(never)]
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

    #[inline(always)]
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
}
