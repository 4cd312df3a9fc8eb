//! Keeps a destination queue from overrunning, which would lose remote events.
//!
//! A remote event needs a ticket. Senders draw numbered tickets in batches, by a fetch-add on a
//! word of the target, and the target counts in another word the events that it has consumed.
//! A ticket is good once its number is below that count plus the queue's capacity.

/// How many tickets are drawn at once.
pub const BATCH: u64 = 32;
/// A sender with fewer good tickets draws more, so that they are there before it needs them.
const LOW: u64 = 16;

/// The size of a destination queue. Idle senders' tickets cannot fill it.
pub fn capacity(ranks: usize) -> u64 {
    ranks as u64 * (BATCH + LOW) + 1024
}

/// What a sender asks of the target's words.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Question {
    /// Adds [`BATCH`] to the count of tickets.
    Draw,
    /// Reads the count of consumed events.
    Consumed,
}

/// One sender's tickets for one target. Invariant: it holds fewer than `BATCH + LOW`.
pub struct Allowance {
    pub good: u64,
    /// The end of a batch that is not good yet.
    drawn: Option<u64>,
    consumed: u64,
    capacity: u64,
    /// Whether a question is under way.
    pub asking: bool,
}

impl Allowance {
    pub fn new(ranks: usize) -> Self {
        Self { good: 0, drawn: None, consumed: 0, capacity: capacity(ranks), asking: false }
    }

    /// What to ask now, if anything.
    pub fn question(&self) -> Option<Question> {
        let question = if self.drawn.is_some() { Question::Consumed } else { Question::Draw };
        (self.good < LOW && !self.asking).then_some(question)
    }

    pub fn answer(&mut self, question: Question, word: u64) {
        self.asking = false;
        match question {
            Question::Draw => self.drawn = Some(word.saturating_add(BATCH)),
            Question::Consumed => self.consumed = word,
        }
        if self.drawn.take_if(|end| end.saturating_sub(self.consumed) <= self.capacity).is_some() {
            self.good += BATCH;
        }
    }
}
