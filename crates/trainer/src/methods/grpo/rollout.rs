//! The completions that a step learns from, and the passes that they make.

use std::ops::Range;

use chat_data::Sequence;
use engine::World;
use objectives::{Loss, Metrics, Objective, Scored, total_log_prob};
use serde::{Deserialize, Serialize};

use super::settings::{self, PolicyLoss};
use crate::methods::balance::in_order;
use crate::methods::roll_out::Sample;
use crate::methods::{Step, StepOutcome, passes};
use crate::{Batch, Finish, GrpoOptions, Result, Trainer};

/// The sampled completions that have a gradient, and all that the loss needs for them.
#[derive(Serialize, Deserialize)]
pub(super) struct Rollout {
    groups: Vec<Group>,
    /// Tokens of the completions that have none: with their prompts, and without.
    skipped_tokens: [usize; 2],
    /// Those completions.
    #[serde(default)]
    skipped: usize,
}

/// Completions of one prompt.
#[derive(Default, Serialize, Deserialize)]
struct Group {
    prompt: Vec<u32>,
    completions: Vec<Vec<u32>>,
    /// For each completion, the parts that tools wrote. Older checkpoints have none.
    #[serde(default)]
    tool_spans: Vec<Vec<Range<usize>>>,
    scored: Vec<Scored>,
}

/// Adds `sample` to the last of `groups` if that has its prompt and it does not `begin` one, or else to a new one.
fn join<'a>(groups: &'a mut Vec<Group>, sample: &Sample, begins: bool) -> &'a mut Group {
    let Sample { prompt, written, .. } = sample;
    if begins || groups.last().is_none_or(|last| last.prompt != *prompt) {
        groups.push(Group { prompt: prompt.clone(), ..Group::default() });
    }
    let group = groups.last_mut().expect("there is one by now");
    group.completions.push(written.tokens.clone());
    group.tool_spans.push(written.tool_spans.clone());
    group
}

/// The tokens of a completion that are in the loss.
fn trained_tokens(Sample { written, .. }: &Sample, options: &GrpoOptions) -> usize {
    if options.mask_truncated_completions && written.finish == Finish::Length {
        0
    } else {
        written.drawn_tokens()
    }
}

/// How much likelier each of `samples` is under the policy than under the reference, in nats.
pub(super) fn divergences(
    trainer: &Trainer,
    step: &Step<'_>,
    samples: &[Sample],
    metrics: &mut Metrics,
) -> Result<Vec<f64>> {
    let (mut groups, mut divergences, options) = (Vec::new(), Vec::new(), &step.config.objective.grpo);
    for one in samples {
        join(&mut groups, one, false);
    }
    for (batch, _) in micro_batches(&groups, step.pass_tokens, World::alone()).1 {
        let both = trainer.log_probs(&batch)?.into_iter().zip(trainer.reference_log_probs(&batch)?);
        divergences.extend(both.map(|(own, reference)| total_log_prob(&own) - total_log_prob(&reference)));
    }
    for (divergence, one) in divergences.iter_mut().zip(samples) {
        let tokens = trained_tokens(one, options) as f64;
        *divergence *= tokens.min(1.0);
        metrics.add("kl", *divergence, tokens);
    }
    Ok(divergences)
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

/// A batch, and the places of its completions: a group's index, and theirs in it.
type MicroBatch = (Batch, Vec<(usize, usize)>);

/// This process's share of `groups` in pieces that fit a pass, and the tokens of the shares before it.
fn micro_batches(groups: &[Group], pass_tokens: usize, world: &World) -> (usize, Vec<MicroBatch>) {
    let mut pieces = Vec::new();
    for (index, group) in groups.iter().enumerate() {
        let places: Vec<_> = (0..group.completions.len()).map(|own| (index, own)).collect();
        let length = |(_, own): &(usize, usize)| group.completions[*own].len();
        for places in passes(&places, pass_tokens.saturating_sub(group.prompt.len()), length) {
            pieces.push((group.prompt.len() + places.iter().map(length).sum::<usize>(), places.to_vec()));
        }
    }
    let sequence = |&(group, own): &(usize, usize)| {
        let Group { prompt, completions, tool_spans, .. } = &groups[group];
        let whole = Sequence::new([&prompt[..], &completions[own]].concat(), prompt.len());
        let spans = tool_spans.get(own).into_iter().flatten();
        spans.map(|span| prompt.len() + span.start..prompt.len() + span.end).fold(whole, Sequence::masking)
    };
    let pack = |pieces: &[(usize, Vec<(usize, usize)>)]| {
        let mut batch = Batch::default();
        pieces
            .iter()
            .for_each(|(_, places)| batch.push_group(&places.iter().map(sequence).collect::<Vec<_>>()));
        (batch, pieces.iter().flat_map(|(_, places)| places.clone()).collect())
    };
    let tokens: Vec<usize> = pieces.iter().map(|(tokens, _)| *tokens).collect();
    let owners = in_order(&tokens, world.size());
    let [start, end] = [0, 1].map(|next| owners.partition_point(|owner| *owner < world.rank() + next));
    (
        tokens[..start].iter().sum(),
        passes(&pieces[start..end], pass_tokens, |(tokens, _)| *tokens).map(pack).collect(),
    )
}

impl Rollout {
    pub fn new(trainer: &Trainer, step: &Step<'_>, samples: &[Sample], advantages: &[f64]) -> Result<Self> {
        let (config, loss) = (step.config, settings::objective(&step.config.objective)?);
        let (options, longest) = (&config.objective.grpo, config.objective.sampling.max_completion_length);
        let lengths: Vec<_> = samples.iter().map(|one| trained_tokens(one, options)).collect();
        let weights = loss.weights(&lengths, config.per_device_train_batch_size, longest);

        let needs_advantage = !loss.has_kl_term() && trainer.router_loss_weight() == 0.0;
        let (mut rollout, mut begins) =
            (Self { groups: Vec::new(), skipped_tokens: [0; 2], skipped: 0 }, true);
        for (index, one) in samples.iter().enumerate() {
            begins |= index.is_multiple_of(options.num_generations);
            if lengths[index] == 0 || advantages[index] == 0.0 && needs_advantage {
                rollout.skipped_tokens[0] += one.prompt.len() + one.written.drawn_tokens();
                rollout.skipped_tokens[1] += lengths[index];
                rollout.skipped += 1;
            } else {
                let group = join(&mut rollout.groups, one, std::mem::take(&mut begins));
                group.scored.push(Scored::new(advantages[index], weights[index]));
            }
        }
        let mut found = Vec::new();
        for (batch, places) in micro_batches(&rollout.groups, step.pass_tokens, trainer.world()).1 {
            let old = (options.num_iterations > 1).then(|| trainer.log_probs(&batch)).transpose()?;
            let reference = loss.has_kl_term().then(|| trainer.reference_log_probs(&batch)).transpose()?;
            let both =
                |sequence: usize| [&old, &reference].map(|all| all.as_ref().map(|all| all[sequence].clone()));
            found.extend(places.into_iter().zip((0..).map(both)));
        }
        // Every process keeps all of it, so that a checkpoint does.
        for ((group, own), both) in trainer.world().gather(found)?.into_iter().flatten() {
            let scored = &mut rollout.groups[group].scored[own];
            [scored.old, scored.reference] = both;
        }
        Ok(rollout)
    }

    /// Adds the policy's gradient to the step, and to `outcome` the tokens that have none.
    pub fn accumulate(
        &self,
        trainer: &mut Trainer,
        loss: PolicyLoss,
        pass_tokens: usize,
        outcome: &mut StepOutcome,
    ) -> Result<()> {
        let completions: usize = self.groups.iter().map(|group| group.completions.len()).sum();
        let world = trainer.world();
        let (tokens_before, own) = micro_batches(&self.groups, pass_tokens, world);
        trainer.engine.pass.first_token = tokens_before;
        for (batch, places) in own {
            // The shares add up to 1, so the policy's loss, which is already a mean, stays as it is.
            let share = if trainer.router_loss_weight() > 0.0 {
                places.len() as f64 / completions as f64
            } else {
                0.0
            };
            let scored: Vec<_> =
                places.iter().map(|&(group, own)| self.groups[group].scored[own].clone()).collect();
            match loss {
                PolicyLoss::Grpo(grpo, _) => {
                    trainer.forward_backward(&batch, &Share(grpo.over(&scored), share))?
                }
                PolicyLoss::Rloo(rloo, _) => {
                    trainer.forward_backward(&batch, &Share(rloo.over(&scored), share))?
                }
            }
        }
        if !world.is_main() {
            return Ok(());
        }
        outcome.skipped_tokens = self.skipped_tokens[0];
        // What has no advantage is never clipped, and still counts.
        let unclipped = match loss {
            PolicyLoss::Grpo(grpo, _) if grpo.sequence_ratios => 0,
            PolicyLoss::Grpo(..) => self.skipped_tokens[1],
            PolicyLoss::Rloo(..) => self.skipped,
        };
        for kind in ["low", "high", "region"] {
            outcome.metrics.add(&format!("clip_ratio/{kind}_mean"), 0.0, unclipped as f64);
        }
        Ok(())
    }
}
