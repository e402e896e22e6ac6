//! The delta rule over a few tokens at once, as matrix products.
//!
//! Let `S` be the memory before the chunk, `Mᵢⱼ` the decay from just after token `j` to just after
//! token `i`, and `eᵢ` that from the chunk's start. Token `i` writes `uᵢ` under its key:
//!
//! ```text
//! uᵢ = βᵢ·rᵢ    rᵢ = vᵢ - eᵢ·kᵢS - Σ(j<i) Mᵢⱼ(kᵢ·kⱼ)uⱼ
//!               oᵢ =      eᵢ·qᵢS + Σ(j≤i) Mᵢⱼ(qᵢ·kⱼ)uⱼ
//! ```
//!
//! Queries and keys are stacked, as are `o` and `r`, so that one product serves both lines.

use super::sheet::{Multiplier, Sheet};

/// Eight register tiles, and three vectors.
pub(super) const CHUNK: usize = 48;

/// Smaller decays count as zero, which keeps slow subnormal numbers out of the products.
const NEGLIGIBLE: f32 = 1e-18;

/// What the value heads of one key head share.
pub(super) struct Probes {
    tokens: usize,
    /// The queries, above the keys.
    stacked: Sheet,
    /// `stacked·keysᵀ`.
    overlaps: Sheet,
}

impl Probes {
    pub fn new(multiplier: &mut Multiplier, stacked: Sheet) -> Self {
        let tokens = stacked.rows / 2;
        let overlaps = multiplier.product(stacked.all(), stacked.view(tokens..2 * tokens).transposed());
        Self { tokens, stacked, overlaps }
    }
}

/// One value head's chunk, solved for what each token writes.
pub(super) struct Chunk<'a> {
    probes: &'a Probes,
    memory: &'a Sheet,
    strengths: &'a [f32],
    /// `e`.
    from_start: Vec<f32>,
    /// `M`, which is zero above its diagonal.
    decays: Sheet,
    /// The overlaps times `M`.
    weights: Sheet,
    /// `e·qS`, above `r`.
    reads: Sheet,
    /// `u`.
    written: Sheet,
}

/// The gradients of one value head's own operands.
pub(super) struct Gradients {
    pub values: Sheet,
    pub strengths: Vec<f32>,
    pub log_decays: Vec<f32>,
    /// Of the memory before the chunk.
    pub memory: Sheet,
}

impl<'a> Chunk<'a> {
    pub fn new<'v>(
        multiplier: &mut Multiplier,
        probes: &'a Probes,
        memory: &'a Sheet,
        values: impl Iterator<Item = &'v [f32]>,
        [strengths, token_decays]: [&'a [f32]; 2],
    ) -> Self {
        let (isa, n) = (multiplier.isa, probes.tokens);
        let decayed = |value: f32, decay: f32| if value * decay < NEGLIGIBLE { 0.0 } else { value * decay };
        let (mut from_start, mut decays) = (Vec::<f32>::with_capacity(n), Sheet::zeros(n, n));
        let (mut weights, mut running) = (probes.overlaps.clone(), vec![0.0; n]);
        for (i, &decay) in token_decays.iter().enumerate() {
            from_start.push(decayed(from_start.last().copied().unwrap_or(1.0), decay));
            running.iter_mut().for_each(|value| *value = decayed(*value, decay));
            running[i] = 1.0;
            decays.row_mut(i).copy_from_slice(&running);
            [i, n + i].into_iter().for_each(|row| isa.multiply(weights.row_mut(row), &running));
        }

        let mut reads = multiplier.product(probes.stacked.all(), memory.all());
        let mut written = Sheet::zeros(n, memory.columns);
        for (i, value) in values.enumerate() {
            isa.scale(reads.row_mut(i), from_start[i]);
            let rest = reads.row_mut(n + i);
            isa.scale(rest, from_start[i]);
            isa.add_rows(rest, written.flat(), &weights.row(n + i)[..i]);
            rest.iter_mut().zip(value).for_each(|(rest, value)| *rest = value - *rest);
            isa.add_scaled(written.row_mut(i), rest, strengths[i]);
        }
        Self { probes, memory, strengths, from_start, decays, weights, reads, written }
    }

    /// `o`.
    pub fn outputs(&self, multiplier: &mut Multiplier) -> Sheet {
        let n = self.probes.tokens;
        let mut outputs = multiplier.product(self.weights.view(0..n), self.written.all());
        (0..n).for_each(|i| multiplier.isa.add(outputs.row_mut(i), self.reads.row(i)));
        outputs
    }

    /// What is left of each token's write at the chunk's end.
    fn surviving(&self, multiplier: &Multiplier) -> Sheet {
        let (mut surviving, to_end) = (self.written.clone(), self.decays.row(self.probes.tokens - 1));
        to_end.iter().enumerate().for_each(|(i, decay)| multiplier.isa.scale(surviving.row_mut(i), *decay));
        surviving
    }

    /// The memory after the chunk.
    pub fn next_memory(&self, multiplier: &mut Multiplier) -> Sheet {
        let (n, mut memory, surviving) =
            (self.probes.tokens, self.memory.clone(), self.surviving(multiplier));
        multiplier.isa.scale(memory.flat_mut(), self.from_start[n - 1]);
        multiplier.add_product(
            &mut memory,
            0,
            self.probes.stacked.view(n..2 * n).transposed(),
            surviving.all(),
        );
        memory
    }

    /// Takes the gradients of the outputs and of the next memory, and adds to that of the probes.
    pub fn backward(
        &self,
        multiplier: &mut Multiplier,
        d_outputs: &Sheet,
        mut d_memory: Sheet,
        d_probes: &mut Sheet,
    ) -> Gradients {
        let (isa, n, stacked) = (multiplier.isa, self.probes.tokens, &self.probes.stacked);
        let (keys, to_end) = (stacked.view(n..2 * n), self.decays.row(n - 1));
        let mut d_written = multiplier.product(keys, d_memory.all());
        (0..n).for_each(|i| isa.scale(d_written.row_mut(i), to_end[i]));
        // For now: what each token's write is worth to the next memory.
        let mut log_decays: Vec<f32> =
            (0..n).map(|i| isa.dot(d_written.row(i), self.written.row(i))).collect();
        multiplier.add_product(&mut d_written, 0, self.weights.view(0..n).transposed(), d_outputs.all());

        // The gradient of `o` above minus that of `r`, which is solved for from the last token back.
        let mut d_reads = Sheet::zeros(2 * n, d_outputs.columns);
        let (mut values, mut strengths) = (Sheet::zeros(n, d_outputs.columns), vec![0.0; n]);
        let mut later = Vec::with_capacity(n);
        for i in (0..n).rev() {
            later.clear();
            later.extend((i + 1..n).map(|row| -self.weights.row(n + row)[i]));
            let below = &values.flat()[(i + 1) * (values.flat().len() / n)..];
            isa.add_rows(d_written.row_mut(i), below, &later);
            strengths[i] = isa.dot(d_written.row(i), self.reads.row(n + i));
            isa.add_scaled(values.row_mut(i), d_written.row(i), self.strengths[i]);
            isa.add_scaled(d_reads.row_mut(n + i), values.row(i), -1.0);
            d_reads.row_mut(i).copy_from_slice(d_outputs.row(i));
        }

        // A token's decay acts on whatever is written before it, and read from it on.
        let mut d_overlaps = multiplier.product(d_reads.all(), self.written.all().transposed());
        (0..2 * n).for_each(|row| isa.scale(d_reads.row_mut(row), self.from_start[row % n]));
        let through_memory = multiplier.product(d_reads.all(), self.memory.all().transposed());
        let mut from_before = self.from_start[n - 1] * isa.dot(self.memory.flat(), d_memory.flat());
        let mut crossing = log_decays.clone();
        for i in (0..n).rev() {
            d_overlaps.row_mut(n + i)[i] = 0.0;
            for row in [i, n + i] {
                from_before += isa.dot(through_memory.row(row), stacked.row(row));
                isa.add_products(&mut crossing, d_overlaps.row(row), self.weights.row(row));
                isa.multiply(d_overlaps.row_mut(row), self.decays.row(i));
            }
            log_decays[i] = from_before + crossing[..i].iter().sum::<f32>();
        }

        isa.add(d_probes.flat_mut(), through_memory.flat());
        multiplier.add_product(d_probes, 0, d_overlaps.all(), keys);
        multiplier.add_product(d_probes, n, d_overlaps.all().transposed(), stacked.all());
        let surviving = self.surviving(multiplier);
        multiplier.add_product(d_probes, n, surviving.all(), d_memory.all().transposed());
        isa.scale(d_memory.flat_mut(), self.from_start[n - 1]);
        multiplier.add_product(&mut d_memory, 0, stacked.all().transposed(), d_reads.all());
        Gradients { values, strengths, log_decays, memory: d_memory }
    }
}
