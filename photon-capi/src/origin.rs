//! Which ranks an init asks for, so that a repeated one can be told from one for another job.

use std::ffi::{c_int, c_void};

use api::internal::c::error;
use api::{Photon, Result};

pub enum Origin {
    /// All that the launcher started.
    World,
    /// Those of the communicator at this address, if MPI can be asked.
    Communicator(usize, Option<Members>),
    /// The caller's own exchange, with this rank and this size.
    Callers([usize; 2]),
    /// The configuration names no way to find ranks.
    Unstated,
}

#[derive(PartialEq)]
pub struct Members {
    /// This process's rank among them, and their number.
    place: [usize; 2],
    /// Their ranks in the world, unless they are the world.
    part: Option<Vec<c_int>>,
}

#[cfg(feature = "mpi")]
fn members(comm: *const c_void) -> Option<Members> {
    // SAFETY: the header asks for null, or a pointer to a communicator.
    let (place, part) = unsafe { photon_bootstrap::mpi_members(comm) }.ok()?;
    Some(Members { place, part })
}

#[cfg(not(feature = "mpi"))]
fn members(_: *const c_void) -> Option<Members> {
    None
}

impl Origin {
    pub fn of_communicator(comm: *const c_void) -> Self {
        if comm.is_null() { Self::World } else { Self::Communicator(comm.addr(), members(comm)) }
    }

    /// Fails unless it asks for the ranks of the job that `first` started.
    pub fn check_same(&self, first: &Self, job: &Photon) -> Result<()> {
        use Origin::*;
        let place @ [rank, size] = [job.rank(), job.size()];
        let is_same = match (self, first) {
            (Unstated, _) | (World, World) => true,
            (Callers(asked), _) => *asked == place,
            (World, Communicator(_, Some(members))) | (Communicator(_, Some(members)), World) => {
                members.part.is_none()
            }
            (World, _) => match members(std::ptr::null()) {
                Some(world) => world.place == place,
                None => photon_bootstrap::launcher_size().is_none_or(|world| world == size),
            },
            (Communicator(_, Some(asked)), Communicator(_, Some(members))) => asked == members,
            (Communicator(_, Some(asked)), _) => asked.place == place,
            (Communicator(asked, None), Communicator(address, _)) => asked == address,
            (Communicator(_, None), _) => false,
        };
        is_same.then_some(()).ok_or_else(|| {
            error!(
                InvalidArgument,
                "Photon runs already, as rank {rank} of {size}, and this init is for another \
                 communicator or other ranks. Start a second job in a context of its own: see \
                 photon_context_create"
            )
        })
    }
}
