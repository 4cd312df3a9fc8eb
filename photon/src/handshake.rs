//! What ranks tell each other at init.
//!
//! Every message starts with the protocol's version and says whether its sender has failed, so that
//! all ranks fail together, with the cause.

use photon_bootstrap::Bootstrap;
use photon_core::backend::Capabilities;
use photon_core::{Error, ErrorKind, Result, error};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// Changes whenever a rank could misread another: these messages, records, layouts, or a backend's
/// own. It is sent in the CPU's byte order, as records are, so mixed orders are a mismatch too.
const VERSION: u32 = 4;
const MAGIC: &[u8; 4] = b"PHTN";
/// What every init message starts with.
pub const INIT_PREFIX: [[u8; 4]; 2] = [*MAGIC, VERSION.to_ne_bytes()];

/// The kinds of error that keep their kind on other ranks.
const KINDS: [ErrorKind; 4] =
    [ErrorKind::Bootstrap, ErrorKind::Setting, ErrorKind::Unavailable, ErrorKind::Exhausted];

type Envelope<T> = std::result::Result<T, (usize, String)>;

/// A rank's first message.
#[derive(Clone, Serialize, Deserialize)]
pub struct Hello {
    /// The values of the settings on which ranks must agree.
    pub agreed: Vec<String>,
    /// The name of its sockets.
    pub name: u64,
    /// The boot id of its kernel.
    pub kernel: u128,
    /// The CPUs that it may run on, a bit each.
    pub cpus: Vec<u8>,
    /// Whether it has `membarrier`.
    pub asymmetric: bool,
    /// Rank 0's becomes the job's number.
    pub random: u64,
    /// Its time of day, in nanoseconds. Timelines start at rank 0's.
    pub time: u64,
}

/// A rank's provider, and what its network device can do.
pub type Offer = (String, Capabilities);

/// Gives this rank's message, or its failure, to all, and returns everybody's.
pub fn round<T: Serialize + DeserializeOwned>(
    bootstrap: &mut dyn Bootstrap,
    mine: Result<T>,
) -> Result<Vec<T>> {
    let all = bootstrap.allgather(&encode(&mine)?);
    mine?;
    all?.iter().enumerate().map(|(rank, bytes)| decode(rank, bytes)).collect()
}

/// Writes one rank's message, or its failure.
pub fn encode<T: Serialize>(mine: &Result<T>) -> Result<Vec<u8>> {
    let envelope: Envelope<&T> = mine.as_ref().map_err(|error| {
        (KINDS.iter().position(|&kind| kind == error.kind()).unwrap_or(0), error.to_string())
    });
    postcard::to_extend(&envelope, INIT_PREFIX.concat())
        .map_err(|error| error!(Bootstrap, "cannot encode a message for init: {error}"))
}

/// Reads one rank's message.
pub fn decode<T: DeserializeOwned>(rank: usize, bytes: &[u8]) -> Result<T> {
    let garbled = || {
        error!(Bootstrap, "rank {rank} sent something other than Photon's init message")
            .with_peer(rank)
    };
    let versioned = bytes.strip_prefix(MAGIC).and_then(|rest| rest.split_first_chunk());
    let (version, body) = versioned.ok_or_else(garbled)?;
    let version = u32::from_ne_bytes(*version);
    if version != VERSION {
        return Err(error!(
            Bootstrap,
            "rank {rank} speaks version {version} of Photon's protocol, and this rank version \
             {VERSION}: build all ranks against one release"
        )
        .with_peer(rank));
    }
    let envelope: Envelope<T> = postcard::from_bytes(body).map_err(|_| garbled())?;
    envelope.map_err(|(kind, text)| {
        let kind = KINDS.get(kind).copied().unwrap_or(ErrorKind::Bootstrap);
        Error::new(kind, format!("rank {rank} failed to start: {text}")).with_peer(rank)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn another_version_is_named() {
        let bytes = [&MAGIC[..], &7u32.to_ne_bytes(), &[0, 1]].concat();
        let text = decode::<u8>(3, &bytes).unwrap_err().to_string();
        assert!(text.starts_with("rank 3 speaks version 7 of Photon's protocol"), "{text}");
    }

    #[test]
    fn stray_bytes_are_no_message() {
        let cut_short = [&MAGIC[..], &VERSION.to_ne_bytes(), &[0]].concat();
        for bytes in [&b""[..], b"hello, world", &cut_short] {
            assert_eq!(decode::<u8>(0, bytes).unwrap_err().kind(), ErrorKind::Bootstrap);
        }
    }
}
