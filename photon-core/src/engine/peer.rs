//! All that an endpoint keeps for one contacted rank, and the stages of its operations.
//!
//! An operation waits in `work` until its keys are resolved and its pieces are issued. If it has a
//! remote id it also waits in `records`, which keeps the posting order. It ends when its pieces
//! have ended and its record is written. Ledger room is reserved when a post is accepted, so only
//! a backlog or a long message ever waits for the target's program.

use std::collections::VecDeque;
use std::time::Duration;

use slab::Slab;

use super::Context;
use super::letters::Letter;
use super::link::{Link, Medium};
use super::op::{Action, Op, Piece, RecordState};
use super::outcomes::{Ending, Outcome};
use super::serve::Reply;
use crate::copier::Copier;
use crate::{Counters, Error, ErrorKind, PeerState};

/// How long a neighbour's program has to answer before its service thread is woken.
const PATIENCE: Duration = Duration::from_micros(100);
const MAX_PATIENCE: Duration = Duration::from_millis(200);
/// For how many operations a peer keeps room once a burst is over.
const KEPT_OPS: usize = 8;

/// The room that a post needs.
#[derive(Clone, Copy)]
pub struct Need {
    /// The ledger cells of its first record.
    pub cells: u64,
    pub message_bytes: usize,
}

/// Aligned, because one thread may allocate the peers of several endpoints side by side.
#[repr(align(64))]
pub struct Peer {
    pub link: Link,
    /// Whether the link is open and no earlier record or fence is waiting, so that a post may take
    /// the fast path.
    pub clear: bool,
    /// Open operations, and events that have not been probed.
    pub held: usize,
    /// The ledger cells that open operations have yet to write.
    pub reserved: u64,
    /// The bytes of open messages.
    pub message_bytes: usize,
    pub counters: Counters,
    pub copier: Copier,
    /// Why it has gone. The kind is `PeerLeft` if it finalized.
    pub gone: Option<Error>,
    /// A fault of the link, for which the engine has yet to give the peer up.
    pub fault: Option<Error>,
    pub ops: Slab<Op>,
    pub pieces: Slab<Piece>,
    /// The pieces that await the peer's reply.
    pub requests: usize,
    /// The pieces that hold a staging slot.
    pub staged: usize,
    pub work: VecDeque<usize>,
    pub records: VecDeque<usize>,
    pub flushes: Vec<usize>,
    pub fences: usize,
    pub replies: VecDeque<Reply>,
    pub letters: VecDeque<Letter>,
    sequence: u64,
    /// Writes other than packed puts that may not be visible when their operation ends.
    pub loose_writes: u64,
    /// How many of those and of the packed puts a flush has covered.
    pub flushed: u64,
    /// The inbound ledger position up to which packed puts are already in place.
    pub applied: u64,
    /// The start of a long message.
    pub message: Vec<u8>,
    /// Whether it is in the queue of peers with unfinished work.
    pub busy: bool,
    /// Whether it is in the list of peers whose queues a burst has enlarged.
    swollen: bool,
    /// Whether its control ring holds more than one call could serve.
    pub backed_up: bool,
    /// What a refused post wanted.
    pub refused: Option<Need>,
    /// Whether something waits for room that the peer's service thread can make.
    pub starved: bool,
    /// When the peer's service thread is woken if nothing is heard first, and the wait before that.
    pub nudge: Option<(Duration, Duration)>,
    /// Whether its rings are polled directly.
    pub hot: bool,
    /// Whether the last look at its ledger found nothing.
    pub awaited: bool,
    /// How far its rings had been read at the last sweep.
    pub swept: u64,
    /// Whether it is in the queue of unpolled peers whose ledger may hold records.
    pub ready: bool,
}

impl Peer {
    pub fn new(link: Link) -> Self {
        Self {
            link,
            clear: false,
            held: 0,
            reserved: 0,
            message_bytes: 0,
            counters: Counters::default(),
            copier: Copier::default(),
            gone: None,
            fault: None,
            ops: Slab::new(),
            pieces: Slab::new(),
            requests: 0,
            staged: 0,
            work: VecDeque::new(),
            records: VecDeque::new(),
            flushes: Vec::new(),
            fences: 0,
            replies: VecDeque::new(),
            letters: VecDeque::new(),
            sequence: 0,
            loose_writes: 0,
            flushed: 0,
            applied: 0,
            message: Vec::new(),
            busy: false,
            swollen: false,
            backed_up: false,
            refused: None,
            starved: false,
            nudge: None,
            hot: false,
            awaited: false,
            swept: 0,
            ready: false,
        }
    }

    #[inline(always)]
    pub fn rank(&self) -> usize {
        self.link.peer
    }

    pub fn state(&self) -> PeerState {
        match &self.gone {
            None => PeerState::Active,
            Some(error) if error.kind() == ErrorKind::PeerLeft => PeerState::Left,
            Some(_) => PeerState::Lost,
        }
    }

    pub fn counters(&self) -> Counters {
        let mut counters = self.counters;
        let posts = counters.puts + counters.gets + counters.atomics + counters.messages;
        // Only a distant peer has a window of registered memory.
        match counters.registered_bytes {
            0 => counters.over_shared_memory = posts,
            _ => counters.over_network = posts,
        }
        counters
    }

    /// Whether a post can be accepted, outright or into the backlog.
    pub fn admits(&mut self, need: Need, cx: &Context) -> bool {
        let queued = self.message_bytes;
        if queued > 0 && queued + need.message_bytes > cx.limits.max_message {
            return false;
        } else if cx.backlog > 0 {
            return self.held < cx.limits.queue_depth.saturating_add(cx.backlog);
        }
        let fits = |peer: &Self| peer.reserved + need.cells <= peer.link.rings.ledger_out.room();
        self.held < cx.limits.queue_depth
            && (need.cells == 0 || fits(self) || (self.collect_credit() && fits(self)))
    }

    pub fn collect_credit(&mut self) -> bool {
        let news = self.link.collect_credit();
        if news {
            self.nudge = None;
        }
        news
    }

    /// Takes an operation on. From here it ends exactly once.
    pub fn accept(&mut self, mut op: Op, cx: &mut Context) {
        self.sequence += 1;
        op.sequence = self.sequence;
        op.waits_for = self.ops.len();
        self.held += 1;
        self.reserved += op.cells;
        cx.outcomes.open += 1;
        let id = self.ops.vacant_key();
        if id >= KEPT_OPS && !std::mem::replace(&mut self.swollen, true) {
            cx.swollen.push(self.rank());
        }
        match op.action {
            Action::Flush | Action::Bye => self.flushes.push(id),
            Action::Fence => {
                self.flushes.push(id);
                self.fences += 1;
            }
            Action::Message => self.message_bytes += op.len,
            _ => {}
        }
        if !matches!(op.action, Action::Flush | Action::Bye) {
            self.work.push_back(id);
        }
        match (&op.remote, op.action) {
            (None, _) => {}
            (_, Action::Put | Action::Message) => {
                op.record = RecordState::Queued;
                self.records.push_back(id);
            }
            _ => op.record = RecordState::AfterData,
        }
        self.ops.insert(op);
    }

    /// Takes everything as far as it goes now. Unless `urgent`, ledger records may be gathered.
    pub fn advance(&mut self, cx: &mut Context, urgent: bool) {
        self.starved = false;
        let open = self.link.is_open();
        if open && !self.replies.is_empty() {
            self.send_replies(cx);
        }
        if !self.letters.is_empty() {
            self.send_letters(cx);
        }
        if !self.ops.is_empty() && (open || self.gone.is_some()) {
            // A stage may let an earlier one go on, but only by ending an operation.
            loop {
                let before = self.ops.len();
                self.issue_work(cx);
                self.write_records(cx);
                self.advance_flushes(cx);
                if self.ops.len() == before || self.ops.is_empty() {
                    break;
                }
            }
        }
        self.push(cx, urgent);
        self.clear = open
            && !cx.closed
            && self.gone.is_none()
            && self.records.is_empty()
            && self.fences == 0;
        self.link.rings.ledger_out.open_run(self.clear && self.reserved == 0);
    }

    /// Sends what was published, and makes sure that whatever is left is not forgotten.
    pub fn push(&mut self, cx: &mut Context, urgent: bool) {
        if let Err(error) = self.link.push(cx, &mut self.counters, urgent) {
            self.fault.get_or_insert(error);
        }
        if matches!(&self.link.medium, Medium::Far(far) if far.gathering) {
            cx.countdown = 0;
        }
        if !self.is_idle() {
            self.mark_busy(cx);
        }
    }

    /// Has the next probe send what is due, or else the service thread.
    pub fn push_later(&mut self, cx: &mut Context) {
        cx.countdown = 1;
        self.mark_busy(cx);
    }

    /// Has the engine give the peer up.
    pub fn set_fault(&mut self, fault: Error, cx: &mut Context) {
        self.fault.get_or_insert(fault);
        self.clear = false;
        self.link.rings.ledger_out.open_run(false);
        self.mark_busy(cx);
    }

    /// Whether a flush has anything to wait for.
    pub fn has_unflushed(&self) -> bool {
        !self.ops.is_empty() || self.loose_writes + self.counters.packed != self.flushed
    }

    fn mark_busy(&mut self, cx: &mut Context) {
        if !std::mem::replace(&mut self.busy, true) {
            cx.busy.push_back(self.rank());
        }
        cx.want_service();
    }

    #[inline]
    pub fn is_idle(&self) -> bool {
        self.requests == 0 && self.has_nothing_to_do()
    }

    /// Whether all that is left is a distant peer's reply, which will come as an event.
    #[inline]
    pub fn only_awaits_network(&self) -> bool {
        self.requests > 0 && matches!(self.link.medium, Medium::Far(_)) && self.has_nothing_to_do()
    }

    #[inline(always)]
    fn has_nothing_to_do(&self) -> bool {
        self.ops.is_empty()
            && self.replies.is_empty()
            && self.letters.is_empty()
            && self.link.is_idle()
            && self.fault.is_none()
            && !self.backed_up
    }

    /// Frees the queues if they are empty, and says whether it did.
    pub fn shrink(&mut self) -> bool {
        self.swollen = !(self.ops.is_empty() && self.pieces.is_empty());
        if !self.swollen {
            (self.ops, self.pieces, self.work, self.records, self.flushes) = Default::default();
            self.replies.shrink_to_fit();
        }
        !self.swollen
    }

    /// Moves an operation on after one of its stages or pieces has ended.
    pub fn settle(&mut self, id: usize, cx: &mut Context) {
        let op = &mut self.ops[id];
        if !op.issued || op.pending > 0 {
            return;
        }
        if let Some(signal) = op.signal.take().filter(|_| op.error.is_none()) {
            (op.action, op.issued) = (Action::Atomic(signal), false);
            // At the front, since a fence behind it waits for it.
            return self.work.push_front(id);
        }
        match op.record {
            RecordState::Queued => {}
            RecordState::AfterData if op.error.is_none() => {
                op.record = RecordState::Queued;
                // Ahead of later operations' records: those may be behind a fence that waits for it.
                let sequence = op.sequence;
                let place = self.records.partition_point(|&id| self.ops[id].sequence < sequence);
                self.records.insert(place, id);
            }
            _ => self.finish(id, cx),
        }
    }

    fn finish(&mut self, id: usize, cx: &mut Context) {
        let Op { action, sequence, len, cells, value, error, remote, ending, segments, .. } =
            self.ops.remove(id);
        // The memory is let go before anybody hears of the end.
        drop(segments);
        self.reserved -= cells;
        match action {
            Action::Message => self.message_bytes -= len,
            Action::Fence => self.fences -= 1,
            _ => {}
        }
        self.flushes.retain(|&flush| flush != id);
        for &flush in &self.flushes {
            let flush = &mut self.ops[flush];
            flush.waits_for -= usize::from(flush.sequence > sequence);
        }
        // What was put to a rank that has finalized need not be visible any more.
        let error = error.filter(|error| !action.is_flush() || error.kind() != ErrorKind::PeerLeft);
        if let Some(error) = &error {
            tracing::debug!(peer = self.rank(), ?action, %error, "an operation failed");
            self.counters.failures += 1;
            // A flush reports a peer's loss once; later flushes of all peers go on without it.
            if action == Action::Flush && self.gone.is_some() {
                self.flushed = self.loose_writes + self.counters.packed;
            }
        }
        let result = error.map_or(Ok(value), |error| Err(error.with_peer(self.rank())));
        self.report(ending, Outcome { peer: self.rank(), len, remote, result }, cx);
    }

    /// Tells whoever is to know that an operation has ended.
    #[inline]
    pub fn report(&mut self, ending: Ending, outcome: Outcome, cx: &mut Context) {
        cx.outcomes.open -= 1;
        cx.activity += 1;
        self.held -= usize::from(!cx.outcomes.end(ending, outcome, cx.rank));
    }

    /// Ends, or lets the device end, every operation, because the peer has gone.
    pub fn abandon(&mut self, error: &Error, cx: &mut Context) {
        self.gone.get_or_insert_with(|| error.clone());
        self.clear = false;
        self.link.rings.ledger_out.open_run(false);
        let rank = self.rank();
        cx.collectives.bereft = true;
        cx.stir_collectives();
        cx.keys.forget(|target| target.peer == rank);
        let requests = self.pieces.iter().filter(|(_, piece)| !piece.kind.is_device());
        for piece in requests.map(|(index, _)| index).collect::<Vec<_>>() {
            self.end_request(piece, Err(error.clone()), cx);
        }
        self.advance(cx, true);
    }

    /// Wakes a neighbour's service thread if its program has left this side waiting.
    pub fn nudge_if_unanswered(&mut self, now: Duration, cx: &mut Context) {
        if !(self.requests > 0 || self.starved) || self.link.near().is_none() {
            self.nudge = None;
            return;
        }
        let (due, patience) = *self.nudge.get_or_insert((now + PATIENCE, PATIENCE));
        if now >= due {
            let patience = (patience * 4).min(MAX_PATIENCE);
            self.nudge = Some((now + patience, patience));
            self.counters.nudges += 1;
            cx.near.iter_mut().for_each(|near| near.port.wake_progress_thread(self.link.peer));
        }
    }
}
