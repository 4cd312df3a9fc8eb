//! Which peers a probe looks at, and going to sleep.
//!
//! A few neighbours are *hot*: their rings are polled directly. Any other peer gets attention
//! through the doorbell or an immediate, and is then *ready* until its ledger is empty. So a probe
//! takes the same time however many ranks are silent.

use std::collections::VecDeque;

use super::Engine;
use super::peer::Peer;
use crate::Filter;
use crate::host::Scope;

pub const MAX_HOT: usize = 16;
/// So few hot peers cost less to poll than to let go cold.
const ALWAYS_HOT: usize = 2;

#[derive(Default)]
pub struct Watchlist {
    pub hot: Vec<usize>,
    /// The hot peer, if there is exactly one. It spares the fast path a look into the list.
    only: Option<usize>,
    pub ready: VecDeque<usize>,
    /// The index in `hot` of the peer whose turn it is.
    pub turn: usize,
    /// Counts calls of `progress`, for what is done only now and then.
    pub rounds: u32,
}

impl Watchlist {
    /// The hot peer whose turn it is, or else no rank.
    #[inline(always)]
    pub fn take_turn(&mut self) -> usize {
        if let Some(rank) = self.only {
            return rank;
        }
        let index = if self.turn < self.hot.len() { self.turn } else { 0 };
        self.turn = index + 1;
        self.hot.get(index).copied().unwrap_or(usize::MAX)
    }

    /// Follows a change of the hot peers.
    fn recount(&mut self) {
        self.only = if let [rank] = self.hot[..] { Some(rank) } else { None };
    }

    /// Queues a peer that is not polled, if its ledger holds something.
    #[inline(always)]
    pub fn note(&mut self, peer: &mut Peer) {
        if !peer.hot && !peer.ready && peer.link.rings.ledger_in.peek().is_some() {
            peer.ready = true;
            self.ready.push_back(peer.rank());
        }
    }
}

impl Engine {
    /// Attends to a neighbour that has rung, and polls it from now on if there is room.
    pub(super) fn heed(&mut self, rank: usize) {
        let Some(peer) = self.peers.get_mut(rank).and_then(Option::as_deref_mut) else { return };
        let Some(near) = peer.link.near() else { return };
        if !peer.hot && self.watch.hot.len() < MAX_HOT {
            near.watch().start_polling(self.cx.fence);
            (peer.hot, peer.swept) = (true, u64::MAX);
            self.watch.hot.push(rank);
            self.watch.recount();
        }
        self.look_once(rank);
    }

    /// Looks at all that a peer may have written.
    pub(super) fn look_once(&mut self, rank: usize) {
        let Some(peer) = self.peers[rank].as_deref_mut() else { return };
        peer.serve(u64::MAX, &mut self.cx);
        peer.advance(&mut self.cx, true);
        self.watch.note(peer);
    }

    /// Stops polling a peer that has gone.
    pub(super) fn retire(&mut self, rank: usize) {
        self.watch.hot.retain(|&hot| hot != rank);
        self.watch.recount();
        if let Some(peer) = self.peers[rank].as_deref_mut() {
            peer.hot = false;
            self.watch.note(peer);
        }
    }

    /// Lets the hot peers go cold that have been silent since the last sweep.
    pub(super) fn sweep(&mut self) {
        if self.watch.hot.len() > ALWAYS_HOT {
            self.cool(|peer| {
                let rings = &peer.link.rings;
                let read = rings.ledger_in.position().wrapping_add(rings.control_in.position());
                std::mem::replace(&mut peer.swept, read) == read
            });
        }
    }

    fn cool(&mut self, mut picked: impl FnMut(&mut Peer) -> bool) {
        let (mut cooled, mut count) = ([0; MAX_HOT], 0);
        self.watch.hot.retain(|&rank| {
            let Some(peer) = self.peers[rank].as_deref_mut() else { return false };
            if picked(peer) {
                peer.link.near().inspect(|near| near.watch().stop_polling());
                peer.hot = false;
                cooled[count] = rank;
                count += 1;
            }
            peer.hot
        });
        self.watch.recount();
        if count > 0 {
            self.cx.host.heavy_fence(Scope::Host);
            cooled[..count].iter().for_each(|&rank| self.look_once(rank));
        }
    }

    /// Prepares for the program's sleep. After it returns true, a neighbour's news wakes the shared
    /// port's sleeper, and the network's makes its port readable. False means that there is
    /// something to do: an event that `filter` takes, if there is a filter, or work for `progress`.
    pub fn arm(&mut self, filter: Option<Filter>) -> bool {
        let before = self.cx.activity;
        self.progress();
        if self.cx.activity != before || self.cx.closed {
            return false;
        }
        self.cool(|_| true);
        if let Some(near) = &self.cx.near {
            near.doorbell.sleep();
        }
        let quiet = !self.cx.near.as_ref().is_some_and(|near| near.doorbell.is_rung())
            && self.arm_network()
            && self.cx.activity == before
            && !filter.is_some_and(|filter| self.has_event(filter));
        self.sleeps += u64::from(quiet);
        quiet
    }

    /// Withdraws the request to be woken.
    pub fn disarm(&mut self) {
        if let Some(near) = &self.cx.near {
            near.doorbell.rise();
        }
    }

    /// Arms the network port alone. False means that it has to be polled first.
    pub fn arm_network(&mut self) -> bool {
        self.cx.far.as_mut().is_none_or(|far| far.port.descriptor().is_none() || far.port.arm())
    }

    /// The position in `refused` of a peer that would now take the post that it refused.
    fn find_room(&mut self) -> Option<usize> {
        (0..self.cx.refused.len()).find(|&index| {
            self.split(self.cx.refused[index]).is_none_or(|(peer, cx)| {
                peer.gone.is_some() || peer.refused.is_none_or(|need| peer.admits(need, cx))
            })
        })
    }

    /// Whether a peer that refused a post has room for it now.
    pub fn has_room_again(&mut self) -> bool {
        self.find_room().is_some()
    }

    /// As [`has_room_again`](Self::has_room_again), but true only once for each refusal.
    #[inline]
    pub fn take_room(&mut self) -> bool {
        let before = self.cx.refused.len();
        while !self.cx.refused.is_empty()
            && let Some(index) = self.find_room()
        {
            let rank = self.cx.refused.swap_remove(index);
            self.split(rank).into_iter().for_each(|(peer, _)| peer.refused = None);
        }
        self.cx.refused.len() < before
    }
}
