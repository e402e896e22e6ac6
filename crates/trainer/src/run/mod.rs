//! The upper level: a config in, an adapter out.

mod epochs;
mod folder;
mod setup;

use std::path::PathBuf;
use std::time::Instant;

use objectives::CrossEntropy;

use crate::data::Reader;
use crate::device::Device;
use crate::evaluate::measure;
use crate::event::Events;
use crate::source::Source;
use crate::{Batch, Error, Evaluation, Event, Result, StepLog, TrainConfig, Trainer};
use epochs::Epochs;
use folder::RunFolder;

/// One bad batch is passed over. This many in a row mean that the run has diverged.
const MAX_SKIPPED_STEPS: u64 = 3;

/// What a finished run made.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Report {
    /// The adapter in PEFT's format, with the tokenizer.
    pub adapter_dir: PathBuf,
    /// The optimiser steps taken.
    pub steps: u64,
    /// The result on held-out data, if there was any.
    pub evaluation: Option<Evaluation>,
}

/// Runs `config`. Its options, model and data are all checked before the first step.
pub fn train(config: &TrainConfig, mut on_event: impl FnMut(Event)) -> Result<Report> {
    let events: Events<'_> = &mut on_event;
    config.validate()?;
    RunFolder::check(&config.output_dir)?;
    let device = Device::choose(config.model.device)?;
    let source = Source::open(&config.model, events)?;
    let reader =
        Reader { source: &source, options: &config.data, task: config.method.task(), seed: config.seed };
    let data = reader.for_training(&config.dataset, &config.eval_dataset, events)?;
    let mut epochs = Epochs::new(&data.train, config)?;
    let mut trainer = Trainer::from_source(source, device, &config.model, events)?;
    setup::configure(&mut trainer, config, events)?;
    let mut folder = RunFolder::create(&config.output_dir)?;
    let plan = setup::describe(&trainer, config, &data.train, epochs.steps_per_epoch());
    events(Event::Started(plan.clone()));

    let (start, mut num_tokens, mut skipped) = (Instant::now(), 0, 0);
    for step in 1..=plan.steps {
        let step_start = Instant::now();
        for examples in epochs.batches(step - 1) {
            let batch: Batch = examples.iter().map(|index| data.train.example(*index).sequence).collect();
            trainer.forward_backward(&batch, &CrossEntropy)?;
        }
        let learning_rate = config.schedule.rate(config.learning_rate(), step - 1, plan.steps);
        let stats = trainer.optim_step(learning_rate)?;
        num_tokens += stats.tokens as u64;

        skipped = if stats.updated { 0 } else { skipped + 1 };
        if skipped == MAX_SKIPPED_STEPS || skipped > 0 && step == plan.steps {
            return Err(Error::Diverged { step, steps: skipped });
        } else if skipped > 0 {
            events(Event::Warning(format!(
                "step {step} was skipped: its loss or its gradient is not finite"
            )));
            continue;
        }
        let log = StepLog {
            step,
            loss: stats.loss,
            grad_norm: stats.grad_norm,
            learning_rate,
            epoch: step as f64 / plan.steps_per_epoch as f64,
            num_tokens,
            elapsed_s: start.elapsed().as_secs_f64(),
            tokens_per_s: stats.tokens as f64 / step_start.elapsed().as_secs_f64(),
            memory_bytes: trainer.device.memory_in_use(),
            metrics: stats.metrics.means(),
        };
        folder.log_step(&log, step.is_multiple_of(config.logging_steps as u64) || step == plan.steps)?;
        events(Event::Step(log));
    }

    let adapter_dir = folder.save_adapter(&trainer)?;
    events(Event::Saved(adapter_dir.clone()));
    let evaluation = data
        .eval
        .map(|held_out| measure(&trainer, &held_out, config.eval_batch_size(), events))
        .transpose()?;
    if let Some(evaluation) = &evaluation {
        folder.log_evaluation(plan.steps, evaluation)?;
        events(Event::Evaluated(evaluation.clone()));
    }
    Ok(Report { adapter_dir, steps: plan.steps, evaluation })
}
