//! The conformance suite on libfabric's three TCP providers, over loopback, and on the stand-in for four others.

mod standin;

use photon_testkit::conformance;
use photon_testkit::conformance::Target;

fn on(provider: &str) -> Option<Target> {
    const LIBRARY: &str = "PHOTON_FABRIC_LIBRARY";
    let library = std::env::var(LIBRARY).unwrap_or_default();
    let mut settings = photon_sys::settings::Settings::default();
    settings.set(LIBRARY, &library);
    if let Err(why) = photon_backend_fabric::survey(&settings) {
        photon_testkit::missing(&format!("libfabric: {why}"));
        return None;
    }
    Some(Target::processes("fabric").env("PHOTON_FABRIC_PROVIDER", provider).env(LIBRARY, library))
}

conformance!(net, on("net"));
conformance!(tcp_rxm, on("tcp;ofi_rxm").map(|target| target.scale(0.25)));
conformance!(sockets, on("sockets").map(|target| target.scale(0.1)));

/// In these a rank may make first contact with one that has gone, of which psm3 dies.
const FATAL_ON_PSM3: &[&str] = &[
    "a_death_mid_collective",
    "a_death_fails_long_ones",
    "a_death_disturbs_no_group",
    "a_member_that_nobody_has_met",
    "a_member_that_has_finalized",
];

fn on_standin(provider: &str) -> Option<Target> {
    // Where no failure is reported, what is open to a peer that has finalized ends after a fifth of this.
    let target = Target::processes("fabric").env("PHOTON_TIMEOUT", "10s");
    let target = target.env("PHOTON_FABRIC_PROVIDER", provider);
    Some(target.env("PHOTON_FABRIC_LIBRARY", standin::library()?.display()).scale(0.02))
}

conformance!(standin_efa, on_standin("efa"));
conformance!(standin_cxi, on_standin("cxi"));
conformance!(standin_opx, on_standin("opx"));
conformance!(standin_psm3, on_standin("psm3").map(|target| target.except(FATAL_ON_PSM3)));

photon_testkit::trials!(trials, on("net").map(|target| target.scale(0.05)));
// Unlike `net`, this provider has one queue for all peers, and a poll with a deep stack.
photon_testkit::trials!(@module tcp_rxm_trials, on("tcp;ofi_rxm").map(|target| target.scale(0.05));
    descriptors::a_pair_works_after_a_moment_without_descriptors[4];
    guest::no_call_needs_16_kib_of_stack[3];
    pressure::a_flood_to_stopped_peers_does_not_hold_up_a_healthy_one[8];
);
