//! The packets that a socket, a device or a ring had no room for.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Bound::{Excluded, Unbounded};
use std::time::Duration;

use crate::backend::datagram::Destination;
use crate::backend::share::admits;
use crate::engine::env::Env;

/// A lane that is stuck is tried ever less often, but at least this often.
const LONGEST_PAUSE: Duration = Duration::from_millis(16);

/// Packets that leave together.
pub struct Parcel {
    pub packets: Vec<u8>,
    pub count: usize,
}

/// What waits for one destination. It is there only while something does.
struct Lane {
    parcels: VecDeque<Parcel>,
    packets: usize,
    /// When it was made or last moved, and when it is tried again.
    moved: Duration,
    due: Duration,
}

#[derive(Default)]
pub struct Outbox {
    lanes: BTreeMap<Destination, Lane>,
    packets: usize,
    /// The lane that had the last turn.
    turn: Option<Destination>,
}

/// So large that one lane's share is as much as a receiver keeps.
fn size(env: &Env) -> usize {
    3 * env.limits.queue_depth
}

impl Outbox {
    pub fn is_empty(&self) -> bool {
        self.lanes.is_empty()
    }

    pub fn is_full(&self, env: &Env) -> bool {
        self.packets >= size(env)
    }

    pub fn lanes(&self) -> usize {
        self.lanes.len()
    }

    pub fn has_lane(&self, to: Destination) -> bool {
        self.lanes.contains_key(&to)
    }

    /// Keeps a packet, unless its lane has its share. It joins others up to `longest` bytes.
    pub fn push(&mut self, to: Destination, packet: &[u8], longest: usize, env: &Env) -> bool {
        if !admits(size(env), self.packets, self.lanes.get(&to).map_or(0, |lane| lane.packets)) {
            return false;
        }
        let lane = self.lanes.entry(to).or_insert_with(|| {
            let now = env.host.now();
            Lane { parcels: VecDeque::new(), packets: 0, moved: now, due: now }
        });
        match lane.parcels.back_mut().filter(|last| last.packets.len() + packet.len() <= longest) {
            Some(last) => {
                last.packets.extend_from_slice(packet);
                last.count += 1;
            }
            None => lane.parcels.push_back(Parcel { packets: packet.to_vec(), count: 1 }),
        }
        (lane.packets, self.packets) = (lane.packets + 1, self.packets + 1);
        true
    }

    /// Gives the next lane its turn, and names it if it is to be tried.
    pub fn next_due(&mut self, now: Duration) -> Option<Destination> {
        let mut later = self.lanes.range((self.turn.map_or(Unbounded, Excluded), Unbounded));
        let (&to, lane) = later.next().or_else(|| self.lanes.first_key_value())?;
        self.turn = Some(to);
        (lane.due <= now).then_some(to)
    }

    /// A lane's oldest parcel, which has to be [confirmed](Self::confirm) or [put back](Self::put_back).
    pub fn take_first(&mut self, to: Destination) -> Option<Parcel> {
        self.lanes.get_mut(&to)?.parcels.pop_front()
    }

    /// Notes that so many packets have left.
    pub fn confirm(&mut self, to: Destination, count: usize, now: Duration) {
        let Some(lane) = self.lanes.get_mut(&to) else { return };
        (lane.packets, lane.moved, self.packets) =
            (lane.packets - count, now, self.packets - count);
        if lane.packets == 0 {
            self.lanes.remove(&to);
        }
    }

    /// Gives up a lane that has not moved for the timeout, and returns how many packets that has cost.
    pub fn put_back(&mut self, to: Destination, parcel: Parcel, now: Duration, env: &Env) -> usize {
        let Some(lane) = self.lanes.get_mut(&to) else { return 0 };
        let (stuck, packets) = (now.saturating_sub(lane.moved), lane.packets);
        if stuck >= env.limits.timeout {
            self.confirm(to, packets, now);
            return packets;
        }
        lane.parcels.push_front(parcel);
        lane.due = now + (stuck / 8).min(LONGEST_PAUSE);
        0
    }

    /// Returns how many packets it had.
    pub fn clear(&mut self) -> usize {
        std::mem::take(self).packets
    }
}
