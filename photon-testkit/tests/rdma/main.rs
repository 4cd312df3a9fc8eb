//! Tests on a real RDMA device, of the backend that the `PHOTON_*` variables choose.
//! `scripts/suites/rdma` runs them.

mod ports;
mod rig;
