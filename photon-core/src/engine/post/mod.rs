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
use crate::sync::rarely;

impl Engine {
    /// Refuses an operation with no effect, or accepts it. Then it ends exactly once.
    ///
    /// # Safety
    /// The spans of a get and of an atomic's result may be written, and the latter is registered. A
    /// blocking post's plain slices stay valid until its request has ended or its peer is given up.
    #[inline(always)]
    pub unsafe fn post(&mut self, post: Post<'_>) -> Result<Status> {
        // SAFETY: the caller's.
        unsafe {
            if let Some(value) = inline::post(post, &mut self.peers, &mut self.cx) {
                return Ok(Status::Done(value));
            }
            rarely();
            self.post_further(&post.moved())
        }
    }

    /// # Safety
    /// As for [`post`](Self::post).
    #[inline(never)]
    unsafe fn post_further(&mut self, post: &Post<'_>) -> Result<Status> {
        // SAFETY: the caller's.
        unsafe {
            let direct = self
                .peers
                .get_mut(post.peer)
                .and_then(|peer| direct::post(post, peer, &mut self.cx));
            direct.map_or_else(|| queued::post(post, self), Ok)
        }
    }
}
