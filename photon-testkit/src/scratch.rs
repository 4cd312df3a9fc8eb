//! Empty scratch directories that only one test sees.

use std::ffi::{CStr, CString};
use std::path::PathBuf;

fn mount(place: &CStr, flags: libc::c_ulong) -> bool {
    let (kind, options) = (c"tmpfs".as_ptr(), c"size=64m".as_ptr().cast());
    // SAFETY: all are strings that end in a zero.
    unsafe { libc::mount(kind, place.as_ptr(), kind, flags, options) == 0 }
}

/// The directories in which programs leave files, each replaced by an empty one of 64 MiB.
pub struct Scratch(Vec<PathBuf>);

impl Scratch {
    /// Gives the calling thread, and the processes that it starts, a mount namespace of their own.
    /// A directory that holds the test itself stays as it is.
    ///
    /// Without the right to do so, it calls [`missing`](crate::missing) and returns `None`.
    pub fn private() -> Option<Self> {
        // SAFETY: the table of descriptors stays shared.
        let unshared = unsafe { libc::unshare(libc::CLONE_NEWNS) } == 0;
        if !(unshared && mount(c"/", libc::MS_PRIVATE | libc::MS_REC)) {
            crate::missing("root, for a mount namespace");
            return None;
        }
        let test = std::env::current_exe().expect("the path of the test");
        let places = ["/dev/shm", "/tmp", "/var/tmp", "/run"].map(PathBuf::from).into_iter();
        let places: Vec<_> = places.filter(|at| at.is_dir() && !test.starts_with(at)).collect();
        for place in &places {
            let name = CString::new(place.as_os_str().as_encoded_bytes()).expect("a path");
            assert!(mount(&name, 0), "cannot mount {place:?}: {}", std::io::Error::last_os_error());
        }
        Some(Self(places))
    }

    /// What is in them now.
    pub fn files(&self) -> Vec<PathBuf> {
        let entries = self.0.iter().flat_map(|place| place.read_dir().expect("a directory"));
        entries.map(|entry| entry.expect("an entry").path()).collect()
    }
}
