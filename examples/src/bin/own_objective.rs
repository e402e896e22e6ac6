//! A method of your own: REINFORCE, with its own objective and reward. `Run` brings the data's order, checkpoints,
//! evaluation and events. Interrupt it and start it again, and it resumes.
//!
//! `cargo run --release --bin own_objective [MODEL]`

use temper_examples::{model_or, show};
use trainer::chat_data::{Example, Task};
use trainer::objectives::{Metrics, RewardScale, advantages, total_log_prob};
use trainer::serde_json::{Value, json};
use trainer::{Batch, Completion, Loss, Objective, Prompt, Sampling, Sequence, Trainer, passes};
use trainer::{
    Evaluation, Events, HeldOut, Result, Run, Step, StepOutcome, TrainConfig, TrainingMethod, Workload,
};

const GROUP: usize = 8;

/// Makes each completion likelier by its advantage.
struct Weighted(Vec<f64>);

impl Objective for Weighted {
    fn loss(&self, log_probs: &[&[f32]]) -> Loss {
        let mut loss = Loss::new(0.0, 0.0, Vec::new());
        for (tokens, advantage) in log_probs.iter().zip(&self.0) {
            loss.sum -= advantage * total_log_prob(tokens);
            loss.count += tokens.len() as f64;
            loss.gradient.extend(tokens.iter().map(|_| -advantage as f32));
        }
        loss
    }
}

fn short_and_right(row: &Example, completion: &Completion) -> f64 {
    let answer = row.columns.get("answer").map(|it| it.as_str().map_or(it.to_string(), String::from));
    let is_right = answer.is_some_and(|answer| completion.text.contains(&answer));
    f64::from(is_right) - 0.001 * completion.text.chars().count() as f64
}

struct Reinforce(Sampling);

impl Reinforce {
    /// A group of answers to `row`, each after its prompt, and their rewards.
    fn answer(&self, trainer: &Trainer, row: &Example, seed: u64) -> Result<(Vec<Sequence>, Vec<f64>)> {
        let prompt = row.sequence.tokens();
        let group = trainer.sample(&[Prompt::new(prompt.into(), seed).with_count(GROUP)], &self.0)?.concat();
        let whole = |answer: &Completion| Sequence::new([prompt, &answer.tokens].concat(), prompt.len());
        Ok(group.iter().map(|answer| (whole(answer), short_and_right(row, answer))).unzip())
    }
}

impl TrainingMethod for Reinforce {
    fn name(&self) -> &str {
        "reinforce"
    }

    fn task(&self) -> Task {
        Task::Prompts
    }

    fn learning_rate(&self) -> f64 {
        3e-4
    }

    fn workload(&self, config: &TrainConfig) -> Workload {
        Workload::sampled(config, GROUP, self.0.clone())
    }

    fn loss_settings(&self, _: &TrainConfig) -> Value {
        json!([GROUP, self.0])
    }

    fn metric_names(&self) -> Vec<String> {
        vec!["reward".into()]
    }

    /// The gradient must be that of the distribution which the answers come from.
    fn begin(&mut self, trainer: &mut Trainer, _: &TrainConfig, _: Events<'_>) -> Result<()> {
        trainer.set_temperature(self.0.temperature.unwrap_or(1.0))
    }

    fn accumulate(&mut self, trainer: &mut Trainer, step: &Step<'_>, _: Events<'_>) -> Result<StepOutcome> {
        let mut outcome = StepOutcome::default();
        for index in step.batches.concat() {
            // From the step and the row alone, so that a resumed run draws the same answers.
            let seed = step.config.seed ^ (step.done << 32) ^ index as u64;
            let (answers, rewards) = self.answer(trainer, &step.dataset.example(index), seed)?;
            rewards.iter().for_each(|reward| outcome.metrics.record("reward", *reward));

            let group: Vec<_> =
                answers.into_iter().zip(advantages(&rewards, GROUP, RewardScale::None)).collect();
            for pass in passes(&group, step.pass_tokens, |(answer, _)| answer.tokens().len()) {
                let (answers, advantages): (Vec<_>, _) = pass.iter().cloned().unzip();
                // As a group, they compute their prompt once.
                let mut batch = Batch::default();
                batch.push_group(&answers);
                trainer.forward_backward(&batch, &Weighted(advantages))?;
            }
        }
        Ok(outcome)
    }

    fn evaluate(&mut self, trainer: &Trainer, held_out: HeldOut<'_>, _: Events<'_>) -> Result<Evaluation> {
        let (mut metrics, mut tokens) = (Metrics::default(), 0);
        for row in held_out.dataset.examples() {
            let (answers, rewards) = self.answer(trainer, &row, 0)?;
            rewards.iter().for_each(|reward| metrics.record("reward", *reward));
            tokens += answers.iter().map(|answer| answer.tokens().len() - answer.prompt_len()).sum::<usize>();
        }
        let metrics = metrics.means();
        Ok(Evaluation::new(-metrics["reward"], tokens, held_out.dataset, metrics))
    }
}

fn main() -> anyhow::Result<()> {
    trainer::host_self_checks();
    let mut config = TrainConfig::default().with_output_dir("runs/own-objective");
    config.model.model = Some(model_or("HuggingFaceTB/SmolLM2-135M-Instruct"));
    config.dataset = vec!["examples/data/sums.jsonl".into()];
    config.data.eval_split = Some(4.0);
    config.per_device_train_batch_size = 2 * GROUP;
    config.checkpoints.save_steps = 2.0;

    let mut sampling = Sampling::default();
    (sampling.temperature, sampling.max_completion_length) = (Some(1.0), 24);
    let report = Run::new(&config).with_method(Reinforce(sampling)).train(show)?;
    println!("{}", report.adapter_dir.display());
    Ok(())
}
