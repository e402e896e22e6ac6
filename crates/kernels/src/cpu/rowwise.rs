//! Operations that work on each token alone: RMSNorm and RoPE.

use burn::tensor::Tensor;

use super::matrix::Held;
use super::output::map_rows;
use crate::simd::Isa;
use crate::{Cpu, Heads, Norm, Rotary};

fn inverse_rms(isa: Isa, x: &[f32], epsilon: f32) -> f32 {
    1.0 / (isa.dot(x, x) / x.len() as f32 + epsilon).sqrt()
}

pub(super) fn normalise(isa: Isa, x: &mut [f32], weight: &[f32], epsilon: f32) {
    assert_eq!(x.len(), weight.len(), "the norm's width");
    let inverse = inverse_rms(isa, x, epsilon);
    isa.run(
        #[inline(always)]
        || x.iter_mut().zip(weight).for_each(|(x, weight)| *x *= inverse * weight),
    );
}

/// Replaces `gradient`, the output's, with the input's.
pub(super) fn normalise_backward(isa: Isa, x: &[f32], weight: &[f32], epsilon: f32, gradient: &mut [f32]) {
    assert_eq!(x.len(), weight.len(), "the norm's width");
    let inverse = inverse_rms(isa, x, epsilon);
    isa.run(
        #[inline(always)]
        || gradient.iter_mut().zip(weight).for_each(|(gradient, weight)| *gradient *= weight * inverse),
    );
    let along = isa.dot(gradient, x) * inverse * inverse / x.len() as f32;
    isa.run(
        #[inline(always)]
        || gradient.iter_mut().zip(x).for_each(|(gradient, x)| *gradient -= x * along),
    );
}

/// Holds an operand that must have `shape`.
pub(super) fn hold(tensor: Tensor<Cpu, 2>, shape: [usize; 2]) -> Held {
    assert_eq!(tensor.dims(), shape, "the operands' shapes differ");
    Held::new(tensor)
}

pub(super) fn rms_norm(
    x: Tensor<Cpu, 2>,
    addend: Option<Tensor<Cpu, 2>>,
    norm: &Norm<Cpu>,
) -> [Tensor<Cpu, 2>; 2] {
    let (shape, dtype, isa) = (x.dims(), x.dtype(), Isa::current());
    let sum = addend.map_or(x.clone(), |addend| {
        let (x, addend) = (Held::new(x), hold(addend, shape));
        let (x, addend) = (x.matrix(), addend.matrix());
        map_rows(isa, shape, dtype, shape[1], |row, sum, spare| {
            x.read_row(isa, row, sum);
            addend.read_row(isa, row, spare);
            isa.add(sum, spare);
        })
    });
    // The norm reads the sum as it is stored, so that recomputing from the sum gives the same bits.
    let (input, weight) = (Held::new(sum.clone()), Held::new(norm.weight.clone()));
    let (input, weight) = (input.matrix(), weight.f32s());
    let normed = map_rows(isa, shape, dtype, 0, |row, normed, _| {
        input.read_row(isa, row, normed);
        normalise(isa, normed, weight, norm.epsilon);
    });
    [sum, normed]
}

pub(super) fn rms_norm_backward(
    sum: Tensor<Cpu, 2>,
    norm: &Norm<Cpu>,
    d_normed: Tensor<Cpu, 2>,
    d_sum: Option<Tensor<Cpu, 2>>,
) -> Tensor<Cpu, 2> {
    let (shape, dtype, isa) = (sum.dims(), sum.dtype(), Isa::current());
    let (sum, d_normed, weight) = (Held::new(sum), hold(d_normed, shape), Held::new(norm.weight.clone()));
    let d_sum = d_sum.map(|d_sum| hold(d_sum, shape));
    let (sum, d_normed, weight) = (sum.matrix(), d_normed.matrix(), weight.f32s());
    let d_sum = d_sum.as_ref().map(Held::matrix);
    map_rows(isa, shape, dtype, shape[1], |row, dx, spare| {
        sum.read_row(isa, row, spare);
        d_normed.read_row(isa, row, dx);
        normalise_backward(isa, spare, weight, norm.epsilon, dx);
        if let Some(d_sum) = d_sum {
            d_sum.read_row(isa, row, spare);
            isa.add(dx, spare);
        }
    })
}

/// A [`Rotary`] with its operands borrowed.
struct Turner {
    heads: Heads,
    pairs: usize,
    table: Held,
    norms: Option<([Held; 2], f32)>,
}

impl Turner {
    fn new(rotary: &Rotary<Cpu>, heads: Heads, shape: [usize; 2]) -> Self {
        assert_eq!(shape, [rotary.table.dims()[0], heads.width()], "the shape of qkv");
        let norms =
            rotary.norms.clone().map(|norms| ([norms.query, norms.key].map(Held::new), norms.epsilon));
        Self { heads, pairs: rotary.pairs(), table: Held::new(rotary.table.clone()), norms }
    }

    /// Turns a row's query and key heads forwards, or backwards if `direction` is -1.
    fn turn(&self, isa: Isa, row: usize, qkv: &mut [f32], direction: f32) {
        let (cos, sin) = self.table.f32s()[row * 2 * self.pairs..][..2 * self.pairs].split_at(self.pairs);
        isa.run(
            #[inline(always)]
            || {
                for head in qkv.chunks_mut(self.heads.size).take(self.heads.queries + self.heads.keys) {
                    let (first, second) = head[..2 * self.pairs].split_at_mut(self.pairs);
                    for ((first, second), (cos, sin)) in first.iter_mut().zip(second).zip(cos.iter().zip(sin))
                    {
                        let sin = sin * direction;
                        (*first, *second) = (*first * cos - *second * sin, *second * cos + *first * sin);
                    }
                }
            },
        );
    }

    /// The norm weight and epsilon of each head that has them.
    fn head_norms(&self) -> impl Iterator<Item = (&[f32], f32)> {
        self.norms.iter().flat_map(|([query, key], epsilon)| {
            let queries = std::iter::repeat_n((query.f32s(), *epsilon), self.heads.queries);
            queries.chain(std::iter::repeat_n((key.f32s(), *epsilon), self.heads.keys))
        })
    }
}

pub(super) fn rope(qkv: Tensor<Cpu, 2>, heads: Heads, rotary: &Rotary<Cpu>) -> Tensor<Cpu, 2> {
    let (shape, dtype, isa) = (qkv.dims(), qkv.dtype(), Isa::current());
    let (qkv, turner) = (Held::new(qkv), Turner::new(rotary, heads, shape));
    let qkv = qkv.matrix();
    map_rows(isa, shape, dtype, 0, |row, output, _| {
        qkv.read_row(isa, row, output);
        for (head, (weight, epsilon)) in output.chunks_mut(heads.size).zip(turner.head_norms()) {
            normalise(isa, head, weight, epsilon);
        }
        turner.turn(isa, row, output, 1.0);
    })
}

pub(super) fn rope_backward(
    input: Option<Tensor<Cpu, 2>>,
    heads: Heads,
    rotary: &Rotary<Cpu>,
    d_output: Tensor<Cpu, 2>,
) -> Tensor<Cpu, 2> {
    let (shape, dtype, isa) = (d_output.dims(), d_output.dtype(), Isa::current());
    let (d_output, turner) = (Held::new(d_output), Turner::new(rotary, heads, shape));
    let input = rotary.normalises().then(|| hold(input.expect("a norm's gradient needs its input"), shape));
    let (d_output, input) = (d_output.matrix(), input.as_ref().map(Held::matrix));
    map_rows(isa, shape, dtype, shape[1], |row, dx, x| {
        d_output.read_row(isa, row, dx);
        turner.turn(isa, row, dx, -1.0);
        let Some(input) = input else { return };
        input.read_row(isa, row, x);
        let by_head = dx.chunks_mut(heads.size).zip(x.chunks(heads.size));
        for ((dx, x), (weight, epsilon)) in by_head.zip(turner.head_norms()) {
            normalise_backward(isa, x, weight, epsilon, dx);
        }
    })
}
