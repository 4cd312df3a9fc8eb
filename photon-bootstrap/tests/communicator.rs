//! Every communicator makes a job of its own, beside a program that goes on using MPI.

use std::time::Duration;

use photon_bootstrap::mpi::raw::AsRaw;
use photon_bootstrap::mpi::topology::Color;
use photon_bootstrap::mpi::traits::{Communicator, CommunicatorCollectives};
use photon_bootstrap::{from_mpi, from_mpi_raw, mpi, mpi_members};

const TIMEOUT: Duration = Duration::from_secs(60);

fn refusal(comm: *const mpi::ffi::MPI_Comm) -> String {
    // SAFETY: `comm` is null or points to a handle.
    unsafe { from_mpi_raw(comm.cast(), TIMEOUT) }.err().unwrap().to_string()
}

fn main() {
    if !photon_bootstrap::launcher_present() {
        return eprintln!("skipped: it needs a launcher; run scripts/suites/mpi-bootstrap");
    }
    assert!(refusal(std::ptr::null()).contains("MPI_Init"));
    let universe = mpi::initialize().unwrap();
    let world = universe.world();
    let (rank, size) = (world.rank() as usize, world.size() as usize);
    assert!(refusal(&raw const mpi::ffi::RSMPI_COMM_NULL).contains("MPI_COMM_NULL"));

    // SAFETY: null is allowed.
    let mut whole = unsafe { from_mpi_raw(std::ptr::null(), TIMEOUT) }.unwrap();
    let parity = world.split_by_color(Color::with_value(world.rank() % 2)).unwrap();
    let mut half = from_mpi(&parity, TIMEOUT).unwrap();
    // SAFETY: null, and a pointer to a handle.
    let members_of = |comm: *const mpi::ffi::MPI_Comm| unsafe { mpi_members(comm.cast()) };
    let (all, some) = (members_of(std::ptr::null()), members_of(&parity.as_raw()));
    let members = Vec::from_iter((world.rank() % 2..world.size()).step_by(2));
    assert_eq!(all.unwrap(), ([rank, size], None));
    assert_eq!(some.unwrap(), ([rank / 2, members.len()], Some(members)));
    assert_eq!(photon_bootstrap::launcher_size(), Some(size));
    drop(parity);
    assert_eq!((whole.rank(), whole.size(), half.rank()), (rank, size, rank / 2));

    let elsewhere = std::thread::scope(|scope| scope.spawn(|| whole.allgather(b"")).join());
    assert!(elsewhere.unwrap().unwrap_err().to_string().contains("MPI_THREAD_SERIALIZED"));

    let block = |rank: usize| vec![rank as u8; rank * 100];
    assert!(whole.allgather(&block(rank)).unwrap().into_iter().eq((0..size).map(block)));
    world.barrier();
    let halves = half.allgather(&block(rank)).unwrap();
    assert!(halves.into_iter().eq((rank % 2..size).step_by(2).map(block)));
    drop(half);
    world.barrier();

    drop(universe);
    assert!(whole.allgather(b"late").unwrap_err().to_string().contains("MPI_Finalize"));
    drop(whole);
    println!("rank {rank} of {size} passed");
}
