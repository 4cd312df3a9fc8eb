//! The rings between two endpoints, and the medium that carries them.

use std::any::Any;
use std::sync::Arc;
use std::sync::atomic::Ordering::Acquire;
use std::sync::atomic::fence;
use std::time::Duration;

use super::board::Board;
use super::net::{Net, NetLink, WINDOW_BYTES, WriteKind};
use super::ports::Transport;
use super::rings::Rings;
use super::shm::ShmLink;
use crate::backend::RemotePlace;
use crate::copier::Copier;
use crate::counters::{Stat, Stats};
use crate::doorbell::Watch;
use crate::engine::rkeys::{Mapped, Rkey, RkeyCache};
use crate::exclusion::Pass;
use crate::host::SharedPort;
use crate::layout::BOUNCE_BYTES;
use crate::memory::Span;
use crate::rcq::Code64;
use crate::ring::cells;
use crate::wire::{Bulk, Control, MAX_PAYLOAD};
use crate::{Result, Route, error};

/// The longest fragment in a neighbour's bounce ring. Both sides copy at once, one fragment apart.
const SHM_FRAGMENT: usize = 32 << 10;
/// How much an endpoint uses of all its neighbours' bounce rings, though of each two fragments.
const BOUNCE_BUDGET: usize = 4 << 20;

/// What fits, beside a header, in the 64 KiB that TCP sends at a time. A write that is a little longer than
/// some of those pays for one more.
pub const SEGMENT: usize = 65_024;

/// How many of the bytes that are `left` go into one write to a socket. So many stay in the cache. Longer writes
/// make BBR take its own pace for the path's limit, and then it sets a timer for each segment.
pub fn piece(left: usize) -> usize {
    if left < 5 * SEGMENT { left } else { 4 * SEGMENT }
}

static UNPOLLED: Watch = Watch::unpolled();

enum Medium {
    /// A neighbour that has yet to answer. The rings have no memory.
    Pending,
    Shm(ShmLink),
    Net(NetLink),
    /// The first contact was declined, and nothing is tried until the next.
    Dormant(Option<NetLink>),
    /// Nothing more is sent. The inbound rings' memory stays, since they may hold ids.
    Closed {
        _inbound: Option<Box<dyn Any>>,
    },
}

pub struct Link {
    pub rings: Rings,
    /// A neighbour's word on whether it polls this link. Any other peer never does.
    watch: *const Watch,
    /// For atomics on a neighbour's memory.
    pub pass: Pass,
    peer: usize,
    medium: Medium,
    route: Route,
    is_direct: bool,
    copier: Copier,
}

impl Link {
    /// A link that has yet to be made.
    pub fn pending(peer: usize, transport: &Transport) -> Self {
        let (rings, route) = (Rings::absent(&transport.env.layout), transport.route(peer));
        let copier = Copier::default();
        Self {
            rings,
            watch: &UNPOLLED,
            pass: Pass::NONE,
            peer,
            medium: Medium::Pending,
            route,
            is_direct: false,
            copier,
        }
    }

    /// Starts to reach `peer`.
    pub fn connect(peer: usize, transport: &mut Transport) -> Result<Self> {
        let mut link = Self::pending(peer, transport);
        tracing::debug!(peer, route = ?link.route, "first contact");
        match (link.route, &mut transport.shm, &mut transport.net) {
            (Route::SharedMemory, ..) if peer == transport.env.rank => link.map(transport)?,
            (Route::SharedMemory, Some(port), _) => port.connect(peer)?,
            (_, _, Some(net)) => {
                let (medium, rings) = NetLink::open(peer, net, &transport.env)?;
                (link.medium, link.rings) = (Medium::Net(medium), rings);
                link.is_direct = !net.port().relays(peer);
            }
            _ => return Err(error!(Unavailable, "there is no route to rank {peer}")),
        }
        Ok(link)
    }

    /// Opens a pending link to a neighbour whose arena has become available.
    pub fn map(&mut self, transport: &mut Transport) -> Result<()> {
        if let (Medium::Pending | Medium::Dormant(None), Some(port)) =
            (&self.medium, &transport.shm)
        {
            let (medium, rings) = ShmLink::open(self.peer, &**port, &transport.env)?;
            (self.watch, self.pass) = (medium.their_watch(), medium.pass(&transport.env));
            transport.neighbours += 1;
            (self.medium, self.rings) = (Medium::Shm(medium), rings);
        }
        Ok(())
    }

    /// Stops trying to open, and says whether it was trying.
    pub fn suspend(&mut self) -> bool {
        let is_trying = !self.is_open() && matches!(self.medium, Medium::Pending | Medium::Net(_));
        if is_trying {
            self.medium = match std::mem::replace(&mut self.medium, Medium::Pending) {
                Medium::Net(link) => Medium::Dormant(Some(link)),
                _ => Medium::Dormant(None),
            };
        }
        is_trying
    }

    #[inline(always)]
    pub fn is_dormant(&self) -> bool {
        matches!(self.medium, Medium::Dormant(_))
    }

    /// Has a dormant link try again. After an error it is still dormant.
    pub fn resume(&mut self, transport: &mut Transport) -> Result<()> {
        let Medium::Dormant(link) = &mut self.medium else { return Ok(()) };
        match (link.as_mut().zip(transport.net.as_mut()), &mut transport.shm) {
            (Some((link, net)), _) => link.reconnect(self.peer, net)?,
            (None, port) => port.iter_mut().try_for_each(|port| port.connect(self.peer))?,
        }
        self.medium = link.take().map_or(Medium::Pending, Medium::Net);
        Ok(())
    }

    pub fn peer(&self) -> usize {
        self.peer
    }

    pub fn route(&self) -> Route {
        self.route
    }

    fn shm(&mut self) -> Option<&mut ShmLink> {
        if let Medium::Shm(shm) = &mut self.medium { Some(shm) } else { None }
    }

    fn net(&mut self) -> Option<&mut NetLink> {
        match &mut self.medium {
            Medium::Net(net) | Medium::Dormant(Some(net)) => Some(net),
            _ => None,
        }
    }

    /// Whether records can be written.
    #[inline(always)]
    pub fn is_open(&self) -> bool {
        match &self.medium {
            Medium::Shm(_) => true,
            Medium::Net(net) => net.sender.is_wired_up(),
            _ => false,
        }
    }

    pub fn is_closed(&self) -> bool {
        matches!(self.medium, Medium::Closed { .. })
    }

    /// Whether it has a device. If so, all that the peer does comes as news of the port, and the
    /// peer learns of a finalize only from a record.
    pub fn has_device(&self) -> bool {
        matches!(self.medium, Medium::Net(_))
    }

    /// That device.
    pub fn device<'a>(&self, transport: &'a mut Transport) -> Option<&'a mut Net> {
        transport.net.as_mut().filter(|_| self.has_device())
    }

    /// Whether a device reaches the programs' memory at both ends. Through a proxy it reaches only the rings.
    #[inline(always)]
    pub fn is_direct(&self) -> bool {
        self.is_direct
    }

    /// The device, if so.
    #[inline(always)]
    pub fn direct_device<'a>(&self, transport: &'a mut Transport) -> Option<&'a mut Net> {
        transport.net.as_mut().filter(|_| self.is_direct)
    }

    /// The bytes of its rings that a device knows.
    pub fn registered_bytes(&self) -> usize {
        if let Medium::Net(net) = &self.medium { net.registered_bytes() } else { 0 }
    }

    /// Whether the peer polls this link, and so needs no telling of what was just published.
    pub fn is_watched(&self) -> bool {
        // SAFETY: it is static, or in the inbound ring area, which lives as long as the link.
        unsafe { &*self.watch }.is_surely_polled()
    }

    /// Makes sure that a neighbour notices what was just stored.
    #[inline(always)]
    pub fn announce(&mut self, transport: &mut Transport) {
        if !self.is_watched() {
            self.ring(transport);
        }
    }

    #[cold]
    #[inline(never)]
    fn ring(&mut self, transport: &mut Transport) {
        if self.shm().is_some_and(|shm| shm.ring(transport.env.rank)) {
            transport.shm.iter_mut().for_each(|port| port.wake(self.peer));
        }
    }

    /// Leaves a record that was just published to wait for more, if it can.
    pub fn coalesces(&mut self, transport: &Transport) -> bool {
        let Medium::Net(net) = &mut self.medium else { return false };
        net.sender.coalesces(&self.rings, &transport.env)
    }

    pub fn note_flush(&mut self) {
        self.net().into_iter().for_each(|net| net.sender.note_flush());
    }

    /// Whether the next record waits for more, or leaves at once.
    pub fn set_coalescing(&mut self, coalescing: bool) {
        self.net().into_iter().for_each(|net| net.sender.set_coalescing(coalescing));
    }

    /// Gets what was published on its way. Unless `urgent`, records may be coalesced. Says
    /// whether the next will wait for a probe. An error means that the peer is lost.
    #[inline(always)]
    pub fn push(&mut self, via: &mut Transport, stats: &mut Stats, urgent: bool) -> Result<bool> {
        if let (Medium::Net(link), Some(net)) = (&mut self.medium, &mut via.net) {
            return link.sender.transmit(&self.rings, net, stats, urgent);
        } else if let Medium::Shm(shm) = &mut self.medium
            && shm.take_news(&self.rings)
        {
            self.announce(via);
        }
        Ok(false)
    }

    /// Whether nothing is left to send.
    pub fn is_idle(&self) -> bool {
        if let Medium::Net(net) = &self.medium { net.sender.is_idle(&self.rings) } else { true }
    }

    /// Whether it has a device, which needs nothing more to bring the peer every control record.
    pub fn has_posted_control(&self) -> bool {
        matches!(&self.medium, Medium::Net(net) if net.sender.has_posted_control(&self.rings))
    }

    /// Takes in the credit that a neighbour has returned. A network's comes as news.
    #[inline(never)]
    pub fn collect_credit(&mut self) -> bool {
        let Medium::Shm(shm) = &mut self.medium else { return false };
        shm.collect_credit(&mut self.rings)
    }

    /// Whether so many cells may be written to the ledger.
    pub fn has_ledger_room(&mut self, cells: u64) -> bool {
        let fits = |link: &Self| cells <= link.rings.ledger_out.room();
        fits(self) || (self.collect_credit() && fits(self))
    }

    #[inline(always)]
    pub fn has_control_room(&mut self, cells: u64) -> bool {
        let fits = |link: &Self| cells <= link.rings.control_out.room();
        fits(self) || (self.collect_credit() && fits(self))
    }

    /// Whether a command of the longest kind could lack room.
    pub fn is_crowded(&self) -> bool {
        let Rings { control_out, bounce_out, .. } = &self.rings;
        self.is_open()
            && (control_out.room() < 2 * cells(MAX_PAYLOAD) || bounce_out.room() < SEGMENT)
    }

    /// The time in which a peer that is probing answers.
    pub fn round_trip(&self, transport: &Transport) -> Duration {
        Duration::from_micros(if self.is_costly(transport) { 60 } else { 3 })
    }

    /// Whether a batch of credit is due for the control ring or the bounce ring.
    #[inline(always)]
    pub fn owes_control_credit(&self) -> bool {
        self.rings.control_in.owes_credit() || self.rings.bounce_in.owes_credit()
    }

    /// Whether a ledger record that is written now arrives after the control ring up to `position`.
    pub fn has_landed(&self, position: u64, transport: &Transport) -> bool {
        match (&self.medium, &transport.net) {
            (Medium::Net(link), Some(net)) if !net.can().ordered_writes => {
                link.sender.control_landed() >= position
            }
            _ => true,
        }
    }

    /// Returns the credit that is due. Returns true if the link must now be [pushed](Self::push).
    pub fn return_credit(&mut self, transport: &mut Transport) -> bool {
        if let Medium::Shm(shm) = &self.medium {
            shm.return_credit(&mut self.rings);
            self.announce(transport);
            return false;
        }
        self.rings.ledger_in.take_credit();
        self.rings.control_in.take_credit();
        self.rings.bounce_in.take_credit();
        self.send_heartbeat()
    }

    /// Copies bytes to where the peer will read them.
    ///
    /// # Safety
    /// They may be written at `to`.
    pub unsafe fn copy_out(&mut self, from: Span<'_>, to: *mut u8, transport: &Transport) {
        let mut plain = Copier::PLAIN;
        let copier = if self.can_poll() { &mut self.copier } else { &mut plain };
        // SAFETY: the caller's.
        unsafe { copier.copy(from.start(), to, from.len, &*transport.env.host) };
    }

    /// Whether a post costs a system call.
    #[inline(always)]
    pub fn is_costly(&self, transport: &Transport) -> bool {
        self.has_device() && transport.net.as_ref().is_some_and(|net| net.can().costly_posts)
    }

    /// Asks for a bounce ring, if it has none and could have one.
    pub fn widen(&mut self, transport: &mut Transport) {
        if let (Medium::Net(link), Some(net)) = (&mut self.medium, &mut transport.net) {
            link.ask_for_window(&mut self.rings, net);
        }
    }

    /// Takes in a record about a window, unless no peer can have meant it. Gives the reply that is due.
    pub fn take_window(
        &mut self,
        control: Control<'_>,
        via: &mut Transport,
    ) -> Option<Option<Control<'static>>> {
        let (Medium::Net(link), Some(net)) = (&mut self.medium, &mut via.net) else {
            return self.is_closed().then_some(None);
        };
        link.take_window(control, &mut self.rings, net)
    }

    /// Whether `len` bytes for a control record go through a bounce ring.
    #[inline(always)]
    pub fn bounces(&self, len: usize, transport: &Transport) -> bool {
        let joins = || self.has_device() && transport.net.as_ref().is_some_and(Net::joins_writes);
        len > 256 && self.rings.bounce_out.is_open() && (len > MAX_PAYLOAD || joins())
    }

    /// The most bytes that are better sent as one fragment than as a stream.
    #[inline(always)]
    pub fn longest_whole(&self) -> usize {
        if self.has_device() { SEGMENT } else { 12 << 10 }
    }

    /// Into how long fragments a stream of `len` bytes is cut. A neighbour starts on the first one at once.
    pub fn fragment_of(&self, len: usize) -> usize {
        if self.has_device() { len } else { len.div_ceil(4).next_multiple_of(4096) }
    }

    /// The longest fragment of the bounce ring, and how much of the ring is used.
    fn bounce_limits(&self, transport: &Transport) -> (usize, usize) {
        if self.has_device() {
            return (2 * SEGMENT, WINDOW_BYTES);
        }
        let share = BOUNCE_BUDGET / transport.neighbours.max(1).next_power_of_two();
        (SHM_FRAGMENT, share.clamp(2 * SHM_FRAGMENT, BOUNCE_BYTES))
    }

    /// Whether the bounce ring and the control ring take `len` bytes now, in however many fragments.
    pub fn has_bounce_room(&mut self, len: usize, transport: &Transport) -> bool {
        let (fragment, reach) = self.bounce_limits(transport);
        // A ring that is used in part wraps early, so all of it has to be free.
        let size = if self.has_device() { WINDOW_BYTES } else { BOUNCE_BYTES };
        let wanted = if reach < size { size } else { len + fragment };
        let fits = |link: &Self| link.rings.bounce_out.room() >= wanted;
        self.rings.bounce_out.is_open()
            && (reach == size || len <= fragment / 2)
            && (fits(self) || (self.collect_credit() && fits(self)))
            && self.has_control_room(8 + len as u64 / 4096)
    }

    /// Has `fill` write to the bounce ring, if that has room for `least` bytes. It is given a copier, a
    /// place and up to `most` bytes, and returns how many it has used. Their record has to follow at once.
    #[inline(always)]
    pub fn bounce(
        &mut self,
        (least, most): (usize, usize),
        transport: &Transport,
        fill: impl FnOnce(&mut Copier, *mut u8, usize) -> usize,
    ) -> Option<Bulk<'static>> {
        let (fragment, reach) = self.bounce_limits(transport);
        // A short fragment at the ring's end would cost a device a post of its own.
        let least = if self.has_device() { least.max(most.min(SEGMENT / 4)) } else { least };
        let room = |link: &Self| link.rings.bounce_out.reserve(least, most.min(fragment), reach);
        let (to, at, room) = room(self).or_else(|| self.collect_credit().then(|| room(self))?)?;
        // The device reads what is written here, on this CPU.
        let mut plain = Copier::PLAIN;
        let len = fill(if self.has_device() { &mut plain } else { &mut self.copier }, to, room);
        self.rings.bounce_out.commit(at, len);
        Some(Bulk::Bounced { at, len })
    }

    /// The bytes that a control record brings, unless it cannot have any such.
    #[inline(always)]
    pub fn bytes_of<'a>(&self, bulk: Bulk<'a>) -> Option<Span<'a>> {
        match bulk {
            Bulk::Inline(bytes) => Some(bytes),
            Bulk::Bounced { at, len } => {
                // SAFETY: they are inside the bounce ring.
                Some(unsafe { Span::of_raw(self.rings.bounce_in.fragment(at, len)?, len, None) })
            }
        }
    }

    /// Runs `work` on those bytes, and uses them up.
    #[inline(always)]
    pub fn unpack<T>(
        &mut self,
        bulk: Bulk<'_>,
        transport: &mut Transport,
        work: impl FnOnce(Span<'_>) -> T,
    ) -> Option<T> {
        let result = work(self.bytes_of(bulk)?);
        if let Bulk::Bounced { at, len } = bulk {
            self.rings.bounce_in.consume(at, len);
            if let Medium::Shm(shm) = &self.medium {
                shm.return_bounce(&mut self.rings);
                self.announce(transport);
            }
        }
        Some(result)
    }

    /// A neighbour's board for what this side sends.
    pub fn outbound_board(&self) -> Option<&Board> {
        if let Medium::Shm(shm) = &self.medium { Some(shm.boards()[0]) } else { None }
    }

    /// That for what it receives.
    pub fn inbound_board(&self) -> Option<&Board> {
        if let Medium::Shm(shm) = &self.medium { Some(shm.boards()[1]) } else { None }
    }

    /// Whether what was just read of a neighbour's offers is good.
    pub fn offers_hold(&self) -> bool {
        matches!(&self.medium, Medium::Shm(shm) if !shm.has_closed())
    }

    /// The `pages` of a neighbour's offer in this process, until the next call.
    pub fn map_source(&mut self, pages: [u64; 2], transport: &Transport) -> Option<*mut u8> {
        let peer = self.peer;
        self.shm()?.map_source(peer, pages, transport.shm.as_deref()?, &transport.env)
    }

    /// Unmaps those that were not used since the last call, and says whether any are left.
    pub fn trim(&mut self) -> bool {
        self.shm().is_some_and(ShmLink::trim)
    }

    /// The port through which the kernel may copy between this process and the peer's.
    pub fn kernel<'a>(
        &self,
        transport: &'a mut Transport,
    ) -> Option<&'a mut (dyn SharedPort + 'static)> {
        transport.shm.as_deref_mut().filter(|port| self.can_poll() && port.may_copy(self.peer))
    }

    /// Reads `len` bytes at `offset` of a neighbour's own memory through the kernel, if that is
    /// allowed. After a failure, the bytes at `to` may have changed.
    ///
    /// # Safety
    /// They may be written.
    #[inline(always)]
    pub unsafe fn read_through_kernel(
        &mut self,
        (rkey, offset): (&Rkey, u64),
        (to, len): (*mut u8, usize),
        transport: &mut Transport,
    ) -> bool {
        let is_near = self.shm().is_some();
        let Some(port) = transport.shm.as_mut().filter(|_| is_near) else { return false };
        // SAFETY: the caller's.
        let read = unsafe { port.read(self.peer, rkey.address(offset), to, len) };
        // The bytes count only if the region was still there after they were read.
        fence(Acquire);
        read && rkey.is_live()
    }

    /// What `key` stands for, if the peer's table of regions can be read from here.
    pub fn look_up(
        &mut self,
        key: [u64; 2],
        transport: &Transport,
        rkeys: &mut RkeyCache,
    ) -> Option<Result<Arc<Mapped>>> {
        let peer = self.peer;
        Some(self.shm()?.look_up((peer, key), transport.shm.as_deref()?, &transport.env, rkeys))
    }

    /// Whether the peer's rings can be polled.
    pub fn can_poll(&self) -> bool {
        matches!(self.medium, Medium::Shm(_))
    }

    /// Tells the peer whether they are. After a stop, the heavy fence and one more look must follow.
    pub fn set_polled(&mut self, polled: bool, transport: &Transport) {
        match self.shm() {
            Some(shm) if polled => shm.our_watch().start_polling(transport.env.fence),
            Some(shm) => shm.our_watch().stop_polling(),
            None => {}
        }
    }

    /// Notes that this side does not wait for the peer, or has just heard from it.
    pub fn heard(&mut self) {
        self.shm().into_iter().for_each(ShmLink::heard);
    }

    /// Wakes a neighbour's progress thread if its program has left this side waiting, and says so.
    pub fn wake_if_overdue(&mut self, transport: &mut Transport, stats: &mut Stats) -> bool {
        let is_due = self.shm().is_some_and(|shm| shm.is_wake_up_due(transport.env.host.now()));
        if is_due {
            stats.count(Stat::RemoteWakeUps);
            transport.shm.iter_mut().for_each(|port| port.wake_progress_thread(self.peer));
        }
        is_due
    }

    /// Tells a neighbour that this rank's going is no death.
    pub fn leave(&mut self) {
        self.shm().inspect(|shm| shm.leave());
    }

    /// Whether a neighbour has said so.
    pub fn has_left(&self) -> bool {
        matches!(&self.medium, Medium::Shm(shm) if shm.has_left())
    }

    /// Learns where the peer's ring area is, and says whether that is new.
    pub fn take_wireup(&mut self, area: RemotePlace) -> bool {
        self.net().is_some_and(|link| link.take_wireup(area))
    }

    /// Takes in the immediate of a write that has landed.
    #[inline(always)]
    pub fn arrived(&mut self, code: Code64) {
        if let Medium::Net(net) = &mut self.medium {
            net.arrived(&mut self.rings, code);
        }
    }

    /// Takes in the peer's status block, and says whether it held news.
    pub fn read_status(&mut self) -> bool {
        let Medium::Net(net) = &mut self.medium else { return false };
        net.read_status(&mut self.rings)
    }

    /// Takes in the report of one of the link's own writes.
    pub fn reported(&mut self, kind: WriteKind) {
        self.net().into_iter().for_each(|net| net.sender.reported(kind));
    }

    /// Notes that it has left the port's list of those that found the send queue full.
    pub fn unblock(&mut self) {
        self.net().into_iter().for_each(|net| net.sender.unblock());
    }

    /// Has the next push send a status block, and says whether the link has such a thing.
    pub fn send_heartbeat(&mut self) -> bool {
        self.net().map(|net| net.sender.want_status()).is_some()
    }

    /// Counts one period of the heartbeat timer, if the link has one. Gives its age and its silence.
    pub fn count_period(&mut self, transport: &mut Transport) -> Option<(u32, u32)> {
        let (Medium::Net(link), Some(net)) = (&mut self.medium, &mut transport.net) else {
            return None;
        };
        Some(link.count_period(&mut self.rings, net))
    }

    /// Ends the connection, and lets go of the peer's memory.
    pub fn close(&mut self, transport: &mut Transport) {
        let inbound: Option<Box<dyn Any>> =
            match std::mem::replace(&mut self.medium, Medium::Pending) {
                Medium::Closed { _inbound } => _inbound,
                Medium::Net(link) | Medium::Dormant(Some(link)) => {
                    transport.net.iter_mut().for_each(|net| net.port_mut().disconnect(self.peer));
                    Some(Box::new(link.into_memory(transport.net.as_mut())))
                }
                medium => {
                    transport.shm.iter_mut().for_each(|port| port.disconnect(self.peer));
                    let shm = if let Medium::Shm(shm) = medium { Some(shm) } else { None };
                    Some(Box::new(shm.map(ShmLink::into_inbound)))
                }
            };
        self.rings.bounce_out.set_start(None);
        self.is_direct = false;
        (self.medium, self.pass) = (Medium::Closed { _inbound: inbound }, Pass::NONE);
    }
}
