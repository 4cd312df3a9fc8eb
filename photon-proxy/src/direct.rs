//! The port of a rank that has a device of its own, in a job where others do not.

use std::os::fd::BorrowedFd;

use photon_core::Result;
use photon_core::backend::{Atomic, Directory, Port, PortEvent, Read, Refusal, Write};

use crate::trunk::Trunk;

/// What is for a peer with a device of its own passes straight through.
pub struct DirectPort(Trunk);

impl DirectPort {
    pub fn new(trunk: Trunk) -> Self {
        Self(trunk)
    }
}

impl Port for DirectPort {
    // The routes have the real one.
    fn address(&self) -> Vec<u8> {
        Vec::new()
    }

    fn describe(&self, peer: usize) -> Option<String> {
        let address = self.0.port.describe(self.0.routes().node(peer))?;
        Some(if self.relays(peer) { format!("the proxy {address}") } else { address })
    }

    fn start(&mut self, _: Directory) -> Result<()> {
        Ok(())
    }

    fn relays(&self, peer: usize) -> bool {
        self.0.is_shared(peer)
    }

    fn connect(&mut self, peer: usize) -> Result<()> {
        if self.relays(peer) { self.0.connect(0, peer) } else { self.0.port.connect(peer) }
    }

    fn disconnect(&mut self, peer: usize) {
        if self.relays(peer) {
            self.0.cut(0, peer);
            self.0.send_cuts();
        } else {
            self.0.port.disconnect(peer);
        }
    }

    unsafe fn write(&mut self, write: &Write) -> Result<(), Refusal> {
        // SAFETY: the caller's.
        unsafe {
            if self.relays(write.peer) { self.0.write(0, write) } else { self.0.port.write(write) }
        }
    }

    unsafe fn read(&mut self, read: &Read) -> Result<(), Refusal> {
        // SAFETY: the caller's.
        unsafe { self.0.port.read(read) }
    }

    unsafe fn atomic(&mut self, atomic: &Atomic) -> Result<(), Refusal> {
        // SAFETY: the caller's.
        unsafe { self.0.port.atomic(atomic) }
    }

    fn submit(&mut self) {
        self.0.port.submit();
    }

    fn joins_writes(&self) -> bool {
        self.0.port.joins_writes()
    }

    fn poll(&mut self, events: &mut Vec<PortEvent>) {
        self.0.poll(&mut |_, event| events.push(event));
    }

    fn slow_progress(&mut self, events: &mut Vec<PortEvent>) -> bool {
        self.0.slow_progress(&mut |_, event| events.push(event))
    }

    fn arm(&mut self) -> bool {
        self.0.arm()
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.0.port.descriptor()
    }

    fn slow_descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.0.port.slow_descriptor()
    }
}
