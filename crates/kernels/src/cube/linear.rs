//! A projection: one product with all its weights, whose sum the adapters join.

use burn_cubecl::CubeRuntime;

use super::copy::copy_rows;
use super::low_rank::{Factors, Placement};
use super::matrix::Matrix;
use super::product::{Addends, Term};
use super::{Gpu, product, timed};
use crate::{Projection, Weight};

/// Every part's weight, one above the other, in `x`'s type.
fn stacked<R: CubeRuntime>(x: &Matrix<R>, projection: &Projection<Gpu<R>>) -> Matrix<R> {
    if let [part] = &projection.parts[..]
        && let Weight::Dense(weight) = &part.weight
        && weight.dtype() == x.dtype()
    {
        return Matrix::new(weight.clone());
    }
    let _span = timed!(x.client(), "decode_weights");
    let mut stack = x.scratch([projection.outputs(), projection.inputs()], x.dtype()).into_tensor();
    for placed in projection.placed() {
        let rows = placed.columns;
        match &placed.part.weight {
            Weight::Packed(packed) => packed.decode_into(&mut stack, rows.start),
            Weight::Dense(weight) => {
                let (weight, stack) = (Matrix::new(weight.clone()), Matrix::new(stack.clone()));
                copy_rows((&weight, 0), (&stack, rows.start), rows.len(), 1.0);
            }
        }
    }
    Matrix::new(stack)
}

/// No packed weight multiplies more rows than this without being expanded.
const MOST_FEW_ROWS: usize = 64;

/// `x·Wᵀ + addends`. A few rows are multiplied straight from the packed weights, as expanding those would cost more.
fn frozen_product<R: CubeRuntime>(
    x: &Matrix<R>,
    projection: &Projection<Gpu<R>>,
    addends: &Addends<R>,
) -> Matrix<R> {
    let (input, output) = (x.clone().into_tensor(), x.empty_rows(projection.outputs()));
    let multiply_few = |sums: &Matrix<R>| {
        let mut sums = sums.clone().into_tensor();
        projection.placed().all(|placed| match &placed.part.weight {
            Weight::Packed(packed) => packed.multiply_few(&input, &mut sums, placed.columns.start),
            Weight::Dense(_) => false,
        })
    };
    if x.rows() > MOST_FEW_ROWS || !addends.after(&output, multiply_few) {
        product::forward(x, &stacked(x, projection), addends, &output);
    }
    output
}

/// The adapters of a projection that has any.
struct Adapters<R: CubeRuntime> {
    flat: Matrix<R>,
    /// Each `A`, beside the input.
    a: Vec<Placement>,
    /// Each `Bᵀ`, beside the output.
    b: Vec<Placement>,
}

impl<R: CubeRuntime> Adapters<R> {
    fn of(projection: &Projection<Gpu<R>>) -> Option<Self> {
        let (mut a, mut b) = (Vec::new(), Vec::new());
        for placed in projection.placed() {
            let Some(adapter) = placed.adapter else { continue };
            let (narrow, scale, dropout) =
                (adapter.columns, adapter.low_rank.scale, adapter.low_rank.dropout);
            let wide = 0..projection.inputs();
            a.push(Placement { offset: adapter.a.start, wide, narrow: narrow.clone(), scale, dropout });
            b.push(Placement { offset: adapter.b.start, wide: placed.columns, narrow, scale, dropout: None });
        }
        let flat = projection.factors.clone().filter(|_| !a.is_empty())?;
        Some(Self { flat: Matrix::new(flat), a, b })
    }
}

/// The output, and the adapters' reduced input.
pub(super) fn forward<R: CubeRuntime>(
    x: &Matrix<R>,
    projection: &Projection<Gpu<R>>,
) -> (Matrix<R>, Option<Matrix<R>>) {
    assert_eq!(x.columns(), projection.inputs(), "a projection's input");
    #[cfg(feature = "cuda")]
    if let Some(both) = super::cuda::few_rows::forward(x, projection) {
        return both;
    }
    let biases = projection
        .placed()
        .filter_map(|placed| Some((Matrix::new(placed.part.bias.clone()?), placed.columns.start)))
        .collect();
    let Some(Adapters { flat, a, b }) = Adapters::of(projection) else {
        return (frozen_product(x, projection, &Addends { biases, adapters: None }), None);
    };
    let reduced = Factors::new(&a, x, &flat).down();
    let up: Term<R> = &|output| Factors::new(&b, output, &flat).up(reduced.clone());
    (frozen_product(x, projection, &Addends { biases, adapters: Some(up) }), Some(reduced))
}

/// The adapters' reduced input alone.
pub(super) fn reduce<R: CubeRuntime>(x: &Matrix<R>, projection: &Projection<Gpu<R>>) -> Option<Matrix<R>> {
    assert_eq!(x.columns(), projection.inputs(), "a projection's input");
    Adapters::of(projection).map(|Adapters { flat, a, .. }| Factors::new(&a, x, &flat).down())
}

pub(super) fn backward<R: CubeRuntime>(
    x: &Matrix<R>,
    projection: &Projection<Gpu<R>>,
    reduced: Option<Matrix<R>>,
    d_output: Matrix<R>,
    gradients: &Matrix<R>,
    wants_input: bool,
) -> Option<Matrix<R>> {
    let d_output = d_output.expect([x.rows(), projection.outputs()], x.dtype());
    let d_input = |adapters: Option<Term<R>>| {
        wants_input.then(|| {
            let (d_input, addends) =
                (x.empty_rows(projection.inputs()), Addends { biases: Vec::new(), adapters });
            product::backward(&d_output, &stacked(x, projection), &addends, &d_input);
            d_input
        })
    };
    let Some(Adapters { flat, a, b }) = Adapters::of(projection) else { return d_input(None) };
    let d_reduced = Factors::new(&b, &d_output, &flat).down();
    Factors::new(&b, &d_output, gradients).add_gradients(reduced.expect("adapters leave a reduced input"));
    Factors::new(&a, x, gradients).add_gradients(d_reduced.clone());
    let up: Term<R> = &|d_input| Factors::new(&a, d_input, &flat).up(d_reduced.clone());
    d_input(Some(up))
}
