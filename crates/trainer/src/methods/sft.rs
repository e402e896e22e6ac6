//! Supervised fine-tuning.

use chat_data::Dataset;
use objectives::CrossEntropy;

use super::{HeldOut, Learner, Step, Work, for_each_batch, passes};
use crate::device::Device;
use crate::engine::Policy;
use crate::event::Events;
use crate::{Batch, Evaluation, Result, Trainer};

/// The shortest opening that examples share, on a CPU and on a GPU, where attention's tiles are wider.
const LEAST_SHARED_TOKENS: [usize; 2] = [8, 64];

#[derive(Default)]
pub(super) struct SftLearner {
    /// The passes of a step that is still to come, by the steps before it.
    ready: Option<(u64, Vec<Batch>)>,
}

fn micro_batches(trainer: &Trainer, dataset: &Dataset, examples: &[usize], pass_tokens: usize) -> Vec<Batch> {
    // Each example must get dropout masks and noise of its own, and recurrent layers work on a group in turn.
    let shares = trainer.engine.adapter().is_none_or(|adapter| adapter.config.dropout == 0.0)
        && trainer.pass.noise_alpha == 0.0
        && trainer.engine.cache_bytes_per_sequence() == 0;
    let least = LEAST_SHARED_TOKENS[usize::from(trainer.device != Device::Cpu)];
    let sequences: Vec<_> = examples.iter().map(|index| dataset.example(*index).sequence).collect();
    passes(&sequences, pass_tokens, |sequence| sequence.tokens().len())
        .map(
            |pass| if shares { Batch::sharing_openings(pass, least) } else { pass.iter().cloned().collect() },
        )
        .collect()
}

fn step_batches(trainer: &Trainer, step: &Step<'_>) -> Vec<Batch> {
    let own = |examples: &&[usize]| micro_batches(trainer, step.dataset, examples, step.pass_tokens);
    step.batches.iter().flat_map(own).collect()
}

impl Learner for SftLearner {
    fn begin(&mut self, _: &mut Trainer, _: Events<'_>) -> Result<()> {
        self.ready = None;
        Ok(())
    }

    fn look_ahead(&mut self, trainer: &Trainer, step: &Step<'_>) {
        self.ready = Some((step.done, step_batches(trainer, step)));
    }

    fn accumulate(&mut self, trainer: &mut Trainer, step: &Step<'_>, _: Events<'_>) -> Result<Work> {
        let ready = self.ready.take().filter(|(done, _)| *done == step.done);
        for batch in ready.map_or_else(|| step_batches(trainer, step), |(_, batches)| batches) {
            trainer.forward_backward(&batch, &CrossEntropy)?;
        }
        Ok(Work::default())
    }

    fn evaluate(
        &mut self,
        trainer: &Trainer,
        held_out: HeldOut<'_>,
        events: Events<'_>,
    ) -> Result<Evaluation> {
        let (mut sum, mut tokens, mut hits) = (0.0, 0, 0);
        for_each_batch(held_out, events, |examples| {
            for batch in micro_batches(trainer, held_out.dataset, examples, held_out.pass_tokens) {
                let [values, best] = trainer.predict(Policy::Live, &batch)?;
                hits += values.iter().zip(best).filter(|(value, best)| *value >= best).count();
                sum -= values.into_iter().map(f64::from).sum::<f64>();
                tokens += batch.supervised_tokens();
            }
            Ok(())
        })?;
        let loss = sum / tokens as f64;
        Ok(Evaluation::new(
            loss,
            tokens,
            held_out.dataset,
            self.metric_names().into_iter().zip([loss.exp(), hits as f64 / tokens as f64]).collect(),
        ))
    }

    fn metric_names(&self) -> Vec<String> {
        vec!["perplexity".into(), "mean_token_accuracy".into()]
    }
}
