//! Each expert in turn, by the backend's own product. The host must know the rows of each.

use std::ops::Range;

use burn::tensor::Tensor;

use super::rows;
use crate::{ExpertProjection, InputRows, Kernels, Projected, Projection};

fn sorted<B: Kernels>(x: Tensor<B, 2>, projection: &ExpertProjection<B>) -> Tensor<B, 2> {
    assert_eq!(x.dims(), projection.input_dims(), "the experts' input");
    match projection.input {
        InputRows::Tokens => x.select(0, projection.routing.tokens.clone()),
        InputRows::Sorted => x,
    }
}

/// The experts that have rows.
fn busy<B: Kernels>(projection: &ExpertProjection<B>) -> impl Iterator<Item = (Projection<B>, Range<usize>)> {
    let groups = projection.routing.groups().iter().cloned().enumerate();
    groups.filter(|(_, group)| !group.is_empty()).map(|(expert, group)| (projection.of_expert(expert), group))
}

/// See [`Kernels::project_experts`].
pub fn project_experts<B: Kernels>(x: Tensor<B, 2>, projection: &ExpertProjection<B>) -> Projected<B> {
    let x = sorted(x, projection);
    let projected = busy(projection).map(|(expert, group)| B::project(rows(&x, group), &expert));
    let (outputs, reduced): (_, Vec<_>) = projected.map(|own| (own.output, own.reduced)).unzip();
    let reduced: Option<_> = reduced.into_iter().collect();
    Projected { output: Tensor::cat(outputs, 0), reduced: reduced.map(|reduced| Tensor::cat(reduced, 0)) }
}

/// See [`Kernels::project_experts_backward`].
pub fn project_experts_backward<B: Kernels>(
    x: Tensor<B, 2>,
    projection: &ExpertProjection<B>,
    reduced: Option<Tensor<B, 2>>,
    d_output: Tensor<B, 2>,
    gradients: &mut Tensor<B, 1>,
) -> Tensor<B, 2> {
    let x = sorted(x, projection);
    let d_sorted = busy(projection).filter_map(|(expert, group)| {
        let own = |all: &Tensor<B, 2>| rows(all, group.clone());
        B::project_backward(own(&x), &expert, reduced.as_ref().map(own), own(&d_output), gradients, true)
    });
    Tensor::cat(d_sorted.collect(), 0)
}
