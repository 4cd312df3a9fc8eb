//! Whole jobs on two hosts that are made of namespaces.

mod cluster;
mod datagrams;
mod networks;
mod rails;

use std::time::Duration;

use photon::{
    AtomicOp, Config, Endpoint, Error, ErrorKind, Event, Notify, Photon, Region, RemoteRegion,
    Result, Route,
};

use crate::cluster::{Rank, TWO_EACH, on_hosts, shell};

const SIZES: [usize; 5] = [1, 8, 2000, 16_001, 300_000];
/// What one rank writes to another lies in a slot of this size.
const SLOT: usize = 320_000;
const BRIEF: Duration = Duration::from_secs(3);

/// A rank with a slot for each peer.
struct Member {
    endpoint: Endpoint,
    inbox: Region,
    inboxes: Vec<RemoteRegion>,
    photon: Photon,
    rank: usize,
}

fn pattern(from: usize, to: usize, len: usize) -> Vec<u8> {
    (0..len).map(|index| (index % 251 + 16 * from + 4 * to + len) as u8).collect()
}

impl Member {
    fn join(rank: &Rank, config: Config) -> Result<Self> {
        let photon = rank.init(config)?;
        let inbox = photon.alloc(rank.size * SLOT)?;
        let (endpoint, inboxes) = (photon.endpoint(0)?, photon.exchange(&inbox)?);
        Ok(Self { endpoint, inbox, inboxes, photon, rank: rank.rank })
    }

    fn barrier(&self) -> Result<()> {
        self.photon.allgather_bytes(&[]).map(drop)
    }

    fn attribute(&self, name: &str) -> String {
        self.photon.attributes().into_iter().find(|found| found.name == name).unwrap().value
    }

    fn next(&mut self) -> Result<Event> {
        loop {
            if let Some(event) = self.endpoint.wait(None)? {
                return Ok(event);
            }
        }
    }

    /// Every rank puts every size to every rank, which checks it, and then gets it back.
    fn all_to_all(&mut self) -> Result<()> {
        let (me, size) = (self.rank, self.inboxes.len());
        for len in SIZES {
            let buffer = |peer| self.photon.buffer(pattern(me, peer, len));
            let sources = (0..size).map(buffer).collect::<Result<Vec<_>>>()?;
            for (peer, source) in sources.iter().enumerate() {
                let (to, id) = (self.inboxes[peer].at(me * SLOT), Notify::remote(len as u64));
                self.endpoint.put_with_completion(peer, source, to, id)?;
            }
            let mut senders = Vec::new();
            let mut bytes = vec![0; len];
            while senders.len() < size {
                let event = self.next()?;
                let Event::Remote { peer, id, .. } = event else { panic!("{event:?}") };
                self.inbox.read(peer * SLOT, &mut bytes)?;
                assert!(id == len as u64 && bytes == pattern(peer, me, len), "{len} from {peer}");
                senders.push(peer);
            }
            senders.sort();
            assert!(senders.into_iter().eq(0..size));
            self.endpoint.flush_all()?;
            for peer in 0..size {
                self.endpoint.get(peer, &mut bytes[..], self.inboxes[peer].at(me * SLOT))?;
                assert!(bytes == pattern(me, peer, len), "{len} back from {peer}");
            }
            self.barrier()?;
        }
        Ok(())
    }

    fn add(&mut self, peer: usize) -> Result<u64> {
        self.endpoint.atomic(peer, self.inboxes[peer].at(SLOT - 8), AtomicOp::Add(1))
    }

    /// Waits until exactly the `peers` have been reported lost.
    fn expect_losses(&mut self, peers: &[usize]) -> Result<()> {
        let mut lost = Vec::new();
        while lost.len() < peers.len() {
            let event = self.next()?;
            let Event::PeerLost { peer, error, .. } = event else { panic!("{event:?}") };
            assert_names(&error, peer);
            lost.push(peer);
        }
        lost.sort();
        assert_eq!(lost, peers);
        Ok(())
    }
}

#[track_caller]
fn assert_names(error: &Error, peer: usize) {
    assert_eq!((error.kind(), error.peer()), (ErrorKind::PeerLost, Some(peer)), "{error}");
    assert!(error.to_string().contains(&format!("rank {peer}")), "{error}");
}

fn has_loaded_libfabric() -> bool {
    std::fs::read_to_string("/proc/self/maps").unwrap().contains("libfabric.so")
}

/// Applies an nftables rule to all that arrives at this host from the other.
fn filter(rule: &str) {
    shell(&format!(
        "nft 'add table inet trial; \
         add chain inet trial arrivals {{ type filter hook input priority 0; }}; \
         add rule inet trial arrivals iifname wire {rule}'"
    ));
}

#[test]
fn each_pair_takes_its_own_route_and_the_data_is_right() {
    on_hosts(TWO_EACH, |rank| {
        let host = TWO_EACH[rank.rank];
        rustix::system::sethostname(format!("node{host}").as_bytes()).unwrap();
        let mut member = Member::join(&rank, Config::new())?;
        member.all_to_all()?;
        assert_eq!(member.attribute("interface"), format!("wire (10.9.0.{})", host + 1));
        assert!(has_loaded_libfabric() && member.attribute("writes") != "0");
        for (peer, &theirs) in TWO_EACH.iter().enumerate() {
            let (route, counters) = (member.endpoint.route(peer)?, member.endpoint.counters(peer));
            let posts = 2 * SIZES.len() as u64;
            let expected = match theirs == host {
                true => (Route::SharedMemory, posts, 0),
                false => (Route::Network, 0, posts),
            };
            assert_eq!((route, counters.over_shared_memory, counters.over_network), expected);
            assert_eq!(counters.registered_bytes > 0, theirs != host);
            assert!(counters.registered_bytes < 128 << 10);
        }
        member.photon.finalize()
    });
}

#[test]
fn hosts_with_one_name_are_still_told_apart() {
    on_hosts(&[0, 1], |rank| {
        rustix::system::sethostname(b"twin").unwrap();
        // TCP pins no memory.
        let limit = rustix::process::Rlimit { current: Some(64 << 10), maximum: Some(64 << 10) };
        rustix::process::setrlimit(rustix::process::Resource::Memlock, limit).unwrap();
        let mut member = Member::join(&rank, Config::new())?;
        assert_eq!(member.endpoint.route(1 - rank.rank)?, Route::Network);
        member.all_to_all()
    });
}

#[test]
fn ranks_on_different_providers_are_told_so() {
    on_hosts(&[0, 1], |rank| {
        let config = Config::new().set("PHOTON_FABRIC_PROVIDER", ["net", "sockets"][rank.rank]);
        let why = rank.init(config).unwrap_err().to_string();
        assert!(
            why.contains("sockets on rank 1") && why.contains("PHOTON_FABRIC_PROVIDER"),
            "{why}"
        );
        Ok(())
    });
}

#[test]
fn a_job_on_one_host_never_loads_libfabric() {
    on_hosts(&[0, 0], |rank| {
        let mut member = Member::join(&rank, Config::new())?;
        member.all_to_all()?;
        assert!(!has_loaded_libfabric());
        assert_eq!(shell("ss --no-header --listening --tcp --udp"), "");
        member.barrier()
    });
}

#[test]
fn atomics_on_one_word_stay_atomic_over_shm_and_net() {
    on_hosts(TWO_EACH, |rank| {
        // This provider's own atomics are not atomic against a CPU's, and so must not be used.
        for provider in ["", "sockets"] {
            let config = Config::new().set("PHOTON_FABRIC_PROVIDER", provider);
            let mut member = Member::join(&rank, config)?;
            let (mut seen, done) = (Vec::new(), member.inboxes[0].at(0));
            if TWO_EACH[rank.rank] == 1 {
                seen = (0..100).map(|_| member.add(0)).collect::<Result<_>>()?;
                member.endpoint.atomic(0, done, AtomicOp::Add(1))?;
            }
            // The neighbours go on for as long as the ranks on the network do.
            while TWO_EACH[rank.rank] == 0 && member.endpoint.atomic(0, done, AtomicOp::Add(0))? < 2
            {
                for _ in 0..10 {
                    seen.push(member.add(0)?);
                }
                std::thread::sleep(Duration::from_micros(50));
            }
            let seen: Vec<_> = seen.into_iter().flat_map(u64::to_ne_bytes).collect();
            let all = member.photon.allgather_bytes(&seen)?.concat();
            let mut all: Vec<_> =
                all.as_chunks().0.iter().map(|&b| u64::from_ne_bytes(b)).collect();
            all.sort();
            assert!(all.iter().copied().eq(0..all.len() as u64), "each old value is seen once");
            assert_eq!(member.attribute("atomics"), "0");
            member.photon.finalize()?;
        }
        Ok(())
    });
}

/// Breaks the link with `sabotage`, on the first host, and expects each side to lose the other.
fn lose_the_link(sabotage: impl FnOnce()) {
    on_hosts(TWO_EACH, |rank| {
        let mut member = Member::join(&rank, Config::new().timeout(BRIEF))?;
        member.all_to_all()?;
        if rank.rank == 0 {
            sabotage();
        }
        member.barrier()?;
        let start = std::time::Instant::now();
        let net_ranks = if TWO_EACH[rank.rank] == 0 { [2, 3] } else { [0, 1] };
        // To one of them an operation is open, and to the other nothing.
        assert_names(&member.add(net_ranks[0]).unwrap_err(), net_ranks[0]);
        member.expect_losses(&net_ranks)?;
        assert!(start.elapsed() < 2 * BRIEF, "{:?}", start.elapsed());
        member.add(rank.rank ^ 1)?;
        member.barrier()?;
        member.photon.finalize()
    });
}

#[test]
fn a_cut_link_is_an_error_and_neighbours_carry_on() {
    lose_the_link(|| drop(shell("ip link set wire down")));
}

#[test]
fn a_black_hole_is_an_error_and_neighbours_carry_on() {
    lose_the_link(|| filter("drop"));
}

#[test]
fn an_address_that_never_answers_is_named() {
    on_hosts(&[0, 1], |rank| {
        let config = Config::new().timeout(BRIEF / 3).set("PHOTON_FABRIC_PORTS", "5000");
        let mut member = Member::join(&rank, config)?;
        if rank.rank == 0 {
            filter("drop");
            let error = member.add(1).unwrap_err();
            assert_names(&error, 1);
            assert!(error.to_string().contains("10.9.0.2:5000"), "{error}");
        }
        member.barrier()
    });
}

#[test]
fn losing_one_packet_in_a_hundred_only_slows_the_job() {
    on_hosts(TWO_EACH, |rank| {
        let mut member = Member::join(&rank, Config::new())?;
        if rank.rank % 2 == 0 {
            // Without this, many packets would pass the filter as one.
            shell("ip link set wire gso_max_segs 1");
            filter("numgen inc mod 100 == 20 counter drop");
        }
        member.barrier()?;
        member.all_to_all()?;
        assert!(!shell("nft list ruleset").contains("packets 0 "));
        member.photon.finalize()
    });
}

#[test]
fn a_killed_rank_is_reported_over_shm_and_net_and_the_others_talk_on() {
    on_hosts(TWO_EACH, |rank| {
        // Longer than the test may take: the death is seen, and not waited out.
        let mut member = Member::join(&rank, Config::new().timeout(Duration::from_secs(1000)))?;
        member.all_to_all()?;
        if rank.rank == 3 {
            member.add(0)?;
            rank.vanish();
        }
        let error = std::iter::repeat_with(|| member.add(3)).find_map(Result::err).unwrap();
        assert_names(&error, 3);
        member.expect_losses(&[3])?;
        for peer in 0..3 {
            member.endpoint.atomic(peer, member.inboxes[peer].at(SLOT - 16), AtomicOp::Add(1))?;
        }
        member.endpoint.wait_until(&member.inbox, SLOT - 16, |count| count == 3, None)?;
        member.photon.finalize()
    });
}
