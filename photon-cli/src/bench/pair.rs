//! One rank's side of a benchmark: its memory, single steps, and the checks on the data.

use std::ops::Range;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use photon::{AtomicOp, Endpoint, Event, Filter, Notify, PeerState, Photon, Region, RemoteRegion};

use super::touch::Touch;
use crate::memory::Memory;

/// Ids of transfers count up from 0, so these two are free.
pub(super) const STOP: u64 = u64::MAX;
const READY: u64 = u64::MAX - 1;

/// After this many empty probes a rank waits instead, and looks whether its peer has left.
const SPINS: u32 = 1 << 20;

/// Data always moves from a slot of one rank's `source` to the same slot of the other's `sink`.
pub(super) struct Pair {
    pub(super) endpoint: Endpoint,
    pub(super) peer: usize,
    pub(super) source: Region,
    pub(super) sink: Region,
    pub(super) peer_source: RemoteRegion,
    pub(super) peer_sink: RemoteRegion,
    pub(super) touch: Touch,
    /// The length of a slot, a multiple of 8.
    bytes: usize,
    /// One less than the number of slots, which is a power of two.
    slot_mask: u64,
    /// Differs between measurements, so that stale data fails the check.
    salt: u64,
}

#[inline(always)]
pub(super) fn compare(offset: usize, found: u64, expected: u64) -> Result<()> {
    ensure!(found == expected, "wrong data at byte {offset}: {found:#x} in place of {expected:#x}");
    Ok(())
}

#[inline(always)]
pub(super) fn check(region: &Region, offset: usize, expected: u64) -> Result<()> {
    compare(offset, region.load(offset)?, expected)
}

impl Pair {
    /// In a job of more than two ranks, only its endpoint is of use.
    pub(super) fn new(photon: &Photon, room: usize, memory: Memory, touch: Touch) -> Result<Self> {
        let peer = (photon.rank() + 1) % photon.size();
        let (source, sink) = (memory.region(photon, room)?, memory.region(photon, room)?);
        let (peer_source, peer_sink) =
            (photon.exchange(&source)?[peer], photon.exchange(&sink)?[peer]);
        let endpoint = photon.endpoint(0)?;
        Ok(Self {
            endpoint,
            peer,
            source,
            sink,
            peer_source,
            peer_sink,
            touch,
            bytes: 0,
            slot_mask: 0,
            salt: 0,
        })
    }

    /// Whether this is the rank that times.
    pub(super) fn leads(&self) -> bool {
        self.peer == 1
    }

    /// Prepares both ranks for transfers of `bytes`.
    pub(super) fn begin(&mut self, bytes: usize, slots: usize) -> Result<()> {
        (self.bytes, self.slot_mask, self.salt) = (bytes, slots as u64 - 1, self.salt + 1);
        for offset in (0..bytes * slots).step_by(8) {
            self.source.store(offset, self.pattern(offset))?;
            self.sink.store(offset, 0u64)?;
        }
        self.meet()
    }

    fn meet(&mut self) -> Result<()> {
        self.tell(READY)?;
        let id = self.next_id()?;
        ensure!(id == READY, "the id {id} arrived where none was due");
        Ok(())
    }

    pub(super) fn slots(&self) -> u64 {
        self.slot_mask + 1
    }

    /// The bytes in all slots.
    pub(super) fn room(&self) -> usize {
        self.slots() as usize * self.bytes
    }

    /// The bytes of transfer `id`.
    #[inline(always)]
    pub(super) fn slot(&self, id: u64) -> Range<usize> {
        let start = (id & self.slot_mask) as usize * self.bytes;
        start..start + self.bytes
    }

    /// What a source holds at `offset`; never 0.
    #[inline(always)]
    pub(super) fn pattern(&self, offset: usize) -> u64 {
        (self.salt << 40 | offset as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15) | 1
    }

    /// What transfer `id` holds in the words that are touched.
    #[inline(always)]
    pub(super) fn stamp_of(&self, id: u64) -> u64 {
        self.pattern(0) ^ id
    }

    /// Stamps the source of transfer `id`, and returns its bytes.
    #[inline(always)]
    pub(super) fn stamp(&self, id: u64) -> Result<Range<usize>> {
        let stamp = self.stamp_of(id);
        self.touch.try_each(self.slot(id), |at| Ok(self.source.store(at, stamp)?))?;
        Ok(self.slot(id))
    }

    #[inline(always)]
    pub(super) fn check_stamps(&self, id: u64) -> Result<()> {
        let stamp = self.stamp_of(id);
        self.touch.try_each(self.slot(id), |at| check(&self.sink, at, stamp))
    }

    /// Checks the words of transfer `id` that `touch` leaves out.
    fn check_untouched(&self, id: u64, touch: Touch) -> Result<()> {
        let start = self.slot(id).start;
        let offsets = (0..self.bytes).step_by(8).filter(|&at| !touch.includes(at, self.bytes));
        offsets.map(|at| start + at).try_for_each(|at| check(&self.sink, at, self.pattern(at)))
    }

    pub(super) fn check_between_stamps(&self, id: u64) -> Result<()> {
        self.check_untouched(id, self.touch)
    }

    /// Checks every slot, but for its stamps.
    pub(super) fn check_unstamped(&self) -> Result<()> {
        (0..self.slots()).try_for_each(|slot| self.check_between_stamps(slot))
    }

    /// Checks every slot between its ends, which were checked and wiped as they arrived.
    pub(super) fn check_gets(&self) -> Result<()> {
        (0..self.slots()).try_for_each(|slot| self.check_untouched(slot, Touch::Ends))
    }

    /// Waits for the next local or remote id.
    #[inline(always)]
    pub(super) fn next_id(&mut self) -> Result<u64> {
        for _ in 0..SPINS {
            // Matched in place: `?` would copy the whole event, which stalls on its fresh stores.
            match self.endpoint.probe_completion() {
                Ok(None) => {}
                Ok(Some(Event::Remote { id, id_bytes: None, .. })) => return Ok(id),
                Ok(Some(Event::Local { id, id_bytes: None, .. })) => return Ok(id),
                Ok(Some(other)) => drop(other.into_result()?),
                Err(error) => return Err(error.into()),
            }
        }
        loop {
            if let Event::Remote { id, .. } | Event::Local { id, .. } = self.sleep()? {
                return Ok(id);
            }
        }
    }

    /// Waits for the next event that is no failure and no news of the device.
    #[inline(always)]
    pub(super) fn next_event(&mut self) -> Result<Event> {
        for _ in 0..SPINS {
            match self.endpoint.probe_completion() {
                Ok(None | Some(Event::Device(_))) => {}
                Ok(Some(event)) => return Ok(event.into_result()?),
                Err(error) => return Err(error.into()),
            }
        }
        self.sleep()
    }

    #[cold]
    fn sleep(&mut self) -> Result<Event> {
        loop {
            let left = self.endpoint.peer_state(self.peer)? == PeerState::Left;
            match self.endpoint.wait(Duration::from_secs(1))?.map(Event::into_result).transpose()? {
                None if left => bail!("rank {} has given up", self.peer),
                None | Some(Event::Device(_)) => {}
                Some(event) => return Ok(event),
            }
        }
    }

    /// Repeats a post until it is accepted. No local id may be due meanwhile.
    #[inline(always)]
    pub(super) fn insist(&mut self, post: impl Fn(&mut Self) -> photon::Result<()>) -> Result<()> {
        loop {
            match post(self) {
                Err(error) if error.is_busy() => {
                    self.endpoint.probe(Filter::LOCAL)?.map(Event::into_result).transpose()?;
                }
                outcome => return Ok(outcome?),
            }
        }
    }

    pub(super) fn tell(&mut self, id: u64) -> Result<()> {
        self.insist(|pair| pair.endpoint.notify(pair.peer, Notify::remote(id)))
    }

    /// Stamps a slot and puts it. The slot's last put must have arrived.
    #[inline(always)]
    pub(super) fn put(&mut self, id: u64, notify: Notify<'_>) -> Result<()> {
        let slot = self.stamp(id)?;
        self.insist(
            #[inline(always)]
            |pair| {
                let (from, to) = (pair.source.source(slot.clone())?, pair.peer_sink.at(slot.start));
                pair.endpoint.put_with_completion(pair.peer, from, to, notify)
            },
        )
    }

    /// Waits for the remote id `id`. False if [`STOP`] came instead.
    #[inline(always)]
    pub(super) fn take_id(&mut self, id: u64) -> Result<bool> {
        let found = self.next_id()?;
        ensure!(found == id || found == STOP, "the id {found} arrived in place of {id}");
        Ok(found == id)
    }

    /// Gets a slot, and waits for it.
    #[inline(always)]
    pub(super) fn get(&mut self) -> Result<()> {
        let to = self.sink.destination(0..self.bytes)?;
        self.endpoint.get(self.peer, to, self.peer_source.at(0))?;
        self.check_get(0)
    }

    /// Posts a get with the local id `id`. False if there is no room for it.
    #[inline(always)]
    pub(super) fn post_get(&mut self, id: u64) -> Result<bool> {
        let slot = self.slot(id);
        let (from, to) = (self.peer_source.at(slot.start), self.sink.destination(slot)?);
        match self.endpoint.get_with_completion(self.peer, to, from, Notify::local(id)) {
            Err(error) if error.is_busy() => Ok(false),
            outcome => Ok(outcome.map(|()| true)?),
        }
    }

    /// Reads the get `id`, and wipes its ends for the slot's next get.
    #[inline(always)]
    pub(super) fn check_get(&mut self, id: u64) -> Result<()> {
        self.touch.try_each(self.slot(id), |at| check(&self.sink, at, self.pattern(at)))?;
        Touch::Ends.try_each(self.slot(id), |at| Ok(self.sink.store(at, 0u64)?))
    }

    /// Adds 1 to a word of the peer's, to which `earlier` were added since [`begin`](Self::begin).
    #[inline(always)]
    pub(super) fn count(&mut self, earlier: u64) -> Result<()> {
        let old = self.endpoint.atomic(self.peer, self.peer_source.at(0), AtomicOp::Add(1))?;
        let expected = self.pattern(0).wrapping_add(earlier);
        ensure!(old == expected, "a fetch-add returned {old} in place of {expected}");
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::super::accumulate::Accumulates;
    use super::super::loops::{Puts, Transfer};
    use super::super::messages::Messages;
    use super::super::strided::Strided;
    use super::*;

    const BYTES: usize = 256;

    /// A rank that is its own peer.
    fn mirror(touch: Touch) -> Pair {
        let alone = photon::internal::bootstrap_from(|_| crate::info::alone());
        let photon = Photon::init_with(photon::Config::new(), alone).unwrap();
        Pair::new(&photon, BYTES, Memory::Alloc, touch).unwrap()
    }

    fn spoil(region: &Region, offset: usize) {
        region.store(offset, !region.load::<u8>(offset).unwrap()).unwrap();
    }

    #[test]
    fn a_wrong_byte_anywhere_in_a_get_is_caught() {
        for mut pair in [Touch::All, Touch::Ends].map(mirror) {
            for offset in 0..BYTES {
                pair.begin(BYTES, 1).unwrap();
                pair.get().and_then(|()| pair.check_gets()).unwrap();
                spoil(&pair.source, offset);
                assert!(pair.get().and_then(|()| pair.check_gets()).is_err(), "byte {offset}");
            }
        }
    }

    /// Whether a wrong byte at each offset is caught as it arrives. It has to be caught in the end.
    fn caught_at_once<T: Transfer>(touch: Touch, new: impl Fn(&mut Pair) -> T) -> Vec<bool> {
        let mut pair = mirror(touch);
        let one = |offset| {
            pair.begin(BYTES, 1).unwrap();
            let mut transfer = new(&mut pair);
            transfer.send(&mut pair, 0).unwrap();
            pair.endpoint.flush(0).unwrap();
            spoil(&pair.sink, offset);
            let at_once = transfer.take(&mut pair, 0).is_err();
            assert!(at_once || transfer.check(&mut pair, 1).is_err(), "byte {offset}");
            at_once
        };
        (0..BYTES).map(one).collect()
    }

    #[test]
    fn the_receiver_reads_every_cache_line_as_it_arrives_and_every_byte_in_the_end() {
        let words =
            |wanted: &[usize]| Vec::from_iter((0..BYTES).map(|at| wanted.contains(&(at / 8))));
        assert_eq!(caught_at_once(Touch::All, |_| Puts), words(&[0, 8, 16, 24, 31]));
        assert_eq!(caught_at_once(Touch::Ends, |_| Puts), words(&[0, 31]));
        let sums = |pair: &mut Pair| Accumulates::new(pair).unwrap();
        assert_eq!(caught_at_once(Touch::All, sums), words(&[0, 8, 16, 24, 31]));
        let strided = |_: &mut Pair| Strided::new(BYTES / 2, 64);
        assert_eq!(caught_at_once(Touch::All, strided), words(&[0, 7, 16, 23]));
    }

    #[test]
    fn a_wrong_byte_in_a_message_is_caught() {
        let mut pair = mirror(Touch::All);
        for (posted, offset) in [false, true].into_iter().flat_map(|p| [(p, 64), (p, 100)]) {
            pair.begin(BYTES, 1).unwrap();
            pair.stamp(0).unwrap();
            spoil(&pair.source, offset);
            pair.endpoint.send(0, &pair.source, 0).unwrap();
            let mut messages = Messages::new(posted);
            let outcome = messages.take(&mut pair, 0).and_then(|_| messages.check(&mut pair, 1));
            assert!(outcome.unwrap_err().to_string().contains("wrong data"));
        }
    }

    #[test]
    fn an_id_without_its_data_is_caught() {
        let mut pair = mirror(Touch::All);
        pair.begin(BYTES, 1).unwrap();
        Puts.send(&mut pair, 0).unwrap();
        assert!(Puts.take(&mut pair, 0).unwrap());
        pair.tell(1).unwrap();
        assert!(Puts.take(&mut pair, 1).unwrap_err().to_string().contains("wrong data"));
    }
}
