//! Running collectives.
//!
//! A group's collectives run one after the other, each by its [schedule](crate::collective::schedule).
//!
//! A member that cannot go on *revokes* the group: it tells all who may wait for it, and they do the same.

mod call;
mod run;

use std::collections::VecDeque;

pub use self::call::Call;
use self::run::{Run, failed_by};
use super::completions::{Completer, Completions, Request};
use super::context::Context;
use super::peer::{Open, Peers};
use super::scheduler::Flag;
use crate::collective::{Group, Team};
use crate::{Data, Error, Result};

/// For how many groups that are not in use their teams are kept.
const KEPT_GROUPS: usize = 16;

/// One group's open collectives.
struct GroupState {
    run: Run,
    calls: VecDeque<(Call, Completer)>,
}

/// The last used last. Each is boxed, since they change places.
#[derive(Default)]
#[expect(clippy::vec_box)]
pub struct Collectives(Vec<Box<GroupState>>);

impl GroupState {
    fn is_in_use(&self) -> bool {
        !self.calls.is_empty() || self.run.is_revoked()
    }

    fn advance(&mut self, peers: &mut Peers, cx: &mut Context) {
        while let Some((call, completer)) = self.calls.front_mut() {
            let Some(result) = self.run.advance(call, false, peers, cx) else {
                return self
                    .run
                    .awaited()
                    .into_iter()
                    .for_each(|rank| cx.completions.redirect(completer, rank));
            };
            cx.completions.end_collective(std::mem::replace(completer, Completer::Nobody), result);
            self.calls.pop_front();
        }
    }
}

impl Collectives {
    #[inline(always)]
    fn group(&mut self, group: &Group, call: &Call, cx: &Context) -> &mut GroupState {
        if self.0.last().is_none_or(|last| last.run.key() != call.key) {
            self.bring_up(group, call, cx);
        }
        self.0.last_mut().expect("it has been brought up")
    }

    #[inline(never)]
    fn bring_up(&mut self, group: &Group, call: &Call, cx: &Context) {
        if let Some(at) = self.0.iter().position(|state| state.run.key() == call.key) {
            return self.0[at..].rotate_left(1);
        }
        let mut idle = (0..self.0.len()).filter(|&at| !self.0[at].is_in_use());
        if let Some(oldest) = idle.next().filter(|_| idle.count() >= KEPT_GROUPS) {
            self.0.remove(oldest);
        }
        let host = |member| cx.env.hosts.get(group.rank(member)).copied();
        let run =
            Run::new(call.key, group.clone(), Team::new(call.plan.members, call.plan.own, host));
        self.0.push(Box::new(GroupState { run, calls: VecDeque::new() }));
    }

    /// Starts a call, which ends exactly once: for the `completer`, or if it blocks perhaps here. Then `spin`
    /// says whether it may wait a moment for its neighbours. The call is taken only if it stays open.
    #[inline(always)]
    pub fn start(
        &mut self,
        (group, call): (&Group, &mut Option<Call>),
        spin: Option<bool>,
        completer: impl FnOnce(&mut Completions) -> Completer,
        peers: &mut Peers,
        cx: &mut Context,
    ) -> Option<Result<Data>> {
        let state = self.group(group, call.as_ref()?, cx);
        let runs = spin.filter(|_| state.calls.is_empty());
        if let Some(result) =
            runs.and_then(|spin| state.run.advance(call.as_mut()?, spin, peers, cx))
        {
            return Some(result);
        }
        let completer = completer(&mut cx.completions);
        cx.completions.begin_collective(&completer);
        if let Some(rank) = state.run.awaited() {
            cx.completions.redirect(&completer, rank);
        }
        state.calls.push_back((call.take()?, completer));
        if runs.is_none() {
            state.advance(peers, cx);
        }
        None
    }

    /// Takes every collective as far as it goes now.
    #[inline(never)]
    pub fn advance(&mut self, peers: &mut Peers, cx: &mut Context) {
        cx.scheduler.set(Flag::Collectives, false);
        self.0
            .iter_mut()
            .filter(|state| !state.calls.is_empty())
            .for_each(|state| state.advance(peers, cx));
        // The sender may be one that could not be contacted when the group was revoked.
        while let Some((key, rank)) = cx.mail.take_early() {
            self.0
                .iter_mut()
                .filter(|state| state.run.key() == key)
                .for_each(|state| state.run.turn_away(rank, peers, cx));
        }
    }

    /// Lets no open one do any more.
    pub fn revoke_all(&mut self, cause: &Error) {
        self.0
            .iter_mut()
            .filter(|state| !state.calls.is_empty())
            .for_each(|state| state.run.stop(cause));
    }

    /// Adds the open ones to `all`, with what each waits for.
    pub fn describe(&self, peers: &Peers, all: &mut Vec<Open>) {
        for state in &self.0 {
            for (place, (call, completer)) in state.calls.iter().enumerate() {
                let open = |peer, awaits| Open {
                    id: completer.id(),
                    ..Open::one(call.plan.kind.name(), peer, awaits)
                };
                let (before, key) = (all.len(), state.run.key());
                for &rank in peers.contacted().iter().filter(|_| place == 0) {
                    all.extend(
                        peers
                            .get(rank)
                            .and_then(|peer| peer.owes(key))
                            .map(|it| open(Some(rank), it)),
                    );
                }
                if all.len() == before {
                    open(
                        None,
                        if place == 0 {
                            "progress on this rank"
                        } else {
                            "its group's earlier collectives"
                        },
                    )
                    .add_to(all);
                }
            }
        }
    }

    /// If the request is a collective's, revokes its group. Then it gives the ranks that still keep it from ending.
    pub fn give_up(
        &mut self,
        request: Request,
        cause: &Error,
        peers: &mut Peers,
        cx: &mut Context,
    ) -> Option<Vec<usize>> {
        let is_its =
            |(_, completer): &(Call, Completer)| cx.completions.leads_to(completer, request);
        let state = self.0.iter_mut().find(|state| state.calls.iter().any(is_its))?;
        state.run.revoke(failed_by(cause), &state.calls.front()?.0.plan, peers, cx);
        state.advance(peers, cx);
        let holds = |&rank: &usize| {
            peers.get(rank).is_some_and(|peer| peer.owes(state.run.key()).is_some())
        };
        Some(peers.contacted().iter().copied().filter(holds).collect())
    }

    /// Frees the scratch memory that was not used since the last call, and says whether any is left.
    pub fn trim(&mut self) -> bool {
        self.0.iter_mut().fold(false, |kept, state| kept | state.run.trim())
    }

    /// Whether one is open for which nobody waits.
    pub fn are_unattended(&self, completions: &Completions) -> bool {
        self.0.iter().flat_map(|state| &state.calls).any(|(_, completer)| match *completer {
            Completer::Request(request) => completions.awaited(request).is_none(),
            _ => true,
        })
    }
}
