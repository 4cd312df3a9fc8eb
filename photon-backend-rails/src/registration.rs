//! Memory that several cards know.

use std::sync::Arc;
use std::time::Duration;

use photon_core::backend::{Access, DeviceKey, LocalPlace, Registration, RemotePlace};

use crate::MAX_RAILS;
use crate::backend::{Seat, Shared};
use crate::table::Keys;

/// How often a release yields before it sleeps between its steps, and for how long it then does.
const YIELDS: usize = 100;
const NAP: Duration = Duration::from_micros(200);

pub struct Joint {
    /// By card. One that is no endpoint's first has a part only in memory that is striped.
    parts: Vec<Option<Box<dyn Registration>>>,
    /// By endpoint, if it is striped. The second word of a local key points there.
    local_keys: Box<[Keys]>,
    ticket: Option<u64>,
    shared: Arc<Shared>,
}

impl Joint {
    /// `is_striped` says that every card has a part.
    pub fn new(
        shared: &Arc<Shared>,
        parts: Vec<Option<Box<dyn Registration>>>,
        access: Access,
        is_striped: bool,
    ) -> Self {
        let (local_keys, shared) = (Box::default(), shared.clone());
        let mut joint = Self { parts, local_keys, ticket: None, shared };
        let Some(table) = joint.shared.table.as_ref().filter(|_| is_striped) else { return joint };
        let keys = |seats: &[Seat], key: fn(&dyn Registration, usize) -> u64| {
            let mut keys = [0; MAX_RAILS];
            keys.iter_mut().zip(seats).for_each(|(to, &at)| *to = key(joint.part(at), at.port));
            keys
        };
        let seats = &joint.shared.seats;
        let local_keys =
            seats.iter().map(|seats| keys(seats, |it, port| it.local(port)[0])).collect();
        let mut ticket = None;
        if access != Access::Local {
            ticket = table.issue();
            if ticket.is_none() {
                tracing::warn!("so many regions are striped that peers reach this one on one rail");
            }
        }
        for (ticket, (endpoint, seats)) in ticket.iter().cycle().zip(seats.iter().enumerate()) {
            let keys = keys(seats, |it, port| it.remote(port).key[0]);
            table.publish(*ticket, endpoint, &keys[..seats.len()]);
        }
        (joint.local_keys, joint.ticket) = (local_keys, ticket);
        joint
    }

    fn part(&self, seat: Seat) -> &dyn Registration {
        self.parts[seat.card].as_deref().expect("the card has a part")
    }
}

/// The keys for all rails of the memory at `place`, if it is striped.
///
/// # Safety
/// The key is that of a [`Joint`] which still lives.
pub unsafe fn local_keys<'a>(place: LocalPlace) -> Option<&'a Keys> {
    // SAFETY: the caller's.
    unsafe { std::ptr::with_exposed_provenance::<Keys>(place.key[1] as usize).as_ref() }
}

impl Registration for Joint {
    fn local(&self, port: usize) -> DeviceKey {
        let seat = self.shared.seats[port][0];
        match self.local_keys.get(port) {
            Some(keys) => [keys[0], std::ptr::from_ref(keys).expose_provenance() as u64],
            None => self.part(seat).local(seat.port),
        }
    }

    fn remote(&self, port: usize) -> RemotePlace {
        let seat = self.shared.seats[port][0];
        let place = self.part(seat).remote(seat.port);
        RemotePlace { key: [place.key[0], self.ticket.unwrap_or(place.key[1])], ..place }
    }

    /// Every card takes a step each time, since a peer's own release may be waiting for any of them.
    fn release(&mut self) -> bool {
        self.parts.iter_mut().flatten().fold(true, |is_over, part| part.release() & is_over)
    }
}

impl Drop for Joint {
    fn drop(&mut self) {
        let mut steps = 0;
        while !self.release() {
            steps += 1;
            if steps < YIELDS { std::thread::yield_now() } else { std::thread::sleep(NAP) }
        }
        self.shared.table.iter().zip(self.ticket).for_each(|(table, ticket)| table.retire(ticket));
    }
}
