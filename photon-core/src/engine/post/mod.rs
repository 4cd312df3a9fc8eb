//! The one way in for every operation: a ladder of three rungs.
//!
//! 1. `inline`: one ledger cell, or a few words of mapped memory. It makes no call.
//! 2. `direct`: anything else that ends on the spot, or that is a single fragment.
//! 3. `queued`: an operation in the peer's queues. It is right without the other two.
//!
//! The first two either accept a post, or leave it and any error in it to the next.

mod call;
mod datagram;
mod direct;
mod draft;
mod inline;
mod loan;
mod queued;
mod stream;

use std::cell::RefCell;

pub use self::call::{Mode, Post, Section, Status, What};
use super::parts::Engine;
use crate::Result;
use crate::host::Mark;
use crate::notify::Id;
use crate::sync::rarely;

/// The lock around an engine.
pub trait Lock {
    /// Runs a short piece of work, if the lock costs this thread next to nothing. Unless the work
    /// `matters` to threads that wait, they need not be told.
    fn as_owner<T>(&self, matters: bool, work: impl FnOnce(&mut Engine) -> Option<T>) -> Option<T>;

    /// Runs work that does not poll.
    fn with<T>(&self, work: impl FnOnce(&mut Engine) -> T) -> T;

    /// Notes that a post has made progress, as a probe would have, and has left nothing to do.
    fn note_progress(&self) {}
}

/// An engine that the caller holds already.
impl Lock for RefCell<&mut Engine> {
    fn as_owner<T>(&self, _: bool, work: impl FnOnce(&mut Engine) -> Option<T>) -> Option<T> {
        self.with(|engine| if engine.is_traced { None } else { work(engine) })
    }

    fn with<T>(&self, work: impl FnOnce(&mut Engine) -> T) -> T {
        work(&mut self.borrow_mut())
    }
}

/// Refuses an operation with no effect, or accepts it, after which it ends exactly once. The answer
/// goes to `then`. Only the first rung is compiled into the caller.
///
/// # Safety
/// The spans of a get and of an atomic's result may be written, and the latter is registered. A
/// blocking post's plain slices stay valid until its request has ended or its peer is given up. A receive's
/// span and a collective's arrays are as their types ask, and stay so for as long as they are used.
#[inline(always)]
pub unsafe fn post<T>(
    lock: &impl Lock,
    post: Post<'_>,
    then: impl FnOnce(Result<Status>) -> T,
) -> T {
    // SAFETY: the caller's.
    unsafe {
        match lock.as_owner(
            post.mode.notify().local.is_some(),
            #[inline(always)]
            |engine| inline::post(post, &mut engine.peers, &mut engine.cx),
        ) {
            Some(value) => then(Ok(Status::Done(value))),
            None => {
                rarely();
                // A new value, so that the fields need not be in memory on the way to the ring.
                then(post_further(
                    lock,
                    &Post { peer: post.peer, what: post.what, mode: post.mode },
                ))
            }
        }
    }
}

/// # Safety
/// As for [`post`].
#[inline(never)]
unsafe fn post_further(lock: &impl Lock, post: &Post<'_>) -> Result<Status> {
    // SAFETY: the caller's.
    lock.with(|engine| unsafe {
        if engine.is_traced { post_traced(lock, post, engine) } else { climb(lock, post, engine) }
    })
}

/// # Safety
/// As for [`post`].
#[cold]
#[inline(never)]
unsafe fn post_traced(lock: &impl Lock, post: &Post<'_>, engine: &mut Engine) -> Result<Status> {
    let start = Some(engine.cx.env.host.now());
    // SAFETY: the caller's.
    let status = unsafe { climb(lock, post, engine) };
    let ((name, peer), notify, env) = (post.describe(), post.mode.notify(), &engine.cx.env);
    let ids =
        [notify.local, notify.remote].map(|id| id.filter(|id| id.bytes().is_none()).map(Id::value));
    let (bytes, refused) = (post.bytes(), status.is_err());
    env.host.trace(Mark { name, start, endpoint: env.index, peer, bytes, ids, refused });
    status
}

/// Takes the rungs above the first.
///
/// # Safety
/// As for [`post`].
#[inline(always)]
unsafe fn climb(lock: &impl Lock, post: &Post<'_>, engine: &mut Engine) -> Result<Status> {
    // SAFETY: the caller's.
    unsafe {
        let peer = engine.peers.get_mut(post.peer);
        let direct = peer.and_then(|peer| direct::post(post, peer, &mut engine.cx));
        direct.map_or_else(
            || {
                let rounds = engine.cx.scheduler.rounds();
                let status =
                    stream::post(post, engine).map_or_else(|| queued::post(post, engine), Ok);
                if engine.cx.scheduler.rounds() != rounds
                    && engine.peers.get(post.peer).is_some_and(|peer| peer.only_waits())
                {
                    lock.note_progress();
                }
                status
            },
            Ok,
        )
    }
}
