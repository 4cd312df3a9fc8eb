//! The errors that several parts of the engine give.

use std::fmt::{Arguments, Display};

use crate::{Error, error};

#[cold]
pub fn outside(peer: usize, offset: impl Display, len: usize, size: u64) -> Error {
    error!(
        OutOfBounds,
        "{len} bytes at offset {offset} do not fit rank {peer}'s region of {size} bytes"
    )
    .with_peer(peer)
}

#[cold]
pub fn stale(peer: usize) -> Error {
    error!(InvalidKey, "the key names no region of rank {peer}: it was released, or never existed")
        .with_peer(peer)
}

#[cold]
pub fn left(peer: usize) -> Error {
    error!(PeerLeft, "rank {peer} has finalized").with_peer(peer)
}

#[cold]
pub fn garbage(peer: usize, ring: &str) -> Error {
    error!(PeerLost, "rank {peer} is given up: its {ring} holds bytes that are no record")
        .with_peer(peer)
}

#[cold]
pub fn no_memory(to: Arguments<'_>) -> Error {
    error!(Exhausted, "there is no memory to {to}. Look at `ulimit -v`")
}
