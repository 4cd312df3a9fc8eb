//! The `photon` command as its users run it, and the bootstrap under every launcher.

mod bootstrap;
mod run;
mod support;
