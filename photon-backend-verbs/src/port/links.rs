//! Making and ending a port's connections.

use std::io;
use std::time::Duration;

use photon_core::backend::{PortEvent, Refusal};
use photon_core::{Error, Result, error};
use photon_sys::clock::{Moment, SLICE};
use photon_sys::send_queue::SendQueue;
use rustix::time::{Itimerspec, TimerfdTimerFlags, Timespec, timerfd_settime};

use super::{BATCH, VerbsPort};
use crate::backend::failure;
use crate::counters::Count;
use crate::handshake::{Address, Hello, Stage};
use crate::ibv::{Purpose, QueuePair};

/// An unanswered datagram is repeated after half the time that it has been waited for, within
/// these bounds.
const PAUSE: (Duration, Duration) = (Duration::from_millis(20), Duration::from_millis(500));

enum State {
    Open(Stage),
    /// Ended for good, for this reason.
    Closed(Error),
}

/// This side's wait for an answer.
struct Call {
    since: Moment,
    repeat_at: Moment,
}

/// The connection with one peer.
pub(super) struct Link {
    state: State,
    /// Gone once the link is closed and its completions have been taken.
    pub pair: Option<QueuePair>,
    pub sends: SendQueue,
    call: Option<Call>,
    /// The last thing that went wrong while connecting.
    hitch: Option<io::Error>,
}

impl Link {
    fn new(state: State, pair: Option<QueuePair>, depth: u32) -> Box<Self> {
        Box::new(Self { state, pair, sends: SendQueue::new(depth), call: None, hitch: None })
    }

    #[inline]
    pub fn is_up(&self) -> bool {
        matches!(self.state, State::Open(Stage::Up))
    }
}

impl VerbsPort {
    fn address_of(&self, peer: usize) -> Result<Address> {
        bytemuck::try_pod_read_unaligned(&self.directory.get(peer)?)
            .map_err(|_| error!(PeerLost, "rank {peer} gave no verbs address").with_peer(peer))
    }

    /// The link to `peer`, which is made if there is none.
    fn link(&mut self, peer: usize) -> Result<&mut Link> {
        let shared = &self.shared;
        let (depth, size) = (shared.depths.send, self.directory.len());
        match self.links[..size].get_mut(peer) {
            None => Err(error!(InvalidArgument, "there is no rank {peer} among {size}")),
            Some(Some(link)) => Ok(link),
            Some(none) => match QueuePair::reliable(
                &self.completions,
                &self.receives,
                peer,
                depth,
                shared.inline,
            ) {
                Ok(pair) => {
                    Ok(none.insert(Link::new(State::Open(Stage::Created), Some(pair), depth)))
                }
                Err(error) => Err(failure(
                    &format!("make a queue pair for rank {peer}"),
                    &shared.name,
                    &error,
                )
                .with_peer(peer)),
            },
        }
    }

    /// Why nothing can be posted to `peer`.
    #[cold]
    pub(super) fn refusal(&self, peer: usize) -> Refusal {
        match self.links.get(peer).and_then(Option::as_ref).map(|link| &link.state) {
            Some(State::Open(_)) => Refusal::Again,
            Some(State::Closed(error)) => Refusal::Failed(error.clone()),
            None => Refusal::Failed(error!(InvalidArgument, "rank {peer} is not connected")),
        }
    }

    pub(super) fn call(&mut self, peer: usize) -> Result<()> {
        // From here on it is known.
        self.address_of(peer)?;
        let link = self.link(peer)?;
        match &link.state {
            State::Open(Stage::Up) => return Ok(()),
            State::Closed(error) => return Err(error.clone()),
            State::Open(_) => {}
        }
        let now = Moment::now();
        link.call = Some(Call { since: now, repeat_at: now + PAUSE.0 });
        self.calling.push(peer);
        self.send_wireup(peer);
        self.set_timer(Some(PAUSE.0));
        Ok(())
    }

    /// Tells `peer` how far this side has come.
    fn send_wireup(&mut self, peer: usize) {
        let (shared, Some(link)) = (&self.shared, &mut self.links[peer]) else { return };
        let (&State::Open(stage), Some(pair)) = (&link.state, &link.pair) else { return };
        let hello = Hello::new(shared.context.job, shared.context.rank, pair.number(), stage);
        if peer == shared.context.rank {
            // Datagrams need not come back to their own queue pair, so we answer ourselves.
            return self.hear(peer, Hello::new(0, peer, hello.queue_pair(), Stage::Up));
        }
        if let Err(error) = self.send_hello(peer, hello)
            && let Some(link) = &mut self.links[peer]
        {
            link.hitch = Some(error);
        }
    }

    /// Sends `hello`, or drops it, as the network might, if the queue is full.
    fn send_hello(&mut self, peer: usize, hello: Hello) -> io::Result<()> {
        self.send_datagram(peer, Purpose::Handshake, bytemuck::bytes_of(&hello)).map(drop)
    }

    /// Tells a peer across a wire that this port closes, since its device would go on trying until the timeout.
    pub(super) fn send_farewell(&mut self, peer: usize) {
        let is_up = self.links[peer].as_ref().is_some_and(|link| link.is_up());
        if is_up && self.address_of(peer).is_ok_and(|it| !self.shared.is_looped(&it)) {
            let context = &self.shared.context;
            let _ = self.send_hello(peer, Hello::farewell(context.job, context.rank));
        }
    }

    #[cold]
    pub(super) fn take_hello(&mut self, bytes: &[u8]) {
        let Ok(hello) = bytemuck::try_pod_read_unaligned::<Hello>(bytes) else { return };
        match hello.sender(self.shared.context.job, self.links.len()) {
            Some(peer) => self.hear(peer, hello),
            None => tracing::debug!("ignored a datagram from outside the job"),
        }
    }

    fn hear(&mut self, peer: usize, hello: Hello) {
        if hello.is_farewell() {
            return self.lose(peer, error!(PeerLost, "rank {peer} has closed its port"));
        }
        let (address, path) = match self.address_of(peer) {
            Ok(address) => (address, self.shared.path),
            Err(error) => return self.lose(peer, error),
        };
        let timers = self.shared.timers(&address);
        let link = match self.link(peer) {
            Ok(link) => link,
            Err(error) => return self.lose(peer, error),
        };
        let (&State::Open(stage), Some(pair)) = (&link.state, &link.pair) else { return };
        if stage == Stage::Created
            && let Err(error) = pair.join(&path, timers, &address, hello.queue_pair())
        {
            link.hitch = Some(error);
            return;
        }
        let (next, answers) = hello.advance(stage);
        link.state = State::Open(next);
        self.connected |= next == Stage::Up && stage != Stage::Up;
        self.counters.add(Count::Connections, (stage == Stage::Created).into());
        if answers {
            self.send_wireup(peer);
        }
    }

    /// Repeats the datagrams that are due, and gives up on peers that have stayed silent.
    pub(super) fn call_again(&mut self) {
        if self.calling.is_empty() {
            return;
        }
        let (now, timeout) = (Moment::now(), self.shared.context.timeout);
        let mut calling = std::mem::take(&mut self.calling);
        let mut soonest = PAUSE.1.min(SLICE);
        calling.retain(|&peer| {
            let Ok(address) = self.address_of(peer) else { return false };
            let Some(link) = &mut self.links[peer] else { return false };
            let (State::Open(Stage::Created | Stage::Joined), Some(call)) = (&link.state, &mut link.call) else {
                return false;
            };
            let waited = now - call.since;
            if waited >= timeout {
                let hitch = link.hitch.as_ref().map_or(String::new(), |hitch| format!(" ({hitch})"));
                let error = error!(
                    PeerLost,
                    "rank {peer} at {address} did not answer {} within {timeout:?}{hitch}. If it is \
                     running, check PHOTON_VERBS_DEVICE and PHOTON_VERBS_GID_INDEX on both hosts, and \
                     PHOTON_VERBS_PKEY, which is {:#x} here",
                    self.shared.name,
                    self.shared.partition.key
                );
                self.lose(peer, error);
                return false;
            }
            let due = call.repeat_at <= now;
            if due {
                call.repeat_at = now + (waited / 2).clamp(PAUSE.0, PAUSE.1).min(timeout - waited);
            }
            soonest = soonest.min(call.repeat_at - now);
            if due {
                self.counters.add(Count::ConnectRetries, 1);
                self.send_wireup(peer);
            }
            true
        });
        self.set_timer((!calling.is_empty()).then_some(soonest));
        self.calling = calling;
    }

    /// Sets the timer to less than a second, or stops it. Either way it is no longer readable.
    fn set_timer(&self, after: Option<Duration>) {
        let nanos = |tv_nsec| Timespec { tv_sec: 0, tv_nsec };
        let it_value = nanos(after.map_or(0, |after| after.subsec_nanos().max(1).into()));
        let setting = Itimerspec { it_interval: nanos(0), it_value };
        if let Err(error) = timerfd_settime(&self.timer, TimerfdTimerFlags::empty(), &setting) {
            tracing::warn!("cannot set the timer for connections: {error}");
        }
    }

    /// Halts the link to `peer`, and says whether it was still open.
    pub(super) fn close(&mut self, peer: usize, reason: Error) -> bool {
        let Some(slot) = self.links.get_mut(peer) else { return false };
        let link = slot.get_or_insert_with(|| Link::new(State::Open(Stage::Created), None, 0));
        if matches!(link.state, State::Closed(_)) {
            return false;
        }
        link.state = State::Closed(reason);
        if self.chained == peer {
            self.chain.clear();
        }
        if let Some(pair) = &link.pair {
            if let Err(error) = pair.halt() {
                tracing::debug!("cannot halt the queue pair to rank {peer}: {error}");
            }
            self.closing.push((peer, self.shared.depths.completions().div_ceil(BATCH as u32)));
        }
        true
    }

    #[cold]
    pub(super) fn lose(&mut self, peer: usize, error: Error) {
        let error = error.with_peer(peer);
        if self.close(peer, error.clone()) {
            self.unreported.push(PortEvent::Lost(peer, error));
        }
    }

    /// Gives up on every connection, because the port itself could not `what`.
    #[cold]
    pub(super) fn lose_all(&mut self, what: &str, error: &io::Error) {
        for peer in 0..self.links.len() {
            if self.links[peer].is_some() {
                self.lose(
                    peer,
                    failure(&format!("{what} for rank {peer}"), &self.shared.name, error),
                );
            }
        }
    }

    /// Ends the first `halted` closing links, which were halted before the last poll, if the
    /// completion queue holds no more of their immediates: destroying a queue pair deletes those.
    #[cold]
    pub(super) fn finish_closing(&mut self, halted: usize, drained: bool) {
        for (_, polls) in &mut self.closing[..halted] {
            *polls = if drained { 0 } else { *polls - 1 };
        }
        for (peer, _) in self.closing.extract_if(.., |(_, polls)| *polls == 0) {
            if let Some(link) = &mut self.links[peer]
                && let State::Closed(error) = &link.state
            {
                link.pair = None;
                link.sends.fail(&mut self.budget, error, &mut self.unreported);
            }
        }
    }
}
