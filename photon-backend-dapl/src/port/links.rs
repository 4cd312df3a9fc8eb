//! Making and ending a port's connections.
//!
//! Each direction has a connection of its own, made by the side that posts on it. So two sides that
//! start at once have nothing to settle.

use photon_core::backend::{Port, PortEvent};
use photon_core::{Error, Result, error};
use photon_sys::backend::{caller, wireup_message};
use photon_sys::clock::Moment;
use photon_sys::send_queue::SendQueue;

use super::{Address, BATCH, DaplPort, OWN_RECEIVE, count};
use crate::backend::{Notice, failure};
use crate::dat::abi::{self, Event};
use crate::dat::{Endpoint, Failure, Outcome, Request};
use crate::names::{describe, device_event};

/// The state of the outgoing connection, or the end of both.
#[derive(Default)]
pub(super) enum State {
    #[default]
    Unused,
    Calling(Moment),
    Up,
    Closed {
        reason: Error,
        /// Whether the core has yet to be told.
        news: bool,
    },
}

/// The connections with one peer.
pub(super) struct Link {
    pub state: State,
    pub outgoing: Option<Endpoint>,
    pub incoming: Option<Endpoint>,
    pub sends: SendQueue,
}

impl Link {
    pub fn halt(&self) {
        self.outgoing.iter().chain(&self.incoming).for_each(Endpoint::halt);
    }
}

impl DaplPort {
    fn link(&mut self, peer: usize) -> &mut Link {
        let new = || Link {
            state: State::Unused,
            outgoing: None,
            incoming: None,
            sends: SendQueue::new(self.shared.plan.send),
        };
        self.links[peer].get_or_insert_with(|| Box::new(new()))
    }

    /// "rank 3 at 10.0.0.4".
    fn whereabouts(&self, peer: usize) -> String {
        let place = self.describe(peer).map_or(String::new(), |address| format!(" at {address}"));
        format!("rank {peer}{place}")
    }

    pub(super) fn call(&mut self, peer: usize) -> Result<()> {
        let address: Address = bytemuck::try_pod_read_unaligned(&self.directory.get(peer)?)
            .map_err(|_| error!(PeerLost, "rank {peer} gave no uDAPL address"))?;
        match &self.link(peer).state {
            State::Unused => {}
            State::Closed { reason, .. } => return Err(reason.clone()),
            State::Calling(_) | State::Up => return Ok(()),
        }
        photon_sys::occupy_standard_descriptors();
        let (context, to) =
            (&self.shared.context, (&address.socket, u16::from_le_bytes(address.qualifier)));
        let endpoint = Endpoint::outgoing(
            &self.queues,
            self.shared.plan.send,
            to,
            &wireup_message(context.job, context.rank),
        )
        .map_err(|cause| {
            failure(
                &format!("connect to {}", self.whereabouts(peer)),
                &self.shared.adapter.name,
                cause,
            )
            .with_peer(peer)
        })?;
        self.owners.insert(endpoint.id(), peer);
        self.calling.push(peer);
        let link = self.link(peer);
        (link.state, link.outgoing) = (State::Calling(Moment::now()), Some(endpoint));
        self.queues.connections.wake();
        Ok(())
    }

    fn answer(&mut self, peer: usize, request: Request) -> Outcome {
        let link = self.link(peer);
        if link.incoming.is_some() || matches!(link.state, State::Closed { .. }) {
            return Ok(());
        }
        let plan = self.shared.plan;
        let receives = if plan.notice == Notice::Immediate { plan.receive } else { 0 };
        let endpoint = Endpoint::incoming(&self.queues, receives)?;
        self.owners.insert(endpoint.id(), peer);
        let endpoint = self.link(peer).incoming.insert(endpoint);
        (0..receives).try_for_each(|_| endpoint.listen(OWN_RECEIVE + peer as u64))?;
        let accepted = request.accept(endpoint);
        if accepted.is_err() && self.shared.adapter.is_cma {
            // It has lost track of the queue pair, whose receives still point into the endpoint.
            // Freeing the endpoint, or closing the adapter, would abort the process.
            std::mem::forget((self.link(peer).incoming.take(), self.shared.adapter.clone()));
        }
        accepted
    }

    pub(super) fn take_connection_event(&mut self, event: &Event, events: &mut Vec<PortEvent>) {
        let shared = self.shared.clone();
        let adapter = &shared.adapter.name;
        if let Some(request) = Request::from_event(&self.queues, event) {
            let Some(peer) = caller(request.wireup_message(), shared.context.job, self.links.len())
            else {
                return tracing::debug!("refused a connection from outside the job");
            };
            if let Err(cause) = self.answer(peer, request) {
                self.lose(peer, failure(&format!("accept rank {peer}"), adapter, cause));
            }
            return;
        }
        if !(abi::ESTABLISHED..=abi::UNREACHABLE).contains(&event.number) {
            return events.push(PortEvent::Device(device_event(event, adapter)));
        }
        let id = event.endpoint.addr();
        let Some(&peer) = self.owners.get(&id) else { return };
        if event.number != abi::ESTABLISHED {
            let (whom, cause) = (self.whereabouts(peer), describe(event));
            return self.lose(
                peer,
                error!(PeerLost, "{whom} has ended or cannot be reached on {adapter}: {cause}"),
            );
        }
        let link = self.link(peer);
        if matches!(link.state, State::Calling(_))
            && link.outgoing.as_ref().is_some_and(|ours| ours.id() == id)
        {
            link.state = State::Up;
            count(&self.counters().connections, 1);
            // Posts that were refused can go now.
            self.queues.transfers.wake();
        }
    }

    pub(super) fn give_up_on_silent_peers(&mut self) {
        let timeout = self.shared.context.timeout;
        for peer in std::mem::take(&mut self.calling) {
            match self.link(peer).state {
                State::Calling(since) if since.elapsed() < timeout => self.calling.push(peer),
                State::Calling(_) => {
                    let (whom, adapter) = (self.whereabouts(peer), &self.shared.adapter.name);
                    self.lose(
                        peer,
                        error!(PeerLost, "{whom} did not answer {adapter} within {timeout:?}"),
                    );
                }
                _ => {}
            }
        }
    }

    /// Halts both connections with `peer`.
    pub(super) fn close(&mut self, peer: usize, reason: Error, news: bool) {
        if peer >= self.links.len() || matches!(self.link(peer).state, State::Closed { .. }) {
            return;
        }
        let link = self.link(peer);
        link.state = State::Closed { reason: reason.with_peer(peer), news };
        link.halt();
        self.closing.push((peer, self.shared.plan.events.div_ceil(BATCH)));
    }

    #[cold]
    pub(super) fn lose(&mut self, peer: usize, reason: Error) {
        self.close(peer, reason, true);
    }

    /// Gives up on every peer, because the port itself could not `what`.
    #[cold]
    pub(super) fn lose_all(&mut self, what: &str, cause: Failure) {
        let peers: Vec<_> = self.owners.values().copied().collect();
        for peer in peers {
            self.lose(
                peer,
                failure(&format!("{what} for rank {peer}"), &self.shared.adapter.name, cause),
            );
        }
    }

    /// Reports the end of the first `halted` closing links, which were halted before the last poll,
    /// if the dispatcher holds no more of their events: a disconnect can overtake those.
    #[cold]
    pub(super) fn finish_closing(
        &mut self,
        halted: usize,
        drained: bool,
        events: &mut Vec<PortEvent>,
    ) {
        self.closing[..halted]
            .iter_mut()
            .for_each(|(_, polls)| *polls -= if drained { *polls } else { 1 });
        for (peer, _) in self.closing.extract_if(.., |closing| closing.1 == 0) {
            if let Some(Link { state: State::Closed { reason, news }, sends, .. }) =
                self.links[peer].as_deref_mut()
            {
                events.extend(news.then(|| PortEvent::Lost(peer, reason.clone())));
                sends.fail(&mut self.budget, reason, events);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_jobs_own_ranks_are_known_by_their_wireup_message() {
        let padded = [wireup_message(7, 3), vec![0; 40]].concat();
        assert_eq!(caller(&padded, 7, 4), Some(3));
        assert_eq!(
            [
                caller(&padded, 8, 4),
                caller(&padded, 7, 3),
                caller(&padded[..12], 7, 4),
                caller(&[], 7, 4)
            ],
            [None; 4]
        );
    }
}
