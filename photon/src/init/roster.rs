//! The first round: what a rank says of itself, and what it keeps of the others' words.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use photon_backend_shm::{Name, Scout};
use photon_core::Result;
use photon_sys::cards;
use photon_sys::{cgroup, os_error};
use rustix::thread::{CpuSet, sched_getaffinity};

use super::Own;
use crate::config::Resolved;
use crate::handshake::{Agreement, Hello};
use crate::timeline::time_of_day;

fn random() -> Result<u64> {
    let mut bytes = [0; 8];
    let flags = rustix::rand::GetRandomFlags::empty();
    rustix::io::retry_on_intr(|| rustix::rand::getrandom(&mut bytes, flags))
        .map_err(|errno| os_error("get random bytes", errno))?;
    Ok(u64::from_ne_bytes(bytes))
}

pub fn hello(resolved: &Resolved, cards: cards::Offer, fetches: bool) -> Result<Hello> {
    // Without /proc every rank seems to share the kernel, and the sockets alone decide.
    let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    let users = rustix::fs::stat("/proc/self/ns/user").map_or(0, |namespace| namespace.st_ino);
    let mut cpus = Vec::new();
    if let Ok(allowed) = sched_getaffinity(None) {
        for cpu in (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu)) {
            cpus.resize(cpu / 8 + 1, 0);
            cpus[cpu / 8] |= 1 << (cpu % 8);
        }
    }
    Ok(Hello {
        agreed: resolved.agreed().map(|(_, value)| value).into(),
        fetches,
        asymmetric: photon_sys::register_fences(),
        proxy: false,
        cards,
        kernel: u128::from_str_radix(&boot.trim().replace('-', ""), 16).unwrap_or(0),
        user: (rustix::process::geteuid().as_raw(), users),
        quotas: cgroup::cpu_quotas(),
        cpus,
        time: time_of_day(),
        name: random()?,
        random: random()?,
    })
}

/// The job as one rank needs to know it. Of other hosts' ranks it keeps only what differs.
pub struct Roster {
    pub rank: usize,
    /// The job's number.
    pub job: u64,
    /// Rank 0's time of day.
    pub time: u64,
    /// Whether all ranks can fetch addresses from the launcher.
    pub all_fetch: bool,
    /// Whether any asks for a proxy.
    pub has_proxy: bool,
    pub cards: BTreeSet<cards::Offer>,
    /// The ranks of this kernel, in order.
    pub local: Vec<(usize, Hello)>,
}

impl Roster {
    pub fn read(
        rank: usize,
        own: &Own,
        hellos: impl Iterator<Item = Result<Hello>>,
    ) -> Result<Self> {
        let (cards, local, mut agreement) = Default::default();
        let mut roster =
            Self { rank, job: 0, time: 0, all_fetch: true, has_proxy: false, cards, local };
        for (other, hello) in hellos.enumerate() {
            let mut hello = hello?;
            if other == 0 {
                (roster.job, roster.time) = (hello.random, hello.time);
            }
            Agreement::add(&mut agreement, other, std::mem::take(&mut hello.agreed));
            roster.all_fetch &= hello.fetches;
            roster.has_proxy |= hello.proxy;
            roster.cards.insert(std::mem::take(&mut hello.cards));
            if hello.kernel == own.hello.kernel {
                roster.local.push((other, hello));
            }
        }
        agreement.check(own.resolved.agreed().map(|(name, _)| name)).map(|()| roster)
    }

    /// By rank, the name of each that can be given memory: it shares this one's kernel, network namespace and
    /// user. Host names say none of that.
    pub fn neighbours(&self, own: &Hello, size: usize) -> Result<Arc<[Option<Name>]>> {
        let (scout, mut names) = (Scout::new()?, vec![None; size]);
        // A user has other numbers in other namespaces, so only a connection tells. One for each will do.
        let mut is_same_user = BTreeMap::from([(own.user, true)]);
        for (rank, hello) in self.local.iter().filter(|(_, hello)| scout.finds(Name(hello.name))) {
            let name = Name(hello.name);
            let known = is_same_user.get(&hello.user).copied();
            let is_same = known.map_or_else(|| name.is_reachable(), Ok)?;
            is_same_user.insert(hello.user, is_same);
            names[*rank] = is_same.then_some(name);
        }
        names[self.rank] = Some(Name(own.name));
        Ok(names.into())
    }

    /// Whether this kernel's ranks outnumber the CPUs in any of their masks, if one is known, or a cgroup's quota.
    /// A proxy needs a CPU too.
    pub fn is_oversubscribed(&self, own: &Hello) -> bool {
        let mut union = Vec::new();
        for (_, Hello { cpus, .. }) in &self.local {
            union.resize(union.len().max(cpus.len()), 0u8);
            union.iter_mut().zip(cpus).for_each(|(all, byte)| *all |= byte);
        }
        let cpus: usize = union.iter().map(|byte| byte.count_ones() as usize).sum();
        let quotas = self.local.iter().map(|(_, hello)| &hello.quotas[..]);
        let proxies = usize::from(self.local.iter().any(|(_, hello)| hello.proxy));
        (1..self.local.len() + proxies).contains(&cpus)
            || cgroup::exceeds_quota(&own.quotas, quotas)
    }
}
