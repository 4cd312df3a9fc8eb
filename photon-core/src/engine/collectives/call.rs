//! One member's call, with the memory that it works in.

use crate::collective::{Collective, Group, Kind, Plan};
use crate::engine::env::Env;
use crate::engine::errors::no_memory;
use crate::memory::Span;
use crate::{Data, Result, error, spare};

pub struct Call {
    /// Its group's.
    pub key: u64,
    pub plan: Plan,
    /// The input and the output.
    pub arrays: [*mut u8; 2],
    /// What those are in, where they are not the caller's.
    owned: [Vec<u8>; 2],
}

impl Call {
    /// Checks a call. Unless it `blocks`, its input is copied, and its output is its result if it has none.
    ///
    /// # Safety
    /// The arrays have the lengths that they state, and otherwise those that the call needs.
    #[inline(always)]
    pub unsafe fn new(
        call: &Collective<'_>,
        group: &Group,
        blocks: bool,
        env: &Env,
    ) -> Result<Self> {
        let plan = Plan::new(call, group, env.rank, env.layout.ranks)?;
        let (key, arrays @ [input, output]) =
            (group.within(env.layout.ranks)?.0, call.arrays.map(|array| array.start));
        let ([inputs, outputs], mut call) =
            (plan.extents, Self { key, plan, arrays, owned: Default::default() });
        if (inputs > 0 && input.is_null()) || (outputs > 0 && output.is_null() && blocks) {
            return Err(error!(
                InvalidArgument,
                "`{}` is NULL",
                if output.is_null() && outputs > 0 && blocks { "out" } else { "in" }
            ));
        }
        let overlap = inputs > 0
            && outputs > 0
            && input.addr() < output.addr() + outputs
            && output.addr() < input.addr() + inputs;
        // SAFETY: the caller's.
        unsafe {
            if !blocks {
                call.take_copy()?;
            } else if overlap {
                call.settle_in_place()?;
            }
        }
        Ok(call)
    }

    /// # Safety
    /// As for [`new`](Self::new).
    #[inline(always)]
    unsafe fn settle_in_place(&mut self) -> Result<()> {
        let [input, output] = self.arrays;
        self.plan.in_place = true;
        match self.plan.home().map(|home| output.wrapping_add(home)) {
            Some(home) if home == input => {}
            Some(home) => {
                // SAFETY: the caller's, and the output has room for the input there.
                unsafe { home.copy_from(input, self.plan.extents[0]) };
                self.arrays[0] = home;
            }
            None if self.plan.lodging().is_some_and(|at| input.wrapping_add(at) == output) => {}
            None => {
                return Err(error!(
                    InvalidArgument,
                    "the collective's input and output overlap, but not as in its in-place form"
                ));
            }
        }
        Ok(())
    }

    /// # Safety
    /// As for [`new`](Self::new).
    #[inline(never)]
    unsafe fn take_copy(&mut self) -> Result<()> {
        let room = |len| {
            spare::take(len)
                .ok_or_else(|| no_memory(format_args!("hold a collective's {len} bytes")))
        };
        let ([input, output], [inputs, outputs]) = (self.arrays, self.plan.extents);
        if output.is_null() {
            self.owned[1] = room(outputs)?;
            self.arrays[1] = self.owned[1].as_mut_ptr();
        }
        // The gaps between an alltoallv's blocks stay as they are.
        let home =
            self.plan.home().filter(|_| output.is_null() || self.plan.kind != Kind::Alltoallv);
        self.plan.in_place = home.is_some();
        self.arrays[0] = match home {
            Some(home) => self.arrays[1].wrapping_add(home),
            None => (self.owned[0] = room(inputs)?, self.owned[0].as_mut_ptr()).1,
        };
        // A root's block that stays in its input is not written back, as the input is the caller's again.
        // A reduction's result is new, and goes to the caller wherever the input was.
        let unchanged = self.plan.lodging().filter(|_| self.plan.operator.is_none() && inputs > 0);
        if let Some(at) = unchanged.filter(|&at| input.wrapping_add(at) == output) {
            self.arrays[1] = self.arrays[0].wrapping_add(at);
        }
        if inputs > 0 {
            // SAFETY: the caller's, and there is room.
            unsafe { self.arrays[0].copy_from(input, inputs) };
        }
        Ok(())
    }

    /// The input, if it has at most so many bytes and a reduction is about to overwrite it.
    #[inline(always)]
    pub fn restorable(&self, most: usize) -> Option<Span<'_>> {
        let ([input, output], len) = (self.arrays, self.plan.extents[0]);
        // SAFETY: the input has that length.
        (input == output && self.plan.operator.is_some() && (1..=most).contains(&len))
            .then(|| unsafe { Span::of_raw(input, len, None) })
    }

    /// Its result, once it has ended well. An output of its own has no gaps.
    #[inline(always)]
    pub fn finish(&mut self) -> Data {
        if self.owned[1].capacity() == 0 {
            return Data::new();
        }
        // SAFETY: the collective has written all of it.
        unsafe { self.owned[1].set_len(self.plan.extents[1]) };
        Data::from_vec(std::mem::take(&mut self.owned[1]))
    }
}
