//! A peer's open operations, and the order in which they take their turns.
//!
//! An operation waits in `work` until its keys are resolved and its fragments are issued. If it has
//! a remote id it also waits in `records`, which keeps the posting order. A flush waits for all that
//! was started before it, except for messages that wait for the peer's program. A fence is a flush that does so in `work`, and so holds back the rest.

use std::collections::VecDeque;

use slab::Slab;

use super::op::{Next, Op};
use crate::engine::completions::Completer;
use crate::engine::proto::flush::Kind;

#[derive(Default)]
pub struct Ordering {
    ops: Slab<Op>,
    work: VecDeque<usize>,
    records: VecDeque<usize>,
    flushes: Vec<usize>,
    fences: usize,
    sequence: u64,
    /// The operations that have not ended, those of a single fragment included.
    open: usize,
    /// How many of those flushes do not wait for.
    excused: usize,
}

impl Ordering {
    pub fn open(&self) -> usize {
        self.open
    }

    /// How many of those are in the queues.
    pub fn queued(&self) -> usize {
        self.ops.len()
    }

    /// Whether a post may pass the queues.
    pub fn is_clear(&self) -> bool {
        self.records.is_empty() && self.fences == 0
    }

    pub fn has_flushes(&self) -> bool {
        !self.flushes.is_empty()
    }

    pub fn op(&mut self, id: usize) -> &mut Op {
        &mut self.ops[id]
    }

    pub fn ops(&self) -> impl Iterator<Item = &Op> {
        self.ops.iter().map(|(_, op)| op)
    }

    pub fn ops_mut(&mut self) -> impl Iterator<Item = (usize, &mut Op)> {
        self.ops.iter_mut()
    }

    /// Gives an operation its place in the posting order.
    #[inline(always)]
    pub fn begin(&mut self) -> u64 {
        self.open += 1;
        self.sequence += 1;
        self.sequence
    }

    /// Notes the end of the operation in that place.
    #[inline(always)]
    pub fn end(&mut self, sequence: u64) {
        self.open -= 1;
        self.release_flushes(sequence);
    }

    /// Has flushes go on without an operation.
    pub fn excuse(&mut self, id: usize) {
        if !std::mem::replace(&mut self.ops[id].is_excused, true) {
            self.excused += 1;
            self.release_flushes(self.ops[id].sequence());
        }
    }

    #[inline(always)]
    fn release_flushes(&mut self, sequence: u64) {
        for &flush in &self.flushes {
            if self.ops[flush].sequence() > sequence {
                self.ops[flush].end_earlier();
            }
        }
    }

    pub fn start(&mut self, mut op: Op, completer: Completer) {
        let (id, earlier, flush) = (self.ops.vacant_key(), self.open - self.excused, op.as_flush());
        op.begin(self.begin(), earlier, completer);
        self.flushes.extend(flush.map(|_| id));
        self.fences += usize::from(flush == Some(Kind::Fence));
        self.work.extend(matches!(flush, None | Some(Kind::Fence)).then_some(id));
        self.records.extend(op.is_ordered().then_some(id));
        self.ops.insert(op);
    }

    pub fn next_to_issue(&self) -> Option<usize> {
        self.work.front().copied()
    }

    pub fn pop_issued(&mut self) {
        self.work.pop_front();
    }

    pub fn next_record(&self) -> Option<usize> {
        self.records.front().copied()
    }

    pub fn pop_record(&mut self) {
        self.records.pop_front();
    }

    /// The oldest flush that has yet to be issued. A fence is issued in its turn as work.
    pub fn next_flush(&self, after: u64) -> Option<usize> {
        self.flushes.iter().copied().find(|&id| {
            let op = &self.ops[id];
            op.sequence() > after && !op.is_issued() && op.as_flush() != Some(Kind::Fence)
        })
    }

    /// Moves an operation to where it belongs next, or gives it if it is finished.
    pub fn route(&mut self, id: usize, next: Next) -> Option<Op> {
        match next {
            Next::Wait => {}
            // At the front, since a fence behind it waits for it.
            Next::Issue => self.work.push_front(id),
            // Ahead of later operations' records: those may be behind a fence that waits for it.
            Next::Record => {
                let sequence = self.ops[id].sequence();
                let place = self.records.partition_point(|&id| self.ops[id].sequence() < sequence);
                self.records.insert(place, id);
            }
            Next::Finish => {
                self.flushes.retain(|&flush| flush != id);
                self.fences -= usize::from(self.ops[id].as_flush() == Some(Kind::Fence));
                self.excused -= usize::from(self.ops[id].is_excused);
                return Some(self.ops.remove(id));
            }
        }
        None
    }
}
