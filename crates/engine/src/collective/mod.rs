//! Several processes, each with a device of its own.
//!
//! NCCL moves tensors between GPUs, and MPI between CPUs. The few bytes of counts and status go by MPI too, or else
//! through the connections on which the processes met, so that a card that has failed can still say so.

mod join;
mod mpi;
#[cfg(feature = "cuda")]
mod nccl;
mod placement;
mod rendezvous;
mod shards;
mod world;

use std::time::Duration;

use burn::tensor::backend::Backend;
use burn::tensor::{Int, Tensor};

pub use mpi::MpiLauncher;
pub(crate) use mpi::describe as describe_mpi;
pub use placement::Placement;
pub(crate) use shards::ShardedWeights;
pub use world::World;

/// How long the others still wait for a process, once one of them knows that the job is broken.
const GRACE: Duration = Duration::from_secs(5);

/// Carries small messages, and knows who has sent none.
trait Link: Send + Sync {
    /// Every process's message, by rank. The error names those that are gone, or take longer than `patience`.
    fn exchange(&self, own: &[u8], patience: Duration) -> Result<Vec<Vec<u8>>, String>;

    /// Whether a process is known to be gone.
    #[cfg_attr(not(feature = "cuda"), allow(dead_code))]
    fn has_lost(&self) -> bool {
        false
    }
}

/// Moves tensors between devices. All processes must make the same calls in the same order.
///
/// No call fails by itself: its result then holds anything, and the next exchange of messages reports the cause.
pub(crate) trait Collective<B: Backend>: Send + Sync {
    /// The sum of every process's f32 `values`.
    fn sum(&self, values: Tensor<B, 1>) -> Tensor<B, 1>;

    /// Makes room for gathers of up to `words` in each of two slots.
    fn reserve(&self, _words: usize, _device: &B::Device) {}

    /// Starts to join every process's `shard` in `slot`, beside later work.
    fn start_gather(&self, shard: &Tensor<B, 1, Int>, slot: usize);

    /// What was last gathered in `slot`, from its start on. It holds until that slot's next gather.
    fn finish_gather(&self, slot: usize) -> Tensor<B, 1, Int>;
}

/// "process 1", or "processes 1, 3".
fn named(ranks: &[usize]) -> String {
    let numbers = ranks.iter().map(usize::to_string).collect::<Vec<_>>().join(", ");
    format!("{} {numbers}", if ranks.len() == 1 { "process" } else { "processes" })
}

fn stalled(ranks: &[usize]) -> String {
    format!("{} stalled, and kept the others waiting for longer than --ddp-timeout", named(ranks))
}
