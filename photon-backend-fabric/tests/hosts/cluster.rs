//! Two hosts made of namespaces and joined by a veth pair, with ranks on them.
//!
//! Everything lives in a user namespace of its own, so it needs no root and touches no interface
//! of the machine. A rank is this program again, running only the test that started it.

use std::io::{Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::{Child, Command, Stdio};

use photon::{Bootstrap, Config, Error, ErrorKind, Photon, Result};

const RANK: &str = "FABRIC_TEST_RANK";
/// Seconds after which a rank is killed.
const TIME_LIMIT: u32 = 60;
/// The exit status of a rank that has reached the end of its test.
const PASSED: i32 = 42;

/// Ranks 0 and 1 on the first host, and 2 and 3 on the second.
pub const TWO_EACH: &[usize] = &[0, 0, 1, 1];

/// Runs a shell script where this process is, and returns what it prints.
pub fn shell(script: &str) -> String {
    run(Command::new("sh"), script).unwrap()
}

fn run(mut sh: Command, script: &str) -> Result<String, String> {
    let script = format!("PATH=$PATH:/usr/sbin:/sbin\n{script}");
    let output = sh.args(["-ec", &script]).output().map_err(|error| error.to_string())?;
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
    if output.status.success() { Ok(text(&output.stdout)) } else { Err(text(&output.stderr)) }
}

/// A process that keeps a host's namespaces until its input closes.
pub struct Host(Child);

impl Host {
    fn new(mut unshare: Command) -> Result<Self, String> {
        unshare.args(["--net", "--uts", "sh", "-c", "echo; exec cat"]);
        let child = unshare.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
        let mut host = Self(child.map_err(|error| error.to_string())?);
        let ready = host.0.stdout.take().unwrap().read_exact(&mut [0]);
        ready.map(|()| host).map_err(|_| "user namespaces are not allowed".to_owned())
    }

    /// The words that run the command behind them on this host.
    pub fn prefix(&self) -> Vec<String> {
        // `scripts/test` holds libfabric to loopback, but these hosts have only their own links.
        let words = format!(
            "env -u FI_TCP_IFACE -u FI_NET_IFACE -u FI_SOCKETS_IFACE \
             nsenter --user --net --uts --preserve-credentials --target {}",
            self.0.id()
        );
        words.split(' ').map(str::to_owned).collect()
    }

    fn command(&self, program: impl AsRef<std::ffi::OsStr>) -> Command {
        let prefix = self.prefix();
        let mut command = Command::new(&prefix[0]);
        command.args(&prefix[1..]).arg(program);
        command
    }

    /// The counters of its interfaces.
    pub fn devices(&self) -> String {
        std::fs::read_to_string(format!("/proc/{}/net/dev", self.0.id())).unwrap()
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        let _ = self.0.wait();
    }
}

/// Two hosts, each of which has run the script `changes`. `$OTHER` is a process of the second.
pub fn hosts(changes: &str) -> Result<[Host; 2], String> {
    photon_backend_fabric::survey(&Default::default()).map_err(|why| why.to_string())?;
    let mut unshare = Command::new("unshare");
    unshare.args(["--user", "--map-root-user"]);
    let first = Host::new(unshare)?;
    let second = Host::new(first.command("unshare"))?;
    // Each host first gets a bridge that leads nowhere, as a container runtime would give it.
    let decoy = "ip link set lo up; nft list ruleset
        ip link add docker0 type bridge; ip addr add 172.17.0.1/16 dev docker0
        ip link add inner type veth peer name outer; ip link set outer master docker0
        for link in docker0 inner outer; do ip link set $link up; done";
    let hosts = [first, second];
    hosts.iter().try_for_each(|host| run(host.command("sh"), decoy).map(drop))?;
    let pair = format!("ip link add wire type veth peer name wire netns {}", hosts[1].0.id());
    run(hosts[0].command("sh"), &pair)?;
    for (host, number) in hosts.iter().zip(1..) {
        let script = format!(
            "ip addr add 10.9.0.{number}/24 dev wire; ip link set wire up
            N={number}; OTHER={}; {changes}",
            hosts[1].0.id()
        );
        run(host.command("sh"), &script)?;
    }
    // The kernel takes a moment to notice the carrier.
    let carrier = "for _ in $(seq 500); do ip link | grep ': wire' | grep -qv 'state UP' || exit 0; sleep 0.01; done; false";
    hosts.iter().try_for_each(|host| run(host.command("sh"), carrier).map(drop))?;
    Ok(hosts)
}

/// One rank of a test.
pub struct Rank {
    pub rank: usize,
    pub size: usize,
}

impl Rank {
    pub fn init(&self, config: Config) -> Result<Photon> {
        let mut hub = UnixStream::from(std::io::stdin().as_fd().try_clone_to_owned().unwrap());
        let allgather = move |mine: &[u8], all: &mut [u8]| {
            let sent = hub.write_all(&[&mine.len().to_ne_bytes(), mine].concat());
            let gone = |_| Error::new(ErrorKind::Bootstrap, "another rank has ended");
            sent.and_then(|()| hub.read_exact(all)).map_err(gone)
        };
        let library = "PHOTON_FABRIC_LIBRARY";
        let config = config.set(library, std::env::var(library).unwrap_or_default());
        Photon::init_with(config, Bootstrap::custom(self.rank, self.size, allgather))
    }

    /// Ends this rank at once, with no finalize, as one that has done its part.
    pub fn vanish(&self) -> ! {
        // SAFETY: it ends the process.
        unsafe { libc::_exit(PASSED) }
    }
}

/// Serves allgathers until a rank ends.
fn relay(mut ranks: Vec<UnixStream>) -> std::io::Result<()> {
    loop {
        let mut all = Vec::new();
        for rank in &mut ranks {
            let mut len = [0; size_of::<usize>()];
            rank.read_exact(&mut len)?;
            rank.take(usize::from_ne_bytes(len) as u64).read_to_end(&mut all)?;
        }
        ranks.iter_mut().try_for_each(|rank| rank.write_all(&all))?;
    }
}

/// Runs `body` in one process per rank, each on the host that `placement` gives it.
pub fn on_hosts(placement: &[usize], body: impl FnOnce(Rank) -> Result<()>) {
    on_changed_hosts("", placement, body);
}

/// The same, after each host has run the script `changes`, in which `$N` is 1 or 2.
pub fn on_changed_hosts(changes: &str, placement: &[usize], body: impl FnOnce(Rank) -> Result<()>) {
    if let Ok(rank) = std::env::var(RANK) {
        // SAFETY: it only starts a timer.
        unsafe { libc::alarm(TIME_LIMIT) };
        body(Rank { rank: rank.parse().unwrap(), size: placement.len() }).unwrap();
        std::process::exit(PASSED);
    }
    let hosts = match hosts(changes) {
        Ok(hosts) => hosts,
        Err(why) => return photon_testkit::missing(&format!("hosts made from namespaces: {why}")),
    };
    let test = std::thread::current().name().unwrap().to_owned();
    let start = |(rank, &host): (usize, &usize)| {
        let (ours, theirs) = UnixStream::pair().unwrap();
        let mut command = hosts[host].command(std::env::current_exe().unwrap());
        command.args(["--exact", "--nocapture", &test]).env(RANK, rank.to_string());
        command.env_remove("PHOTON_BACKEND").stdin(OwnedFd::from(theirs)).stdout(Stdio::null());
        (ours, command.spawn().unwrap())
    };
    let (streams, mut children): (_, Vec<_>) = placement.iter().enumerate().map(start).unzip();
    relay(streams).unwrap_err();
    let endings: Vec<_> = children.iter_mut().map(|child| child.wait().unwrap()).collect();
    assert!(endings.iter().all(|ending| ending.code() == Some(PASSED)), "{endings:?}");
}
