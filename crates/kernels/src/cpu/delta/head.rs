//! One key head's share of some rows, and all that happens to it before and after the delta rule.

use std::ops::Range;

use super::chunk::{Chunk, Probes};
use super::sheet::{Multiplier, Sheet};
use crate::Activation;
use crate::DeltaHeads;
use crate::cpu::matrix::Matrix;
use crate::cpu::rowwise::{normalise, normalise_backward};
use crate::delta::LENGTH_EPSILON;
use crate::simd::Isa;

/// The layer's input and parameters, borrowed.
pub(super) struct Operands<'a> {
    pub isa: Isa,
    pub heads: DeltaHeads,
    pub x: Matrix<'a>,
    pub convolution: &'a [f32],
    pub rates: &'a [f32],
    pub biases: &'a [f32],
    pub norm: (&'a [f32], f32),
}

fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + (-x).exp())
}

/// Tokens count from the first of the rows.
pub(super) struct Head<'a> {
    operands: &'a Operands<'a>,
    /// Its columns of each section of the input.
    pub columns: [Range<usize>; 6],
    /// The convolution's inputs for the query, the key and the values, below `taps - 1` earlier rows.
    pub inputs: [Sheet; 3],
    /// The row of `inputs` that comes before each.
    before: Vec<usize>,
    pub gates: Sheet,
    /// These three have a row for each value head: β, α, and the derivative of `ln α`.
    strengths: Sheet,
    decays: Sheet,
    decay_derivatives: Sheet,
}

/// A run of tokens after the convolution.
pub(super) struct Convolved {
    tokens: Range<usize>,
    /// Before and after SiLU.
    sums: [Sheet; 3],
    pub active: [Sheet; 3],
}

impl<'a> Head<'a> {
    /// `previous` has the token that each one follows, if it is among them.
    pub fn new(
        operands: &'a Operands<'a>,
        key_head: usize,
        rows: Range<usize>,
        previous: impl Iterator<Item = Option<usize>>,
    ) -> Self {
        let Operands { isa, heads, x, .. } = *operands;
        let columns = heads.sections().map(|section| {
            let width = section.len() / heads.keys;
            section.start + key_head * width..section.start + (key_head + 1) * width
        });
        let read =
            |section: usize, margin| Sheet::read(isa, x, rows.clone(), columns[section].clone(), margin);
        let (past, logits) = (heads.taps - 1, [read(4, 0), read(5, 0)]);
        let [mut strengths, mut decays, mut decay_derivatives] =
            [(); 3].map(|()| Sheet::zeros(heads.group(), rows.len()));
        for member in 0..heads.group() {
            let head = key_head * heads.group() + member;
            for token in 0..rows.len() {
                let (rate, step) =
                    (operands.rates[head], logits[1].row(token)[member] + operands.biases[head]);
                strengths.row_mut(member)[token] = sigmoid(logits[0].row(token)[member]);
                decays.row_mut(member)[token] = (-rate * (step.max(0.0) + (-step.abs()).exp().ln_1p())).exp();
                decay_derivatives.row_mut(member)[token] = -rate * sigmoid(step);
            }
        }
        let history = (0..past).map(|row| row.saturating_sub(1));
        let before =
            history.chain(previous.map(|token| token.map_or(past - 1, |token| past + token))).collect();
        let (inputs, gates) = ([0, 1, 2].map(|section| read(section, past)), read(3, 0));
        Self { operands, columns, inputs, before, gates, strengths, decays, decay_derivatives }
    }

    /// The rows of `inputs` that a token's convolution reads, each with its weights for `section`.
    fn taps(&self, section: usize, token: usize) -> impl Iterator<Item = (usize, &[f32])> {
        let heads = self.operands.heads;
        let rows = std::iter::successors(Some(token + heads.taps - 1), |row| Some(self.before[*row]));
        let weights = self.operands.convolution.chunks(heads.channels()).rev();
        rows.zip(weights.map(move |weights| &weights[self.columns[section].clone()]))
    }

    pub fn convolve(&self, tokens: Range<usize>) -> Convolved {
        let isa = self.operands.isa;
        let sums = [0, 1, 2].map(|section| {
            let mut sums = Sheet::zeros(tokens.len(), self.columns[section].len());
            for (index, token) in tokens.clone().enumerate() {
                for (row, weights) in self.taps(section, token) {
                    isa.add_products(sums.row_mut(index), self.inputs[section].row(row), weights);
                }
            }
            sums
        });
        let mut active = sums.clone();
        active.iter_mut().for_each(|sheet| isa.silu(sheet.flat_mut()));
        Convolved { tokens, sums, active }
    }

    /// Adds to the gradient of `inputs`, from that of the convolution's active outputs.
    pub fn convolve_backward(&self, convolved: &Convolved, d_active: [Sheet; 3], d_inputs: &mut [Sheet; 3]) {
        let isa = self.operands.isa;
        for (section, mut d_sums) in d_active.into_iter().enumerate() {
            isa.silu_backward(convolved.sums[section].flat(), d_sums.flat_mut());
            for (index, token) in convolved.tokens.clone().enumerate() {
                for (row, weights) in self.taps(section, token) {
                    isa.add_products(d_inputs[section].row_mut(row), d_sums.row(index), weights);
                }
            }
        }
    }

    /// The inverse length of a query (section 0) or a key, and the length that it is given.
    fn scaling(&self, section: usize, x: &[f32]) -> [f32; 2] {
        let length = if section == 0 { self.operands.heads.query_scale() } else { 1.0 };
        [1.0 / (self.operands.isa.dot(x, x) + LENGTH_EPSILON).sqrt(), length]
    }

    /// The scaled queries, above the scaled keys.
    pub fn probes(&self, convolved: &Convolved) -> Sheet {
        let n = convolved.tokens.len();
        let mut stacked = Sheet::zeros(2 * n, self.operands.heads.key_size);
        for row in 0..2 * n {
            let x = convolved.active[row / n].row(row % n);
            let [inverse, length] = self.scaling(row / n, x);
            self.operands.isa.add_scaled(stacked.row_mut(row), x, inverse * length);
        }
        stacked
    }

    /// The gradients of the active queries and keys.
    pub fn probes_backward(&self, convolved: &Convolved, d_stacked: &Sheet) -> [Sheet; 2] {
        let (isa, n) = (self.operands.isa, convolved.tokens.len());
        [0, 1].map(|section| {
            let mut gradient = Sheet::zeros(n, d_stacked.columns);
            for index in 0..n {
                let (x, upstream) =
                    (convolved.active[section].row(index), d_stacked.row(section * n + index));
                let [inverse, length] = self.scaling(section, x);
                let along = isa.dot(upstream, x) * inverse * inverse;
                isa.add_scaled(gradient.row_mut(index), upstream, inverse * length);
                isa.add_scaled(gradient.row_mut(index), x, -along * inverse * length);
            }
            gradient
        })
    }

    /// A value head's columns, among those of its group.
    pub fn member(&self, member: usize) -> Range<usize> {
        member * self.operands.heads.value_size..(member + 1) * self.operands.heads.value_size
    }

    /// A value head's strengths and decays.
    pub fn rates(&self, member: usize, tokens: &Range<usize>) -> [&[f32]; 2] {
        [&self.strengths, &self.decays].map(|all| &all.row(member)[tokens.clone()])
    }

    /// Turns the gradients of a token's strength and log-decay into those of their logits.
    pub fn rates_backward(
        &self,
        member: usize,
        token: usize,
        [d_strength, d_log_decay]: [f32; 2],
    ) -> [f32; 2] {
        let strength = self.strengths.row(member)[token];
        [d_strength * strength * (1.0 - strength), d_log_decay * self.decay_derivatives.row(member)[token]]
    }

    pub fn chunk<'c>(
        &'c self,
        multiplier: &mut Multiplier,
        convolved: &Convolved,
        probes: &'c Probes,
        member: usize,
        memory: &'c Sheet,
    ) -> Chunk<'c> {
        let values =
            (0..convolved.tokens.len()).map(|index| &convolved.active[2].row(index)[self.member(member)]);
        Chunk::new(multiplier, probes, memory, values, self.rates(member, &convolved.tokens))
    }

    /// Writes the gated norm of what a token read to its value head's part of `output`.
    pub fn finish(&self, member: usize, token: usize, read: &mut [f32], output: &mut [f32]) {
        let (isa, (weight, epsilon)) = (self.operands.isa, self.operands.norm);
        normalise(isa, read, weight, epsilon);
        isa.glu(
            Activation::Silu,
            &self.gates.row(token)[self.member(member)],
            read,
            &mut output[self.member(member)],
        );
    }

    /// Writes the gradient of what a token read to `d_read`, and replaces `gate` with its own.
    pub fn finish_backward(&self, read: &[f32], gate: &mut [f32], d_output: &[f32], d_read: &mut [f32]) {
        let (isa, (weight, epsilon)) = (self.operands.isa, self.operands.norm);
        d_read.copy_from_slice(read);
        normalise(isa, d_read, weight, epsilon);
        isa.glu_backward(Activation::Silu, gate, d_read, d_output);
        normalise_backward(isa, read, weight, epsilon, d_read);
    }
}
