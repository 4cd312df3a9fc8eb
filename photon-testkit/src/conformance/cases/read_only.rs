//! Regions over memory that may not be written.

use std::ops::Range;

use photon::{Endpoint, Part, Pattern, Reduction, Region, Result, Stride, Update};
use rustix::mm::{MapFlags, MprotectFlags, ProtFlags, mmap_anonymous, mprotect};

use super::prelude::*;

pub const CASES: &[Case] = &[
    case!(it_serves_as_a_source),
    case!(a_write_to_it_fails_at_the_initiator),
    case!(memory_that_cannot_be_read_is_refused).once(),
];

/// A multiple of every page size.
const PAGE: usize = 64 << 10;
const SIZE: usize = 5 * PAGE;

/// Registers a rank's pattern, of which some `pages` have only these `rights`. It stays mapped for good.
fn register(r: &Rank, pages: Range<usize>, rights: MprotectFlags) -> Result<Region> {
    let all = ProtFlags::READ | ProtFlags::WRITE;
    // SAFETY: the mapping is new, and has that size.
    unsafe {
        let start = mmap_anonymous(std::ptr::null_mut(), SIZE, all, MapFlags::PRIVATE).unwrap();
        start.cast::<u8>().copy_from(pattern(r.me, SIZE).as_ptr(), SIZE);
        mprotect(start.byte_add(pages.start * PAGE), pages.len() * PAGE, rights).unwrap();
        r.photon.register(start.cast(), SIZE)
    }
}

fn it_serves_as_a_source(r: &mut Rank) {
    let (table, next) = (register(r, 0..5, MprotectFlags::READ).unwrap(), r.next);
    let (tables, (inbox, all), landing) =
        (r.photon.exchange(&table).unwrap(), r.expose(SIZE), r.region(SIZE));
    let (before, after) = (pattern(r.previous, SIZE), pattern(next, SIZE));
    assert_holds(&table, 0, &pattern(r.me, SIZE));
    for len in [8, 1000, 9000, SIZE] {
        let source = table.source(0..len).unwrap();
        r.post(|e| e.put_with_completion(next, source, all[next].at(0), Notify::remote(1)));
        assert_eq!(r.remote().len, len);
        assert_holds(&inbox, 0, &before[..len]);

        r.post(|e| e.send(next, source, 2));
        let Event::Message { data, .. } = r.event() else { panic!("no message came") };
        assert_same(&data, &before[..len]);

        r.endpoint.get(next, landing.destination(0..len).unwrap(), tables[next].at(0)).unwrap();
        assert_holds(&landing, 0, &after[..len]);
        r.probing_barrier();
    }
    let stride = Stride { count: 2, len: 3, local: 3, remote: PAGE };
    r.post(|e| e.get_strided(next, &landing, tables[next].at(0), stride, Notify::both(3, 4)));
    assert_eq!((r.local().id, r.remote().id), (3, 4));
    assert_holds(&landing, 0, &[&after[..3], &after[PAGE..][..3]].concat());

    let (source, to) = (table.source(0..5000).unwrap(), all[next].at(0));
    r.post(|e| {
        e.accumulate_with_completion::<u8>(next, source, to, Reduction::Sum, Notify::remote(5))
    });
    assert_eq!(r.remote().id, 5);
    assert_holds(
        &inbox,
        0,
        &before[..5000].iter().map(|it| it.wrapping_mul(2)).collect::<Vec<_>>(),
    );
    r.probing_barrier();
}

#[track_caller]
fn assert_refused(outcomes: impl IntoIterator<Item = Result<()>>) {
    for (index, outcome) in outcomes.into_iter().enumerate() {
        let says = |error: &photon::Error| {
            error.kind() == ErrorKind::InvalidArgument && error.to_string().contains("read-only")
        };
        assert!(outcome.as_ref().is_err_and(says), "call {index}: {outcome:?}");
    }
}

/// Tries every way to write `table`: a peer's at `theirs`, and this rank's own from the peer's `inbox`.
fn write_all_ways(
    e: &mut Endpoint,
    peer: usize,
    table: &Region,
    [theirs, inbox]: [photon::RemoteRegion; 2],
) {
    let (to, from, add) = (theirs.at(2 * PAGE), inbox.at(0), AtomicOp::Add(1));
    let (stride, parts) = (
        Stride { count: 2, len: 8, local: 8, remote: 16 },
        [Part { local: 2 * PAGE, remote: 0, len: 8 }],
    );
    for ids in [Notify::NONE, Notify::local(1), Notify::both(1, 2)] {
        assert_refused([
            e.put_with_completion(peer, &[1u8; 8], to, ids),
            e.put_with_completion(peer, &[1u8; 3000], to, ids),
            e.put_with_completion(peer, table, theirs.at(0), ids),
            e.put_strided(peer, table, to, stride, ids),
            e.put_vectored(peer, table, to, &parts, ids),
            e.put_with_signal(peer, "x", to, from, add, ids),
            e.put_with_signal(peer, "x", from, to, add, ids),
            e.atomic_with_completion(peer, to, add, ids),
            e.update_with_completion(peer, to, Update::Add(1f32), ids),
            e.accumulate_with_completion::<u64>(peer, &[1u64; 9], to, Reduction::Sum, ids),
            e.get_with_completion(peer, table, from, ids),
            e.get_strided(peer, table, from, stride, ids),
            e.get_vectored(peer, table, from, &parts, ids),
        ]);
    }
    assert_refused([
        e.put(peer, "x", to),
        e.atomic(peer, to, add).map(drop),
        e.get(peer, table, from),
        e.receive_with_completion(Pattern::ANY, table, 1),
    ]);
}

/// One read-only page makes a whole region so.
fn a_write_to_it_fails_at_the_initiator(r: &mut Rank) {
    let (table, (inbox, all)) = (register(r, 2..3, MprotectFlags::READ).unwrap(), r.expose(SIZE));
    let tables = r.photon.exchange(&table).unwrap();
    // The second turn finds the keys cached.
    for peer in [r.next, r.next, r.me, r.me] {
        write_all_ways(&mut r.endpoint, peer, &table, [tables[peer], all[peer]]);
        for region in [tables[peer], all[peer]] {
            r.endpoint.get(peer, &mut [0u8; 8], region.at(0)).unwrap();
        }
    }
    static WORD: [u8; 8] = *b"constant";
    // SAFETY: it lives for good.
    let word = unsafe { r.photon.register(WORD.as_ptr().cast_mut(), 8) }.unwrap();
    assert_refused([
        r.endpoint.get(r.next, &word, all[r.next].at(0)),
        word.write(0, b"x"),
        word.store(0, 1u8),
        word.destination(0..1).map(drop),
        table.atomic(2 * PAGE).map(drop),
        // SAFETY: nobody else uses the bytes.
        unsafe { word.as_mut_slice::<u8>(0, 1) }.map(drop),
    ]);
    r.probing_barrier();
    assert_holds(&table, 0, &pattern(r.me, SIZE));
    assert_holds(&inbox, 0, &vec![0; SIZE]);
}

fn memory_that_cannot_be_read_is_refused(r: &mut Rank) {
    // SAFETY: the first page is never mapped, so the call has to refuse it.
    let unmapped = unsafe { r.photon.register(std::ptr::without_provenance_mut(8), 8) };
    for (outcome, why) in
        [(register(r, 3..4, MprotectFlags::empty()), "may be read"), (unmapped, "are mapped")]
    {
        let error = outcome.unwrap_err();
        assert!(
            error.kind() == ErrorKind::InvalidArgument && error.to_string().ends_with(why),
            "{error}"
        );
    }
}
