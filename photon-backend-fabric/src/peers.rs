//! What a port knows of the ranks that it talks to.

use std::ptr::null_mut;

use photon_sys::clock::Moment;

use crate::ffi::fid_ep;

/// The way to one rank.
pub struct Peer {
    /// Where to post. Null until the connection is up, and once the peer is lost.
    pub endpoint: *mut fid_ep,
    /// The provider's number for the peer on that endpoint.
    pub number: u64,
    /// How many operations to it are open.
    pub open: usize,
    /// Whether the provider has ever taken a post for it.
    pub reached: bool,
    pub lost: bool,
    /// Whether the last attempt to connect lacked a descriptor.
    pub declined: bool,
}

// SAFETY: the endpoint belongs to the port that holds this.
unsafe impl Send for Peer {}

/// The peers, by rank. One that is never contacted costs a word.
#[derive(Default)]
pub struct Peers {
    by_rank: Vec<Option<Box<Peer>>>,
    /// The ranks that have an entry.
    pub known: Vec<usize>,
    /// The ranks to which a connection is being made, and since when.
    pub awaited: Vec<(usize, Moment)>,
}

impl Peers {
    #[inline]
    pub fn get(&mut self, rank: usize) -> Option<&mut Peer> {
        self.by_rank.get_mut(rank)?.as_deref_mut()
    }

    /// The entry for `rank`, which is made if there is none.
    #[inline]
    pub fn entry(&mut self, rank: usize) -> &mut Peer {
        if self.get(rank).is_none() {
            self.add(rank);
        }
        self.get(rank).expect("it was just made")
    }

    #[cold]
    fn add(&mut self, rank: usize) {
        if rank >= self.by_rank.len() {
            self.by_rank.resize_with(rank + 1, || None);
        }
        let peer = Peer {
            endpoint: null_mut(),
            number: 0,
            open: 0,
            reached: false,
            lost: false,
            declined: false,
        };
        self.by_rank[rank] = Some(Box::new(peer));
        self.known.push(rank);
    }

    pub fn start_waiting(&mut self, rank: usize) {
        if self.awaited.iter().all(|&(awaited, _)| awaited != rank) {
            self.awaited.push((rank, Moment::now()));
        }
    }

    #[inline]
    pub fn stop_waiting(&mut self, rank: usize) {
        self.awaited.retain(|&(awaited, _)| awaited != rank);
    }
}
