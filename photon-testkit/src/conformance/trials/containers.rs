//! Ranks in a cgroup of their own, which is made below the one that the test is in.

use std::path::PathBuf;

use super::prelude::*;

/// A child of this process's group for one controller. Dropping it moves the process back.
struct Child {
    folder: PathBuf,
    is_unified: bool,
}

impl Child {
    fn make(controller: &str, name: u32) -> Option<Self> {
        let groups = std::fs::read_to_string("/proc/self/cgroup").ok()?;
        let own = |wanted: &str| {
            groups.lines().find_map(|line| {
                let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
                let folder = format!("/sys/fs/cgroup/{controllers}{path}/photon-trial-{name}");
                controllers.split(',').any(|it| it == wanted).then(|| PathBuf::from(folder))
            })
        };
        let (folder, is_unified) =
            (own(controller).or_else(|| own(""))?, own(controller).is_none());
        let _ = std::fs::create_dir(&folder);
        let child = Self { folder, is_unified };
        let has_limit = !is_unified || child.folder.join(format!("{controller}.max")).exists();
        (child.folder.is_dir() && has_limit).then_some(child)
    }

    /// Sets a limit, given its file in version 1 and in version 2, and moves this process in.
    fn enter(&self, files: [&str; 2], limit: usize) {
        let file = self.folder.join(files[usize::from(self.is_unified)]);
        std::fs::write(file, limit.to_string()).unwrap();
        std::fs::write(self.folder.join("cgroup.procs"), "0").unwrap();
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        if self.folder.is_dir() {
            let _ = std::fs::write(self.folder.with_file_name("cgroup.procs"), "0");
            // It succeeds for the last to leave.
            let _ = std::fs::remove_dir(&self.folder);
        }
    }
}

/// Every rank's way into one group.
fn shared_child(launch: &Launch, controller: &str) -> Child {
    Child::make(controller, std::os::unix::process::parent_id()).unwrap_or_else(|| {
        panic!("rank {} cannot make a cgroup for {controller}", launch.me);
    })
}

pub fn with_cgroups() -> bool {
    // The name is not that of a trial that runs beside this one.
    let name = rustix::thread::gettid().as_raw_nonzero().get() as u32;
    let allowed =
        ["cpu", "memory"].iter().all(|controller| Child::make(controller, name).is_some());
    if !allowed {
        crate::missing("the right to make cgroups for CPU time and memory");
    }
    allowed
}

pub fn ranks_that_outnumber_a_cgroups_quota_are_oversubscribed(launch: &Launch) {
    let unlimited = launch.join().photon.is_oversubscribed();
    let group = shared_child(launch, "cpu");
    // A new group's period is 100 ms.
    for (microseconds, expected) in [(200_000, unlimited), (150_000, true)] {
        group.enter(["cpu.cfs_quota_us", "cpu.max"], microseconds);
        let r = &mut launch.join();
        assert_eq!(r.photon.is_oversubscribed(), expected, "{microseconds} µs");
        work_out(r);
        launch.barrier();
    }
}

pub fn alloc_names_the_cgroups_limit_before_the_kernel_kills(launch: &Launch) {
    const PIECE: usize = 65 << 20;
    let group = shared_child(launch, "memory");
    group.enter(["memory.limit_in_bytes", "memory.max"], 5 * PIECE / 2);
    let swap = [("memory.memsw.limit_in_bytes", 5 * PIECE / 2), ("memory.swap.max", 0)];
    let (file, limit) = swap[usize::from(group.is_unified)];
    // A kernel that does not account for swap has no such file.
    let _ = std::fs::write(group.folder.join(file), limit.to_string());
    let r = &mut launch.join();
    let (touched, untouched) = (r.photon.alloc(PIECE).unwrap(), r.photon.alloc(PIECE).unwrap());
    (0..PIECE).step_by(4096).for_each(|offset| touched.store(offset, 1u8).unwrap());
    let error = r.photon.alloc(PIECE).unwrap_err();
    assert_says(&error, ErrorKind::Exhausted, &format!("{}/memory.", group.folder.display()));
    drop(untouched);
    r.photon.alloc(PIECE).unwrap();
    work_out(r);
}
