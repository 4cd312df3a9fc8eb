//! The lines of PMI-1, `cmd=put key=k value=v`, for the client here and the server in `photon run`.

use crate::{MAX_BLOCK, MAX_ENTRY};

/// `photon run` starts the name of its key space with this, to announce two more commands:
///
/// - `cmd=allgather value=HEX` is answered by one `cmd=block value=HEX` per rank, or by a single
///   `cmd=block rc=-1 gone=RANK` if that rank has exited.
/// - `cmd=get_absent` is answered by `cmd=absent ranks=1,5`: those not yet in the allgather.
pub const PHOTON_RUN: &str = "photon-run-1-";

/// The longest line that is accepted.
pub const MAX_LINE: usize = 2 * MAX_BLOCK + 1024;

/// One request or reply.
#[derive(Debug)]
pub struct Line(String);

impl Line {
    /// The value of the field `name`.
    pub fn get(&self, name: &str) -> Option<&str> {
        self.0
            .split_ascii_whitespace()
            .find_map(|field| field.strip_prefix(name)?.strip_prefix('='))
    }

    /// The value of `cmd`; empty if there is none.
    pub fn command(&self) -> &str {
        self.get("cmd").unwrap_or("")
    }

    /// Whether a reply reports success, which one without `rc` does.
    pub fn succeeded(&self) -> bool {
        self.get("rc").is_none_or(|code| code == "0")
    }

    /// The start of the line, for an error message.
    pub fn excerpt(&self) -> String {
        self.0.chars().take(120).flat_map(char::escape_debug).collect()
    }
}

/// More than [`MAX_LINE`] bytes came without a line's end.
#[derive(Debug, PartialEq)]
pub struct TooLong;

/// Cuts a stream of bytes into lines.
#[derive(Default)]
pub struct Lines {
    bytes: Vec<u8>,
    /// Invariant: `start <= searched <= bytes.len()`, with no newline between the first two.
    start: usize,
    searched: usize,
}

impl Lines {
    /// Adds what was received.
    pub fn push(&mut self, received: &[u8]) {
        self.bytes.drain(..self.start);
        self.searched -= std::mem::take(&mut self.start);
        self.bytes.extend_from_slice(received);
    }

    /// Takes the next whole line.
    pub fn pop(&mut self) -> Result<Option<Line>, TooLong> {
        let Some(found) = self.bytes[self.searched..].iter().position(|&byte| byte == b'\n') else {
            self.searched = self.bytes.len();
            return if self.searched - self.start > MAX_LINE { Err(TooLong) } else { Ok(None) };
        };
        let end = self.searched + found;
        let line = String::from_utf8_lossy(&self.bytes[self.start..end]).into_owned();
        (self.start, self.searched) = (end + 1, end + 1);
        Ok(Some(Line(line)))
    }
}

/// Reads the first chunk of a block in the key space, `LENGTH:HEX`, as the length and the bytes.
pub fn first_chunk(value: &str) -> Option<(usize, Vec<u8>)> {
    let (len, digits) = value.split_once(':')?;
    let (len, bytes) = (len.parse().ok()?, hex::decode(digits).ok()?);
    (bytes.len()..=MAX_ENTRY).contains(&len).then_some((len, bytes))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn a_field_is_found_by_its_whole_name() {
        let line = Line("cmd=get_result  keylen=9 rc=-1 key=a=b value=\r".into());
        assert_eq!((line.command(), line.succeeded()), ("get_result", false));
        assert_eq!(
            ["key", "value", "msg"].map(|name| line.get(name)),
            [Some("a=b"), Some(""), None]
        );
    }

    #[test]
    fn an_endless_line_is_refused() {
        let mut lines = Lines::default();
        lines.push(&vec![b'x'; MAX_LINE + 1]);
        assert_eq!(lines.pop().unwrap_err(), TooLong);
    }

    #[test]
    fn a_chunk_cannot_be_longer_than_its_block() {
        assert_eq!(first_chunk("3:00ff"), Some((3, vec![0, 255])));
        for value in ["1:00ff", "2:0", "00ff", "-1:", "99999999999:"] {
            assert_eq!(first_chunk(value), None, "{value}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn lines_do_not_depend_on_how_the_stream_is_cut(text in "[a-c= \né]{0,80}", cut in 1..9usize) {
            let (mut lines, mut seen) = (Lines::default(), String::new());
            for piece in text.as_bytes().chunks(cut) {
                lines.push(piece);
                while let Some(line) = lines.pop().unwrap() {
                    seen += &(line.0 + "\n");
                }
            }
            prop_assert_eq!(seen, &text[..text.rfind('\n').map_or(0, |end| end + 1)]);
        }
    }
}
