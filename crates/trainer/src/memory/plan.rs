//! A run's memory and length, worked out without loading any weights.

use std::fmt;

use serde::Serialize;

use super::budget::{Budget, recomputation};
use super::communication::Communication;
use super::load::Load;
use super::parts::MemoryParts;
use crate::text::{grouped, size};

/// What a run would need.
#[derive(Debug, Clone, PartialEq, Serialize)]
#[non_exhaustive]
pub struct MemoryPlan {
    /// The memory at its peak, by part.
    pub memory: MemoryParts,
    /// Those parts together.
    pub peak_bytes: u64,
    /// The memory that there is, where that is known.
    pub available_bytes: Option<u64>,
    /// The part of it that is left unused, for the estimate's own error.
    pub margin_bytes: Option<u64>,
    /// Why it would be refused, if it would.
    pub refusal: Option<String>,
    /// Whether layers would be computed again.
    pub gradient_checkpointing: bool,
    /// How many of them.
    pub recomputed_layers: usize,
    /// The model's layers.
    pub layers: usize,
    /// The most tokens in one pass.
    pub micro_batch_tokens: usize,
    /// The longest example that would fit.
    pub longest_context: Option<usize>,
    /// The context that the model states, which may be shorter.
    pub model_context: Option<usize>,
    /// The adapter's parameters.
    pub trainable_parameters: usize,
    /// The optimiser steps, if there is data.
    pub steps: Option<u64>,
    /// What moves between devices, if there are several. All the memory above is that of one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub communication: Option<Communication>,
}

impl fmt::Display for MemoryPlan {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let or_unknown = |text: Option<String>| text.unwrap_or("unknown".into());
        writeln!(formatter, "peak memory: {}", self.memory)?;
        let available = (self.available_bytes.zip(self.margin_bytes))
            .map(|(bytes, margin)| format!("{}, of which {} is kept as a margin", size(bytes), size(margin)));
        writeln!(formatter, "available: {}", or_unknown(available))?;
        writeln!(formatter, "recomputation: {}", recomputation(self.recomputed_layers, self.layers))?;
        writeln!(formatter, "tokens in a pass: up to {}", grouped(self.micro_batch_tokens as u64))?;
        let longest = self.longest_context.map(|tokens| match self.model_context {
            Some(own) if own < tokens => format!("all of the model's {} tokens", grouped(own as u64)),
            _ => format!("{} tokens", grouped(tokens as u64)),
        });
        writeln!(formatter, "longest context that fits: {}", or_unknown(longest))?;
        writeln!(formatter, "trainable parameters: {}", grouped(self.trainable_parameters as u64))?;
        self.communication.iter().try_for_each(|it| writeln!(formatter, "communication: {it}"))?;
        write!(
            formatter,
            "steps: {}",
            self.steps.map_or("unknown without a dataset and its tokenizer".into(), grouped)
        )?;
        match (&self.refusal, self.available_bytes) {
            (Some(refusal), _) => write!(formatter, "\n{refusal}"),
            (None, Some(_)) => write!(
                formatter,
                "\nit fits; unless you set them, recomputation and passes are chosen to use the memory"
            ),
            (None, None) => Ok(()),
        }
    }
}

impl MemoryPlan {
    pub(crate) fn new(budget: &Budget<'_>, load: Load, steps: Option<u64>) -> Self {
        let fit = budget.fit(load);
        Self {
            memory: fit.parts,
            peak_bytes: fit.parts.total(),
            available_bytes: budget.available,
            margin_bytes: budget.margin(),
            refusal: budget.require(&fit).err().map(|refusal| refusal.to_string()),
            gradient_checkpointing: fit.recomputed_layers > 0,
            recomputed_layers: fit.recomputed_layers,
            layers: budget.model.layers,
            micro_batch_tokens: fit.pass_tokens,
            longest_context: budget.longest_pass().map(|tokens| budget.workload.longest_in(tokens)),
            model_context: budget.model.context,
            trainable_parameters: budget.adapter.parameters,
            steps,
            communication: Communication::of(budget, &fit),
        }
    }
}
