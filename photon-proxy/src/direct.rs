//! The port of a rank that has a device of its own, in a job where others do not.

use std::os::fd::BorrowedFd;

use corosensei::on_stack;
use corosensei::stack::DefaultStack;
use photon_core::backend::datagram::DatagramPort;
use photon_core::backend::{Atomic, Directory, Port, PortEvent, Read, Refusal, Write};
use photon_core::{Result, error};

use crate::trunk::Trunk;

const STACK_BYTES: usize = 1 << 20;

/// What is for a peer with a device of its own passes straight through.
pub struct DirectPort {
    trunk: Trunk,
    /// Polls run on this, since a provider's own can take nearly all the stack that a call may use.
    stack: DefaultStack,
}

impl DirectPort {
    pub fn new(trunk: Trunk) -> Result<Self> {
        let stack = DefaultStack::new(STACK_BYTES);
        Ok(Self {
            trunk,
            stack: stack.map_err(|why| error!(Exhausted, "cannot map a stack: {why}"))?,
        })
    }
}

impl Port for DirectPort {
    // The routes have the real one.
    fn address(&self) -> Vec<u8> {
        Vec::new()
    }

    fn describe(&self, peer: usize) -> Option<String> {
        let address = self.trunk.port.describe(self.trunk.routes().node(peer))?;
        Some(if self.relays(peer) { format!("the proxy {address}") } else { address })
    }

    fn start(&mut self, _: Directory) -> Result<()> {
        Ok(())
    }

    fn relays(&self, peer: usize) -> bool {
        self.trunk.is_shared(peer)
    }

    fn connect(&mut self, peer: usize) -> Result<()> {
        if self.relays(peer) { self.trunk.connect(0, peer) } else { self.trunk.port.connect(peer) }
    }

    fn disconnect(&mut self, peer: usize) {
        if self.relays(peer) {
            self.trunk.cut(0, peer);
            self.trunk.send_notices();
        } else {
            self.trunk.port.disconnect(peer);
        }
    }

    unsafe fn write(&mut self, write: &Write) -> Result<(), Refusal> {
        // SAFETY: the caller's.
        unsafe {
            if self.relays(write.peer) {
                self.trunk.write(0, write)
            } else {
                self.trunk.port.write(write)
            }
        }
    }

    unsafe fn read(&mut self, read: &Read) -> Result<(), Refusal> {
        // SAFETY: the caller's.
        unsafe { self.trunk.port.read(read) }
    }

    unsafe fn atomic(&mut self, atomic: &Atomic) -> Result<(), Refusal> {
        // SAFETY: the caller's.
        unsafe { self.trunk.port.atomic(atomic) }
    }

    // A job uses them only if it turns out to have no client.
    fn datagrams(&mut self) -> Option<&mut dyn DatagramPort> {
        self.trunk.port.datagrams()
    }

    fn submit(&mut self) {
        self.trunk.port.submit();
    }

    fn joins_writes(&self) -> bool {
        self.trunk.port.joins_writes()
    }

    fn poll(&mut self, events: &mut Vec<PortEvent>) {
        on_stack(&mut self.stack, || self.trunk.poll(&mut |_, event| events.push(event)));
    }

    fn slow_progress(&mut self, events: &mut Vec<PortEvent>) -> bool {
        self.trunk.slow_progress(&mut |_, event| events.push(event))
    }

    fn arm(&mut self) -> bool {
        self.trunk.arm()
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.trunk.port.descriptor()
    }

    fn slow_descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.trunk.port.slow_descriptor()
    }
}
