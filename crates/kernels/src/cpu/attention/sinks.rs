use burn::tensor::{DType, Tensor};

use crate::cpu::matrix::Held;
use crate::cpu::output::map_rows;
use crate::cpu::rowwise::hold;
use crate::simd::Isa;
use crate::{Attended, Cpu};

pub(in crate::cpu) fn add_sinks(attended: Attended<Cpu>, sinks: &Tensor<Cpu, 1>) -> Attended<Cpu> {
    let ([tokens, width], dtype, isa) = (attended.output.dims(), attended.output.dtype(), Isa::current());
    let (heads, sinks) = (sinks.dims()[0], Held::new(sinks.clone()));
    let (output, totals) = (Held::new(attended.output), hold(attended.log_sum_exp, [tokens, heads]));
    let (output, totals, sinks) = (output.matrix(), totals.matrix(), sinks.f32s());
    let with_sink = |total: f32, sink: f32| total.max(sink) + (-(total - sink).abs()).exp().ln_1p();
    Attended {
        output: map_rows(isa, [tokens, width], dtype, heads, |row, mixed, own| {
            output.read_row(isa, row, mixed);
            totals.read_row(isa, row, own);
            for (head, (total, sink)) in mixed.chunks_mut(width / heads).zip(own.iter().zip(sinks)) {
                isa.scale(head, 1.0 / (1.0 + (sink - total).exp()));
            }
        }),
        log_sum_exp: map_rows(isa, [tokens, heads], DType::F32, 0, |row, own, _| {
            totals.read_row(isa, row, own);
            own.iter_mut().zip(sinks).for_each(|(total, sink)| *total = with_sink(*total, *sink));
        }),
    }
}
