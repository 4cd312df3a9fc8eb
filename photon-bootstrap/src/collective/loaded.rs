//! An MPI that the program has loaded, found by its symbols.
//!
//! A running MPI owns the link to the launcher, in a protocol version of its choice, and a barrier
//! of ours that timed out would leave that link out of step. Going through MPI leaves it alone.

use std::ffi::{OsString, c_char, c_int, c_void};
use std::mem::ManuallyDrop;
use std::path::Path;
use std::time::Duration;

use libloading::os::unix::{Library, RTLD_LAZY};
use photon_core::Result;
use photon_sys::c_text;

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

/// `MPI_Get_library_version`.
type Version = unsafe extern "C" fn(*mut c_char, *mut c_int) -> c_int;

/// # Safety
/// `T` is the type of the function `name`, or a pointer to the variable.
unsafe fn symbol<T: Copy>(mpi: &Library, name: &str) -> Option<T> {
    // SAFETY: the caller's promise.
    unsafe { mpi.get(name.as_bytes()).ok().map(|found| *found) }
}

/// The paths of the process's shared objects.
fn objects() -> Vec<OsString> {
    unsafe extern "C" fn note(
        object: *mut libc::dl_phdr_info,
        _: usize,
        all: *mut c_void,
    ) -> c_int {
        // SAFETY: the loader describes an object, and `all` is the vector below.
        unsafe { (*all.cast::<Vec<OsString>>()).push(c_text((*object).dlpi_name).into()) };
        0
    }
    let mut all = Vec::<OsString>::new();
    // SAFETY: the callback has ended when this returns.
    unsafe { libc::dl_iterate_phdr(Some(note), (&raw mut all).cast()) };
    all
}

/// The symbols of an MPI that is between `MPI_Init` and `MPI_Finalize`. One that was loaded with
/// `RTLD_LOCAL`, as Python loads its modules, shows only through a handle of its own.
fn running() -> Option<Library> {
    // SAFETY: it loads nothing, so no initialiser runs.
    let reopen = |path| unsafe { Library::open(Some(path), RTLD_LAZY | libc::RTLD_NOLOAD) }.ok();
    // Only the likely ones, since glibc leaks a little for each dependency that is opened by name.
    let is_likely = |path: &OsString| path.to_string_lossy().to_lowercase().contains("mpi");
    let local = objects().into_iter().filter(is_likely).filter_map(reopen);
    std::iter::once(Library::this()).chain(local).find(|mpi| {
        // SAFETY: the standard fixes the type of both.
        let ask = |name| unsafe { symbol::<Query>(mpi, name) }.is_some_and(holds);
        ask("MPI_Initialized") && !ask("MPI_Finalized")
    })
}

pub(crate) fn mpi_is_running() -> bool {
    running().is_some()
}

/// Whether the process has an MPI or another client of PMI, running or not.
pub(crate) fn mpi_is_loaded() -> bool {
    let is_client = |path: &OsString| {
        let name = Path::new(path).file_name().unwrap_or_default().as_encoded_bytes();
        ["libmpi", "libpmi.", "libpmi2."].iter().any(|start| name.starts_with(start.as_bytes()))
    };
    objects().iter().any(is_client)
}

/// The binary interfaces that are known.
#[derive(Clone, Copy)]
pub(super) enum Family {
    /// Handles are the addresses of variables.
    OpenMpi,
    /// Handles are integers.
    Mpich,
}

pub(super) fn family(ask: Version) -> Option<Family> {
    let mut version = vec![0u8; VERSION_LEN];
    // SAFETY: there is room for any version, and the standard allows the call at any time.
    unsafe { ask(version.as_mut_ptr().cast(), &mut 0) };
    let version = String::from_utf8_lossy(&version);
    if version.starts_with("Open MPI") {
        return Some(Family::OpenMpi);
    }
    MPICH_FAMILY.iter().any(|name| version.contains(name)).then_some(Family::Mpich)
}

/// Joins `MPI_COMM_WORLD` if an MPI of a known family is running.
pub(crate) fn join_world(timeout: Duration) -> Option<Result<Box<dyn Bootstrap>>> {
    // It is never closed, since the job keeps its functions.
    let mpi = &*ManuallyDrop::new(running()?);
    // SAFETY: MPI is running, and the family fixes its handles.
    unsafe {
        match family(symbol(mpi, "MPI_Get_library_version")?)? {
            Family::OpenMpi => {
                let world: *mut c_void = symbol(mpi, "ompi_mpi_comm_world")?;
                join_with(mpi, world, symbol(mpi, "ompi_mpi_byte")?, timeout)
            }
            Family::Mpich => join_with(mpi, MPICH_COMM_WORLD, MPICH_BYTE, timeout),
        }
    }
}

/// # Safety
/// MPI is running, all its handles have the type `H`, and these two are what they are named.
unsafe fn join_with<H: Copy + 'static>(
    mpi: &Library,
    world: H,
    byte: H,
    timeout: Duration,
) -> Option<Result<Box<dyn Bootstrap>>> {
    // SAFETY: the caller's promise, and the standard's prototypes.
    unsafe {
        let calls = Calls::<H, H, H, Status> {
            finalized: symbol(mpi, "MPI_Finalized")?,
            is_thread_main: symbol(mpi, "MPI_Is_thread_main")?,
            query_thread: symbol(mpi, "MPI_Query_thread")?,
            comm_rank: symbol(mpi, "MPI_Comm_rank")?,
            comm_size: symbol(mpi, "MPI_Comm_size")?,
            comm_idup: symbol(mpi, "MPI_Comm_idup")?,
            comm_free: symbol(mpi, "MPI_Comm_free")?,
            iallgather: symbol(mpi, "MPI_Iallgather")?,
            test: symbol(mpi, "MPI_Test")?,
            world,
            byte,
        };
        Some(join(calls, world, timeout))
    }
}
