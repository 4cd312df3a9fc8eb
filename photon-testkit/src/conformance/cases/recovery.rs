//! `agree`, `shrink` and `revoke`, and collectives that could never end.

use photon::{Group, Operations, PeerState, Reduction};

use super::Needs;
use super::prelude::*;

const ALL: &Group = &Group::ALL;

pub const CASES: &[Case] = &[
    case!(all_members_agree_on_the_and_of_their_values).once(),
    case!(a_revoked_group_fails_everywhere_and_shrinks_to_one_that_works)
        .once()
        .alone(&[("PHOTON_ENDPOINTS", "2")]),
    case!(an_agreement_that_meets_the_time_limit_is_taken_up_again).once(),
    case!(absurd_counts_are_refused).once(),
    case!(a_member_that_has_finalized_is_left_out_and_is_no_event).once().alone(&[]),
    case!(the_survivors_of_a_member_that_nobody_has_met_exchange_keys)
        .once()
        .alone(&[])
        .needs(Needs::Victim),
];

fn all_members_agree_on_the_and_of_their_values(r: &mut Rank) {
    let before = r.endpoint.counters(None).collectives;
    for first in 0..=r.me {
        let group = Group::new(first..r.size).unwrap();
        let agreement = r.endpoint.agree(&group, !(1 << r.me)).unwrap();
        assert_eq!((!agreement.value, agreement.lost), ((1 << r.size) - (1 << first), vec![]));
    }
    let (e, others) = (&mut r.endpoint, &Group::new([r.next]).unwrap());
    let beyond = &Group::new([r.me, r.size]).unwrap();
    let refusals =
        [others, beyond].map(|it| [e.agree(it, 0).map(drop), e.shrink(it).map(drop), e.revoke(it)]);
    for refusal in refusals.into_iter().flatten().chain([e.members(beyond).map(drop)]) {
        assert_eq!(refusal.unwrap_err().kind(), ErrorKind::InvalidArgument);
    }
    assert_eq!(e.counters(None).collectives - before, r.me as u64 + 1);
}

fn a_revoked_group_fails_everywhere_and_shrinks_to_one_that_works(r: &mut Rank) {
    fn run(e: &mut impl Operations) {
        let (mut group, size) = (Group::ALL, e.size());
        for revoker in 0..size {
            if e.rank() == revoker {
                e.revoke(&group).unwrap();
            }
            let error = e.allreduce(&group, &mut vec![0u64; 20_000], Reduction::Sum).unwrap_err();
            assert_eq!(
                (error.kind(), error.peer()),
                (ErrorKind::Revoked, Some(revoker)),
                "{error}"
            );
            assert_eq!(e.barrier(&group), Err(error));
            let [first, second] = [(); 2].map(|()| e.shrink(&group).unwrap());
            assert!(first != second && first != group);
            assert_eq!(e.allgather(&second, &[e.rank()]), e.members(ALL));
            group = first;
        }
    }
    run(&mut r.endpoint);
    run(&mut r.photon.endpoint(1).unwrap().into_shared(0));
}

fn an_agreement_that_meets_the_time_limit_is_taken_up_again(r: &mut Rank) {
    for shrinks in [false, true] {
        let (name, own) = (if shrinks { "shrink" } else { "agree" }, !(1 << r.me));
        if !r.is_last() {
            r.endpoint.set_time_limit(Duration::from_millis(20));
            let e = &mut r.endpoint;
            let error =
                if shrinks { e.shrink(ALL).err() } else { e.agree(ALL, own).err() }.unwrap();
            let is_named = error.to_string().contains(&format!("{name} with rank"));
            assert!(error.kind() == ErrorKind::Timeout && is_named, "{error:?}");
            r.endpoint.set_time_limit(None);
        }
        // The last rank's call ends while the others are away.
        r.barrier();
        if !r.is_last() {
            r.barrier();
        }
        let own = if r.is_last() { own } else { 0 };
        let group = shrinks.then(|| r.endpoint.shrink(ALL).unwrap());
        if !shrinks {
            assert_eq!(r.endpoint.agree(ALL, own).unwrap().value, !0 << r.size);
        }
        if r.is_last() {
            r.barrier();
        }
        r.endpoint.barrier(group.as_ref().unwrap_or(ALL)).unwrap();
    }
}

/// These are all the calls that take a count which is not the length of a slice.
fn absurd_counts_are_refused(r: &mut Rank) {
    let (e, other, sum) = (&mut r.endpoint, r.next, Reduction::Sum);
    for count in [1 << 45, 1 << 59, 1 << 61, usize::MAX] {
        let (counts, ones) = (&vec![count; r.size][..], &vec![1; r.size][..]);
        let (values, out) = (&vec![0u64; r.size][..], &mut vec![0u64; r.size][..]);
        let outcomes = [
            e.reduce_scatterv(ALL, values, counts, out, sum),
            e.gatherv(ALL, r.me, values, out, counts),
            e.allgatherv(ALL, values, out, counts),
            e.scatterv(ALL, r.me, values, counts, out),
            e.alltoallv(ALL, values, counts, out, ones),
            e.alltoallv(ALL, values, ones, out, counts),
            e.reduce_scatterv_with_completion(ALL, values, counts, sum, 0),
            e.gatherv_with_completion(ALL, r.me, values, counts, 0),
            e.allgatherv_with_completion(ALL, values, counts, 0),
            e.scatter_with_completion(ALL, r.me, values, count, 0),
            e.scatter_with_completion(ALL, other, values, count, 0),
            e.scatterv_with_completion(ALL, r.me, values, counts, 1, 0),
            e.scatterv_with_completion(ALL, other, values, ones, count, 0),
            e.alltoallv_with_completion(ALL, values, counts, ones, 0),
            e.alltoallv_with_completion(ALL, values, ones, counts, 0),
        ];
        assert_eq!(
            outcomes.map(|it| it.map_err(|it| it.kind())),
            [Err(ErrorKind::InvalidArgument); 15]
        );
    }
    // This many bytes pass for a length, and fit no address space.
    let error = e.scatter_with_completion::<u8>(ALL, other, &[], (1 << 48) - 1, 0).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Exhausted);
    e.barrier(ALL).unwrap();
}

fn a_member_that_has_finalized_is_left_out_and_is_no_event(r: &mut Rank) {
    let last = r.size - 1;
    r.endpoint.alltoall_in_place(ALL, &mut vec![0u8; r.size]).unwrap();
    if r.is_last() {
        return r.photon.finalize().unwrap();
    }
    assert_eq!(r.endpoint.agree(ALL, 1).unwrap().lost, [last]);
    let group = r.endpoint.shrink(ALL).unwrap();
    assert_eq!(r.endpoint.allgather(&group, &[r.me]), Ok(Vec::from_iter(0..last)));
    assert_eq!(r.arrived(), []);
}

fn the_survivors_of_a_member_that_nobody_has_met_exchange_keys(r: &mut Rank) {
    let victim = r.size - 1;
    r.barrier();
    if r.is_last() {
        return r.die();
    }
    let error = r.endpoint.barrier(ALL).unwrap_err();
    assert_eq!((error.kind(), error.peer()), (ErrorKind::PeerLost, Some(victim)), "{error}");
    assert_eq!(r.endpoint.peer_state(victim), Ok(PeerState::Lost));
    assert!(matches!(r.arrived()[..], [Event::PeerLost { peer, .. }] if peer == victim));
    let agreement = r.endpoint.agree(ALL, !(1 << r.me)).unwrap();
    assert_eq!((agreement.value, agreement.lost), (!0 << victim, vec![victim]));

    let (group, inbox) = (r.endpoint.shrink(ALL).unwrap(), r.region(8));
    let (all, next) =
        (r.endpoint.allgather(&group, &[inbox.remote()]).unwrap(), (r.me + 1) % victim);
    r.post(|e| e.put_with_completion(next, "on", all[next].at(0), Notify::remote(8)));
    assert_eq!(r.remote().brief(), ((r.me + victim - 1) % victim, 8, 2));
    assert_holds(&inbox, 0, b"on");
    r.endpoint.barrier(&group).unwrap();
}
