//! The replies that are owed to a peer.
//!
//! A command is always taken off the control ring, and its reply queued if it cannot leave yet. The
//! ring therefore drains whatever the other direction does, and two ranks cannot block each other.
//! The initiator's limit on open commands bounds the queue.

use std::collections::VecDeque;

use crate::coverage::Path;
use crate::engine::channel::Channel;
use crate::engine::context::Context;
use crate::engine::inflight::MAX_COMMANDS;
use crate::engine::proto::eager::Inbox;
use crate::engine::proto::rma::serve_read;
use crate::wire::Control;

/// How many records one call writes.
const RECORDS_PER_CALL: usize = 64;

#[derive(Clone, Copy)]
pub enum Reply {
    Ready(Control<'static>),
    /// What is left of a software read.
    Read {
        handle: u64,
        offset: u64,
        left: usize,
    },
    /// Done, once eager puts up to this ledger position are in place.
    Flush {
        position: u64,
    },
}

/// Each with the number of its command.
#[derive(Default)]
pub struct Replies(VecDeque<(u32, Reply)>);

impl Replies {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Sends a reply, or queues what is left of it. Gives nothing if the peer has asked too much.
    #[inline(always)]
    pub fn add(
        &mut self,
        (number, reply): (u32, Reply),
        channel: &mut Channel,
        inbox: &mut Inbox,
        cx: &mut Context,
    ) -> Option<()> {
        let rest = match self.is_empty() && channel.link.is_open() {
            true => step((number, reply), channel, inbox, cx).unwrap_or(Some(reply)),
            false => (!channel.link.is_closed()).then_some(reply),
        };
        if let Some(rest) = rest {
            Path::QueuedReply.taken();
            self.0.push_back((number, rest));
        }
        (self.0.len() <= MAX_COMMANDS).then_some(())
    }

    /// Sends what there is room for, in order.
    pub fn advance(&mut self, channel: &mut Channel, inbox: &mut Inbox, cx: &mut Context) {
        for _ in 0..RECORDS_PER_CALL {
            let Some(first) = self.0.front_mut() else { return };
            match step(*first, channel, inbox, cx) {
                None => return,
                Some(Some(rest)) => first.1 = rest,
                Some(None) => _ = self.0.pop_front(),
            }
            cx.scheduler.note_activity();
        }
    }
}

/// Takes one step of a reply, and gives what is left of it. The outer `None` means that it has to wait.
#[inline(always)]
fn step(
    (number, reply): (u32, Reply),
    channel: &mut Channel,
    inbox: &mut Inbox,
    cx: &mut Context,
) -> Option<Option<Reply>> {
    match reply {
        Reply::Ready(control) => channel.send(control, number).then_some(None),
        Reply::Read { handle, offset, left } => {
            Some(match serve_read(number, (handle, offset, left), channel, cx)? {
                None => Some(Reply::Ready(Control::Refused)),
                Some(len) if len == left => None,
                Some(len) => {
                    Some(Reply::Read { handle, offset: offset + len as u64, left: left - len })
                }
            })
        }
        Reply::Flush { position } => {
            let ledger = &mut channel.link.rings.ledger_in;
            // On a device that reorders, the command can overtake the records that it is about.
            (position <= ledger.arrived()).then_some(())?;
            inbox.place_ahead(position, ledger, &cx.regions);
            Some(Some(Reply::Ready(Control::Done(0))))
        }
    }
}
