//! Posts that are finished on the spot. A short one to a neighbour that polls makes no allocation,
//! no dynamic call and no system call. Each function either does everything and says so, or does
//! nothing and leaves the post, and any error in it, to the general path.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Acquire;

use super::link::Medium;
use super::peer::Peer;
use super::records::{write_placed, write_short};
use super::{Completion, Context, Engine};
use crate::memory::{Span, copy, copy_word};
use crate::record::MAX_PAYLOAD;
use crate::record::ledger::{MESSAGE, PACKED, PLACED_LEN, SHORT_HEAD};
use crate::ring::cells;
use crate::{AtomicOp, Notify, RemoteAddress};

/// A stream of short puts asks for its cache lines this many cells early.
const WRITE_AHEAD: u64 = 8;

impl Peer {
    /// Whether a record of `len` bytes can be written now, and the local id queued.
    #[inline(always)]
    fn is_clear_for(&self, len: Option<usize>, local: Option<u64>, cx: &Context) -> bool {
        self.clear
            && len.is_none_or(|len| self.reserved + cells(len) <= self.link.rings.ledger_out.room())
            && (local.is_none() || self.held < cx.limits.queue_depth)
    }

    /// Gets a ledger record that was just published on its way.
    #[inline(always)]
    fn announce(&mut self, cx: &mut Context) {
        if !self.link.watch().is_surely_polled() {
            self.announce_slowly(cx);
        }
    }

    #[cold]
    #[inline(never)]
    fn announce_slowly(&mut self, cx: &mut Context) {
        let gathered = match &mut self.link.medium {
            Medium::Near(near) => return near.announce(self.link.peer, cx),
            Medium::Far(far) => far.gathers(&self.link.rings.ledger_out, &*cx.host, cx.index),
            _ => false,
        };
        if !gathered {
            self.push(cx, false);
        }
    }

    #[inline(always)]
    fn complete(&mut self, local: Option<u64>, len: usize, value: u64, cx: &mut Context) {
        if let Some(id) = local {
            let completion = Completion { peer: self.rank(), id, len, value };
            cx.outcomes.events.push_plain(completion);
            self.held += 1;
        }
    }

    /// Gives out the ids of a get or an atomic that is done.
    #[inline(always)]
    fn conclude(&mut self, ids: Ids, handle: u64, len: usize, value: u64, cx: &mut Context) {
        if let Some(id) = ids.1 {
            write_placed(&mut self.link.rings.ledger_out, id, handle, len);
            self.counters.id_only += 1;
            self.announce(cx);
        }
        self.complete(ids.0, len, value, cx);
    }

    #[inline(always)]
    fn conclude_get(&mut self, ids: Ids, from: &RemoteAddress, len: usize, cx: &mut Context) {
        self.counters.gets += 1;
        self.counters.bytes_fetched += len as u64;
        self.conclude(ids, from.key()[0], len, 0, cx);
    }
}

/// A local and a remote id.
type Ids = (Option<u64>, Option<u64>);

impl Engine {
    /// A put of 1 to 8 bytes with a remote id, which fills exactly one cell.
    #[inline(always)]
    pub fn try_put_word(
        &mut self,
        rank: usize,
        from: Span<'_>,
        to: &RemoteAddress,
        notify: Notify<'_>,
    ) -> Option<()> {
        let ((local, Some(id)), len @ 1..=8) = (notify.values()?, from.len) else { return None };
        let (peer, cx) = self.split(rank)?;
        let (target, offset) = cx.keys.hit(rank, to, len)?;
        let (ledger, offset) = (&mut peer.link.rings.ledger_out, u32::try_from(offset).ok()?);
        let slot =
            ledger.run_slot().filter(|_| local.is_none() || peer.held < cx.limits.queue_depth)?;
        let head = [id, target.key[0]];
        // SAFETY: the cell has room, and the span is borrowed.
        unsafe { copy_word(from.start, slot.bytes(SHORT_HEAD), len) };
        slot.set(head);
        ledger.publish_in_run(slot, PACKED, SHORT_HEAD + len, offset);
        ledger.prefetch(WRITE_AHEAD);
        peer.counters.packed += 1;
        peer.counters.puts += 1;
        peer.counters.bytes_sent += len as u64;
        peer.announce(cx);
        peer.complete(local, len, 0, cx);
        Some(())
    }

    /// Any put that is packed, or copied to mapped memory.
    #[inline(always)]
    pub fn try_put(
        &mut self,
        rank: usize,
        from: Span<'_>,
        to: &RemoteAddress,
        notify: Notify<'_>,
    ) -> Option<()> {
        let ((local, remote), len) = (notify.values()?, from.len);
        let (peer, cx) = self.split(rank)?;
        let (target, offset) = cx.keys.hit(rank, to, len)?;
        let handle = target.key[0];
        match remote {
            Some(id) if len.wrapping_sub(1) < target.pack_limit => {
                let kind = (PACKED, u32::try_from(offset).ok()?);
                peer.is_clear_for(Some(SHORT_HEAD + len + cx.spare), local, cx).then_some(())?;
                let ledger = &mut peer.link.rings.ledger_out;
                // SAFETY: there is room, the span is borrowed, and the limit is a record's at most.
                unsafe { write_short(ledger, kind, [id, handle], from.start, len) };
                peer.announce(cx);
                peer.counters.packed += 1;
            }
            _ => {
                let clear = peer.is_clear_for(remote.map(|_| PLACED_LEN), local, cx);
                (clear && !target.mapped.is_null()).then_some(())?;
                // SAFETY: the range is inside the mapping, and the span is borrowed.
                unsafe {
                    peer.copier.copy(from.start, target.mapped.add(offset as usize), len, &*cx.host)
                };
                if let Some(id) = remote {
                    write_placed(&mut peer.link.rings.ledger_out, id, handle, len);
                    peer.announce(cx);
                    *if len > 0 {
                        &mut peer.counters.two_put
                    } else {
                        &mut peer.counters.id_only
                    } += 1;
                }
            }
        }
        peer.counters.puts += 1;
        peer.counters.bytes_sent += len as u64;
        peer.complete(local, len, 0, cx);
        peer.link.rings.ledger_out.open_run(peer.reserved == 0);
        Some(())
    }

    /// Ids with no payload.
    #[inline(always)]
    pub fn try_notify(&mut self, rank: usize, notify: Notify<'_>) -> Option<()> {
        let ids = notify.values()?;
        let (peer, cx) = self.split(rank)?;
        peer.is_clear_for(Some(PLACED_LEN), ids.0, cx).then_some(())?;
        peer.counters.puts += 1;
        peer.conclude(ids, 0, 0, 0, cx);
        Some(())
    }

    /// The place in this process, if it is mapped and the ids can be given out at once.
    #[inline(always)]
    fn mapped(
        &mut self,
        rank: usize,
        place: &RemoteAddress,
        len: usize,
        ids: Ids,
    ) -> Option<(&mut Peer, &mut Context, *mut u8)> {
        let (peer, cx) = self.split(rank)?;
        let (target, offset) = cx.keys.hit(rank, place, len)?;
        let clear = peer.is_clear_for(ids.1.map(|_| PLACED_LEN), ids.0, cx);
        let address = target.mapped.wrapping_add(offset as usize);
        (clear && !target.mapped.is_null()).then_some((peer, cx, address))
    }

    /// A get from mapped memory.
    ///
    /// # Safety
    /// The span may be written.
    #[inline(always)]
    pub unsafe fn try_get(
        &mut self,
        rank: usize,
        to: Span<'_>,
        from: &RemoteAddress,
        notify: Notify<'_>,
    ) -> Option<()> {
        let ids = notify.values()?;
        let (peer, cx, source) = self.mapped(rank, from, to.len, ids)?;
        // SAFETY: the range is inside the mapping, and the caller vouches for the span.
        unsafe { copy(source, to.start, to.len) };
        std::sync::atomic::fence(Acquire);
        peer.conclude_get(ids, from, to.len, cx);
        Some(())
    }

    /// The same, or else a get that the kernel reads from a neighbour's own memory. After a failure
    /// of that, the span may have changed.
    ///
    /// # Safety
    /// The span may be written.
    #[inline(always)]
    pub unsafe fn try_any_get(
        &mut self,
        rank: usize,
        to: Span<'_>,
        from: &RemoteAddress,
        notify: Notify<'_>,
    ) -> Option<()> {
        // SAFETY: the caller's.
        if unsafe { self.try_get(rank, to, from, notify) }.is_some() {
            return Some(());
        }
        let (ids, (peer, cx)) = (notify.values()?, self.split(rank)?);
        let (&target, offset) = cx.keys.hit(rank, from, to.len)?;
        let own = peer.link.near().is_some() && target.mapped.is_null();
        (own && peer.is_clear_for(ids.1.map(|_| PLACED_LEN), ids.0, cx)).then_some(())?;
        // SAFETY: the caller's, and the key stays in the cache meanwhile.
        unsafe { cx.read_neighbour(&target, offset, to.start, to.len) }.then_some(())?;
        peer.conclude_get(ids, from, to.len, cx);
        Some(())
    }

    /// An atomic on mapped memory. Returns the old value.
    #[inline(always)]
    pub fn try_atomic(
        &mut self,
        rank: usize,
        word: &RemoteAddress,
        op: AtomicOp,
        notify: Notify<'_>,
    ) -> Option<u64> {
        let ids = notify.values()?;
        let (peer, cx, address) = self.mapped(rank, word, 8, ids)?;
        let address = Some(address.cast::<u64>()).filter(|address| address.is_aligned())?;
        // SAFETY: the word is aligned and inside the mapping.
        let old = op.apply(unsafe { AtomicU64::from_ptr(address) });
        peer.counters.atomics += 1;
        peer.conclude(ids, word.key()[0], 8, old, cx);
        Some(old)
    }

    /// A message that fits one record.
    #[inline(always)]
    pub fn try_send(
        &mut self,
        rank: usize,
        from: Span<'_>,
        id: u64,
        local: Option<u64>,
    ) -> Option<()> {
        let ((peer, cx), len) = (self.split(rank)?, from.len);
        let short = len <= MAX_PAYLOAD.min(cx.limits.max_message);
        (short && peer.is_clear_for(Some(SHORT_HEAD + len), local, cx)).then_some(())?;
        let ledger = &mut peer.link.rings.ledger_out;
        // SAFETY: there is room, the span is borrowed, and it is short enough.
        unsafe { write_short(ledger, (MESSAGE, 0), [id, len as u64], from.start, len) };
        peer.announce(cx);
        peer.counters.messages += 1;
        peer.counters.bytes_sent += len as u64;
        peer.complete(local, len, 0, cx);
        Some(())
    }
}
