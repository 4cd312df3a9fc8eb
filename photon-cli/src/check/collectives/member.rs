//! One rank's part in the collectives: its numbers, its calls, and the checks on their results.

use std::ops::Range;
use std::sync::mpsc::Sender;

use photon::{Endpoint, Event, Filter, Pod};

use crate::check::failure::{Cause, Failure, Result};
use crate::units::size_label;

/// What a result holds before the call.
const BLANK: u64 = u64::from_ne_bytes([crate::check::data::BLANK; 8]);

/// The numbers that ranks give, which every rank can work out.
#[derive(Clone, Copy)]
pub(super) struct Numbers(u64);

impl Numbers {
    pub(super) fn at(self, rank: usize, index: usize) -> u64 {
        fastrand::Rng::with_seed(self.0 ^ (rank as u64) << 40 ^ index as u64).u64(..)
    }

    pub(super) fn of(self, rank: usize, indexes: Range<usize>) -> Vec<u64> {
        indexes.map(|index| self.at(rank, index)).collect()
    }
}

pub(super) struct Member {
    pub(super) endpoint: Endpoint,
    pub(super) rank: usize,
    pub(super) size: usize,
    random: fastrand::Rng,
    /// Gets the name of each call as it starts.
    starts: Sender<String>,
}

impl Member {
    pub(super) fn new(endpoint: Endpoint, seed: u64, starts: Sender<String>) -> Self {
        let (rank, size) = (endpoint.rank(), endpoint.size());
        Self { endpoint, rank, size, random: fastrand::Rng::with_seed(seed), starts }
    }

    /// New numbers, the same on every rank.
    pub(super) fn numbers(&mut self) -> Numbers {
        Numbers(self.random.u64(..))
    }

    /// Runs a blocking call that has to turn `values` into `due`.
    pub(super) fn in_place<T: Pod>(
        &mut self,
        name: &str,
        mut values: Vec<T>,
        due: &[T],
        call: impl FnOnce(&mut Endpoint, &mut Vec<T>) -> photon::Result<()>,
    ) -> Result<()> {
        let operation = self.start(name, size_of_val(due));
        let outcome = call(&mut self.endpoint, &mut values);
        self.judge(operation, outcome.map(|()| bytemuck::cast_slice(&values)), due)
    }

    /// Runs a blocking call that has to fill blank memory with `due`.
    pub(super) fn blocking(
        &mut self,
        name: &str,
        due: &[u64],
        call: impl FnOnce(&mut Endpoint, &mut Vec<u64>) -> photon::Result<()>,
    ) -> Result<()> {
        self.in_place(name, vec![BLANK; due.len()], due, call)
    }

    /// Posts a call with the id that it is given, and waits for its result.
    pub(super) fn posted<T: Pod>(
        &mut self,
        name: &str,
        due: &[T],
        post: impl FnOnce(&mut Endpoint, u64) -> photon::Result<()>,
    ) -> Result<()> {
        let operation = self.start(&format!("posted {name}"), size_of_val(due));
        let own = self.random.u64(..);
        let mut event = post(&mut self.endpoint, own).and_then(|()| self.next());
        while let Ok(Event::Device(news)) = &event {
            crate::say(format_args!("rank {}'s device: {}", self.rank, news.description));
            event = self.next();
        }
        match event {
            Ok(Event::Collective { id, result: Ok(bytes), .. }) if id == own => {
                self.judge(operation, Ok(&bytes), due)
            }
            Ok(event) => {
                let message = format!("{event:?} came when it was not due");
                Err(Failure {
                    operation: Some(operation),
                    ..Failure::new(Cause::WrongEvent, message)
                })
            }
            Err(error) => self.judge(operation, Err(error), due),
        }
    }

    fn next(&mut self) -> photon::Result<Event> {
        self.endpoint.next_event(Filter::ANY)?.into_result()
    }

    fn start(&self, name: &str, len: usize) -> String {
        let operation = match len {
            0 => name.to_owned(),
            _ => format!("{name} of {}", size_label(len)),
        };
        // Nobody listens once the check has run out of patience.
        let _ = self.starts.send(operation.clone());
        operation
    }

    fn judge<T: Pod>(
        &self,
        operation: String,
        found: photon::Result<&[u8]>,
        due: &[T],
    ) -> Result<()> {
        let (rank, due): (_, &[u8]) = (self.rank, bytemuck::cast_slice(due));
        let failure = match found {
            Ok(found) if found == due => return Ok(()),
            Ok(found) => {
                let byte = found.iter().zip(due).position(|(found, due)| found != due);
                let message = match byte {
                    Some(at) => {
                        format!("first wrong byte {at} is {:#04x}, not {:#04x}", found[at], due[at])
                    }
                    None => format!("the result has {} bytes", found.len()),
                };
                let failure = Failure::new(Cause::WrongData, format!("on rank {rank}, {message}"));
                Failure { first_wrong_byte: byte.map(|at| at as isize), ..failure }
            }
            Err(error) => Failure::new(Cause::Error, format!("rank {rank} reports: {error}")),
        };
        Err(Failure { operation: Some(operation), ..failure })
    }
}

/// Blocks of up to `count` elements that differ in length. Some are empty.
pub(super) fn uneven(count: usize, index: usize) -> usize {
    [count, count / 2, 0, count.div_ceil(3)][index % 4]
}
