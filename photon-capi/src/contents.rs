//! What the events that C holds own. An event has only a ticket for it, so that a second release, by
//! way of a copy of the event, is an error.

use std::ffi::CString;
use std::sync::Mutex;

use api::internal::c::error;
use api::{Payload, Result};
use photon_sys::lock;

/// So many places are kept for later events when all have been released.
const KEPT: usize = 64;

/// A payload has its few words inside it, and there they may not be aligned.
#[derive(Default)]
#[repr(align(16))]
struct Short([u8; 32]);

#[derive(Default)]
pub struct Contents {
    short: Short,
    long: Option<Payload>,
    pub id: Option<Box<[u8]>>,
    pub text: Option<CString>,
}

impl Contents {
    /// Keeps a message's bytes, and says where they are.
    #[inline]
    pub fn keep(&mut self, data: Payload) -> *const u8 {
        match self.short.0.get_mut(..data.len()) {
            Some(room) => (room.copy_from_slice(&data), room.as_ptr()).1,
            None => self.long.insert(data).as_ptr(),
        }
    }
}

/// A place, and a number that is never used twice.
pub type Ticket = [u64; 2];

struct Place {
    /// That of its ticket, or 0.
    number: u64,
    /// While it is free, the next place that is.
    next: usize,
    contents: Box<Contents>,
}

struct Table {
    places: Vec<Place>,
    /// The first free place, or the number of places.
    free: usize,
    held: usize,
    issued: u64,
}

static TABLE: Mutex<Table> = Mutex::new(Table { places: Vec::new(), free: 0, held: 0, issued: 0 });

/// Gives `fill` contents that stay where they are until their ticket is released.
#[inline]
pub fn hold<T>(fill: impl FnOnce(&mut Contents) -> T) -> (T, Ticket) {
    let table = &mut *lock(&TABLE);
    let at = table.free;
    if at == table.places.len() {
        table.places.push(Place { number: 0, next: at + 1, contents: Box::default() });
    }
    let place = &mut table.places[at];
    (table.free, table.held, table.issued) = (place.next, table.held + 1, table.issued + 1);
    place.number = table.issued;
    (fill(&mut place.contents), [at as u64, place.number])
}

#[inline]
pub fn release([at, number]: Ticket) -> Result<()> {
    let mut guard = lock(&TABLE);
    let table = &mut *guard;
    let place = table.places.get_mut(at as usize).filter(|it| number != 0 && it.number == number);
    let place = place.ok_or_else(|| {
        error!(InvalidArgument, "the event was released already, or is not from photon_wait_event")
    })?;
    let _contents = std::mem::take(&mut *place.contents);
    (place.number, place.next, table.free, table.held) =
        (0, table.free, at as usize, table.held - 1);
    if table.held == 0 && table.places.len() > KEPT {
        table.places.truncate(KEPT);
        table.places.shrink_to_fit();
        table.places.iter_mut().zip(1..).for_each(|(place, next)| place.next = next);
        table.free = 0;
    }
    drop(guard);
    Ok(())
}
