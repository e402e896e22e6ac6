//! Group relative policy optimisation.

use chat_data::{Dataset, Sequence, SpecialTokens};
use objectives::rewards::Attempt;
use objectives::{Grpo, GrpoLoss, Loss, Metrics, Objective, Scored, advantages, mean_and_deviation};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::judge::{Judge, OwnRewards, Verdict};
use super::{HeldOut, Learner, Step, Work, for_each_batch, passes};
use crate::event::Events;
use crate::{
    Batch, Completion, Evaluation, Event, Finish, GrpoOptions, MethodOptions, Prompt, Result, Sampling,
    Trainer,
};

/// The rollouts over which a symptom must hold before the user hears of it.
const SYMPTOM_ROLLOUTS: u64 = 3;
const CUT_OFF: &str = "completions/clipped_ratio";
const NO_SIGNAL: &str = "frac_reward_zero_std";
const SYMPTOMS: [(&str, &str); 2] = [
    (CUT_OFF, "most completions are cut off; raise --max-completion-length, or ask for shorter answers"),
    (
        NO_SIGNAL,
        "in most groups all rewards are equal, so they teach nothing; try other prompts, a finer reward or more generations",
    ),
];

pub(super) struct GrpoLearner<'a> {
    grpo: Grpo,
    loss: GrpoLoss,
    options: GrpoOptions,
    sampling: Sampling,
    judge: Judge<'a>,
    seed: u64,
    batch_size: usize,
    /// Kept only while more updates are to come from it.
    rollout: Option<Rollout>,
    /// For each symptom, the rollouts in a row that had it, until it is reported.
    symptom_runs: [Option<u64>; 2],
}

/// The sampled completions that have a gradient, and all that the loss needs for them.
#[derive(Serialize, Deserialize)]
struct Rollout {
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

/// A completion and its scores.
struct Judged {
    prompt: Vec<u32>,
    prompt_text: String,
    completion: Completion,
    verdict: Verdict,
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

impl<'a> GrpoLearner<'a> {
    pub fn new(options: &MethodOptions, own: OwnRewards<'a>, seed: u64, batch_size: usize) -> Result<Self> {
        let ((grpo, loss), sampling) = (options.grpo_objective()?, options.grpo_sampling());
        let (judge, options) = (Judge::new(&options.grpo, own)?, options.grpo.clone());
        Ok(Self {
            grpo,
            loss,
            options,
            sampling,
            judge,
            seed,
            batch_size,
            rollout: None,
            symptom_runs: [Some(0); 2],
        })
    }

    /// Samples a group for each example, and scores it. `round` tells one rollout from another.
    fn play(
        &mut self,
        trainer: &Trainer,
        dataset: &Dataset,
        examples: &[usize],
        round: u64,
    ) -> Result<Vec<Judged>> {
        let rows: Vec<_> = examples.iter().map(|index| dataset.example(*index)).collect();
        let (mut prompts, mut texts) = (Vec::new(), Vec::new());
        for (row, index) in rows.iter().zip(examples) {
            let seed = xxhash_rust::xxh3::xxh3_64(
                [self.seed, round, *index as u64].map(u64::to_le_bytes).as_flattened(),
            );
            prompts.push(
                Prompt::new(row.sequence.tokens().to_vec(), seed).with_count(self.options.num_generations),
            );
            texts.push(trainer.tokenizer().decode(row.sequence.tokens(), SpecialTokens::Keep)?);
        }
        self.judge.require_commands_alive()?;
        let groups = trainer.sample(&prompts, &self.sampling)?;
        let all = || {
            groups
                .iter()
                .enumerate()
                .flat_map(|(row, group)| group.iter().map(move |completion| (row, completion)))
        };
        let attempts = all().map(|(row, completion)| {
            let mut attempt = Attempt::new(&texts[row], &completion.text, &rows[row].columns);
            attempt.length_share =
                completion.tokens.len() as f64 / self.sampling.max_completion_length as f64;
            attempt
        });
        let verdicts = self.judge.score(&attempts.collect::<Vec<_>>())?;
        let judged = |((row, completion), verdict): ((usize, &Completion), _)| Judged {
            prompt: prompts[row].tokens.clone(),
            prompt_text: texts[row].clone(),
            completion: completion.clone(),
            verdict,
        };
        Ok(all().zip(verdicts).map(judged).collect())
    }

    /// TRL's metrics of a rollout.
    fn metrics(&self, judged: &[Judged]) -> Metrics {
        let mut metrics = Metrics::default();
        let mut spread = |[mean_name, deviation_name]: [String; 2], score: &dyn Fn(&Verdict) -> f64| {
            let (mean, deviation) =
                mean_and_deviation(&judged.iter().map(|one| score(&one.verdict)).collect::<Vec<_>>());
            metrics.record(&mean_name, mean);
            metrics.record(&deviation_name, deviation);
        };
        spread(["reward".into(), "reward_std".into()], &|verdict| verdict.total);
        for (index, name) in self.judge.names.iter().enumerate() {
            spread(["mean", "std"].map(|kind| format!("rewards/{name}/{kind}")), &|verdict| {
                verdict.each[index]
            });
        }
        for Judged { completion, .. } in judged {
            metrics.record("completions/mean_length", completion.tokens.len() as f64);
            metrics.record(CUT_OFF, f64::from(completion.finish == Finish::Length));
        }
        for group in judged.chunks(self.options.num_generations) {
            metrics.record(
                NO_SIGNAL,
                f64::from(group.iter().all(|one| one.verdict.total == group[0].verdict.total)),
            );
        }
        metrics
    }

    fn report_symptoms(&mut self, metrics: &Metrics, events: Events<'_>) {
        let means = metrics.means();
        for ((name, advice), run) in SYMPTOMS.into_iter().zip(&mut self.symptom_runs) {
            *run = run.map(|rollouts| if means[name] > 0.5 { rollouts + 1 } else { 0 });
            if run.take_if(|rollouts| *rollouts == SYMPTOM_ROLLOUTS).is_some() {
                events(Event::Warning(advice.into()));
            }
        }
    }

    fn roll_out(
        &mut self,
        trainer: &Trainer,
        step: &Step<'_>,
        work: &mut Work,
        events: Events<'_>,
    ) -> Result<Rollout> {
        let judged = self.play(trainer, step.dataset, &step.batches.concat(), step.done + 1)?;
        work.metrics = self.metrics(&judged);
        self.report_symptoms(&work.metrics, events);

        let group_size = self.options.num_generations;
        let rewards: Vec<f64> = judged.iter().map(|one| one.verdict.total).collect();
        let advantages = advantages(&rewards, group_size, self.options.reward_scale());
        let is_masked =
            |one: &Judged| self.options.mask_truncated_completions && one.completion.finish == Finish::Length;
        let lengths: Vec<_> =
            judged.iter().map(|one| if is_masked(one) { 0 } else { one.completion.tokens.len() }).collect();
        let weights = self.loss.weights(&lengths, self.batch_size, self.sampling.max_completion_length);

        let needs_advantage = self.grpo.beta == 0.0 && trainer.router_loss_weight == 0.0;
        let mut rollout = Rollout { groups: Vec::new(), skipped_tokens: [0; 2] };
        for (index, one) in judged.into_iter().enumerate() {
            work.completions.push(self.describe(&one, step.done + 1, advantages[index]));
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
            let old = (self.options.num_iterations > 1).then(|| trainer.log_probs(&batch)).transpose()?;
            let reference =
                (self.grpo.beta != 0.0).then(|| trainer.reference_log_probs(&batch)).transpose()?;
            for (sequence, (group, own)) in places.into_iter().enumerate() {
                let scored = &mut rollout.groups[group].scored[own];
                [scored.old, scored.reference] =
                    [&old, &reference].map(|all| all.as_ref().map(|all| all[sequence].clone()));
            }
        }
        Ok(rollout)
    }

    fn describe(&self, one: &Judged, step: u64, advantage: f64) -> Value {
        let each: Map<_, _> =
            self.judge.names.iter().cloned().zip(one.verdict.each.iter().map(|score| json!(score))).collect();
        json!({
            "step": step,
            "prompt": one.prompt_text,
            "completion": one.completion.text,
            "reward": one.verdict.total,
            "rewards": each,
            "advantage": advantage,
            "finish": one.completion.finish,
            "completion_ids": one.completion.tokens,
        })
    }
}

impl Learner for GrpoLearner<'_> {
    fn check(
        &self,
        dataset: &Dataset,
        prompt_text: &dyn Fn(&[u32]) -> Result<String>,
        events: Events<'_>,
    ) -> Result<()> {
        self.judge.check(dataset, prompt_text, events)
    }

    fn usable(&self, dataset: &Dataset, events: Events<'_>) -> Result<Dataset> {
        self.judge.scorable(dataset, events)
    }

    fn begin(&mut self, trainer: &mut Trainer, _: Events<'_>) -> Result<()> {
        self.rollout = None;
        trainer.set_temperature(self.sampling.temperature.unwrap_or(1.0))
    }

    fn accumulate(&mut self, trainer: &mut Trainer, step: &Step<'_>, events: Events<'_>) -> Result<Work> {
        let mut work = Work::default();
        let rollout = match self.rollout.take() {
            Some(rollout) => rollout,
            None => self.roll_out(trainer, step, &mut work, events)?,
        };
        let completions: usize = rollout.groups.iter().map(|group| group.completions.len()).sum();
        for (batch, places) in micro_batches(&rollout.groups, step.pass_tokens) {
            // The shares add up to 1, so the policy's loss, which is already a mean, stays as it is.
            let share =
                if trainer.router_loss_weight > 0.0 { places.len() as f64 / completions as f64 } else { 0.0 };
            let scored: Vec<_> =
                places.iter().map(|&(group, own)| rollout.groups[group].scored[own].clone()).collect();
            trainer.forward_backward(&batch, &Share(self.grpo.over(&scored), share))?;
        }
        work.skipped_tokens = rollout.skipped_tokens[0];
        if !self.grpo.sequence_ratios {
            // Tokens with no advantage are never clipped, and still count.
            for kind in ["low", "high", "region"] {
                work.metrics.add(&format!("clip_ratio/{kind}_mean"), 0.0, rollout.skipped_tokens[1] as f64);
            }
        }
        self.rollout =
            (!(step.done + 1).is_multiple_of(self.options.num_iterations as u64)).then_some(rollout);
        Ok(work)
    }

    fn evaluate(
        &mut self,
        trainer: &Trainer,
        held_out: HeldOut<'_>,
        events: Events<'_>,
    ) -> Result<Evaluation> {
        let mut judged = Vec::new();
        for_each_batch(held_out, events, |examples| {
            judged.extend(self.play(trainer, held_out.dataset, examples, 0)?);
            Ok(())
        })?;
        let (metrics, tokens) =
            (self.metrics(&judged).means(), judged.iter().map(|one| one.completion.tokens.len()).sum());
        // GRPO's own loss is about 0 whatever the policy. This is the thing that it lowers.
        Ok(Evaluation::new(0.0 - metrics["reward"], tokens, held_out.dataset, metrics))
    }

    fn metric_names(&self) -> Vec<String> {
        let each = self.judge.names.iter().map(|name| format!("rewards/{name}/mean"));
        ["reward", "completions/mean_length", CUT_OFF].map(String::from).into_iter().chain(each).collect()
    }

    fn state(&self) -> Value {
        json!(self.rollout)
    }

    fn restore(&mut self, state: Value) -> serde_json::Result<()> {
        self.rollout = serde_json::from_value(state)?;
        Ok(())
    }
}
