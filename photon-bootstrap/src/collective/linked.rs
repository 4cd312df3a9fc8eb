//! Any communicator of the MPI that the `mpi` crate is linked to.

use std::ffi::{c_int, c_void};
use std::time::Duration;

use mpi::ffi;
use mpi::traits::Communicator;
use photon_core::{Result, error};

use super::loaded::{Family, family};
use super::{Calls, check, holds, join};
use crate::Bootstrap;

/// Makes a job of the ranks of `comm`, which all call this. It works on a duplicate, and may be
/// dropped after `MPI_Finalize`. `timeout` bounds each wait for other ranks.
pub fn from_mpi(comm: &impl Communicator, timeout: Duration) -> Result<Box<dyn Bootstrap>> {
    let comm: ffi::MPI_Comm = comm.as_raw();
    // SAFETY: the handle is that of a live communicator.
    unsafe { from_mpi_raw((&raw const comm).cast(), timeout) }
}

/// [`from_mpi`] for C: `comm` points to an `MPI_Comm`, and null means `MPI_COMM_WORLD`.
///
/// # Safety
/// `comm` is null, or points to a live handle of the MPI that this crate is linked to.
pub unsafe fn from_mpi_raw(comm: *const c_void, timeout: Duration) -> Result<Box<dyn Bootstrap>> {
    if !holds(ffi::MPI_Initialized) || holds(ffi::MPI_Finalized) {
        return Err(error!(
            Bootstrap,
            "MPI is not running: initialise Photon between MPI_Init and MPI_Finalize"
        ));
    }
    check_family()?;
    // SAFETY: MPI is running, its constants never change, and `comm` is as the caller promises.
    unsafe {
        let calls = Calls {
            finalized: ffi::MPI_Finalized,
            is_thread_main: ffi::MPI_Is_thread_main,
            query_thread: ffi::MPI_Query_thread,
            comm_rank: ffi::MPI_Comm_rank,
            comm_size: ffi::MPI_Comm_size,
            comm_idup: ffi::MPI_Comm_idup,
            comm_free: ffi::MPI_Comm_free,
            iallgather: ffi::MPI_Iallgather,
            test: ffi::MPI_Test,
            world: ffi::RSMPI_COMM_WORLD,
            byte: ffi::RSMPI_UINT8_T,
        };
        let comm = comm.cast::<ffi::MPI_Comm>().as_ref().copied().unwrap_or(calls.world);
        if comm == ffi::RSMPI_COMM_NULL {
            return Err(error!(InvalidArgument, "the communicator is MPI_COMM_NULL"));
        }
        let mut inter = 0;
        check("MPI_Comm_test_inter", ffi::MPI_Comm_test_inter(comm, &mut inter))?;
        if inter != 0 {
            return Err(error!(
                InvalidArgument,
                "an intercommunicator is not one job: join its sides with MPI_Intercomm_merge"
            ));
        }
        join(calls, comm, timeout)
    }
}

/// With two MPIs in one process, calls reach the program's, which would crash on our handles.
fn check_family() -> Result<()> {
    let (theirs, handle) = match family() {
        Some(Family::OpenMpi) => ("Open MPI", size_of::<*const c_void>()),
        Some(Family::Mpich) => ("MPICH", size_of::<c_int>()),
        None => return Ok(()),
    };
    if handle == size_of::<ffi::MPI_Comm>() {
        return Ok(());
    }
    Err(error!(
        Bootstrap,
        "the program uses {theirs}, but Photon was built with another MPI. Build it again, from \
         clean, with MPICC set to the program's mpicc"
    ))
}
