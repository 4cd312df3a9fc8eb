//! The four rings between two endpoints.

use std::ptr::NonNull;

use crate::layout::Layout;
use crate::ring::{Cells, Reader, Writer};

/// A ledger and a control ring in each direction.
pub struct Rings {
    pub ledger_out: Writer,
    pub ledger_in: Reader,
    pub control_out: Writer,
    pub control_in: Reader,
}

impl Rings {
    fn of(inbound: [Cells; 2], outbound: [Cells; 2], reader: fn(Cells) -> Reader) -> Self {
        let [ledger_in, control_in] = inbound.map(reader);
        let [ledger_out, control_out] = outbound.map(Writer::new);
        Self { ledger_out, ledger_in, control_out, control_in }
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
