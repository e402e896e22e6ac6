//! The gradient norm and the optimiser's update, over flat buffers.

use burn::tensor::{DType, Tensor};
use rayon::prelude::*;

use super::matrix::{Borrowed, Held};
use super::simd::Isa;
use crate::{AdamW, Cpu, Moments, floats};

/// Fixed, so that the sum's order does not depend on the threads.
const CHUNK: usize = 1 << 13;

pub(super) fn sum_of_squares(values: &Tensor<Cpu, 1>) -> Tensor<Cpu, 1> {
    let (isa, held) = (Isa::current(), Held::new(values.clone()));
    let sums: Vec<f64> = held.f32s().par_chunks(CHUNK).map(|chunk| isa.dot(chunk, chunk).into()).collect();
    floats(vec![sums.iter().sum::<f64>() as f32], [1], DType::F32, &values.device())
}

pub(super) fn adamw(
    parameters: &mut Tensor<Cpu, 1>,
    gradients: &mut Tensor<Cpu, 1>,
    moments: &mut Moments<Cpu>,
    settings: &AdamW,
) {
    let buffers = [parameters, gradients, &mut moments.first, &mut moments.second];
    assert!(buffers.iter().all(|buffer| buffer.dims() == buffers[0].dims()), "the buffers' lengths differ");
    let [correction1, correction2] = settings.bias_corrections();
    let [rate1, rate2] = settings.betas.map(|beta| (1.0 - beta) as f32);
    let (beta2, epsilon) = (settings.betas[1] as f32, settings.epsilon as f32);
    let decay = (1.0 - settings.learning_rate * settings.weight_decay) as f32;
    let (step_size, root_correction) =
        ((settings.learning_rate / correction1) as f32, correction2.sqrt() as f32);
    let (scale, isa) = (settings.gradient_scale as f32, Isa::current());

    let mut buffers = buffers.map(Borrowed::new);
    let [parameters, gradients, first, second] =
        buffers.each_mut().map(|buffer| buffer.values::<f32>().par_chunks_mut(CHUNK));
    (parameters, gradients, first, second).into_par_iter().for_each(
        |(parameters, gradients, first, second)| {
            isa.run(
                #[inline(always)]
                || {
                    let each = parameters.iter_mut().zip(gradients).zip(first.iter_mut().zip(second));
                    for ((parameter, gradient), (first, second)) in each {
                        let gradient = std::mem::take(gradient) * scale;
                        *first += (gradient - *first) * rate1;
                        *second = *second * beta2 + gradient * gradient * rate2;
                        *parameter = *parameter * decay
                            - step_size * *first / (second.sqrt() / root_correction + epsilon);
                    }
                },
            );
        },
    );
}
