//! The refusal of a run that does not fit, with the options that would make it fit.

use std::num::NonZeroUsize;

use engine::{MomentStorage, Optimizer};

use super::budget::{Budget, Fit};
use super::load::Load;
use super::parts::MemoryParts;
use crate::text::size;
use crate::{Error, Quantization, Result, TrainConfig};

/// No shorter `--max-length` is worth suggesting.
const SHORTEST_CONTEXT: usize = 16;

/// Options as they are typed, and what they do to a config.
type Change = (&'static str, fn(&mut TrainConfig));

/// These and the chunks change no result.
const RECOMPUTE: Change =
    ("--gradient-checkpointing true", |config| config.gradient_checkpointing = Some(true));
const EMBEDDINGS: Change = ("--offload-embeddings", |config| config.model.offload_embeddings = true);
const ACTIVATIONS: Change = ("--offload-activations", |config| config.offload_activations = true);
/// Each chunk decodes the weights again, so the larger is tried first.
const CHUNKS: [Change; 2] = [
    ("--mlp-chunk-tokens 2048", |config| config.model.mlp_chunk_tokens = NonZeroUsize::new(2048)),
    ("--mlp-chunk-tokens 512", |config| config.model.mlp_chunk_tokens = NonZeroUsize::new(512)),
];
const NF4: Change = ("--quantization nf4", |config| config.model.quantization = Some(Quantization::Nf4));
const PAGED: Change =
    ("--optim paged_adamw_8bit", |config| config.optimizer.optim = Optimizer::PagedAdamW8Bit);

impl Budget<'_> {
    /// Refuses a run that does not fit, or cannot be split as it asks.
    pub fn require(&self, fit: &Fit) -> Result<()> {
        if self.config.parallel.shards() && self.sharded_bytes() == 0 {
            return Err(Error::option(
                "shard-weights",
                "splits NF4 weights, and this run has none; use --quantization nf4",
            ));
        }
        let Some((available, margin)) = self.available.zip(self.margin()).filter(|_| !self.holds(fit.parts))
        else {
            return Ok(());
        };
        Err(Error::DoesNotFit {
            needed: fit.parts.total(),
            parts: fit.parts.listed(),
            available,
            margin,
            remedies: self.remedies(fit).join(", or "),
        })
    }

    fn remedies(&self, fit: &Fit) -> Vec<String> {
        let (config, load) = (self.config, fit.load);
        let can_pack =
            self.footprint.packable > 0 && config.model.quantization.unwrap_or_default() != Quantization::Nf4;
        let roundings = [can_pack.then_some(NF4), (fit.storage == MomentStorage::Full).then_some(PAGED)];
        let roundings: Vec<_> = roundings.into_iter().flatten().collect();
        let mut rounded: Vec<_> = roundings.iter().filter_map(|one| self.enough(&[*one], load)).collect();
        if rounded.is_empty() && roundings.len() > 1 {
            rounded.extend(self.enough(&roundings, load));
        }
        let (lossless, shorter) = (self.enough(&[], load), self.shorter(load));
        rounded.retain(|set| lossless.as_ref().is_none_or(|lossless| !set.ends_with(lossless)));
        let sets: Vec<_> = lossless.into_iter().chain(rounded).chain(shorter).collect();

        let unadapted = MemoryParts { adapter: 0, optimizer: 0, ..fit.parts };
        let lower_rank = match self.holds(unadapted) {
            true => Some("a lower --lora-r"),
            false => (sets.is_empty() && self.holds(self.least_parts()))
                .then_some("a lower --lora-r with a shorter --max-length"),
        };
        let others = [
            self.smaller_checkpoint(),
            self.teacher
                .filter(|teacher| teacher.is_separate)
                .map(|_| "a smaller or more quantised teacher".into()),
            (self.is_gpu && config.parallel.devices() > 1 && !config.parallel.shard_weights)
                .then(|| "--shard-weights".into()),
            lower_rank.map(String::from),
            Some("a smaller model".into()),
        ];
        let sets = sets.into_iter().map(|flags| format!("{flags} (with which it fits)"));
        sets.chain(others.into_iter().flatten()).collect()
    }

    /// What no rank and no length can save.
    fn least_parts(&self) -> MemoryParts {
        let parts = self.fit(Load { longest: SHORTEST_CONTEXT, batch: SHORTEST_CONTEXT }).parts;
        MemoryParts { adapter: 0, optimizer: 0, activations: 0, ..parts }
    }

    /// `changes`, and the fewest savings beside them with which `load` fits. If all of those fall short, they come
    /// with the length that they allow.
    fn enough(&self, changes: &[Change], load: Load) -> Option<String> {
        let [large, small] = CHUNKS.map(|chunk| self.saving(changes, chunk, load));
        for (config, flags) in [&large, &small] {
            if self.holds(Budget { config, ..self.clone() }.fit(load).parts) {
                return Some(flags.clone());
            }
        }
        let (config, flags) = small;
        let shorter = Budget { config: &config, ..self.clone() }.shorter(load)?;
        (!flags.is_empty()).then(|| format!("{flags} {shorter}"))
    }

    /// The config and its new flags after `changes`, and after each saving that helps until `load` fits.
    fn saving(&self, changes: &[Change], chunk: Change, load: Load) -> (TrainConfig, String) {
        let parts_with = |config: &TrainConfig| Budget { config, ..self.clone() }.fit(load).parts;
        let mut config = self.config.clone();
        changes.iter().for_each(|(_, apply)| apply(&mut config));
        let mut flags: Vec<_> = changes.iter().map(|(flag, _)| *flag).collect();
        let mut least = parts_with(&config);
        // The cheapest is first.
        for (flag, apply) in [RECOMPUTE, EMBEDDINGS, chunk, ACTIVATIONS] {
            let mut leaner = config.clone();
            apply(&mut leaner);
            let parts = parts_with(&leaner);
            if !self.holds(least) && parts.total() < least.total() {
                (config, least) = (leaner, parts);
                flags.push(flag);
            }
        }
        (config, flags.join(" "))
    }

    /// The limits on examples, completions and micro-batches with which `load` fits.
    fn shorter(&self, load: Load) -> Option<String> {
        let (tokens, workload) = (self.longest_pass()?, self.workload);
        let completion = workload.sampling.as_ref().map(|sampling| sampling.max_completion_length);
        let (own, allowed) = (workload.longest_in(load.longest), workload.longest_in(tokens));
        // Of a prompt and its completion, the longer gives way first.
        let allowed = if completion.is_some() { allowed.max(tokens / 2) } else { allowed };
        if allowed < SHORTEST_CONTEXT {
            return None;
        }
        let option = if workload.max_prompt_length.is_some() { "max-prompt-length" } else { "max-length" };
        let left = tokens - own.min(allowed);
        let splits_too_little = self.config.micro_batch_tokens.is_some_and(|given| given > tokens);
        let flags = [
            (allowed < own).then(|| format!("--{option} {allowed}")),
            completion.filter(|given| left < *given).map(|_| format!("--max-completion-length {left}")),
            splits_too_little.then(|| format!("--micro-batch-tokens {tokens}")),
        ];
        flags.into_iter().flatten().reduce(|first, second| format!("{first} {second}"))
    }

    /// A checkpoint that is quantised already may have left much as floats.
    fn smaller_checkpoint(&self) -> Option<String> {
        let [own, least] = [&self.footprint, &self.model.footprint()].map(|footprint| {
            footprint.weight_bytes(models::Quantization::Nf4, self.precision.dtype()) as u64
        });
        (self.footprint.packable == 0 && own > least + least / 8).then(|| {
            format!(
                "the unquantised checkpoint (which takes {} in NF4; this one is used as it is)",
                size(least)
            )
        })
    }
}
