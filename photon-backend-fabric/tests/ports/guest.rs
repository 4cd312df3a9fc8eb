//! What loading and using libfabric leaves of the process.

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};
use std::ffi::c_void;
use std::fs::{read_dir, read_to_string};
use std::process::Command;
use std::time::{Duration, Instant};

use crate::rig::*;

/// Whether this is a process in which only `test` runs. If not, runs it in one.
fn alone(test: &str) -> bool {
    let alone = std::env::var_os("FABRIC_TEST_ALONE").is_some();
    if !alone {
        let mut command = Command::new(std::env::current_exe().unwrap());
        let output =
            command.args(["--exact", test]).env("FABRIC_TEST_ALONE", "1").output().unwrap();
        let report = String::from_utf8_lossy(&output.stdout);
        assert!(output.status.success() && report.contains("1 passed"), "{report}");
    }
    alone
}

/// A signal set in the status of each thread, by thread.
fn signal_sets(field: &str) -> BTreeMap<std::ffi::OsString, u64> {
    let read = |task: std::fs::DirEntry| {
        let status = read_to_string(task.path().join("status")).ok()?;
        let set = status.lines().find_map(|line| line.strip_prefix(field))?;
        Some((task.file_name(), u64::from_str_radix(set.trim(), 16).unwrap()))
    };
    read_dir("/proc/self/task").unwrap().flatten().filter_map(read).collect()
}

/// The address of each signal's handler.
fn handlers() -> Vec<usize> {
    // SAFETY: an all-zero action is valid, and the call only reads.
    let handler = |signal| unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &mut action);
        action.sa_sigaction
    };
    (1..32).map(handler).collect()
}

#[test]
fn signals_and_the_environment_are_left_as_they_were() {
    if alone("guest::signals_and_the_environment_are_left_as_they_were") {
        // The harness's thread blocks every signal until it has returned from starting this one.
        let deadline = Instant::now() + Duration::from_secs(10);
        while BTreeSet::from_iter(signal_sets("SigBlk:").into_values()).len() > 1 {
            assert!(Instant::now() < deadline, "the threads' masks differ from the start");
            std::thread::yield_now();
        }
        let state = || (handlers(), std::env::vars_os().collect::<Vec<_>>());
        let (before, threads) = (state(), signal_sets("SigBlk:"));
        for provider in providers(&PROVIDERS) {
            let mut job = Job::new(provider, 2);
            let (ours, theirs) = (job.0[0].memory([1]), job.0[1].memory([0]));
            job.wire_up(0, 1, &ours, &theirs);
            assert_eq!(state(), before);
            for (thread, blocked) in signal_sets("SigBlk:") {
                match threads.get(&thread) {
                    Some(&earlier) => assert_eq!(blocked, earlier),
                    None => assert_ne!(blocked & 1 << (libc::SIGINT - 1), 0),
                }
            }
            drop(job);
        }
    }
}

#[test]
fn a_job_on_one_host_listens_on_loopback_only() {
    if alone("guest::a_job_on_one_host_listens_on_loopback_only") {
        for provider in providers(&PROVIDERS) {
            let _job = Job::new(provider, 1);
            let links = read_dir("/proc/self/fd").unwrap().flatten();
            let ours: Vec<_> = links.filter_map(|link| link.path().read_link().ok()).collect();
            let tables = ["tcp", "tcp6", "udp", "udp6"];
            let tables =
                tables.map(|t| read_to_string(format!("/proc/net/{t}")).unwrap_or_default());
            let sockets = tables.iter().flat_map(|table| table.lines().skip(1));
            let sockets = sockets.map(|line| line.split_whitespace().collect::<Vec<_>>());
            let bound: Vec<_> = sockets
                .filter(|fields| ours.contains(&format!("socket:[{}]", fields[9]).into()))
                .map(|fields| fields[1])
                .collect();
            let loopback = format!("{:08X}:", u32::from_ne_bytes([127, 0, 0, 1]));
            assert!(
                !bound.is_empty() && bound.iter().all(|a| a.starts_with(&loopback)),
                "{bound:?}"
            );
        }
    }
}

#[test]
fn a_forked_child_drops_everything_without_harm_to_its_parent() {
    if alone("guest::a_forked_child_drops_everything_without_harm_to_its_parent") {
        for provider in providers(&PROVIDERS) {
            let mut job = Job::new(provider, 2);
            let (ours, theirs) = (job.0[0].memory([1]), job.0[1].memory([0]));
            job.wire_up(0, 1, &ours, &theirs);
            let mut status = -1;
            // SAFETY: the child only drops its copies and exits.
            unsafe {
                let child = libc::fork();
                if child == 0 {
                    libc::alarm(20);
                    drop((ours, theirs, job));
                    libc::_exit(0);
                }
                libc::waitpid(child, &mut status, 0);
            }
            assert_eq!(status, 0);
            job.write(0, ours.write(1, theirs.remote(0), 1));
            assert_eq!(job.done(0), (1, Ok(())));
            drop(job);
        }
    }
}

thread_local! {
    /// Runs in each of this thread's calls of `calloc`, except those that it makes itself.
    static HOOK: Cell<Option<*mut dyn FnMut()>> = const { Cell::new(None) };
}

/// Stands in for the C library's, as an allocator that registers its new pages would.
#[unsafe(no_mangle)]
extern "C" fn calloc(count: usize, size: usize) -> *mut c_void {
    unsafe extern "C" {
        safe fn __libc_calloc(count: usize, size: usize) -> *mut c_void;
    }
    if let Some(hook) = HOOK.take() {
        // SAFETY: the test takes the hook away before it is gone.
        unsafe { (*hook)() };
        HOOK.set(Some(hook));
    }
    __libc_calloc(count, size)
}

#[test]
fn an_allocators_hook_registers_memory_inside_the_providers_own_calls() {
    for provider in providers(&PROVIDERS) {
        let mut job = Job::new(provider, 2);
        let backend = job.0[0].backend.clone();
        let theirs = job.0[1].memory([6]);
        let (mut hooked, mut turns) = (None, 0..20);
        let hook: &mut dyn FnMut() = &mut || {
            if turns.next().is_some() {
                drop(Memory::new(&*backend, [0]));
                hooked.get_or_insert_with(|| Memory::new(&*backend, [0]));
            }
        };
        // SAFETY: only the lifetime changes, and the hook is taken away below.
        HOOK.set(Some(unsafe { std::mem::transmute::<&mut dyn FnMut(), *mut dyn FnMut()>(hook) }));
        let ours = Memory::new(&*backend, [0]);
        job.wire_up(1, 0, &theirs, &ours);
        HOOK.set(None);
        let hooked = hooked.expect("the provider should have allocated");
        job.write(1, theirs.write(0, hooked.remote(0), 1));
        assert_eq!((job.done(1), hooked.word(0)), ((1, Ok(())), 6));
        drop(job);
    }
}
