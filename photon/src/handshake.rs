//! What ranks tell each other at init.
//!
//! Every message starts with the protocol's version and says whether its sender has failed, so that
//! all ranks fail together, with the cause.

use photon_bootstrap::Bootstrap;
use photon_core::backend::Capabilities;
use photon_core::backend::datagram::DatagramSupport;
use photon_core::{Error, ErrorKind, Result, error};
use photon_sys::cgroup::Quota;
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

/// A rank's first message. What a host's ranks have in common comes first, and so travels once.
#[derive(Clone, Serialize, Deserialize)]
pub struct Hello {
    /// The values of the settings on which ranks must agree.
    pub agreed: Vec<String>,
    /// Whether it can fetch addresses from the launcher when it needs them.
    pub fetches: bool,
    /// Whether it has `membarrier`.
    pub asymmetric: bool,
    /// Whether it asks for a proxy.
    pub proxy: bool,
    /// The cards that it could use.
    pub cards: photon_sys::cards::Offer,
    /// The boot id of its kernel.
    pub kernel: u128,
    /// Its user's number, and the namespace of that.
    pub user: (u32, u64),
    /// The limits of its cgroups on CPU time.
    pub quotas: Vec<Quota>,
    /// The CPUs that it may run on, a bit each.
    pub cpus: Vec<u8>,
    /// Its time of day, in nanoseconds. Timelines start at rank 0's.
    pub time: u64,
    /// The name of its sockets.
    pub name: u64,
    /// Rank 0's becomes the job's number.
    pub random: u64,
}

/// A rank's second message, in the same order.
#[derive(Clone, Serialize, Deserialize)]
pub struct Report {
    /// Its network, if it has opened one.
    pub offer: Option<Offer>,
    /// The first rank that it can share memory with, which stands for their host.
    pub host: u32,
    /// Its endpoints' addresses, unless peers fetch them.
    pub addresses: Vec<u8>,
}

/// A rank's network.
#[derive(Clone, Serialize, Deserialize)]
pub struct Offer {
    /// The values on which ranks must agree.
    pub agreed: Vec<String>,
    /// What its device can do.
    pub capabilities: Capabilities,
    /// Its datagrams.
    pub datagrams: DatagramSupport,
}

impl Offer {
    /// What both can do.
    pub fn least(mut self, other: Self) -> Self {
        self.capabilities = self.capabilities.least(other.capabilities);
        Self { datagrams: self.datagrams.least(other.datagrams), ..self }
    }
}

/// Compares a list of values on every rank with rank 0's.
#[derive(Default)]
pub struct Agreement {
    first: Vec<String>,
    /// The first rank whose list differs.
    dissent: Option<(usize, Vec<String>)>,
}

impl Agreement {
    pub fn add(&mut self, rank: usize, values: Vec<String>) {
        if rank == 0 {
            self.first = values;
        } else if self.dissent.is_none() && values != self.first {
            self.dissent = Some((rank, values));
        }
    }

    /// `names` says what each value is.
    pub fn check(self, names: impl IntoIterator<Item = impl ToString>) -> Result<()> {
        let Some((rank, values)) = self.dissent else { return Ok(()) };
        let at = self.first.iter().zip(&values).take_while(|(first, value)| first == value).count();
        let name = names.into_iter().nth(at).map_or("the network".into(), |name| name.to_string());
        let [first, value] = [&self.first, &values].map(|all| all.get(at).map_or("none", |it| it));
        Err(error!(
            Setting,
            "the ranks disagree on {name}: it is {first} on rank 0 and {value} on rank {rank}"
        ))
    }
}

/// Gives this rank's message, or its failure, to all. Everybody's are read one by one, as a job may have many.
pub fn round<T: Serialize + DeserializeOwned>(
    bootstrap: &mut dyn Bootstrap,
    mine: Result<T>,
) -> Result<impl Iterator<Item = Result<T>> + use<T>> {
    let all = bootstrap.allgather(&encode(&mine)?);
    if let (Err(gone), Err(own)) = (&all, &mine)
        && gone.kind() == ErrorKind::PeerLost
        && own.kind() != ErrorKind::Setting
    {
        // A neighbour that has died looks like a rank of another host, which may be all that went wrong here.
        let both = error!(PeerLost, "{gone}. This rank could not start either: {own}");
        return Err(gone.peer().into_iter().fold(both, Error::with_peer));
    }
    mine?;
    Ok(all?.into_iter().enumerate().map(|(rank, bytes)| decode(rank, &bytes)))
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
    fn a_death_is_named_before_a_failure_that_it_may_have_caused() {
        struct Bereft;
        impl Bootstrap for Bereft {
            fn name(&self) -> &'static str {
                "bereft"
            }
            fn rank(&self) -> usize {
                0
            }
            fn size(&self) -> usize {
                2
            }
            fn allgather(&mut self, _: &[u8]) -> Result<Vec<Vec<u8>>> {
                Err(error!(PeerLost, "rank 1 has exited").with_peer(1))
            }
        }
        let failure = |own| round::<u8>(&mut Bereft, Err(own)).err().unwrap();
        let both = failure(error!(Unavailable, "no network"));
        assert_eq!((both.kind(), both.peer()), (ErrorKind::PeerLost, Some(1)));
        assert!(both.to_string().ends_with("no network"), "{both}");
        assert_eq!(failure(error!(Setting, "a wrong value")).kind(), ErrorKind::Setting);
    }

    #[test]
    fn stray_bytes_are_no_message() {
        let cut_short = [&MAGIC[..], &VERSION.to_ne_bytes(), &[0]].concat();
        for bytes in [&b""[..], b"hello, world", &cut_short] {
            assert_eq!(decode::<u8>(0, bytes).unwrap_err().kind(), ErrorKind::Bootstrap);
        }
    }
}
