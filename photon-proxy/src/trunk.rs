//! A real port, whose connections lead to nodes and are shared by the ranks at both ends.
//!
//! A write finds its target's memory by itself, but its immediate names only the sender. So nodes
//! send each other *notices*, in an RCQ code that the core leaves free. One *selects* the slot that
//! the sender's next immediates are for, which is 0 at first. The other *cuts* the sender off from
//! that slot, where a rank with a connection of its own would close it.
//!
//! A node answers a cut by repeating its selection. That tells a silent node from one whose ranks are.

use std::collections::HashMap;
use std::sync::Arc;

use photon_core::backend::{Port, PortEvent, Refusal, Report, Write};
use photon_core::rcq::{Code32, Cursor};
use photon_core::{Error, Result, error};
use photon_sys::clock::Moment;

use crate::Routes;
use crate::device::Sink;
use crate::routes::Slot;

pub const NOTICE_BYTES: usize = 8;
/// The most ranks that a notice can tell apart at one node.
pub const MAX_SLOTS: usize = 4096;
/// In a notice's cursor, in place of a slot.
const CUT: u64 = MAX_SLOTS as u64;

#[derive(Clone, Copy)]
enum Notice {
    Cut,
    Answer,
}

#[derive(Default)]
struct Node {
    /// Whether the port has been told to connect, and has not declined.
    dialled: bool,
    lost: Option<Error>,
    /// The ranks there that slots here have turned to, and whether each pair has been cut.
    pairs: HashMap<(Slot, usize), bool>,
    /// By slot here: the slot there that it has selected.
    selected: HashMap<Slot, Slot>,
}

pub struct Trunk {
    // Before the sink, which peers may be writing.
    pub port: Box<dyn Port>,
    index: usize,
    sink: Arc<Sink>,
    routes: Arc<Routes>,
    /// The ranks at this node, by slot.
    ranks: Arc<[usize]>,
    nodes: HashMap<usize, Node>,
    /// By sender: the slot here that it has selected.
    selected: HashMap<u16, Slot>,
    /// The notices that have yet to be posted, each from a slot to a peer.
    owed: Vec<(Slot, usize, Notice)>,
    /// The nodes from which nothing has come since a cut, and the time of that.
    doubted: HashMap<usize, Moment>,
    /// Losses that no poll has reported yet.
    losses: Vec<(Slot, PortEvent)>,
    events: Vec<PortEvent>,
}

impl Trunk {
    pub fn start(
        mut port: Box<dyn Port>,
        index: usize,
        sink: &Arc<Sink>,
        routes: &Arc<Routes>,
        ranks: &Arc<[usize]>,
    ) -> Result<Self> {
        port.start(routes.directory(index))?;
        let (sink, routes, ranks) = (sink.clone(), routes.clone(), ranks.clone());
        let (nodes, selected, owed, doubted, losses, events) = Default::default();
        Ok(Self {
            port,
            index,
            sink,
            routes,
            ranks,
            nodes,
            selected,
            owed,
            doubted,
            losses,
            events,
        })
    }

    pub fn routes(&self) -> &Routes {
        &self.routes
    }

    /// Whether the connection to `peer` has a relay at either end.
    pub fn is_shared(&self, peer: usize) -> bool {
        self.routes.slot(peer).or(self.routes.slot(self.ranks[0])).is_some()
    }

    /// How many nodes it is connected to, or is connecting to.
    pub fn connections(&self) -> usize {
        self.nodes.values().filter(|node| node.dialled && node.lost.is_none()).count()
    }

    /// As [`Port::connect`], for a shared connection.
    pub fn connect(&mut self, slot: Slot, peer: usize) -> Result<()> {
        let name = self.routes.node(peer);
        let node = self.nodes.entry(name).or_default();
        node.pairs.entry((slot, peer)).or_default();
        if let Some(cause) = &node.lost {
            self.losses.push((slot, loss(&self.routes, peer, cause)));
        }
        self.dial(name)
    }

    fn dial(&mut self, name: usize) -> Result<()> {
        let node = self.nodes.entry(name).or_default();
        if !node.dialled && node.lost.is_none() {
            self.port.connect(name)?;
            node.dialled = true;
        }
        Ok(())
    }

    /// Whether `slot` has turned to `peer` before.
    pub fn knows(&self, slot: Slot, peer: usize) -> bool {
        self.nodes
            .get(&self.routes.node(peer))
            .is_some_and(|it| it.pairs.contains_key(&(slot, peer)))
    }

    /// Tells `peer`, once and behind all that was posted, that `slot` has given it up.
    pub fn cut(&mut self, slot: Slot, peer: usize) {
        let node = self.nodes.get_mut(&self.routes.node(peer));
        let cut = node.and_then(|node| node.pairs.get_mut(&(slot, peer)));
        if cut.is_some_and(|cut| !std::mem::replace(cut, true)) && self.routes.has_notices {
            self.owed.push((slot, peer, Notice::Cut));
            self.doubted.entry(self.routes.node(peer)).or_insert_with(Moment::now);
        }
    }

    /// The peers that `slot` has turned to.
    pub fn peers_of(&self, slot: Slot) -> Vec<usize> {
        let pairs = self.nodes.values().flat_map(|node| node.pairs.keys());
        pairs.filter(|pair| pair.0 == slot).map(|pair| pair.1).collect()
    }

    /// Whether a notice waits for room.
    pub fn is_behind(&self) -> bool {
        !self.owed.is_empty()
    }

    /// Whether `slot` has given `peer` up, or the connection has broken.
    pub fn is_over(&self, slot: Slot, peer: usize) -> bool {
        let is_over =
            |node: &Node| node.lost.is_some() || node.pairs.get(&(slot, peer)) == Some(&true);
        self.nodes.get(&self.routes.node(peer)).is_some_and(is_over)
    }

    /// Posts a write of `slot` on a shared connection.
    ///
    /// # Safety
    /// As for [`Port::write`].
    pub unsafe fn write(&mut self, slot: Slot, write: &Write) -> Result<(), Refusal> {
        self.select(slot, write.peer)?;
        // SAFETY: the caller's.
        unsafe { self.port.write(&Write { peer: self.routes.node(write.peer), ..*write }) }
    }

    /// Makes sure that the next immediate of `slot` goes to `peer`.
    fn select(&mut self, slot: Slot, peer: usize) -> Result<(), Refusal> {
        let name = self.routes.node(peer);
        // One that is not connected has been told why, or is about to be.
        let node = self.nodes.get(&name).filter(|node| node.dialled && node.lost.is_none());
        let selected = &node.ok_or(Refusal::Again)?.selected;
        if let Some(wanted) = self.routes.slot(peer).filter(|_| self.routes.has_notices)
            && wanted != selected.get(&slot).copied().unwrap_or(0)
        {
            self.notify(slot, name, wanted.into())?;
            self.nodes.entry(name).or_default().selected.insert(slot, wanted);
        }
        Ok(())
    }

    fn notify(&mut self, slot: Slot, node: usize, cursor: u64) -> Result<(), Refusal> {
        let (cursor, rank) = (Cursor::wrapping(cursor), self.ranks[usize::from(slot)] as u16);
        let code = Code32 { notify: false, packed: true, two_puts: true, cursor, rank };
        let write = Write {
            peer: node,
            from: self.sink.local(self.index),
            to: self.routes.sink(node, self.index),
            len: NOTICE_BYTES,
            immediate: Some(code.encode().into()),
            report: Report::Never,
        };
        // SAFETY: the sink outlives the port, and its bytes do not matter.
        unsafe { self.port.write(&write) }
    }

    /// Posts the notices that there is room for. One that fails leaves its peer to the timeout.
    #[inline(never)]
    pub fn send_notices(&mut self) {
        let mut owed = std::mem::take(&mut self.owed);
        owed.retain(|&(slot, peer, notice)| {
            let node = self.routes.node(peer);
            let cursor = match notice {
                Notice::Cut => CUT,
                Notice::Answer => self.routes.slot(peer).unwrap_or(0).into(),
            };
            let sent = self.select(slot, peer).and_then(|()| self.notify(slot, node, cursor));
            matches!(sent, Err(Refusal::Again))
                && self.nodes.get(&node).is_some_and(|it| it.dialled && it.lost.is_none())
        });
        self.owed = owed;
        self.port.submit();
    }

    /// As [`Port::poll`]. Each event comes with its slot, which is 0 if it names none.
    #[inline(always)]
    pub fn poll(&mut self, news: &mut impl FnMut(Slot, PortEvent)) {
        if self.is_behind() {
            self.send_notices();
        }
        self.port.poll(&mut self.events);
        self.sort(news);
    }

    /// The same for [`Port::slow_progress`].
    pub fn slow_progress(&mut self, news: &mut impl FnMut(Slot, PortEvent)) -> bool {
        let again = self.port.slow_progress(&mut self.events);
        let timeout = self.routes.timeout;
        for (name, _) in
            Vec::from_iter(self.doubted.extract_if(|_, since| since.elapsed() > timeout))
        {
            self.lose(
                name,
                error!(PeerLost, "rank {name} has been silent for PHOTON_TIMEOUT ({timeout:?})"),
            );
        }
        self.sort(news);
        again || self.is_behind()
    }

    /// As [`Port::arm`].
    pub fn arm(&mut self) -> bool {
        if self.is_behind() {
            self.send_notices();
        }
        self.losses.is_empty() && (self.port.descriptor().is_none() || self.port.arm())
    }

    /// Out of line, so that its frame is not on the stack while the port polls.
    #[inline(never)]
    fn sort(&mut self, news: &mut impl FnMut(Slot, PortEvent)) {
        if self.events.is_empty() && self.losses.is_empty() {
            return;
        }
        let mut events = std::mem::take(&mut self.events);
        for event in events.drain(..) {
            match event {
                PortEvent::Immediate(bits) => self.take_immediate(bits, news),
                PortEvent::Lost(name, cause) if self.is_shared(name) => self.lose(name, cause),
                PortEvent::Declined(name, cause) if self.is_shared(name) => {
                    let node = self.nodes.entry(name).or_default();
                    node.dialled = false;
                    for &(slot, peer) in node.pairs.keys() {
                        news(slot, PortEvent::Declined(peer, cause.clone()));
                    }
                }
                event => news(0, event),
            }
        }
        self.events = events;
        self.losses.drain(..).for_each(|(slot, event)| news(slot, event));
    }

    fn take_immediate(&mut self, bits: u64, news: &mut impl FnMut(Slot, PortEvent)) {
        let code = Code32::decode(bits as u32);
        let (slot, peer) =
            (self.selected.get(&code.rank).copied().unwrap_or(0), usize::from(code.rank));
        let Some(name) = self.routes.entries.get(peer).map(|entry| entry.node) else { return };
        if !self.doubted.is_empty() {
            self.doubted.remove(&name);
        }
        match (code.notify, code.packed && code.two_puts, code.cursor.get()) {
            (false, true, CUT) => {
                let error =
                    error!(PeerLost, "lost rank {peer}: it has ended, or given this rank up");
                news(slot, PortEvent::Lost(peer, error.with_peer(peer)));
                if self.dial(name).is_ok() {
                    self.owed.push((slot, peer, Notice::Answer));
                }
            }
            (false, true, chosen) if chosen < self.ranks.len() as u64 => {
                self.selected.insert(code.rank, chosen as Slot);
            }
            (false, true, _) => {}
            _ => news(slot, PortEvent::Immediate(bits)),
        }
    }

    fn lose(&mut self, name: usize, cause: Error) {
        let node = self.nodes.entry(name).or_default();
        if node.lost.is_none() {
            self.port.disconnect(name);
            let losses =
                node.pairs.keys().map(|&(slot, peer)| (slot, loss(&self.routes, peer, &cause)));
            self.losses.extend(losses);
            node.lost = Some(cause);
        }
    }
}

/// The loss of `peer` with its node.
fn loss(routes: &Routes, peer: usize, cause: &Error) -> PortEvent {
    let node = routes.node(peer);
    let error = match routes.slot(peer) {
        Some(_) => error!(
            PeerLost,
            "lost rank {peer} with its proxy, which the network knows as rank {node}: {cause}"
        ),
        None => cause.clone(),
    };
    PortEvent::Lost(peer, error.with_peer(peer))
}
