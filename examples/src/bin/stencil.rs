//! Heat flow on a plate, inside an MPI program. Each rank has a band of rows, and trades its edge
//! rows with its neighbours: once with put-with-completion, and once with MPI's send and receive.
//!
//!     mpirun -n 4 target/release/stencil [STEPS]

use std::time::{Duration, Instant};

use photon::mpi::request::{WaitGuard, scope};
use photon::mpi::topology::SimpleCommunicator;
use photon::mpi::traits::{Communicator, CommunicatorCollectives, Destination, Source};
use photon::{Bootstrap, Config, Filter, Notify, Photon, Result, mpi};

const COLUMNS: usize = 256;
const ROWS: usize = 32;
const ROUNDS: usize = 9;

type Row = [f64; COLUMNS];

/// A rank's rows, between two halo rows. The plate's rim keeps its temperature.
type Band = Vec<Row>;

/// One side of a band: the neighbour there, the row that it needs, and the halo for its row.
struct Side<'a> {
    neighbour: Option<usize>,
    edge: &'a Row,
    halo: &'a mut Row,
}

#[inline(never)]
fn relax(old: &[Row], new: &mut [Row]) {
    for (rows, new) in old.windows(3).zip(&mut new[1..]) {
        for x in 1..COLUMNS - 1 {
            new[x] = 0.25 * (rows[0][x] + rows[2][x] + rows[1][x - 1] + rows[1][x + 1]);
        }
    }
}

/// Runs the solver, with `trade` filling the halos before each step.
fn solve(
    world: &SimpleCommunicator,
    steps: usize,
    mut trade: impl FnMut(usize, [Side; 2]) -> Result<()>,
) -> Result<(Band, Duration)> {
    let (rank, size) = (world.rank() as usize, world.size() as usize);
    let (above, below) = (rank.checked_sub(1), Some(rank + 1).filter(|&next| next < size));
    let row = |y: usize| std::array::from_fn(|x| (1 + (x * x + 7 * (rank * ROWS + y)) % 97) as f64);
    let mut old: Band = (0..ROWS + 2).map(row).collect();
    let mut new = old.clone();
    world.barrier();
    let start = Instant::now();
    for step in 0..steps {
        let [top, first, .., last, bottom] = &mut old[..] else { unreachable!() };
        let top = Side { neighbour: above, edge: first, halo: top };
        trade(step, [top, Side { neighbour: below, edge: last, halo: bottom }])?;
        relax(&old, &mut new);
        std::mem::swap(&mut old, &mut new);
    }
    world.barrier();
    Ok((old, start.elapsed()))
}

fn main() -> Result<()> {
    let steps = std::env::args().nth(1).map_or(Ok(2000), |text| text.parse());
    let steps = steps.expect("usage: stencil [STEPS]");
    let universe = mpi::initialize().expect("MPI starts");
    let world = universe.world();
    let photon = Photon::init_with(Config::from_env()?, Bootstrap::mpi(&world))?;
    let mut endpoint = photon.endpoint(0)?;

    // A neighbour can be one step ahead, so each side has two slots, used in turns.
    let slot = |step: usize, side: usize| (step % 2 * 2 + side) * size_of::<Row>();
    let inbox = photon.alloc(4 * size_of::<Row>())?;
    let inboxes = photon.exchange(&inbox)?;
    let mut with_photon = |step: usize, sides: [Side; 2]| {
        for (side, Side { neighbour, edge, .. }) in sides.iter().enumerate() {
            let Some(peer) = *neighbour else { continue };
            let to = inboxes[peer].at(slot(step, 1 - side));
            endpoint.put_with_completion(peer, *edge, to, Notify::remote(step as u64))?;
        }
        for (side, Side { neighbour, halo, .. }) in sides.into_iter().enumerate() {
            let Some(peer) = neighbour else { continue };
            endpoint.next_event(Filter::ANY.peer(peer))?.into_result()?;
            inbox.read(slot(step, side), halo)?;
        }
        Ok(())
    };

    let with_mpi = |_: usize, sides: [Side; 2]| {
        scope(|scope| {
            let requests = sides.map(|Side { neighbour, edge, halo }| {
                let peer = world.process_at_rank(neighbour? as i32);
                let receive = peer.immediate_receive_into(scope, &mut halo[..]);
                Some([receive, peer.immediate_send(scope, &edge[..])].map(WaitGuard::from))
            });
            drop(requests);
        });
        Ok(())
    };

    let (mut photon_times, mut mpi_times) = (Vec::new(), Vec::new());
    for _ in 0..ROUNDS {
        let (ours, photon_time) = solve(&world, steps, &mut with_photon)?;
        let (theirs, mpi_time) = solve(&world, steps, with_mpi)?;
        let bits = |band: &Band| Vec::from_iter(band.as_flattened().iter().map(|t| t.to_bits()));
        assert!(bits(&ours) == bits(&theirs), "the two solvers disagree");
        photon_times.push(photon_time);
        mpi_times.push(mpi_time);
    }
    world.barrier();
    if world.rank() == 0 {
        let [ours, theirs] = [photon_times, mpi_times].map(|mut times| {
            times.sort();
            times[ROUNDS / 2].as_secs_f64() * 1e3
        });
        println!("{steps} steps agree bit for bit, on {}", photon.backend());
        println!("median of {ROUNDS} rounds: Photon {ours:.3} ms, MPI {theirs:.3} ms");
    }
    photon.finalize()
}
