//! The second round: what all ranks' reports come to.

use std::sync::Arc;

use photon_core::backend::{Atomics, Directory};
use photon_core::engine::Terms;
use photon_core::{Result, error};

use super::assembly::Assembly;
use super::{Own, network};
use crate::handshake::{Agreement, Offer, Report};

pub struct Outcome {
    /// As [`Env::hosts`](photon_core::engine::Env::hosts).
    pub hosts: Arc<[u32]>,
    /// If the job has a network.
    pub terms: Option<Terms>,
    /// The addresses that were in the reports.
    pub directory: Directory,
}

impl Outcome {
    pub fn read(
        own: &Own,
        assembly: &Assembly,
        reports: impl Iterator<Item = Result<Report>>,
    ) -> Result<Self> {
        let (mut hosts, mut addresses) = (Vec::new(), Vec::<Box<[u8]>>::new());
        let (mut agreement, mut least) = (Agreement::default(), None::<Offer>);
        for (rank, report) in reports.enumerate() {
            let Report { mut offer, host, addresses: theirs } = report?;
            hosts.push(host);
            addresses.extend((!theirs.is_empty()).then(|| theirs.into()));
            let agreed = offer.as_mut().map(|offer| std::mem::take(&mut offer.agreed));
            agreement.add(rank, agreed.unwrap_or_default());
            least = least.into_iter().chain(offer).reduce(Offer::least);
        }
        if let Some(apart) = hosts.iter().position(|&host| host != hosts[0])
            && own.shares
            && own.resolved.backend == "shm"
        {
            return Err(error!(
                Unavailable,
                "PHOTON_BACKEND is shm, but ranks 0 and {apart} cannot share memory: they differ in \
                 host, network namespace or user. Use auto"
            ));
        }
        let backend = assembly.space.registrar.backend.as_deref();
        agreement.check(backend.into_iter().flat_map(network::agreed).map(|(what, _)| what))?;
        let terms = least.map(|Offer { capabilities, datagrams, .. }| Terms {
            capabilities,
            // One actor for the job: atomics on shared memory are a CPU's, which a device must match.
            device_atomics: match capabilities.atomics {
                Atomics::None => false,
                Atomics::Device => !own.shares,
                Atomics::Coherent => true,
            },
            datagrams,
        });
        let hosts = if own.shares { hosts.into() } else { Arc::default() };
        Ok(Self { hosts, terms, directory: addresses.into_iter().collect() })
    }
}
