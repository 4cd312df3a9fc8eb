//! Gets.

use super::prelude::*;
use super::{LARGEST, SIZES};

pub const CASES: &[Case] = &[
    case!(any_size_is_here_though_the_target_wipes_it_at_the_remote_id),
    case!(every_alignment_of_both_ends_reads_exactly_its_bytes),
    case!(the_blocking_get_fills_a_slice_from_any_rank),
];

fn any_size_is_here_though_the_target_wipes_it_at_the_remote_id(r: &mut Rank) {
    let ((shelf, all), next) = (r.expose(LARGEST + 32), r.next);
    let landing = r.region(LARGEST + 32);
    for (step, len) in SIZES.into_iter().enumerate() {
        let (from, to, id) = (step * 3 % 11, step * 5 % 13, step as u64);
        shelf.write(from, &pattern(step + r.me, len)).unwrap();
        r.barrier();
        let (from_there, notify) = (all[next].at(from), Notify::both(id, !id));
        r.post(|e| {
            e.get_with_completion(next, landing.destination(to..to + len)?, from_there, notify)
        });
        assert_eq!(r.remote().brief(), (r.previous, !id, len));
        shelf.write(from, &vec![0u8; len]).unwrap();
        assert_eq!(r.local().brief(), (next, id, len));
        assert_holds(&landing, 0, &[vec![0; to], pattern(step + next, len), vec![0; 16]].concat());
        landing.write(to, &vec![0u8; len]).unwrap();
    }
}

fn every_alignment_of_both_ends_reads_exactly_its_bytes(r: &mut Rank) {
    let ((shelf, all), next) = (r.expose(64), r.next);
    shelf.write(0, &pattern(r.me, 64)).unwrap();
    r.barrier();
    let (theirs, mut wanted) = (pattern(next, 64), vec![0; 160 * 32]);
    let mut buffer = r.photon.buffer(wanted.clone()).unwrap();
    for id in 0..160 {
        let (from, to, len) = (id % 4, id * 32 + id / 4 % 4, id / 16 + 1);
        wanted[to..to + len].copy_from_slice(&theirs[from..from + len]);
        let (from, notify) = (all[next].at(from), Notify::local(id as u64));
        r.post(|e| e.get_with_completion(next, buffer.destination(to..to + len)?, from, notify));
    }
    let mut ids: Vec<_> = (0..160).map(|_| r.local().id).collect();
    ids.sort_unstable();
    assert!(ids.into_iter().eq(0..160));
    assert_same(buffer.as_slice().unwrap(), &wanted);
}

fn the_blocking_get_fills_a_slice_from_any_rank(r: &mut Rank) {
    let (shelf, all) = r.expose(LARGEST + 8);
    shelf.write(0, &pattern(r.me, LARGEST + 8)).unwrap();
    r.barrier();
    for peer in [r.next, r.me] {
        let theirs = pattern(peer, LARGEST + 8);
        for len in SIZES {
            let mut found = vec![0u8; len];
            r.endpoint.get(peer, &mut found, all[peer].at(len % 7)).unwrap();
            assert_same(&found, &theirs[len % 7..][..len]);
        }
    }
}
