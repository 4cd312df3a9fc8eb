//! Transfers of many parts: along several dimensions, or listed.

use photon::{Dimension, Endpoint, Part, Result, Stride};

use super::prelude::*;

pub const CASES: &[Case] = &[
    case!(a_block_of_a_grid_goes_there_and_back),
    case!(long_parts_go_there_and_back),
    case!(a_million_strided_parts_go_there_and_back),
    case!(a_million_listed_parts_go_there_and_back),
    case!(parts_may_overlap_where_they_are_read).once(),
    case!(wrong_parts_change_nothing),
];

enum Shape<'a> {
    Strided(usize, &'a [Dimension]),
    Listed(&'a [Part]),
}

fn steps(count: usize, local: usize, remote: usize) -> Dimension {
    Dimension { count, local, remote }
}

fn part(local: usize, remote: usize, len: usize) -> Part {
    Part { local, remote, len }
}

fn expand(len: usize, dimensions: &[Dimension]) -> Vec<Part> {
    dimensions.iter().fold(vec![part(0, 0, len)], |inner, steps| {
        let step = |at| {
            inner.iter().map(move |it| {
                part(it.local + at * steps.local, it.remote + at * steps.remote, len)
            })
        };
        (0..steps.count).flat_map(step).collect()
    })
}

/// Rank 0 puts the parts to rank 1, at an odd address, and gets them back. Gaps are checked too.
fn there_and_back(r: &mut Rank, shape: Shape<'_>) {
    let parts = match shape {
        _ if r.me > 1 => &[][..],
        Shape::Strided(len, dimensions) => &expand(len, dimensions)[..],
        Shape::Listed(parts) => parts,
    };
    let end =
        |start: fn(&Part) -> usize| parts.iter().map(|it| start(it) + it.len).max().unwrap_or(0);
    let (here, there) = (end(|it| it.local), end(|it| it.remote) + 2);
    let (data, total) = (pattern(here, here), parts.iter().map(|it| it.len).sum());
    let image = |len, place: fn(&Part) -> usize| {
        let mut image = vec![0; len];
        for it in parts {
            image[place(it)..][..it.len].copy_from_slice(&data[it.local..][..it.len]);
        }
        image
    };
    let (inbox, all) = r.expose(if r.me == 1 { there } else { 0 });
    if r.me == 0 {
        let (source, landing, place) = (r.region(here), r.region(here), all[1].at(1));
        source.write(0, &data).unwrap();
        let (put, get) = (Notify::both(1, 2), Notify::both(3, 4));
        r.post(|e| match shape {
            Shape::Strided(len, all) => e.put_strided_nd(1, &source, place, len, all, put),
            Shape::Listed(parts) => e.put_vectored(1, &source, place, parts, put),
        });
        assert_eq!(r.local().brief(), (1, 1, total));
        source.write(0, &vec![0u8; here]).unwrap();
        r.barrier();
        r.post(|e| match shape {
            Shape::Strided(len, all) => e.get_strided_nd(1, &landing, place, len, all, get),
            Shape::Listed(parts) => e.get_vectored(1, &landing, place, parts, get),
        });
        assert_eq!(r.local().brief(), (1, 3, total));
        return assert_holds(&landing, 0, &image(here, |it| it.local));
    } else if r.me > 1 {
        return r.barrier();
    }
    assert_eq!(r.remote().brief(), (0, 2, total));
    assert_holds(&inbox, 0, &image(there, |it| it.remote + 1));
    r.barrier();
    assert_eq!(r.remote().brief(), (0, 4, total));
    inbox.write(0, &vec![0u8; there]).unwrap();
}

fn a_block_of_a_grid_goes_there_and_back(r: &mut Rank) {
    for len in [1, 4, 8, 13, 16, 200] {
        let packed =
            [steps(7, len, 2 * len), steps(5, 7 * len, 17 * len), steps(6, 35 * len, 99 * len)];
        there_and_back(r, Shape::Strided(len, &packed));
    }
    let transposed = [steps(9, 8, 8 * 77), steps(11, 8 * 9, 8 * 7), steps(7, 8 * 99, 8)];
    let contiguous = [steps(4, 8, 8), steps(1, 0, 0), steps(3, 32, 32), steps(5, 100, 200)];
    let interleaved = [steps(3, 8, 16), steps(2, 24, 24), steps(2, 48, 100)];
    let empty = [steps(3, 8, 8), steps(0, 24, 24)];
    for dimensions in [&transposed[..], &contiguous, &interleaved, &empty, &[]] {
        there_and_back(r, Shape::Strided(8, dimensions));
    }
}

fn long_parts_go_there_and_back(r: &mut Rank) {
    for len in [2049, 9000, 70_001] {
        let dimensions = [steps(2, len + 1, len + 3), steps(2, 3 * len, 2 * len + 9)];
        there_and_back(r, Shape::Strided(len, &dimensions));
    }
    let mixed =
        [part(0, 150_000, 3), part(9, 5, 140_000), part(150_000, 0, 4), part(4, 160_000, 5)];
    there_and_back(r, Shape::Listed(&mixed));
}

fn a_million_strided_parts_go_there_and_back(r: &mut Rank) {
    let dimensions = [steps(100, 2, 3), steps(100, 200, 301), steps(r.count(100), 20_001, 30_100)];
    there_and_back(r, Shape::Strided(2, &dimensions));
}

fn a_million_listed_parts_go_there_and_back(r: &mut Rank) {
    let count = if r.me > 1 { 0 } else { r.count(1_000_000) };
    // The factor is a prime, so each part has a place of its own.
    let scattered = |at: usize| part(3 * at, at * 2039 % count * 3, 1 + at % 3);
    there_and_back(r, Shape::Listed(&Vec::from_iter((0..count).map(scattered))));
}

fn parts_may_overlap_where_they_are_read(r: &mut Rank) {
    let ((inbox, all), next, landing) = (r.expose(300), r.next, r.region(30));
    let (place, repeated) = (all[next].at(0), Stride { count: 100, len: 3, local: 0, remote: 3 });
    r.post(|e| e.put_strided(next, "abc", place, repeated, Notify::remote(1)));
    assert_eq!(r.remote().len, 300);
    assert_holds(&inbox, 0, &b"abc".repeat(100));
    r.barrier();
    r.post(|e| e.get_strided_nd(next, &landing, place, 3, &[steps(10, 3, 0)], Notify::local(2)));
    assert_eq!(r.local().len, 30);
    assert_holds(&landing, 0, &b"abc".repeat(10));
}

fn wrong_parts_change_nothing(r: &mut Rank) {
    use ErrorKind::{InvalidArgument, OutOfBounds};
    const MAX: usize = usize::MAX;
    let ((inbox, all), peer, own) = (r.expose(1000), r.next, r.region(1000));
    inbox.write(0, &[1u8; 1000]).unwrap();
    own.write(0, &[2u8; 1000]).unwrap();
    r.barrier();
    let (place, ids, good) = (all[peer].at(0), Notify::both(5, 6), part(0, 0, 8));
    let mut fails = |index, kind, post: &dyn Fn(&mut Endpoint) -> Result<()>| {
        let error = r.failure((peer, 5), post);
        assert_eq!(error.kind(), kind, "shape {index}: {error}");
    };
    let strided: [(&[Dimension], _); 9] = [
        (&[steps(2, 7, 7)], InvalidArgument),
        (&[steps(2, 16, 16), steps(2, 0, 0)], InvalidArgument),
        (&[steps(3, 16, 16), steps(2, 28, 28), steps(2, 200, 200)], InvalidArgument),
        (&[steps(1, 8, 8); 17], InvalidArgument),
        (&[steps(2, 8, 8), steps(2, 16, 985)], OutOfBounds),
        (&[steps(2, 8, 8), steps(2, 985, 16)], OutOfBounds),
        (&[steps(3, 8, MAX / 2 + 9)], OutOfBounds),
        (&[steps(MAX / 8 + 2, 8, 8)], OutOfBounds),
        (&[steps(1 << 16, 8, 8); 4], OutOfBounds),
    ];
    for (index, (all, kind)) in strided.into_iter().enumerate() {
        fails(index, kind, &|e| e.put_strided_nd(peer, &own, place, 8, all, ids));
        fails(index, kind, &|e| e.get_strided_nd(peer, &own, place, 8, all, ids));
    }
    let listed = [
        (good, InvalidArgument),
        (part(7, 7, 2), InvalidArgument),
        (part(100, 993, 8), OutOfBounds),
        (part(993, 100, 8), OutOfBounds),
        (part(100, MAX - 3, 8), OutOfBounds),
        (part(100, 100, MAX), OutOfBounds),
    ];
    for (index, (wrong, kind)) in (10..).zip(listed) {
        let parts = [good, part(50, 50, 8), wrong];
        fails(index, kind, &|e| e.put_vectored(peer, &own, place, &parts, ids));
        fails(index, kind, &|e| e.get_vectored(peer, &own, place, &parts, ids));
    }
    r.post(|e| e.notify(peer, Notify::remote(7)));
    assert_eq!(r.remote().id, 7);
    assert_holds(&inbox, 0, &[1; 1000]);
    assert_holds(&own, 0, &[2; 1000]);
}
