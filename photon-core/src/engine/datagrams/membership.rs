//! Joining and leaving multicast groups. No other rank takes part.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::backend::Refusal;
use crate::backend::datagram::{GroupId, MAX_GROUPS};
use crate::engine::context::Context;
use crate::engine::env::Env;
use crate::{MulticastAddress, Result, error};

/// The device's name for a group.
pub fn id_of(group: MulticastAddress, env: &Env) -> GroupId {
    let [first, second]: [u64; 2] = bytemuck::cast(group.to_bytes());
    let mix = |word: u64| (word ^ word >> 32).wrapping_mul(0x9e3779b97f4a7c15);
    let words = [env.registrar.identity >> 16, env.index as u64, first, second, 0];
    words.into_iter().fold(1, |hash, word| mix(mix(hash ^ word)))
}

#[derive(Default)]
pub struct Membership {
    /// The groups that the device is joining, and since when.
    joining: BTreeMap<MulticastAddress, Duration>,
}

impl Membership {
    /// Says whether this endpoint is a member now. If not, it has to be called again, and fails once `limit` has passed.
    pub fn join(
        &mut self,
        group: MulticastAddress,
        limit: Duration,
        cx: &mut Context,
    ) -> Result<bool> {
        if cx.arrivals.is_member(group) {
            return Ok(true);
        }
        let (since, id, now) =
            (self.joining.remove(&group), id_of(group, &cx.env), cx.env.host.now());
        if cx.arrivals.groups() + self.joining.len() >= MAX_GROUPS {
            return Err(error!(
                Exhausted,
                "cannot join {group}: an endpoint is in at most {MAX_GROUPS} multicast groups"
            ));
        }
        let has_multicast = cx.transport.datagrams().multicast;
        if let Some(port) = cx.transport.datagram_port().filter(|_| has_multicast) {
            let since = since.unwrap_or(now);
            match port.join(id) {
                Ok(()) => {}
                Err(Refusal::Again) if now - since < limit => {
                    self.joining.insert(group, since);
                    // The port may have started a timer.
                    cx.env.host.wake_progress_thread(cx.env.index);
                    return Ok(false);
                }
                Err(Refusal::Again) => {
                    port.leave(id);
                    return Err(error!(Timeout, "the device has not joined {group} in {limit:?}"));
                }
                Err(Refusal::Failed(error)) => return Err(error),
            }
        }
        cx.arrivals.join(group);
        Ok(true)
    }

    pub fn leave(&self, group: MulticastAddress, cx: &mut Context) -> Result<()> {
        if !cx.arrivals.is_member(group) {
            return Err(error!(InvalidArgument, "this endpoint is no member of {group}"));
        }
        cx.arrivals.leave(group, &mut cx.scheduler);
        let has_multicast = cx.transport.datagrams().multicast;
        if let Some(port) = cx.transport.datagram_port().filter(|_| has_multicast) {
            port.leave(id_of(group, &cx.env));
        }
        Ok(())
    }
}
