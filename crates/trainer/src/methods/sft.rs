//! Supervised fine-tuning.

use chat_data::{Dataset, Task};
use objectives::{CrossEntropy, total_log_prob};

use super::{HeldOut, Step, StepOutcome, TrainingMethod, Workload, passes};
use crate::{Batch, Evaluation, Events, Predictions, Result, TrainConfig, Trainer};

#[derive(Default)]
pub(super) struct Sft {
    /// The passes of a step that is still to come, by the steps before it.
    ready: Option<(u64, Vec<Batch>)>,
}

fn micro_batches(trainer: &Trainer, dataset: &Dataset, examples: &[usize], pass_tokens: usize) -> Vec<Batch> {
    let sequences: Vec<_> = examples.iter().map(|index| dataset.example(*index).sequence).collect();
    let passes = passes(&sequences, pass_tokens, |sequence| sequence.tokens().len());
    passes.map(|pass| trainer.batch_in_any_order(pass)).collect()
}

fn step_batches(trainer: &Trainer, step: &Step<'_>) -> Vec<Batch> {
    let own = |examples: &&[usize]| micro_batches(trainer, step.dataset, examples, step.pass_tokens);
    step.batches.iter().flat_map(own).collect()
}

impl TrainingMethod for Sft {
    fn name(&self) -> &str {
        "sft"
    }

    fn description(&self) -> &str {
        "supervised fine-tuning"
    }

    fn task(&self) -> Task {
        Task::Supervised
    }

    fn learning_rate(&self) -> f64 {
        2e-4
    }

    fn workload(&self, config: &TrainConfig) -> Workload {
        Workload { uses_reference: false, splits_batches: true, ..Workload::new(config) }
    }

    fn uses_option(&self, option: &str) -> bool {
        option == "neftune-noise-alpha"
    }

    fn begin(&mut self, _: &mut Trainer, _: &TrainConfig, _: Events<'_>) -> Result<()> {
        self.ready = None;
        Ok(())
    }

    fn look_ahead(&mut self, trainer: &Trainer, step: &Step<'_>) {
        self.ready = Some((step.done, step_batches(trainer, step)));
    }

    fn accumulate(&mut self, trainer: &mut Trainer, step: &Step<'_>, _: Events<'_>) -> Result<StepOutcome> {
        let ready = self.ready.take().filter(|(done, _)| *done == step.done);
        for batch in ready.map_or_else(|| step_batches(trainer, step), |(_, batches)| batches) {
            trainer.forward_backward(&batch, &CrossEntropy)?;
        }
        Ok(StepOutcome::default())
    }

    fn evaluate(
        &mut self,
        trainer: &Trainer,
        held_out: HeldOut<'_>,
        events: Events<'_>,
    ) -> Result<Evaluation> {
        let passes = held_out.map_batches(trainer, events, |examples| {
            let measure = |batch: Batch| {
                let Predictions { log_probs, best_log_probs, .. } = trainer.predict(&batch)?;
                let hits = log_probs.iter().zip(best_log_probs).filter(|(own, best)| *own >= best).count();
                Ok((total_log_prob(&log_probs), batch.supervised_tokens(), hits))
            };
            let batches = micro_batches(trainer, held_out.dataset, examples, held_out.pass_tokens);
            batches.into_iter().map(measure).collect::<Result<Vec<_>>>()
        })?;
        let (sum, tokens, hits) = passes
            .concat()
            .into_iter()
            .fold((0.0, 0, 0), |all, own| (all.0 - own.0, all.1 + own.1, all.2 + own.2));
        let loss = sum / tokens as f64;
        let metrics = self.metric_names().into_iter().zip([loss.exp(), hits as f64 / tokens as f64]);
        Ok(Evaluation::new(loss, tokens, held_out.dataset, metrics.collect()))
    }

    fn metric_names(&self) -> Vec<String> {
        vec!["perplexity".into(), "mean_token_accuracy".into()]
    }
}
