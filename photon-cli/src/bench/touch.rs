//! Which words of a transfer are written and read while the clock runs.

use std::ops::Range;

use anyhow::Result;

const LINE: usize = 64;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum, serde::Serialize)]
#[serde(rename_all = "kebab-case")]
pub(super) enum Touch {
    /// A word in every cache line, and the last one
    All,
    /// The first word and the last
    Ends,
}

impl Touch {
    /// Visits the offsets of those words among `bytes`.
    #[inline(always)]
    pub(super) fn try_each(
        self,
        bytes: Range<usize>,
        mut visit: impl FnMut(usize) -> Result<()>,
    ) -> Result<()> {
        let (mut at, last) = (bytes.start, bytes.end - 8);
        let step = if self == Self::All { LINE } else { bytes.len() };
        while at < last {
            visit(at)?;
            at += step;
        }
        visit(last)
    }

    /// Whether the word at `offset` of a transfer of `len` bytes is one of them.
    pub(super) fn includes(self, offset: usize, len: usize) -> bool {
        offset == 0 || offset == len - 8 || self == Self::All && offset.is_multiple_of(LINE)
    }
}
