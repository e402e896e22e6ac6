use burn::tensor::backend::Backend;
use burn::tensor::{DType, Tensor};

use super::{columns, widen};
use crate::projection::PlacedAdapter;
use crate::{Dropout, Projected, Projection, add_into, floats};

/// `A` as `[rank, inputs]` and `Bᵀ` as `[rank, outputs]`.
fn factors<B: Backend>(
    projection: &Projection<B>,
    adapter: &PlacedAdapter,
    dtype: DType,
) -> [Tensor<B, 2>; 2] {
    let (flat, rank) = (projection.factors.as_ref().expect("adapters have factors"), adapter.low_rank.rank);
    [&adapter.a, &adapter.b]
        .map(|range| flat.clone().slice(range.clone()).reshape([rank, range.len() / rank]).cast(dtype))
}

/// `x` under a dropout mask, if there is one.
pub fn masked<B: Backend>(x: Tensor<B, 2>, dropout: Option<Dropout>) -> Tensor<B, 2> {
    let Some(dropout) = dropout else { return x };
    let ([tokens, width], dtype, device) = (x.dims(), x.dtype(), x.device());
    let mut mask = vec![1.0; tokens * width];
    mask.chunks_mut(width).enumerate().for_each(|(row, values)| dropout.apply(row, 0, values));
    (widen(x) * floats(mask, [tokens, width], DType::F32, &device)).cast(dtype)
}

/// See [`Kernels::project`](crate::Kernels::project).
pub fn project<B: Backend>(x: Tensor<B, 2>, projection: &Projection<B>) -> Projected<B> {
    let dtype = x.dtype();
    let (mut outputs, mut reduced) = (Vec::new(), Vec::new());
    for placed in projection.placed() {
        let mut output = x.clone().matmul(placed.part.weight.decode(dtype).transpose());
        if let Some(bias) = &placed.part.bias {
            output = output + bias.clone().cast(dtype).unsqueeze();
        }
        if let Some(adapter) = &placed.adapter {
            let [a, b] = factors(projection, adapter, dtype);
            let low =
                masked(x.clone(), adapter.low_rank.dropout).matmul(a.transpose()) * adapter.low_rank.scale;
            output = output + low.clone().matmul(b);
            reduced.push(low);
        }
        outputs.push(output);
    }
    Projected {
        output: Tensor::cat(outputs, 1),
        reduced: (!reduced.is_empty()).then(|| Tensor::cat(reduced, 1)),
    }
}

/// See [`Kernels::project_backward`](crate::Kernels::project_backward).
pub fn project_backward<B: Backend>(
    x: Tensor<B, 2>,
    projection: &Projection<B>,
    reduced: Option<Tensor<B, 2>>,
    d_output: Tensor<B, 2>,
    gradients: &mut Tensor<B, 1>,
    wants_input: bool,
) -> Option<Tensor<B, 2>> {
    let dtype = x.dtype();
    let mut dx = wants_input.then(|| x.zeros_like());
    for placed in projection.placed() {
        let dy = columns(&d_output, placed.columns);
        dx = dx.map(|dx| dx + dy.clone().matmul(placed.part.weight.decode(dtype)));
        let Some(adapter) = placed.adapter else { continue };
        let ([a, b], dropout) = (factors(projection, &adapter, dtype), adapter.low_rank.dropout);
        let low = columns(reduced.as_ref().expect("adapters leave a reduced input"), adapter.columns);
        let d_low = dy.clone().matmul(b.transpose()) * adapter.low_rank.scale;
        add_into(gradients, adapter.a, d_low.clone().transpose().matmul(masked(x.clone(), dropout)));
        add_into(gradients, adapter.b, low.transpose().matmul(dy));
        dx = dx.map(|dx| dx + masked(d_low.matmul(a), dropout));
    }
    dx
}
