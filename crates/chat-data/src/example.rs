//! What a dataset hands out.

use std::ops::Range;

use serde_json::{Map, Value};

use crate::{Origin, PromptRow};

/// Tokens, and which of them the model learns to produce.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Sequence {
    pub(crate) tokens: Vec<u32>,
    pub(crate) supervised: Vec<bool>,
}

impl Sequence {
    /// A sequence whose tokens are supervised from `prompt_len` on.
    pub fn new(tokens: Vec<u32>, prompt_len: usize) -> Self {
        let supervised = (0..tokens.len()).map(|position| position >= prompt_len).collect();
        Self { tokens, supervised }
    }

    /// The same, with the tokens at `positions` left out of the loss.
    pub fn masking(mut self, positions: Range<usize>) -> Self {
        self.supervised.iter_mut().take(positions.end).skip(positions.start).for_each(|flag| *flag = false);
        self
    }

    /// The token ids.
    pub fn tokens(&self) -> &[u32] {
        &self.tokens
    }

    /// Whether each token is supervised. Nothing predicts the first, so its flag has no effect.
    pub fn supervised(&self) -> &[bool] {
        &self.supervised
    }

    /// The number of tokens before the first supervised one.
    pub fn prompt_len(&self) -> usize {
        self.supervised.iter().take_while(|supervised| !**supervised).count()
    }

    /// The labels as transformers takes them: each token's id, or -100 where it is masked.
    pub fn labels(&self) -> impl Iterator<Item = i64> {
        self.tokens
            .iter()
            .zip(&self.supervised)
            .map(|(&id, &supervised)| if supervised { id.into() } else { -100 })
    }

    /// Where the last stretch of supervised tokens starts; the length if there is none.
    pub fn answer_start(&self) -> usize {
        let Some(last) = self.supervised.iter().rposition(|supervised| *supervised) else {
            return self.len();
        };
        self.supervised[..last].iter().rposition(|supervised| !supervised).map_or(0, |masked| masked + 1)
    }

    /// The number of tokens in the loss.
    pub(crate) fn targets(&self) -> usize {
        self.supervised.iter().skip(1).filter(|supervised| **supervised).count()
    }

    pub(crate) fn len(&self) -> usize {
        self.tokens.len()
    }

    /// At most `count` tokens, from `start` on.
    pub(crate) fn window(&self, start: usize, count: usize) -> Self {
        let kept = start..self.len().min(start.saturating_add(count));
        Self { tokens: self.tokens[kept.clone()].to_vec(), supervised: self.supervised[kept].to_vec() }
    }
}

/// One thing to learn from. A row gives several if it is split into turns or chunks.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Example {
    /// The sequence to imitate, a pair's prompt and chosen answer, or a bare prompt.
    pub sequence: Sequence,
    /// A pair's prompt and rejected answer. Both sides have the same [`Sequence::prompt_len`].
    pub rejected: Option<Sequence>,
    /// The other columns of a bare prompt's row, for the rewards; or a labelled answer's [`label`](Self::label).
    pub columns: Map<String, Value>,
    /// What a bare prompt's tokens were made from.
    pub prompt: PromptRow,
    /// The row that it came from.
    pub origin: Origin,
}

/// The column in which a labelled answer has its label.
pub(crate) const LABEL: &str = "label";

impl Example {
    /// Whether the answer is desirable, in an example of [`Task::Labelled`](crate::Task::Labelled).
    pub fn label(&self) -> Option<bool> {
        self.columns.get(LABEL)?.as_bool()
    }
}
