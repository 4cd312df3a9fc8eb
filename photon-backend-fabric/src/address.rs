//! What a port tells its peers about itself.

use photon_core::backend::RemotePlace;

use crate::library::socket_address;

/// The contents of one entry of the directory.
pub struct Address<'a> {
    /// A word that peers may read, to learn that all before the read has passed.
    pub beacon: RemotePlace,
    /// The address of the datagram endpoint, in under 256 bytes, or nothing.
    pub datagrams: &'a [u8],
    /// The provider's own address.
    pub name: &'a [u8],
}

impl<'a> Address<'a> {
    /// The entry.
    pub fn encode(&self) -> Vec<u8> {
        let words = [self.beacon.address, self.beacon.key[0]];
        let len = [self.datagrams.len() as u8];
        [words.map(u64::to_le_bytes).as_flattened(), &len, self.datagrams, self.name].concat()
    }

    /// The address in an entry, if it holds one.
    pub fn decode(bytes: &'a [u8]) -> Option<Self> {
        let (head, names) = bytes.split_at_checked(17)?;
        let (datagrams, name) =
            names.split_at_checked(head[16].into()).filter(|(_, name)| !name.is_empty())?;
        let word = |index: usize| u64::from_le_bytes(head.as_chunks().0[index]);
        let beacon = RemotePlace { address: word(0), key: [word(1), 0] };
        Some(Self { beacon, datagrams, name })
    }

    /// The provider's address with zeros after it: libfabric's calls take no length, and read as
    /// much as the format needs.
    pub fn padded_name(&self) -> Vec<u8> {
        [self.name, &[0; 256]].concat()
    }

    /// The provider's address, for an error message.
    pub fn text(&self) -> String {
        let hex = || self.name.iter().map(|byte| format!("{byte:02x}")).collect();
        socket_address(self.name).map_or_else(hex, |address| address.to_string())
    }
}
