//! cuBLASLt, as its header and manual describe it: column-major products with sums in f32.

#![allow(non_snake_case)]

mod algorithm;
mod entry;
mod multiply;
mod problem;
mod sys;
#[cfg(test)]
mod tests;
