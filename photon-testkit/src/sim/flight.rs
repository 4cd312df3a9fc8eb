//! An operation under way, and the steps by which it ends.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use photon_core::backend::{Atomics, DeviceAtomic, DeviceKey, PortEvent, RemotePlace, Token};
use photon_core::{Result, error};

use super::Damage;
use super::memory::{Denied, copy, snapshot};
use super::state::{End, Link, State};

#[derive(Clone, Copy)]
pub(super) enum Work {
    Write { immediate: Option<u64>, report_early: bool, damage: Option<Damage> },
    Read,
    Atomic(DeviceAtomic),
}

pub(super) struct Flight {
    work: Work,
    local: (usize, DeviceKey),
    remote: RemotePlace,
    len: usize,
    /// Present until it is reported.
    pub token: Option<Token>,
    /// The source of a write, once the device has taken it.
    pub taken: Option<Vec<u8>>,
    /// The bytes that have not moved yet.
    left: Range<usize>,
    /// The word as a device without coherence read it, and `atomics_applied` at that time.
    seen: Option<(u64, u64)>,
    /// The link's clock at its next step.
    pub due: u64,
}

impl Flight {
    pub fn new(
        work: Work,
        local: (usize, DeviceKey),
        remote: RemotePlace,
        len: usize,
        token: Option<Token>,
    ) -> Self {
        Self { work, local, remote, len, token, taken: None, left: 0..len, seen: None, due: 0 }
    }

    pub fn is_write(&self) -> bool {
        matches!(self.work, Work::Write { .. })
    }

    /// Applies `damage` if this is a write.
    pub fn spoil(&mut self, with: Damage) {
        if let Work::Write { damage, .. } = &mut self.work {
            *damage = Some(with);
        }
    }

    pub fn is_atomic(&self) -> bool {
        matches!(self.work, Work::Atomic(_))
    }

    /// The same operation over again, which nobody is told of.
    ///
    /// # Safety
    /// The source of a write is readable.
    pub unsafe fn echo(&self) -> Self {
        // SAFETY: the caller's.
        let source = || unsafe { snapshot(self.local.0, self.len) };
        let taken = self.is_write().then(source);
        Self { taken, ..Self::new(self.work, self.local, self.remote, self.len, None) }
    }

    pub fn len(&self) -> usize {
        self.len
    }
}

impl State {
    /// Takes the steps that are due on a link.
    pub(super) fn advance(&mut self, link: usize) {
        self.links[link].clock += 1;
        let Link { from, to, clock, .. } = self.links[link];
        let ordered = self.capabilities.ordered_writes;
        let mut flights = std::mem::take(&mut self.links[link].flights);
        let (mut behind, mut broken) = (false, false);
        flights.retain_mut(|flight| {
            let in_line = ordered && flight.is_write();
            while !broken && flight.due <= clock {
                if flight.left.is_empty() {
                    self.report(from, flight, Ok(()));
                    self.queues(from).held -= 1;
                    return false;
                }
                match self.step(from, to, flight, in_line && behind) {
                    Ok(true) => {}
                    Ok(false) => break,
                    Err(error) => {
                        broken = in_line && self.capabilities.follows(flight.len);
                        self.report(from, flight, Err(error));
                        self.queues(from).held -= 1;
                        return false;
                    }
                }
                if self.random.u8(..4) == 0 {
                    flight.due = clock + u64::from(self.random.u32(..=self.faults.delay));
                }
            }
            behind |= in_line && !flight.left.is_empty();
            true
        });
        self.links[link].flights = flights;
        if broken {
            self.sever(link, true);
        }
    }

    fn report(&mut self, from: End, flight: &mut Flight, outcome: Result<()>) {
        if let Some(token) = flight.token.take() {
            self.queues(from).push(PortEvent::Done(token, outcome));
        }
    }

    /// Takes one step; false if it must wait for an earlier write.
    fn step(&mut self, from: End, to: End, flight: &mut Flight, behind: bool) -> Result<bool> {
        match flight.work {
            Work::Write { immediate, report_early, damage } => {
                if flight.taken.is_none() && (report_early || damage.is_some()) {
                    let source = self.local(from, flight)?;
                    // SAFETY: `local` found the range registered, and the lock keeps it so.
                    flight.taken = Some(unsafe { snapshot(source, flight.len) });
                } else if report_early && flight.token.is_some() {
                    self.report(from, flight, Ok(()));
                } else if behind {
                    return Ok(false);
                } else {
                    self.land(from, to, flight, immediate, damage)?;
                }
            }
            Work::Read => {
                let (source, target) = (self.remote(from, to, flight)?, self.local(from, flight)?);
                self.move_fragment(flight, source, target, source);
            }
            Work::Atomic(operation) => self.apply(from, to, flight, operation)?,
        }
        Ok(true)
    }

    fn land(
        &mut self,
        from: End,
        to: End,
        flight: &mut Flight,
        immediate: Option<u64>,
        damage: Option<Damage>,
    ) -> Result<()> {
        let target = self.remote(from, to, flight)?;
        match (damage, &mut flight.taken) {
            (Some(Damage::Drop), _) => {
                flight.left = 0..0;
                return Ok(());
            }
            (Some(Damage::Corrupt), Some(bytes)) if flight.left.len() == flight.len => {
                bytes[flight.len / 2] ^= 0xff;
            }
            _ => {}
        }
        let source = match &flight.taken {
            Some(bytes) => bytes.as_ptr() as usize,
            None => self.local(from, flight)?,
        };
        self.move_fragment(flight, source, target, target);
        if let Some(immediate) = immediate.filter(|_| flight.left.is_empty()) {
            self.queues(to).push(PortEvent::Immediate(immediate));
        }
        Ok(())
    }

    /// Moves the head or the tail of what is left, cut between two words of `remote`, or all of it.
    fn move_fragment(&mut self, flight: &mut Flight, source: usize, target: usize, remote: usize) {
        let Range { start, end } = flight.left;
        let cut = ((remote + self.random.usize(start..end)) & !7).saturating_sub(remote);
        let whole = self.faults.delay == 0 || cut <= start;
        let fragment;
        (fragment, flight.left) = match self.random.u8(..5) {
            0 if !whole => (start..cut, cut..end),
            1 | 2 if !whole => (cut..end, start..cut),
            _ => (start..end, 0..0),
        };
        // SAFETY: the caller has just found both ranges registered or owned by the flight, and
        // the lock keeps them so.
        unsafe { copy(source + fragment.start, target + fragment.start, fragment.len()) };
    }

    fn apply(
        &mut self,
        from: End,
        to: End,
        flight: &mut Flight,
        operation: DeviceAtomic,
    ) -> Result<()> {
        let (word, result) = (self.remote(from, to, flight)?, self.local(from, flight)?);
        // SAFETY: the word is registered, and its alignment was checked at the post.
        let word = unsafe { AtomicU64::from_ptr(word as *mut u64) };
        let update = |old: u64| match operation {
            DeviceAtomic::FetchAdd(addend) => Some(old.wrapping_add(addend)),
            DeviceAtomic::CompareSwap { expected, new } => (old == expected).then_some(new),
        };
        let applied = &mut self.nodes[to.0].atomics_applied;
        let old = if self.capabilities.atomics == Atomics::Coherent {
            word.fetch_update(SeqCst, SeqCst, update).unwrap_or_else(|old| old)
        } else {
            // Reading in one step and writing in the next loses a CPU's update in between.
            let Some((seen, then)) = flight.seen else {
                flight.seen = Some((word.load(SeqCst), *applied));
                return Ok(());
            };
            let old = if then == *applied { seen } else { word.load(SeqCst) };
            update(old).inspect(|&new| word.store(new, SeqCst));
            old
        };
        *applied += 1;
        // SAFETY: the result is registered, and aligned as checked at the post. The contract
        // lets a port use all four of its words.
        unsafe { (result as *mut [u64; 4]).write([old, !0, !0, !0]) };
        flight.left = 0..0;
        Ok(())
    }

    fn local(&mut self, from: End, flight: &Flight) -> Result<usize> {
        let (address, key) = flight.local;
        if self.areas.covers(from, key, address, flight.len) {
            return Ok(address);
        }
        self.note(from.0, "local memory was released under an operation");
        Err(error!(Transport, "the local memory of an operation is no longer registered"))
    }

    fn remote(&mut self, from: End, to: End, flight: &Flight) -> Result<usize> {
        self.areas.resolve(to, flight.remote, flight.len).map_err(|denied| {
            if let Denied::Breach(breach) = denied {
                self.note(from.0, breach);
            }
            error!(InvalidKey, "rank {} denies access to that memory", to.0).with_peer(to.0)
        })
    }
}
