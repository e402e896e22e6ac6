//! The gated short convolution, a row at a time. A row's few sources are still in the cache.

use burn::tensor::Tensor;

use super::matrix::{Held, Matrix};
use super::output::map_rows;
use super::rowwise::hold;
use crate::convolution::Links;
use crate::simd::Isa;
use crate::{Cpu, ShortConv};

/// Sets `sums` to the products of the two `factors`' rows that `links` has for `row`, each times its tap.
fn gather(
    isa: Isa,
    (links, row): (&Links, usize),
    factors: [Matrix<'_>; 2],
    taps: &[f32],
    sums: &mut [f32],
    spare: &mut [f32],
) {
    let (first, second) = spare.split_at_mut(sums.len());
    sums.fill(0.0);
    for [other, tap] in links.of(row) {
        factors[0].read_row(isa, other, first);
        factors[1].read_row(isa, other, second);
        isa.multiply(first, second);
        isa.add_products(sums, first, &taps[tap * first.len()..]);
    }
}

/// `b`, `c` and `x`.
fn thirds(input: &Held, width: usize) -> [Matrix<'_>; 3] {
    [0, 1, 2].map(|third| input.matrix().with_columns(third * width..(third + 1) * width))
}

pub(super) fn short_conv(input: Tensor<Cpu, 2>, conv: &ShortConv<Cpu>) -> Tensor<Cpu, 2> {
    let ([rows, width], dtype, isa) = (conv.dims(), input.dtype(), Isa::current());
    let (input, taps) = (hold(input, [rows, 3 * width]), Held::new(conv.taps.clone()));
    let ([b, c, x], taps) = (thirds(&input, width), taps.f32s());
    map_rows(isa, [rows, width], dtype, 2 * width, |row, output, spare| {
        gather(isa, (&conv.sources, row), [b, x], taps, output, spare);
        c.read_row(isa, row, &mut spare[..width]);
        isa.multiply(output, spare);
    })
}

pub(super) fn short_conv_backward(
    input: Tensor<Cpu, 2>,
    conv: &ShortConv<Cpu>,
    d_output: Tensor<Cpu, 2>,
) -> Tensor<Cpu, 2> {
    let ([rows, width], dtype, isa) = (conv.dims(), input.dtype(), Isa::current());
    let (input, d_output) = (hold(input, [rows, 3 * width]), hold(d_output, [rows, width]));
    let taps = Held::new(conv.taps.clone());
    let ([b, c, x], d_output, taps) = (thirds(&input, width), d_output.matrix(), taps.f32s());
    map_rows(isa, [rows, 3 * width], dtype, 2 * width, |row, d_input, spare| {
        let (d_b, rest) = d_input.split_at_mut(width);
        let (d_c, d_x) = rest.split_at_mut(width);
        gather(isa, (&conv.sources, row), [b, x], taps, d_c, spare);
        gather(isa, (&conv.readers, row), [d_output, c], taps, d_b, spare);
        d_x.copy_from_slice(d_b);
        for (gradient, factor) in [(d_b, x), (d_c, d_output), (d_x, b)] {
            factor.read_row(isa, row, &mut spare[..width]);
            isa.multiply(gradient, spare);
        }
    })
}
