//! The fragments that wait for a peer's reply or a device's report, by number.

use std::sync::Arc;

use slab::Slab;

use super::completions::Completer;
use super::transport::Staged;
use crate::memory::Memory;
use crate::shape::Cursor;

/// How many commands may await one peer's replies. It bounds what the peer has to queue.
pub const MAX_COMMANDS: usize = 64;

/// What every open operation has.
pub struct Head {
    /// The posting order among one peer's operations.
    pub sequence: u64,
    /// The bytes to move.
    pub len: usize,
    pub completer: Completer,
}

/// Whose fragment it is.
pub enum Owner {
    /// The operation's with this number.
    Op(usize),
    /// It is a whole operation by itself, which keeps this memory alive.
    Itself(Head, Option<Arc<Memory>>),
    /// The rendezvous' with this number.
    Transfer(u32),
    Nobody,
}

/// What a fragment waits for.
#[derive(Clone, Copy)]
#[must_use]
pub enum Awaited {
    /// What this key stands for.
    Rkey([u64; 2]),
    /// A software write's acknowledgement.
    Ack,
    /// A software read's bytes, with the place and the number of those still to come.
    Data { to: *mut u8, left: usize },
    /// The same for a read that was given up.
    Unwanted { left: usize },
    /// The same for packed parts, from this place in that segment of their operation on.
    Parts { segment: usize, cursor: Cursor, left: usize },
    /// A software atomic's old value, whose `size` bytes also go to `to` unless that is null.
    Value { to: *mut u8, size: usize },
    /// The answer to a flush, which covers the peer's writes up to this count.
    Flush { covers: u64 },
    /// The end of a device's transfer. Staged bytes that were read go on to their place.
    Transfer { staged: Option<Staged>, copy_out: Option<(*mut u8, usize)> },
    /// The end of a device's atomic.
    Atomic(Staged),
}

impl Awaited {
    /// Whether the port ends it, and not the peer's reply.
    pub fn is_device(&self) -> bool {
        matches!(self, Self::Transfer { .. } | Self::Atomic(_))
    }

    /// Has what comes back for it go nowhere.
    pub fn discard(&mut self) {
        match self {
            Self::Data { left, .. } => *self = Self::Unwanted { left: *left },
            Self::Value { to, .. } => *to = std::ptr::null_mut(),
            Self::Transfer { copy_out, .. } => *copy_out = None,
            _ => {}
        }
    }

    #[inline(always)]
    pub fn staged(&self) -> Option<Staged> {
        match *self {
            Self::Transfer { staged, .. } => staged,
            Self::Atomic(staged) => Some(staged),
            _ => None,
        }
    }
}

#[derive(Default)]
pub struct Inflight {
    fragments: Slab<(Owner, Awaited)>,
    commands: usize,
    staged: usize,
}

impl Inflight {
    pub fn len(&self) -> usize {
        self.fragments.len()
    }

    /// How many await a reply.
    pub fn commands(&self) -> usize {
        self.commands
    }

    /// How many hold a staging slot.
    pub fn staged(&self) -> usize {
        self.staged
    }

    /// The number that the next one gets.
    pub fn next_number(&self) -> u32 {
        self.fragments.vacant_key() as u32
    }

    #[inline(always)]
    pub fn insert(&mut self, owner: Owner, awaited: Awaited) {
        self.commands += usize::from(!awaited.is_device());
        self.staged += usize::from(awaited.staged().is_some());
        self.fragments.insert((owner, awaited));
    }

    pub fn get(&mut self, number: u32) -> Option<(&Owner, &mut Awaited)> {
        self.fragments.get_mut(number as usize).map(|(owner, awaited)| (&*owner, awaited))
    }

    #[inline(always)]
    pub fn remove(&mut self, number: u32) -> (Owner, Awaited) {
        let (owner, awaited) = self.fragments.remove(number as usize);
        self.commands -= usize::from(!awaited.is_device());
        self.staged -= usize::from(awaited.staged().is_some());
        (owner, awaited)
    }

    /// Takes a fragment from its owner, and has what comes back for it go nowhere.
    pub fn disown(&mut self, number: u32) -> Owner {
        let (owner, awaited) = &mut self.fragments[number as usize];
        awaited.discard();
        std::mem::replace(owner, Owner::Nobody)
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = (&Owner, &mut Awaited)> {
        self.fragments.iter_mut().map(|(_, (owner, awaited))| (&*owner, awaited))
    }

    /// The numbers of the device's fragments, or of the others.
    pub fn numbers(&self, of_device: bool) -> Vec<u32> {
        let picked = self.fragments.iter().filter(|(_, each)| each.1.is_device() == of_device);
        picked.map(|(number, _)| number as u32).collect()
    }
}
