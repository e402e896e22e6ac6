//! What a run needs in memory, and how to make it fit.

mod adapter;
mod budget;
mod load;
mod parts;
mod plan;

pub(crate) use budget::{Budget, Fit, recomputation};
pub(crate) use load::Load;
pub use parts::MemoryParts;
pub use plan::MemoryPlan;
