//! The rate of the device's large products.

use std::time::Instant;

use burn::tensor::{DType, Tensor};
use kernels::{Part, Projection, Weight, floats};
use nf4_quant::Nf4Backend;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use super::OnBackend;

/// How long each round of products must last to be timed.
const ROUND_SECONDS: f64 = 0.1;

/// Times `[rows, inputs]·[outputs, inputs]ᵀ`, and gives its operations a second.
pub(super) struct Rate {
    pub rows: usize,
    pub inputs: usize,
    pub outputs: usize,
    pub dtype: DType,
}

/// Random values, because tensor cores multiply zeros at a higher clock than real data. A few rows
/// repeat, so that a large matrix is quick to make.
fn random<B: Nf4Backend>([rows, columns]: [usize; 2], dtype: DType, device: &B::Device) -> Tensor<B, 2> {
    const DISTINCT: usize = 61;
    let mut generator = StdRng::seed_from_u64(0);
    let values = (0..DISTINCT * columns).map(|_| generator.random_range(-0.1..0.1)).collect();
    let order: Vec<u32> = (0..rows).map(|row| (row % DISTINCT) as u32).collect();
    floats::<B, 2>(values, [DISTINCT, columns], dtype, device).select(0, kernels::indices(&order, device))
}

impl OnBackend for Rate {
    type Output = f64;

    fn run<B: Nf4Backend>(self, device: &B::Device) -> f64 {
        let Self { rows, inputs, outputs, dtype } = self;
        let x = random::<B>([rows, inputs], dtype, device);
        let weight = Weight::Dense(random([outputs, inputs], dtype, device));
        let projection = Projection::new(vec![Part::new(weight, None)], None);
        let round = |count: usize| {
            let start = Instant::now();
            (0..count).for_each(|_| drop(B::project(x.clone(), &projection)));
            B::sync(device).expect("the device failed");
            start.elapsed().as_secs_f64() / count as f64
        };
        // The first round compiles and tunes.
        round(1);
        let count = (ROUND_SECONDS / round(1)).clamp(1.0, 1000.0) as usize;
        2.0 * (rows * inputs * outputs) as f64 / round(count).min(round(count))
    }
}
