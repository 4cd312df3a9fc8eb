//! Faults that the simulation, the fuzzers or a review have found, each in its shortest form.

use std::time::Duration;

use photon_core::backend::{Atomics, Capabilities, Immediate};
use photon_core::collective::{Array, Collective, Group, Kind};
use photon_core::engine::{Engine, Limits, Mode, Post, Status, What};
use photon_core::memory::Span;
use photon_core::wire::control::{COLLECTIVE, FLUSH};
use photon_core::wire::ledger::{BYTE_ID, GENERAL};
use photon_core::{AtomicOp, Event, Filter, Notify, PeerState, RemoteAddress, error};
use photon_testkit::sim::{CAPABLE, Faults};

use crate::parsers::is_given_up_for;
use crate::world::{Exposed, Shape, World, post, start};

const TIMEOUT: Duration = Duration::from_secs(1);

struct Ranks {
    engines: Vec<Engine>,
    /// One for each rank, which neighbours do not map.
    regions: Vec<Exposed>,
    world: World,
}

impl Ranks {
    fn new(ranks: usize, per_host: usize, capabilities: Capabilities) -> Self {
        let limits = Limits { queue_depth: 64, max_id: 8, max_message: 64, timeout: TIMEOUT };
        let shape =
            Shape { ranks, per_host, capabilities, ledger_bytes: 8 << 10, ptrace: false, limits };
        let (world, engines) = World::start(shape, 0);
        let regions = world.nodes.iter().map(|node| node.expose(1 << 18, false)).collect();
        Self { engines, regions, world }
    }

    fn place(&self, rank: usize) -> RemoteAddress {
        self.regions[rank].remote.at(0)
    }

    /// Has rank 0 put `from` at the start of a peer's region.
    fn put(&mut self, peer: usize, from: Span<'_>, notify: Notify<'_>) {
        self.post(peer, What::Put(from, self.place(peer)), notify);
    }

    /// Has rank 0 post something.
    fn post(&mut self, peer: usize, what: What<'_>, notify: Notify<'_>) {
        post(&mut self.engines[0], peer, what, notify).unwrap();
    }

    /// Lets every rank work for so many milliseconds, and returns each one's events.
    fn run(&mut self, milliseconds: u32) -> Vec<Vec<Event>> {
        let mut events = vec![Vec::new(); self.engines.len()];
        for _ in 0..milliseconds {
            for (engine, events) in self.engines.iter_mut().zip(&mut events) {
                engine.slow_progress();
                events.extend(engine.probe(Filter::ANY).ok().flatten());
            }
            self.world.pass(Duration::from_millis(1));
        }
        events
    }

    /// Two ranks, of which the first knows the second's region.
    fn acquainted(per_host: usize, capabilities: Capabilities) -> Self {
        let mut ranks = Self::new(2, per_host, capabilities);
        ranks.put(1, Span::of_slice(b"old"), Notify::NONE);
        ranks.post(0, What::FlushAll, Notify::NONE);
        assert_eq!(ranks.run(20), [[], []]);
        ranks
    }
}

#[test]
fn a_fence_between_the_remote_ids_of_an_atomic_and_a_put_lets_both_through() {
    let mut ranks = Ranks::acquainted(2, CAPABLE);
    ranks.post(1, What::Atomic(ranks.place(1), AtomicOp::Add(1).into(), None), Notify::remote(1));
    ranks.post(1, What::Fence, Notify::NONE);
    ranks.put(1, Span::of_slice(b"new"), Notify::remote(2));
    let events = ranks.run(20);
    assert!(matches!(events[1][..], [Event::Remote { id: 1, .. }, Event::Remote { id: 2, .. }]));
}

#[test]
fn a_put_behind_a_fence_does_not_pass_a_short_get() {
    let mut ranks = Ranks::acquainted(2, CAPABLE);
    // The replies to the first gets fill the control ring, so the last one's has to wait.
    let mut landings: Vec<_> =
        (0..12).map(|_| ranks.world.nodes[0].register(vec![0; 2048]).unwrap()).collect();
    for landing in &mut landings {
        ranks.post(1, What::Get(landing.span(), ranks.place(1)), Notify::NONE);
    }
    ranks.post(1, What::Fence, Notify::NONE);
    ranks.put(1, Span::of_slice(b"new"), Notify::NONE);
    ranks.run(20);
    assert!(landings.iter_mut().all(|landing| landing.bytes().starts_with(b"old")));
    assert_eq!(ranks.regions[1].bytes(0..3), b"new");
}

#[test]
fn a_rank_that_only_flushes_with_nothing_to_flush_still_answers() {
    let mut ranks = Ranks::new(2, 0, CAPABLE);
    ranks.put(1, Span::of_slice(b"new"), Notify::NONE);
    for _ in 0..1000 {
        let flush = Post { peer: 0, what: What::FlushAll, mode: Mode::Blocking };
        // SAFETY: it has no spans.
        let status = unsafe { start(&mut ranks.engines[1], flush, true) };
        let Ok(Status::Pending(request)) = status else { panic!("{status:?}") };
        ranks.engines[1].test(request, true).unwrap().unwrap();
        ranks.engines[0].progress();
    }
    assert_eq!(ranks.regions[1].bytes(0..3), b"new");
}

#[test]
fn a_blocking_get_that_is_given_up_leaves_its_slice_alone() {
    let (mut ranks, mut bytes) = (Ranks::acquainted(0, CAPABLE), [0; 3]);
    let what = What::Get(Span::of_mut_slice(&mut bytes), ranks.place(1));
    // SAFETY: the slice outlives the engine's work.
    let status =
        unsafe { start(&mut ranks.engines[0], Post { peer: 1, what, mode: Mode::Blocking }, true) };
    let Ok(Status::Pending(request)) = status else { panic!("{status:?}") };
    // The device has done the read, and rank 0 has yet to hear of it.
    ranks.engines[1].progress();
    ranks.engines[0].lose(1, error!(Transport, "a panic"));
    ranks.run(5);
    assert!(ranks.engines[0].test(request, false).unwrap().is_err());
    assert_eq!(bytes, [0; 3]);
}

#[test]
fn a_rank_that_is_called_during_its_finalize_says_goodbye() {
    let mut ranks = Ranks::new(2, 0, CAPABLE);
    ranks.engines[1].begin_close();
    ranks.post(1, What::Send(Span::of_slice(b"late"), 0), Notify::remote(1));
    ranks.run(20);
    assert_eq!(ranks.engines[0].peer_state(1), Ok(PeerState::Left));
}

#[test]
fn a_member_that_could_not_be_contacted_learns_that_its_group_is_broken() {
    let mut ranks = Ranks::new(2, 0, CAPABLE);
    for (rank, fail_registration_every) in [(0, 1), (1, 0)] {
        ranks.world.network.set_faults(Faults { fail_registration_every, ..Faults::NONE });
        let barrier = Collective::new(Kind::Barrier, 0, [Array::NONE; 2]);
        let barrier = What::Collective(&Group::ALL, &barrier, false);
        post(&mut ranks.engines[rank], 0, barrier, Notify::local(1)).unwrap();
    }
    for events in ranks.run(20) {
        assert!(matches!(events[..], [Event::Collective { result: Err(_), .. }]), "{events:?}");
    }
}

#[test]
fn puts_that_fill_the_queues_for_longer_than_the_timeout_are_no_silence() {
    for immediate in [Immediate::None, Immediate::Bits32] {
        let capabilities =
            Capabilities { immediate, max_transfer: 64, atomics: Atomics::None, ..CAPABLE };
        let mut ranks = Ranks::new(6, 0, capabilities);
        let mut source = ranks.world.nodes[0].register(vec![7; 1 << 18]).unwrap();
        (1..6).for_each(|peer| ranks.put(peer, Span::of_slice(b"old"), Notify::NONE));
        ranks.run(20);
        ranks.world.network.set_faults(Faults { depth: 1, delay: 2, ..Faults::NONE });
        (1..5).for_each(|peer| ranks.put(peer, source.span(), Notify::NONE));
        assert_eq!(ranks.run(TIMEOUT.as_millis() as u32 * 4 / 3).concat(), []);
        assert!(source.is_held(), "the puts are over too soon to tell");
    }
}

#[test]
fn records_that_no_rank_can_have_meant_end_the_link() {
    let allgather = 6 << 16;
    // A flush beyond all credit, and an id that is longer than the limit.
    assert!(is_given_up_for(1, FLUSH, 0, &[1 << 20]));
    assert!(!is_given_up_for(1, FLUSH, 0, &[0]));
    assert!(is_given_up_for(0, GENERAL, BYTE_ID | 72, &[0; 13]));
    assert!(!is_given_up_for(0, GENERAL, BYTE_ID | 64, &[0; 12]));
    // A collective message with more than its load fails the collective, whose result the rig checks.
    assert!(!is_given_up_for(1, COLLECTIVE, allgather, &[0, 8, 1, 2]));
}

/// Has rank 0 send each of `peers` an id, and expects all to arrive.
fn greet(ranks: &mut Ranks, peers: std::ops::Range<usize>) {
    for peer in peers.clone() {
        ranks.put(peer, Span::of_slice(&[peer as u8]), Notify::remote(peer as u64));
    }
    let events = ranks.run(40);
    for peer in peers {
        let id = peer as u64;
        assert!(matches!(events[peer][..], [Event::Remote { id: it, .. }] if it == id), "{peer}");
        assert_eq!(ranks.regions[peer].bytes(0..1), [peer as u8]);
    }
}

#[test]
fn ring_areas_come_from_a_few_slabs_that_are_at_least_half_full() {
    let mut ranks = Ranks::new(200, 0, CAPABLE);
    let before = ranks.world.network.counts(0);
    let mut met = 1;
    for (peers, slabs, areas) in [(1, 1, 4), (4, 1, 4), (5, 2, 8), (64, 5, 64), (199, 7, 200)] {
        greet(&mut ranks, std::mem::replace(&mut met, peers + 1)..peers + 1);
        let (now, each) = (ranks.world.network.counts(0), ranks.engines[0].counters(Some(1)));
        assert_eq!(now.registrations - before.registrations, slabs, "{peers} peers");
        assert_eq!(now.registered_bytes - before.registered_bytes, areas * each.registered_bytes);
    }
}

#[test]
fn a_slab_that_cannot_be_registered_gives_way_to_a_smaller_one() {
    let mut ranks = Ranks::new(8, 0, CAPABLE);
    let before = ranks.world.network.counts(0);
    let faults = Faults { descriptors: false, ..Faults::NONE };
    let fail_registration_every = before.registrations + 1;
    ranks.world.network.set_faults(Faults { fail_registration_every, ..faults });
    greet(&mut ranks, 1..2);
    let bytes = ranks.world.network.counts(0).registered_bytes - before.registered_bytes;
    assert_eq!(bytes, 2 * ranks.engines[0].counters(Some(1)).registered_bytes);
}

#[test]
fn a_lost_peer_keeps_its_ring_area_from_those_that_come_later() {
    let mut ranks = Ranks::new(4, 0, CAPABLE);
    greet(&mut ranks, 1..2);
    ranks.engines[0].lose(1, error!(PeerLost, "rank 1 is given up"));
    assert!(matches!(ranks.run(1)[0][..], [Event::PeerLost { peer: 1, .. }]));
    greet(&mut ranks, 2..3);
    let layout = photon_core::layout::Layout { ranks: 4, endpoints: 1, ledger_bytes: 8 << 10 };
    let area = ranks.world.nodes[0].machine.first_ring_area(&layout).unwrap() as *mut u8;
    // SAFETY: it is the first peer's inbound area, which that may write at any time.
    unsafe { area.write_bytes(0xff, layout.rings_bytes()) };
    greet(&mut ranks, 2..4);
    assert_eq!(ranks.engines[0].peer_state(2), Ok(PeerState::Active));
}
