use burn::tensor::backend::Backend;
use burn::tensor::{DType, ElementConversion, Tensor};

use super::adamw;
use crate::packed_moments::{BLOCK, FIRST_STEPS, MIDDLE, SECOND_STEPS, SMALLEST_SCALE};
use crate::{AdamW, Moments, PackedMoments, indices};

/// The first `count` parameters' moments.
pub(crate) fn unpack<B: Backend>(packed: &PackedMoments<B>, count: usize) -> Moments<B> {
    let (shape, blocks) = ([packed.codes.dims()[0], 4], packed.scales.dims()[0] / 2);
    let shifts = indices::<B>(&[0, 8, 16, 24], &packed.codes.device()).unsqueeze::<2>().expand(shape);
    let bytes = packed.codes.clone().unsqueeze_dim::<2>(1).expand(shape).bitwise_right_shift(shifts);
    let codes = bytes.bitwise_and_scalar(255.elem()).float().reshape([blocks, BLOCK, 2]);
    let signed = (codes.clone().narrow(2, 0, 1) - MIDDLE) / FIRST_STEPS;
    let shares = [signed.clone() * signed.abs(), (codes.narrow(2, 1, 1) / SECOND_STEPS).square().square()];
    let scales = packed.scales.clone().reshape([blocks, 1, 2]);
    let [first, second] = [0, 1].map(|which| {
        (shares[which].clone() * scales.clone().narrow(2, which, 1)).flatten(0, 2).narrow(0, 0, count)
    });
    Moments { first, second }
}

fn pack<B: Backend>(moments: Moments<B>) -> PackedMoments<B> {
    let (count, device) = (moments.first.dims()[0], moments.first.device());
    let blocks = count.div_ceil(BLOCK);
    let [(first, first_scale), (second, second_scale)] = [moments.first, moments.second].map(|moment| {
        let padded = Tensor::zeros([blocks * BLOCK], (&device, DType::F32))
            .slice_assign(0..count, moment)
            .reshape([blocks, BLOCK]);
        let scale = padded.clone().abs().max_dim(1);
        (padded / scale.clone().clamp_min(SMALLEST_SCALE), scale)
    });
    let first = first.clone().abs().sqrt() * first.sign() * FIRST_STEPS + MIDDLE;
    let second = (second.sqrt().sqrt() * SECOND_STEPS).clamp_min(1.0);
    let bytes =
        (Tensor::stack::<3>(vec![first, second], 2) + 0.5).floor().int().reshape([blocks * BLOCK / 2, 4]);
    let byte =
        |place: usize| bytes.clone().narrow(1, place, 1).bitwise_left_shift_scalar((8 * place as i32).elem());
    let codes = (1..4).fold(byte(0), |word, place| word.bitwise_or(byte(place)));
    PackedMoments {
        codes: codes.flatten(0, 1),
        scales: Tensor::cat(vec![first_scale, second_scale], 1).flatten(0, 1),
    }
}

/// See [`Kernels::adamw_8bit`](crate::Kernels::adamw_8bit).
pub fn adamw_8bit<B: Backend>(
    parameters: &mut Tensor<B, 1>,
    gradients: &mut Tensor<B, 1>,
    packed: &mut PackedMoments<B>,
    settings: &AdamW,
) {
    packed.assert_fits(parameters.dims()[0]);
    let mut moments = unpack(packed, parameters.dims()[0]);
    adamw(parameters, gradients, &mut moments, settings);
    *packed = pack(moments);
}
