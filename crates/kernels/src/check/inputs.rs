//! Seeded operands.

use burn::tensor::backend::Backend;
use burn::tensor::{DType, Tensor, TensorData};

use crate::dropout::mix64;
use crate::floats;

/// Makes the same numbers on any backend.
pub(super) struct Inputs<B: Backend> {
    state: u64,
    pub device: B::Device,
    /// Activations are rounded to this type, so that both runs start from equal values.
    precision: DType,
    /// Whether these are for the reference's run, which stores activations as f32.
    pub for_reference: bool,
}

impl<B: Backend> Inputs<B> {
    pub fn new(seed: usize, device: B::Device, precision: DType, for_reference: bool) -> Self {
        Self { state: seed as u64, device, precision, for_reference }
    }

    pub fn next(&mut self) -> u64 {
        self.state = mix64(self.state);
        self.state
    }

    /// Uniform values in `-bound..bound`.
    fn values(&mut self, count: usize, bound: f32) -> Vec<f32> {
        (0..count).map(|_| ((self.next() >> 40) as f32 / 8_388_608.0 - 1.0) * bound).collect()
    }

    /// A matrix in the activations' type.
    pub fn matrix(&mut self, shape: [usize; 2], bound: f32) -> Tensor<B, 2> {
        let rounded =
            TensorData::new(self.values(shape[0] * shape[1], bound), shape).convert_dtype(self.precision);
        Tensor::from_data(
            rounded,
            (&self.device, if self.for_reference { DType::F32 } else { self.precision }),
        )
    }

    /// A flat f32 buffer.
    pub fn flat(&mut self, count: usize, bound: f32) -> Tensor<B, 1> {
        floats(self.values(count, bound), [count], DType::F32, &self.device)
    }
}
