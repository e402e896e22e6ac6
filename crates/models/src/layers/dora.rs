//! DoRA (Liu et al., 2024): each row of `W + sBA` is scaled to a trained length.
//!
//! As in PEFT, the rows' own lengths count as constants, and what dropout takes from the input passes
//! through the frozen weight alone. `W + sBA` is never formed: its lengths follow from `W·Aᵀ`.

use std::ops::Range;

use burn::tensor::{DType, Tensor};
use kernels::ops::{self, LinearTape, Ops};
use kernels::reference::masked;
use kernels::{Dropout, Kernels, LowRank, Part, add_into};
use lora::Adapter;

use super::Pass;

pub(crate) struct DoraTape<B: Kernels> {
    outputs: usize,
    product: LinearTape<B>,
    scaling: Option<Scaling<B>>,
    /// The mask, and the product with what it took.
    dropped: Option<(Dropout, LinearTape<B>)>,
}

struct Scaling<B: Kernels> {
    unscaled: Tensor<B, 2>,
    lengths: Tensor<B, 2>,
    gains: Tensor<B, 2>,
    magnitudes: Range<usize>,
}

/// `[1, outputs]`, f32.
pub(super) fn row_squares<B: Kernels>(part: &Part<B>) -> Tensor<B, 2> {
    B::sum_along(part.weight.decode(DType::F32).square(), 1).transpose()
}

/// `‖w + s·bA‖² = ‖w‖² + s·b·(2·Awᵀ + s·AAᵀbᵀ)`, for each row `w` of the weight and `b` of `B`.
fn row_lengths<B: Kernels>(
    bare: &Part<B>,
    squares: &Tensor<B, 2>,
    low_rank: LowRank,
    factors: Tensor<B, 1>,
    dtype: DType,
) -> Tensor<B, 2> {
    let ([outputs, inputs], LowRank { offset, rank, scale, .. }) = (bare.weight.dims(), low_rank);
    let a = factors.clone().narrow(0, offset, rank * inputs).reshape([rank, inputs]);
    let b = factors.narrow(0, offset + rank * inputs, rank * outputs).reshape([rank, outputs]);
    let overlaps = ops::linear(a.clone().cast(dtype), vec![bare.clone()], None).0.cast(DType::F32);
    let own = B::multiply(B::multiply(a.clone(), a.transpose()), b.clone());
    (B::sum_along((overlaps * 2.0 + own * scale) * b, 0) * scale + squares.clone()).sqrt()
}

pub(super) fn forward<B: Kernels, A: Ops<Plain = B>>(
    x: Tensor<A, 2>,
    part: Part<B>,
    squares: &Tensor<B, 2>,
    adapter: &Adapter<A>,
    layer: usize,
    pass: &Pass<'_, A>,
) -> (Tensor<A, 2>, DoraTape<B>) {
    let (outputs, dtype, factors) = (part.weight.dims()[0], x.dtype(), adapter.factors());
    let Some((low_rank, magnitudes)) = part.low_rank.zip(adapter.magnitudes(layer)) else {
        let (output, product) = ops::linear(x, vec![part], None);
        return (output, DoraTape { outputs, product, scaling: None, dropped: None });
    };
    let (bare, mask) = (Part::new(part.weight, None), low_rank.dropout);
    let lengths = pass.derived[layer]
        .get_or_init(|| row_lengths(&bare, squares, low_rank, A::plain(factors.clone()), dtype));
    let gains = factors.clone().slice(magnitudes.clone()).unsqueeze::<2>() / A::constant(lengths.clone());

    let kept = masked(x.clone(), mask);
    let adapted = bare.clone().with_low_rank(Some(low_rank.with_dropout(None)));
    let (unscaled, product) = ops::linear(kept.clone(), vec![adapted], Some(factors.clone()));
    let mut output = unscaled.clone().cast(DType::F32) * gains.clone();
    if let Some(bias) = part.bias {
        output = output + A::constant(bias).unsqueeze();
    }
    let mut dropped = None;
    if let Some(mask) = mask {
        let (rest, tape) = ops::linear(x - kept, vec![bare], None);
        (output, dropped) = (output + rest.cast(DType::F32), Some((mask, tape)));
    }
    let scaling = Scaling {
        unscaled: A::plain(unscaled),
        lengths: lengths.clone(),
        gains: A::plain(gains),
        magnitudes,
    };
    (output.cast(dtype), DoraTape { outputs, product, scaling: Some(scaling), dropped })
}

/// Adds to the adapter's gradients, and returns the input's, for layers whose outputs lie side by side.
pub(super) fn backward<B: Kernels>(
    tapes: Vec<DoraTape<B>>,
    d_output: Tensor<B, 2>,
    gradients: &mut Tensor<B, 1>,
) -> Tensor<B, 2> {
    let (dtype, mut column) = (d_output.dtype(), 0);
    let through = |DoraTape { outputs, product, scaling, dropped }: DoraTape<B>| {
        let upstream = d_output.clone().narrow(1, column, outputs);
        column += outputs;
        let Some(Scaling { unscaled, lengths, gains, magnitudes }) = scaling else {
            return product.backward(upstream, gradients);
        };
        let wide = upstream.clone().cast(DType::F32);
        add_into(gradients, magnitudes, B::sum_along(wide.clone() * unscaled.cast(DType::F32), 0) / lengths);
        let d_kept = product.backward((wide * gains).cast(dtype), gradients);
        let Some((mask, tape)) = dropped else { return d_kept };
        let d_rest = tape.backward(upstream, gradients);
        masked(d_kept - d_rest.clone(), Some(mask)) + d_rest
    };
    tapes.into_iter().map(through).reduce(Tensor::add).expect("a projection has at least one part")
}
