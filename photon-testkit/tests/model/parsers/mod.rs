//! The fuzz targets. Each takes any bytes, panics only at a fault of Photon, and says whether the
//! parser accepted them. The tests give them random bytes, and `scripts/fuzz` guided ones.

mod datagrams;
mod messages;
mod pmi;
mod records;
mod settings;

pub use datagrams::datagrams;
pub use messages::messages;
pub use pmi::{pmi_client, pmi_server};
pub use records::{is_given_up_for, records};
pub use settings::settings;

/// Spells out an input: a byte from 0x80 on stands for one of `words`, and 0xff quotes the next
/// byte. So random bytes get past keywords and magic numbers, and any text can still be made.
fn expand(input: &[u8], words: &[&[u8]]) -> Vec<u8> {
    let (mut text, mut input) = (Vec::new(), input.iter().copied());
    while let Some(byte) = input.next() {
        match byte {
            0xff => text.extend(input.next()),
            0x80.. => text.extend(words[usize::from(byte - 0x80) % words.len()]),
            _ => text.push(byte),
        }
    }
    text
}
