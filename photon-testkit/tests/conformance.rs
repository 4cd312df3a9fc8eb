//! The conformance suite on shared memory, and on simulated devices of every kind.

use photon_core::backend::{Atomics, Capabilities, Immediate};
use photon_testkit::conformance;
use photon_testkit::conformance::Target;
use photon_testkit::sim::{CAPABLE, Damage, Datagrams, Faults, Tamper};

fn device(immediate: Immediate, ordered_writes: bool, atomics: Atomics) -> Capabilities {
    Capabilities { immediate, ordered_writes, atomics, ..CAPABLE }
}

fn simulated(capabilities: Capabilities) -> Target {
    Target::simulated(capabilities, Faults::default()).scale(0.1)
}

conformance!(shared_memory, Target::processes("shm").with_huge_transfer());
photon_testkit::trials!(trials, Target::processes("shm"));
photon_testkit::shared_memory_trials!(shared_memory_trials, Target::processes("shm"));

conformance!(
    ordered_64_bits_coherent,
    simulated(Capabilities { costly_posts: true, ..CAPABLE })
        .with_datagrams(Datagrams::new(1472, false, 0))
);
conformance!(
    ordered_32_bits_small_transfers,
    simulated(Capabilities {
        max_transfer: 1000,
        ..device(Immediate::Bits32, true, Atomics::Device)
    })
    .with_datagrams(Datagrams::new(256, true, 4))
);
conformance!(
    ordered_no_immediates_no_inline,
    simulated(Capabilities { inline: 0, ..device(Immediate::None, true, Atomics::None) })
);
conformance!(
    unordered_64_bits_no_descriptor,
    Target::simulated(
        device(Immediate::Bits64, false, Atomics::None),
        Faults { descriptors: false, ..Faults::default() }
    )
    .scale(0.1)
);
conformance!(
    unordered_32_bits_aligned_reads,
    simulated(Capabilities {
        read_alignment: 4,
        ..device(Immediate::Bits32, false, Atomics::Device)
    })
);
conformance!(unordered_no_immediates, simulated(device(Immediate::None, false, Atomics::Coherent)));
conformance!(
    three_rails,
    simulated(Capabilities { max_transfer: 40_000, ..CAPABLE }).cards(3).env("PHOTON_RAILS", "all")
);
conformance!(
    two_unordered_rails,
    simulated(device(Immediate::None, false, Atomics::Device))
        .cards(2)
        .env("PHOTON_RAILS", 2)
        .only(&["put::", "get::", "long_messages::", "threads::"])
);
conformance!(
    a_card_for_each_endpoint,
    simulated(device(Immediate::Bits32, true, Atomics::Device)).cards(2).only(&["threads::"])
);

conformance!(
    #[should_panic(expected = "first wrong")]
    the_suite_catches_a_transport_that_corrupts,
    Target::simulated(CAPABLE, corrupting()).only(&["put::any_size"])
);

fn corrupting() -> Faults {
    let tamper = Some(Tamper { damage: Damage::Corrupt, min_len: 4096, every: 5 });
    Faults { tamper, ..Faults::default() }
}
