//! The variables of libfabric that get another default here. The user's own values always count.

use std::ffi::{CStr, CString};
use std::path::Path;
use std::time::Duration;

/// Has `ofi_rxm` post one set of receives for all peers, in place of 2 MiB for each. It looks at this
/// whenever it is asked, or opens a domain or an endpoint.
pub const SHARED_RECEIVES: &CStr = c"FI_OFI_RXM_USE_SRX=1";

/// What bears on the defaults.
#[derive(Clone, Copy)]
struct Facts {
    version: (u32, u32),
    timeout: Duration,
    has_kdreg2: bool,
    /// Whether the user has a view on efa's huge pages.
    huge_pages: bool,
}

/// The defaults that libfabric of `version` reads once in a process.
pub fn defaults(version: (u32, u32), timeout: Duration) -> Vec<&'static CStr> {
    let has_kdreg2 = Path::new("/dev/kdreg2").exists();
    let huge_pages = std::env::var_os("FI_EFA_USE_HUGE_PAGE").is_some();
    let entries = entries(Facts { version, timeout, has_kdreg2, huge_pages }).into_iter();
    entries.flat_map(CString::new).map(|entry| &*Box::leak(entry.into_boxed_c_str())).collect()
}

fn entries(Facts { version, timeout, has_kdreg2, huge_pages }: Facts) -> Vec<String> {
    // The usual monitor patches `munmap` and others as a domain opens and closes, which crashes any
    // thread that is in one of them. A version that does not know a monitor's name takes that one.
    let monitor = if has_kdreg2 && version >= (2, 0) { "kdreg2" } else { "userfaultfd" };
    let seconds = timeout.as_millis().div_ceil(1000);
    let mut entries = vec![
        format!("FI_MR_CACHE_MONITOR={monitor}"),
        // These two abort when a first contact has taken so long.
        format!("FI_PSM2_CONN_TIMEOUT={seconds}"),
        format!("FI_PSM3_CONN_TIMEOUT={seconds}"),
        // Immediates that use up no receive can overrun the completion queue.
        "FI_EFA_USE_UNSOLICITED_WRITE_RECV=0".to_owned(),
        // For datagrams, verbs would start a thread that answers on a TCP port of every interface.
        "FI_VERBS_DGRAM_USE_NAME_SERVER=0".to_owned(),
    ];
    // Before Linux 5.13 efa aborts in `fork` without this. With it, it aborts if huge pages are asked for.
    entries.extend((!huge_pages).then(|| "FI_EFA_FORK_SAFE=1".to_owned()));
    entries
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_default_is_one_that_this_libfabric_would_mistake_or_abort_on() {
        let timeout = Duration::from_millis(2500);
        let usual = Facts { version: (2, 0), timeout, has_kdreg2: false, huge_pages: false };
        let has = |facts, entry: &str| entries(facts).iter().any(|found| found == entry);
        assert!(has(usual, "FI_MR_CACHE_MONITOR=userfaultfd"));
        assert!(has(Facts { has_kdreg2: true, ..usual }, "FI_MR_CACHE_MONITOR=kdreg2"));
        let old = Facts { has_kdreg2: true, version: (1, 17), ..usual };
        assert!(has(old, "FI_MR_CACHE_MONITOR=userfaultfd"));
        assert!(has(usual, "FI_PSM2_CONN_TIMEOUT=3") && has(usual, "FI_EFA_FORK_SAFE=1"));
        assert!(!has(Facts { huge_pages: true, ..usual }, "FI_EFA_FORK_SAFE=1"));
    }
}
