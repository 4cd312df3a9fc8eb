//! Running collectives.
//!
//! A group's collectives run one after the other, each as the exchanges of its [`Plan`]. The letters
//! between two members keep their order, so they need no numbers. No member ends a collective
//! before all have entered it, and it sends more than one record only to a partner that has reached
//! the same exchange. So a member that runs ahead leaves at most two records here for each group.
//!
//! A member whose partner has gone tells all its other partners, and so on through the group.

mod sprint;

use std::collections::VecDeque;

use slab::Slab;

use super::letters::{Form, Head};
use super::{Context, Engine};
use crate::collective::plan::{Partial, Plan, Step};
use crate::collective::{Collective, Data, Group};
use crate::record::MAX_PAYLOAD;
use crate::ring::Record;
use crate::{Error, ErrorKind, Event, Payload, Result, error};

/// The claim of a blocking call on its collective's result.
#[derive(Debug)]
#[must_use]
pub struct Claim(pub(super) usize);

#[derive(PartialEq, Eq)]
enum Ending {
    Event(u64),
    Waiter(usize),
    /// Its waiter has walked away.
    Orphan,
}

/// How far the current exchange has come.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    New,
    /// This side's first letter is sent.
    Opened,
    /// The partner's has come, and the rest of both loads is moving.
    Met,
}

struct Call {
    group: Group,
    plan: Plan,
    partial: Partial,
    step: usize,
    stage: Stage,
    /// How the members disagree. The exchanges go on, empty, so that all hear of it.
    mismatch: Option<Error>,
    ending: Ending,
}

/// What a partner has sent for one exchange.
struct Arrival {
    peer: usize,
    head: Head,
    payload: Data,
}

/// One group's open collectives, and what has arrived for them.
#[derive(Default)]
struct Lane {
    key: u64,
    calls: VecDeque<Call>,
    arrivals: Vec<Arrival>,
    /// Why none of its collectives can end well any more.
    broken: Option<Error>,
}

impl Lane {
    #[inline]
    fn is_in_use(&self) -> bool {
        !self.calls.is_empty() || !self.arrivals.is_empty() || self.broken.is_some()
    }
}

#[derive(Default)]
pub struct Collectives {
    lanes: Vec<Lane>,
    results: Slab<Option<Result<Data>>>,
    /// Whether something has happened that a lane may be waiting for.
    pub stirred: bool,
    /// The open collectives for which no blocking call waits.
    pub unattended: usize,
    /// Those of them whose waiter has walked away.
    pub orphans: usize,
    /// Whether any peer has died or finalized.
    pub bereft: bool,
    sprints: u32,
}

impl Collectives {
    pub fn has_ended(&self, claim: usize) -> bool {
        self.results.get(claim).is_some_and(Option::is_some)
    }
}

#[inline]
fn lane_of(lanes: &mut Vec<Lane>, key: u64) -> &mut Lane {
    let index = lanes.iter().position(|lane| lane.key == key).unwrap_or_else(|| {
        lanes.push(Lane { key, ..Lane::default() });
        lanes.len() - 1
    });
    &mut lanes[index]
}

impl Context {
    /// Has the next probe look at the open collectives.
    #[inline]
    pub(super) fn stir_collectives(&mut self) {
        (self.collectives.stirred, self.countdown) = (true, 0);
    }

    /// Takes in a letter. Returns `None` for one that no peer can have meant.
    #[inline]
    pub(super) fn take_letter(&mut self, peer: usize, record: &Record) -> Option<()> {
        let (head, payload) = Head::parse(record)?;
        self.stir_collectives();
        let lane = lane_of(&mut self.collectives.lanes, head.key);
        // A broken group keeps a partner's opening letter only to answer it.
        let opens = matches!(head.form, Form::First | Form::Mismatch);
        if (lane.broken.is_some() && !opens) || self.closed {
            return Some(());
        }
        if head.form == Form::More {
            let first = lane.arrivals.iter_mut().rfind(|arrival| arrival.peer == peer)?;
            first.payload.extend_from_slice(payload);
        } else {
            lane.arrivals.push(Arrival { peer, head, payload: Data::from_slice(payload) });
        }
        Some(())
    }

    #[inline]
    fn end_collective(&mut self, ending: Ending, result: Result<Data>) {
        self.activity += 1;
        self.outcomes.open -= 1;
        match ending {
            Ending::Waiter(claim) => self.collectives.results[claim] = Some(result),
            Ending::Orphan => {
                self.collectives.unattended -= 1;
                self.collectives.orphans -= 1;
            }
            Ending::Event(id) => {
                self.collectives.unattended -= 1;
                let event = Event::Collective { id, result: result.map(Payload) };
                self.outcomes.events.push(event, None);
            }
        }
    }
}

impl Engine {
    /// Starts a collective on a copy of `own`. It ends in an event with `id`.
    pub fn post_collective(
        &mut self,
        group: &Group,
        collective: Collective,
        own: &[u8],
        id: u64,
    ) -> Result<()> {
        let (key, plan) = self.plan(group, collective, own.len())?;
        if self.cx.outcomes.unheld >= self.cx.limits.queue_depth {
            return Err(error!(
                Busy,
                "PHOTON_QUEUE_DEPTH collectives and flushes are open or unprobed: probe, then post again"
            ));
        }
        self.cx.outcomes.unheld += 1;
        self.cx.collectives.unattended += 1;
        self.enter(key, group, plan, own, Ending::Event(id));
        self.cx.want_service();
        Ok(())
    }

    /// Starts a collective on a copy of `own`, for a caller that blocks.
    pub fn start_collective(
        &mut self,
        group: &Group,
        collective: Collective,
        own: &[u8],
    ) -> Result<Claim> {
        let (key, plan) = self.plan(group, collective, own.len())?;
        let claim = self.cx.collectives.results.insert(None);
        self.enter(key, group, plan, own, Ending::Waiter(claim));
        Ok(Claim(claim))
    }

    /// The collective's result, if it has ended. The claim is spent after that.
    #[inline]
    pub fn collect(&mut self, claim: &Claim) -> Option<Result<Data>> {
        self.cx.collectives.results[claim.0].as_ref()?;
        self.cx.collectives.results.remove(claim.0)
    }

    /// Gives up a claim. The collective goes on, and its outcome is dropped.
    pub fn disown_collective(&mut self, claim: &Claim) {
        let Collectives { lanes, results, unattended, orphans, .. } = &mut self.cx.collectives;
        results.remove(claim.0);
        let mut calls = lanes.iter_mut().flat_map(|lane| &mut lane.calls);
        if let Some(call) = calls.find(|call| call.ending == Ending::Waiter(claim.0)) {
            call.ending = Ending::Orphan;
            *unattended += 1;
            *orphans += 1;
            self.cx.want_service();
        }
    }

    /// Checks a call, and returns its group's key and its plan.
    #[inline(always)]
    fn plan(&self, group: &Group, collective: Collective, len: usize) -> Result<(u64, Plan)> {
        self.check_open()?;
        collective.check(len)?;
        let (key, members) = group.within(self.peers.len())?;
        let index = |rank: usize, role: &str| {
            self.check_rank(rank)?;
            group.index(rank).ok_or_else(|| {
                error!(InvalidArgument, "rank {rank}, the {role}, is not in the collective's group")
            })
        };
        let own = index(self.cx.rank, "caller")?;
        let root = collective.root().map_or(Ok(0), |root| index(root, "root"))?;
        Ok((key, Plan { collective, len, members, own, root }))
    }

    #[inline]
    fn enter(&mut self, key: u64, group: &Group, plan: Plan, own: &[u8], ending: Ending) {
        let (group, partial) = (group.clone(), Partial::new(&plan, own));
        let call =
            Call { group, plan, partial, step: 0, stage: Stage::New, mismatch: None, ending };
        self.queue_call(key, call);
    }

    #[inline]
    fn queue_call(&mut self, key: u64, call: Call) {
        self.cx.outcomes.open += 1;
        lane_of(&mut self.cx.collectives.lanes, key).calls.push_back(call);
        self.advance_collectives();
    }

    /// Takes every collective as far as it goes now.
    pub(super) fn advance_collectives(&mut self) {
        self.cx.collectives.stirred = false;
        // Nothing below serves a control ring, so no letter comes while the lanes are out.
        let mut lanes = std::mem::take(&mut self.cx.collectives.lanes);
        lanes.retain_mut(|lane| {
            self.advance_lane(lane);
            // The partner may be one that could not be contacted when the group broke.
            if let Some(error) = &lane.broken {
                for Arrival { peer, .. } in lane.arrivals.drain(..) {
                    self.tell_partner(peer, lane.key, error);
                }
            }
            lane.is_in_use() || lane.key == 0
        });
        self.cx.collectives.lanes = lanes;
    }

    #[inline]
    fn advance_lane(&mut self, lane: &mut Lane) {
        while let Some(call) = lane.calls.front_mut() {
            if lane.broken.is_none()
                && let Some(step) = call.plan.step(call.step)
            {
                match self.exchange(lane.key, call, step, &mut lane.arrivals) {
                    Ok(false) => return,
                    Ok(true) => (call.step, call.stage) = (call.step + 1, Stage::New),
                    Err(error) => {
                        self.tell_partners(lane.key, call, &error);
                        (lane.broken, lane.arrivals) = (Some(error), Vec::new());
                    }
                }
            } else if let Some(Call { plan, partial, mismatch, ending, .. }) =
                lane.calls.pop_front()
            {
                let error = lane.broken.clone().or(mismatch);
                self.cx
                    .end_collective(ending, error.map_or_else(|| Ok(partial.finish(&plan)), Err));
            }
        }
    }

    /// Moves one exchange on, and says whether it is over. An error breaks the group.
    #[inline]
    fn exchange(
        &mut self,
        key: u64,
        call: &mut Call,
        step: Step,
        arrivals: &mut Vec<Arrival>,
    ) -> Result<bool> {
        let (rank, plan) = (call.group.rank(step.partner), &call.plan);
        if self.cx.closed {
            return Err(error!(Finalized, "this rank finalized before the collective ended"));
        }
        if self.cx.collectives.bereft && (call.step, call.stage) == (0, Stage::New) {
            self.check_members(&call.group)?;
        }
        let (peer, cx) = self.contact(rank).map_err(|error| failed_by(&error))?;
        let head = Head { form: Form::First, code: plan.collective.code(), key, len: plan.len };
        if call.stage == Stage::New {
            call.stage = Stage::Opened;
            match &call.mismatch {
                None => peer.mail(head, first_piece(call.partial.outgoing(plan, step)), cx),
                Some(error) => {
                    let text = error.to_string();
                    peer.mail(Head { form: Form::Mismatch, ..head }, text.as_bytes(), cx);
                }
            }
        }
        // What a partner sent before it went is all here, so it fails nothing that it finished.
        let waiting = |gone: &Option<Error>| gone.as_ref().map_or(Ok(false), |e| Err(failed_by(e)));
        let Some(index) = arrivals.iter().position(|arrival| arrival.peer == rank) else {
            return waiting(&peer.gone);
        };
        let (arrival, expected) = (&mut arrivals[index], plan.incoming(step));
        if call.stage == Stage::Opened {
            call.stage = Stage::Met;
            let theirs = arrival.head;
            if (theirs.form, theirs.code, theirs.len) != (Form::First, head.code, head.len) {
                let error = arrival.objection(plan, cx.rank)?;
                call.mismatch.get_or_insert(error);
            }
            if call.mismatch.is_none() {
                let rest = call.partial.outgoing(plan, step).get(MAX_PAYLOAD..).unwrap_or_default();
                if !rest.is_empty() {
                    peer.mail(Head { form: Form::More, ..head }, rest, cx);
                }
                arrival.payload.reserve_exact(expected.saturating_sub(arrival.payload.len()));
            }
        }
        if (call.mismatch.is_none() && arrival.payload.len() < expected) || peer.holds_letter(key) {
            return waiting(&peer.gone);
        }
        let Arrival { payload, .. } = arrivals.remove(index);
        if call.mismatch.is_none() {
            if payload.len() != expected {
                return Err(failed_by(&super::serve::garbage(rank, "control ring")));
            }
            call.partial.merge(plan, step, payload);
        }
        Ok(true)
    }

    /// A member that went before this one entered cannot have seen the collective through.
    #[cold]
    fn check_members(&self, group: &Group) -> Result<()> {
        let members = self.contacted.iter().filter(|&&rank| group.index(rank).is_some());
        let gone = members.filter_map(|&rank| self.peer(rank)?.gone.as_ref());
        // A death is the likelier cause of the others' leaving.
        let cause = gone.min_by_key(|error| error.kind() == ErrorKind::PeerLeft);
        cause.map_or(Ok(()), |cause| Err(failed_by(cause)))
    }

    /// Tells every partner of this member that it takes no further part in the group.
    #[cold]
    fn tell_partners(&mut self, key: u64, call: &Call, error: &Error) {
        tracing::debug!(%error, "a group is broken");
        for step in (0..).map_while(|index| call.plan.step(index)) {
            self.tell_partner(call.group.rank(step.partner), key, error);
        }
    }

    #[cold]
    fn tell_partner(&mut self, rank: usize, key: u64, error: &Error) {
        let form = if error.kind() == ErrorKind::PeerLeft { Form::Left } else { Form::Lost };
        let (culprit, text) = (error.peer().unwrap_or(self.cx.rank), error.to_string());
        let head = Head { form, code: culprit as u32, key, len: 0 };
        // They hear of a finalize anyway.
        if !self.cx.closed
            && let Ok((peer, cx)) = self.contact(rank)
        {
            peer.mail(head, first_piece(text.as_bytes()), cx);
        }
    }
}

impl Arrival {
    /// The mismatch that a letter shows or reports. It fails if the letter breaks the group.
    #[cold]
    fn objection(&self, plan: &Plan, own_rank: usize) -> Result<Error> {
        let Head { form, code, len, .. } = self.head;
        let reported = |kind| Error::new(kind, String::from_utf8_lossy(&self.payload));
        match form {
            Form::Lost => Err(reported(ErrorKind::PeerLost).with_peer(code as usize)),
            Form::Left => Err(reported(ErrorKind::PeerLeft).with_peer(code as usize)),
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

#[inline]
fn first_piece(bytes: &[u8]) -> &[u8] {
    &bytes[..bytes.len().min(MAX_PAYLOAD)]
}

#[cold]
fn failed_by(cause: &Error) -> Error {
    let error = Error::new(cause.kind(), format!("the collective cannot end: {cause}"));
    cause.peer().into_iter().fold(error, Error::with_peer)
}
