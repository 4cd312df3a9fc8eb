//! Messages from a slot, as events or into posted receives.

use anyhow::{Result, bail, ensure};
use photon::{Event, Pattern};

use super::loops::Transfer;
use super::pair::{Pair, STOP, compare};

/// The last message that came as an event is kept, for a check of all its bytes.
pub(super) struct Messages {
    posted: bool,
    last: Option<(u64, photon::Payload)>,
}

impl Messages {
    pub(super) fn new(posted: bool) -> Self {
        Self { posted, last: None }
    }
}

impl Transfer for Messages {
    /// It needs no local id: the answer that frees a slot says that its message has been read.
    #[inline(always)]
    fn send(&mut self, pair: &mut Pair, id: u64) -> Result<()> {
        let slot = pair.stamp(id)?;
        pair.insist(|pair| pair.endpoint.send(pair.peer, pair.source.source(slot.clone())?, id))
    }

    #[inline(always)]
    fn take(&mut self, pair: &mut Pair, due: u64) -> Result<bool> {
        let slot = pair.slot(due);
        if self.posted {
            let to = pair.sink.destination(slot.clone())?;
            pair.endpoint.receive_with_completion(Pattern::ANY, to, due)?;
        }
        let (id, len, data) = match pair.next_event()? {
            Event::Remote { id: STOP, .. } => {
                pair.endpoint.cancel_receive(due);
                return Ok(false);
            }
            Event::Received { id, len, .. } => (id, len, None),
            Event::Message { id, data, .. } if !self.posted => (id, data.len(), Some(data)),
            other => bail!("{other:?} arrived in place of the message {due}"),
        };
        ensure!(
            (id, len) == (due, slot.len()),
            "the message {id} of {len} bytes arrived in place of {due}"
        );
        let Some(data) = data else { return pair.check_stamps(id).map(|()| true) };
        let (bytes, stamp) = (&data[..], pair.stamp_of(id));
        pair.touch.try_each(0..len, |at| {
            compare(at, bytemuck::pod_read_unaligned(&bytes[at..at + 8]), stamp)
        })?;
        self.last = Some((id, data));
        Ok(true)
    }

    fn check(&mut self, pair: &mut Pair, _: u64) -> Result<()> {
        let Some((id, data)) = self.last.take() else { return pair.check_unstamped() };
        pair.sink.write(pair.slot(id).start, &data)?;
        pair.check_between_stamps(id)
    }
}
