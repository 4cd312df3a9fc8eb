//! Hands writes, reads and atomics to the provider.

use std::ptr::with_exposed_provenance_mut;

use photon_core::backend::{Atomic, DeviceAtomic, LocalPlace, RemotePlace};

use crate::ffi::*;
use crate::traffic::Route;

/// The bytes of a read or a write.
pub struct Transfer {
    pub local: LocalPlace,
    pub remote: RemotePlace,
    pub len: usize,
}

fn descriptor(place: &LocalPlace) -> Ptr {
    with_exposed_provenance_mut(place.key[0] as usize)
}

impl Transfer {
    #[inline]
    fn with_message(
        &self,
        route: Route,
        mut descriptor: Ptr,
        data: u64,
        post: impl FnOnce(&fi_msg_rma) -> isize,
    ) -> isize {
        post(&fi_msg_rma {
            msg_iov: &libc::iovec { iov_base: self.local.address.cast(), iov_len: self.len },
            desc: &mut descriptor,
            iov_count: 1,
            addr: route.number,
            rma_iov: &fi_rma_iov {
                addr: self.remote.address,
                len: self.len,
                key: self.remote.key[0],
            },
            rma_iov_count: 1,
            context: route.context,
            data,
        })
    }

    /// # Safety
    /// The route is live, and the source lasts as long as `flags` require.
    #[inline]
    pub unsafe fn write(&self, route: Route, immediate: Option<u64>, flags: u64) -> isize {
        let flags = flags | FI_COMPLETION | immediate.map_or(0, |_| FI_REMOTE_CQ_DATA);
        let key =
            if flags & FI_INJECT == 0 { descriptor(&self.local) } else { std::ptr::null_mut() };
        // SAFETY: as the caller promises. The provider copies the message itself.
        self.with_message(route, key, immediate.unwrap_or(0), |message| unsafe {
            ((*(*route.endpoint).rma).writemsg)(route.endpoint, message, flags)
        })
    }

    /// # Safety
    /// The route is live, and the destination stays registered until the read is reported.
    #[inline]
    pub unsafe fn read(&self, route: Route) -> isize {
        // SAFETY: as the caller promises. The provider copies the message itself.
        self.with_message(route, descriptor(&self.local), 0, |message| unsafe {
            ((*(*route.endpoint).rma).readmsg)(route.endpoint, message, FI_COMPLETION)
        })
    }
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
