//! What is particular to a job with a proxy.

use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use photon::{
    AtomicOp, Config, Endpoint, ErrorKind, Event, Notify, Photon, Region, RemoteRegion, Route,
};
use rustix::process::{DumpableBehavior, Pid, Signal, getpid, kill_process, set_dumpable_behavior};

use crate::daemon::{Daemon, ISOLATED, is_possible};
use crate::support::{Outcome, PHOTON, command, finish, is_rank, photon, start};

const LEN: usize = 3 << 20;
const PATIENCE: Duration = Duration::from_secs(60);

/// Runs the calling test as a job. Each rank's `prefix` is the start of a shell command, in which `$DOOR` is the
/// daemon's, `$PROXY` its process, and `$ALONE` takes the network away.
fn run(daemon: Option<&Daemon>, prefixes: &[&str]) -> Outcome {
    let folder = tempfile::tempdir().unwrap();
    let cases =
        prefixes.iter().enumerate().map(|(rank, it)| format!("{rank}) exec env {it} \"$@\";;"));
    let script = format!("case $PMI_RANK in {} esac", String::from_iter(cases));
    let mut job = photon(&format!("run -n {} sh -c", prefixes.len()));
    job.args([&script, "sh"]).arg(std::env::current_exe().unwrap());
    job.args([std::thread::current().name().unwrap(), "--exact", "--nocapture", "--quiet"]);
    job.envs([("TEST_IS_RANK", "1"), ("ALONE", &ISOLATED.join(" "))]);
    // A loss is seen, and not waited out.
    job.env("PHOTON_TIMEOUT", "1000s").env("PHOTON_PROXY_FOLDER", folder.path());
    if let Some(daemon) = daemon {
        job.env("DOOR", daemon.door()).env("PROXY", daemon.process.id().to_string());
    }
    let outcome = finish(&mut job);
    assert!(is_empty(folder.path()), "a file is left");
    outcome
}

fn is_empty(folder: &Path) -> bool {
    std::fs::read_dir(folder).unwrap().next().is_none()
}

fn eventually(mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < PATIENCE);
        std::thread::sleep(Duration::from_millis(2));
    }
}

fn proxy_process() -> Pid {
    Pid::from_raw(std::env::var("PROXY").unwrap().parse().unwrap()).unwrap()
}

/// A number in the status of a process.
fn status(process: Pid, field: &str) -> String {
    let status = std::fs::read_to_string(format!("/proc/{process}/status")).unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix(field)).unwrap();
    line.split_whitespace().next().unwrap().to_owned()
}

struct Rank {
    me: usize,
    endpoint: Endpoint,
    /// A word, and then room for each sender.
    _inbox: Region,
    inboxes: Vec<RemoteRegion>,
    photon: Photon,
}

impl Rank {
    fn join() -> Self {
        let photon = Photon::init(Config::from_env().unwrap()).unwrap();
        let inbox = photon.alloc(8 + photon.size() * LEN).unwrap();
        let (endpoint, inboxes) = (photon.endpoint(0).unwrap(), photon.exchange(&inbox).unwrap());
        Self { me: photon.rank(), endpoint, _inbox: inbox, inboxes, photon }
    }

    fn barrier(&self) {
        self.photon.allgather_bytes(&[]).unwrap();
    }

    fn attribute(&self, name: &str) -> Option<String> {
        self.photon.attributes().into_iter().find(|it| it.name == name).map(|it| it.value)
    }

    fn add(&mut self, peer: usize) -> photon::Result<u64> {
        self.endpoint.atomic(peer, self.inboxes[peer].at(0), AtomicOp::Add(1))
    }

    /// Puts much to each of the `peers`, and gets it back.
    fn talk_to(&mut self, peers: impl IntoIterator<Item = usize>) {
        for peer in peers {
            let data: Vec<u8> =
                (0..LEN).map(|index| (index % 251 + self.me + 7 * peer) as u8).collect();
            let (place, mut back) = (self.inboxes[peer].at(8 + self.me * LEN), vec![0; LEN]);
            self.endpoint.put(peer, &data, place).unwrap();
            self.endpoint.flush(peer).unwrap();
            self.endpoint.get(peer, &mut back, place).unwrap();
            assert!(back == data, "rank {} to rank {peer}", self.me);
        }
    }

    fn event(&mut self) -> Event {
        self.endpoint.next_event(photon::Filter::ANY).unwrap()
    }
}

/// Ranks 0 and 1 are on the first host, and the others in containers: 2 beside them, and 3 and 4 on a second
/// host that has only a `photon proxy`.
#[test]
fn photon_check_passes_between_containers_on_two_hosts() {
    const SCRIPT: &str = r#"
        PATH=$PATH:/usr/sbin:/sbin
        unset FI_TCP_IFACE FI_NET_IFACE
        mkfifo ready
        unshare --net sh -c 'echo >ready; exec sleep 100' &
        far=$!
        trap 'kill $far $proxy' EXIT
        read -r _ <ready
        ip link add wire type veth peer name wire netns $far
        up='ip link set lo up; ip addr add 10.9.0.$0/24 dev wire; ip link set wire up'
        sh -c "$up" 1
        nsenter --net --target $far sh -c "$up" 2
        carrier='until ip link show wire | grep -q "state UP"; do sleep 0.01; done'
        sh -c "$carrier"
        nsenter --net --target $far sh -c "$carrier"
        nsenter --net --target $far "$PHOTON" proxy "$PWD/door" >ready &
        proxy=$!
        head -n 1 ready
        PHOTON_PROXY_FOLDER=$PWD "$PHOTON" run -n 5 sh -c 'case $PMI_RANK in
            2) PHOTON_PROXY=yes exec unshare --net "$@" ;;
            3 | 4) PHOTON_PROXY=./door exec unshare --net "$@" ;;
            *) exec "$@" ;;
        esac' sh "$PHOTON" check --time 100ms --max-size 256K atomics connect fan-in transaction collectives
        # Each rank picks itself, and so the job keeps the device's datagrams.
        FAR=$far PHOTON_PROXY=yes PHOTON_PROXY_FOLDER=/nowhere "$PHOTON" run -n 2 sh -c \
            '[ $PMI_RANK = 0 ] || set -- nsenter --net --target $FAR "$@"; exec "$@"' \
            sh "$PHOTON" check --time 100ms datagrams
        rm ready"#;
    if !is_possible() {
        return;
    }
    let folder = tempfile::tempdir().unwrap();
    let mut hosts = command(ISOLATED[0], &ISOLATED[1..].join(" "));
    hosts.args(["sh", "-ec", SCRIPT]).env("PHOTON", PHOTON).current_dir(folder.path());
    let out = finish(&mut hosts).success();
    assert!(out.contains("10.9.0.2") && out.contains("ok     collectives"), "{out}");
    assert!(is_empty(folder.path()));
}

#[test]
fn clients_share_the_proxys_connections_and_need_no_ptrace() {
    if !is_rank() {
        let daemon = is_possible().then(|| Daemon::start(""));
        let (near, alone) = ("PHOTON_PROXY=$DOOR", "PHOTON_PROXY=$DOOR $ALONE");
        return daemon
            .iter()
            .for_each(|it| drop(run(Some(it), &["", "", near, alone, alone]).success()));
    }
    set_dumpable_behavior(DumpableBehavior::NotDumpable).unwrap();
    let mut r = Rank::join();
    r.talk_to(0..5);
    r.barrier();
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    assert_eq!((r.photon.backend(), maps.contains("libfabric.so")), ("fabric", r.me < 2));
    // Neighbours keep their shared memory.
    assert_eq!(r.endpoint.route(0).unwrap() == Route::SharedMemory, r.me < 3);
    if r.me >= 2 {
        assert_eq!(r.attribute("proxy"), std::env::var("DOOR").ok());
        // One to each of ranks 0 and 1, and one to itself.
        let counts = ["proxy_clients", "proxy_connections"].map(|name| r.attribute(name).unwrap());
        assert_eq!(counts, ["3", "3"]);
        assert_ne!(r.attribute("writes").unwrap(), "0");
        let refusal = r.photon.set_attribute("provider", "other").unwrap_err();
        assert!(refusal.to_string().contains("fixed"), "{refusal}");
    }
    r.barrier();
}

#[test]
fn where_all_ranks_ask_the_first_serves_the_others() {
    if !is_rank() {
        let asks = "PHOTON_PROXY=' Yes' PHOTON_BACKEND=fabric PHOTON_ENDPOINTS=2";
        return is_possible().then(|| run(None, &[asks; 3]).success()).map_or((), drop);
    }
    let mut r = Rank::join();
    assert_eq!(r.attribute("proxy").as_deref(), (r.me > 0).then_some("rank 0"));
    r.talk_to(0..3);
    r.endpoint = r.photon.endpoint(1).unwrap();
    r.talk_to(0..3);
    r.barrier();
}

#[test]
fn the_proxys_death_is_a_loss_of_the_peers_behind_it() {
    if !is_rank() {
        let Some(daemon) = is_possible().then(|| Daemon::start("")) else { return };
        let alone = "PHOTON_PROXY=$DOOR $ALONE";
        run(Some(&daemon), &["", "", alone, alone]).success();
        return eventually(|| is_empty(daemon.folder.path()));
    }
    let mut r = Rank::join();
    // Ranks 1 and 3 make their first contact only afterwards.
    let (met, unmet) =
        [(&[2, 3][..], None), (&[2], Some(3)), (&[0, 1, 3], None), (&[0, 2], Some(1))][r.me];
    r.talk_to(met.iter().copied());
    r.barrier();
    if r.me == 0 {
        kill_process(proxy_process(), Signal::KILL).unwrap();
    }
    let error = std::iter::repeat_with(|| r.add(met[0])).find_map(Result::err).unwrap();
    assert_eq!((error.kind(), error.peer()), (ErrorKind::PeerLost, Some(met[0])), "{error}");
    let mut lost: Vec<_> = (met.iter())
        .map(|_| match r.event() {
            Event::PeerLost { peer, error, .. } if error.to_string().contains("proxy") => peer,
            event => panic!("{event:?}"),
        })
        .collect();
    lost.sort();
    assert_eq!(lost, met);
    for peer in unmet.into_iter() {
        assert_eq!(r.add(peer).unwrap_err().kind(), ErrorKind::PeerLost);
    }
    if r.me < 2 {
        r.talk_to([1 - r.me]);
    }
    assert_eq!(r.attribute("proxy").is_some(), r.me >= 2);
    r.barrier();
    r.photon.finalize().unwrap();
}

/// Nothing then passes between rank 0 and the proxy for longer than the timeout.
#[test]
fn a_proxy_is_not_given_up_with_a_silent_client() {
    if !is_rank() {
        let daemon = is_possible().then(|| Daemon::start(""));
        let (own, alone) = ("PHOTON_TIMEOUT=3s", "PHOTON_TIMEOUT=3s PHOTON_PROXY=$DOOR $ALONE");
        return daemon.iter().for_each(|it| drop(run(Some(it), &[own, alone, alone]).success()));
    }
    let mut r = Rank::join();
    let ids = r.photon.allgather_bytes(&getpid().as_raw_pid().to_ne_bytes()).unwrap();
    if r.me > 0 {
        return while !matches!(r.event(), Event::Remote { .. } | Event::PeerLost { .. }) {};
    }
    let silent = Pid::from_raw(i32::from_ne_bytes(ids[1][..].try_into().unwrap())).unwrap();
    r.add(1).unwrap();
    kill_process(silent, Signal::STOP).unwrap();
    assert!(matches!(r.event(), Event::PeerLost { peer: 1, .. }));
    std::thread::sleep(Duration::from_secs(4));
    r.talk_to([2]);
    r.endpoint.notify(2, Notify::remote(0)).unwrap();
    kill_process(silent, Signal::CONT).unwrap();
}

/// Rank 3 is a client that has stopped, and rank 1 has stopped with a device of its own.
#[test]
fn stopped_ranks_neither_hold_up_the_others_nor_swell_the_proxy() {
    if !is_rank() {
        let daemon = is_possible().then(|| Daemon::start(""));
        let alone = "PHOTON_PROXY=$DOOR $ALONE";
        return daemon.iter().for_each(|it| drop(run(Some(it), &["", "", alone, alone]).success()));
    }
    let mut r = Rank::join();
    r.talk_to(0..4);
    let ids = r.photon.allgather_bytes(&getpid().as_raw_pid().to_ne_bytes()).unwrap();
    let process =
        |rank: usize| Pid::from_raw(i32::from_ne_bytes(ids[rank][..].try_into().unwrap())).unwrap();
    let (other, stopped) = match r.me {
        0 => (2, 3),
        2 => (0, 1),
        _ => {
            assert!(matches!(r.event(), Event::Remote { id: 1, .. }));
            return r.barrier();
        }
    };
    let resident = || status(proxy_process(), "RssAnon:").parse::<u64>().unwrap();
    let (before, source) = (resident(), r.photon.buffer(vec![1u8; LEN]).unwrap());
    kill_process(process(stopped), Signal::STOP).unwrap();
    eventually(|| status(process(stopped), "State:") == "T");
    for _ in 0..40 {
        let place = r.inboxes[stopped].at(8);
        r.endpoint.put_with_completion(stopped, &source, place, Notify::local(0)).unwrap();
    }
    r.talk_to([other; 5]);
    assert_eq!(r.endpoint.outstanding(stopped), 40);
    assert!(resident() < before + 1024, "from {before} to {} KiB", resident());
    kill_process(process(stopped), Signal::CONT).unwrap();
    (0..40).for_each(|_| assert!(matches!(r.event(), Event::Local { .. })));
    r.endpoint.notify(stopped, Notify::remote(1)).unwrap();
    r.barrier();
}

#[test]
fn a_neighbour_that_has_finalized_serves_until_its_clients_have() {
    if !is_rank() {
        let alone = "PHOTON_PROXY=yes $ALONE";
        return is_possible().then(|| run(None, &["", alone, alone]).success()).map_or((), drop);
    }
    let mut r = Rank::join();
    r.talk_to(0..3);
    r.barrier();
    if r.me == 0 {
        r.photon.finalize().unwrap();
        std::process::exit(0);
    }
    eventually(|| r.add(0).is_err_and(|error| error.kind() == ErrorKind::PeerLeft));
    // By now it would have exited.
    std::thread::sleep(Duration::from_millis(300));
    r.talk_to([3 - r.me]);
    r.endpoint.barrier(&photon::Group::new(1..3).unwrap()).unwrap();
}

#[test]
fn a_neighbour_that_fails_does_not_wait_for_its_clients() {
    if !is_rank() {
        let job = is_possible().then(|| run(None, &["", "PHOTON_PROXY=yes $ALONE"]));
        return job.iter().for_each(|outcome| outcome.fails(3, "rank 0"));
    }
    let mut r = Rank::join();
    r.barrier();
    if r.me == 0 {
        r.photon.finalize().unwrap();
        std::process::exit(3);
    }
    r.event();
}

#[test]
fn a_rank_that_finds_no_proxy_fails_init_on_all_and_says_why() {
    if !is_rank() {
        for (client, why) in [
            ("PHOTON_PROXY=yes PHOTON_PROXY_FOLDER=/nowhere", "PHOTON_PROXY_FOLDER"),
            ("PHOTON_PROXY=$PHOTON_PROXY_FOLDER/door", "none listens there"),
            ("PHOTON_PROXY=@door", "Only a path crosses namespaces"),
            ("PHOTON_PROXY=yse", "must be yes, no, a socket's path"),
        ] {
            let job =
                is_possible().then(|| run(None, &["", &format!("{client} $ALONE")]).success());
            job.iter().for_each(|out| assert_eq!(out.matches(why).count(), 2, "{out}"));
        }
        return;
    }
    let refusal = Photon::init(photon::internal::config_from_env()).unwrap_err();
    println!("{refusal}");
}

#[test]
fn photon_info_shows_the_route() {
    let Some(daemon) = is_possible().then(|| Daemon::start("")) else { return };
    let info = |words, proxy: &Path| finish(photon(words).env("PHOTON_PROXY", proxy)).success();
    let door = daemon.door();
    let route = format!("through the proxy at {}", door.display());
    assert!(
        info("info", &door)
            .lines()
            .any(|it| it.contains("other hosts  fabric") && it.contains(&route))
    );
    let json: serde_json::Value = info("info --json", &door).parse().unwrap();
    assert_eq!(json["routes"]["proxy"], door.to_str().unwrap());
    assert!(info("info", "yes".as_ref()).contains("through a neighbour"));
    assert!(info("info", &door.with_file_name("other")).contains("none listens there"));
}

#[test]
fn a_door_is_never_taken_over_and_goes_with_its_proxy() {
    let Some(Daemon { process, folder }) = is_possible().then(|| Daemon::start("")) else { return };
    let file = folder.path().join("file");
    std::fs::write(&file, "mine").unwrap();
    for taken in [folder.path().join("door"), file.clone()] {
        finish(photon("proxy").arg(&taken)).fails(1, "a proxy or a file is there");
        assert!(taken.exists());
    }
    std::fs::remove_file(file).unwrap();
    finish(&mut photon("proxy door")).fails(2, "with a / in it");
    process.signal(Signal::TERM);
    process.finish().success();
    assert!(is_empty(folder.path()));
}

#[test]
fn only_the_same_user_is_served() {
    const USER: u32 = 65_101;
    if Command::new("/bin/true").uid(USER).status().is_err() {
        return photon_testkit::missing("root, to change users");
    }
    // An abstract socket has no rights that would refuse first.
    let name = format!("photon-test-{}", std::process::id());
    let unmapped = format!("--user {PHOTON} proxy @{name}");
    finish(&mut command("unshare", &unmapped)).fails(1, "cannot tell users apart");
    let mut proxy = start(&mut photon(&format!("proxy @{name}")));
    proxy.line();
    let as_user = move |user| {
        use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketAddrUnix, SocketType};
        rustix::thread::set_thread_uid(rustix::process::Uid::from_raw(user)).unwrap();
        let address = photon_proxy::Address::Abstract(name.clone());
        let asked =
            photon_proxy::describe(&address, "auto", PATIENCE).err().map(|it| it.to_string());
        // A caller that does not check for itself is not answered either.
        let socket = net::socket(AddressFamily::UNIX, SocketType::SEQPACKET, None).unwrap();
        net::connect(&socket, &SocketAddrUnix::new_abstract_name(name.as_bytes()).unwrap())
            .unwrap();
        let _ = net::send(&socket, b"hello", SendFlags::NOSIGNAL);
        (asked, matches!(net::recv(&socket, &mut [0; 256], RecvFlags::empty()), Ok((_, 1..))))
    };
    let on_a_thread =
        |user| std::thread::scope(|scope| scope.spawn(|| as_user(user)).join().unwrap());
    let (refusal, answered) = on_a_thread(USER);
    assert!(refusal.unwrap().contains("another user") && !answered);
    assert_eq!(on_a_thread(0), (None, true));
}
