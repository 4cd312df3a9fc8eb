//! Running collectives.
//!
//! A group's collectives run one after the other, each by its [schedule](crate::collective::schedule).
//!
//! A member that cannot go on *revokes* the group: it tells all who may wait for it, and they do the same.
//! That news keeps its place behind the member's messages, so it fails no collective that the member has seen
//! through. Its arrival also *dooms* the group, as a member's going does: what has begun may still end well,
//! and nothing else begins.

mod agreements;
mod call;
mod losses;
mod run;
mod stalls;
mod wait;

use std::collections::{BTreeMap, VecDeque};

use self::agreements::Agreements;
pub use self::call::Call;
use self::run::{Run, failed_by, turn_away};
use self::stalls::{Watch, tell};
use self::wait::{Wait, is_awaited};
use super::completions::{Completer, Completions, Request};
use super::context::Context;
use super::mail::stir;
use super::peer::{AWAITS_ENTRY, Open, Peers};
use super::scheduler::Flag;
use crate::collective::{Group, Purpose, Team};
use crate::wire::note::Note;
use crate::{Data, Error, ErrorKind, Result, error};

/// For how many groups that are not in use their teams are kept.
const KEPT_GROUPS: usize = 16;

/// One group's open collectives.
struct GroupState {
    run: Run,
    calls: VecDeque<(Call, Completer)>,
    /// How often the progress thread has found the first one open.
    looks: u32,
}

#[derive(Default)]
pub struct Collectives {
    /// The last used last. Each is boxed, since they change places.
    #[expect(clippy::vec_box)]
    groups: Vec<Box<GroupState>>,
    /// The doomed groups of which only the keys are known.
    doomed: BTreeMap<u64, Error>,
    agreements: Agreements,
    watch: Watch,
    /// How many reported deaths have doomed their groups.
    deaths: usize,
}

impl GroupState {
    fn is_in_use(&self) -> bool {
        !self.calls.is_empty() || self.run.is_revoked() || self.run.is_doomed()
    }

    /// Revokes the group. Its open calls end at the next round.
    fn revoke(&mut self, cause: Error, peers: &mut Peers, cx: &mut Context) {
        self.run.revoke(failed_by(&cause), self.calls.front().map(|it| &it.0.plan), peers, cx);
        stir(&mut cx.scheduler);
    }

    /// The ranks that keep its running call from ending.
    fn awaited(&self, peers: &Peers) -> Vec<usize> {
        let owes =
            |&rank: &usize| peers.get(rank).is_some_and(|it| it.owes(self.run.key()).is_some());
        peers.contacted().iter().copied().filter(owes).collect()
    }

    fn wait(&self, peers: &Peers) -> Option<Wait<'_>> {
        let (call, completer) = self.calls.front()?;
        Some(Wait {
            key: call.key,
            agrees: false,
            name: call.plan.kind.name(),
            group: self.run.group(),
            looks: self.looks,
            completer: Some(completer),
            awaited: self.awaited(peers),
        })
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
            self.looks = 0;
        }
    }
}

impl Collectives {
    #[inline(always)]
    fn group(&mut self, group: &Group, call: &Call, cx: &Context) -> &mut GroupState {
        if self.groups.last().is_none_or(|last| last.run.key() != call.key) {
            self.bring_up(call.key, group, (call.plan.members, call.plan.own), cx);
        }
        self.groups.last_mut().expect("it has been brought up")
    }

    #[inline(never)]
    fn bring_up(
        &mut self,
        key: u64,
        group: &Group,
        (members, own): (usize, usize),
        cx: &Context,
    ) -> &mut GroupState {
        if let Some(at) = self.groups.iter().position(|state| state.run.key() == key) {
            self.groups[at..].rotate_left(1);
        } else {
            let mut idle = (0..self.groups.len()).filter(|&at| !self.groups[at].is_in_use());
            if let Some(oldest) = idle.next().filter(|_| idle.count() >= KEPT_GROUPS) {
                self.groups.remove(oldest);
            }
            let host = |member| cx.env.hosts.get(group.rank(member)).copied();
            let mut run = Run::new(key, group.clone(), Team::new(members, own, host));
            self.doomed.remove(&key).into_iter().for_each(|cause| run.doom(cause));
            self.groups.push(Box::new(GroupState { run, calls: VecDeque::new(), looks: 0 }));
        }
        self.groups.last_mut().expect("it has been brought up")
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
        self.watch.begin(cx);
        None
    }

    /// Starts an agreement, unless it refuses it.
    pub fn agree(
        &mut self,
        (group, purpose): (&Group, Purpose),
        completer: impl FnOnce(&mut Completions) -> Completer,
        peers: &mut Peers,
        cx: &mut Context,
    ) -> Result<()> {
        let size = cx.env.layout.ranks;
        let (key, place) = (group.within(size)?.0, group.place(cx.env.rank, size)?);
        // Members that are still in one of its collectives may not have heard.
        if let Some(cause) = self.doomed.get(&key).cloned() {
            self.bring_up(key, group, place, cx).revoke(cause, peers, cx);
        }
        self.agreements.start((key, group, place), purpose, completer(&mut cx.completions), cx);
        self.watch.begin(cx);
        Ok(())
    }

    /// Revokes a group because the program says so.
    pub fn revoke(&mut self, group: &Group, peers: &mut Peers, cx: &mut Context) -> Result<()> {
        let (own, size) = (cx.env.rank, cx.env.layout.ranks);
        let (key, place) = (group.within(size)?.0, group.place(own, size)?);
        let state = self.bring_up(key, group, place, cx);
        let cause = error!(Revoked, "rank {own} has revoked its group").with_peer(own);
        state.revoke(state.run.fate(peers).unwrap_or(cause), peers, cx);
        Ok(())
    }

    fn state(&self, key: u64) -> Option<&GroupState> {
        self.groups.iter().find(|state| state.run.key() == key).map(|state| &**state)
    }

    fn state_mut(&mut self, key: u64) -> Option<&mut GroupState> {
        self.groups.iter_mut().find(|state| state.run.key() == key).map(|state| &mut **state)
    }

    fn is_running(&self, key: u64) -> bool {
        self.state(key).is_some_and(|state| !state.calls.is_empty())
    }

    /// Lets no more of a group's collectives begin, here and on the members that the running one waits for.
    fn doom(&mut self, key: u64, cause: Error, peers: &mut Peers, cx: &mut Context) {
        cx.scheduler.set(Flag::Bereft, true);
        let agreeing =
            self.agreements.waits().find(|wait| wait.key == key).map(|it| it.group.clone());
        if let Some(group) = agreeing
            && let Ok(place) = group.place(cx.env.rank, cx.env.layout.ranks)
        {
            self.bring_up(key, &group, place, cx);
        }
        let Some(state) = self.state_mut(key) else {
            self.doomed.entry(key).or_insert(cause);
            return;
        };
        let is_news = !state.run.is_doomed();
        state.run.doom(cause.clone());
        if state.calls.is_empty() {
            state.revoke(cause, peers, cx);
        } else if is_news {
            let note = Note::Doom(cause);
            state.awaited(peers).into_iter().for_each(|rank| tell(rank, key, &note, peers, cx));
        }
    }

    /// Passes a death on to the other members of its groups, which may not have met the dead rank.
    #[cold]
    fn doom_the_bereft(&mut self, peers: &mut Peers, cx: &mut Context) {
        self.deaths = cx.mail.mourned.len();
        let death = |state: &GroupState| {
            let cause = state.run.fate(peers).filter(|it| it.kind() == ErrorKind::PeerLost)?;
            (!state.run.is_revoked()).then_some((state.run.key(), cause))
        };
        for (key, cause) in Vec::from_iter(self.groups.iter().filter_map(|state| death(state))) {
            self.doom(key, cause, peers, cx);
        }
    }

    /// Tells `rank` if this member takes no more part in a group, and says whether that is so.
    fn turn_away(&mut self, key: u64, rank: usize, peers: &mut Peers, cx: &mut Context) -> bool {
        if let Some(cause) = self.doomed.get(&key) {
            turn_away(key, &failed_by(cause), rank, peers, cx);
            return true;
        }
        let Some(state) = self.state_mut(key) else { return false };
        if state.calls.is_empty()
            && cx.scheduler.is_raised(Flag::Bereft)
            && let Some(cause) = state.run.fate(peers).filter(|_| !state.run.is_revoked())
        {
            state.revoke(cause, peers, cx);
        }
        state.run.turn_away(rank, peers, cx);
        state.run.is_revoked()
    }

    /// Takes every collective as far as it goes now.
    #[inline(never)]
    pub fn advance(&mut self, peers: &mut Peers, cx: &mut Context) {
        cx.scheduler.set(Flag::Collectives, false);
        while let Some(news) = cx.mail.take_news() {
            self.hear(news, peers, cx);
        }
        if self.deaths != cx.mail.mourned.len() {
            self.doom_the_bereft(peers, cx);
        }
        if !self.agreements.is_empty() {
            self.agreements.advance(peers, cx);
        }
        self.groups
            .iter_mut()
            .filter(|state| !state.calls.is_empty())
            .for_each(|state| state.advance(peers, cx));
        // The sender may be one that could not be contacted when the group was revoked.
        while let Some((key, rank)) = cx.mail.take_early() {
            self.turn_away(key, rank, peers, cx);
        }
    }

    /// Lets no open one do any more.
    pub fn revoke_all(&mut self, cause: &Error, cx: &mut Context) {
        self.agreements.stop(cause, cx);
        self.groups
            .iter_mut()
            .filter(|state| !state.calls.is_empty())
            .for_each(|state| state.run.stop(cause));
    }

    /// Adds the open ones to `all`, with what each waits for.
    pub fn describe(&self, peers: &Peers, all: &mut Vec<Open>) {
        for Wait { name, awaited, .. } in self.agreements.waits() {
            all.extend(awaited.into_iter().map(|rank| Open::one(name, Some(rank), AWAITS_ENTRY)));
        }
        for state in &self.groups {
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
    /// An agreement's request ends at once.
    pub fn give_up(
        &mut self,
        request: Request,
        cause: &Error,
        peers: &mut Peers,
        cx: &mut Context,
    ) -> Option<Vec<usize>> {
        if let Some(key) = self.agreements.find(request) {
            self.agreements.give_up(key, cause, cx);
            return Some(Vec::new());
        }
        let is_its =
            |(_, completer): &(Call, Completer)| cx.completions.leads_to(completer, request);
        let state = self.groups.iter_mut().find(|state| state.calls.iter().any(is_its))?;
        state.revoke(cause.clone(), peers, cx);
        state.advance(peers, cx);
        Some(state.awaited(peers))
    }

    /// Frees the scratch memory that was not used since the last call, and says whether any is left.
    pub fn trim(&mut self) -> bool {
        self.groups.iter_mut().fold(false, |kept, state| kept | state.run.trim())
    }

    /// Whether one is open for which nobody waits.
    pub fn are_unattended(&self, completions: &Completions) -> bool {
        let calls = self.groups.iter().flat_map(|state| &state.calls).map(|it| Some(&it.1));
        calls
            .chain(self.agreements.waits().map(|it| it.completer))
            .any(|it| !is_awaited(it, completions))
    }
}
