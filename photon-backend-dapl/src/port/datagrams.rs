//! The program's datagrams. Their events come in the dispatcher of transfers.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use photon_core::backend::Refusal;
use photon_core::backend::datagram::{DatagramPort, Destination};
use photon_core::error;
use photon_sys::backend::wireup_message;

use super::{Address, DATAGRAM, DaplPort};
use crate::backend::{Shared, failure};
use crate::dat::{Datagrams, Listener, Queues};

/// How long the provider's thread may take over a handshake within the process.
const HANDSHAKE: Duration = Duration::from_secs(5);

/// A port's UD endpoint. Without one, connections stand in.
pub(super) fn open(
    shared: &Shared,
    queues: &mut Queues,
    listener: &Listener,
) -> Option<Box<Datagrams>> {
    let (link, context) = (shared.plan.datagrams.ok()?, &shared.context);
    if !link.is_affordable(context.endpoints) {
        tracing::info!("datagrams use connections: `ulimit -l` is too low for their buffers");
        shared.lacks_datagrams.store(true, Relaxed);
        return None;
    }
    let message = wireup_message(context.job, context.rank);
    let made = Datagrams::new((queues, listener), link, DATAGRAM, (&message, HANDSHAKE));
    let note = |cause: &_| {
        tracing::warn!("datagrams use connections, as no UD endpoint can be made: {cause}");
        shared.lacks_datagrams.store(true, Relaxed);
    };
    made.inspect_err(note).ok().map(Box::new)
}

impl DatagramPort for DaplPort {
    fn send(&mut self, to: Destination, bytes: &[u8]) -> Result<(), Refusal> {
        let adapter = &self.shared.adapter.name;
        let (Destination::Rank(peer), Some(datagrams)) = (to, &mut self.datagrams) else {
            return Err(Refusal::Failed(error!(Unavailable, "{adapter} has no multicast")));
        };
        let address = || {
            let entry = self.directory.glance(peer).ok()?;
            let Address { lid, queue_pair, .. } = bytemuck::try_pod_read_unaligned(&entry).ok()?;
            Some((u16::from_le_bytes(lid), u32::from_le_bytes(queue_pair)))
        };
        match datagrams.send(peer, address, bytes) {
            Ok(true) => Ok(()),
            Ok(false) => Err(Refusal::Again),
            Err(cause) => {
                let what = format!("send a datagram to rank {peer}");
                Err(Refusal::Failed(failure(&what, adapter, cause)))
            }
        }
    }
}
