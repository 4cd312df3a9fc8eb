//! What went wrong, between whom, and in which operation.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::units::size_label;

pub(super) type Result<T, E = Failure> = std::result::Result<T, E>;

/// One fault makes several ranks fail. The failure with the least of these is the one to report.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(super) enum Cause {
    /// The launcher's exchange failed, so the ranks cannot go on.
    Bootstrap,
    WrongData,
    /// An event that was not due, came twice, or came out of its order.
    WrongEvent,
    /// Photon reported an error.
    Error,
    /// Nothing came in time.
    Silence,
    /// A peer has stopped because of a failure.
    PeerFailed,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Failure {
    pub(super) cause: Cause,
    /// The initiator and the target.
    pub(super) ranks: Option<[usize; 2]>,
    pub(super) operation: Option<String>,
    /// Counted from the start of the transfer; negative if it is before that.
    pub(super) first_wrong_byte: Option<isize>,
    pub(super) message: String,
    /// Whether every rank knows of it.
    #[serde(skip)]
    pub(super) agreed: bool,
}

impl Failure {
    pub(super) fn new(cause: Cause, message: impl ToString) -> Self {
        let message = message.to_string();
        Self { cause, ranks: None, operation: None, first_wrong_byte: None, message, agreed: false }
    }

    /// Adds the type of number that its operation worked on.
    pub(super) fn on(self, number: &str) -> Self {
        Self {
            operation: self.operation.map(|operation| format!("{operation} ({number})")),
            ..self
        }
    }
}

impl From<photon::Error> for Failure {
    fn from(error: photon::Error) -> Self {
        Self::new(Cause::Error, error)
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some([from, to]) = self.ranks {
            write!(f, "rank {from} to rank {to}, ")?;
        }
        if let Some(operation) = &self.operation {
            write!(f, "{operation}: ")?;
        }
        f.write_str(&self.message)
    }
}

/// An operation as a failure names it.
#[derive(Clone, Copy)]
pub(super) struct Operation {
    pub(super) initiator: usize,
    pub(super) target: usize,
    pub(super) name: &'static str,
    pub(super) len: usize,
}

impl Operation {
    /// The end that is not `rank`.
    pub(super) fn other(self, rank: usize) -> usize {
        if rank == self.initiator { self.target } else { self.initiator }
    }

    /// The target's word back to the initiator.
    pub(super) fn answer(self) -> Self {
        Self { initiator: self.target, target: self.initiator, name: "notification", len: 0 }
    }

    #[cold]
    pub(super) fn failure(self, cause: Cause, message: impl ToString) -> Failure {
        let operation = match self.len {
            0 => self.name.to_owned(),
            len => format!("{} of {}", self.name, size_label(len)),
        };
        let ranks = Some([self.initiator, self.target]);
        Failure { ranks, operation: Some(operation), ..Failure::new(cause, message) }
    }

    /// Fails unless the word `found`, which is `what`, is `expected`.
    pub(super) fn compare_word(self, what: &str, found: u64, expected: u64) -> Result<()> {
        let mut bytes = found.to_ne_bytes().into_iter().zip(expected.to_ne_bytes());
        let Some(byte) = bytes.position(|(found, expected)| found != expected) else {
            return Ok(());
        };
        let message = format!("{what} is {found:#x}, not {expected:#x}: first wrong byte {byte}");
        Err(self.wrong_byte(byte as isize, message))
    }

    pub(super) fn wrong_byte(self, byte: isize, message: String) -> Failure {
        Failure { first_wrong_byte: Some(byte), ..self.failure(Cause::WrongData, message) }
    }
}
