//! The protocols. Each module holds both sides of one, and the state of its open operations.

pub mod accumulate;
pub mod amo;
pub mod collective;
pub mod eager;
pub mod flush;
pub mod message;
pub mod overlap;
pub mod packed;
pub mod reassembly;
pub mod rendezvous;
pub mod rma;
pub mod segment;
