//! Stray bytes in a ledger, a control ring, a status block or an immediate.
//!
//! Rank 0 has operations of every kind open to rank 1, which then stops. The input writes rank 1's
//! ring area instead. Rank 0 must not panic, hang, or write outside a region or a destination; each
//! of its operations must end once; and rank 2 must be served as before.

use std::time::Duration;

use photon_core::backend::{Atomics, Capabilities, Immediate};
use photon_core::collective::{Array, Collective, Group, Kind};
use photon_core::engine::{Engine, Limits, What};
use photon_core::host::Pages;
use photon_core::layout::Layout;
use photon_core::memory::Span;
use photon_core::rcq::{Code32, Code64, Cursor};
use photon_core::ring::{CELL, MAX_BODY, cells};
use photon_core::wire::control::{BOUNCED, COLLECTIVE};
use photon_core::{AtomicOp, Event, Filter, Notify, RemoteRegion, error};
use photon_testkit::sim::CAPABLE;

use crate::world::{Exposed, Local, Shape, World, post};

const LEDGER_BYTES: usize = 8 << 10;
const REGION_BYTES: usize = 6000;
const MAX_ID: usize = 64;
const MAX_MESSAGE: usize = 5000;
/// The bytes on both sides of a get's destination.
const GUARD: usize = 64;
const OPERATIONS: u64 = 8;

/// The input, which is all zeros after its end.
struct Input<'a>(std::slice::Iter<'a, u8>);

impl Input<'_> {
    fn byte(&mut self) -> u8 {
        self.0.next().copied().unwrap_or(0)
    }

    /// Mostly a number that means something to the reader, and otherwise any.
    fn word(&mut self, handles: &[u64]) -> u64 {
        const EDGES: [u64; 12] =
            [24, 64, 100, 2048, 3000, 5000, 5992, 6000, 1 << 18, 1 << 32, u64::MAX / 2, u64::MAX];
        let byte = self.byte();
        match (byte % 8, usize::from(byte / 8)) {
            (0 | 1, index) => handles[index % handles.len()],
            (2, _) => 0,
            (3 | 4, small) => small as u64,
            (5, index) => EDGES[index % EDGES.len()],
            (6, index) => EDGES[index % EDGES.len()].wrapping_add(self.byte() as i8 as u64),
            _ => u64::from_ne_bytes([(); 8].map(|()| self.byte())),
        }
    }
}

struct Rig {
    engines: Vec<Engine>,
    world: World,
    layout: Layout,
    /// Rank 0's: mapped, its own, and released.
    regions: [Exposed; 3],
    landings: Vec<Local>,
    /// Where rank 1 writes to rank 0.
    ring_area: *mut u8,
    _mapping: Option<photon_backend_shm::Mapping>,
    /// The next positions in the ledger and in the control ring.
    positions: [u64; 2],
    immediate: Option<Immediate>,
    ends: [u8; OPERATIONS as usize],
    lost: bool,
}

fn shape(byte: u8) -> Shape {
    let immediate = [Immediate::None, Immediate::Bits32, Immediate::Bits64][usize::from(byte % 3)];
    Shape {
        ranks: 3,
        per_host: if byte & 4 == 0 { 3 } else { 0 },
        // Such a device leaves atomics and ragged gets to the control ring.
        capabilities: Capabilities {
            immediate,
            atomics: Atomics::None,
            read_alignment: 8,
            ..CAPABLE
        },
        ledger_bytes: LEDGER_BYTES,
        ptrace: false,
        limits: Limits {
            queue_depth: 64,
            max_id: MAX_ID,
            max_message: MAX_MESSAGE,
            timeout: Duration::from_secs(1),
        },
    }
}

/// Steps two ranks until the first has an event about the second.
fn await_event(engines: &mut [Engine], [rank, peer]: [usize; 2]) -> Event {
    let step = |_| {
        [peer, rank].into_iter().for_each(|each| _ = engines[each].slow_progress());
        engines[peer].progress();
        engines[rank].probe(Filter::ANY.peer(peer)).unwrap()
    };
    (0..100).find_map(step).expect("a healthy pair gets its work done")
}

impl Rig {
    fn new(shape: Shape) -> (Self, [Exposed; 2]) {
        let (layout, net) = (shape.layout(), shape.has_network());
        let immediate = net.then_some(shape.capabilities.immediate);
        let (world, mut engines) = World::start(shape, 0);
        let mut regions =
            [true, false, false].map(|mapped| world.nodes[0].expose(REGION_BYTES, mapped));
        regions[2].release();
        let theirs = [false; 2].map(|mapped| world.nodes[1].expose(REGION_BYTES, mapped));
        // The first contact, after which one key is known. Its answer is all that rank 1 writes.
        let place = theirs[0].remote.at(0);
        post(&mut engines[0], 1, What::Put(Span::of_slice(&[]), place), Notify::local(0)).unwrap();
        assert!(matches!(await_event(&mut engines, [0, 1]), Event::Local { .. }));
        let node = &world.nodes[0];
        let mapping = node
            .arena
            .as_ref()
            .map(|arena| arena.map(layout.ring_area(0, 1), layout.ring_area_bytes()).unwrap());
        let ring_area = match &mapping {
            Some(mapping) => mapping.start().as_ptr(),
            None => node.machine.first_ring_area(&layout).unwrap() as *mut u8,
        };
        let (landings, ends, positions) =
            (Vec::new(), Default::default(), [0, if net { cells(40) } else { 0 }]);
        let _mapping = mapping;
        let rig = Self {
            engines,
            world,
            layout,
            regions,
            landings,
            ring_area,
            _mapping,
            positions,
            immediate,
            ends,
            lost: false,
        };
        (rig, theirs)
    }

    /// Posts the operations whose replies the input may forge.
    fn post(&mut self, [known, unknown]: [RemoteRegion; 2]) {
        let mut start = |rank: usize, id, what: What<'_>| {
            post(&mut self.engines[rank], 1, what, Notify::local(id)).unwrap();
        };
        for (id, len) in [(0, 3), (1, 100), (2, 3000)] {
            let mut local = self.world.nodes[0].register(vec![0; len + 2 * GUARD]).unwrap();
            start(0, id, What::Get(local.span().part(GUARD, len).unwrap(), known.at(1)));
            self.landings.push(local);
        }
        start(0, 3, What::Atomic(known.at(8), AtomicOp::Add(1).into(), None));
        start(0, 4, What::Put(Span::of_slice(b"put"), known.at(0)));
        start(0, 5, What::Atomic(unknown.at(8), AtomicOp::Xor(1).into(), None));
        start(0, 6, What::Flush);
        for rank in [0, 2] {
            let own = Array { start: b"8 bytes!".as_ptr().cast_mut(), len: None };
            let allgather = Collective::new(Kind::Allgather, 8, [own, Array::NONE]);
            start(rank, 7, What::Collective(&Group::ALL, &allgather, false));
        }
    }

    fn write(&mut self, offset: usize, word: u64) {
        assert!(offset + 8 <= self.layout.rings_bytes());
        // SAFETY: the word is inside the ring area, which stays mapped while the engine lives.
        unsafe { self.ring_area.add(offset).cast::<u64>().write_unaligned(word) };
    }

    /// Makes a record of the input: for the ledger if `ring` is 0, and else for the control ring.
    fn forge(&mut self, ring: usize, input: &mut Input<'_>, handles: &[u64]) {
        let kind = match (input.byte(), ring) {
            (byte, 0) => byte % 8,
            (byte, _) => (byte % 28) | if byte >= 0xe0 { BOUNCED } else { 0 },
        };
        let len = match input.byte() {
            byte @ ..0xc0 => usize::from(byte % 9) * 8,
            _ => input.word(handles) as u16 as usize,
        };
        // Mostly the number of an open request, or the flags of a record or a collective message.
        let aux = match (input.byte(), ring) {
            (0xc0.., _) => input.word(handles) as u32,
            (byte, 1) if kind == COLLECTIVE => u32::from(byte % 6) << 29 | 6 << 16,
            (byte, 1) => u32::from(byte % 8),
            (byte, _) => (u32::from(byte % 8) << 16) | (u32::from(byte / 8 % 4) * 40),
        };
        let words: Vec<_> = (0..len.div_ceil(8).min(8)).map(|_| input.word(handles)).collect();
        self.publish(ring, (kind, len, aux), &words);
    }

    /// Writes a record that has the right tag, and tells rank 0 of it.
    fn publish(&mut self, ring: usize, (kind, len, aux): (u8, usize, u32), words: &[u64]) {
        let (start, capacity) = [
            (Layout::LEDGER, (LEDGER_BYTES / CELL) as u64),
            (Layout::CONTROL, Layout::CONTROL_CELLS),
        ][ring];
        let position = self.positions[ring];
        let at = start + (position % capacity) as usize * CELL;
        for (index, &word) in words.iter().enumerate() {
            self.write(at + 8 + 8 * index, word);
        }
        let tag = (position / capacity + 1) % 256;
        self.write(at, u64::from(aux) << 32 | (len as u64) << 16 | u64::from(kind) << 8 | tag);
        let end = position + cells(len.min(MAX_BODY));
        self.positions[ring] = end;
        let low = Code32 { notify: ring == 0, cursor: Cursor::wrapping(end), ..Code32::decode(1) };
        match self.immediate {
            Some(Immediate::None) => self.write(16 + 8 * ring, u64::from(end as u32) | !end << 32),
            Some(_) => {
                self.world.network.forge_immediate(0, Code64 { low, cursor: end as u32 }.encode())
            }
            None => {}
        }
    }

    /// Probes until there is nothing more.
    fn drain(&mut self) {
        let mut empty = 0;
        for _ in 0..10_000 {
            match self.engines[0].probe(Filter::ANY).ok().flatten() {
                None if empty == 8 => return,
                None => {
                    empty += 1;
                    [0, 2].into_iter().for_each(|rank| _ = self.engines[rank].slow_progress());
                }
                Some(event) => self.check(event),
            }
        }
        panic!("the events never end");
    }

    fn check(&mut self, event: Event) {
        match event {
            Event::Local { id, .. } | Event::Failed { id: Some(id), .. } => {
                self.ends[id as usize] += 1
            }
            Event::Collective { id, result, .. } => {
                assert!(
                    result.is_err() || result.is_ok_and(|values| values.as_bytes().len() == 24)
                );
                self.ends[id as usize] += 1;
            }
            Event::Remote { peer: 1, id_bytes, .. } | Event::Rejected { peer: 1, id_bytes, .. } => {
                assert!(id_bytes.is_none_or(|id| id.len() <= MAX_ID));
            }
            Event::Message { peer: 1, data, .. } => assert!(data.len() <= MAX_MESSAGE),
            Event::Datagram { peer: 1 | 2, .. } => {}
            Event::PeerLost { peer: 1, .. } => assert!(!std::mem::replace(&mut self.lost, true)),
            event => panic!("{event:?}"),
        }
    }
}

pub fn records(input: &[u8]) -> bool {
    let mut input = Input(input.iter());
    let (mut rig, theirs) = Rig::new(shape(input.byte()));
    rig.post(theirs.each_ref().map(|region| region.remote));
    let handles = rig.regions.each_ref().map(|region| region.remote.key()[0]);
    while input.0.len() > 0 {
        match input.byte() % 16 {
            0..4 => rig.forge(0, &mut input, &handles),
            4..11 => rig.forge(1, &mut input, &handles),
            11 => {
                let offset = usize::from(u16::from_ne_bytes([input.byte(), input.byte()]));
                // Every other write hits the status block.
                let words = if offset % 2 == 0 { 64 } else { rig.layout.rings_bytes() / 8 };
                rig.write(offset / 2 % words * 8, input.word(&handles));
            }
            12 if rig.immediate.is_some() => {
                // It names rank 1, or one that does not exist.
                let rank = [1, 1, 3, 0xffff][usize::from(input.byte() % 4)];
                rig.world.network.forge_immediate(0, input.word(&handles) << 16 | rank);
            }
            13 => rig.engines[0].place_arrived(),
            _ => rig.drain(),
        }
    }
    conclude(rig)
}

/// Whether rank 0 gives rank 1 up for this one record.
pub fn is_given_up_for(ring: usize, kind: u8, aux: u32, words: &[u64]) -> bool {
    let (mut rig, theirs) = Rig::new(shape(0));
    rig.post(theirs.each_ref().map(|region| region.remote));
    rig.publish(ring, (kind, 8 * words.len(), aux), words);
    !conclude(rig)
}

/// Checks all that must hold after any input, and says whether rank 0 took it all for records.
fn conclude(mut rig: Rig) -> bool {
    rig.drain();
    let accepted = !rig.lost;
    rig.engines[0].lose(1, error!(PeerLost, "the input has ended"));
    rig.drain();
    assert_eq!(rig.ends, [1; OPERATIONS as usize], "each operation ends once");
    post(&mut rig.engines[2], 0, What::Send(Span::of_slice(b"still here"), 0), Notify::remote(9))
        .unwrap();
    let event = await_event(&mut rig.engines, [0, 2]);
    assert!(matches!(event, Event::Message { id: 9, ref data, .. } if data == b"still here"));
    assert!(rig.regions.iter().all(Exposed::has_clean_margins), "a write has left its region");
    assert!(
        rig.regions[2].bytes(0..REGION_BYTES) == [0; REGION_BYTES],
        "a released region changes"
    );
    for landing in &mut rig.landings {
        let bytes = landing.bytes();
        assert!(bytes.starts_with(&[0; GUARD]) && bytes.ends_with(&[0; GUARD]), "a get overruns");
    }
    accepted
}
