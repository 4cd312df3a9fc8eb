//! The process's one conversation with its launcher.
//!
//! A launcher takes one greeting from a rank, ends the whole job if the rank exits without a
//! goodbye, and listens no more after it. Photon or MPI may be initialised again after a bootstrap
//! is dropped, so every init shares one client, and the goodbye waits until the process exits.
//!
//! Several jobs may be using the client. Each marks its blocks, so that ranks which take their
//! jobs' exchanges in different orders get an error, and never another job's bytes.

use std::marker::PhantomData;
use std::sync::Mutex;
use std::time::Duration;

use photon_core::{Result, error};
use photon_sys::{ForkGuard, lock};

use crate::Bootstrap;
use crate::place::Place;
use crate::{MARK_BYTES, check_block, digest, out_of_step};

/// One launcher protocol.
pub(crate) trait Client: Send + Sized + 'static {
    const NAME: &str;

    fn session() -> &'static Slot<Self>;

    fn connect(timeout: Duration) -> Result<Self>;

    /// The rank and the size.
    fn place(&self) -> (usize, usize);

    /// `round` counts this process's exchanges, as launchers keep a key's first value for good.
    fn allgather(&mut self, round: u64, mine: &[u8], timeout: Duration) -> Result<Vec<Vec<u8>>>;

    fn sign_off(&mut self);
}

pub(crate) type Slot<C> = Mutex<Option<Session<C>>>;

pub(crate) struct Session<C> {
    client: C,
    /// The process that connected, as opposed to a forked child.
    owner: ForkGuard,
    rounds: u64,
    /// False once an exchange has broken off.
    in_step: bool,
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
                client,
                owner: ForkGuard::this_process(),
                rounds: 0,
                in_step: true,
            })
        }
    };
    let (rank, size) = session.client.place();
    Ok(Box::new(Member::<C> {
        rank,
        size,
        timeout,
        mark: None,
        _place: place,
        client: PhantomData,
    }))
}

/// After a broken exchange there is no goodbye, so that the launcher ends the ranks left waiting.
extern "C" fn sign_off<C: Client>() {
    if let Ok(mut slot) = C::session().try_lock()
        && let Some(session) = &mut *slot
        && !session.owner.is_inherited()
        && std::mem::take(&mut session.in_step)
    {
        session.client.sign_off();
    }
}

struct Member<C> {
    rank: usize,
    size: usize,
    timeout: Duration,
    /// A digest of rank 0's first block, in which init has a random number. That first exchange is
    /// not marked, so that any release can read another's version from it.
    mark: Option<[u8; MARK_BYTES]>,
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
        let mut slot = lock(C::session());
        let session = slot.as_mut().filter(|session| session.in_step).ok_or_else(out_of_step)?;
        if session.owner.is_inherited() {
            return Err(error!(Bootstrap, "a forked child of rank {} is not a rank", self.rank));
        }
        session.rounds += 1;
        let mark = self.mark.as_ref().map_or(&[][..], |mark| mark);
        let blocks = session.client.allgather(session.rounds, &[mine, mark].concat(), self.timeout);
        session.in_step = blocks.is_ok();
        let blocks = blocks?.into_iter().enumerate().map(|(rank, block)| unmark(rank, block, mark));
        let blocks = blocks.collect::<Result<Vec<_>>>()?;
        self.mark.get_or_insert_with(|| digest(&blocks[0]));
        Ok(blocks)
    }
}
