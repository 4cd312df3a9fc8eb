//! Peers coming and going: first contact, loss, and this rank's own leaving.

use super::link::{Link, Medium};
use super::op::{Action, Op};
use super::outcomes::Ending;
use super::peer::Peer;
use super::transfer::left;
use super::{Context, Engine};
use crate::{Error, ErrorKind, Event, Result, Route, error};

impl Engine {
    /// The peer, which is contacted if it has not been. If that fails, nothing has changed, except
    /// that a rank which turns out to have ended is known as lost.
    #[inline]
    pub(super) fn contact(&mut self, rank: usize) -> Result<(&mut Peer, &mut Context)> {
        if self.peer(rank).is_none() {
            if let Err(error) = self.first_contact(rank) {
                if error.kind() == ErrorKind::PeerLost {
                    self.lose(rank, error.clone());
                }
                return Err(error.with_peer(rank));
            }
            // The port may have started a timer.
            self.cx.host.wake_progress_thread(self.cx.index);
        }
        self.split(rank).ok_or_else(|| error!(InvalidArgument, "there is no rank {rank}"))
    }

    #[cold]
    fn first_contact(&mut self, rank: usize) -> Result<()> {
        let route = self.route(rank)?;
        tracing::debug!(peer = rank, ?route, "first contact");
        if let (Route::SharedMemory, Some(near)) = (route, &mut self.cx.near) {
            if rank == self.cx.rank {
                return self.neighbour_up(rank);
            }
            near.port.connect(rank)?;
            self.add_peer(Link::pending(rank, &self.cx.layout));
            return Ok(());
        }
        let Some(mut network) = self.cx.far.take() else {
            return Err(error!(Unavailable, "there is no route to rank {rank}"));
        };
        let link = Link::open_far(rank, &mut network, &self.cx);
        self.cx.far = Some(network);
        self.add_peer(link?);
        if let Some((peer, cx)) = self.split(rank) {
            peer.counters.registered_bytes =
                peer.link.far().map_or(0, |f| f.registered_bytes() as u64);
            // A rank that calls during this one's finalize must not take it for a death.
            if cx.closed {
                peer.accept(Op::new(Action::Bye, Ending::Ignored, None), cx);
            }
            peer.push(cx, true);
        }
        Ok(())
    }

    fn add_peer(&mut self, link: Link) {
        let rank = link.peer;
        self.peers[rank] = Some(Box::new(Peer::new(link)));
        self.contacted.push(rank);
    }

    /// Opens the link to a neighbour whose arena has become available.
    pub(super) fn neighbour_up(&mut self, rank: usize) -> Result<()> {
        let pending =
            self.peer(rank).is_none_or(|peer| matches!(peer.link.medium, Medium::Pending));
        let (true, Some(near)) = (pending, &self.cx.near) else { return Ok(()) };
        let mut link = Link::pending(rank, &self.cx.layout);
        link.open_near(&*near.port, &self.cx)?;
        match self.split(rank) {
            Some((peer, _)) => peer.link = link,
            None => self.add_peer(link),
        }
        self.cx.activity += 1;
        self.heed(rank);
        Ok(())
    }

    /// Takes the grant of a distant rank, and answers it if this side has not made contact.
    pub(super) fn take_grant(&mut self, rank: usize) {
        let granted = self.cx.far.as_ref().and_then(|network| network.granted(rank));
        let Some(window) = granted.filter(|_| self.route(rank) == Ok(Route::Network)) else {
            return;
        };
        match self.contact(rank) {
            Ok((peer, cx)) => {
                if let Some(far) = peer.link.far().filter(|far| !far.is_granted()) {
                    far.take_grant(window);
                    far.silence = 0;
                    cx.activity += 1;
                    peer.advance(cx, true);
                }
            }
            Err(error) => {
                tracing::warn!(peer = rank, %error, "cannot answer a first contact yet");
                self.cx.far.iter_mut().for_each(|network| network.knocking.push(rank));
                self.cx.want_service();
            }
        }
    }

    /// Gives up on `rank`, which may turn out to have finalized. Ids that have arrived stay.
    pub fn lose(&mut self, rank: usize, cause: Error) {
        if rank < self.peers.len() && self.peer(rank).is_none() {
            self.add_peer(Link::pending(rank, &self.cx.layout));
        }
        let Some((peer, cx)) = self.split(rank) else { return };
        // What the peer wrote before it went may hold replies, served puts and its goodbye.
        let end = peer.link.rings.control_in.position() + peer.link.rings.control_out.capacity();
        while peer.link.rings.control_in.position() < end
            && peer.link.rings.control_in.peek().is_some()
        {
            peer.serve(end, cx);
        }
        let error = match cause.kind() {
            _ if peer.link.near().is_some_and(|near| near.has_left()) => left(rank),
            ErrorKind::PeerLost | ErrorKind::Finalized | ErrorKind::Exhausted => cause,
            _ => error!(PeerLost, "rank {rank} is lost: {cause}"),
        };
        let error = error.with_peer(rank);
        // A rank that never answered may just as well have finalized.
        let died = !matches!(error.kind(), ErrorKind::PeerLeft | ErrorKind::Finalized);
        // One that has answered this rank's goodbye sends none of its own.
        let parted = cx.closed && peer.ops.is_empty() && peer.link.far().is_some();
        if died && !parted && peer.gone.is_none() && peer.link.is_open() {
            tracing::warn!(peer = rank, %error, "a peer is lost");
            cx.outcomes.notices.push_back(Event::PeerLost { peer: rank, error: error.clone() });
        }
        peer.link.close(cx);
        peer.replies.clear();
        peer.fault = None;
        peer.abandon(&error, cx);
        cx.activity += 1;
        self.retire(rank);
    }

    /// Starts to finalize: refuses further posts, and says goodbye to distant peers behind whatever
    /// is on its way to them.
    pub fn begin_close(&mut self) {
        self.cx.closed = true;
        self.cx.keys.forget(|_| true);
        self.advance_collectives();
        for index in 0..self.contacted.len() {
            if let Some((peer, cx)) = self.split(self.contacted[index]) {
                if peer.gone.is_none() && peer.link.far().is_some() {
                    peer.accept(Op::new(Action::Bye, Ending::Ignored, None), cx);
                }
                peer.advance(cx, true);
            }
        }
    }

    /// A peer for which something accepted is not yet in its memory or its ledger.
    pub fn undrained(&self) -> Option<usize> {
        self.cx
            .busy
            .iter()
            .copied()
            .find(|&rank| self.peer(rank).is_some_and(|peer| !peer.is_idle()))
    }

    /// Writes to the distant peers that keep this rank waiting. One that has closed without a
    /// goodbye says nothing, but a write to it fails.
    pub fn prod(&mut self) {
        for index in 0..self.cx.busy.len() {
            if let Some((peer, cx)) = self.split(self.cx.busy[index])
                && let Some(far) = peer.link.far()
            {
                far.beat();
                peer.push(cx, true);
            }
        }
    }

    /// Tells neighbours that this rank's going is no death. It comes before the regions are closed.
    pub fn leave(&mut self) {
        for peer in self.peers.iter_mut().flatten() {
            if let Some(near) = peer.link.near() {
                near.leave();
            }
        }
    }

    /// Ends whatever is still open, and closes the ports.
    pub fn close(&mut self) {
        self.cx.closed = true;
        self.advance_collectives();
        let error = error!(Finalized, "this rank finalized before the operation ended");
        // The port goes first: that lets posted writes leave, and frees the operations' memory.
        self.cx.far = None;
        for index in 0..self.contacted.len() {
            let rank = self.contacted[index];
            self.lose(rank, error.clone());
            if let Some((peer, cx)) = self.split(rank) {
                for piece in peer.pieces.iter().map(|(index, _)| index).collect::<Vec<_>>() {
                    peer.end_device(piece, Err(error.clone()), cx);
                }
                peer.advance(cx, true);
            }
        }
        self.doorbell = self.cx.near.take().map(|near| near.pages).or(self.doorbell.take());
        self.cx.activity += 1;
    }
}
