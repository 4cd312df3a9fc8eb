//! A link through shared memory. Records are built in place in the neighbour's ring area.

use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::time::Duration;

use crossbeam_utils::CachePadded;

use super::rings::Rings;
use crate::Result;
use crate::doorbell::{Doorbell, Watch};
use crate::engine::env::Env;
use crate::engine::errors::stale;
use crate::engine::rkeys::{Mapped, RkeyCache};
use crate::host::{Pages, SharedPort};
use crate::layout::{BOUNCE_BYTES, STATUS_BYTES};
use crate::regions::{TABLE_BYTES, Table};
use crate::ring::{CreditWord, Reader};
use crate::sync::shared_lines_stall;

/// The longest fragment of a bounced transfer. Both sides copy at once, one fragment apart.
const BOUNCE_FRAGMENT: usize = 32 << 10;
const LINE: usize = 64;
/// How long a neighbour's program has to answer before its progress thread is woken.
const PATIENCE: Duration = Duration::from_micros(100);
const MAX_PATIENCE: Duration = Duration::from_millis(200);

/// What a neighbour says of its own side, at the start of the ring area that it writes.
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

/// Maps the doorbell of `rank`, which can be used for as long as the pages are kept.
pub fn map_doorbell(
    port: &dyn SharedPort,
    env: &Env,
    rank: usize,
) -> Result<(Doorbell, Box<dyn Pages>)> {
    let pages = port.map(rank, env.layout.doorbell(env.index), env.layout.doorbell_bytes())?;
    // SAFETY: the layout has room for it, and both callers keep the pages beside it.
    Ok((unsafe { Doorbell::new(pages.start().cast(), env.layout.ranks) }, pages))
}

pub struct ShmLink {
    /// In this rank's ring area, written by the neighbour.
    theirs: NonNull<Status>,
    /// In the neighbour's.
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
    /// When the neighbour's progress thread is woken unless it is heard, and the wait before that.
    wake_up: Option<(Duration, Duration)>,
    table: Arc<dyn Pages>,
    inbound: Box<dyn Pages>,
    _outbound: [Box<dyn Pages>; 2],
}

impl ShmLink {
    /// Maps the ring areas of a neighbour that is up.
    pub fn open(peer: usize, port: &dyn SharedPort, env: &Env) -> Result<(Self, Rings)> {
        let (layout, len) = (&env.layout, env.layout.ring_area_bytes());
        let inbound = port.map(env.rank, layout.ring_area(env.index, peer), len)?;
        let outbound = port.map(peer, layout.ring_area(env.index, env.rank), len)?;
        let (doorbell, doorbell_pages) = map_doorbell(port, env, peer)?;
        let areas @ [theirs, ours] = [inbound.start(), outbound.start()];
        // SAFETY: the areas start zeroed and hold a bounce ring. The inbound one lives as long as
        // the link, and nothing is written once the link is closed.
        let (rings, [bounce_in, bounce_out]) = unsafe {
            (Rings::new(layout, areas, Reader::polled), areas.map(|area| area.add(layout.bounce())))
        };
        let link = Self {
            theirs: theirs.cast(),
            ours: ours.cast(),
            doorbell,
            announced: 0,
            bounce_out,
            bounce_in,
            bounce_written: 0,
            bounce_freed: 0,
            bounce_read: 0,
            wake_up: None,
            table: port.map(peer, 0, TABLE_BYTES)?.into(),
            inbound,
            _outbound: [outbound, doorbell_pages],
        };
        Ok((link, rings))
    }

    pub fn into_inbound(self) -> Box<dyn Pages> {
        self.inbound
    }

    fn theirs(&self) -> &Status {
        // SAFETY: it is atomics, at the start of an area that this owns.
        unsafe { self.theirs.as_ref() }
    }

    fn ours(&self) -> &Status {
        // SAFETY: as above.
        unsafe { self.ours.as_ref() }
    }

    /// Whether the neighbour polls this endpoint's rings.
    pub fn their_watch(&self) -> &Watch {
        &self.theirs().watch
    }

    /// Whether this endpoint polls the neighbour's.
    pub fn our_watch(&self) -> &Watch {
        &self.ours().watch
    }

    /// Rings for `rank` if that is needed. Returns true if the neighbour has to be woken too.
    pub fn ring(&self, rank: usize) -> bool {
        self.theirs().watch.must_ring() && self.doorbell.ring(rank)
    }

    /// Whether anything was published since the last call.
    pub fn take_news(&mut self, rings: &Rings) -> bool {
        let written = rings.ledger_out.written() + rings.control_out.written();
        std::mem::replace(&mut self.announced, written) != written
    }

    /// Takes in the credit that the neighbour has returned, and says whether it is news.
    pub fn collect_credit(&mut self, rings: &mut Rings) -> bool {
        let credit = &self.theirs().credit;
        // Acquire: pairs with the Release in `bounce_done`, so bytes are read before they are rewritten.
        let bounce = credit.bounce.load(Acquire).clamp(self.bounce_freed, self.bounce_written);
        let news = credit.ledger.collect(&mut rings.ledger_out)
            | credit.control.collect(&mut rings.control_out)
            | (std::mem::replace(&mut self.bounce_freed, bounce) != bounce);
        if news {
            self.heard();
        }
        news
    }

    pub fn return_credit(&self, rings: &mut Rings) {
        if shared_lines_stall() {
            rings.ledger_in.evict_consumed();
        }
        self.ours().credit.ledger.give(&mut rings.ledger_in);
        self.ours().credit.control.give(&mut rings.control_in);
    }

    /// Notes that this side no longer waits in vain.
    pub fn heard(&mut self) {
        self.wake_up = None;
    }

    /// Whether this side has waited so long that the neighbour's progress thread is to be woken.
    pub fn is_wake_up_due(&mut self, now: Duration) -> bool {
        let (due, patience) = *self.wake_up.get_or_insert((now + PATIENCE, PATIENCE));
        if now >= due {
            let patience = (patience * 4).min(MAX_PATIENCE);
            self.wake_up = Some((now + patience, patience));
        }
        now >= due
    }

    /// Says that this rank's going is no death.
    pub fn leave(&self) {
        self.ours().credit.left.store(1, Release);
    }

    pub fn has_left(&self) -> bool {
        self.theirs().credit.left.load(Acquire) != 0
    }

    /// Where the next bounced fragment goes, and how many of `wanted` bytes it takes.
    pub fn bounce_room(&self, wanted: usize) -> Option<(*mut u8, usize)> {
        let at = self.bounce_written as usize % BOUNCE_BYTES;
        let len = wanted.min(BOUNCE_FRAGMENT).min(BOUNCE_BYTES - at);
        let fits = self.bounce_written + len as u64 <= self.bounce_freed + BOUNCE_BYTES as u64;
        fits.then(|| (self.bounce_out.as_ptr().wrapping_add(at), len))
    }

    /// Uses up the room for a fragment of `len` bytes.
    pub fn bounce_sent(&mut self, len: usize) {
        self.bounce_written += len.next_multiple_of(LINE) as u64;
    }

    /// The next bounced fragment that has arrived, if `len` can be its length.
    pub fn bounced(&self, len: usize) -> Option<*mut u8> {
        let at = self.bounce_read as usize % BOUNCE_BYTES;
        (len <= BOUNCE_BYTES - at).then(|| self.bounce_in.as_ptr().wrapping_add(at))
    }

    /// Gives that fragment's room back.
    pub fn bounce_done(&mut self, len: usize) {
        self.bounce_read += len.next_multiple_of(LINE) as u64;
        self.ours().credit.bounce.store(self.bounce_read, Release);
    }

    /// Reads a key's slot in the neighbour's table, and maps the region if it is in the arena.
    pub fn look_up(
        &self,
        (peer, key): (usize, [u64; 2]),
        port: &dyn SharedPort,
        rkeys: &mut RkeyCache,
    ) -> Result<Arc<Mapped>> {
        let entry = Table::of(&*self.table).find(key[0]).ok_or_else(|| stale(peer))?;
        let mut pages = None;
        if let Some(offset) = entry.arena_offset {
            let map = || port.map(peer, offset, entry.len as usize);
            // Released regions are unmapped only here, so they may be what fills the address space.
            let retry = |_| {
                rkeys.forget(None);
                map()
            };
            pages = Some(map().or_else(retry)?.into());
        }
        Ok(rkeys.insert(Mapped::found((peer, key), entry, self.table.clone(), pages)))
    }
}
