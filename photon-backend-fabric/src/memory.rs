//! Registers memory with one port's domain, in whichever mode the provider wants.

use std::ffi::c_int;
use std::hash::{BuildHasher, RandomState};
use std::ptr::{NonNull, null_mut};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use photon_core::backend::{Access, DeviceKey, RemotePlace};
use photon_core::{Error, error};
use photon_sys::settings::lock_limit_text;
use rustix::process::{Resource, getrlimit};

use crate::choice::Choice;
use crate::datagrams::Datagrams;
use crate::ffi::*;
use crate::library::Info;
use crate::object::{Domain, Object, call};

/// How one domain registers memory.
pub struct Registrar {
    domain: Arc<Domain>,
    /// The endpoint to bind to, under `FI_MR_ENDPOINT`.
    endpoint: Option<Arc<Datagrams>>,
    mode: c_int,
    key_mask: u64,
    /// The keys below the first are fast, and so many of them are spent.
    fast_keys: (u64, AtomicU64),
    flags: u64,
    software: bool,
}

/// Memory that one domain knows. Make and drop it under the domain's lock.
#[derive(Clone)]
pub struct Enrolment {
    region: Arc<OnceLock<Object<fid_mr>>>,
    _endpoint: Option<Arc<Datagrams>>,
    _domain: Arc<Domain>,
    pub local: DeviceKey,
    pub remote: RemotePlace,
}

impl Registrar {
    pub fn new(
        choice: &Choice,
        info: &Info,
        domain: &Arc<Domain>,
        endpoint: Option<&Arc<Datagrams>>,
    ) -> Self {
        let attributes = info.attributes().3;
        Self {
            domain: domain.clone(),
            endpoint: endpoint.filter(|_| attributes.mr_mode & FI_MR_ENDPOINT != 0).cloned(),
            mode: attributes.mr_mode,
            key_mask: match attributes.mr_key_size {
                bytes @ 1..8 => (1 << (8 * bytes)) - 1,
                _ => u64::MAX >> 1,
            },
            fast_keys: (choice.provider.fast_keys(), AtomicU64::new(0)),
            flags: choice.provider.registration_flags(),
            software: choice.provider.is_software(),
        }
    }

    /// Whether keys are ours to choose and nothing is pinned, so that [`plan`](Self::plan) knows
    /// the outcome without asking the provider.
    pub fn is_predictable(&self) -> bool {
        self.software && self.mode & (FI_MR_LOCAL | FI_MR_PROV_KEY | FI_MR_ENDPOINT) == 0
    }

    /// An enrolment that the provider has yet to hear of.
    pub fn plan(&self, start: NonNull<u8>) -> Enrolment {
        // Where the key is ours to choose it is random, so that no stranger can guess it and a
        // released one does not come back.
        let key = (RandomState::new().hash_one(start) & self.key_mask).max(self.fast_keys.0);
        let virtual_addresses = self.mode & FI_MR_VIRT_ADDR != 0;
        let address = if virtual_addresses { start.addr().get() as u64 } else { 0 };
        Enrolment {
            region: Arc::default(),
            _endpoint: self.endpoint.clone(),
            _domain: self.domain.clone(),
            local: DeviceKey::default(),
            remote: RemotePlace { address, key: [key, 0] },
        }
    }

    /// Tells the provider of `plan`, and returns it with the provider's own keys.
    ///
    /// # Safety
    /// The memory stays as `access` needs it until the plan and its copies are dropped.
    pub unsafe fn carry_out(
        &self,
        mut plan: Enrolment,
        start: NonNull<u8>,
        len: usize,
        access: Access,
    ) -> Result<Enrolment, c_int> {
        let rights = match access {
            Access::Local => FI_READ | FI_WRITE,
            Access::Remote | Access::Rings => FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE,
            // `FI_WRITE` is the right to be a write's source.
            Access::ReadOnly => FI_WRITE | FI_REMOTE_READ,
        };
        let (domain, start) = (&self.domain.domain, start.as_ptr().cast());
        let (key, flags) = (plan.remote.key[0], self.flags);
        // SAFETY: the caller vouches for the memory, and the call stores a new object.
        let region = unsafe {
            Object::open(|out| {
                call!(domain, mr.reg(start, len, rights, 0, key, flags, out, null_mut()))
            })
        }?;
        if let Some(datagrams) = &self.endpoint {
            region.bind(&datagrams.endpoint, 0)?;
            region.enable()?;
        }
        let region = plan.region.get_or_init(|| region).raw();
        // SAFETY: the region is open, and enabled if it has to be, so its key is final.
        let (descriptor, key) = unsafe { ((*region).mem_desc, (*region).key) };
        plan.local = [descriptor.expose_provenance() as u64, 0];
        plan.remote.key = [key, 0];
        Ok(plan)
    }

    /// # Safety
    /// The memory stays as `access` needs it until the result is dropped.
    pub unsafe fn register(
        &self,
        start: NonNull<u8>,
        len: usize,
        access: Access,
    ) -> Result<Enrolment, c_int> {
        // A key that came back would revive stale ones, so only the few rings get fast ones, each once.
        let (fast, spent) = &self.fast_keys;
        let key = (access == Access::Rings).then(|| spent.fetch_add(1, Relaxed));
        if let Some(key) = key.filter(|key| key < fast) {
            let mut plan = self.plan(start);
            plan.remote.key[0] = key;
            // SAFETY: as the caller promises. The card has fewer of these than of others.
            if let Ok(enrolment) = unsafe { self.carry_out(plan, start, len, access) } {
                return Ok(enrolment);
            }
        }
        // SAFETY: as the caller promises.
        let attempt = |_| unsafe { self.carry_out(self.plan(start), start, len, access) };
        let is_taken = |result: &Result<_, _>| matches!(result, Err(FI_ENOKEY));
        (0..16).map(attempt).find(|result| !is_taken(result)).unwrap_or(Err(FI_ENOKEY))
    }
}

/// The error for a failure to `act` on the chosen device, which may be for want of pinned memory.
#[cold]
pub fn pinning_failure(choice: &Choice, act: &str, code: c_int) -> Error {
    let pins = !choice.provider.is_software();
    let limit = getrlimit(Resource::Memlock).current.filter(|_| pins);
    let what = format!("{act} on {} {}", choice.provider.name, choice.place());
    match limit {
        Some(limit) if [libc::ENOMEM, libc::EPERM, libc::EAGAIN].contains(&code) => {
            error!(Exhausted, "cannot {what}: {}", lock_limit_text(limit))
        }
        _ => choice.library.failure(&what, code),
    }
}
