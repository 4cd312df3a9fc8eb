//! A link over a network: its ring area, and what the peer's writes to it say.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed};

use super::codes::{STATUS_WORDS, WriteKind, unguard};
use super::port::Net;
use super::sender::Sender;
use super::slabs::Piece;
use super::windows::WINDOW_BYTES;
use crate::Result;
use crate::backend::{Immediate, RemotePlace};
use crate::coverage::Path;
use crate::engine::env::Env;
use crate::engine::transport::rings::Rings;
use crate::rcq::{Code64, Cursor};
use crate::ring::Reader;
use crate::wire::Control;

pub struct NetLink {
    pub sender: Sender,
    /// The inbound ring area, and then the mirror.
    area: Piece,
    width: Immediate,
    statuses_seen: u32,
    /// In periods of the heartbeat timer: since the link was made, and since anything was heard.
    age: u32,
    silence: u32,
    /// The window that the peer was granted.
    window: Option<Piece>,
    /// The mirror of the peer's, from the query on.
    mirror: Option<Piece>,
    /// Whether a window was not to be had in this period.
    refused: bool,
    /// How far the peer's window had been written when the period began.
    written: u64,
}

impl NetLink {
    /// Makes a ring area for `peer`, and starts to connect.
    pub fn open(peer: usize, net: &mut Net, env: &Env) -> Result<(Self, Rings)> {
        net.areas.reserve(env)?;
        net.port_mut().connect(peer)?;
        let area = net.areas.cut(env)?;
        let half = area.size() / 2;
        let width = net.can().immediate;
        // SAFETY: the memory is zeroed, holds both halves, and outlives the port and the link.
        let (rings, sender) = unsafe {
            let mirror = area.start().add(half);
            let rings = Rings::new(&env.layout, [area.start(), mirror], Reader::marked)
                .with_bounce([None; 2], WINDOW_BYTES);
            let mirror = area.local(env.index, mirror.as_ptr());
            (rings, Sender::new(peer, mirror, area.remote(env.index), net.is_scanned()))
        };
        let (statuses_seen, age, silence, window, mirror, refused, written) = Default::default();
        Ok((
            Self {
                sender,
                area,
                width,
                statuses_seen,
                age,
                silence,
                window,
                mirror,
                refused,
                written,
            },
            rings,
        ))
    }

    /// Learns where the peer's ring area is, and says whether that is new.
    pub fn take_wireup(&mut self, area: RemotePlace) -> bool {
        let new = self.sender.aim(area);
        if new {
            self.silence = 0;
        }
        new
    }

    /// Starts to connect again, after the port has declined.
    pub fn reconnect(&mut self, peer: usize, net: &mut Net) -> Result<()> {
        self.silence = 0;
        net.port_mut().connect(peer)
    }

    pub fn registered_bytes(&self) -> usize {
        self.area.size()
    }

    /// All that the device may still be using.
    pub fn into_memory(self, net: Option<&mut Net>) -> [Option<Piece>; 3] {
        if let Some(net) = net {
            self.window.iter().for_each(|_| net.windows.give(None));
            self.mirror.iter().for_each(|_| net.mirrors.give(None));
        }
        [Some(self.area), self.window, self.mirror]
    }

    pub fn ask_for_window(&mut self, rings: &mut Rings, net: &mut Net) {
        if self.mirror.is_none() && !self.refused && rings.control_out.room() > 0 {
            let env = net.env().clone();
            self.mirror = net.mirrors.take(&env);
            self.refused = self.mirror.is_none();
            self.mirror.iter().for_each(|_| Control::WindowQuery.write(&mut rings.control_out, 0));
        }
    }

    /// As [`Link::take_window`](crate::engine::transport::Link::take_window).
    pub fn take_window(
        &mut self,
        control: Control<'_>,
        rings: &mut Rings,
        net: &mut Net,
    ) -> Option<Option<Control<'static>>> {
        let env = net.env().clone();
        match control {
            Control::WindowQuery if self.window.is_none() => {
                self.window = net.windows.take(&env);
                rings.bounce_in.set_start(self.window.as_ref().map(Piece::start));
                return Some(Some(Control::Window(
                    self.window.as_ref().map(|it| it.remote(env.index)),
                )));
            }
            Control::WindowReturn => {
                net.windows.give(Some(self.window.take()?));
                rings.bounce_in.set_start(None);
            }
            _ if rings.bounce_out.is_open() => return None,
            Control::Window(Some(place)) => {
                Path::Window.taken();
                let mirror = self.mirror.as_ref()?;
                self.sender.set_window(mirror.local(env.index, mirror.start().as_ptr()), place);
                rings.bounce_out.set_start(Some(mirror.start()));
                self.written = u64::MAX;
            }
            Control::Window(None) => {
                net.mirrors.give(Some(self.mirror.take()?));
                self.refused = true;
            }
            _ => return None,
        }
        Some(None)
    }

    /// Also gives the peer's window back, if nothing went through it in the period.
    pub fn count_period(&mut self, rings: &mut Rings, net: &mut Net) -> (u32, u32) {
        let ring = &mut rings.bounce_out;
        let unused = std::mem::replace(&mut self.written, ring.written()) == ring.written();
        let is_empty = ring.freed() == ring.written() && self.sender.is_idle(rings);
        if unused && is_empty && rings.bounce_out.is_open() && rings.control_out.room() > 0 {
            Control::WindowReturn.write(&mut rings.control_out, 0);
            rings.bounce_out.set_start(None);
            net.mirrors.give(self.mirror.take());
        }
        self.refused = false;
        (self.age, self.silence) = (self.age + 1, self.silence + 1);
        (self.age, self.silence)
    }

    fn status(&self) -> &[AtomicU64; STATUS_WORDS] {
        // SAFETY: the area starts with an aligned status block.
        unsafe { self.area.start().cast().as_ref() }
    }

    /// Takes in a write's immediate, and a status block that rode in front of that write.
    #[inline(always)]
    pub fn arrived(&mut self, rings: &mut Rings, code: Code64) {
        self.silence = 0;
        let kind = WriteKind::of_code(code.low);
        let count = self.status()[STATUS_WORDS - 1].load(Relaxed);
        if kind == WriteKind::Status || count as u32 != self.statuses_seen {
            self.read_status(rings);
        }
        if kind == WriteKind::Ledger && code.low.packed {
            let mark = rings.control_in.arrived();
            rings.control_in.mark(mark + code.low.cursor.get().wrapping_sub(mark) % Cursor::LIMIT);
        }
        let reader = match kind {
            WriteKind::Ledger => &mut rings.ledger_in,
            WriteKind::Control => &mut rings.control_in,
            _ => return,
        };
        let mark = reader.arrived();
        reader.mark(match self.width {
            Immediate::Bits64 => mark + u64::from(code.cursor.wrapping_sub(mark as u32)),
            _ => mark + code.low.cursor.get().wrapping_sub(mark) % Cursor::LIMIT,
        });
    }

    /// Takes in the peer's status block, and says whether it held news.
    #[inline(never)]
    pub fn read_status(&mut self, rings: &mut Rings) -> bool {
        let [ledger_credit, control_credit, ledger_mark, control_mark, window_credit, count] =
            self.status().each_ref().map(|word| word.load(Acquire));
        let window = &mut rings.bounce_out;
        let mut news =
            unguard(window_credit, window.freed()).is_some_and(|freed| window.credit(freed));
        for (writer, word) in
            [(&mut rings.ledger_out, ledger_credit), (&mut rings.control_out, control_credit)]
        {
            news |= unguard(word, writer.freed()).is_some_and(|freed| writer.credit(freed));
        }
        if self.width == Immediate::None {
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
}
