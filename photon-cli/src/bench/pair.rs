//! One rank's side of a benchmark: its memory, single steps, and the checks on the data.

use std::time::Duration;

use anyhow::{Result, bail, ensure};
use photon::{AtomicOp, Endpoint, Event, Filter, Notify, PeerState, Photon, Region, RemoteRegion};

/// Ids of transfers count up from 0, so these two are free.
pub(super) const STOP: u64 = u64::MAX;
const READY: u64 = u64::MAX - 1;

/// After this many empty probes a rank waits instead, and looks whether its peer has left.
const SPINS: u32 = 1 << 20;

/// Data always moves from a slot of one rank's `source` to the same slot of the other's `sink`.
pub(super) struct Pair {
    endpoint: Endpoint,
    peer: usize,
    source: Region,
    sink: Region,
    peer_source: RemoteRegion,
    peer_sink: RemoteRegion,
    /// The length of a slot, a multiple of 8.
    bytes: usize,
    /// One less than the number of slots, which is a power of two.
    slot_mask: u64,
    /// Differs between measurements, so that stale data fails the check.
    salt: u64,
}

/// What a source holds at `offset`; never 0.
fn pattern(salt: u64, offset: usize) -> u64 {
    (salt << 40 | offset as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15) | 1
}

#[inline(always)]
fn check(region: &Region, offset: usize, expected: u64) -> Result<()> {
    let found: u64 = region.load(offset)?;
    ensure!(found == expected, "wrong data at byte {offset}: {found:#x} in place of {expected:#x}");
    Ok(())
}

impl Pair {
    pub(super) fn new(photon: &Photon, room: usize) -> Result<Self> {
        let (peer, source, sink) = (1 - photon.rank(), photon.alloc(room)?, photon.alloc(room)?);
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
            self.source.store(offset, pattern(self.salt, offset))?;
        }
        self.meet()
    }

    pub(super) fn meet(&mut self) -> Result<()> {
        self.tell(READY)?;
        let id = self.next_id()?;
        ensure!(id == READY, "the id {id} arrived where none was due");
        Ok(())
    }

    /// The offsets of the first and the last word of transfer `id`.
    #[inline(always)]
    fn ends(&self, id: u64) -> [usize; 2] {
        let start = (id & self.slot_mask) as usize * self.bytes;
        [start, start + self.bytes - 8]
    }

    /// Checks every word between the ends of every slot; the ends were checked as they arrived.
    pub(super) fn check_slots(&self) -> Result<()> {
        let inner = |[first, last]: [usize; 2]| (first + 8..last).step_by(8);
        let mut offsets = (0..=self.slot_mask).flat_map(|slot| inner(self.ends(slot)));
        offsets.try_for_each(|offset| check(&self.sink, offset, pattern(self.salt, offset)))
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
        self.sleep_for_id()
    }

    #[cold]
    fn sleep_for_id(&mut self) -> Result<u64> {
        loop {
            let left = self.endpoint.peer_state(self.peer)? == PeerState::Left;
            match self.endpoint.wait(Duration::from_secs(1))?.map(Event::into_result).transpose()? {
                Some(Event::Remote { id, .. } | Event::Local { id, .. }) => return Ok(id),
                None if left => bail!("rank {} has given up", self.peer),
                _ => {}
            }
        }
    }

    /// Repeats a post that has no local id until it is accepted.
    #[inline(always)]
    fn insist(&mut self, post: impl Fn(&mut Self) -> photon::Result<()>) -> Result<()> {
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

    /// Puts a slot, stamped at both ends. The peer must have answered the slot's last put.
    #[inline(always)]
    pub(super) fn put(&mut self, id: u64) -> Result<()> {
        let [first, last] = self.ends(id);
        let stamp = pattern(self.salt, 0) ^ id;
        self.source.store(first, stamp)?;
        self.source.store(last, stamp)?;
        self.insist(
            #[inline(always)]
            |pair| {
                let (from, to) = (pair.source.source(first..last + 8)?, pair.peer_sink.at(first));
                pair.endpoint.put_with_completion(pair.peer, from, to, Notify::remote(id))
            },
        )
    }

    /// Waits for the put `id` and checks its stamps. False if [`STOP`] came instead.
    #[inline(always)]
    pub(super) fn take_put(&mut self, id: u64) -> Result<bool> {
        match self.next_id()? {
            STOP => return Ok(false),
            found => ensure!(found == id, "the id {found} arrived in place of {id}"),
        }
        let ([first, last], stamp) = (self.ends(id), pattern(self.salt, 0) ^ id);
        check(&self.sink, first, stamp)?;
        check(&self.sink, last, stamp).map(|()| true)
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
        let [first, last] = self.ends(id);
        let (to, from) = (self.sink.destination(first..last + 8)?, self.peer_source.at(first));
        match self.endpoint.get_with_completion(self.peer, to, from, Notify::local(id)) {
            Err(error) if error.is_busy() => Ok(false),
            outcome => Ok(outcome.map(|()| true)?),
        }
    }

    /// Checks the ends of the get `id`, and wipes them for the slot's next get.
    #[inline(always)]
    pub(super) fn check_get(&mut self, id: u64) -> Result<()> {
        let [first, last] = self.ends(id);
        check(&self.sink, first, pattern(self.salt, first))?;
        check(&self.sink, last, pattern(self.salt, last))?;
        self.sink.store(first, 0u64)?;
        Ok(self.sink.store(last, 0u64)?)
    }

    /// Adds 1 to a word of the peer's, to which `earlier` were added since [`begin`](Self::begin).
    #[inline(always)]
    pub(super) fn count(&mut self, earlier: u64) -> Result<()> {
        let old = self.endpoint.atomic(self.peer, self.peer_source.at(0), AtomicOp::Add(1))?;
        let expected = pattern(self.salt, 0).wrapping_add(earlier);
        ensure!(old == expected, "a fetch-add returned {old} in place of {expected}");
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A rank that is its own peer.
    fn mirror() -> Pair {
        let alone = photon::internal::bootstrap_from(|_| crate::info::alone());
        let photon = Photon::init_with(photon::Config::new(), alone).unwrap();
        let (source, sink) = (photon.alloc(64).unwrap(), photon.alloc(64).unwrap());
        let (peer_source, peer_sink, endpoint) =
            (source.remote(), sink.remote(), photon.endpoint(0).unwrap());
        Pair {
            endpoint,
            peer: 0,
            source,
            sink,
            peer_source,
            peer_sink,
            bytes: 0,
            slot_mask: 0,
            salt: 0,
        }
    }

    #[test]
    fn a_wrong_byte_anywhere_in_a_transfer_is_caught() {
        let mut pair = mirror();
        for offset in 0..64 {
            pair.begin(64, 1).unwrap();
            pair.get().and_then(|()| pair.check_slots()).unwrap();
            pair.source.store(offset, !pair.source.load::<u8>(offset).unwrap()).unwrap();
            assert!(pair.get().and_then(|()| pair.check_slots()).is_err(), "byte {offset}");
        }
    }

    #[test]
    fn an_id_without_its_data_is_caught() {
        let mut pair = mirror();
        pair.begin(64, 1).unwrap();
        pair.put(0).unwrap();
        assert!(pair.take_put(0).unwrap());
        pair.tell(1).unwrap();
        assert!(pair.take_put(1).unwrap_err().to_string().contains("wrong data"));
    }
}
