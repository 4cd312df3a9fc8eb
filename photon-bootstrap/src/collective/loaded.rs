//! An MPI that the program has loaded, found by its symbols.
//!
//! A running MPI owns the link to the launcher, in a protocol version of its choice, and a barrier
//! of ours that timed out would leave that link out of step. Going through MPI leaves it alone.

use std::ffi::{c_char, c_int, c_void};
use std::time::Duration;

use libloading::os::unix::Library;
use photon_core::Result;

use super::{Calls, Query, holds, join};
use crate::Bootstrap;

/// Handles in the binary interface that MPICH shares with the libraries named in [`MPICH_FAMILY`].
const MPICH_COMM_WORLD: c_int = 0x4400_0000;
const MPICH_BYTE: c_int = 0x4c00_010d;
const MPICH_FAMILY: [&str; 3] = ["MPICH", "MVAPICH", "Intel(R) MPI"];
/// The largest `MPI_MAX_LIBRARY_VERSION_STRING` of any MPI.
const VERSION_LEN: usize = 8192;

/// Larger than any `MPI_Status`.
type Status = [u64; 8];

/// # Safety
/// `T` is the type of the function `name`, or a pointer to the variable.
unsafe fn symbol<T: Copy>(name: &str) -> Option<T> {
    // SAFETY: the caller's promise.
    unsafe { Library::this().get(name.as_bytes()).ok().map(|found| *found) }
}

/// Whether the process is between `MPI_Init` and `MPI_Finalize`.
pub(crate) fn mpi_is_running() -> bool {
    // SAFETY: the standard fixes the type of both.
    let ask = |name| unsafe { symbol::<Query>(name) }.is_some_and(holds);
    ask("MPI_Initialized") && !ask("MPI_Finalized")
}

/// The binary interfaces that are known.
#[derive(Clone, Copy)]
pub(super) enum Family {
    /// Handles are the addresses of variables.
    OpenMpi,
    /// Handles are integers.
    Mpich,
}

/// The family of the MPI that the process's calls reach.
pub(super) fn family() -> Option<Family> {
    type Version = unsafe extern "C" fn(*mut c_char, *mut c_int) -> c_int;
    let mut version = vec![0u8; VERSION_LEN];
    // SAFETY: the standard fixes the type, and allows the call at any time.
    unsafe { symbol::<Version>("MPI_Get_library_version")?(version.as_mut_ptr().cast(), &mut 0) };
    let version = String::from_utf8_lossy(&version);
    if version.starts_with("Open MPI") {
        return Some(Family::OpenMpi);
    }
    MPICH_FAMILY.iter().any(|name| version.contains(name)).then_some(Family::Mpich)
}

/// Joins `MPI_COMM_WORLD` if an MPI of a known family is running.
pub(crate) fn join_world(timeout: Duration) -> Option<Result<Box<dyn Bootstrap>>> {
    // SAFETY: MPI is running, and the family fixes its handles.
    unsafe {
        match mpi_is_running().then(family)?? {
            Family::OpenMpi => {
                let world: *mut c_void = symbol("ompi_mpi_comm_world")?;
                join_with(world, symbol("ompi_mpi_byte")?, timeout)
            }
            Family::Mpich => join_with(MPICH_COMM_WORLD, MPICH_BYTE, timeout),
        }
    }
}

/// # Safety
/// MPI is running, all its handles have the type `H`, and these two are what they are named.
unsafe fn join_with<H: Copy + 'static>(
    world: H,
    byte: H,
    timeout: Duration,
) -> Option<Result<Box<dyn Bootstrap>>> {
    // SAFETY: the caller's promise, and the standard's prototypes.
    unsafe {
        let calls = Calls::<H, H, H, Status> {
            finalized: symbol("MPI_Finalized")?,
            is_thread_main: symbol("MPI_Is_thread_main")?,
            query_thread: symbol("MPI_Query_thread")?,
            comm_rank: symbol("MPI_Comm_rank")?,
            comm_size: symbol("MPI_Comm_size")?,
            comm_idup: symbol("MPI_Comm_idup")?,
            comm_free: symbol("MPI_Comm_free")?,
            iallgather: symbol("MPI_Iallgather")?,
            test: symbol("MPI_Test")?,
            world,
            byte,
        };
        Some(join(calls, world, timeout))
    }
}
