//! A run's memory, by what it is for.

use std::fmt;

use serde::Serialize;

use crate::text::size;

/// Bytes, by what they are for.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct MemoryParts {
    /// The frozen model, and a teacher if there is one.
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

    pub(super) fn listed(&self) -> String {
        let Self { weights, adapter, optimizer, activations, overhead } = *self;
        let named = [
            ("weights", weights),
            ("adapter", adapter),
            ("optimiser", optimizer),
            ("activations", activations),
            ("overhead", overhead),
        ];
        named.map(|(name, bytes)| format!("{name} {}", size(bytes))).join(", ")
    }
}

impl fmt::Display for MemoryParts {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} ({})", size(self.total()), self.listed())
    }
}
