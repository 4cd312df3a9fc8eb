//! The `photon` command as its users run it, and the bootstrap under every launcher.

mod bench;
mod bootstrap;
mod check;
mod info;
mod leftovers;
mod report;
mod run;
mod scale;
mod status;
mod support;
mod trace;
