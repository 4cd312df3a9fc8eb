//! Peers going, and this rank's own leaving.

use std::collections::VecDeque;

use super::collectives::Collectives;
use super::context::Context;
use super::control::serve;
use super::errors::left;
use super::parts::Engine;
use super::scheduler::{Flag, Queue};
use crate::layout::Layout;
use crate::{Error, ErrorKind, Event, PeerState, error};

/// Gives the program the event, once.
fn report_loss(rank: usize, error: Error, alerts: &mut VecDeque<Event>, cx: &mut Context) {
    if cx.mail.mourned.insert(rank) {
        tracing::warn!(peer = rank, %error, "a peer is lost");
        alerts.push_back(Event::PeerLost { peer: rank, error });
        cx.scheduler.set(Flag::Alerts, true);
    }
}

impl Engine {
    /// Gives up on `rank`, which may turn out to have finalized. Ids that have arrived stay.
    pub fn lose(&mut self, rank: usize, cause: Error) {
        let Self { cx, peers, alerts, .. } = self;
        if cx.env.check_rank(rank).is_err() {
            return;
        }
        let peer = peers.get_or_add(rank, cx);
        if rank != cx.env.rank {
            cx.regions.evict(rank, cx.env.index);
        }
        // What the peer wrote before it went may hold replies, software puts and its goodbye.
        let end = peer.channel.link.rings.control_in.position() + Layout::CONTROL_CELLS;
        while serve(peer, end, cx) {}
        if peer.channel.link.can_poll() && !cx.scheduler.is_raised(Flag::Closed) {
            peer.salvage(cx);
        }
        let link = &peer.channel.link;
        let error = match cause.kind() {
            _ if link.has_left() => left(rank),
            ErrorKind::PeerLost | ErrorKind::Finalized | ErrorKind::Exhausted => cause,
            _ => error!(PeerLost, "rank {rank} is lost: {cause}"),
        };
        let error = error.with_peer(rank);
        // A rank that never answered may just as well have finalized.
        let died =
            link.is_open() && !matches!(error.kind(), ErrorKind::PeerLeft | ErrorKind::Finalized);
        // One that has answered this rank's goodbye sends none of its own.
        let parted = cx.scheduler.is_raised(Flag::Closed)
            && !peer.has_open_operations()
            && link.has_device();
        if died && !parted && peer.channel.gone().is_none() {
            report_loss(rank, error.clone(), alerts, cx);
        }
        peer.give_up(&error, cx);
    }

    /// Takes every collective as far as it goes now. A rank that one has named as lost is given up and reported
    /// before the program sees that result, even if this rank has only the word of others for it.
    #[inline(never)]
    pub(super) fn advance_collectives(&mut self) {
        self.collectives.advance(&mut self.peers, &mut self.cx);
        while let Some((rank, cause)) = self.cx.mail.take_death() {
            self.mourn(rank, cause);
        }
    }

    #[cold]
    fn mourn(&mut self, rank: usize, cause: Error) {
        if self.cx.scheduler.is_raised(Flag::Closed) {
            return;
        }
        if matches!(self.peer_state(rank), Ok(PeerState::Untouched | PeerState::Active)) {
            self.lose(rank, cause.clone());
        }
        if self.peer_state(rank) == Ok(PeerState::Lost) {
            report_loss(rank, cause, &mut self.alerts, &mut self.cx);
        }
    }

    fn refuse_posts(&mut self) {
        self.cx.scheduler.set(Flag::Closed, true);
        self.cx.rkeys.forget(None);
        self.collectives.advance(&mut self.peers, &mut self.cx);
    }

    /// Starts to finalize: refuses further posts, and says goodbye to peers on the network.
    pub fn begin_close(&mut self) {
        Collectives::say_goodbye(&mut self.peers, &mut self.cx);
        self.refuse_posts();
        self.peers.for_each(|peer| peer.say_goodbye(&mut self.cx));
    }

    /// Has peers fetch the messages that wait for them, because this process is about to exit.
    pub fn urge(&mut self) {
        self.peers.for_each(|peer| peer.sending.urge());
    }

    /// Gives up every peer and every collective, so that nothing uses a caller's memory any more.
    pub fn lose_all(&mut self, cause: &Error) {
        self.collectives.revoke_all(cause, &mut self.cx);
        self.contacted().to_vec().into_iter().for_each(|rank| self.lose(rank, cause.clone()));
    }

    /// A peer for which something accepted is not yet in its memory or its ledger, or this rank while
    /// datagrams wait to leave. Those keep a finalize for half the timeout at most.
    pub fn undrained(&self) -> Option<usize> {
        let mut busy = self.cx.scheduler.queue(Queue::Busy).iter().copied();
        busy.find(|&rank| self.peers.get(rank).is_some_and(|peer| !peer.is_drained()))
            .or(self.datagrams.has_unsent().then_some(self.cx.env.rank))
    }

    /// Writes to the peers on the network that keep this rank waiting. One that has closed without a
    /// goodbye says nothing, but a write to it fails.
    pub fn send_heartbeats(&mut self) {
        self.peers.for_each(|peer| {
            if !peer.is_idle() && peer.channel.link.send_heartbeat() {
                peer.channel.push(&mut self.cx, true);
            }
        });
    }

    /// Tells neighbours that this rank's going is no death. It comes before the regions are closed.
    pub fn leave(&mut self) {
        self.peers.for_each(|peer| peer.channel.link.leave());
    }

    /// Ends whatever is still open, and closes the ports.
    pub fn close(&mut self) {
        self.refuse_posts();
        let error = error!(Finalized, "this rank finalized before the operation ended");
        self.datagrams.give_up(&mut self.cx);
        self.cx.transport.close_net();
        self.cx.regions.end_loans(self.cx.env.index);
        for rank in self.contacted().to_vec() {
            self.lose(rank, error.clone());
        }
        self.peers.for_each(|peer| {
            for number in peer.channel.inflight.numbers(true) {
                peer.end_device(number, Err(error.clone()), &mut self.cx);
            }
            peer.advance(&mut self.cx, true);
        });
        self.collectives.advance(&mut self.peers, &mut self.cx);
        self.cx.receives.fail(None, self.cx.env.rank, &error, &mut self.cx.completions);
        self.cx.transport.close_shm();
        self.note_activity();
    }
}
