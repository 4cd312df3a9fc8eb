//! Shared memory on a host that grants little.

use rustix::process::{DumpableBehavior, Resource, geteuid, set_dumpable_behavior};

use super::limits::{SHARED_MEMORY_DESCRIPTORS, assert_names_the_descriptor_limit};
use super::prelude::*;
use crate::scratch::Scratch;

/// A get of this length goes through the kernel, where that is allowed.
const LEN: usize = 64 << 10;

/// A process that is not dumpable can be traced or read by no ordinary user, not even its own.
pub fn an_ordinary_user_needs_no_locked_memory_and_no_ptrace(launch: &Launch) {
    process::limit(Resource::Memlock, Some(64 << 10));
    if geteuid().is_root() && !process::become_user(process::USERS[0]) {
        crate::missing("the right to change users");
    }
    set_dumpable_behavior(DumpableBehavior::NotDumpable).unwrap();
    let r = &mut launch.join();
    for own_memory in [false, true] {
        r.own_memory = own_memory;
        work_out(r);
    }
    let ((inbox, all), mut found) = (r.expose(LEN), vec![0u8; LEN]);
    inbox.write(0, &pattern(r.me, LEN)).unwrap();
    r.barrier();
    r.endpoint.get(r.next, &mut found, all[r.next].at(0)).unwrap();
    assert_same(&found, &pattern(r.next, LEN));
    r.barrier();
}

pub fn with_ptrace() -> bool {
    let scope = std::fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope").unwrap_or_default();
    let allowed = matches!((scope.trim(), geteuid().is_root()), ("" | "0", _) | ("1" | "2", true));
    if !allowed {
        crate::missing("ptrace permission between its processes");
    }
    allowed
}

pub fn with_ptrace_a_get_reads_the_own_memory_of_a_stopped_rank(launch: &Launch) {
    let r = &mut launch.join();
    r.own_memory = true;
    let ((inbox, all), data) = (r.expose(LEN), pattern(3, LEN));
    inbox.write(0, &data).unwrap();
    wire_up_all(r);
    let processes = launch.processes();
    if r.me == 0 {
        let mut found = vec![0u8; LEN - 5];
        r.endpoint.flush(1).unwrap();
        let served = r.endpoint.counters(1).served;
        processes[1].stop();
        // Among so many, the owner is asked for one.
        for _ in 0..100 {
            found.fill(0);
            r.endpoint.get(1, &mut found, all[1].at(5)).unwrap();
            assert_same(&found, &data[5..]);
        }
        assert!(r.endpoint.counters(1).served > served);
        found.fill(0);
        processes[1].resume();
        r.endpoint.flush(1).unwrap();
        r.endpoint.get(1, &mut [0u8; 8], all[1].at(0)).unwrap();
        assert!(found.iter().all(|&byte| byte == 0), "the owner's late answer has landed");
    }
    r.barrier();
}

pub fn with_a_small_dev_shm() -> bool {
    Scratch::private().is_some()
}

/// The 16 ranks touch 256 MiB together, or with `TRIALS_FULL` each.
pub fn a_small_dev_shm_does_not_matter(launch: &Launch) {
    let room = rustix::fs::statvfs("/dev/shm").unwrap();
    assert_eq!(room.f_blocks * room.f_frsize, 64 << 20);
    let (r, mebibytes) = (&mut launch.join(), if super::is_full() { 256 } else { 16 });
    let ((inbox, all), next, data) = (r.expose(mebibytes << 20), r.next, pattern(6, 1 << 20));
    for index in 0..mebibytes {
        r.endpoint.put(next, &data, all[next].at(index << 20)).unwrap();
    }
    r.endpoint.flush(next).unwrap();
    r.endpoint.barrier(&Group::ALL).unwrap();
    (0..mebibytes).for_each(|index| assert_holds(&inbox, index << 20, &data));
    assert_eq!(std::fs::read_dir("/dev/shm").unwrap().count(), 0);
    r.barrier();
}

pub fn limits_on_file_size_and_address_space_are_named(launch: &Launch) {
    const LARGE: usize = 256 << 20;
    // Only one rank has the limit, and both hear of it.
    process::limit(Resource::Fsize, (launch.me == 1).then_some(1 << 20));
    assert_says(&launch.try_join(&[]).err().unwrap(), ErrorKind::Exhausted, "`ulimit -f");
    process::limit(Resource::Fsize, Some(LARGE as u64));
    let r = &mut launch.try_join(&[("PHOTON_MAX_MESSAGE", "1G")]).unwrap();
    assert_says(&r.photon.alloc(LARGE).unwrap_err(), ErrorKind::Exhausted, "`ulimit -f");
    process::limit(Resource::Fsize, None);

    let ((inbox, all), next, message) = (r.expose(LARGE), r.next, vec![0u8; LARGE]);
    wire_up_all(r);
    process::limit(Resource::As, Some((process::status("VmSize") << 10) + LARGE as u64 / 2));
    let outcomes = [
        r.photon.alloc(LARGE).map(drop),
        r.endpoint.put_with_completion(next, "no", all[next].at(2), Notify::both(1, 1)),
        r.endpoint.send(next, &message, 1),
    ];
    for outcome in outcomes {
        assert_says(&outcome.unwrap_err(), ErrorKind::Exhausted, "`ulimit -v`");
    }
    r.barrier();

    // A receiver that cannot hold a message gives its sender up, and says why.
    if r.me == 0 {
        process::limit(Resource::As, None);
        r.post(|e| e.put_with_completion(1, "ok", all[1].at(0), Notify::remote(2)));
        r.post(|e| e.send(1, &message, 3));
        let events = [r.event(), r.event()];
        assert!(events.iter().any(|e| matches!(e, Event::Failed { peer: 1, id: Some(3), .. })));
    } else {
        assert_eq!((r.remote().id, &inbox.load(0).unwrap()), (2, b"ok\0\0"));
        let Event::PeerLost { error, .. } = r.event() else { panic!("the message is not missed") };
        assert_says(&error, ErrorKind::Exhausted, "`ulimit -v`");
    }
}

/// Each rank puts into regions that it and its neighbour allocate and free, and takes messages out of them.
pub fn freed_regions_do_not_stay_mapped(launch: &Launch) {
    const LEN: usize = 8 << 20;
    let r = &mut launch.join();
    // Those of the arenas alone, since the allocator maps as it likes.
    let mapped = || {
        let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
        let bytes = |line: &str| {
            let mut ends = line.split(['-', ' ']).map(|end| usize::from_str_radix(end, 16));
            let start = ends.next().unwrap().unwrap();
            ends.next().unwrap().unwrap() - start
        };
        maps.lines().filter(|line| line.contains("memfd:photon")).map(bytes).sum::<usize>()
    };
    wire_up_all(r);
    r.endpoint.notify(r.me, Notify::NONE).unwrap();
    let before = mapped();
    for _ in 0..20 {
        let (region, next) = (r.photon.alloc(LEN).unwrap(), r.next);
        for (peer, theirs) in r.photon.exchange(&region).unwrap().into_iter().enumerate() {
            r.endpoint.put(peer, "x", theirs.at(LEN - 1)).unwrap();
        }
        r.post(|e| e.send_with_completion(next, region.source(0..200_000).unwrap(), 1, 2));
        r.take(|event| matches!(event, Event::Message { .. }));
        assert_eq!(r.local().id, 2);
        // Its own, two as targets, and one as a source.
        assert!(mapped() <= before + 4 * LEN, "{} MiB more", (mapped() - before) >> 20);
        r.barrier();
    }
    // The last go with no further call.
    r.spin(|_| {
        std::thread::sleep(Duration::from_millis(20));
        (mapped() <= before).then_some(())
    });
    r.barrier();
}

/// Rank 1 gets one descriptor more each time, until the job starts.
pub fn init_names_the_descriptor_limit_wherever_it_strikes(launch: &Launch) {
    let held = process::descriptors();
    let limits = (0..).filter(|number| !held.contains(number));
    for (spare, limit) in (0..=SHARED_MEMORY_DESCRIPTORS).zip(limits) {
        process::limit(Resource::Nofile, (launch.me == 1).then_some(limit as u64));
        match launch.try_join(&[]) {
            Ok(_) => assert_eq!(spare, SHARED_MEMORY_DESCRIPTORS),
            Err(error) => assert_names_the_descriptor_limit(&error),
        }
        assert_eq!(process::descriptors(), held);
    }
    process::limit(Resource::Nofile, None);
    work_out(&mut launch.join());
}
