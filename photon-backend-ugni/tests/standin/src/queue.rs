//! Completion queues, and the bits of their entries.

use std::collections::{HashMap, VecDeque};
use std::sync::{Mutex, MutexGuard};

// Below these flags, an entry has the number of its post in bits 55-32, and 32 bits of data.
pub const FAILED: u64 = 1 << 60;
pub const RECOVERABLE: u64 = 1 << 61;
pub const UNREACHABLE: u64 = 1 << 62;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Source,
    Destination,
}

#[derive(Default)]
pub struct Contents {
    pub entries: VecDeque<u64>,
    pub capacity: usize,
    pub overrun: bool,
    role: Option<Role>,
    /// The descriptors that the library holds, by the number of their post.
    pub posted: HashMap<u64, usize>,
    pub posts: u64,
}

impl Contents {
    /// A queue takes source events or remote events, never both.
    pub fn take_role(&mut self, role: Role) -> bool {
        *self.role.get_or_insert(role) == role
    }

    pub fn push(&mut self, entry: u64) {
        if self.entries.len() < self.capacity {
            self.entries.push_back(entry);
        } else {
            self.overrun = true;
        }
    }
}

#[derive(Default)]
pub struct Queue(Mutex<Contents>);

impl Queue {
    pub fn lock(&self) -> MutexGuard<'_, Contents> {
        self.0.lock().unwrap()
    }
}
