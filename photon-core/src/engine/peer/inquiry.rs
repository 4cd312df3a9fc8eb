//! What a peer's operations wait for, and giving one of them up.

use super::state::Peer;
use crate::Error;
use crate::engine::completions::{Completions, Request};
use crate::engine::inflight::{Awaited, Owner};
use crate::engine::proto::rendezvous::Holder;

pub const AWAITS_ENTRY: &str = "the peer to enter it, or to pass on what others owe";

/// Unfinished work of one kind, with one peer, that waits for the same thing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Open {
    /// Its kind, in the singular.
    pub what: &'static str,
    /// The peer, if it has one.
    pub peer: Option<usize>,
    /// How many there are.
    pub count: usize,
    /// Their lengths in all, where those are known.
    pub bytes: usize,
    /// The id of one of them: the local one, or else the remote one.
    pub id: Option<u64>,
    /// What they wait for.
    pub awaits: &'static str,
}

impl Open {
    pub(crate) fn one(what: &'static str, peer: Option<usize>, awaits: &'static str) -> Self {
        Self { what, peer, count: 1, bytes: 0, id: None, awaits }
    }

    /// Adds it to the list, or to its like there.
    pub(crate) fn add_to(self, all: &mut Vec<Self>) {
        let kind = |it: &Self| (it.what, it.peer, it.awaits);
        match all.iter_mut().rev().take(16).find(|other| kind(other) == kind(&self)) {
            Some(like) => {
                (like.count, like.bytes) =
                    (like.count + self.count, like.bytes.saturating_add(self.bytes))
            }
            None => all.push(self),
        }
    }
}

impl Peer {
    pub fn describe(&mut self) -> Vec<Open> {
        let (mut all, peer) = (Vec::new(), Some(self.rank()));
        let unmet = (!self.channel.link.is_open()).then_some("the answer to the first contact");
        for op in self.ordering.ops() {
            let open = Open::one(op.name(), peer, unmet.unwrap_or(op.awaits()));
            Open { bytes: op.len(), id: op.id(), ..open }.add_to(&mut all);
        }
        for (owner, awaited) in self.channel.inflight.iter_mut() {
            if let Owner::Itself(head, _) = owner {
                let what = if matches!(awaited, Awaited::Value { .. }) { "atomic" } else { "get" };
                let open = Open::one(what, peer, "the peer's answer");
                Open { bytes: head.len, id: head.completer.id(), ..open }.add_to(&mut all);
            }
        }
        let [named, others] = self.backlog.as_ref().map_or([0; 2], |backlog| backlog.lens());
        let counts = [
            (named, "post in the backlog", "room in the peer's ledger, which its probes make"),
            (others, "post in the backlog", "earlier operations"),
            (usize::from(!self.receiving.is_idle()), "incoming transfer", "the peer's bytes"),
            (usize::from(self.has_record()), "unread ledger", "a probe by this rank"),
        ];
        for (count, what, awaits) in counts.into_iter().filter(|it| it.0 > 0) {
            all.push(Open { count, ..Open::one(what, peer, awaits) });
        }
        all
    }

    /// What the running collective of a group awaits from this peer.
    pub fn owes(&self, key: u64) -> Option<&'static str> {
        if self.mailbox.expects(key) {
            Some(AWAITS_ENTRY)
        } else if self.receiving.has_for(key) {
            Some("the peer's bytes")
        } else {
            (self.mailbox.holds(key) || self.sending.has(Holder::Group(key)))
                .then_some("the peer to take its part")
        }
    }

    /// Has the operations of a request issue no more, and drop what comes back for them.
    pub fn cancel(&mut self, request: Request, cause: &Error, completions: &Completions) {
        let mut cancelled = Vec::new();
        for (id, op) in self.ordering.ops_mut() {
            if completions.leads_to(op.completer(), request) {
                op.cancel(cause);
                cancelled.push(id);
            }
        }
        for (owner, awaited) in self.channel.inflight.iter_mut() {
            let is_its = match owner {
                Owner::Op(id) => cancelled.contains(id),
                Owner::Itself(head, _) => completions.leads_to(&head.completer, request),
                Owner::Transfer(_) | Owner::Nobody => false,
            };
            if is_its {
                awaited.discard();
            }
        }
        if let Some(backlog) = &mut self.backlog {
            backlog.visit_calls(|op, completer| {
                if completions.leads_to(completer, request) {
                    op.cancel(cause);
                }
            });
        }
    }
}
