//! The cards of a rank, and which of their ports is which endpoint's.

use std::ptr::NonNull;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use photon_core::backend::datagram::DatagramSupport;
use photon_core::backend::{Access, Atomics, Attribute, Backend, Capabilities, Port, Registration};
use photon_core::{Result, error, make};
use photon_sys::lock;

use crate::SHORT;
use crate::port::RailPort;
use crate::registration::Joint;
use crate::table::Table;

/// The longest stripe: what the core writes to a socket at a time, and a few microseconds of a fast card's.
const STRIPE: usize = 254 << 10;

/// One rail of one endpoint.
#[derive(Clone, Copy)]
pub struct Seat {
    pub card: usize,
    /// Its index among that card's ports.
    pub port: usize,
}

/// What ports and registrations have in common.
pub struct Shared {
    /// If transfers may be striped. It goes before the cards.
    pub table: Option<Table>,
    cards: Vec<Box<dyn Backend>>,
    /// By endpoint and rail.
    pub seats: Vec<Vec<Seat>>,
    pub capabilities: Capabilities,
    pub timeout: Duration,
    /// By card: the bytes of the stripes that this rank has posted.
    pub striped_bytes: Box<[AtomicU64]>,
    /// How often a peer could not be reached on a further rail.
    pub unreached: AtomicU64,
}

pub struct Rails {
    /// By endpoint, until it takes them.
    ports: Mutex<Vec<Vec<Box<dyn Port>>>>,
    /// By card: whether it is some endpoint's first rail.
    is_first: Vec<bool>,
    shared: Arc<Shared>,
}

impl Rails {
    /// If the job `stripes`, an endpoint with one rail still speaks as those with several do.
    pub fn new(
        cards: Vec<Box<dyn Backend>>,
        seats: Vec<Vec<Seat>>,
        stripes: bool,
        timeout: Duration,
    ) -> Result<Self> {
        let open = |seats: &Vec<Seat>| -> Result<Vec<_>> {
            seats.iter().map(|seat| cards[seat.card].open_port(seat.port)).collect()
        };
        let ports = Mutex::new(seats.iter().map(open).collect::<Result<_>>()?);
        let is_first: Vec<_> =
            (0..cards.len()).map(|card| seats.iter().any(|seats| seats[0].card == card)).collect();
        let mut can = cards[0].capabilities();
        cards.iter().for_each(|card| can = can.least(card.capabilities()));
        // One card's atomics are not atomic against another's, unless both are against a CPU's.
        if can.atomics == Atomics::Device && is_first[1..].contains(&true) {
            can.atomics = Atomics::None;
        }
        if seats.iter().any(|seats| seats.len() > 1) {
            can.max_transfer = can.max_transfer.min(STRIPE);
            can.ordered_payload = can.ordered_payload.min(SHORT);
        }
        let shared = Shared {
            table: stripes.then(|| Table::new(&cards, &seats)).transpose()?,
            striped_bytes: cards.iter().map(|_| 0.into()).collect(),
            unreached: 0.into(),
            cards,
            seats,
            capabilities: can,
            timeout,
        };
        Ok(Self { ports, is_first, shared: Arc::new(shared) })
    }

    /// Has `register` make a part for each card that may carry such memory.
    fn join<E>(
        &self,
        len: usize,
        access: Access,
        register: impl Fn(&dyn Backend) -> Result<Box<dyn Registration>, E>,
    ) -> Result<Box<dyn Registration>, E> {
        let has_rails = self.shared.seats.iter().any(|seats| seats.len() > 1);
        let is_striped = has_rails && len > SHORT && access != Access::Rings;
        let cards = self.shared.cards.iter().zip(&self.is_first);
        let parts = cards.map(|(card, &first)| (first || is_striped).then(|| register(&**card)));
        let parts = parts.map(Option::transpose).collect::<Result<_, E>>()?;
        Ok(Box::new(Joint::new(&self.shared, parts, access, is_striped)))
    }
}

impl Backend for Rails {
    fn name(&self) -> &'static str {
        self.shared.cards[0].name()
    }

    fn capabilities(&self) -> Capabilities {
        self.shared.capabilities
    }

    fn agreed(&self) -> Vec<(String, String)> {
        self.shared.cards[0].agreed()
    }

    fn is_inside_call(&self) -> bool {
        self.shared.cards.iter().any(|card| card.is_inside_call())
    }

    fn datagrams(&self) -> DatagramSupport {
        let firsts = self.shared.seats.iter().map(|seats| &self.shared.cards[seats[0].card]);
        firsts.map(|card| card.datagrams()).reduce(DatagramSupport::least).unwrap_or_default()
    }

    fn open_port(&self, index: usize) -> Result<Box<dyn Port>> {
        let mut rails = lock(&self.ports).get_mut(index).map(std::mem::take).unwrap_or_default();
        match &self.shared.table {
            _ if rails.is_empty() => {
                Err(error!(InvalidArgument, "port {index} is open already, or beyond the last"))
            }
            Some(_) => Ok(Box::new(RailPort::new(rails, index, &self.shared)?)),
            None => Ok(rails.remove(0)),
        }
    }

    unsafe fn register(
        &self,
        start: NonNull<u8>,
        len: usize,
        access: Access,
    ) -> Result<Box<dyn Registration>> {
        // SAFETY: the caller's.
        self.join(len, access, |card| unsafe { card.register(start, len, access) })
    }

    unsafe fn borrow(
        &self,
        start: NonNull<u8>,
        len: usize,
        access: Access,
    ) -> Option<Box<dyn Registration>> {
        // SAFETY: the caller's.
        self.join(len, access, |card| unsafe { card.borrow(start, len, access) }.ok_or(())).ok()
    }

    /// The first card's have their own names, and the others' start with the card's number.
    fn attributes(&self) -> Vec<Attribute> {
        let Shared { cards, seats, striped_bytes, unreached, .. } = &*self.shared;
        let mut all = vec![
            make::fixed("cards", cards.len()),
            make::fixed("rails", seats[0].len()),
            make::fixed("unreached_rails", unreached.load(Relaxed)),
        ];
        for (number, (card, bytes)) in cards.iter().zip(striped_bytes).enumerate() {
            let bytes = make::fixed("striped_bytes", bytes.load(Relaxed));
            all.extend(card.attributes().into_iter().chain([bytes]).map(|it| match number {
                0 => it,
                _ => make::fixed(&format!("card_{number}_{}", it.name), it.value),
            }));
        }
        all
    }

    fn set_attribute(&self, name: &str, value: &str) -> Result<()> {
        self.shared.cards.iter().try_for_each(|card| card.set_attribute(name, value))
    }
}
