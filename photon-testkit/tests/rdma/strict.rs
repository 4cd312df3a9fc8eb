//! Verbs on a driver with other cards' limits. These need `strict.c` preloaded.

use crate::pair::pair;
use crate::rig::Rig;

#[test]
#[ignore = "needs an RDMA device"]
fn a_driver_that_grants_no_inline_bytes_and_takes_no_empty_receive_carries_small_puts() {
    assert_eq!(Rig::new(1, &[]).0[0].attribute("inline_size"), "0");
    // The receives have to be posted again, too.
    pair(
        |config, _| config.set("PHOTON_VERBS_RECEIVE_DEPTH", 16).set("PHOTON_VERBS_GATHER", "no"),
        |rank| rank.stream(40, 8),
    );
}
