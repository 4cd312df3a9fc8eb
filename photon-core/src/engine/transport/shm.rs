//! A link through shared memory. Records are built in place in the neighbour's ring area.

use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release, SeqCst};
use std::sync::atomic::{AtomicU64, fence};
use std::time::Duration;

use crossbeam_utils::CachePadded;

use super::board::Board;
use super::rings::Rings;
use crate::Result;
use crate::doorbell::{Doorbell, Watch};
use crate::engine::env::Env;
use crate::engine::errors::stale;
use crate::engine::rkeys::{Mapped, RkeyCache};
use crate::exclusion::Pass;
use crate::host::{Pages, SharedPort};
use crate::layout::{BOUNCE_BYTES, STATUS_BYTES};
use crate::regions::{TABLE_BYTES, Table};
use crate::ring::{CreditWord, Reader};
use crate::sync::shared_lines_stall;

/// How many sources of its neighbour's messages a link keeps mapped.
const SOURCES: usize = 16;
/// How long a neighbour's program has to answer before its progress thread is woken.
const PATIENCE: Duration = Duration::from_micros(100);
const MAX_PATIENCE: Duration = Duration::from_millis(200);

/// What a neighbour says of its own side, at the start of the ring area that it writes.
#[repr(C)]
struct Status {
    watch: CachePadded<Watch>,
    credit: CachePadded<Credit>,
    /// For what it sends. Both sides write this.
    board: Board,
}

#[repr(C)]
struct Credit {
    ledger: CreditWord,
    control: CreditWord,
    bounce: AtomicU64,
    left: AtomicU64,
    /// Set when it has let go of the link, and so of the bytes that it has offered.
    closed: AtomicU64,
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
    ours: Outbound,
    doorbell: Doorbell,
    /// The sum of the outbound rings' positions when the neighbour was last told.
    announced: u64,
    /// When the neighbour's progress thread is woken unless it is heard, and the wait before that.
    wake_up: Option<(Duration, Duration)>,
    table: Arc<dyn Pages>,
    inbound: Box<dyn Pages>,
    _doorbell: Box<dyn Pages>,
    /// Pages of its arena, the last used last, each with whether that was since the last trim.
    sources: Vec<([u64; 2], Box<dyn Pages>, bool)>,
}

/// The neighbour's ring area, which starts with this side's status.
struct Outbound(NonNull<Status>, #[expect(dead_code, reason = "it is the mapping")] Box<dyn Pages>);

impl Drop for Outbound {
    fn drop(&mut self) {
        // SAFETY: it is atomics, at the start of an area that this owns.
        unsafe { self.0.as_ref() }.credit.closed.store(1, Release);
        fence(SeqCst);
    }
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
        let rings = unsafe {
            let bounce = areas.map(|area| Some(area.add(layout.bounce())));
            Rings::new(layout, areas, Reader::polled).with_bounce(bounce, BOUNCE_BYTES)
        };
        let table = port.map(peer, 0, TABLE_BYTES)?.into();
        let link = Self {
            theirs: theirs.cast(),
            ours: Outbound(ours.cast(), outbound),
            doorbell,
            announced: 0,
            wake_up: None,
            table,
            inbound,
            _doorbell: doorbell_pages,
            sources: Vec::new(),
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
        unsafe { self.ours.0.as_ref() }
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
        // Acquire: pairs with the Release in `return_bounce`, so bytes are read before they are rewritten.
        let bounce = credit.bounce.load(Acquire);
        let news = credit.ledger.collect(&mut rings.ledger_out)
            | credit.control.collect(&mut rings.control_out)
            | rings.bounce_out.credit(bounce);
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

    /// Whether the neighbour has let go of the link. If not, what was read of its offers is good.
    pub fn has_closed(&self) -> bool {
        fence(Acquire);
        self.theirs().credit.closed.load(Acquire) != 0
    }

    /// Gives the room of the bounced fragments that have been read back.
    pub fn return_bounce(&self, rings: &mut Rings) {
        self.ours().credit.bounce.store(rings.bounce_in.take_credit(), Release);
    }

    /// The board for what this side sends, and that for what it receives.
    pub fn boards(&self) -> [&Board; 2] {
        [&self.ours().board, &self.theirs().board]
    }

    /// This endpoint's way into the neighbour's lock for accumulates.
    pub fn pass(&self, env: &Env) -> Pass {
        Table::of(&*self.table).exclusion().join(env.rank, env.index, env.fence.asymmetric)
    }

    /// Maps the `pages` of an offer, until the next call.
    pub fn map_source(
        &mut self,
        peer: usize,
        pages: [u64; 2],
        port: &dyn SharedPort,
        env: &Env,
    ) -> Option<*mut u8> {
        let mapping = match self.sources.iter().rposition(|source| source.0 == pages) {
            Some(index) => self.sources.remove(index).1,
            None => {
                self.sources.retain(|([offset, len], ..)| !port.is_hole(peer, *offset, *len));
                // It will trim them.
                env.host.wake_progress_thread(env.index);
                port.map(peer, pages[0], pages[1] as usize).ok()?
            }
        };
        let start = mapping.start().as_ptr();
        self.sources.drain(..self.sources.len().saturating_sub(SOURCES - 1));
        self.sources.push((pages, mapping, true));
        Some(start)
    }

    /// Unmaps those that were not used since the last call, and says whether any are left.
    pub fn trim(&mut self) -> bool {
        self.sources.retain_mut(|source| std::mem::take(&mut source.2));
        !self.sources.is_empty()
    }

    /// Reads a key's slot in the neighbour's table, and maps the region if it is in the arena.
    pub fn look_up(
        &self,
        (peer, key): (usize, [u64; 2]),
        port: &dyn SharedPort,
        env: &Env,
        rkeys: &mut RkeyCache,
    ) -> Result<Arc<Mapped>> {
        let entry = Table::of(&*self.table).find(key[0]).ok_or_else(|| stale(peer))?;
        let mut pages = None;
        if let Some(offset) = entry.arena_offset {
            rkeys.make_room(entry.len as usize);
            // It sweeps from now on.
            env.host.wake_progress_thread(env.index);
            let map = || port.map(peer, offset, entry.len as usize);
            // The other regions may be what fills the address space.
            let retry = |_| {
                rkeys.forget(None);
                map()
            };
            pages = Some(map().or_else(retry)?.into());
        }
        Ok(rkeys.insert(Mapped::found((peer, key), entry, self.table.clone(), pages)))
    }
}
