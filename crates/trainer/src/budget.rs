//! What a run needs in memory, and how to make it fit.

use std::collections::BTreeMap;
use std::fmt;
use std::num::NonZeroUsize;

use lora::LoraConfig;
use models::{Footprint, ModelConfig};
use serde::Serialize;
use tensor_file::TensorFile;

use crate::optimizer_state::Keeping;
use crate::{Error, Method, Optimizer, Precision, Quantization, Result, TrainConfig};

const MIB: f64 = (1 << 20) as f64;
/// Longer passes are no faster, on a CPU and on a GPU, so they are not chosen even if they fit.
const USEFUL_PASS_TOKENS: [usize; 2] = [4096, 16_384];
/// Below this, short passes cost more than recomputation does.
const EFFICIENT_PASS_TOKENS: usize = 512;
/// No shorter `--max-length` is worth suggesting.
const SHORTEST_CONTEXT: usize = 16;
/// The `--mlp-chunk-tokens` to suggest. Each chunk decodes the weights again, which this many tokens repay.
const SUGGESTED_CHUNK_TOKENS: Option<NonZeroUsize> = NonZeroUsize::new(2048);

/// Bytes, by what they are for.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct MemoryParts {
    /// The frozen model.
    pub weights: u64,
    /// The adapter and its gradient, and the reference's copy if there is one.
    pub adapter: u64,
    /// AdamW's moments.
    pub optimizer: u64,
    /// One pass's activations, or GRPO's cache or a save's copies if those are larger.
    pub activations: u64,
    /// The program, the tokenizer, scratch buffers and what the allocator keeps.
    pub overhead: u64,
}

impl MemoryParts {
    /// All of them together.
    pub fn total(&self) -> u64 {
        self.weights + self.adapter + self.optimizer + self.activations + self.overhead
    }

    fn named(&self) -> [(&'static str, u64); 5] {
        let Self { weights, adapter, optimizer, activations, overhead } = *self;
        [
            ("weights", weights),
            ("adapter", adapter),
            ("optimiser", optimizer),
            ("activations", activations),
            ("overhead", overhead),
        ]
    }
}

impl fmt::Display for MemoryParts {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let parts = self.named().map(|(name, bytes)| format!("{name} {}", size(bytes)));
        write!(formatter, "{} ({})", size(self.total()), parts.join(", "))
    }
}

pub(crate) fn size(bytes: u64) -> String {
    match bytes as f64 / MIB {
        small @ ..1024.0 => format!("{small:.0} MiB"),
        large => format!("{:.2} GiB", large / 1024.0),
    }
}

pub(crate) fn recomputation(recomputed: usize, layers: usize) -> String {
    match recomputed {
        0 => "off".into(),
        some if some < layers => format!("on, for {some} of {layers} layers"),
        _ => "on".into(),
    }
}

/// The tokens that go through the model together.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Load {
    /// In the longest example, which no pass can split.
    pub longest: usize,
    /// In the largest batch.
    pub batch: usize,
}

/// How a run uses its memory.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Fit {
    pub load: Load,
    pub recomputed_layers: usize,
    pub pass_tokens: usize,
    pub keeping: Keeping,
    pub parts: MemoryParts,
}

#[derive(Clone)]
pub(crate) struct Budget<'a> {
    pub config: &'a TrainConfig,
    pub model: &'a ModelConfig,
    pub footprint: Footprint,
    pub precision: Precision,
    pub adapter: AdapterSize,
    pub is_gpu: bool,
    /// Unknown on some systems, where anything is taken to fit.
    pub available: Option<u64>,
}

/// What an adapter adds to a run's memory.
#[derive(Clone, Copy, Default)]
pub(crate) struct AdapterSize {
    pub parameters: usize,
    /// The values that a token leaves for the backward pass in all adapted layers: `x·Aᵀ` in each, and
    /// DoRA's unscaled output.
    pub kept: usize,
}

impl AdapterSize {
    /// A new adapter on the model's plain linear layers.
    pub fn of_new(lora: &LoraConfig, footprint: &Footprint) -> Self {
        // Targets that match nothing here get their error from the loaded model, which knows more names.
        let chosen = lora.targets.select(&footprint.linears).unwrap_or_default();
        let mut size = Self::default();
        for (layer, _) in footprint.linears.iter().zip(chosen).filter(|(_, chosen)| *chosen) {
            let [outputs, inputs] = layer.dims;
            size.parameters += lora.rank * (outputs + inputs);
            size.kept += lora.rank + usize::from(lora.decomposed) * outputs;
        }
        size
    }

    /// An adapter in PEFT's file.
    pub fn of_stored(file: &TensorFile) -> Self {
        let mut size = Self::default();
        // A tensor may be there under both of its names.
        let once = |name: &String| Some((name.replacen(".language_model.", ".", 1), file.shape(name)?));
        for (name, shape) in file.names().iter().filter_map(once).collect::<BTreeMap<_, _>>() {
            size.parameters += shape.iter().product::<usize>();
            if name.contains("lora_A") || name.contains("lora_magnitude_vector") {
                size.kept += shape.first().unwrap_or(&0);
            }
        }
        size
    }
}

impl Budget<'_> {
    /// The activations and their gradients at a pass's peak, in values.
    fn pass_values(&self, tokens: usize, recomputed: usize) -> usize {
        let (config, footprint) = (self.config, &self.footprint);
        let (again, kept) = footprint.kept.split_at(recomputed);
        // The last layer's input is counted with the rest of what it keeps.
        let waiting = if config.offload_activations && self.is_gpu { 0 } else { recomputed };
        let inputs = waiting.min(self.model.layers - 1) * self.model.hidden;
        // Layers that are computed again take their turns after the others have been dropped.
        let adapted = self.adapter.kept.div_ceil(self.model.layers);
        let widest = again.iter().max().map_or(0, |values| values + adapted);
        let all_kept = kept.iter().sum::<usize>() + kept.len() * adapted;
        let whole = tokens * (inputs + widest.max(all_kept) + footprint.passing);
        let chunk = config.model.mlp_chunk_tokens.map(NonZeroUsize::get).filter(|chunk| *chunk < tokens);
        let mixer = widest.saturating_sub(footprint.mlp_kept);
        // A mixer's gradients are about as wide as its activations.
        chunk.map_or(whole, |chunk| {
            whole.min(tokens * (inputs + 2 * mixer) + chunk * (footprint.mlp_kept + footprint.passing))
        })
    }

    fn parts(&self, tokens: usize, recomputed: usize, keeping: Keeping) -> MemoryParts {
        let (config, footprint, hidden) = (self.config, &self.footprint, self.model.hidden);
        let (value, parameters) = (self.precision.dtype().size() as f64, self.adapter.parameters as f64);
        let packed = match config.model.quantization.unwrap_or_default() {
            Quantization::Nf4 => 4.127 / 8.0,
            Quantization::Int8 => 1.0,
            Quantization::None => value,
        };
        // The head's slopes and their scaled copy are f32.
        let training = self.pass_values(tokens, recomputed) as f64 * value + (8 * tokens * hidden) as f64;
        let sampling = match config.method {
            Method::Grpo => {
                let completions = config.per_device_train_batch_size * config.gradient_accumulation_steps;
                let rows = completions * config.objective.sampling.max_completion_length + tokens;
                ((rows * footprint.cached) as f64 * value)
                    .min(config.objective.sampling.cache_memory as f64 * MIB)
            }
            Method::Sft | Method::Dpo => 0.0,
        };
        // A save copies the adapter twice, and then the moments, into memory that activations have left.
        let saving = if self.is_gpu { 0.0 } else { 8.0 * parameters };
        let activations = training.max(sampling).max(saving);
        let overhead = if self.is_gpu {
            // The driver's context, one decoded weight or a chunk of logits, and the pool's slack.
            let largest = footprint.products.iter().map(|[outputs, inputs]| outputs * inputs).max();
            let logits = (tokens.min(2048) * self.model.vocabulary) as f64 * value;
            let scratch = logits.min(self.available.map_or(f64::MAX, |bytes| bytes as f64 / 32.0));
            // cubecl's pool answers a tensor of over a thirty-second of the card with a page of a quarter.
            let page =
                self.available.filter(|bytes| (4 * tokens * hidden) as u64 > bytes / 32).unwrap_or(0) / 4;
            500.0 * MIB + scratch.max(largest.unwrap_or(0) as f64 * value) + 0.25 * activations + page as f64
        } else {
            // The program, a tokenizer's tables, and the gaps that glibc leaves.
            40.0 * MIB + 500.0 * self.model.vocabulary as f64 + 0.03 * activations
        };
        let has_reference = config.method != Method::Sft && config.model.adapter.is_some();
        let moments = match keeping {
            Keeping::Full => 8.0,
            Keeping::Packed => 2.016,
            Keeping::Paged => 0.0,
        };
        let dense = footprint.dense
            - if config.model.offload_embeddings && self.is_gpu { footprint.offloadable } else { 0 };
        MemoryParts {
            weights: (footprint.packable as f64 * packed + dense as f64 * value) as u64,
            adapter: (parameters * if has_reference { 12.0 } else { 8.0 }) as u64,
            optimizer: (parameters * moments) as u64,
            activations: activations as u64,
            overhead: overhead as u64,
        }
    }

    fn holds(&self, parts: MemoryParts) -> bool {
        self.available.is_none_or(|bytes| parts.total() <= bytes)
    }

    /// The most tokens that fit in one pass.
    fn capacity(&self, recomputed: usize, keeping: Keeping) -> usize {
        const MOST: usize = 1 << 24;
        let fits = |tokens| self.holds(self.parts(tokens, recomputed, keeping));
        (0..=MOST.ilog2())
            .rev()
            .fold(0, |found, bit| if fits(found | 1 << bit) { found | 1 << bit } else { found })
            .min(MOST)
    }

    /// The ways to keep the optimiser's state, the fastest first.
    fn keepings(&self) -> &'static [Keeping] {
        match self.config.optimizer.optim {
            Optimizer::AdamW => &[Keeping::Full],
            Optimizer::PagedAdamW8Bit if self.is_gpu => &[Keeping::Packed, Keeping::Paged],
            Optimizer::AdamW8Bit | Optimizer::PagedAdamW8Bit => &[Keeping::Packed],
        }
    }

    /// Each count of recomputed layers that the config allows, with each keeping: the fastest first.
    fn ways(&self) -> Vec<(usize, Keeping)> {
        let counts = match self.config.recomputes() {
            Some(false) => 0..=0,
            Some(true) => self.model.layers..=self.model.layers,
            None => 0..=self.model.layers,
        };
        counts.flat_map(|count| self.keepings().iter().map(move |keeping| (count, *keeping))).collect()
    }

    /// The longest example that fits, with every saving that the config allows.
    pub fn longest_context(&self) -> Option<usize> {
        let (recomputed, keeping) = self.ways().pop()?;
        self.available.map(|_| self.capacity(recomputed, keeping))
    }

    /// The fastest way that fits, or else the leanest. What the config gives is never changed.
    pub fn fit(&self, load: Load) -> Fit {
        let (given_tokens, ways) = (self.config.micro_batch_tokens, self.ways());
        let wanted = given_tokens.unwrap_or(EFFICIENT_PASS_TOKENS).min(load.batch).max(load.longest);
        let fitting = ways.iter().find(|(count, keeping)| self.holds(self.parts(wanted, *count, *keeping)));
        let (recomputed_layers, keeping) = *fitting.unwrap_or(&ways[ways.len() - 1]);
        let chosen_tokens =
            self.capacity(recomputed_layers, keeping).min(USEFUL_PASS_TOKENS[usize::from(self.is_gpu)]);
        let pass_tokens = given_tokens.unwrap_or(chosen_tokens.max(load.longest));
        let parts = self.parts(pass_tokens.min(load.batch).max(load.longest), recomputed_layers, keeping);
        Fit { load, recomputed_layers, pass_tokens, keeping, parts }
    }

    /// The fewest of the savings that change no result with which `load` fits, the cheapest first.
    /// If all of them fall short, they come with the length that they allow.
    fn savings_for(&self, load: Load) -> Option<String> {
        let (mut config, mut flags) = (self.config.clone(), Vec::new());
        type Apply = fn(&mut TrainConfig);
        let chunks = format!("--mlp-chunk-tokens {}", SUGGESTED_CHUNK_TOKENS?);
        let savings: [(&str, Apply); 4] = [
            ("--gradient-checkpointing true", |config| config.gradient_checkpointing = Some(true)),
            ("--offload-embeddings", |config| config.model.offload_embeddings = true),
            (&chunks, |config| config.model.mlp_chunk_tokens = SUGGESTED_CHUNK_TOKENS),
            ("--offload-activations", |config| config.offload_activations = true),
        ];
        let mut least = self.fit(load).parts;
        for (flag, apply) in savings {
            let mut leaner = config.clone();
            apply(&mut leaner);
            let parts = Budget { config: &leaner, ..self.clone() }.fit(load).parts;
            if parts.total() < least.total() {
                (config, least) = (leaner, parts);
                flags.push(flag);
            }
            if self.holds(least) {
                return Some(format!("{} (with which it fits)", flags.join(" ")));
            }
        }
        let context = Budget { config: &config, ..self.clone() }.longest_context()?;
        (!flags.is_empty() && (SHORTEST_CONTEXT..load.longest).contains(&context))
            .then(|| format!("{} --max-length {context} (with which it fits)", flags.join(" ")))
    }

    /// Refuses a run that does not fit.
    pub fn require(&self, fit: &Fit) -> Result<()> {
        let Some(available) = self.available.filter(|_| !self.holds(fit.parts)) else {
            return Ok(());
        };
        let config = self.config;
        let context = self.longest_context().filter(|tokens| *tokens >= SHORTEST_CONTEXT);
        let remedies = [
            self.savings_for(fit.load)
                .or((fit.recomputed_layers == 0).then(|| "--gradient-checkpointing true".into())),
            config.micro_batch_tokens.map(|_| "a lower --micro-batch-tokens".into()),
            context.map(|tokens| format!("--max-length {tokens}")),
            (config.model.quantization.unwrap_or_default() != Quantization::Nf4)
                .then(|| "--quantization nf4".into()),
            (fit.keeping == Keeping::Full).then(|| "--optim paged_adamw_8bit".into()),
            Some("a lower --lora-r or a smaller model".to_owned()),
        ];
        let remedies = remedies.into_iter().flatten().collect::<Vec<_>>().join(", ");
        Err(Error::DoesNotFit { needed: fit.parts, available, remedies })
    }
}
