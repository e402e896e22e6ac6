//! Sampling groups of completions, and rewarding them.

use chat_data::{Dataset, SpecialTokens};
use objectives::rewards::Attempt;
use xxhash_rust::xxh3::xxh3_64;

use super::settings;
use crate::methods::rewards::{Rewarded, Rewards};
use crate::{Completion, Prompt, Result, TrainConfig, Trainer};

/// A completion and its rewards.
pub(super) struct Sample {
    pub prompt: Vec<u32>,
    pub prompt_text: String,
    pub completion: Completion,
    pub reward: Rewarded,
}

/// A group for each example, one after another. `round` tells one rollout from another.
pub(super) fn generate(
    trainer: &Trainer,
    rewards: &mut Rewards<'_>,
    config: &TrainConfig,
    (dataset, examples): (&Dataset, &[usize]),
    round: u64,
) -> Result<Vec<Sample>> {
    let (sampling, group) = (settings::sampling(&config.objective), config.objective.grpo.num_generations);
    let rows: Vec<_> = examples.iter().map(|index| dataset.example(*index)).collect();
    let (mut prompts, mut texts) = (Vec::new(), Vec::new());
    for (row, index) in rows.iter().zip(examples) {
        let seed = xxh3_64([config.seed, round, *index as u64].map(u64::to_le_bytes).as_flattened());
        prompts.push(Prompt::new(row.sequence.tokens().to_vec(), seed).with_count(group));
        texts.push(trainer.tokenizer().decode(row.sequence.tokens(), SpecialTokens::Keep)?);
    }
    rewards.require_commands_alive()?;
    let groups = trainer.sample(&prompts, &sampling)?;
    let all = || {
        groups
            .iter()
            .enumerate()
            .flat_map(|(row, group)| group.iter().map(move |completion| (row, completion)))
    };
    let attempts = all().map(|(row, completion)| {
        let mut attempt = Attempt::new(&texts[row], &completion.text, &rows[row].columns);
        attempt.length_share = completion.tokens.len() as f64 / sampling.max_completion_length as f64;
        attempt
    });
    let rewarded = rewards.score(&attempts.collect::<Vec<_>>())?;
    let sample = |((row, completion), reward): ((usize, &Completion), _)| Sample {
        prompt: prompts[row].tokens.clone(),
        prompt_text: texts[row].clone(),
        completion: completion.clone(),
        reward,
    };
    Ok(all().zip(rewarded).map(sample).collect())
}
