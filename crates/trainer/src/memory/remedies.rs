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

/// These change no result. The cheapest is first.
const SAVINGS: [Change; 4] = [
    ("--gradient-checkpointing true", |config| config.gradient_checkpointing = Some(true)),
    ("--offload-embeddings", |config| config.model.offload_embeddings = true),
    // Each chunk decodes the weights again, which this many tokens repay.
    ("--mlp-chunk-tokens 2048", |config| config.model.mlp_chunk_tokens = NonZeroUsize::new(2048)),
    ("--offload-activations", |config| config.offload_activations = true),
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
        let others = [
            self.shorter(load),
            self.smaller_checkpoint(),
            self.teacher
                .filter(|teacher| teacher.is_separate)
                .map(|_| "a smaller or more quantised teacher".into()),
            (self.is_gpu && config.parallel.devices() > 1 && !config.parallel.shard_weights)
                .then(|| "--shard-weights".into()),
            self.holds(MemoryParts { adapter: 0, optimizer: 0, ..fit.parts })
                .then(|| "a lower --lora-r".into()),
            Some("a smaller model".into()),
        ];
        self.enough(&[], load).into_iter().chain(rounded).chain(others.into_iter().flatten()).collect()
    }

    /// `changes`, and the fewest savings beside them with which `load` fits. If all of those fall short, they come
    /// with the length that they allow.
    fn enough(&self, changes: &[Change], load: Load) -> Option<String> {
        let parts_with = |config: &TrainConfig| Budget { config, ..self.clone() }.fit(load).parts;
        let mut config = self.config.clone();
        changes.iter().for_each(|(_, apply)| apply(&mut config));
        let mut flags: Vec<_> = changes.iter().map(|(flag, _)| *flag).collect();
        let mut least = parts_with(&config);
        for (flag, apply) in SAVINGS {
            let mut leaner = config.clone();
            apply(&mut leaner);
            let parts = parts_with(&leaner);
            if !self.holds(least) && parts.total() < least.total() {
                (config, least) = (leaner, parts);
                flags.push(flag);
            }
        }
        let flags = flags.join(" ");
        if self.holds(least) {
            return Some(format!("{flags} (with which it fits)"));
        }
        let shorter = Budget { config: &config, ..self.clone() }.shorter(load)?;
        (!flags.is_empty()).then(|| format!("{flags} {shorter} (with which it fits)"))
    }

    /// The limits on examples and on micro-batches with which `load` fits.
    fn shorter(&self, load: Load) -> Option<String> {
        let tokens = self.longest_pass()?;
        let length = Some(self.workload.longest_in(tokens)).filter(|length| *length >= SHORTEST_CONTEXT)?;
        let option =
            if self.workload.max_prompt_length.is_some() { "max-prompt-length" } else { "max-length" };
        let splits_too_little = self.config.micro_batch_tokens.is_some_and(|given| given > tokens);
        let flags = [
            (tokens < load.longest).then(|| format!("--{option} {length}")),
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
