//! Putting a rank together: its memory, its engines and its progress thread.

use std::sync::Arc;

use photon_backend_shm::{Arena, Mapping, Name, ShmPort, Sockets};
use photon_bootstrap::Bootstrap;
use photon_core::Result;
use photon_core::backend::Directory;
use photon_core::engine::{Engine, Env, NetworkSetup, Setup, Terms};
use photon_core::host::{Pages, SharedPort};
use photon_core::layout::Layout;
use photon_core::memory::Registrar;
use photon_core::regions::{self, Regions, TABLE_BYTES};
use photon_sys::ForkGuard;
use photon_sys::backend::Context;

use super::network::Network;
use crate::config::Resolved;
use crate::endpoint_state::EndpointState;
use crate::job::{Job, Space};
use crate::progress_thread::Gated;
use crate::status::Status;
use crate::system::System;
use crate::watchdog::Watchdog;

/// What shared memory needs.
pub struct Neighbours<'a> {
    /// By endpoint.
    pub sockets: &'a [Arc<Sockets>],
    /// By rank.
    pub names: Arc<[Option<Name>]>,
}

/// A rank that lacks only the others' reports.
pub struct Assembly {
    // In this order, so that the thread lets go of the engines, and they of the backend.
    progress_thread: Gated,
    states: Vec<Arc<EndpointState>>,
    pub space: Space,
}

impl Assembly {
    /// The `directory` is to hold each rank's [`addresses`](Self::addresses).
    pub fn new(
        context: &Context,
        resolved: &Resolved,
        system: System,
        neighbours: Option<Neighbours<'_>>,
        mut network: Option<Network>,
        directory: &Directory,
    ) -> Result<Self> {
        let (&Context { rank, size, endpoints, job, .. }, system) = (context, Arc::new(system));
        let layout = Layout { ranks: size, endpoints, ledger_bytes: resolved.ledger_bytes };
        let arena = neighbours.as_ref().map(|_| Arena::new(layout.regions())).transpose()?;
        let table: Box<dyn Pages> = Box::new(match &arena {
            Some(arena) => arena.map(0, TABLE_BYTES)?,
            None => Mapping::private(TABLE_BYTES)?,
        });
        let identity = regions::identity(job, rank);
        // SAFETY: the pages are new, and of that size.
        let regions = Arc::new(unsafe { Regions::new(table, identity, endpoints, system.clone()) });
        let backend = network.as_ref().map(|network| network.backend.clone());
        let registrar = Registrar { backend, identity };

        let mut states = Vec::new();
        for index in 0..endpoints {
            let sockets = neighbours.as_ref().map(|it| it.sockets[index].clone());
            let shared = neighbours.as_ref().zip(arena.clone()).map(|(it, arena)| {
                ShmPort::new(rank, index, job, it.sockets[index].clone(), arena, it.names.clone())
            });
            let shared = shared.transpose()?.map(|port| Box::new(port) as Box<dyn SharedPort>);
            let network = network.as_mut().map(|network| NetworkSetup {
                port: network.ports.remove(0),
                capabilities: network.backend.capabilities(),
                device_atomics: false,
            });
            let (limits, fence, host) = (resolved.limits, system.fence, system.clone());
            let (hosts, registrar) = (Arc::default(), registrar.clone());
            let env = Env { rank, index, layout, hosts, limits, fence, host, registrar };
            let mut engine = Engine::new(Setup { env, regions: regions.clone(), shared, network })?;
            engine.start(&directory.view(move |addresses| {
                let all: Vec<&[u8]> = postcard::from_bytes(addresses).ok()?;
                all.get(index).map(|address| address.to_vec())
            }))?;
            let state = EndpointState::new(engine, sockets, &system)?;
            state.set_time_limit(resolved.time_limit);
            states.push(Arc::new(state));
        }
        let space = Space {
            regions,
            registrar,
            arena,
            system,
            datagrams: None,
            process: ForkGuard::this_process(),
        };
        let backend = space.backend_name().into();
        let status = Status { rank, size, backend, ..Status::default() };
        let watchdog = Watchdog::new(status, context.timeout, &states, &space.system)?;
        Ok(Self { progress_thread: Gated::start(&states, &space.system, watchdog)?, states, space })
    }

    /// Every endpoint's address in one block, which is empty without a network.
    pub fn addresses(&self) -> Vec<u8> {
        let address = |state: &Arc<EndpointState>| state.lock.lock_unbiased().engine.address();
        let all: Vec<_> = self.states.iter().map(address).collect();
        let block = self.space.registrar.backend.as_ref().map(|_| postcard::to_allocvec(&all));
        block.and_then(Result::ok).unwrap_or_default()
    }

    /// Gives the engines what the ranks have settled, and lets the progress thread go.
    pub fn run(
        self,
        resolved: Resolved,
        bootstrap: Box<dyn Bootstrap>,
        hosts: Arc<[u32]>,
        terms: Option<Terms>,
    ) -> Job {
        let Self { progress_thread, states, mut space } = self;
        space.datagrams = terms.map(|terms| terms.datagrams);
        for state in &states {
            state.lock.lock_unbiased().engine.settle(hosts.clone(), terms);
        }
        Job::new(resolved, bootstrap, space, states, progress_thread.release())
    }
}
