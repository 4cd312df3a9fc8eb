//! How multicast groups are named.

use std::fmt;
use std::net::Ipv6Addr;

/// The address of a multicast group: any 16 bytes on which the ranks agree.
///
/// It means nothing outside its job, or on endpoints of another index, and is no address on any network.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct MulticastAddress([u8; 16]);

impl MulticastAddress {
    /// The address with this number, whose most significant byte comes first.
    pub const fn new(number: u128) -> Self {
        Self(number.to_be_bytes())
    }

    /// The address with these bytes.
    pub const fn from_bytes(bytes: [u8; 16]) -> Self {
        Self(bytes)
    }

    /// Its bytes.
    pub const fn to_bytes(self) -> [u8; 16] {
        self.0
    }
}

/// In the notation of IPv6.
impl fmt::Display for MulticastAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&Ipv6Addr::from(self.0), f)
    }
}

impl fmt::Debug for MulticastAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "MulticastAddress({self})")
    }
}
