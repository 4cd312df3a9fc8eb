//! Running collectives.
//!
//! A group's collectives run one after the other, each as the exchanges of its [`Plan`]. The messages
//! between two members keep their order, so they need no numbers. No member ends a collective
//! before all have entered it, and it sends more than one record only to a partner that has reached
//! the same exchange. So a member that runs ahead leaves at most two records here for each group.
//!
//! A member whose partner has gone revokes the group: it tells all its other partners, and so on.

use std::collections::VecDeque;

use super::completions::{Completer, Completions};
use super::context::Context;
use super::env::Env;
use super::errors::garbage;
use super::peer::{Peer, Peers};
use super::proto::collective::stir;
use super::scheduler::Flag;
use crate::collective::plan::{Partial, Plan, Step};
use crate::collective::{Collective, Data, Group};
use crate::coverage::Path;
use crate::ring::Record;
use crate::wire::{CollectiveHead as Head, Form, MAX_PAYLOAD};
use crate::{Error, ErrorKind, Result, error};

/// How far the current exchange has come.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    New,
    /// This side's first message is sent.
    Opened,
    /// The partner's has come, and the rest of both loads is moving.
    Met,
}

/// One member's part in one collective.
pub struct Call {
    group: Group,
    /// What this member's first messages say of it.
    head: Head,
    plan: Plan,
    partial: Partial,
    step: usize,
    stage: Stage,
    /// How the members disagree. The exchanges go on, empty, so that all hear of it.
    mismatch: Option<Error>,
    completer: Completer,
}

/// What a partner has sent for one exchange.
struct Arrival {
    peer: usize,
    head: Head,
    payload: Data,
}

/// One group's open collectives, and what has arrived for them.
#[derive(Default)]
struct GroupState {
    key: u64,
    calls: VecDeque<Call>,
    arrivals: Vec<Arrival>,
    /// Why none of its collectives can end well any more.
    revoked: Option<Error>,
}

#[derive(Default)]
pub struct Collectives(Vec<GroupState>);

impl Collectives {
    #[inline(always)]
    fn group(&mut self, key: u64) -> &mut GroupState {
        let index = self.0.iter().position(|group| group.key == key).unwrap_or_else(|| {
            self.0.push(GroupState { key, ..GroupState::default() });
            self.0.len() - 1
        });
        &mut self.0[index]
    }

    /// Whether a call's group has nothing open and nothing that has arrived.
    #[inline(always)]
    pub fn is_clear_for(&self, call: &Call) -> bool {
        !self.0.iter().any(|group| group.key == call.head.key && group.is_in_use())
    }

    /// Queues a call, which ends exactly once.
    pub fn start(&mut self, call: Call, completer: Completer, peers: &mut Peers, cx: &mut Context) {
        cx.completions.begin_collective(&completer);
        let group = self.group(call.head.key);
        group.calls.push_back(Call { completer, ..call });
        group.advance(peers, cx);
    }

    /// Takes in a message from `peer`. Returns `None` for one that no peer can have meant.
    #[inline(always)]
    pub fn receive(&mut self, peer: usize, record: &Record, cx: &mut Context) -> Option<()> {
        let (head, payload) = Head::parse(record)?;
        stir(&mut cx.scheduler);
        let group = self.group(head.key);
        // A revoked group keeps a partner's opening message only to answer it.
        let opens = matches!(head.form, Form::First | Form::Mismatch);
        if (group.revoked.is_some() && !opens) || cx.scheduler.is_raised(Flag::Closed) {
            return Some(());
        }
        if head.form == Form::More {
            Path::CollectiveFragments.taken();
        } else {
            group.arrivals.extend([Arrival { peer, head, payload: Data::new() }]);
        }
        let first = group.arrivals.iter_mut().rfind(|arrival| arrival.peer == peer)?;
        first.payload.extend_from_slice(payload);
        Some(())
    }

    /// Takes every collective as far as it goes now.
    #[inline(never)]
    pub fn advance(&mut self, peers: &mut Peers, cx: &mut Context) {
        cx.scheduler.set(Flag::Collectives, false);
        self.0.iter_mut().for_each(|group| group.advance(peers, cx));
        self.0.retain(|group| group.is_in_use() || group.key == 0);
    }

    /// Whether one is open for which nobody waits.
    pub fn are_unattended(&self, completions: &Completions) -> bool {
        self.0.iter().flat_map(|group| &group.calls).any(|call| match call.completer {
            Completer::Request(request) => completions.awaited(request).is_none(),
            _ => true,
        })
    }
}

impl GroupState {
    fn is_in_use(&self) -> bool {
        !self.calls.is_empty() || !self.arrivals.is_empty() || self.revoked.is_some()
    }

    fn advance(&mut self, peers: &mut Peers, cx: &mut Context) {
        while let Some(call) = self.calls.front_mut() {
            if self.revoked.is_none()
                && let Some(step) = call.plan.step(call.step)
            {
                match call.exchange(step, &mut self.arrivals, peers, cx) {
                    Ok(false) => return,
                    Ok(true) => (call.step, call.stage) = (call.step + 1, Stage::New),
                    Err(error) => {
                        tracing::debug!(%error, "a group is revoked");
                        for step in (0..).map_while(|index| call.plan.step(index)) {
                            revoke(call.group.rank(step.partner), self.key, &error, peers, cx);
                        }
                        (self.revoked, self.arrivals) = (Some(error), Vec::new());
                    }
                }
            } else {
                let error = self.revoked.clone().or(call.mismatch.take());
                let result = error.map_or_else(|| Ok(call.partial.finish(&call.plan)), Err);
                let completer = std::mem::replace(&mut call.completer, Completer::Nobody);
                cx.completions.end_collective(completer, result);
                self.calls.drain(..1);
                cx.scheduler.note_activity();
            }
        }
        // The partner may be one that could not be contacted when the group was revoked.
        if let Some(error) = &self.revoked {
            self.arrivals.drain(..).for_each(|late| revoke(late.peer, self.key, error, peers, cx));
        }
    }
}

impl Call {
    /// Checks a call on `len` bytes, and returns its group's key and its plan.
    #[inline(always)]
    pub fn check(group: &Group, kind: Collective, len: usize, env: &Env) -> Result<(u64, Plan)> {
        kind.check(len)?;
        let (key, members) = group.within(env.layout.ranks)?;
        let index = |rank: usize, role: &str| {
            env.check_rank(rank)?;
            group.index(rank).ok_or_else(|| {
                error!(InvalidArgument, "rank {rank}, the {role}, is not in the collective's group")
            })
        };
        let own = index(env.rank, "caller")?;
        let root = kind.root().map_or(Ok(0), |root| index(root, "root"))?;
        Ok((key, Plan { collective: kind, len, members, own, root }))
    }

    /// Copies this member's bytes.
    #[inline(always)]
    pub fn new(group: &Group, (key, plan): (u64, Plan), own: &[u8]) -> Self {
        let head = Head { form: Form::First, code: plan.collective.code(), key, len: plan.len };
        let (group, partial) = (group.clone(), Partial::new(&plan, own));
        let (stage, completer) = (Stage::New, Completer::Nobody);
        Self { group, head, plan, partial, step: 0, stage, mismatch: None, completer }
    }

    /// Makes one exchange after the other for as long as each is one record in each direction, and
    /// `answer` hands the partner's over. Gives the result if that was all of them.
    #[inline(always)]
    pub fn run_directly(
        &mut self,
        peers: &mut Peers,
        cx: &mut Context,
        answer: impl Fn(&mut Peer, (Head, usize), &mut Data, &mut Context) -> Option<()>,
    ) -> Option<Data> {
        while let Some(step) = self.plan.step(self.step) {
            let (peer, mut theirs) = (peers.get_mut(self.group.rank(step.partner))?, Data::new());
            let outgoing = self.partial.outgoing(&self.plan, step);
            (cx.scheduler.is_polled(peer.rank()) && outgoing.len() <= MAX_PAYLOAD).then_some(())?;
            peer.send_collective(self.head, outgoing, cx);
            self.stage = Stage::Opened;
            (!peer.holds_collective(self.head.key)).then_some(())?;
            answer(peer, (self.head, self.plan.incoming(step)), &mut theirs, cx)?;
            self.partial.merge(&self.plan, step, &mut theirs);
            (self.step, self.stage) = (self.step + 1, Stage::New);
        }
        Path::DirectCollective.taken();
        Some(self.partial.finish(&self.plan))
    }

    /// Moves one exchange on, and says whether it is over. An error revokes the group.
    fn exchange(
        &mut self,
        step: Step,
        arrivals: &mut Vec<Arrival>,
        peers: &mut Peers,
        cx: &mut Context,
    ) -> Result<bool> {
        let (rank, plan, head) = (self.group.rank(step.partner), &self.plan, self.head);
        if cx.scheduler.is_raised(Flag::Closed) {
            return Err(error!(Finalized, "this rank finalized before the collective ended"));
        }
        if cx.scheduler.is_raised(Flag::Bereft) && (self.step, self.stage) == (0, Stage::New) {
            check_members(&self.group, peers)?;
        }
        let peer = peers.contact(rank, cx).map_err(|error| failed_by(&error))?;
        if self.stage == Stage::New {
            self.stage = Stage::Opened;
            let text = self.mismatch.as_ref().map(Error::to_string);
            let (form, payload) = match &text {
                None => (Form::First, self.partial.outgoing(plan, step)),
                Some(text) => (Form::Mismatch, text.as_bytes()),
            };
            peer.send_collective(Head { form, ..head }, first_fragment(payload), cx);
        }
        cx.completions.redirect(&self.completer, rank);
        // What a partner sent before it went is all here, so it fails nothing that it finished.
        let waiting = |gone: Option<&Error>| gone.map_or(Ok(false), |gone| Err(failed_by(gone)));
        let Some(index) = arrivals.iter().position(|arrival| arrival.peer == rank) else {
            return waiting(peer.channel.gone());
        };
        let (arrival, expected) = (&mut arrivals[index], plan.incoming(step));
        if self.stage == Stage::Opened {
            self.stage = Stage::Met;
            if arrival.head != head {
                let error = arrival.objection(plan, cx.env.rank)?;
                self.mismatch.get_or_insert(error);
            }
            let outgoing = self.mismatch.is_none().then(|| self.partial.outgoing(plan, step));
            if let Some(rest @ [_, ..]) = outgoing.and_then(|all| all.get(MAX_PAYLOAD..)) {
                peer.send_collective(Head { form: Form::More, ..head }, rest, cx);
            }
        }
        let missing = self.mismatch.is_none() && arrival.payload.len() < expected;
        if missing {
            arrival.payload.reserve_exact(expected - arrival.payload.len());
        }
        if missing || peer.holds_collective(head.key) {
            return waiting(peer.channel.gone());
        }
        if self.mismatch.is_none() {
            if arrival.payload.len() != expected {
                return Err(failed_by(&garbage(rank, "control ring")));
            }
            self.partial.merge(plan, step, &mut arrival.payload);
        }
        arrivals.drain(index..=index);
        Ok(true)
    }
}

/// A member that went before this one entered cannot have seen the collective through.
#[cold]
fn check_members(group: &Group, peers: &Peers) -> Result<()> {
    let members = peers.contacted().iter().filter(|&&rank| group.index(rank).is_some());
    let gone = members.filter_map(|&rank| peers.get(rank)?.channel.gone());
    // A death is the likelier cause of the others' leaving.
    let cause = gone.min_by_key(|error| error.kind() == ErrorKind::PeerLeft);
    cause.map_or(Ok(()), |cause| Err(failed_by(cause)))
}

/// Tells a partner that this member takes no further part in the group `key`.
#[cold]
fn revoke(rank: usize, key: u64, error: &Error, peers: &mut Peers, cx: &mut Context) {
    Path::Revoke.taken();
    let left = error.kind() == ErrorKind::PeerLeft;
    let form = if left { Form::RevokeLeft } else { Form::RevokeLost };
    let head = Head { form, code: error.peer().unwrap_or(cx.env.rank) as u32, key, len: 0 };
    // It hears of a finalize anyway.
    if !cx.scheduler.is_raised(Flag::Closed)
        && let Ok(peer) = peers.contact(rank, cx)
    {
        peer.send_collective(head, first_fragment(error.to_string().as_bytes()), cx);
    }
}

impl Arrival {
    /// The mismatch that a message shows or reports. It fails if the message revokes the group.
    #[cold]
    fn objection(&self, plan: &Plan, own_rank: usize) -> Result<Error> {
        let Head { form, code, len, .. } = self.head;
        let reported = |kind| Error::new(kind, String::from_utf8_lossy(&self.payload));
        match form {
            Form::RevokeLost => Err(reported(ErrorKind::PeerLost).with_peer(code as usize)),
            Form::RevokeLeft => Err(reported(ErrorKind::PeerLeft).with_peer(code as usize)),
            Form::Mismatch => Ok(reported(ErrorKind::InvalidArgument)),
            Form::First | Form::More => {
                let theirs = Collective::from_code(code).map(|theirs| theirs.describe(len));
                Ok(error!(
                    InvalidArgument,
                    "rank {own_rank} called {} where rank {} called {}: a group's members must \
                     make the same calls in the same order",
                    plan.collective.describe(plan.len),
                    self.peer,
                    theirs.as_deref().unwrap_or("something else")
                ))
            }
        }
    }
}

fn first_fragment(bytes: &[u8]) -> &[u8] {
    &bytes[..bytes.len().min(MAX_PAYLOAD)]
}

#[cold]
fn failed_by(cause: &Error) -> Error {
    let error = Error::new(cause.kind(), format!("the collective cannot end: {cause}"));
    cause.peer().into_iter().fold(error, Error::with_peer)
}
