//! A link through shared memory. Records are built in place in the neighbour's window.

use std::ops::RangeInclusive;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicU64, fence};

use crossbeam_utils::CachePadded;

use super::{Link, Medium, Rings};
use crate::Result;
use crate::doorbell::{Doorbell, Watch};
use crate::engine::Context;
use crate::engine::keys::{self, Known, Target};
use crate::host::{Pages, SharedPort};
use crate::layout::{BOUNCE_BYTES, Layout, STATUS_BYTES};
use crate::record::{MAX_PAYLOAD, ledger};
use crate::regions::{TABLE_BYTES, Table};
use crate::ring::{CELL, CreditWord, Reader};
use crate::sync::shared_lines_stall;

/// The longest piece of a bounced transfer. Both sides copy at once, one piece apart.
const BOUNCE_PIECE: usize = 32 << 10;
/// The lengths at which the kernel reads a neighbour's own memory faster than the neighbour serves it.
const KERNEL_READS: RangeInclusive<usize> = MAX_PAYLOAD + 1..=256 << 10;
const LINE: usize = 64;
/// A put to mapped memory is packed only while its record is sure to lie in two cache lines.
const PACK_MAPPED: usize = 3 * CELL - 8 - ledger::SHORT_HEAD;

/// What a neighbour says of its own side, at the start of the window that it writes.
#[repr(C)]
struct Status {
    watch: CachePadded<Watch>,
    credit: CachePadded<Credit>,
}

#[repr(C)]
struct Credit {
    ledger: CreditWord,
    control: CreditWord,
    bounce: AtomicU64,
    left: AtomicU64,
}

const _: () = assert!(size_of::<Status>() <= STATUS_BYTES);

/// An endpoint's shared-memory port, and its own doorbell.
pub struct Neighbourhood {
    pub port: Box<dyn SharedPort>,
    pub doorbell: Doorbell,
    pub pages: Box<dyn Pages>,
}

impl Neighbourhood {
    pub fn new(
        port: Box<dyn SharedPort>,
        layout: &Layout,
        rank: usize,
        index: usize,
    ) -> Result<Self> {
        let (doorbell, pages) = map_doorbell(&*port, layout, rank, index)?;
        Ok(Self { port, doorbell, pages })
    }
}

impl Context {
    /// Reads `len` bytes at `offset` of a neighbour's own memory through the kernel, if that is
    /// allowed and worth it.
    ///
    /// # Safety
    /// The bytes at `to` may be written, and the target's table is still mapped.
    pub(in crate::engine) unsafe fn read_neighbour(
        &mut self,
        target: &Target,
        offset: u64,
        to: *mut u8,
        len: usize,
    ) -> bool {
        let Some(near) = self.near.as_mut().filter(|_| KERNEL_READS.contains(&len)) else {
            return false;
        };
        // SAFETY: the caller's.
        let read =
            unsafe { near.port.read(target.peer, target.address.wrapping_add(offset), to, len) };
        // The bytes count only if the region was still there after they were read.
        fence(Acquire);
        read && target.is_live()
    }
}

fn map_doorbell(
    port: &dyn SharedPort,
    layout: &Layout,
    rank: usize,
    index: usize,
) -> Result<(Doorbell, Box<dyn Pages>)> {
    let pages = port.map(rank, layout.doorbell(index), layout.doorbell_bytes())?;
    // SAFETY: the layout has room for it, and both callers keep the pages beside it.
    Ok((unsafe { Doorbell::new(pages.start().cast(), layout.ranks) }, pages))
}

pub struct Near {
    /// In this rank's window, written by the neighbour.
    theirs: NonNull<Status>,
    /// In the neighbour's window.
    ours: NonNull<Status>,
    doorbell: Doorbell,
    /// The sum of the outbound rings' positions when the neighbour was last told.
    announced: u64,
    bounce_out: NonNull<u8>,
    bounce_in: NonNull<u8>,
    /// Bytes, which only grow. Invariant: `freed <= written <= freed + BOUNCE_BYTES`.
    bounce_written: u64,
    bounce_freed: u64,
    bounce_read: u64,
    table: Arc<dyn Pages>,
    pub(super) inbound: Box<dyn Pages>,
    _outbound: [Box<dyn Pages>; 2],
}

impl Link {
    /// Maps the windows of a neighbour that is up.
    pub fn open_near(&mut self, port: &dyn SharedPort, cx: &Context) -> Result<()> {
        let (layout, peer) = (&cx.layout, self.peer);
        let inbound =
            port.map(cx.rank, layout.ring_area(cx.index, peer), layout.ring_area_bytes())?;
        let outbound =
            port.map(peer, layout.ring_area(cx.index, cx.rank), layout.ring_area_bytes())?;
        let (doorbell, doorbell_pages) = map_doorbell(port, layout, peer, cx.index)?;
        let table = port.map(peer, 0, TABLE_BYTES)?.into();
        // SAFETY: windows start zeroed and hold a bounce buffer. The inbound one lives as long as
        // the link, and nothing is written once the medium is closed.
        let (rings, bounce_in, bounce_out) = unsafe {
            let (here, there) = (inbound.start(), outbound.start());
            let rings = Rings::new(layout, here, there, Reader::polled);
            (rings, here.add(layout.bounce()), there.add(layout.bounce()))
        };
        self.rings = rings;
        let near = Near {
            theirs: inbound.start().cast(),
            ours: outbound.start().cast(),
            doorbell,
            announced: 0,
            bounce_out,
            bounce_in,
            bounce_written: 0,
            bounce_freed: 0,
            bounce_read: 0,
            table,
            inbound,
            _outbound: [outbound, doorbell_pages],
        };
        self.watch = &*near.theirs().watch;
        self.medium = Medium::Near(near);
        Ok(())
    }
}

impl Near {
    #[inline(always)]
    fn theirs(&self) -> &Status {
        // SAFETY: it is atomics, at the start of a window that this owns.
        unsafe { self.theirs.as_ref() }
    }

    fn ours(&self) -> &Status {
        // SAFETY: as above.
        unsafe { self.ours.as_ref() }
    }

    /// Whether this endpoint polls the neighbour's rings.
    pub fn watch(&self) -> &Watch {
        &self.ours().watch
    }

    /// Makes sure that the neighbour notices what was just stored.
    #[inline(always)]
    pub fn announce(&self, peer: usize, cx: &mut Context) {
        if !self.theirs().watch.is_surely_polled() {
            self.ring(peer, cx);
        }
    }

    #[cold]
    #[inline(never)]
    fn ring(&self, peer: usize, cx: &mut Context) {
        if self.theirs().watch.must_ring() && self.doorbell.ring(cx.rank) {
            cx.near.iter_mut().for_each(|near| near.port.wake(peer));
        }
    }

    pub(super) fn announce_news(&mut self, rings: &Rings, peer: usize, cx: &mut Context) {
        let written = rings.ledger_out.written() + rings.control_out.written();
        if std::mem::replace(&mut self.announced, written) != written {
            self.announce(peer, cx);
        }
    }

    pub(super) fn collect_credit(&mut self, rings: &mut Rings) -> bool {
        let credit = &self.theirs().credit;
        // Acquire: pairs with the Release in `bounce_done`, so a piece is read before it is rewritten.
        let bounce = credit.bounce.load(Acquire).clamp(self.bounce_freed, self.bounce_written);
        credit.ledger.collect(&mut rings.ledger_out)
            | credit.control.collect(&mut rings.control_out)
            | (std::mem::replace(&mut self.bounce_freed, bounce) != bounce)
    }

    pub(super) fn return_credit(&self, rings: &mut Rings, peer: usize, cx: &mut Context) {
        let credit = &self.ours().credit;
        if shared_lines_stall() {
            rings.ledger_in.evict_consumed();
        }
        credit.ledger.give(&mut rings.ledger_in);
        credit.control.give(&mut rings.control_in);
        self.announce(peer, cx);
    }

    /// Says that this rank's going is no death.
    pub fn leave(&self) {
        self.ours().credit.left.store(1, Release);
    }

    pub fn has_left(&self) -> bool {
        self.theirs().credit.left.load(Acquire) != 0
    }

    /// Where the next bounced piece goes, and how many of `wanted` bytes it takes.
    pub fn bounce_room(&self, wanted: usize) -> Option<(*mut u8, usize)> {
        let at = self.bounce_written as usize % BOUNCE_BYTES;
        let len = wanted.min(BOUNCE_PIECE).min(BOUNCE_BYTES - at);
        let fits = self.bounce_written + len as u64 <= self.bounce_freed + BOUNCE_BYTES as u64;
        fits.then(|| (self.bounce_out.as_ptr().wrapping_add(at), len))
    }

    /// Uses up the room for a piece of `len` bytes.
    pub fn bounce_sent(&mut self, len: usize) {
        self.bounce_written += len.next_multiple_of(LINE) as u64;
    }

    /// The next bounced piece that has arrived, if `len` can be its length.
    pub fn bounced(&self, len: usize) -> Option<*const u8> {
        let at = self.bounce_read as usize % BOUNCE_BYTES;
        (len <= BOUNCE_BYTES - at).then(|| self.bounce_in.as_ptr().wrapping_add(at).cast_const())
    }

    /// Gives that piece's room back.
    pub fn bounce_done(&mut self, len: usize, peer: usize, cx: &mut Context) {
        self.bounce_read += len.next_multiple_of(LINE) as u64;
        self.ours().credit.bounce.store(self.bounce_read, Release);
        self.announce(peer, cx);
    }

    /// Reads a key's slot in the neighbour's table, and maps the region if it is in the arena.
    pub fn look_up(&self, peer: usize, key: [u64; 2], cx: &mut Context) -> Result<Arc<Known>> {
        let table = Table::of(&*self.table);
        let entry = table.find(key[0]).ok_or_else(|| keys::stale(peer))?;
        let mut mapping: Option<Arc<dyn Pages>> = None;
        if let (Some(offset), Some(near)) = (entry.arena_offset, &cx.near) {
            let map = || near.port.map(peer, offset, entry.len as usize);
            // Released regions are unmapped only here, so they may be what fills the address space.
            let retry = |_| {
                cx.keys.forget(|_| true);
                map()
            };
            mapping = Some(map().or_else(retry)?.into());
        }
        let target = Target {
            key,
            peer,
            address: entry.address,
            len: entry.len,
            mapped: mapping.as_ref().map_or(std::ptr::null_mut(), |pages| pages.start().as_ptr()),
            live: &table.slot(key[0]).handle,
            pack_limit: if mapping.is_some() { PACK_MAPPED } else { MAX_PAYLOAD },
        };
        let mappings = [Some(self.table.clone()), mapping];
        Ok(cx.keys.insert(Known { target, device: Default::default(), _mappings: mappings }))
    }
}
