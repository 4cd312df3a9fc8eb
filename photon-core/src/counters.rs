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
    ($($(#[$doc:meta])* $name:ident: $stat:ident,)* ; $($(#[$own_doc:meta])* $own:ident,)*) => {
        /// An endpoint's traffic, with one peer or with all. Only accepted posts are counted.
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        #[non_exhaustive]
        pub struct Counters {
            $($(#[$doc])* pub $name: u64,)*
            $($(#[$own_doc])* pub $own: u64,)*
        }

        impl Counters {
            /// Each counter's name and value.
            pub fn iter(&self) -> impl Iterator<Item = (&'static str, u64)> + use<> {
                [$((stringify!($name), self.$name),)* $((stringify!($own), self.$own),)*].into_iter()
            }

            pub(crate) fn add(&mut self, other: &Self) {
                $(self.$name = self.$name.wrapping_add(other.$name);)*
            }

            fn of(stats: &Stats) -> Self {
                Self { $($name: stats.0[Stat::$stat as usize],)* $($own: 0,)* }
            }
        }

        #[derive(Clone, Copy)]
        pub(crate) enum Stat {
            $($stat,)*
        }

        const STATS: usize = [$(Stat::$stat),*].len();
    };
}

counters! {
    /// Puts, of any form.
    puts: Puts,
    /// Gets, of any form.
    gets: Gets,
    /// Atomics.
    atomics: Atomics,
    /// Messages sent.
    messages: Messages,
    /// Collectives entered. It is 0 for a single peer.
    collectives: Collectives,
    /// The messages that collectives sent.
    collective_messages: CollectiveMessages,
    /// The bytes of those.
    collective_bytes: CollectiveBytes,
    /// The bytes of puts and messages.
    bytes_sent: BytesSent,
    /// The bytes of gets.
    bytes_fetched: BytesFetched,
    /// Remote ids and messages received.
    received: Received,
    /// Puts that travelled inside their ledger record.
    packed: Eager,
    /// Puts whose payload went to its place first, followed by a record.
    two_put: TwoPut,
    /// Records that carried only an id: empty puts, and the remote ids of gets and atomics.
    id_only: IdOnly,
    /// Operations that the target's CPU carried out, on request.
    served: Software,
    /// Puts, gets, atomics and messages that took shared memory.
    over_shared_memory: OverSharedMemory,
    /// Puts, gets, atomics and messages that took the network.
    over_network: OverNetwork,
    /// Network writes that carried ledger records.
    ledger_writes: LedgerWrites,
    /// Network writes that carried only credit, arrival marks or a heartbeat.
    credit_writes: CreditWrites,
    /// Bytes of network memory registered for ledgers and control rings.
    registered_bytes: RegisteredBytes,
    /// Posts refused with `Busy`.
    refusals: Refusals,
    /// Operations that ended in an error.
    failures: Failures,
    /// Times that a peer's progress thread was woken because its program did not answer.
    nudges: RemoteWakeUps,
    /// Times that the endpoint was armed for sleep. It is 0 for a single peer.
    sleeps: Sleeps,
    // These are no `Stat`s, so a peer has no room for them.
    ;
    /// Datagrams and multicasts sent. This and the next three are 0 for a single peer.
    datagrams,
    /// Those that have arrived, whether or not a probe has taken them.
    datagrams_received,
    /// Those that this endpoint had no room for, because its program did not probe.
    datagrams_dropped,
    /// Those that it could not send, because their receiver had gone or was taking none.
    datagrams_unsent,
}

/// The counters as the engine has them. It can only add to them, so they decide nothing.
#[derive(Default)]
pub(crate) struct Stats([u64; STATS]);

impl Stats {
    pub fn add(&mut self, stat: Stat, count: usize) {
        self.0[stat as usize] += count as u64;
    }

    pub fn count(&mut self, stat: Stat) {
        self.add(stat, 1);
    }

    /// Counts a put, a get, an atomic or a message of `len` bytes.
    #[inline(always)]
    pub fn post(&mut self, kind: Stat, len: usize) {
        self.count(kind);
        match kind {
            Stat::Gets => self.add(Stat::BytesFetched, len),
            Stat::Atomics => {}
            _ => self.add(Stat::BytesSent, len),
        }
    }

    /// For the program: the counters of a peer that is so reached.
    pub fn read(&self, route: Route) -> Counters {
        let all = Counters::of(self);
        let posts = all.puts + all.gets + all.atomics + all.messages;
        match route {
            Route::SharedMemory => Counters { over_shared_memory: posts, ..all },
            Route::Network => Counters { over_network: posts, ..all },
        }
    }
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
