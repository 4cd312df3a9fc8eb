//! The inbound control ring: peers' requests, and their replies to ours.
//!
//! A request is always taken off the ring, and its reply queued if it cannot leave yet. The ring
//! therefore drains whatever the other direction does, and two ranks cannot block each other. The
//! initiator's limit on open requests bounds the queue.

use std::sync::atomic::AtomicU64;

use super::Context;
use super::keys::{self, Known, Target};
use super::op::PieceKind;
use super::peer::Peer;
use super::requests::MAX_REQUESTS;
use super::transfer::left;
use crate::backend::RemotePlace;
use crate::memory::copy;
use crate::record::MAX_PAYLOAD;
use crate::record::control::*;
use crate::ring::Record;
use crate::{AtomicOp, Error, error};

/// How many records, and how many pieces of replies, one call handles.
const PER_CALL: usize = 64;

/// A reply that is owed, and the number of its request.
pub struct Reply(u32, Answer);

enum Answer {
    Done(u64),
    Refused,
    Key([u64; 5]),
    Data { handle: u64, offset: u64, left: usize },
    Flush { position: u64 },
}

#[cold]
pub fn garbage(peer: usize, ring: &str) -> Error {
    error!(PeerLost, "rank {peer} is given up: its {ring} holds bytes that are no record")
        .with_peer(peer)
}

impl Peer {
    /// Serves the control ring, but no further than position `until`.
    pub fn serve(&mut self, until: u64, cx: &mut Context) {
        let (start, mut leaving) = (self.link.rings.control_in.position(), false);
        for _ in 0..PER_CALL {
            let reader = &self.link.rings.control_in;
            let Some(record) = reader.peek().filter(|_| reader.position() < until) else { break };
            if self.serve_record(record, cx).is_none() || self.replies.len() > MAX_REQUESTS {
                self.link.rings.control_in.shut();
                return self.set_fault(garbage(self.link.peer, "control ring"), cx);
            }
            leaving |= record.kind == BYE;
            self.link.rings.control_in.consume(record);
            // A put's id goes out while its bytes are still in this CPU's cache.
            if record.kind == WRITE_BOUNCED
                && until == u64::MAX
                && self.link.rings.ledger_in.peek().is_some()
            {
                break;
            }
        }
        // A peer that is not polled will not say again that there is more.
        self.backed_up = !self.hot && self.link.rings.control_in.peek().is_some();
        if self.link.rings.control_in.position() == start {
            return;
        }
        cx.activity += 1;
        self.nudge = None;
        if self.link.rings.control_in.owes_credit() {
            self.link.return_credit(cx);
        }
        if leaving {
            self.abandon(&left(self.rank()), cx);
        }
        self.advance(cx, true);
    }

    /// Returns `None` for a record that no peer can have meant.
    fn serve_record(&mut self, record: Record, cx: &mut Context) -> Option<()> {
        let Record { kind, len, aux, body } = record;
        let word = |index: usize| (8 * index < len).then(|| body.get(index));
        let answer = match kind {
            KEY => match cx.visitor.regions.memory(word(0)?) {
                Some(memory) => {
                    let RemotePlace { address, key } = memory.remote(cx.index);
                    let start = memory.start().as_ptr() as u64;
                    Answer::Key([start, memory.size() as u64, address, key[0], key[1]])
                }
                None => Answer::Refused,
            },
            WRITE | WRITE_BOUNCED => {
                let (handle, offset) = (word(0)?, word(1)?);
                let copied = self.payload(record, WRITE_HEAD, cx, |from, len, cx| {
                    // SAFETY: the visit checks the destination, and the record holds the source.
                    Some(cx.visitor.with(handle, offset, len, |to| unsafe { copy(from, to, len) }))
                })?;
                if aux == UNANSWERED {
                    return Some(());
                }
                copied.map_or(Answer::Refused, |()| Answer::Done(0))
            }
            READ => Answer::Data { handle: word(0)?, offset: word(1)?, left: word(2)? as usize },
            ATOMIC => {
                let op = AtomicOp::decode([word(2)?, word(3)?, word(4)?])?;
                let old = cx.visitor.with(word(0)?, word(1)?, 8, |word| {
                    let word = Some(word.cast::<u64>()).filter(|word| word.is_aligned())?;
                    // SAFETY: the word is aligned, and inside a region that cannot go meanwhile.
                    Some(op.apply(unsafe { AtomicU64::from_ptr(word) }))
                });
                old.flatten().map_or(Answer::Refused, Answer::Done)
            }
            LETTER => return cx.take_letter(self.rank(), &record),
            // No answer would ever be due for a position beyond the sender's credit.
            FLUSH | BYE => {
                let credited = self.link.rings.ledger_in.credited();
                Answer::Flush { position: word(0).filter(|&position| position <= credited)? }
            }
            // Replies can outlive the requests of a peer that was given up.
            KEY_FOUND | DATA | DATA_BOUNCED | DONE | REFUSED if self.gone.is_some() => {
                return Some(());
            }
            _ => return self.take_reply(record, cx),
        };
        let rest = match self.replies.is_empty() && self.link.is_open() {
            true => self.send_reply(aux, answer, cx).unwrap_or_else(Some),
            false => self.link.is_live().then_some(answer),
        };
        self.replies.extend(rest.map(|answer| Reply(aux, answer)));
        Some(())
    }

    /// Runs `work` on the bytes that a record brings, inside it or in the bounce buffer.
    fn payload<T>(
        &mut self,
        record: Record,
        head: usize,
        cx: &mut Context,
        work: impl FnOnce(*const u8, usize, &mut Context) -> Option<T>,
    ) -> Option<T> {
        let inline = record.len.checked_sub(head)?;
        if matches!(record.kind, WRITE | DATA) {
            return work(record.body.bytes(head), inline, cx);
        }
        let (peer, len) = (self.rank(), record.body.get(head / 8) as usize);
        let near = self.link.near()?;
        let result = work(near.bounced(len)?, len, cx);
        near.bounce_done(len, peer, cx);
        result
    }

    fn take_reply(&mut self, record: Record, cx: &mut Context) -> Option<()> {
        let (index, rank, body) = (record.aux as usize, self.rank(), record.body);
        let piece = self.pieces.get(index).filter(|piece| !piece.kind.is_device())?;
        let result = match (record.kind, &piece.kind) {
            (REFUSED, _) => Err(self.blame(keys::stale(rank))),
            (DONE, PieceKind::Ack | PieceKind::Atomic | PieceKind::Flush { .. }) => Ok(body.get(0)),
            (_, PieceKind::Lone(lone)) => Ok(lone.take_answer(record)?),
            (KEY_FOUND, PieceKind::Key) => {
                let op = &self.ops[piece.op];
                let target = Target {
                    key: op.segments.get(op.resolved)?.place.key(),
                    peer: rank,
                    address: body.get(0),
                    len: body.get(1),
                    mapped: std::ptr::null_mut(),
                    live: std::ptr::null(),
                    pack_limit: MAX_PAYLOAD,
                };
                let device = RemotePlace { address: body.get(2), key: [body.get(3), body.get(4)] };
                cx.keys.insert(Known { target, device, _mappings: [None, None] });
                Ok(0)
            }
            (DATA | DATA_BOUNCED, &PieceKind::Read { to, left }) => {
                let len = self.payload(record, 0, cx, |from, len, _| {
                    // SAFETY: the open operation holds `left` bytes at `to`.
                    (len <= left).then(|| unsafe { copy(from, to, len) }).map(|()| len)
                })?;
                if len < left {
                    self.pieces[index].kind =
                        PieceKind::Read { to: to.wrapping_add(len), left: left - len };
                    return Some(());
                }
                Ok(0)
            }
            _ => return None,
        };
        self.end_request(index, result, cx);
        Some(())
    }

    /// Sends the replies that there is room for, in order.
    pub fn send_replies(&mut self, cx: &mut Context) {
        for _ in 0..PER_CALL {
            let Some(Reply(number, answer)) = self.replies.pop_front() else { return };
            match self.send_reply(number, answer, cx) {
                Ok(None) => {}
                Ok(Some(rest)) => self.replies.push_front(Reply(number, rest)),
                Err(answer) => return self.replies.push_front(Reply(number, answer)),
            }
            cx.activity += 1;
        }
    }

    /// Returns what is left of the answer after a step, or fails with all of it if it has to wait.
    #[inline]
    fn send_reply(
        &mut self,
        number: u32,
        answer: Answer,
        cx: &mut Context,
    ) -> Result<Option<Answer>, Answer> {
        let sent = match answer {
            Answer::Done(value) => self.reply(DONE, number, [value]),
            Answer::Refused => self.reply(REFUSED, number, []),
            Answer::Key(words) => self.reply(KEY_FOUND, number, words),
            // On a device that reorders, the request can overtake the records that it is about.
            Answer::Flush { position } if position > self.link.rings.ledger_in.arrived() => false,
            Answer::Flush { position } => {
                self.apply_ahead(position, cx);
                return Ok(Some(Answer::Done(0)));
            }
            Answer::Data { handle, offset, left } => {
                let Some(sent) = self.send_data(number, handle, offset, left, cx) else {
                    return Err(answer);
                };
                return Ok(match sent {
                    None => Some(Answer::Refused),
                    Some(len) if len == left => None,
                    Some(len) => {
                        Some(Answer::Data { handle, offset: offset + len as u64, left: left - len })
                    }
                });
            }
        };
        if sent { Ok(None) } else { Err(answer) }
    }

    fn reply<const N: usize>(&mut self, kind: u8, number: u32, body: [u64; N]) -> bool {
        let room = self.has_control_room(N * 8);
        if room {
            self.link.rings.control_out.slot().set(body);
            self.link.rings.control_out.publish(kind, N * 8, number);
        }
        room
    }

    /// Sends the next piece of a read. `None` means no room, and `Some(None)` no such region.
    fn send_data(
        &mut self,
        number: u32,
        handle: u64,
        offset: u64,
        left: usize,
        cx: &mut Context,
    ) -> Option<Option<usize>> {
        let bounced = left > MAX_PAYLOAD && self.link.near().is_some();
        let body = if bounced { 8 } else { left.min(MAX_PAYLOAD) };
        self.has_control_room(body).then_some(())?;
        let slot = self.link.rings.control_out.slot();
        let (to, len) =
            if bounced { self.bounce_room(read_piece(left))? } else { (slot.bytes(0), body) };
        let Some(visit) = cx.visitor.open(handle, offset, len) else { return Some(None) };
        // SAFETY: the visit checks the source, and there is room at `to`.
        unsafe { self.copier.copy(visit.start, to, len, &*cx.host) };
        drop(visit);
        if let Some(near) = self.link.near().filter(|_| bounced) {
            slot.set([len as u64]);
            near.bounce_sent(len);
        }
        let kind = if bounced { DATA_BOUNCED } else { DATA };
        self.link.rings.control_out.publish(kind, body, number);
        self.push_near(cx);
        Some(Some(len))
    }
}

/// The reader waits for the last piece's two copies in turn, so a read ends in short pieces.
fn read_piece(left: usize) -> usize {
    if left <= 64 << 10 { left.min(16 << 10) } else { left }
}
