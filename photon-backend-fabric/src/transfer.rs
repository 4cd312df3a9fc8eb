//! Hands writes, reads and atomics to the provider.

use std::ptr::with_exposed_provenance_mut;

use photon_core::backend::{Atomic, DeviceAtomic, LocalPlace, RemotePlace};

use crate::ffi::*;
use crate::posting::Route;

/// The bytes of a read or a write.
#[derive(Clone, Copy)]
pub struct Transfer {
    pub local: LocalPlace,
    pub remote: RemotePlace,
    pub len: usize,
}

fn descriptor(place: &LocalPlace) -> Ptr {
    with_exposed_provenance_mut(place.key[0] as usize)
}

#[inline]
fn with_message<const N: usize>(
    route: Route,
    (transfers, count): ([Transfer; N], usize),
    data: u64,
    post: impl FnOnce(&fi_msg_rma) -> isize,
) -> isize {
    let local = transfers.map(|t| libc::iovec { iov_base: t.local.address.cast(), iov_len: t.len });
    let mut descriptors = transfers.map(|t| descriptor(&t.local));
    let remote =
        transfers.map(|t| fi_rma_iov { addr: t.remote.address, len: t.len, key: t.remote.key[0] });
    post(&fi_msg_rma {
        msg_iov: local.as_ptr(),
        desc: descriptors.as_mut_ptr(),
        iov_count: count,
        addr: route.number,
        rma_iov: remote.as_ptr(),
        rma_iov_count: count,
        context: route.context,
        data,
    })
}

/// Posts the first so many `transfers` as one write.
///
/// # Safety
/// The route is live, the provider takes that many parts, and the sources last as `flags` require.
#[inline]
pub unsafe fn write<const N: usize>(
    route: Route,
    transfers: ([Transfer; N], usize),
    immediate: Option<u64>,
    flags: u64,
) -> isize {
    let flags = flags | FI_COMPLETION | immediate.map_or(0, |_| FI_REMOTE_CQ_DATA);
    // SAFETY: as the caller promises. The provider copies the message itself.
    with_message(route, transfers, immediate.unwrap_or(0), |message| unsafe {
        ((*(*route.endpoint).rma).writemsg)(route.endpoint, message, flags)
    })
}

/// # Safety
/// The route is live, and the destination stays registered until the read is reported.
#[inline]
pub unsafe fn read(route: Route, transfer: &Transfer) -> isize {
    // SAFETY: as the caller promises. The provider copies the message itself.
    with_message(route, ([*transfer], 1), 0, |message| unsafe {
        ((*(*route.endpoint).rma).readmsg)(route.endpoint, message, FI_COMPLETION)
    })
}

/// # Safety
/// The route is live and has atomics, and the result stays registered until it is reported.
pub unsafe fn atomic(route: Route, atomic: &Atomic) -> isize {
    let Route { endpoint, number, context } = route;
    let (address, key) = (atomic.word.address, atomic.word.key[0]);
    let (result, local) = (atomic.result.address.cast::<u64>(), descriptor(&atomic.result));
    // SAFETY: the result has four aligned words, so the operands are registered and last too.
    unsafe {
        let (table, operand, compare) = (&*(*endpoint).atomic, result.add(1), result.add(2));
        match atomic.operation {
            DeviceAtomic::FetchAdd(addend) => {
                operand.write(addend);
                let (operand, result) = (operand.cast(), result.cast());
                (table.readwrite)(
                    endpoint, operand, 1, local, result, local, number, address, key, FI_UINT64,
                    FI_SUM, context,
                )
            }
            DeviceAtomic::CompareSwap { expected, new } => {
                operand.write(new);
                compare.write(expected);
                let (operand, compare, result) = (operand.cast(), compare.cast(), result.cast());
                (table.compwrite)(
                    endpoint, operand, 1, local, compare, local, result, local, number, address,
                    key, FI_UINT64, FI_CSWAP, context,
                )
            }
        }
    }
}
