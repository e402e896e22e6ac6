//! 8-bit AdamW. A moment between two codes may round either way, so codes are held to the exact
//! moments instead of to the reference's codes.

use super::inputs::{Inputs, Results};
use crate::packed_moments::{BLOCK, FIRST_STEPS, MIDDLE, SECOND_STEPS};
use crate::{AdamW, Kernels, PackedMoments, indices, reference, to_floats};

pub(super) fn adamw_8bit<B: Kernels, const REFERENCE: bool>(
    inputs: &mut Inputs<B, REFERENCE>,
    count: usize,
) -> Results {
    let [words, scales] = PackedMoments::<B>::lengths(count);
    let codes: Vec<u32> = (0..words).map(|_| inputs.next() as u32).collect();
    // Every other block is of about epsilon's size.
    let scales = inputs.flat(scales, 1.0).abs() * inputs.cycle(scales, 1, &[1.0, 1.0, 1e-8, 1e-16]);
    let mut packed = PackedMoments { codes: indices(&codes, &inputs.device), scales };
    let mut parameters = inputs.flat(count, 1.0);
    // Away from zero, where one huge update would hide the errors of all the others.
    let gradients = inputs.flat(count, 0.4) + inputs.cycle(count, 1, &[0.6, -0.6]);
    let mut gradients = gradients * inputs.cycle(count, BLOCK, &[1.0, 1e-8]);
    let mut settings = AdamW::new(3, 0.5);
    (settings.weight_decay, settings.gradient_scale) = (0.1, 0.7);

    let mut exact = reference::unpack(&packed, count);
    reference::adamw(&mut parameters.clone(), &mut gradients.clone(), &mut exact, &settings);
    let update = if REFERENCE { reference::adamw_8bit } else { B::adamw_8bit };
    update(&mut parameters, &mut gradients, &mut packed, &settings);

    let (codes, scales) = (packed.codes.into_data(), to_floats(packed.scales));
    let moments = to_floats(exact.first).into_iter().zip(to_floats(exact.second));
    let excess =
        moments.zip(codes.as_bytes().chunks(2)).enumerate().flat_map(|(index, ((first, second), codes))| {
            let scales = &scales[index / BLOCK * 2..];
            let ideal = [
                (first.abs() / scales[0]).sqrt().copysign(first) * FIRST_STEPS + MIDDLE,
                ((second / scales[1]).powf(0.25) * SECOND_STEPS).max(1.0),
            ];
            // How far each code is beyond the nearest, which the reference's run expects to be nothing.
            [0, 1].map(|which| {
                if REFERENCE {
                    0.0
                } else {
                    ((f32::from(codes[which]) - ideal[which]).abs() - 0.501).max(0.0)
                }
            })
        });
    let results = [to_floats(parameters), to_floats(gradients), excess.collect(), scales.clone()];
    results.into_iter().map(|values| ("adamw_8bit", values)).collect()
}
