//! The four rings between two endpoints, and the medium that carries them.

mod far;
mod near;
mod network;

pub use self::far::{Far, Lane};
pub use self::near::{Near, Neighbourhood};
pub use self::network::Network;

use std::ptr::NonNull;

use super::Context;
use crate::doorbell::Watch;
use crate::host::Pages;
use crate::layout::Layout;
use crate::memory::Memory;
use crate::ring::{Cells, Reader, Writer};
use crate::{Counters, Result};

static COLD: Watch = Watch::unpolled();

/// A ledger and a control ring in each direction.
pub struct Rings {
    pub ledger_out: Writer,
    pub ledger_in: Reader,
    pub control_out: Writer,
    pub control_in: Reader,
}

impl Rings {
    /// Rings with all their credit and no memory, for a peer that is being reached.
    fn absent(layout: &Layout) -> Self {
        let (ledger, control) = (layout.ledger_cells(), Layout::CONTROL_CELLS);
        Self {
            ledger_out: Writer::new(Cells::absent(ledger)),
            ledger_in: Reader::marked(Cells::absent(ledger)),
            control_out: Writer::new(Cells::absent(control)),
            control_in: Reader::marked(Cells::absent(control)),
        }
    }

    /// The rings of two windows.
    ///
    /// # Safety
    /// Both windows start zeroed, and each is valid whenever its rings are used.
    unsafe fn new(
        layout: &Layout,
        inbound: NonNull<u8>,
        outbound: NonNull<u8>,
        reader: fn(Cells) -> Reader,
    ) -> Self {
        // SAFETY: the layout puts each ring and its spill inside the window.
        let rings = |window: NonNull<u8>| unsafe {
            let ledger = Cells::new(window.add(Layout::LEDGER).cast(), layout.ledger_cells());
            (ledger, Cells::new(window.add(Layout::CONTROL).cast(), Layout::CONTROL_CELLS))
        };
        let ((ledger_in, control_in), (ledger_out, control_out)) =
            (rings(inbound), rings(outbound));
        Self {
            ledger_out: Writer::new(ledger_out),
            ledger_in: reader(ledger_in),
            control_out: Writer::new(control_out),
            control_in: reader(control_in),
        }
    }
}

pub enum Medium {
    /// A neighbour that has yet to answer. The rings have no memory.
    Pending,
    Near(Near),
    Far(Far),
    /// Nothing more is sent. The inbound rings stay, since they may hold ids.
    Closed {
        _near: Option<Box<dyn Pages>>,
        _far: Option<Memory>,
    },
}

pub struct Link {
    pub rings: Rings,
    pub medium: Medium,
    pub peer: usize,
    /// A neighbour's word on whether it polls this link. Any other peer never does.
    watch: *const Watch,
}

impl Link {
    /// The link to a neighbour that is being reached.
    pub fn pending(peer: usize, layout: &Layout) -> Self {
        Self { rings: Rings::absent(layout), medium: Medium::Pending, peer, watch: &COLD }
    }

    /// Whether the peer polls this link, and so needs no telling.
    #[inline(always)]
    pub fn watch(&self) -> &Watch {
        // SAFETY: it is static, or in the inbound window, which lives as long as the link.
        unsafe { &*self.watch }
    }

    /// Whether records can be written.
    #[inline]
    pub fn is_open(&self) -> bool {
        match &self.medium {
            Medium::Near(_) => true,
            Medium::Far(far) => far.is_granted(),
            _ => false,
        }
    }

    /// Whether it has not been closed.
    pub fn is_live(&self) -> bool {
        !matches!(self.medium, Medium::Closed { .. })
    }

    pub fn near(&mut self) -> Option<&mut Near> {
        if let Medium::Near(near) = &mut self.medium { Some(near) } else { None }
    }

    pub fn far(&mut self) -> Option<&mut Far> {
        if let Medium::Far(far) = &mut self.medium { Some(far) } else { None }
    }

    /// Takes in the credit that a neighbour has returned. A network's comes as an event.
    pub fn collect_credit(&mut self) -> bool {
        match &mut self.medium {
            Medium::Near(near) => near.collect_credit(&mut self.rings),
            _ => false,
        }
    }

    /// Returns the credit that is due. Returns true if the link must now be [pushed](Self::push).
    pub fn return_credit(&mut self, cx: &mut Context) -> bool {
        match &mut self.medium {
            Medium::Near(near) => near.return_credit(&mut self.rings, self.peer, cx),
            Medium::Far(far) => {
                far.return_credit(&mut self.rings);
                return true;
            }
            _ => {
                self.rings.ledger_in.take_credit();
                self.rings.control_in.take_credit();
            }
        }
        false
    }

    /// Gets what was published on its way. Unless `urgent`, a network may gather ledger records.
    #[inline(always)]
    pub fn push(&mut self, cx: &mut Context, counters: &mut Counters, urgent: bool) -> Result<()> {
        match &mut self.medium {
            Medium::Near(near) => near.announce_news(&self.rings, self.peer, cx),
            Medium::Far(far) => return far.transmit(&self.rings, self.peer, cx, counters, urgent),
            _ => {}
        }
        Ok(())
    }

    /// Whether nothing is left to send.
    #[inline]
    pub fn is_idle(&self) -> bool {
        match &self.medium {
            Medium::Far(far) => far.is_idle(&self.rings),
            _ => true,
        }
    }

    /// Ends the connection, and lets go of the peer's memory.
    pub fn close(&mut self, cx: &mut Context) {
        let closed = Medium::Closed { _near: None, _far: None };
        self.medium = match std::mem::replace(&mut self.medium, closed) {
            Medium::Far(far) => {
                cx.far.iter_mut().for_each(|network| network.port.disconnect(self.peer));
                Medium::Closed { _near: None, _far: Some(far.into_window()) }
            }
            closed @ Medium::Closed { .. } => closed,
            medium => {
                cx.near.iter_mut().for_each(|near| near.port.disconnect(self.peer));
                let window =
                    if let Medium::Near(near) = medium { Some(near.inbound) } else { None };
                Medium::Closed { _near: window, _far: None }
            }
        };
    }
}
