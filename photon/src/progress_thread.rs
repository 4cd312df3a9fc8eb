//! The progress thread: one per process, asleep on descriptors, and never on the fast path.
//!
//! It accepts connections and notices deaths. While an endpoint has unfinished work or a network,
//! it looks every tick whether the program is probing, and does the endpoint's work if not. Once
//! there is nothing left to do it arms the network and sleeps.

use std::cell::Cell;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::mpsc::{SyncSender, sync_channel};
use std::thread::JoinHandle;
use std::time::Duration;

use photon_core::host::Host;
use photon_core::{Result, error};
use photon_sys::clock::Deadline;
use photon_sys::{Poller, Watch, signals};
use rustix::event::Timespec;
use rustix::event::epoll::{self, EventFlags};

use crate::endpoint_state::{EndpointState, network};
use crate::system::System;
use crate::watchdog::Watchdog;

const TICK: Duration = Duration::from_millis(1);
/// Work that is stuck, and a network with nothing to sleep on, are looked at ever less often.
const SLOWEST_TICK: Duration = Duration::from_millis(16);
/// How long the thread keeps serving after the last work, in case more follows.
const LINGER: Duration = Duration::from_micros(50);
/// A tick takes a probing program's CPU for some 20 µs. So after this many in a row, in which no
/// records were coalesced, they come less often.
const TICKS_BEFORE_SLACK: u32 = 8;
const SLACK_TICK: Duration = Duration::from_millis(4);
/// How many ticks a probing program is left alone, before the thread sees if it can stop ticking.
const TICKS_PER_SLOW_PROGRESS: u32 = 256;
/// How long the thread of an exiting process goes on sending what was accepted.
const LAST_CALL: Duration = Duration::from_secs(1);
const NAP: Duration = Duration::from_micros(200);

/// Epoll tokens are twice the endpoint's index, plus one for work that only this thread does.
const ALARM: u64 = u64::MAX;
const QUESTION: u64 = ALARM - 1;

pub struct ProgressThread {
    /// Until it has retired.
    thread: Cell<Option<JoinHandle<()>>>,
    stop: Arc<AtomicBool>,
    last_call: Arc<AtomicBool>,
    system: Arc<System>,
}

/// One that does nothing until it is released, and ends if it is dropped.
pub struct Gated(Option<(SyncSender<()>, ProgressThread)>);

impl Gated {
    pub fn start(
        states: &[Arc<EndpointState>],
        system: &Arc<System>,
        watchdog: Watchdog,
    ) -> Result<Self> {
        let poller = Poller::new()?;
        poller.add(&system.alarm, ALARM, EventFlags::IN)?;
        // Only on an edge: a question stays there while the process has no descriptor to accept it with.
        watchdog
            .listener
            .iter()
            .try_for_each(|it| poller.add(it, QUESTION, EventFlags::IN | EventFlags::ET))?;
        let mut rounds = Vec::new();
        for (state, token) in states.iter().zip((0..).step_by(2)) {
            let locked = state.lock.lock_unbiased();
            let port = locked.engine.port();
            let shm = state.sockets.as_ref().map(|sockets| sockets.slow_descriptor());
            for own in [shm, port.and_then(|port| port.slow_descriptor())].into_iter().flatten() {
                poller.add(own, token + 1, EventFlags::IN)?;
            }
            let network = network(&locked.engine).map(|it| it.try_clone_to_owned()).transpose();
            let network = network.map_err(|error| {
                error!(Exhausted, "cannot copy the network's descriptor: {error}")
            })?;
            rounds.push(Round::new(rounds.len(), state, network));
        }
        let (stop, last_call): (Arc<AtomicBool>, Arc<AtomicBool>) = Default::default();

        let worker = Worker {
            poller,
            system: system.clone(),
            stop: stop.clone(),
            last_call: last_call.clone(),
        };
        let (opener, gate) = sync_channel(1);
        let run = move || gate.recv().map_or((), |()| worker.run(rounds, watchdog));
        let thread = signals::spawn("photon", run)
            .map_err(|error| error!(Exhausted, "cannot start the progress thread: {error}"))?;
        let (thread, system) = (Cell::new(Some(thread)), system.clone());
        Ok(Self(Some((opener, ProgressThread { thread, stop, last_call, system }))))
    }

    pub fn release(mut self) -> ProgressThread {
        let (opener, thread) = self.0.take().expect("only this and the drop take it");
        let _ = opener.send(());
        thread
    }
}

impl Drop for Gated {
    fn drop(&mut self) {
        if let Some((opener, thread)) = self.0.take() {
            drop(opener);
            thread.stop();
        }
    }
}

impl ProgressThread {
    pub fn stop(self) {
        self.stop.store(true, SeqCst);
        self.system.alarm.raise();
        let _ = self.thread.take().map(JoinHandle::join);
    }

    /// Has the thread send what was accepted, and end. It gives up after a moment and returns
    /// false, since the caller may be a signal handler that has interrupted a call. A call after
    /// one that has returned true returns false too.
    pub fn retire(&self) -> bool {
        let Some(thread) = self.thread.take() else { return false };
        self.last_call.store(true, SeqCst);
        self.stop.store(true, SeqCst);
        self.system.alarm.raise();
        // It counts naps, since the interrupted call may hold the clock.
        let mut waited = Duration::ZERO;
        while !thread.is_finished() && waited < LAST_CALL * 2 {
            std::thread::sleep(NAP);
            waited += NAP;
        }
        let is_finished = thread.is_finished();
        if is_finished {
            signals::reap(thread);
        } else {
            self.thread.set(Some(thread));
        }
        is_finished
    }
}

/// The thread's schedule for one endpoint, by the system's clock.
struct Round {
    index: usize,
    state: Arc<EndpointState>,
    /// When it looks whether the program is away.
    tick: Option<Duration>,
    /// When slow progress is due, away or not.
    slow_progress: Option<Duration>,
    interval: Duration,
    ticks_skipped: u32,
    /// The ticks in a row at which the program was probing, and had coalesced nothing.
    calm_ticks: u32,
    /// Whether the program had probed at the last look.
    probed: bool,
    /// A copy of the network's descriptor, since the engine's lock may be the program's when it is ready.
    network: Option<OwnedFd>,
    watch: Watch,
}

impl Round {
    fn new(index: usize, state: &Arc<EndpointState>, network: Option<OwnedFd>) -> Self {
        let (state, slow_progress, interval) = (state.clone(), Some(Duration::ZERO), TICK);
        let (tick, ticks_skipped, calm_ticks, probed, watch) = Default::default();
        Self {
            index,
            state,
            tick,
            slow_progress,
            interval,
            ticks_skipped,
            calm_ticks,
            probed,
            network,
            watch,
        }
    }

    /// Each packet would wake the thread, and a probing program would take it before the thread saw why.
    fn unwatch(&self, poller: &Poller) {
        self.network.iter().for_each(|network| self.watch.stop(poller, network));
    }
}

fn earliest(times: impl IntoIterator<Item = Option<Duration>>) -> Option<Duration> {
    times.into_iter().flatten().min()
}

struct Worker {
    poller: Poller,
    system: Arc<System>,
    stop: Arc<AtomicBool>,
    last_call: Arc<AtomicBool>,
}

impl Worker {
    fn run(self, mut rounds: Vec<Round>, mut watchdog: Watchdog) {
        while !self.stop.load(SeqCst) {
            self.sleep(&mut rounds, &mut watchdog);
            for round in &mut rounds {
                let now = self.system.now();
                let due = |time: Option<Duration>| time.is_some_and(|time| time <= now);
                if self.system.calls[round.index].swap(false, SeqCst) {
                    round.slow_progress = earliest([round.slow_progress, Some(now + TICK)]);
                    round.interval = TICK;
                    if round.state.probed.load(Relaxed) {
                        round.unwatch(&self.poller);
                    }
                }
                if self.system.handed_over[round.index].swap(false, SeqCst) {
                    // The post that says so may still be inside, and counts as a probe.
                    drop(round.state.lock.lock_unbiased());
                    round.state.probed.store(false, Relaxed);
                    (round.tick, round.probed) = (Some(now), false);
                }
                if !due(round.tick) && !due(round.slow_progress) {
                    continue;
                }
                let probed = round.state.probed.swap(false, Relaxed);
                // A burst of long posts can outlast a tick, and slow progress would only hold it
                // up.
                let posting =
                    std::mem::replace(&mut round.probed, probed) && round.state.lock.is_occupied();
                let present = probed || posting;
                let slack = present && round.calm_ticks >= TICKS_BEFORE_SLACK;
                let calm = !self.system.set_slack(round.index, slack) && present;
                round.calm_ticks = if calm { round.calm_ticks.saturating_add(1) } else { 0 };
                if present
                    && !due(round.slow_progress)
                    && round.ticks_skipped < TICKS_PER_SLOW_PROGRESS
                {
                    round.tick = Some(now + if slack && calm { SLACK_TICK } else { TICK });
                    round.ticks_skipped += 1;
                } else {
                    self.slow_progress(round, present);
                }
            }
        }
        if self.last_call.load(SeqCst) {
            self.send_the_rest(&rounds);
        }
        self.system.unattended.store(true, Relaxed);
        self.system.timeline.iter().for_each(|timeline| timeline.save());
    }

    fn send_the_rest(&self, rounds: &[Round]) {
        let deadline = Deadline::after(LAST_CALL);
        let is_behind = |round: &&Round| {
            let engine = &mut round.state.lock.lock_unbiased().engine;
            engine.urge();
            engine.slow_progress();
            engine.progress();
            engine.undrained().is_some()
        };
        while rounds.iter().filter(is_behind).count() > 0 && !deadline.has_passed() {
            std::thread::sleep(NAP);
        }
    }

    fn sleep(&self, rounds: &mut [Round], watchdog: &mut Watchdog) {
        let next = earliest(
            rounds
                .iter()
                .flat_map(|round| [round.tick, round.slow_progress])
                .chain([watchdog.look()]),
        );
        let wait = next.map(|next| next.saturating_sub(self.system.now()));
        // Whole milliseconds need no more than `epoll_wait`, which every kernel has.
        let wait = wait
            .map(|wait| Duration::from_millis(wait.as_micros().div_ceil(1000).min(1 << 30) as u64));
        let timeout = wait.and_then(|wait| Timespec::try_from(wait).ok());
        let mut ready = [MaybeUninit::uninit(); 64];
        let Ok((ready, _)) = epoll::wait(&self.poller.0, &mut ready, timeout.as_ref()) else {
            return;
        };
        for token in ready.iter().map(|event| { event.data }.u64()) {
            match rounds.get_mut((token / 2) as usize) {
                Some(round) if token % 2 == 1 => round.slow_progress = Some(Duration::ZERO),
                Some(round) => {
                    round.tick = Some(Duration::ZERO);
                    round.unwatch(&self.poller);
                }
                None if token == QUESTION => watchdog.answer(),
                None => _ = self.system.alarm.clear(),
            }
        }
    }

    /// Does an endpoint's work, and plans the next look.
    fn slow_progress(&self, round: &mut Round, mut present: bool) {
        let (state, start) = (&*round.state, self.system.now());
        let mut locked = state.lock.lock_unbiased();
        locked.engine.set_ticking(true);
        let before = locked.engine.activity();
        let agenda = locked.engine.slow_progress();
        let mut worked =
            (locked.engine.port().is_some() && locked.engine.activity() != before).then_some(start);
        let quiet = loop {
            let activity = locked.engine.activity();
            locked.engine.progress();
            state.wake_if_changed(&mut locked);
            let now = self.system.now();
            if locked.engine.activity() != activity {
                worked = Some(now);
            }
            present |= state.probed.load(Relaxed);
            // The other endpoints get their turn too.
            if present || state.lock.is_wanted() || now > start + TICK {
                break false;
            }
            if worked.is_none_or(|worked| now > worked + LINGER) && locked.engine.arm_network() {
                break true;
            }
            if self.system.oversubscribed {
                drop(locked);
                self.system.yield_now();
                locked = state.lock.lock_unbiased();
            }
        };
        if present {
            state.unwatch_network(&locked);
            round.unwatch(&self.poller);
        }
        let token = 2 * round.index as u64;
        let quiet = quiet
            && round.network.iter().all(|network| round.watch.start(&self.poller, network, token));
        let (engine, now) = (&mut locked.engine, self.system.now());
        let trim = engine.shrink();
        let slow = quiet && engine.activity() == before;
        round.interval = if slow { (round.interval * 2).min(SLOWEST_TICK) } else { TICK };
        round.ticks_skipped = 0;
        round.slow_progress = earliest([agenda.heartbeat, trim, agenda.timers.then(|| now + TICK)]);
        round.tick = if !quiet && !present && now > start + TICK {
            Some(now)
        } else {
            let unwatched = agenda.polled || (!quiet && engine.port().is_some());
            (unwatched || engine.is_busy() || (!quiet && !present)).then(|| now + round.interval)
        };
        engine.set_ticking(round.tick.is_some() && round.interval == TICK);
    }
}
