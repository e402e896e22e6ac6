//! A method written outside the crate, in a whole run.

use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};

use serde_json::{Value, json};
use trainer::chat_data::Task;
use trainer::objectives::total_log_prob;
use trainer::*;

/// Cross-entropy. With `warms_up`, its steps take one more example each, which it counts itself.
#[derive(Default)]
struct Own {
    warms_up: bool,
    steps: usize,
}

impl TrainingMethod for Own {
    fn name(&self) -> &str {
        "own"
    }

    fn task(&self) -> Task {
        Task::Supervised
    }

    fn learning_rate(&self) -> f64 {
        2e-4
    }

    fn workload(&self, config: &TrainConfig) -> Workload {
        Workload::new(config)
    }

    fn accumulate(&mut self, trainer: &mut Trainer, step: &Step<'_>, _: Events<'_>) -> Result<StepOutcome> {
        self.steps += 1;
        let examples =
            step.batches.concat().into_iter().take(if self.warms_up { self.steps } else { usize::MAX });
        let sequences: Vec<_> = examples.map(|index| step.dataset.example(index).sequence).collect();
        trainer.forward_backward(&trainer.batch_in_any_order(&sequences), &CrossEntropy)?;
        let mut outcome = StepOutcome::default();
        outcome.metrics.record("examples", sequences.len() as f64);
        Ok(outcome)
    }

    fn evaluate(&mut self, trainer: &Trainer, held_out: HeldOut<'_>, _: Events<'_>) -> Result<Evaluation> {
        let log_probs =
            trainer.log_probs(&held_out.dataset.examples().map(|row| row.sequence).collect())?.concat();
        let loss = -total_log_prob(&log_probs) / log_probs.len() as f64;
        Ok(Evaluation::new(loss, log_probs.len(), held_out.dataset, Default::default()))
    }

    fn loss_settings(&self, _: &TrainConfig) -> Value {
        json!(self.warms_up)
    }

    fn state(&self) -> Value {
        json!(self.steps)
    }

    fn restore(&mut self, state: Value) -> serde_json::Result<()> {
        serde_json::from_value(state).map(|steps| self.steps = steps)
    }
}

fn warming_up() -> Own {
    Own { warms_up: true, steps: 0 }
}

fn config(folder: &Path, name: &str) -> TrainConfig {
    let [model, chats] = ["qwen3", "chats.jsonl"].map(test_support::fixture);
    let mut config = TrainConfig::sft(model.to_str().unwrap(), chats).with_output_dir(folder.join(name));
    (config.model.device, config.schedule.max_steps) = (DeviceChoice::Cpu, Some(4));
    (config.data.dataset_cache_dir, config.data.eval_split) = (Some(folder.join("cache")), Some(4.0));
    config.per_device_train_batch_size = 4;
    config
}

fn weights(report: &Report) -> Vec<u8> {
    std::fs::read(report.adapter_dir.join("adapter_model.safetensors")).unwrap()
}

#[test]
fn the_public_verbs_are_enough_to_repeat_sft() {
    let folder = tempfile::tempdir().unwrap();
    let built_in = train(&config(folder.path(), "sft"), drop).unwrap();
    let own = Run::new(&config(folder.path(), "own")).with_method(Own::default()).train(drop).unwrap();
    assert_eq!(weights(&own), weights(&built_in));
    let [own, built_in] = [own, built_in].map(|report| report.evaluation.unwrap());
    assert_eq!((own.loss as f32, own.num_tokens), (built_in.loss as f32, built_in.num_tokens));
}

#[test]
fn a_stopped_run_resumes_with_its_state_and_only_as_the_same_method() {
    let folder = tempfile::tempdir().unwrap();
    let unbroken = Run::new(&config(folder.path(), "whole")).with_method(warming_up()).train(drop).unwrap();

    let (config, stop, mut examples) = (config(folder.path(), "parts"), AtomicBool::new(false), Vec::new());
    let mut watch = |event| {
        if let Event::Step(log) = event {
            examples.push(log.metrics["examples"]);
            stop.store(log.step == 2, Ordering::Relaxed);
        }
    };
    let first = Run::new(&config).with_method(warming_up()).with_stop(&stop).train(&mut watch);
    assert!(matches!(first, Err(Error::Stopped { step: 2 })), "{first:?}");

    for other in [Run::new(&config), Run::new(&config).with_method(Own::default())] {
        let refusal = other.train(drop).unwrap_err().to_string();
        assert!(refusal.contains("the method, or one of its settings, has changed"), "{refusal}");
    }
    let resumed = Run::new(&config).with_method(warming_up()).train(&mut watch).unwrap();
    assert_eq!(examples, [1.0, 2.0, 3.0, 4.0]);
    assert_eq!(weights(&resumed), weights(&unbroken));
}

#[test]
fn options_that_it_does_not_read_are_named() {
    let folder = tempfile::tempdir().unwrap();
    let (mut config, mut said) = (config(folder.path(), "run"), Vec::new());
    (config.method, config.objective.beta) = (Method::Dpo, Some(0.2));
    Run::new(&config).with_method(Own::default()).train(|event| said.push(event.to_string())).unwrap();
    for option in ["--beta", "--method"] {
        assert!(
            said.iter().any(|line| line.starts_with(&format!("warning: {option} has no effect"))),
            "{said:?}"
        );
    }

    config.neftune_noise_alpha = Some(5.0);
    let refusal = Run::new(&config).with_method(Own::default()).train(drop);
    assert!(matches!(refusal, Err(Error::Option { option: "neftune-noise-alpha", .. })), "{refusal:?}");
}

#[test]
fn a_run_alone_neither_makes_data_nor_uploads() {
    let folder = tempfile::tempdir().unwrap();
    let (mut makes, mut uploads) = (config(folder.path(), "run"), config(folder.path(), "run"));
    (makes.synthetic.use_agentic, uploads.publishing.push) = (true, true);
    for config in [makes, uploads] {
        let refusal = Run::new(&config).train(drop).unwrap_err().to_string();
        assert!(refusal.contains("train_with") && !config.output_dir.exists(), "{refusal}");
    }
}
