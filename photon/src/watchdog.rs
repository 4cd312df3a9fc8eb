//! The progress thread's other duty: saying why a rank waits, when asked and when that has been long.

use std::sync::Arc;
use std::time::Duration;

use photon_backend_shm::inquiry::Listener;
use photon_core::Result;
use photon_core::host::Host;

use crate::endpoint_state::EndpointState;
use crate::handshake::encode;
use crate::status::Status;
use crate::system::System;

/// How much of the timeline a rank that is killed may lose.
const SAVE_EVERY: Duration = Duration::from_millis(100);

pub struct Watchdog {
    pub listener: Option<Listener>,
    /// The part of the status that never changes.
    rank: Status,
    timeout: Duration,
    states: Vec<Arc<EndpointState>>,
    system: Arc<System>,
    saved: Duration,
}

impl Watchdog {
    pub fn new(
        rank: Status,
        timeout: Duration,
        states: &[Arc<EndpointState>],
        system: &Arc<System>,
    ) -> Result<Self> {
        let (listener, states, system) = (Listener::open()?, states.to_vec(), system.clone());
        Ok(Self { listener, rank, timeout, states, system, saved: Duration::ZERO })
    }

    fn status(&self) -> Status {
        self.rank.clone().observe(&self.states, &self.system)
    }

    /// Answers `photon status`.
    pub fn answer(&self) {
        self.listener
            .iter()
            .for_each(|it| it.answer(|| encode(&Ok(self.status())).unwrap_or_default()));
    }

    /// Does what is due, and returns when to call it again.
    pub fn look(&mut self) -> Option<Duration> {
        let (now, timeout) = (self.system.now(), self.timeout);
        let (overdue, next) = self.system.blocked.look(now, timeout);
        if overdue {
            tracing::warn!(
                "a call has waited for longer than PHOTON_TIMEOUT ({timeout:?}): {}",
                self.status()
            );
        }
        let Some(timeline) = &self.system.timeline else { return next };
        if now >= self.saved + SAVE_EVERY {
            self.saved = now;
            timeline.save();
        }
        next.into_iter().chain([self.saved + SAVE_EVERY]).min()
    }
}
