//! A case's seeded operands, and its results.

use burn::tensor::backend::Backend;
use burn::tensor::{DType, Tensor, TensorData};

use crate::dropout::mix64;
use crate::{Weight, floats};

/// Makes the same numbers on any backend. The `REFERENCE` run stores activations as f32. That is a
/// constant so that the references are compiled for the CPU alone.
pub(super) struct Inputs<B: Backend, const REFERENCE: bool> {
    state: u64,
    pub device: B::Device,
    /// Activations are rounded to this type, so that both runs start from equal values.
    precision: DType,
}

impl<B: Backend, const REFERENCE: bool> Inputs<B, REFERENCE> {
    pub fn new(seed: usize, device: B::Device, precision: DType) -> Self {
        Self { state: seed as u64, device, precision }
    }

    pub fn next(&mut self) -> u64 {
        self.state = mix64(self.state);
        self.state
    }

    /// The type that activations are stored in.
    pub fn dtype(&self) -> DType {
        if REFERENCE { DType::F32 } else { self.precision }
    }

    /// Uniform values in `-bound..bound`.
    fn values(&mut self, count: usize, bound: f32) -> Vec<f32> {
        (0..count).map(|_| ((self.next() >> 40) as f32 / 8_388_608.0 - 1.0) * bound).collect()
    }

    /// A matrix in the activations' type. One in three has NaNs after each row, where CUDA would pad it.
    pub fn matrix(&mut self, shape: [usize; 2], bound: f32) -> Tensor<B, 2> {
        let [rows, columns] = shape;
        let (values, padding) = (self.values(rows * columns, bound), self.next().is_multiple_of(3));
        let stride = if padding { (columns + 1).next_multiple_of(8) } else { columns };
        let mut padded = vec![f32::NAN; rows * stride];
        for (row, values) in padded.chunks_mut(stride).zip(values.chunks(columns)) {
            row[..columns].copy_from_slice(values);
        }
        let rounded = TensorData::new(padded, [rows, stride]).convert_dtype(self.precision);
        Tensor::from_data(rounded, (&self.device, self.dtype())).narrow(1, 0, columns)
    }

    /// A matrix of `values`, which the activations' type holds exactly.
    pub fn exactly(&self, values: Vec<f32>, shape: [usize; 2]) -> Tensor<B, 2> {
        floats(values, shape, self.dtype(), &self.device)
    }

    /// The distance from 1 to the next f16, if that is the activations' type, or else to the next bf16.
    fn step(&self) -> f32 {
        if self.precision == DType::F16 { half::f16::EPSILON.into() } else { half::bf16::EPSILON.into() }
    }

    /// A result in steps above 1, after the rounding that the reference leaves out.
    pub fn steps_above_one(&self, result: Tensor<B, 2>) -> Vec<f32> {
        let rounded = result.into_data().convert_dtype(self.precision);
        rounded.iter::<f32>().map(|value| (value - 1.0) / self.step()).collect()
    }

    /// A flat f32 buffer that goes round `values`, and has each `run` times in a row.
    pub fn cycle(&self, count: usize, run: usize, values: &[f32]) -> Tensor<B, 1> {
        let values = (0..count).map(|index| values[index / run % values.len()]).collect();
        floats(values, [count], DType::F32, &self.device)
    }

    /// A flat f32 buffer.
    pub fn flat(&mut self, count: usize, bound: f32) -> Tensor<B, 1> {
        floats(self.values(count, bound), [count], DType::F32, &self.device)
    }
}

/// With `ones`, the frozen product is 1 and 3/8 of a rounding step, and that of an adapter of rank 1 is a quarter of a
/// step, in both directions.
pub(super) struct SmallUpdate<B: Backend> {
    pub weight: Weight<B>,
    pub factors: Tensor<B, 1>,
    pub ones: Tensor<B, 2>,
}

impl<B: Backend> SmallUpdate<B> {
    pub fn new<const REFERENCE: bool>(inputs: &Inputs<B, REFERENCE>, tokens: usize) -> Self {
        const WIDTH: usize = 64;
        let step = inputs.step();
        let entry = |index: usize| [1.0, 0.375 * step, 0.0][((index + WIDTH - index / WIDTH) % WIDTH).min(2)];
        Self {
            weight: Weight::Dense(inputs.exactly((0..WIDTH * WIDTH).map(entry).collect(), [WIDTH, WIDTH])),
            factors: inputs.cycle(2 * WIDTH, WIDTH, &[1.0 / WIDTH as f32, 0.25 * step]),
            ones: inputs.exactly(vec![1.0; tokens * WIDTH], [tokens, WIDTH]),
        }
    }
}

/// Results, each with the kernel that made it.
pub(super) type Results = Vec<(&'static str, Vec<f32>)>;
