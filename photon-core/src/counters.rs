//! What an endpoint can tell about its peers and its traffic.

use std::fmt;

/// How a peer is reached.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Route {
    /// Through shared memory.
    SharedMemory,
    /// Through the job's network backend.
    Network,
}

/// What an endpoint knows of a peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum PeerState {
    /// Neither side has talked to the other.
    Untouched,
    /// It has been contacted, and is not known to have gone.
    Active,
    /// It has finalized.
    Left,
    /// It died, or cannot be reached.
    Lost,
}

macro_rules! counters {
    ($($(#[$doc:meta])* $name:ident,)*) => {
        /// An endpoint's traffic, with one peer or with all. Only accepted posts are counted.
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        #[non_exhaustive]
        pub struct Counters {
            $($(#[$doc])* pub $name: u64,)*
        }

        impl Counters {
            /// Each counter's name and value.
            pub fn iter(&self) -> impl Iterator<Item = (&'static str, u64)> + use<> {
                [$((stringify!($name), self.$name)),*].into_iter()
            }

            pub(crate) fn add(&mut self, other: &Self) {
                $(self.$name = self.$name.wrapping_add(other.$name);)*
            }
        }
    };
}

counters! {
    /// Puts, of any form.
    puts,
    /// Gets, of any form.
    gets,
    /// Atomics.
    atomics,
    /// Messages sent.
    messages,
    /// The bytes of puts and messages.
    bytes_sent,
    /// The bytes of gets.
    bytes_fetched,
    /// Remote ids and messages received.
    received,
    /// Puts that travelled inside their ledger record.
    packed,
    /// Puts whose payload went to its place first, followed by a record.
    two_put,
    /// Records that carried only an id: empty puts, and the remote ids of gets and atomics.
    id_only,
    /// Operations that the target's CPU carried out, on request.
    served,
    /// Puts, gets, atomics and messages that took shared memory.
    over_shared_memory,
    /// Puts, gets, atomics and messages that took the network.
    over_network,
    /// Network writes that carried ledger records.
    ledger_writes,
    /// Network writes that carried only credit, arrival marks or a heartbeat.
    credit_writes,
    /// Bytes of network memory registered for ledgers and control rings.
    registered_bytes,
    /// Posts refused with `Busy`.
    refusals,
    /// Operations that ended in an error.
    failures,
    /// Times that a peer's progress thread was woken because its program did not answer.
    nudges,
    /// Times that the endpoint was armed for sleep. It is 0 for a single peer.
    sleeps,
}

/// The counters that are not 0, as `name=value`.
impl fmt::Display for Counters {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut separator = "";
        for (name, value) in self.iter().filter(|&(_, value)| value != 0) {
            write!(f, "{separator}{name}={value}")?;
            separator = " ";
        }
        Ok(())
    }
}
