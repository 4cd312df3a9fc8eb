//! Events of every kind, with a blocking wait, and the program's own events.

use std::ffi::{CString, c_char, c_int};
use std::ptr::null;
use std::time::Duration;

use api::internal::c::{self, Exclusive};
use api::{DeviceEventKind, Error, Event, Filter, Result};

use crate::abi::{self, Cid, Out, required};
use crate::contents::{self, Contents, Ticket};
use crate::deferred::is_internal;
use crate::endpoint::CEndpoint;
use crate::errors::{cause, guard};
use crate::ids::Id;
use crate::library;

/// `struct photon_event_t`.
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
    data: *const u8,
    text: *const c_char,
    /// For `data`, `text` and the bytes of `id`, if it has any of them.
    ticket: Ticket,
    reserved: [u64; 2],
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
        data: null(),
        text: null(),
        ticket: [0; 2],
        reserved: [0; 2],
    };

    #[inline]
    fn new(event: Event) -> Self {
        match event {
            Event::Local { id_bytes: None, .. }
            | Event::Remote { id_bytes: None, .. }
            | Event::Received { .. }
            | Event::Posted { .. }
            | Event::Collective { result: Ok(_), .. } => {
                Self::describe(event, &mut Contents::default())
            }
            _ => {
                let (described, ticket) =
                    contents::hold(|contents| Self::describe(event, contents));
                Self { ticket, ..described }
            }
        }
    }

    /// What it points to goes into `kept`.
    #[inline]
    fn describe(event: Event, kept: &mut Contents) -> Self {
        let peer = event.peer().map_or(-1, |peer| peer as c_int);
        let of = |kind, size: usize| Self { kind, peer, size: size as u64, ..Self::NONE };
        match event {
            Event::Local { id, id_bytes, len, value, .. } => {
                Self { words: [value, 0, 0, 0], ..of(1, len) }.with_id(Id::of(id, &id_bytes), kept)
            }
            Event::Remote { id, id_bytes, len, .. } => {
                of(2, len).with_id(Id::of(id, &id_bytes), kept)
            }
            Event::Message { id, tag, data, .. } => {
                let event = of(3, data.len()).with_id(Id::Value(id), kept);
                Self { data: kept.keep(data), words: [tag, 0, 0, 0], ..event }
            }
            Event::Received { id, tag, len, receive_id, .. } => {
                Self { words: [tag, receive_id, 0, 0], ..of(10, len) }.with_id(Id::Value(id), kept)
            }
            Event::Datagram { group, data, .. } => {
                let event = of(if group.is_some() { 12 } else { 11 }, data.len());
                let bytes = group.map_or([0; 16], |group| group.to_bytes());
                let word = |at| u64::from_ne_bytes(std::array::from_fn(|byte| bytes[at + byte]));
                Self { data: kept.keep(data), words: [word(0), word(8), 0, 0], ..event }
            }
            Event::Posted { id, data, .. } => {
                Self { words: data, ..of(4, 0) }.with_id(Id::Value(id), kept)
            }
            Event::Failed { id, id_bytes, error, .. } => {
                let event = of(5, 0).with_error(&error, kept);
                id.map_or(event, |id| event.with_id(Id::of(id, &id_bytes), kept))
            }
            Event::Rejected { id, id_bytes, error, .. } => {
                of(6, 0).with_error(&error, kept).with_id(Id::of(id, &id_bytes), kept)
            }
            Event::PeerLost { error, .. } => of(7, 0).with_error(&error, kept),
            Event::Device(news) => {
                let words = [device_kind(news.kind), news.code.into(), 0, 0];
                Self { words, ..of(8, 0) }.with_text(news.description, kept)
            }
            Event::Collective { id, result: Ok(values), .. } => {
                of(9, values.value().unwrap_or(0)).with_id(Id::Value(id), kept)
            }
            Event::Collective { id, result: Err(error), .. } => {
                let peer = error.peer().map_or(-1, |peer| peer as c_int);
                Self { peer, ..of(5, 0) }.with_error(&error, kept).with_id(Id::Value(id), kept)
            }
            _ => Self::NONE,
        }
    }

    #[inline]
    fn with_id(self, id: Id<'_>, kept: &mut Contents) -> Self {
        let id = match id {
            Id::Value(value) => Cid::value(value),
            Id::Bytes(bytes) => Cid::pointing_at(kept.id.insert(bytes.into())),
        };
        Self { id, has_id: 1, ..self }
    }

    fn with_error(self, error: &Error, kept: &mut Contents) -> Self {
        Self { cause: cause(error.kind()), ..self }.with_text(error.to_string(), kept)
    }

    fn with_text(self, text: String, kept: &mut Contents) -> Self {
        Self { text: kept.text.insert(CString::new(text).unwrap_or_default()).as_ptr(), ..self }
    }

    fn release(&mut self) -> Result<()> {
        let Self { id, data, text, ticket, .. } = std::mem::replace(self, Self::NONE);
        let owns = id.size != 0 || !data.is_null() || !text.is_null();
        if owns { contents::release(ticket) } else { Ok(()) }
    }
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
        // This call reports datagrams too.
        let filter = match filter {
            abi::ANY => Filter::ANY,
            abi::REMOTE => Filter::REMOTE,
            local => local,
        };
        let attempt = |inside: &mut Exclusive<'_>| next(endpoint, inside, filter);
        let found = match abi::timeout(timeout) {
            Some(Duration::ZERO) => c::probe_by(&endpoint.shared, None, attempt)?,
            timeout => c::wait_by(
                &endpoint.shared,
                ("photon_wait_event", None),
                (filter, timeout),
                attempt,
            )?,
        };
        found.into_iter().for_each(|found| event.set(CEvent::new(found)));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn photon_release_event(event: Option<&mut CEvent>) -> c_int {
    guard(|| required(event, "event")?.release())
}

#[unsafe(no_mangle)]
extern "C" fn photon_post_event(endpoint: c_int, id: u64, words: Option<&[u64; 4]>) -> c_int {
    guard(|| library::endpoint(endpoint)?.poster.post(id, words.copied().unwrap_or_default()))
}
