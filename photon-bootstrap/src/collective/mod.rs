//! A bootstrap on MPI's collectives, for any MPI's handle types.

#[cfg(feature = "mpi")]
pub(crate) mod linked;
pub(crate) mod loaded;

use std::ffi::{c_int, c_void};
use std::mem::{ManuallyDrop, MaybeUninit};
use std::thread::{self, ThreadId};
use std::time::Duration;

use photon_core::{Result, error};
use photon_sys::clock::Moment;

use crate::Bootstrap;
use crate::launcher::{self, Launcher};
use crate::nesting::Nesting;
use crate::place::{self, Place};
use crate::{functions, never_arrived, out_of_step};

/// A wait yields for this long, and then sleeps for [`NAP`] between tests.
const EAGER: Duration = Duration::from_millis(2);
const NAP: Duration = Duration::from_micros(200);

/// `MPI_THREAD_SERIALIZED`, in every known MPI: from this level on, any thread may call.
const SERIALIZED: c_int = 2;

/// `MPI_Initialized`, `MPI_Finalized`, `MPI_Is_thread_main` or `MPI_Query_thread`.
type Query = unsafe extern "C" fn(*mut c_int) -> c_int;

fn ask(query: Query) -> c_int {
    let mut answer = 0;
    // SAFETY: any thread may ask. The two about threads are asked only while MPI is running.
    unsafe { query(&mut answer) };
    answer
}

fn holds(query: Query) -> bool {
    ask(query) != 0
}

/// One MPI's calls, with its communicator `C`, datatype `D`, request `R` and status `S`.
struct Calls<C, D, R, S> {
    finalized: Query,
    is_thread_main: Query,
    query_thread: Query,
    comm_rank: unsafe extern "C" fn(C, *mut c_int) -> c_int,
    comm_size: unsafe extern "C" fn(C, *mut c_int) -> c_int,
    comm_idup: unsafe extern "C" fn(C, *mut C, *mut R) -> c_int,
    comm_free: unsafe extern "C" fn(*mut C) -> c_int,
    iallgather:
        unsafe extern "C" fn(*const c_void, c_int, D, *mut c_void, c_int, D, C, *mut R) -> c_int,
    test: unsafe extern "C" fn(*mut R, *mut c_int, *mut S) -> c_int,
    world: C,
    byte: D,
}

impl<C, D, R, S> Calls<C, D, R, S> {
    fn check_thread(&self) -> Result<()> {
        if ask(self.query_thread) >= SERIALIZED || holds(self.is_thread_main) {
            return Ok(());
        }
        Err(error!(
            Bootstrap,
            "the ranks find each other through MPI, which this thread may not call: use the thread \
             that initialised MPI, or ask for MPI_THREAD_SERIALIZED or more"
        ))
    }
}

/// Our own duplicate of a communicator, so that no message of the program's can match ours.
struct Duplicate<C, D, R, S> {
    calls: Calls<C, D, R, S>,
    /// `None` while a collective is unfinished, as one that timed out stays.
    comm: Option<C>,
    rank: usize,
    size: usize,
    timeout: Duration,
    maker: ThreadId,
    _place: Option<Place>,
}

// SAFETY: handles belong to the process, and each use checks that its thread may call MPI.
unsafe impl<C, D, R, S> Send for Duplicate<C, D, R, S> {}

fn check(call: &str, code: c_int) -> Result<()> {
    if code == 0 { Ok(()) } else { Err(error!(Bootstrap, "{call} failed with error code {code}")) }
}

/// # Safety
/// MPI is running, and `comm` is one of its intracommunicators.
unsafe fn join<C: Copy + 'static, D: Copy + 'static, R: 'static, S: 'static>(
    calls: Calls<C, D, R, S>,
    comm: C,
    timeout: Duration,
) -> Result<Box<dyn Bootstrap>> {
    place::check_fork()?;
    calls.check_thread()?;
    let (mut world_size, mut rank, mut size) = (0, 0, 0);
    // SAFETY: the handles are valid, by the caller's promise.
    unsafe {
        check("MPI_Comm_size", (calls.comm_size)(calls.world, &mut world_size))?;
        check("MPI_Comm_size", (calls.comm_size)(comm, &mut size))?;
        check("MPI_Comm_rank", (calls.comm_rank)(comm, &mut rank))?;
    }
    let nesting = Nesting::find();
    launcher::check_mpi_world(&nesting, world_size as usize)?;
    // MPI has joined already. This only keeps the rank's helpers out.
    let _place = Place::take(&Launcher::detect(&nesting)).ok();
    let (rank, size, maker) = (rank as usize, size as usize, thread::current().id());
    let mut own = Duplicate { calls, comm: None, rank, size, timeout, maker, _place };
    let mut copy = ManuallyDrop::new(Box::new(comm));
    // SAFETY: `copy` is freed only once the request has ended.
    own.run("MPI_Comm_idup", |request| unsafe {
        (own.calls.comm_idup)(comm, &mut **copy, request)
    })?;
    own.comm = Some(*ManuallyDrop::into_inner(copy));
    functions::named("mpi", rank, size, move |mine, all| own.allgather(mine, all))
}

impl<C: Copy, D: Copy, R, S> Duplicate<C, D, R, S> {
    /// Starts a non-blocking collective and waits for it. MPI cannot cancel one, so after an
    /// error whatever it refers to must be leaked.
    fn run(&self, call: &str, start: impl FnOnce(*mut R) -> c_int) -> Result<()> {
        let (mut request, mut status) = (MaybeUninit::uninit(), MaybeUninit::uninit());
        check(call, start(request.as_mut_ptr()))?;
        let (began, mut done) = (Moment::now(), 0);
        loop {
            // SAFETY: `start` has set the request, and `status` has room for an `MPI_Status`.
            let code =
                unsafe { (self.calls.test)(request.as_mut_ptr(), &mut done, status.as_mut_ptr()) };
            check(call, code)?;
            match began.elapsed() {
                _ if done != 0 => return Ok(()),
                waited if waited > self.timeout => {
                    return Err(never_arrived(self.rank, self.size, "another rank", self.timeout));
                }
                waited if waited > EAGER => thread::sleep(NAP),
                _ => thread::yield_now(),
            }
        }
    }

    fn allgather(&mut self, mine: &[u8], all: &mut [u8]) -> Result<()> {
        if holds(self.calls.finalized) {
            return Err(error!(
                Bootstrap,
                "the ranks find each other through MPI, so exchange regions before MPI_Finalize"
            ));
        }
        self.calls.check_thread()?;
        let comm = self.comm.take().ok_or_else(out_of_step)?;
        let mut buffer = ManuallyDrop::new([mine, all].concat());
        let (from, to) = buffer.split_at_mut(mine.len());
        let (len, byte) = (mine.len() as c_int, self.calls.byte);
        // SAFETY: `to` holds `len` bytes for each rank, and is freed only once the request has ended.
        self.run("MPI_Iallgather", |request| unsafe {
            let (from, to) = (from.as_ptr().cast(), to.as_mut_ptr().cast());
            (self.calls.iallgather)(from, len, byte, to, len, byte, comm, request)
        })?;
        all.copy_from_slice(&ManuallyDrop::into_inner(buffer)[mine.len()..]);
        self.comm = Some(comm);
        Ok(())
    }
}

impl<C, D, R, S> Drop for Duplicate<C, D, R, S> {
    /// Another thread may have no right to call MPI; `MPI_Finalize` then frees the communicator.
    fn drop(&mut self) {
        if let Some(comm) = &mut self.comm
            && thread::current().id() == self.maker
            && !holds(self.calls.finalized)
        {
            // SAFETY: the communicator is ours and idle, and MPI is running.
            unsafe { (self.calls.comm_free)(comm) };
        }
    }
}
