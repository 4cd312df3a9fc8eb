//! The initiator's side: resolving an operation's keys, issuing its pieces, and ending them.
//!
//! Each piece takes the best way that there is: a plain copy to mapped memory, the device, or a
//! request that the target's CPU serves.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicU64, fence};

use super::Context;
use super::keys::{self, Known, Target};
use super::link::Medium;
use super::op::{Action, Bytes, Op, Piece, PieceKind};
use super::peer::Peer;
use super::staging::{SLOT_BYTES, Staged};
use crate::backend::{Atomic, DeviceAtomic, LocalPlace, Read, Refusal, RemotePlace, Report, Write};
use crate::memory::copy;
use crate::record::{MAX_PAYLOAD, control};
use crate::{AtomicOp, Error, Result};

/// How many pieces one call issues, so that a long transfer does not hold up a probe.
const PIECES_PER_CALL: usize = 64;

/// Why an operation stopped before all of it was issued.
pub enum Stop {
    Blocked,
    Failed(Error),
}

impl From<Error> for Stop {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

impl From<Refusal> for Stop {
    fn from(refusal: Refusal) -> Self {
        match refusal {
            Refusal::Again => Self::Blocked,
            Refusal::Failed(error) => Self::Failed(error),
        }
    }
}

/// What is left of the segment that is being issued.
struct Rest {
    local: *mut u8,
    /// The same for the device, if the memory is registered.
    registered: Option<LocalPlace>,
    len: usize,
    target: Target,
    offset: u64,
    mapped: *mut u8,
    device: RemotePlace,
}

impl Peer {
    /// Issues operations in posting order, until one has to wait.
    pub fn issue_work(&mut self, cx: &mut Context) {
        let mut budget = PIECES_PER_CALL;
        while let Some(&id) = self.work.front() {
            match self.issue(id, &mut budget, cx) {
                Ok(()) => {}
                Err(Stop::Blocked) => return,
                Err(Stop::Failed(error)) => self.ops[id].fail(error),
            }
            self.work.pop_front();
            self.ops[id].issued = true;
            self.settle(id, cx);
        }
    }

    pub fn issue(&mut self, id: usize, budget: &mut usize, cx: &mut Context) -> Result<(), Stop> {
        if let Some(error) = self.ops[id].error.as_ref().or(self.gone.as_ref()) {
            return Err(Stop::Failed(error.clone()));
        }
        let action = self.ops[id].action;
        match action {
            Action::Message => return Ok(()),
            Action::Flush | Action::Fence | Action::Bye => return self.flush(id),
            _ => self.resolve(id, cx)?,
        }
        let op = &self.ops[id];
        let limit = |op: &Op| op.segments[0].region.as_ref().map_or(0, |r| r.0.target.pack_limit);
        let packed = op.may_pack() && op.len <= limit(op) && self.can_spare(op.len, cx);
        self.ops[id].packed = packed;
        if packed {
            return Ok(());
        }
        while let Some(rest) = self.rest(id, cx)? {
            *budget = budget.checked_sub(1).ok_or(Stop::Blocked)?;
            let moved = match action {
                Action::Atomic(atomic) => return self.atomic(id, atomic, &rest, cx),
                _ if rest.len == 0 => 0,
                Action::Put => self.write(id, &rest, cx)?,
                _ => self.read(id, &rest, cx)?,
            };
            cx.activity += 1;
            let op = &mut self.ops[id];
            op.offset += moved;
            if moved == rest.len {
                (op.cursor, op.offset) = (op.cursor + 1, 0);
            }
        }
        Ok(())
    }

    /// What `key` stands for, if that can be found without a round trip.
    pub fn known(&mut self, key: [u64; 2], cx: &mut Context) -> Result<Option<Arc<Known>>> {
        let rank = self.rank();
        let known = match (cx.keys.get(key), self.link.near()) {
            (Some(known), _) if known.target.is_live() => Ok(known),
            (Some(_), _) => Err(keys::stale(rank)),
            (None, Some(near)) => near.look_up(rank, key, cx),
            (None, None) => return Ok(None),
        };
        known.map(Some).map_err(|error| self.blame(error))
    }

    /// The true cause of a dead key: a neighbour that finalizes releases all its regions.
    pub fn blame(&mut self, error: Error) -> Error {
        let rank = self.rank();
        if self.link.near().is_some_and(|near| near.has_left()) { left(rank) } else { error }
    }

    /// Checks every segment before any is issued, so that a bad one changes nothing.
    fn resolve(&mut self, id: usize, cx: &mut Context) -> Result<(), Stop> {
        loop {
            let op = &self.ops[id];
            let Some(segment) = op.segments.get(op.resolved) else { return Ok(()) };
            if segment.region.is_none() {
                let key = segment.place.key();
                if op.pending > 0 {
                    return Err(Stop::Blocked);
                }
                let Some(known) = self.known(key, cx)? else {
                    self.request(id, PieceKind::Key, control::KEY, [key[0]])?;
                    return Err(Stop::Blocked);
                };
                let op = &mut self.ops[id];
                let segment = &mut op.segments[op.resolved];
                let offset = known.target.locate(&segment.place, segment.len)?;
                segment.region = Some((known, offset));
            }
            self.ops[id].resolved += 1;
        }
    }

    /// The next bytes to issue. A put stops short of its signal's segment.
    fn rest(&mut self, id: usize, cx: &Context) -> Result<Option<Rest>> {
        let op = &self.ops[id];
        let end = op.segments.len() - usize::from(op.signal.is_some());
        let Some(segment) = op.segments[..end].get(op.cursor) else { return Ok(None) };
        let Some((known, start)) = &segment.region else { return Ok(None) };
        if !known.target.is_live() {
            return Err(self.blame(keys::stale(self.rank())));
        }
        let (local, offset) =
            (op.local(op.cursor).wrapping_add(op.offset), start + op.offset as u64);
        let mapped = known.target.mapped;
        Ok(Some(Rest {
            local,
            registered: match &segment.bytes {
                Bytes::Held(_, memory) => Some(memory.local(cx.index, local)),
                _ => None,
            },
            len: segment.len - op.offset,
            target: known.target,
            offset,
            mapped: if mapped.is_null() { mapped } else { mapped.wrapping_add(offset as usize) },
            device: RemotePlace {
                address: known.device.address.wrapping_add(offset),
                ..known.device
            },
        }))
    }

    /// Issues the next piece of a put, and returns its length.
    fn write(&mut self, id: usize, rest: &Rest, cx: &mut Context) -> Result<usize, Stop> {
        if !rest.mapped.is_null() {
            // SAFETY: both ranges were checked, and the operation holds both.
            unsafe { self.copier.copy(rest.local, rest.mapped, rest.len, &*cx.host) };
            return Ok(rest.len);
        }
        let (Medium::Far(_), Some(network)) = (&self.link.medium, &cx.far) else {
            return self.write_served(id, rest, cx);
        };
        let capabilities = network.capabilities;
        let signals_by_device = self.ops[id].signal.is_some() && network.device_atomics;
        let delivered = !capabilities.ordered_writes || signals_by_device;
        let mut len = rest.len.min(capabilities.max_transfer);
        if len <= capabilities.inline && !delivered {
            return self.write_inline(rest, len, cx);
        }
        let mut staged = None;
        let from = match rest.registered {
            Some(place) => place,
            None if len <= capabilities.inline => LocalPlace { address: rest.local, key: [0; 2] },
            None => {
                len = len.min(SLOT_BYTES);
                let place = staged.insert(self.stage(cx)?).place;
                // SAFETY: the source was checked, and the slot is ours and long enough.
                unsafe { copy(rest.local, place.address, len) };
                place
            }
        };
        let peer = self.rank();
        self.post(id, PieceKind::Device { staged, copy_out: None }, cx, |port, token| {
            let report =
                if delivered { Report::Delivered(token) } else { Report::SourceFree(token) };
            // SAFETY: the operation holds the memory, or the slot, until the report.
            unsafe {
                port.write(&Write { peer, from, to: rest.device, len, immediate: None, report })
            }
        })?;
        self.loose_writes += u64::from(capabilities.ordered_writes);
        Ok(len)
    }

    /// The port copies so short a source, so no completion is asked for. A failure loses the peer.
    fn write_inline(&mut self, rest: &Rest, len: usize, cx: &mut Context) -> Result<usize, Stop> {
        let port = &mut cx.far.as_mut().ok_or(Stop::Blocked)?.port;
        let from = rest.registered.unwrap_or(LocalPlace { address: rest.local, key: [0; 2] });
        let (peer, to, report) = (self.rank(), rest.device, Report::Never);
        // SAFETY: the source was checked, and an inline one need only outlive the call.
        unsafe { port.write(&Write { peer, from, to, len, immediate: None, report }) }?;
        self.loose_writes += 1;
        Ok(len)
    }

    fn write_served(&mut self, id: usize, rest: &Rest, cx: &mut Context) -> Result<usize, Stop> {
        let inline = rest.len <= MAX_PAYLOAD;
        let body = control::WRITE_HEAD + if inline { rest.len } else { 8 };
        self.control_room(body)?;
        let slot = self.link.rings.control_out.slot();
        let (to, len) = match inline {
            true => (slot.bytes(control::WRITE_HEAD), rest.len),
            false => self.bounce_room(rest.len).ok_or(Stop::Blocked)?,
        };
        // A remote id is delivered only after the copy, and its key is checked then. Without one,
        // the acknowledgement says that the bytes are in place, or that the region has gone.
        let op = &self.ops[id];
        let aux = match len == rest.len && (op.remote.is_none() || op.signal.is_some()) {
            true => self.add_request(id, PieceKind::Ack)?,
            false => control::UNANSWERED,
        };
        // SAFETY: the source was checked, and there is room at `to`.
        unsafe { self.copier.copy(rest.local, to, len, &*cx.host) };
        slot.set([rest.target.key[0], rest.offset]);
        if let Some(near) = self.link.near().filter(|_| !inline) {
            slot.set([rest.target.key[0], rest.offset, len as u64]);
            near.bounce_sent(len);
        }
        let kind = if inline { control::WRITE } else { control::WRITE_BOUNCED };
        self.link.rings.control_out.publish(kind, body, aux);
        self.push_near(cx);
        let position = self.link.rings.control_out.written();
        self.counters.served += u64::from(self.ops[id].served_until.replace(position).is_none());
        self.loose_writes += u64::from(aux == control::UNANSWERED);
        Ok(len)
    }

    /// Issues the next piece of a get, and returns its length.
    fn read(&mut self, id: usize, rest: &Rest, cx: &mut Context) -> Result<usize, Stop> {
        if !rest.mapped.is_null() {
            // SAFETY: both ranges were checked, and the operation holds both.
            unsafe { copy(rest.mapped, rest.local, rest.len) };
            // What is read after this get has ended is no older than what it read.
            fence(Acquire);
            return Ok(rest.len);
        }
        let (Medium::Far(_), Some(network)) = (&self.link.medium, &cx.far) else {
            // SAFETY: the operation holds the destination, and the target's mappings.
            let read =
                unsafe { cx.read_neighbour(&rest.target, rest.offset, rest.local, rest.len) };
            return if read { Ok(rest.len) } else { self.read_served(id, rest, rest.len) };
        };
        // The target's CPU serves the ragged ends that the device cannot read.
        let (alignment, most) =
            (network.capabilities.read_alignment, network.capabilities.max_transfer);
        let head = (rest.device.address as usize).wrapping_neg() % alignment;
        if head > 0 || rest.len < alignment {
            return self.read_served(
                id,
                rest,
                if head > 0 { head.min(rest.len) } else { rest.len },
            );
        }
        let direct = rest.registered.filter(|_| rest.local.addr().is_multiple_of(alignment));
        let len = rest.len.min(most).min(if direct.is_some() { most } else { SLOT_BYTES });
        let len = len - len % alignment;
        let (to, kind) = match direct {
            Some(place) => (place, PieceKind::Device { staged: None, copy_out: None }),
            None => {
                let (staged, copy_out) = (self.stage(cx)?, Some((rest.local, len)));
                (staged.place, PieceKind::Device { staged: Some(staged), copy_out })
            }
        };
        let peer = self.rank();
        // SAFETY: the operation holds the memory, or the slot, until the report.
        self.post(id, kind, cx, |port, token| unsafe {
            port.read(&Read { peer, from: rest.device, to, len, token })
        })?;
        Ok(len)
    }

    fn read_served(&mut self, id: usize, rest: &Rest, len: usize) -> Result<usize, Stop> {
        let kind = PieceKind::Read { to: rest.local, left: len };
        self.request(id, kind, control::READ, [rest.target.key[0], rest.offset, len as u64])?;
        self.counters.served += 1;
        Ok(len)
    }

    fn atomic(
        &mut self,
        id: usize,
        op: AtomicOp,
        rest: &Rest,
        cx: &mut Context,
    ) -> Result<(), Stop> {
        if !rest.mapped.is_null() {
            // SAFETY: the word is inside a mapping that the operation holds, and was checked to be
            // aligned in the owner's process, where the region also starts on a page.
            let old = op.apply(unsafe { AtomicU64::from_ptr(rest.mapped.cast()) });
            self.ops[id].take_value(old);
            return Ok(());
        }
        if self.link.far().is_none() || !cx.far.as_ref().is_some_and(|far| far.device_atomics) {
            let [code, first, second] = op.encode();
            let body = [rest.target.key[0], rest.offset, code, first, second];
            self.request(id, PieceKind::Atomic, control::ATOMIC, body)?;
            self.counters.served += 1;
            return Ok(());
        }
        let guess = self.ops[id].value;
        let operation = match op {
            AtomicOp::Add(value) => DeviceAtomic::FetchAdd(value),
            AtomicOp::CompareSwap { expected, new } => DeviceAtomic::CompareSwap { expected, new },
            _ => DeviceAtomic::CompareSwap { expected: guess, new: op.outcome(guess) },
        };
        let (peer, staged) = (self.rank(), self.stage(cx)?);
        // SAFETY: the slot is ours until the report.
        self.post(id, PieceKind::DeviceAtomic { staged }, cx, |port, token| unsafe {
            port.atomic(&Atomic { peer, word: rest.device, operation, result: staged.place, token })
        })
    }

    /// Gives the device a piece.
    fn post(
        &mut self,
        op: usize,
        kind: PieceKind,
        cx: &mut Context,
        post: impl FnOnce(&mut dyn crate::backend::Port, u64) -> Result<(), Refusal>,
    ) -> Result<(), Stop> {
        let Some(network) = &mut cx.far else { return Err(Stop::Blocked) };
        let token = (self.rank() as u64) << 32 | self.pieces.vacant_key() as u64;
        fence(Release);
        if let Err(refusal) = post(&mut *network.port, token) {
            self.unstage(&kind, cx);
            return Err(refusal.into());
        }
        self.pieces.insert(Piece { op, kind });
        self.ops[op].pending += 1;
        Ok(())
    }

    /// Ends a piece that the port has reported. Returns false if the peer cannot be trusted to have
    /// dropped the record that followed a failed write.
    pub fn end_device(&mut self, index: usize, result: Result<()>, cx: &mut Context) -> bool {
        if !self.pieces.get(index).is_some_and(|piece| piece.kind.is_device()) {
            return true;
        }
        let Piece { op: id, kind } = self.pieces.remove(index);
        if let PieceKind::Fetch(lone) = kind {
            let result = result.map_err(|error| self.gone.clone().unwrap_or(error));
            self.end_lone(lone, result.map(|()| 0).map_err(|e| e.with_peer(self.link.peer)), cx);
            return true;
        }
        let op = &mut self.ops[id];
        op.pending -= 1;
        // A blocking call that gave the peer up no longer lends its slice.
        if let (PieceKind::Device { copy_out: Some(_), .. }, Some(gone)) = (&kind, &self.gone) {
            op.fail(gone.clone());
        }
        let announced = op.remote.is_some() && op.action == Action::Put && op.record_is_written();
        let sound = result.is_ok() || !announced;
        match (result, &kind) {
            (Err(error), _) => op.fail(self.gone.clone().unwrap_or(error)),
            (_, PieceKind::Device { staged: Some(staged), copy_out: Some((to, len)) })
                if op.error.is_none() =>
            // SAFETY: the slot holds what was read, and the open operation holds the destination.
            unsafe { copy(staged.place.address, *to, *len) },
            (_, PieceKind::DeviceAtomic { staged }) if op.error.is_none() => {
                // SAFETY: the slot is aligned, and the device has let go of it.
                let old = unsafe { staged.place.address.cast::<u64>().read_volatile() };
                if op.swap_missed(old) {
                    (op.value, op.issued) = (old, false);
                    self.work.push_front(id);
                } else {
                    op.take_value(old);
                }
            }
            _ => {}
        }
        self.unstage(&kind, cx);
        self.settle(id, cx);
        sound
    }

    fn stage(&mut self, cx: &mut Context) -> Result<Staged, Stop> {
        let staging = &mut cx.far.as_mut().ok_or(Stop::Blocked)?.staging;
        let staged = staging.take(self.staged, &*cx.host, &cx.registrar, cx.index)?;
        staged.inspect(|_| self.staged += 1).ok_or(Stop::Blocked)
    }

    /// Gives back the piece's slot, if it has one.
    fn unstage(&mut self, piece: &PieceKind, cx: &mut Context) {
        if let (Some(staged), Some(network)) = (piece.staged(), &mut cx.far) {
            network.staging.give(staged);
            self.staged -= 1;
        }
    }
}

#[cold]
pub fn left(peer: usize) -> Error {
    crate::error!(PeerLeft, "rank {peer} has finalized").with_peer(peer)
}
