//! The GPU tasks: checking the kernels with no card, and packing them for a host that has one.

pub mod bundle;
pub mod check;
pub mod counts;
mod faults;
mod first_contact;
mod generation;
mod header;
mod real_model;
mod results;
mod rig;
pub mod shapes;
mod spills;
mod tally;
mod tools;

pub use header::check_nccl as check_nccl_header;
pub use rig::{Rig, fixture};

/// The program that these tasks need has every backend.
pub const FEATURES: [&str; 2] = ["--features", "wgpu"];
