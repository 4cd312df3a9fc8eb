//! The operations that the provider holds, each under the context by which it is reported.

use std::collections::BTreeMap;
use std::ptr::{NonNull, null_mut};

use photon_core::backend::Token;

use crate::ffi::{Ptr, fi_context2};

/// Who waits for an operation.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Waiter {
    /// The core.
    Token(Token),
    /// Nobody, but a failure loses the peer.
    Nobody,
    /// The release of a registration, under this number.
    Fence(u64),
}

/// An operation that was posted to `peer`.
#[derive(Clone, Copy)]
pub struct Operation {
    pub peer: usize,
    pub waiter: Waiter,
}

#[repr(C)]
struct Slot {
    /// The provider's, under `FI_CONTEXT` or `FI_CONTEXT2`. It must come first.
    scratch: fi_context2,
    /// `None` if the slot is free, or was given up and is only kept for the provider's sake.
    operation: Option<Operation>,
    spare: [[u8; SPARE_BYTES]; MOST_PARTS],
}

/// How many writes may leave as one.
pub const MOST_PARTS: usize = 4;
/// The room in each context for a copy of each one's source, if that is short.
pub const SPARE_BYTES: usize = 128;

/// The room in `context` for a `part`, which lasts until the operation is reported.
pub fn spare(context: Ptr, part: usize) -> *mut u8 {
    context.wrapping_byte_add(std::mem::offset_of!(Slot, spare) + part * SPARE_BYTES).cast()
}

/// A pool of contexts that grows to the most that were ever in use. Slots never move.
#[derive(Default)]
pub struct Operations {
    all: Vec<NonNull<Slot>>,
    free: Vec<NonNull<Slot>>,
    /// How many operations are open, given-up ones aside.
    open: usize,
    /// How many reads each unfinished fence waits for.
    fences: BTreeMap<u64, usize>,
}

// SAFETY: the pool owns its slots.
unsafe impl Send for Operations {}

impl Operations {
    pub fn open(&self) -> usize {
        self.open
    }

    /// The context under which to post `operation`.
    #[inline]
    pub fn begin(&mut self, operation: Operation) -> Ptr {
        let slot = self.free.pop().unwrap_or_else(|| self.grow());
        // SAFETY: the slot is live, and the provider does not hold it.
        unsafe { (*slot.as_ptr()).operation = Some(operation) };
        self.open += 1;
        if let Waiter::Fence(fence) = operation.waiter {
            *self.fences.entry(fence).or_default() += 1;
        }
        slot.as_ptr().cast()
    }

    #[cold]
    fn grow(&mut self) -> NonNull<Slot> {
        let scratch = fi_context2 { internal: [null_mut(); 8] };
        let slot = Slot { scratch, operation: None, spare: [[0; SPARE_BYTES]; MOST_PARTS] };
        let slot = NonNull::from(Box::leak(Box::new(slot)));
        self.all.push(slot);
        slot
    }

    /// Takes back a context, and returns its operation unless that was given up.
    ///
    /// # Safety
    /// `context` is null, or is from [`begin`](Self::begin) and has not been taken back since.
    #[inline]
    pub unsafe fn end(&mut self, context: Ptr) -> Option<Operation> {
        let slot = NonNull::new(context.cast::<Slot>())?;
        self.free.push(slot);
        self.close(slot)
    }

    #[inline]
    fn close(&mut self, slot: NonNull<Slot>) -> Option<Operation> {
        // SAFETY: the slot is live, and this field is not the provider's.
        let operation = unsafe { (*slot.as_ptr()).operation.take() }?;
        self.open -= 1;
        if let Waiter::Fence(fence) = operation.waiter {
            self.fences.entry(fence).and_modify(|reads| *reads -= 1);
            self.fences.retain(|_, reads| *reads > 0);
        }
        Some(operation)
    }

    fn each(&self) -> impl Iterator<Item = (NonNull<Slot>, Operation)> {
        // SAFETY: the slots are live, and this field is not the provider's.
        self.all.iter().filter_map(|&slot| Some((slot, unsafe { (*slot.as_ptr()).operation }?)))
    }

    /// Ends every operation to `peer`, and returns the core's tokens among them. Their contexts
    /// stay out of use until the provider reports them, if it ever does.
    pub fn give_up(&mut self, peer: usize) -> Vec<Token> {
        let doomed: Vec<_> = self.each().filter(|(_, operation)| operation.peer == peer).collect();
        let token = |(slot, _)| match self.close(slot)?.waiter {
            Waiter::Token(token) => Some(token),
            _ => None,
        };
        doomed.into_iter().filter_map(token).collect()
    }

    pub fn is_fencing(&self, fence: u64) -> bool {
        self.fences.contains_key(&fence)
    }

    /// The peers for whose answers `fence` still waits.
    pub fn holding_up(&self, fence: u64) -> Vec<usize> {
        let operations = self.each().map(|(_, operation)| operation);
        operations.filter(|op| op.waiter == Waiter::Fence(fence)).map(|op| op.peer).collect()
    }
}

impl Drop for Operations {
    fn drop(&mut self) {
        for slot in &self.all {
            // SAFETY: each slot is a box of its own, and the endpoints are closed by now.
            drop(unsafe { Box::from_raw(slot.as_ptr()) });
        }
    }
}
