//! Who looks for datagrams where a look is a system call.
//!
//! The progress thread does, when a descriptor wakes it, so that an idle probe need not. For as long as the
//! program keeps sending or taking a route's datagrams, its probes look instead, which is several times faster.

use std::time::Duration;

use crate::Route;
use crate::engine::context::Context;
use crate::engine::scheduler::Flag;
use crate::host::MAX_PARCEL;

/// Polling stops after one whole period without use.
const PERIOD: Duration = Duration::from_millis(1);
/// How many of the neighbours' messages the progress thread takes at a time.
const MESSAGES_PER_CALL: usize = 64;
const ROUTES: [Route; 2] = [Route::SharedMemory, Route::Network];

#[derive(Clone, Copy, Default)]
struct State {
    is_polled: bool,
    /// Whether the program has used the route in this period.
    is_used: bool,
    /// Whether something has come by it since the program last took a datagram.
    has_brought: bool,
}

#[derive(Default)]
pub struct Polling {
    routes: [State; 2],
    period_end: Duration,
    /// Room for a neighbour's message, once one has come.
    parcel: Vec<u8>,
}

impl Polling {
    pub fn is_on(&self) -> bool {
        self.routes.iter().any(|route| route.is_polled)
    }

    /// Notes that the program has sent by `route`, and so may wait for an answer.
    pub fn note_use(&mut self, route: Route, cx: &mut Context) {
        self.routes[route as usize].is_used = true;
        if !self.routes[route as usize].is_polled {
            self.set_polled(route, true, cx);
            cx.scheduler.set(Flag::Datagrams, true);
            // That thread now looks on a timer, and one that sleeps has to arm again.
            cx.scheduler.want_progress_thread();
            cx.scheduler.note_activity();
        }
    }

    /// Notes that the program has taken a datagram, and so may wait for more.
    pub fn note_taken(&mut self, cx: &mut Context) {
        for route in ROUTES {
            if std::mem::take(&mut self.routes[route as usize].has_brought) {
                self.note_use(route, cx);
            }
        }
    }

    /// Leaves the neighbours' datagrams to the progress thread, whose descriptors alone include their socket.
    pub fn prepare_for_sleep(&mut self, cx: &mut Context) {
        if self.routes[Route::SharedMemory as usize].is_polled {
            self.set_polled(Route::SharedMemory, false, cx);
        }
    }

    fn set_polled(&mut self, route: Route, polled: bool, cx: &mut Context) {
        self.routes[route as usize].is_polled = polled;
        match route {
            Route::SharedMemory => cx.transport.shared_port().map(|port| port.set_polled(polled)),
            Route::Network => cx.transport.datagram_port().map(|port| port.set_polled(polled)),
        };
    }

    /// A round's look. A network's port makes its own.
    pub fn poll(&mut self, now: Duration, cx: &mut Context) {
        if self.routes[Route::SharedMemory as usize].is_polled {
            // One message, since a second call would hold up the event.
            self.take_message(cx);
        }
        if now >= self.period_end {
            self.period_end = now + PERIOD;
            for route in ROUTES {
                let state = &mut self.routes[route as usize];
                if !std::mem::take(&mut state.is_used) && state.is_polled {
                    self.set_polled(route, false, cx);
                }
            }
        }
    }

    /// Takes in what neighbours have sent.
    pub fn take_messages(&mut self, cx: &mut Context) {
        (0..MESSAGES_PER_CALL).map_while(|_| self.take_message(cx)).count();
    }

    fn take_message(&mut self, cx: &mut Context) -> Option<()> {
        self.parcel.resize(MAX_PARCEL, 0);
        let len = cx.transport.shared_port()?.receive_datagrams(&mut self.parcel)?;
        self.routes[Route::SharedMemory as usize].has_brought = true;
        cx.arrivals.accept(&self.parcel[..len], Route::SharedMemory, &cx.env, &mut cx.scheduler);
        Some(())
    }

    /// Takes in what the network has brought.
    pub fn take_packet(&mut self, packet: &[u8], cx: &mut Context) {
        self.routes[Route::Network as usize].has_brought = true;
        cx.arrivals.accept(packet, Route::Network, &cx.env, &mut cx.scheduler);
    }
}
