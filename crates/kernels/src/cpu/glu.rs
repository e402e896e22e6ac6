//! A gated MLP's nonlinearity.

use burn::tensor::Tensor;

use super::matrix::Held;
use super::output::map_rows;
use super::rowwise::hold;
use crate::simd::Isa;
use crate::{Activation, Cpu};

/// Parts gates and values that take turns, and clamps them.
fn part(isa: Isa, pairs: &[f32], limit: f32, [gates, ups]: [&mut [f32]; 2]) {
    isa.run(
        #[inline(always)]
        || {
            for ([gate, up], (own_gate, own_up)) in pairs.as_chunks().0.iter().zip(gates.iter_mut().zip(ups))
            {
                // Unlike `min`, this keeps a NaN.
                *own_gate = if *gate > limit { limit } else { *gate };
                *own_up = up.clamp(-limit, limit) + 1.0;
            }
        },
    );
}

/// Replaces `pairs` with their gradients, which are zero where they were clamped.
fn join(isa: Isa, pairs: &mut [f32], limit: f32, [d_gates, d_ups]: [&[f32]; 2]) {
    isa.run(
        #[inline(always)]
        || {
            for ([gate, up], (d_gate, d_up)) in
                pairs.as_chunks_mut().0.iter_mut().zip(d_gates.iter().zip(d_ups))
            {
                *gate = if *gate > limit { 0.0 } else { *d_gate };
                *up = if up.abs() > limit { 0.0 } else { *d_up };
            }
        },
    );
}

pub(super) fn glu(gate_up: Tensor<Cpu, 2>, activation: Activation) -> Tensor<Cpu, 2> {
    let ([rows, both], dtype, isa) = (gate_up.dims(), gate_up.dtype(), Isa::current());
    let gate_up = hold(gate_up, [rows, both / 2 * 2]);
    let gate_up = gate_up.matrix();
    map_rows(isa, [rows, both / 2], dtype, 2 * both, |row, output, spare| {
        let (input, parted) = spare.split_at_mut(both);
        gate_up.read_row(isa, row, input);
        let (gates, ups) = match activation.limit() {
            Some(limit) => {
                let (gates, ups) = parted.split_at_mut(both / 2);
                part(isa, input, limit, [&mut *gates, &mut *ups]);
                (gates, ups)
            }
            None => input.split_at_mut(both / 2),
        };
        isa.glu(activation, gates, ups, output);
    })
}

pub(super) fn glu_backward(
    gate_up: Tensor<Cpu, 2>,
    activation: Activation,
    d_output: Tensor<Cpu, 2>,
) -> Tensor<Cpu, 2> {
    let ([rows, width], dtype, isa) = (d_output.dims(), gate_up.dtype(), Isa::current());
    let (gate_up, d_output) = (hold(gate_up, [rows, 2 * width]), Held::new(d_output));
    let (gate_up, d_output) = (gate_up.matrix(), d_output.matrix());
    map_rows(isa, [rows, 2 * width], dtype, 3 * width, |row, dx, spare| {
        let (dy, parted) = spare.split_at_mut(width);
        gate_up.read_row(isa, row, dx);
        d_output.read_row(isa, row, dy);
        let Some(limit) = activation.limit() else {
            let (gates, ups) = dx.split_at_mut(width);
            return isa.glu_backward(activation, gates, ups, dy);
        };
        let (gates, ups) = parted.split_at_mut(width);
        part(isa, dx, limit, [&mut *gates, &mut *ups]);
        isa.glu_backward(activation, gates, ups, dy);
        join(isa, dx, limit, [&*gates, &*ups]);
    })
}
