//! The fast path of a blocking collective between neighbours that are polling.
//!
//! It makes the same exchanges with the same letters, but takes each answer straight off the
//! control ring. At anything unexpected it stops, and the collective goes on in its lane from there.

use super::{Call, Claim, Ending, Stage};
use crate::Result;
use crate::collective::plan::{Partial, Plan, Step};
use crate::collective::{Collective, Data, Group};
use crate::engine::Engine;
use crate::engine::letters::{Form, Head};
use crate::record::MAX_PAYLOAD;
use crate::record::control::LETTER;

/// How often it looks for a partner's letter: for a microsecond or two.
const LOOKS: usize = 2048;
/// One collective in so many takes the general path, which attends to everybody else.
const GENERAL_EVERY: u32 = 64;

impl Engine {
    /// As [`start_collective`](Self::start_collective). The inner result is the collective's, if it
    /// ends within this call, and otherwise the claim on it. With `spin` it waits for a moment.
    pub fn sprint_collective(
        &mut self,
        group: &Group,
        collective: Collective,
        own: &[u8],
        spin: bool,
    ) -> Result<Result<Data, Claim>> {
        let (key, plan) = self.plan(group, collective, own.len())?;
        self.cx.activity += 1;
        let collectives = &mut self.cx.collectives;
        collectives.sprints = collectives.sprints.wrapping_add(1);
        let clear = !collectives.sprints.is_multiple_of(GENERAL_EVERY)
            && !collectives.bereft
            && !collectives.lanes.iter().any(|lane| lane.key == key && lane.is_in_use());
        let (mut partial, mut step, mut stage) = (Partial::new(&plan, own), 0, Stage::New);
        while let Some(next) = clear.then(|| plan.step(step)) {
            let Some(next) = next else {
                return Ok(Ok(partial.finish(&plan)));
            };
            let partner = (group.rank(next.partner), if spin { LOOKS } else { 1 });
            if self.sprint(partner, (key, &plan, next), &mut partial, &mut stage).is_none() {
                break;
            }
            (step, stage) = (step + 1, Stage::New);
        }
        let claim = self.cx.collectives.results.insert(None);
        let (group, ending) = (group.clone(), Ending::Waiter(claim));
        self.queue_call(key, Call { group, plan, partial, step, stage, mismatch: None, ending });
        Ok(Err(Claim(claim)))
    }

    /// Makes one exchange, or else leaves in `stage` how far it has come.
    #[inline(always)]
    fn sprint(
        &mut self,
        (rank, looks): (usize, usize),
        (key, plan, step): (u64, &Plan, Step),
        partial: &mut Partial,
        stage: &mut Stage,
    ) -> Option<()> {
        let (peer, cx) = self.split(rank)?;
        let outgoing = partial.outgoing(plan, step);
        (peer.hot && peer.clear && outgoing.len() <= MAX_PAYLOAD).then_some(())?;
        let head = Head { form: Form::First, code: plan.collective.code(), key, len: plan.len };
        peer.mail(head, outgoing, cx);
        *stage = Stage::Opened;
        let (reader, expected) = (&mut peer.link.rings.control_in, plan.incoming(step));
        peer.letters.is_empty().then_some(())?;
        let record = (0..looks).find_map(|_| reader.peek()).filter(|first| first.kind == LETTER)?;
        let (theirs, payload) = Head::parse(&record)?;
        (theirs == head && payload.len() == expected).then_some(())?;
        if expected > 0 {
            partial.merge(plan, step, Data::from_slice(payload));
        }
        reader.consume(record);
        if reader.owes_credit() {
            peer.link.return_credit(cx);
        }
        Some(())
    }
}
