//! The datagram endpoint beside a provider on sockets.

use std::net::UdpSocket;
use std::os::fd::BorrowedFd;

use photon_core::backend::datagram::Destination;
use photon_core::backend::{Directory, PortEvent, Refusal};
use photon_sys::backend::Context;
use photon_sys::datagrams::HANDLES;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::rig::*;

fn send(rank: &mut Rank, peer: usize, bytes: &[u8]) -> Result<(), Refusal> {
    rank.port.datagrams().expect("datagrams").send(Destination::Rank(peer), bytes)
}

fn datagrams(work: impl FnOnce(&mut Vec<PortEvent>)) -> Vec<Vec<u8>> {
    let mut events = Vec::new();
    work(&mut events);
    let bytes = |event| match event {
        PortEvent::Datagram(bytes) => bytes,
        event => panic!("{event:?}"),
    };
    events.into_iter().map(bytes).collect()
}

fn is_readable(descriptor: Option<BorrowedFd>, seconds: u64) -> bool {
    let mut set = [PollFd::from_borrowed_fd(descriptor.unwrap(), PollFlags::IN)];
    poll(&mut set, Some(&Timespec { tv_sec: seconds as _, tv_nsec: 0 })) == Ok(1)
}

/// What `rank` finds when its slow descriptor wakes it.
fn woken(rank: &mut Rank) -> Vec<Vec<u8>> {
    assert!(is_readable(rank.port.slow_descriptor(), PATIENCE.as_secs()), "it slept on");
    datagrams(|events| _ = rank.port.slow_progress(events))
}

fn with(name: &str, value: &str, rank: usize) -> Context {
    let mut context = context("net", rank, 2);
    context.settings.set(name, value);
    context
}

#[test]
fn every_size_arrives_whole_and_wakes_a_port_whose_polls_do_not_look() {
    for provider in providers(&PROVIDERS) {
        let Job(ranks) = &mut Job::new(provider, 2);
        let support = ranks[0].backend.datagrams();
        assert_eq!((support.max_len, support.multicast), (1472, false));
        for len in [1, 2, 200, support.max_len] {
            let bytes: Vec<_> = (0..len).map(|index| (index % 251 + len) as u8).collect();
            send(&mut ranks[0], 1, &bytes).unwrap();
            assert!(is_readable(ranks[1].port.slow_descriptor(), PATIENCE.as_secs()));
            assert!(datagrams(|events| ranks[1].port.poll(events)).is_empty());
            assert_eq!(woken(&mut ranks[1]), [bytes]);
            assert!(!is_readable(ranks[1].port.slow_descriptor(), 0), "nobody could sleep");
        }
    }
}

#[test]
fn a_port_that_is_polled_wakes_nobody_until_it_sleeps_or_cools() {
    for provider in providers(&["net"]) {
        let Job(ranks) = &mut Job::new(provider, 2);
        ranks[1].port.datagrams().unwrap().set_polled(true);
        ranks[1].port.slow_progress(&mut Vec::new());
        send(&mut ranks[0], 1, b"polled").unwrap();
        assert!(!is_readable(ranks[1].port.slow_descriptor(), 0));
        let mut polls =
            (0..10_000_000).flat_map(|_| datagrams(|events| ranks[1].port.poll(events)));
        assert_eq!(polls.next().unwrap(), b"polled");

        assert!((0..100).any(|_| ranks[1].port.arm()));
        send(&mut ranks[0], 1, b"asleep").unwrap();
        assert_eq!(woken(&mut ranks[1]), [b"asleep"]);

        send(&mut ranks[0], 1, b"cooled").unwrap();
        ranks[1].port.datagrams().unwrap().set_polled(false);
        assert_eq!(woken(&mut ranks[1]), [b"cooled"]);
    }
}

#[test]
fn a_receiver_that_is_away_or_gone_holds_up_no_sender() {
    for provider in providers(&["net"]) {
        let Job(ranks) = &mut Job::new(provider, 3);
        drop(ranks.pop());
        for turn in 0..2000 {
            send(&mut ranks[0], 1 + turn % 2, &[turn as u8; 1000]).unwrap();
        }
        let kept = woken(&mut ranks[1]);
        assert!(!kept.is_empty() && kept.iter().all(|bytes| *bytes == [bytes[0]; 1000]));
    }
}

#[test]
fn more_peers_than_the_address_vector_holds_are_all_reached() {
    for provider in providers(&["net"]) {
        let Job(ranks) = &mut Job::new(provider, 4);
        // Rank 1 is evicted by those after it, which are two ports by turns. The last has no address.
        let size = HANDLES + 4;
        let port_of = |peer: usize| if peer < 2 { peer } else { 2 + peer % 2 };
        let address = |peer| if peer < size { ranks[port_of(peer)].port.address() } else { vec![] };
        let directory: Directory = (0..=size).map(address).map(Vec::into_boxed_slice).collect();
        ranks[0].port.start(directory).unwrap();
        assert!(matches!(send(&mut ranks[0], size, b"lost"), Err(Refusal::Failed(_))));
        for peer in (1..size).chain(1..4) {
            send(&mut ranks[0], peer, &peer.to_le_bytes()).unwrap();
            assert_eq!(woken(&mut ranks[port_of(peer)]), [peer.to_le_bytes()]);
        }
    }
}

#[test]
fn without_a_port_or_by_a_setting_there_are_none_and_the_rest_works() {
    for _ in providers(&["net"]) {
        let taken = std::iter::repeat_with(|| UdpSocket::bind("127.0.0.1:0").unwrap())
            .find(|socket| std::net::TcpListener::bind(socket.local_addr().unwrap()).is_ok());
        let port = taken.as_ref().unwrap().local_addr().unwrap().port().to_string();
        let off = with("PHOTON_FABRIC_DATAGRAMS", " Off", 1);
        let survey = photon_backend_fabric::survey(&off.settings).unwrap();
        let said = &survey[0].attributes.iter().find(|it| it.name == "datagrams").unwrap().value;
        assert!(said.starts_with("none") && said.contains("PHOTON_FABRIC_DATAGRAMS"), "{said}");

        let mut job = Job::of([with("PHOTON_FABRIC_PORTS", &port, 0), off]);
        for rank in &mut job.0 {
            assert!(!rank.backend.datagrams().is_usable() && rank.port.datagrams().is_none());
        }
        let (ours, theirs) = (job.0[0].memory([1]), job.0[1].memory([0]));
        job.wire_up(0, 1, &ours, &theirs);
        drop(job);
    }
}
