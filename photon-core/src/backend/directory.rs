//! Where a port finds its peers' addresses.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError};

use crate::{Result, error};

/// How many addresses are remembered of ranks that were only glanced at.
const RECENT: usize = 1024;

/// What a look-up may cost.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lookup {
    /// As [`Directory::get`].
    Keep,
    /// As [`Directory::glance`].
    Glance,
    /// As [`Directory::known`].
    Known,
}

type Source = dyn Fn(usize, Lookup) -> Result<Option<Vec<u8>>> + Send + Sync;

/// Every rank's [`Port::address`](super::Port::address) for one port index.
///
/// A look-up may have to ask the launcher, so nothing should go through all ranks.
#[derive(Clone)]
pub struct Directory {
    len: usize,
    source: Arc<Source>,
}

#[derive(Default)]
struct Cache {
    kept: BTreeMap<usize, Vec<u8>>,
    /// By rank modulo [`RECENT`].
    recent: BTreeMap<usize, (usize, Vec<u8>)>,
}

impl Cache {
    fn find(&self, rank: usize) -> Option<Vec<u8>> {
        let recent = self.recent.get(&(rank % RECENT)).filter(|(whose, _)| *whose == rank);
        self.kept.get(&rank).or(recent.map(|(_, address)| address)).cloned()
    }
}

impl Directory {
    /// One of `len` ranks, whose `source` gives `None` for an address that it does not have.
    pub fn new(
        len: usize,
        source: impl Fn(usize, Lookup) -> Result<Option<Vec<u8>>> + Send + Sync + 'static,
    ) -> Self {
        Self { len, source: Arc::new(source) }
    }

    /// One that calls `fetch` for the addresses that it does not remember.
    pub fn fetching(
        len: usize,
        fetch: impl Fn(usize) -> Result<Vec<u8>> + Send + Sync + 'static,
    ) -> Self {
        let cache = Mutex::<Cache>::default();
        Self::new(len, move |rank, lookup| {
            let cache = || cache.lock().unwrap_or_else(PoisonError::into_inner);
            let found = cache().find(rank);
            if lookup == Lookup::Known {
                return Ok(found);
            }
            let is_new = found.is_none();
            let address = found.map_or_else(|| fetch(rank), Ok)?;
            if lookup == Lookup::Keep {
                cache().kept.entry(rank).or_insert_with(|| address.clone());
            } else if is_new {
                cache().recent.insert(rank % RECENT, (rank, address.clone()));
            }
            Ok(Some(address))
        })
    }

    /// The number of ranks.
    #[expect(clippy::len_without_is_empty, reason = "a job has a rank")]
    pub fn len(&self) -> usize {
        self.len
    }

    /// The address of a rank that is being contacted. It is [known](Self::known) from then on.
    pub fn get(&self, rank: usize) -> Result<Vec<u8>> {
        self.look_up(rank, Lookup::Keep)?.ok_or_else(|| missing(rank))
    }

    /// The address of a rank for which no state is to be kept, beyond a bounded cache.
    pub fn glance(&self, rank: usize) -> Result<Vec<u8>> {
        self.look_up(rank, Lookup::Glance)?.ok_or_else(|| missing(rank))
    }

    /// The address of a rank, if it is to be had without asking.
    pub fn known(&self, rank: usize) -> Option<Vec<u8>> {
        self.look_up(rank, Lookup::Known).ok()?
    }

    /// Any of those three, for a source that passes look-ups on.
    pub fn look_up(&self, rank: usize, lookup: Lookup) -> Result<Option<Vec<u8>>> {
        if rank >= self.len {
            return Err(error!(InvalidArgument, "there is no rank {rank} among {}", self.len));
        }
        (self.source)(rank, lookup)
    }

    /// A `part` of each address.
    pub fn view(&self, part: impl Fn(&[u8]) -> Option<Vec<u8>> + Send + Sync + 'static) -> Self {
        let source = self.source.clone();
        Self::new(self.len, move |rank, lookup| Ok(source(rank, lookup)?.and_then(|it| part(&it))))
    }
}

fn missing(rank: usize) -> crate::Error {
    error!(PeerLost, "rank {rank} cannot be reached: it gave no address for this network")
        .with_peer(rank)
}

impl Default for Directory {
    fn default() -> Self {
        Self::new(0, |_, _| Ok(None))
    }
}

impl FromIterator<Box<[u8]>> for Directory {
    fn from_iter<T: IntoIterator<Item = Box<[u8]>>>(addresses: T) -> Self {
        let all: Box<[_]> = addresses.into_iter().collect();
        Self::new(all.len(), move |rank, _| Ok(Some(all[rank].to_vec())))
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicUsize;
    use std::sync::atomic::Ordering::Relaxed;

    use super::*;

    #[test]
    fn contacted_ranks_are_fetched_once_and_only_a_few_others_are_remembered() {
        let (size, fetches) = (3 * RECENT, Arc::new(AtomicUsize::new(0)));
        let count = fetches.clone();
        let whole = Directory::fetching(size, move |rank| {
            count.fetch_add(1, Relaxed);
            Ok([&[0xff][..], &rank.to_le_bytes()].concat())
        });
        let ports = whole.view(|address| Some(address[1..].to_vec()));
        assert_eq!((ports.known(7), fetches.load(Relaxed)), (None, 0));
        assert_eq!(ports.get(7).unwrap(), 7usize.to_le_bytes());
        for rank in (0..size).flat_map(|rank| [rank; 2]) {
            assert_eq!(ports.glance(rank).unwrap(), rank.to_le_bytes());
        }
        assert_eq!(ports.get(7).unwrap(), 7usize.to_le_bytes());
        assert_eq!(fetches.load(Relaxed), size);
        assert_eq!((0..size).filter_map(|rank| ports.known(rank)).count(), RECENT + 1);

        assert!(ports.get(size).is_err());
        assert_eq!(whole.view(|_| None).get(7).unwrap_err().peer(), Some(7));
    }
}
