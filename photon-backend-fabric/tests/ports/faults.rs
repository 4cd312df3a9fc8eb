//! Peers that go away, strangers, and wrong settings.

use std::io::Write as _;
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::time::Duration;

use photon_core::ErrorKind;
use photon_core::backend::*;
use photon_sys::backend::Context;

use crate::rig::*;

fn brief(provider: &str, rank: usize) -> Context {
    Context { timeout: Duration::from_millis(500), ..context(provider, rank, 2) }
}

/// The TCP port in a port's address, which ends with a `sockaddr_in`.
fn tcp_port(rank: &Rank) -> u16 {
    let address = rank.port.address();
    let socket = address.last_chunk::<16>().unwrap();
    assert_eq!(socket[4..8], [127, 0, 0, 1]);
    u16::from_be_bytes([socket[2], socket[3]])
}

#[test]
fn a_closed_peer_is_reported_after_all_that_it_wrote() {
    for provider in providers(&["net"]) {
        let mut job = Job::new(provider, 2);
        let (ours, theirs) = (job.0[0].memory([0]), job.0[1].memory([9]));
        job.wire_up(1, 0, &theirs, &ours);
        for count in 0..100 {
            let write = theirs.write(0, ours.remote(0), 0);
            job.write(1, Write { immediate: Some(count), report: Report::Never, ..write });
        }
        job.0.pop();
        job.until(|ranks| !ranks[0].lost.is_empty());
        assert_eq!(job.0[0].immediates.len(), 100);
        let (peer, why) = &job.0[0].lost[0];
        assert_eq!((*peer, why.kind(), why.peer()), (1, ErrorKind::PeerLost, Some(1)));
        drop(job);
    }
}

#[test]
fn an_address_that_never_answers_is_named_in_the_error() {
    for provider in providers(&PROVIDERS[..2]) {
        let mut job = Job::of([brief(provider, 0), brief(provider, 1)]);
        let (ours, theirs) = (job.0[0].memory([0]), job.0[1].memory([0]));
        let deaf = job.0.pop().unwrap();
        job.0[0].port.connect(1).unwrap();
        job.write(0, ours.write(1, theirs.remote(0), 0));
        let text = job.0[0].lost[0].1.to_string();
        assert!(text.contains(&format!("rank 1 at 127.0.0.1:{}", tcp_port(&deaf))), "{text}");
        drop((job, deaf));
    }
}

#[test]
fn disconnecting_ends_each_token_once_without_the_peer() {
    for provider in providers(&PROVIDERS) {
        let mut job = Job::new(provider, 2);
        let (ours, theirs) = (job.0[0].memory([1; 1000]), job.0[1].memory([0; 1000]));
        job.wire_up(0, 1, &ours, &theirs);
        let stalled = job.0.pop().unwrap();
        (0..10).for_each(|token| job.write(0, ours.write(1, theirs.remote(0), token)));
        job.0[0].port.disconnect(1);
        let mut ended: Vec<_> = (0..10).map(|_| job.done(0)).collect();
        ended.sort_by_key(|(token, _)| *token);
        assert!(ended.iter().map(|(token, _)| *token).eq(0..10));
        assert!(ended.iter().all(|(_, result)| result.as_ref().unwrap_err().peer() == Some(1)));
        job.0.push(stalled);
        (0..1000).for_each(|_| job.0.iter_mut().for_each(Rank::poll));
        assert!(job.0[0].done.is_empty());
        drop(job);
    }
}

#[test]
fn a_write_with_a_wrong_key_fails_and_changes_nothing() {
    for provider in providers(&PROVIDERS) {
        let mut job = Job::new(provider, 2);
        let (ours, theirs) = (job.0[0].memory([1]), job.0[1].memory([0, 0]));
        job.wire_up(0, 1, &ours, &theirs);
        let right = theirs.remote(1);
        job.write(0, ours.write(1, RemotePlace { key: [right.key[0] ^ 1, 0], ..right }, 1));
        assert_eq!(job.done(0).1.unwrap_err().peer(), Some(1));
        assert_eq!(theirs.word(1), 0);
        drop(job);
    }
}

#[test]
fn a_rank_of_another_job_is_refused() {
    for provider in providers(&["net"]) {
        let mut job = Job::of([Context { job: 8, ..brief(provider, 0) }, brief(provider, 1)]);
        let (ours, theirs) = (job.0[0].memory([1]), job.0[1].memory([0]));
        job.0[0].port.connect(1).unwrap();
        job.write(0, ours.write(1, theirs.remote(0), 0));
        assert!(job.0[0].lost[0].1.to_string().contains("refused"));
        assert!(theirs.word(0) == 0 && job.0[1].lost.is_empty());
        drop(job);
    }
}

#[test]
fn stray_bytes_on_the_listening_socket_do_no_harm() {
    for provider in providers(&PROVIDERS[..2]) {
        let mut job = Job::new(provider, 2);
        let (ours, theirs) = (job.0[0].memory([1]), job.0[1].memory([0, 0]));
        let noise: Vec<u8> =
            (0..4096u32).map(|i| (i.wrapping_mul(2_654_435_761) >> 13) as u8).collect();
        let strays = [b"GET / HTTP/1.1\r\n\r\n", &noise[7..], &[0; 100], &[0xff; 3], b""];
        let strangers = strays.map(|bytes: &[u8]| {
            let mut stream =
                TcpStream::connect((Ipv4Addr::LOCALHOST, tcp_port(&job.0[1]))).unwrap();
            stream.write_all(bytes).unwrap();
            stream
        });
        job.wire_up(0, 1, &ours, &theirs);
        assert_eq!((theirs.word(0), theirs.word(1)), (1, 0));
        assert!(job.0[1].lost.is_empty() && job.0[1].immediates.is_empty());
        drop((strangers, job));
    }
}

#[test]
fn ports_are_taken_from_the_range_until_it_is_used_up() {
    for provider in providers(&PROVIDERS) {
        // Below the ports that the system hands out, so that other tests take none of them.
        let is_free = |port| TcpListener::bind((Ipv4Addr::LOCALHOST, port)).is_ok();
        let first = 20_000 + std::process::id() as u16 % 5000 * 2;
        let low = (first..).find(|&port| is_free(port) && is_free(port + 1)).unwrap();
        let mut context = context(provider, 0, 1);
        context.settings.set("PHOTON_FABRIC_PORTS", &format!("{low}-{}", low + 1));
        let ranks = [Rank::open(&context).unwrap(), Rank::open(&context).unwrap()];
        assert_eq!(ranks.each_ref().map(tcp_port), [low, low + 1]);
        let why = Rank::open(&context).err().unwrap();
        assert_eq!(why.kind(), ErrorKind::Exhausted);
        assert!(why.to_string().contains("PHOTON_FABRIC_PORTS"), "{why}");
    }
}

fn refusal(name: &str, value: &str) -> String {
    let mut context = context("", 0, 1);
    context.settings.set(name, value);
    let why = Rank::open(&context).err().unwrap().to_string();
    assert!(why.contains(name) && why.contains(value), "{why}");
    assert!(photon_backend_fabric::survey(&context.settings).is_err());
    why
}

#[test]
fn a_missing_library_is_named_with_its_package() {
    assert!(refusal("PHOTON_FABRIC_LIBRARY", "/nowhere/libfabric.so.1").contains("libfabric1"));
    assert!(refusal("PHOTON_FABRIC_LIBRARY", "libc.so.6").contains("fi_version"));
}

#[test]
fn a_missing_provider_or_interface_is_named_with_the_choices() {
    if available() {
        let why = refusal("PHOTON_FABRIC_PROVIDER", "pigeon");
        assert!(why.contains("tcp;ofi_rxm") && why.contains("libfabric1"), "{why}");
        refusal("PHOTON_FABRIC_PROVIDER", "shm");
        assert!(refusal("PHOTON_FABRIC_INTERFACE", "nic99").contains("lo (127.0.0.1)"));
    }
}

#[test]
fn a_hint_is_followed_only_if_it_works() {
    for provider in providers(&["sockets", "pigeon"]) {
        let mut context = context("", 0, 1);
        context.settings.set_hint("PHOTON_FABRIC_PROVIDER", provider);
        context.settings.set_hint("PHOTON_FABRIC_INTERFACE", "nic99");
        let attributes = Rank::open(&context).unwrap().backend.attributes();
        assert_eq!(attributes[0].value == "sockets", provider == "sockets");
    }
}
