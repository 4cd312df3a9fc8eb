//! What asynchronous tasks need: asking whether a wait is over, and walking away from one.

use super::{Claim, Engine, Ticket};
use crate::Filter;

/// Something that a task waits for.
#[derive(Clone, Copy, Debug)]
pub enum Wish {
    /// An event that the filter takes.
    Event(Filter),
    /// The end of an operation, from [`Wish::of_ticket`].
    Ticket(usize),
    /// The end of a collective, from [`Wish::of_claim`].
    Claim(usize),
    /// Room for a post.
    Room,
}

impl Wish {
    /// That `ticket` can be redeemed.
    pub fn of_ticket(ticket: &Ticket) -> Self {
        Self::Ticket(ticket.0)
    }

    /// That `claim` can be collected.
    pub fn of_claim(claim: &Claim) -> Self {
        Self::Claim(claim.0)
    }
}

impl Engine {
    /// Whether it is worth trying again. `room` says whether that holds for refused posts.
    pub fn grants(&self, wish: Wish, room: bool) -> bool {
        self.cx.closed
            || match wish {
                Wish::Event(filter) => self.has_event(filter),
                Wish::Ticket(waiter) => self.cx.outcomes.has_ended(waiter),
                Wish::Claim(claim) => self.cx.collectives.has_ended(claim),
                Wish::Room => room,
            }
    }

    /// Gives up the ticket of an accepted post to `peer`. The operation goes on, keeps the bytes
    /// `lent` to it until it ends, and reports a failure as an event.
    pub fn disown(&mut self, ticket: &Ticket, peer: usize, lent: Vec<u8>) {
        self.cx.outcomes.disown(ticket, peer, lent);
        self.cx.activity += 1;
    }

    /// Whether so many operations and collectives go on unawaited that no more should start.
    pub fn is_overrun(&self) -> bool {
        self.cx.outcomes.orphans.len() + self.cx.collectives.orphans >= self.cx.limits.queue_depth
    }
}
