//! Tests on a real RDMA device, of the backend that the `PHOTON_*` variables choose.
//! `scripts/suites/rdma` runs them.

mod costs;
mod dapl;
mod datagrams;
mod limits;
mod link;
mod pair;
mod ports;
mod rails;
mod rig;
mod rxm;
mod strict;
mod verbs;

use photon_testkit::conformance::Target;

/// The counts suit Soft-RoCE under emulation. `RDMA_SCALE=1` gives those of shared memory.
fn target() -> Target {
    let backend = std::env::var("PHOTON_BACKEND").expect("PHOTON_BACKEND names the backend");
    let scale = std::env::var("RDMA_SCALE").map_or(0.01, |scale| scale.parse().expect("a factor"));
    Target::processes(&backend).scale(scale)
}

photon_testkit::conformance!(
    #[ignore = "needs an RDMA device"]
    conformance,
    target()
);
photon_testkit::trials!(
    #[ignore = "needs an RDMA device"]
    trials,
    target()
);
