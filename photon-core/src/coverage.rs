//! The engine's paths by name. With the feature `coverage` a thread notes those that it takes, so
//! that the simulation can tell which it has left out. Without it this costs nothing.

macro_rules! paths {
    ($($path:ident)*) => {
        #[derive(Clone, Copy, Debug)]
        pub(crate) enum Path {
            $($path,)*
        }

        #[cfg(feature = "coverage")]
        const ALL: &[Path] = &[$(Path::$path,)*];
    };
}

paths! {
    InlineEagerPut InlineMappedPut InlineGet InlineAtomic InlineSend
    EagerPut MappedPut IdOnly DirectGet DirectAtomic EagerSend OneCommandGet OneReadGet
    OneCommandAtomic Operation Refusal Backlog MovedAhead FlushAll Detach
    MappedWrite SoftwareWrite BouncedWrite InlineWrite StagedWrite DeviceWrite
    MappedRead KernelRead SoftwareRead RaggedRead StagedRead DeviceRead
    MappedAtomic SoftwareAtomic DeviceAtomic SwapRetry RkeyQuery
    InlineLocal InlineRemote InlineReady InlineIdle PlainNotice GeneralNotice AfterControl
    MessageFragments PlacedAhead SpinForReply Answer QueuedReply IdleSnapshot Doorbell Sweep
    Coalesced StatusRides BothMarks StreamResumed SendQueueFull StatusScan
    DirectCollective CollectiveBounced CollectiveQueued Revoke
    NamelessPut NamelessAtomic DirectParts Scatter Gather Window
    DirectAccumulate SoftwareAccumulate DeviceAccumulate ElementByElement LockSwitchedOn
    PushedSend Received Urge FetchedAhead OfferDeferred MappedPull KernelPull Stream EarlyStream StraightWrite
    DatagramToNeighbour DatagramByDevice DatagramInRing DatagramKept DatagramDropped FanOut
}

#[cfg(feature = "coverage")]
thread_local! {
    static TAKEN: std::cell::Cell<u128> = const { std::cell::Cell::new(0) };
}

impl Path {
    #[inline(always)]
    pub(crate) fn taken(self) {
        #[cfg(feature = "coverage")]
        TAKEN.set(TAKEN.get() | 1 << self as u32);
    }
}

/// The paths that this thread has not taken.
#[cfg(feature = "coverage")]
pub fn missed() -> Vec<String> {
    let missed = ALL.iter().filter(|&&path| TAKEN.get() >> path as u32 & 1 == 0);
    missed.map(|path| format!("{path:?}")).collect()
}
