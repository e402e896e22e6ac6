//! Log-probabilities with a running softmax over pieces of the vocabulary.
//!
//! A value's gradient is its target's row of the head, less the mean row under the softmax. That mean
//! is summed piece by piece beside the denominator, so each logit is computed once.

use std::ops::Range;

use burn::tensor::{DType, Int, Tensor};
use half::bf16;
use rayon::prelude::*;

use super::gemm::{self, Job, Left, Right, Term};
use super::linear::WeightRows;
use super::matrix::{Held, Matrix};
use super::output::Block;
use crate::rows::RowSource;
use crate::simd::Isa;
use crate::{Cpu, LogProbs, Softening, Weight, floats};

/// The logits that exist at one time: 6 MiB.
const CHUNK_ROWS: usize = 1024;
const CHUNK_TOKENS: usize = 1536;

/// The head, from one of its rows on.
struct From<'a>(&'a WeightRows<'a>, usize);

impl RowSource for From<'_> {
    fn read(&self, isa: Isa, rows: Range<usize>, columns: Range<usize>, out: &mut [f32], stride: usize) {
        self.0.read(isa, rows.start + self.1..rows.end + self.1, columns, out, stride);
    }

    fn read_bf16(
        &self,
        isa: Isa,
        rows: Range<usize>,
        columns: Range<usize>,
        out: &mut [bf16],
        stride: usize,
    ) {
        self.0.read_bf16(isa, rows.start + self.1..rows.end + self.1, columns, out, stride);
    }
}

/// One row's softmax so far. The target is kept apart from the other tokens, so that nothing
/// cancels when the model is nearly sure of it.
#[derive(Clone, Copy)]
struct Softmax {
    target: usize,
    target_logit: f32,
    /// That of the soft cap, at the target's logit.
    target_derivative: f32,
    largest: f32,
    /// `Σ e^(logit - largest)` over the other tokens.
    others: f32,
}

impl Softmax {
    /// Takes in the logits of `tokens`, turns them into weights, and returns the factor that brings
    /// earlier weights to the same scale.
    fn absorb(&mut self, isa: Isa, tokens: &Range<usize>, logits: &mut [f32]) -> f32 {
        let largest = self.largest.max(isa.largest(logits));
        if tokens.contains(&self.target) {
            self.target_logit = std::mem::replace(&mut logits[self.target - tokens.start], f32::NEG_INFINITY);
        }
        let shrink = (self.largest - largest).exp();
        self.others = self.others * shrink + isa.exp_and_sum(logits, 1.0, largest);
        self.largest = largest;
        shrink
    }

    /// The same for logits that are yet to be capped. Each weight is left times the cap's derivative.
    fn absorb_capped(&mut self, isa: Isa, tokens: &Range<usize>, logits: &mut [f32], cap: f32) -> f32 {
        let derivatives = &mut [0.0; CHUNK_TOKENS][..logits.len()];
        isa.soft_cap(logits, cap, derivatives);
        if tokens.contains(&self.target) {
            self.target_derivative = derivatives[self.target - tokens.start];
        }
        let shrink = self.absorb(isa, tokens, logits);
        isa.multiply(logits, derivatives);
        shrink
    }

    fn total(&self) -> f32 {
        self.others + (self.target_logit - self.largest).exp()
    }
}

pub(super) fn log_probs(
    hidden: Tensor<Cpu, 2>,
    head: &Weight<Cpu>,
    targets: Tensor<Cpu, 1, Int>,
    Softening { temperature, cap }: Softening,
    wants_gradient: bool,
) -> LogProbs<Cpu> {
    let ([rows, width], [vocabulary, head_width], device) = (hidden.dims(), head.dims(), hidden.device());
    assert_eq!((width, rows), (head_width, targets.dims()[0]), "the hidden states' shape");
    let isa = Isa::for_dtype(hidden.dtype());
    let (hidden, head) = (Held::new(hidden), WeightRows::new(head));
    let start = |target: i64| {
        assert!((0..vocabulary as i64).contains(&target), "token {target} is outside the vocabulary");
        Softmax {
            target: target as usize,
            target_logit: f32::NAN,
            target_derivative: 1.0,
            largest: f32::NEG_INFINITY,
            others: 0.0,
        }
    };
    let mut softmaxes: Vec<_> = targets.into_data().iter::<i64>().map(start).collect();
    // Without gradients each row gets one idle value, so that the same loops serve both cases.
    let gradient_width = if wants_gradient { width } else { 1 };
    let mut gradients = vec![0.0; rows * gradient_width];

    let height = rows.div_ceil(rows.div_ceil(CHUNK_ROWS).max(1)).max(1);
    let mut logits = vec![0.0; height * CHUNK_TOKENS.min(vocabulary)];
    let chunks = softmaxes.chunks_mut(height).zip(gradients.chunks_mut(height * gradient_width));
    for (chunk, (softmaxes, means)) in chunks.enumerate() {
        let own_rows = chunk * height..chunk * height + softmaxes.len();
        let hidden = Left::new(isa, hidden.matrix().block(own_rows, 0..width));
        for first in (0..vocabulary).step_by(CHUNK_TOKENS) {
            let (tokens, head) = (first..vocabulary.min(first + CHUNK_TOKENS), From(&head, first));
            let logits = &mut logits[..softmaxes.len() * tokens.len()];
            let job = Job::new(
                Block::replacing(logits, tokens.len()),
                vec![Term::new(&hidden, Right::Transposed(&head))],
            );
            gemm::run(isa, vec![job.scaled(1.0 / temperature)]);

            let by_row =
                (&mut *softmaxes, logits.par_chunks_mut(tokens.len()), means.par_chunks_mut(gradient_width));
            by_row.into_par_iter().with_min_len(16).for_each(|(softmax, logits, mean)| {
                let shrink = match cap {
                    Some(cap) => softmax.absorb_capped(isa, &tokens, logits, cap / temperature),
                    None => softmax.absorb(isa, &tokens, logits),
                };
                if shrink != 1.0 {
                    isa.scale(mean, shrink);
                }
            });
            if wants_gradient {
                let weights = Left::new(isa, Matrix::new(logits, tokens.len()));
                let terms = vec![Term::new(&weights, Right::Plain(&head))];
                gemm::run(isa, vec![Job::new(Block::adding_to(means, width), terms)]);
            }
        }
    }

    let values = softmaxes.iter().map(|row| row.target_logit - row.largest - row.total().ln()).collect();
    let gradients = wants_gradient.then(|| {
        let mut target_row = vec![0.0; width];
        for (softmax, gradient) in softmaxes.iter().zip(gradients.chunks_mut(width)) {
            head.read(isa, softmax.target..softmax.target + 1, 0..width, &mut target_row, width);
            let (scale, share) =
                (1.0 / (softmax.total() * temperature), softmax.others * softmax.target_derivative);
            gradient
                .iter_mut()
                .zip(&target_row)
                .for_each(|(gradient, own)| *gradient = (own * share - *gradient) * scale);
        }
        floats(gradients, [rows, width], DType::F32, &device)
    });
    let best = softmaxes.iter().map(|row| -row.total().ln()).collect();
    let [values, best] = [values, best].map(|each| floats(each, [rows], DType::F32, &device));
    LogProbs { values, best, d_hidden: gradients }
}
