//! Saying what an engine waits for, and giving up a call that has waited too long.

use super::completions::{Output, Request};
use super::parts::Engine;
use super::peer::Open;
use super::scheduler::Queue;
use crate::collective::Group;
use crate::{Error, Result};

impl Engine {
    /// All that is unfinished.
    pub fn open_operations(&mut self) -> Vec<Open> {
        let mut all = Vec::new();
        self.collectives.describe(&self.peers, &mut all);
        self.peers.for_each(|peer| all.append(&mut peer.describe()));
        for &rank in self.cx.scheduler.queue(Queue::Refused) {
            if self.peers.get_mut(rank).is_some_and(|peer| !peer.has_room_again(&self.cx)) {
                all.push(Open::one("refused post", Some(rank), "room, which probes make"));
            }
        }
        for receive in self.cx.receives.iter() {
            let open = Open::one("receive", receive.pattern.peer, "a message");
            Open { bytes: receive.len, id: Some(receive.id), ..open }.add_to(&mut all);
        }
        if let count @ 1.. = self.cx.completions.events() {
            all.push(Open { count, ..Open::one("local event", None, "a probe by this rank") });
        }
        all
    }

    /// If the request is an open collective's, revokes its group, so that it fails on all members. Then it gives
    /// the peers that still use the caller's arrays. The request ends once they have let go, or are lost.
    pub fn revoke(&mut self, request: Request, cause: &Error) -> Option<Vec<usize>> {
        self.collectives.give_up(request, cause, &mut self.peers, &mut self.cx)
    }

    /// Fails a group's open and later collectives, on all its members.
    pub fn revoke_group(&mut self, group: &Group) -> Result<()> {
        self.check_open()?;
        self.collectives.revoke(group, &mut self.peers, &mut self.cx)?;
        self.advance_collectives();
        Ok(())
    }

    /// Gives up any other request, so that its operation no longer uses the caller's plain slices. What has left
    /// may still take effect, and nothing more is reported. If it has ended already, this is its result.
    pub fn cancel(&mut self, request: Request, cause: &Error) -> Option<Result<Output>> {
        if self.has_ended(request) {
            return self.cx.completions.take(request);
        }
        self.peers.for_each(|peer| peer.cancel(request, cause, &self.cx.completions));
        self.cx.completions.cancel(request);
        self.cx.scheduler.want_progress_thread();
        self.progress();
        None
    }
}
