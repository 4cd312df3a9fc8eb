//! What collectives and agreements have in common while they wait.

use crate::collective::Group;
use crate::engine::completions::{Completer, Completions};

/// A group's oldest open collective, or its oldest open agreement.
pub struct Wait<'a> {
    pub key: u64,
    pub agrees: bool,
    pub name: &'static str,
    pub group: &'a Group,
    /// How often the progress thread has found it open.
    pub looks: u32,
    pub completer: Option<&'a Completer>,
    /// The ranks that it waits for.
    pub awaited: Vec<usize>,
}

/// Whether a call or a task waits for what has this completer.
pub fn is_awaited(completer: Option<&Completer>, completions: &Completions) -> bool {
    matches!(completer, Some(&Completer::Request(request)) if completions.awaited(request).is_some())
}
