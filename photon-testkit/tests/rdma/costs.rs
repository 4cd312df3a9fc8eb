//! What puts cost on verbs, by the counters.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::time::Duration;

use photon::{Config, Event, Notify};

use crate::pair::{Rank, pair};

thread_local!(static ALLOCATIONS: Cell<u64> = const { Cell::new(0) });

struct Counting;

// SAFETY: the system's allocator does the work.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: our caller makes the same promises.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        // SAFETY: our caller makes the same promises.
        unsafe { System.dealloc(start, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// This rank's work requests so far: all, the inline, and the signalled.
fn counts(rank: &mut Rank) -> [u64; 3] {
    let read = |rank: &Rank| {
        ["work_requests", "inline_requests", "signalled_requests"]
            .map(|name| rank.attribute(name).parse().unwrap())
    };
    // They are read one by one, and the progress thread may post meanwhile.
    loop {
        let found = read(rank);
        // This waits for the end of a post that is half counted.
        rank.endpoint.counters(None);
        if found == read(rank) {
            return found;
        }
    }
}

/// What `work` adds to this rank's [`counts`].
fn cost(rank: &mut Rank, work: impl FnOnce(&mut Rank)) -> [u64; 3] {
    let before = counts(rank);
    rank.barrier.wait();
    work(rank);
    let after = counts(rank);
    rank.barrier.wait();
    std::array::from_fn(|n| after[n] - before[n])
}

/// No coalescing, as on a card, and so long a timeout that no heartbeat is counted.
fn as_on_a_card(config: Config, _: usize) -> Config {
    config.set("PHOTON_VERBS_GATHER", "no").timeout(Duration::from_secs(3600))
}

#[test]
#[ignore = "needs an RDMA device"]
fn a_small_put_is_one_work_request_and_a_large_one_two() {
    pair(as_on_a_card, |rank| {
        // These connect, and fetch the region's key.
        rank.stream(1, 64 << 10);
        rank.stream(1, 8);
        // A status block may happen to leave with one of the tries.
        let costs = [8, 128, 1024, 64 << 10].map(|len| {
            [(); 3].map(|()| cost(rank, |rank| rank.stream(4, len))).into_iter().min().unwrap()
        });
        if rank.other == 1 {
            let requests = costs.map(|[all, inline, _]| (all, inline));
            assert_eq!(requests, [(4, 4), (4, 4), (4, 0), (8, 4)]);
        }
    });
}

#[test]
#[ignore = "needs an RDMA device"]
fn in_a_stream_at_most_one_request_in_16_is_signalled_or_carries_only_credit() {
    const PUTS: u64 = 4000;
    pair(as_on_a_card, |rank| {
        rank.stream(1, 8);
        let [all, inline, signalled] = cost(rank, |rank| rank.stream(PUTS, 8));
        println!(
            "rank {}: {all} work requests, {inline} inline, {signalled} signalled",
            1 - rank.other
        );
        // Whatever is no put is a status block with credit. Half the allowance is each side's.
        let puts = if rank.other == 1 { PUTS } else { 0 };
        assert!((puts.max(1)..=puts + PUTS / 32).contains(&all) && signalled <= PUTS / 16);
    });
}

#[test]
#[ignore = "needs an RDMA device"]
fn a_tunable_attribute_takes_effect_and_a_fixed_one_is_refused() {
    pair(as_on_a_card, |rank| {
        rank.stream(1, 8);
        rank.photon.set_attribute("signal_interval", "1").unwrap();
        assert_eq!(rank.attribute("signal_interval"), "1");
        // Requests that leave in one chain share a signal, and each put is a chain.
        let [_, _, signalled] = cost(rank, |rank| rank.stream(10, 8));
        assert!(rank.other == 0 || signalled >= 10, "{signalled} of 10 puts are signalled");
        let refusal = |name, value| rank.photon.set_attribute(name, value).unwrap_err().to_string();
        assert!(refusal("gid_index", "0").contains("gid_index is fixed"));
        assert!(refusal("retry_count", "8").contains("from 0 to 7"));
    });
}

#[test]
#[ignore = "needs an RDMA device"]
fn a_stream_of_puts_without_a_remote_id_is_as_seldom_signalled() {
    const PUTS: u64 = 640;
    pair(as_on_a_card, |rank| {
        rank.stream(1, 8);
        let [all, inline, signalled] = cost(rank, |rank| {
            for n in (0..PUTS).filter(|_| rank.other == 1) {
                rank.endpoint.put(1, &[n], rank.theirs.at(8 * n as usize)).unwrap();
            }
            rank.endpoint.flush(rank.other).unwrap();
            rank.barrier.wait();
        });
        if rank.other == 1 {
            println!("{all} work requests, {inline} inline, {signalled} signalled");
            // Beyond the puts there are the flush, and perhaps status blocks.
            assert!((PUTS + 1..=PUTS + PUTS / 32).contains(&all) && inline == all);
            assert!(signalled <= PUTS / 16);
        } else {
            assert!((0..PUTS).all(|n| rank.region.load(8 * n as usize) == Ok(n)));
        }
    });
}

#[test]
#[ignore = "needs an RDMA device"]
fn puts_gets_and_atomics_allocate_nothing() {
    pair(as_on_a_card, |rank| {
        let round = |rank: &mut Rank| {
            let before = ALLOCATIONS.get();
            for n in 0..50 {
                rank.stream(1, 8);
                rank.stream(1, 4096);
                let (to, from) = (rank.region.destination(64..128).unwrap(), rank.theirs.at(64));
                rank.endpoint.get_with_completion(rank.other, to, from, Notify::local(n)).unwrap();
                assert!(matches!(rank.next(), Event::Local { id, .. } if id == n));
                let word = rank.theirs.at(8192);
                rank.endpoint.atomic(rank.other, word, photon::AtomicOp::Add(1)).unwrap();
                rank.barrier.wait();
            }
            ALLOCATIONS.get() - before
        };
        // A queue may still grow when it is first used, or first used by this thread.
        let fewest = [(); 3].map(|()| round(rank)).into_iter().min();
        assert_eq!(fewest, Some(0));
    });
}
