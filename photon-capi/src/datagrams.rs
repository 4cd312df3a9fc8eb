//! Datagrams and multicast: the classic calls, and those that take an endpoint.

use std::ffi::c_int;

use api::internal::c::{self, error};
use api::{Event, MulticastAddress, Result};

use crate::abi::{Array, Out, Status, rank, required};
use crate::context::running;
use crate::errors::guard;
use crate::heap;
use crate::library::{self, library};
use crate::requests::{Request, Role};

/// How many datagrams `photon_probe` may have found that `photon_recv` has not taken.
const MOST_PROBED: usize = 1024;

/// `union photon_addr_t`.
#[derive(Clone, Copy)]
#[repr(C)]
struct Address {
    prefix: u64,
    rank: u64,
}

#[derive(Clone, Copy)]
enum Named {
    Rank(usize),
    Group(MulticastAddress),
}

impl Address {
    fn named(&self) -> Named {
        let mut bytes = [0; 16];
        bytes[..8].copy_from_slice(&self.prefix.to_ne_bytes());
        match bytes[0] {
            // An IPv4 group, behind which `inet_pton` writes nothing.
            224..=239 => bytes[4..].fill(0),
            _ if self.prefix == 0 => return Named::Rank(self.rank as usize),
            _ => bytes[8..].copy_from_slice(&self.rank.to_ne_bytes()),
        }
        Named::Group(MulticastAddress::from_bytes(bytes))
    }
}

fn group(address: Option<&Address>) -> Result<MulticastAddress> {
    match required(address, "group")?.named() {
        Named::Group(group) => Ok(group),
        Named::Rank(rank) => Err(error!(
            InvalidArgument,
            "the address is that of rank {rank}: a group's `global.prefix` is not 0"
        )),
    }
}

fn check_family(family: c_int) -> Result<()> {
    match family {
        libc::AF_UNSPEC | libc::AF_INET | libc::AF_INET6 => Ok(()),
        _ => Err(error!(InvalidArgument, "af is {family}, not AF_UNSPEC, AF_INET or AF_INET6")),
    }
}

#[unsafe(no_mangle)]
extern "C" fn photon_get_dev_addr(family: c_int, address: Out<Address>) -> c_int {
    guard(|| {
        let rank = library()?.photon.rank() as u64;
        check_family(family)?;
        address.set_all(&[Address { prefix: 0, rank }], "addr")
    })
}

fn register(address: Option<&Address>, family: c_int, joins: bool) -> Result<()> {
    let endpoint = &library()?.first.shared;
    check_family(family)?;
    match required(address, "addr")?.named() {
        Named::Rank(rank) if rank == endpoint.rank() => Ok(()),
        _ if joins => endpoint.join_multicast(group(address)?),
        _ => endpoint.leave_multicast(group(address)?),
    }
}

#[unsafe(no_mangle)]
extern "C" fn photon_register_addr(address: Option<&Address>, family: c_int) -> c_int {
    guard(|| register(address, family, true))
}

#[unsafe(no_mangle)]
extern "C" fn photon_unregister_addr(address: Option<&Address>, family: c_int) -> c_int {
    guard(|| register(address, family, false))
}

#[unsafe(no_mangle)]
extern "C" fn photon_send(
    address: Option<&Address>,
    data: Array<u8>,
    size: u64,
    _flags: c_int,
    request: Out<u64>,
) -> c_int {
    guard(|| {
        request.set(0);
        let endpoint = &library()?.first;
        let (to, bytes) = (required(address, "addr")?.named(), data.get(size, "ptr")?);
        if request.is_given() {
            heap::check_room()?;
        }
        let peer = match to {
            Named::Rank(rank) => endpoint.shared.send_datagram(rank, bytes).map(|()| rank)?,
            Named::Group(group) => {
                endpoint.shared.send_multicast(group, bytes).map(|()| endpoint.shared.rank())?
            }
        };
        if request.is_given() {
            let sent = Request::new(Role::Datagram, peer, 0, size);
            request.set(endpoint.enter(|deferred, inside| {
                inside.wake();
                deferred.requests.insert_complete(sent)
            }));
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn photon_probe(
    address: Option<&Address>,
    flag: Out<c_int>,
    status: Out<Status>,
) -> c_int {
    guard(|| {
        flag.set(0);
        let (endpoint, named) = (&library()?.first, address.map(Address::named));
        flag.require("flag").and(status.require("status"))?;
        if let Some(Named::Rank(rank)) = named {
            endpoint.shared.peer_state(rank)?;
        }
        let wanted = |event: &Event| match (named, event) {
            (Some(Named::Rank(rank)), _) => event.peer() == Some(rank),
            (Some(Named::Group(named)), Event::Datagram { group, .. }) => *group == Some(named),
            _ => true,
        };
        let found = c::probe_by(&endpoint.shared, None, |inside| {
            endpoint.with_deferred(inside, |deferred, inside| {
                if deferred.probed.len() >= MOST_PROBED {
                    return Err(error!(
                        Busy,
                        "{MOST_PROBED} datagrams have been probed: take them with photon_recv"
                    ));
                }
                let Some(Event::Datagram { peer, data, .. }) = inside.probe_datagram(wanted)?
                else {
                    return Ok(None);
                };
                let (handle, size) = (deferred.requests.take_handle(), data.len() as u64);
                deferred.probed.insert(handle, data);
                Ok(Some(Status::new(peer, handle, size, 0)))
            })
        })?;
        found.inspect(|&found| status.set(found));
        flag.set(found.is_some().into());
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn photon_recv(request: u64, to: Out<u8>, size: u64, _flags: c_int) -> c_int {
    guard(|| {
        library()?.first.edit(|deferred| {
            let data = deferred.probed.get(&request).ok_or_else(|| {
                error!(
                    InvalidArgument,
                    "there is no datagram {request}: it was received, or is not from photon_probe"
                )
            })?;
            let (len, is_unwanted) = (data.len(), size == 0 && !to.is_given());
            if !is_unwanted {
                if len as u64 > size {
                    return Err(error!(
                        InvalidArgument,
                        "the datagram needs {len} bytes, not {size}"
                    ));
                }
                to.set_all(data, "ptr")?;
            }
            deferred.probed.remove(&request);
            Ok(())
        })
    })
}

#[unsafe(no_mangle)]
extern "C" fn photon_max_datagram() -> c_int {
    running().map_or(-1, |library| library.first.shared.max_datagram() as c_int)
}

#[unsafe(no_mangle)]
extern "C" fn photon_send_datagram(
    endpoint: c_int,
    proc: c_int,
    data: Array<u8>,
    size: u64,
) -> c_int {
    guard(|| library::endpoint(endpoint)?.shared.send_datagram(rank(proc), data.get(size, "data")?))
}

#[unsafe(no_mangle)]
extern "C" fn photon_send_multicast(
    endpoint: c_int,
    address: Option<&Address>,
    data: Array<u8>,
    size: u64,
) -> c_int {
    guard(|| {
        library::endpoint(endpoint)?.shared.send_multicast(group(address)?, data.get(size, "data")?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn photon_join_multicast(endpoint: c_int, address: Option<&Address>) -> c_int {
    guard(|| library::endpoint(endpoint)?.shared.join_multicast(group(address)?))
}

#[unsafe(no_mangle)]
extern "C" fn photon_leave_multicast(endpoint: c_int, address: Option<&Address>) -> c_int {
    guard(|| library::endpoint(endpoint)?.shared.leave_multicast(group(address)?))
}
