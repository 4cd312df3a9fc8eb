//! Hosts that two networks join, with long transfers striped over both.

use std::sync::OnceLock;
use std::time::{Duration, Instant};

use photon::{
    Config, Endpoint, ErrorKind, Event, Group, Notify, Photon, Region, RemoteRegion, Result,
};
use photon_testkit::conformance::{self, Target};

use crate::assert_names;
use crate::cluster::{Host, Rank, hosts, on_changed_hosts, shell};

const SECOND_WIRE: &str = "[ $N = 2 ] || ip link add wire2 type veth peer name wire2 netns $OTHER
    ip address add 10.9.1.$N/24 dev wire2; ip link set wire2 up";
const LEN: usize = 8 << 20;

/// One of two ranks, with a region of twice [`LEN`] whose first half holds its pattern.
struct Side {
    endpoint: Endpoint,
    region: Region,
    theirs: RemoteRegion,
    photon: Photon,
    other: usize,
}

fn pattern(rank: usize) -> Vec<u32> {
    (0..LEN as u32 / 4).map(|index| index.wrapping_mul(0x9e37_79b9) ^ rank as u32).collect()
}

impl Side {
    fn join(rank: &Rank, config: Config) -> Result<Self> {
        let photon = rank.init(config.set("PHOTON_RAILS", "all"))?;
        let (region, other) = (photon.alloc(2 * LEN)?, 1 - rank.rank);
        region.write(0, &pattern(rank.rank))?;
        let (endpoint, theirs) = (photon.endpoint(0)?, photon.exchange(&region)?[other]);
        Ok(Self { endpoint, region, theirs, photon, other })
    }

    fn barrier(&self) -> Result<()> {
        self.photon.allgather_bytes(&[]).map(drop)
    }

    fn attribute(&self, name: &str) -> String {
        self.photon.attributes().into_iter().find(|found| found.name == name).expect(name).value
    }

    fn striped(&self) -> [usize; 2] {
        ["striped_bytes", "card_1_striped_bytes"].map(|name| self.attribute(name).parse().unwrap())
    }

    fn next(&mut self) -> Result<Event> {
        loop {
            if let Some(event) = self.endpoint.wait(None)? {
                return Ok(event);
            }
        }
    }

    fn get(&mut self) -> Result<()> {
        self.endpoint.get(self.other, self.region.destination(LEN..2 * LEN)?, self.theirs.at(0))
    }

    /// Expects the other's pattern in the second half, and clears that.
    #[track_caller]
    fn take_pattern(&self) {
        let mut found = vec![0u32; LEN / 4];
        self.region.read(LEN, &mut found).unwrap();
        assert!(found == pattern(self.other), "the bytes differ");
        self.region.write(LEN, &vec![0u8; LEN]).unwrap();
    }

    fn connect_both_rails(&mut self) -> Result<()> {
        while self.striped()[1] == 0 {
            self.get()?;
        }
        self.take_pattern();
        self.barrier()
    }

    /// Expects each rail to carry a part of what `transfer` posts here, and both together nearly all.
    #[track_caller]
    fn on_both_rails(&mut self, transfer: impl FnOnce(&mut Self) -> Result<()>) {
        let before = self.striped();
        transfer(self).and_then(|()| self.barrier()).unwrap();
        let [first, second] = [0, 1].map(|rail| self.striped()[rail] - before[rail]);
        assert!(first > 0 && second > 0 && first + second > LEN * 7 / 8, "{first} and {second}");
        self.barrier().unwrap();
    }
}

fn on_two_wires(changes: &str, body: impl FnOnce(Rank) -> Result<()>) {
    on_changed_hosts(&format!("{SECOND_WIRE}\n{changes}"), &[0, 1], body);
}

/// The bytes that an interface has received, in what `/proc/net/dev` says.
fn received(devices: &str, name: &str) -> usize {
    let line = devices.lines().find_map(|line| line.trim().strip_prefix(name)?.strip_prefix(':'));
    line.unwrap().split_whitespace().next().unwrap().parse().unwrap()
}

#[test]
fn every_kind_of_long_transfer_takes_both_rails() {
    on_two_wires("", |rank| {
        let mut side = Side::join(&rank, Config::new())?;
        let other = side.other;
        side.connect_both_rails()?;
        side.on_both_rails(|side| side.get().map(|()| side.take_pattern()));
        side.on_both_rails(|side| {
            let (from, to) = (side.region.source(0..LEN)?, side.theirs.at(LEN));
            side.endpoint.put_with_completion(other, from, to, Notify::remote(1))?;
            side.endpoint.notify(other, Notify::remote(2))?;
            assert!(matches!(side.next()?, Event::Remote { id: 1, len: LEN, .. }));
            side.take_pattern();
            assert!(matches!(side.next()?, Event::Remote { id: 2, .. }));
            Ok(())
        });
        side.on_both_rails(|side| {
            side.endpoint.put(other, &pattern(rank.rank), side.theirs.at(LEN))?;
            side.endpoint.flush(other)?;
            side.barrier().map(|()| side.take_pattern())
        });
        side.on_both_rails(|side| {
            side.endpoint.send(other, side.region.source(0..LEN)?, 3)?;
            let Event::Message { id: 3, data, .. } = side.next()? else { panic!("no message") };
            side.region.write(LEN, &data[..]).map(|()| side.take_pattern())
        });
        side.on_both_rails(|side| {
            let mut all = vec![0u32; LEN / 2];
            side.endpoint.allgather_into(&Group::ALL, &pattern(rank.rank), &mut all)?;
            assert!(all == [pattern(0), pattern(1)].concat());
            Ok(())
        });
        // The kernel agrees that the wires have brought what the other rank has written.
        let devices = shell("cat /proc/net/dev");
        assert!(
            ["wire", "wire2"].iter().all(|wire| received(&devices, wire) > 1 << 20),
            "{devices}"
        );
        side.photon.finalize()
    });
}

#[test]
fn a_remote_id_and_a_flush_wait_for_the_slower_rail() {
    on_two_wires("tc qdisc add dev wire2 root tbf rate 200mbit burst 128k limit 8m", |rank| {
        let mut side = Side::join(&rank, Config::new())?;
        side.connect_both_rails()?;
        for has_id in [true, false] {
            let notify = if has_id { Notify::remote(1) } else { Notify::NONE };
            side.on_both_rails(|side| {
                let (from, to) = (side.region.source(0..LEN)?, side.theirs.at(LEN));
                side.endpoint.put_with_completion(side.other, from, to, notify)?;
                if has_id {
                    assert!(matches!(side.next()?, Event::Remote { id: 1, .. }));
                } else {
                    side.endpoint.flush(side.other).and_then(|()| side.barrier())?;
                }
                side.take_pattern();
                Ok(())
            });
        }
        side.photon.finalize()
    });
}

#[test]
fn regions_that_both_sides_drop_under_open_puts_are_released_on_both_rails() {
    on_two_wires("", |rank| {
        // A release that waited for the timeout would outlast the test.
        let mut side = Side::join(&rank, Config::new().timeout(Duration::from_secs(1000)))?;
        side.connect_both_rails()?;
        for id in 0..40 {
            let (source, to) = (side.photon.alloc(600 << 10)?, side.theirs.at(LEN));
            side.endpoint.put_with_completion(side.other, &source, to, Notify::local(id))?;
            drop(source);
            assert!(matches!(side.next()?, Event::Local { id: it, .. } if it == id));
        }
        side.barrier()?;
        side.photon.finalize()
    });
}

#[test]
fn a_rail_that_is_cut_under_a_put_loses_the_peer_and_delivers_no_id() {
    on_two_wires("", |rank| {
        let mut side = Side::join(&rank, Config::new().timeout(Duration::from_secs(3)))?;
        side.connect_both_rails()?;
        if rank.rank == 0 {
            let is_second = side.attribute("card_1_interface").starts_with("wire2");
            shell(&format!("ip link set {} down", if is_second { "wire2" } else { "wire" }));
            let (from, to) = (side.region.source(0..LEN)?, side.theirs.at(LEN));
            side.endpoint.put_with_completion(1, from, to, Notify::both(1, 1))?;
        }
        let mut awaited = 2 - rank.rank;
        while awaited > 0 {
            let (Event::PeerLost { error, .. } | Event::Failed { id: Some(1), error, .. }) =
                side.next()?
            else {
                panic!("the put has ended well");
            };
            assert_names(&error, side.other);
            assert!(rank.rank == 1 || error.to_string().contains("on rail 1"), "{error}");
            awaited -= 1;
        }
        side.barrier()?;
        side.photon.finalize()
    });
}

#[test]
fn a_rail_that_does_not_connect_is_left_out() {
    on_two_wires("", |rank| {
        let mut side = Side::join(&rank, Config::new())?;
        let subnet = usize::from(side.attribute("card_1_interface").starts_with("wire2"));
        shell(&format!("ip route add prohibit 10.9.{subnet}.{}", side.other + 1));
        side.barrier()?;
        let start = Instant::now();
        while side.attribute("unreached_rails") == "0" && start.elapsed().as_secs() < 40 {
            side.get().map(|()| side.take_pattern())?;
        }
        side.get().map(|()| side.take_pattern())?;
        assert_eq!((side.attribute("unreached_rails").as_str(), side.striped()[1]), ("1", 0));
        side.barrier()?;
        side.photon.finalize()
    });
}

#[test]
fn without_rails_the_endpoints_of_a_rank_take_the_wires_in_turn() {
    on_two_wires("", |rank| {
        let photon = rank.init(Config::new().endpoints(3))?;
        let counts = || {
            let devices = std::fs::read_to_string("/proc/thread-self/net/dev").unwrap();
            ["wire", "wire2"].map(|wire| received(&devices, wire))
        };
        let (region, sent) = (photon.alloc(LEN)?, pattern(1 - rank.rank));
        region.write(0, &pattern(rank.rank))?;
        let theirs = photon.exchange(&region)?[1 - rank.rank];
        for (endpoint, expected) in [[1, 0], [0, 1], [1, 0]].into_iter().enumerate() {
            let (before, mut found) = (counts(), vec![0; sent.len()]);
            photon.endpoint(endpoint)?.get(1 - rank.rank, &mut found, theirs.at(0))?;
            let after = counts();
            assert_eq!([0, 1].map(|wire| (after[wire] - before[wire]) / LEN), expected);
            assert!(found == sent, "the bytes differ");
            photon.allgather_bytes(&[])?;
        }
        photon.finalize()
    });
}

#[test]
fn a_host_with_one_card_works_beside_one_with_two() {
    on_two_wires("[ $N = 1 ] || ip address flush wire2", |rank| {
        let mut side = Side::join(&rank, Config::new())?;
        side.get().map(|()| side.take_pattern())?;
        let mut attributes = side.photon.attributes().into_iter();
        assert!(attributes.all(|it| it.name != "card_1_striped_bytes" || it.value == "0"));
        side.barrier()?;
        side.photon.finalize()
    });
}

#[test]
fn ranks_that_disagree_on_rails_are_told_so() {
    on_two_wires("", |rank| {
        let error = rank.init(Config::new().set("PHOTON_RAILS", 1 + rank.rank)).unwrap_err();
        assert!(error.kind() == ErrorKind::Setting && error.to_string().contains("PHOTON_RAILS"));
        Ok(())
    });
}

/// Ranks on those hosts in turn, which use both rails.
fn target_on(hosts: &std::result::Result<[Host; 2], String>) -> Option<Target> {
    let missing = |why| photon_testkit::missing(&format!("hosts made from namespaces: {why}"));
    let target = Target::processes("fabric").env("PHOTON_RAILS", 2).scale(0.05);
    Some(target.through(hosts.as_ref().map_err(missing).ok()?.iter().map(Host::prefix)))
}

#[test]
fn the_conformance_suite_passes_on_two_rails() {
    let own = OnceLock::new();
    let name = concat!(module_path!(), "::the_conformance_suite_passes_on_two_rails");
    conformance::run(name, 2, || target_on(own.get_or_init(|| hosts(SECOND_WIRE))));
    for host in own.get().into_iter().flatten().flatten() {
        let devices = host.devices();
        assert!(
            ["wire", "wire2"].iter().all(|wire| received(&devices, wire) > 1 << 20),
            "{devices}"
        );
    }
}

fn target() -> Option<Target> {
    static HOSTS: OnceLock<std::result::Result<[Host; 2], String>> = OnceLock::new();
    target_on(HOSTS.get_or_init(|| hosts(SECOND_WIRE)))
}

photon_testkit::trials!(@module trials, target();
    deaths::a_death_mid_stream_ends_each_operation_once[3] x 2;
    deaths::a_death_mid_collective_fails_it_on_all_survivors[3];
    deaths::a_death_at_any_moment_hangs_nobody[3] x 100;
    leaving::finalizing_with_traffic_in_flight_loses_and_leaks_nothing[3];
    leaving::an_exit_without_finalize_is_a_death_after_its_ids[2];
    guest::a_forked_child_uses_the_memory_and_exits_without_harm[2];
    guest::no_call_needs_16_kib_of_stack[3];
    guest::nothing_is_freed_under_an_open_operation[2];
    pressure::no_wake_up_is_lost_and_an_idle_rank_sleeps[2];
    waits::a_suspended_job_resumes_unharmed[3];
);
