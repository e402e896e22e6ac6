//! What a run needs in memory, and how to make it fit.

mod adapter;
mod budget;
mod communication;
mod load;
mod parts;
mod plan;
mod remedies;
mod teacher;

pub(crate) use budget::{Budget, Fit, recomputation};
pub use communication::Communication;
pub(crate) use load::Load;
pub use parts::MemoryParts;
pub use plan::MemoryPlan;
