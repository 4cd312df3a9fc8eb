//! Jobs of thousands of ranks, of which two are real. The others only take part in init, where each
//! sends a copy of rank 1's messages.

use std::hint::black_box;
use std::sync::mpsc::channel;
use std::time::{Duration, Instant};

use photon::internal::{Hello, bootstrap_from, decode, encode, init_over};
use photon::{Config, Endpoint, Event, Notify, Photon};
use photon_core::backend::{Capabilities, Immediate};
use photon_testkit::sim::{CAPABLE, Faults, Network};

use crate::memory;

pub const MEDIA: [&str; 3] =
    ["shared memory", "simulated network", "simulated network without immediates"];

struct StandIns {
    rank: usize,
    size: usize,
    is_first: bool,
    to_other: std::sync::mpsc::Sender<Vec<u8>>,
    from_other: std::sync::mpsc::Receiver<Vec<u8>>,
}

impl photon_bootstrap::Bootstrap for StandIns {
    fn name(&self) -> &'static str {
        "stand-ins"
    }

    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.size
    }

    fn allgather(&mut self, mine: &[u8]) -> photon::Result<Vec<Vec<u8>>> {
        self.to_other.send(mine.to_vec()).expect("the other rank");
        let mut all = vec![mine.to_vec(), self.from_other.recv().expect("the other rank")];
        all.rotate_left(self.rank);
        if std::mem::take(&mut self.is_first) && self.size > 2 {
            all.push(with_cpus(&all[1], self.size)?);
        }
        all.resize(self.size, all[1].clone());
        Ok(all)
    }
}

/// A first message that brings a CPU for each rank, so that the real ones do not yield.
fn with_cpus(message: &[u8], size: usize) -> photon::Result<Vec<u8>> {
    encode(&Ok(Hello { cpus: vec![0xff; size.div_ceil(8)], ..decode(1, message)? }))
}

fn network(medium: &str, size: usize) -> Option<Network> {
    let immediate = if medium == MEDIA[1] { Immediate::Bits64 } else { Immediate::None };
    let capabilities = Capabilities { immediate, ..CAPABLE };
    (medium != MEDIA[0]).then(|| Network::new(size, capabilities, Faults::NONE, 1))
}

/// The two real ranks of a job, which have talked to each other.
fn start(network: Option<&Network>, size: usize) -> [Endpoint; 2] {
    let ((to_one, from_zero), (to_zero, from_one)) = (channel(), channel());
    let join = |(rank, to_other, from_other)| {
        let job = StandIns { rank, size, is_first: true, to_other, from_other };
        let bootstrap = bootstrap_from(|_| Ok(Box::new(job)));
        let photon = match network {
            Some(network) => init_over(&Config::new(), bootstrap, |_| Ok(network.backend(rank))),
            None => Photon::init_with(Config::new(), bootstrap),
        };
        let mut endpoint = photon.and_then(|photon| photon.endpoint(0)).expect("init");
        endpoint.notify(1 - rank, Notify::remote(7)).expect("a post");
        let event = endpoint.wait(Duration::from_secs(10));
        assert!(matches!(event, Ok(Some(Event::Remote { id: 7, .. }))), "{event:?}");
        endpoint
    };
    std::thread::scope(|scope| {
        let ends = [(0, to_one, from_one), (1, to_zero, from_zero)];
        ends.map(|end| scope.spawn(move || join(end))).map(|rank| rank.join().expect("a rank"))
    })
}

/// The median nanoseconds of a probe that finds nothing, at 2 ranks and at 4,096, taken in turns.
pub fn empty_probe(medium: &str) -> Vec<f64> {
    const PROBES: u32 = 20_000;
    let mut jobs = [2, 4096].map(|size| (start(network(medium, size).as_ref(), size), Vec::new()));
    for _ in 0..101 {
        for ([endpoint, _], samples) in &mut jobs {
            let start = Instant::now();
            for _ in 0..PROBES {
                assert!(matches!(black_box(&mut *endpoint).probe_completion(), Ok(None)));
            }
            samples.push(start.elapsed());
        }
    }
    let median = |(_, mut samples): (_, Vec<Duration>)| {
        samples.sort_unstable();
        samples[samples.len() / 2].as_secs_f64() * 1e9 / f64::from(PROBES)
    };
    jobs.map(median).into()
}

/// The resident bytes and the heap bytes that a real rank has for each of the job's `size` ranks.
pub fn untouched_peers(medium: &str, size: usize) -> Vec<f64> {
    // A small job first makes the code resident.
    drop(start(network(medium, 2).as_ref(), 2));
    let network = network(medium, size);
    let (resident, heap) = (memory::resident(), memory::heap());
    let ranks = start(network.as_ref(), size);
    let grown = [1024.0 * (memory::resident() - resident), memory::heap() - heap];
    grown.map(|bytes| bytes / (ranks.len() * (size - 2)) as f64).into()
}
