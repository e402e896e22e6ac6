//! A batch of labelled answers, and the passes with no gradient that KTO's loss needs first.

use std::collections::HashMap;
use std::ops::Range;

use chat_data::{Dataset, Sequence};
use objectives::{Labelled, total_log_prob};

use crate::methods::passes;
use crate::{Batch, Result, Trainer};

/// The totals of each of an answer's sequences under the reference, by the examples that they come from.
pub(super) type Known = HashMap<[usize; 2], Vec<f64>>;

pub(super) struct Answer {
    /// Its example, and the one that lent it the mismatched answer.
    examples: [usize; 2],
    is_desirable: bool,
    /// Its own, and then its prompt with that other answer, if the loss estimates a KL divergence.
    sequences: Vec<Sequence>,
}

fn prompt(sequence: &Sequence) -> &[u32] {
    &sequence.tokens()[..sequence.prompt_len()]
}

/// The place of the answer that the prompt at `place` is mismatched with. As in TRL it is the one before, but the
/// other side of a pair answers the same prompt, and is passed over.
fn partner(sequences: &[&Sequence], place: usize) -> usize {
    let count = sequences.len();
    let mut earlier = (1..count).map(|back| (place + count - back) % count);
    earlier
        .find(|other| prompt(sequences[*other]) != prompt(sequences[place]))
        .unwrap_or((place + count - 1) % count)
}

impl Answer {
    /// One batch. With a `limit` on their length, it has mismatched answers too.
    pub fn all(dataset: &Dataset, indices: &[usize], limit: Option<usize>) -> Vec<Self> {
        let examples: Vec<_> = indices.iter().map(|index| dataset.example(*index)).collect();
        let own: Vec<_> = examples.iter().map(|example| &example.sequence).collect();
        let answer = |place: usize| {
            let other = if limit.is_some() { partner(&own, place) } else { place };
            let mismatched = limit.map(|limit| {
                let mut tokens =
                    [prompt(own[place]), &own[other].tokens()[own[other].prompt_len()..]].concat();
                tokens.truncate(limit);
                Sequence::new(tokens, own[place].prompt_len())
            });
            Self {
                examples: [indices[place], indices[other]],
                is_desirable: examples[place].label() == Some(true),
                sequences: [own[place].clone()].into_iter().chain(mismatched).collect(),
            }
        };
        (0..own.len()).map(answer).collect()
    }
}

/// The total log-probability of each sequence of `groups`, each of which shares its prompt.
fn totals(
    groups: &[&[Sequence]],
    pass_tokens: usize,
    log_probs: impl Fn(&Batch) -> Result<Vec<Vec<f32>>>,
) -> Result<Vec<f64>> {
    let rows = |group: &&[Sequence]| {
        let answers: usize =
            group.iter().map(|sequence| sequence.tokens().len() - sequence.prompt_len()).sum();
        group[0].prompt_len() + answers
    };
    let mut totals = Vec::new();
    for pass in passes(groups, pass_tokens, rows) {
        let mut batch = Batch::default();
        pass.iter().for_each(|group| batch.push_group(group));
        totals.extend(log_probs(&batch)?.iter().map(|sequence| total_log_prob(sequence)));
    }
    Ok(totals)
}

/// The batch's labels and reference, and its estimate of the KL divergence. Without `known`, the policy still
/// equals its reference, and no pass is needed.
pub(super) fn compare(
    trainer: &Trainer,
    answers: &[Answer],
    known: Option<&mut Known>,
    pass_tokens: usize,
) -> Result<(Vec<Labelled>, f64)> {
    let labelled = |answer: &Answer, reference| Labelled { is_desirable: answer.is_desirable, reference };
    let Some(known) = known else {
        return Ok((answers.iter().map(|answer| labelled(answer, None)).collect(), 0.0));
    };
    let new: Vec<_> = answers.iter().filter(|answer| !known.contains_key(&answer.examples)).collect();
    let groups: Vec<_> = new.iter().map(|answer| &answer.sequences[..]).collect();
    let mut found = totals(&groups, pass_tokens, |batch| trainer.reference_log_probs(batch))?.into_iter();
    for answer in new {
        known.insert(answer.examples, found.by_ref().take(answer.sequences.len()).collect());
    }

    let mismatched: Vec<_> = answers.iter().filter_map(|answer| answer.sequences.get(1..2)).collect();
    let live = totals(&mismatched, pass_tokens, |batch| trainer.log_probs(batch))?;
    let ratios: f64 = live.iter().zip(answers).map(|(live, answer)| live - known[&answer.examples][1]).sum();
    let labels = answers.iter().map(|answer| labelled(answer, Some(known[&answer.examples][0])));
    Ok((labels.collect(), ratios / answers.len() as f64))
}

/// The answers' own sequences in passes, each with their places.
pub(super) fn micro_batches(answers: &[Answer], pass_tokens: usize) -> Vec<(Batch, Range<usize>)> {
    let (own, mut end) = (Vec::from_iter(answers.iter().map(|answer| answer.sequences[0].clone())), 0);
    let join = |pass: &[Sequence]| {
        let mut batch = Batch::default();
        pass.chunk_by(|a, b| prompt(a) == prompt(b)).for_each(|group| batch.push_group(group));
        end += pass.len();
        (batch, end - pass.len()..end)
    };
    passes(&own, pass_tokens, |sequence| sequence.tokens().len()).map(join).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_prompt_is_mismatched_with_the_nearest_answer_to_another_prompt() {
        let partners = |prompts: &[u32]| {
            let all: Vec<_> = prompts.iter().map(|prompt| Sequence::new(vec![*prompt, 9], 1)).collect();
            (0..all.len()).map(|place| partner(&Vec::from_iter(&all), place)).collect::<Vec<_>>()
        };
        assert_eq!(partners(&[1, 2, 3]), [2, 0, 1]);
        assert_eq!(partners(&[1, 1, 2, 2]), [3, 3, 1, 1]);
        assert_eq!(partners(&[1, 1]), [1, 0]);
        assert_eq!(partners(&[1]), [0]);
    }
}
