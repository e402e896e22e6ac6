//! The sequences that the teacher is asked about: the data's, or the student's own samples.

use chat_data::{Dataset, Example, Sequence, SpecialTokens};
use serde_json::json;
use xxhash_rust::xxh3::xxh3_64;

use super::settings;
use crate::methods::StepOutcome;
use crate::{Finish, Prompt, Result, TrainConfig, Trainer};

fn hash(words: [u64; 3]) -> u64 {
    xxh3_64(words.map(u64::to_le_bytes).as_flattened())
}

/// Whether the step after `done` others trains on samples.
pub(super) fn is_on_policy(config: &TrainConfig, done: u64) -> bool {
    let draw = (hash([config.seed, done, u64::MAX]) >> 11) as f64 / (1u64 << 53) as f64;
    draw < config.objective.distill.lmbda
}

pub(super) fn has_answer(sequence: &Sequence) -> bool {
    sequence.answer_start() < sequence.tokens().len()
}

/// Says why `example` cannot serve when a share `lmbda` of the steps are on samples.
pub(super) fn check(example: &Example, lmbda: f64) -> Result<(), String> {
    if lmbda < 1.0 && !has_answer(&example.sequence) {
        return Err(
            "the row has no answer; add one, or give --lmbda 1 to train on the student's own alone".into()
        );
    }
    if lmbda > 0.0 && example.sequence.answer_start() == 0 {
        return Err(
            "the row is all in the loss, and has no prompt for the student to answer; give --lmbda 0".into(),
        );
    }
    Ok(())
}

/// Each example's prompt with the student's answer, which `outcome` hears of. `round` tells one call from another.
pub(super) fn sampled(
    trainer: &Trainer,
    config: &TrainConfig,
    (dataset, examples): (&Dataset, &[usize]),
    round: u64,
    outcome: &mut StepOutcome,
) -> Result<Vec<Sequence>> {
    let prompt = |&index: &usize| {
        let sequence = dataset.example(index).sequence;
        Prompt::new(
            sequence.tokens()[..sequence.answer_start()].to_vec(),
            hash([config.seed, round, index as u64]),
        )
    };
    let prompts: Vec<_> = examples.iter().map(prompt).collect();
    if prompts.is_empty() {
        return Ok(Vec::new());
    }
    let groups = trainer.sample(&prompts, &settings::sampling(&config.objective))?;
    let mut sequences = Vec::new();
    for (Prompt { tokens, .. }, completion) in prompts.iter().zip(groups.iter().flatten()) {
        outcome.metrics.record("completions/mean_length", completion.tokens.len() as f64);
        outcome.metrics.record("completions/clipped_ratio", f64::from(completion.finish == Finish::Length));
        outcome.completions.push(json!({
            "step": round,
            "prompt": trainer.tokenizer().decode(tokens, SpecialTokens::Keep)?,
            "completion": completion.text,
            "finish": completion.finish,
            "completion_ids": completion.tokens,
        }));
        sequences.push(Sequence::new([&tokens[..], &completion.tokens].concat(), tokens.len()));
    }
    Ok(sequences)
}
