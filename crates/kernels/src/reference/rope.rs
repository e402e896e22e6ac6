use burn::tensor::Tensor;
use burn::tensor::backend::Backend;

use super::norm::{normalise, normalise_backward};
use super::{columns, widen};
use crate::heads::HeadNorms;
use crate::{Heads, Rotary};

/// The query and key heads, as f32 `[tokens, heads, size]`.
fn turning_heads<B: Backend>(qkv: &Tensor<B, 2>, heads: Heads) -> Tensor<B, 3> {
    let count = heads.queries + heads.keys;
    widen(columns(qkv, 0..count * heads.size)).reshape([qkv.dims()[0], count, heads.size])
}

/// `turned` in place of the query and key heads of `qkv`.
fn with_values<B: Backend>(turned: Tensor<B, 3>, qkv: &Tensor<B, 2>, heads: Heads) -> Tensor<B, 2> {
    let values = columns(qkv, heads.width() - heads.key_width()..heads.width());
    Tensor::cat(vec![turned.flatten(1, 2).cast(qkv.dtype()), values], 1)
}

fn norm_weights<B: Backend>(norms: &HeadNorms<B>, heads: Heads) -> Tensor<B, 3> {
    let repeated = |weight: &Tensor<B, 1>, count| weight.clone().unsqueeze::<3>().repeat_dim(1, count);
    Tensor::cat(vec![repeated(&norms.query, heads.queries), repeated(&norms.key, heads.keys)], 1)
}

/// Turns each pair forwards, or backwards if `direction` is -1.
fn turn<B: Backend>(x: Tensor<B, 3>, rotary: &Rotary<B>, direction: f32) -> Tensor<B, 3> {
    let (pairs, size) = (rotary.pairs(), x.dims()[2]);
    let cos = columns(&rotary.table, 0..pairs).unsqueeze_dim::<3>(1);
    let sin = columns(&rotary.table, pairs..2 * pairs).unsqueeze_dim::<3>(1) * direction;
    let (first, second) = (x.clone().narrow(2, 0, pairs), x.clone().narrow(2, pairs, pairs));
    let mut pieces =
        vec![first.clone() * cos.clone() - second.clone() * sin.clone(), second * cos + first * sin];
    if size > 2 * pairs {
        pieces.push(x.narrow(2, 2 * pairs, size - 2 * pairs));
    }
    Tensor::cat(pieces, 2)
}

/// See [`Kernels::rope`](crate::Kernels::rope).
pub fn rope<B: Backend>(qkv: Tensor<B, 2>, heads: Heads, rotary: &Rotary<B>) -> Tensor<B, 2> {
    let mut x = turning_heads(&qkv, heads);
    if let Some(norms) = &rotary.norms {
        x = normalise(x, norm_weights(norms, heads), norms.epsilon);
    }
    with_values(turn(x, rotary, 1.0), &qkv, heads)
}

/// See [`Kernels::rope_backward`](crate::Kernels::rope_backward).
pub fn rope_backward<B: Backend>(
    input: Option<Tensor<B, 2>>,
    heads: Heads,
    rotary: &Rotary<B>,
    d_output: Tensor<B, 2>,
) -> Tensor<B, 2> {
    let mut dx = turn(turning_heads(&d_output, heads), rotary, -1.0);
    if let Some(norms) = &rotary.norms {
        let x = turning_heads(&input.expect("a norm's gradient needs its input"), heads);
        dx = normalise_backward(x, norm_weights(norms, heads), norms.epsilon, dx);
    }
    with_values(dx, &d_output, heads)
}
