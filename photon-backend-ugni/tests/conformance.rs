//! The conformance suite and the trials, between processes that load the stand-in.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use photon_testkit::conformance::Target;

fn standin() -> Target {
    static JOBS: AtomicU32 = AtomicU32::new(0);
    let cookie = std::process::id() << 8 | JOBS.fetch_add(1, Relaxed);
    Target::processes("ugni")
        .env("PHOTON_UGNI_LIBRARY", ugni_standin::path().display())
        .env("PMI_GNI_COOKIE", format!("{cookie}:1"))
        .env("PMI_GNI_PTAG", format!("{}:2", ugni_standin::PTAG))
        .scale(0.1)
}

photon_testkit::conformance!(ugni, standin());

// uGNI has no descriptors or sockets, so those trials would try the stand-in's.
photon_testkit::trials!(trials, standin().scale(0.01), without descriptors);
