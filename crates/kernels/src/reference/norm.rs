use burn::tensor::Tensor;
use burn::tensor::backend::Backend;

use super::widen;
use crate::Norm;

fn inverse_rms<B: Backend, const D: usize>(x: &Tensor<B, D>, epsilon: f32) -> Tensor<B, D> {
    (x.clone().square().mean_dim(D - 1) + epsilon).sqrt().recip()
}

/// The RMS norm along the last axis, in f32.
pub(super) fn normalise<B: Backend, const D: usize>(
    x: Tensor<B, D>,
    weight: Tensor<B, D>,
    epsilon: f32,
) -> Tensor<B, D> {
    inverse_rms(&x, epsilon) * x * weight
}

pub(super) fn normalise_backward<B: Backend, const D: usize>(
    x: Tensor<B, D>,
    weight: Tensor<B, D>,
    epsilon: f32,
    d_output: Tensor<B, D>,
) -> Tensor<B, D> {
    let inverse = inverse_rms(&x, epsilon);
    let (unit, d_unit) = (x * inverse.clone(), d_output * weight);
    let along = (unit.clone() * d_unit.clone()).mean_dim(D - 1);
    (d_unit - unit * along) * inverse
}

/// See [`Kernels::rms_norm`](crate::Kernels::rms_norm).
pub fn rms_norm<B: Backend>(
    x: Tensor<B, 2>,
    addend: Option<Tensor<B, 2>>,
    norm: &Norm<B>,
) -> [Tensor<B, 2>; 2] {
    let dtype = x.dtype();
    let sum = match addend {
        Some(addend) => (widen(x) + widen(addend)).cast(dtype),
        None => x,
    };
    let normed = normalise(widen(sum.clone()), norm.weight.clone().unsqueeze(), norm.epsilon);
    [sum, normed.cast(dtype)]
}

/// See [`Kernels::rms_norm_backward`](crate::Kernels::rms_norm_backward).
pub fn rms_norm_backward<B: Backend>(
    sum: Tensor<B, 2>,
    norm: &Norm<B>,
    d_normed: Tensor<B, 2>,
    d_sum: Option<Tensor<B, 2>>,
) -> Tensor<B, 2> {
    let dtype = sum.dtype();
    let through =
        normalise_backward(widen(sum), norm.weight.clone().unsqueeze(), norm.epsilon, widen(d_normed));
    d_sum.map(widen).into_iter().fold(through, Tensor::add).cast(dtype)
}
