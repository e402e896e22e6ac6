//! The driver's entry points, as far as cubecl and temper call them.
//!
//! Each is as unsafe as its namesake: pointers must be what NVIDIA's documentation says.

#![allow(non_snake_case)]

mod copy;
mod device;
mod graph;
mod launch;
mod memory;
mod status;
mod stream;
#[cfg(test)]
pub mod tests;

pub use device::current_card;
