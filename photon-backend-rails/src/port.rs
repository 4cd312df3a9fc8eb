//! The [`Port`] of an endpoint with rails.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use corosensei::stack::DefaultStack;
use photon_core::backend::datagram::DatagramPort;
use photon_core::backend::{
    Atomic, Directory, LocalPlace, Port, PortEvent, Read, Refusal, RemotePlace, Report, Write,
};
use photon_core::{Result, error};
use photon_sys::Poller;
use rustix::event::epoll::EventFlags;

use crate::address::{self, Part};
use crate::backend::Shared;
use crate::registration::local_keys;
use crate::stripes::{Stripe, Stripes};
use crate::table::Keys;

/// The shortest stripe, which is what the core stages of a plain slice at a time.
const SHORTEST: usize = 16 << 10;
/// Further rails with no stripe of this rank's have their turn at one poll in so many.
const POLLS_PER_TURN: u32 = 8;
/// After so many polls, bad news stops waiting for the first rail to fall silent.
const POLLS_PER_HOLD: u32 = 1024;
/// Only the pages that are used are ever resident.
const STACK_BYTES: usize = 1 << 20;

pub struct RailPort {
    /// The rails' descriptors, if all have one, and their slow ones.
    poller: Option<Poller>,
    slow_poller: Poller,
    stripes: Stripes,
    /// What a rail has just found.
    found: Vec<PortEvent>,
    /// The polls until the further rails' turn, and those for which bad news has waited.
    turn: u32,
    held_for: u32,
    /// Whether the cards are hardware.
    writes_need_reads: bool,
    /// Polls run on this, since TCP's own leaves nothing of the stack that a call is promised.
    stack: Option<DefaultStack>,
}

fn local(place: LocalPlace, key: u64) -> LocalPlace {
    LocalPlace { key: [key, 0], ..place }
}

fn remote(place: RemotePlace, key: u64) -> RemotePlace {
    RemotePlace { key: [key, 0], ..place }
}

/// The local keys of a transfer, if it is a stripe.
///
/// # Safety
/// Unless it is short enough to be inline, its local memory stays registered for `'a`.
#[inline]
unsafe fn stripe_keys<'a>(here: LocalPlace, there: RemotePlace, len: usize) -> Option<&'a Keys> {
    // SAFETY: the caller's. No card takes so much inline.
    (len >= SHORTEST && there.key[1] != 0).then(|| unsafe { local_keys(here) })?
}

impl RailPort {
    pub fn new(rails: Vec<Box<dyn Port>>, endpoint: usize, shared: &Arc<Shared>) -> Result<Self> {
        let watch = |descriptors: Vec<BorrowedFd<'_>>| -> Result<Poller> {
            let poller = Poller::new()?;
            descriptors.iter().try_for_each(|it| poller.add(it, 0, EventFlags::IN))?;
            Ok(poller)
        };
        let descriptors: Option<_> = rails.iter().map(|rail| rail.descriptor()).collect();
        let poller = descriptors.map(watch).transpose()?;
        let slow_poller = watch(rails.iter().filter_map(|rail| rail.slow_descriptor()).collect())?;
        let stack = DefaultStack::new(STACK_BYTES)
            .map_err(|error| error!(Exhausted, "cannot map a stack for the rails: {error}"))?;
        Ok(Self {
            stack: Some(stack),
            poller,
            slow_poller,
            stripes: Stripes::new(rails, endpoint, shared),
            found: Vec::new(),
            turn: 0,
            held_for: 0,
            writes_need_reads: !shared.capabilities.costly_posts,
        })
    }

    fn first(&mut self) -> &mut dyn Port {
        &mut *self.stripes.rails[0]
    }

    #[inline(never)]
    fn poll_rails(&mut self, events: &mut Vec<PortEvent>) {
        self.stripes.rails[0].poll(&mut self.found);
        let is_silent = self.digest(0, events);
        if !self.stripes.held.is_empty() {
            self.held_for += 1;
            if is_silent || self.held_for == POLLS_PER_HOLD {
                events.append(&mut self.stripes.held);
                self.held_for = 0;
            }
        }
        if self.stripes.is_active() || self.turn == 0 {
            self.turn = POLLS_PER_TURN;
            for rail in 1..self.stripes.rails.len() {
                self.stripes.rails[rail].poll(&mut self.found);
                self.digest(rail, events);
            }
        }
        self.turn -= 1;
        if self.stripes.has_unread() {
            self.stripes.post_reads(events);
        }
    }

    /// Takes in what `rail` has found, and says whether that was nothing.
    #[inline]
    fn digest(&mut self, rail: usize, events: &mut Vec<PortEvent>) -> bool {
        let is_empty = self.found.is_empty();
        if !is_empty {
            self.pass_on(rail, events);
        }
        is_empty
    }

    #[inline(never)]
    fn pass_on(&mut self, rail: usize, events: &mut Vec<PortEvent>) {
        self.found.drain(..).for_each(|event| self.stripes.take(rail, event, events));
    }
}

impl Port for RailPort {
    fn address(&self) -> Vec<u8> {
        let mut bytes = Vec::new();
        for (index, rail) in self.stripes.rails.iter().enumerate() {
            let table = self.stripes.table_place(index);
            Part { table, address: &rail.address() }.append_to(&mut bytes);
        }
        bytes
    }

    fn describe(&self, peer: usize) -> Option<String> {
        self.stripes.rails[0].describe(peer)
    }

    fn start(&mut self, directory: Directory) -> Result<()> {
        for (index, rail) in self.stripes.rails.iter_mut().enumerate() {
            let cut = move |whole: &[u8]| Some(address::parts(whole).nth(index)?.address.to_vec());
            rail.start(directory.view(cut))?;
        }
        self.stripes.directory = Some(directory);
        Ok(())
    }

    fn connect(&mut self, peer: usize) -> Result<()> {
        self.first().connect(peer)
    }

    fn disconnect(&mut self, peer: usize) {
        self.stripes.disconnect(peer);
        self.turn = 0;
    }

    unsafe fn write(&mut self, write: &Write) -> Result<(), Refusal> {
        let &Write { peer, from, to, len, immediate, report } = write;
        // SAFETY: the caller's, for whichever rail it is.
        let post = |port: &mut dyn Port, [here, there]: [u64; 2], report| unsafe {
            port.write(&Write { from: local(from, here), to: remote(to, there), report, ..*write })
        };
        let own = [from.key[0], to.key[0]];
        match report {
            Report::Never => post(self.first(), own, report),
            Report::SourceFree(token) => {
                self.stripes.post_plain(token, |port, it| post(port, own, Report::SourceFree(it)))
            }
            Report::Delivered(token) => {
                let post = |port: &mut dyn Port, keys, it| post(port, keys, Report::Delivered(it));
                // SAFETY: the caller's.
                match unsafe { stripe_keys(from, to, len) }.filter(|_| immediate.is_none()) {
                    Some(keys) => {
                        let stripe =
                            Stripe { peer, len, token, needs_read: self.writes_need_reads };
                        self.stripes.deal(stripe, keys, to.key, post)
                    }
                    None => self.stripes.post_plain(token, |port, it| post(port, own, it)),
                }
            }
        }
    }

    unsafe fn read(&mut self, read: &Read) -> Result<(), Refusal> {
        let &Read { peer, from, to, len, token } = read;
        // SAFETY: the caller's, for whichever rail it is.
        let post = |port: &mut dyn Port, [here, there]: [u64; 2], token| unsafe {
            port.read(&Read { from: remote(from, there), to: local(to, here), token, ..*read })
        };
        // SAFETY: the caller's.
        match unsafe { stripe_keys(to, from, len) } {
            Some(keys) => self.stripes.deal(
                Stripe { peer, len, token, needs_read: false },
                keys,
                from.key,
                post,
            ),
            None => {
                self.stripes.post_plain(token, |port, it| post(port, [to.key[0], from.key[0]], it))
            }
        }
    }

    unsafe fn atomic(&mut self, atomic: &Atomic) -> Result<(), Refusal> {
        let word = remote(atomic.word, atomic.word.key[0]);
        let result = local(atomic.result, atomic.result.key[0]);
        // SAFETY: the caller's.
        self.stripes.post_plain(atomic.token, |port, token| unsafe {
            port.atomic(&Atomic { word, result, token, ..*atomic })
        })
    }

    fn submit(&mut self) {
        self.first().submit();
    }

    fn joins_writes(&self) -> bool {
        self.stripes.rails[0].joins_writes()
    }

    fn datagrams(&mut self) -> Option<&mut dyn DatagramPort> {
        self.stripes.rails[0].datagrams()
    }

    fn poll(&mut self, events: &mut Vec<PortEvent>) {
        let mut stack = self.stack.take().expect("no poll starts inside another");
        corosensei::on_stack(&mut stack, || self.poll_rails(events));
        self.stack = Some(stack);
    }

    fn slow_progress(&mut self, events: &mut Vec<PortEvent>) -> bool {
        self.turn = 0;
        let mut is_due = false;
        for rail in 0..self.stripes.rails.len() {
            is_due |= self.stripes.rails[rail].slow_progress(&mut self.found);
            self.digest(rail, events);
        }
        is_due | self.stripes.look_for_stalls() || !self.stripes.held.is_empty()
    }

    fn arm(&mut self) -> bool {
        self.turn = 0;
        self.stripes.held.is_empty()
            && !self.stripes.has_unread()
            && self.stripes.rails.iter_mut().all(|rail| rail.arm())
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.poller.as_ref().map(|poller| poller.0.as_fd())
    }

    fn slow_descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.slow_poller.0.as_fd())
    }
}
