//! The first rung. To a neighbour that polls, it makes no call, no allocation and no atomic
//! read-modify-write of its own.

use std::sync::atomic::Ordering::Acquire;
use std::sync::atomic::fence;

use super::call::{Post, What};
use crate::RemoteAddress;
use crate::counters::Stat;
use crate::coverage::Path;
use crate::engine::channel::Channel;
use crate::engine::completions::Completion;
use crate::engine::context::Context;
use crate::engine::peer::{Peer, Peers};
use crate::engine::proto::amo;
use crate::engine::proto::eager::write_cell;
use crate::memory::{SHORT, copy_short};
use crate::wire::ledger::{EAGER, MESSAGE};

/// Finishes a post and returns its value, or does nothing.
///
/// # Safety
/// As for [`post`](super::post).
#[inline(always)]
pub unsafe fn post(post: Post<'_>, peers: &mut Peers, cx: &mut Context) -> Option<u64> {
    let Post { peer: rank, what, mode } = post;
    let ((local, remote), peer) = (mode.notify().values()?, peers.get_mut(rank)?);
    (local.is_none() || peer.admission.can_hold(cx)).then_some(())?;
    let channel = &mut peer.channel;
    let done = match (what, remote) {
        (What::Put(from, to), Some(id)) if (1..=8).contains(&from.len) => {
            let (_, offset) = cx.rkeys.hit(rank, &to, from.len)?;
            let (kind, head) = ((EAGER, u32::try_from(offset).ok()?), [id, to.key()[0]]);
            write_cell(&mut channel.link.rings.ledger_out, kind, head, from)?;
            Path::InlineEagerPut.taken();
            channel.count_write();
            channel.stats.count(Stat::Eager);
            channel.announce(cx);
            (Stat::Puts, from.len, 0)
        }
        (What::Send(from, 0), Some(id)) if from.len <= cx.env.limits.max_message => {
            let head = [id, from.len as u64];
            write_cell(&mut channel.link.rings.ledger_out, (MESSAGE, 0), head, from)?;
            Path::InlineSend.taken();
            channel.announce(cx);
            (Stat::Messages, from.len, 0)
        }
        (What::Put(from, to), None) => {
            let to = mapped(channel, (rank, &to), from.len, cx)?;
            // SAFETY: the range is inside the mapping, and the span is borrowed.
            unsafe { copy_short(from.start, to, from.len) };
            Path::InlineMappedPut.taken();
            (Stat::Puts, from.len, 0)
        }
        (What::Get(to, from), None) if mode.may_use(to) && !to.is_read_only() => {
            // SAFETY: the range is inside the mapping, and the span may be written.
            unsafe { copy_short(mapped(channel, (rank, &from), to.len, cx)?, to.start, to.len) };
            fence(Acquire);
            Path::InlineGet.taken();
            (Stat::Gets, to.len, 0)
        }
        (What::Atomic(word, op, result), None) => {
            let word = mapped(channel, (rank, &word), op.size(), cx)
                .filter(|word| word.addr().is_multiple_of(op.size()))?;
            let result = amo::result_place(result, op)?;
            // SAFETY: the word is aligned and inside the mapping, and the result may be written.
            let old = channel.link.pass.if_off(
                #[inline(always)]
                || unsafe { amo::apply(word, op, result) },
            )?;
            Path::InlineAtomic.taken();
            (Stat::Atomics, op.size(), old)
        }
        _ => return None,
    };
    complete(peer, local, done, cx);
    Some(done.2)
}

/// Where a few bytes are in this process, if they may be used at once.
#[inline(always)]
fn mapped(to: &Channel, at: (usize, &RemoteAddress), len: usize, cx: &Context) -> Option<*mut u8> {
    ((1..=SHORT).contains(&len) && to.is_clear()).then_some(())?;
    let (rkey, offset) = cx.rkeys.hit(at.0, at.1, len)?;
    rkey.mapped(offset)
}

/// Counts a post that has ended on the spot, with its length and value, and gives out its local id.
#[inline(always)]
pub fn complete(peer: &mut Peer, local: Option<u64>, done: (Stat, usize, u64), cx: &mut Context) {
    let (kind, len, value) = done;
    peer.channel.stats.post(kind, len);
    if let Some(id) = local {
        peer.admission.hold();
        cx.completions.push_plain(Completion { peer: peer.rank(), id, len, value });
    }
}
