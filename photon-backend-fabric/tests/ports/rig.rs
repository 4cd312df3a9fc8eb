//! Several backends in one process, stepped by one thread.

use std::collections::VecDeque;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use photon_core::backend::*;
use photon_core::{Error, Result};
use photon_sys::backend::Context;
use photon_sys::settings::Settings;

pub const PROVIDERS: [&str; 3] = ["net", "tcp;ofi_rxm", "sockets"];
pub const PATIENCE: Duration = Duration::from_secs(20);

/// Whether libfabric is installed. Under CI it has to be.
pub fn available() -> bool {
    let survey = photon_backend_fabric::survey(&settings(""));
    if let Err(why) = &survey {
        photon_testkit::missing(&format!("libfabric: {why}"));
    }
    survey.is_ok()
}

/// Those of `wanted` that can be tried here.
pub fn providers<'a>(wanted: &'a [&'a str]) -> impl Iterator<Item = &'a str> {
    let available = available();
    wanted.iter().copied().filter(move |_| available).inspect(|name| eprintln!("provider {name}"))
}

pub fn settings(provider: &str) -> Settings {
    let mut settings = Settings::default();
    settings.set("PHOTON_FABRIC_PROVIDER", provider);
    let library = "PHOTON_FABRIC_LIBRARY";
    settings.set(library, &std::env::var(library).unwrap_or_default());
    settings
}

pub fn context(provider: &str, rank: usize, size: usize) -> Context {
    let settings = settings(provider);
    Context {
        rank,
        size,
        local_rank: rank,
        local_size: size,
        endpoints: 1,
        job: 7,
        one_host: true,
        timeout: PATIENCE,
        settings,
    }
}

/// Registered words.
pub struct Memory {
    pub registration: Option<Box<dyn Registration>>,
    pub words: Box<[AtomicU64]>,
}

impl Memory {
    pub fn new(backend: &dyn Backend, words: impl IntoIterator<Item = u64>) -> Self {
        let words: Box<[_]> = words.into_iter().map(AtomicU64::new).collect();
        let (start, len) = (NonNull::from(&*words).cast(), size_of_val(&*words));
        // SAFETY: the registration is dropped before the words.
        let registration = unsafe { backend.register(start, len, Access::Remote) }.unwrap();
        Self { registration: Some(registration), words }
    }

    pub fn local(&self, word: usize) -> LocalPlace {
        let key = self.registration.as_ref().unwrap().local(0);
        LocalPlace { address: self.words[word..].as_ptr().cast_mut().cast(), key }
    }

    pub fn remote(&self, word: usize) -> RemotePlace {
        let start = self.registration.as_ref().unwrap().remote(0);
        RemotePlace { address: start.address + 8 * word as u64, ..start }
    }

    pub fn word(&self, index: usize) -> u64 {
        self.words[index].load(SeqCst)
    }

    /// A write of all of it.
    pub fn write(&self, peer: usize, to: RemotePlace, token: Token) -> Write {
        let (from, len) = (self.local(0), size_of_val(&*self.words));
        Write { peer, from, to, len, immediate: None, report: Report::Delivered(token) }
    }
}

/// A backend, its port, and what the port has reported.
pub struct Rank {
    pub port: Box<dyn Port>,
    pub backend: Arc<dyn Backend>,
    pub done: VecDeque<(Token, Result<()>)>,
    pub immediates: Vec<u64>,
    pub lost: Vec<(usize, Error)>,
}

impl Rank {
    pub fn open(context: &Context) -> Result<Self> {
        let backend: Arc<dyn Backend> = photon_backend_fabric::open(context)?.into();
        let port = backend.open_port(0)?;
        Ok(Self { port, backend, done: VecDeque::new(), immediates: Vec::new(), lost: Vec::new() })
    }

    pub fn memory(&self, words: impl IntoIterator<Item = u64>) -> Memory {
        Memory::new(&*self.backend, words)
    }

    pub fn poll(&mut self) {
        let mut events = Vec::new();
        self.port.poll(&mut events);
        for event in events {
            match event {
                PortEvent::Done(token, result) => self.done.push_back((token, result)),
                PortEvent::Immediate(value) => self.immediates.push(value),
                PortEvent::Lost(peer, why) => {
                    self.port.disconnect(peer);
                    self.lost.push((peer, why));
                }
                event => panic!("{event:?}"),
            }
        }
    }
}

/// A job. Drop it before its memory, whose release would wait for ranks that nobody polls.
pub struct Job(pub Vec<Rank>);

impl Job {
    pub fn new(provider: &str, size: usize) -> Self {
        Self::of((0..size).map(|rank| context(provider, rank, size)))
    }

    pub fn of(contexts: impl IntoIterator<Item = Context>) -> Self {
        let mut ranks: Vec<_> = contexts.into_iter().map(|c| Rank::open(&c).unwrap()).collect();
        let directory: Directory = ranks.iter().map(|rank| rank.port.address().into()).collect();
        ranks.iter_mut().for_each(|rank| rank.port.start(directory.clone()).unwrap());
        Self(ranks)
    }

    /// Polls every rank until `reached`.
    #[track_caller]
    pub fn until(&mut self, mut reached: impl FnMut(&mut [Rank]) -> bool) {
        let start = Instant::now();
        while !reached(&mut self.0) {
            assert!(start.elapsed() < PATIENCE, "timed out");
            self.0.iter_mut().for_each(Rank::poll);
        }
    }

    /// Repeats `post` on `rank` until it is accepted, or a peer is lost.
    #[track_caller]
    pub fn post(&mut self, rank: usize, post: impl Fn(&mut dyn Port) -> Result<(), Refusal>) {
        self.until(|ranks| match post(&mut *ranks[rank].port) {
            Ok(()) => true,
            Err(Refusal::Again) => !ranks[rank].lost.is_empty(),
            Err(Refusal::Failed(why)) => panic!("{why}"),
        });
    }

    #[track_caller]
    pub fn write(&mut self, rank: usize, write: Write) {
        // SAFETY: the tests keep their memory until the job is dropped.
        self.post(rank, |port| unsafe { port.write(&write) });
    }

    /// The next operation of `rank` to end.
    #[track_caller]
    pub fn done(&mut self, rank: usize) -> (Token, Result<()>) {
        self.until(|ranks| !ranks[rank].done.is_empty());
        self.0[rank].done.pop_front().unwrap()
    }

    /// Connects `from` to `to` by writing `source` to `target`.
    #[track_caller]
    pub fn wire_up(&mut self, from: usize, to: usize, source: &Memory, target: &Memory) {
        self.0[from].port.connect(to).unwrap();
        self.write(from, Write { len: 8, ..source.write(to, target.remote(0), 0) });
        assert_eq!(self.done(from), (0, Ok(())));
    }
}
