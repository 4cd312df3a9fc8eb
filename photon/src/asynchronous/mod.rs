//! An endpoint for tokio's tasks.

mod datagrams;
mod driver;

use std::cell::Cell;
use std::convert::identity;
use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Waker};

use photon_core::collective::{Collective, Kind, Purpose};
use photon_core::engine::{self, Lock, Mode, Output, Post, Request, Status, What};
use photon_core::number::NumberType;
use photon_core::{Amo, make};
use tokio::task::coop::{consume_budget, poll_proceed};

use self::driver::{Condition, Driven};
use crate::collectives::{Call, waiting_collectives};
use crate::{
    Agreement, AtomicOp, Destination, Endpoint, Error, Event, Filter, Group, Notify, Number,
    Payload, Pod, Poster, Reduction, RemoteAddress, Result, Scalar, SharedEndpoint, Source, Update,
    Word,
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

/// A request, which is detached if its future is dropped.
struct Attached<'a>(&'a SharedEndpoint, Option<Request>);

impl Drop for Attached<'_> {
    fn drop(&mut self) {
        self.1.inspect(|&request| self.0.0.with(|engine| engine.detach(request)));
    }
}

type Rest<'a> = Pin<Box<dyn Future<Output = Result<Output>> + Send + Sync + 'a>>;

#[inline(always)]
fn awaited(peer: usize, what: What<'_>) -> Post<'_> {
    Post { peer, what, mode: Mode::Async }
}

/// Charges a post of `len` bytes to the task's budget, and says whether any is left. A unit is meant
/// for a system call, so it pays for several short posts.
#[inline(always)]
fn has_budget(len: usize) -> bool {
    thread_local!(static PAID: Cell<usize> = const { Cell::new(0) });
    let charge = || poll_proceed(&mut Context::from_waker(Waker::noop()));
    let refill = || charge().map(|unit| unit.made_progress()).is_ready().then_some(2048);
    PAID.get().checked_sub(len.max(64)).or_else(refill).map(|left| PAID.set(left)).is_some()
}

/// The body of an `async fn` that runs a post to its end, but compiled into the task that awaits it.
macro_rules! run {
    ($endpoint:ident, $($span:ident)?, $post:expr, $result:expr) => {
        identity(#[inline(always)] async move {
            $(let $span = $span.into().0;)?
            let may = has_budget(0 $(+ $span.size())?);
            match if may { Some($endpoint.start($post)) } else { None } {
                Some(Ok(Status::Done(value))) => Ok($result(Output::of(value))),
                first => $endpoint.wait(first, move || $post).await.map($result),
            }
        })
    };
}

macro_rules! async_form {
    (() $($(#[$doc:meta])* fn $name:ident<$($t:ident: $bound:ident)?>($($argument:ident: $type:ty),*) = $call:expr;)*) => {$(
        $(#[$doc])*
        pub async fn $name<$($t: $bound)?>(&self, group: &Group, $($argument: $type),*) -> Result<()> {
            let call = $call;
            self.collective(group, &call).await.map(|result| call.store(&result))
        }
    )*};
}

/// # Collectives
///
/// These are as on an [`Endpoint`], but work in copies of the slices. One starts when its future is first
/// polled. If the future is dropped after that, this rank still does its part, and the outcome is discarded.
/// While `PHOTON_QUEUE_DEPTH` abandoned operations are open, a collective is refused with `Busy`.
impl AsyncEndpoint {
    waiting_collectives!(async_form!());

    /// Returns every member's `values`, in rank order, on the root, and nothing elsewhere.
    pub async fn gather<T: Pod>(&self, group: &Group, root: usize, values: &[T]) -> Result<Vec<T>> {
        self.collective(group, &Call::of(Kind::Gather, values).root(root)).await?.values()
    }

    /// Returns every member's `values`, in rank order.
    pub async fn allgather<T: Pod>(&self, group: &Group, values: &[T]) -> Result<Vec<T>> {
        self.collective(group, &Call::of(Kind::Allgather, values)).await?.values()
    }

    /// As [`Endpoint::agree`].
    pub async fn agree(&self, group: &Group, value: u64) -> Result<Agreement> {
        Ok(make::agreement(&self.agreement(group, Purpose::Agree(value)).await?.data))
    }

    /// As [`Endpoint::shrink`].
    pub async fn shrink(&self, group: &Group) -> Result<Group> {
        make::survivors(&self.agreement(group, Purpose::Shrink).await?.data, group, self.size())
    }

    /// As [`Endpoint::revoke`].
    pub fn revoke(&self, group: &Group) -> Result<()> {
        self.0.endpoint.revoke(group)
    }

    /// As [`Endpoint::members`].
    pub fn members(&self, group: &Group) -> Result<Vec<usize>> {
        self.0.endpoint.members(group)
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
        self.0.until(Condition::Event(filter), || handle.poll(|engine| engine.probe(filter))).await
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
        self.0.until(Condition::Room, attempt).await
    }

    /// As [`Endpoint::put_with_completion`], once there is room.
    pub fn put_with_completion<'a>(
        &self,
        peer: usize,
        from: impl Into<Source<'a>>,
        to: RemoteAddress,
        notify: Notify<'_>,
    ) -> impl Future<Output = Result<()>> {
        run!(self, from, Post { peer, what: What::Put(from, to), mode: Mode::Posted(notify) }, drop)
    }

    /// As [`Endpoint::send`], once there is room.
    pub fn send<'a>(
        &self,
        peer: usize,
        from: impl Into<Source<'a>>,
        id: u64,
    ) -> impl Future<Output = Result<()>> {
        let ids = Notify::remote(id);
        run!(self, from, Post { peer, what: What::Send(from, 0), mode: Mode::Posted(ids) }, drop)
    }

    /// As [`Endpoint::put`].
    pub fn put<'a>(
        &self,
        peer: usize,
        from: impl Into<Source<'a>>,
        to: RemoteAddress,
    ) -> impl Future<Output = Result<()>> {
        run!(self, from, awaited(peer, What::Put(from, to)), drop)
    }

    /// As [`Endpoint::get`].
    pub fn get<'a>(
        &self,
        peer: usize,
        to: impl Into<Destination<'a>>,
        from: RemoteAddress,
    ) -> impl Future<Output = Result<()>> {
        // SAFETY: the span is borrowed for writing, and is at least that long.
        run!(self, to, awaited(peer, What::Get(to, from)), |Output { data, .. }| unsafe {
            to.start().copy_from(data.as_ptr(), data.len())
        })
    }

    /// As [`Endpoint::atomic`].
    pub fn atomic(
        &self,
        peer: usize,
        word: RemoteAddress,
        op: AtomicOp,
    ) -> impl Future<Output = Result<u64>> {
        run!(self, , awaited(peer, What::Atomic(word, op.into(), None)), |output: Output| output.value)
    }

    /// As [`Endpoint::update`].
    pub async fn update<T: Word>(
        &self,
        peer: usize,
        word: RemoteAddress,
        update: Update<T>,
    ) -> Result<T> {
        let op = Amo::of(update)?;
        run!(self, , awaited(peer, What::Atomic(word, op, None)), |output: Output| output.value)
            .await
            .map(T::from_value)
    }

    /// As [`Endpoint::accumulate`].
    pub async fn accumulate<T: Scalar>(
        &self,
        peer: usize,
        values: &[T],
        to: RemoteAddress,
        op: Reduction,
    ) -> Result<()> {
        let (from, op) = (Source::from(values).0, (NumberType::of::<T>(), op));
        self.wait(None, move || awaited(peer, What::Accumulate(from, to, op))).await.map(drop)
    }

    /// As [`Endpoint::flush`].
    pub async fn flush(&self, peer: usize) -> Result<()> {
        self.wait(None, move || awaited(peer, What::Flush)).await.map(drop)
    }

    /// As [`Endpoint::flush_all`].
    pub async fn flush_all(&self) -> Result<()> {
        self.wait(None, || awaited(0, What::FlushAll)).await.map(drop)
    }

    /// Starts an operation. The spans that it writes come from `Destination`s.
    #[inline(always)]
    fn start(&self, post: Post<'_>) -> Result<Status> {
        // SAFETY: those may be written, and no post here blocks.
        unsafe { engine::post(&self.0.endpoint.0, post, identity) }
    }

    /// The rest of an operation whose `first` try, if it has had one, did not end it. It is polled at once.
    #[cold]
    fn wait<'a>(
        &'a self,
        first: Option<Result<Status>>,
        post: impl Fn() -> Post<'a> + Copy + Send + Sync + 'a,
    ) -> Rest<'a> {
        Box::pin(async move {
            let status = match first.filter(|first| !first.as_ref().is_err_and(Error::is_busy)) {
                None => self.post(move |_| self.start(post())).await,
                Some(first) => first,
            };
            self.finish(status?).await
        })
    }

    /// The request is attached at once, so that it is detached even if this is never polled.
    fn finish(&self, status: Status) -> impl Future<Output = Result<Output>> {
        let request = if let Status::Pending(request) = status { Some(request) } else { None };
        let mut attached = Attached(&self.0.endpoint, request);
        async move {
            let request = match status {
                Status::Done(value) => return Ok(Output::of(value)),
                Status::Pending(request) => request,
            };
            let attached = &mut attached;
            let test = || {
                let ended = attached.0.0.with(|engine| engine.test(request, false));
                ended.inspect(|_| attached.1 = None).transpose()
            };
            self.0.until(Condition::Ended(request), test).await
        }
    }

    async fn agreement(&self, group: &Group, purpose: Purpose) -> Result<Output> {
        let finish = self.finish(self.start(awaited(0, What::Agreement(group, purpose)))?);
        consume_budget().await;
        finish.await
    }

    async fn collective(&self, group: &Group, call: &Call<'_>) -> Result<Payload> {
        // Nothing is awaited first: members must start their collectives in the same order.
        let finish = {
            let mut call: Collective<'_> = call.resolve(group, (self.rank(), self.size()))?;
            call.arrays[1].start = std::ptr::null_mut();
            self.finish(self.start(awaited(0, What::Collective(group, &call, false)))?)
        };
        consume_budget().await;
        Ok(make::payload(finish.await?.data))
    }
}

impl fmt::Debug for AsyncEndpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("AsyncEndpoint").field("rank", &self.rank()).finish_non_exhaustive()
    }
}
