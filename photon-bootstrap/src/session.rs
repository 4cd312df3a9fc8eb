//! The process's one conversation with its launcher.
//!
//! A launcher takes one greeting from a rank, ends the whole job if the rank exits without a
//! goodbye, and listens no more after it. Photon or MPI may be initialised again after a bootstrap
//! is dropped, so every init shares one client, and the goodbye waits until the process exits.
//!
//! Several jobs may be using the client. Each marks its blocks, so that ranks which take their
//! jobs' exchanges in different orders get an error, and never another job's bytes.
//!
//! The first allgather makes a [`Tree`], which then carries them all. A launcher answers no request of a rank that
//! is in a barrier. So blocks are [published](Bootstrap::publish) only beside a tree and only once, and that barrier is the last.

use std::marker::PhantomData;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use photon_core::{Error, Result, error};
use photon_sys::{ForkGuard, lock};

use crate::place::Place;
use crate::tree::{Bounds, Contact, Door, Stop, Tree};
use crate::{Bootstrap, Fetch, MARK_BYTES, check_block, digest};
use crate::{has_exited, never_arrived, out_of_step};

/// One launcher protocol.
pub(crate) trait Client: Send + Sized + 'static {
    const NAME: &str;
    /// As [`Bootstrap::shares_line`].
    const SHARES_LINE: bool = false;

    fn session() -> &'static Slot<Self>;

    fn connect(timeout: Duration) -> Result<Self>;

    /// The rank and the size.
    fn place(&self) -> (usize, usize);

    /// Whether one request is all that [`allgather`](Self::allgather) takes.
    fn gathers_at_once(&self) -> bool {
        false
    }

    /// Whether something else in this process may talk on the same line, at any time.
    fn is_contested() -> bool {
        false
    }

    /// Puts a block, and waits in a barrier. `round` counts this process's exchanges, as launchers keep a key's
    /// first value for good.
    fn put(&mut self, round: u64, mine: &[u8], timeout: Duration) -> Result<()>;

    /// The block that a rank has put.
    fn get(&mut self, round: u64, rank: usize, timeout: Duration) -> Result<Vec<u8>>;

    fn allgather(&mut self, round: u64, mine: &[u8], timeout: Duration) -> Result<Vec<Vec<u8>>> {
        self.put(round, mine, timeout)?;
        get_all(self, round, mine, timeout)
    }

    fn sign_off(&mut self);
}

/// Every rank's block of a round, with a request for each.
pub(crate) fn get_all(
    client: &mut impl Client,
    round: u64,
    mine: &[u8],
    timeout: Duration,
) -> Result<Vec<Vec<u8>>> {
    let (own, size) = client.place();
    let get = |rank| if rank == own { Ok(mine.to_vec()) } else { client.get(round, rank, timeout) };
    (0..size).map(get).collect()
}

pub(crate) type Slot<C> = Mutex<Option<Session<C>>>;

/// What carries the allgathers.
enum Carrier {
    /// There has been none.
    Undecided,
    Tree(Tree),
    Launcher,
    /// One has broken off, so the ranks are no longer in step.
    Broken,
}

/// It has a lock of its own, so that a thread can fetch while another waits in an allgather.
struct Line<C> {
    client: C,
    has_signed_off: bool,
}

pub(crate) struct Session<C> {
    line: Arc<Mutex<Line<C>>>,
    /// The rank and the size.
    place: (usize, usize),
    /// The process that connected, as opposed to a forked child.
    owner: ForkGuard,
    rounds: u64,
    carrier: Carrier,
    has_published: bool,
}

pub(crate) fn join<C: Client>(place: Place, timeout: Duration) -> Result<Box<dyn Bootstrap>> {
    let mut slot = lock(C::session());
    let session = match &mut *slot {
        Some(session) => session,
        None => {
            let client = C::connect(timeout)?;
            // SAFETY: the C library calls the handler before it unloads this code.
            unsafe { libc::atexit(sign_off::<C>) };
            slot.insert(Session {
                place: client.place(),
                carrier: match client.gathers_at_once() {
                    true => Carrier::Launcher,
                    false => Carrier::Undecided,
                },
                line: Arc::new(Mutex::new(Line { client, has_signed_off: false })),
                owner: ForkGuard::this_process(),
                rounds: 0,
                has_published: false,
            })
        }
    };
    let (rank, size) = session.place;
    Ok(Box::new(Member::<C> {
        rank,
        size,
        timeout,
        mark: None,
        bounds: Bounds::default(),
        is_contested: C::is_contested(),
        _place: place,
        client: PhantomData,
    }))
}

/// After a broken exchange there is no goodbye, so that the launcher ends the ranks left waiting.
extern "C" fn sign_off<C: Client>() {
    if let Ok(mut slot) = C::session().try_lock()
        && let Some(session) = &mut *slot
        && !session.owner.is_inherited()
        && !matches!(std::mem::replace(&mut session.carrier, Carrier::Broken), Carrier::Broken)
    {
        // Another thread's fetch soon ends. This thread's own, which a signal handler has interrupted, never does.
        for _ in 0..1000 {
            if let Ok(mut line) = session.line.try_lock() {
                line.has_signed_off = true;
                return line.client.sign_off();
            }
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}

impl<C: Client> Session<C> {
    fn allgather(
        &mut self,
        mine: &[u8],
        bounds: &Bounds,
        timeout: Duration,
    ) -> Result<Vec<Vec<u8>>> {
        self.rounds += 1;
        let (blocks, carrier) = match std::mem::replace(&mut self.carrier, Carrier::Broken) {
            Carrier::Broken => return Err(out_of_step()),
            Carrier::Undecided => self.first_allgather(mine, bounds, timeout)?,
            Carrier::Launcher => {
                (lock(&self.line).client.allgather(self.rounds, mine, timeout)?, Carrier::Launcher)
            }
            Carrier::Tree(tree) => {
                let blocks = tree.allgather(mine, timeout);
                (blocks.map_err(|stop| self.explain(stop, timeout))?, Carrier::Tree(tree))
            }
        };
        self.carrier = carrier;
        Ok(blocks)
    }

    /// The blocks go to the launcher too, where the ranks find them if they cannot make a tree.
    fn first_allgather(
        &self,
        mine: &[u8],
        bounds: &Bounds,
        timeout: Duration,
    ) -> Result<(Vec<Vec<u8>>, Carrier)> {
        let (client, (rank, size)) = (&mut lock(&self.line).client, self.place);
        let door = Door::open(rank, size, bounds).ok();
        let entry = door.as_ref().map_or(mine.to_vec(), |door| door.contact().append_to(mine));
        client.put(self.rounds, &entry, timeout)?;
        let contact = |rank| Ok(Contact::take_from(&mut client.get(self.rounds, rank, timeout)?));
        if let Some(tree) = door.as_ref().map_or(Ok(None), |door| door.join(contact, timeout))? {
            match tree.allgather(mine, timeout) {
                Ok(blocks) => return Ok((blocks, Carrier::Tree(tree))),
                Err(Stop::Gone(_)) => {}
                Err(stop) => return Err(self.explain(stop, timeout)),
            }
        }
        drop(door);
        tracing::warn!(
            "the ranks could not connect to each other over TCP, so each asks the launcher about \
             every other, which is slow in a large job"
        );
        let mut blocks = get_all(client, self.rounds, &entry, timeout)?;
        blocks.iter_mut().for_each(|block| _ = Contact::take_from(block));
        Ok((blocks, Carrier::Launcher))
    }

    fn explain(&self, stop: Stop, timeout: Duration) -> Error {
        match stop {
            Stop::Gone(rank) => has_exited(rank),
            Stop::Late => never_arrived(self.place.0, self.place.1, "another rank", timeout),
            Stop::NoRoom(len) => error!(Exhausted, "no memory for an allgather of {len} bytes"),
        }
    }

    fn publish(&mut self, mine: &[u8], timeout: Duration) -> Result<Fetch> {
        (self.rounds, self.has_published) = (self.rounds + 1, true);
        let (line, round, owner) = (self.line.clone(), self.rounds, self.owner);
        let put = lock(&line).client.put(round, mine, timeout);
        put.inspect_err(|_| self.carrier = Carrier::Broken)?;
        Ok(Box::new(move |rank| {
            if owner.is_inherited() {
                return Err(error!(Bootstrap, "a forked child is not a rank"));
            }
            if C::is_contested() {
                return Err(error!(
                    Bootstrap,
                    "this process has loaded an MPI since Photon's init, which takes the link to \
                     the launcher"
                ));
            }
            let mut line = lock(&line);
            if line.has_signed_off {
                return Err(error!(Bootstrap, "this process is exiting"));
            }
            // The caller sends no heartbeats meanwhile, and its peers must not give it up.
            line.client.get(round, rank, timeout / 2)
        }))
    }
}

struct Member<C> {
    rank: usize,
    size: usize,
    timeout: Duration,
    /// A digest of rank 0's first block, in which init has a random number. That first exchange is
    /// not marked, so that any release can read another's version from it.
    mark: Option<[u8; MARK_BYTES]>,
    bounds: Bounds,
    is_contested: bool,
    _place: Place,
    client: PhantomData<C>,
}

fn unmark(rank: usize, mut block: Vec<u8>, mark: &[u8]) -> Result<Vec<u8>> {
    let len = block.strip_suffix(mark).map(<[u8]>::len).ok_or_else(|| {
        error!(
            Bootstrap,
            "rank {rank} is in an init or exchange of another Photon job. Jobs that start from the \
             launcher share its link, so all ranks must make these calls in one order, across those \
             jobs and across threads"
        )
        .with_peer(rank)
    })?;
    block.truncate(len);
    Ok(block)
}

impl<C: Client> Member<C> {
    fn with_session<T>(&self, work: impl FnOnce(&mut Session<C>) -> Result<T>) -> Result<T> {
        let mut slot = lock(C::session());
        let session = slot.as_mut().ok_or_else(out_of_step)?;
        if session.owner.is_inherited() {
            return Err(error!(Bootstrap, "a forked child of rank {} is not a rank", self.rank));
        }
        work(session)
    }
}

impl<C: Client> Bootstrap for Member<C> {
    fn name(&self) -> &'static str {
        C::NAME
    }

    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.size
    }

    fn allgather(&mut self, mine: &[u8]) -> Result<Vec<Vec<u8>>> {
        check_block(mine)?;
        let mark = self.mark.as_ref().map_or(&[][..], |mark| mark);
        let blocks = self
            .with_session(|it| it.allgather(&[mine, mark].concat(), &self.bounds, self.timeout))?;
        let blocks = blocks.into_iter().enumerate().map(|(rank, block)| unmark(rank, block, mark));
        let blocks = blocks.collect::<Result<Vec<_>>>()?;
        self.mark.get_or_insert_with(|| digest(&blocks[0]));
        Ok(blocks)
    }

    fn confine(&mut self, bounds: Bounds) {
        self.bounds = bounds;
    }

    fn shares_line(&self) -> bool {
        C::SHARES_LINE
    }

    fn can_publish(&self) -> bool {
        let is_free = |it: &mut Session<C>| {
            Ok(!it.has_published && matches!(it.carrier, Carrier::Undecided | Carrier::Tree(_)))
        };
        !self.is_contested && self.with_session(is_free) == Ok(true)
    }

    fn publish(&mut self, mine: &[u8]) -> Result<Fetch> {
        check_block(mine)?;
        self.with_session(|session| session.publish(mine, self.timeout))
    }
}
