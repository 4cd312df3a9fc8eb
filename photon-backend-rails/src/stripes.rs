//! Dealing stripes out to the rails, and what becomes of them.
//!
//! A stripe is never sent again on another rail: the first copy could still land, after the memory has found another
//! use. So a rail that fails under a stripe loses the peer, and one that fails while it is idle is passed over.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use photon_core::backend::{
    Directory, LocalPlace, Port, PortEvent, Read, Refusal, RemotePlace, Token,
};
use photon_core::{Error, Result, error};
use photon_sys::clock::{Moment, SLICE};
use slab::Slab;

use crate::RAILS;
use crate::backend::Shared;
use crate::lanes::{Lanes, REST, State};
use crate::table::{Keys, LANDINGS, SLOTS, Table, slot_of};

/// The bytes that may be open on one rail to one peer. A faster rail makes room sooner, and so gets more.
const WINDOW: usize = 2 << 20;
/// The same on the first rail while a ticket's keys are read, so that it does not take a whole transfer.
const WINDOW_WHILE_ASKING: usize = 512 << 10;

/// A read or a write that may take any rail.
#[derive(Clone, Copy)]
pub struct Stripe {
    pub peer: usize,
    pub len: usize,
    pub token: Token,
    /// Whether a read has to follow it. A card acknowledges a write before the bytes are in memory, where
    /// what comes through another card could get first. Its answer to a read stays behind them.
    pub needs_read: bool,
}

/// What a rail's token stands for.
enum Open {
    /// The core's.
    Plain(Token),
    /// With its rail.
    Stripe(Stripe, usize),
    /// The read of a slot of a peer's table.
    Question { peer: usize, ticket: u64, landing: usize },
}

pub struct Stripes {
    /// They go before the table, to which they read.
    pub rails: Vec<Box<dyn Port>>,
    pub directory: Option<Directory>,
    peers: HashMap<usize, Lanes>,
    open: Slab<Open>,
    /// By peer and ticket. There are none if the slot had gone to another ticket.
    keys: HashMap<(usize, u64), Option<Keys>>,
    free_landings: Vec<usize>,
    /// The open stripes whose read has yet to be posted.
    unread: VecDeque<usize>,
    /// How many stripes are open on the further rails.
    further: usize,
    /// The further rails' bad news. It waits for what the peer has sent on the first.
    pub held: Vec<PortEvent>,
    /// When stalls were last looked for, and whether there was one.
    look: (Instant, bool),
    endpoint: usize,
    shared: Arc<Shared>,
}

fn table(shared: &Shared) -> &Table {
    shared.table.as_ref().expect("a job that stripes has a table")
}

impl Stripes {
    pub fn new(rails: Vec<Box<dyn Port>>, endpoint: usize, shared: &Arc<Shared>) -> Self {
        let (directory, peers, open, keys, unread, further, held) = Default::default();
        Self {
            rails,
            directory,
            peers,
            open,
            keys,
            free_landings: (0..LANDINGS).collect(),
            unread,
            further,
            held,
            look: (Instant::now(), false),
            endpoint,
            shared: shared.clone(),
        }
    }

    /// This endpoint's table, as peers of `rail` name it.
    pub fn table_place(&self, rail: usize) -> RemotePlace {
        table(&self.shared).place(self.endpoint, self.shared.seats[self.endpoint][rail])
    }

    fn landing(&self, rail: usize, landing: usize) -> LocalPlace {
        table(&self.shared).landing(self.endpoint, self.shared.seats[self.endpoint][rail], landing)
    }

    fn lanes(&mut self, peer: usize) -> &mut Lanes {
        self.peers.entry(peer).or_default()
    }

    /// Whether a further rail has something to report, sooner or later.
    #[inline]
    pub fn is_active(&self) -> bool {
        self.further > 0
    }

    /// Has `post` give `rail` an operation under a token that stands for `open`.
    #[inline]
    fn post(
        &mut self,
        rail: usize,
        open: Open,
        post: impl FnOnce(&mut dyn Port, Token) -> Result<(), Refusal>,
    ) -> Result<(), Refusal> {
        post(&mut *self.rails[rail], self.open.vacant_key() as Token)?;
        self.open.insert(open);
        Ok(())
    }

    /// The same on the first rail, for an operation that is no stripe.
    #[inline]
    pub fn post_plain(
        &mut self,
        token: Token,
        post: impl FnOnce(&mut dyn Port, Token) -> Result<(), Refusal>,
    ) -> Result<(), Refusal> {
        self.post(0, Open::Plain(token), post)
    }

    /// Has `post` give a stripe to the rail with the least load that takes it, with that rail's local and remote key.
    #[inline(never)]
    pub fn deal(
        &mut self,
        stripe: Stripe,
        local: &Keys,
        [first_key, ticket]: [u64; 2],
        post: impl Fn(&mut dyn Port, [u64; 2], Token) -> Result<(), Refusal>,
    ) -> Result<(), Refusal> {
        let Stripe { peer, len, .. } = stripe;
        if self.lanes(peer).rails == 0 {
            let address = self.directory.as_ref().map(|directory| directory.get(peer));
            let address = address.transpose().map_err(Refusal::Failed)?.unwrap_or_default();
            self.lanes(peer).learn(&address);
        }
        // A short transfer that travels alone is worth no connection and no question.
        let is_worth_it =
            self.lanes(peer).is_busy() || len >= self.shared.capabilities.max_transfer;
        let mut rails = self.lanes(peer).rails.clamp(1, if is_worth_it { usize::MAX } else { 1 });
        rails = rails.min(self.rails.len());
        let (mut remote, mut window) = (Keys::default(), WINDOW);
        if rails > 1 {
            (1..rails).for_each(|rail| self.call(peer, rail));
            match self.keys.get(&(peer, ticket)) {
                Some(Some(keys)) => remote = *keys,
                Some(None) => rails = 1,
                None => {
                    self.ask(peer, ticket);
                    (rails, window) = (1, WINDOW_WHILE_ASKING);
                }
            }
        }
        remote[0] = first_key;
        for rail in self.lanes(peer).by_load(rails) {
            let lane = self.lanes(peer).by_rail[rail];
            if lane.load + len > window {
                break;
            } else if rail > 0 && !matches!(lane.state, State::Called | State::Used) {
                continue;
            }
            let keys = [local[rail], remote[rail]];
            match self.post(rail, Open::Stripe(stripe, rail), |port, token| post(port, keys, token))
            {
                Ok(()) => {
                    self.note_dealt(stripe, rail);
                    return Ok(());
                }
                Err(failure @ Refusal::Failed(_)) if rail == 0 => return Err(failure),
                Err(_) => {}
            }
        }
        Err(Refusal::Again)
    }

    fn note_dealt(&mut self, Stripe { peer, len, .. }: Stripe, rail: usize) {
        let lane = &mut self.lanes(peer).by_rail[rail];
        (lane.state, lane.load) = (State::Used, lane.load + len);
        let card = self.shared.seats[self.endpoint][rail].card;
        self.shared.striped_bytes[card].fetch_add(len as u64, Relaxed);
        if rail > 0 {
            self.further += 1;
            self.rails[rail].submit();
        }
    }

    /// Starts to connect a further rail, if that is due.
    fn call(&mut self, peer: usize, rail: usize) {
        let is_due = match self.lanes(peer).by_rail[rail].state {
            State::Untouched => true,
            State::Declined(when) => when.elapsed() >= REST,
            _ => false,
        };
        if is_due {
            self.lanes(peer).by_rail[rail].state = State::Called;
            self.rails[rail].connect(peer).unwrap_or_else(|error| self.decline(peer, rail, &error));
        }
    }

    fn decline(&mut self, peer: usize, rail: usize, error: &Error) {
        if self.lanes(peer).by_rail[rail].state == State::Called {
            tracing::debug!(peer, rail, %error, "a rail has to wait");
            self.lanes(peer).by_rail[rail].state = State::Declined(Instant::now());
        }
    }

    /// Starts to read the keys of `ticket`, if there is room for that.
    fn ask(&mut self, peer: usize, ticket: u64) {
        let &mut Lanes { is_asked, rails, by_rail: [first, ..], .. } = self.lanes(peer);
        let Some(&landing) = self.free_landings.last().filter(|_| !is_asked) else { return };
        let address = first.table.address + 8 * slot_of(ticket, rails) as u64;
        let (from, to) = (RemotePlace { address, ..first.table }, self.landing(0, landing));
        // SAFETY: the table outlives the rails.
        let read = |port: &mut dyn Port, token| unsafe {
            port.read(&Read { peer, from, to, len: 8 * rails, token })
        };
        if self.post(0, Open::Question { peer, ticket, landing }, read).is_ok() {
            self.free_landings.pop();
            self.lanes(peer).is_asked = true;
        }
    }

    /// Takes in what a rail has found, and passes on what is the core's.
    #[inline]
    pub fn take(&mut self, rail: usize, event: PortEvent, events: &mut Vec<PortEvent>) {
        match event {
            PortEvent::Done(number, result) => match self.open.get(number as usize) {
                Some(&Open::Plain(token)) => {
                    self.open.remove(number as usize);
                    events.push(PortEvent::Done(token, result));
                }
                _ => self.end(number as usize, result, events),
            },
            PortEvent::Lost(peer, error) if rail > 0 => self.close(peer, rail, error),
            PortEvent::Declined(peer, error) if rail > 0 => self.decline(peer, rail, &error),
            event => events.push(event),
        }
    }

    #[inline(never)]
    fn end(&mut self, number: usize, mut result: Result<()>, events: &mut Vec<PortEvent>) {
        if let (Some(Open::Stripe(stripe, _)), Ok(())) = (self.open.get_mut(number), &result)
            && std::mem::take(&mut stripe.needs_read)
        {
            return self.unread.push_back(number);
        }
        match self.open.try_remove(number) {
            Some(Open::Stripe(Stripe { peer, len, token, .. }, rail)) => {
                if let (Err(error), 1..) = (&result, rail) {
                    self.close(peer, rail, error.clone());
                    result = self.lanes(peer).loss.clone().map_or(result, Err);
                }
                let lane = &mut self.lanes(peer).by_rail[rail];
                (lane.load, lane.stalled) = (lane.load - len, None);
                self.further -= usize::from(rail > 0);
                let waits = rail > 0 && result.is_err();
                if waits { &mut self.held } else { events }.push(PortEvent::Done(token, result));
            }
            Some(Open::Question { peer, ticket, landing }) => {
                let lanes = self.lanes(peer);
                lanes.is_asked = false;
                let (rails, table) = (lanes.rails, table(&self.shared));
                let keys =
                    result.ok().and_then(|()| table.landed(self.endpoint, landing, ticket, rails));
                if self.keys.len() == SLOTS {
                    self.keys.clear();
                }
                self.keys.insert((peer, ticket), keys);
                self.free_landings.push(landing);
            }
            _ => {}
        }
    }

    /// Whether [`post_reads`](Self::post_reads) has work.
    #[inline]
    pub fn has_unread(&self) -> bool {
        !self.unread.is_empty()
    }

    /// Posts the reads that follow writes, each under its write's token.
    #[inline(never)]
    pub fn post_reads(&mut self, events: &mut Vec<PortEvent>) {
        for _ in 0..self.unread.len() {
            let Some(number) = self.unread.pop_front() else { break };
            let Open::Stripe(Stripe { peer, .. }, rail) = self.open[number] else { continue };
            let (lane, to) = (self.lanes(peer).by_rail[rail], self.landing(rail, LANDINGS));
            if lane.state == State::Closed {
                let error = error!(PeerLost, "rank {peer} was given up with this write unfinished");
                self.end(number, Err(error.with_peer(peer)), events);
                continue;
            }
            let read = Read { peer, from: lane.table, to, len: 8, token: number as Token };
            // SAFETY: the table outlives the rails.
            if unsafe { self.rails[rail].read(&read) }.is_err() {
                self.unread.push_back(number);
            }
        }
        self.rails.iter_mut().for_each(|rail| rail.submit());
    }

    /// Ends a further rail to `peer`, and loses the peer if stripes are open there.
    #[cold]
    fn close(&mut self, peer: usize, rail: usize, error: Error) {
        let lanes = self.peers.entry(peer).or_default();
        match std::mem::replace(&mut lanes.by_rail[rail].state, State::Closed) {
            State::Closed => return,
            State::Called => {
                tracing::warn!(peer, rail, %error, "a rail does not reach a peer, and is left out");
                self.shared.unreached.fetch_add(1, Relaxed);
            }
            _ => {}
        }
        self.rails[rail].disconnect(peer);
        if lanes.by_rail[rail].load > 0 && lanes.loss.is_none() {
            self.held.push(PortEvent::Lost(peer, lanes.loss.insert(error).clone()));
        }
    }

    pub fn disconnect(&mut self, peer: usize) {
        let lanes = self.peers.entry(peer).or_default();
        for (rail, lane) in self.rails.iter_mut().zip(&mut lanes.by_rail) {
            if std::mem::replace(&mut lane.state, State::Closed) != State::Closed {
                rail.disconnect(peer);
            }
        }
    }

    /// Ends the further rails on which no stripe has ended for most of the timeout: heartbeats take only the
    /// first. Says whether one may come to that.
    pub fn look_for_stalls(&mut self) -> bool {
        let timeout = self.shared.timeout;
        if !self.is_active() || self.look.0.elapsed() < SLICE.min(timeout / 32) {
            return self.is_active() && self.look.1;
        }
        self.look = (Instant::now(), false);
        let (now, mut overdue) = (Moment::now(), Vec::new());
        for (&peer, lanes) in &mut self.peers {
            for (rail, lane) in lanes.by_rail.iter_mut().enumerate().skip(1) {
                if lane.load > 0 {
                    self.look.1 |= lane.stalled.is_some();
                    let waited = now - *lane.stalled.get_or_insert(now);
                    overdue.extend((waited >= timeout * 13 / 16).then_some((peer, rail)));
                }
            }
        }
        for (peer, rail) in overdue {
            let at = self.rails[rail].describe(peer).map(|at| format!(" at {at}"));
            let error = error!(
                PeerLost,
                "rank {peer}{} has been silent on rail {rail} for PHOTON_TIMEOUT ({timeout:?}). \
                 Check that network, or lower {}",
                at.unwrap_or_default(),
                RAILS.name
            );
            self.close(peer, rail, error.with_peer(peer));
        }
        self.look.1
    }
}
