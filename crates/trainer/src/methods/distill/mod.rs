//! Distillation: learning a teacher's whole distribution for each token.

mod sequences;
mod settings;
mod teacher;

use std::cell::OnceCell;

use chat_data::{ChatTokenizer, DataError, Dataset, Sequence, Task};
use engine::Divergence;
use objectives::{CrossEntropy, total_log_prob};
use serde::de::Error as _;
use serde_json::{Value, json};

use super::tally::Tally;
use super::workload::Teaching;
use super::{HeldOut, Step, StepOutcome, TrainingMethod, Workload, passes, reference};
use crate::config::has_option;
use crate::inputs::ModelSource;
use crate::{
    Batch, DistillOptions, Error, Evaluation, Event, Events, MethodOptions, ModelOptions, Result, Sampling,
    TrainConfig, Trainer,
};
use teacher::Teacher;

#[derive(Default)]
pub(super) struct Distill {
    lmbda: f64,
    options: ModelOptions,
    /// The teacher's files, from the check of its vocabulary until it is loaded.
    source: OnceCell<ModelSource>,
    teacher: Option<Teacher>,
}

fn length(sequence: &Sequence) -> usize {
    sequence.tokens().len()
}

impl Distill {
    /// `sequences`, with the teacher's predictions for their targets.
    fn batch(&self, trainer: &Trainer, sequences: &[Sequence]) -> Result<Batch> {
        let teacher = self.teacher.as_ref().expect("the teacher is loaded before any pass");
        teacher.teach(trainer, trainer.batch_in_any_order(sequences))
    }
}

impl TrainingMethod for Distill {
    fn name(&self) -> &str {
        "distill"
    }

    fn description(&self) -> &str {
        "distillation from a teacher model"
    }

    fn task(&self) -> Task {
        Task::AnswersOrPrompts
    }

    fn learning_rate(&self) -> f64 {
        2e-4
    }

    fn workload(&self, config: &TrainConfig) -> Workload {
        let options = &config.objective;
        let teaching = Teaching {
            separate: (!settings::shares_base(config)).then(|| settings::teacher(config)),
            adapter: options.distill.teacher_adapter.clone(),
            divergence: settings::divergence(options),
        };
        Workload {
            sampling: (options.distill.lmbda > 0.0).then(|| settings::sampling(options)),
            uses_reference: false,
            splits_batches: true,
            teaching: Some(teaching),
            ..Workload::new(config)
        }
    }

    fn start(&mut self, config: &TrainConfig) -> Result<()> {
        (self.lmbda, self.options) = (config.objective.distill.lmbda, settings::teacher(config));
        Ok(())
    }

    fn check(&self, dataset: &Dataset, tokenizer: &ChatTokenizer, events: Events<'_>) -> Result<()> {
        for example in dataset.examples() {
            sequences::check(&example, self.lmbda)
                .map_err(|cause| DataError::Row { origin: example.origin, cause })?;
        }
        if self.source.get().is_none() {
            let source = ModelSource::open(&self.options, events)?;
            teacher::check_vocabulary(self.source.get_or_init(|| source), tokenizer)?;
        }
        Ok(())
    }

    fn usable(&self, dataset: &Dataset, events: Events<'_>) -> Result<Dataset> {
        let usable = dataset.without_invalid(|example| sequences::check(example, self.lmbda))?;
        let skipped = &usable.summary().warnings[dataset.summary().warnings.len()..];
        skipped.iter().for_each(|warning| events(Event::Warning(warning.to_string())));
        Ok(usable)
    }

    fn load(&mut self, trainer: &mut Trainer, config: &TrainConfig, events: Events<'_>) -> Result<()> {
        // A retry loads it again, since a fault on a GPU stops whichever model met it.
        self.teacher = None;
        let (options, source) = (&self.options, self.source.take());
        self.teacher = Some(if settings::shares_base(config) {
            Teacher::within(trainer, options.adapter.as_deref())?
        } else {
            let source = source.map_or_else(|| ModelSource::open(options, events), Ok)?;
            Teacher::load(source, options, trainer.engine.device(), events)?
        });
        Ok(())
    }

    fn begin(&mut self, trainer: &mut Trainer, config: &TrainConfig, events: Events<'_>) -> Result<()> {
        reference::turn_dropout_off(trainer, "distillation", events);
        self.load(trainer, config, events)
    }

    fn accumulate(&mut self, trainer: &mut Trainer, step: &Step<'_>, _: Events<'_>) -> Result<StepOutcome> {
        let (config, dataset, mut outcome) = (step.config, step.dataset, StepOutcome::default());
        let examples = step.batches.concat();
        let mut all = match sequences::is_on_policy(config, step.done) {
            true => sequences::sampled(trainer, config, (dataset, &examples), step.done + 1, &mut outcome)?,
            false => examples.iter().map(|index| dataset.example(*index).sequence).collect(),
        };
        for examples in &step.batches {
            let sequences: Vec<_> = all.drain(..examples.len()).collect();
            for pass in passes(&sequences, step.pass_tokens, length) {
                let batch =
                    self.batch(trainer, pass)?.with_divergence(settings::divergence(&config.objective));
                trainer.forward_backward(&batch, &CrossEntropy)?;
            }
        }
        Ok(outcome)
    }

    fn evaluate(
        &mut self,
        trainer: &Trainer,
        held_out: HeldOut<'_>,
        events: Events<'_>,
    ) -> Result<Evaluation> {
        let HeldOut { config, dataset, .. } = held_out;
        let divergence = settings::divergence(&config.objective);
        Tally::evaluate(trainer, held_out, events, |examples, tally| {
            let (answered, bare): (Vec<usize>, _) =
                examples.iter().partition(|index| sequences::has_answer(&dataset.example(**index).sequence));
            let mut all: Vec<_> = answered.iter().map(|index| dataset.example(*index).sequence).collect();
            if !bare.is_empty() {
                all.extend(sequences::sampled(
                    trainer,
                    config,
                    (dataset, &bare),
                    0,
                    &mut StepOutcome::default(),
                )?);
            }
            for pass in passes(&all, held_out.pass_tokens, length) {
                let batch = self.batch(trainer, pass)?;
                let mut found = trainer.log_probs(&batch.clone().with_divergence(divergence))?;
                tally.add(&CrossEntropy, &found);
                if divergence != Divergence::FORWARD_KL {
                    found = trainer.log_probs(&batch.with_divergence(Divergence::FORWARD_KL))?;
                }
                let found = found.concat();
                tally.metrics.add("kl", -total_log_prob(&found), found.len() as f64);
            }
            Ok(())
        })
    }

    fn metric_names(&self) -> Vec<String> {
        vec!["kl".into()]
    }

    fn uses_option(&self, option: &str) -> bool {
        option == "beta" || has_option::<DistillOptions>(option) || has_option::<Sampling>(option)
    }

    fn validate(&self, options: &MethodOptions) -> Result<()> {
        settings::validate(options)
    }

    fn resolve(&self, config: &mut TrainConfig, events: Events<'_>) -> Result<()> {
        let (own, student) = (&config.objective.distill, &config.model);
        if settings::shares_base(config) && own.teacher_adapter.is_none() && student.adapter.is_none() {
            let cause = "is the student as it starts, which has nothing to learn from itself; name another model, \
                         or give --teacher-adapter or --teacher-quantization";
            return Err(Error::option("teacher-model", cause));
        }
        let options = &mut config.objective;
        options.beta.get_or_insert(0.0);
        if options.distill.lmbda > 0.0 {
            options.sampling = settings::sampling(options);
        } else if options.sampling.temperature.is_some() {
            let cause = "--temperature is for the student's samples, and has no effect with --lmbda 0; \
                         --distill-temperature softens the two distributions";
            events(Event::Warning(cause.into()));
        }
        Ok(())
    }

    fn loss_settings(&self, config: &TrainConfig) -> Value {
        let Divergence { beta, temperature } = settings::divergence(&config.objective);
        let own = &config.objective.distill;
        json!([beta, temperature, own.teacher_model, own.teacher_adapter, own.teacher_quantization])
    }

    fn comparable_metric(&self) -> Option<&'static str> {
        Some("kl")
    }

    fn state(&self) -> Value {
        json!({"teacher": self.teacher.as_ref().map(|teacher| &teacher.identity)})
    }

    fn restore(&mut self, state: Value) -> serde_json::Result<()> {
        let cause =
            "the teacher's weights have changed since this run began; put them back, or add --overwrite";
        if state == self.state() { Ok(()) } else { Err(serde_json::Error::custom(cause)) }
    }
}
