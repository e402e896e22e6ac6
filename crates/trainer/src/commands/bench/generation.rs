//! Generation alone, after random prompts, timed.

use std::fmt;
use std::num::NonZeroUsize;
use std::time::Instant;

use engine::{Device, Engine, Purpose};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use serde::Serialize;

use super::{DEFAULT_STEPS, locate, median};
use crate::config::require;
use crate::{Event, Events, Prompt, Result, Sampling, TrainConfig};

const DEFAULT_PROMPT_TOKENS: usize = 64;

/// The result of [`bench_generation`]. Its `Display` is a report for a person to read.
#[derive(Debug, Clone, PartialEq, Serialize)]
#[non_exhaustive]
pub struct GenerationBenchmark {
    /// The device.
    pub device: String,
    /// One for each number of sequences that was asked for.
    pub batches: Vec<GenerationRate>,
}

/// The speed of one batch.
#[derive(Debug, Clone, PartialEq, Serialize)]
#[non_exhaustive]
pub struct GenerationRate {
    /// The sequences in it, each with a prompt of its own.
    pub sequences: usize,
    /// Their new tokens a second in each round, from when all prompts have been read.
    pub tokens_per_s: Vec<f64>,
}

impl fmt::Display for GenerationBenchmark {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}\n\n{:>9}{:>15}", self.device, "sequences", "new tokens/s")?;
        self.batches.iter().try_for_each(|batch| {
            write!(formatter, "\n{:>9}{:>15.1}", batch.sequences, median(&batch.tokens_per_s))
        })
    }
}

/// Times `--max-steps` rounds of generation for each number of `sequences`. Each sequence has `--max-prompt-length`
/// random tokens, and goes on for `--max-completion-length`.
///
/// The model may be just a `config.json`. It has an adapter only with `--adapter` or `--lora-r`.
pub fn bench_generation(
    config: &TrainConfig,
    sequences: &[NonZeroUsize],
    mut on_event: impl FnMut(Event),
) -> Result<GenerationBenchmark> {
    let events: Events<'_> = &mut on_event;
    let (sampling, prompt_length) = (&config.objective.sampling, config.objective.grpo.max_prompt_length);
    let length = sampling.max_completion_length;
    require(
        length >= 2,
        "max-completion-length",
        length,
        "at least 2, since the first token comes with the prompt",
    )?;
    let mut parallel = config.parallel.clone();
    if parallel.resolve().map(|()| parallel.devices() > 1 || parallel.shard_weights)? {
        return Err(crate::Error::option(
            "generate",
            "times one device; leave out --nproc-per-node and --shard-weights",
        ));
    }
    let (device, description) = Device::choose(config.model.device)?;
    let (path, random_weights) = locate(&config.model, events)?;
    let (quantization, dtype) =
        (config.model.quantization.unwrap_or_default(), device.precision(config.model.dtype)?);
    let options = config.model.load_options(quantization, dtype).with_random_weights(random_weights);
    let purpose = Purpose { trains: false, samples: true };
    let mut engine = Engine::load_for(purpose, &path, &options, device, &mut |event| events(event.into()))?;
    match &config.model.adapter {
        Some(folder) => engine.load_adapter(folder)?,
        None if config.lora.lora_r.is_some() => engine.new_adapter(config.lora.config()?, config.seed)?,
        None => {}
    }

    let (mut generator, vocabulary) = (StdRng::seed_from_u64(config.seed), engine.config().vocabulary as u32);
    let mut prompt = |seed: usize| {
        let tokens = (0..prompt_length.unwrap_or(DEFAULT_PROMPT_TOKENS))
            .map(|_| generator.random_range(0..vocabulary));
        Prompt::new(tokens.collect(), seed as u64)
    };
    let rounds =
        config.schedule.max_steps.filter(|steps| *steps > 0).map_or(DEFAULT_STEPS, |steps| steps as usize);
    let mut batches = Vec::new();
    for sequences in sequences.iter().map(|count| count.get()) {
        events(Event::Notice(format!("timing {sequences} sequence(s)")));
        let prompts: Vec<_> = (0..sequences).map(&mut prompt).collect();
        let tokens_per_s = (0..rounds).map(|_| rate(&engine, &prompts, sampling)).collect::<Result<_>>()?;
        batches.push(GenerationRate { sequences, tokens_per_s });
    }
    Ok(GenerationBenchmark { device: description, batches })
}

/// The clock starts again at each sequence's first token, so that it counts no prompt's reading.
fn rate(engine: &Engine, prompts: &[Prompt], sampling: &Sampling) -> Result<f64> {
    let (mut has_begun, mut start, mut tokens) = (vec![false; prompts.len()], Instant::now(), 0u32);
    engine.sample(prompts, sampling, &[], &mut |prompt, _, _| {
        tokens += 1;
        if !std::mem::replace(&mut has_begun[prompt], true) {
            (start, tokens) = (Instant::now(), 0);
        }
    })?;
    Ok(f64::from(tokens) / start.elapsed().as_secs_f64())
}
