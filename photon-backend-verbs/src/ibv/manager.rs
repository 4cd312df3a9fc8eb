//! Multicast joins, through librdmacm. The kernel makes them at the subnet manager on InfiniBand,
//! and by IGMP on RoCE. Attaching a queue pair tells only the card, so no switch would forward to it.

use std::ffi::{c_int, c_void};
use std::io;
use std::net::Ipv4Addr;
use std::os::fd::BorrowedFd;
use std::ptr::{null_mut, without_provenance_mut};
use std::sync::{Arc, OnceLock};

use corosensei::stack::DefaultStack;
use ibverbs_sys::ibv_ah_attr;
use libloading::Library;
use rustix::fs::Access;

use super::{Owned, check};

/// `RDMA_PS_UDP`.
const PORT_SPACE: c_int = 0x111;
/// `RDMA_CM_EVENT_MULTICAST_JOIN` and `RDMA_CM_EVENT_MULTICAST_ERROR`.
const JOINED: u32 = 12;
const FAILED: u32 = 13;

/// `struct rdma_event_channel`.
#[repr(C)]
struct Channel {
    fd: c_int,
}

/// The start of a `struct rdma_cm_event` about datagrams.
#[repr(C)]
struct Event {
    _ids: [*mut c_void; 2],
    kind: u32,
    status: c_int,
    context: *mut c_void,
    _context_len: u8,
    path: ibv_ah_attr,
}

struct Functions {
    create_channel: unsafe extern "C" fn() -> *mut Channel,
    destroy_channel: unsafe extern "C" fn(*mut Channel),
    create_id: unsafe extern "C" fn(*mut Channel, *mut *mut c_void, *mut c_void, c_int) -> c_int,
    destroy_id: unsafe extern "C" fn(*mut c_void) -> c_int,
    bind: unsafe extern "C" fn(*mut c_void, *const SocketAddress) -> c_int,
    join: unsafe extern "C" fn(*mut c_void, *const SocketAddress, *mut c_void) -> c_int,
    leave: unsafe extern "C" fn(*mut c_void, *const SocketAddress) -> c_int,
    get_event: unsafe extern "C" fn(*mut Channel, *mut *mut Event) -> c_int,
    ack_event: unsafe extern "C" fn(*mut Event) -> c_int,
}

fn functions() -> Option<&'static Functions> {
    static LOADED: OnceLock<Option<Functions>> = OnceLock::new();
    // SAFETY: the signatures are those of rdma_cma.h, and the library is never unloaded.
    let load = || unsafe {
        let library = std::mem::ManuallyDrop::new(Library::new("librdmacm.so.1").ok()?);
        Some(Functions {
            create_channel: *library.get(b"rdma_create_event_channel\0").ok()?,
            destroy_channel: *library.get(b"rdma_destroy_event_channel\0").ok()?,
            create_id: *library.get(b"rdma_create_id\0").ok()?,
            destroy_id: *library.get(b"rdma_destroy_id\0").ok()?,
            bind: *library.get(b"rdma_bind_addr\0").ok()?,
            join: *library.get(b"rdma_join_multicast\0").ok()?,
            leave: *library.get(b"rdma_leave_multicast\0").ok()?,
            get_event: *library.get(b"rdma_get_cm_event\0").ok()?,
            ack_event: *library.get(b"rdma_ack_cm_event\0").ok()?,
        })
    };
    LOADED.get_or_init(load).as_ref()
}

unsafe extern "C" fn destroy_channel(channel: *mut Channel) -> c_int {
    if let Some(library) = functions() {
        // SAFETY: the caller gives up a channel with no ids.
        unsafe { (library.destroy_channel)(channel) };
    }
    0
}

/// A `sockaddr_in` or a `sockaddr_ib`, with any port.
#[derive(Clone, Copy)]
#[repr(C, align(8))]
pub(crate) struct SocketAddress([u8; 48]);

impl SocketAddress {
    fn new(family: c_int, fields: &[&[u8]]) -> Self {
        let (mut bytes, fields) = ([0; 48], fields.concat());
        bytes[..2].copy_from_slice(&(family as u16).to_ne_bytes());
        bytes[2..][..fields.len()].copy_from_slice(&fields);
        Self(bytes)
    }

    pub fn ip(address: Ipv4Addr) -> Self {
        Self::new(libc::AF_INET, &[&[0; 2], &address.octets()])
    }

    pub fn infiniband(gid: [u8; 16], pkey: u16) -> Self {
        Self::new(libc::AF_IB, &[&pkey.to_be_bytes(), &[0; 4], &gid])
    }
}

/// A group, as the network addresses it.
#[derive(Clone, Copy)]
pub(crate) struct GroupAddress {
    pub gid: [u8; 16],
    pub lid: u16,
}

/// One port's line to the kernel's connection manager.
pub(crate) struct Manager {
    id: Owned<c_void>,
    channel: Owned<Channel>,
    library: &'static Functions,
}

impl Manager {
    /// Whether this host has the library, and lets this process use it.
    pub fn is_available() -> bool {
        rustix::fs::access("/dev/infiniband/rdma_cm", Access::READ_OK | Access::WRITE_OK).is_ok()
            && functions().is_some()
    }

    /// Opens the line of the port that has the address `own`.
    pub fn open(own: &SocketAddress) -> io::Result<Arc<Self>> {
        let library = functions().ok_or(io::ErrorKind::Unsupported)?;
        photon_sys::occupy_standard_descriptors();
        // The library lists and opens the devices, with more stack than a call may take.
        corosensei::on_stack(DefaultStack::new(1 << 20)?, || {
            // SAFETY: both objects are new, and the id is dropped before its channel.
            unsafe {
                let channel = Owned::new((library.create_channel)(), destroy_channel)?;
                let mut id = null_mut();
                check((library.create_id)(channel.get(), &mut id, null_mut(), PORT_SPACE))?;
                let manager = Self { id: Owned::new(id, library.destroy_id)?, channel, library };
                rustix::io::ioctl_fionbio(manager.descriptor(), true)?;
                check((library.bind)(id, own))?;
                Ok(Arc::new(manager))
            }
        })
    }

    /// Readable while there is [`news`](Self::news).
    pub fn descriptor(&self) -> BorrowedFd<'_> {
        // SAFETY: the descriptor is open for as long as the channel.
        unsafe { BorrowedFd::borrow_raw((*self.channel.get()).fd) }
    }

    /// Starts to join the group at `address`. Its news comes under `name`.
    pub fn join(self: &Arc<Self>, address: SocketAddress, name: usize) -> io::Result<Membership> {
        // SAFETY: the id is bound, and the library copies the address.
        check(unsafe {
            (self.library.join)(self.id.get(), &address, without_provenance_mut(name))
        })?;
        Ok(Membership { manager: self.clone(), address })
    }

    /// The next join that has succeeded, has failed, or has been lost since.
    pub fn news(&self) -> Option<(usize, io::Result<GroupAddress>)> {
        loop {
            let mut event = null_mut();
            // SAFETY: the channel does not block, and an event lives until it is acknowledged.
            let (Event { kind, status, context, path, .. }, gid) = unsafe {
                check((self.library.get_event)(self.channel.get(), &mut event)).ok()?;
                let copy = (event.read(), (*event).path.grh.dgid.raw);
                (self.library.ack_event)(event);
                copy
            };
            let outcome = match kind {
                JOINED => Ok(GroupAddress { gid, lid: path.dlid }),
                FAILED if status == 0 => Err(io::Error::other("the join was refused")),
                FAILED => Err(io::Error::from_raw_os_error(status.abs())),
                _ => continue,
            };
            return Some((context.addr(), outcome));
        }
    }
}

/// A port's place in a group, which it leaves when this is dropped.
pub(crate) struct Membership {
    manager: Arc<Manager>,
    address: SocketAddress,
}

impl Drop for Membership {
    fn drop(&mut self) {
        let Manager { id, library, .. } = &*self.manager;
        if !id.is_inherited() {
            // SAFETY: the id has joined this address, and all its events are acknowledged.
            unsafe { (library.leave)(id.get(), &self.address) };
        }
    }
}
