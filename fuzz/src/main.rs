//! Gives libFuzzer's inputs to the target that `FUZZ_TARGET` names.
//!
//! The targets are those that the tests run on seeded inputs.
#![no_main]

#[path = "../../photon-testkit/tests/model/parsers/mod.rs"]
#[allow(dead_code, unused_imports)]
mod parsers;
#[path = "../../photon-testkit/tests/model/world.rs"]
#[allow(dead_code)]
mod world;

use std::sync::LazyLock;

static TARGET: LazyLock<fn(&[u8]) -> bool> =
    LazyLock::new(|| match std::env::var("FUZZ_TARGET").as_deref() {
        Ok("records") => parsers::records,
        Ok("messages") => parsers::messages,
        Ok("datagrams") => parsers::datagrams,
        Ok("pmi-client") => parsers::pmi_client,
        Ok("pmi-server") => parsers::pmi_server,
        Ok("settings") => parsers::settings,
        _ => panic!("FUZZ_TARGET must name a target; scripts/fuzz lists them"),
    });

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    TARGET(input);
});
