//! Takes calls at a proxy's doors, and gives each job a relay.

use std::collections::{HashMap, VecDeque};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::Duration;

use photon_backend_shm::Socket;
use photon_core::backend::Backend;
use photon_core::{MAX_RANKS, Result, error};
use photon_sys::backend::Context;
use photon_sys::cards::Offer;
use photon_sys::settings::Settings;
use photon_sys::{EventFd, lock, os_error, signals};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;

use crate::messages::{Description, Request, answer, receive};
use crate::relay::{self, Arrival, Inbox};
use crate::trunk::MAX_SLOTS;
use crate::{Choice, Door, Stack};

/// The cards that a proxy lends. Each `backend` is a job's value of `PHOTON_BACKEND`.
pub trait Network: Send + Sync {
    /// The settings with which they are opened.
    fn settings(&self) -> Settings;

    /// Its part in a job's choice.
    fn offer(&self, backend: &str) -> Offer;

    /// The backend and the card that it would take between hosts like this one, or else within this one.
    fn route(&self, backend: &str) -> Result<(String, String)>;

    /// Opens the card that `choice` comes to.
    fn open(&self, context: &Context, choice: &Choice) -> Result<Box<dyn Backend>>;
}

/// The pause between looks at a door whose caller finds no descriptor, or at a relay that is to end.
const PAUSE: Duration = Duration::from_millis(10);

/// A proxy. Dropping it ends its relays, and so its clients lose their peers.
pub struct Server {
    network: Arc<dyn Network>,
    /// Those who have yet to join, oldest first.
    callers: VecDeque<Socket>,
    /// By job.
    relays: HashMap<u64, (Arc<Inbox>, JoinHandle<()>)>,
    joined: usize,
}

impl Server {
    /// One that has no clients yet.
    pub fn new(network: Arc<dyn Network>) -> Self {
        let (callers, relays, joined) = Default::default();
        Self { network, callers, relays, joined }
    }

    /// How many clients have asked to join.
    pub fn joined(&self) -> usize {
        self.joined
    }

    /// Whether any job is being served.
    pub fn is_busy(&self) -> bool {
        self.relays.values().any(|(_, thread)| !thread.is_finished())
    }

    /// Ends the relays. It gives up after a moment, since the caller may be a signal handler.
    pub fn stop(&self) {
        for (inbox, _) in self.relays.values() {
            inbox.stop.store(true, SeqCst);
            inbox.alarm.raise();
        }
        (0..200).take_while(|_| self.is_busy()).for_each(|_| std::thread::sleep(PAUSE));
    }

    /// Waits up to `longest` for callers and serves them. Returns false once `stop` is readable.
    pub fn serve(
        &mut self,
        doors: &[Door],
        stop: Option<BorrowedFd<'_>>,
        longest: Option<Duration>,
    ) -> bool {
        let sockets = doors.iter().map(AsFd::as_fd).chain(self.callers.iter().map(AsFd::as_fd));
        let watch = |it| PollFd::from_borrowed_fd(it, PollFlags::IN);
        let mut set: Vec<_> = stop.into_iter().chain(sockets).map(watch).collect();
        let _ = poll(&mut set, longest.and_then(|it| Timespec::try_from(it).ok()).as_ref());
        if stop.is_some() && !set[0].revents().is_empty() {
            return false;
        }
        self.relays.retain(|_, (_, thread)| !thread.is_finished());
        for door in doors {
            match door.socket.accept() {
                Ok(socket) => self.callers.push_back(socket),
                Err(Errno::MFILE | Errno::NFILE) => std::thread::sleep(PAUSE),
                Err(_) => {}
            }
        }
        if self.callers.len() > MAX_SLOTS {
            self.callers.pop_front();
        }
        let callers = std::mem::take(&mut self.callers);
        self.callers = callers.into_iter().filter_map(|caller| self.hear(caller)).collect();
        true
    }

    /// Gives the socket back if there is more to come from it.
    fn hear(&mut self, socket: Socket) -> Option<Socket> {
        let refusal = match receive(&socket) {
            Ok(None) => return Some(socket),
            Ok(Some((Request::Describe(backend), _))) => {
                let description =
                    Description { stack: Stack::own(), offer: self.network.offer(&backend) };
                return answer(&socket, Ok(description)).ok().map(|()| socket);
            }
            Ok(Some((Request::Route(backend), _))) => {
                return answer(&socket, self.network.route(&backend)).ok().map(|()| socket);
            }
            Ok(Some((Request::Join(membership), Some(arena))))
                if membership.rank < membership.size
                    && membership.size <= MAX_RANKS
                    && (1..=256).contains(&membership.endpoints) =>
            {
                self.joined += 1;
                self.pass_on(Arrival { socket, membership, arena });
                return None;
            }
            Ok(Some(_)) => error!(InvalidArgument, "the caller is no rank"),
            Err(error) => error,
        };
        let _ = answer::<()>(&socket, Err(refusal));
        None
    }

    fn pass_on(&mut self, arrival: Arrival) {
        if let Some((inbox, _)) = self.relays.get(&arrival.membership.job)
            && let Some(arrivals) = &mut *lock(&inbox.arrivals)
        {
            arrivals.push(arrival);
            return inbox.alarm.raise();
        }
        let alarm = match EventFd::new() {
            Ok(alarm) => alarm,
            Err(errno) => {
                return drop(answer::<()>(&arrival.socket, Err(os_error("start a relay", errno))));
            }
        };
        alarm.raise();
        let (first, network) = (arrival.membership.clone(), self.network.clone());
        let inbox = Arc::new(Inbox {
            arrivals: Mutex::new(Some(vec![arrival])),
            stop: false.into(),
            alarm,
        });
        let (job, theirs) = (first.job, inbox.clone());
        match signals::spawn("photon-proxy", move || relay::run(&first, &theirs, &*network)) {
            Ok(thread) => _ = self.relays.insert(job, (inbox, thread)),
            Err(error) => tracing::warn!(%error, "the proxy cannot start a thread"),
        }
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.stop();
    }
}
