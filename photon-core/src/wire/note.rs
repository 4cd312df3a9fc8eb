//! What members tell each other beside the messages of their collectives. A note is words and then perhaps
//! a text, in as many [records](super::collective::Load::Note) as that takes.

use super::collective::{code_of, error_of};
use crate::collective::consensus::{Fate, Losses, Step, Verdict, Vote};
use crate::{Error, MAX_RANKS};

/// No note has more bytes.
pub const LONGEST: usize = 8 * (8 + MAX_RANKS);

/// Each is about the group that its record names.
#[derive(Clone)]
pub enum Note {
    /// The sender has long waited for the receiver: in an agreement, or else in a collective. With an `origin`,
    /// that rank waits for the sender in turn, by way of any others. One that `is_indirect` is to a member
    /// for which the sender waits only through others, so that the receiver may have done its part long ago.
    Inquiry { agrees: bool, origin: Option<usize>, is_indirect: bool },
    /// The ranks of the job that the sender knows to have gone.
    Gone(Losses),
    /// No collective that the receiver has yet to enter can end well. If it is in none, it revokes the group.
    Doom(Error),
    /// The sender's agreement is part of a deadlock, or the receiver's.
    Deadlock(Error),
    /// A step of the group's agreement of that number.
    Vote(u64, Vote),
}

fn words_of(losses: &Losses) -> impl Iterator<Item = u64> {
    losses.iter().map(|(&rank, &fate)| (rank as u64) << 1 | u64::from(fate == Fate::Left))
}

fn losses_of(words: &[u64]) -> Losses {
    let fate = |word: u64| if word & 1 == 1 { Fate::Left } else { Fate::Lost };
    words.iter().map(|&word| ((word >> 1) as usize, fate(word))).collect()
}

impl Note {
    pub fn encode(&self) -> Vec<u8> {
        let rank = |rank: Option<usize>| rank.map_or(u64::MAX, |rank| rank as u64);
        let of_error = |tag, error: &Error| {
            (vec![tag, code_of(error).into(), rank(error.peer())], error.to_string())
        };
        let (words, text) = match self {
            &Self::Inquiry { agrees, origin, is_indirect } => {
                (vec![0, agrees.into(), rank(origin), is_indirect.into()], String::new())
            }
            Self::Gone(losses) => {
                ([1].into_iter().chain(words_of(losses)).collect(), String::new())
            }
            Self::Doom(error) => of_error(2, error),
            Self::Deadlock(error) => of_error(3, error),
            Self::Vote(turn, Vote { step, verdict }) => {
                let (tag, ballot) = match *step {
                    Step::Down(ballot) => (4, ballot),
                    Step::Up(ballot) => (5, ballot),
                    Step::Commit => (6, 0),
                };
                let head = [tag, *turn, ballot as u64, verdict.value, verdict.calls];
                (head.into_iter().chain(words_of(&verdict.gone)).collect(), String::new())
            }
        };
        [bytemuck::cast_slice::<u64, u8>(&words), text.as_bytes()].concat()
    }

    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let words: Vec<u64> = bytes.chunks_exact(8).map(bytemuck::pod_read_unaligned).collect();
        let rank = |word: u64| (word < MAX_RANKS as u64).then_some(word as usize);
        let error = |code: u64, peer| {
            rank(peer).into_iter().fold(error_of(code as u32, &bytes[24..]), Error::with_peer)
        };
        Some(match words[..] {
            [0, agrees, origin, way] => {
                Self::Inquiry { agrees: agrees != 0, origin: rank(origin), is_indirect: way != 0 }
            }
            [1, ref losses @ ..] => Self::Gone(losses_of(losses)),
            [2, code, peer, ..] => Self::Doom(error(code, peer)),
            [3, code, peer, ..] => Self::Deadlock(error(code, peer)),
            [tag @ 4..=6, turn, ballot, value, calls, ref losses @ ..] => {
                let steps = [Step::Down(ballot as usize), Step::Up(ballot as usize), Step::Commit];
                let verdict = Verdict { value, calls, gone: losses_of(losses) };
                Self::Vote(turn, Vote { step: steps[tag as usize - 4], verdict })
            }
            _ => return None,
        })
    }
}
