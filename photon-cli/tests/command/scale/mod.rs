//! What init asks of a launcher, and addresses that are fetched at first contact.

mod hosts;
mod rank;
mod server;

use std::collections::BTreeSet;
use std::io::{BufRead, BufReader, Write};
use std::process::Command;

use self::hosts::Hosts;
use self::rank::following;
use self::server::{Counts, Server};
use crate::bootstrap::{MPICH, OPEN_MPI, hydra, mpirun, on_loopback};
use crate::support::{command, finish, has_libfabric};

/// The gets of a rank's init: its parent and its children.
const FAMILY: usize = 5;

fn here(plan: &str, backend: &str) -> Command {
    let mut command = following(command("env", ""), plan);
    command.env("PHOTON_BACKEND", backend);
    command
}

fn count(size: usize, command: impl Fn(usize) -> Command) -> Vec<Counts> {
    let server = Server::new(size, false);
    let all = server::finish((0..size).map(|rank| server.start(rank, command(rank))).collect());
    let show = |name: &str, field: fn(&Counts) -> usize| {
        let (most, sum) =
            (all.iter().map(field).max().unwrap(), all.iter().map(field).sum::<usize>());
        println!("{size} ranks, {name}: at most {most} for a rank, {sum} in all");
    };
    show("requests", |it| it.requests);
    show("gets", |it| it.gets);
    show("bytes", |it| it.bytes);
    show("bytes put", |it| it.bytes_put);
    all
}

#[track_caller]
fn assert_frugal(all: &[Counts], barriers: usize) {
    for counts in all {
        assert!(counts.barriers == barriers && counts.gets <= FAMILY, "{counts:?}");
        assert!(counts.requests <= 8 + counts.gets && counts.bytes < 5000, "{counts:?}");
        assert!(counts.gets + counts.fetched.len() <= 30, "{counts:?}");
    }
}

#[test]
fn sixty_four_ranks_on_tcp_fetch_only_the_addresses_of_those_they_talk_to() {
    if !has_libfabric() {
        return;
    }
    let all = count(64, |_| here("init exchange ring", "fabric"));
    assert_frugal(&all, 2);
    for (rank, counts) in all.iter().enumerate() {
        let talked_to = BTreeSet::from([(rank + 1) % 64, (rank + 63) % 64]);
        assert_eq!(BTreeSet::from_iter(counts.fetched.clone()), talked_to);
        assert_eq!(counts.fetched.len(), 2);
    }
}

fn start_640(plan: &str) {
    let all = count(640, |_| here(plan, "fabric"));
    assert_frugal(&all, 2);
    assert!(all.iter().all(|counts| counts.fetched.is_empty()));
}

#[test]
fn six_hundred_and_forty_ranks_each_ask_for_no_more() {
    start_640("simulated");
}

#[test]
#[ignore = "it takes over a minute on two cores, for libfabric to start 640 times"]
fn six_hundred_and_forty_ranks_on_tcp_each_ask_for_no_more() {
    start_640("init");
}

#[test]
fn shared_memory_takes_one_barrier_and_later_jobs_none() {
    assert_frugal(&count(23, |_| here("init ring again exchange", "auto")), 1);
}

#[test]
fn ranks_that_are_dealt_to_many_hosts_ask_for_no_more() {
    let Some(hosts) = has_libfabric().then(|| Hosts::new(16, "")).flatten() else { return };
    assert_frugal(&count(64, |rank| following(hosts.on(rank % 16), "init hosts=16")), 2);
}

#[test]
fn the_tree_keeps_to_the_named_interface_and_ports_and_leaves_them_to_the_endpoints() {
    let firewall = "ip address add 10.8.0.$n/24 dev wire
        nft 'add table inet wall; add chain inet wall in { type filter hook input priority 0; }
        add rule inet wall in tcp flags == syn tcp dport != 5000-5003 counter drop
        add rule inet wall in tcp flags == syn ip daddr != 10.8.0.0/24 counter drop'";
    let Some(hosts) = has_libfabric().then(|| Hosts::new(2, firewall)).flatten() else { return };
    let start = |rank| {
        let mut command = following(hosts.on(rank % 2), "init hosts=2");
        command.env("PHOTON_FABRIC_INTERFACE", "10.8.0.0/24");
        command.env("PHOTON_FABRIC_PORTS", "5000-5003");
        command
    };
    // The second job finds the first one's connections lingering.
    for _ in 0..2 {
        assert_frugal(&count(8, start), 2);
    }
    for host in 0..2 {
        let list = ["sh", "-c", "PATH=$PATH:/usr/sbin:/sbin nft list ruleset"];
        let rules = finish(hosts.on(host).args(list)).success();
        assert_eq!(rules.matches("packets 0 ").count(), 2, "{rules}");
    }
}

#[test]
fn hosts_that_cannot_make_a_tree_meet_through_the_launcher_in_two_barriers() {
    let firewall =
        "nft 'add table inet wall; add chain inet wall in { type filter hook input priority 0; }
        add rule inet wall in tcp flags == syn drop'";
    let Some(hosts) = Hosts::new(2, firewall) else { return };
    let all = count(8, |rank| following(hosts.on(rank % 2), "simulated"));
    assert!(all.iter().all(|counts| counts.barriers == 2 && counts.fetched.len() == 7), "{all:?}");
}

#[test]
fn one_ranks_failure_in_either_round_reaches_all_with_its_cause() {
    for (name, value, message) in [
        ("PHOTON_MAX_ID", "16", "PHOTON_MAX_ID: it is 64 on rank 0 and 16 on rank 17"),
        ("PHOTON_QUEUE_DEPTH", "many", "PHOTON_QUEUE_DEPTH is \"many\""),
        ("PHOTON_TRACE", "/dev/null/traces", "for PHOTON_TRACE: Not a directory"),
    ] {
        let all = count(23, |rank| {
            let mut command = here(&format!("refused: {message}"), "auto");
            command.envs((rank == 17).then_some((name, value)));
            command
        });
        assert_frugal(&all, 1);
    }
}

/// It makes no tree, puts its message under this key, and reads every other rank's version there.
#[test]
fn a_rank_of_the_first_release_is_named_by_all_and_can_name_them() {
    let hex = |version: u32| {
        b"PHTN"
            .iter()
            .chain(&version.to_ne_bytes())
            .fold(String::new(), |all, byte| format!("{all}{byte:02x}"))
    };
    let ours = hex(u32::from_ne_bytes(photon::internal::INIT_PREFIX[1]));
    for old in [0, 7, 22] {
        let (server, plan) =
            (Server::new(23, false), format!("refused: rank {old} speaks version 1"));
        let others = || (0..23).filter(|&rank| rank != old);
        let clients = others().map(|rank| server.start(rank, here(&plan, "auto"))).collect();
        let (mut line, _) = server.admit();
        writeln!(line, "cmd=put key=photon-1-{old}-0 value=8:{}\ncmd=barrier_in", hex(1)).unwrap();
        server::finish(clients);
        assert_eq!(BufReader::new(line).lines().nth(1).unwrap().unwrap(), "cmd=barrier_out");
        for rank in others() {
            let (_, value) = &server.values.lock().unwrap()[&format!("photon-1-{rank}-0")];
            assert!(value.split_once(':').unwrap().1.starts_with(&ours), "{value}");
        }
    }
}

#[test]
fn a_launcher_that_stops_answering_fails_a_first_contact_in_time() {
    if !has_libfabric() {
        return;
    }
    let server = Server::new(1, true);
    let mut command = here("init cut-off: waiting for the launcher", "fabric");
    command.env("PHOTON_TIMEOUT", "2s");
    server::finish(vec![server.start(0, command)]);
}

/// Runs three ranks on TCP.
fn launch(launcher: fn(usize) -> Option<Command>, mpi: &str, plan: &str, gather: &str) {
    let Some(launcher) = launcher(3).filter(|_| has_libfabric()) else { return };
    let mut launcher = following(launcher, plan);
    launcher.envs([
        ("PHOTON_BACKEND", "fabric"),
        ("PHOTON_GATHER_ADDRESSES", gather),
        ("MPI", mpi),
    ]);
    finish(on_loopback(&mut launcher)).success();
}

#[test]
fn real_launchers_give_addresses_during_an_exchange_and_after_their_rank_has_exited() {
    launch(hydra, "", "init interrupt again outlive", "no");
    launch(mpirun, "", "init interrupt again outlive", "no");
}

#[test]
fn an_mpi_that_starts_later_never_shares_its_line_with_a_fetch() {
    let plan = "init MPI_Init MPI_Finalize ring";
    launch(hydra, MPICH, &format!("load {plan}"), "no");
    launch(hydra, MPICH, plan, "");
    launch(hydra, MPICH, "init load cut-off: PHOTON_GATHER_ADDRESSES=yes", "no");
    launch(mpirun, OPEN_MPI, plan, "");
}

#[test]
fn under_pmi_init_gets_all_addresses_unless_every_rank_says_otherwise() {
    if !has_libfabric() {
        return;
    }
    let all = count(2, |rank| {
        let mut command = here("init ring", "fabric");
        command.envs((rank == 1).then_some(("PHOTON_GATHER_ADDRESSES", "")));
        command
    });
    assert!(all.iter().all(|counts| counts.fetched.is_empty()));
    assert_frugal(&all, 1);
}
