//! Moving bytes, and sleeping until they come.

use std::os::fd::BorrowedFd;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use photon_core::backend::*;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::rig::*;

#[test]
fn writes_land_with_their_immediates_and_reads_fetch_them_back() {
    for provider in providers(&PROVIDERS) {
        for peer in [1, 0] {
            let mut job = Job::new(provider, 2);
            let source = job.0[0].memory(1..=200_000);
            let (target, back) =
                (job.0[peer].memory(vec![0; 200_000]), job.0[0].memory(vec![0; 200_000]));
            assert_eq!(job.0[0].backend.capabilities().immediate, Immediate::Bits64);
            job.0[0].port.connect(peer).unwrap();
            for words in [1, 8, 33, 200_000] {
                let (len, token, immediate) = (8 * words, words as u64, !(words as u64));
                let write = source.write(peer, target.remote(0), token);
                job.write(0, Write { len, immediate: Some(immediate), ..write });
                assert_eq!(job.done(0), (token, Ok(())));
                assert_eq!(target.word(words - 1), token);
                job.until(|ranks| !ranks[peer].immediates.is_empty());
                assert_eq!(std::mem::take(&mut job.0[peer].immediates), [immediate]);

                let read = Read { peer, from: target.remote(0), to: back.local(0), len, token };
                // SAFETY: `back` outlives the job.
                job.post(0, |port| unsafe { port.read(&read) });
                assert_eq!(job.done(0), (token, Ok(())));
                assert!((0..words).all(|index| back.word(index) == source.word(index)));
            }
            drop(job);
        }
    }
}

#[test]
fn ranks_that_dial_each_other_at_once_get_all_writes_in_order() {
    for provider in providers(&PROVIDERS[..2]) {
        let mut job = Job::new(provider, 3);
        assert!(job.0[0].backend.capabilities().ordered_writes);
        let memory: Vec<_> = job.0.iter().map(|rank| rank.memory([0])).collect();
        let pairs = || (0..3).flat_map(|from| (0..3).map(move |to| (from, to)));
        pairs().for_each(|(from, to)| job.0[from].port.connect(to).unwrap());
        for (count, (from, to)) in (0..300).flat_map(|count| pairs().map(move |p| (count, p))) {
            let write = memory[from].write(to, memory[to].remote(0), 0);
            let immediate = Some((from as u64) << 32 | count);
            job.write(from, Write { immediate, report: Report::Never, ..write });
        }
        job.until(|ranks| ranks.iter().all(|rank| rank.immediates.len() == 900));
        for (from, to) in pairs() {
            let counts = job.0[to].immediates.iter().filter(|&&value| value >> 32 == from as u64);
            assert!(counts.map(|&value| value as u32).eq(0..300));
            assert!(job.0[to].done.is_empty() && job.0[to].lost.is_empty());
        }
        drop(job);
    }
}

#[test]
fn a_payload_lands_before_the_inline_write_behind_it_or_alone() {
    for provider in providers(&PROVIDERS[..2]) {
        let mut job = Job::new(provider, 2);
        let (source, target) =
            (job.0[0].memory(vec![3; 1 << 20]), job.0[1].memory(vec![0; 2 << 20]));
        job.wire_up(0, 1, &source, &target);
        let payload = |at, token| Write {
            report: Report::SourceFree(token),
            ..source.write(1, target.remote(at), 0)
        };
        job.write(0, payload(0, 1));
        let mut word = 5u64;
        let from = LocalPlace { address: (&raw mut word).cast(), key: [!0; 2] };
        let record =
            Write { from, len: 8, immediate: Some(9), report: Report::Never, ..payload(7, 0) };
        job.write(0, record);
        // SAFETY: it is the word above, which an inline write has finished with.
        unsafe { from.address.write_volatile(0) };
        job.until(|ranks| ranks[1].immediates == [9]);
        assert_eq!((target.word(7), target.word((1 << 20) - 1)), (5, 3));
        assert_eq!(job.done(0), (1, Ok(())));

        job.write(0, payload(1 << 20, 2));
        job.0[0].port.submit();
        let mut sender = job.0.remove(0);
        job.until(|_| target.word(1 << 20) == 3);
        sender.port.disconnect(1);
        job.0.insert(0, sender);
        assert_eq!(job.done(0).0, 2);
        drop(job);
    }
}

#[test]
fn a_device_atomic_returns_the_old_value() {
    for provider in providers(&["sockets"]) {
        let mut job = Job::new(provider, 2);
        assert_eq!(job.0[0].backend.capabilities().atomics, Atomics::Device);
        let (result, word) = (job.0[0].memory([0; 4]), job.0[1].memory([40]));
        job.0[0].port.connect(1).unwrap();
        for (operation, old, new) in [
            (DeviceAtomic::FetchAdd(2), 40, 42),
            (DeviceAtomic::CompareSwap { expected: 41, new: 7 }, 42, 42),
            (DeviceAtomic::CompareSwap { expected: 42, new: 7 }, 42, 7),
        ] {
            let atomic = Atomic {
                peer: 1,
                word: word.remote(0),
                operation,
                result: result.local(0),
                token: 3,
            };
            // SAFETY: `result` outlives the job.
            job.post(0, |port| unsafe { port.atomic(&atomic) });
            assert_eq!(job.done(0), (3, Ok(())));
            assert_eq!((result.word(0), word.word(0)), (old, new));
        }
        drop(job);
    }
}

fn is_readable(descriptor: Option<BorrowedFd>, within: Duration) -> bool {
    let descriptor = descriptor.unwrap();
    let timeout = Timespec::try_from(within).unwrap();
    poll(&mut [PollFd::new(&descriptor, PollFlags::IN)], Some(&timeout)) == Ok(1)
}

#[test]
fn a_sleeper_is_woken_by_first_contact_and_by_writes_and_by_nothing_else() {
    for provider in providers(&PROVIDERS[..2]) {
        let mut job = Job::new(provider, 2);
        let (source, target) = (job.0[0].memory([5]), job.0[1].memory([0]));
        let mut sleeper = job.0.pop().unwrap();
        std::thread::scope(|scope| {
            scope.spawn(|| {
                while sleeper.immediates.len() < 20 {
                    if sleeper.port.arm() {
                        assert!(is_readable(sleeper.port.descriptor(), PATIENCE));
                    }
                    sleeper.poll();
                }
            });
            job.0[0].port.connect(1).unwrap();
            for token in 0..40 {
                let immediate = (token % 2 == 1).then_some(token);
                job.write(0, Write { immediate, ..source.write(1, target.remote(0), token) });
                assert_eq!(job.done(0), (token, Ok(())));
            }
        });
        job.0.push(sleeper);
        job.until(|ranks| ranks[1].port.arm());
        assert!(!is_readable(job.0[1].port.descriptor(), Duration::from_millis(20)));
        drop(job);
    }
}

#[test]
fn memory_is_registered_and_released_while_other_threads_poll() {
    for provider in providers(&PROVIDERS) {
        let mut job = Job::new(provider, 2);
        let (source, target) = (job.0[0].memory([1; 4096]), job.0[1].memory([0; 4096]));
        job.wire_up(0, 1, &source, &target);
        job.wire_up(1, 0, &target, &source);
        let backend = job.0[1].backend.clone();
        let finished = AtomicBool::new(false);
        std::thread::scope(|scope| {
            scope.spawn(|| {
                (0..50).for_each(|_| drop(Memory::new(&*backend, [0; 16])));
                finished.store(true, SeqCst);
            });
            while !finished.load(SeqCst) {
                job.write(0, source.write(1, target.remote(0), 1));
                assert_eq!(job.done(0), (1, Ok(())));
            }
        });
        assert!(job.0.iter().all(|rank| rank.lost.is_empty()));
        drop(job);
    }
}

#[test]
fn nothing_lands_in_memory_whose_release_has_returned() {
    const WORDS: usize = 4 << 20;
    // `sockets` may use one connection for each direction, so it cannot promise this.
    for provider in providers(&PROVIDERS[..2]) {
        let mut job = Job::new(provider, 2);
        let source = job.0[0].memory(std::iter::repeat_n(1, WORDS));
        let mut target = job.0[1].memory(std::iter::repeat_n(0, WORDS));
        job.wire_up(0, 1, &source, &target);
        job.0[1].port.connect(0).unwrap();
        job.write(0, source.write(1, target.remote(0), 1));
        job.until(|_| target.word(1) == 1);
        assert_eq!(target.word(WORDS - 1), 0, "the write should be midway");
        std::thread::scope(|scope| {
            let release = scope.spawn(|| {
                target.registration = None;
                target.words.iter().rev().for_each(|word| word.store(2, SeqCst));
            });
            job.until(|_| release.is_finished());
        });
        assert_eq!(job.done(0).0, 1);
        assert!((0..WORDS).all(|index| target.word(index) == 2));
        drop(job);
    }
}
