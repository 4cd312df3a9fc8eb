//! An endpoint's peers, by rank.

use super::state::Peer;
use crate::engine::context::Context;
use crate::engine::scheduler::Flag;
use crate::engine::transport::Link;
use crate::{Error, ErrorKind, Result};

pub struct Peers {
    /// One that was never contacted costs a null pointer.
    table: Box<[Option<Box<Peer>>]>,
    contacted: Vec<usize>,
}

impl Peers {
    pub fn new(ranks: usize) -> Self {
        Self { table: (0..ranks).map(|_| None).collect(), contacted: Vec::new() }
    }

    /// The ranks that have been contacted, by either side.
    pub fn contacted(&self) -> &[usize] {
        &self.contacted
    }

    pub fn get(&self, rank: usize) -> Option<&Peer> {
        self.table.get(rank)?.as_deref()
    }

    pub fn get_mut(&mut self, rank: usize) -> Option<&mut Peer> {
        self.table.get_mut(rank)?.as_deref_mut()
    }

    /// Whether `rank` needs a [contact](Self::contact) before anything is sent to it or awaited from it.
    #[inline(always)]
    pub fn is_untouched(&self, rank: usize) -> bool {
        self.get(rank).is_none_or(|peer| peer.channel.link.is_dormant())
    }

    pub fn for_each(&mut self, mut each: impl FnMut(&mut Peer)) {
        for &rank in &self.contacted {
            self.table[rank].iter_mut().for_each(|peer| each(peer));
        }
    }

    /// The peer, which is made with a pending link if there is none. The rank is one of the job.
    pub fn get_or_add(&mut self, rank: usize, cx: &Context) -> &mut Peer {
        self.add(rank, || Link::pending(rank, &cx.transport))
    }

    #[inline(always)]
    fn add(&mut self, rank: usize, link: impl FnOnce() -> Link) -> &mut Peer {
        self.table[rank].get_or_insert_with(|| {
            self.contacted.push(rank);
            new_peer(link)
        })
    }

    /// The peer, which is contacted if it has not been. If that fails, nothing has changed, except
    /// that a rank which turns out to have ended is known as lost.
    #[inline(always)]
    pub fn contact(&mut self, rank: usize, cx: &mut Context) -> Result<&mut Peer> {
        if self.is_untouched(rank) {
            self.first_contact(rank, cx).map_err(|error| error.with_peer(rank))?;
        }
        Ok(self.add(rank, || unreachable!("it has been contacted")))
    }

    #[cold]
    fn first_contact(&mut self, rank: usize, cx: &mut Context) -> Result<()> {
        cx.env.check_rank(rank)?;
        let started = match self.get_mut(rank) {
            Some(dormant) => dormant.channel.link.resume(&mut cx.transport),
            None => Link::connect(rank, &mut cx.transport).map(|link| _ = self.add(rank, || link)),
        };
        started.inspect_err(|error| {
            if error.kind() == ErrorKind::PeerLost {
                self.get_or_add(rank, cx).give_up(&error.clone().with_peer(rank), cx);
            }
        })?;
        let peer = self.get_or_add(rank, cx);
        // A rank that calls during this one's finalize must not take it for a death.
        if cx.scheduler.is_raised(Flag::Closed) {
            peer.say_goodbye(cx);
        }
        peer.start_polling(cx);
        peer.advance(cx, true);
        // The port may have started a timer.
        cx.env.host.wake_progress_thread(cx.env.index);
        Ok(())
    }

    /// Fails all that waits for a first contact which was declined. The peer is not lost: the next post tries again.
    #[cold]
    pub fn suspend(&mut self, rank: usize, cause: Error, cx: &mut Context) {
        let Some(peer) = self.get_mut(rank).filter(|peer| peer.channel.gone().is_none()) else {
            return;
        };
        if peer.channel.link.suspend() {
            tracing::warn!(peer = rank, %cause, "a first contact was declined");
            peer.abandon(&cause.with_peer(rank), cx);
            peer.channel.set_present();
        }
    }
}

/// A peer takes several KiB of stack while it is made, which must not be in the frames that lead to a device.
#[inline(never)]
fn new_peer(link: impl FnOnce() -> Link) -> Box<Peer> {
    Box::new(Peer::new(link()))
}
