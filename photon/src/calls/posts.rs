//! Posts: each tries its fast path, and then the general one.

use photon_core::engine::{self, Engine, Told, check_parts};
use photon_core::memory::Span;
use photon_core::sync::rarely;
use photon_core::{AtomicOp, MAX_SLICE, Notify, RemoteAddress, Result, error};

use super::Handle;
use crate::Part;

/// The arguments of a post.
#[derive(Clone, Copy)]
struct Transfer<'a> {
    peer: usize,
    local: Span<'a>,
    remote: RemoteAddress,
    notify: Notify<'a>,
}

impl<const SHARED: bool> Handle<SHARED> {
    #[inline(always)]
    pub fn put(
        &self,
        peer: usize,
        from: Span<'_>,
        to: RemoteAddress,
        notify: Notify<'_>,
    ) -> Result<()> {
        match quickly!(self, |engine| engine.try_put_word(peer, from, &to, notify)) {
            Some(()) => Ok(()),
            None => {
                rarely();
                self.put_slowly(&Transfer { peer, local: from, remote: to, notify })
            }
        }
    }

    #[inline(never)]
    fn put_slowly(&self, transfer: &Transfer<'_>) -> Result<()> {
        let &Transfer { peer, local, remote, notify } = transfer;
        self.post(
            #[inline(always)]
            |engine| match try_put(engine, peer, local, &remote, notify) {
                Some(()) => Ok(()),
                None => put_parts(engine, peer, &[(local, remote)], None, notify),
            },
        )
    }

    /// The span comes from a `Destination`.
    #[inline(always)]
    pub fn get(
        &self,
        peer: usize,
        to: Span<'_>,
        from: RemoteAddress,
        notify: Notify<'_>,
    ) -> Result<()> {
        let to = held(to)?;
        // SAFETY: the span may be written.
        match quickly!(self, |engine| unsafe { engine.try_get(peer, to, &from, notify) }) {
            Some(()) => Ok(()),
            None => self.get_slowly(&Transfer { peer, local: to, remote: from, notify }),
        }
    }

    #[inline(never)]
    fn get_slowly(&self, transfer: &Transfer<'_>) -> Result<()> {
        let &Transfer { peer, local, remote, notify } = transfer;
        // SAFETY: as above.
        self.post(|engine| match unsafe { engine.try_any_get(peer, local, &remote, notify) } {
            Some(()) => Ok(()),
            None => get_parts(engine, peer, &[(local, remote)], notify),
        })
    }

    #[inline(always)]
    pub fn atomic(
        &self,
        peer: usize,
        word: RemoteAddress,
        op: AtomicOp,
        notify: Notify<'_>,
    ) -> Result<()> {
        match quickly!(self, |engine| engine.try_atomic(peer, &word, op, notify)) {
            Some(_) => Ok(()),
            None => self.atomic_slowly(&(peer, word, op, notify)),
        }
    }

    #[inline(never)]
    fn atomic_slowly(
        &self,
        &(peer, word, op, notify): &(usize, RemoteAddress, AtomicOp, Notify<'_>),
    ) -> Result<()> {
        self.post(|engine| match engine.try_atomic(peer, &word, op, notify) {
            Some(_) => Ok(()),
            // SAFETY: there is no place for the result.
            None => unsafe { engine.atomic(peer, word, op, None, Told::Ids(notify)) },
        })
    }

    #[inline(always)]
    pub fn send(&self, peer: usize, from: Span<'_>, id: u64, local: Option<u64>) -> Result<()> {
        match quickly!(self, |engine| engine.try_send(peer, from, id, local)) {
            Some(()) => Ok(()),
            None => self.send_slowly(&(peer, from, id, local)),
        }
    }

    #[inline(never)]
    fn send_slowly(
        &self,
        &(peer, from, id, local): &(usize, Span<'_>, u64, Option<u64>),
    ) -> Result<()> {
        self.post(|engine| match engine.try_send(peer, from, id, local) {
            Some(()) => Ok(()),
            None => engine.send(peer, from, id, local),
        })
    }
}

/// Refuses a plain slice as the destination of an operation that outlives its post.
#[inline(always)]
fn held(span: Span<'_>) -> Result<Span<'_>> {
    if span.is_registered() {
        return Ok(span);
    }
    Err(error!(
        InvalidArgument,
        "a posted get needs a Buffer or a Region to land in; only the blocking get takes a slice"
    ))
}

/// The fast path of a posted put, which keeps the limit on plain slices although it needs none.
#[inline(always)]
fn try_put(
    engine: &mut Engine,
    peer: usize,
    from: Span<'_>,
    to: &RemoteAddress,
    notify: Notify<'_>,
) -> Option<()> {
    (from.is_registered() || from.size() <= MAX_SLICE).then_some(())?;
    engine.try_put(peer, from, to, notify)
}

#[inline(never)]
pub fn put_parts(
    engine: &mut Engine,
    peer: usize,
    parts: &[engine::Part<'_>],
    signal: Option<(RemoteAddress, AtomicOp)>,
    notify: Notify<'_>,
) -> Result<()> {
    // SAFETY: without a waiter, plain slices are copied.
    unsafe { engine.put(peer, parts, signal, Told::Ids(notify)) }
}

/// The spans come from `Destination`s.
#[inline(never)]
pub fn get_parts(
    engine: &mut Engine,
    peer: usize,
    parts: &[engine::Part<'_>],
    notify: Notify<'_>,
) -> Result<()> {
    parts.iter().try_for_each(|&(span, _)| held(span).map(drop))?;
    // SAFETY: the spans may be written, and none is a plain slice.
    unsafe { engine.get(peer, parts, Told::Ids(notify)) }
}

/// Cuts a vectored transfer's two sides into its parts.
pub fn cut(
    local: Span<'_>,
    remote: RemoteAddress,
    parts: impl ExactSizeIterator<Item = Part>,
) -> Result<Vec<engine::Part<'_>>> {
    check_parts(parts.len())?;
    parts.map(|part| Ok((local.part(part.local, part.len)?, remote.offset(part.remote)))).collect()
}
