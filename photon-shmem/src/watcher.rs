//! A thread that hears of the job's end and of deaths, whatever the program is doing.
//!
//! It sleeps on an endpoint of its own, which is in contact with the PE's parent and children in a binary
//! tree, and with the PEs before and after it. So news gets round any one dead PE.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use photon::{Event, Group, Notify, Photon, Result, SharedEndpoint};

use crate::ending::{self, Reason, TURN};
use crate::routine::Routine;
use crate::world;

/// How long a PE that ends waits for the others to hear of it.
const PARTING: Duration = Duration::from_secs(2);

/// The notices, which travel as remote ids. A status is in their lowest byte.
const HELLO: u64 = 0;
const ARRIVED: u64 = 0x100;
const RELEASED: u64 = 0x200;
const EXIT: u64 = 0x300;
const ERROR: u64 = 0x400;
const DEATH: u64 = 0x500;

static CURRENT: Mutex<Option<Arc<Watcher>>> = Mutex::new(None);

pub struct Watcher {
    photon: Photon,
    endpoint: SharedEndpoint,
    /// How many of this PE and its children's subtrees have yet to finalize.
    missing: AtomicUsize,
    released: AtomicBool,
    /// A death that the program's waits are to report.
    death: OnceLock<String>,
}

/// The watcher of this process, if it is a PE.
pub fn current() -> Option<Arc<Watcher>> {
    if world::is_forked() {
        None
    } else {
        CURRENT.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }
}

/// Starts a thread that takes none of the program's signals.
pub fn spawn(work: impl FnOnce() + Send + 'static) -> std::io::Result<JoinHandle<()>> {
    without_signals(|| std::thread::Builder::new().name("photon-shmem".into()).spawn(work))
}

pub fn without_signals<T>(work: impl FnOnce() -> T) -> T {
    // SAFETY: the sets are plain data, and the calls only change this thread's mask.
    unsafe {
        let (mut all, mut former) = std::mem::zeroed();
        libc::sigfillset(&mut all);
        libc::pthread_sigmask(libc::SIG_SETMASK, &all, &mut former);
        let result = work();
        libc::pthread_sigmask(libc::SIG_SETMASK, &former, std::ptr::null_mut());
        result
    }
}

/// What to say of a PE that has gone.
pub fn obituary(error: &photon::Error) -> String {
    error.peer().map_or_else(|| error.to_string(), |pe| format!("PE {pe} is lost: {error}"))
}

fn children(pe: usize, size: usize) -> impl Iterator<Item = usize> {
    (2 * pe + 1..2 * pe + 3).filter(move |&child| child < size)
}

fn parent(pe: usize) -> Option<usize> {
    pe.checked_sub(1).map(|before| before / 2)
}

/// The PEs that `pe` is in contact with, in order.
fn contacts(pe: usize, size: usize) -> Vec<usize> {
    let ring = [(pe + 1) % size, (pe + size - 1) % size];
    let mut all: Vec<_> =
        children(pe, size).chain(parent(pe)).chain(ring).filter(|&other| other != pe).collect();
    all.sort_unstable();
    all.dedup();
    all
}

impl Watcher {
    pub fn start(routine: Routine, photon: &Photon) -> (Arc<Self>, JoinHandle<()>) {
        let (me, size) = (photon.rank(), photon.size());
        let watcher = Arc::new(Self {
            photon: photon.clone(),
            endpoint: routine.expect(photon.endpoint(1)).into_shared(0),
            missing: AtomicUsize::new(children(me, size).count() + 1),
            released: AtomicBool::new(false),
            death: OnceLock::new(),
        });
        watcher.endpoint.set_time_limit(None);
        routine.expect(contacts(me, size).into_iter().try_for_each(|pe| watcher.tell(pe, HELLO)));
        routine.expect(watcher.endpoint.flush_all());
        *CURRENT.lock().unwrap_or_else(PoisonError::into_inner) = Some(watcher.clone());
        let own = watcher.clone();
        let thread = spawn(move || {
            if let Err(error) = own.watch() {
                ending::fail(&"OpenSHMEM", &obituary(&error), Reason::Death);
            }
        });
        (
            watcher,
            thread.unwrap_or_else(|error| {
                routine.fail(format_args!("cannot start a thread: {error}"))
            }),
        )
    }

    fn tell(&self, pe: usize, notice: u64) -> Result<()> {
        self.endpoint.notify(pe, Notify::remote(notice))
    }

    fn watch(&self) -> Result<()> {
        let (me, size) = (self.photon.rank(), self.photon.size());
        // A death, and when it is this PE's turn to report it.
        let mut loss: Option<(photon::Error, Instant)> = None;
        loop {
            match self.endpoint.wait(
                loss.as_ref().map(|(_, turn)| turn.saturating_duration_since(Instant::now())),
            )? {
                Some(Event::Remote { id, .. }) => match id & !0xff {
                    ARRIVED => self.arrive()?,
                    RELEASED => return self.release(),
                    EXIT => ending::follow(Reason::Exit(id as u8)),
                    ERROR => ending::follow(Reason::Error(id as u8)),
                    DEATH => ending::follow(Reason::Death),
                    _ => {}
                },
                Some(Event::Posted { .. }) => return self.release(),
                Some(Event::PeerLost { peer, error, .. } | Event::Failed { peer, error, .. }) => {
                    let place = contacts(peer, size).iter().take_while(|&&pe| pe != me).count();
                    loss.get_or_insert((
                        error.with_peer(peer),
                        Instant::now() + 4 * TURN * place as u32,
                    ));
                }
                _ => {}
            }
            if let Some((error, _)) = loss.take_if(|(_, turn)| *turn <= Instant::now()) {
                // A routine that is waiting gets the chance to put its name to it.
                let _ = self.death.set(obituary(&error));
                std::thread::sleep(2 * TURN);
                return Err(error);
            }
        }
    }

    /// Fails a routine that waits, if a PE has died.
    pub fn check(&self, routine: Routine) {
        if let Some(death) = self.death.get() {
            ending::fail(&routine, death, Reason::Death);
        }
    }

    /// Counts this PE, or a child's subtree, as having come to finalize. This barrier is apart from the
    /// program's own, so that a PE which exits early does not complete one of those.
    pub fn arrive(&self) -> Result<()> {
        match (self.missing.fetch_sub(1, SeqCst), parent(self.photon.rank())) {
            (1, Some(parent)) => self.tell(parent, ARRIVED),
            (1, None) => self.endpoint.poster().post(RELEASED, [0; 4]),
            _ => Ok(()),
        }
    }

    fn release(&self) -> Result<()> {
        children(self.photon.rank(), self.photon.size())
            .try_for_each(|child| self.tell(child, RELEASED))?;
        CURRENT.lock().unwrap_or_else(PoisonError::into_inner).take();
        self.released.store(true, SeqCst);
        Ok(())
    }

    /// Whether every PE has come to finalize. The thread has ended then.
    pub fn is_released(&self) -> bool {
        self.released.load(SeqCst)
    }

    /// Passes on that the job ends. Some of the PEs may be gone.
    pub fn announce(&self, reason: Reason) {
        let notice = match reason {
            Reason::Exit(status) => EXIT | u64::from(status),
            Reason::Error(status) => ERROR | u64::from(status),
            Reason::Death => DEATH,
        };
        contacts(self.photon.rank(), self.photon.size())
            .into_iter()
            .for_each(|pe| _ = self.tell(pe, notice));
    }

    /// Waits until this PE can end without surprising another.
    pub fn part(&self, reason: Reason) {
        self.endpoint.set_time_limit(PARTING);
        if reason == Reason::Death {
            contacts(self.photon.rank(), self.photon.size())
                .into_iter()
                .for_each(|pe| _ = self.endpoint.flush(pe));
        } else {
            let _ = self.endpoint.barrier(&Group::ALL);
            // It sends what the barrier has left, and stops Photon before `exit` unloads the network's library.
            let _ = self.photon.finalize();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn contacts_are_mutual_and_few() {
        for (size, pe) in (1..40).flat_map(|size| (0..size).map(move |pe| (size, pe))) {
            let all = contacts(pe, size);
            assert!(all.len() <= 5 && all.iter().all(|&other| contacts(other, size).contains(&pe)));
        }
    }
}
