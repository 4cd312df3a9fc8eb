//! Allgathers over a tree of the ranks' own sockets.
//!
//! A launcher gives out one rank's block for each request, so an allgather through it costs a host's daemon
//! as many requests as the job has ranks, for each rank of the host. With the tree a rank asks it only
//! for the contacts of its parent and its children.

mod blocks;
mod edge;
mod joining;
mod tcp;

pub(crate) use edge::Stop;
pub(crate) use joining::{Contact, Door};
pub use tcp::Bounds;

use std::ops::Range;
use std::time::Duration;

use edge::Edge;
use rustix::net::{Shutdown, shutdown};

/// The most children of a rank.
const RADIX: usize = 4;

/// A rank's place. Each subtree is a range of ranks and has the first as its root, so that few edges leave a host
/// whose ranks are consecutive.
#[derive(Debug)]
struct Family {
    parent: Option<usize>,
    children: Vec<Range<usize>>,
}

impl Family {
    fn of(rank: usize, size: usize) -> Self {
        let (mut parent, mut subtree) = (None, 0..size);
        loop {
            let (first, end) = (subtree.start + 1, subtree.end);
            let step = (end - first).div_ceil(RADIX).max(1);
            let mut children = (first..end).step_by(step).map(|start| start..end.min(start + step));
            if subtree.start == rank {
                return Self { parent, children: children.collect() };
            }
            parent = Some(subtree.start);
            subtree = children.find(|child| child.contains(&rank)).expect("a rank of the job");
        }
    }
}

/// One rank's connections.
pub(crate) struct Tree {
    size: usize,
    parent: Option<Edge>,
    /// Each with the number of ranks in its subtree.
    children: Vec<(Edge, usize)>,
}

impl Tree {
    /// Every rank's block. After a failure, of which the neighbours are told, the tree is to be dropped.
    pub(crate) fn allgather(&self, mine: &[u8], timeout: Duration) -> Result<Vec<Vec<u8>>, Stop> {
        self.up_and_down(mine, timeout).inspect_err(|&stop| {
            let children = self.children.iter().map(|(child, _)| child);
            children.chain(&self.parent).for_each(|edge| edge.tell(stop));
        })
    }

    fn up_and_down(&self, mine: &[u8], timeout: Duration) -> Result<Vec<Vec<u8>>, Stop> {
        let mut below = vec![mine.to_vec()];
        for (child, ranks) in &self.children {
            let packed = child.receive(timeout)?;
            below.extend(blocks::unpack(&packed, *ranks).ok_or(Stop::Gone(child.rank))?);
        }
        let pass_down = |packed: &[u8]| {
            // A child that has gone has given its block, and must not keep the answer from the others.
            let missed = self.children.iter().filter(|(it, _)| it.send(packed, timeout).is_err());
            missed.for_each(|(child, _)| _ = shutdown(&child.socket, Shutdown::Both));
        };
        let Some(parent) = &self.parent else {
            pass_down(&blocks::pack(&below));
            return Ok(below);
        };
        parent.send(&blocks::pack(&std::mem::take(&mut below)), timeout)?;
        let packed = parent.receive(timeout)?;
        pass_down(&packed);
        blocks::unpack(&packed, self.size).ok_or(Stop::Gone(parent.rank))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PATIENT: Duration = Duration::from_secs(60);

    #[test]
    fn parents_and_children_agree_and_the_largest_job_is_8_deep() {
        for size in (1..70).chain([640, photon_core::MAX_RANKS]) {
            let (mut depths, mut edges) = (vec![0; size], 0);
            for rank in 0..size {
                let Family { children, .. } = Family::of(rank, size);
                assert!(children.len() <= RADIX);
                for child in children {
                    assert_eq!(Family::of(child.start, size).parent, Some(rank));
                    (depths[child.start], edges) = (depths[rank] + 1, edges + 1);
                }
            }
            assert!(edges == size - 1 && depths.iter().all(|&depth| depth <= 8), "{size}");
        }
    }

    /// Runs `body` on a thread for each rank, with its tree.
    fn on_tree<T: Send>(size: usize, body: impl Fn(usize, Tree) -> T + Sync) -> Vec<T> {
        let doors: Vec<_> =
            (0..size).map(|rank| Door::open(rank, size, &Bounds::default()).unwrap()).collect();
        let entries: Vec<_> = doors.iter().map(|door| door.contact().append_to(b"")).collect();
        let (doors, entries, body) = (&doors, &entries, &body);
        std::thread::scope(|scope| {
            let start = |rank: usize| {
                scope.spawn(move || {
                    let contact = |rank: usize| Ok(Contact::take_from(&mut entries[rank].clone()));
                    body(rank, doors[rank].join(contact, PATIENT).unwrap().unwrap())
                })
            };
            let threads: Vec<_> = (0..size).map(start).collect();
            threads.into_iter().map(|thread| thread.join().unwrap()).collect()
        })
    }

    #[test]
    fn blocks_of_any_length_reach_every_rank() {
        let block = |rank: usize| vec![rank as u8 / 4; rank % 3 * 100_000];
        for all in on_tree(23, |rank, tree| tree.allgather(&block(rank), PATIENT).unwrap()) {
            assert!(all.into_iter().eq((0..23).map(block)));
        }
    }

    #[test]
    fn a_rank_that_has_gone_is_named_on_every_other() {
        for gone in [0, 7, 22] {
            let stop = |rank, tree: Tree| match rank == gone {
                true => Stop::Gone(gone),
                false => tree.allgather(b"own", PATIENT).unwrap_err(),
            };
            assert_eq!(on_tree(23, stop), [Stop::Gone(gone); 23]);
        }
    }
}
