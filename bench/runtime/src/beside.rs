//! Messages and collectives, beside an MPI that is loaded into the same two processes.

use std::time::Instant;

use anyhow::{Result, bail, ensure};
use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_NOW};
use photon::{Config, Endpoint, Event, Filter, Group, Photon, Reduction};

use crate::Comparison;

const ROUNDS: usize = 200;
const COUNT: u64 = 1000;
const SUM: u64 = COUNT * (COUNT - 1) / 2;

struct Test {
    name: &'static str,
    ours: fn(&mut Endpoint) -> Result<u64>,
    twin: &'static str,
    checksum: u64,
    /// The operations in one turn of the loop.
    operations: u64,
}

const TESTS: [Test; 3] = [
    Test {
        name: "8-byte message",
        ours: message,
        twin: "twin_message",
        checksum: SUM,
        operations: 2,
    },
    Test { name: "barrier", ours: barrier, twin: "twin_barrier", checksum: 0, operations: 1 },
    Test {
        name: "8-byte allreduce",
        ours: allreduce,
        twin: "twin_allreduce",
        checksum: 2 * SUM,
        operations: 1,
    },
];

fn message(endpoint: &mut Endpoint) -> Result<u64> {
    let (rank, mut sum) = (endpoint.rank(), 0);
    for index in 0..COUNT {
        if rank == 0 {
            endpoint.send(1, &[index], 0)?;
        }
        let value: u64 = match endpoint.next_event(Filter::ANY)? {
            Event::Message { data, .. } => data.value()?,
            event => bail!("{event:?} came in place of a message"),
        };
        if rank == 1 {
            endpoint.send(0, &[value], 0)?;
        }
        sum += value;
    }
    Ok(sum)
}

fn barrier(endpoint: &mut Endpoint) -> Result<u64> {
    (0..COUNT).try_for_each(|_| endpoint.barrier(&Group::ALL))?;
    Ok(0)
}

fn allreduce(endpoint: &mut Endpoint) -> Result<u64> {
    let mut sum = 0;
    for index in 0..COUNT {
        let mut total = [index];
        endpoint.allreduce(&Group::ALL, &mut total, Reduction::Sum)?;
        sum += total[0];
    }
    Ok(sum)
}

pub fn run(mpi: &str, twin: &str) -> Result<()> {
    // SAFETY: the library is twin.c, whose loading runs only MPI's own initialisers.
    let twin = unsafe { Library::open(Some(twin), RTLD_NOW | RTLD_GLOBAL) }?;
    let twin = std::mem::ManuallyDrop::new(twin);
    // SAFETY: these are the types that twin.c gives its functions, and it is never unloaded.
    let control = |name: &str| unsafe { twin.get::<extern "C" fn()>(name.as_bytes()) };
    // SAFETY: as above.
    let looping = |name: &str| unsafe { twin.get::<extern "C" fn(u64) -> u64>(name.as_bytes()) };

    control("twin_init")?();
    let photon = Photon::init(Config::from_env()?)?;
    ensure!(photon.size() == 2, "the benchmark needs 2 ranks, not {}", photon.size());
    let (mut endpoint, line_up) = (photon.endpoint(0)?, looping("twin_barrier")?);
    for test in TESTS {
        let theirs = looping(test.twin)?;
        let comparison = Comparison::of(ROUNDS, |way| {
            line_up(1);
            let start = Instant::now();
            let checksum = if way == 0 { (test.ours)(&mut endpoint)? } else { theirs(COUNT) };
            let time = start.elapsed();
            ensure!(checksum == test.checksum, "{} gives wrong data", test.name);
            Ok(time.as_nanos() as f64 / (COUNT * test.operations) as f64)
        })?;
        if photon.rank() == 0 {
            comparison.print(test.name, mpi, Some(1.0));
        }
    }
    photon.finalize()?;
    control("twin_finalize")?();
    Ok(())
}
