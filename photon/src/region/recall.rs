//! The wait of a release for the peers that know its region's key, on a device with fragile keys.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use photon_core::host::Host;
use photon_core::regions::Recall;
use photon_sys::clock::Moment;

use crate::job::Space;

const FIRST_NAP: Duration = Duration::from_micros(20);
const LONGEST_NAP: Duration = Duration::from_millis(2);
/// An endpoint that is locked for so long is taken to be locked by this thread, in a callback.
const LONGEST_CALL: Duration = Duration::from_secs(2);

/// Returns when all have answered or gone. The progress thread asks them, and gives up the silent ones.
///
/// Where that thread cannot work this returns early, and the recall keeps the key open until it is over.
#[cold]
pub fn await_answers(mut recall: Arc<Recall>, space: &Space) {
    let (system, start, mut nap) = (&space.system, Moment::now(), FIRST_NAP);
    recall.endpoints.iter().for_each(|&index| system.wake_progress_thread(index));
    if space.registrar.backend.as_ref().is_some_and(|backend| backend.is_inside_call()) {
        return;
    }
    while Arc::get_mut(&mut recall).is_none()
        && !system.unattended.load(Relaxed)
        && (start.elapsed() < LONGEST_CALL || space.regions.has_begun(&recall))
    {
        recall.endpoints.iter().for_each(|&index| system.hand_over(index));
        std::thread::sleep(nap);
        nap = (nap + nap / 2).min(LONGEST_NAP);
    }
}
