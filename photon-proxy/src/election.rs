//! Which rank serves which, where ranks ask for a neighbour as their proxy.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;

use photon_sys::cards::{Kind, Offer};
use serde::{Deserialize, Serialize};

/// A network stack. Without `/proc` all look the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stack {
    kernel: u128,
    namespace: u64,
}

impl Stack {
    /// That of the calling thread.
    pub fn own() -> Self {
        let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
        Self {
            kernel: u128::from_str_radix(&boot.trim().replace('-', ""), 16).unwrap_or(0),
            namespace: std::fs::metadata("/proc/thread-self/ns/net").map_or(0, |it| it.ino()),
        }
    }
}

/// The best way out that a rank has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Reach {
    /// None.
    Loopback,
    /// An interface.
    Sockets,
    /// An RDMA device.
    Card,
}

impl Reach {
    /// That of a rank with these cards.
    pub fn of(offer: &Offer) -> Self {
        let of_kind = |kind| if kind == Kind::Tcp { Self::Sockets } else { Self::Card };
        offer.ways_out().map(of_kind).max().unwrap_or(Self::Loopback)
    }
}

/// What a rank that could serve or be served says of itself.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Standing {
    /// Its network stack.
    pub stack: Stack,
    /// The device and the inode of its folder for sockets, if it may write there.
    pub folder: Option<[u64; 2]>,
    /// Its way out.
    pub reach: Reach,
    /// Whether it asks for a proxy.
    pub asks: bool,
}

impl Standing {
    /// The other is on the same kernel.
    fn can_meet(&self, other: &Self) -> bool {
        self.stack == other.stack || (self.folder.is_some() && self.folder == other.folder)
    }
}

/// For each of the `ranks`, the rank whose device it uses, which may be itself.
pub fn elect(ranks: impl IntoIterator<Item = (usize, Standing)>) -> BTreeMap<usize, usize> {
    let mut kernels = BTreeMap::<_, Vec<_>>::new();
    ranks.into_iter().for_each(|it| kernels.entry(it.1.stack.kernel).or_default().push(it));
    kernels.values().flat_map(|ranks| ranks.iter().map(|it| it.0).zip(elect_among(ranks))).collect()
}

fn elect_among(ranks: &[(usize, Standing)]) -> Vec<usize> {
    let best = |of: &Standing, among: &[(usize, Standing)]| {
        let near = among.iter().filter(|(_, other)| of.can_meet(other));
        let merit = |&&(rank, other): &&(usize, Standing)| {
            (Reverse(other.reach), other.asks, other.stack != of.stack, rank)
        };
        near.min_by_key(merit).map(|&(rank, _)| rank)
    };
    // Who can meet whom is not transitive, and a rank that is served cannot serve.
    let mut holders = ranks.to_vec();
    holders.retain(|(rank, it)| !it.asks || best(it, ranks) == Some(*rank));
    let choose = |&(rank, it): &(usize, Standing)| match holders.iter().any(|it| it.0 == rank) {
        true => rank,
        false => best(&it, &holders).unwrap_or(rank),
    };
    ranks.iter().map(choose).collect()
}

#[cfg(test)]
mod tests {
    use super::Reach::*;
    use super::*;

    /// Each rank is its namespace, its folder, its reach and whether it asks.
    fn servers(ranks: &[(u64, u64, Reach, bool)]) -> Vec<usize> {
        let standing = |&(namespace, folder, reach, asks): &(u64, u64, Reach, bool)| Standing {
            stack: Stack { kernel: 1, namespace },
            folder: Some([0, folder]),
            reach,
            asks,
        };
        elect(ranks.iter().map(standing).enumerate()).into_values().collect()
    }

    #[test]
    fn where_all_ask_the_first_with_the_best_device_serves() {
        assert_eq!(servers(&[(1, 1, Card, true); 3]), [0, 0, 0]);
        assert_eq!(servers(&[(1, 1, Sockets, true), (1, 2, Card, true)]), [1, 1]);
        assert_eq!(servers(&[(1, 1, Loopback, true), (2, 1, Sockets, true)]), [1, 1]);
    }

    #[test]
    fn a_rank_that_does_not_ask_keeps_its_device_and_is_preferred() {
        assert_eq!(
            servers(&[(1, 1, Card, true), (1, 1, Card, false), (1, 1, Card, false)]),
            [1, 1, 2]
        );
    }

    #[test]
    fn each_namespace_with_a_way_out_serves_itself() {
        let [first, second] = [1, 2].map(|namespace| (namespace, 1, Sockets, true));
        assert_eq!(servers(&[first, second, first, second]), [0, 1, 0, 1]);
    }

    #[test]
    fn a_rank_that_is_served_serves_nobody() {
        let chain = [(1, 1, Card, true), (1, 2, Sockets, true), (2, 2, Loopback, true)];
        assert_eq!(servers(&chain), [0, 0, 2]);
    }
}
