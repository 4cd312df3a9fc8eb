//! What a port with rails tells its peers: for each rail, the place of its table and the rail's own address.

use photon_core::backend::RemotePlace;

/// One rail's part of an address.
#[derive(Debug, PartialEq)]
pub struct Part<'a> {
    pub table: RemotePlace,
    pub address: &'a [u8],
}

impl Part<'_> {
    pub fn append_to(&self, bytes: &mut Vec<u8>) {
        bytes.extend([self.table.address, self.table.key[0]].map(u64::to_le_bytes).as_flattened());
        bytes.extend((self.address.len() as u16).to_le_bytes());
        bytes.extend(self.address);
    }
}

/// The parts that are whole.
pub fn parts(mut bytes: &[u8]) -> impl Iterator<Item = Part<'_>> {
    std::iter::from_fn(move || {
        let (start, rest) = bytes.split_first_chunk()?;
        let (key, rest) = rest.split_first_chunk()?;
        let (len, rest) = rest.split_first_chunk()?;
        let address;
        (address, bytes) = rest.split_at_checked(u16::from_le_bytes(*len).into())?;
        let key = [u64::from_le_bytes(*key), 0];
        Some(Part { table: RemotePlace { address: u64::from_le_bytes(*start), key }, address })
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_that_is_cut_short_gives_the_parts_before_the_cut() {
        let part = |n, address| Part { table: RemotePlace { address: n, key: [!n, 0] }, address };
        let (all, mut bytes) = ([part(1, &b"first"[..]), part(2, b"second")], Vec::new());
        all.iter().for_each(|part| part.append_to(&mut bytes));
        for len in 0..=bytes.len() {
            let whole = usize::from(len >= 23) + usize::from(len == bytes.len());
            assert_eq!(parts(&bytes[..len]).collect::<Vec<_>>(), all[..whole], "{len}");
        }
    }
}
