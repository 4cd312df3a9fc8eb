//! What collectives send through the control ring.
//!
//! A letter's body is its group's key, the length of the sender's call, and a payload. Its aux is
//! a [`Form`] above the call's code. Letters are always taken off the ring at once.

use super::Context;
use super::peer::Peer;
use crate::collective::{Collective, Data};
use crate::memory::copy;
use crate::record::MAX_PAYLOAD;
use crate::record::control::LETTER;
use crate::ring::Record;

const HEAD: usize = 16;
/// How many records one call writes.
const PER_CALL: usize = 64;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Form {
    /// Opens an exchange, with as much of its load as fits one record.
    First,
    /// The rest. It is sent only once the receiver's own first letter shows that it is ready.
    More,
    /// Stands in for a first letter: members disagree on the call. The payload says how.
    Mismatch,
    /// The sender takes no further part in the group, because the rank in the code has died. The
    /// payload says more.
    Lost,
    /// The same, because that rank has finalized.
    Left,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Head {
    pub form: Form,
    pub code: u32,
    pub key: u64,
    pub len: usize,
}

impl Head {
    /// Reads a letter, whose record must stay unconsumed while the payload is in use.
    #[inline]
    pub fn parse(record: &Record) -> Option<(Self, &[u8])> {
        let forms = [Form::First, Form::More, Form::Mismatch, Form::Lost, Form::Left];
        let form = *forms.get((record.aux >> Collective::CODE_BITS) as usize)?;
        let code = record.aux & ((1 << Collective::CODE_BITS) - 1);
        let len = record.len.checked_sub(HEAD)?;
        // SAFETY: the bytes are inside the record, which the writer leaves alone.
        let payload = unsafe { std::slice::from_raw_parts(record.body.bytes(HEAD), len) };
        Some((
            Self { form, code, key: record.body.get(0), len: record.body.get(1) as usize },
            payload,
        ))
    }
}

/// A letter that waits for its link, or for room.
pub struct Letter {
    head: Head,
    payload: Data,
    sent: usize,
}

impl Peer {
    /// Sends a letter behind all earlier ones. Only [`Form::More`] may be longer than a record.
    #[inline]
    pub fn mail(&mut self, head: Head, payload: &[u8], cx: &mut Context) {
        let direct = self.letters.is_empty() && self.gone.is_none() && payload.len() <= MAX_PAYLOAD;
        if direct && self.write_letter(head, payload) {
            return self.push(cx, true);
        }
        self.letters.push_back(Letter { head, payload: Data::from_slice(payload), sent: 0 });
        self.advance(cx, true);
    }

    /// Whether a letter of the group `key` has yet to leave.
    #[inline]
    pub fn holds_letter(&self, key: u64) -> bool {
        self.letters.iter().any(|letter| letter.head.key == key)
    }

    /// Sends the waiting letters that there is room for.
    pub fn send_letters(&mut self, cx: &mut Context) {
        if self.gone.is_some() {
            return self.letters.clear();
        }
        for _ in 0..PER_CALL {
            let Some(mut letter) = self.letters.pop_front() else { return };
            let end = letter.payload.len().min(letter.sent + MAX_PAYLOAD);
            if !self.write_letter(letter.head, &letter.payload[letter.sent..end]) {
                return self.letters.push_front(letter);
            }
            cx.activity += 1;
            letter.sent = end;
            if end < letter.payload.len() {
                self.letters.push_front(letter);
            } else {
                cx.stir_collectives();
            }
        }
    }

    #[inline]
    fn write_letter(&mut self, head: Head, payload: &[u8]) -> bool {
        assert!(payload.len() <= MAX_PAYLOAD);
        if !self.link.is_open() || !self.has_control_room(HEAD + payload.len()) {
            return false;
        }
        let ring = &mut self.link.rings.control_out;
        // SAFETY: there is room for a record of this length.
        unsafe { copy(payload.as_ptr(), ring.slot().bytes(HEAD), payload.len()) };
        ring.slot().set([head.key, head.len as u64]);
        let aux = (head.form as u32) << Collective::CODE_BITS | head.code;
        ring.publish(LETTER, HEAD + payload.len(), aux);
        true
    }
}
