//! The rare side of an asymmetric fence.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::fence;

use photon_core::host::Scope;
use photon_core::sync::LightFence;
use rustix::thread::{MembarrierCommand, membarrier};

/// Asks the kernel for `membarrier`, which lets a fence's rare side pay for its frequent one.
pub fn register_fences() -> bool {
    use MembarrierCommand::*;
    [RegisterPrivateExpedited, RegisterGlobalExpedited, PrivateExpedited]
        .into_iter()
        .all(|command| membarrier(command).is_ok())
}

/// Runs what pairs with `light` on every thread of `scope`.
pub fn heavy_fence(light: LightFence, scope: Scope) {
    fence(SeqCst);
    let command = match scope {
        Scope::Process => MembarrierCommand::PrivateExpedited,
        Scope::Host => MembarrierCommand::GlobalExpedited,
    };
    // Once registered, it fails only while the kernel is short of memory.
    while light.asymmetric && membarrier(command) == Err(rustix::io::Errno::NOMEM) {
        std::thread::yield_now();
    }
}
