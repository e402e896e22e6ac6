//! The estimate of a run's memory, and the search for the fastest way that fits.

use std::num::NonZeroUsize;
use std::path::Path;

use engine::{Device, MomentStorage, World};
use lora::LoraConfig;
use models::{Footprint, ModelConfig};

use super::adapter::AdapterSize;
use super::load::Load;
use super::parts::MemoryParts;
use super::teacher::TeacherSize;
use crate::inputs::ModelSource;
use crate::job::Job;
use crate::methods::Workload;
use crate::{DeviceChoice, Precision, Quantization, Result, TrainConfig};

const MIB: f64 = (1 << 20) as f64;
/// A plan leaves one part in this many of the memory unused, for the estimate's own error.
const MARGIN_DIVISOR: u64 = 32;
/// What NVIDIA's driver takes as a process starts, on a card of middling size.
const CONTEXT_BYTES: f64 = 400.0 * MIB;
/// What it takes later: the kernels' code, and cuBLASLt's own and its workspace.
const LIBRARY_BYTES: f64 = 100.0 * MIB;
/// What NCCL is taken to need, until it has started and the free memory shows it.
const NCCL_BYTES: f64 = 200.0 * MIB;
/// Longer passes are no faster, on a CPU and on a GPU, so they are not chosen even if they fit.
const USEFUL_PASS_TOKENS: [usize; 2] = [4096, 16_384];
/// Below this, short passes cost more than recomputation does.
const EFFICIENT_PASS_TOKENS: usize = 512;

pub(crate) fn recomputation(recomputed: usize, layers: usize) -> String {
    match recomputed {
        0 => "off".into(),
        some if some < layers => format!("on, for {some} of {layers} layers"),
        _ => "on".into(),
    }
}

/// How a run uses its memory.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Fit {
    pub load: Load,
    pub recomputed_layers: usize,
    pub pass_tokens: usize,
    pub storage: MomentStorage,
    pub parts: MemoryParts,
}

#[derive(Clone)]
pub(crate) struct Budget<'a> {
    pub config: &'a TrainConfig,
    pub workload: &'a Workload,
    pub model: &'a ModelConfig,
    pub footprint: Footprint,
    pub precision: Precision,
    pub adapter: AdapterSize,
    pub teacher: Option<TeacherSize>,
    pub is_gpu: bool,
    /// Unknown on some systems, where anything is taken to fit.
    pub available: Option<u64>,
}

impl<'a> Budget<'a> {
    /// For a run whose data has been read. `None` stands for a GPU that is not there.
    pub fn of_job(job: &'a Job, source: &'a ModelSource, device: Option<Device>) -> Result<Self> {
        let lora = if job.config.model.adapter.is_none() {
            job.foreseen_adapter(source)?
        } else {
            LoraConfig::default()
        };
        let weights = source.weights_at_hand();
        Self::new(&job.config, &job.workload, (&source.config, weights.as_deref()), &lora, device)
    }

    /// `weights` is the model's folder, if they are at hand. `lora` is for a run with no adapter yet.
    pub fn new(
        config: &'a TrainConfig,
        workload: &'a Workload,
        (model, weights): (&'a ModelConfig, Option<&Path>),
        lora: &LoraConfig,
        device: Option<Device>,
    ) -> Result<Self> {
        let (footprint, asked) = (model.checkpoint_footprint(weights), config.model.dtype);
        let active = model.router().map_or(1, |router| router.active);
        let adapter = match &config.model.adapter {
            Some(folder) => AdapterSize::of_stored(folder, &footprint, active)?,
            None => AdapterSize::of_new(lora, &footprint, active)?,
        };
        // The processes on a machine share its memory, unless each has a card.
        let on_machine = config.parallel.nproc_per_node.unwrap_or(1).max(World::joined().local_size());
        let sharers = if device == Some(Device::Cpu) { on_machine as u64 } else { 1 };
        let precision = device
            .map_or(Ok(asked.unwrap_or(Precision::Bf16)), |device| device.precision_for(model, asked))?;
        let teacher =
            workload.teaching.as_ref().map(|it| TeacherSize::of(it, (model, &footprint), precision));
        Ok(Self {
            precision,
            teacher: teacher.transpose()?,
            is_gpu: device != Some(Device::Cpu),
            available: config
                .memory
                .map(|memory| memory.0)
                .or_else(|| Some(device?.memory_available()? / sharers)),
            config,
            workload,
            model,
            footprint,
            adapter,
        })
    }

    /// The part of the available memory that no plan uses.
    pub fn margin(&self) -> Option<u64> {
        self.available.map(|bytes| bytes / MARGIN_DIVISOR)
    }

    /// The packed weights, if the devices split them.
    pub(super) fn sharded_bytes(&self) -> usize {
        let (footprint, dtype) = (&self.footprint, self.precision.dtype());
        let quantization = self.config.model.quantization.unwrap_or_default();
        let is_nf4 = quantization == Quantization::Nf4 || footprint.packable == 0;
        let packed =
            footprint.weight_bytes(quantization.for_loader(), dtype) - footprint.dense * dtype.size();
        // What is packed already, beside weights that are yet to be, is MXFP4, which stays whole.
        let packed = packed - if footprint.packable > 0 { footprint.packed_bytes } else { 0 };
        if self.config.parallel.shards() && is_nf4 { packed } else { 0 }
    }

    /// A token's share of a GPU's working memory for the delta rule, in values.
    fn delta_values(&self) -> usize {
        let Some(work) = self.footprint.delta_work.filter(|_| self.is_gpu) else { return 0 };
        // With CUDA, bf16 means a card that has the chunked kernels.
        let is_chunked = self.precision == Precision::Bf16 && self.config.model.device != DeviceChoice::Wgpu;
        let bytes = work.chunked_bytes.filter(|_| is_chunked).unwrap_or(work.looped_bytes);
        work.gradients + bytes / self.precision.dtype().size()
    }

    /// The activations and their gradients at a pass's peak, in values.
    fn pass_values(&self, tokens: usize, recomputed: usize) -> usize {
        let (config, footprint) = (self.config, &self.footprint);
        let (again, kept) = footprint.kept.split_at(recomputed);
        // The last layer's input is counted with the rest of what it keeps. One that is offloaded is on its way.
        let waiting = if config.offload_activations && self.is_gpu { recomputed.min(1) } else { recomputed };
        let inputs = waiting.min(self.model.layers - 1) * self.model.hidden + footprint.lasting;
        // Layers that are computed again take their turns after the others have been dropped.
        let adapted = self.adapter.kept.div_ceil(self.model.layers);
        let widest = again.iter().max().map_or(0, |values| values + adapted);
        let all_kept = kept.iter().sum::<usize>() + kept.len() * adapted;
        let whole = tokens * (inputs + widest.max(all_kept) + footprint.passing.max(self.delta_values()));
        let chunk = config.model.mlp_chunk_tokens.map(NonZeroUsize::get).filter(|chunk| *chunk < tokens);
        let mixer = widest.saturating_sub(footprint.mlp_kept);
        // A mixer's gradients are about as wide as its activations.
        chunk.map_or(whole, |chunk| {
            let passing = mixer.max(self.delta_values());
            whole.min(tokens * (inputs + mixer + passing) + chunk * (footprint.mlp_kept + footprint.passing))
        })
    }

    fn parts(&self, tokens: usize, recomputed: usize, storage: MomentStorage) -> MemoryParts {
        let (config, footprint, hidden) = (self.config, &self.footprint, self.model.hidden);
        let (value, parameters) = (self.precision.dtype().size() as f64, self.adapter.parameters as f64);
        // The head's gradients and their scaled copy are f32.
        let training = self.pass_values(tokens, recomputed) as f64 * value + (8 * tokens * hidden) as f64;
        let training = training + self.adapter.copied as f64 * value + self.adapter.scratch_bytes as f64;
        let (quantization, dtype) = (config.model.quantization.unwrap_or_default(), self.precision.dtype());
        let offloaded =
            if config.model.offload_embeddings && self.is_gpu { footprint.offloadable } else { 0 };
        let (devices, sharded) = (config.parallel.devices(), self.sharded_bytes());
        let unsharded =
            footprint.weight_bytes(quantization.for_loader(), dtype) - offloaded * dtype.size() - sharded;
        // One layer is whole while the next is gathered, and the CPU unpacks a copy.
        let whole_layers = if self.is_gpu { 2 } else { 3 };
        let on_host = if self.is_gpu { 0 } else { 2 * footprint.on_host };
        let weights =
            (on_host + unsharded + sharded / devices + whole_layers * sharded / self.model.layers) as u64;
        let weights = weights + self.teacher.map_or(0, |teacher| teacher.bytes);
        let sampling = self.workload.sampling.as_ref().map_or(0.0, |sampling| {
            let rows = self.workload.examples.div_ceil(devices)
                * self.workload.sequences
                * sampling.max_completion_length
                + tokens;
            // With no size given, the cache takes a quarter of what is free. On a GPU it takes more if it can, which
            // cannot keep a run from fitting.
            let quarter =
                self.available.map_or(1024.0 * MIB, |bytes| bytes.saturating_sub(weights) as f64 / 4.0);
            let most = sampling.cache_memory.map_or(quarter, |given| given as f64 * MIB);
            ((rows * footprint.cached) as f64 * value).min(most)
        });
        // A save copies the adapter twice, and then the moments, into memory that activations have left.
        let saving = if self.is_gpu { 0.0 } else { 8.0 * parameters };
        let training =
            self.teacher.map_or(training, |teacher| teacher.activations(tokens, training, self.is_gpu));
        let activations = training.max(sampling).max(saving);
        let overhead = if self.is_gpu {
            // A card's free memory is measured with the context already there, and `--memory` must hold it.
            let context = if config.memory.is_some() { CONTEXT_BYTES } else { 0.0 };
            // One decoded weight or a chunk of logits, and the pool's slack.
            let largest = footprint.products.iter().map(|[outputs, inputs]| outputs * inputs).max();
            let logits = (tokens.min(2048) * self.model.vocabulary) as f64 * value;
            let scratch = logits.min(self.available.map_or(f64::MAX, |bytes| bytes as f64 / 32.0));
            let nccl = if devices > 1 && World::joined().size() == 1 { NCCL_BYTES } else { 0.0 };
            context
                + nccl
                + LIBRARY_BYTES
                + scratch.max(largest.unwrap_or(0) as f64 * value)
                + 0.25 * activations
        } else {
            // The program, a tokenizer's tables, and the gaps that glibc leaves.
            40.0 * MIB + 500.0 * self.model.vocabulary as f64 + 0.03 * activations
        };
        let has_reference =
            self.workload.uses_reference && (config.model.adapter.is_some() || !config.lora.starts_as_base());
        let moments = match storage {
            MomentStorage::Full => 8.0,
            MomentStorage::Packed => 2.016,
            MomentStorage::Paged => 0.0,
        };
        MemoryParts {
            weights,
            adapter: (parameters * if has_reference { 12.0 } else { 8.0 }
                + self.adapter.frozen as f64 * value) as u64,
            optimizer: (parameters * moments) as u64,
            activations: activations as u64,
            overhead: overhead as u64,
        }
    }

    pub(super) fn holds(&self, parts: MemoryParts) -> bool {
        self.available.zip(self.margin()).is_none_or(|(bytes, margin)| parts.total() <= bytes - margin)
    }

    /// The most tokens that fit in one pass.
    fn capacity(&self, recomputed: usize, storage: MomentStorage) -> usize {
        const MOST: usize = 1 << 24;
        let fits = |tokens| self.holds(self.parts(tokens, recomputed, storage));
        (0..=MOST.ilog2())
            .rev()
            .fold(0, |found, bit| if fits(found | 1 << bit) { found | 1 << bit } else { found })
            .min(MOST)
    }

    /// The ways to keep the optimiser's state, the fastest first.
    fn storages(&self) -> &'static [MomentStorage] {
        match self.config.optimizer.optim.storage() {
            MomentStorage::Full => &[MomentStorage::Full],
            MomentStorage::Paged if self.is_gpu => &[MomentStorage::Packed, MomentStorage::Paged],
            MomentStorage::Packed | MomentStorage::Paged => &[MomentStorage::Packed],
        }
    }

    /// Each count of recomputed layers that the config allows, with each storage: the fastest first.
    fn ways(&self) -> Vec<(usize, MomentStorage)> {
        let counts = match self.config.recomputes() {
            Some(false) => 0..=0,
            Some(true) => self.model.layers..=self.model.layers,
            None => 0..=self.model.layers,
        };
        counts.flat_map(|count| self.storages().iter().map(move |storage| (count, *storage))).collect()
    }

    /// The most tokens in a pass, with every saving that the config allows.
    pub fn longest_pass(&self) -> Option<usize> {
        let (recomputed, storage) = self.ways().pop()?;
        self.available.map(|_| self.capacity(recomputed, storage))
    }

    /// The fastest way that fits, or else the leanest. What the config gives is never changed.
    pub fn fit(&self, load: Load) -> Fit {
        let (given_tokens, ways) = (self.config.micro_batch_tokens, self.ways());
        let wanted = given_tokens.unwrap_or(EFFICIENT_PASS_TOKENS).min(load.batch).max(load.longest);
        let fitting = ways.iter().find(|(count, storage)| self.holds(self.parts(wanted, *count, *storage)));
        let (recomputed_layers, storage) = *fitting.unwrap_or(&ways[ways.len() - 1]);
        let chosen_tokens =
            self.capacity(recomputed_layers, storage).min(USEFUL_PASS_TOKENS[usize::from(self.is_gpu)]);
        let pass_tokens = given_tokens.unwrap_or(chosen_tokens.max(load.longest));
        let parts = self.parts(pass_tokens.min(load.batch).max(load.longest), recomputed_layers, storage);
        Fit { load, recomputed_layers, pass_tokens, storage, parts }
    }
}
