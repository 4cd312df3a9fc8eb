//! One reliable-datagram endpoint for all peers, which is what network cards offer.

use std::ffi::c_int;
use std::mem::zeroed;
use std::ptr::null_mut;
use std::sync::Arc;

use crate::ffi::*;
use crate::library::Info;
use crate::object::{Object, Queue, call};

/// The most empty receives that are kept posted under `FI_RX_CQ_DATA`.
const RECEIVES: usize = 1024;

/// A port's endpoint. The fields are in closing order.
pub struct Datagrams {
    pub endpoint: Object<fid_ep>,
    peers: Object<fid_av>,
    /// For errors that belong to no operation.
    events: Option<Object<fid_eq>>,
    /// Contexts of the empty receives, of which each arriving immediate uses up one.
    receives: Vec<fi_context2>,
    _queue: Arc<Queue>,
}

// SAFETY: only the provider looks inside the contexts.
unsafe impl Send for Datagrams {}
// SAFETY: as above.
unsafe impl Sync for Datagrams {}

impl Datagrams {
    pub fn open(
        queue: &Arc<Queue>,
        info: &Info,
        size: usize,
        has_events: bool,
    ) -> Result<Self, c_int> {
        let (_, receive, _, attributes) = info.attributes();
        let domain = &queue.domain;
        // SAFETY: zero is the default of every attribute, and the call stores a new object.
        let peers = unsafe {
            let mut wanted = fi_av_attr { r#type: attributes.av_type, count: size, ..zeroed() };
            Object::open(|out| call!(domain.domain, ops.av_open(&mut wanted, out, null_mut())))
        }?;
        // SAFETY: as above.
        let events = has_events.then(|| unsafe {
            let mut wanted = fi_eq_attr { wait_obj: FI_WAIT_NONE, ..zeroed() };
            Object::open(|out| call!(domain.fabric, ops.eq_open(&mut wanted, out, null_mut())))
        });
        let events = events.transpose()?;
        let endpoint = info.opening(|| domain.endpoint(info, queue))?;
        endpoint.bind(&peers, 0)?;
        events.iter().try_for_each(|events| endpoint.bind(events, 0))?;
        endpoint.enable()?;
        let consumes = (info.top().mode | receive.mode) & FI_RX_CQ_DATA != 0;
        let count = if consumes { receive.size.min(RECEIVES) } else { 0 };
        let receives = (0..count).map(|_| fi_context2 { internal: [null_mut(); 8] }).collect();
        Ok(Self { endpoint, peers, events, receives, _queue: queue.clone() })
    }

    /// The next error that belongs to no operation: libfabric's number for it, and the provider's.
    pub fn take_error(&self) -> Option<(c_int, c_int)> {
        let events = self.events.as_ref()?;
        // SAFETY: an all-zero entry is valid, and asks for no copy of the provider's details.
        unsafe {
            let mut entry: fi_eq_err_entry = zeroed();
            (call!(events, ops.readerr(&mut entry, 0)) > 0).then_some((entry.err, entry.prov_errno))
        }
    }

    /// The contexts of all receives, none of which is posted at first.
    pub fn receives(&mut self) -> Vec<usize> {
        let first = self.receives.as_mut_ptr();
        (0..self.receives.len())
            .map(|index| first.wrapping_add(index).expose_provenance())
            .collect()
    }

    pub fn is_receive(&self, context: Ptr) -> bool {
        self.receives.as_ptr_range().contains(&context.cast_const().cast())
    }

    /// Posts as many of the `idle` receives as the provider takes.
    pub fn replenish(&self, idle: &mut Vec<usize>) {
        while let Some(&context) = idle.last() {
            let (none, context) = (null_mut(), std::ptr::with_exposed_provenance_mut(context));
            // SAFETY: an empty receive has no buffer, and its context outlives the endpoint.
            if unsafe { call!(self.endpoint, msg.recv(none, 0, none, FI_ADDR_UNSPEC, context)) }
                != 0
            {
                break;
            }
            idle.pop();
        }
    }

    /// The provider's number for the peer at the padded `name`.
    pub fn insert(&self, name: &[u8]) -> Result<u64, c_int> {
        let mut number = FI_ADDR_UNSPEC;
        // SAFETY: `name` is longer than any address, and there is room for one number.
        match unsafe { call!(self.peers, ops.insert(name.as_ptr(), 1, &mut number, 0, null_mut())) }
        {
            1 => Ok(number),
            0 => Err(libc::EADDRNOTAVAIL),
            code => Err(code.abs()),
        }
    }
}
