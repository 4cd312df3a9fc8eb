//! What a network offers for datagrams: one queue that reaches every rank, with no connection.
//!
//! A backend moves opaque bytes. The header with the job, the sender and the group, the checks of
//! it, the receiver's queue, retries, fan-out and a stand-in for a device with no datagrams are the core's.

use serde::{Deserialize, Serialize};

use super::{Attribute, Refusal};
use crate::error;
use crate::wire::MAX_PAYLOAD;
use crate::wire::datagram::HEAD;

/// The core sends no longer datagram, so no receive buffer needs more room.
pub const MAX_PACKET: usize = 4096;

/// A device whose datagrams are shorter counts as having none.
pub const MIN_PACKET: usize = 256;

/// The most groups that the core has one port join at a time.
pub const MAX_GROUPS: usize = 64;

/// The name of the [attribute](DatagramSupport::attribute) in a [`Device`](super::Device)'s list.
pub const ATTRIBUTE: &str = "datagrams";

/// A device's datagrams. The default is none. A job uses the least that all its ranks offer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct DatagramSupport {
    /// The most bytes that [`DatagramPort::send`] takes and that arrive, or 0 for no datagrams.
    pub max_len: usize,
    /// Whether groups can be joined and sent to.
    pub multicast: bool,
    /// A number for the subnet that its multicast covers. A job on several subnets fans out.
    pub subnet: u64,
}

impl DatagramSupport {
    /// What both offer.
    pub fn least(self, other: Self) -> Self {
        let max_len = self.max_len.min(other.max_len);
        Self {
            max_len,
            multicast: max_len >= MIN_PACKET
                && self.multicast
                && other.multicast
                && self.subnet == other.subnet,
            subnet: self.subnet,
        }
    }

    /// Whether the core uses them.
    pub fn is_usable(self) -> bool {
        self.max_len >= MIN_PACKET
    }

    /// How a survey says so. A device that lists no such attribute is shown as having none.
    pub fn attribute(self) -> Attribute {
        let multicast = if self.multicast { "the device's multicast" } else { "fan-out" };
        let value = match self.is_usable() {
            true => format!("the device's, in packets of {} bytes; {multicast}", self.max_len),
            false => "none: they go over connections; fan-out".into(),
        };
        Attribute { name: ATTRIBUTE.into(), value, settable: false }
    }
}

/// The most bytes that a program can send in a datagram, in a job that has such a `network` or none.
pub fn max_datagram(network: Option<DatagramSupport>) -> usize {
    let packet = match network {
        None => MAX_PACKET,
        Some(device) if device.is_usable() => device.max_len.min(MAX_PACKET),
        Some(_) => MAX_PAYLOAD,
    };
    packet - HEAD
}

/// The core's number for a multicast group: a hash of the job, the port's index and the program's
/// address, whose bits are all equally good.
///
/// A backend makes the device's address from as many of them as it has room for. Two groups may
/// then share one, since the core sorts out what arrives, but leaving one must not end the other.
pub type GroupId = u64;

/// Where a datagram goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Destination {
    /// To the port with this port's index of another rank, whose address is part of its
    /// [`Port::address`](super::Port::address).
    Rank(usize),
    /// To all ports that have joined, on this host too. The sender need not have joined, and it
    /// makes no difference whether it gets a copy.
    Group(GroupId),
}

/// The datagram side of a [`Port`](super::Port).
///
/// It receives from the port's start on, with no call, and reports each datagram whole as a
/// [`PortEvent::Datagram`](super::PortEvent::Datagram), or not at all. It keeps no more than a bounded
/// cache for its peers, and a datagram that fails is only lost: it gives no event, and does not stop the next.
pub trait DatagramPort {
    /// Sends at least one byte, which are copied before it returns. It leaves with no further call.
    ///
    /// After `Again` the core polls and tries again for a while. After `Failed` it drops the
    /// datagram, or fans it out if it was for a group.
    fn send(&mut self, to: Destination, bytes: &[u8]) -> Result<(), Refusal>;

    /// Joins a group that this port has not joined. Once it succeeds, what is sent there arrives.
    ///
    /// After `Again` the core makes progress and calls it again, or gives up and calls `leave`.
    fn join(&mut self, _group: GroupId) -> Result<(), Refusal> {
        Err(Refusal::Failed(error!(Unavailable, "the device has no multicast")))
    }

    /// Leaves a group. Dropping the port leaves all.
    fn leave(&mut self, _group: GroupId) {}

    /// Says whether datagrams have been coming or going lately, which at first they have not.
    ///
    /// While they have, `poll` reports them, and `arm` and `descriptor` cover them. Otherwise they must
    /// cost `poll` nothing: a port that needs a call of its own to find them then leaves them to
    /// `slow_progress` and `slow_descriptor`. A port that finds them in its one queue ignores this.
    fn set_polled(&mut self, _polled: bool) {}
}
