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
use crate::engine::proto::packed::Gather;
use crate::engine::proto::rma::serve_read;
use crate::wire::Control;

/// How many records one call writes.
const RECORDS_PER_CALL: usize = 64;

pub enum Reply {
    Ready(Control<'static>),
    /// What is left of a software read.
    Read {
        handle: u64,
        offset: u64,
        left: usize,
    },
    Gather(Box<Gather>),
    /// Done, once eager puts up to this ledger position are in place.
    Flush {
        position: u64,
    },
}

#[derive(Default)]
pub struct Replies {
    /// Each with the number of its command.
    queue: VecDeque<(u32, Reply)>,
    /// The nameless commands that were refused: the last one's handle, and how many. They come first, and
    /// so before the answer to a later flush.
    dropped: (u64, u64),
}

impl Replies {
    pub fn is_empty(&self) -> bool {
        self.queue.is_empty() && self.dropped.1 == 0
    }

    pub fn drop_nameless(&mut self, handle: u64) {
        self.dropped = (handle, self.dropped.1 + 1);
    }

    /// Sends a reply, or queues what is left of it. Gives nothing if the peer has asked too much.
    #[inline(always)]
    pub fn add(
        &mut self,
        (number, mut reply): (u32, Reply),
        channel: &mut Channel,
        inbox: &mut Inbox,
        cx: &mut Context,
    ) -> Option<()> {
        let over = match self.is_empty() && channel.link.is_open() {
            true => step(number, &mut reply, channel, inbox, cx) == Some(true),
            false => channel.link.is_closed(),
        };
        if !over {
            Path::QueuedReply.taken();
            self.queue.push_back((number, reply));
        }
        // One more may be about a window, and two about recalls.
        (self.queue.len() <= MAX_COMMANDS + 3).then_some(())
    }

    /// Sends what there is room for, in order.
    pub fn advance(&mut self, channel: &mut Channel, inbox: &mut Inbox, cx: &mut Context) {
        if let (handle, count @ 1..) = self.dropped {
            if !channel.send(Control::Dropped { handle, count }, 0) {
                return;
            }
            self.dropped.1 = 0;
        }
        for _ in 0..RECORDS_PER_CALL {
            let Some((number, reply)) = self.queue.front_mut() else { return };
            match step(*number, reply, channel, inbox, cx) {
                None => return,
                Some(false) => {}
                Some(true) => _ = self.queue.pop_front(),
            }
            cx.scheduler.note_activity();
        }
    }
}

/// Takes one step of a reply, and says whether it is over. `None` means that it has to wait.
#[inline(always)]
fn step(
    number: u32,
    reply: &mut Reply,
    channel: &mut Channel,
    inbox: &mut Inbox,
    cx: &mut Context,
) -> Option<bool> {
    let over = match reply {
        Reply::Ready(control) => return channel.send(*control, number).then_some(true),
        Reply::Read { handle, offset, left } => {
            serve_read(number, (*handle, *offset, *left), channel, cx)?.map(|len| {
                (*offset, *left) = (*offset + len as u64, *left - len);
                *left == 0
            })
        }
        Reply::Gather(gather) => gather.serve(number, channel, cx)?,
        &mut Reply::Flush { position } => {
            let ledger = &mut channel.link.rings.ledger_in;
            // On a device that reorders, the command can overtake the records that it is about.
            (position <= ledger.arrived()).then_some(())?;
            inbox.place_ahead(position, ledger, &cx.regions);
            *reply = Reply::Ready(Control::Done(0));
            Some(false)
        }
    };
    over.or_else(|| (*reply = Reply::Ready(Control::Refused), Some(false)).1)
}
