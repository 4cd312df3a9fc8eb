//! Keeping a stream of posts out of the queues.
//!
//! A post that ends on the spot does not poll, so a stream never sees its credit and runs out of room. In the
//! queue each post would then cost several times as much, and wait for the progress thread.

use super::call::{Post, Status, What};
use super::direct;
use crate::coverage::Path;
use crate::engine::parts::Engine;
use crate::ring::cells;
use crate::wire::MAX_PAYLOAD;

/// How many posts are queued between rounds of progress.
const POSTS_PER_ROUND: usize = 64;

/// Makes progress, and accepts the post if a peer that is probing has room for it within a round trip.
///
/// # Safety
/// As for [`post`](super::post).
#[inline(never)]
pub unsafe fn post(post: &Post<'_>, engine: &mut Engine) -> Option<Status> {
    if post.mode.notify().remote.is_some() {
        // SAFETY: the caller's.
        return unsafe { find_room(post, engine) };
    }
    let streams = matches!(post.what, What::Put(..) | What::Atomic(..) | What::Accumulate(..));
    let peer = engine.peers.get(post.peer).filter(|_| streams && post.mode.is_nameless())?;
    let (link, host) = (&peer.channel.link, engine.cx.env.host.clone());
    (link.is_crowded() && peer.queued().is_multiple_of(POSTS_PER_ROUND)).then_some(())?;
    let (waits, costly) =
        (peer.queued() == 0 && host.may_spin(), link.is_costly(&engine.cx.transport));
    let end = host.now() + link.round_trip(&engine.cx.transport);
    loop {
        engine.progress();
        let (peer, cx) = (engine.peers.get_mut(post.peer)?, &mut engine.cx);
        peer.channel.link.collect_credit();
        if !peer.channel.link.is_crowded() {
            Path::StreamResumed.taken();
            peer.channel.link.set_coalescing(costly);
            peer.channel.push(cx, false);
            // SAFETY: the caller's.
            return unsafe { direct::post(post, peer, cx) };
        } else if !waits || host.now() >= end {
            return None;
        }
    }
}

/// The end of a long message is seen only by progress, and over a network so is the ledger's credit. So the first
/// post that may lack either makes some.
///
/// # Safety
/// As for [`post`].
unsafe fn find_room(post: &Post<'_>, engine: &mut Engine) -> Option<Status> {
    let (peer, cx) = (engine.peers.get(post.peer)?, &engine.cx);
    let (link, ledger) = (&peer.channel.link, &peer.channel.link.rings.ledger_out);
    let len = if let What::Send(bytes, _) = post.what { bytes.len } else { 0 };
    let most = cells(len.min(cx.env.layout.ledger_bytes) + MAX_PAYLOAD).min(ledger.capacity());
    let lacks_credit =
        link.has_device() && ledger.room() < most && peer.queued().is_multiple_of(POSTS_PER_ROUND);
    (link.is_open() && (lacks_credit || peer.admission.is_full_for(len, cx))).then_some(())?;
    engine.progress();
    // SAFETY: the caller's.
    unsafe { direct::post(post, engine.peers.get_mut(post.peer)?, &mut engine.cx) }
}
