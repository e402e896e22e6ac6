//! The cache of the layers that have a sliding window, in which a long sequence takes only so many rows.

use std::ops::Range;

use kernels::{Span, Spans};

use crate::ModelConfig;
use crate::description::AttentionConfig;

/// A sequence fills its rows from the first. After each [`STRIDE`](Self::STRIDE) of tokens, those that can still be
/// seen move back to the start.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Window(usize);

/// Rows, and the first of those that they go to.
pub(crate) type Move = (Range<usize>, usize);

impl Window {
    /// No pass may take a sequence's own tokens across a multiple of this.
    pub const STRIDE: usize = 2048;

    /// The rows that a prompt or a completion needs, if it has up to `tokens`.
    pub fn rows(self, tokens: usize) -> usize {
        tokens.min(self.0 + Self::STRIDE)
    }

    /// Those of a sequence's `tokens` that are no longer held.
    fn dropped(self, tokens: usize) -> usize {
        (tokens.saturating_sub(1) / Self::STRIDE * Self::STRIDE).saturating_sub(self.0)
    }

    /// `spans` as they lie here, and the moves that must come first. `starts` has the first row of each one's prefix,
    /// and of its own keys.
    pub(crate) fn place(self, spans: &Spans, starts: &[[usize; 2]]) -> (Spans, Vec<Move>) {
        let mut moves = Vec::new();
        let place = |(span, &[prefix, own]): (&Span, &[usize; 2])| {
            let past = span.keys.len() - span.queries.len();
            let [before, dropped] = [past, span.keys.len()].map(|tokens| self.dropped(tokens));
            assert_eq!(dropped, self.dropped(past + 1), "a pass takes a sequence across a stride");
            moves.extend((dropped > before).then(|| (own + dropped - before..own + past - before, own)));
            let seen = if dropped > 0 { 0 } else { span.prefix.len() - self.dropped(span.prefix.len()) };
            let prefix = if seen == 0 { 0..0 } else { prefix..prefix + seen };
            Span::cached(span.queries.clone(), own..own + span.keys.len() - dropped).after(prefix)
        };
        (Spans::new(spans.as_slice().iter().zip(starts).map(place).collect()), moves)
    }
}

impl ModelConfig {
    /// The widest window of its layers, if any has one.
    pub fn window(&self) -> Option<Window> {
        self.windowed().filter_map(|own| own.heads.window).max().map(Window)
    }

    pub(crate) fn windowed(&self) -> impl Iterator<Item = &AttentionConfig> {
        self.decoder
            .iter()
            .filter_map(|layer| layer.mixer.attention())
            .filter(|own| own.heads.window.is_some())
    }
}
