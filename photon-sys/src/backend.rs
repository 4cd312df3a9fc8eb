//! Opening a network backend, and what its connections say first.
//!
//! A backend crate exports these items:
//!
//! - `const SETTINGS: &[Setting]`, the `PHOTON_*` variables that it reads;
//! - `fn open(&Context) -> Result<Box<dyn Backend>>`;
//! - `fn survey(&Settings) -> Result<Vec<Device>>`, for `photon info`. Its error says why the
//!   backend is unavailable, and the remedy;
//! - `fn cards(&Settings) -> Result<Vec<Card>>`, if it has several to [choose](crate::cards) from.

use std::time::Duration;

use crate::settings::{Kind, Setting, Settings};

/// The setting behind [`Context::timeout`], for a library that has to be told before any backend opens.
pub const TIMEOUT: Setting = Setting {
    name: "PHOTON_TIMEOUT",
    default: "30s",
    kind: Kind::Time,
    help: "how long init and finalize wait, and how long a peer on a network may be silent",
};

/// What a backend is told when it opens.
#[derive(Clone, Debug)]
pub struct Context {
    /// This process's rank.
    pub rank: usize,
    /// The number of ranks.
    pub size: usize,
    /// This rank's index among those of its kernel, which may share its cards.
    pub local_rank: usize,
    /// The number of those.
    pub local_size: usize,
    /// How many ports will be opened.
    pub endpoints: usize,
    /// A random number that the job's ranks share. Connections that do not know it are refused.
    pub job: u64,
    /// Whether all ranks share one network stack, so that only loopback may be listened on.
    pub one_host: bool,
    /// How long a peer may stay silent.
    pub timeout: Duration,
    /// The settings in force.
    pub settings: Settings,
}

/// The most retries of a packet that InfiniBand's transport can be asked for. On Soft-RoCE it means for ever.
pub const MOST_RETRIES: u64 = 7;

/// The time for so many retries and the first try, if each waits 4.096 µs times 2 to this `power`.
pub fn time_of_tries(power: u64, retries: u64) -> Duration {
    Duration::from_nanos((4096 << power) * (retries + 1))
}

/// The least such power with which the tries outlast `timeout`, so that the device does not give a peer up
/// before Photon does. It stops at 17 s a try, since every lost last packet costs that much.
pub fn patient_ack_timeout(timeout: Duration, retries: u64) -> u64 {
    (8..22).find(|&power| time_of_tries(power, retries) >= timeout).unwrap_or(22)
}

/// What a caller says first on a connection: the job's number, then its rank.
pub fn wireup_message(job: u64, rank: usize) -> Vec<u8> {
    [job, rank as u64].map(u64::to_le_bytes).concat()
}

/// The sender of a [`wireup_message`], which may be padded, if it is one of the `size` ranks of
/// `job`.
pub fn caller(message: &[u8], job: u64, size: usize) -> Option<usize> {
    let rank = u64::from_le_bytes(*message.strip_prefix(&job.to_le_bytes())?.first_chunk()?);
    (rank < size as u64).then_some(rank as usize)
}
