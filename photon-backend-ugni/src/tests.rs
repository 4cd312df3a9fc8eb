//! What the conformance suite cannot see from above, tried on the stand-in.

use std::ptr::NonNull;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::{Duration, Instant};

use photon_core::backend::*;
use photon_core::{ErrorKind, make};
use photon_sys::backend::Context;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::*;
use crate::device::Ugni;

const LEN: usize = 1 << 17;

fn settings() -> Settings {
    let mut settings = Settings::default();
    settings.set(LIBRARY.name, ugni_standin::path().to_str().unwrap());
    settings
}

/// Calls one of the stand-in's own functions, which inject faults.
fn inject(function: &str, argument: u32) {
    // SAFETY: the stand-in has no initializers, and exports the function with this signature.
    unsafe {
        let library = libloading::Library::new(ugni_standin::path()).unwrap();
        library.get::<extern "C" fn(u32)>(function.as_bytes()).unwrap()(argument);
    }
}

fn device(rank: usize, size: usize, identity: Identity) -> Ugni {
    let (timeout, settings) = (Duration::from_secs(30), settings());
    let context = Context {
        rank,
        size,
        local_rank: rank,
        local_size: size,
        endpoints: 1,
        job: 1,
        one_host: true,
        timeout,
        settings,
    };
    Ugni::new(load(&context.settings).unwrap(), identity, &context).unwrap()
}

struct Rank {
    port: Box<dyn Port>,
    area: Box<dyn Registration>,
    memory: Vec<u64>,
    device: Ugni,
    events: Vec<PortEvent>,
}

/// Ranks that are all connected to rank 0, and whose words hold their rank.
fn job(size: usize) -> Vec<Rank> {
    static JOBS: AtomicU32 = AtomicU32::new(0);
    let cookie = std::process::id() << 8 | JOBS.fetch_add(1, Relaxed);
    let open = |rank| {
        let device = device(rank, size, Identity { device: 0, ptag: ugni_standin::PTAG, cookie });
        let (port, mut memory) = (device.open_port(0).unwrap(), vec![rank as u64; LEN / 8]);
        let start = NonNull::new(memory.as_mut_ptr().cast()).unwrap();
        // SAFETY: the memory is dropped after its registration.
        let area = unsafe { device.register(start, LEN, Access::Remote) }.unwrap();
        Rank { port, area, memory, device, events: Vec::new() }
    };
    let mut ranks: Vec<_> = (0..size).map(open).collect();
    let directory: Directory = ranks.iter().map(|rank| rank.port.address().into()).collect();
    for rank in &mut ranks {
        rank.port.start(directory.clone()).unwrap();
        rank.port.connect(0).unwrap();
    }
    ranks
}

impl Rank {
    fn local(&mut self) -> LocalPlace {
        LocalPlace { address: self.memory.as_mut_ptr().cast(), key: self.area.local(0) }
    }

    fn try_write(&mut self, to: RemotePlace, len: usize, immediate: Option<u64>) -> bool {
        self.port.poll(&mut self.events);
        let (from, report) = (self.local(), Report::Delivered(7));
        // SAFETY: the source is registered for as long as the port lives.
        match unsafe { self.port.write(&Write { peer: 0, from, to, len, immediate, report }) } {
            Err(Refusal::Failed(error)) => panic!("{error}"),
            outcome => outcome.is_ok(),
        }
    }

    /// Writes, and returns how that ended.
    fn write(&mut self, to: RemotePlace, len: usize) -> Result<()> {
        until(|| self.try_write(to, len, None));
        until(|| {
            self.port.poll(&mut self.events);
            matches!(self.events.last(), Some(PortEvent::Done(..)))
        });
        let Some(PortEvent::Done(7, outcome)) = self.events.pop() else { panic!("a wrong token") };
        outcome
    }

    fn counter(&self, name: &str) -> u64 {
        self.device.attributes().iter().find(|a| a.name == name).unwrap().value.parse().unwrap()
    }
}

fn until(mut done: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(60);
    while !done() {
        assert!(Instant::now() < deadline, "the time ran out");
        std::thread::yield_now();
    }
}

#[test]
fn the_threshold_chooses_between_fma_and_bte() {
    let mut ranks = job(2);
    let to = ranks[0].area.remote(0);
    ranks[1].write(to, 4095).unwrap();
    assert_eq!(ranks[1].counter("bte_posts"), 0);
    let fma = ranks[1].counter("fma_posts");
    ranks[1].write(to, 4096).unwrap();
    ranks[1].write(to, LEN).unwrap();
    ranks[1].device.set_attribute("bte_threshold", "64").unwrap();
    ranks[1].write(to, 64).unwrap();
    assert_eq!(ranks[1].counter("fma_posts"), fma);
    assert_eq!(ranks[0].memory, ranks[1].memory);
    for wrong in ["1M", ""] {
        let error = ranks[1].device.set_attribute("bte_threshold", wrong).unwrap_err();
        assert!(error.to_string().starts_with("bte_threshold is "), "{error}");
    }
}

#[test]
fn a_refused_registration_names_the_bytes_the_locked_memory_limit_and_the_remedy() {
    let Rank { memory, device, .. } = &mut job(1)[0];
    let (start, limit) = (NonNull::from(&mut memory[..]).cast(), getrlimit(Resource::Memlock));
    setrlimit(Resource::Memlock, Rlimit { current: Some(64 << 10), ..limit }).unwrap();
    inject("standin_pin_at_most", 64 << 10);
    // SAFETY: the memory outlives the registrations.
    let [small, large] =
        [64 << 10, LEN].map(|len| unsafe { device.register(start, len, Access::Local) });
    setrlimit(Resource::Memlock, limit).unwrap();
    assert!(small.is_ok());
    let error = large.err().unwrap();
    assert_eq!(error.kind(), ErrorKind::Exhausted);
    let wanted = "cannot register 128 KiB on uGNI: GNI_RC_ERROR_RESOURCE; the locked-memory limit \
                  is 64 KiB. Raise it with `ulimit -l unlimited`";
    assert!(error.to_string().starts_with(wanted), "{error}");
}

#[test]
fn a_target_that_does_not_poll_holds_senders_back_and_loses_no_event() {
    let mut ranks = job(3);
    let (to, capacity) = (ranks[0].area.remote(0), allowance::capacity(3));
    let (mut sent, mut refusals) = (0, 0);
    let mut send = |ranks: &mut [Rank]| {
        for sender in &mut ranks[1..] {
            sent += u64::from(sent < 3000 && sender.try_write(to, 8, Some(0xff00_0000 + sent)));
        }
        sent
    };
    until(|| send(&mut ranks) > capacity - allowance::BATCH);
    until(|| {
        assert!(send(&mut ranks) <= capacity);
        refusals += 1;
        refusals > 300
    });
    until(|| {
        send(&mut ranks);
        // The senders poll too: only that posts a last transfer again if the network failed it.
        ranks.iter_mut().for_each(|rank| rank.port.poll(&mut rank.events));
        ranks[0].events.len() == 3000
    });
    let data = |event: &PortEvent| match event {
        PortEvent::Immediate(data) => data - 0xff00_0000,
        other => panic!("{other:?}"),
    };
    let mut arrived: Vec<_> = ranks[0].events.iter().map(data).collect();
    assert!(!arrived.is_sorted());
    arrived.sort_unstable();
    assert!(arrived.into_iter().eq(0..3000));
}

#[test]
fn a_recoverable_error_is_retried_a_bounded_number_of_times() {
    let mut ranks = job(2);
    let to = ranks[0].area.remote(0);
    inject("standin_fail_next", 17);
    let error = ranks[1].write(to, 8).unwrap_err();
    assert!(error.to_string().contains("a packet was dropped"), "{error}");
    assert_eq!(
        (error.kind(), error.peer(), ranks[0].memory[0]),
        (ErrorKind::Transport, Some(0), 0)
    );
    inject("standin_fail_next", 10);
    ranks[1].write(to, 8).unwrap();
    assert!(ranks[1].counter("reposts") >= 26);
    assert_eq!(ranks[0].memory[0], 1);
}

#[test]
fn a_stale_key_fails_one_transfer_and_a_missing_peer_is_lost() {
    let mut ranks = job(2);
    let (mut sender, to) = (ranks.remove(1), ranks[0].area.remote(0));
    let stale = RemotePlace { key: [1, 2], ..to };
    assert_eq!(sender.write(stale, 8).unwrap_err().kind(), ErrorKind::Transport);
    sender.write(to, 8).unwrap();
    assert!(sender.events.is_empty());
    drop(ranks);
    assert_eq!(sender.write(to, 8).unwrap_err().kind(), ErrorKind::PeerLost);
    assert!(matches!(sender.events[..], [PortEvent::Lost(0, _)]));
}

#[test]
fn the_standin_refuses_a_read_that_breaks_the_4_byte_rule() {
    let mut ranks = job(1);
    let read =
        Read { peer: 0, from: ranks[0].area.remote(0), to: ranks[0].local(), len: 6, token: 0 };
    // SAFETY: the destination is registered for as long as the port lives.
    let Err(Refusal::Failed(error)) = (unsafe { ranks[0].port.read(&read) }) else { panic!() };
    assert!(error.to_string().contains("GNI_RC_ALIGNMENT_ERROR"), "{error}");
}

#[test]
fn credentials_are_the_first_items_of_the_launchers_lists() {
    let library = load(&settings()).unwrap();
    let read = |pairs: &[(&str, &str)]| {
        let find = |name: &str| pairs.iter().find(|pair| name == format!("PMI_GNI_{}", pair.0));
        Identity::read(&library, |name| Some(find(name)?.1.to_owned())).map_err(|e| e.to_string())
    };
    let identity = Identity { device: 0, ptag: 9, cookie: 4_000_000_000 };
    assert_eq!(read(&[("COOKIE", "4000000000:5"), ("PTAG", "9:10")]), Ok(identity));
    assert_eq!(read(&[("COOKIE", "1")]).unwrap().ptag, ugni_standin::PTAG);
    assert!(read(&[]).unwrap_err().contains("aprun"));
    assert!(read(&[("COOKIE", "1"), ("PTAG", "256")]).unwrap_err().contains("PMI_GNI_PTAG"));
    assert!(read(&[("COOKIE", "1"), ("DEV_ID", "3")]).unwrap_err().contains("device 3"));
    let refused = device(0, 1, identity).open_port(0).err().unwrap();
    assert!(refused.to_string().contains("GNI_RC_PERMISSION_ERROR"), "{refused}");
}

#[test]
fn the_survey_says_that_the_backend_is_unproven_with_or_without_the_library() {
    let mut settings = settings();
    let devices = survey(&settings).unwrap();
    assert_eq!(devices[0].name, "aries");
    assert!(devices[0].attributes.contains(&make::fixed("status", UNPROVEN)));
    settings.set(LIBRARY.name, "/nonexistent/libugni.so.0");
    let error = survey(&settings).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unavailable);
    assert!(error.to_string().contains(UNPROVEN) && error.to_string().contains(LIBRARY.name));
}
