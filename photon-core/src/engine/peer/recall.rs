//! Taking a released region's key back from a peer, on a device with [fragile keys].
//!
//! The owner asks, behind any reply that tells the key. The peer forgets the key, so that its open
//! operations issue no more with it, and answers once the device has reported all that it held. One
//! question is open at a time in each direction.
//!
//! [fragile keys]: crate::backend::Capabilities::fragile_keys

use std::sync::Arc;

use super::replies::Reply;
use super::state::{Peer, Recalls};
use crate::engine::context::Context;
use crate::regions::{Recall, identity};
use crate::wire::Control;

impl Peer {
    /// Has the peer forget a key. The recall is dropped when it has, or has gone.
    pub fn recall(&mut self, recall: Arc<Recall>, cx: &mut Context) {
        if self.channel.gone().is_none() {
            let asked = &mut self.recalls.get_or_insert_default().asked;
            asked.push_back(recall);
            if asked.len() == 1 {
                self.ask_to_forget(cx);
                self.advance(cx, true);
            }
        }
    }

    fn ask_to_forget(&mut self, cx: &mut Context) {
        if let Some(first) = self.recalls.as_ref().and_then(|recalls| recalls.asked.front()) {
            self.reply(0, Reply::Ready(Control::Recall { handle: first.handle() }), cx);
        }
    }

    /// Takes the peer's answer, unless nothing was asked.
    pub fn take_recalled(&mut self, cx: &mut Context) -> Option<()> {
        self.recalls.as_mut()?.asked.pop_front()?;
        self.ask_to_forget(cx);
        Some(())
    }

    /// Takes the peer's question, unless its last one is still open.
    pub fn take_recall(&mut self, handle: u64, cx: &mut Context) -> Option<()> {
        cx.rkeys.remove([handle, identity(cx.env.registrar.identity >> 16, self.rank())]);
        let awaited = &mut self.recalls.get_or_insert_default().awaited;
        awaited.is_empty().then_some(())?;
        *awaited = self.channel.inflight.numbers(true);
        if awaited.is_empty() {
            self.reply(0, Reply::Ready(Control::Recalled), cx)
        } else {
            Some(())
        }
    }

    /// Notes that the device has reported a fragment.
    #[inline(never)]
    pub(super) fn note_for_recall(&mut self, number: u32, cx: &mut Context) {
        let Some(Recalls { awaited, .. }) = self.recalls.as_deref_mut() else { return };
        if *awaited == [number] {
            awaited.clear();
            self.reply(0, Reply::Ready(Control::Recalled), cx);
        } else {
            awaited.retain(|&other| other != number);
        }
    }
}
