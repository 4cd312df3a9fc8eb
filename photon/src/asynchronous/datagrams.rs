//! Datagrams and multicast for tasks.

use super::AsyncEndpoint;
use crate::{MulticastAddress, Result, Source};

/// # Datagrams
///
/// These are as on an [`Endpoint`](crate::Endpoint). [`next_event`](Self::next_event) gives what arrives.
impl AsyncEndpoint {
    /// As [`Endpoint::max_datagram`](crate::Endpoint::max_datagram).
    pub fn max_datagram(&self) -> usize {
        self.0.endpoint.max_datagram()
    }

    /// As [`Endpoint::send_datagram`](crate::Endpoint::send_datagram).
    pub fn send_datagram<'a>(&self, peer: usize, from: impl Into<Source<'a>>) -> Result<()> {
        self.0.endpoint.send_datagram(peer, from)
    }

    /// As [`Endpoint::send_multicast`](crate::Endpoint::send_multicast).
    pub fn send_multicast<'a>(
        &self,
        group: MulticastAddress,
        from: impl Into<Source<'a>>,
    ) -> Result<()> {
        self.0.endpoint.send_multicast(group, from)
    }

    /// As [`Endpoint::join_multicast`](crate::Endpoint::join_multicast). A join that has started goes on if
    /// its future is dropped.
    pub async fn join_multicast(&self, group: MulticastAddress) -> Result<()> {
        if self.0.endpoint.0.try_to_join(group)? {
            return Ok(());
        }
        let endpoint = self.0.endpoint.clone();
        let joined = tokio::task::spawn_blocking(move || endpoint.join_multicast(group)).await;
        joined.map_err(|cause| photon_core::error!(Unavailable, "cannot join {group}: {cause}"))?
    }

    /// As [`Endpoint::leave_multicast`](crate::Endpoint::leave_multicast).
    pub fn leave_multicast(&self, group: MulticastAddress) -> Result<()> {
        self.0.endpoint.leave_multicast(group)
    }
}
