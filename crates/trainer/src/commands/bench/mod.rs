//! Real training steps on random tokens, timed.

mod generation;
mod profile;
mod report;
mod steps;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use engine::{Device, Engine, Purpose, World};
use hub::{HubOptions, Needs};
use serde_json::Value;

use super::validate::validate_steps;
use crate::inputs::fetch;
use crate::job::with_defaults;
use crate::methods::{TrainingMethod, Workload};
use crate::processes::{self, Task, in_turns};
use crate::{Error, Event, Events, ModelOptions, Precision, Result, TrainConfig};
pub use generation::{GenerationBenchmark, GenerationRate, bench_generation};
use profile::Tally;
pub use report::{Benchmark, KernelTime, MatmulRate, StepResult};
use steps::{Shape, Steps};

const DEFAULT_STEPS: usize = 5;

/// The options that bear on a benchmark, besides the adapter's. Sequences are full, packed or not.
const USED: [&str; 25] = [
    "nproc_per_node",
    "shard_weights",
    "ddp_timeout",
    "max_grad_norm",
    "method",
    "optim",
    "model",
    "revision",
    "local_files_only",
    "adapter",
    "device",
    "quantization",
    "dtype",
    "seed",
    "smoke",
    "max_length",
    "packing",
    "max_steps",
    "learning_rate",
    "per_device_train_batch_size",
    "gradient_accumulation_steps",
    "gradient_checkpointing",
    "mlp_chunk_tokens",
    "offload_activations",
    "offload_embeddings",
];

/// Those that bear on it too, if the method reads them.
const SHAPING: &[&str] = &[
    "beta",
    "loss_type",
    "reference_free",
    "teacher_model",
    "teacher_model_revision",
    "teacher_adapter",
    "teacher_quantization",
    "lmbda",
    "num_generations",
    "max_prompt_length",
    "max_completion_length",
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "cache_memory",
];

/// Times `--max-steps` steps of `--method`, on sequences of `--max-length` random tokens.
///
/// DPO and KTO pay for their reference passes, as in a first epoch. GRPO samples every completion to its full length,
/// and so does distillation, in every step, unless `--lmbda` is 0.
///
/// The model may be just a `config.json`, or a folder with no weights, which are then random.
/// With `--smoke` it takes only the first step, which shows the memory that is needed.
pub fn bench(config: &TrainConfig, mut on_event: impl FnMut(Event)) -> Result<Benchmark> {
    validate_steps(config)?;
    if processes::must_launch(&config.parallel)? {
        with_defaults(config, &*config.method.implementation(), &mut drop)?;
        return processes::launch(Task::Bench(config.clone()), None, &mut on_event);
    }
    processes::together((&config.model, &config.parallel), &mut on_event, |world, device, events| {
        bench_among(world, device, config, events)
    })
}

fn bench_among(
    world: &'static World,
    (device, description): (Device, String),
    config: &TrainConfig,
    events: Events<'_>,
) -> Result<Benchmark> {
    let method = config.method.implementation();
    // Here `--smoke` means one step, at the full size.
    let (given, config) =
        (config, &with_defaults(&TrainConfig { smoke: false, ..config.clone() }, &*method, events)?);
    warn_of_idle_options(given, &*method, events);
    let dtype = device.precision(config.model.dtype)?;
    let quantization = config.model.quantization.unwrap_or_default();
    let (path, random_weights) = in_turns(world, events, |events| locate(&config.model, events))?;
    let options = config
        .model
        .spread_by(&config.parallel)
        .load_options(quantization, dtype)
        .with_random_weights(random_weights);
    let workload = method.workload(config);
    let purpose = Purpose { trains: true, samples: workload.sampling.is_some() };
    let mut engine = Engine::load_for(purpose, &path, &options, device, &mut |event| events(event.into()))?;
    engine.world = world;
    world.gather(())?;
    match &config.model.adapter {
        Some(folder) => engine.load_adapter(folder)?,
        None => engine.new_adapter(config.lora.config()?, config.seed)?,
    }
    engine.restart(config.seed);
    let teacher = load_teacher(&mut engine, &workload, dtype, events)?;
    let shape = Shape::of(config, &workload);
    let (parameters, flops_per_token) =
        (engine.weights().parameters, flops_per_token(&engine, teacher.as_ref(), &workload, shape));
    let layers: BTreeSet<[usize; 2]> = engine.config().footprint().products.into_iter().collect();

    let mut steps = Steps::new(engine, teacher, config, workload)?;
    events(Event::Notice("warming up".into()));
    let first_step_s = steps.take()?;
    let count =
        config.schedule.max_steps.filter(|steps| *steps > 0).map_or(DEFAULT_STEPS, |steps| steps as usize);
    let step_s = if given.smoke {
        vec![first_step_s]
    } else {
        events(Event::Notice(format!("timing {count} steps")));
        device.captured(|| (0..count).map(|_| steps.take()).collect())?
    };
    let (peak_memory_bytes, results) = (device.peak_memory(), steps.results.clone());
    let untimed = if given.smoke { 0 } else { config.gradient_accumulation_steps };
    let generated_per_s = steps.generated_per_s.get(untimed..).filter(|rates| !rates.is_empty()).map(median);
    let kernels = if given.smoke {
        Vec::new()
    } else {
        let (profiled, times) = profile::profile(|| steps.take());
        kernel_times(times, profiled?)
    };
    let gradient_checkpointing = config.recomputes() != Some(false);
    drop(steps);

    let matmuls = if given.smoke {
        Vec::new()
    } else {
        events(Event::Notice("timing the device's products".into()));
        matmul_rates(device, dtype, shape.rows(), layers)?
    };
    device.warning().into_iter().for_each(|warning| events(Event::Warning(warning)));
    let matmul_peak_tflops = matmuls.iter().map(|rate| rate.tflops).reduce(f64::max);
    let tokens_per_step = shape.tokens() * config.batches_per_step();
    let tokens_per_s = tokens_per_step as f64 / median(&step_s);
    let tflops = tokens_per_s * flops_per_token / 1e12;
    Ok(Benchmark {
        device: description,
        random_weights,
        parameters,
        quantization,
        dtype,
        gradient_checkpointing,
        method: config.method,
        sequence_length: shape.length(),
        generated_per_s,
        tokens_per_step,
        first_step_s,
        step_s,
        steps: results,
        tokens_per_s,
        peak_memory_bytes,
        tflops,
        matmul_peak_tflops,
        share_of_peak: matmul_peak_tflops.map(|peak| tflops / peak / world.size() as f64),
        matmuls,
        kernels,
    })
}

/// The workload's teacher, if it is a model of its own. One on the student's base becomes the `student`'s reference.
fn load_teacher(
    student: &mut Engine,
    workload: &Workload,
    dtype: Precision,
    events: Events<'_>,
) -> Result<Option<Engine>> {
    let Some(teaching) = &workload.teaching else { return Ok(None) };
    let mut separate = None;
    if let Some(model) = &teaching.separate {
        let (path, random_weights) = in_turns(student.world, events, |events| locate(model, events))?;
        let options = model
            .load_options(model.quantization.unwrap_or_default(), dtype)
            .with_random_weights(random_weights);
        let purpose = Purpose { trains: false, samples: false };
        separate = Some(Engine::load_for(purpose, &path, &options, student.device(), &mut |event| {
            events(event.into())
        })?);
    }
    if let Some(folder) = &teaching.adapter {
        separate.as_mut().unwrap_or(student).load_reference(folder)?;
    }
    Ok(separate)
}

fn warn_of_idle_options(config: &TrainConfig, method: &dyn TrainingMethod, events: Events<'_>) {
    let [Value::Object(given), defaults] =
        [config, &TrainConfig::default()].map(|config| serde_json::json!(config))
    else {
        return;
    };
    for (name, value) in given {
        let shapes_adapter = name.contains("lora") && config.model.adapter.is_none();
        let shapes_method = SHAPING.contains(&name.as_str()) && method.uses_option(&name.replace('_', "-"));
        let is_replaced = name == "max_length" && method.workload(config).sampling.is_some();
        let is_used = USED.contains(&name.as_str()) && !is_replaced;
        if value != defaults[&name] && !shapes_adapter && !shapes_method && !is_used {
            events(Event::Warning(format!("--{} has no effect on a benchmark", name.replace('_', "-"))));
        }
    }
}

/// The model's folder or config, and whether it lacks weights.
fn locate(model: &ModelOptions, events: Events<'_>) -> Result<(PathBuf, bool)> {
    let missing = || Error::option("model", "is needed; give a folder, a config.json or a Hub name");
    let name = model.model.as_ref().ok_or_else(missing)?;
    let path = Path::new(name);
    if path.exists() {
        let is_weights =
            |entry: std::fs::DirEntry| entry.path().extension().is_some_and(|it| it == "safetensors");
        return Ok((path.into(), !path.read_dir().into_iter().flatten().flatten().any(is_weights)));
    }
    let mut hub = HubOptions::from_env()?;
    hub.local_files_only |= model.local_files_only;
    hub.revision = model.revision.clone();
    Ok((fetch(name, Needs::Weights, &hub, events)?, false))
}

/// A frozen weight takes part in two products and a trained one in three. Attention has two forward
/// and four backward, over half of all pairs of tokens.
fn flops_per_token(engine: &Engine, teacher: Option<&Engine>, workload: &Workload, shape: Shape) -> f64 {
    let forward = |engine: &Engine| {
        let (model, footprint) = (engine.config(), engine.config().footprint());
        let layers: usize = footprint.products.iter().map(|[outputs, inputs]| outputs * inputs).sum();
        [2 * (layers + model.vocabulary * model.hidden), 2 * shape.length() * footprint.query_width]
    };
    let ([frozen, attention], trained) =
        (forward(engine), engine.adapter().map_or(0, |adapter| adapter.parameters));
    let training = (2 * frozen + 6 * trained + 3 * attention) as f64;
    // The reference's pass, or generation, is one more forward pass. A shared prompt is computed once.
    let passes = if workload.uses_reference || workload.sampling.is_some() { 1.5 } else { 1.0 };
    // Mismatched answers take the policy a forward pass, and the reference half of one.
    let passes = passes + if workload.mismatches_answers { 0.75 } else { 0.0 };
    let teaching = workload.teaching.as_ref().map_or(0, |_| forward(teacher.unwrap_or(engine)).iter().sum());
    (training * passes + teaching as f64) * shape.rows() as f64 / shape.tokens() as f64
}

fn median(values: &[f64]) -> f64 {
    let mut sorted = values.to_vec();
    sorted.sort_by(f64::total_cmp);
    (sorted[(sorted.len() - 1) / 2] + sorted[sorted.len() / 2]) / 2.0
}

fn kernel_times(mut times: profile::Times, step_s: f64) -> Vec<KernelTime> {
    let seconds = step_s - times.values().map(|tally| tally.seconds).sum::<f64>();
    times.insert("other", Tally { calls: 1, seconds, operand_bytes: None });
    let time = |(name, Tally { calls, seconds, operand_bytes }): (&str, _)| KernelTime {
        name: name.into(),
        calls,
        seconds,
        share: seconds / step_s,
        operand_bytes,
    };
    let mut kernels: Vec<_> = times.into_iter().map(time).collect();
    kernels.sort_by(|a, b| b.seconds.total_cmp(&a.seconds));
    kernels
}

/// The model's own products, and then a square one that takes the device a few milliseconds or more.
fn matmul_rates(
    device: Device,
    dtype: Precision,
    rows: usize,
    layers: BTreeSet<[usize; 2]>,
) -> Result<Vec<MatmulRate>> {
    let time = |rows, [outputs, inputs]: [usize; 2]| {
        let flops = device.matmul_rate(rows, [outputs, inputs], dtype)?;
        Ok(MatmulRate { rows, inputs, outputs, tflops: flops / 1e12 })
    };
    let mut rates = layers.into_iter().map(|shape| time(rows, shape)).collect::<Result<Vec<_>>>()?;
    let best = rates.iter().map(|rate| rate.tflops).fold(0.0, f64::max);
    let side = ((best * 1e12 * 0.02).cbrt() as usize).next_power_of_two().clamp(256, 8192);
    rates.push(time(side, [side, side])?);
    Ok(rates)
}
