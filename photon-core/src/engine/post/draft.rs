//! Checking what can be told from a post alone, and making its protocol's work.

use std::sync::Arc;

use smallvec::SmallVec;

use super::call::{Mode, Section};
use crate::engine::env::Env;
use crate::engine::errors::outside;
use crate::engine::peer::Work;
use crate::engine::proto::accumulate::{self, Accumulate, Arithmetic};
use crate::engine::proto::amo::Atomic;
use crate::engine::proto::message::{EAGER, Message};
use crate::engine::proto::rma::{NAMELESS_BYTES, Sequel, Transfer};
use crate::engine::proto::segment::{Local, Segment};
use crate::memory::{Memory, Span, overlap};
use crate::notify::Id;
use crate::regions::is_read_only;
use crate::shape::{Direction, Shape};
use crate::wire::ledger::Envelope;
use crate::{Amo, AtomicOp, MAX_SLICE, RemoteAddress, Result, error};

/// The registered memory of a span, unless it is a plain slice.
pub fn held(span: Span<'_>, env: &Env) -> Result<Option<Arc<Memory>>> {
    match span.hold()? {
        Some(memory) if memory.identity() != env.registrar.identity => Err(error!(
            InvalidArgument,
            "the local memory was registered with another instance of Photon"
        )),
        memory => Ok(memory),
    }
}

pub struct Draft<'a> {
    pub rank: usize,
    pub mode: Mode<'a>,
    pub env: &'a Env,
}

impl Draft<'_> {
    /// With its length.
    pub fn transfer(
        &self,
        direction: Direction,
        parts: &[Section<'_>],
        signal: Option<&(RemoteAddress, AtomicOp)>,
    ) -> Result<(Work, usize)> {
        let (mut segments, mut len, mut plain) =
            (SmallVec::with_capacity(parts.len()), 0usize, 0usize);
        for &(span, place, shape) in parts {
            if direction == Direction::Get && !self.mode.may_use(span) {
                return Err(error!(
                    InvalidArgument,
                    "a posted get needs a Buffer or a Region to land in; only the blocking get takes a slice"
                ));
            }
            let span = shape.map_or(Ok(span), |shape| span.part(0, shape.local_extent()))?;
            let (local, bytes) = (self.local(span)?, shape.map_or(span.len, Shape::bytes));
            self.check_place(&place, shape.map_or(span.len, Shape::remote_extent))?;
            match direction {
                Direction::Put => self.check_writable(&place, bytes)?,
                Direction::Get => _ = span.writable()?,
            }
            segments.push(match shape {
                Some(shape) => Segment::in_parts(local, shape, place),
                None => Segment::new(local, bytes, place),
            });
            len = len.saturating_add(bytes);
            plain = plain.saturating_add(if span.is_registered() { 0 } else { bytes });
        }
        self.check_plain(plain, "put")?;
        let signal = signal
            .map(|&(word, op)| self.atomic(word, op.into(), None).map(Box::new))
            .transpose()?;
        let sequel = match (&signal, self.mode.notify().remote) {
            (Some(_), _) => Sequel::Signal,
            (_, Some(_)) => Sequel::RemoteId,
            _ if direction == Direction::Put && parts.len() == 1 && self.is_nameless(len) => {
                Sequel::Nameless
            }
            _ => Sequel::Nothing,
        };
        Ok((Work::Transfer(Transfer::new(direction, sequel, segments), signal), len))
    }

    fn is_nameless(&self, len: usize) -> bool {
        self.mode.is_nameless() && len <= NAMELESS_BYTES
    }

    fn check_plain(&self, plain: usize, blocking: &str) -> Result<()> {
        if self.mode.is_posted() && plain > MAX_SLICE {
            return Err(error!(
                InvalidArgument,
                "a post copies at most {MAX_SLICE} bytes of plain slices, not {plain}: \
                 use a Buffer, a Region or the blocking {blocking}"
            ));
        }
        Ok(())
    }

    pub fn atomic(&self, word: RemoteAddress, op: Amo, to: Option<Span<'_>>) -> Result<Atomic> {
        let (rank, address, size) = (self.rank, word.address(), op.size());
        self.check_place(&word, size)?;
        self.check_writable(&word, size)?;
        if !address.is_multiple_of(size as u64) {
            return Err(error!(
                InvalidArgument,
                "an atomic needs a word aligned to {size} bytes, and {address:#x} on rank {rank} is not"
            )
            .with_peer(rank));
        }
        let nowhere = Ok(Local::Lent(std::ptr::null_mut()));
        let local = to.map_or(nowhere, |to| Local::of(to.part(0, size)?.writable()?))?;
        let nameless = self.mode.is_posted() && self.mode.is_nameless() && to.is_none();
        Ok(Atomic::new(Segment::new(local, size, word), op, nameless))
    }

    pub fn accumulate(&self, from: Span<'_>, to: RemoteAddress, op: Arithmetic) -> Result<Work> {
        self.check_place(&to, from.len)?;
        self.check_writable(&to, from.len)?;
        accumulate::check(op, to.address(), from.len)
            .map_err(|error| error.with_peer(self.rank))?;
        self.check_plain(if from.is_registered() { 0 } else { from.len }, "accumulate")?;
        let mut local = self.local(from)?;
        if self.rank == self.env.rank && overlap(from.range(), (to.address(), from.len)) {
            local = Local::Lent(from.start());
            // SAFETY: the span is borrowed.
            unsafe { local.own(from.len, false) }?;
        }
        let array = Segment::new(local, from.len, to);
        Ok(Work::Accumulate(Accumulate::new(array, op, self.is_nameless(from.len))))
    }

    pub fn message(&self, from: Span<'_>, tag: u64) -> Result<Work> {
        let (len, most) = (from.len, self.env.limits.max_message);
        if len > most {
            return Err(error!(
                InvalidArgument,
                "a message of {len} bytes is longer than PHOTON_MAX_MESSAGE, which is {most}"
            ));
        }
        let envelope = Envelope { id: self.mode.notify().remote.map_or(0, Id::value), tag, len };
        // Another instance's memory is as good as a plain slice. So is the source of an eager message to
        // this rank, whose first fragment could land on its second.
        let in_place = self.rank != self.env.rank || len > EAGER;
        let local = self.local(from).ok().filter(|_| in_place).unwrap_or(Local::Lent(from.start()));
        Ok(Work::Message(Message::new(envelope, local)))
    }

    fn local(&self, span: Span<'_>) -> Result<Local> {
        Ok(held(span, self.env)?
            .map_or(Local::Lent(span.start()), |memory| Local::Held(span.start(), memory)))
    }

    fn check_writable(&self, place: &RemoteAddress, len: usize) -> Result<()> {
        let (rank, address) = (self.rank, place.address());
        if len == 0 || !is_read_only(place.key()[0]) {
            return Ok(());
        }
        Err(error!(
            InvalidArgument,
            "cannot write or run an atomic at {address:#x}: rank {rank}'s region there is read-only"
        )
        .with_peer(rank))
    }

    fn check_place(&self, place: &RemoteAddress, len: usize) -> Result<()> {
        let (rank, [handle, identity]) = (self.rank, place.key());
        let owner = usize::from(identity as u16);
        let error = if identity >> 16 != self.env.registrar.identity >> 16 || handle == 0 {
            error!(InvalidKey, "the key for rank {rank} is not one that this job made")
        } else if owner != rank {
            error!(InvalidKey, "the region is rank {owner}'s, not rank {rank}'s")
        } else if !place.has_room(len) {
            outside(rank, place.offset, len, place.region.len() as u64)
        } else {
            return Ok(());
        };
        Err(error.with_peer(rank))
    }
}
