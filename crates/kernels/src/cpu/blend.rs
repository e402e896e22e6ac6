//! Weighted sums of rows.

use burn::tensor::{DType, Tensor};

use super::matrix::Held;
use super::output::map_rows;
use crate::simd::Isa;
use crate::tensors::to_indices;
use crate::{Blend, Cpu, to_floats};

pub(super) fn blend(rows: Tensor<Cpu, 2>, blend: &Blend<Cpu>) -> Tensor<Cpu, 2> {
    let ([count, width], dtype, isa) = (rows.dims(), rows.dtype(), Isa::current());
    assert_eq!(count, blend.count(), "the rows to blend");
    let rows = Held::new(rows);
    let (rows, sources, weights) =
        (rows.matrix(), to_indices(blend.rows.clone()), to_floats(blend.all_weights()));
    map_rows(isa, [blend.tokens(), width], dtype, width, |token, sum, row| {
        sum.fill(0.0);
        for entry in token * blend.per_token..(token + 1) * blend.per_token {
            rows.read_row(isa, sources[entry] as usize, row);
            isa.add_scaled(sum, row, weights[entry]);
        }
    })
}

pub(super) fn blend_backward(
    rows: Tensor<Cpu, 2>,
    blend: &Blend<Cpu>,
    d_output: Tensor<Cpu, 2>,
) -> [Tensor<Cpu, 2>; 2] {
    let ([count, width], dtype, isa) = (rows.dims(), rows.dtype(), Isa::current());
    assert_eq!((count, d_output.dims()), (blend.count(), [blend.tokens(), width]), "a blend's operands");
    let (rows, d_output, entries) = (Held::new(rows), Held::new(d_output), blend.entries());
    let (rows, d_output) = (rows.matrix(), d_output.matrix());
    let (sources, weights) = (to_indices(blend.rows.clone()), to_floats(blend.all_weights()));
    let d_rows = map_rows(isa, [count, width], dtype, 0, |row, d_row, _| {
        let entry = entries[row] as usize;
        d_output.read_row(isa, entry / blend.per_token, d_row);
        isa.scale(d_row, weights[entry]);
    });
    let shape = [blend.tokens(), blend.per_token];
    let d_weights = map_rows(isa, shape, DType::F32, 2 * width, |token, d_weights, spare| {
        let (upstream, row) = spare.split_at_mut(width);
        d_output.read_row(isa, token, upstream);
        for (d_weight, source) in d_weights.iter_mut().zip(&sources[token * blend.per_token..]) {
            rows.read_row(isa, *source as usize, row);
            *d_weight = isa.dot(upstream, row);
        }
    });
    [d_rows, d_weights]
}
