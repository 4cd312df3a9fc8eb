//! Rendezvous: how the bytes of a long message, or of a collective's, get to where the receiver wants them.
//!
//! The sender makes an [`Offer`](crate::wire::Offer). A neighbour *pulls* the bytes, from mapped memory or
//! through the kernel, and answers with a FIN. Any other receiver *clears* the offer. The sender then
//! writes straight to the place, if the device can, and otherwise *streams* them through the control ring.
//!
//! A transfer that has begun ends only with its last byte, or with the peer.

mod receiving;
mod sending;

pub use self::receiving::{Fold, Receiving, Sink, Taker};
pub use self::sending::{Holder, Keeper, Sending, Source};
