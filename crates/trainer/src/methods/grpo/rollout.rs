//! The completions that a step learns from, and the passes that they make.

use chat_data::Sequence;
use objectives::{Grpo, Loss, Objective, Scored};
use serde::{Deserialize, Serialize};

use super::generate::Sample;
use super::settings;
use crate::methods::{Step, StepOutcome, passes};
use crate::{Batch, Finish, Result, Trainer};

/// The sampled completions that have a gradient, and all that the loss needs for them.
#[derive(Serialize, Deserialize)]
pub(super) struct Rollout {
    groups: Vec<Group>,
    /// Tokens of the completions that have none: with their prompts, and without.
    skipped_tokens: [usize; 2],
}

#[derive(Serialize, Deserialize)]
struct Group {
    prompt: Vec<u32>,
    completions: Vec<Vec<u32>>,
    scored: Vec<Scored>,
}

/// An objective whose pass counts for this share of the step, which is the weight of its routers' loss.
struct Share<O>(O, f64);

impl<O: Objective> Objective for Share<O> {
    fn loss(&self, log_probs: &[&[f32]]) -> Loss {
        let mut loss = self.0.loss(log_probs);
        loss.count = self.1;
        loss
    }
}

/// Pieces of `groups` that fit a pass, each as a batch and the places of its completions.
fn micro_batches(groups: &[Group], pass_tokens: usize) -> Vec<(Batch, Vec<(usize, usize)>)> {
    let mut pieces = Vec::new();
    for (index, group) in groups.iter().enumerate() {
        let places: Vec<_> = (0..group.completions.len()).map(|own| (index, own)).collect();
        let length = |(_, own): &(usize, usize)| group.completions[*own].len();
        for places in passes(&places, pass_tokens.saturating_sub(group.prompt.len()), length) {
            pieces.push((group.prompt.len() + places.iter().map(length).sum::<usize>(), places.to_vec()));
        }
    }
    let sequence = |&(group, own): &(usize, usize)| {
        let Group { prompt, completions, .. } = &groups[group];
        Sequence::new([&prompt[..], &completions[own]].concat(), prompt.len())
    };
    let join = |pieces: &[(usize, Vec<(usize, usize)>)]| {
        let mut batch = Batch::default();
        pieces
            .iter()
            .for_each(|(_, places)| batch.push_group(&places.iter().map(sequence).collect::<Vec<_>>()));
        (batch, pieces.iter().flat_map(|(_, places)| places.clone()).collect())
    };
    passes(&pieces, pass_tokens, |(tokens, _)| *tokens).map(join).collect()
}

impl Rollout {
    pub fn new(trainer: &Trainer, step: &Step<'_>, samples: Vec<Sample>, advantages: &[f64]) -> Result<Self> {
        let (config, (grpo, loss)) = (step.config, settings::objective(&step.config.objective)?);
        let (options, longest) = (&config.objective.grpo, config.objective.sampling.max_completion_length);
        let group_size = options.num_generations;
        let is_masked =
            |one: &Sample| options.mask_truncated_completions && one.completion.finish == Finish::Length;
        let lengths: Vec<_> =
            samples.iter().map(|one| if is_masked(one) { 0 } else { one.completion.tokens.len() }).collect();
        let weights = loss.weights(&lengths, config.per_device_train_batch_size, longest);

        let needs_advantage = grpo.beta == 0.0 && trainer.router_loss_weight() == 0.0;
        let mut rollout = Self { groups: Vec::new(), skipped_tokens: [0; 2] };
        for (index, one) in samples.into_iter().enumerate() {
            if index.is_multiple_of(group_size) {
                rollout.groups.push(Group {
                    prompt: one.prompt.clone(),
                    completions: Vec::new(),
                    scored: Vec::new(),
                });
            }
            if lengths[index] == 0 || advantages[index] == 0.0 && needs_advantage {
                rollout.skipped_tokens[0] += one.prompt.len() + one.completion.tokens.len();
                rollout.skipped_tokens[1] += lengths[index];
            } else {
                let group = &mut rollout.groups[index / group_size];
                group.completions.push(one.completion.tokens);
                group.scored.push(Scored::new(advantages[index], weights[index]));
            }
        }
        for (batch, places) in micro_batches(&rollout.groups, step.pass_tokens) {
            let old = (options.num_iterations > 1).then(|| trainer.log_probs(&batch)).transpose()?;
            let reference = (grpo.beta != 0.0).then(|| trainer.reference_log_probs(&batch)).transpose()?;
            for (sequence, (group, own)) in places.into_iter().enumerate() {
                let scored = &mut rollout.groups[group].scored[own];
                [scored.old, scored.reference] =
                    [&old, &reference].map(|all| all.as_ref().map(|all| all[sequence].clone()));
            }
        }
        Ok(rollout)
    }

    /// Adds the policy's gradient to the step, and to `outcome` the tokens that have none.
    pub fn accumulate(
        &self,
        trainer: &mut Trainer,
        grpo: Grpo,
        pass_tokens: usize,
        outcome: &mut StepOutcome,
    ) -> Result<()> {
        let completions: usize = self.groups.iter().map(|group| group.completions.len()).sum();
        for (batch, places) in micro_batches(&self.groups, pass_tokens) {
            // The shares add up to 1, so the policy's loss, which is already a mean, stays as it is.
            let share = if trainer.router_loss_weight() > 0.0 {
                places.len() as f64 / completions as f64
            } else {
                0.0
            };
            let scored: Vec<_> =
                places.iter().map(|&(group, own)| self.groups[group].scored[own].clone()).collect();
            trainer.forward_backward(&batch, &Share(grpo.over(&scored), share))?;
        }
        outcome.skipped_tokens = self.skipped_tokens[0];
        if !grpo.sequence_ratios {
            // Tokens with no advantage are never clipped, and still count.
            for kind in ["low", "high", "region"] {
                outcome.metrics.add(&format!("clip_ratio/{kind}_mean"), 0.0, self.skipped_tokens[1] as f64);
            }
        }
        Ok(())
    }
}
