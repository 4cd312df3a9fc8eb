//! Plain loads and stores in a neighbour's memory.

use photon::RemoteRegion;

use super::prelude::*;

pub const CASES: &[Case] = &[
    case!(only_allocated_memory_of_a_neighbour_is_mapped_and_its_owner_sees_stores),
    case!(a_wrong_key_is_an_error_and_a_mapping_outlives_its_region).once(),
];

fn only_allocated_memory_of_a_neighbour_is_mapped_and_its_owner_sees_stores(r: &mut Rank) {
    const LEN: usize = 10_001;
    let ((inbox, all), next) = (r.expose(2 * LEN), r.next);
    inbox.write(0, &pattern(r.me, LEN)).unwrap();
    r.barrier();
    let mapped = r.endpoint.map(next, all[next]).unwrap();
    assert_eq!(mapped.is_some(), r.is_on_shared_memory() && !r.own_memory);
    let Some(mapped) = mapped else { return };
    assert_eq!((mapped.len(), mapped.is_live()), (2 * LEN, true));
    let (mut found, mine) = (vec![0; LEN], pattern(r.me + 9, LEN));
    // SAFETY: both halves are inside the region, and nobody else writes them now.
    unsafe {
        mapped.as_ptr().copy_to(found.as_mut_ptr(), LEN);
        mapped.as_ptr().add(LEN).copy_from(mine.as_ptr(), LEN);
    }
    assert_same(&found, &pattern(next, LEN));
    r.post(|e| e.notify(next, Notify::remote(1)));
    assert_eq!(r.remote().id, 1);
    assert_holds(&inbox, LEN, &pattern(r.previous + 9, LEN));

    let part = RemoteRegion::from_parts(all[next].address() + 5000, 1, all[next].key());
    let part = r.endpoint.map(next, part).unwrap().unwrap();
    // SAFETY: the byte is inside the region, and nobody writes it.
    assert_eq!((part.len(), unsafe { part.as_ptr().read() }), (1, found[5000]));
}

fn a_wrong_key_is_an_error_and_a_mapping_outlives_its_region(r: &mut Rank) {
    let (region, next) = (r.region(64), r.next);
    region.store(0, 7u8).unwrap();
    let real = r.photon.exchange(&region).unwrap()[next];
    assert_eq!(r.endpoint.map(r.size, real).unwrap_err().kind(), ErrorKind::InvalidArgument);
    let Some(mapped) = r.endpoint.map(next, real).unwrap() else { return r.barrier() };
    let longer = RemoteRegion::from_parts(real.address(), 65, real.key());
    assert_eq!(r.endpoint.map(next, longer).unwrap_err().kind(), ErrorKind::OutOfBounds);
    r.barrier();
    drop(region);
    let (successor, _) = r.expose(64);
    for wrong in [real, RemoteRegion::default()] {
        assert_eq!(r.endpoint.map(next, wrong).unwrap_err().kind(), ErrorKind::InvalidKey);
    }
    assert!(!mapped.is_live());
    // SAFETY: the pointer is valid while the mapping lives.
    assert_eq!(unsafe { mapped.as_ptr().replace(9) }, 0);
    r.barrier();
    assert_holds(&successor, 0, &[0; 64]);
}
