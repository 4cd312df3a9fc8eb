//! The rings between two endpoints.

use std::ptr::NonNull;

use super::bounce::{BounceReader, BounceWriter};
use crate::layout::Layout;
use crate::ring::{Cells, Reader, Writer};

/// A ledger, a control ring and a bounce ring in each direction.
pub struct Rings {
    pub ledger_out: Writer,
    pub ledger_in: Reader,
    pub control_out: Writer,
    pub control_in: Reader,
    pub bounce_out: BounceWriter,
    pub bounce_in: BounceReader,
}

impl Rings {
    fn of(inbound: [Cells; 2], outbound: [Cells; 2], reader: fn(Cells) -> Reader) -> Self {
        let [ledger_in, control_in] = inbound.map(reader);
        let [ledger_out, control_out] = outbound.map(Writer::new);
        let (bounce_out, bounce_in) = (BounceWriter::new(None, 1), BounceReader::new(None, 4));
        Self { ledger_out, ledger_in, control_out, control_in, bounce_out, bounce_in }
    }

    /// Gives it bounce rings of `size` bytes, which may have no memory yet.
    pub fn with_bounce(self, [inbound, outbound]: [Option<NonNull<u8>>; 2], size: usize) -> Self {
        Self {
            bounce_out: BounceWriter::new(outbound, size),
            bounce_in: BounceReader::new(inbound, size),
            ..self
        }
    }

    /// Rings with all their credit and no memory, for a peer that is being reached.
    pub fn absent(layout: &Layout) -> Self {
        let cells = [layout.ledger_cells(), Layout::CONTROL_CELLS].map(Cells::absent);
        Self::of(cells, cells, Reader::marked)
    }

    /// The rings of two ring areas.
    ///
    /// # Safety
    /// Both areas start zeroed, and each is valid whenever its rings are used.
    pub unsafe fn new(
        layout: &Layout,
        [inbound, outbound]: [NonNull<u8>; 2],
        reader: fn(Cells) -> Reader,
    ) -> Self {
        // SAFETY: the layout puts each ring and its spill inside the area.
        let cells = |area: NonNull<u8>| unsafe {
            let ledger = Cells::new(area.add(Layout::LEDGER).cast(), layout.ledger_cells());
            [ledger, Cells::new(area.add(Layout::CONTROL).cast(), Layout::CONTROL_CELLS)]
        };
        Self::of(cells(inbound), cells(outbound), reader)
    }
}
