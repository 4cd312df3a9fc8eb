//! The steps in which neighbours meet: a barrier, and an opening in which each offers bytes to each.

use super::Call;
use super::board::{BODY, Letter};
use crate::copying::copy;
use crate::pacing;

/// Up to so many members all tell each other that they have come, which takes one round.
const FLAT: usize = 8;

#[derive(Clone, Copy)]
pub struct Meeting<'a> {
    pub call: Call<'a>,
    lane: usize,
    signature: u32,
}

/// The bytes that the members have offered this one.
pub struct Offers<'a> {
    meeting: Meeting<'a>,
    /// Whether any are read where their owner has them, who must then stay until that is over.
    pub are_lent: bool,
}

impl<'a> Meeting<'a> {
    /// It gives `None` if the team has no lane. The members must agree on the `terms`.
    #[inline(always)]
    pub fn new(call: Call<'a>, terms: [usize; 3]) -> Option<Self> {
        let hash = terms.iter().fold(0, |hash, &term| {
            (hash ^ term as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(32)
        });
        Some(Self { call, lane: call.team.lane?, signature: hash as u32 })
    }

    /// The member so many places on, going round.
    #[inline(always)]
    pub fn ahead(&self, places: usize) -> usize {
        let (member, size) = (self.call.team.own + places, self.call.team.size());
        if member >= size { member - size } else { member }
    }

    #[inline(always)]
    fn send(&self, member: usize, write: impl FnOnce(*mut Letter)) {
        self.call.world.board.send(self.lane, self.call.team.members[member], |letter| {
            write(letter);
            // SAFETY: the slot is this PE's to write.
            unsafe { (*letter).signature = self.signature };
        });
    }

    #[inline(always)]
    fn receive(&self, member: usize) -> &'a Letter {
        let (Call { world, routine, .. }, pe) = (self.call, self.call.team.members[member]);
        pacing::until(world, routine, world.board.expect(self.lane, pe));
        // SAFETY: it has come, and its users are over before the next step.
        let letter = unsafe { world.board.last(self.lane, pe) };
        if letter.signature != self.signature {
            self.disagree(pe);
        }
        letter
    }

    #[cold]
    fn disagree(&self, pe: usize) -> ! {
        self.call
            .routine
            .fail(format_args!("PE {pe} is in another collective, or has given it other arguments"))
    }

    /// Returns when all members have come. Many do so by dissemination.
    #[inline(always)]
    pub fn sync(&self) {
        let size = self.call.team.size();
        if size <= FLAT {
            (1..size).for_each(|places| self.send(self.ahead(places), |_| ()));
            return (1..size).for_each(|places| _ = self.receive(self.ahead(size - places)));
        }
        for places in (0..=(size - 1).ilog2()).map(|round| 1 << round) {
            self.send(self.ahead(places), |_| ());
            self.receive(self.ahead(size - places));
        }
    }

    /// Offers each member, this one included, the bytes that `part` has for it. Short ones travel in the letters.
    /// Others are lent, and if any member cannot lend its own or `may_lend` says no, all get `None`.
    ///
    /// # Safety
    /// The parts may be read until the offers are closed. If a part for one member is lent, so is one for each.
    #[inline(always)]
    pub unsafe fn open(
        self,
        may_lend: impl Fn() -> bool,
        part: impl Fn(usize) -> (*const u8, usize),
    ) -> Option<Offers<'a>> {
        let size = self.call.team.size();
        for member in (1..=size).map(|places| self.ahead(places)) {
            let (start, len) = part(member);
            // SAFETY: the caller's, and the slot is this PE's to write.
            self.send(member, |letter| unsafe {
                match len {
                    0 => {}
                    1..=BODY => copy(start, (&raw mut (*letter).body.bytes).cast(), len),
                    _ => {
                        (*letter).body.location = self
                            .call
                            .world
                            .symmetric
                            .mapped_by_all(start.addr(), len)
                            .filter(|_| may_lend())
                    }
                }
                (*letter).len = len;
            });
        }
        let (mut are_lent, mut are_mapped) = (false, true);
        for letter in
            (0..size).map(|member| self.receive(member)).filter(|letter| letter.len > BODY)
        {
            // SAFETY: a long part's letter has its location.
            (are_lent, are_mapped) =
                (true, are_mapped && unsafe { letter.body.location }.is_some());
        }
        are_mapped.then_some(Offers { meeting: self, are_lent })
    }
}

impl Offers<'_> {
    /// Where a member's bytes are in this process, and how many.
    #[inline(always)]
    pub fn of(&self, member: usize) -> (*const u8, usize) {
        let (world, pe) = (self.meeting.call.world, self.meeting.call.team.members[member]);
        // SAFETY: the letter has come, and its length says what its body is.
        unsafe {
            let letter = world.board.last(self.meeting.lane, pe);
            match letter.len {
                len @ 0..=BODY => (letter.body.bytes.as_ptr(), len),
                len => (
                    letter
                        .body
                        .location
                        .and_then(|at| world.symmetric.mapped(at, pe))
                        .expect("all have it mapped"),
                    len,
                ),
            }
        }
    }

    #[inline(always)]
    pub fn close(self) {
        if self.are_lent {
            self.meeting.sync();
        }
    }
}
