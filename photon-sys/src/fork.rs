//! Tells a forked child from the process that made an object.

/// Remembers the process that made it.
///
/// A forked child shares its parent's descriptors, shared memory and device objects, but none of
/// its threads. So it must leave what it has inherited alone, even when it drops it.
#[derive(Clone, Copy, Debug)]
pub struct ForkGuard(u32);

impl ForkGuard {
    /// The guard of the calling process.
    pub fn this_process() -> Self {
        Self(std::process::id())
    }

    /// Whether the caller is a forked child of that process. It costs a system call.
    pub fn is_inherited(self) -> bool {
        self.0 != std::process::id()
    }
}
