//! The bytes that an event brings.

use std::fmt;
use std::ops::Deref;

use bytemuck::Pod;

use crate::{Result, error, spare};

/// Bytes that an operation owns. A few words need no allocation.
pub type Data = smallvec::SmallVec<[u8; 24]>;

/// The bytes of a message, or of a collective's result. It dereferences to `[u8]`.
///
/// It is owned and `Send`, and holds nothing of its endpoint. A few words are stored inside it,
/// without an allocation, so their address changes when it is moved.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Payload(pub(crate) Data);

impl Payload {
    /// A copy of the one value that it holds. It fails if that is not its length.
    #[inline]
    pub fn value<T: Pod>(&self) -> Result<T> {
        bytemuck::try_pod_read_unaligned(self).map_err(|_| {
            let (len, name, size) = (self.len(), std::any::type_name::<T>(), size_of::<T>());
            error!(InvalidArgument, "the payload has {len} bytes, but a {name} has {size}")
        })
    }

    /// A copy of the values that it holds. It fails if bytes would be left over.
    pub fn values<T: Pod>(&self) -> Result<Vec<T>> {
        let (len, name, size) = (self.len(), std::any::type_name::<T>(), size_of::<T>());
        if !len.is_multiple_of(size) {
            return Err(error!(
                InvalidArgument,
                "the payload's {len} bytes are no whole number of {name}, which has {size}"
            ));
        }
        Ok(self.chunks_exact(size.max(1)).map(bytemuck::pod_read_unaligned).collect())
    }

    /// Its bytes.
    #[inline]
    pub fn as_bytes(&self) -> &[u8] {
        self
    }

    /// Its bytes, of which only a few words are ever copied.
    pub fn into_vec(mut self) -> Vec<u8> {
        std::mem::take(&mut self.0).into_vec()
    }
}

impl Drop for Payload {
    #[inline]
    fn drop(&mut self) {
        if self.0.capacity() >= spare::SHORTEST {
            spare::give(std::mem::take(&mut self.0).into_vec());
        }
    }
}

impl Deref for Payload {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        &self.0
    }
}

impl AsRef<[u8]> for Payload {
    #[inline]
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl PartialEq<[u8]> for Payload {
    fn eq(&self, bytes: &[u8]) -> bool {
        self.as_bytes() == bytes
    }
}

impl<const N: usize> PartialEq<[u8; N]> for Payload {
    fn eq(&self, bytes: &[u8; N]) -> bool {
        self.as_bytes() == bytes
    }
}

impl fmt::Debug for Payload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Payload({} bytes)", self.len())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_come_out_only_at_their_length() {
        let payload = Payload(Data::from_slice(bytemuck::bytes_of(&[1u32, 2, 3])));
        assert_eq!(payload.value(), Ok([1u32, 2, 3]));
        assert_eq!(payload.values(), Ok(vec![1u32, 2, 3]));
        let error = payload.value::<u64>().unwrap_err().to_string();
        assert_eq!(error, "the payload has 12 bytes, but a u64 has 8");
        assert!(payload.values::<u64>().is_err() && payload.values::<()>().is_err());
        assert_eq!(Payload::default().values::<u64>(), Ok(vec![]));
    }
}
