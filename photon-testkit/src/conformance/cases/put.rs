//! Puts: sizes, sources, ids and order.

use photon::MAX_SLICE;

use super::prelude::*;
use super::{LARGEST, Needs, SIZES};

pub const CASES: &[Case] = &[
    case!(any_size_lands_whole_though_its_source_is_wiped_at_the_local_id),
    case!(a_slice_is_copied_before_the_post_returns),
    case!(the_blocking_put_takes_a_slice_of_any_length),
    case!(a_rank_can_put_to_itself),
    case!(every_value_is_an_id_and_either_id_can_be_left_out),
    case!(byte_strings_are_ids),
    case!(remote_ids_arrive_once_and_in_order_whatever_the_path),
    case!(a_flush_makes_puts_visible_while_the_target_probes),
    case!(a_dropped_source_stays_alive_until_the_put_ends),
    case!(a_transfer_goes_beyond_4_gib).once().needs(Needs::Gigabytes),
];

/// Checks that `len` bytes of a pattern are at `offset`, with zeros around, and wipes them.
#[track_caller]
fn check_and_wipe(region: &photon::Region, offset: usize, seed: usize, len: usize) {
    assert_holds(region, 0, &[vec![0; offset], pattern(seed, len), vec![0; 16]].concat());
    region.write(offset, &vec![0u8; len]).unwrap();
}

fn any_size_lands_whole_though_its_source_is_wiped_at_the_local_id(r: &mut Rank) {
    let ((inbox, all), next) = (r.expose(LARGEST + 32), r.next);
    let (region, mut buffer) =
        (r.region(LARGEST + 32), r.photon.buffer(vec![0u8; LARGEST + 32]).unwrap());
    for (step, len) in SIZES.into_iter().flat_map(|len| [len; 2]).enumerate() {
        let (from, to, id) = (step * 3 % 11, step * 5 % 13, step as u64);
        let (data, range) = (pattern(step + r.me, len), from..from + len);
        region.write(from, &data).unwrap();
        buffer.as_mut_slice().unwrap()[range.clone()].copy_from_slice(&data);
        let source =
            if step % 2 == 0 { region.source(range) } else { buffer.source(range) }.unwrap();
        r.post(|e| e.put_with_completion(next, source, all[next].at(to), Notify::both(id, !id)));
        assert_eq!(r.local().brief(), (next, id, len));
        region.write(from, &vec![0u8; len]).unwrap();
        buffer.as_mut_slice().unwrap()[from..from + len].fill(0);
        assert_eq!(r.remote().brief(), (r.previous, !id, len));
        check_and_wipe(&inbox, to, step + r.previous, len);
        r.barrier();
    }
}

fn a_slice_is_copied_before_the_post_returns(r: &mut Rank) {
    let sizes = || SIZES.into_iter().filter(|&len| len <= MAX_SLICE).enumerate();
    let ((inbox, all), next) = (r.expose(SIZES.len() * 4099), r.next);
    let mut data = vec![0; MAX_SLICE];
    for (step, len) in sizes() {
        data[..len].copy_from_slice(&pattern(step, len));
        let (to, notify) = (all[next].at(step * 4099), Notify::remote(step as u64));
        r.post(|e| e.put_with_completion(next, &data[..len], to, notify));
        data.fill(0);
    }
    for (step, len) in sizes() {
        assert_eq!(r.remote().brief(), (r.previous, step as u64, len));
        assert_holds(&inbox, step * 4099, &pattern(step, len));
    }
}

fn the_blocking_put_takes_a_slice_of_any_length(r: &mut Rank) {
    let (inbox, all) = r.expose(LARGEST + 32);
    for len in SIZES {
        let mut data = pattern(len + r.me, len);
        r.endpoint.put(r.next, &data, all[r.next].at(len % 7)).unwrap();
        std::hint::black_box(&mut data).fill(0);
        r.endpoint.flush(r.next).unwrap();
        r.barrier();
        check_and_wipe(&inbox, len % 7, len + r.previous, len);
        r.barrier();
    }
}

fn a_rank_can_put_to_itself(r: &mut Rank) {
    let (me, inbox) = (r.me, r.region(LARGEST + 32));
    for len in SIZES {
        let (source, to) = (r.photon.buffer(pattern(len, len)).unwrap(), inbox.remote().at(3));
        r.post(|e| e.put_with_completion(me, &source, to, Notify::both(1, 2)));
        assert_eq!((r.remote().brief(), r.local().brief()), ((me, 2, len), (me, 1, len)));
        check_and_wipe(&inbox, 3, len, len);
    }
}

fn every_value_is_an_id_and_either_id_can_be_left_out(r: &mut Rank) {
    let ((_, all), next) = (r.expose(4096), r.next);
    for id in [0, 1, 0xffff_ffff, 1 << 32, 1 << 63, u64::MAX - 1, u64::MAX] {
        for len in [0, 8, 4096] {
            for notify in [Notify::NONE, Notify::local(id), Notify::remote(id)] {
                r.post(|e| {
                    e.put_with_completion(next, &[7u8; 4096][..len], all[next].at(0), notify)
                });
            }
            assert_eq!(
                (r.local().brief(), r.remote().brief()),
                ((next, id, len), (r.previous, id, len))
            );
        }
        r.post(|e| e.notify(next, Notify::both(id, id)));
        assert_eq!((r.local().brief(), r.remote().brief()), ((next, id, 0), (r.previous, id, 0)));
    }
}

fn byte_strings_are_ids(r: &mut Rank) {
    let ((inbox, all), next) = (r.expose(1 << 16), r.next);
    let shapes =
        [0, 1, 8, 9, 63, 64].into_iter().flat_map(|id| [0, 5, 2048, 3000].map(|len| (id, len)));
    let mut offset = 0;
    for (id_len, len) in shapes {
        let (local, remote, data) = (pattern(1, id_len), pattern(2, id_len), pattern(offset, len));
        let notify = Notify::NONE.with_local_bytes(&local).with_remote_bytes(&remote);
        r.post(|e| e.put_with_completion(next, &data, all[next].at(offset), notify));
        assert_eq!(r.local().bytes.as_deref(), Some(&local[..]));
        let done = r.remote();
        assert_eq!((done.bytes.as_deref(), done.len), (Some(&remote[..]), len));
        assert_holds(&inbox, offset, &data);
        offset += len;
    }
}

fn remote_ids_arrive_once_and_in_order_whatever_the_path(r: &mut Rank) {
    const LENGTHS: [usize; 10] = [8, 0, 9000, 1, 300, 8, 2048, 8, 2049, 33];
    let count = r.count(2000);
    let ends = (0..count).scan(0, |end, id| Some(std::mem::replace(end, *end + LENGTHS[id % 10])));
    let (offsets, each) =
        (ends.collect::<Vec<_>>(), count.div_ceil(10) * LENGTHS.iter().sum::<usize>());
    let (inbox, all) = r.expose(each * r.size);
    let data = pattern(0, each + r.size);
    let source = r.photon.buffer(data.clone()).unwrap();
    let mut arrived = vec![0; r.size];
    let mut check = |event: Event| {
        let Event::Remote { peer, id, len, .. } = event else { panic!("{event:?}") };
        assert_eq!((id as usize, len), (arrived[peer], LENGTHS[arrived[peer] % 10]));
        let offset = offsets[arrived[peer]];
        assert_holds(&inbox, peer * each + offset, &data[peer + offset..][..len]);
        arrived[peer] += 1;
    };
    let mut missing = count * r.size;
    for (id, &offset) in offsets.iter().enumerate() {
        let from = source.source(r.me + offset..r.me + offset + LENGTHS[id % 10]).unwrap();
        for (peer, region) in all.iter().enumerate() {
            let to = region.at(r.me * each + offset);
            r.post(|e| e.put_with_completion(peer, from, to, Notify::remote(id as u64)));
        }
        if id % 7 == 0 {
            missing -= r.arrived().into_iter().map(&mut check).count();
        }
    }
    (0..missing).for_each(|_| check(r.event()));
}

fn a_flush_makes_puts_visible_while_the_target_probes(r: &mut Rank) {
    let (inbox, all) = r.expose(r.size * 8192);
    for round in 0..r.count(60) {
        let (data, me) = (pattern(round, [8, 100, 4000][round % 3]), r.me);
        for (peer, region) in all.iter().enumerate() {
            r.post(|e| e.put_with_completion(peer, &data, region.at(me * 8192), Notify::remote(0)));
            r.post(|e| {
                e.put_with_completion(peer, &data, region.at(me * 8192 + 4096), Notify::NONE)
            });
        }
        if round % 2 == 0 {
            r.endpoint.flush_all().unwrap();
        } else {
            r.post(|e| e.flush_with_completion(None, 9));
            assert_eq!(r.local().id, 9);
        }
        r.probing_barrier();
        (0..2 * r.size).for_each(|slot| assert_holds(&inbox, slot * 4096, &data));
        (0..r.size).for_each(|_| assert_eq!(r.remote().len, data.len()));
        r.barrier();
    }
}

fn a_dropped_source_stays_alive_until_the_put_ends(r: &mut Rank) {
    let ((inbox, all), next) = (r.expose(2 * LARGEST), r.next);
    let data = pattern(4, LARGEST);
    let (buffer, region) =
        (r.photon.buffer(data.clone()).unwrap(), r.photon.alloc(LARGEST).unwrap());
    region.write(0, &data).unwrap();
    r.post(|e| e.put_with_completion(next, &buffer, all[next].at(0), Notify::remote(0)));
    r.post(|e| e.put_with_completion(next, &region, all[next].at(LARGEST), Notify::remote(1)));
    drop((buffer, region));
    for id in 0..2 {
        assert_eq!(r.remote().id, id as u64);
        assert_holds(&inbox, id * LARGEST, &data);
    }
}

fn a_transfer_goes_beyond_4_gib(r: &mut Rank) {
    const LEN: usize = (4 << 30) + 4099;
    let marks = || (0..LEN - 8).step_by(64 << 20).chain([LEN - 8]);
    let (inbox, all) = r.expose(if r.me == 1 { LEN + 16 } else { 8 });
    if r.me == 0 {
        // Untouched pages of the source cost no memory.
        let mut data = vec![0u8; LEN];
        marks().for_each(|at| data[at..at + 8].copy_from_slice(&(!at).to_ne_bytes()));
        let source = r.photon.buffer(data).unwrap();
        r.post(|e| e.put_with_completion(1, &source, all[1].at(1), Notify::both(1, 2)));
        assert_eq!(r.local().brief(), (1, 1, LEN));
        r.post(|e| e.put_with_completion(1, "far", all[1].at(LEN + 1), Notify::remote(3)));
    } else if r.me == 1 {
        assert_eq!((r.remote().brief(), r.remote().brief()), ((0, 2, LEN), (0, 3, 3)));
        marks().for_each(|at| assert_eq!(inbox.load::<usize>(at + 1).unwrap(), !at));
        assert_holds(&inbox, LEN + 1, b"far\0");
    }
}
