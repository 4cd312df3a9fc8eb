//! A post in a backlog. It keeps only what the post said, and becomes an operation again when its turn comes.

use std::sync::Arc;

use super::op::{Op, Remainder, Work};
use crate::engine::completions::Completer;
use crate::engine::proto::accumulate::{Accumulate, Arithmetic};
use crate::engine::proto::amo::Atomic;
use crate::engine::proto::flush::Kind;
use crate::engine::proto::message::{EAGER, Message};
use crate::engine::proto::rma::{Sequel, Transfer};
use crate::engine::proto::segment::{Local, Segment};
use crate::memory::Memory;
use crate::notify::{Id, OwnedId};
use crate::shape::Direction;
use crate::spool::Spool;
use crate::wire::ledger::Envelope;
use crate::{Amo, Data, MAX_SLICE, RemoteAddress, RemoteRegion};

/// The most that a post takes in a backlog, beyond the bytes and byte-string ids that are copied for it.
pub const OVERHEAD: usize = 128;
/// An atomic in a tail: the word's address and handle, and the operation.
type Update = [u64; 5];
const _: () =
    assert!(Spool::<Waiting>::stride(size_of::<Update>()) <= OVERHEAD && EAGER <= MAX_SLICE);

/// The longest tail: the ids' bytes, an atomic, and the copy of a plain slice, in this order.
pub fn longest_tail(max_id: usize) -> usize {
    2 * max_id + size_of::<Update>() + MAX_SLICE
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Form {
    Absent,
    Value,
    /// The value is the number of bytes.
    Bytes,
}

/// A place that has passed the post's checks.
#[derive(Clone, Copy, Default)]
pub struct Place {
    address: u64,
    key: [u64; 2],
}

/// Local bytes: in registered memory, or else in the tail.
pub struct Bytes {
    len: usize,
    held: Option<(*mut u8, Arc<Memory>)>,
}

pub enum Body {
    /// A signal's atomic is in the tail. Without a part, the place has only that word's key.
    Transfer {
        direction: Direction,
        sequel: Sequel,
        has_part: bool,
        place: Place,
        bytes: Bytes,
    },
    Atomic {
        nameless: bool,
        place: Place,
        result: Bytes,
    },
    Accumulate {
        op: Arithmetic,
        nameless: bool,
        place: Place,
        bytes: Bytes,
    },
    Message {
        tag: u64,
        bytes: Bytes,
    },
    /// It covers the posts with remote ids before position `until`.
    Flush {
        kind: Kind,
        until: u64,
        completer: Completer,
    },
    /// Any other.
    Whole(Box<(Op, Completer)>),
    /// Its bytes have gone ahead of its remote id, and are under way.
    Moving,
    /// They have arrived, or with `None` have failed to.
    Moved(Option<Remainder>),
}

pub struct Waiting {
    pub body: Body,
    /// The local id and the remote one.
    ids: [u64; 2],
    forms: [Form; 2],
    /// The ledger cells that it needs.
    pub cells: u16,
    /// How many fences the backlog had taken before it.
    pub fences: u32,
}

/// Whether a posted operation is kept in brief, with a copy of its plain slice. Any other is kept whole.
pub fn is_brief(op: &mut Op) -> bool {
    match op.work() {
        Work::Transfer(transfer, signal) => match transfer.segments() {
            [] => true,
            [only] => {
                let identity = |segment: &Segment| segment.place().key()[1];
                let is_short = matches!(only.local(), Local::Held(..)) || only.len() <= MAX_SLICE;
                is_short
                    && only.shape().is_none()
                    && signal.as_mut().is_none_or(|it| identity(it.word()) == identity(only))
            }
            _ => false,
        },
        Work::Accumulate(it) => {
            matches!(it.array().local(), Local::Held(..)) || it.array().len() <= MAX_SLICE
        }
        Work::Message(message) => message.is_eager(),
        Work::Atomic(_) | Work::Flush(_) => true,
    }
}

impl Place {
    fn of(segment: &Segment) -> Self {
        Self { address: segment.place().address(), key: segment.place().key() }
    }

    fn segment(self, local: Local, len: usize) -> Segment {
        let place: RemoteAddress =
            RemoteRegion::from_parts(self.address, len as u64, self.key).at(0);
        Segment::new(local, len, place)
    }
}

impl Bytes {
    const NONE: Self = Self { len: 0, held: None };

    /// With what is to be copied.
    ///
    /// # Safety
    /// A plain slice is still borrowed.
    unsafe fn of(local: &Local, len: usize) -> (Self, &[u8]) {
        match local {
            Local::Held(start, memory) => (Self { len, held: Some((*start, memory.clone())) }, &[]),
            _ if local.start().is_null() => (Self { len, held: None }, &[]),
            // SAFETY: the caller's.
            _ => (Self { len, held: None }, unsafe {
                std::slice::from_raw_parts(local.start(), len)
            }),
        }
    }

    fn into_local(self, copy: &[u8]) -> Local {
        self.held
            .map_or_else(|| Local::Copied(Data::from_slice(copy)), |it| Local::Held(it.0, it.1))
    }
}

fn update_of(atomic: &mut Atomic) -> Update {
    let (Place { address, key }, [code, first, second]) =
        (Place::of(atomic.word()), atomic.op().encode());
    [address, key[0], code, first, second]
}

/// The atomic at the start of `tail`, whose key ends as that of `like` does.
fn take_atomic(tail: &mut &[u8], like: Place, result: Bytes, nameless: bool) -> Atomic {
    let update = tail.split_off(..size_of::<Update>()).map(bytemuck::pod_read_unaligned::<Update>);
    let [address, handle, code, first, second] = update.unwrap_or_default();
    let op = Amo::decode([code, first, second]).expect("it was encoded here");
    let local = result.held.map_or(Local::Lent(std::ptr::null_mut()), |it| Local::Held(it.0, it.1));
    Atomic::new(
        Place { address, key: [handle, like.key[1]] }.segment(local, op.size()),
        op,
        nameless,
    )
}

impl Waiting {
    /// Adds an operation that has yet to be started to `spool`, which has room for the longest tail.
    ///
    /// # Safety
    /// A posted operation that [`is_brief`] still borrows its plain slice.
    pub unsafe fn push(
        (mut op, completer): (Op, Completer),
        (cells, fences, until): (u64, u32, u64),
        spool: &mut Spool<Self>,
    ) {
        let remote = op.remote().cloned();
        let mut push = |body, local: Option<OwnedId>, update: Option<Update>, copy: &[u8]| {
            let ids = [&local, &remote].map(|id| id.as_ref().map(OwnedId::as_id));
            let names = ids.map(|id| id.and_then(Id::bytes).unwrap_or_default());
            let forms = ids.map(|id| match id {
                None => Form::Absent,
                Some(Id::Value(_)) => Form::Value,
                Some(Id::Bytes(_)) => Form::Bytes,
            });
            let ids = [0, 1].map(|at| ids[at].map_or(0, Id::value) + names[at].len() as u64);
            let waiting = Self { body, ids, forms, cells: cells as u16, fences };
            spool.push(
                waiting,
                &[names[0], names[1], bytemuck::cast_slice(update.as_slice()), copy],
            );
        };
        let (len, brief) = (op.len(), is_brief(&mut op));
        let local = match (op.as_flush(), completer) {
            (Some(kind), completer) => {
                return push(Body::Flush { kind, until, completer }, None, None, &[]);
            }
            (_, Completer::Event(local)) if brief => local,
            (_, completer) => return push(Body::Whole(Box::new((op, completer))), None, None, &[]),
        };
        // SAFETY: the caller's.
        let bytes_of = |local, len| unsafe { Bytes::of(local, len) };
        let (body, update, copy) = match op.work() {
            Work::Transfer(transfer, signal) => {
                let (direction, sequel) = (transfer.direction(), transfer.sequel());
                let part = transfer.segments().first_mut();
                let word = signal.as_mut().map(|signal| Place::of(signal.word()));
                let (has_part, place) = (part.is_some(), part.as_deref().map(Place::of).or(word));
                let (bytes, copy) =
                    part.map_or((Bytes::NONE, &[][..]), |it| bytes_of(it.local(), len));
                let body = Body::Transfer {
                    direction,
                    sequel,
                    has_part,
                    place: place.unwrap_or_default(),
                    bytes,
                };
                (body, signal.as_deref_mut().map(update_of), copy)
            }
            Work::Atomic(atomic) => {
                let (nameless, update, place) =
                    (atomic.is_nameless(), update_of(atomic), Place::of(atomic.word()));
                let result = bytes_of(atomic.word().local(), 0).0;
                (Body::Atomic { nameless, place, result }, Some(update), &[][..])
            }
            Work::Accumulate(it) => {
                let (op, nameless, place) = (it.op(), it.is_nameless(), Place::of(it.array()));
                let (bytes, copy) = bytes_of(it.array().local(), len);
                (Body::Accumulate { op, nameless, place, bytes }, None, copy)
            }
            Work::Message(message) => {
                let tag = message.tag();
                let (bytes, copy) =
                    message.local().map_or((Bytes::NONE, &[][..]), |it| bytes_of(it, len));
                (Body::Message { tag, bytes }, None, copy)
            }
            Work::Flush(_) => unreachable!("a flush was pushed above"),
        };
        push(body, local, update, copy);
    }

    /// Its local and its remote id, which are taken off the tail.
    pub fn ids<'a>(&self, tail: &mut &'a [u8]) -> [Option<Id<'a>>; 2] {
        [0, 1].map(|at| match self.forms[at] {
            Form::Absent => None,
            Form::Value => Some(Id::Value(self.ids[at])),
            Form::Bytes => tail.split_off(..self.ids[at] as usize).map(Id::Bytes),
        })
    }

    /// Whether it has bytes or an effect that can go ahead of its remote id. A message has not.
    pub fn can_move(&self) -> bool {
        match &self.body {
            Body::Message { .. } | Body::Moving | Body::Moved(_) => false,
            Body::Whole(whole) => !whole.0.is_message(),
            _ => true,
        }
    }

    /// Makes the operation, and leaves only the ids. It gives nothing a second time.
    pub fn revive(&mut self, mut tail: &[u8]) -> Option<(Op, Completer)> {
        let [local, remote] = self.ids(&mut tail);
        let (work, len) = match std::mem::replace(&mut self.body, Body::Moving) {
            Body::Transfer { direction, sequel, has_part, place, bytes } => {
                let signal = (sequel == Sequel::Signal)
                    .then(|| Box::new(take_atomic(&mut tail, place, Bytes::NONE, false)));
                let len = bytes.len;
                let part = has_part.then(|| place.segment(bytes.into_local(tail), len));
                (
                    Work::Transfer(
                        Transfer::new(direction, sequel, part.into_iter().collect()),
                        signal,
                    ),
                    len,
                )
            }
            Body::Atomic { nameless, place, result } => {
                let atomic = take_atomic(&mut tail, place, result, nameless);
                let len = atomic.op().size();
                (Work::Atomic(atomic), len)
            }
            Body::Accumulate { op, nameless, place, bytes } => {
                let len = bytes.len;
                let array = place.segment(bytes.into_local(tail), len);
                (Work::Accumulate(Accumulate::new(array, op, nameless)), len)
            }
            Body::Message { tag, bytes } => {
                let envelope = Envelope { id: remote.map_or(0, Id::value), tag, len: bytes.len };
                (Work::Message(Message::new(envelope, bytes.into_local(tail))), envelope.len)
            }
            Body::Flush { kind, completer, .. } => return Some((Op::flush(kind), completer)),
            Body::Whole(whole) => return Some(*whole),
            spent @ (Body::Moving | Body::Moved(_)) => return (self.body = spent, None).1,
        };
        let completer = Completer::Event(local.map(OwnedId::from));
        Some((Op::new(work, len, remote.map(OwnedId::from)), completer))
    }
}
