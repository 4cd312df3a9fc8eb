//! uDAPL 2, loaded at run time.
//!
//! This crate is internal: its interface changes without notice. Programs use `photon-rdma`.

mod backend;
mod dat;
mod names;
mod port;

pub use backend::{SETTINGS, open, survey};
