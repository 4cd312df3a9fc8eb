//! Running each group's agreements, one after the other, by their [consensus](crate::collective::consensus).
//!
//! They travel in notes, so they need nothing of the group's collectives, and they hold none of the caller's
//! memory. So one that its caller has given up goes on, and the next call of its kind takes it up again.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use super::losses::{fate_of, known_losses, mourn};
use super::wait::Wait;
use crate::collective::consensus::{Consensus, Fate, Step, Verdict, Vote};
use crate::collective::{Agreement, Group, Purpose};
use crate::counters::Stat;
use crate::engine::completions::{Completer, Request};
use crate::engine::context::Context;
use crate::engine::peer::{Peer, Peers};
use crate::engine::scheduler::Flag;
use crate::wire::note::Note;
use crate::{Data, Error, Result, error};

/// What has become of the caller.
enum Caller {
    Waits(Completer),
    MayReturn,
    Gone,
}

struct Call {
    group: Group,
    /// The number of members, and this one's place.
    place: (usize, usize),
    purpose: Purpose,
    caller: Caller,
}

/// One group's agreements.
#[derive(Default)]
struct Series {
    calls: VecDeque<Call>,
    /// The first call's, and how often it has been looked at.
    running: Option<Box<Consensus>>,
    looks: u32,
    /// The ranks with which it has lately tried to make first contact.
    called: BTreeSet<usize>,
    /// How many have been decided. Only the last can still be open on a member that has not gone.
    turn: u64,
    last: Verdict,
    /// Its result, if its caller may return.
    unclaimed: Option<(Purpose, Result<Data>)>,
    /// The votes that have yet to be taken, with their senders and their turns.
    votes: Vec<(usize, u64, Vote)>,
}

#[derive(Default)]
pub struct Agreements {
    by_key: BTreeMap<u64, Series>,
    /// The keys of those that have calls.
    open: Vec<u64>,
}

fn send(key: u64, turn: u64, vote: Vote, peer: &mut Peer, cx: &mut Context) {
    let bytes = Note::Vote(turn, vote).encode();
    peer.channel.stats.count(Stat::CollectiveMessages);
    peer.channel.stats.add(Stat::CollectiveBytes, bytes.len());
    peer.mailbox.add_note(key, &bytes);
    peer.advance(cx, true);
}

/// Says whether a rank has gone, and contacts it unless one of those `called` has just declined that.
fn watch(
    rank: usize,
    called: &mut BTreeSet<usize>,
    peers: &mut Peers,
    cx: &mut Context,
) -> Result<Option<Fate>> {
    if peers.is_untouched(rank) && !called.insert(rank) {
        let error = error!(
            Exhausted,
            "rank {rank} cannot be contacted now: a rank is short of descriptors or memory"
        );
        return Err(error.with_peer(rank));
    }
    let contacted = peers.contact(rank, cx).map(drop);
    peers.get(rank).and_then(fate_of).map_or(contacted.map(|()| None), |fate| Ok(Some(fate)))
}

impl Call {
    /// Fails the caller, who may return.
    fn give_up(&mut self, error: &Error, cx: &mut Context) {
        if let Caller::Waits(_) = self.caller
            && let Caller::Waits(completer) = std::mem::replace(&mut self.caller, Caller::MayReturn)
        {
            cx.completions.end_collective(completer, Err(error.clone()));
            cx.scheduler.note_activity();
            cx.scheduler.want_progress_thread();
        }
    }

    fn result(&self, turn: u64, verdict: &Verdict, own: usize) -> Result<Data> {
        let name = self.purpose.name();
        if verdict.gone.contains_key(&self.place.1) {
            let error = error!(PeerLost, "{name} has failed: the others have given rank {own} up");
            return Err(error.with_peer(own));
        } else if verdict.calls != self.purpose.bit() {
            return Err(error!(
                InvalidArgument,
                "some members called agree where others called shrink: a group's members must make \
                 the same calls in the same order"
            ));
        }
        let lost = verdict.gone.keys().map(|&member| self.group.rank(member));
        Ok(Agreement::encode(verdict.value, turn, lost))
    }
}

impl Series {
    fn advance(&mut self, key: u64, peers: &mut Peers, cx: &mut Context) {
        while let Some(call) = self.calls.front_mut() {
            let (group, turn) = (&call.group, self.turn);
            let consensus = self.running.get_or_insert_with(|| {
                let members =
                    known_losses(peers).filter_map(|(rank, fate)| Some((group.index(rank)?, fate)));
                let (value, calls) = (call.purpose.value(), call.purpose.bit());
                let own = Verdict { value, calls, gone: members.collect() };
                Box::new(Consensus::new(call.place.0, call.place.1, own))
            });
            for (rank, _, vote) in self.votes.extract_if(.., |vote| vote.1 == turn) {
                group.index(rank).inspect(|&member| consensus.take(member, vote));
            }
            let mut votes = Vec::new();
            let watch = |member| watch(group.rank(member), &mut self.called, peers, cx);
            let outcome = consensus.advance(watch, &mut votes);
            for (member, vote) in votes {
                if let Some(peer) = peers.get_mut(group.rank(member)) {
                    send(key, turn, vote, peer, cx);
                }
            }
            for (&member, _) in consensus.proposal().gone.iter().filter(|it| *it.1 == Fate::Lost) {
                mourn(group.rank(member), None, peers, cx);
            }
            if !consensus.is_decided() {
                if let (Caller::Waits(completer), [member, ..]) =
                    (&call.caller, consensus.awaited())
                {
                    cx.completions.redirect(completer, group.rank(*member));
                }
                return outcome.unwrap_or_else(|error| call.give_up(&error, cx));
            }
            (self.last, self.turn, self.looks) = (consensus.proposal().clone(), turn + 1, 0);
            let (purpose, result) = (call.purpose, call.result(turn, &self.last, cx.env.rank));
            (self.running, self.called) = Default::default();
            match self.calls.pop_front().map(|call| call.caller) {
                Some(Caller::Waits(completer)) => cx.completions.end_collective(completer, result),
                Some(Caller::MayReturn) => self.unclaimed = Some((purpose, result)),
                _ => {}
            }
            cx.scheduler.note_activity();
        }
    }
}

impl Agreements {
    pub fn is_empty(&self) -> bool {
        self.open.is_empty()
    }

    pub fn has(&self, key: u64) -> bool {
        self.open.contains(&key)
    }

    /// Whether this member has ever seen one of that group through.
    pub fn has_decided(&self, key: u64) -> bool {
        self.by_key.get(&key).is_some_and(|series| series.turn > 0)
    }

    /// Adds a call, or gives the one that its caller had given up to the `completer`.
    pub fn start(
        &mut self,
        (key, group, place): (u64, &Group, (usize, usize)),
        purpose: Purpose,
        completer: Completer,
        cx: &mut Context,
    ) {
        cx.completions.begin_collective(&completer);
        let series = self.by_key.entry(key).or_default();
        series.called.clear();
        if let Some((_, result)) = series.unclaimed.take().filter(|it| it.0.bit() == purpose.bit())
        {
            return cx.completions.end_collective(completer, result);
        }
        if let Some(last) =
            series.calls.back_mut().filter(|it| matches!(it.caller, Caller::MayReturn))
        {
            if last.purpose.bit() == purpose.bit() {
                return last.caller = Caller::Waits(completer);
            }
            last.caller = Caller::Gone;
        }
        self.open.extend(series.calls.is_empty().then_some(key));
        let (group, caller) = (group.clone(), Caller::Waits(completer));
        series.calls.push_back(Call { group, place, purpose, caller });
    }

    /// Keeps a vote, or answers it if this member has decided.
    pub fn take(&mut self, (key, turn): (u64, u64), vote: Vote, from: &mut Peer, cx: &mut Context) {
        let series = self.by_key.entry(key).or_default();
        if turn >= series.turn {
            series.votes.push((from.rank(), turn, vote));
        } else if turn + 1 == series.turn && !matches!(vote.step, Step::Commit) {
            send(key, turn, Vote { step: Step::Commit, verdict: series.last.clone() }, from, cx);
        }
    }

    #[inline(never)]
    pub fn advance(&mut self, peers: &mut Peers, cx: &mut Context) {
        if cx.scheduler.is_raised(Flag::Closed) {
            return self
                .stop(&error!(Finalized, "this rank finalized before the agreement ended"), cx);
        }
        self.open.retain(|&key| {
            let Some(series) = self.by_key.get_mut(&key) else { return false };
            series.advance(key, peers, cx);
            !series.calls.is_empty()
        });
    }

    /// Ends all. Whoever calls this gives up the peers.
    pub fn stop(&mut self, cause: &Error, cx: &mut Context) {
        for key in std::mem::take(&mut self.open) {
            self.give_up(key, cause, cx);
            self.by_key.remove(&key);
        }
    }

    /// Fails the callers that wait for a group's agreements.
    pub fn give_up(&mut self, key: u64, cause: &Error, cx: &mut Context) {
        let calls = self.by_key.get_mut(&key).into_iter().flat_map(|series| &mut series.calls);
        calls.for_each(|call| call.give_up(cause, cx));
    }

    fn series(&self) -> impl Iterator<Item = (u64, &Series)> {
        self.open.iter().filter_map(|&key| Some((key, self.by_key.get(&key)?)))
    }

    /// The key of the group whose agreement a request waits for.
    pub fn find(&self, request: Request) -> Option<u64> {
        let is_its = |call: &Call| matches!(call.caller, Caller::Waits(Completer::Request(its)) if its == request);
        self.series().find(|(_, series)| series.calls.iter().any(is_its)).map(|(key, _)| key)
    }

    /// Counts a look. With `repeat`, the last votes go again to those that are awaited, since a first contact
    /// that fails for lack of descriptors drops what waits for it.
    pub fn look(&mut self, repeat: bool, peers: &Peers) {
        for key in &self.open {
            let Some(Series { calls, running, looks, called, .. }) = self.by_key.get_mut(key)
            else {
                continue;
            };
            *looks = looks.saturating_add(1);
            if let (Some(call), Some(consensus)) =
                (calls.front(), running.as_mut().filter(|_| repeat))
            {
                called.clear();
                let rank = |member| call.group.rank(member);
                consensus.repeat(|member| {
                    peers.get(rank(member)).is_none_or(|it| !it.mailbox.has_letters())
                });
            }
        }
    }

    /// The first open one of each group.
    pub fn waits(&self) -> impl Iterator<Item = Wait<'_>> {
        self.series().filter_map(|(key, series)| {
            let (call, members) = (series.calls.front()?, series.running.as_ref()?.awaited());
            let callers = series.calls.iter().map(|call| &call.caller);
            Some(Wait {
                key,
                agrees: true,
                name: call.purpose.name(),
                group: &call.group,
                looks: series.looks,
                completer: callers
                    .filter_map(|it| if let Caller::Waits(it) = it { Some(it) } else { None })
                    .next(),
                awaited: members.iter().map(|&member| call.group.rank(member)).collect(),
            })
        })
    }
}
