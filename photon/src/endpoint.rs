//! The handles through which a program posts and probes.

use std::fmt;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::sync::Arc;

use photon_core::engine::{Allowance, Lock};
use photon_core::{Result, error};

use crate::endpoint_state::EndpointState;
use crate::handle::{Handle, Shared, Sole};
use crate::job::Job;

/// One thread's way to its peers, from [`Photon::endpoint`](crate::Photon::endpoint).
///
/// It is `Send`, and takes no lock on its fast path. A post is either refused, with no effect, or
/// ends exactly once. It is refused with [`ErrorKind::Busy`](crate::ErrorKind::Busy) when the peer's
/// ledger or the queue to it is full; probing makes room:
///
/// ```
/// use photon::{Event, Notify};
/// # let photon = photon::Photon::init(photon::Config::new())?;
/// # let mut endpoint = photon.endpoint(0)?;
/// # let inbox = photon.alloc(8)?;
/// # let (peer, place) = (0, inbox.remote().at(0));
///
/// let (mut sent, mut received) = (0, 0);
/// while received < 10_000 {
///     if sent < 10_000 {
///         match endpoint.put_with_completion(peer, &[sent], place, Notify::remote(sent)) {
///             Ok(()) => sent += 1,
///             Err(error) if error.is_busy() => {}
///             Err(error) => return Err(error),
///         }
///     }
///     if let Some(Event::Remote { id, .. }) = endpoint.probe_completion()? {
///         assert_eq!(id, received); // remote ids keep their order
///         received += 1;
///     }
/// }
/// # Ok::<(), photon::Error>(())
/// ```
pub struct Endpoint(pub(crate) Handle<Sole>);

/// An endpoint that many threads use at once, from [`Endpoint::into_shared`].
///
/// A clone is another handle to the same endpoint. Posters do not wait behind a thread that spins
/// on a probe, and each event goes to exactly one prober.
///
/// ```
/// # let photon = photon::Photon::init(photon::Config::new())?;
/// let endpoint = photon.endpoint(0)?.into_shared(1 << 16);
/// std::thread::scope(|scope| {
///     for id in 0..4 {
///         let endpoint = &endpoint;
///         scope.spawn(move || endpoint.send(0, "hello", id).unwrap());
///     }
/// });
/// for _ in 0..4 {
///     assert!(matches!(endpoint.wait(None)?, Some(photon::Event::Message { .. })));
/// }
/// # Ok::<(), photon::Error>(())
/// ```
#[derive(Clone)]
pub struct SharedEndpoint(pub(crate) Handle<Shared>);

impl Endpoint {
    pub(crate) fn new(state: Arc<EndpointState>, job: Arc<Job>) -> Self {
        Self(Handle::new(state, job))
    }

    /// Makes it usable by many threads.
    ///
    /// Up to `backlog` posts to each peer wait inside the endpoint where they would have been
    /// refused with `Busy`, and leave in order as room returns. With 0 there is no backlog. The
    /// messages that wait for one peer never total more than `PHOTON_MAX_MESSAGE`.
    pub fn into_shared(self, backlog: usize) -> SharedEndpoint {
        self.share(Allowance { backlog, spare: 0 })
    }

    pub(crate) fn share(self, allowance: Allowance) -> SharedEndpoint {
        self.0.with(|engine| engine.allow(allowance));
        self.0.state.lock.disown();
        SharedEndpoint(Handle::new(self.0.state, self.0.job))
    }
}

/// Posts events of the program's own to an endpoint, from any thread.
///
/// ```
/// # let photon = photon::Photon::init(photon::Config::new())?;
/// # let mut endpoint = photon.endpoint(0)?;
/// let poster = endpoint.poster();
/// std::thread::spawn(move || poster.post(7, [1, 2, 3, 4]));
/// assert!(matches!(endpoint.wait(None)?, Some(photon::Event::Posted { id: 7, .. })));
/// # Ok::<(), photon::Error>(())
/// ```
#[derive(Clone)]
pub struct Poster(pub(crate) Arc<EndpointState>);

impl Poster {
    /// Queues an [`Event::Posted`](crate::Event::Posted), and wakes the endpoint if it waits. It
    /// fails with `Busy` while `PHOTON_QUEUE_DEPTH` such events have not been probed.
    pub fn post(&self, id: u64, data: [u64; 4]) -> Result<()> {
        let queued = self.0.posted.push((id, data));
        queued.map_err(|_| error!(Busy, "the endpoint's queue of posted events is full"))?;
        self.0.wake();
        Ok(())
    }
}

impl fmt::Debug for Poster {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Poster").finish_non_exhaustive()
    }
}

macro_rules! common_traits {
    ($($endpoint:ident),*) => {$(
        /// The descriptor that becomes readable after [`arm`](Self::arm).
        impl AsFd for $endpoint {
            fn as_fd(&self) -> BorrowedFd<'_> {
                self.0.state.descriptor()
            }
        }

        impl AsRawFd for $endpoint {
            fn as_raw_fd(&self) -> RawFd {
                self.as_fd().as_raw_fd()
            }
        }

        impl fmt::Debug for $endpoint {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.debug_struct(stringify!($endpoint)).field("rank", &self.rank()).finish_non_exhaustive()
            }
        }
    )*};
}

common_traits!(Endpoint, SharedEndpoint);
