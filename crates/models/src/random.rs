//! Stand-ins for a checkpoint's tensors, so that a shape can be measured without its weights.

use std::hash::{DefaultHasher, Hash, Hasher};

use burn::tensor::TensorData;
use half::bf16;
use nf4_quant::{Mxfp4Matrix, Nf4Matrix};

/// About the largest weight of a freshly initialised model, whose deviation is 0.02.
const BOUND: f32 = 0.035;

fn hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

pub(crate) fn nf4(name: &str, dims: [usize; 2]) -> Nf4Matrix {
    Nf4Matrix::random(dims, BOUND, hash(name))
}

pub(crate) fn mxfp4(name: &str, dims: [usize; 2]) -> Mxfp4Matrix {
    Mxfp4Matrix::random(dims, hash(name))
}

/// Ones for a norm's weight, and otherwise uniform values. They repeat with a prime period, which
/// no row's length shares, so that an embedding is made at the speed of memory.
pub(crate) fn floats(name: &str, shape: &[usize]) -> TensorData {
    const PERIOD: usize = 1_048_573;
    let (count, seed, is_norm) = (shape.iter().product::<usize>(), hash(name), name.ends_with("norm.weight"));
    let value =
        |index| if is_norm { 1.0 } else { (hash((seed, index)) as i32) as f32 / i32::MAX as f32 * BOUND };
    let period: Vec<_> = (0..count.min(PERIOD)).map(|index| bf16::from_f32(value(index))).collect();
    let mut values = period.repeat(count.div_ceil(PERIOD));
    values.truncate(count);
    TensorData::new(values, shape.to_vec())
}
