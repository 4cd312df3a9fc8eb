//! Operations of a rank on itself that read bytes which they write.

use photon::{Part, Pattern, Reduction, Region, Stride};

use super::prelude::*;

pub const CASES: &[Case] = &[
    case!(a_put_or_get_gives_what_memmove_gives),
    case!(so_does_one_between_two_regions_over_the_same_bytes),
    case!(all_parts_are_read_before_any_is_written),
    case!(an_accumulate_takes_its_source_as_it_was),
    case!(a_message_may_land_on_its_source),
];

const LENS: [usize; 8] = [8, 64, 72, 104, 2056, 9000, 65_544, 300_000];
/// Where the source starts, and where the destination may.
const FROM: usize = 4096;
const TO: [usize; 5] = [0, FROM - 1, FROM, FROM + 1, FROM + 64];
const SIZE: usize = 300_000 + 2 * FROM;

/// Checks that `work` does to a region's first bytes what `model` does to a copy of `data`.
#[track_caller]
fn compare(region: &Region, data: &[u8], work: impl FnOnce(), model: impl FnOnce(&mut [u8])) {
    let mut wanted = data.to_vec();
    model(&mut wanted);
    region.write(0, data).unwrap();
    work();
    assert_holds(region, 0, &wanted);
}

/// Waits until the one open operation, which has these ids, is visible.
fn finish(r: &mut Rank, ids: Notify<'_>) {
    assert_eq!(r.local().id, 1);
    if ids != Notify::local(1) {
        assert_eq!(r.remote().id, 2);
    }
    r.endpoint.flush(r.me).unwrap();
}

/// The local side is in `near`, and the remote one in `far`, which starts at the same byte.
fn move_all_ways(r: &mut Rank, near: &Region, far: &Region, lens: &[usize]) {
    let (me, data, far) = (r.me, pattern(1, SIZE), far.remote());
    for (&len, to) in lens.iter().flat_map(|len| TO.map(|to| (len, to))) {
        for way in 0..6 {
            let ids = if way < 2 { Notify::both(1, 2) } else { Notify::local(1) };
            let source = near.source(FROM..FROM + len).unwrap();
            let destination = || near.destination(to..to + len).unwrap();
            let work = || {
                match way {
                    0 | 2 => r.post(|e| e.put_with_completion(me, source, far.at(to), ids)),
                    1 | 3 => {
                        r.post(|e| e.get_with_completion(me, destination(), far.at(FROM), ids))
                    }
                    4 => r.endpoint.put(me, source, far.at(to)).unwrap(),
                    _ => r.endpoint.get(me, destination(), far.at(FROM)).unwrap(),
                }
                if way < 4 { finish(r, ids) } else { r.endpoint.flush(me).unwrap() }
            };
            compare(near, &data[..len + 2 * FROM], work, |it| it.copy_within(FROM..FROM + len, to));
        }
    }
}

fn a_put_or_get_gives_what_memmove_gives(r: &mut Rank) {
    let region = r.region(SIZE);
    move_all_ways(r, &region, &region, &LENS);
}

fn so_does_one_between_two_regions_over_the_same_bytes(r: &mut Rank) {
    let region = r.region(SIZE);
    // SAFETY: it is dropped before the region whose bytes it has.
    let twin = unsafe { r.photon.register(region.as_ptr(), SIZE) }.unwrap();
    move_all_ways(r, &twin, &region, &[9000]);
    move_all_ways(r, &region, &twin, &[65_544]);
}

fn all_parts_are_read_before_any_is_written(r: &mut Rank) {
    let (region, me, data, ids) = (r.region(SIZE), r.me, pattern(2, SIZE), Notify::both(1, 2));
    let start = region.remote().at(0);
    for (count, len, is_put) in
        [(3, 8, true), (5000, 24, false), (2, 40_000, true), (2, 40_000, false)]
    {
        let moved = |parts: &[Part], bytes: &mut [u8]| {
            for &Part { local, remote, len } in parts {
                let (from, to) = if is_put { (local, remote) } else { (remote, local) };
                bytes[to..to + len].copy_from_slice(&data[from..from + len]);
            }
        };
        // The parts are spread out in place, so each lands on a later one's source.
        let (local, remote) = if is_put { (len, 2 * len - 1) } else { (2 * len - 1, len) };
        let stride = Stride { count, len, local, remote };
        let part = |at| Part { local: at * local, remote: at * remote, len };
        let work = || {
            r.post(|e| match is_put {
                true => e.put_strided(me, &region, start, stride, ids),
                false => e.get_strided(me, &region, start, stride, ids),
            });
            finish(r, ids);
        };
        compare(&region, &data, work, |it| moved(&(0..count).map(part).collect::<Vec<_>>(), it));

        let part = |at| Part { local: at * len, remote: (count - 1 - at) * len, len };
        let reversed: Vec<_> = (0..count).map(part).collect();
        let work = || {
            r.post(|e| match is_put {
                true => e.put_vectored(me, &region, start, &reversed, ids),
                false => e.get_vectored(me, &region, start, &reversed, ids),
            });
            finish(r, ids);
        };
        compare(&region, &data, work, |it| moved(&reversed, it));
    }
}

fn an_accumulate_takes_its_source_as_it_was(r: &mut Rank) {
    let (region, me, data, ids) = (r.region(SIZE), r.me, pattern(3, SIZE), Notify::local(1));
    for (len, to) in [8, 2056, 140_000].into_iter().flat_map(|len| TO.map(|to| (len, to))) {
        let (source, place) = (region.source(FROM..FROM + len).unwrap(), region.remote().at(to));
        let work = || {
            r.post(|e| e.accumulate_with_completion::<u8>(me, source, place, Reduction::Sum, ids));
            finish(r, ids);
        };
        compare(&region, &data[..len + 2 * FROM], work, |bytes| {
            (0..len).for_each(|at| bytes[to + at] = data[to + at].wrapping_add(data[FROM + at]))
        });
    }
}

fn a_message_may_land_on_its_source(r: &mut Rank) {
    let (region, me, data) = (r.region(SIZE), r.me, pattern(4, SIZE));
    for (len, to) in [8, 4000, 9000, 300_000].into_iter().flat_map(|len| TO.map(|to| (len, to))) {
        let source = region.source(FROM..FROM + len).unwrap();
        let work = || {
            let landing = || region.destination(to..to + len).unwrap();
            r.post(|e| e.receive_with_completion(Pattern::ANY.peer(me), landing(), 7));
            r.post(|e| e.send_with_completion(me, source, 2, 1));
            r.take(|event| matches!(event, Event::Received { id: 2, receive_id: 7, .. }));
            assert_eq!(r.local().id, 1);
        };
        compare(&region, &data[..len + 2 * FROM], work, |it| it.copy_within(FROM..FROM + len, to));
    }
}
