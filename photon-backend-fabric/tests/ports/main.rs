//! The backend's contract, on the real libfabric over loopback and without the protocol.

mod datagrams;
mod faults;
mod guest;
mod on_standin;
mod rig;
#[path = "../standin/mod.rs"]
mod standin;
mod transfers;
