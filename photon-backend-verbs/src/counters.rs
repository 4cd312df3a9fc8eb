//! What the ports and the device have counted.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use photon_core::backend::Attribute;
use photon_core::make;

#[derive(Clone, Copy)]
pub(crate) enum Count {
    WorkRequests,
    Inline,
    Signalled,
    Doorbells,
    SendQueueFull,
    Immediates,
    FailedCompletions,
    Connections,
    ConnectRetries,
    DeviceEvents,
    AddressHandles,
    Multicasts,
}

const NAMES: [&str; 12] = [
    "work_requests",
    "inline_requests",
    "signalled_requests",
    "doorbells",
    "send_queue_full",
    "immediates_received",
    "failed_completions",
    "connections",
    "connect_retries",
    "device_events",
    "address_handles",
    "multicasts",
];

/// One port's counters, on cache lines of their own.
#[derive(Default)]
#[repr(align(128))]
pub(crate) struct Counters([AtomicU64; NAMES.len()]);

impl Counters {
    /// Only the port adds, so this needs no locked instruction.
    #[inline]
    pub fn add(&self, count: Count, amount: u64) {
        let counter = &self.0[count as usize];
        counter.store(counter.load(Relaxed) + amount, Relaxed);
    }

    pub fn totals(ports: &[Arc<Self>]) -> impl Iterator<Item = Attribute> {
        let total = |n: usize| ports.iter().map(|port| port.0[n].load(Relaxed)).sum::<u64>();
        NAMES.iter().enumerate().map(move |(n, name)| make::fixed(name, total(n)))
    }
}

/// How often a port has told a sender to wait. The card retries that by itself, so only the
/// driver's counter, which all users of the port share, can tell.
pub(crate) struct NotReady(Option<(PathBuf, u64)>);

impl NotReady {
    /// Starts counting for `port` of the device whose sysfs folder is `device`.
    pub fn start(device: &Path, port: u8) -> Self {
        // The names that mlx5, bnxt_re and Soft-RoCE give it.
        let files = ["out_of_buffer", "oob_drop_count", "send_rnr_err"];
        let paths = files.map(|file| device.join(format!("ports/{port}/hw_counters/{file}")));
        Self(paths.into_iter().find_map(|path| read(&path).map(|first| (path, first))))
    }

    pub fn attribute(&self) -> Attribute {
        let count = self.0.as_ref().and_then(|(path, first)| read(path)?.checked_sub(*first));
        let value =
            count.map_or("not counted by this driver".to_owned(), |count| count.to_string());
        make::fixed("receiver_not_ready", value)
    }
}

fn read(path: &Path) -> Option<u64> {
    std::fs::read_to_string(path).ok()?.trim().parse().ok()
}
