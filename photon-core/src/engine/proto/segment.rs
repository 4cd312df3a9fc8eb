//! The two ends of what an operation moves in one region, and finding out what its key stands for.

use std::sync::Arc;

use crate::coverage::Path;
use crate::engine::channel::{Channel, Stop, Try};
use crate::engine::context::Context;
use crate::engine::errors::no_memory;
use crate::engine::inflight::{Awaited, Owner};
use crate::engine::rkeys::{Mapped, Rkey};
use crate::memory::{Memory, Span};
use crate::shape::{Part, Run, Shape, copy_parts};
use crate::wire::Control;
use crate::{Data, RemoteAddress, Result};

/// The local bytes of an open operation.
pub enum Local {
    /// In registered memory, which it keeps alive.
    Held(*mut u8, Arc<Memory>),
    /// In a slice of a caller who blocks, which no device is ever given. Null for no bytes at all.
    Lent(*mut u8),
    /// A copy of a plain slice.
    Copied(Data),
    /// What stands in for a plain slice as a destination. It stays put while the operation moves.
    Landing(Vec<u8>),
}

impl Local {
    /// The bytes of `span`, in place.
    pub fn of(span: Span<'_>) -> Result<Self> {
        Ok(span.hold()?.map_or(Self::Lent(span.start()), |held| Self::Held(span.start(), held)))
    }

    /// Replaces a plain slice of `len` bytes with a copy, or as a destination with room of its own.
    ///
    /// # Safety
    /// The slice is still borrowed.
    pub unsafe fn own(&mut self, len: usize, is_destination: bool) -> Result<()> {
        let &mut Self::Lent(start) = self else { return Ok(()) };
        let mut copy = Data::new();
        copy.try_reserve_exact(len).map_err(|_| no_memory(format_args!("copy {len} bytes")))?;
        *self = if is_destination {
            copy.resize(len, 0);
            Self::Landing(copy.into_vec())
        } else {
            // SAFETY: the caller's.
            copy.extend_from_slice(unsafe { std::slice::from_raw_parts(start, len) });
            Self::Copied(copy)
        };
        Ok(())
    }

    pub fn start(&self) -> *mut u8 {
        match self {
            Self::Held(start, _) | Self::Lent(start) => *start,
            Self::Copied(copy) => copy.as_ptr().cast_mut(),
            Self::Landing(room) => room.as_ptr().cast_mut(),
        }
    }
}

/// Bytes to move between this process and a live region. Both ranges have been checked.
#[derive(Clone, Copy)]
pub struct Extent<'a> {
    pub local: *mut u8,
    /// What the local bytes are part of, if a device may be given them.
    pub memory: Option<&'a Memory>,
    pub len: usize,
    pub rkey: &'a Rkey,
    pub offset: u64,
}

impl<'a> Extent<'a> {
    /// That of a part, if this is where parts count from.
    pub fn part(self, Part { local, remote, len }: Part) -> Self {
        Self {
            local: self.local.wrapping_add(local),
            len,
            offset: self.offset + remote as u64,
            ..self
        }
    }

    pub fn bytes(&self) -> Span<'a> {
        // SAFETY: whoever made the extent holds them.
        unsafe { Span::of_raw(self.local, self.len, None) }
    }
}

pub struct Segment {
    local: Local,
    len: usize,
    place: RemoteAddress,
    /// Where its parts lie, unless it is all one.
    shape: Option<Box<Shape<'static>>>,
    /// The region, once its key is resolved, and the offset in it.
    region: Option<(Arc<Mapped>, u64)>,
}

impl Segment {
    pub fn new(local: Local, len: usize, place: RemoteAddress) -> Self {
        Self { local, len, place, shape: None, region: None }
    }

    pub fn in_parts(local: Local, shape: &Shape<'_>, place: RemoteAddress) -> Self {
        Self { shape: Some(Box::new(shape.to_owned())), ..Self::new(local, shape.bytes(), place) }
    }

    pub fn shape(&self) -> Option<&Shape<'static>> {
        self.shape.as_deref()
    }

    /// As [`Local::own`]. Of a source in parts it copies only those.
    ///
    /// # Safety
    /// As for that.
    pub unsafe fn own(&mut self, is_destination: bool) -> Result<()> {
        let (&Local::Lent(start), Some(shape), false) =
            (&self.local, &mut self.shape, is_destination)
        else {
            let len = self.shape().map_or(self.len, Shape::local_extent);
            // SAFETY: the caller's.
            return unsafe { self.local.own(len, is_destination) };
        };
        let (mut copy, mut done) = (Data::from_elem(0, self.len), 0);
        for run @ Run { first, steps } in shape.runs() {
            // SAFETY: the parts lie in the slice, and the copy has room for all.
            unsafe {
                copy_parts(
                    (start.add(first.local), steps.local),
                    (copy.as_mut_ptr().add(done), first.len),
                    first.len,
                    steps.count,
                )
            };
            done += run.bytes();
        }
        shape.close_up();
        self.local = Local::Copied(copy);
        Ok(())
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn place(&self) -> &RemoteAddress {
        &self.place
    }

    pub fn handle(&self) -> u64 {
        self.place.key()[0]
    }

    pub fn local(&mut self) -> &mut Local {
        &mut self.local
    }

    /// Resolves its key if that needs no round trip, and says whether it is resolved.
    pub fn look_up(&mut self, channel: &mut Channel, cx: &mut Context) -> Result<bool> {
        if self.region.is_none() {
            let key = self.place.key();
            let rkey = match cx.rkeys.get(key) {
                Some(rkey) if rkey.is_live() => rkey,
                Some(_) => return Err(channel.dead_key()),
                None => match channel.link.look_up(key, &cx.transport, &mut cx.rkeys) {
                    Some(found) => found.map_err(|error| channel.blame(error))?,
                    None => return Ok(false),
                },
            };
            let offset =
                rkey.locate(&self.place, self.shape().map_or(self.len, Shape::remote_extent))?;
            self.region = Some((rkey, offset));
        }
        Ok(true)
    }

    /// Resolves its key, or has operation `op` ask the owner.
    pub fn resolve(&mut self, op: usize, channel: &mut Channel, cx: &mut Context) -> Try {
        if self.look_up(channel, cx)? {
            return Ok(());
        }
        Path::RkeyQuery.taken();
        channel.command(Control::RkeyQuery { handle: self.handle() })?;
        channel.inflight.insert(Owner::Op(op), Awaited::Rkey(self.place.key()));
        Err(Stop::Blocked)
    }

    /// Its bytes from `done` on, once its key is resolved. They may be in a released region. One in parts
    /// gives only where they count from.
    pub fn rest(&self, done: usize) -> Option<Extent<'_>> {
        let (rkey, offset) = self.region.as_ref()?;
        Some(Extent {
            local: self.local.start().wrapping_add(done),
            memory: match &self.local {
                Local::Held(_, memory) if memory.has_device() => Some(memory),
                _ => None,
            },
            len: self.len - done,
            rkey,
            offset: offset + done as u64,
        })
    }

    /// The same, unless the region is known to have been released.
    pub fn live_rest(&self, done: usize, channel: &Channel) -> Result<Extent<'_>> {
        self.rest(done).filter(|rest| rest.rkey.is_live()).ok_or_else(|| channel.dead_key())
    }
}

/// The target's reply to the query of `rank` about `handle`.
pub fn describe(handle: u64, rank: usize, cx: &Context) -> Control<'static> {
    let holder = cx.transport.has_fragile_keys().then_some((cx.env.index, rank));
    cx.regions.lend(handle, holder).map_or(Control::Refused, |memory| Control::Rkey {
        address: memory.start().as_ptr() as u64,
        len: memory.size() as u64,
        device: memory.remote(cx.env.index),
    })
}
