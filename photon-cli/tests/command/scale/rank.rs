//! The program of the ranks: it follows the steps in `PLAN`.

use std::process::Command;
use std::time::Duration;

use photon::{
    Bootstrap, Config, Endpoint, ErrorKind, Event, Group, Notify, Photon, Reduction, Result, Route,
};
use photon_testkit::sim::{CAPABLE, Faults, Network};
use photon_testkit::stack_used;

use crate::bootstrap::{call_mpi, load_mpi};

const AS_RANK: &str = "--exact scale::rank::rank --ignored --nocapture --test-threads=1 -q";
/// Seconds after which a rank is killed.
const TIME_LIMIT: u32 = 300;

/// Has `wrapper` start a rank.
pub fn following(mut wrapper: Command, plan: &str) -> Command {
    wrapper.arg(std::env::current_exe().unwrap()).args(AS_RANK.split(' ')).env("PLAN", plan);
    // Fetching asks the most of a launcher.
    wrapper.env("PHOTON_TIMEOUT", "240s").env("PHOTON_GATHER_ADDRESSES", "no");
    wrapper
}

fn init() -> Result<Photon> {
    Photon::init(photon::internal::config_from_env())
}

/// It reaches no other process.
fn init_on_a_simulated_device() -> Result<Photon> {
    photon::internal::init_over(&Config::from_env()?, Bootstrap::launcher(), |context| {
        Ok(Network::new(context.size, CAPABLE, Faults::NONE, 1).backend(context.rank))
    })
}

fn hear(endpoint: &mut Endpoint, from: usize) -> Result<()> {
    let event = endpoint.wait(Duration::from_secs(240))?;
    assert!(matches!(event, Some(Event::Remote { peer, id: 7, .. }) if peer == from), "{event:?}");
    Ok(())
}

/// The error of a first contact, which must name the peer.
fn refusal(endpoint: &mut Endpoint, peer: usize) -> String {
    let posted = endpoint.notify(peer, Notify::remote(7));
    let error = posted.and_then(|_| endpoint.flush(peer)).unwrap_err();
    assert_eq!((error.kind(), error.peer()), (ErrorKind::PeerLost, Some(peer)), "{error}");
    error.to_string()
}

#[test]
#[ignore = "the other tests start it as a rank"]
fn rank() -> Result<()> {
    let Ok(plan) = std::env::var("PLAN") else { return Ok(()) };
    // SAFETY: it only starts a timer.
    unsafe { libc::alarm(TIME_LIMIT) };
    let (steps, expected) = plan.split_once(": ").unwrap_or((&plan, ""));
    let says = |text: String| assert!(text.contains(expected), "{text}");
    let mut job = None;
    for step in steps.split(' ') {
        match (step, &mut job) {
            ("load", _) => _ = load_mpi(),
            ("MPI_Init" | "MPI_Finalize", _) => call_mpi(step),
            ("refused", _) => says(init().unwrap_err().to_string()),
            ("init", _) => job = Some(init().and_then(|it| Ok((it.endpoint(0)?, it)))?),
            ("simulated", _) => init_on_a_simulated_device()?.finalize()?,
            ("again", _) => Photon::init(Config::from_env()?)?.finalize()?,
            ("cut-off", Some((endpoint, photon))) => {
                says(refusal(endpoint, (photon.rank() + 1) % photon.size()));
            }
            (_, Some((endpoint, photon))) => act(step, endpoint, photon)?,
            _ => panic!("{step}"),
        }
    }
    job.map_or(Ok(()), |(_, photon)| photon.finalize())
}

fn act(step: &str, endpoint: &mut Endpoint, photon: &Photon) -> Result<()> {
    let (rank, size) = (photon.rank(), photon.size());
    match step.split_once('=').unwrap_or((step, "")) {
        ("ring", _) => {
            endpoint.notify((rank + 1) % size, Notify::remote(7))?;
            hear(endpoint, (rank + size - 1) % size)?;
        }
        ("exchange", _) => {
            let all = photon.allgather_bytes(&rank.to_ne_bytes())?;
            assert!(all.into_iter().eq((0..size).map(usize::to_ne_bytes)));
        }
        // Ranks are dealt to so many hosts in turn.
        ("hosts", count) => {
            let (count, mut sum) = (count.parse::<usize>().unwrap(), [rank]);
            for peer in 0..size {
                let is_near = endpoint.route(peer)? == Route::SharedMemory;
                assert_eq!(is_near, peer % count == rank % count, "{rank} and {peer}");
            }
            endpoint.allreduce(&Group::ALL, &mut sum, Reduction::Sum)?;
            assert_eq!(sum, [(0..size).sum::<usize>()]);
        }
        // Rank 1 is in an exchange when it is first called, and rank 0 comes only once it has been answered.
        ("interrupt", _) => {
            if rank == 0 {
                std::thread::sleep(Duration::from_millis(100));
                let used = stack_used(&mut || endpoint.notify(1, Notify::remote(7)).unwrap());
                assert!(used < 16 << 10, "a fetch needs {used} bytes of stack");
                endpoint.flush(1)?;
            }
            act("exchange", endpoint, photon)?;
            if rank == 1 {
                hear(endpoint, 0)?;
            }
        }
        // Rank 0 calls rank 2 when that has exited.
        ("outlive", _) => {
            let ids = photon.allgather_bytes(std::process::id().to_string().as_bytes())?;
            let folder = format!("/proc/{}/cwd", str::from_utf8(&ids[2]).unwrap());
            if rank == 0 {
                while std::fs::read_link(&folder).is_ok() {
                    std::thread::sleep(Duration::from_millis(10));
                }
                let text = refusal(endpoint, 2);
                assert!(text.contains("rank 2") && text.contains("127.0.0.1"), "{text}");
            }
        }
        _ => panic!("{step}"),
    }
    Ok(())
}
