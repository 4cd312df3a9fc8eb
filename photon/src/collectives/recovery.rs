//! The [methods](crate::operations) with which the survivors of a group carry on.

use photon_core::collective::{Group, Purpose};
use photon_core::engine::{self, Mode, Post, Status, What};
use photon_core::{Data, Result};

use crate::handle::{Access, Handle};

impl<A: Access> Handle<A> {
    /// Runs an agreement, and gives its result as the engine does.
    pub(crate) fn agreement(&self, group: &Group, purpose: Purpose) -> Result<Data> {
        let post = Post { peer: 0, what: What::Agreement(group, purpose), mode: Mode::Blocking };
        // SAFETY: it has no spans.
        match unsafe { engine::post(self, post, |status| status) }? {
            Status::Pending(request) => self.finish(post.describe(), request, |output| output.data),
            Status::Done(_) => unreachable!("an agreement ends in its request"),
        }
    }
}

macro_rules! recovering {
    ($v:vis, $($m:tt)?) => {
        /// Gives every surviving member of `group` the same [`Agreement`]: the bitwise and of their
        /// values, and the members that are lost. That holds whoever dies meanwhile, and even if the
        /// group's collectives have failed. A death is no error here.
        ///
        /// If it meets the [time limit](Self::set_time_limit), it stays open and may still end on the
        /// others. The next `agree` on the group takes it up again, with the first value.
        $v fn agree(&$($m)? self, group: &Group, value: u64) -> Result<Agreement> {
            Ok(make::agreement(&self.handle(Seal).agreement(group, Purpose::Agree(value))?))
        }

        /// Gives every surviving member of `group` the same new group of the survivors, who are found
        /// as by [`agree`](Self::agree). It differs from every other group, even if nobody was lost, so
        /// its collectives work where those of `group` have failed. It may have a member that has just
        /// died: then they fail too, and it is shrunk in turn.
        $v fn shrink(&$($m)? self, group: &Group) -> Result<Group> {
            let handle = self.handle(Seal);
            make::survivors(&handle.agreement(group, Purpose::Shrink)?, group, handle.job.size())
        }

        /// Fails the open and the later collectives of `group` on all its members, with
        /// [`Revoked`](crate::ErrorKind::Revoked) unless they have failed already. One member calls it,
        /// or several, and it does not wait. [`agree`](Self::agree) and [`shrink`](Self::shrink) still work.
        $v fn revoke(&$($m)? self, group: &Group) -> Result<()> {
            self.handle(Seal).with(|engine| engine.revoke_group(group))
        }

        /// The ranks of a group's members, in ascending order.
        $v fn members(&self, group: &Group) -> Result<Vec<usize>> {
            make::members(group, self.handle(Seal).job.size())
        }
    };
}

pub(crate) use recovering;
