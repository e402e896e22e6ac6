//! A divergence over the whole vocabulary, a chunk of rows at a time.
//!
//! A mixture of two distributions needs both of their denominators first. So a chunk has whole rows of logits,
//! and each head is multiplied once. The student's logits then become their own gradient.

use burn::tensor::DType;
use rayon::prelude::*;

use super::gemm::{self, Job, Left, Right, Term};
use super::linear::WeightRows;
use super::matrix::{Held, Matrix};
use super::output::Block;
use crate::simd::Isa;
use crate::{Cpu, Divergence, Divergences, Logits, floats};

/// A vector's lanes add up this many values before f64 takes over, so that a long row's sum keeps its digits.
const SUMMED_TOGETHER: usize = 2048;

pub(super) fn divergence(
    student: &Logits<Cpu>,
    teacher: &Logits<Cpu>,
    Divergence { beta, temperature }: Divergence,
    gradient_tokens: Option<&[u32]>,
) -> Divergences<Cpu> {
    let ([rows, vocabulary], width) = (student.shape_with(teacher), student.hidden.dims()[1]);
    let sides = [student, teacher].map(|Logits { hidden, head, .. }| {
        (Isa::for_dtype(hidden.dtype()), Held::new(hidden.clone()), WeightRows::new(head), head.dims()[1])
    });
    let (isa, _, head, _) = &sides[0];
    let height = rows.div_ceil(rows.div_ceil(Divergence::chunk_rows(vocabulary)).max(1)).max(1);
    let mut buffers = [(); 2].map(|()| vec![0.0; height * vocabulary]);
    let (mut values, mut d_hidden, mut d_named) = (vec![0.0; rows], Vec::new(), Vec::new());

    for (chunk, values) in values.chunks_mut(height).enumerate() {
        let own_rows = chunk * height..chunk * height + values.len();
        let mut logits = buffers.each_mut().map(|buffer| &mut buffer[..own_rows.len() * vocabulary]);
        for ((isa, hidden, head, width), logits) in sides.iter().zip(&mut logits) {
            let hidden = Left::new(*isa, hidden.matrix().block(own_rows.clone(), 0..*width));
            let terms = vec![Term::new(&hidden, Right::Transposed(head))];
            gemm::run(
                *isa,
                vec![Job::new(Block::replacing(logits, vocabulary), terms).scaled(1.0 / temperature)],
            );
        }
        let [own, other] = logits;
        (values, own.par_chunks_mut(vocabulary), other.par_chunks_mut(vocabulary))
            .into_par_iter()
            .for_each_init(
                || ([(); 3].map(|()| vec![0.0; vocabulary]), vec![0.0; vocabulary]),
                |(scratch, d_cap), (value, own, other)| {
                    // The student comes last, so that its cap's derivatives are the ones that stay.
                    for (cap, logits) in [(teacher.cap, &mut *other), (student.cap, &mut *own)] {
                        cap.into_iter().for_each(|cap| isa.soft_cap(logits, cap / temperature, d_cap));
                    }
                    *value = of_row(*isa, own, other, beta, scratch);
                    if student.cap.is_some() {
                        isa.multiply(own, d_cap);
                    }
                },
            );

        let Some(tokens) = gradient_tokens else { continue };
        for d_logits in own.chunks(vocabulary) {
            // A token that only the student has takes no part.
            d_named.extend(
                tokens.iter().map(|token| d_logits.get(*token as usize).unwrap_or(&0.0) / temperature),
            );
        }
        d_hidden.resize(own_rows.end * width, 0.0);
        let d_logits = Left::new(*isa, Matrix::new(own, vocabulary));
        let out = Block::replacing(&mut d_hidden[own_rows.start * width..], width);
        gemm::run(
            *isa,
            vec![Job::new(out, vec![Term::new(&d_logits, Right::Plain(head))]).scaled(1.0 / temperature)],
        );
    }

    let device = student.hidden.device();
    let matrix = |values: Vec<f32>| {
        let shape = [rows, values.len() / rows];
        (!values.is_empty()).then(|| floats(values, shape, DType::F32, &device))
    };
    Divergences {
        values: floats(values, [rows], DType::F32, &device),
        d_hidden: matrix(d_hidden),
        d_logits: matrix(d_named),
    }
}

/// Returns one row's divergence, and replaces the `student`'s logits with their gradient.
fn of_row(isa: Isa, student: &mut [f32], teacher: &mut [f32], beta: f32, scratch: &mut [Vec<f32>; 3]) -> f32 {
    let [q, p, spare] = scratch;
    let [(own_largest, own_total), (largest, total)] = [softmax(isa, student, q), softmax(isa, teacher, p)];
    // From here on `student` has `log q - log p`, and then `log q - log m`.
    let shift = (total / own_total).ln() as f32;
    isa.run(
        #[inline(always)]
        || {
            for (own, other) in student.iter_mut().zip(&*teacher) {
                *own = (*own - own_largest) - (other - largest) + shift;
            }
        },
    );
    let forward_kl = -dot(isa, p, student);
    if beta == 0.0 {
        student.copy_from_slice(q);
        isa.add_scaled(student, p, -1.0);
        return forward_kl as f32;
    }
    if beta == 1.0 {
        let value = dot(isa, q, student) as f32;
        isa.softmax_backward(q, student, value, 1.0);
        return value;
    }
    let from_teacher = teacher;
    against_mixture(isa, student, from_teacher, beta, spare);
    let (own, other) = (dot(isa, q, student), dot(isa, p, from_teacher));
    isa.softmax_backward(q, student, own as f32, 1.0 - beta);
    beta * other as f32 + (1.0 - beta) * own as f32
}

/// Writes the softmax of `logits`. Returns the largest of them, and `Σ e^(logit - largest)`.
fn softmax(isa: Isa, logits: &[f32], out: &mut [f32]) -> (f32, f64) {
    let largest = isa.largest(logits);
    out.copy_from_slice(logits);
    let sums = out.chunks_mut(SUMMED_TOGETHER).map(|piece| f64::from(isa.exp_and_sum(piece, 1.0, largest)));
    let total: f64 = sums.sum();
    isa.scale(out, total.recip() as f32);
    (largest, total)
}

fn dot(isa: Isa, a: &[f32], b: &[f32]) -> f64 {
    a.chunks(SUMMED_TOGETHER).zip(b.chunks(SUMMED_TOGETHER)).map(|(a, b)| f64::from(isa.dot(a, b))).sum()
}

/// Replaces `ratios`, which are `log q - log p`, with `log q - log m`, and writes `log p - log m` to `from_teacher`.
fn against_mixture(isa: Isa, ratios: &mut [f32], from_teacher: &mut [f32], beta: f32, spare: &mut [f32]) {
    let (log_own, log_other) = ((1.0 - beta).ln(), beta.ln());
    isa.run(
        #[inline(always)]
        || {
            for (lesser, ratio) in spare.iter_mut().zip(&*ratios) {
                *lesser = -(ratio + log_own - log_other).abs();
            }
        },
    );
    // The mixture's smaller part over its larger one.
    isa.exp_and_sum(spare, 1.0, 0.0);
    isa.run(
        #[inline(always)]
        || {
            for ((ratio, from_teacher), lesser) in ratios.iter_mut().zip(from_teacher).zip(&*spare) {
                let rest = ln_1p(*lesser);
                *from_teacher = -(*ratio + log_own).max(log_other) - rest;
                *ratio = -(log_other - *ratio).max(log_own) - rest;
            }
        },
    );
}

/// `log(1 + x)` from 0 to 1, by the series of `2·atanh(x / (2 + x))`, which the compiler can vectorise.
#[inline(always)]
fn ln_1p(x: f32) -> f32 {
    let z = x / (2.0 + x);
    let mut series = 2.0 / 15.0;
    for coefficient in [2.0 / 13.0, 2.0 / 11.0, 2.0 / 9.0, 2.0 / 7.0, 2.0 / 5.0, 2.0 / 3.0, 2.0] {
        series = series * (z * z) + coefficient;
    }
    series * z
}
