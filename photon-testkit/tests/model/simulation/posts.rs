//! Making up operations, and posting them as the public API does.

use photon_core::engine::{Engine, Mode, Pattern, Post, Section, Status, What};
use photon_core::number::{NumberType, Reduction};
use photon_core::shape::{Dimension, Direction, Shape};
use photon_core::{Amo, AtomicOp, ErrorKind, MAX_SLICE, Notify, RemoteAddress, Result, Update};

use super::job::{Awaited, Job};
use super::model::{Id, Life, Op, Touch};
use super::plan::{Kind, pick};
use crate::calls::NOISE;
use crate::world::{Local, post, start};

/// An operation, with what only its post needs.
struct Draft {
    op: Op,
    /// For each of the first touches, where its bytes are in the local memory.
    offsets: Vec<usize>,
    word: Option<(RemoteAddress, AtomicOp)>,
    /// Whether it is posted as a list of parts, even if it has one.
    vectored: bool,
    /// The length of a part and its dimensions, if its one touch is strided.
    stride: Option<(usize, [Dimension; 2])>,
    /// In place of the word's: an atomic on its first 32 bits.
    narrow: Option<Update<i32>>,
    /// An accumulate's size of an element, and whether it is a sum or else a maximum.
    elements: (usize, bool),
}

impl Draft {
    fn of(op: Op) -> Self {
        let (offsets, word, vectored, stride, narrow, elements) = Default::default();
        Self { op, offsets, word, vectored, stride, narrow, elements }
    }

    /// Each part of a touch of `len` bytes: its offset in the local bytes and in the touch, and its length.
    fn parts(&self, len: usize) -> Vec<(usize, usize, usize)> {
        let Some((len, [inner, outer])) = self.stride else { return vec![(0, 0, len)] };
        let part =
            |(a, b)| (a * inner.local + b * outer.local, a * inner.remote + b * outer.remote, len);
        (0..outer.count).flat_map(|b| (0..inner.count).map(move |a| (a, b))).map(part).collect()
    }
}

/// What `atomic` makes of `old`, worked out apart from the engine.
fn outcome(atomic: AtomicOp, old: u64) -> u64 {
    match atomic {
        AtomicOp::Add(value) => old.wrapping_add(value),
        AtomicOp::CompareSwap { expected, new } => [old, new][usize::from(old == expected)],
        AtomicOp::Swap(value) => value,
        AtomicOp::And(value) => old & value,
        AtomicOp::Or(value) => old | value,
        AtomicOp::Xor(value) => old ^ value,
        AtomicOp::Min(value) => old.min(value),
        AtomicOp::Max(value) => old.max(value),
        AtomicOp::SignedMin(value) => value.min(old as i64) as u64,
        AtomicOp::SignedMax(value) => value.max(old as i64) as u64,
        _ => unreachable!("no other is posted"),
    }
}

/// The same for an accumulate of unsigned numbers.
fn accumulate(target: &mut [u8], source: &[u8], size: usize, sums: bool) {
    let read =
        |bytes: &[u8]| bytes.iter().rev().fold(0, |number, &byte| number << 8 | u64::from(byte));
    for (target, source) in target.chunks_mut(size).zip(source.chunks(size)) {
        let (old, value) = (read(target), read(source));
        target.copy_from_slice(
            &if sums { old.wrapping_add(value) } else { old.max(value) }.to_le_bytes()[..size],
        );
    }
}

impl Job<'_> {
    /// The number and the bytes by which operation `number` is named.
    pub fn name(&self, number: usize, id: Id) -> (u64, Option<Box<[u8]>>) {
        let value = number as u64 ^ self.id_mask;
        match id {
            Id::Bytes(len) => (
                0,
                Some([&value.to_ne_bytes(), &NOISE[number % 4096..][..len - 8]].concat().into()),
            ),
            _ => (value, None),
        }
    }

    pub fn noise(&mut self, len: usize) -> Vec<u8> {
        NOISE[self.random.usize(..=NOISE.len() - len)..][..len].to_vec()
    }

    /// A length up to `most`, often one at which a path changes.
    fn length(&mut self, most: usize) -> usize {
        let len = match self.random.u8(..8) {
            0 | 1 => 8,
            2 => self.random.usize(..=9),
            3 => {
                pick(&mut self.random, &[40, 64, 2048, 4096, 16_384, most]) + self.random.usize(..2)
            }
            _ => self.random.usize(..=most),
        };
        len.min(most)
    }

    fn id(&mut self, choices: &[Id]) -> Id {
        match pick(&mut self.random, choices) {
            Id::Number if self.random.u8(..12) == 0 => {
                Id::Bytes(self.random.usize(8..=self.plan.shape.limits.max_id))
            }
            id => id,
        }
    }

    /// Adds some bytes, or a `word`, of a slot that the operation may use now.
    fn touch(&mut self, op: &mut Op, word: bool) -> Option<Touch> {
        let pair = self.model.pair(op.from, op.to);
        // What follows a fence is only known if what came before it cannot fail.
        let fence = if self.plan.may_fail(op.from, op.to) { 0 } else { pair.fence };
        let slots = pair.slots.clone();
        let slot = (0..4).map(|_| self.random.usize(slots.clone())).find(|&slot| {
            let harmless =
                |&user: &usize| user < fence || !(op.writes() || self.model.is_write(user));
            self.model.slots[slot].users.iter().all(harmless)
                && op.touches.iter().all(|touch| touch.slot != slot)
        })?;
        let all = self.model.slots[slot].bytes.clone();
        let len = if word { 8 } else { self.length(all.len()) };
        let start = self.random.usize(all.start..=all.end - len);
        let start = if word || self.random.bool() { start & !7 } else { start };
        op.touches.push(Touch { slot, bytes: start..start + len });
        op.touches.last().cloned()
    }

    /// An atomic on a word of the operation's own.
    fn own_atomic(&mut self, op: &mut Op) -> Option<(RemoteAddress, AtomicOp)> {
        let touch = self.touch(op, true)?;
        op.value = u64::from_ne_bytes(self.model.expected(&touch).try_into().unwrap());
        let value = self.random.u64(..);
        let atomics = [
            AtomicOp::Add(value),
            AtomicOp::CompareSwap { expected: op.value, new: value },
            AtomicOp::CompareSwap { expected: !op.value, new: value },
            AtomicOp::Swap(value),
            AtomicOp::And(value),
            AtomicOp::Or(value),
            AtomicOp::Xor(value),
            AtomicOp::Min(value),
            AtomicOp::Max(value),
            AtomicOp::SignedMin(value as i64),
            AtomicOp::SignedMax(value as i64),
        ];
        Some((self.model.place(&touch), pick(&mut self.random, &atomics)))
    }

    /// An operation of this kind, unless it finds no free slot.
    fn draft(&mut self, from: usize, to: usize, kind: Kind) -> Option<Draft> {
        use Id::{Absent, Number, Request};
        let (mut op, mut offsets, mut word) = (Op::new(from, to, kind), Vec::new(), None);
        op.local_id = match kind {
            Kind::Put | Kind::Signal | Kind::Atomic | Kind::Accumulate => {
                self.id(&[Absent, Absent, Absent, Number, Number, Number, Number, Request])
            }
            Kind::Message => pick(&mut self.random, &[Absent, Number]),
            _ => self.id(&[Number, Number, Number, Request]),
        };
        op.remote_id = match kind {
            Kind::Message => Number,
            _ if op.local_id == Request || matches!(kind, Kind::Flush | Kind::FlushAll) => Absent,
            Kind::Put => self.id(&[Absent, Number, Number, Number]),
            _ => self.id(&[Absent, Absent, Number]),
        };
        let mut end = self.random.usize(..9) & [0, !0][self.random.usize(..2)];
        let vectored = matches!(kind, Kind::Put | Kind::Get) && self.random.u8(..8) == 0;
        let (mut stride, mut narrow) = (None, None);
        let elements = (pick(&mut self.random, &[1, 4, 8, 8]), self.random.bool());
        match kind {
            Kind::Put | Kind::Get if !vectored && self.random.u8(..8) == 0 => {
                let room = self.touch(&mut op, false)?.bytes.len();
                let len = pick(&mut self.random, &[1, 3, 8, 8, 100, 5000, 33_000]).min(room);
                let (local, remote) = (len + self.random.usize(..3), len + self.random.usize(..9));
                let parts = (room.checked_sub(len.max(1))? / remote + 1).min(3000);
                let count = self.random.usize(1..=parts);
                let outer = Dimension {
                    count: parts / count,
                    local: count * local + 5,
                    remote: count * remote,
                };
                stride = Some((len, [Dimension { count, local, remote }, outer]));
                offsets.push(end);
                (op.len, end) = (len * count * outer.count, end + outer.count * outer.local);
            }
            Kind::Accumulate => {
                self.touch(&mut op, false)?;
                let bytes = &mut op.touches[0].bytes;
                // A device may have to take the elements one by one.
                let most = if self.plan.shape.per_host == 0 { 200 } else { usize::MAX };
                bytes.start &= !7;
                bytes.end = bytes.start + bytes.len().min(most) / elements.0 * elements.0;
                offsets.push(end);
                (op.len, end) = (bytes.len(), end + bytes.len());
            }
            Kind::Put | Kind::Signal | Kind::Get => {
                for _ in 0..if vectored { self.random.usize(..5) } else { 1 } {
                    let len = self.touch(&mut op, false)?.bytes.len();
                    offsets.push(end);
                    (op.len, end) = (op.len + len, end + len + self.random.usize(..3));
                }
            }
            Kind::Message => {
                let most = self.plan.shape.limits.max_message;
                let most = if self.random.u8(..8) == 0 { most } else { most.min(200) };
                op.len = self.length(most);
                op.tag = pick(&mut self.random, &[0, 0, 1, u64::MAX]);
                end = op.len;
            }
            Kind::Contended => {
                (op.region, op.len) = (2 * to + self.random.usize(..2), 8);
                op.value = if self.random.bool() { 0 } else { self.random.u64(1..) };
                let region = self.model.regions[op.region].real.remote;
                word = Some(match op.value {
                    0 => (region.at(0), AtomicOp::Add(1)),
                    value => (region.at(8), AtomicOp::Xor(value)),
                });
            }
            Kind::Atomic => op.len = 8,
            _ => {}
        }
        if matches!(kind, Kind::Signal | Kind::Atomic) {
            word = Some(self.own_atomic(&mut op)?);
        }
        if kind == Kind::Atomic && self.random.u8(..4) == 0 {
            let value = self.random.i32(..);
            narrow = Some(pick(
                &mut self.random,
                &[Update::Add(value), Update::Min(value), Update::Read],
            ));
            (op.len, op.value) =
                (4, u32::from_ne_bytes(*op.value.to_ne_bytes().first_chunk()?).into());
        }
        if matches!(kind, Kind::Put | Kind::Signal | Kind::Get | Kind::Message | Kind::Accumulate) {
            let plain = match kind {
                _ if op.local_id == Request => true,
                Kind::Get => false,
                _ => op.len <= MAX_SLICE || kind == Kind::Message,
            };
            let bytes = self.noise(end.min(NOISE.len()));
            (bytes.len() == end).then_some(())?;
            op.local = Some(match plain && self.random.bool() {
                true => Local::Plain(bytes),
                false => self.world.nodes[from].register(bytes).ok()?,
            });
        }
        Some(Draft { op, offsets, word, vectored, stride, narrow, elements })
    }

    /// Posts something from `rank`.
    pub fn post_any(&mut self, rank: usize) {
        let (kind, ranks) = (self.plan.kind(&mut self.random), self.plan.shape.ranks);
        // Half of the traffic goes to the next rank, so that its ledger fills.
        let peer = if self.random.bool() { (rank + 1) % ranks } else { self.random.usize(..ranks) };
        match kind {
            Kind::Collective => self.post_any_collective(rank),
            Kind::Receive => self.post_receive(rank),
            Kind::Fence => match post(self.ranks[rank].engine(), peer, What::Fence, Notify::NONE) {
                Ok(()) => {
                    self.model.pair(rank, peer).fence = self.model.ops.len();
                    self.count_post("fence");
                }
                Err(error) => self.check_refusal(rank, peer, &error),
            },
            _ => match self.draft(rank, peer, kind) {
                Some(draft) => self.post(draft),
                // Only a flush frees the slots of puts without a remote id.
                None if self.random.u8(..8) == 0 => {
                    self.draft(rank, peer, Kind::Flush)
                        .into_iter()
                        .for_each(|flush| self.post(flush));
                }
                None => {}
            },
        }
    }

    /// Posts a receive, or cancels the oldest if there are several.
    fn post_receive(&mut self, rank: usize) {
        let own: Vec<_> =
            self.receives.iter().filter(|it| it.1.0 == rank).map(|it| *it.0).collect();
        if let [oldest, _, _, ..] = own[..] {
            return self
                .receives
                .retain(|&id, _| id != oldest || !self.ranks[rank].engine().cancel_receive(id));
        }
        let peer = self.random.bool().then(|| self.random.usize(..self.plan.shape.ranks));
        let tag = pick(&mut self.random, &[None, Some(0), Some(1)]);
        let pattern =
            tag.into_iter().fold(peer.into_iter().fold(Pattern::ANY, Pattern::peer), Pattern::tag);
        let room = vec![0xee; pick(&mut self.random, &[50, self.plan.shape.limits.max_message])];
        let Ok(mut local) = (if self.random.bool() {
            Ok(Local::Plain(room))
        } else {
            self.world.nodes[rank].register(room)
        }) else {
            return;
        };
        // No operation has such an id.
        let id = (1 << 40 | self.random.u64(..1 << 40)) ^ self.id_mask;
        match post(
            self.ranks[rank].engine(),
            0,
            What::Receive(local.span(), &pattern),
            Notify::local(id),
        ) {
            Ok(()) => _ = self.receives.insert(id, (rank, peer, tag, local)),
            Err(error) => self.check_refusal(rank, peer.unwrap_or(rank), &error),
        }
    }

    /// Starts a blocking flush of all peers.
    pub fn flush_all(&mut self, rank: usize) {
        let op = Op { local_id: Id::Request, ..Op::new(rank, rank, Kind::FlushAll) };
        self.post(Draft::of(op));
    }

    fn check_refusal(&self, from: usize, to: usize, error: &photon_core::Error) {
        let explained = match error.kind() {
            ErrorKind::Busy => return,
            ErrorKind::Exhausted => self.plan.may_fail(from, to),
            ErrorKind::PeerLost | ErrorKind::PeerLeft => self.model.lives[to] != Life::Running,
            _ => false,
        };
        assert!(explained && error.peer() == Some(to), "rank {from} is refused: {error:?}");
    }

    fn post(&mut self, mut draft: Draft) {
        let (number, &Op { from, to, local_id, remote_id, .. }) = (self.model.ops.len(), &draft.op);
        let (local, remote) = (self.name(number, local_id), self.name(number, remote_id));
        let mut notify = match (local_id, remote_id) {
            (Id::Number, Id::Number) => Notify::both(local.0, remote.0),
            (Id::Number, _) => Notify::local(local.0),
            (_, Id::Number) => Notify::remote(remote.0),
            _ => Notify::NONE,
        };
        notify = local.1.iter().fold(notify, |notify, id| notify.with_local_bytes(id));
        notify = remote.1.iter().fold(notify, |notify, id| notify.with_remote_bytes(id));
        let places: Vec<_> = draft.op.touches.iter().map(|touch| self.model.place(touch)).collect();
        // A task waits as a blocking call does, or walks away and is told only of a failure.
        let task = draft.op.kind != Kind::FlushAll
            && !draft.vectored
            && draft.stride.is_none()
            && self.random.u8(..4) == 0;
        let mode = match (local_id, remote_id) {
            (Id::Request | Id::Absent, Id::Absent) if task => Mode::Async,
            (Id::Request, _) => Mode::Blocking,
            _ => Mode::Posted(notify),
        };
        let status =
            match draft.call(self.ranks[from].engine(), &places, (mode, self.random.u8(..8) > 0)) {
                Ok(status) => status,
                Err(error) => {
                    assert!(
                        !draft.op.local.is_some_and(|local| local.is_held()),
                        "a refusal holds memory"
                    );
                    self.model.ops.push(None);
                    return self.check_refusal(from, to, &error);
                }
            };
        let offset = draft.offsets.first().copied().unwrap_or(0);
        self.accept(number, draft);
        match (status, local_id) {
            (Status::Done(value), Id::Request) => self.end(number, Ok(value)),
            (Status::Done(_), _) => {}
            (Status::Pending(request), Id::Request) => {
                self.ranks[from].requests.push((request, Awaited::Op { number, offset }));
            }
            (Status::Pending(request), _) => self.ranks[from].engine().detach(request),
        }
    }

    /// Tells the model of a post that was accepted.
    fn accept(&mut self, number: usize, draft: Draft) {
        let parts: Vec<_> =
            draft.op.touches.iter().map(|touch| draft.parts(touch.bytes.len())).collect();
        let Draft { mut op, offsets, word, narrow, elements: (size, sums), stride, .. } = draft;
        self.tally.add("strided", stride.is_some().into());
        if let Some(local) = &mut op.local {
            if matches!(op.kind, Kind::Get | Kind::Message) {
                op.image = local.bytes().to_vec();
            }
            for ((touch, offset), parts) in op.touches.iter().zip(offsets).zip(parts) {
                for (start, there, len) in parts {
                    let (remote, here) = (
                        &mut self.model.expected(touch)[there..][..len],
                        offset + start..offset + start + len,
                    );
                    match op.kind {
                        Kind::Get => op.image[here].copy_from_slice(remote),
                        Kind::Accumulate => accumulate(remote, &local.bytes()[here], size, sums),
                        _ => remote.copy_from_slice(&local.bytes()[here]),
                    }
                }
            }
        }
        // A post has copied a plain slice, and keeps registered memory alive by itself.
        match (&mut op.local, op.local_id) {
            (_, Id::Request) | (Some(Local::Registered(_)), Id::Number | Id::Bytes(_)) => {}
            (local, _) => {
                local
                    .iter_mut()
                    .filter(|local| !local.is_held())
                    .for_each(|l| l.bytes().fill(0xdd));
                *local = None;
            }
        }
        if op.kind == Kind::Contended {
            self.model.regions[op.region].in_doubt += 1;
        } else if let (Some(update), Some(touch)) = (narrow, op.touches.last()) {
            let new = match (update, op.value as i32) {
                (Update::Add(value), old) => old.wrapping_add(value),
                (Update::Min(value), old) => old.min(value),
                (_, old) => old,
            };
            self.model.expected(touch)[..4].copy_from_slice(&new.to_ne_bytes());
        } else if let (Some((_, atomic)), Some(touch)) = (word, op.touches.last()) {
            self.model.expected(touch).copy_from_slice(&outcome(atomic, op.value).to_ne_bytes());
        }
        for touch in &op.touches {
            let users = &self.model.slots[touch.slot].users;
            if users.iter().any(|&user| op.writes() || self.model.is_write(user)) {
                self.tally.add("fenced", 1);
            }
            self.model.slots[touch.slot].users.push(number);
        }
        let pair = self.model.pair(op.from, op.to);
        pair.nameless += usize::from(op.is_nameless());
        pair.unflushed.extend(op.writes().then_some(number));
        self.count_post(match op.kind {
            Kind::Put => "put",
            Kind::Signal => "signal",
            Kind::Get => "get",
            Kind::Atomic | Kind::Contended => "atomic",
            Kind::Accumulate => "accumulate",
            Kind::Message => "message",
            _ => "flush",
        });
        self.model.ops.push(Some(Box::new(op)));
    }
}

impl Draft {
    fn call(
        &mut self,
        engine: &mut Engine,
        places: &[RemoteAddress],
        (mode, biased): (Mode<'_>, bool),
    ) -> Result<Status> {
        let Op { to: peer, kind, local, touches, tag, .. } = &mut self.op;
        let (span, direction) = (
            local.as_mut().map(Local::span),
            if *kind == Kind::Get { Direction::Get } else { Direction::Put },
        );
        let shape = self
            .stride
            .map(|(len, dimensions)| Shape::strided(len, &dimensions, direction).unwrap());
        let part = |((&offset, touch), &place): ((&usize, &Touch), &RemoteAddress)| {
            let len = shape.as_ref().map_or(touch.bytes.len(), Shape::local_extent);
            (span.unwrap().part(offset, len).unwrap(), place, shape.as_ref())
        };
        let parts: Vec<Section<'_>> =
            self.offsets.iter().zip(&*touches).zip(places).map(part).collect();
        let what = match (*kind, &parts[..], &self.word) {
            (Kind::Put, &[(from, to, None)], _) if !self.vectored => What::Put(from, to),
            (Kind::Get, &[(to, from, None)], _) if !self.vectored => What::Get(to, from),
            (Kind::Put | Kind::Signal, parts, signal) => What::PutParts(parts, signal.as_ref()),
            (Kind::Get, parts, _) => What::GetParts(parts),
            (Kind::Accumulate, &[(from, to, _)], _) => {
                let number =
                    [NumberType::U8, NumberType::U32, NumberType::U64][self.elements.0 / 4];
                What::Accumulate(
                    from,
                    to,
                    (number, if self.elements.1 { Reduction::Sum } else { Reduction::Max }),
                )
            }
            (Kind::Message, ..) => What::Send(span.unwrap(), *tag),
            (_, _, &Some((word, op))) => {
                What::Atomic(word, self.narrow.map_or(Ok(op.into()), Amo::of)?, None)
            }
            (Kind::Flush, ..) => What::Flush,
            _ => What::FlushAll,
        };
        // SAFETY: the model keeps the local memory of a get or a blocking call until it has ended.
        unsafe { start(engine, Post { peer: *peer, what, mode }, biased) }
    }
}
