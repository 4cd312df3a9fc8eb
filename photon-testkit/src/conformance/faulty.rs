//! A wrapper that makes any network refuse every Nth post or registration.

use std::os::fd::BorrowedFd;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use photon_core::backend::*;
use photon_core::{Result, error};

/// One kind of call.
#[derive(Default)]
pub struct Calls {
    /// Every so many fail. With 0, none does.
    pub fail_every: AtomicUsize,
    pub failed: AtomicUsize,
    /// Those that the network took, and those that were made to fail.
    counted: AtomicUsize,
}

impl Calls {
    /// Runs `call`, unless it is this one's turn to fail.
    fn make<T, E>(&self, call: impl FnOnce() -> Result<T, E>, failure: E) -> Result<T, E> {
        if (self.counted.load(Relaxed) + 1).is_multiple_of(self.fail_every.load(Relaxed)) {
            self.counted.fetch_add(1, Relaxed);
            self.failed.fetch_add(1, Relaxed);
            return Err(failure);
        }
        call().inspect(|_| _ = self.counted.fetch_add(1, Relaxed))
    }
}

/// One rank's faults.
#[derive(Default)]
pub struct Switches {
    pub posts: Calls,
    pub registrations: Calls,
    pub registered_bytes: AtomicUsize,
}

/// A backend or a port.
pub struct Faulty<T: ?Sized>(pub Box<T>, pub Arc<Switches>);

struct Counted(Faulty<dyn Registration>, usize);

impl Registration for Counted {
    fn local(&self, port: usize) -> DeviceKey {
        self.0.0.local(port)
    }

    fn remote(&self, port: usize) -> RemotePlace {
        self.0.0.remote(port)
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        self.0.1.registered_bytes.fetch_sub(self.1, Relaxed);
    }
}

impl Backend for Faulty<dyn Backend> {
    fn name(&self) -> &'static str {
        self.0.name()
    }

    fn capabilities(&self) -> Capabilities {
        self.0.capabilities()
    }

    fn agreed(&self) -> Vec<(String, String)> {
        self.0.agreed()
    }

    fn open_port(&self, index: usize) -> Result<Box<dyn Port>> {
        Ok(Box::new(Faulty(self.0.open_port(index)?, self.1.clone())))
    }

    unsafe fn register(
        &self,
        start: NonNull<u8>,
        len: usize,
        access: Access,
    ) -> Result<Box<dyn Registration>> {
        // SAFETY: our caller makes the same promise.
        let register = || unsafe { self.0.register(start, len, access) };
        let failure = error!(Exhausted, "a registration was made to fail");
        let registration = self.1.registrations.make(register, failure)?;
        self.1.registered_bytes.fetch_add(len, Relaxed);
        Ok(Box::new(Counted(Faulty(registration, self.1.clone()), len)))
    }

    fn attributes(&self) -> Vec<Attribute> {
        self.0.attributes()
    }
}

impl Faulty<dyn Port> {
    fn post(
        &mut self,
        post: impl FnOnce(&mut dyn Port) -> Result<(), Refusal>,
    ) -> Result<(), Refusal> {
        let failure = Refusal::Failed(error!(Transport, "a post was made to fail"));
        self.1.posts.make(|| post(&mut *self.0), failure)
    }
}

/// Passes methods on as they are.
macro_rules! forward {
    ($($name:ident(&$($mut:ident)? [$this:ident] $(, $argument:ident: $type:ty)?) $(-> $result:ty)?;)*) => {$(
        fn $name(&$($mut)? $this $(, $argument: $type)?) $(-> $result)? {
            $this.0.$name($($argument)?)
        }
    )*};
}

impl Port for Faulty<dyn Port> {
    forward! {
        address(&[self]) -> Vec<u8>;
        describe(&[self], peer: usize) -> Option<String>;
        start(&mut [self], directory: Directory) -> Result<()>;
        connect(&mut [self], peer: usize) -> Result<()>;
        disconnect(&mut [self], peer: usize);
        submit(&mut [self]);
        joins_writes(&[self]) -> bool;
        poll(&mut [self], events: &mut Vec<PortEvent>);
        slow_progress(&mut [self], events: &mut Vec<PortEvent>) -> bool;
        arm(&mut [self]) -> bool;
        descriptor(&[self]) -> Option<BorrowedFd<'_>>;
        slow_descriptor(&[self]) -> Option<BorrowedFd<'_>>;
    }

    unsafe fn write(&mut self, write: &Write) -> Result<(), Refusal> {
        // SAFETY: our caller makes the same promise.
        self.post(|port| unsafe { port.write(write) })
    }

    unsafe fn read(&mut self, read: &Read) -> Result<(), Refusal> {
        // SAFETY: as above.
        self.post(|port| unsafe { port.read(read) })
    }

    unsafe fn atomic(&mut self, atomic: &Atomic) -> Result<(), Refusal> {
        // SAFETY: as above.
        self.post(|port| unsafe { port.atomic(atomic) })
    }
}
