//! Supervised fine-tuning.

use chat_data::Dataset;
use objectives::CrossEntropy;

use super::{HeldOut, Learner, Step, Work, for_each_batch, passes};
use crate::engine::Policy;
use crate::event::Events;
use crate::{Batch, Evaluation, Result, Trainer};

pub(super) struct SftLearner;

fn micro_batches(dataset: &Dataset, examples: &[usize], pass_tokens: usize) -> Vec<Batch> {
    let sequences: Vec<_> = examples.iter().map(|index| dataset.example(*index).sequence).collect();
    passes(&sequences, pass_tokens, |sequence| sequence.tokens().len())
        .map(|pass| pass.iter().cloned().collect())
        .collect()
}

impl Learner for SftLearner {
    fn accumulate(&mut self, trainer: &mut Trainer, step: &Step<'_>, _: Events<'_>) -> Result<Work> {
        for batch in
            step.batches.iter().flat_map(|examples| micro_batches(step.dataset, examples, step.pass_tokens))
        {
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
            for batch in micro_batches(held_out.dataset, examples, held_out.pass_tokens) {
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
