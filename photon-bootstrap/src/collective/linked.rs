//! Any communicator of the MPI that the `mpi` crate is linked to.

use std::ffi::{c_int, c_void};
use std::time::Duration;

use mpi::ffi;
use mpi::traits::Communicator;
use photon_core::{Error, Result, error};

use super::loaded::{Family, family, mpi_is_running};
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
    crate::ancestry::mark_as_rank();
    // SAFETY: the caller's promise; `examine` passes only an intracommunicator of a running MPI.
    unsafe { examine(comm).and_then(|(calls, comm)| join(calls, comm, timeout)) }
}

/// This process's rank in `comm` and its size, and its members' ranks in `MPI_COMM_WORLD` unless it
/// is the whole world in order. It asks no other rank.
///
/// # Safety
/// As for [`from_mpi_raw`].
pub unsafe fn mpi_members(comm: *const c_void) -> Result<([usize; 2], Option<Vec<c_int>>)> {
    // SAFETY: the caller's promise. The groups are ours, and each list has `size` entries.
    unsafe {
        let (calls, comm) = examine(comm)?;
        let (mut rank, mut size, mut world_size) = (0, 0, 0);
        check("MPI_Comm_rank", ffi::MPI_Comm_rank(comm, &mut rank))?;
        check("MPI_Comm_size", ffi::MPI_Comm_size(comm, &mut size))?;
        check("MPI_Comm_size", ffi::MPI_Comm_size(calls.world, &mut world_size))?;
        let [mut group, mut world] = [ffi::RSMPI_GROUP_NULL; 2];
        check("MPI_Comm_group", ffi::MPI_Comm_group(comm, &mut group))?;
        check("MPI_Comm_group", ffi::MPI_Comm_group(calls.world, &mut world))?;
        let (ranks, mut members) = (Vec::from_iter(0..size), vec![0; size as usize]);
        let code = ffi::MPI_Group_translate_ranks(
            group,
            size,
            ranks.as_ptr(),
            world,
            members.as_mut_ptr(),
        );
        ffi::MPI_Group_free(&mut group);
        ffi::MPI_Group_free(&mut world);
        check("MPI_Group_translate_ranks", code)?;
        let is_world = size == world_size && members == ranks;
        Ok(([rank as usize, size as usize], (!is_world).then_some(members)))
    }
}

type Linked = Calls<ffi::MPI_Comm, ffi::MPI_Datatype, ffi::MPI_Request, ffi::MPI_Status>;

/// The communicator, if this thread can make a job of it.
///
/// # Safety
/// As for [`from_mpi_raw`].
unsafe fn examine(comm: *const c_void) -> Result<(Linked, ffi::MPI_Comm)> {
    if !holds(ffi::MPI_Initialized) || holds(ffi::MPI_Finalized) {
        if mpi_is_running() {
            return Err(another_mpi("an MPI of its own"));
        }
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
        calls.check_thread()?;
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
        Ok((calls, comm))
    }
}

/// With two MPIs in one process, calls reach the program's, which would crash on our handles.
fn check_family() -> Result<()> {
    let (theirs, handle) = match family(ffi::MPI_Get_library_version) {
        Some(Family::OpenMpi) => ("Open MPI", size_of::<*const c_void>()),
        Some(Family::Mpich) => ("MPICH", size_of::<c_int>()),
        None => return Ok(()),
    };
    if handle == size_of::<ffi::MPI_Comm>() {
        return Ok(());
    }
    Err(another_mpi(theirs))
}

fn another_mpi(theirs: &str) -> Error {
    error!(
        Bootstrap,
        "the program uses {theirs}, but Photon was built with another MPI. Build it again, from \
         clean, with MPICC set to the program's mpicc"
    )
}
