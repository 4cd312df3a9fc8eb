//! Who copies a get from a neighbour's own memory: the kernel, or the owner's CPU.
//!
//! The kernel pins each page, which takes longer than the owner's two copies on some CPUs and less on
//! others. The owner may also be away. So gets are timed, in windows, and the slower reader gets a window
//! ever more rarely.

use std::ops::RangeInclusive;
use std::time::Duration;

use super::rkeys::Rkey;
use crate::host::Host;
use crate::layout::BOUNCE_BYTES;
use crate::wire::MAX_PAYLOAD;

/// The lengths for which there is a choice. The owner copies all others.
pub const KERNEL_READS: RangeInclusive<usize> = MAX_PAYLOAD + 1..=256 << 10;
/// Each power of two among them has a choice of its own.
const CLASSES: usize = (*KERNEL_READS.end() / MAX_PAYLOAD).ilog2() as usize;
const WINDOW: usize = 8;
/// The windows before the slower reader's next one: at first, and at most.
const FIRST_LEAD: u16 = 4;
const LONGEST_LEAD: u16 = 512;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Reader {
    #[default]
    Kernel,
    Owner,
}

/// A get that the owner was asked for, though the kernel could read it.
#[derive(Clone, Copy)]
pub struct Asked {
    /// That of its fragment.
    pub number: u32,
    pub rkey: Rkey,
    pub offset: u64,
    pub len: usize,
    pub start: Duration,
}

#[derive(Clone, Copy, Default)]
struct Choice {
    reader: Reader,
    /// Nanoseconds per KiB: of this window's gets, and by reader the median of its last window.
    window: [u32; WINDOW],
    timed: u8,
    costs: [u32; 2],
    /// The windows since the reader changed, and after how many it does so again.
    windows: u16,
    lead: u16,
}

impl Choice {
    /// Ends a window. Until the bounce ring `is_warm`, the owner is slowed by its page faults.
    fn judge(&mut self, cost: u32, is_warm: bool) {
        // The owner's CPU has other work, so it has to be well ahead.
        let (cost, other) = match self.reader {
            Reader::Kernel => (cost, Reader::Owner),
            Reader::Owner => (cost.saturating_add(cost / 4), Reader::Kernel),
        };
        (self.costs[self.reader as usize], self.timed) = (cost, 0);
        self.windows += 1;
        let rival = self.costs[other as usize];
        let is_due = self.windows >= self.lead.max(FIRST_LEAD);
        if is_due && is_warm {
            self.lead = (self.windows * 2).min(LONGEST_LEAD);
        }
        if is_due || (1..cost).contains(&rival) {
            (self.reader, self.windows) = (other, 0);
        }
    }
}

/// The choices for one neighbour.
#[derive(Default)]
pub struct Readers {
    choices: [Choice; CLASSES],
    /// How much of the bounce ring has been used, or all if that is not why the owner is slow.
    warmed: usize,
    pub asked: Option<Asked>,
}

fn class(len: usize) -> usize {
    ((len - 1) / MAX_PAYLOAD).ilog2() as usize
}

impl Readers {
    /// For a length among the [`KERNEL_READS`].
    pub fn choose(&self, len: usize) -> Reader {
        self.choices[class(len)].reader
    }

    /// Takes in how long a get has taken.
    pub fn note(&mut self, reader: Reader, len: usize, time: Duration) {
        let choice = &mut self.choices[class(len)];
        if reader != choice.reader {
            return;
        } else if reader == Reader::Owner {
            self.warmed = self.warmed.saturating_add(len);
        }
        let cost = (time.as_nanos() as u64).saturating_mul(1024) / len as u64;
        choice.window[usize::from(choice.timed)] = cost.clamp(1, u32::MAX.into()) as u32;
        choice.timed += 1;
        if usize::from(choice.timed) == WINDOW {
            let median = *choice.window.select_nth_unstable(WINDOW / 2).1;
            choice.judge(median, self.warmed >= BOUNCE_BYTES);
        }
    }

    /// Notes the end of a fragment.
    pub fn end(&mut self, number: u32, host: &dyn Host) {
        if let Some(asked) = self.asked.take_if(|asked| asked.number == number) {
            self.note(Reader::Owner, asked.len, host.now().saturating_sub(asked.start));
        }
    }

    /// Gives up on the owner for the get that it was asked for.
    pub fn take_unanswered(&mut self) -> Option<Asked> {
        self.asked.take().inspect(|asked| self.note_absence(asked.len))
    }

    fn note_absence(&mut self, len: usize) {
        self.warmed = BOUNCE_BYTES;
        self.choices[class(len)].judge(u32::MAX, true);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The owner's share of 20,000 gets, of which the kernel takes 4 µs each. `None` is no answer.
    fn owners_share(readers: &mut Readers, len: usize, owner: impl Fn(u32) -> Option<u64>) -> f64 {
        let mut asked = 0;
        for _ in 0..20_000 {
            let reader = readers.choose(len);
            asked += u32::from(reader == Reader::Owner);
            match if reader == Reader::Owner { owner(asked) } else { Some(4) } {
                Some(time) => readers.note(reader, len, Duration::from_micros(time)),
                None => readers.note_absence(len),
            }
        }
        f64::from(asked) / 20_000.0
    }

    #[test]
    fn the_faster_reader_gets_nearly_all_gets_as_the_owner_comes_and_goes() {
        for len in [*KERNEL_READS.start(), 8 << 10, 50_000, *KERNEL_READS.end()] {
            let is_slow = |asked: u32| asked as usize * len < BOUNCE_BYTES || asked % 100 == 99;
            let quick = |asked| Some(if is_slow(asked) { 90 } else { 1 });
            let readers = &mut Readers::default();
            assert!(owners_share(readers, len, quick) > 0.85);
            assert!(owners_share(readers, len, |_| None) < 0.001);
            owners_share(readers, len, |_| Some(1));
            assert!(owners_share(readers, len, |_| Some(1)) > 0.99);
            assert!(owners_share(readers, len, |_| Some(4)) < 0.01);
        }
        assert!(owners_share(&mut Readers::default(), 4096, |_| None) < 0.001);
    }
}
