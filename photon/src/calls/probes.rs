//! Probes.

use photon_core::engine::{Engine, Glance, is_for_all};
use photon_core::sync::rarely;
use photon_core::{Event, Filter, Result};

use super::Handle;

impl<const SHARED: bool> Handle<SHARED> {
    /// Whether the lookout shows that a probe would find nothing.
    #[inline(always)]
    pub fn is_still(&self, filter: Filter) -> bool {
        let station = &*self.state;
        // A filter's peer has to be checked.
        let still =
            SHARED && station.lookout.is_raised() && is_for_all(filter) && station.is_still();
        if still && station.oversubscribed {
            std::thread::yield_now();
        }
        still
    }

    /// Ends a probe that found nothing. If other threads use the engine, the next can stay out.
    #[inline(always)]
    pub fn raise_lookout(&self, engine: &Engine) {
        if SHARED && !self.state.lock.is_biased() {
            engine.raise_lookout(&self.state.lookout);
        }
    }

    /// A probe's fast path.
    #[inline(always)]
    pub fn glance(&self, filter: Filter) -> Glance {
        // It does not say that the program is probing: whatever the service thread would have to do
        // makes it unsure, and the full probe says so.
        quickly!(self, |engine| Some(engine.glance(filter))).unwrap_or(Glance::Unsure)
    }

    #[inline(always)]
    pub fn probe(&self, filter: Filter) -> Result<Option<Event>> {
        if self.is_still(filter) {
            return Ok(None);
        }
        match self.glance(filter) {
            Glance::Local(completion) => Ok(Some(completion.local())),
            Glance::Remote(completion) => Ok(Some(completion.remote())),
            Glance::Nothing if !self.state.oversubscribed => Ok(None),
            _ => {
                rarely();
                self.probe_fully(filter)
            }
        }
    }

    #[inline(never)]
    fn probe_fully(&self, filter: Filter) -> Result<Option<Event>> {
        let result = self.poll(
            #[inline(always)]
            |engine| {
                if let Some(found) = engine.probe_network(filter) {
                    return Ok(found);
                }
                let result = engine.probe_fully(filter);
                if SHARED && matches!(result, Ok(None)) {
                    self.raise_lookout(engine);
                }
                result
            },
        );
        if self.state.oversubscribed && matches!(result, Ok(None)) {
            std::thread::yield_now();
        }
        result
    }

    pub fn probe_batch(
        &self,
        filter: Filter,
        events: &mut Vec<Event>,
        most: usize,
    ) -> Result<usize> {
        if self.is_still(filter) {
            return Ok(0);
        }
        let before = events.len();
        let found = self.poll(|engine| {
            while events.len() - before < most {
                match engine.probe(filter) {
                    Ok(Some(event)) => events.push(event),
                    Err(error) if events.len() == before => return Err(error),
                    _ => break,
                }
            }
            if events.len() == before {
                self.raise_lookout(engine);
            }
            Ok((events.len() > before).then_some(()))
        })?;
        if self.state.oversubscribed && found.is_none() {
            std::thread::yield_now();
        }
        Ok(events.len() - before)
    }
}
