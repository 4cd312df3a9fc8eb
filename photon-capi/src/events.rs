//! Events of every kind, with a blocking wait, and the program's own events.

use std::ffi::{CString, c_char, c_int};
use std::ptr::{null_mut, slice_from_raw_parts_mut};
use std::time::Duration;

use api::internal::c::{self, Exclusive};
use api::{DeviceEventKind, Error, Event, Filter, Result};

use crate::abi::{self, Cid, Out, required};
use crate::deferred::is_internal;
use crate::endpoint::CEndpoint;
use crate::errors::{cause, guard};
use crate::ids::Id;
use crate::library;

/// `struct photon_event_t`. It owns `data`, `text` and the bytes of `id`.
#[derive(Clone, Copy)]
#[repr(C)]
struct CEvent {
    kind: c_int,
    cause: c_int,
    peer: c_int,
    has_id: c_int,
    id: Cid,
    size: u64,
    words: [u64; 4],
    data: *mut u8,
    text: *mut c_char,
    reserved: [u64; 4],
}

impl CEvent {
    const NONE: Self = Self {
        kind: 0,
        cause: 0,
        peer: -1,
        has_id: 0,
        id: Cid::value(0),
        size: 0,
        words: [0; 4],
        data: null_mut(),
        text: null_mut(),
        reserved: [0; 4],
    };

    #[inline]
    fn new(event: Event) -> Self {
        let peer = event.peer().map_or(-1, |peer| peer as c_int);
        let of = |kind, size: usize| Self { kind, peer, size: size as u64, ..Self::NONE };
        match event {
            Event::Local { id, id_bytes, len, value, .. } => {
                Self { words: [value, 0, 0, 0], ..of(1, len) }.with_id(Id::of(id, &id_bytes))
            }
            Event::Remote { id, id_bytes, len, .. } => of(2, len).with_id(Id::of(id, &id_bytes)),
            Event::Message { id, tag, data, .. } => {
                let event = of(3, data.len()).with_id(Id::Value(id));
                Self { data: into_raw(data.into_vec()), words: [tag, 0, 0, 0], ..event }
            }
            Event::Received { id, tag, len, receive_id, .. } => {
                Self { words: [tag, receive_id, 0, 0], ..of(10, len) }.with_id(Id::Value(id))
            }
            Event::Posted { id, data, .. } => {
                Self { words: data, ..of(4, 0) }.with_id(Id::Value(id))
            }
            Event::Failed { id, id_bytes, error, .. } => {
                let event = of(5, 0).with_error(&error);
                id.map_or(event, |id| event.with_id(Id::of(id, &id_bytes)))
            }
            Event::Rejected { id, id_bytes, error, .. } => {
                of(6, 0).with_error(&error).with_id(Id::of(id, &id_bytes))
            }
            Event::PeerLost { error, .. } => of(7, 0).with_error(&error),
            Event::Device(news) => {
                let words = [device_kind(news.kind), news.code.into(), 0, 0];
                Self { words, ..of(8, 0) }.with_text(news.description)
            }
            Event::Collective { id, result: Ok(values), .. } => {
                of(9, values.value().unwrap_or(0)).with_id(Id::Value(id))
            }
            Event::Collective { id, result: Err(error), .. } => {
                let peer = error.peer().map_or(-1, |peer| peer as c_int);
                Self { peer, ..of(5, 0) }.with_error(&error).with_id(Id::Value(id))
            }
            _ => Self::NONE,
        }
    }

    #[inline]
    fn with_id(self, id: Id<'_>) -> Self {
        let id = match id {
            Id::Value(value) => Cid::value(value),
            Id::Bytes(bytes) => Cid::pointing_at(Box::leak(Box::<[u8]>::from(bytes))),
        };
        Self { id, has_id: 1, ..self }
    }

    fn with_error(self, error: &Error) -> Self {
        Self { cause: cause(error.kind()), ..self }.with_text(error.to_string())
    }

    fn with_text(self, text: String) -> Self {
        Self { text: CString::new(text).unwrap_or_default().into_raw(), ..self }
    }

    fn release(&mut self) {
        let Self { id, size, data, text, .. } = std::mem::replace(self, Self::NONE);
        // SAFETY: `new` made each of them from a box of that length or a vector of that capacity, and they are now forgotten.
        unsafe {
            if id.size != 0 {
                drop(Box::from_raw(slice_from_raw_parts_mut(id.word as *mut u8, id.size as usize)));
            }
            if !data.is_null() {
                drop(c::payload(Vec::from_raw_parts(data, 0, c::capacity_for(size as usize))));
            }
            if !text.is_null() {
                drop(CString::from_raw(text));
            }
        }
    }
}

/// Gives up a message's bytes, in a vector whose capacity follows from their number.
#[inline]
fn into_raw(mut bytes: Vec<u8>) -> *mut u8 {
    let capacity = c::capacity_for(bytes.len());
    if bytes.capacity() != capacity {
        bytes.reserve_exact(capacity - bytes.len());
        bytes.shrink_to(capacity);
    }
    std::mem::ManuallyDrop::new(bytes).as_mut_ptr()
}

/// The value of `photon_device_event`.
fn device_kind(kind: DeviceEventKind) -> u64 {
    match kind {
        DeviceEventKind::PortUp => 1,
        DeviceEventKind::PortDown => 2,
        DeviceEventKind::AddressChange => 3,
        DeviceEventKind::QueuePairError => 4,
        DeviceEventKind::CompletionQueueError => 5,
        DeviceEventKind::ReceiveQueueError => 6,
        DeviceEventKind::ReceiveQueueLimit => 7,
        DeviceEventKind::DeviceFatal => 8,
        DeviceEventKind::Notice => 9,
        _ => 0,
    }
}

#[inline]
fn next(endpoint: &CEndpoint, inside: &mut Exclusive<'_>, filter: Filter) -> Result<Option<Event>> {
    let deferred = |inside: &mut Exclusive<'_>| {
        endpoint.has(!0).then(|| endpoint.with_deferred(inside, |all, _| all.take_event(filter)))?
    };
    if let Some(event) = deferred(inside) {
        return Ok(Some(event));
    }
    Ok(match inside.probe(filter)? {
        Some(event) if is_internal(&event) => {
            endpoint.defer(inside, event);
            deferred(inside)
        }
        event => event,
    })
}

#[unsafe(no_mangle)]
extern "C" fn photon_wait_event(
    endpoint: c_int,
    flags: c_int,
    timeout: i64,
    event: Out<CEvent>,
) -> c_int {
    guard(|| {
        event.set(CEvent::NONE);
        let (endpoint, filter) = (library::endpoint(endpoint)?, abi::checked_filter(flags)?);
        event.require("event")?;
        let attempt = |inside: &mut Exclusive<'_>| next(endpoint, inside, filter);
        let found = match abi::timeout(timeout) {
            Some(Duration::ZERO) => c::probe_by(&endpoint.shared, None, attempt)?,
            timeout => c::wait_by(&endpoint.shared, (filter, timeout), attempt)?,
        };
        found.into_iter().for_each(|found| event.set(CEvent::new(found)));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn photon_release_event(event: Option<&mut CEvent>) -> c_int {
    guard(|| required(event, "event").map(CEvent::release))
}

#[unsafe(no_mangle)]
extern "C" fn photon_post_event(endpoint: c_int, id: u64, words: Option<&[u64; 4]>) -> c_int {
    guard(|| library::endpoint(endpoint)?.poster.post(id, words.copied().unwrap_or_default()))
}
