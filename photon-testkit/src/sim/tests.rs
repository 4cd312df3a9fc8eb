use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::NonNull;

use photon_core::backend::*;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::*;

const LEN: usize = 4096;

struct Rank {
    port: Box<dyn Port>,
    area: Box<dyn Registration>,
    memory: Vec<u64>,
    events: Vec<PortEvent>,
}

/// Two ranks, of which the first is connected to the second and holds the bytes 0x11.
struct Pair {
    network: Network,
    ranks: [Rank; 2],
}

impl Pair {
    fn new(capabilities: Capabilities, faults: Faults) -> Self {
        let network = Network::new(2, capabilities, faults, 7);
        let mut ranks = [0, 1].map(|rank| {
            let backend = network.backend(rank);
            let port = backend.open_port(0).unwrap();
            let mut memory = vec![[0x1111_1111_1111_1111, 0][rank]; LEN / 8];
            let start = NonNull::new(memory.as_mut_ptr().cast()).unwrap();
            // SAFETY: the memory is dropped after its registration.
            let area = unsafe { backend.register(start, LEN, Access::Remote) }.unwrap();
            Rank { port, area, memory, events: Vec::new() }
        });
        let directory: Directory = ranks.iter().map(|rank| rank.port.address().into()).collect();
        ranks.iter_mut().for_each(|rank| rank.port.start(directory.clone()).unwrap());
        ranks[0].port.connect(1).unwrap();
        let mut pair = Self { network, ranks };
        pair.step();
        pair
    }

    fn step(&mut self) {
        self.ranks.iter_mut().for_each(|rank| rank.port.poll(&mut rank.events));
    }

    fn settle(&mut self) {
        (0..1000).for_each(|_| self.step());
    }

    fn local(&mut self) -> LocalPlace {
        let rank = &mut self.ranks[0];
        LocalPlace { address: rank.memory.as_mut_ptr().cast(), key: rank.area.local(0) }
    }

    /// A write whose token and immediate are `id`.
    fn describe(&mut self, len: usize, id: u64) -> Write {
        let (from, to) = (self.local(), self.ranks[1].area.remote(0));
        Write { peer: 1, from, to, len, immediate: Some(id), report: Report::Delivered(id) }
    }

    fn post(&mut self, write: Write) -> Result<(), Refusal> {
        loop {
            // SAFETY: the source is registered for as long as the port lives.
            match unsafe { self.ranks[0].port.write(&write) } {
                Err(Refusal::Again) => self.step(),
                outcome => return outcome,
            }
        }
    }

    fn write(&mut self, len: usize, id: u64) -> Result<(), Refusal> {
        let write = self.describe(len, id);
        self.post(write)
    }

    fn immediates(&self) -> Vec<u64> {
        let immediate = |event: &_| match event {
            PortEvent::Immediate(id) => Some(*id),
            _ => None,
        };
        self.ranks[1].events.iter().filter_map(immediate).collect()
    }

    fn outcomes(&self) -> Vec<bool> {
        let outcome = |event: &_| match event {
            PortEvent::Done(_, outcome) => Some(outcome.is_ok()),
            _ => None,
        };
        self.ranks[0].events.iter().filter_map(outcome).collect()
    }
}

#[test]
fn writes_are_reordered_exactly_when_the_device_may() {
    for ordered_writes in [true, false] {
        let mut pair = Pair::new(Capabilities { ordered_writes, ..CAPABLE }, Faults::default());
        (0..500).for_each(|id| pair.write(LEN, id).unwrap());
        pair.settle();
        assert_eq!(pair.immediates().len(), 500);
        assert_eq!(pair.immediates().is_sorted(), ordered_writes);
        assert_eq!(pair.outcomes(), [true; 500]);
        assert_eq!(pair.ranks[0].memory, pair.ranks[1].memory);
    }
}

#[test]
fn the_end_of_a_write_can_land_before_its_start() {
    let mut pair = Pair::new(CAPABLE, Faults::default());
    let torn = (0..200).any(|id| {
        pair.settle();
        pair.ranks[1].memory.fill(0);
        pair.write(LEN, id).unwrap();
        (0..10).any(|_| {
            pair.step();
            pair.ranks[1].memory[0] == 0 && pair.ranks[1].memory[LEN / 8 - 1] != 0
        })
    });
    assert!(torn);
}

#[test]
fn only_an_inline_source_is_read_at_the_post() {
    for (len, expected) in [(64, 0x1111_1111_1111_1111), (72, 5)] {
        let mut pair = Pair::new(CAPABLE, Faults::NONE);
        pair.write(len, 0).unwrap();
        pair.ranks[0].memory[0] = 5;
        pair.settle();
        assert_eq!(pair.ranks[1].memory[0], expected);
    }
}

#[test]
fn a_post_that_breaks_the_contract_panics() {
    let breaches: [fn(&mut Write); 6] = [
        |write| write.len = 0,
        |write| write.len = 2048,
        |write| write.peer = 0,
        |write| write.from.key[1] ^= 1,
        |write| write.immediate = Some(1 << 32),
        |write| write.report = Report::Never,
    ];
    let (immediate, ordered_writes) = (Immediate::Bits32, false);
    let weak = Capabilities { immediate, ordered_writes, max_transfer: 1024, ..CAPABLE };
    for breach in breaches {
        let mut pair = Pair::new(weak, Faults::NONE);
        let mut write = pair.describe(128, 0);
        breach(&mut write);
        assert!(catch_unwind(AssertUnwindSafe(|| pair.post(write))).is_err());
        assert_eq!(pair.network.violations().len(), 1);
    }
}

#[test]
fn no_ordered_write_lands_after_one_failed() {
    let mut pair = Pair::new(CAPABLE, Faults::NONE);
    let mut stale = pair.describe(8, 0);
    stale.to.key[0] = 99;
    pair.post(stale).unwrap();
    pair.write(8, 1).unwrap();
    pair.settle();
    assert_eq!((pair.outcomes(), pair.ranks[1].memory[0]), (vec![false; 2], 0));
}

#[test]
fn only_a_coherent_atomic_respects_the_cpu() {
    for atomics in [Atomics::Coherent, Atomics::Device] {
        let faults = Faults { again_one_in: 0, ..Faults::default() };
        let mut pair = Pair::new(Capabilities { atomics, ..CAPABLE }, faults);
        let (word, result) = (pair.ranks[1].area.remote(0), pair.local());
        let add = Atomic { peer: 1, word, operation: DeviceAtomic::FetchAdd(1), result, token: 0 };
        for _ in 0..100 {
            // SAFETY: the result is registered for as long as the port lives.
            unsafe { pair.ranks[0].port.atomic(&add) }.unwrap();
            for _ in 0..9 {
                pair.step();
                pair.ranks[1].memory[0] += 1;
            }
        }
        pair.settle();
        assert_eq!(pair.ranks[1].memory[0] == 1000, atomics == Atomics::Coherent);
    }
}

#[test]
fn a_silent_peer_holds_operations_until_disconnect_and_a_dead_one_fails_them() {
    let mut pair = Pair::new(CAPABLE, Faults::NONE);
    pair.network.black_hole(1);
    pair.write(8, 0).unwrap();
    pair.settle();
    assert!(pair.ranks[0].events.is_empty() && pair.ranks[0].port.arm());
    pair.ranks[0].port.disconnect(1);
    pair.step();
    assert_eq!(pair.outcomes(), [false]);

    let mut pair = Pair::new(CAPABLE, Faults::NONE);
    pair.write(8, 0).unwrap();
    pair.network.kill(1);
    pair.step();
    assert!(matches!(
        pair.ranks[0].events[..],
        [PortEvent::Lost(1, _), PortEvent::Done(0, Err(_))]
    ));
}

#[test]
fn a_post_wakes_its_armed_target() {
    let readable = |port: &dyn Port| {
        let mut set = [PollFd::from_borrowed_fd(port.descriptor().unwrap(), PollFlags::IN)];
        poll(&mut set, Some(&Timespec::default())).unwrap() == 1
    };
    let mut pair = Pair::new(CAPABLE, Faults::NONE);
    assert!(pair.ranks[1].port.arm() && !readable(&*pair.ranks[1].port));
    pair.write(8, 0).unwrap();
    assert!(readable(&*pair.ranks[1].port) && !pair.ranks[1].port.arm());
}

#[test]
fn faults_strike_as_often_as_asked() {
    let mut pair = Pair::new(CAPABLE, Faults { fail_post_every: 3, ..Faults::default() });
    assert_eq!((0..30).filter(|&id| pair.write(8, id).is_err()).count(), 10);

    let expected = [(Damage::Corrupt, 1, 0x1111_11ee_1111_1111), (Damage::Drop, 0, 0)];
    for (damage, arrivals, word) in expected {
        let tamper = Some(Tamper { damage, min_len: 8, every: 1 });
        let mut pair = Pair::new(CAPABLE, Faults { tamper, ..Faults::NONE });
        pair.write(8, 0).unwrap();
        pair.settle();
        assert_eq!((pair.immediates().len(), pair.ranks[1].memory[0]), (arrivals, word));
        assert_eq!(pair.outcomes(), [true]);
    }
}
