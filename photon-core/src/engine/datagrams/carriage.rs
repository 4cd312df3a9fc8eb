//! The ways that a packet can take to another rank.

use crate::Route;
use crate::backend::Refusal;
use crate::backend::datagram::Destination;
use crate::coverage::Path;
use crate::engine::channel::Channel;
use crate::engine::context::Context;
use crate::engine::peer::Peers;
use crate::host::MAX_PARCEL;
use crate::memory::Span;
use crate::wire::control::UNANSWERED;
use crate::wire::{Control, MAX_PAYLOAD};

pub enum Outcome {
    /// By the datagrams of this route, or else in a control ring.
    Sent(Option<Route>),
    Again,
    Failed,
}

/// Up to how many bytes the packets that wait for `to` may be joined.
pub fn longest_parcel(to: Destination, cx: &Context) -> usize {
    match to {
        Destination::Rank(rank) if cx.transport.route(rank) == Route::SharedMemory => MAX_PARCEL,
        Destination::Rank(_) if !cx.transport.datagrams().is_usable() => MAX_PAYLOAD,
        _ => 0,
    }
}

/// Sends packets by the best way, without waiting.
pub fn carry(to: Destination, packets: &[u8], peers: &mut Peers, cx: &mut Context) -> Outcome {
    let Destination::Rank(rank) = to else { return by_device(to, packets, cx) };
    let channel = peers.get_mut(rank).map(|peer| &mut peer.channel);
    if channel.as_ref().is_some_and(|channel| channel.gone().is_some()) {
        Outcome::Failed
    } else if cx.transport.route(rank) == Route::SharedMemory {
        // A ring that is there anyway takes no system call.
        if channel.is_some_and(|channel| by_ring(channel, packets, cx)) {
            return Outcome::Sent(None);
        }
        Path::DatagramToNeighbour.taken();
        let sent = cx.transport.shared_port().map(|port| port.send_datagrams(rank, packets));
        outcome(sent, Route::SharedMemory)
    } else if cx.transport.datagrams().is_usable() {
        by_device(to, packets, cx)
    } else {
        match peers.contact(rank, cx).map(|peer| by_ring(&mut peer.channel, packets, cx)) {
            Ok(true) => Outcome::Sent(None),
            Ok(false) => Outcome::Again,
            Err(_) => Outcome::Failed,
        }
    }
}

fn by_device(to: Destination, packet: &[u8], cx: &mut Context) -> Outcome {
    Path::DatagramByDevice.taken();
    outcome(cx.transport.datagram_port().map(|port| port.send(to, packet)), Route::Network)
}

fn outcome(sent: Option<Result<(), Refusal>>, route: Route) -> Outcome {
    match sent {
        Some(Ok(())) => Outcome::Sent(Some(route)),
        Some(Err(Refusal::Again)) => Outcome::Again,
        Some(Err(Refusal::Failed(error))) => {
            tracing::debug!(%error, "a datagram was not sent");
            Outcome::Failed
        }
        None => Outcome::Failed,
    }
}

/// Says whether the control ring has taken them.
fn by_ring(channel: &mut Channel, packets: &[u8], cx: &mut Context) -> bool {
    let (record, link) = (Control::Datagrams(Span::of_slice(packets)), &mut channel.link);
    let fits = packets.len() <= MAX_PAYLOAD
        && link.is_open()
        && link.has_control_room(record.cells(UNANSWERED));
    if fits {
        Path::DatagramInRing.taken();
        record.write(&mut link.rings.control_out, UNANSWERED);
        channel.push(cx, true);
    }
    fits
}
