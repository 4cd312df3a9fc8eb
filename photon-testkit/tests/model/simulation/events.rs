//! Holding what the engines report against the model.

use photon_core::{Error, ErrorKind, Event, Filter};

use super::job::Job;
use super::model::{Id, Life};
use super::plan::Kind;

impl Job<'_> {
    /// Checks an event that `rank` has probed with `filter`.
    pub fn take(&mut self, rank: usize, filter: Filter, event: Event) {
        assert!(filter.matches(&event), "{filter:?} takes {event:?}");
        match event {
            Event::Local { peer, id, id_bytes, len, value, .. } => {
                let number = self.identify(rank, id, id_bytes, |op| op.local_id);
                let op = self.model.op(number);
                let to = if op.kind == Kind::FlushAll { rank } else { op.to };
                assert_eq!((op.from, to, op.len), (rank, peer, len), "{op:?}");
                self.end(number, Ok(value));
            }
            Event::Failed { peer, id: Some(id), error, .. } if self.receives.contains_key(&id) => {
                let (owner, only, ..) = self.receives.remove(&id).unwrap();
                let explained = error.kind() == ErrorKind::OutOfBounds
                    || !self.model.is_sound(rank, peer)
                    || self.is_leaving(rank);
                assert!(
                    explained && owner == rank && only.is_none_or(|only| only == peer),
                    "{error:?}"
                );
            }
            Event::Failed { peer, id: Some(id), id_bytes, error, .. } => {
                let number = self.identify(rank, id, id_bytes, |op| match op.local_id {
                    Id::Absent => op.remote_id,
                    id => id,
                });
                assert_eq!((self.model.op(number).from, error.peer()), (rank, Some(peer)));
                self.end(number, Err(error));
            }
            Event::Failed { peer, id: None, error, .. } => {
                self.check_failure(rank, peer, &error);
                let pair = self.model.pair(rank, peer);
                pair.nameless = pair.nameless.checked_sub(1).expect("an operation without ids");
                pair.nameless_failures += 1;
            }
            Event::Remote { peer, id, id_bytes, len, .. } => {
                let number = self.identify(rank, id, id_bytes, |op| op.remote_id);
                assert_ne!(self.model.op(number).kind, Kind::Message);
                self.deliver(number, peer, rank, len);
            }
            Event::Message { peer, id, tag, data, .. } => {
                self.take_message((rank, peer), (id, tag), &data)
            }
            Event::Received { peer, id, tag, len, receive_id, .. } => {
                let (owner, only, its_tag, mut local) = self.receives.remove(&receive_id).unwrap();
                assert!(
                    (owner, only.unwrap_or(peer), its_tag.unwrap_or(tag)) == (rank, peer, tag)
                        && !local.is_held()
                );
                assert!(
                    local.bytes()[len..].iter().all(|&byte| byte == 0xee),
                    "a receive overruns"
                );
                self.take_message((rank, peer), (id, tag), &local.bytes()[..len]);
                self.tally.add("received", 1);
            }
            Event::PeerLost { peer, error, .. } => {
                // A rank that finalizes gives up its own connections.
                let explained = self.model.lives[peer] == Life::Dead || self.is_leaving(rank);
                // A collective cannot tell a member that finalized before the first contact from a dead one.
                let is_member = self.circles.iter().any(|circle| circle.has_called(rank, peer));
                let explained = explained || (self.is_leaving(peer) && is_member);
                assert!(explained, "rank {rank} loses a rank that did not die: {error:?}");
                let after_ids = [filter, filter.peer(peer)].contains(&Filter::ANY.peer(peer));
                let before = self.model.pair(rank, peer).lost.replace(after_ids);
                assert_eq!((before, error.peer()), (None, Some(peer)));
                self.tally.add("lost", 1);
            }
            Event::Collective { id, result, .. } => {
                self.end_collective(rank, id, result.map(|values| values.as_bytes().to_vec()));
            }
            event => panic!("rank {rank} is given {event:?}"),
        }
    }

    fn take_message(&mut self, (rank, peer): (usize, usize), (id, tag): (u64, u64), data: &[u8]) {
        let number = self.identify(rank, id, None, |op| op.remote_id);
        let op = self.model.op(number);
        assert!(
            op.kind == Kind::Message && op.tag == tag && *data == *op.image,
            "wrong bytes for {op:?}"
        );
        op.image = Vec::new();
        self.deliver(number, peer, rank, data.len());
    }

    fn is_leaving(&self, rank: usize) -> bool {
        self.model.lives[rank] != Life::Running
    }

    /// The operation that has this id, in the form that `form` says.
    fn identify(
        &mut self,
        rank: usize,
        id: u64,
        bytes: Option<Box<[u8]>>,
        form: impl Fn(&super::model::Op) -> Id,
    ) -> usize {
        let value =
            bytes.as_ref().map_or(id, |bytes| u64::from_ne_bytes(*bytes.first_chunk().unwrap()));
        let number = (value ^ self.id_mask) as usize;
        self.tally.trace = (self.tally.trace ^ value ^ rank as u64).wrapping_mul(0x100_0000_01b3);
        let form = form(self.model.op(number));
        assert!(matches!(form, Id::Number | Id::Bytes(_)), "post {number} has no such id");
        assert_eq!((id, bytes), self.name(number, form));
        number
    }

    fn check_failure(&mut self, from: usize, to: usize, error: &Error) {
        let explained = self.plan.may_fail(from, to) || !self.model.is_sound(from, to);
        assert!(explained, "an operation from rank {from} to {to} fails: {error:?}");
        assert_eq!(error.peer(), Some(to), "{error:?}");
        self.tally.add("failed", 1);
    }

    /// Checks the end of an operation at its initiator.
    pub fn end(&mut self, number: usize, result: Result<u64, Error>) {
        let op = self.model.op(number);
        assert!(!op.succeeded && !op.failed, "a second end of {op:?}");
        (op.succeeded, op.failed) = (result.is_ok(), result.is_err());
        let (from, to, kind, expected) = (op.from, op.to, op.kind, op.value);
        let delivered = op.delivered;
        if let Some(mut local) = op.local.take() {
            assert!(!local.is_held(), "memory is held after the end of {op:?}");
            if kind == Kind::Get && op.succeeded {
                assert!(*local.bytes() == std::mem::take(&mut op.image), "wrong bytes for {op:?}");
            }
            local.bytes().fill(0xdd);
        }
        if kind == Kind::Get {
            self.model.vacate(number);
        }
        let value = match result {
            Ok(value) => value,
            Err(error) => {
                let to = error.peer().filter(|_| kind == Kind::FlushAll).unwrap_or(to);
                let sound = self.model.is_sound(from, to);
                assert!(!(delivered && sound), "{error:?} after {:?}", self.model.op(number));
                return self.check_failure(from, to, &error);
            }
        };
        match kind {
            Kind::Flush => return self.flushed(from, to..to + 1, number),
            Kind::FlushAll => return self.flushed(from, 0..self.ranks.len(), number),
            Kind::Atomic | Kind::Signal => {
                assert_eq!(value, expected, "the old value of {:?}", self.model.op(number));
                self.check_visible(number);
            }
            Kind::Contended => {
                let region = self.model.op(number).region;
                let region = &mut self.model.regions[region];
                (region.in_doubt, region.xor) = (region.in_doubt - 1, region.xor ^ expected);
                region.counted.extend((expected == 0).then_some(value));
            }
            _ => assert_eq!(value, 0),
        }
        self.model.pair(from, to).connected = true;
    }

    fn check_visible(&mut self, number: usize) {
        assert!(self.model.is_visible(number), "wrong bytes after {:?}", self.model.op(number));
        self.model.vacate(number);
    }

    /// Checks the arrival of a remote id.
    fn deliver(&mut self, number: usize, from: usize, to: usize, len: usize) {
        let (sound, op) = (self.model.is_sound(from, to), self.model.op(number));
        assert_eq!((op.from, op.to, op.len), (from, to, len), "{op:?}");
        assert!(!op.delivered, "a second delivery of {op:?}");
        assert!(!(op.failed && sound), "a delivery of the failed {op:?}");
        op.delivered = true;
        let (kind, writes, touches) = (op.kind, op.writes(), op.touches.clone());
        assert_ne!(self.model.pair(to, from).lost, Some(true), "an id follows its sender's loss");
        if matches!(kind, Kind::Put | Kind::Signal | Kind::Message) {
            let last = self.model.pair(from, to).last_delivered.replace(number);
            assert!(last < Some(number), "{:?} is overtaken", self.model.op(number));
        }
        if writes {
            return self.check_visible(number);
        }
        // A get has finished reading, so the target may change the bytes.
        for touch in touches {
            if self.model.slots[touch.slot].users == [number] {
                let bytes = self.noise(touch.bytes.len());
                self.model.real(&touch).copy_from_slice(&bytes);
                self.model.expected(&touch).copy_from_slice(&bytes);
            }
        }
    }

    /// Checks that what `from` wrote to `peers` before operation `end` is visible now, or has failed.
    pub fn flushed(&mut self, from: usize, peers: std::ops::Range<usize>, end: usize) {
        let mut covered = Vec::new();
        for to in peers {
            if self.model.is_sound(from, to) {
                let unflushed = &mut self.model.pair(from, to).unflushed;
                covered
                    .extend(unflushed.drain(..unflushed.partition_point(|&number| number < end)));
            }
        }
        for &number in &covered {
            self.model.op(number).unseen = !self.model.is_visible(number);
        }
        // The news of a failure may still be waiting for a probe.
        if covered.iter().any(|&number| self.model.op(number).unseen) {
            self.take_local_events(from);
        }
        for number in covered {
            let op = self.model.op(number);
            if op.unseen {
                let (to, failed, nameless) = (op.to, op.failed, op.is_nameless());
                let failures = &mut self.model.pair(from, to).nameless_failures;
                let explained = failed || (nameless && *failures > 0);
                *failures -= usize::from(explained && nameless);
                assert!(explained, "a flush has ended before {:?}", self.model.op(number));
                self.model.adopt(number);
            }
            self.check_visible(number);
        }
    }
}
