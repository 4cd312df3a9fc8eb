//! The two kinds of memory that peers can reach.

use photon::{Photon, Region};

const PAGE: usize = 4096;

#[derive(Clone, Copy, clap::ValueEnum, serde::Serialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Memory {
    /// Allocated by Photon
    Alloc,
    /// The program's own, which takes other paths on some backends
    Registered,
}

impl Memory {
    /// `len` zeroed bytes that start a page. Registered ones are never freed.
    pub(crate) fn region(self, photon: &Photon, len: usize) -> photon::Result<Region> {
        if let Self::Alloc = self {
            return photon.alloc(len);
        }
        let memory = vec![0u8; len + PAGE].leak();
        let skipped = memory.as_ptr().align_offset(PAGE);
        // SAFETY: it is never freed, and is used only through the region.
        unsafe { photon.register(memory[skipped..].as_mut_ptr(), len) }
    }
}
