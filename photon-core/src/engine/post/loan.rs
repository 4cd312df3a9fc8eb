//! The end of a post that has a long plain slice to send.
//!
//! The post must not wait for its receiver, so the slice has to be copied. But a receiver that is probing takes
//! the bytes faster than they could be copied. So the post goes on for as long as the receiver keeps pace, and
//! copies only what is left when it does not.

use std::time::Duration;

use crate::engine::parts::Engine;
use crate::engine::transport::SEGMENT;

/// How much is copied between looks at the receiver.
const NEAR_STEP: usize = 32 << 10;
const FAR_STEP: usize = 2 * SEGMENT;

/// Returns when the slice of `len` bytes, which is on loan for `rank`, is no longer needed.
#[inline(never)]
pub fn attend(rank: usize, len: usize, engine: &mut Engine) {
    let Some(link) = engine.peers.get(rank).map(|peer| &peer.channel.link) else { return };
    let (far, host) = (link.has_device(), engine.cx.env.host.clone());
    // For an answer, it waits a round trip and a part of what the copy would take. Then the receiver is given
    // the time for one of its steps.
    let round_trip = link.round_trip(&engine.cx.transport).as_nanos() as usize;
    let patience = [round_trip + len / 32, 100_000 + len.min(2 << 20)]
        .map(|nanoseconds| Duration::from_nanos(nanoseconds as u64));
    let (mut seen, mut since, mut waits) =
        (None, host.now(), host.may_spin() && rank != engine.cx.env.rank);
    while let (Some(peer), cx) = (engine.peers.get_mut(rank), &mut engine.cx) {
        // Only this side can start a device's writes, so it stays for the answer even with a whole copy.
        let (sending, channel) = (&peer.sending, &peer.channel);
        let progress = if far && waits {
            sending.transfer_progress(channel)
        } else {
            sending.loan_progress(channel)
        };
        let Some(progress) = progress.filter(|_| sending.is_loan_offered(channel)) else { break };
        let now = host.now();
        if std::mem::replace(&mut seen, progress) != progress {
            since = now;
            // A neighbour reads the copy as soon as there is one.
            waits |= far && host.may_spin();
        }
        waits &= now - since < patience[usize::from(progress.is_some())];
        // A device is given only the copy, so that is begun while the answer is awaited.
        if !waits || (far && progress.is_none()) {
            peer.sending.fill(if far { FAR_STEP } else { NEAR_STEP }, &mut peer.channel, cx);
        }
        engine.progress();
    }
    if far {
        // For the report of the last write.
        engine.progress();
    }
    if let (Some(peer), cx) = (engine.peers.get_mut(rank), &mut engine.cx) {
        while peer.sending.loan_progress(&peer.channel).is_some() {
            peer.sending.fill(NEAR_STEP, &mut peer.channel, cx);
        }
        peer.sending.end_loan(&peer.channel);
        if far && !peer.sending.is_idle() {
            host.hand_over(cx.env.index);
        }
    }
}
