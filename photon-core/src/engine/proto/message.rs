//! Messages, which travel in the ledger as fragments of at most one record each.

use super::segment::Local;
use crate::collective::Data;
use crate::coverage::Path;
use crate::engine::errors::{garbage, no_memory};
use crate::engine::transport::Link;
use crate::memory::Span;
use crate::wire::{MAX_PAYLOAD, MessageFragment};
use crate::{Payload, Result};

/// A receiver that keeps pace must not keep one call going for a whole message.
const FRAGMENTS_PER_CALL: usize = 256;

/// An open message.
pub struct Message {
    local: Local,
    len: usize,
    sent: usize,
}

impl Message {
    pub fn new(local: Local, len: usize) -> Self {
        Self { local, len, sent: 0 }
    }

    pub fn local(&mut self) -> &mut Local {
        &mut self.local
    }

    /// The ledger cells of its first record, and of all.
    pub fn cells(&self) -> (u64, u64) {
        let cells = MessageFragment::cells;
        let whole = (self.len / MAX_PAYLOAD) as u64 * cells(MAX_PAYLOAD);
        (cells(self.len.min(MAX_PAYLOAD)), whole + cells(self.len % MAX_PAYLOAD))
    }

    /// Writes the fragments that there is room for, and says whether that was the last.
    pub fn write(&mut self, id: u64, link: &mut Link) -> bool {
        for _ in 0..FRAGMENTS_PER_CALL {
            let len = (self.len - self.sent).min(MAX_PAYLOAD);
            if !link.has_ledger_room(MessageFragment::cells(len)) {
                break;
            }
            // SAFETY: the operation holds the bytes.
            let bytes =
                unsafe { Span::of_raw(self.local.start().wrapping_add(self.sent), len, None) };
            MessageFragment { id, total: self.len, bytes }.write(&mut link.rings.ledger_out);
            self.sent += len;
            if self.sent == self.len {
                return true;
            }
        }
        false
    }
}

/// The start of a long message that is arriving.
#[derive(Default)]
pub struct Reassembly(Vec<u8>);

impl Reassembly {
    /// Takes in a fragment from `peer`, and gives the message if it is whole.
    #[inline(always)]
    pub fn add(
        &mut self,
        MessageFragment { total, bytes, .. }: MessageFragment<&[u8]>,
        peer: usize,
        longest: usize,
    ) -> Result<Option<Payload>> {
        if total > longest || self.0.len() + bytes.len() > total {
            return Err(garbage(peer, "ledger"));
        } else if bytes.len() == total {
            return Ok(Some(Payload(Data::from_slice(bytes))));
        }
        Path::MessageFragments.taken();
        self.0
            .try_reserve_exact(total - self.0.len())
            .map_err(|_| no_memory(format_args!("take rank {peer}'s message of {total} bytes")))?;
        self.0.extend_from_slice(bytes);
        Ok((self.0.len() == total).then(|| Payload(std::mem::take(&mut self.0).into())))
    }
}
