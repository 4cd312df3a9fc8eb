//! OpenSHMEM on Photon's public API.
//!
//! What a PE has mapped of its neighbours' [symmetric] memory, it reads and writes itself. All else goes
//! through one endpoint, the [link]. Collectives divide in the same way.
//!
//! The exported [entries] come from the table in `generator/`. An `unsafe` function here asks of its
//! pointers what the specification asks of the routine that it carries out. Symmetric addresses, PEs and
//! handles are checked, and a wrong one [ends the job](ending).

mod allocator;
mod arithmetic;
mod atomics;
mod collectives;
mod contexts;
mod copying;
mod ending;
mod entries;
mod heap;
mod link;
mod locks;
mod order;
mod pacing;
mod routine;
mod settings;
mod setup;
mod splits;
mod symmetric;
mod teams;
mod transfers;
mod waits;
mod watcher;
mod world;
