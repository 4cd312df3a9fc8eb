//! What loading and using libfabric leaves of the process.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::collections::BTreeMap;
use std::fs::{read_dir, read_to_string};
use std::process::Command;

use photon_core::backend::*;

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
        let state = || (handlers(), std::env::vars_os().collect::<Vec<_>>());
        let (before, threads) = (state(), signal_sets("SigBlk:"));
        for provider in providers(&PROVIDERS) {
            let mut job = Job::new(provider, 2);
            let (ours, theirs) = (job.0[0].memory([1]), job.0[1].memory([0]));
            job.greet(0, 1, &ours, &theirs);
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
            job.greet(0, 1, &ours, &theirs);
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

/// An allocator that runs this thread's hook once, as one that registers its new pages would.
struct Hooked;

thread_local! {
    static HOOK: Cell<Option<*mut dyn FnMut()>> = const { Cell::new(None) };
}

// SAFETY: it defers to the system's allocator.
unsafe impl GlobalAlloc for Hooked {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the test takes the hook away before it is gone.
        unsafe {
            HOOK.take().inspect(|&hook| (*hook)());
            System.alloc(layout)
        }
    }

    unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
        // SAFETY: `alloc` took it from there.
        unsafe { System.dealloc(memory, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Hooked = Hooked;

#[test]
fn an_allocators_hook_registers_memory_inside_a_ports_own_call() {
    for provider in providers(&PROVIDERS) {
        let mut job = Job::new(provider, 2);
        let theirs = job.0[1].memory([6]);
        let Rank { port, backend, .. } = &mut job.0[0];
        let mut ours = None;
        let hook: &mut dyn FnMut() = &mut || {
            drop(Memory::new(&**backend, [0]));
            ours = Some(Memory::new(&**backend, [0]));
        };
        // SAFETY: only the lifetime changes, and the hook is gone two lines down.
        HOOK.set(Some(unsafe { std::mem::transmute::<&mut dyn FnMut(), *mut dyn FnMut()>(hook) }));
        Port::connect(&mut **port, 1).unwrap();
        assert!(HOOK.take().is_none(), "connecting should have allocated");
        let ours = ours.unwrap();
        job.greet(1, 0, &theirs, &ours);
        assert_eq!(ours.word(0), 6);
        drop(job);
    }
}
