//! Devices, their ports and events, and registered memory.

use std::ffi::CStr;
use std::io;
use std::os::fd::BorrowedFd;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use ibverbs_sys::*;
use photon_core::backend::{Access, DeviceKey, Registration, RemotePlace};

use super::{Owned, check};
use crate::choice::{Gid, Protocol};
use crate::names::{Subject, subject};

/// An open device.
pub(crate) struct Context {
    pub(super) raw: Owned<ibv_context>,
    pub name: String,
    /// Its folder in sysfs.
    pub folder: PathBuf,
    /// Whether it speaks InfiniBand's transport, as RoCE does and iWARP does not.
    pub infiniband_transport: bool,
    pub limits: ibv_device_attr,
}

/// What a device says of one port.
pub(crate) type PortFacts = ibv_port_attr;

/// An asynchronous event.
pub(crate) struct AsyncEvent {
    pub code: u32,
    /// The port that it is about.
    pub port: Option<i32>,
    /// The peer of the reliable queue pair that it is about.
    pub peer: Option<usize>,
}

impl Context {
    /// Opens the devices whose names are `wanted`, or all if there is none. It names those that would not open.
    pub fn open_all(
        wanted: impl Fn(&str) -> bool,
    ) -> io::Result<Vec<Result<Self, (String, io::Error)>>> {
        let mut count = 0;
        // SAFETY: the list has `count` devices, and those that are open outlive it.
        unsafe {
            // Older kernels would give pinned pages to a forked child and copies to the parent.
            if ibv_is_fork_initialized() == IBV_FORK_DISABLED
                && let Err(error) = check(ibv_fork_init())
            {
                tracing::warn!("this process cannot fork safely: {error}. Set RDMAV_FORK_SAFE=1");
            }
            let list = ibv_get_device_list(&mut count);
            if list.is_null() {
                return Err(io::Error::last_os_error());
            }
            let all = (0..count as usize).map(|n| *list.add(n));
            let is_wanted = |device| wanted(&photon_sys::c_text(ibv_get_device_name(device)));
            let any = all.clone().any(is_wanted);
            let devices = all.filter(|&device| !any || is_wanted(device));
            let devices = devices.map(|device| Self::open(device)).collect();
            ibv_free_device_list(list);
            Ok(devices)
        }
    }

    /// # Safety
    /// `device` is in a list that has not been freed.
    unsafe fn open(device: *mut ibv_device) -> Result<Self, (String, io::Error)> {
        // SAFETY: the device is live, and its names are C strings.
        unsafe {
            let text = |chars: &[libc::c_char]| {
                CStr::from_ptr(chars.as_ptr()).to_string_lossy().into_owned()
            };
            let (name, folder) = (text(&(*device).name), text(&(*device).ibdev_path).into());
            let mut limits = ibv_device_attr::default();
            let opened = Owned::new(ibv_open_device(device), ibv_close_device).and_then(|raw| {
                check(ibv_query_device(raw.get(), &mut limits))?;
                rustix::io::ioctl_fionbio(BorrowedFd::borrow_raw((*raw.get()).async_fd), true)?;
                Ok(raw)
            });
            let infiniband_transport = (*device).transport_type == IBV_TRANSPORT_IB;
            match opened {
                Ok(raw) => Ok(Self { raw, name, folder, infiniband_transport, limits }),
                Err(error) => Err((name, error)),
            }
        }
    }

    pub fn port(&self, port: u8) -> io::Result<PortFacts> {
        let mut facts = PortFacts::default();
        // SAFETY: the exported function fills the older, shorter form of the same structure.
        check(unsafe { ibv_query_port(self.raw.get(), port, (&raw mut facts).cast()) })?;
        Ok(facts)
    }

    /// The entries in use among the port's GIDs. An address handle can name only the first 256.
    pub fn gids(&self, port: u8, facts: &PortFacts) -> Vec<Gid> {
        let query = |index: u8| {
            let (mut entry, size) = (ibv_gid_entry::default(), size_of::<ibv_gid_entry>());
            // SAFETY: the entry has the size that we give, and any bytes are a GID.
            let address = unsafe {
                check(_ibv_query_gid_ex(
                    self.raw.get(),
                    port.into(),
                    index.into(),
                    &mut entry,
                    0,
                    size,
                ))
                .ok()?;
                entry.gid.raw
            };
            let protocol = match entry.gid_type {
                IBV_GID_TYPE_ROCE_V2 => Protocol::RoceV2,
                IBV_GID_TYPE_ROCE_V1 => Protocol::RoceV1,
                _ => Protocol::InfiniBand,
            };
            (address[8..] != [0; 8]).then(|| Gid { index, address: address.into(), protocol })
        };
        (0..=u8::MAX).take(facts.gid_tbl_len as usize).filter_map(query).collect()
    }

    /// The port's partition keys, with their indices.
    pub fn partition_keys(&self, port: u8, facts: &PortFacts) -> impl Iterator<Item = (u16, u16)> {
        (0..facts.pkey_tbl_len).filter_map(move |index| {
            let mut key = 0;
            // SAFETY: the device is open, and `key` is writable.
            check(unsafe { ibv_query_pkey(self.raw.get(), port, index.into(), &mut key) }).ok()?;
            Some((index, u16::from_be(key))).filter(|(_, key)| key & 0x7fff != 0)
        })
    }

    /// Readable while there is [`news`](Self::news).
    pub fn news_descriptor(&self) -> BorrowedFd<'_> {
        // SAFETY: the descriptor is open for as long as the device.
        unsafe { BorrowedFd::borrow_raw((*self.raw.get()).async_fd) }
    }

    pub fn news(&self) -> Option<AsyncEvent> {
        let mut event = ibv_async_event::default();
        // SAFETY: the event's type says which member of the union is set, and the object that it
        // names cannot be freed before the event is acknowledged. The contexts are those that
        // `QueuePair::reliable` and `ReceiveQueue::new` set.
        unsafe {
            check(ibv_get_async_event(self.raw.get(), &mut event)).ok()?;
            let mut news = AsyncEvent { code: event.event_type, port: None, peer: None };
            match subject(news.code) {
                Subject::Port => news.port = Some(event.element.port_num),
                Subject::QueuePair => {
                    news.peer = (*event.element.qp).qp_context.addr().checked_sub(1)
                }
                Subject::Device if news.code == IBV_EVENT_SRQ_LIMIT_REACHED => {
                    (*(*event.element.srq).srq_context.cast::<AtomicBool>()).store(true, Relaxed);
                }
                Subject::Device => {}
            }
            ibv_ack_async_event(&mut event);
            Some(news)
        }
    }
}

/// A protection domain.
pub(crate) struct Domain {
    pub(super) raw: Owned<ibv_pd>,
    pub context: Context,
}

impl Domain {
    pub fn new(context: Context) -> io::Result<Arc<Self>> {
        // SAFETY: the device is open.
        let raw = unsafe { Owned::new(ibv_alloc_pd(context.raw.get()), ibv_dealloc_pd) }?;
        Ok(Arc::new(Self { raw, context }))
    }

    /// Whether this process is a forked child of the one that opened the device.
    pub fn is_inherited(&self) -> bool {
        self.raw.is_inherited()
    }

    /// All that a peer may be allowed on this device.
    pub(super) fn remote_access(&self) -> u32 {
        let transfers =
            ibv_access_flags::IBV_ACCESS_REMOTE_READ | ibv_access_flags::IBV_ACCESS_REMOTE_WRITE;
        match self.context.limits.atomic_cap {
            IBV_ATOMIC_NONE => transfers.0,
            _ => (transfers | ibv_access_flags::IBV_ACCESS_REMOTE_ATOMIC).0,
        }
    }
}

/// A memory region.
pub(crate) struct Memory {
    _raw: Owned<ibv_mr>,
    _domain: Arc<Domain>,
    pub(super) local_key: u32,
    remote: RemotePlace,
}

impl Memory {
    /// # Safety
    /// The memory stays as `access` needs it until the region is dropped.
    pub unsafe fn new(
        domain: &Arc<Domain>,
        start: *mut u8,
        len: usize,
        access: Access,
    ) -> io::Result<Self> {
        let access = match access {
            Access::Local => ibv_access_flags::IBV_ACCESS_LOCAL_WRITE.0,
            Access::Remote | Access::Rings => {
                ibv_access_flags::IBV_ACCESS_LOCAL_WRITE.0 | domain.remote_access()
            }
            Access::ReadOnly => ibv_access_flags::IBV_ACCESS_REMOTE_READ.0,
        };
        // SAFETY: the caller vouches for the memory, and a new region's keys are set.
        unsafe {
            let raw = Owned::new(
                ibv_reg_mr(domain.raw.get(), start.cast(), len, access as i32),
                ibv_dereg_mr,
            )?;
            let ibv_mr { lkey, rkey, .. } = *raw.get();
            let remote = RemotePlace { address: start as u64, key: [rkey.into(), 0] };
            Ok(Self { _raw: raw, _domain: domain.clone(), local_key: lkey, remote })
        }
    }
}

impl Registration for Memory {
    fn local(&self, _port: usize) -> DeviceKey {
        [self.local_key.into(), 0]
    }

    fn remote(&self, _port: usize) -> RemotePlace {
        self.remote
    }
}
