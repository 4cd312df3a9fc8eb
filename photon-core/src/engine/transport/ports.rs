//! An endpoint's ports.

use super::net::{Net, NetworkSetup};
use super::pool::{Lease, Pool};
use super::shm::map_doorbell;
use crate::backend::datagram::{DatagramPort, DatagramSupport};
use crate::doorbell::Doorbell;
use crate::engine::env::Env;
use crate::host::{Host, LinkEvent, Pages, SharedPort};
use crate::{Result, Route};

type ShmPort = Option<Box<dyn SharedPort>>;

pub struct Transport {
    // First, so that the device lets go before anything else is freed.
    pub(super) net: Option<Net>,
    pub(super) shm: ShmPort,
    /// It outlives the port, since an idle snapshot may still be reading it.
    doorbell: Option<(Doorbell, Box<dyn Pages>)>,
    pub(super) env: Env,
    pool: Pool,
    /// How many neighbours have been met.
    pub(super) neighbours: usize,
}

impl Transport {
    pub fn new(env: &Env, shm: ShmPort, net: Option<NetworkSetup>) -> Result<Self> {
        let doorbell = shm.as_deref().map(|port| map_doorbell(port, env, env.rank)).transpose()?;
        let net = net.map(|setup| Net::new(setup, env)).transpose()?;
        Ok(Self { net, shm, doorbell, env: env.clone(), pool: Pool::default(), neighbours: 0 })
    }

    pub fn route(&self, rank: usize) -> Route {
        let shares = self.shm.as_ref().is_some_and(|port| port.reaches(rank));
        if shares { Route::SharedMemory } else { Route::Network }
    }

    pub fn host(&self) -> &dyn Host {
        &*self.env.host
    }

    pub fn net(&self) -> Option<&Net> {
        self.net.as_ref()
    }

    pub fn net_mut(&mut self) -> Option<&mut Net> {
        self.net.as_mut()
    }

    pub fn shared_port(&mut self) -> Option<&mut (dyn SharedPort + 'static)> {
        self.shm.as_deref_mut()
    }

    /// What all devices of the job offer.
    pub fn datagrams(&self) -> DatagramSupport {
        self.net.as_ref().map(Net::datagrams).unwrap_or_default()
    }

    pub fn datagram_port(&mut self) -> Option<&mut dyn DatagramPort> {
        self.net.as_mut()?.port_mut().datagrams()
    }

    pub fn has_fragile_keys(&self) -> bool {
        self.net().is_some_and(|net| net.can().fragile_keys)
    }

    /// This endpoint's own doorbell, if it has neighbours.
    pub fn doorbell(&self) -> Option<Doorbell> {
        self.doorbell.as_ref().map(|(doorbell, _)| *doorbell)
    }

    pub fn is_rung(&self) -> bool {
        self.doorbell().is_some_and(|doorbell| doorbell.is_rung())
    }

    /// Room for the copy of a message to `peer`.
    pub fn lease(&mut self, peer: usize, len: usize) -> Result<Lease> {
        let (shm, host) = (self.shm.as_ref().filter(|port| port.reaches(peer)), &self.env.host);
        self.pool.lease((peer, shm.is_some()), len, |len| match shm {
            Some(port) => port.allocate(len).map(|(pages, offset)| (pages, Some(offset))),
            None => host.allocate(len).map(|pages| (pages, None)),
        })
    }

    /// As [`Pool::trim`].
    pub fn trim(&mut self) -> bool {
        self.pool.trim()
    }

    /// Has a neighbour's library look at its rings, even if its program is away. On a network it does so anyway.
    pub fn wake_progress_thread(&mut self, rank: usize) {
        let port = self.shm.iter_mut().filter(|port| port.reaches(rank));
        port.for_each(|port| port.wake_progress_thread(rank));
    }

    /// Accepts neighbours and notices their departures. Returns true if it is due again soon.
    pub fn meet_neighbours(&mut self, events: &mut Vec<LinkEvent>) -> bool {
        self.shm.as_mut().is_some_and(|port| port.slow_progress(events))
    }

    /// Lets posted writes leave, and has the device let go of all memory.
    pub fn close_net(&mut self) {
        self.net = None;
    }

    pub fn close_shm(&mut self) {
        self.shm = None;
    }
}
