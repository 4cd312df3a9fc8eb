//! What Photon leaves of the process that it runs in, and what it puts up with there.

use std::collections::BTreeMap;
use std::fs::{read_dir, read_link, read_to_string};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use photon::Stride;
use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous};
use rustix::process::{WaitOptions, waitpid};

use super::prelude::*;
use super::strangers::listeners;
use crate::stack_used;

/// The handler of each standard signal.
fn handlers() -> Vec<usize> {
    // SAFETY: an all-zero action is valid, and the call only reads.
    let handler = |signal| unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &mut action);
        action.sa_sigaction
    };
    (1..32).map(handler).collect()
}

/// The signals that each thread blocks.
fn masks() -> BTreeMap<String, u64> {
    let read = |task: std::fs::DirEntry| {
        let status = read_to_string(task.path().join("status")).ok()?;
        let mask = status.lines().find_map(|line| line.strip_prefix("SigBlk:"))?;
        Some((task.file_name().into_string().ok()?, u64::from_str_radix(mask.trim(), 16).unwrap()))
    };
    read_dir("/proc/self/task").unwrap().flatten().filter_map(read).collect()
}

/// Whether `path` is an ordinary file that still has a name, and would outlive the process.
fn is_a_file(path: &str) -> bool {
    !path.starts_with("/proc/") && std::fs::metadata(path).is_ok_and(|found| found.is_file())
}

pub fn signals_files_and_listeners_are_as_a_guest_leaves_them(launch: &Launch) {
    let own = rustix::thread::gettid().to_string();
    let state = || (handlers(), masks()[&own], std::env::vars_os().collect::<Vec<_>>());
    let (before, threads, descriptors) = (state(), masks(), process::descriptors());
    let mut r = launch.join();
    work_out(&mut r);
    assert_eq!(state(), before);
    for (thread, mask) in masks() {
        // Threads of the library take none of the program's signals.
        let blocks = |signal: i32| mask >> (signal - 1) & 1 == 1;
        let deaf = [libc::SIGINT, libc::SIGTERM, libc::SIGALRM, libc::SIGCHLD].map(blocks);
        assert!(threads.contains_key(&thread) || deaf == [true; 4], "a thread blocks {mask:x}");
        // A fault of the progress thread, which copies the program's memory, reaches its handler.
        let name = read_to_string(format!("/proc/self/task/{thread}/comm")).unwrap_or_default();
        // Its mask is read after its name, since a thread that has yet to start blocks every signal.
        assert!(name != "photon\n" || masks()[&thread] >> (libc::SIGSEGV - 1) & 1 == 0);
    }
    for number in process::descriptors_since(&descriptors) {
        let Ok(path) = read_link(format!("/proc/self/fd/{number}")) else { continue };
        assert!(!is_a_file(&path.to_string_lossy()), "{path:?} is open");
    }
    for line in read_to_string("/proc/self/maps").unwrap().lines().filter(|l| l.contains(" rw-s "))
    {
        assert!(!line.find('/').is_some_and(|start| is_a_file(&line[start..])), "{line}");
    }
    for (_, address) in listeners(&descriptors) {
        let outside = std::net::SocketAddr::try_from(address).is_ok_and(|a| !a.ip().is_loopback());
        assert!(!outside, "it listens beyond loopback");
    }
    r.barrier();
    r.photon.finalize().unwrap();
    assert_eq!(state(), before);
    // A device library's own threads may last as long as the regions that it has registered.
    let deadline = Instant::now() + r.patience;
    drop(r);
    while !masks().keys().eq(threads.keys()) {
        assert!(Instant::now() < deadline, "a thread is left");
        std::thread::sleep(Duration::from_millis(1));
    }
}

/// A library that patches `munmap` as it opens or closes a device crashes a thread that is in there.
pub fn init_and_finalize_leave_a_thread_that_maps_memory_alone(launch: &Launch) {
    static OVER: AtomicBool = AtomicBool::new(false);
    let mapper = std::thread::spawn(|| {
        let (len, flags) = (1 << 20, MapFlags::PRIVATE | MapFlags::POPULATE);
        while !OVER.load(Relaxed) {
            // SAFETY: the mapping is new, and nothing else knows it.
            unsafe {
                let start = mmap_anonymous(std::ptr::null_mut(), len, ProtFlags::WRITE, flags);
                // The C library's, which is the one that gets patched.
                assert_eq!(libc::munmap(start.unwrap(), len), 0);
            }
        }
    });
    // SAFETY: the function is longer than this, and code can be read.
    let code = || unsafe { (libc::munmap as *const [u8; 16]).read_volatile() };
    let before = code();
    for _ in 0..4 {
        let mut r = launch.join();
        wire_up_all(&mut r);
        assert_eq!(code(), before, "munmap is patched");
        r.photon.finalize().unwrap();
    }
    OVER.store(true, Relaxed);
    mapper.join().unwrap();
}

/// A handler without `SA_RESTART` runs every 100 µs, from before init until after finalize.
pub fn calls_survive_a_storm_of_signals(launch: &Launch) {
    static HANDLED: AtomicUsize = AtomicUsize::new(0);
    static OVER: AtomicBool = AtomicBool::new(false);
    extern "C" fn count(_: i32) {
        HANDLED.fetch_add(1, Relaxed);
    }
    // SAFETY: an all-zero action is valid, and the handler only counts.
    let target = unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        action.sa_sigaction = count as extern "C" fn(i32) as usize;
        libc::sigaction(libc::SIGUSR1, &action, std::ptr::null_mut());
        libc::pthread_self()
    };
    std::thread::spawn(move || {
        while !OVER.load(Relaxed) {
            // SAFETY: the target ends only with the process.
            unsafe { libc::pthread_kill(target, libc::SIGUSR1) };
            std::thread::sleep(Duration::from_micros(100));
        }
    });
    for job in 0..launch.count(10) {
        let r = &mut launch.join();
        r.own_memory = job % 2 == 1;
        work_out(r);
        let (start, pause, word) = (Instant::now(), Duration::from_millis(20), r.region(8));
        assert_eq!(r.endpoint.wait(pause), Ok(None));
        let error = r.endpoint.wait_until(&word, 0, |word| word != 0, pause).unwrap_err();
        assert!(error.kind() == ErrorKind::Timeout && start.elapsed() >= 2 * pause);
        // Rank 0 sleeps in the barrier.
        std::thread::sleep(pause * r.me as u32);
        r.endpoint.barrier(&Group::ALL).unwrap();
        r.photon.finalize().unwrap();
    }
    OVER.store(true, Relaxed);
    assert!(HANDLED.load(Relaxed) >= 10, "there was no storm");
}

pub fn a_forked_child_uses_the_memory_and_exits_without_harm(launch: &Launch) {
    let mut r = launch.join();
    let ((inbox, all), next, data) = (r.expose(10_000), r.next, pattern(4, 10_000));
    let buffer = r.photon.buffer(data.clone()).unwrap();
    r.post(|e| e.put_with_completion(next, &buffer, all[next].at(0), Notify::both(1, 2)));
    assert_eq!((r.local().id, r.remote().id), (1, 2));
    r.post(|e| e.notify(next, Notify::remote(3)));

    let mut inherited = Some((r, inbox, buffer));
    let child = process::fork(|| {
        let (r, inbox, mut buffer) = inherited.take().unwrap();
        assert_holds(&inbox, 0, &data);
        assert_same(buffer.as_slice().unwrap(), &data);
        buffer.as_mut_slice().unwrap().fill(0);
        // It is no rank, so it may not add to the parent's regions or speak for it.
        assert_says(&r.photon.alloc(64).unwrap_err(), ErrorKind::Finalized, "forked child");
        assert_says(&r.photon.exchange(&inbox).unwrap_err(), ErrorKind::Finalized, "forked child");
        r.photon.finalize().unwrap();
    });
    assert_eq!(waitpid(Some(child), WaitOptions::empty()).unwrap().unwrap().1.as_raw(), 0);

    let (mut r, inbox, buffer) = inherited.unwrap();
    r.barrier();
    assert_eq!(r.remote().id, 3);
    assert_holds(&inbox, 0, &data);
    assert_same(buffer.as_slice().unwrap(), &data);
    r.barrier();
    // The parent's pages are still the ones that its peer reaches.
    inbox.store(0, 0u64).unwrap();
    r.barrier();
    r.post(|e| e.put_with_completion(next, &buffer, all[next].at(0), Notify::remote(4)));
    assert_eq!(r.remote().id, 4);
    assert_holds(&inbox, 0, &data);
    work_out(&mut r);
}

/// First contact, errors, a peer's death and finalize are among the calls.
pub fn no_call_needs_16_kib_of_stack(launch: &Launch) {
    let r = &mut launch.join_with_short_timeout();
    let processes = launch.processes();
    let mut check = |name: &str, call: &mut dyn FnMut(&mut Rank)| {
        let used = stack_used(&mut || call(r));
        assert!(used < 16 << 10, "{name} needs {used} bytes");
    };
    check("transfers and collectives", &mut work_out);
    check("transfers in parts", &mut |r| {
        let ((inbox, all), next) = (r.expose(4096), r.next);
        let (to, stride) = (all[next].at(8), Stride { count: 9, len: 8, local: 8, remote: 16 });
        r.post(|e| e.put_strided(next, &*inbox, to, stride, Notify::NONE));
        let landing = r.region(4096);
        r.post(|e| e.get_strided(next, &landing, to, stride, Notify::NONE));
        r.post(|e| e.fence(next));
        let (signal, add) = (all[next].at(0), AtomicOp::Add(1));
        r.post(|e| e.put_with_signal(next, &[1u8; 4000], to, signal, add, Notify::NONE));
        r.endpoint.wait_until(&inbox, 0, |word| word == 1, r.patience).unwrap();
        r.endpoint.flush_all().unwrap();
        r.endpoint.put(next, "x", to.offset(5000)).unwrap_err();
        r.endpoint.allgather(&Group::ALL, &[0u8; 3000]).unwrap();
    });
    check("memory", &mut |r| drop((r.region(1 << 20), r.photon.buffer(vec![1u8; 9000]))));
    check("sleep", &mut |r| {
        assert_eq!(r.endpoint.wait(Duration::from_millis(5)), Ok(None));
        assert_eq!(r.endpoint.probe_batch(Filter::ANY, &mut Vec::new(), 9), Ok(0));
        r.endpoint.arm(Filter::ANY);
    });
    check("questions", &mut |r| drop((r.photon.attributes(), r.endpoint.counters(None))));
    launch.barrier();
    check("datagrams", &mut |r| {
        let (group, bytes) =
            (photon::MulticastAddress::new(1), vec![1u8; r.endpoint.max_datagram()]);
        r.endpoint.join_multicast(group).unwrap();
        r.endpoint.send_multicast(group, &bytes).unwrap();
        r.endpoint.send_datagram(r.next, &bytes).unwrap();
        while r.endpoint.wait_for(Filter::DATAGRAMS, Duration::from_millis(5)).unwrap().is_some() {}
        r.endpoint.leave_multicast(group).unwrap();
    });
    launch.barrier();
    if launch.me == 2 {
        launch.retire();
        processes[2].kill();
    }
    check("a death", &mut |r| {
        assert_eq!(r.take(|event| matches!(event, Event::PeerLost { .. })).peer(), Some(2));
    });
    check("recovery", &mut |r| {
        r.endpoint.barrier(&Group::ALL).unwrap_err();
        assert_eq!(r.endpoint.agree(&Group::ALL, 0).unwrap().lost, [2]);
        let group = r.endpoint.shrink(&Group::ALL).unwrap();
        r.endpoint.revoke(&group).unwrap();
    });
    launch.barrier();
    check("finalize", &mut |r| r.photon.finalize().unwrap());
}

/// Rank 1 is stopped, so that rank 0's operations stay open while their memory is dropped,
/// forgotten, and unwound past. Memory that is freed early is unmapped, or given out again.
pub fn nothing_is_freed_under_an_open_operation(launch: &Launch) {
    const LEN: usize = 1 << 18;
    let r = &mut launch.join();
    r.own_memory = true;
    let ((inbox, all), processes, data) = (r.expose(4 * LEN), launch.processes(), pattern(5, LEN));
    inbox.write(3 * LEN, &data).unwrap();
    wire_up_all(r);
    if r.me == 0 {
        processes[1].stop();
        for way in 0..3 {
            let abandoned = catch_unwind(AssertUnwindSafe(|| {
                let source = r.photon.buffer(data.clone()).unwrap();
                let mut buffer = r.photon.buffer(vec![0u8; LEN]).unwrap();
                let (region, from) = (r.photon.alloc(LEN).unwrap(), all[1].at(3 * LEN));
                let ids = Notify::local(1);
                r.post(|e| e.put_with_completion(1, &source, all[1].at(way * LEN), ids));
                r.post(|e| e.get_with_completion(1, &mut buffer, from, ids));
                r.post(|e| e.get_with_completion(1, &region, from, ids));
                match way {
                    0 => drop((source, buffer, region)),
                    1 => std::mem::forget((source, buffer, region)),
                    _ => resume_unwind(Box::new(())),
                }
            }));
            assert_eq!(abandoned.is_err(), way == 2);
        }
        let successors = vec![vec![0u8; LEN]; 12];
        processes[1].resume();
        (0..9).for_each(|_| assert_eq!(r.local().len, LEN));
        r.endpoint.flush(1).unwrap();
        successors.iter().for_each(|successor| assert_same(successor, &[0; LEN]));
    }
    r.barrier();
    if r.me == 1 {
        assert_holds(&inbox, 0, &data.repeat(4));
    }
}
