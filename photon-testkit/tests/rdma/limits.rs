//! The locked-memory limit. Root must run this without `CAP_IPC_LOCK`.

use photon::{Config, ErrorKind, Notify, Photon};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// The error of `attempt`, made under `ulimit -l 64`.
fn under_a_lock_limit<T>(attempt: impl FnOnce() -> photon::Result<T>) -> String {
    let limit = getrlimit(Resource::Memlock);
    setrlimit(Resource::Memlock, Rlimit { current: Some(64 << 10), ..limit }).unwrap();
    let outcome = attempt();
    setrlimit(Resource::Memlock, limit).unwrap();
    let error = outcome.err().expect("a process without CAP_IPC_LOCK meets the limit");
    assert_eq!(error.kind(), ErrorKind::Exhausted, "{error}");
    error.to_string()
}

#[test]
#[ignore = "needs an RDMA device"]
fn the_locked_memory_limit_is_named_with_the_bytes_wanted_and_the_remedy() {
    let start = || Photon::init(Config::from_env()?);
    let photon = start().unwrap();
    let of_alloc = under_a_lock_limit(|| photon.alloc(1 << 20));
    assert!(of_alloc.contains("cannot register 1 MiB on "), "{of_alloc}");
    assert!(photon.alloc(1 << 20).is_ok());
    // A card counts its queues against the limit, and Soft-RoCE only the first ledger.
    let of_job = under_a_lock_limit(|| start()?.endpoint(0)?.notify(0, Notify::remote(1)));
    for text in [of_alloc, of_job] {
        assert!(
            text.contains("locked-memory limit is 64 KiB. Raise it with `ulimit -l unlimited`"),
            "{text}"
        );
    }
}
