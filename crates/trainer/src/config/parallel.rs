//! Several devices.

use std::time::Duration;

use clap::{ArgAction, Args};
use engine::Placement;
use serde::{Deserialize, Serialize};

use super::require;
use crate::Result;

const MOST_PROCESSES: usize = 256;
/// LLaMA-Factory's recipes ask for nearly six years.
const LONGEST_TIMEOUT: u64 = 100 * 365 * 24 * 60 * 60;

/// How a run is spread over devices. Under torchrun, srun or mpiexec, the launcher says how many there are.
#[derive(Debug, Clone, PartialEq, Args, Serialize, Deserialize)]
#[command(about = None, long_about = None, next_help_heading = "Several devices")]
#[serde(default)]
#[non_exhaustive]
pub struct ParallelOptions {
    /// Start this many processes on this machine, each with a GPU of its own. A step's batch is per device, times
    /// accumulation, times devices
    #[arg(long, value_name = "N")]
    pub nproc_per_node: Option<usize>,

    /// Split the NF4 weights among the devices, for a model that fits on none. It implies --gradient-checkpointing
    #[arg(long, value_name = "BOOL", action = ArgAction::Set, num_args = 0..=1, default_value_t, default_missing_value = "true")]
    pub shard_weights: bool,

    /// How long a process may keep the others waiting before the job ends
    #[arg(long, value_name = "SECONDS", default_value_t = 1800)]
    pub ddp_timeout: u64,

    /// All processes, on all machines, once they have been counted.
    #[arg(skip)]
    #[serde(skip)]
    devices: Option<usize>,
}

impl ParallelOptions {
    /// Checks the options, and counts the devices.
    pub(crate) fn resolve(&mut self) -> Result<()> {
        let (own, seconds) = (self.nproc_per_node.unwrap_or(1), self.ddp_timeout);
        require((1..=MOST_PROCESSES).contains(&own), "nproc-per-node", own, "from 1 to 256")?;
        require(
            (1..=LONGEST_TIMEOUT).contains(&seconds),
            "ddp-timeout",
            seconds,
            "from a second to a century",
        )?;
        self.devices = Some(Placement::from_env()?.map_or(own, |placement| placement.size));
        Ok(())
    }

    /// The devices of a run, as its method sees the config.
    pub fn devices(&self) -> usize {
        self.devices.or(self.nproc_per_node).unwrap_or(1)
    }

    /// Whether the weights are split. One device holds them all.
    pub(crate) fn shards(&self) -> bool {
        self.shard_weights && self.devices() > 1
    }

    pub(crate) fn idle_option(&self) -> Option<String> {
        (self.shard_weights && !self.shards())
            .then(|| "--shard-weights has no effect on one device; add --nproc-per-node".into())
    }

    pub(crate) fn patience(&self) -> Duration {
        Duration::from_secs(self.ddp_timeout)
    }
}
