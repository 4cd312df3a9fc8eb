//! The ports of a job in one process. They are served only when their descriptors say so, so a
//! lost wake-up fails a test.

use std::ptr::NonNull;
use std::sync::atomic::AtomicU64;
use std::time::{Duration, Instant};

use photon_core::backend::*;
use photon_core::{Error, Result};
use photon_sys::backend::Context;
use photon_sys::settings::Settings;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

pub fn is_verbs() -> bool {
    std::env::var("PHOTON_BACKEND").is_ok_and(|name| name == "verbs")
}

/// The environment's settings, changed by `changes`.
pub fn context(rank: usize, size: usize, changes: &[(&str, &str)]) -> Context {
    let mut settings = Settings::default();
    std::env::vars().for_each(|(name, value)| settings.set(&name, &value));
    changes.iter().for_each(|(name, value)| settings.set(name, value));
    let job = u64::from(std::process::id()).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    Context {
        rank,
        size,
        local_rank: 0,
        local_size: 1,
        endpoints: 1,
        job,
        one_host: true,
        timeout: Duration::from_secs(20),
        settings,
    }
}

pub fn open(context: &Context) -> Result<Box<dyn Backend>> {
    match std::env::var("PHOTON_BACKEND").as_deref() {
        Ok("verbs") => photon_backend_verbs::open(context),
        Ok("fabric") => photon_backend_fabric::open(context),
        _ => photon_backend_dapl::open(context),
    }
}

/// A port, some exposed words, and all that the port has reported.
pub struct Side {
    pub port: Box<dyn Port>,
    pub exposed: Box<dyn Registration>,
    pub words: Vec<AtomicU64>,
    pub backend: Box<dyn Backend>,
    pub ended: Vec<(Token, Result<()>)>,
    pub immediates: Vec<u64>,
    pub lost: Vec<(usize, Error)>,
    pub news: Vec<DeviceEvent>,
    pub datagrams: Vec<Vec<u8>>,
    /// Whether it is left alone, as a stopped process would be.
    pub away: bool,
    wants_slow_progress: bool,
}

impl Side {
    fn new(context: &Context) -> Self {
        let backend = open(context).unwrap();
        let port = backend.open_port(0).unwrap();
        let first = 1_000_000 * context.rank as u64;
        let words: Vec<_> = (first..first + 4096).map(AtomicU64::new).collect();
        // SAFETY: the words are dropped after their registration.
        let exposed = unsafe {
            backend.register(NonNull::from(&words[..]).cast(), 8 * words.len(), Access::Remote)
        }
        .unwrap();
        let (ended, immediates, lost, news) = Default::default();
        Self {
            port,
            exposed,
            words,
            backend,
            ended,
            immediates,
            lost,
            news,
            datagrams: Vec::new(),
            away: false,
            wants_slow_progress: false,
        }
    }

    pub fn here(&self, word: usize) -> LocalPlace {
        LocalPlace { address: self.words[word].as_ptr().cast(), key: self.exposed.local(0) }
    }

    pub fn there(&self, word: usize) -> RemotePlace {
        let RemotePlace { address, key } = self.exposed.remote(0);
        RemotePlace { address: address + 8 * word as u64, key }
    }

    pub fn attribute(&self, name: &str) -> String {
        self.backend.attributes().into_iter().find(|found| found.name == name).expect(name).value
    }

    pub fn count(&self, name: &str) -> u64 {
        self.attribute(name).parse().unwrap()
    }

    fn serve(&mut self, fast: bool, slow: bool) {
        let mut events = Vec::new();
        if slow || self.wants_slow_progress {
            self.wants_slow_progress = self.port.slow_progress(&mut events);
        }
        if fast {
            self.port.poll(&mut events);
        }
        for event in events {
            match event {
                PortEvent::Device(news) => self.news.push(news),
                PortEvent::Datagram(bytes) => self.datagrams.push(bytes),
                PortEvent::Immediate(code) => self.immediates.push(code),
                PortEvent::Done(token, outcome) => self.ended.push((token, outcome)),
                PortEvent::Lost(peer, error) | PortEvent::Declined(peer, error) => {
                    self.lost.push((peer, error));
                    self.port.disconnect(peer);
                }
            }
        }
    }
}

pub struct Rig(pub Vec<Side>);

impl Rig {
    pub fn new(size: usize, changes: &[(&str, &str)]) -> Self {
        Self::of((0..size).map(|rank| context(rank, size, changes)))
    }

    pub fn of(contexts: impl IntoIterator<Item = Context>) -> Self {
        let mut sides: Vec<_> = contexts.into_iter().map(|context| Side::new(&context)).collect();
        let directory: Directory = sides.iter().map(|side| side.port.address().into()).collect();
        for side in &mut sides {
            side.port.start(directory.clone()).unwrap();
        }
        Self(sides)
    }

    /// Sleeps until a port has work, or for 100 ms, and serves those that have.
    fn step(&mut self) {
        let mut sides: Vec<_> = self.0.iter_mut().filter(|side| !side.away).collect();
        let asleep: Vec<_> = sides.iter_mut().map(|side| side.port.arm()).collect();
        let millis = match sides.iter().any(|side| side.wants_slow_progress) {
            _ if asleep.contains(&false) => 0,
            true => 1,
            false => 100,
        };
        let descriptors =
            sides.iter().flat_map(|side| [side.port.descriptor(), side.port.slow_descriptor()]);
        let mut set: Vec<_> =
            descriptors.map(|fd| PollFd::from_borrowed_fd(fd.unwrap(), PollFlags::IN)).collect();
        poll(&mut set, Some(&Timespec { tv_sec: 0, tv_nsec: millis * 1_000_000 })).unwrap();
        let ready: Vec<_> = set.iter().map(|fd| !fd.revents().is_empty()).collect();
        for (n, side) in sides.into_iter().enumerate() {
            side.serve(ready[2 * n] || !asleep[n], ready[2 * n + 1]);
        }
    }

    #[track_caller]
    pub fn run_until(&mut self, mut reached: impl FnMut(&mut [Side]) -> bool) {
        let limit = Instant::now() + Duration::from_secs(30);
        while !reached(&mut self.0) {
            let lost: Vec<_> = self.0.iter().map(|side| &side.lost).collect();
            assert!(Instant::now() < limit, "it takes too long; lost: {lost:?}");
            self.step();
        }
    }

    /// Has `rank` try `post` until it is taken, serving the ports only when it is refused.
    #[track_caller]
    pub fn post(&mut self, rank: usize, post: impl Fn(&mut dyn Port) -> Result<(), Refusal>) {
        self.run_until(|sides| match post(&mut *sides[rank].port) {
            Err(Refusal::Failed(error)) => panic!("{error}"),
            outcome => outcome.is_ok(),
        });
    }

    /// A silent write of `rank`'s word `word` to the same word of `peer`.
    pub fn copy(&self, rank: usize, peer: usize, word: usize) -> Write {
        let (from, to) = (self.0[rank].here(word), self.0[peer].there(word));
        Write { peer, from, to, len: 8, immediate: None, report: Report::Never }
    }

    #[track_caller]
    pub fn write(&mut self, rank: usize, write: Write) {
        // SAFETY: the tests write from words that outlive the port.
        self.post(rank, |port| unsafe { port.write(&write) });
    }

    /// Connects `rank` to `peer`, and waits until a write has arrived.
    pub fn introduce(&mut self, rank: usize, peer: usize) {
        self.0[rank].port.connect(peer).unwrap();
        self.write(rank, Write { report: Report::Delivered(0), ..self.copy(rank, peer, 0) });
        self.run_until(|sides| sides[rank].ended.pop().is_some_and(|(_, outcome)| outcome.is_ok()));
    }
}
