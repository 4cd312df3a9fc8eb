//! One port's communication domain: a NIC handle, its two queues, and every call that uses them.

use std::ptr::null_mut;
use std::sync::Arc;

use parking_lot::ReentrantMutex;
use photon_core::backend::Access;
use photon_core::{Error, Result, error};
use photon_sys::ForkGuard;
use photon_sys::settings::{lock_limit_text, size_text};
use rustix::process::{Resource, getrlimit};

use crate::identity::Identity;
use crate::sys::{self, Code, Descriptor, Entry, Library, Mem};

pub struct Domain {
    pub library: Arc<Library>,
    /// The NIC's address.
    pub address: u32,
    pub instance: u32,
    /// The process that made it. A forked child leaves all its handles alone.
    process: ForkGuard,
    cdm: sys::Cdm,
    nic: sys::Nic,
    source: sys::Cq,
    destination: sys::Cq,
    /// A NIC handle serves one thread at a time. The lock is reentrant because an allocator's
    /// hook may register memory while the library allocates.
    lock: ReentrantMutex<()>,
}

// SAFETY: uGNI's handles belong to no thread, and `lock` is held wherever they are used.
unsafe impl Send for Domain {}
// SAFETY: as above.
unsafe impl Sync for Domain {}

/// What a completion queue holds.
pub enum Polled<T> {
    Empty,
    Event(T),
    /// The queue overran or failed, so events are missing.
    Broken(Code),
}

impl Domain {
    /// `entries` are the sizes of the source queue and of the destination queue.
    pub fn new(
        library: Arc<Library>,
        Identity { device, ptag, cookie }: Identity,
        instance: u32,
        entries: [u32; 2],
    ) -> Result<Self> {
        let mut this = Self {
            library,
            address: 0,
            instance,
            process: ForkGuard::this_process(),
            cdm: null_mut(),
            nic: null_mut(),
            source: null_mut(),
            destination: null_mut(),
            lock: ReentrantMutex::new(()),
        };
        // A forked child gets its own copy of registered pages, a network error does not kill the
        // process, and FMA descriptors are shared so that many endpoints fit on a node.
        let modes =
            sys::CDM_MODE_FORK_FULLCOPY | sys::CDM_MODE_ERR_NO_KILL | sys::CDM_MODE_FMA_SHARED;
        let (library, none) = (&this.library, null_mut());
        // SAFETY: each handle comes from the call before, and the pointers are valid.
        unsafe {
            (library.cdm_create)(instance, ptag, cookie, modes, &mut this.cdm)
                .or_cannot("create a uGNI domain")?;
            (library.cdm_attach)(this.cdm, device, &mut this.address, &mut this.nic).or_cannot(
                format_args!(
                    "attach to uGNI device {device} with tag {ptag} as instance {instance:#x} \
                     (the launcher's PMI_GNI_* credentials must be valid, and the instance unused)"
                ),
            )?;
            for (queue, size) in [&mut this.source, &mut this.destination].into_iter().zip(entries)
            {
                (library.cq_create)(this.nic, size, 0, sys::CQ_NOBLOCK, none, none, queue)
                    .or_cannot(format_args!("create a uGNI queue of {size} entries"))?;
            }
        }
        Ok(this)
    }

    fn is_inherited(&self) -> bool {
        self.process.is_inherited()
    }

    /// The data of the next remote event.
    pub fn remote_event(&self) -> Polled<u32> {
        let (_held, mut entry) = (self.lock.lock(), 0);
        // SAFETY: the queue lives, and only an entry that it produced is decoded.
        unsafe {
            match (self.library.cq_get_event)(self.destination, &mut entry) {
                Code::SUCCESS => Polled::Event((self.library.remote_event_data)(entry) as u32),
                // A failed transfer is its sender's to report or repeat.
                Code::NOT_DONE | Code::TRANSACTION_ERROR => Polled::Empty,
                code => Polled::Broken(code),
            }
        }
    }

    /// The `post_id` of the next transfer that ended, with its entry if it failed.
    pub fn completion(&self) -> Polled<(u64, Option<Entry>)> {
        let (_held, mut entry, mut posted) = (self.lock.lock(), 0, null_mut());
        // SAFETY: the queue lives, and a descriptor stays in place until it is handed back here.
        unsafe {
            let found = match (self.library.cq_get_event)(self.source, &mut entry) {
                Code::NOT_DONE => return Polled::Empty,
                code @ (Code::SUCCESS | Code::TRANSACTION_ERROR) => code,
                code => return Polled::Broken(code),
            };
            let code = (self.library.get_completed)(self.source, entry, &mut posted);
            let failed = found != Code::SUCCESS || code != Code::SUCCESS;
            let ended =
                |posted: &Descriptor| Polled::Event((posted.post_id, failed.then_some(entry)));
            posted.as_ref().map_or(Polled::Broken(code), ended)
        }
    }
}

impl Drop for Domain {
    fn drop(&mut self) {
        if self.is_inherited() {
            return;
        }
        // SAFETY: endpoints and registrations hold the domain, so none is left.
        unsafe {
            for queue in [self.source, self.destination].into_iter().filter(|q| !q.is_null()) {
                let _ = (self.library.cq_destroy)(queue);
            }
            if !self.cdm.is_null() {
                let _ = (self.library.cdm_destroy)(self.cdm);
            }
        }
    }
}

/// Memory that is registered with one domain.
pub struct Pinned {
    domain: Arc<Domain>,
    pub handle: Mem,
}

impl Pinned {
    /// # Safety
    /// The memory stays mapped until the value is dropped.
    pub unsafe fn new(
        domain: &Arc<Domain>,
        start: u64,
        len: usize,
        access: Access,
    ) -> Result<Self> {
        let is_written = matches!(access, Access::Remote | Access::Rings);
        let queue = if is_written { domain.destination } else { null_mut() };
        let flags =
            if access == Access::ReadOnly { sys::MEM_READ_ONLY } else { sys::MEM_READWRITE };
        let (held, mut handle) = (domain.lock.lock(), [0; 2]);
        let register = domain.library.mem_register;
        // SAFETY: the handles live, and the caller vouches for the memory.
        let code =
            unsafe { register(domain.nic, start, len as u64, queue, flags, !0, &mut handle) };
        drop(held);
        match code {
            Code::SUCCESS => Ok(Self { domain: domain.clone(), handle }),
            code => Err(not_registered(len, code)),
        }
    }
}

/// uGNI does not say whether the NIC or the process is at its limit.
fn not_registered(len: usize, code: Code) -> Error {
    let start = format!("cannot register {} on uGNI: {code}", size_text(len as u64));
    if !matches!(code, Code::ERROR_RESOURCE | Code::ERROR_NOMEM) {
        return error!(Transport, "{start}");
    }
    let limit = getrlimit(Resource::Memlock).current.map(lock_limit_text);
    let limit = limit.map(|text| format!("; {text}")).unwrap_or_default();
    error!(Exhausted, "{start}{limit}. Fewer regions, or huge pages, need less of the NIC")
}

impl Drop for Pinned {
    fn drop(&mut self) {
        if self.domain.is_inherited() {
            return;
        }
        let _held = self.domain.lock.lock();
        // SAFETY: the handle came from this NIC handle, and is released once.
        let _ = unsafe { (self.domain.library.mem_deregister)(self.domain.nic, &mut self.handle) };
    }
}

/// A uGNI endpoint that is bound to one peer.
pub struct Channel {
    domain: Arc<Domain>,
    ep: sys::Ep,
}

// SAFETY: the handle belongs to no thread, and is used under the domain's lock.
unsafe impl Send for Channel {}

impl Channel {
    pub fn new(domain: &Arc<Domain>, peer: usize, address: u32, instance: u32) -> Result<Self> {
        let (_held, mut ep) = (domain.lock.lock(), null_mut());
        // SAFETY: the handles live, and the pointer is valid.
        unsafe { (domain.library.ep_create)(domain.nic, domain.source, &mut ep) }
            .or_cannot(format_args!("create a uGNI endpoint for rank {peer}"))?;
        let this = Self { domain: domain.clone(), ep };
        // SAFETY: the endpoint was just made.
        unsafe { (domain.library.ep_bind)(ep, address, instance) }
            .or_cannot(format_args!("bind a uGNI endpoint to rank {peer}"))?;
        Ok(this)
    }

    /// Posts to the engine that the descriptor's type names.
    ///
    /// # Safety
    /// After success, the descriptor and the local memory stay in place and untouched until
    /// [`Domain::completion`] reports them.
    pub unsafe fn post(&self, descriptor: *mut Descriptor, immediate: Option<u32>) -> Code {
        let (_held, library) = (self.domain.lock.lock(), &self.domain.library);
        // SAFETY: the endpoint lives, and the caller vouches for the descriptor.
        unsafe {
            // Event data is the endpoint's state, which a post copies.
            let set = immediate.map(|data| (library.ep_set_event_data)(self.ep, 0, data));
            if let Some(code) = set.filter(|&code| code != Code::SUCCESS) {
                return code;
            }
            if matches!((*descriptor).r#type, sys::POST_RDMA_PUT | sys::POST_RDMA_GET) {
                (*descriptor).src_cq_hndl = self.domain.source as usize;
                (library.post_rdma)(self.ep, descriptor)
            } else {
                (library.post_fma)(self.ep, descriptor)
            }
        }
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        let _held = self.domain.lock.lock();
        // SAFETY: the endpoint lives, and is destroyed once.
        unsafe {
            let _ = (self.domain.library.ep_unbind)(self.ep);
            let _ = (self.domain.library.ep_destroy)(self.ep);
        }
    }
}
