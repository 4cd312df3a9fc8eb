//! The backend's contract, on the real libfabric over loopback and without the protocol.

mod datagrams;
mod faults;
mod guest;
mod rig;
mod transfers;
