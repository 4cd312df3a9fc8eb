//! The `PHOTON_VERBS_*` settings.

use std::time::Duration;

use photon_sys::backend::time_of_tries;
use photon_sys::settings::{Kind, Setting};

const fn number(
    name: &'static str,
    default: &'static str,
    least: u64,
    most: u64,
    help: &'static str,
) -> Setting {
    Setting { name, default, kind: Kind::Number(least, most), help }
}

pub(crate) const DEVICE: Setting = Setting {
    name: "PHOTON_VERBS_DEVICE",
    default: "",
    kind: Kind::Text,
    help: "The devices to choose from, with or without a port: mlx5_0, or mlx5_0:1,mlx5_1:1",
};
pub(crate) const GID_INDEX: Setting =
    number("PHOTON_VERBS_GID_INDEX", "", 0, 255, "The entry of the port's GID table to use");
pub(crate) const MTU: Setting = Setting {
    name: "PHOTON_VERBS_MTU",
    default: "",
    kind: Kind::Number(256, 4096),
    help: "The largest packet payload, a power of two; the port's own if unset",
};
pub(crate) const SERVICE_LEVEL: Setting =
    number("PHOTON_VERBS_SERVICE_LEVEL", "0", 0, 15, "The service level of all traffic");
pub(crate) const TRAFFIC_CLASS: Setting = number(
    "PHOTON_VERBS_TRAFFIC_CLASS",
    "0",
    0,
    255,
    "The traffic class: on RoCE v2, four times the DSCP",
);
pub(crate) const PKEY: Setting = number(
    "PHOTON_VERBS_PKEY",
    "",
    1,
    0xffff,
    "The partition key; if unset, the first in which the port is a full member",
);
pub(crate) const SEND_DEPTH: Setting =
    number("PHOTON_VERBS_SEND_DEPTH", "256", 2, 1 << 15, "Work requests in flight to one peer");
pub(crate) const RECEIVE_DEPTH: Setting = number(
    "PHOTON_VERBS_RECEIVE_DEPTH",
    "4096",
    2,
    1 << 20,
    "Entries in an endpoint's shared receive queue",
);
pub(crate) const INLINE: Setting = number(
    "PHOTON_VERBS_INLINE",
    "220",
    0,
    1024,
    "The largest write that travels inside its work request",
);
pub(crate) const SIGNAL_INTERVAL: Setting = number(
    "PHOTON_VERBS_SIGNAL_INTERVAL",
    "32",
    1,
    1 << 14,
    "One in this many small writes asks for a completion",
);
pub(crate) const ACK_TIMEOUT: Setting = number(
    "PHOTON_VERBS_ACK_TIMEOUT",
    "",
    1,
    31,
    "A packet is sent again after 4.096 microseconds times 2 to this power",
);
pub(crate) const RETRY_COUNT: Setting = number(
    "PHOTON_VERBS_RETRY_COUNT",
    "",
    0,
    7,
    "How often a packet is sent again before its peer is lost",
);
pub(crate) const RNR_TIMER: Setting = number(
    "PHOTON_VERBS_RNR_TIMER",
    "12",
    0,
    31,
    "The InfiniBand code for a sender's pause when no receive is posted: 12 is 0.64 ms",
);
pub(crate) const GATHER: Setting = Setting {
    name: "PHOTON_VERBS_GATHER",
    default: "",
    kind: Kind::Switch,
    help: "Whether small puts share a work request; if unset, only where a post is a system call",
};
pub(crate) const MULTICAST: Setting = Setting {
    name: "PHOTON_VERBS_MULTICAST",
    default: "yes",
    kind: Kind::Switch,
    help: "Whether a datagram to a group goes by the network's multicast, and not by fan-out",
};

/// The variables that this backend reads.
pub const SETTINGS: &[Setting] = &[
    DEVICE,
    GID_INDEX,
    MTU,
    SERVICE_LEVEL,
    TRAFFIC_CLASS,
    PKEY,
    SEND_DEPTH,
    RECEIVE_DEPTH,
    INLINE,
    SIGNAL_INTERVAL,
    ACK_TIMEOUT,
    RETRY_COUNT,
    RNR_TIMER,
    GATHER,
    MULTICAST,
];

/// The acknowledgement timeout with which all tries of a packet take half the time in which a
/// death must be known. It stops at about a second, since every lost last packet costs that much.
pub(crate) fn ack_timeout(timeout: Duration, one_host: bool, retries: u64) -> u64 {
    let limit = if one_host { timeout.min(Duration::from_secs(2)) } else { timeout };
    (8..=18).rev().find(|&power| time_of_tries(power, retries) <= limit / 2).unwrap_or(8)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn retries_end_before_a_death_must_be_known() {
        let power = |millis, one_host| ack_timeout(Duration::from_millis(millis), one_host, 6);
        assert_eq!([power(30_000, false), power(30_000, true)], [18, 15]);
        assert_eq!([power(5_000, false), power(1, false)], [16, 8]);
    }

    #[test]
    fn on_a_wire_a_cards_retries_outlast_the_timeout() {
        let power =
            |seconds| photon_sys::backend::patient_ack_timeout(Duration::from_secs(seconds), 7);
        assert_eq!([2, 30, 60, 3600].map(power), [16, 20, 21, 22]);
    }

    #[test]
    fn every_default_is_a_legal_value() {
        let settings = photon_sys::settings::Settings::default();
        assert!(SETTINGS.iter().all(|setting| settings.check(setting).is_ok()));
    }
}
