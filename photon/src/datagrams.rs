//! The methods for datagrams and multicast, which both endpoints and their common trait expand.

use std::time::Duration;

use photon_core::engine::Lock;
use photon_core::{MulticastAddress, Result};

use crate::handle::{Access, Handle};

/// How long a join sleeps between its looks at a device that is asking the subnet manager.
const NAP: Duration = Duration::from_millis(1);

impl<A: Access> Handle<A> {
    /// Starts or goes on joining, and says whether that is done.
    pub(crate) fn try_to_join(&self, group: MulticastAddress) -> Result<bool> {
        self.with(|engine| engine.join_multicast(group, self.state.time_limit()))
    }

    pub(crate) fn join(&self, group: MulticastAddress) -> Result<()> {
        while !self.try_to_join(group)? {
            std::thread::sleep(NAP);
        }
        Ok(())
    }
}

macro_rules! datagrams {
    ($v:vis, $($m:tt)?) => {
        /// The most bytes in a datagram or a multicast: from 224 to 4,064, and the same on all ranks.
        $v fn max_datagram(&$($m)? self) -> usize {
            self.handle(Seal).lock(false).engine.max_datagram()
        }

        /// Sends a copy of `from` to `peer`, which may be this rank.
        ///
        /// It never waits for `peer`, and is never refused with `Busy`. Nor does it fail because `peer` has
        /// gone. On a network it may have to ask the launcher or the device for the way there.
        $v fn send_datagram<'a>(
            &$($m)? self,
            peer: usize,
            from: impl Into<Source<'a>>,
        ) -> Result<()> {
            let from = from.into().0;
            self.handle(Seal).with(|engine| engine.send_datagram(Addressee::Rank(peer), from))
        }

        /// The same for every member of `group`. This endpoint need not be one, and gets a copy if it is.
        $v fn send_multicast<'a>(
            &$($m)? self,
            group: MulticastAddress,
            from: impl Into<Source<'a>>,
        ) -> Result<()> {
            let from = from.into().0;
            self.handle(Seal).with(|engine| engine.send_datagram(Addressee::Group(group), from))
        }

        /// Makes this endpoint a member of `group`, if it is not one. It may be in 64 at once.
        ///
        /// What is sent there after this returns arrives, unless it is lost. No other rank takes part,
        /// but a device's multicast may take a moment to set up.
        $v fn join_multicast(&$($m)? self, group: MulticastAddress) -> Result<()> {
            self.handle(Seal).join(group)
        }

        /// Ends a membership. No later probe gives a datagram of `group`, even one that has arrived.
        $v fn leave_multicast(&$($m)? self, group: MulticastAddress) -> Result<()> {
            self.handle(Seal).with(|engine| engine.leave_multicast(group))
        }
    };
}

pub(crate) use datagrams;
