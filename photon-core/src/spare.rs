//! The buffers of long payloads that were dropped, kept for the next ones.
//!
//! An allocator gives such memory back to the kernel, and faulting it in again takes several times as
//! long as filling it.

use std::sync::Mutex;

/// Shorter buffers come from the allocator every time.
pub(crate) const SHORTEST: usize = 64 << 10;
const MOST_BYTES: usize = 160 << 20;

struct Spares {
    /// Each with whether it has come since the last trim.
    buffers: [(Vec<u8>, bool); 8],
    /// The engines that will trim them.
    keepers: usize,
}

// Nobody waits for it on a payload's account, so a forked child cannot be stuck on it.
static SPARES: Mutex<Spares> =
    Mutex::new(Spares { buffers: [const { (Vec::new(), false) }; 8], keepers: 0 });

/// The capacity of the buffer for a payload of `len` bytes.
pub fn capacity_for(len: usize) -> usize {
    if len < SHORTEST {
        len
    } else {
        len.checked_next_multiple_of(1 << (len.ilog2() - 3)).unwrap_or(len)
    }
}

/// An empty buffer for `len` bytes, unless there is no memory.
pub(crate) fn take(len: usize) -> Option<Vec<u8>> {
    let (capacity, mut new) = (capacity_for(len), Vec::new());
    if len >= SHORTEST
        && let Ok(mut spares) = SPARES.try_lock()
        && let Some(found) = spares.buffers.iter_mut().find(|spare| spare.0.capacity() == capacity)
    {
        return Some(std::mem::take(&mut found.0));
    }
    new.try_reserve_exact(capacity).ok().map(|()| new)
}

/// Keeps a buffer in place of an older one, or frees it.
#[inline(never)]
pub(crate) fn give(mut buffer: Vec<u8>) {
    buffer.clear();
    let Ok(mut spares) = SPARES.try_lock() else { return };
    let Spares { buffers, keepers: 1.. } = &mut *spares else { return };
    let place = buffers.iter().position(|spare| spare.0.capacity() == 0).unwrap_or(0);
    let kept: usize = buffers.iter().map(|spare| spare.0.capacity()).sum();
    if kept + buffer.capacity() <= MOST_BYTES {
        (buffer, _) = std::mem::replace(&mut buffers[place], (buffer, true));
        buffers[place..].rotate_left(1);
    }
    drop(spares);
    drop(buffer);
}

/// Lets buffers be kept for as long as it lives.
pub(crate) struct Keeper(());

impl Keeper {
    pub fn new() -> Self {
        SPARES.lock().into_iter().for_each(|mut spares| spares.keepers += 1);
        Self(())
    }

    /// Frees those that have lain there since the last call, and says whether any are left.
    pub fn trim(&self) -> bool {
        let Ok(mut spares) = SPARES.try_lock() else { return true };
        let old = spares
            .buffers
            .each_mut()
            .map(|(buffer, new)| (!std::mem::take(new)).then(|| std::mem::take(buffer)));
        drop(spares);
        old.iter().any(Option::is_none)
    }
}

impl Drop for Keeper {
    fn drop(&mut self) {
        SPARES.lock().into_iter().for_each(|mut spares| spares.keepers -= 1);
        self.trim();
        self.trim();
    }
}
