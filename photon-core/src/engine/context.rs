//! The parts of an engine that all its peers share.

use super::arrivals::Arrivals;
use super::completions::Completions;
use super::env::Env;
use super::mail::Mail;
use super::receives::Receives;
use super::rkeys::RkeyCache;
use super::scheduler::Scheduler;
use super::transport::Transport;
use crate::regions::Accessor;

pub struct Context {
    // First, so that the device lets go before any memory is freed.
    pub transport: Transport,
    pub scheduler: Scheduler,
    pub completions: Completions,
    pub receives: Receives,
    pub mail: Mail,
    pub rkeys: RkeyCache,
    /// This rank's own regions.
    pub regions: Accessor,
    pub env: Env,
    pub allowance: Allowance,
    pub arrivals: Box<Arrivals>,
}

/// What the holder of an endpoint may choose before it posts.
#[derive(Clone, Copy, Debug, Default)]
pub struct Allowance {
    /// How many more posts to each peer wait where they would have been refused.
    pub backlog: usize,
    /// The bytes of each ledger that are kept for ids. A put that would be eager there goes in two
    /// parts.
    pub spare: usize,
}
