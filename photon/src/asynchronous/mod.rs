//! An endpoint for tokio's tasks.

mod driver;

use std::fmt;
use std::sync::Arc;

use photon_core::collective::{Collective, Data, values_of};
use photon_core::engine::{Claim, Engine, Ticket, Told, Wish};
use photon_core::error;
use photon_core::memory::Span;
use tokio::task::coop::consume_budget;

use self::driver::Driven;
use crate::local::{bytes, bytes_mut};
use crate::{
    AtomicOp, Destination, Endpoint, Event, Filter, Group, Notify, Number, Pod, Poster, Reduction,
    RemoteAddress, Result, SharedEndpoint, Source,
};

/// An endpoint that any number of tokio's tasks await, from [`Endpoint::into_async`].
///
/// A clone is another handle to the same endpoint. Nothing spins: a task of its own sleeps on the
/// endpoint's descriptor. The methods are those that block on an [`Endpoint`], and they leave
/// events for [`next_event`](Self::next_event).
///
/// Any of its futures may be dropped. No event is lost by that, and an operation that has started
/// goes on: it holds its [`Buffer`](crate::Buffer) or [`Region`](crate::Region) until it ends, and a
/// failure becomes an [`Event::Failed`]. Plain slices are copied: at most
/// [`MAX_SLICE`](crate::MAX_SLICE) bytes by `put_with_completion`, and any length by the others.
///
/// ```
/// # tokio::runtime::Builder::new_current_thread().enable_io().build().unwrap().block_on(async {
/// # let photon = photon::Photon::init(photon::Config::new())?;
/// let endpoint = photon.endpoint(0)?.into_async()?;
/// let sender = endpoint.clone();
/// tokio::spawn(async move { sender.send(0, "hello", 7).await });
/// let event = endpoint.next_event(photon::Filter::ANY).await?;
/// assert!(matches!(event, photon::Event::Message { id: 7, .. }));
/// # Ok::<(), photon::Error>(())
/// # }).unwrap();
/// ```
#[derive(Clone)]
pub struct AsyncEndpoint(Arc<Driven>);

impl Endpoint {
    /// Makes it usable by the tasks of the current tokio runtime, and fails if there is none.
    ///
    /// # Panics
    /// As tokio's own sockets do, if the runtime was built without I/O.
    pub fn into_async(self) -> Result<AsyncEndpoint> {
        Ok(AsyncEndpoint(Arc::new(Driven::new(self.into_shared(0))?)))
    }
}

/// An open operation or collective, which is disowned if its future is dropped.
struct Open<'a> {
    endpoint: &'a SharedEndpoint,
    awaited: Option<Awaited>,
    /// What stands in for the caller's slice. Its heap bytes stay put even if this is forgotten.
    lent: Vec<u8>,
}

enum Awaited {
    Operation(Ticket, usize),
    Collective(Claim),
}

impl Drop for Open<'_> {
    fn drop(&mut self) {
        let Some(awaited) = &self.awaited else { return };
        let lent = std::mem::take(&mut self.lent);
        self.endpoint.0.post(|engine| match awaited {
            Awaited::Operation(ticket, peer) => engine.disown(ticket, *peer, lent),
            Awaited::Collective(claim) => engine.disown_collective(claim),
        });
    }
}

impl AsyncEndpoint {
    /// This process's rank.
    pub fn rank(&self) -> usize {
        self.0.endpoint.rank()
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.0.endpoint.size()
    }

    /// As [`Endpoint::poster`].
    pub fn poster(&self) -> Poster {
        self.0.endpoint.poster()
    }

    /// The next event that `filter` takes. Each goes to exactly one task.
    pub async fn next_event(&self, filter: Filter) -> Result<Event> {
        consume_budget().await;
        let handle = &self.0.endpoint.0;
        self.0.until(Wish::Event(filter), || handle.poll(|engine| engine.probe(filter))).await
    }

    /// Runs `post`, and again whenever there may be room, until it is not refused with `Busy`.
    ///
    /// This is the way to every method of a [`SharedEndpoint`] that does not wait. One that blocks
    /// holds up the runtime's thread.
    pub async fn post<T>(&self, mut post: impl FnMut(&SharedEndpoint) -> Result<T>) -> Result<T> {
        consume_budget().await;
        let attempt = || match post(&self.0.endpoint) {
            Err(error) if error.is_busy() => Ok(None),
            outcome => outcome.map(Some),
        };
        self.0.until(Wish::Room, attempt).await
    }

    /// As [`Endpoint::put_with_completion`], once there is room.
    pub async fn put_with_completion<'a>(
        &self,
        peer: usize,
        from: impl Into<Source<'a>>,
        to: RemoteAddress,
        notify: Notify<'_>,
    ) -> Result<()> {
        let from = from.into();
        self.post(|endpoint| endpoint.put_with_completion(peer, from, to, notify)).await
    }

    /// As [`Endpoint::send`], once there is room.
    pub async fn send<'a>(&self, peer: usize, from: impl Into<Source<'a>>, id: u64) -> Result<()> {
        let from = from.into();
        self.post(|endpoint| endpoint.send(peer, from, id)).await
    }

    /// As [`Endpoint::put`].
    pub async fn put<'a>(
        &self,
        peer: usize,
        from: impl Into<Source<'a>>,
        to: RemoteAddress,
    ) -> Result<()> {
        let from = from.into().0;
        let lent = match from.is_registered() {
            true => Vec::new(),
            // SAFETY: the span is a borrowed slice.
            false => unsafe { std::slice::from_raw_parts(from.start(), from.size()) }.to_vec(),
        };
        let put = |engine: &mut Engine, lent: &mut [u8], told: Told<'_>| {
            let from = if from.is_registered() { from } else { Span::of_slice(lent) };
            // SAFETY: the lent bytes stay until the operation has ended.
            unsafe { engine.put(peer, &[(from, to)], None, told) }
        };
        self.run(peer, lent, put).await.map(drop)
    }

    /// As [`Endpoint::get`].
    pub async fn get<'a>(
        &self,
        peer: usize,
        to: impl Into<Destination<'a>>,
        from: RemoteAddress,
    ) -> Result<()> {
        let to = to.into().0;
        let lent = vec![0; if to.is_registered() { 0 } else { to.size() }];
        let get = |engine: &mut Engine, lent: &mut [u8], told: Told<'_>| {
            let to = if to.is_registered() { to } else { Span::of_mut_slice(lent) };
            // SAFETY: both may be written, and the lent bytes stay until the operation has ended.
            unsafe { engine.get(peer, &[(to, from)], told) }
        };
        let (_, landed) = self.run(peer, lent, get).await?;
        // SAFETY: the span is borrowed for writing, and is at least that long.
        unsafe { std::ptr::copy_nonoverlapping(landed.as_ptr(), to.start(), landed.len()) };
        Ok(())
    }

    /// As [`Endpoint::atomic`].
    pub async fn atomic(&self, peer: usize, word: RemoteAddress, op: AtomicOp) -> Result<u64> {
        // SAFETY: there is no result to store.
        let atomic = |engine: &mut Engine, _: &mut [u8], told: Told<'_>| unsafe {
            engine.atomic(peer, word, op, None, told)
        };
        Ok(self.run(peer, Vec::new(), atomic).await?.0)
    }

    /// As [`Endpoint::flush`].
    pub async fn flush(&self, peer: usize) -> Result<()> {
        self.run(peer, Vec::new(), |engine, _, told| engine.flush(Some(peer), told)).await.map(drop)
    }

    /// As [`Endpoint::flush_all`].
    pub async fn flush_all(&self) -> Result<()> {
        self.run(self.rank(), Vec::new(), |engine, _, told| engine.flush(None, told))
            .await
            .map(drop)
    }

    /// As [`Endpoint::barrier`]. A collective starts when its future is first polled. If the future
    /// is dropped after that, this rank still does its part, and the outcome is discarded. While
    /// `PHOTON_QUEUE_DEPTH` abandoned operations are open, a collective is refused with `Busy`.
    pub async fn barrier(&self, group: &Group) -> Result<()> {
        self.collective(group, Collective::Barrier, &[]).await.map(drop)
    }

    /// As [`Endpoint::broadcast`].
    pub async fn broadcast<T: Pod>(
        &self,
        group: &Group,
        root: usize,
        values: &mut [T],
    ) -> Result<()> {
        self.in_place(group, Collective::Broadcast(root), bytes_mut(values)).await
    }

    /// As [`Endpoint::reduce`].
    pub async fn reduce<T: Number>(
        &self,
        group: &Group,
        root: usize,
        values: &mut [T],
        op: Reduction,
    ) -> Result<()> {
        self.in_place(group, Collective::Reduce(root, T::TYPE, op), bytes_mut(values)).await
    }

    /// As [`Endpoint::allreduce`].
    pub async fn allreduce<T: Number>(
        &self,
        group: &Group,
        values: &mut [T],
        op: Reduction,
    ) -> Result<()> {
        self.in_place(group, Collective::Allreduce(T::TYPE, op), bytes_mut(values)).await
    }

    /// As [`Endpoint::scan`].
    pub async fn scan<T: Number>(
        &self,
        group: &Group,
        values: &mut [T],
        op: Reduction,
    ) -> Result<()> {
        self.in_place(group, Collective::Scan(T::TYPE, op), bytes_mut(values)).await
    }

    /// As [`Endpoint::gather`].
    pub async fn gather<T: Pod>(&self, group: &Group, root: usize, values: &[T]) -> Result<Vec<T>> {
        Ok(values_of(&self.collective(group, Collective::Gather(root), bytes(values)).await?))
    }

    /// As [`Endpoint::allgather`].
    pub async fn allgather<T: Pod>(&self, group: &Group, values: &[T]) -> Result<Vec<T>> {
        Ok(values_of(&self.collective(group, Collective::Allgather, bytes(values)).await?))
    }

    /// Posts an operation that may use `lent`, and gives that back beside the operation's value.
    async fn run(
        &self,
        peer: usize,
        lent: Vec<u8>,
        post: impl Fn(&mut Engine, &mut [u8], Told<'_>) -> Result<()>,
    ) -> Result<(u64, Vec<u8>)> {
        let mut open = Open { endpoint: &self.0.endpoint, awaited: None, lent };
        let mut start = |engine: &mut Engine| {
            engine.check_open()?;
            if engine.is_overrun() {
                return Ok(None);
            }
            let ticket = engine.ticket();
            post(engine, &mut open.lent, Told::Waiter(&ticket))
                .inspect_err(|_| engine.cancel(&ticket))?;
            Ok(Some(ticket))
        };
        consume_budget().await;
        let ticket = self.0.until(Wish::Room, || self.0.endpoint.0.post(&mut start)).await?;
        let wish = Wish::of_ticket(&ticket);
        open.awaited = Some(Awaited::Operation(ticket, peer));
        let value = self.0.until(wish, || {
            let Some(Awaited::Operation(ticket, _)) = &open.awaited else { return Ok(None) };
            let result = open.endpoint.0.post(|engine| engine.redeem(ticket));
            result.inspect(|_| open.awaited = None).transpose()
        });
        Ok((value.await?, std::mem::take(&mut open.lent)))
    }

    async fn collective(&self, group: &Group, collective: Collective, own: &[u8]) -> Result<Data> {
        // Nothing is awaited first: members must start their collectives in the same order.
        let claim = self.0.endpoint.0.post(|engine| match engine.is_overrun() {
            true => Err(error!(Busy, "PHOTON_QUEUE_DEPTH abandoned operations are still open")),
            false => engine.start_collective(group, collective, own),
        })?;
        let (wish, awaited) = (Wish::of_claim(&claim), Some(Awaited::Collective(claim)));
        let mut open = Open { endpoint: &self.0.endpoint, awaited, lent: Vec::new() };
        consume_budget().await;
        let result = self.0.until(wish, || {
            let Some(Awaited::Collective(claim)) = &open.awaited else { return Ok(None) };
            let result = open.endpoint.0.post(|engine| engine.collect(claim));
            result.inspect(|_| open.awaited = None).transpose()
        });
        result.await
    }

    async fn in_place(&self, group: &Group, collective: Collective, own: &mut [u8]) -> Result<()> {
        let result = self.collective(group, collective, own).await?;
        crate::collectives::replace(own, &result);
        Ok(())
    }
}

impl fmt::Debug for AsyncEndpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("AsyncEndpoint").field("rank", &self.rank()).finish_non_exhaustive()
    }
}
