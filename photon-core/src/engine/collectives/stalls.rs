//! Finding out whether a collective that has long been open can still end.
//!
//! Its member *inquires* of those that it waits for, whose libraries answer. One that has not entered it says
//! which ranks it knows to have gone, or revokes the group. If it is itself *stuck* in another group, it sends
//! an inquiry of its own along all who wait for each other, and one that comes back shows a deadlock (Chandy,
//! Misra and Haas).

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::Collectives;
use super::losses::{hearsay, known_losses, likeliest};
use super::run::cancel;
use super::wait::{Wait, is_awaited};
use crate::collective::consensus::{Fate, Losses};
use crate::collective::{Group, ranks};
use crate::engine::completions::Completer;
use crate::engine::context::Context;
use crate::engine::mail::{News, stir};
use crate::engine::peer::Peers;
use crate::engine::scheduler::Flag;
use crate::wire::note::Note;
use crate::{Error, ErrorKind, error};

/// The time between two looks at what is open.
const LOOK: Duration = Duration::from_millis(100);
/// What is open at so many looks has stalled.
const STALLED: u32 = 2;
/// Inquiries go out at a stall's first looks, and then once in so many.
const LOOKS_PER_ROUND: u32 = 5;
/// How many members an error names.
const NAMED: usize = 16;

#[derive(Default)]
pub struct Watch {
    /// Unless it is 0, the progress thread comes back unasked. Looks that find nothing open count it down.
    interest: u8,
    due: Duration,
    looks: u32,
    /// What the program had posted and received at the last look, and for how many that has not changed.
    work: u64,
    idle: u32,
    /// Whether it has probed in this round, and in the last.
    probed: [bool; 2],
    /// Those that wait for this rank in what it has not entered, by key, `agrees` and rank, with the last look
    /// at which they said so.
    inquirers: BTreeMap<(u64, bool, usize), u32>,
    /// The inquiries that have been sent on in this round, by origin, key and `agrees`.
    chased: BTreeSet<(usize, u64, bool)>,
}

impl Watch {
    /// Has the progress thread look at a call that stays open.
    #[inline(always)]
    pub fn begin(&mut self, cx: &Context) {
        if std::mem::replace(&mut self.interest, 2) == 0 {
            cx.env.host.wake_progress_thread(cx.env.index);
        }
    }
}

/// Sends a note that may as well be left out, since it is repeated, and has the peer's library read it.
pub fn tell(rank: usize, key: u64, note: &Note, peers: &mut Peers, cx: &mut Context) {
    let Some(peer) = peers.get_mut(rank).filter(|peer| peer.channel.is_heeded()) else { return };
    if peer.channel.link.is_open() && !peer.mailbox.has_letters() {
        peer.mailbox.add_note(key, &note.encode());
        peer.advance(cx, true);
    }
    cx.transport.wake_progress_thread(rank);
}

fn describe(group: &Group, size: usize) -> String {
    let members = ranks(group, size).unwrap_or_default();
    let mut named: Vec<_> = members.iter().take(NAMED).map(usize::to_string).collect();
    named.extend((members.len() > NAMED).then(|| format!("{} more", members.len() - NAMED)));
    format!("the group of the ranks [{}]", named.join(", "))
}

impl Collectives {
    fn waits<'a>(&'a self, peers: &'a Peers) -> impl Iterator<Item = Wait<'a>> {
        self.groups.iter().filter_map(|state| state.wait(peers)).chain(self.agreements.waits())
    }

    /// Those for which the program has waited, and done nothing else, for that part of the timeout.
    fn stuck<'a>(&'a self, part: u32, peers: &'a Peers, cx: &Context) -> Vec<Wait<'a>> {
        let patience =
            (cx.env.limits.timeout.div_duration_f64(LOOK) as u32).max(2 * LOOKS_PER_ROUND);
        let is_stuck = |wait: &Wait<'_>| {
            let is_probed =
                self.watch.probed[1] && matches!(wait.completer, Some(Completer::Event(_)));
            wait.looks.min(self.watch.idle) >= patience / part
                && (is_probed || is_awaited(wait.completer, &cx.completions))
        };
        self.waits(peers).filter(is_stuck).collect()
    }

    /// Whether [`look`](Self::look) has anything to do.
    pub fn is_look_due(&self, cx: &Context) -> bool {
        self.watch.interest > 0 && cx.env.host.now() >= self.watch.due
    }

    /// When it will have, by the host's clock.
    pub fn next_look(&self) -> Option<Duration> {
        (self.watch.interest > 0).then_some(self.watch.due)
    }

    /// Inquires for what has stalled. `work` changes whenever the program posts or receives something.
    pub fn look(&mut self, work: u64, peers: &mut Peers, cx: &mut Context) {
        let watch = &mut self.watch;
        (watch.due, watch.looks) = (cx.env.host.now() + LOOK, watch.looks.wrapping_add(1));
        let has_worked = std::mem::replace(&mut watch.work, work) != work;
        watch.idle = if has_worked { 0 } else { watch.idle.saturating_add(1) };
        // A stir makes a probe due, and wakes a program that sleeps.
        watch.probed[0] |= !cx.scheduler.is_due();
        let is_round = watch.looks.is_multiple_of(LOOKS_PER_ROUND);
        if is_round {
            watch.probed = [false, watch.probed[0]];
            watch.chased.clear();
            watch.inquirers.retain(|_, look| watch.looks.wrapping_sub(*look) < 3 * LOOKS_PER_ROUND);
        }
        self.agreements.look(is_round, peers);
        for state in self.groups.iter_mut().filter(|state| !state.calls.is_empty()) {
            state.looks = state.looks.saturating_add(1);
            // A member that has given the group up does not wait for the slowest to hear of it.
            let is_wanted =
                |error: &Error| !matches!(error.kind(), ErrorKind::PeerLost | ErrorKind::PeerLeft);
            if let Some(error) =
                state.run.fate(peers).filter(|it| state.looks > STALLED && is_wanted(it))
            {
                state.revoke(error, peers, cx);
            }
        }
        let mut notes = Vec::new();
        let mut is_idle = true;
        for Wait { key, agrees, looks, awaited, .. } in self.waits(peers) {
            is_idle = false;
            if looks >= STALLED && (is_round || looks < LOOKS_PER_ROUND) {
                let fate =
                    self.state(key).filter(|_| !agrees).and_then(|state| state.run.fate(peers));
                let note = fate
                    .map_or(Note::Inquiry { agrees, origin: None, is_indirect: false }, Note::Doom);
                notes.push((key, note, awaited));
            }
        }
        self.watch.interest -= u8::from(is_idle);
        for (key, note, ranks) in notes {
            ranks.into_iter().for_each(|rank| tell(rank, key, &note, peers, cx));
            stir(&mut cx.scheduler);
        }
    }

    /// Acts on what `from` has said of a group.
    #[cold]
    pub(super) fn hear(
        &mut self,
        (key, from, news): (u64, usize, News),
        peers: &mut Peers,
        cx: &mut Context,
    ) {
        if cx.scheduler.is_raised(Flag::Closed) {
            return;
        }
        match news {
            News::Note(Note::Vote(turn, vote)) => {
                if let Some(peer) = peers.get_mut(from) {
                    self.agreements.take((key, turn), vote, peer, cx);
                }
            }
            News::Note(Note::Inquiry { agrees, origin, is_indirect }) => {
                let has_used = if agrees {
                    self.agreements.has_decided(key)
                } else {
                    self.state(key).is_some()
                };
                if !(is_indirect && has_used) {
                    self.answer((key, agrees, from), origin, peers, cx);
                }
            }
            News::Note(Note::Gone(mut losses)) => {
                losses.retain(|&rank, _| rank < cx.env.layout.ranks && rank != cx.env.rank);
                cx.mail
                    .rumours
                    .extend(losses.iter().filter(|it| *it.1 == Fate::Lost).map(|it| it.0));
                let Some(group) = self.state(key).map(|state| state.run.group()) else { return };
                let members = losses.into_iter().filter(|it| group.index(it.0).is_some());
                if let Some(error) = likeliest(members.map(|(rank, fate)| hearsay(rank, fate))) {
                    self.doom(key, error, peers, cx);
                }
            }
            News::Note(Note::Doom(error)) => {
                self.doom(key, error, peers, cx);
                self.turn_away(key, from, peers, cx);
            }
            News::Note(Note::Deadlock(error)) => self.break_deadlock(None, &error, peers, cx),
            News::Revoked(error) => {
                if error.kind() == ErrorKind::Deadlock {
                    self.break_deadlock(Some(key), &error, peers, cx);
                }
                self.doom(key, error, peers, cx);
                if !self.is_running(key) {
                    cancel(key, from, peers, cx);
                }
            }
        }
    }

    fn answer(
        &mut self,
        inquirer @ (key, agrees, from): (u64, bool, usize),
        origin: Option<usize>,
        peers: &mut Peers,
        cx: &mut Context,
    ) {
        let own = cx.env.rank;
        let is_absent = !if agrees { self.agreements.has(key) } else { self.is_running(key) };
        if is_absent && !agrees {
            if self.turn_away(key, from, peers, cx) {
                return;
            }
            let losses: Losses = known_losses(peers).collect();
            if !losses.is_empty() {
                tell(from, key, &Note::Gone(losses), peers, cx);
            }
        }
        if is_absent && self.watch.interest > 0 {
            self.watch.inquirers.insert(inquirer, self.watch.looks);
        }
        let stuck = self.stuck(1, peers, cx);
        let Some((wait, chased)) = stuck.first().zip(origin.or(is_absent.then_some(own))) else {
            return;
        };
        if origin == Some(own) && is_absent {
            let error = error!(
                Deadlock,
                "ranks wait for each other in different groups: rank {own} has called {} on {}, and \
                 rank {from} waits for it in a call that it has not made. The members of a group must \
                 agree on who is in it, and on the order of their calls",
                wait.name,
                describe(wait.group, cx.env.layout.ranks)
            );
            return self.break_deadlock(None, &error.with_peer(from), peers, cx);
        }
        // A call that this rank has entered is held up by its own members alone, and any other by all that is stuck.
        let mut notes = Vec::new();
        for wait in stuck.iter().filter(|it| is_absent || (it.key, it.agrees) == (key, agrees)) {
            let note = |is_indirect| Note::Inquiry {
                agrees: wait.agrees,
                origin: Some(chased),
                is_indirect,
            };
            let direct = wait.awaited.iter().map(|&rank| (rank, note(false)));
            let is_member = is_absent && wait.group.index(from).is_some();
            let indirect = (is_member && origin.is_none() && !wait.awaited.contains(&from))
                .then(|| (from, note(true)));
            notes.push((wait.key, wait.agrees, Vec::from_iter(direct), indirect));
        }
        for (key, agrees, mut direct, indirect) in notes {
            if !self.watch.chased.insert((chased, key, agrees)) {
                direct.clear();
            }
            direct
                .into_iter()
                .chain(indirect)
                .for_each(|(rank, note)| tell(rank, key, &note, peers, cx));
        }
    }

    /// Fails what is stuck here and what waits for this rank, whose members do the same. A group's agreement
    /// goes on if the group is `revoked` or about to be, since that frees the members which it lacks.
    fn break_deadlock(
        &mut self,
        revoked: Option<u64>,
        error: &Error,
        peers: &mut Peers,
        cx: &mut Context,
    ) {
        let stuck = self.stuck(2, peers, cx).into_iter().map(|it| (it.key, it.agrees, it.awaited));
        let mut all: Vec<_> = stuck.collect();
        if all.is_empty() {
            return;
        }
        let inquirers = std::mem::take(&mut self.watch.inquirers).into_keys();
        all.extend(inquirers.map(|(key, agrees, rank)| (key, agrees, vec![rank])));
        let revoked: Vec<_> = all.iter().filter(|it| !it.1).map(|it| it.0).chain(revoked).collect();
        for (key, agrees, ranks) in all {
            if !agrees {
                self.doom(key, error.clone(), peers, cx);
                self.state_mut(key)
                    .into_iter()
                    .for_each(|state| state.revoke(error.clone(), peers, cx));
                ranks.into_iter().for_each(|rank| _ = self.turn_away(key, rank, peers, cx));
            } else if !revoked.contains(&key) {
                self.agreements.give_up(key, error, cx);
                let note = Note::Deadlock(error.clone());
                ranks.into_iter().for_each(|rank| tell(rank, key, &note, peers, cx));
            }
        }
    }

    /// Tells the peers of the deaths that this rank knows of, so that none takes its finalize for the cause
    /// of a failure.
    pub fn say_goodbye(peers: &mut Peers, cx: &mut Context) {
        let dead: Losses = known_losses(peers).filter(|it| it.1 == Fate::Lost).collect();
        if !dead.is_empty() {
            let note = Note::Gone(dead);
            peers
                .contacted()
                .to_vec()
                .into_iter()
                .for_each(|rank| tell(rank, u64::MAX, &note, peers, cx));
        }
    }
}
