//! The words through which two neighbours share the work of a rendezvous in one direction.
//!
//! While a post has a plain slice on *loan*, the receiver may read it in place. The sender can end the
//! loan at any moment by copying the rest to its pool, so a read counts only if the loan has outlasted it.
//!
//! A receiver that reads through the kernel posts half of the bytes as a *job*, which the sender writes
//! across if it is looking. Otherwise the receiver takes the job back.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU64, fence};

use crossbeam_utils::CachePadded;

const POSTED: u64 = 1;
const CLAIMED: u64 = 2;
const DONE: u64 = 3;
const FAILED: u64 = 4;
/// A message has fewer bytes than these bits can count.
const TAKEN_BITS: u32 = 41;

#[repr(C)]
struct Loan {
    /// One more than the transfer's number, or 0.
    name: AtomicU64,
    /// The bytes before this one are in the pool, unless the receiver has them already.
    filled: AtomicU64,
    /// The receiver's: the low bits of the name, above the bytes that it has.
    taken: AtomicU64,
    /// The receiver's: whether it cannot read through the kernel.
    refused: AtomicU64,
}

/// Some bytes of a transfer, and their place in the receiver's process.
#[derive(Clone, Copy)]
pub struct Job {
    pub number: u32,
    pub offset: usize,
    pub len: usize,
    pub to: u64,
}

#[repr(C)]
pub struct Board {
    loan: CachePadded<Loan>,
    /// The job's state, and then its fields.
    job: CachePadded<[AtomicU64; 5]>,
}

fn name(number: u32) -> u64 {
    u64::from(number) + 1
}

/// The sender's side.
impl Board {
    /// It comes before the offer is published.
    pub fn lend(&self, number: u32) {
        self.loan.filled.store(0, Relaxed);
        self.loan.taken.store(name(number.wrapping_sub(1)) << TAKEN_BITS, Relaxed);
        self.loan.name.store(name(number), Release);
    }

    pub fn is_refused(&self) -> bool {
        self.loan.refused.load(Relaxed) != 0
    }

    /// The bytes that the receiver has, if it has begun.
    pub fn taken(&self, number: u32) -> Option<usize> {
        let word = self.loan.taken.load(Acquire) ^ name(number) << TAKEN_BITS;
        (word >> TAKEN_BITS == 0).then_some(word as usize)
    }

    pub fn fill(&self, bytes: usize) {
        self.loan.filled.store(bytes as u64, Release);
    }

    /// After this, the slice may change.
    pub fn end_loan(&self) {
        self.loan.name.store(0, Release);
        fence(SeqCst);
    }

    /// The job, if there is one. It has to be [ended](Self::end_job).
    pub fn claim(&self) -> Option<Job> {
        let [state, fields @ ..] = &*self.job;
        (state.load(Relaxed) == POSTED)
            .then(|| state.compare_exchange(POSTED, CLAIMED, Acquire, Relaxed).ok())??;
        let [number, offset, len, to] = fields.each_ref().map(|field| field.load(Relaxed));
        Some(Job { number: number as u32, offset: offset as usize, len: len as usize, to })
    }

    pub fn end_job(&self, done: bool) {
        self.job[0].store(if done { DONE } else { FAILED }, Release);
    }
}

/// The receiver's side.
impl Board {
    /// How far the pool is filled, if the transfer is on loan. If not, all that is missing is there.
    pub fn filled(&self, number: u32) -> Option<usize> {
        // What was read before this, the count included, belongs to a loan that is still on.
        let filled = self.loan.filled.load(Acquire);
        fence(Acquire);
        (self.loan.name.load(Acquire) == name(number)).then_some(filled as usize)
    }

    pub fn set_taken(&self, number: u32, bytes: usize) {
        self.loan.taken.store(name(number) << TAKEN_BITS | bytes as u64, Release);
    }

    pub fn refuse(&self) {
        self.loan.refused.store(1, Relaxed);
    }

    pub fn post(&self, Job { number, offset, len, to }: Job) {
        let [state, fields @ ..] = &*self.job;
        fields
            .iter()
            .zip([number.into(), offset as u64, len as u64, to])
            .for_each(|(field, value)| field.store(value, Relaxed));
        state.store(POSTED, Release);
    }

    /// Takes the job back unless it is claimed. Says whether it was done, once that is known.
    pub fn recall(&self) -> Option<bool> {
        let state = &self.job[0];
        match state.load(Acquire) {
            POSTED => state.compare_exchange(POSTED, 0, Relaxed, Relaxed).ok().map(|_| false),
            CLAIMED => None,
            other => Some(other == DONE),
        }
    }
}
