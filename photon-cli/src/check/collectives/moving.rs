//! The collectives that move blocks without changing them.

use photon::Group;

use super::member::{Member, uneven};
use crate::check::failure::Result;

const ALL: &Group = &Group::ALL;

/// Runs each with blocks of `count` elements.
pub(super) fn run(member: &mut Member, root: usize, count: usize) -> Result<()> {
    member.posted::<u8>("barrier", &[], |e, id| e.barrier_with_completion(ALL, id))?;
    member.blocking("barrier", &[], |e, _| e.barrier(ALL))?;

    let (numbers, whole) = (member.numbers(), 0..count * member.size);
    let (own, due) = (numbers.of(member.rank, whole.clone()), numbers.of(root, whole));
    member.posted("broadcast", &due, |e, id| e.broadcast_with_completion(ALL, root, &own, id))?;
    member.in_place("broadcast", own, &due, |e, values| e.broadcast(ALL, root, values))?;

    gather(member, root, count)?;
    scatter(member, root, count)?;
    alltoall(member, count)
}

fn gather(m: &mut Member, root: usize, count: usize) -> Result<()> {
    let (numbers, rank) = (m.numbers(), m.rank);
    let at_root = |all: &[u64]| if rank == root { all.len() } else { 0 };
    let own = numbers.of(rank, 0..count);
    let all: Vec<_> = (0..m.size).flat_map(|rank| numbers.of(rank, 0..count)).collect();
    let due = &all[..at_root(&all)];
    m.posted("gather", due, |e, id| e.gather_with_completion(ALL, root, &own, id))?;
    m.blocking("gather", due, |e, to| e.gather_into(ALL, root, &own, to))?;
    m.posted("allgather", &all, |e, id| e.allgather_with_completion(ALL, &own, id))?;
    m.blocking("allgather", &all, |e, to| e.allgather_into(ALL, &own, to))?;
    m.blocking("allgather in place", &all, |e, to| {
        to[rank * count..][..count].copy_from_slice(&own);
        e.allgather_in_place(ALL, to)
    })?;

    let counts: Vec<_> = (0..m.size).map(|rank| uneven(count, rank)).collect();
    let own = &own[..counts[rank]];
    let all: Vec<_> = (0..m.size).flat_map(|rank| numbers.of(rank, 0..counts[rank])).collect();
    let due = &all[..at_root(&all)];
    m.posted("gatherv", due, |e, id| e.gatherv_with_completion(ALL, root, own, &counts, id))?;
    m.blocking("gatherv", due, |e, to| e.gatherv(ALL, root, own, to, &counts))?;
    m.posted("allgatherv", &all, |e, id| e.allgatherv_with_completion(ALL, own, &counts, id))?;
    m.blocking("allgatherv", &all, |e, to| e.allgatherv(ALL, own, to, &counts))
}

fn scatter(m: &mut Member, root: usize, count: usize) -> Result<()> {
    let (numbers, rank) = (m.numbers(), m.rank);
    let all = numbers.of(rank, 0..count * m.size);
    let due = numbers.of(root, rank * count..(rank + 1) * count);
    m.posted("scatter", &due, |e, id| e.scatter_with_completion(ALL, root, &all, count, id))?;
    m.blocking("scatter", &due, |e, to| e.scatter(ALL, root, &all, to))?;

    let counts: Vec<_> = (0..m.size).map(|rank| uneven(count, rank)).collect();
    let (all, start) = (&all[..counts.iter().sum()], counts[..rank].iter().sum());
    let due = numbers.of(root, start..start + counts[rank]);
    m.posted("scatterv", &due, |e, id| {
        e.scatterv_with_completion(ALL, root, all, &counts, counts[rank], id)
    })?;
    m.blocking("scatterv", &due, |e, to| e.scatterv(ALL, root, all, &counts, to))
}

fn alltoall(m: &mut Member, count: usize) -> Result<()> {
    let (numbers, rank, size) = (m.numbers(), m.rank, m.size);
    let block = |from, to: usize, len: usize| numbers.of(from, to * count..to * count + len);
    let own = numbers.of(rank, 0..count * size);
    let due: Vec<_> = (0..size).flat_map(|from| block(from, rank, count)).collect();
    m.posted("alltoall", &due, |e, id| e.alltoall_with_completion(ALL, &own, id))?;
    m.blocking("alltoall", &due, |e, to| e.alltoall(ALL, &own, to))?;
    m.in_place("alltoall in place", own, &due, |e, values| e.alltoall_in_place(ALL, values))?;

    let between = |from: usize, to: usize| uneven(count, from + 2 * to);
    let sent: Vec<_> = (0..size).map(|to| between(rank, to)).collect();
    let received: Vec<_> = (0..size).map(|from| between(from, rank)).collect();
    let own: Vec<_> = (0..size).flat_map(|to| block(rank, to, sent[to])).collect();
    let due: Vec<_> = (0..size).flat_map(|from| block(from, rank, received[from])).collect();
    m.posted("alltoallv", &due, |e, id| {
        e.alltoallv_with_completion(ALL, &own, &sent, &received, id)
    })?;
    m.blocking("alltoallv", &due, |e, to| e.alltoallv(ALL, &own, &sent, to, &received))
}
