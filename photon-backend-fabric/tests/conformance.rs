//! The conformance suite on libfabric's three TCP providers, over loopback.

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

photon_testkit::trials!(trials, on("net").map(|target| target.scale(0.05)));
// Unlike `net`, this provider has one queue for all peers, and a poll with a deep stack.
photon_testkit::trials!(@module tcp_rxm_trials, on("tcp;ofi_rxm").map(|target| target.scale(0.05));
    descriptors::a_pair_works_after_a_moment_without_descriptors[4];
    guest::no_call_needs_16_kib_of_stack[3];
    pressure::a_flood_to_stopped_peers_does_not_hold_up_a_healthy_one[8];
);
