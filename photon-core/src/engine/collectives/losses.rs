//! What this rank knows of those that have gone, and what it takes from others' word.

use crate::collective::Group;
use crate::collective::consensus::Fate;
use crate::engine::context::Context;
use crate::engine::errors::left;
use crate::engine::peer::{Peer, Peers};
use crate::{Error, ErrorKind, PeerState, error};

/// How many further dead an error names.
const NAMED: usize = 16;

pub fn fate_of(peer: &Peer) -> Option<Fate> {
    peer.channel
        .gone()
        .map(|_| if peer.state() == PeerState::Left { Fate::Left } else { Fate::Lost })
}

pub fn known_losses(peers: &Peers) -> impl Iterator<Item = (usize, Fate)> {
    peers.contacted().iter().filter_map(|&rank| Some((rank, fate_of(peers.get(rank)?)?)))
}

/// Why the group's members that are known to have gone did so.
pub fn gone_members<'a>(group: &'a Group, peers: &'a Peers) -> impl Iterator<Item = &'a Error> {
    let members = peers.contacted().iter().filter(|&&rank| group.index(rank).is_some());
    members.filter_map(|&rank| peers.get(rank)?.channel.gone())
}

/// Of several causes, a finalize is the likeliest to be a result of another.
pub fn likeliest(causes: impl IntoIterator<Item = Error>) -> Option<Error> {
    causes.into_iter().min_by_key(|error| error.kind() == ErrorKind::PeerLeft)
}

/// The error for what another rank has said.
pub fn hearsay(rank: usize, fate: Fate) -> Error {
    match fate {
        Fate::Left => left(rank),
        Fate::Lost => {
            error!(PeerLost, "rank {rank} is lost: another rank has found it dead or out of reach")
                .with_peer(rank)
        }
    }
}

/// Has the engine report a rank as lost, because the program is being told that it is.
pub fn mourn(rank: usize, cause: Option<&Error>, peers: &Peers, cx: &mut Context) {
    let peer = peers.get(rank);
    let is_news = rank != cx.env.rank && !cx.mail.mourned.contains(&rank);
    if is_news && peer.is_none_or(|peer| peer.state() != PeerState::Left) {
        let cause = peer.and_then(|peer| peer.channel.gone()).or(cause).cloned();
        let cause = cause.unwrap_or_else(|| hearsay(rank, Fate::Lost));
        cx.mail.note_death(rank, cause, &mut cx.scheduler);
    }
}

/// What the caller of a failed collective is given. A death's error also names the group's other dead.
#[cold]
pub fn for_caller(error: Error, group: &Group, peers: &Peers, cx: &mut Context) -> Error {
    let Some(first) = error.peer().filter(|_| error.kind() == ErrorKind::PeerLost) else {
        return error;
    };
    mourn(first, Some(&error), peers, cx);
    let is_other = |&(rank, fate): &(usize, Fate)| {
        fate == Fate::Lost && rank != first && group.index(rank).is_some()
    };
    let mut text = error.to_string();
    for (place, (rank, _)) in known_losses(peers).filter(is_other).take(NAMED).enumerate() {
        text += &format!("{} rank {rank}", if place == 0 { ". Lost too:" } else { "," });
        mourn(rank, None, peers, cx);
    }
    Error::new(error.kind(), text).with_peer(first)
}
