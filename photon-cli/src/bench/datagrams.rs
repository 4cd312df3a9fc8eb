//! Datagrams between two ranks. They may be lost, so the end of a measurement is told on the pair's endpoint.

use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use photon::{Endpoint, Event, Filter, Payload, PeerState};

use super::catalogue::Test;
use super::pair::{Pair, STOP, compare};
use super::sampling::{Timing, sample};
use super::touch::Touch;

/// The datagrams of a stream that are sent before an answer is awaited.
const WINDOW: usize = 64;
/// After so long without an answer it is asked for again, but only so often.
const RETRY: Duration = Duration::from_millis(20);
const MOST_RETRIES: usize = 1500;
/// Empty probes between two looks at the clock, or at the other endpoint.
const SPINS: u32 = 1024;
/// In a datagram's stamp: it is to be answered.
const ASKS: u64 = 1 << 63;

/// The endpoint that is measured.
pub(super) struct Datagrams {
    endpoint: Endpoint,
    peer: usize,
    touch: Touch,
    window: u64,
    /// The datagram that is sent. Each touched word of it holds its stamp.
    bytes: Vec<u8>,
    /// Counts on across measurements, so that a late answer is never taken for another's.
    stamp: u64,
}

impl Datagrams {
    /// Nothing else connects this endpoint.
    pub(super) fn new(
        mut endpoint: Endpoint,
        pair: &Pair,
        depth: usize,
        connected: bool,
    ) -> Result<Self> {
        if connected {
            endpoint.barrier(&photon::Group::ALL)?;
        }
        let (peer, touch, window) = (pair.peer, pair.touch, WINDOW.min(depth) as u64);
        Ok(Self { endpoint, peer, touch, window, bytes: Vec::new(), stamp: 0 })
    }

    /// Only the rank that leads has a timing.
    pub(super) fn run(
        &mut self,
        pair: &mut Pair,
        (test, len): (Test, usize),
        time: Duration,
    ) -> Result<Option<Timing>> {
        self.bytes = vec![0; len];
        let received = self.endpoint.counters(None).datagrams_received;
        pair.begin(0, 1)?;
        if !pair.leads() {
            self.answer(pair, test == Test::DatagramLatency)?;
            let received = self.endpoint.counters(None).datagrams_received - received;
            return pair.tell(received).map(|()| None);
        }
        let (window, first) =
            (if test == Test::DatagramLatency { 1 } else { self.window }, self.stamp);
        let timing = sample(time, || {
            (1..window).try_for_each(|_| self.send_next(0))?;
            self.ask()
        });
        pair.tell(STOP)?;
        let (timing, received) = (timing?, pair.next_id()?);
        if test == Test::DatagramLatency {
            return Ok(Some(timing.divided(2)));
        }
        // Only those that have arrived count.
        let Timing { median, p99, operations } = timing.divided(window);
        let share = (received as f64 / (self.stamp - first) as f64).min(1.0);
        Ok(Some(Timing { median: median / share, p99: p99 / share, operations }))
    }

    #[inline(always)]
    fn send(&mut self, stamp: u64, len: usize) -> Result<()> {
        self.touch.try_each(0..len, |at| {
            self.bytes[at..at + 8].copy_from_slice(&stamp.to_ne_bytes());
            Ok(())
        })?;
        Ok(self.endpoint.send_datagram(self.peer, &self.bytes[..len])?)
    }

    #[inline(always)]
    fn send_next(&mut self, flag: u64) -> Result<()> {
        self.stamp += 1;
        self.send(self.stamp | flag, self.bytes.len())
    }

    /// The stamp of the next datagram, if one comes soon.
    #[inline(always)]
    fn receive(&mut self) -> Result<Option<u64>> {
        for _ in 0..SPINS {
            if let Some(Event::Datagram { data, .. }) = self.endpoint.probe(Filter::DATAGRAMS)? {
                return self.stamp_of(&data).map(Some);
            }
        }
        Ok(None)
    }

    #[inline(always)]
    fn stamp_of(&self, data: &Payload) -> Result<u64> {
        ensure!(
            data.len() >= 8 && data.len().is_multiple_of(8),
            "a datagram has {} bytes",
            data.len()
        );
        let word = |at: usize| bytemuck::pod_read_unaligned(&data[at..at + 8]);
        self.touch.try_each(0..data.len(), |at| compare(at, word(at), word(0)))?;
        Ok(word(0))
    }

    /// Sends one datagram that asks for an answer, and more until one comes.
    #[inline(always)]
    fn ask(&mut self) -> Result<()> {
        let first = self.stamp + 1;
        for _ in 0..MOST_RETRIES {
            self.send_next(ASKS)?;
            let mut since = None;
            loop {
                match self.receive()? {
                    Some(stamp) if stamp >= first => return Ok(()),
                    None if since.get_or_insert_with(Instant::now).elapsed() > RETRY => break,
                    _ => {}
                }
            }
        }
        bail!("rank {} has answered none of {MOST_RETRIES} datagrams", self.peer)
    }

    /// Answers those that ask, with an `echo` of their length or with one word.
    fn answer(&mut self, pair: &mut Pair, echo: bool) -> Result<()> {
        let len = if echo { self.bytes.len() } else { 8 };
        loop {
            match self.receive()? {
                Some(stamp) if stamp & ASKS != 0 => self.send(stamp & !ASKS, len)?,
                Some(_) => {}
                None => {
                    let has_left = pair.endpoint.peer_state(self.peer)? == PeerState::Left;
                    match pair.endpoint.probe_completion()?.map(Event::into_result).transpose()? {
                        Some(Event::Remote { id: STOP, .. }) => return Ok(()),
                        _ => ensure!(!has_left, "rank {} has given up", self.peer),
                    }
                }
            }
        }
    }
}
