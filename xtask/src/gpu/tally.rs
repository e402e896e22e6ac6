//! What the simulated driver counts.

use std::collections::BTreeMap;

use serde::Deserialize;

/// Over the profiler's range, or the whole process if it opens none. The driver leaves out a count of zero.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Tally {
    pub launches: BTreeMap<String, u64>,
    /// Of graphs, whose kernels count as launches too.
    pub replays: u64,
    /// By kernels that ran, each byte counted once a launch.
    pub read_bytes: u64,
    pub uploads: u64,
    pub uploaded_bytes: u64,
    pub downloads: u64,
    pub downloaded_bytes: u64,
    /// Those that leave the card idle.
    pub waits: u64,
    /// Waits with work still queued.
    pub throttles: u64,
    pub allocations: u64,
    /// NCCL's calls, and the size of their results.
    pub collectives: u64,
    pub collective_bytes: u64,
    pub most_reserved_bytes: u64,
    pub pinned_bytes: u64,
}

impl Tally {
    pub fn kernels(&self) -> u64 {
        self.launches.values().sum()
    }

    /// The launches that are cuBLASLt's.
    pub fn products(&self) -> u64 {
        self.launches.get("cublasLtMatmul").copied().unwrap_or(0)
    }
}
