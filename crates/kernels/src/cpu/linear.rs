//! Linear layers. An adapter's second product is one more term of the base product's sum.

use std::ops::Range;

use burn::tensor::{DType, Tensor};
use half::bf16;

use super::gemm::{self, IntegerRows, Job, Left, Right, Term};
use super::matrix::{Borrowed, Floats, Held, Masked, Matrix};
use super::output::{Block, Output};
use crate::projection::{Placed, PlacedAdapter};
use crate::rows::{NibbleSource, RowSource};
use crate::simd::{IntegerSet, Isa};
use crate::{Cpu, Projected, Projection, Weight};

/// A weight's rows, wherever they lie.
pub(super) enum WeightRows<'a> {
    Dense(Held),
    Packed(&'a dyn RowSource),
}

impl<'a> WeightRows<'a> {
    pub fn new(weight: &'a Weight<Cpu>) -> Self {
        match weight {
            Weight::Dense(tensor) => Self::Dense(Held::new(tensor.clone())),
            Weight::Packed(packed) => packed
                .host_rows()
                .map_or_else(|| Self::Dense(Held::new(packed.decode(DType::F32))), Self::Packed),
        }
    }
}

impl RowSource for WeightRows<'_> {
    fn read(&self, isa: Isa, rows: Range<usize>, columns: Range<usize>, out: &mut [f32], stride: usize) {
        match self {
            Self::Dense(held) => held.matrix().read(isa, rows, columns, out, stride),
            Self::Packed(source) => source.read(isa, rows, columns, out, stride),
        }
    }

    fn read_bf16(
        &self,
        isa: Isa,
        rows: Range<usize>,
        columns: Range<usize>,
        out: &mut [bf16],
        stride: usize,
    ) {
        match self {
            Self::Dense(held) => held.matrix().read_bf16(isa, rows, columns, out, stride),
            Self::Packed(source) => source.read_bf16(isa, rows, columns, out, stride),
        }
    }

    fn nibbles(&self) -> Option<&dyn NibbleSource> {
        if let Self::Packed(source) = self { source.nibbles() } else { None }
    }

    fn bf16s(&self) -> Option<(&[bf16], usize)> {
        let Self::Dense(held) = self else { return None };
        let Matrix { values, stride, .. } = held.matrix();
        if let Floats::Bf16(values) = values { Some((values, stride)) } else { None }
    }
}

/// A part of a projection, with its operands borrowed.
struct Layer<'a> {
    weight: WeightRows<'a>,
    bias: Option<Held>,
    columns: Range<usize>,
}

/// What the frozen weights multiply: the input, or an output's gradient.
enum Input<'a> {
    Floats(Left<'a>),
    Integers(IntegerRows),
}

/// A backward product decodes its weights twice for integers, which fewer rows do not pay for.
const LEAST_INTEGER_BACKWARD_ROWS: usize = 96;

/// The integer instructions to multiply with, if any. They serve only where both operands are rounded already:
/// integers round less than bf16 has, and far less than four-bit weights have.
fn integer_set(isa: Isa, dtype: DType, layers: &[Layer<'_>]) -> Option<IntegerSet> {
    let is_rounded = dtype == DType::BF16 && layers.iter().all(|layer| layer.weight.nibbles().is_some());
    IntegerSet::of(isa).filter(|set| is_rounded && set.pays())
}

impl<'a> Input<'a> {
    fn new(isa: Isa, integers: Option<IntegerSet>, matrix: Matrix<'a>) -> Self {
        match integers {
            Some(set) => Self::Integers(IntegerRows::new(isa, set, matrix)),
            None => Self::Floats(Left::new(isa, matrix)),
        }
    }

    fn times<'b>(&'b self, right: Right<'b>) -> Term<'b> {
        match self {
            Self::Floats(left) => Term::new(left, right),
            Self::Integers(left) => Term::of_integers(left, right),
        }
    }
}

struct Adapter<'a> {
    /// Which layer it adapts.
    layer: usize,
    placed: PlacedAdapter,
    a: Matrix<'a>,
    b: Matrix<'a>,
    /// The input as this adapter sees it.
    x: Masked<'a>,
}

fn operands<'a>(
    projection: &'a Projection<Cpu>,
    factors: &'a Option<Held>,
    x: Matrix<'a>,
) -> (Vec<Layer<'a>>, Vec<Adapter<'a>>) {
    assert_eq!(x.columns, projection.inputs(), "the input's width");
    let factors = factors.as_ref().map_or(&[][..], Held::f32s);
    let (mut layers, mut adapters) = (Vec::new(), Vec::new());
    for Placed { part, columns, adapter } in projection.placed() {
        adapters.extend(adapter.map(|placed| Adapter {
            layer: layers.len(),
            a: Matrix::new(&factors[placed.a.clone()], x.columns),
            b: Matrix::new(&factors[placed.b.clone()], columns.len()),
            x: Masked(x, placed.low_rank.dropout),
            placed,
        }));
        layers.push(Layer {
            weight: WeightRows::new(&part.weight),
            bias: part.bias.clone().map(Held::new),
            columns,
        });
    }
    (layers, adapters)
}

/// `scale·term` for each adapter, side by side.
fn reduce<'a>(
    isa: Isa,
    shape: [usize; 2],
    dtype: DType,
    adapters: &'a [Adapter<'a>],
    terms: impl Iterator<Item = Term<'a>>,
) -> Tensor<Cpu, 2> {
    let mut output = Output::new(shape, dtype);
    let mut rest = output.block();
    let job = |(adapter, term): (&Adapter<'_>, _)| {
        Job::new(rest.take_columns(adapter.placed.low_rank.rank), vec![term])
            .scaled(adapter.placed.low_rank.scale)
    };
    gemm::run(isa, adapters.iter().zip(terms).map(job).collect());
    drop(rest);
    output.finish()
}

/// Each adapter's columns of `reduced`, as `convert` makes them a left operand.
fn per_adapter<'a>(
    adapters: &[Adapter<'_>],
    reduced: &'a Option<Held>,
    convert: impl Fn(Matrix<'a>) -> Left<'a>,
) -> Vec<Left<'a>> {
    let own = |adapter: &Adapter<'_>| {
        let reduced = reduced.as_ref().expect("adapters leave a reduced input");
        convert(reduced.matrix().with_columns(adapter.placed.columns.clone()))
    };
    adapters.iter().map(own).collect()
}

/// Each adapter's `scale·dropout(x)·Aᵀ`, where `input` is `x`.
fn reduce_input(
    isa: Isa,
    input: &Left<'_>,
    shape: [usize; 2],
    dtype: DType,
    adapters: &[Adapter<'_>],
) -> Option<Tensor<Cpu, 2>> {
    let mask = |adapter: &Adapter<'_>| {
        adapter.x.1.map(|_| Left::read(isa, &adapter.x, [shape[0], adapter.a.columns]))
    };
    let masked: Vec<_> = adapters.iter().map(mask).collect();
    let terms = adapters
        .iter()
        .zip(&masked)
        .map(|(adapter, masked)| Term::new(masked.as_ref().unwrap_or(input), Right::Transposed(&adapter.a)));
    (!adapters.is_empty()).then(|| reduce(isa, shape, dtype, adapters, terms))
}

pub(super) fn reduce_alone(x: Tensor<Cpu, 2>, projection: &Projection<Cpu>) -> Option<Tensor<Cpu, 2>> {
    let (shape, dtype) = ([x.dims()[0], projection.total_rank()], x.dtype());
    let (isa, x, factors) = (Isa::for_dtype(dtype), Held::new(x), projection.factors.clone().map(Held::new));
    let (_, adapters) = operands(projection, &factors, x.matrix());
    reduce_input(isa, &Left::new(isa, x.matrix()), shape, dtype, &adapters)
}

pub(super) fn project(x: Tensor<Cpu, 2>, projection: &Projection<Cpu>) -> Projected<Cpu> {
    let (shape, dtype) = (x.dims(), x.dtype());
    let isa = Isa::for_dtype(dtype);
    let (x, factors) = (Held::new(x), projection.factors.clone().map(Held::new));
    let (layers, adapters) = operands(projection, &factors, x.matrix());
    let input = Input::new(isa, integer_set(isa, dtype, &layers), x.matrix());

    // Adapters read floats, which are not made for a projection that has none.
    let reduce = |x: &Left<'_>| reduce_input(isa, x, [shape[0], projection.total_rank()], dtype, &adapters);
    let reduced = match &input {
        Input::Floats(floats) => reduce(floats),
        Input::Integers(_) if adapters.is_empty() => None,
        Input::Integers(_) => reduce(&Left::new(isa, x.matrix())),
    };
    let held = reduced.clone().map(Held::new);
    let lows = per_adapter(&adapters, &held, |low| Left::new(isa, low));

    let mut terms: Vec<_> =
        layers.iter().map(|layer| vec![input.times(Right::Transposed(&layer.weight))]).collect();
    for (adapter, low) in adapters.iter().zip(&lows) {
        terms[adapter.layer].push(Term::new(low, Right::Plain(&adapter.b)));
    }
    let mut output = Output::new([shape[0], projection.outputs()], dtype);
    let mut rest = output.block();
    let jobs = layers.iter().zip(terms).map(|(layer, terms)| {
        Job::new(rest.take_columns(layer.columns.len()), terms).with_bias(layer.bias.as_ref().map(Held::f32s))
    });
    gemm::run(isa, jobs.collect());
    drop(rest);
    Projected { output: output.finish(), reduced }
}

pub(super) fn project_backward(
    x: Tensor<Cpu, 2>,
    projection: &Projection<Cpu>,
    reduced: Option<Tensor<Cpu, 2>>,
    d_output: Tensor<Cpu, 2>,
    gradients: &mut Tensor<Cpu, 1>,
    wants_input: bool,
) -> Option<Tensor<Cpu, 2>> {
    let (shape, dtype) = (x.dims(), x.dtype());
    assert_eq!(d_output.dims(), [shape[0], projection.outputs()], "the output gradient's shape");
    let isa = Isa::for_dtype(dtype);
    let (x, d_output, factors) =
        (Held::new(x), Held::new(d_output), projection.factors.clone().map(Held::new));
    let (layers, adapters) = operands(projection, &factors, x.matrix());
    let dys: Vec<_> =
        layers.iter().map(|layer| d_output.matrix().with_columns(layer.columns.clone())).collect();
    let integers = integer_set(isa, dtype, &layers).filter(|_| shape[0] >= LEAST_INTEGER_BACKWARD_ROWS);
    let dy_lefts: Vec<_> = dys.iter().map(|dy| Input::new(isa, integers, *dy)).collect();

    let d_reduced = (!adapters.is_empty()).then(|| {
        let terms =
            adapters.iter().map(|adapter| dy_lefts[adapter.layer].times(Right::Transposed(&adapter.b)));
        Held::new(reduce(isa, [shape[0], projection.total_rank()], dtype, &adapters, terms))
    });
    if !adapters.is_empty() {
        add_adapter_gradients(isa, &adapters, &dys, [&reduced.map(Held::new), &d_reduced], gradients);
    }

    wants_input.then(|| {
        let d_lows = per_adapter(&adapters, &d_reduced, |d_low| Left::new(isa, d_low));
        let base = layers.iter().zip(&dy_lefts).map(|(layer, dy)| dy.times(Right::Plain(&layer.weight)));
        let low_rank = (adapters.iter().zip(&d_lows))
            .map(|(adapter, d_low)| Term::new(d_low, Right::Plain(&adapter.a)).masked(adapter.x.1));
        let mut dx = Output::new(shape, dtype);
        gemm::run(isa, vec![Job::new(dx.block(), base.chain(low_rank).collect())]);
        dx.finish()
    })
}

/// `dA += d_lowᵀ·x` and `dBᵀ += lowᵀ·dy`, straight into the flat buffer.
fn add_adapter_gradients(
    isa: Isa,
    adapters: &[Adapter<'_>],
    dys: &[Matrix<'_>],
    [reduced, d_reduced]: [&Option<Held>; 2],
    gradients: &mut Tensor<Cpu, 1>,
) {
    let lows = per_adapter(adapters, reduced, |low| Left::transposed(isa, low));
    let d_lows = per_adapter(adapters, d_reduced, |d_low| Left::transposed(isa, d_low));
    let mut gradients = Borrowed::new(gradients);
    let (mut rest, mut passed) = (gradients.values::<f32>(), 0);
    let mut jobs = Vec::new();
    for ((adapter, low), d_low) in adapters.iter().zip(&lows).zip(&d_lows) {
        let PlacedAdapter { a, b, .. } = &adapter.placed;
        let own =
            rest.split_off_mut(..b.end - passed).expect("the gradient buffer is as long as the factors");
        let (da, db) = own[a.start - passed..].split_at_mut(a.len());
        passed = b.end;
        let dy = &dys[adapter.layer];
        jobs.push(Job::new(
            Block::adding_to(da, adapter.a.columns),
            vec![Term::new(d_low, Right::Plain(&adapter.x))],
        ));
        jobs.push(Job::new(Block::adding_to(db, dy.columns), vec![Term::new(low, Right::Plain(dy))]));
    }
    gemm::run(isa, jobs);
}
