//! Atomics on 32-bit integers, signed ones and floats.

use std::fmt::Debug;

use photon::Update::{self, *};
use photon::Word;

use super::prelude::*;

pub const CASES: &[Case] = &[
    case!(each_yields_the_old_number_and_spares_its_neighbours),
    case!(wrong_ones_are_refused_and_change_nothing).once(),
    case!(contended_sums_are_exact),
];

/// Runs updates, blocking and posted by turns, each with the number that it should leave.
fn check<T: Word + Debug>(r: &mut Rank, offset: usize, steps: &[(Update<T>, T)]) {
    let ((inbox, all), next, mut old) = (r.expose(24), r.next, T::zeroed());
    let (word, mut wanted) = (all[next].at(offset), pattern(1, 24));
    wanted[offset..][..size_of::<T>()].fill(0);
    inbox.write(0, &wanted).unwrap();
    r.barrier();
    for (id, &(update, new)) in (0..).zip(steps) {
        let found = if id % 2 == 0 {
            r.endpoint.update(next, word, update).unwrap()
        } else {
            r.post(|e| e.update_with_completion(next, word, update, Notify::both(id, id)));
            let done = r.local();
            assert_eq!(done.brief(), (next, id, size_of::<T>()));
            assert_eq!(r.remote().brief(), (r.previous, id, size_of::<T>()));
            T::from_value(done.value)
        };
        let same = bytemuck::bytes_of(&found) == bytemuck::bytes_of(&old);
        assert!(same, "{update:?}, step {id}, finds {found:?} and not {old:?}");
        old = new;
    }
    r.barrier();
    wanted[offset..][..size_of::<T>()].copy_from_slice(bytemuck::bytes_of(&old));
    assert_holds(&inbox, 0, &wanted);
}

fn each_yields_the_old_number_and_spares_its_neighbours(r: &mut Rank) {
    macro_rules! integers {
        ($($t:ty: $offset:literal),*) => {$(
            let (ones, least, most) = (!0 as $t, <$t>::MIN, <$t>::MAX);
            check::<$t>(r, $offset, &[
                (Swap(ones), ones),
                (Add(7), 6),
                (Read, 6),
                (Or(0b1010), 0b1110),
                (And(0b0111), 0b0110),
                (Xor(0b0011), 5),
                (CompareSwap { expected: 4, new: 9 }, 5),
                (CompareSwap { expected: 5, new: ones }, ones),
                (CompareSwap { expected: ones, new: 3 }, 3),
                (Min(ones), ones.min(3)),
                (Max(2), ones.min(3).max(2)),
                (Max(most), most),
                (Add(1), least),
                (Min(1), least),
                (Max(ones), ones),
            ]);
        )*};
    }
    macro_rules! floats {
        ($($t:ty: $offset:literal),*) => {$(
            let nan = <$t>::NAN;
            check::<$t>(r, $offset, &[
                (Add(1.5), 1.5),
                (Add(-4.0), -2.5),
                (Min(-1.0), -2.5),
                (Min(-3.0), -3.0),
                (Max(-4.0), -3.0),
                (Max(nan), -3.0),
                (Min(nan), -3.0),
                (Swap(nan), nan),
                (Max(-7.0), -7.0),
                (Swap(-0.0), -0.0),
                (Read, -0.0),
                (CompareSwap { expected: 0.0, new: 1.0 }, -0.0),
                (CompareSwap { expected: -0.0, new: nan }, nan),
                (Min(8.0), 8.0),
                (Max(9.25), 9.25),
            ]);
        )*};
    }
    integers!(u32: 8, i32: 12, i64: 8);
    floats!(f32: 12, f64: 8);
}

fn wrong_ones_are_refused_and_change_nothing(r: &mut Rank) {
    let ((inbox, all), peer) = (r.expose(20), r.next);
    let (e, at) = (&mut r.endpoint, |offset| all[peer].at(offset));
    let refusals = [
        e.update(peer, at(2), Add(1u32)).map(drop),
        e.update(peer, at(1), Swap(1f32)).map(drop),
        e.update(peer, at(4), Add(1f64)).map(drop),
        e.update_with_completion(peer, at(3), Max(1i32), Notify::both(1, 2)),
        e.update(peer, at(0), Or(1f32)).map(drop),
        e.update_with_completion(peer, at(0), Xor(1f64), Notify::both(1, 2)),
    ];
    assert_eq!(refusals.map(|it| it.unwrap_err().kind()), [ErrorKind::InvalidArgument; 6]);
    assert_eq!(e.update(peer, at(20), Add(1u32)).unwrap_err().kind(), ErrorKind::OutOfBounds);
    assert_eq!(e.update(peer, at(16), Add(1f64)).unwrap_err().kind(), ErrorKind::OutOfBounds);
    assert_eq!(e.update(peer, at(16), Add(9u32)), Ok(0));
    r.barrier();
    assert_eq!(inbox.load(0), Ok([0, 0, 0, 0, 9u32]));
}

/// The two halves of one 64-bit word are among them.
fn contended_sums_are_exact(r: &mut Rank) {
    let ((inbox, all), count) = (r.expose(24), r.count(200));
    let (at, mut tickets) = (|offset| all[0].at(offset), 0);
    for _ in 0..count {
        r.post(|e| e.update_with_completion(0, at(4), Add(-3i32), Notify::NONE));
        r.post(|e| e.update_with_completion(0, at(8), Add(0.25f32), Notify::NONE));
        r.post(|e| e.update_with_completion(0, at(16), Add(1.5f64), Notify::NONE));
        tickets += u64::from(r.endpoint.update(0, at(0), Add(1u32)).unwrap());
    }
    r.endpoint.flush(0).unwrap();
    let total = count * r.size;
    assert_eq!(r.gather(tickets).iter().sum::<u64>(), (0..total as u64).sum());
    if r.me == 0 {
        assert_eq!(inbox.load(0), Ok([total as i32, -3 * total as i32]));
        assert_eq!(
            (inbox.load(8), inbox.load(16)),
            (Ok(total as f32 / 4.0), Ok(total as f64 * 1.5))
        );
    }
}
