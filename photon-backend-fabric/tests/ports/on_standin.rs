//! What Photon makes of efa, cxi, opx and psm3, on the stand-in for them.

use std::ffi::{CStr, CString, c_char};
use std::path::PathBuf;
use std::process::Command;
use std::sync::{Arc, Barrier, Mutex};
use std::time::Instant;

use photon::{Bootstrap, Config, Endpoint, ErrorKind, Event, Filter, Notify, Photon};
use photon_core::backend::{Atomics, DeviceEventKind, Immediate, PortEvent, Read};
use photon_sys::backend::Context;

use crate::rig::{Job, PATIENCE, Rank, context};
use crate::standin;

/// A copy of the stand-in, and so with counts and variables of its own.
struct Standin(PathBuf);

impl Standin {
    fn new(test: &str) -> Option<Self> {
        let library = standin::library()?;
        let copy = library.with_extension(format!("{test}-{}.so", std::process::id()));
        std::fs::copy(library, &copy).unwrap();
        Some(Self(copy))
    }

    fn path(&self) -> &str {
        self.0.to_str().unwrap()
    }

    fn count(&self, name: &CStr) -> u64 {
        let path = CString::new(self.path()).unwrap();
        // SAFETY: the library is ours, and exports a function of that type.
        unsafe {
            let library = libc::dlopen(path.as_ptr(), libc::RTLD_NOW);
            let count: extern "C" fn(*const c_char) -> u64 =
                std::mem::transmute(libc::dlsym(library, c"standin_count".as_ptr()));
            count(name.as_ptr())
        }
    }

    fn context(&self, provider: &str, rank: usize) -> Context {
        let mut context = context(provider, rank, 2);
        context.settings.set("PHOTON_FABRIC_LIBRARY", self.path());
        context
    }

    /// Runs `work` on the two ranks of a job, which are threads.
    fn run(&self, provider: &str, work: impl Fn(&Photon, &mut Endpoint) + Sync) {
        let config = Config::new().timeout(PATIENCE).time_limit(PATIENCE);
        let config = config.set("PHOTON_BACKEND", "fabric").set("PHOTON_FABRIC_PROVIDER", provider);
        let config = config.set("PHOTON_FABRIC_LIBRARY", self.path());
        let shared = Arc::new((Barrier::new(2), Mutex::new([Vec::new(), Vec::new()])));
        let rank = |rank| {
            let shared = shared.clone();
            let bootstrap = Bootstrap::custom(rank, 2, move |mine, all| {
                let (barrier, blocks) = &*shared;
                blocks.lock().unwrap()[rank] = mine.to_vec();
                barrier.wait();
                all.copy_from_slice(&blocks.lock().unwrap().concat());
                barrier.wait();
                Ok(())
            });
            let photon = Photon::init_with(config.clone(), bootstrap).unwrap();
            work(&photon, &mut photon.endpoint(0).unwrap());
            photon.finalize().unwrap();
        };
        std::thread::scope(|scope| _ = [0, 1].map(|index| scope.spawn(move || rank(index))));
    }
}

impl Drop for Standin {
    fn drop(&mut self) {
        let _ = std::fs::remove_file(&self.0);
    }
}

/// The next event, for which it does not sleep.
fn event(endpoint: &mut Endpoint) -> Event {
    let start = Instant::now();
    loop {
        match endpoint.probe(Filter::ANY).unwrap() {
            Some(event) => return event,
            None => assert!(start.elapsed() < PATIENCE, "timed out"),
        }
        std::thread::yield_now();
    }
}

#[test]
fn the_standin_catches_each_mistake_of_an_earlier_release_and_passes_its_mend() {
    let Some(program) = standin::build("mistakes", &["mistakes.c"]) else { return };
    let output = String::from_utf8(Command::new(program).output().unwrap().stdout).unwrap();
    let objections = [
        ("flag", "refuses a registration with the flags 0x1000000000000000"),
        ("efa-direct", "a transfer fails: Transport endpoint is not connected"),
        ("shm", "it opens shm"),
        ("fork", "it aborts in fork"),
        ("overrun", "immediates overrun the completion queue"),
        ("events", "for want of an event queue"),
        ("released key on efa", "crashes on a key that it does not know"),
        ("released key on opx", "crashes on a key that it does not know"),
        ("long write on efa", "goes on in memory whose key was closed"),
        ("long write on psm3", "goes on in memory whose key was closed"),
        ("timeout", "aborts before PHOTON_TIMEOUT"),
        ("silent peer", "has not answered within FI_PSM3_CONN_TIMEOUT"),
        ("order", "crosses the network three times"),
        ("keys", "none of the fast keys"),
        ("descriptors", "a descriptor is ignored"),
        ("registrations", "No space left on device"),
    ];
    let lines: Vec<_> = output.lines().collect();
    assert_eq!(lines.len(), 2 * objections.len(), "{output}");
    for ((case, objection), runs) in objections.into_iter().zip(lines.chunks(2)) {
        assert!(runs[0].starts_with(case) && runs[0].contains(objection), "{}", runs[0]);
        assert_eq!(runs[1], format!("{case}, mended: passes"));
    }
}

#[test]
fn each_provider_is_asked_only_for_what_it_can_do() {
    let Some(standin) = Standin::new("capabilities") else { return };
    for (provider, wanted) in [
        ("efa", (Immediate::Bits32, 0, false, Atomics::None, true)),
        ("cxi", (Immediate::None, 192, true, Atomics::Device, false)),
        ("opx", (Immediate::None, 16, false, Atomics::None, true)),
        ("psm3", (Immediate::Bits64, 64, false, Atomics::None, true)),
    ] {
        let mut context = standin.context(provider, 0);
        context.settings.set("PHOTON_TIMEOUT", "1.5min");
        let can = Rank::open(&context).unwrap().backend.capabilities();
        let found = (can.immediate, can.inline, can.ordered_writes, can.atomics, can.fragile_keys);
        assert_eq!(
            (found, can.max_transfer, can.follows(1)),
            (wanted, 1 << 30, false),
            "{provider}"
        );
    }
    let variables = [c"connect_timeout", c"fork_safe", c"unsolicited_writes"];
    assert_eq!(variables.map(|name| standin.count(name)), [90, 1, 0]);
}

#[test]
fn on_efa_a_reader_that_dies_is_an_event_of_the_device() {
    let Some(standin) = Standin::new("events") else { return };
    let mut job = Job::of([0, 1].map(|rank| standin.context("efa", rank)));
    let [landing, source] = [0, 1].map(|rank| job.0[rank].memory(vec![rank as u64; 1 << 20]));
    let (from, to) = (source.remote(0), landing.local(0));
    job.0[0].port.connect(1).unwrap();
    // SAFETY: the memory outlives the port.
    job.post(0, |port| unsafe { port.read(&Read { peer: 1, from, to, len: 8 << 20, token: 0 }) });
    job.until(|_| landing.word(0) == 1);
    drop(job.0.remove(0).port);
    let (start, mut events) = (Instant::now(), Vec::new());
    while events.is_empty() && start.elapsed() < PATIENCE {
        job.0[0].port.poll(&mut events);
    }
    let [PortEvent::Device(event)] = &events[..] else { panic!("{events:?}") };
    assert_eq!(event.kind, DeviceEventKind::QueuePairError);
    assert!(event.description.starts_with("efa on rdmap0s0-rdm: "), "{event:?}");
}

#[test]
fn a_release_under_fire_crashes_nobody_and_ends_all_access() {
    const LEN: usize = 2 << 20;
    for provider in ["efa", "opx", "psm3"] {
        let Some(standin) = Standin::new(provider) else { return };
        standin.run(provider, |photon, endpoint| {
            let mut memory = vec![0u8; LEN];
            // SAFETY: the region is dropped before the memory is read.
            let region = unsafe { photon.register(memory.as_mut_ptr(), LEN) }.unwrap();
            let to = photon.exchange(&region).unwrap()[0].at(0);
            if photon.rank() == 0 {
                assert!(matches!(event(endpoint), Event::Remote { id: 1, .. }));
                drop(region);
                memory.fill(0);
                assert!(matches!(event(endpoint), Event::Remote { id: 2, .. }));
                return assert!(
                    memory.iter().all(|&byte| byte == 0),
                    "released memory was written"
                );
            }
            region.write(0, &vec![1u8; LEN]).unwrap();
            let (landing, mut open, mut posted) = (photon.alloc(LEN).unwrap(), 0, 0);
            let mut refused = false;
            while !refused || open > 0 {
                while !refused && open < 8 {
                    let ids = Notify::local(posted);
                    let len = [LEN, 100, 50_000][posted as usize % 3];
                    let outcome = match posted % 4 {
                        0 => endpoint.get_with_completion(0, &landing, to, ids),
                        _ => {
                            endpoint.put_with_completion(0, region.source(0..len).unwrap(), to, ids)
                        }
                    };
                    outcome.unwrap();
                    (open, posted) = (open + 1, posted + 1);
                }
                match event(endpoint) {
                    Event::Local { id: 8, .. } => endpoint.notify(0, Notify::remote(1)).unwrap(),
                    Event::Local { .. } => {}
                    Event::Failed { error, .. } if error.kind() == ErrorKind::InvalidKey => {
                        refused = true
                    }
                    event => panic!("{event:?}"),
                }
                open -= 1;
            }
            endpoint.notify(0, Notify::remote(2)).unwrap();
        });
        assert!(standin.count(c"reordered") > 0, "{provider}");
    }
}

#[test]
fn on_cxi_a_put_with_an_id_crosses_once_and_a_long_one_three_times() {
    const PUTS: u64 = 100;
    for (len, crossings) in [(8, 1), (4096, 3)] {
        let Some(standin) = Standin::new(&format!("crossings-{len}")) else { return };
        standin.run("cxi", |photon, endpoint| {
            let (region, other) = (photon.alloc(2 * len).unwrap(), 1 - photon.rank());
            let to = photon.exchange(&region).unwrap()[other].at(len);
            for id in 0..PUTS {
                if id % 2 == other as u64 {
                    let source = region.source(0..len).unwrap();
                    endpoint.put_with_completion(other, source, to, Notify::remote(id)).unwrap();
                } else {
                    assert!(
                        matches!(event(endpoint), Event::Remote { id: found, .. } if found == id)
                    );
                }
            }
            photon.exchange(&region).unwrap();
        });
        // First contact, the keys, credit and goodbyes take the rest.
        let found = standin.count(c"crossings");
        assert!((crossings * PUTS..(crossings + 1) * PUTS).contains(&found), "{len}: {found}");
        assert_eq!([c"ignored_descriptors", c"reordered"].map(|name| standin.count(name)), [0, 0]);
        assert!(standin.count(c"small_keys") >= 2);
    }
}

#[test]
fn the_ranks_of_a_host_take_cxis_cards_in_turn() {
    let Some(standin) = Standin::new("cards") else { return };
    let cards = photon_backend_fabric::cards(&standin.context("cxi", 0).settings, true).unwrap();
    assert_eq!(Vec::from_iter(cards.iter().map(|card| card.merit.megabits)), [200_000; 4]);
    standin.run("cxi", |photon, endpoint| {
        let card = photon.attributes().into_iter().find(|it| it.name == "interface").unwrap().value;
        assert!(card.starts_with(&format!("cxi{}", photon.rank())), "{card}");
        endpoint.barrier(&photon::Group::ALL).unwrap();
    });
}

#[test]
fn on_cxi_a_card_without_room_refuses_a_region_and_no_region_has_a_fast_key() {
    let Some(standin) = Standin::new("room") else { return };
    let backend = Rank::open(&standin.context("cxi", 0)).unwrap();
    let mut word = 0u64;
    let start = std::ptr::NonNull::from(&mut word).cast();
    // SAFETY: the word outlives its registrations.
    let register =
        || unsafe { backend.backend.register(start, 8, photon_core::backend::Access::Remote) };
    let regions: Vec<_> = std::iter::from_fn(|| register().ok()).collect();
    assert_eq!((standin.count(c"registrations"), standin.count(c"small_keys")), (1024, 0));
    let error = register().err().unwrap();
    assert_eq!(error.kind(), ErrorKind::Exhausted);
    assert!(error.to_string().contains("register 8 bytes on cxi cxi"), "{error}");
    drop(regions);
    assert!(register().is_ok());
}
