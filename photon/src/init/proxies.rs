//! Opening the network in a job where some rank asks for a proxy. It takes two more rounds: one to find
//! who serves whom, and one for the routes.

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;

use photon_backend_rails::RAILS;
use photon_bootstrap::Bootstrap;
use photon_core::backend::{Backend, Port};
use photon_core::{Result, error};
use photon_proxy::{
    Address, Choice, Client, Description, Device, Entry, Hosting, Network as _, Reach, Routes,
    Server, Stack, Standing, describe, elect,
};
use photon_sys::backend::Context;
use rustix::fs::{Access, access};
use serde::{Deserialize, Serialize};

use super::network::Network;
use crate::backends::NETWORKS;
use crate::handshake::round;
use crate::proxy::{FOLDER, Lender, PROXY, Proxy, folder};

/// A rank's first message.
#[derive(Serialize, Deserialize)]
struct Stance {
    /// Its own cards, or those of its `photon proxy`.
    cards: Description,
    /// Unless it has one of those.
    standing: Option<Standing>,
}

/// Opens this rank's network for this value of `PHOTON_BACKEND`, and starts to serve its clients. Every rank
/// calls it, with no context if the job needs no network.
pub fn open(
    bootstrap: &mut dyn Bootstrap,
    context: Result<Option<&Context>>,
    backend: &str,
) -> Result<Option<(Network, Option<Hosting>)>> {
    let own = context.clone().and_then(|it| it.map(|it| stance(it, backend)).transpose());
    let stances = round(bootstrap, own)?.collect::<Result<Option<Vec<_>>>>()?;
    let (Some(stances), Some(context)) = (stances, context?) else { return Ok(None) };
    let joined = Plan::new(context, backend, stances).carry_out();
    let entry = joined.as_ref().map(|(opened, _)| opened.entry()).map_err(Clone::clone);
    let entries = round(bootstrap, entry)?.collect::<Result<_>>()?;
    let (routes, (opened, hosting)) =
        (Routes::new(entries, context.endpoints, context.timeout)?, joined?);
    Ok(Some((opened.start(routes)?, hosting)))
}

fn stance(Context { settings, timeout, .. }: &Context, backend: &str) -> Result<Stance> {
    let asks = match Proxy::of(settings)? {
        Some(Proxy::Process(address)) => {
            return Ok(Stance { cards: describe(&address, backend, *timeout)?, standing: None });
        }
        asked => asked.is_some(),
    };
    let (stack, offer) = (Stack::own(), Lender(settings.clone()).offer(backend));
    let folder = Some(folder(settings)).filter(|it| access(it, Access::WRITE_OK).is_ok());
    let folder = folder.and_then(|it| it.metadata().ok()).map(|it| [it.dev(), it.ino()]);
    let standing = Some(Standing { stack, folder, reach: Reach::of(&offer), asks });
    Ok(Stance { cards: Description { stack, offer }, standing })
}

/// What all ranks' stances come to.
struct Plan {
    /// Its `one_host` says whether the devices are all in one network stack, wherever their clients are.
    context: Context,
    choice: Choice,
    stances: Vec<Stance>,
    /// By rank: the rank whose device it uses, unless that is a `photon proxy`'s.
    servers: BTreeMap<usize, usize>,
}

impl Plan {
    fn new(context: &Context, backend: &str, stances: Vec<Stance>) -> Self {
        let ranks = || stances.iter().enumerate();
        let servers = elect(ranks().filter_map(|(rank, it)| Some((rank, it.standing?))));
        let holders = ranks().filter(|(rank, _)| servers.get(rank).is_none_or(|it| it == rank));
        let cards: Vec<_> = holders.map(|(_, it)| &it.cards).collect();
        let one_host = cards.iter().all(|it| it.stack == cards[0].stack);
        let offers = cards.iter().map(|it| it.offer.clone()).collect();
        let rails = context.settings.text(&RAILS).unwrap_or_default().to_owned();
        let (context, backend) = (Context { one_host, ..context.clone() }, backend.to_owned());
        Self { context, choice: Choice { backend, rails, offers }, stances, servers }
    }

    fn carry_out(self) -> Result<(Opened, Option<Hosting>)> {
        let Context { rank, one_host, ref settings, .. } = self.context;
        let is_stranded = |&(&rank, &server): &(&usize, &usize)| {
            let standing = self.stances[rank].standing.filter(|_| rank == server && !one_host);
            standing.is_some_and(|it| it.asks && it.reach == Reach::Loopback)
        };
        if let Some((&rank, _)) = self.servers.iter().find(is_stranded) {
            return Err(error!(
                Unavailable,
                "rank {rank} has no network and {} is yes, but no rank that has one shares its network \
                 namespace or its {}. Name a folder there that both can write",
                PROXY.name,
                FOLDER.name
            )
            .with_peer(rank));
        }
        let (address, neighbour) = match (Proxy::of(settings)?, self.servers.get(&rank)) {
            (Some(Proxy::Process(address)), _) => (address, None),
            (_, Some(&server)) if server != rank => (self.door(server, rank), Some(server)),
            _ => return self.open_own(),
        };
        let names = NETWORKS.iter().map(|network| network.name);
        let client = Client::join((&address, neighbour), &self.context, self.choice, names)?;
        let ports = (0..self.context.endpoints).map(|index| client.open_port(index));
        Ok((Opened::Lent(ports.collect::<Result<_>>()?, client), None))
    }

    /// Where `server` listens for `client`, as this rank names it.
    fn door(&self, server: usize, client: usize) -> Address {
        let name = format!("photon-{:016x}-proxy{server}", self.context.job);
        match self.stances[server].cards.stack == self.stances[client].cards.stack {
            true => Address::Abstract(name),
            false => Address::Path(folder(&self.context.settings).join(name)),
        }
    }

    fn open_own(&self) -> Result<(Opened, Option<Hosting>)> {
        let Context { rank, endpoints, timeout, ref settings, .. } = self.context;
        let lender = Arc::new(Lender(settings.clone()));
        let clients =
            self.servers.iter().filter(|&(&client, &server)| server == rank && client != rank);
        let mut doors: Vec<_> = clients.map(|(&client, _)| self.door(rank, client)).collect();
        let clients = doors.len();
        doors.sort_by_key(|door| matches!(door, Address::Path(_)));
        doors.dedup();
        let host = || Hosting::start(Server::new(lender.clone()), &doors, clients, timeout);
        let hosting = (clients > 0).then(host).transpose()?;
        let backend: Arc<dyn Backend> = lender.open(&self.context, &self.choice)?.into();
        let ports = (0..endpoints).map(|index| backend.open_port(index)).collect::<Result<_>>()?;
        Ok((Opened::Own(Device::new(&backend, ports, rank)?, backend), hosting))
    }
}

/// A rank's network before it knows the routes.
enum Opened {
    Own(Device, Arc<dyn Backend>),
    Lent(Vec<Box<dyn Port>>, Client),
}

impl Opened {
    fn entry(&self) -> Entry {
        match self {
            Self::Own(device, _) => device.entry(),
            Self::Lent(_, client) => client.entry(),
        }
    }

    fn start(self, routes: Routes) -> Result<Network> {
        Ok(match self {
            Self::Own(device, backend) => Network { ports: device.start(routes)?, backend },
            Self::Lent(ports, mut client) => {
                client.start(&routes)?;
                Network { ports, backend: Arc::new(client) }
            }
        })
    }
}
