//! One step of each method, on random tokens.

use std::time::Instant;

use chat_data::Sequence;
use kernels::{AdamW, Spans};
use models::{ModelConfig, Tokens, TrainingPass};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use crate::device::LossScale;
use crate::engine::{Engine, Policy, Slopes};
use crate::sample::{Speaker, complete};
use crate::{Batch, Error, Method, Precision, Prompt, Result, TrainConfig};

pub(super) struct Steps<'a> {
    engine: Box<dyn Engine>,
    config: &'a TrainConfig,
    vocabulary: usize,
    generator: StdRng,
    pub pass: TrainingPass,
    loss_scale: LossScale,
    /// The speed of each step's generation.
    pub generated_per_s: Vec<f64>,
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
    /// DPO's prompts take half of `--max-length`. GRPO's take `--max-prompt-length`, or else as much
    /// as a completion.
    pub fn of(config: &TrainConfig) -> Self {
        let (size, length, options) =
            (config.per_device_train_batch_size, config.data.max_length, &config.objective);
        match config.method {
            Method::Sft => Self { groups: size, answers: 1, prompt: 0, answer: length },
            Method::Dpo => Self { groups: size, answers: 2, prompt: length / 2, answer: length - length / 2 },
            Method::Grpo => {
                let (answers, answer) =
                    (options.grpo.num_generations, options.sampling.max_completion_length);
                Self {
                    groups: size.div_ceil(answers),
                    answers,
                    prompt: options.grpo.max_prompt_length.unwrap_or(answer),
                    answer,
                }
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
        engine: Box<dyn Engine>,
        model: &ModelConfig,
        config: &'a TrainConfig,
        dtype: Precision,
    ) -> Self {
        let (generator, mut pass) = (StdRng::seed_from_u64(config.seed), TrainingPass::new(config.seed, 0));
        pass.recomputed_layers = if config.recomputes() == Some(false) { 0 } else { usize::MAX };
        pass.offload_inputs = config.offload_activations;
        let (vocabulary, loss_scale) = (model.vocabulary, LossScale::new(dtype));
        Self { engine, config, vocabulary, generator, pass, loss_scale, generated_per_s: Vec::new() }
    }

    fn draw(&mut self, count: usize) -> Vec<u32> {
        (0..count).map(|_| self.generator.random_range(0..self.vocabulary as u32)).collect()
    }

    /// Each prompt's answers: sampled for GRPO, with no stop token, and otherwise random.
    fn answers(&mut self, prompts: &[Prompt], shape: Shape) -> Result<Vec<Vec<u32>>> {
        if self.config.method != Method::Grpo {
            return Ok((0..shape.groups * shape.answers).map(|_| self.draw(shape.answer)).collect());
        }
        let speaker = Speaker {
            engine: &*self.engine,
            vocabulary: self.vocabulary,
            stop_tokens: Vec::new(),
            tokenizer: None,
        };
        let start = Instant::now();
        let groups = complete(&speaker, prompts, &self.config.objective.grpo_sampling(), &mut |_, _, _| {})?;
        self.generated_per_s
            .push((shape.groups * shape.answers * shape.answer) as f64 / start.elapsed().as_secs_f64());
        Ok(groups.into_iter().flatten().map(|completion| completion.tokens).collect())
    }

    fn batch(&mut self, shape: Shape) -> Result<Tokens> {
        if self.config.method == Method::Sft {
            let (spans, count) = (Spans::from_lengths(vec![shape.answer; shape.groups]), shape.rows());
            return Ok(Tokens::new(self.draw(count), spans)
                .predicting((0..count as u32).collect(), self.draw(count)));
        }
        let prompts: Vec<_> = (0..shape.groups as u64)
            .map(|seed| Prompt::new(self.draw(shape.prompt), seed).with_count(shape.answers))
            .collect();
        let mut batch = Batch::default();
        for (prompt, answers) in prompts.iter().zip(self.answers(&prompts, shape)?.chunks(shape.answers)) {
            let sequence =
                |answer: &Vec<u32>| Sequence::new([&prompt.tokens[..], answer].concat(), shape.prompt);
            batch.push_group(&answers.iter().map(sequence).collect::<Vec<_>>());
        }
        Ok(batch.for_model(None).expect("an answer has at least one token"))
    }

    /// Takes a step, and returns its seconds. The update runs on into the next step, as in training.
    pub fn take(&mut self) -> Result<f64> {
        let (start, config, shape) = (Instant::now(), self.config, Shape::of(self.config));
        let mut slope = [-1.0];
        self.loss_scale.apply(&mut slope);
        for _ in 0..config.gradient_accumulation_steps {
            let tokens = self.batch(shape)?;
            if config.method == Method::Dpo
                || config.method == Method::Grpo && config.objective.beta.is_some_and(|beta| beta > 0.0)
            {
                self.engine.log_probs(&tokens, Policy::Reference, 1.0)?;
            }
            // DPO and GRPO wait for the log-probabilities. What they then make of them costs nothing.
            let mut wait = |log_probs: &[f32]| Ok((vec![slope[0]; log_probs.len()], 0.0));
            let slopes = if config.method == Method::Sft {
                Slopes::Constant(slope[0])
            } else {
                Slopes::Computed(&mut wait)
            };
            self.engine.forward_backward(&tokens, self.pass, slopes, 0.0)?;
        }
        let totals = self.engine.totals()?;
        let (factor, overflowed) = self.loss_scale.finish(totals.loss, totals.gradient_norm);
        if !overflowed && !(totals.loss + totals.gradient_norm).is_finite() {
            return Err(Error::NotFinite);
        }
        self.pass.step += 1;
        let mut settings = AdamW::new(self.pass.step, config.learning_rate());
        settings.gradient_scale =
            1.0 / (factor * (shape.tokens() * config.gradient_accumulation_steps) as f64);
        self.engine.finish_step((!overflowed).then_some(&settings))?;
        Ok(start.elapsed().as_secs_f64())
    }
}
