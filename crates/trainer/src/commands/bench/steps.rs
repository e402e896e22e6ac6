//! A method's workload on random tokens, through the verbs that training uses.

use std::time::Instant;

use chat_data::Sequence;
use engine::{Engine, Error, Policy, Result};
use objectives::{CrossEntropy, Loss, Objective};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use super::report::StepResult;
use crate::methods::Workload;
use crate::{Batch, Prompt, TrainConfig};

pub(super) struct Steps<'a> {
    engine: Engine,
    /// A teacher that is not the engine's own reference.
    teacher: Option<Engine>,
    config: &'a TrainConfig,
    workload: Workload,
    generator: StdRng,
    /// The speed of each batch's generation.
    pub generated_per_s: Vec<f64>,
    pub results: Vec<StepResult>,
}

/// Cross-entropy that waits for the log-probabilities, as a loss over several answers must. What such a loss then
/// makes of them costs nothing.
struct OnTheHost;

impl Objective for OnTheHost {
    fn loss(&self, log_probs: &[&[f32]]) -> Loss {
        CrossEntropy.loss(log_probs)
    }
}

/// A batch's sequences: groups of answers that share a prompt.
#[derive(Clone, Copy)]
pub(super) struct Shape {
    pub groups: usize,
    pub answers: usize,
    pub prompt: usize,
    pub answer: usize,
}

impl Shape {
    /// Given answers share a prompt of half `--max-length`. Sampled ones have `--max-prompt-length`, or else as
    /// much as a completion.
    pub fn of(config: &TrainConfig, workload: &Workload) -> Self {
        let (size, length, answers) =
            (config.per_device_train_batch_size, config.data.max_length, workload.sequences);
        match workload.sampling.as_ref().map(|sampling| sampling.max_completion_length) {
            Some(answer) => Self {
                groups: size.div_ceil(answers),
                answers,
                prompt: workload.max_prompt_length.unwrap_or(answer),
                answer,
            },
            None => {
                let prompt = if answers > 1 || workload.mismatches_answers { length / 2 } else { 0 };
                Self { groups: size, answers, prompt, answer: length - prompt }
            }
        }
    }

    pub fn length(self) -> usize {
        self.prompt + self.answer
    }

    /// As in a run's `num_tokens`, a prompt counts for each of its answers.
    pub fn tokens(self) -> usize {
        self.groups * self.answers * self.length()
    }

    /// The tokens that go through the model.
    pub fn rows(self) -> usize {
        self.groups * (self.prompt + self.answers * self.answer)
    }
}

impl<'a> Steps<'a> {
    pub fn new(
        mut engine: Engine,
        teacher: Option<Engine>,
        config: &'a TrainConfig,
        workload: Workload,
    ) -> Result<Self> {
        engine.set_optimizer(config.optimizer.clone())?;
        engine.pass.recomputed_layers = if config.recomputes() == Some(false) { 0 } else { usize::MAX };
        engine.pass.offload_inputs = config.offload_activations;
        let seed = config.seed.wrapping_add(engine.world.rank() as u64);
        Ok(Self {
            engine,
            teacher,
            config,
            workload,
            generator: StdRng::seed_from_u64(seed),
            generated_per_s: Vec::new(),
            results: Vec::new(),
        })
    }

    fn draw(&mut self, count: usize) -> Vec<u32> {
        let vocabulary = self.engine.config().vocabulary as u32;
        (0..count).map(|_| self.generator.random_range(0..vocabulary)).collect()
    }

    /// Each prompt's answers: sampled with no stop token if the method samples, and otherwise random.
    fn answers(&mut self, prompts: &[Prompt], shape: Shape) -> Result<Vec<Vec<u32>>> {
        let Some(sampling) = &self.workload.sampling else {
            return Ok((0..shape.groups * shape.answers).map(|_| self.draw(shape.answer)).collect());
        };
        let start = Instant::now();
        let groups = self.engine.sample(prompts, sampling, &[], &mut |_, _, _| {})?;
        self.generated_per_s
            .push((shape.groups * shape.answers * shape.answer) as f64 / start.elapsed().as_secs_f64());
        Ok(groups.into_iter().flatten().map(|completion| completion.tokens).collect())
    }

    fn batch(&mut self, shape: Shape) -> Result<Batch> {
        let prompts: Vec<_> = (0..shape.groups as u64)
            .map(|seed| Prompt::new(self.draw(shape.prompt), seed).with_count(shape.answers))
            .collect();
        let mut batch = Batch::default();
        for (prompt, answers) in prompts.iter().zip(self.answers(&prompts, shape)?.chunks(shape.answers)) {
            let sequence =
                |answer: &Vec<u32>| Sequence::new([&prompt.tokens[..], answer].concat(), shape.prompt);
            batch.push_group(&answers.iter().map(sequence).collect::<Vec<_>>());
        }
        Ok(batch)
    }

    /// Takes a step, and returns its seconds. The update runs on into the next step, as in training.
    pub fn take(&mut self) -> Result<f64> {
        let (start, shape) = (Instant::now(), Shape::of(self.config, &self.workload));
        let waits = shape.answers > 1 || self.workload.uses_reference;
        let objective: &dyn Objective = if waits { &OnTheHost } else { &CrossEntropy };
        for _ in 0..self.config.gradient_accumulation_steps {
            let mut batch = self.batch(shape)?;
            if let Some(teaching) = &self.workload.teaching {
                let teacher = self.teacher.as_ref().unwrap_or(&self.engine);
                batch = teacher.teach(Policy::Reference, batch)?.with_divergence(teaching.divergence);
            }
            if self.workload.mismatches_answers {
                let both = self.batch(Shape { answers: 2 * shape.answers, ..shape })?;
                self.engine.predict(Policy::Reference, &both)?;
                self.engine.predict(Policy::Live, &batch)?;
            } else if self.workload.uses_reference {
                self.engine.predict(Policy::Reference, &batch)?;
            }
            self.engine.forward_backward(&batch, objective)?;
        }
        let stats = self.engine.optim_step(self.config.learning_rate())?;
        self.results.push(StepResult { loss: stats.loss, grad_norm: stats.grad_norm });
        if stats.updated || stats.overflowed {
            Ok(start.elapsed().as_secs_f64())
        } else {
            Err(Error::NotFinite)
        }
    }
}
