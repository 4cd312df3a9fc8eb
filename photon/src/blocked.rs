//! The calls that are waiting just now, so that another thread can say which.

use std::sync::Mutex;
use std::time::Duration;

use photon_core::host::Host;
use photon_sys::lock;
use slab::Slab;

use crate::system::System;

/// A blocking call.
#[derive(Clone, Copy)]
pub struct Call {
    pub name: &'static str,
    pub endpoint: Option<usize>,
    pub peer: Option<usize>,
}

impl Call {
    /// One of the rank as a whole.
    pub const fn of_rank(name: &'static str) -> Self {
        Self { name, endpoint: None, peer: None }
    }
}

struct Entry {
    call: Call,
    /// By the system's clock.
    since: Duration,
    warned: bool,
}

#[derive(Default)]
struct List {
    entries: Slab<Entry>,
    /// Whether the progress thread will look at them unasked.
    watched: bool,
}

#[derive(Default)]
pub struct BlockedCalls(Mutex<List>);

/// Keeps a call among them.
pub struct Blocked<'a> {
    system: &'a System,
    key: usize,
}

impl<'a> Blocked<'a> {
    /// Notes a call that has waited for that long.
    #[cold]
    pub fn new(call: Call, waited: Duration, system: &'a System) -> Self {
        let (since, warns) =
            (system.now().saturating_sub(waited), tracing::enabled!(tracing::Level::WARN));
        system.timeline.iter().for_each(|timeline| timeline.begin_wait(call, since));
        let mut list = lock(&system.blocked.0);
        if warns && !std::mem::replace(&mut list.watched, true) {
            system.alarm.raise();
        }
        Self { system, key: list.entries.insert(Entry { call, since, warned: false }) }
    }
}

impl Drop for Blocked<'_> {
    #[cold]
    fn drop(&mut self) {
        lock(&self.system.blocked.0).entries.remove(self.key);
        self.system.timeline.iter().for_each(|timeline| timeline.end_wait(self.system.now()));
    }
}

impl BlockedCalls {
    /// Each call, and when it began to wait.
    pub fn list(&self) -> Vec<(Call, Duration)> {
        lock(&self.0).entries.iter().map(|(_, entry)| (entry.call, entry.since)).collect()
    }

    /// Whether a call has newly waited for longer than `timeout`, and when to look again.
    pub fn look(&self, now: Duration, timeout: Duration) -> (bool, Option<Duration>) {
        let (mut list, mut overdue, mut next) = (lock(&self.0), false, None);
        if list.watched {
            for (_, entry) in list.entries.iter_mut().filter(|(_, entry)| !entry.warned) {
                let due = entry.since + timeout;
                entry.warned = due <= now;
                overdue |= entry.warned;
                next = next.into_iter().chain((!entry.warned).then_some(due)).min();
            }
            list.watched = next.is_some();
        }
        (overdue, next)
    }
}
