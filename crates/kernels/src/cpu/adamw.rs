//! The gradient norm and the optimiser's update, over flat buffers.

use burn::tensor::{DType, Tensor};
use rayon::prelude::*;

use super::matrix::{Borrowed, Held};
use crate::packed_moments::{BLOCK, FIRST_STEPS, MIDDLE, SECOND_STEPS, SMALLEST_SCALE};
use crate::simd::Isa;
use crate::{AdamW, Cpu, Moments, PackedMoments, floats};

/// Fixed, so that the sum's order does not depend on the threads.
const CHUNK: usize = 1 << 13;

pub(super) fn sum_of_squares(values: &Tensor<Cpu, 1>) -> Tensor<Cpu, 1> {
    let (isa, held) = (Isa::current(), Held::new(values.clone()));
    let sums: Vec<f64> = held.f32s().par_chunks(CHUNK).map(|chunk| isa.dot(chunk, chunk).into()).collect();
    floats(vec![sums.iter().sum::<f64>() as f32], [1], DType::F32, &values.device())
}

/// Updates a run of parameters, gradients, first moments and second moments.
fn update(isa: Isa, settings: &AdamW, [parameters, gradients, first, second]: [&mut [f32]; 4]) {
    let [correction1, correction2] = settings.bias_corrections();
    let [rate1, rate2] = settings.betas.map(|beta| (1.0 - beta) as f32);
    let (beta2, epsilon, scale) =
        (settings.betas[1] as f32, settings.epsilon as f32, settings.gradient_scale as f32);
    let decay = (1.0 - settings.learning_rate * settings.weight_decay) as f32;
    let (step_size, root_correction) =
        ((settings.learning_rate / correction1) as f32, correction2.sqrt() as f32);
    isa.run(
        #[inline(always)]
        move || {
            let each = parameters.iter_mut().zip(gradients).zip(first.iter_mut().zip(second));
            for ((parameter, gradient), (first, second)) in each {
                let gradient = std::mem::take(gradient) * scale;
                *first += (gradient - *first) * rate1;
                *second = *second * beta2 + gradient * gradient * rate2;
                *parameter =
                    *parameter * decay - step_size * *first / (second.sqrt() / root_correction + epsilon);
            }
        },
    );
}

pub(super) fn adamw(
    parameters: &mut Tensor<Cpu, 1>,
    gradients: &mut Tensor<Cpu, 1>,
    moments: &mut Moments<Cpu>,
    settings: &AdamW,
) {
    let (isa, buffers) = (Isa::current(), [parameters, gradients, &mut moments.first, &mut moments.second]);
    assert!(buffers.iter().all(|buffer| buffer.dims() == buffers[0].dims()), "the buffers' lengths differ");
    let mut buffers = buffers.map(Borrowed::new);
    let chunks: (_, _, _, _) =
        buffers.each_mut().map(|buffer| buffer.values::<f32>().par_chunks_mut(CHUNK)).into();
    chunks.into_par_iter().for_each(|chunk| update(isa, settings, chunk.into()));
}

pub(super) fn adamw_8bit(
    parameters: &mut Tensor<Cpu, 1>,
    gradients: &mut Tensor<Cpu, 1>,
    packed: &mut PackedMoments<Cpu>,
    settings: &AdamW,
) {
    assert_eq!(parameters.dims(), gradients.dims(), "the buffers' lengths differ");
    packed.assert_fits(parameters.dims()[0]);
    // Taken out, so that it is the only owner of its memory and changes in place.
    let placeholder = PackedMoments::zeros(1, &parameters.device()).codes;
    let mut words = std::mem::replace(&mut packed.codes, placeholder).into_primitive().to_contiguous();
    let codes: &mut [[u8; 2]] = bytemuck::cast_slice_mut(words.storage_mut::<i32>());
    let (isa, mut buffers) = (Isa::current(), [parameters, gradients, &mut packed.scales].map(Borrowed::new));
    let [parameters, gradients, scales] = buffers.each_mut().map(Borrowed::values::<f32>);

    let blocks = (
        parameters.par_chunks_mut(BLOCK),
        gradients.par_chunks_mut(BLOCK),
        codes.par_chunks_mut(BLOCK),
        scales.par_chunks_mut(2),
    );
    blocks.into_par_iter().with_min_len(CHUNK / BLOCK).for_each(|(parameters, gradients, codes, scales)| {
        let [mut first, mut second] = [[0.0; BLOCK]; 2];
        isa.run(
            #[inline(always)]
            || {
                for ((first, second), codes) in
                    first.iter_mut().zip(&mut second).zip(&codes[..parameters.len()])
                {
                    let (signed, root) =
                        ((f32::from(codes[0]) - MIDDLE) / FIRST_STEPS, f32::from(codes[1]) / SECOND_STEPS);
                    (*first, *second) =
                        (signed * signed.abs() * scales[0], (root * root) * (root * root) * scales[1]);
                }
            },
        );
        update(isa, settings, [parameters, gradients, &mut first, &mut second]);
        scales.copy_from_slice(&[isa.largest(&first.map(f32::abs)), isa.largest(&second)]);
        let divisors = [scales[0], scales[1]].map(|scale| scale.max(SMALLEST_SCALE));
        isa.run(
            #[inline(always)]
            || {
                for ((first, second), codes) in first.iter().zip(&second).zip(codes) {
                    let signed = (first.abs() / divisors[0]).sqrt().copysign(*first) * FIRST_STEPS + MIDDLE;
                    let root = ((second / divisors[1]).sqrt().sqrt() * SECOND_STEPS).max(1.0);
                    *codes = [(signed + 0.5) as u8, (root + 0.5) as u8];
                }
            },
        );
    });
    packed.codes = Tensor::from_primitive(words);
}
