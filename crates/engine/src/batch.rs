//! Sequences laid out for one pass through the model.

use std::ops::Range;

use chat_data::Sequence;
use kernels::{Divergence, Span, Spans};
use models::{SoftTargets, Tokens};

use crate::Device;

/// Sequences end to end, with no padding. Those that share a prompt hold it once.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Batch {
    ids: Vec<u32>,
    spans: Vec<Span>,
    rows: Vec<u32>,
    targets: Vec<u32>,
    /// Each sequence's supervised tokens.
    predictions: Vec<usize>,
    /// The sequences' lengths together, as if nothing were shared.
    unshared_length: usize,
    /// A teacher's predictions, which stand in for the targets, and where they are.
    pub(crate) taught: Option<(SoftTargets, Device)>,
}

impl Batch {
    /// Appends a sequence.
    pub fn push(&mut self, sequence: &Sequence) {
        self.push_after(0..0, sequence);
    }

    /// Appends sequences that start alike, such as several answers to one prompt. The unsupervised
    /// tokens that they share are computed once, forward and backward.
    pub fn push_group(&mut self, sequences: &[Sequence]) {
        if let [only] = sequences {
            return self.push(only);
        }
        let prefix = self.append(shared_opening(sequences), 0..0);
        sequences.iter().for_each(|sequence| self.push_after(prefix.clone(), sequence));
    }

    /// The same, but what they share is in the loss too, as one more sequence that comes before them.
    pub fn push_prompt_and_group(&mut self, sequences: &[Sequence]) {
        let (prompt, start) = (shared_opening(sequences), self.ids.len());
        self.push(&Sequence::new(prompt.to_vec(), 0));
        self.unshared_length -= prompt.len();
        sequences.iter().for_each(|sequence| self.push_after(start..start + prompt.len(), sequence));
    }

    /// `sequences` in any order, with those that open alike, as with a system prompt, in groups. An opening
    /// of fewer than `least` tokens is not worth sharing.
    pub(crate) fn sharing_openings(sequences: &[Sequence], least: usize) -> Self {
        let mut sorted = sequences.to_vec();
        sorted.sort_by(|a, b| a.tokens().cmp(b.tokens()));
        let (mut batch, mut rest) = (Self::default(), &sorted[..]);
        while let [first, others @ ..] = rest {
            // The group that spares the most tokens. In this order an opening only gets shorter.
            let openings = others.iter().scan(first.prompt_len(), |shared, other| {
                *shared = common_opening(first, other).min(*shared);
                (*shared >= least).then_some(*shared)
            });
            let best = (1..).zip(openings).max_by_key(|(joiners, shared)| joiners * shared);
            let count = 1 + best.map_or(0, |(joiners, _)| joiners);
            batch.push_group(rest.split_off(..count).expect("the group lies in the rest"));
        }
        batch
    }

    /// The tokens in the loss.
    pub fn supervised_tokens(&self) -> usize {
        self.targets.len()
    }

    /// All tokens. As in TRL's `num_tokens`, a shared prompt counts for each of its sequences.
    pub fn tokens(&self) -> usize {
        self.unshared_length
    }

    /// Returns the rows that `ids` now have.
    fn append(&mut self, ids: &[u32], prefix: Range<usize>) -> Range<usize> {
        let rows = self.ids.len()..self.ids.len() + ids.len();
        self.ids.extend(ids);
        if !rows.is_empty() {
            self.spans.push(Span::new(rows.clone()).after(prefix));
        }
        rows
    }

    /// `prefix` already holds the sequence's first tokens.
    fn push_after(&mut self, prefix: Range<usize>, sequence: &Sequence) {
        assert!(self.taught.is_none(), "a batch cannot grow once it has a teacher's predictions");
        let own = self.append(&sequence.tokens()[prefix.len()..], prefix.clone());
        let next = sequence.tokens().iter().zip(sequence.supervised()).skip(1);
        let before = self.targets.len();
        for (row, (target, _)) in prefix.chain(own).zip(next).filter(|(_, (_, supervised))| **supervised) {
            self.rows.push(row as u32);
            self.targets.push(*target);
        }
        self.predictions.push(self.targets.len() - before);
        self.unshared_length += sequence.tokens().len();
    }

    /// The same batch, with each supervised token learnt as `target` of it. The model still reads the tokens as
    /// they are.
    pub fn with_targets(mut self, target: impl Fn(u32) -> u32) -> Self {
        self.targets.iter_mut().for_each(|next| *next = target(*next));
        self
    }

    /// Sets how a model is compared with the predictions that [`Engine::teach`](crate::Engine::teach) gave the batch.
    pub fn with_divergence(mut self, divergence: Divergence) -> Self {
        self.taught.iter_mut().for_each(|(targets, _)| targets.divergence = divergence);
        self
    }

    pub(crate) fn largest_token(&self) -> u32 {
        self.ids.iter().chain(&self.targets).copied().max().unwrap_or(0)
    }

    /// `None` if nothing is supervised.
    pub(crate) fn for_model(&self) -> Option<Tokens> {
        let tokens = || Tokens::new(self.ids.clone(), Spans::new(self.spans.clone()));
        let taught = self.taught.as_ref().map(|(targets, _)| targets.clone());
        (!self.rows.is_empty())
            .then(|| tokens().predicting(self.rows.clone(), self.targets.clone()).with_soft_targets(taught))
    }

    /// One value for each supervised token, cut up by sequence.
    pub(crate) fn by_sequence<'a>(&self, mut values: &'a [f32]) -> Vec<&'a [f32]> {
        self.predictions
            .iter()
            .map(|count| values.split_off(..*count).expect("a value for each token"))
            .collect()
    }
}

/// The tokens that both start with, as far as `other` leaves them unsupervised.
fn common_opening(first: &Sequence, other: &Sequence) -> usize {
    let same = first.tokens().iter().zip(other.tokens()).take_while(|(a, b)| a == b).count();
    same.min(other.prompt_len())
}

/// The same for all of `sequences`.
fn shared_opening(sequences: &[Sequence]) -> &[u32] {
    let Some(first) = sequences.first() else { return &[] };
    &first.tokens()[..sequences.iter().map(|other| common_opening(first, other)).min().unwrap_or(0)]
}

impl FromIterator<Sequence> for Batch {
    fn from_iter<I: IntoIterator<Item = Sequence>>(sequences: I) -> Self {
        let mut batch = Self::default();
        sequences.into_iter().for_each(|sequence| batch.push(&sequence));
        batch
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_group_holds_its_prompt_once() {
        let mut batch = Batch::from_iter([Sequence::new(vec![1, 2], 0), Sequence::new(vec![], 0)]);
        // The 7 is common too, but it is supervised.
        batch.push_group(&[
            Sequence::new(vec![5, 6, 7, 8], 2),
            Sequence::new(vec![5, 6, 7], 2),
            Sequence::new(vec![5, 6], 2),
        ]);
        assert_eq!(batch.ids, [1, 2, 5, 6, 7, 8, 7]);
        assert_eq!(
            batch.spans,
            [Span::new(0..2), Span::new(2..4), Span::new(4..6).after(2..4), Span::new(6..7).after(2..4)]
        );
        assert_eq!((&batch.rows[..], &batch.targets[..]), (&[0, 3, 4, 3][..], &[2, 7, 8, 7][..]));
        assert_eq!((&batch.predictions[..], batch.tokens()), (&[1, 0, 2, 1, 0][..], 11));
    }

    #[test]
    fn each_system_prompt_is_held_once_and_every_target_is_kept() {
        let chat =
            |opening: &[u32], own: u32| Sequence::new([opening, &[own, own + 1]].concat(), opening.len() + 1);
        let (terse, wordy) = ([1, 2, 3], [1, 4, 5, 6, 7]);
        let chats = [chat(&wordy, 10), chat(&terse, 20), chat(&[1], 30), chat(&wordy, 40), chat(&terse, 50)];
        let batch = Batch::sharing_openings(&chats, 3);
        assert_eq!(batch.ids, [1, 2, 3, 20, 21, 50, 51, 1, 4, 5, 6, 7, 10, 11, 40, 41, 1, 30, 31]);
        assert_eq!((&batch.targets[..], batch.tokens()), (&[21, 51, 11, 41, 31][..], 27));
        assert_eq!(Batch::sharing_openings(&chats, 6).ids.len(), 27);
    }
}
