//! Programs that close their standard descriptors, or have none to spare for a while.

use std::os::fd::{AsFd, AsRawFd, OwnedFd};

use photon::PeerState;
use rustix::process::Resource;

use super::limits::assert_names_the_descriptor_limit;
use super::prelude::*;

/// Closes descriptors 0 to 2, and gives them back when it is dropped.
struct Closed([OwnedFd; 3]);

impl Closed {
    fn new() -> Self {
        let (input, output, errors) = (std::io::stdin(), std::io::stdout(), std::io::stderr());
        let copies = [input.as_fd(), output.as_fd(), errors.as_fd()];
        let closed = Self(copies.map(|it| it.try_clone_to_owned().unwrap()));
        // SAFETY: nothing owns them, and the standard library takes a closed one for a sink.
        (0..3).for_each(|number| _ = unsafe { libc::close(number) });
        closed
    }
}

impl Drop for Closed {
    fn drop(&mut self) {
        for (number, copy) in (0..).zip(&self.0) {
            // SAFETY: as above.
            unsafe { libc::dup2(copy.as_raw_fd(), number) };
        }
    }
}

/// They are closed before init in round 0, and in round 1 before rank 0 calls the others.
pub fn closed_standard_descriptors_are_never_kept(launch: &Launch) {
    let early = (launch.round == 0).then(Closed::new);
    let r = &mut launch.join();
    // The provider of uDAPL accepts on a thread of its own.
    let can_tell = r.photon.backend() != "dapl" || r.me == 0;
    // The pause lets go of what init left in the listener's queue.
    std::thread::sleep(Duration::from_millis(100));
    let closed = early.or_else(|| can_tell.then(Closed::new));
    r.barrier();
    if r.me == 0 {
        (1..r.size).for_each(|peer| r.post(|e| e.notify(peer, Notify::remote(1))));
    } else {
        assert_eq!(r.remote().id, 1);
    }
    work_out(r);
    let targets = (0..3).flat_map(|number| std::fs::read_link(format!("/proc/self/fd/{number}")));
    let taken: Vec<_> =
        targets.filter(|it| closed.is_some() && it.as_os_str() != "/dev/null").collect();
    r.barrier();
    drop(closed);
    assert!(taken.is_empty(), "{taken:?}");
}

/// For a moment rank 0 has as many descriptors left as the round's number. It turns to rank 1, rank 2 turns
/// to it, and it and rank 3 turn to each other.
pub fn a_pair_works_after_a_moment_without_descriptors(launch: &Launch) {
    let r = &mut launch.join();
    let ((inbox, all), mut hoard) = (r.expose(8 * r.size), Vec::new());
    if r.me == 0 {
        process::limit(Resource::Nofile, Some(128));
        std::thread::sleep(Duration::from_millis(100));
        hoard.extend(std::iter::from_fn(|| std::io::stdin().as_fd().try_clone_to_owned().ok()));
        hoard.truncate(hoard.len() - launch.round);
    }
    r.barrier();
    let moment = std::thread::spawn(move || {
        std::thread::sleep(Duration::from_millis(300));
        drop(hoard);
    });
    let (me, mut added) = (r.me, vec![0u8; r.size]);
    let add = |r: &mut Rank, peer: usize| {
        let (word, ids) = (all[peer].at(8 * me), Notify::local(1));
        r.try_post(|e| e.atomic_with_completion(peer, word, AtomicOp::Add(1), ids))?;
        r.event().into_result().map(drop)
    };
    for &peer in [&[3, 1][..], &[], &[0], &[0]][me] {
        match add(r, peer) {
            Ok(()) => added[peer] = 1,
            Err(error) => assert_names_the_descriptor_limit(&error),
        }
        assert_ne!(r.endpoint.peer_state(peer), Ok(PeerState::Lost));
    }
    moment.join().unwrap();
    r.barrier();
    // A collective is the first to try again.
    r.endpoint.barrier(&Group::ALL).unwrap();
    (0..r.size).for_each(|peer| add(r, peer).unwrap());
    for (sender, added) in launch.gather(&added).iter().enumerate() {
        assert_eq!(inbox.load(8 * sender), Ok(1 + u64::from(added[me])), "from rank {sender}");
    }
    work_out(r);
}
