//! Sending collective messages. They take the control ring, whose reader always takes them at once.

use std::collections::VecDeque;

use crate::collective::Data;
use crate::coverage::Path;
use crate::engine::channel::Channel;
use crate::engine::scheduler::{Flag, Scheduler};
use crate::wire::{CollectiveHead, MAX_PAYLOAD};

/// How many records one call writes.
const RECORDS_PER_CALL: usize = 64;

/// The messages that wait for a link or for room, each with the bytes that it has sent.
#[derive(Default)]
pub struct Outbox(VecDeque<(CollectiveHead, Data, usize)>);

impl Outbox {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether a message of the group `key` has yet to leave.
    pub fn holds(&self, key: u64) -> bool {
        self.0.iter().any(|(head, ..)| head.key == key)
    }

    /// Publishes a message, or queues it behind earlier ones. Only `More` may be longer than a record.
    #[inline(always)]
    pub fn add(&mut self, head: CollectiveHead, payload: &[u8], channel: &mut Channel) {
        let direct = self.is_empty() && channel.gone().is_none() && payload.len() <= MAX_PAYLOAD;
        if !(direct && write(head, payload, channel)) {
            Path::CollectiveQueued.taken();
            self.0.push_back((head, Data::from_slice(payload), 0));
        }
    }

    /// Publishes what there is room for.
    pub fn advance(&mut self, channel: &mut Channel, scheduler: &mut Scheduler) {
        if channel.gone().is_some() {
            return self.0.clear();
        }
        for _ in 0..RECORDS_PER_CALL {
            let Some((head, payload, sent)) = self.0.front_mut() else { return };
            let end = payload.len().min(*sent + MAX_PAYLOAD);
            if !write(*head, &payload[*sent..end], channel) {
                return;
            }
            scheduler.note_activity();
            *sent = end;
            if end == payload.len() {
                self.0.pop_front();
                stir(scheduler);
            }
        }
    }
}

#[inline(always)]
fn write(head: CollectiveHead, payload: &[u8], channel: &mut Channel) -> bool {
    let room = channel.link.is_open() && channel.has_control_room(CollectiveHead::cells(payload));
    if room {
        head.write(&mut channel.link.rings.control_out, payload);
    }
    room
}

/// Has the next probe look at the open collectives.
pub fn stir(scheduler: &mut Scheduler) {
    scheduler.set(Flag::Collectives, true);
    scheduler.make_due();
}
