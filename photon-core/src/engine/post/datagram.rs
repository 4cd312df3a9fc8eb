//! The calls for datagrams. They have no ids and no end, so they are no [`Post`](super::Post)s.

use std::time::Duration;

use crate::backend::datagram::max_datagram;
use crate::engine::parts::Engine;
use crate::host::Mark;
use crate::memory::Span;
use crate::wire::datagram::Addressee;
use crate::{MulticastAddress, Result, error};

impl Engine {
    /// The most bytes in a datagram. It is the same for all ranks.
    pub fn max_datagram(&self) -> usize {
        max_datagram(self.cx.transport.net().map(|net| net.datagrams()))
    }

    /// Sends a copy of `bytes`. It fails only for its arguments, or once this rank has finalized.
    pub fn send_datagram(&mut self, to: Addressee, bytes: Span<'_>) -> Result<()> {
        let start = self.is_traced.then(|| self.cx.env.host.now());
        self.check_open()?;
        let peer = if let Addressee::Rank(rank) = to { Some(rank) } else { None };
        peer.map_or(Ok(()), |rank| self.cx.env.check_rank(rank))?;
        let (len, most) = (bytes.size(), self.max_datagram());
        if len > most {
            return Err(error!(
                InvalidArgument,
                "a datagram has at most {most} bytes in this job, not {len}"
            ));
        }
        self.datagrams.send(to, bytes, &mut self.peers, &mut self.cx);
        // A sender that never probes has to make room, too.
        if self.datagrams.has_unsent() && !self.cx.scheduler.count_test() {
            self.progress();
        }
        if start.is_some() {
            let (name, env) = (if peer.is_some() { "datagram" } else { "multicast" }, &self.cx.env);
            let (endpoint, bytes) = (env.index, Some(len));
            env.host.trace(Mark { name, start, endpoint, peer, bytes, ..Mark::default() });
        }
        Ok(())
    }

    /// Joins a group, and says whether that is done. If not, it has to be called again. It gives
    /// the device until the timeout, or until a shorter `limit`.
    pub fn join_multicast(
        &mut self,
        group: MulticastAddress,
        limit: Option<Duration>,
    ) -> Result<bool> {
        self.check_open()?;
        let limit = limit.unwrap_or(Duration::MAX).min(self.cx.env.limits.timeout);
        self.datagrams.membership.join(group, limit, &mut self.cx)
    }

    /// Leaves a group.
    pub fn leave_multicast(&mut self, group: MulticastAddress) -> Result<()> {
        self.check_open()?;
        self.datagrams.membership.leave(group, &mut self.cx)
    }
}
