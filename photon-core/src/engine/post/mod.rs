//! The one way in for every operation: a ladder of three rungs.
//!
//! 1. `inline`: one ledger cell, or a few words of mapped memory. It makes no call.
//! 2. `direct`: anything else that ends on the spot, or that is a single fragment.
//! 3. `queued`: an operation in the peer's queues. It is right without the other two.
//!
//! The first two either accept a post, or leave it and any error in it to the next.

mod call;
mod direct;
mod inline;
mod queued;

pub use self::call::{Mode, Part, Post, Status, What, check_parts};
use super::parts::Engine;
use crate::Result;

impl Engine {
    /// Refuses an operation with no effect, or accepts it. Then it ends exactly once.
    ///
    /// # Safety
    /// The spans of a get and of an atomic's result may be written, and the latter is registered. A
    /// blocking post's plain slices stay valid until its request has ended or its peer is given up.
    #[inline]
    pub unsafe fn post(&mut self, post: &Post<'_>) -> Result<Status> {
        // SAFETY: the caller's.
        unsafe {
            if let Some(value) = self.post_inline(*post) {
                return Ok(Status::Done(value));
            }
            let peer = self.peers.get_mut(post.peer);
            let direct = peer.and_then(|peer| direct::post(post, peer, &mut self.cx));
            direct.map_or_else(|| queued::post(post, self), Ok)
        }
    }

    /// The first rung of [`post`](Self::post), to be compiled into a program's own loop. It finishes
    /// the post and gives its value, or does nothing.
    ///
    /// # Safety
    /// As for `post`.
    #[inline(always)]
    pub unsafe fn post_inline(&mut self, post: Post<'_>) -> Option<u64> {
        // SAFETY: the caller's.
        unsafe { inline::post(post, &mut self.peers, &mut self.cx) }
    }
}
