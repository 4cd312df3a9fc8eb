//! A thread's rate of 8-byte puts on a `SharedEndpoint`, while another spins on its probe.
//!
//! It is held against the same puts on an endpoint that no second thread has ever touched. The
//! target stays out of Photon during a burst, which its ledger has room for, so two CPUs suffice.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Instant;

use anyhow::{Result, ensure};
use photon::{Config, Event, Filter, Notify, Photon, RemoteAddress, SharedEndpoint};

use crate::Comparison;

const ROUNDS: usize = 30;
const BURST: u64 = 200_000;

/// Returns the nanoseconds for each put.
#[inline(never)]
fn burst<const ID: bool>(endpoint: &SharedEndpoint, to: RemoteAddress, _: bool) -> Result<f64> {
    let start = Instant::now();
    for id in 0..BURST {
        let notify = if ID { Notify::remote(id) } else { Notify::NONE };
        endpoint.put_with_completion(1, &[id], to, notify)?;
    }
    Ok(start.elapsed().as_nanos() as f64 / BURST as f64)
}

/// The same with local ids, so that a prober does not spin idly. A poster that is `alone` takes them.
#[inline(never)]
fn burst_with_local_ids(endpoint: &SharedEndpoint, to: RemoteAddress, alone: bool) -> Result<f64> {
    let (start, mut id) = (Instant::now(), 0);
    while id < BURST {
        match endpoint.put_with_completion(1, &[id], to, Notify::local(id)) {
            Err(error) if error.is_busy() => std::hint::spin_loop(),
            outcome => id += outcome.map(|()| 1)?,
        }
        if alone {
            ensure!(endpoint.probe(Filter::LOCAL)?.is_some(), "a local id is missing");
        }
    }
    let time = start.elapsed();
    while endpoint.probe(Filter::LOCAL)?.is_some() {}
    Ok(time.as_nanos() as f64 / BURST as f64)
}

fn beside_prober(endpoint: &SharedEndpoint, work: impl FnOnce() -> Result<f64>) -> Result<f64> {
    let (spinning, stop) = (AtomicBool::new(false), Box::new(AtomicBool::new(false)));
    std::thread::scope(|scope| {
        scope.spawn(|| {
            spinning.store(true, Relaxed);
            while !stop.load(Relaxed) {
                let found = endpoint.probe_completion();
                assert!(matches!(found, Ok(None | Some(Event::Local { .. }))), "{found:?}");
            }
        });
        while !spinning.load(Relaxed) {
            std::hint::spin_loop();
        }
        let time = work();
        stop.store(true, Relaxed);
        time
    })
}

type Burst = fn(&SharedEndpoint, RemoteAddress, bool) -> Result<f64>;

/// A name, the puts, whether they have remote ids, and the target.
const TESTS: [(&str, Burst, bool, Option<f64>); 3] = [
    ("shared put, remote id", burst::<true>, true, Some(0.5)),
    ("shared put, no id", burst::<false>, false, Some(0.5)),
    ("shared put, local id", burst_with_local_ids, false, None),
];

pub fn run() -> Result<()> {
    let photon = Photon::init(Config::from_env()?.endpoints(2).ledger_size(16 << 20))?;
    ensure!(photon.size() == 2, "the benchmark needs 2 ranks, not {}", photon.size());
    let endpoints = [photon.endpoint(0)?.into_shared(0), photon.endpoint(1)?.into_shared(0)];
    let inbox = photon.alloc(8)?;
    let to = photon.exchange(&inbox)?[1].at(0);
    for (name, burst, id, target) in TESTS {
        let comparison = Comparison::of(ROUNDS, |way| {
            let (endpoint, mut time) = (&endpoints[way], 0.0);
            if photon.rank() == 0 {
                endpoint.put(1, &[0u64], to)?;
                let work = || burst(endpoint, to, way == 1);
                time = if way == 0 { beside_prober(endpoint, work)? } else { work()? };
                endpoint.flush(1)?;
            }
            photon.allgather_bytes(&[])?;
            if photon.rank() == 1 {
                for wanted in 0..if id { BURST } else { 0 } {
                    let event = endpoint.next_event(Filter::ANY)?;
                    ensure!(matches!(event, Event::Remote { id, .. } if id == wanted), "{event:?}");
                }
                ensure!(inbox.load::<u64>(0)? == BURST - 1, "the last put is not in place");
            }
            photon.allgather_bytes(&[])?;
            Ok(time)
        })?;
        if photon.rank() == 0 {
            comparison.print(name, "no prober", target);
        }
    }
    Ok(photon.finalize()?)
}
