//! Finding stop strings in text that comes in pieces.

use super::before_partial;

/// Watches a text for the first of some strings, and holds back what may be the start of one.
#[derive(Clone, Debug)]
pub struct StopStrings<'a> {
    strings: &'a [String],
    held: String,
}

impl<'a> StopStrings<'a> {
    /// At the start of a text.
    pub fn new(strings: &'a [String]) -> Self {
        Self { strings, held: String::new() }
    }

    /// Takes the next piece. Returns the text that is now known to come before any stop string, and whether one
    /// follows it. Nothing is held back after the piece that `is_last`.
    pub fn push(&mut self, piece: &str, is_last: bool) -> (String, bool) {
        self.held += piece;
        let stop = self.strings.iter().filter_map(|stop| self.held.find(stop)).min();
        let certain =
            self.strings.iter().filter(|_| !is_last).map(|stop| before_partial(&self.held, stop)).min();
        (self.held.drain(..stop.or(certain).unwrap_or(self.held.len())).collect(), stop.is_some())
    }
}
