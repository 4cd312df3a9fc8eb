//! A neighbour's memory, for plain loads and stores.

use std::fmt;

use photon_core::RemoteRegion;
use photon_core::engine::Mapping;

/// A neighbour's region in this process, from [`Endpoint::map`](crate::Endpoint::map).
///
/// Its pointer stays valid for as long as this or a clone lives. Once the owner has dropped the region, the
/// bytes read as zeros and stores reach nobody. Loads and stores are ordered only by the program: a
/// [`flush`](crate::Endpoint::flush) or a remote id comes after the stores before it.
///
/// ```
/// # let photon = photon::Photon::init(photon::Config::new())?;
/// # let mut endpoint = photon.endpoint(0)?;
/// let region = photon.alloc(8)?;
/// if let Some(mapped) = endpoint.map(0, region.remote())? {
///     // SAFETY: the word is inside the region and aligned, and nobody else uses it.
///     unsafe { mapped.as_ptr().cast::<u64>().write(7) };
///     assert_eq!(region.load::<u64>(0)?, 7);
/// }
/// # Ok::<(), photon::Error>(())
/// ```
#[derive(Clone)]
pub struct MappedRegion {
    mapping: Mapping,
    offset: usize,
    len: usize,
}

impl MappedRegion {
    /// The part of `mapping` that `region` names, if it lies inside.
    pub(crate) fn new(mapping: Mapping, region: &RemoteRegion) -> Option<Self> {
        let (offset, len) =
            (region.address().checked_sub(mapping.address())? as usize, region.len());
        (offset.checked_add(len)? <= mapping.bytes().1).then_some(Self { mapping, offset, len })
    }

    /// Its first byte.
    pub fn as_ptr(&self) -> *mut u8 {
        self.mapping.bytes().0.as_ptr().wrapping_add(self.offset)
    }

    /// Its length in bytes.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether its length is 0.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Whether its owner still has the region.
    pub fn is_live(&self) -> bool {
        self.mapping.is_live()
    }
}

impl fmt::Debug for MappedRegion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MappedRegion")
            .field("start", &self.as_ptr())
            .field("len", &self.len)
            .finish()
    }
}
