//! A context's regions, and the counted references to them.
//!
//! Its lock is never held around a call into a backend, whose `malloc` may come back here through the
//! program's hooks. So whoever takes a region out drops it after letting go of the lock.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Mutex;

use api::{MappedRegion, Region, Result};

use crate::context::Context;
use crate::index::Index;

/// A start and a length.
pub type Range = (usize, u64);

struct Entry {
    region: Region,
    /// The registrations that it serves, each with its count.
    claims: BTreeMap<Range, usize>,
    /// Whether `photon_alloc` made it. Then only `photon_free` releases it.
    allocated: bool,
}

pub struct Registry {
    pub index: &'static Index,
    /// By the first word of the key.
    entries: BTreeMap<u64, Entry>,
    /// The region that serves each registered range. Where regions overlap, this keeps an
    /// unregistration from taking another's reference.
    served_by: BTreeMap<Range, u64>,
    /// The address and the handle of each region that is no allocation.
    registered: BTreeSet<(usize, u64)>,
    /// The region at each address that `photon_alloc` gave.
    allocations: BTreeMap<usize, u64>,
    /// The neighbours' regions to which C has pointers, by their keys, each with its address on the owner.
    pub mapped: BTreeMap<[u64; 2], (usize, MappedRegion)>,
    /// What was registered during an init that is still running.
    pub deferred: Option<Vec<Range>>,
    /// The second word of this rank's keys, and the thread that last unregistered a region.
    pub last_release: Option<(u64, libc::pthread_t)>,
}

pub fn this_thread() -> libc::pthread_t {
    // SAFETY: it has no preconditions.
    unsafe { libc::pthread_self() }
}

impl Registry {
    /// That of a context, which its init makes if it is the first.
    pub fn of(context: &Context) -> Result<&'static Mutex<Self>> {
        if let Some(registry) = context.registry.get() {
            return Ok(registry);
        }
        let registry = Self {
            index: Index::new()?,
            entries: BTreeMap::new(),
            served_by: BTreeMap::new(),
            registered: BTreeSet::new(),
            allocations: BTreeMap::new(),
            mapped: BTreeMap::new(),
            deferred: None,
            last_release: None,
        };
        Ok(context.registry.get_or_init(|| Box::leak(Box::new(Mutex::new(registry)))))
    }

    pub fn insert(&mut self, region: Region, allocated: bool) {
        let (remote, start) = (region.remote(), region.as_ptr().addr());
        let handle = remote.key()[0];
        self.index.insert(remote.key(), remote.address(), remote.len() as u64);
        self.entries.insert(handle, Entry { region, claims: BTreeMap::new(), allocated });
        if allocated {
            self.allocations.insert(start, handle);
        } else {
            self.registered.insert((start, handle));
        }
    }

    fn remove(&mut self, handle: u64) -> Option<Region> {
        let Entry { region, claims, allocated } = self.entries.remove(&handle)?;
        self.index.remove(handle);
        claims.keys().for_each(|range| _ = self.served_by.remove(range));
        if allocated {
            self.allocations.remove(&region.as_ptr().addr());
        } else {
            self.registered.remove(&(region.as_ptr().addr(), handle));
        }
        Some(region)
    }

    /// Takes out every region, with whether it is an allocation.
    pub fn clear(&mut self) -> Vec<(Region, bool)> {
        self.mapped.clear();
        let all: Vec<_> = self.entries.iter().map(|(&handle, it)| (handle, it.allocated)).collect();
        all.into_iter()
            .filter_map(|(handle, allocated)| Some((self.remove(handle)?, allocated)))
            .collect()
    }

    /// The length of the allocation that starts there.
    pub fn allocation(&self, start: usize) -> Option<usize> {
        Some(self.entries.get(self.allocations.get(&start)?)?.region.len())
    }

    pub fn remove_allocation(&mut self, start: usize) -> Option<Region> {
        self.remove(*self.allocations.get(&start)?)
    }

    /// A registration that keeps any of the bytes of an allocation exposed.
    pub fn registration_in(&self, start: usize, len: usize) -> Option<Range> {
        let claim = |handle: u64| self.entries.get(&handle)?.claims.keys().next().copied();
        let around = self.index.search(start as u64, 1, |handle| claim(handle).is_some());
        let inside = || self.registered.range((start, 0)..(start + len, 0)).next().map(|it| it.1);
        claim(around.map(|found| found.key[0]).or_else(inside)?)
    }

    fn around(&self, range: Range) -> Option<u64> {
        let found = || self.index.find(range.0, range.1).map(|found| found.key[0]);
        self.served_by.get(&range).copied().or_else(found)
    }

    /// Adds a reference to the region around `range`, if there is one.
    pub fn claim(&mut self, range: Range) -> Option<()> {
        let handle = self.around(range)?;
        *self.entries.get_mut(&handle)?.claims.entry(range).or_default() += 1;
        self.served_by.insert(range, handle);
        Some(())
    }

    /// Drops a reference. The inner option is the region, if that was its last.
    pub fn unclaim(&mut self, range: Range) -> Option<Option<Region>> {
        let handle = self.around(range)?;
        let entry = self.entries.get_mut(&handle)?;
        let exact = entry.claims.contains_key(&range);
        let range = if exact { range } else { *entry.claims.keys().next_back()? };
        let count = entry.claims.get_mut(&range)?;
        *count -= 1;
        if *count == 0 {
            entry.claims.remove(&range);
            self.served_by.remove(&range);
        }
        if !entry.claims.is_empty() || entry.allocated {
            return Some(None);
        }
        self.last_release = Some((entry.region.remote().key()[1], this_thread()));
        Some(self.remove(handle))
    }
}
