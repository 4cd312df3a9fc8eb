//! Carrying out the schedule of a group's oldest call.

use super::call::Call;
use super::losses::{for_caller, gone_members, hearsay, likeliest};
use crate::collective::consensus::Fate;
use crate::collective::schedule::{Action, Opening, Piece, Schedule, Space};
use crate::collective::{Group, Plan, Team};
use crate::counters::Stat;
use crate::coverage::Path;
use crate::engine::context::Context;
use crate::engine::control::take_collective;
use crate::engine::errors::{garbage, left, no_memory};
use crate::engine::mail::{Report, stir};
use crate::engine::peer::{Peer, Peers};
use crate::engine::proto::collective::{Expectation, Letter, UNASKED};
use crate::engine::proto::rendezvous::{Fold, Sink};
use crate::engine::scheduler::Flag;
use crate::memory::Span;
use crate::wire::MAX_PAYLOAD;
use crate::wire::collective::Head;
use crate::{Data, Error, ErrorKind, Result, error};

/// How many transfers a call has open at a time.
const OPEN_TRANSFERS: usize = 32;
/// What all other members may send one unasked, outside the opening.
const UNASKED_IN_ALL: usize = 2 << 20;
/// The longest message that goes unasked to a neighbour that could read it in place.
const UNASKED_IF_READABLE: usize = 32 << 10;
/// How many bytes one step copies.
const COPY_STEP: usize = 2 << 20;
/// It does so in pieces, because glibc takes a slower loop for a copy that is longer than a core's cache.
const COPY_PIECE: usize = 256 << 10;

pub struct Run {
    group: Group,
    team: Team,
    /// What this member's messages say of its call.
    head: Head,
    schedule: Schedule,
    /// The call whose first pass that is, and whether it was in place.
    laid_out: Option<(Head, bool)>,
    /// The number of the pass, if a call has begun, its next action, and how much of that is done.
    pass: Option<usize>,
    next: usize,
    copied: usize,
    /// The transfers that have yet to be reported, and the rank of the last receive.
    open: usize,
    awaited: Option<usize>,
    /// Whether the opening is over, and whether the word that is awaited in it speaks for all members.
    agreed: bool,
    whole: bool,
    /// Why the call fails on all members. The opening goes on, empty, so that all hear of it.
    objection: Option<Error>,
    /// Why none of the group's calls can end well any more.
    revoked: Option<Error>,
    /// The same for those that have not begun.
    doom: Option<Error>,
    /// Only its capacity is used.
    scratch: Vec<u8>,
    /// The input of a short reduction in place, which a failure puts back.
    original: Vec<u8>,
    used_lately: bool,
}

impl Run {
    pub fn new(key: u64, group: Group, team: Team) -> Self {
        let (schedule, pass, next, copied, open, awaited, agreed, whole) = Default::default();
        let (objection, revoked, scratch, original, used_lately) = Default::default();
        let head = Head { key, ..Head::default() };
        Self {
            group,
            team,
            head,
            schedule,
            laid_out: None,
            pass,
            next,
            copied,
            open,
            awaited,
            agreed,
            whole,
            objection,
            revoked,
            doom: None,
            scratch,
            original,
            used_lately,
        }
    }

    pub fn key(&self) -> u64 {
        self.head.key
    }

    pub fn group(&self) -> &Group {
        &self.group
    }

    pub fn is_revoked(&self) -> bool {
        self.revoked.is_some()
    }

    pub fn is_doomed(&self) -> bool {
        self.doom.is_some()
    }

    /// Fails the calls that have not begun.
    pub fn doom(&mut self, cause: Error) {
        self.doom = likeliest(self.doom.take().into_iter().chain([cause]));
    }

    /// Why a call that begins now would fail. A member that has gone cannot have seen such a one through.
    #[cold]
    pub fn fate(&self, peers: &Peers) -> Option<Error> {
        let known = self.doom.iter().chain(gone_members(&self.group, peers));
        self.revoked.clone().or_else(|| likeliest(known.cloned()))
    }

    pub fn awaited(&self) -> Option<usize> {
        self.awaited
    }

    /// As [`Collectives::trim`](super::Collectives::trim).
    pub fn trim(&mut self) -> bool {
        if !std::mem::take(&mut self.used_lately) && self.pass.is_none() {
            (self.scratch, self.original, self.schedule, self.laid_out) = Default::default();
        }
        self.scratch.capacity() > UNASKED
    }

    /// Takes a call as far as it goes now, and gives its result once nothing uses its memory any more.
    #[inline(always)]
    pub fn advance(
        &mut self,
        call: &mut Call,
        spin: bool,
        peers: &mut Peers,
        cx: &mut Context,
    ) -> Option<Result<Data>> {
        if self.pass.is_none() {
            self.original.clear();
            if let Some(input) = call.restorable(UNASKED) {
                // SAFETY: the call's arrays stay until it has ended.
                self.original.extend_from_slice(unsafe { input.as_slice() });
            }
            self.begin(&call.plan, peers, cx);
        }
        loop {
            while self.open > 0
                && let Some(report) = cx.mail.take_report(self.head.key)
            {
                self.open -= 1;
                self.take(report, &call.plan, peers, cx);
            }
            if cx.scheduler.is_raised(Flag::Closed) {
                self.revoke(
                    error!(Finalized, "this rank finalized before the collective ended"),
                    Some(&call.plan),
                    peers,
                    cx,
                );
            }
            let waits = self.revoked.is_some() || self.open >= OPEN_TRANSFERS;
            match self.schedule.actions.get(self.next) {
                Some(Action::Wait | Action::Verdict) | None if self.open > 0 => {}
                _ if waits && self.open > 0 => {}
                _ if waits || (self.agreed && self.objection.is_some()) => break,
                Some(&action) => match self.act(action, call, spin, peers, cx) {
                    true => continue,
                    false => return None,
                },
                None if self.schedule.more => {
                    self.lay_out(&call.plan, self.pass.map_or(0, |pass| pass + 1));
                    continue;
                }
                None => break,
            }
            if !cx.mail.has_report(self.head.key) {
                return None;
            }
        }
        (self.pass, self.awaited) = (None, None);
        cx.scheduler.note_activity();
        let Some(error) = self.revoked.clone().or(self.objection.take()) else {
            return Some(Ok(call.finish()));
        };
        if !self.original.is_empty() {
            // SAFETY: those bytes were taken from there.
            unsafe { Span::of_slice(&self.original).copy_to(call.arrays[1]) };
        }
        Some(Err(for_caller(error, &self.group, peers, cx)))
    }

    #[inline(always)]
    fn begin(&mut self, plan: &Plan, peers: &mut Peers, cx: &mut Context) {
        (self.head.code, self.head.word, self.agreed, self.used_lately) =
            (plan.code(), plan.word(), false, true);
        // Programs repeat their calls, and a head tells all of one that has no lists.
        let layout = (!plan.has_lists()).then_some((self.head, plan.in_place));
        if std::mem::replace(&mut self.laid_out, layout) != layout || layout.is_none() {
            self.lay_out(plan, 0);
        }
        (self.pass, self.next) = (Some(0), 0);
        if self.scratch.capacity() < self.schedule.scratch {
            self.grow_scratch(cx);
        }
        if cx.scheduler.is_raised(Flag::Bereft)
            && let Some(gone) = self.fate(peers)
        {
            self.revoke(failed_by(&gone), Some(plan), peers, cx);
        }
    }

    #[cold]
    fn grow_scratch(&mut self, cx: &mut Context) {
        let (len, rank) = (self.schedule.scratch, cx.env.rank);
        self.scratch = Vec::new();
        let lacking = |_| {
            no_memory(format_args!("give a collective {len} bytes on rank {rank}")).with_peer(rank)
        };
        self.objection = self.scratch.try_reserve_exact(len.max(4096)).map_err(lacking).err();
        // It gives the memory back later.
        if len > UNASKED {
            cx.scheduler.want_progress_thread();
        }
    }

    fn lay_out(&mut self, plan: &Plan, pass: usize) {
        self.schedule.lay_out(plan, &self.team, pass);
        self.laid_out = self.laid_out.filter(|_| pass == 0);
        assert!(pass == 0 || self.schedule.scratch <= self.scratch.capacity());
        (self.pass, self.next) = (Some(pass), 0);
    }

    /// Does the next action, or as much of it as one step may. Says whether the next may follow at once.
    #[inline(always)]
    fn act(
        &mut self,
        action: Action,
        call: &Call,
        spin: bool,
        peers: &mut Peers,
        cx: &mut Context,
    ) -> bool {
        let (plan, scratch, objects) =
            (&call.plan, self.scratch.as_mut_ptr(), self.objection.is_some());
        let at = |Piece { space, at, .. }| match space {
            Space::Input => call.arrays[0].wrapping_add(at),
            Space::Output => call.arrays[1].wrapping_add(at),
            Space::Scratch => scratch.wrapping_add(at),
        };
        // SAFETY: a schedule stays inside the call's extents and its scratch memory, which all stay put
        // until every transfer has been reported.
        let bytes = |piece: Piece| unsafe { Span::of_raw(at(piece), piece.len, None) };
        let sink = |to, fold: Option<(Piece, bool)>| {
            let fold = plan.operator.zip(fold).map(|(operator, (with, from_lower))| Fold {
                operator,
                with: at(with),
                from_lower,
            });
            if objects { Sink::NOWHERE } else { Sink { to: at(to), fold } }
        };
        // No arm gives a value. Copying one could wait for the store of a record, which a neighbour shares.
        match action {
            Action::Wait => {}
            Action::Verdict => {
                if plan.is_balanced() && self.head.word != 0 {
                    self.objection.get_or_insert_with(|| unbalanced(plan));
                }
                self.agreed = true;
            }
            Action::Copy { .. } | Action::Fold { .. } if objects => {}
            Action::Copy { from, to } if at(from) == at(to) => {}
            Action::Copy { from, to } => {
                let end = from.len.min(self.copied + COPY_STEP);
                while self.copied < end {
                    let piece = bytes(from).split_at(self.copied).1.split_at(COPY_PIECE).0;
                    // SAFETY: as above.
                    unsafe { piece.copy_to(at(to).add(self.copied)) };
                    self.copied += piece.len;
                }
                if self.copied < from.len {
                    stir(&mut cx.scheduler);
                    return false;
                }
                self.copied = 0;
            }
            Action::Fold { lower, higher, to } => {
                // SAFETY: as above.
                if let Err(error) = unsafe { sink(to, Some((higher, true))).take(0, bytes(lower)) }
                {
                    self.take_trouble(Report::Failed(error), plan, peers, cx);
                }
            }
            Action::Send { to, from, folded, opening } => {
                if let Some(peer) = self.reach(to, plan, peers, cx) {
                    self.send(peer, bytes(from), (folded, opening), plan, cx);
                }
            }
            Action::Receive { from, into, fold, opening } => {
                let (head, any_word, sink) = (self.head, plan.is_balanced(), sink(into, fold));
                let expectation = Expectation { head, any_word, len: into.len, sink };
                self.whole = opening == Opening::Whole;
                // SAFETY: as above.
                let report = self
                    .reach(from, plan, peers, cx)
                    .and_then(|peer| unsafe { self.receive(peer, &expectation, spin, cx) });
                report.into_iter().for_each(|report| self.take(report, plan, peers, cx));
            }
        }
        self.next += 1;
        true
    }

    /// The peer that is a member. If it cannot be contacted, the group is revoked.
    #[inline(always)]
    fn reach<'a>(
        &mut self,
        member: usize,
        plan: &Plan,
        peers: &'a mut Peers,
        cx: &mut Context,
    ) -> Option<&'a mut Peer> {
        let rank = self.group.rank(member);
        if peers.is_untouched(rank)
            && let Err(error) = peers.contact(rank, cx)
        {
            self.take_trouble(Report::Failed(error), plan, peers, cx);
            return peers.get_mut(rank).filter(|peer| !peer.channel.link.is_dormant());
        }
        peers.get_mut(rank)
    }

    #[inline(always)]
    fn send(
        &mut self,
        peer: &mut Peer,
        bytes: Span<'static>,
        (folded, opening): (bool, Opening),
        plan: &Plan,
        cx: &mut Context,
    ) {
        let mut unasked = UNASKED;
        if bytes.len > MAX_PAYLOAD && opening == Opening::No {
            unasked = unasked.min(UNASKED_IN_ALL / plan.members);
        }
        if bytes.len > MAX_PAYLOAD
            && !folded
            && peer.channel.link.kernel(&mut cx.transport).is_some()
        {
            unasked = unasked.min(UNASKED_IF_READABLE);
        }
        peer.channel.stats.count(Stat::CollectiveMessages);
        peer.channel.stats.add(Stat::CollectiveBytes, bytes.len);
        let elements = plan.operator.as_ref().map(|operator| (operator.size(), folded));
        let over = match &self.objection {
            None => peer.send_letter(self.head, Letter::Bytes(bytes, elements, unasked), cx),
            Some(error) => peer.send_letter(self.head, Letter::Objection(error.clone()), cx),
        };
        self.open += usize::from(!over);
    }

    /// Gives the report, if the message comes within a moment.
    ///
    /// # Safety
    /// As for [`Peer::expect`].
    #[inline(always)]
    unsafe fn receive(
        &mut self,
        peer: &mut Peer,
        expectation: &Expectation,
        spin: bool,
        cx: &mut Context,
    ) -> Option<Report> {
        self.awaited = Some(peer.rank());
        let is_next =
            self.open == 0 && peer.mailbox.is_clear() && cx.scheduler.is_polled(peer.rank());
        if spin
            && is_next
            && expectation.len <= peer.channel.link.longest_whole()
            && let Some(report) = take_collective(peer, expectation, cx)
        {
            return Some(report);
        }
        self.open += 1;
        // SAFETY: the caller's.
        unsafe { peer.expect(*expectation, cx) };
        None
    }

    #[inline(always)]
    fn take(&mut self, report: Report, plan: &Plan, peers: &mut Peers, cx: &mut Context) {
        match report {
            Report::Received(word) if plan.is_balanced() && !self.agreed => {
                self.head.word = if self.whole { word } else { self.head.word.wrapping_add(word) };
            }
            Report::Sent | Report::Received(_) => {}
            other => self.take_trouble(other, plan, peers, cx),
        }
    }

    #[cold]
    fn take_trouble(&mut self, report: Report, plan: &Plan, peers: &mut Peers, cx: &mut Context) {
        match report {
            Report::Differs(rank, head) if !self.agreed => {
                let [ours, theirs] =
                    [self.head, head].map(|head| Plan::describe(head.code, head.word));
                let own = cx.env.rank;
                self.objection.get_or_insert(match ours == theirs {
                    true => unbalanced(plan),
                    false => error!(InvalidArgument, "rank {own} called {ours} where rank {rank} called {theirs}: a group's members must \
                     make the same calls in the same order"),
                });
            }
            Report::Objection(error) if !self.agreed => _ = self.objection.get_or_insert(error),
            Report::Differs(rank, _) => {
                self.revoke(failed_by(&garbage(rank, "control ring")), Some(plan), peers, cx)
            }
            Report::Objection(error) | Report::Failed(error) => {
                self.revoke(failed_by(&error), Some(plan), peers, cx)
            }
            Report::Sent | Report::Received(_) => {}
        }
    }

    /// Does no more, and tells every member that may wait for this one. The plan is the running call's.
    #[cold]
    pub fn revoke(
        &mut self,
        mut error: Error,
        plan: Option<&Plan>,
        peers: &mut Peers,
        cx: &mut Context,
    ) {
        if self.revoked.is_some() {
            return;
        }
        if error.kind() == ErrorKind::PeerLeft {
            let rumour = cx.mail.rumours.iter().find(|&&rank| self.group.index(rank).is_some());
            let others =
                self.fate(peers).into_iter().chain(rumour.map(|&it| hearsay(it, Fate::Lost)));
            error = likeliest([error.clone()].into_iter().chain(others))
                .map_or(error, |it| failed_by(&it));
        }
        tracing::debug!(%error, "a group is revoked");
        self.revoked = Some(error);
        let (mut partners, mut later) = (Vec::from_iter(self.team.partners()), Schedule::default());
        if let Some(plan) = plan {
            // No algorithm meets new partners in more passes than it has members.
            for pass in (0..=plan.members).map(|ahead| self.pass.unwrap_or(0) + ahead) {
                later.lay_out(plan, &self.team, pass);
                partners.extend(later.actions.iter().filter_map(|action| match *action {
                    Action::Send { to: member, .. } | Action::Receive { from: member, .. } => {
                        Some(member)
                    }
                    _ => None,
                }));
                if !later.more {
                    break;
                }
            }
        }
        partners.sort_unstable();
        partners.dedup();
        for rank in peers.contacted().to_vec() {
            self.open -= cancel(self.head.key, rank, peers, cx);
        }
        partners.into_iter().for_each(|member| self.turn_away(self.group.rank(member), peers, cx));
    }

    /// Does no more. Whoever calls this gives up the peers.
    pub fn stop(&mut self, cause: &Error) {
        self.revoked.get_or_insert_with(|| cause.clone());
    }

    /// If the group is revoked, tells `rank` so, and drops what it has sent.
    pub fn turn_away(&mut self, rank: usize, peers: &mut Peers, cx: &mut Context) {
        if let Some(error) = &self.revoked {
            self.open -= turn_away(self.head.key, error, rank, peers, cx);
        }
    }
}

/// Tells `rank` that a group is revoked, and drops what it has sent. Returns how many reports that spares.
pub fn turn_away(
    key: u64,
    error: &Error,
    rank: usize,
    peers: &mut Peers,
    cx: &mut Context,
) -> usize {
    Path::Revoke.taken();
    let error = for_others(error, cx.env.rank);
    // It hears of a finalize anyway, unless that waits for its answer to an offer.
    if (!cx.scheduler.is_raised(Flag::Closed)
        || peers.get(rank).is_some_and(|peer| !peer.sending.is_idle()))
        && let Ok(peer) = peers.contact(rank, cx)
    {
        peer.send_letter(Head { key, ..Head::default() }, Letter::Revoke(error), cx);
    }
    cancel(key, rank, peers, cx)
}

pub fn cancel(key: u64, rank: usize, peers: &mut Peers, cx: &mut Context) -> usize {
    let Some(peer) = peers.get_mut(rank) else { return 0 };
    let spared = peer.mailbox.cancel(key, &mut peer.receiving);
    peer.advance(cx, true);
    spared
}

/// What the other members are told of an error. One without a peer is about this rank, which is not lost.
fn for_others(error: &Error, own: usize) -> Error {
    match (error.peer(), error.kind()) {
        (_, ErrorKind::Finalized) => failed_by(&left(own)),
        (Some(_), _) => error.clone(),
        (None, ErrorKind::PeerLost) => error!(Transport, "{error}").with_peer(own),
        (None, _) => error.clone().with_peer(own),
    }
}

#[cold]
fn unbalanced(plan: &Plan) -> Error {
    let call = Plan::describe(plan.code(), plan.word());
    error!(
        InvalidArgument,
        "the members of {call} disagree: each has to send as much as its receiver counts on"
    )
}

#[cold]
pub fn failed_by(cause: &Error) -> Error {
    const PREFIX: &str = "the collective cannot end: ";
    let text = cause.to_string();
    let error = Error::new(cause.kind(), format!("{PREFIX}{}", text.trim_start_matches(PREFIX)));
    cause.peer().into_iter().fold(error, Error::with_peer)
}
