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
fn burst<const ID: bool>(endpoint: &SharedEndpoint, to: RemoteAddress) -> Result<f64> {
    let start = Instant::now();
    for id in 0..BURST {
        let notify = if ID { Notify::remote(id) } else { Notify::NONE };
        endpoint.put_with_completion(1, &[id], to, notify)?;
    }
    Ok(start.elapsed().as_nanos() as f64 / BURST as f64)
}

fn beside_prober(endpoint: &SharedEndpoint, work: impl FnOnce() -> Result<f64>) -> Result<f64> {
    let (spinning, stop) = (AtomicBool::new(false), Box::new(AtomicBool::new(false)));
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let probe = || assert_eq!(endpoint.probe_completion(), Ok(None));
            probe();
            spinning.store(true, Relaxed);
            while !stop.load(Relaxed) {
                probe();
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

pub fn run() -> Result<()> {
    let photon = Photon::init(Config::from_env()?.endpoints(2).ledger_size(16 << 20))?;
    ensure!(photon.size() == 2, "the benchmark needs 2 ranks, not {}", photon.size());
    let endpoints = [photon.endpoint(0)?.into_shared(0), photon.endpoint(1)?.into_shared(0)];
    let inbox = photon.alloc(8)?;
    let to = photon.exchange(&inbox)?[1].at(0);
    for (name, id) in [("put with id, beside prober", true), ("plain put, beside prober", false)] {
        let burst = if id { burst::<true> } else { burst::<false> };
        let comparison = Comparison::of(ROUNDS, |way| {
            let (endpoint, mut time) = (&endpoints[way], 0.0);
            if photon.rank() == 0 {
                endpoint.put(1, &[0u64], to)?;
                let work = || burst(endpoint, to);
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
            comparison.print(name, "no prober", Some(0.5));
        }
    }
    Ok(photon.finalize()?)
}
