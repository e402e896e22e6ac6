//! Rounding that keeps a layer's outputs, rather than its weights.
//!
//! A layer's inputs are strongly correlated, so the error of one rounded weight can mostly be cancelled by
//! the weights that are rounded after it. This is GPTQ's idea (Frantar et al., 2022). Here the inputs'
//! second moment is taken as a diagonal `D` plus `U·Uᵀ` of low rank. All that a row's errors `e` leave to
//! cancel is then the short vector `Uᵀ·e`, and time and memory are linear in the layer's width.

use burn::tensor::{DType, Tensor};
use kernels::{Cpu, floats, to_floats};

use crate::arithmetic::{ratio, sum};
use crate::dither::noise;

/// The rows that are rounded together, so that each column's numbers are read once for all of them.
pub(crate) const TILE_ROWS: usize = 16;
/// The columns of `U`.
const RANK: usize = 64;
/// The rounds of conjugate gradients that fit a row's scales.
const FITTING_ROUNDS: usize = 12;
/// This share of a typical input's square is added to `D`, so that the weights stay right for other text.
const DAMPING: f32 = 0.1;

/// How each column of a matrix makes up for the errors of those before it.
#[derive(Debug)]
pub(crate) struct Feedback {
    columns: Vec<Column>,
    /// The order in which they are rounded.
    order: Vec<usize>,
}

#[derive(Debug, Clone, Copy)]
struct Column {
    /// Its entry of `D`.
    own: f32,
    /// Its row of `U`.
    factor: [f32; RANK],
    /// The weight moves against this times the errors so far.
    gain: [f32; RANK],
}

/// The rows of `vectors` at right angles and of unit length, or zero where one has no direction of its own.
fn orthonormal(vectors: Tensor<Cpu, 2>) -> Tensor<Cpu, 2> {
    let (dims, mut values) = (vectors.dims(), to_floats(vectors));
    let length = |vector: &[f32]| sum([vector], |[x]| x * x).sqrt();
    for row in 0..dims[0] {
        let (done, rest) = values.split_at_mut(row * dims[1]);
        let (before, own) = (length(&rest[..dims[1]]), &mut rest[..dims[1]]);
        // A second round removes what the rounding of the first has left.
        for other in done.chunks(dims[1]).chain(done.chunks(dims[1])) {
            let along = sum([own, other], |[a, b]| a * b);
            own.iter_mut().zip(other).for_each(|(own, other)| *own -= along * other);
        }
        let after = length(own);
        own.iter_mut().for_each(|x| *x = if after > 1e-6 * before { *x / after } else { 0.0 });
    }
    floats(values, dims, DType::F32, &Default::default())
}

impl Feedback {
    /// From a layer's `[tokens, width]` inputs in f32. There is none if they are all zero, or not finite.
    pub fn new(inputs: Tensor<Cpu, 2>) -> Option<Self> {
        let width = inputs.dims()[1];
        let squares = to_floats(inputs.clone().square().sum_dim(0));
        // The inputs' main directions, by a random sketch and one round of power iteration.
        let signs = (0..RANK * width).map(|place| if noise(place) >> 31 == 0 { 1.0 } else { -1.0 });
        let mut factors = floats(signs.collect(), [RANK, width], DType::F32, &Default::default());
        for round in 0..2 {
            let directions = if round == 0 { factors } else { orthonormal(factors) };
            factors = orthonormal(directions.matmul(inputs.clone().transpose())).matmul(inputs.clone());
        }
        let factors = to_floats(factors);

        // The columns that matter most go first, while most others are left to make up for them.
        let mut order: Vec<usize> = (0..width).collect();
        order.sort_by(|a, b| squares[*b].total_cmp(&squares[*a]));
        let damping = DAMPING * squares[order[width / 2]];
        if !(damping > 0.0 && squares[order[0]].is_finite()) {
            return None;
        }
        // `cost` prices the errors that are left to the columns from here on. It is worked out from the last.
        let mut cost = [[0f64; RANK]; RANK];
        cost.iter_mut().enumerate().for_each(|(index, row)| row[index] = 1.0);
        let mut columns = vec![Column { own: 0.0, factor: [0.0; RANK], gain: [0.0; RANK] }; width];
        for &column in order.iter().rev() {
            let factor: [f32; RANK] = std::array::from_fn(|index| factors[index * width + column]);
            let own = (squares[column] - sum([&factor], |[u]| u * u)).max(0.0) + damping;
            let mut priced = [0f64; RANK];
            for (row, u) in cost.iter().zip(factor) {
                priced.iter_mut().zip(row).for_each(|(priced, cost)| *priced += cost * f64::from(u));
            }
            let total =
                f64::from(own) + priced.iter().zip(factor).map(|(p, u)| p * f64::from(u)).sum::<f64>();
            for (row, share) in cost.iter_mut().zip(priced.map(|priced| priced / total)) {
                row.iter_mut().zip(priced).for_each(|(cost, priced)| *cost -= share * priced);
            }
            columns[column] = Column { own, factor, gain: priced.map(|priced| (priced / total) as f32) };
        }
        Some(Self { columns, order })
    }

    /// The same for a matrix whose column `i` is this one's `columns[i]`.
    pub fn arranged(&self, columns: &[usize]) -> Self {
        let mut places = vec![0; columns.len()];
        columns.iter().enumerate().for_each(|(place, column)| places[*column] = place);
        Self {
            columns: columns.iter().map(|column| self.columns[*column]).collect(),
            order: self.order.iter().map(|column| places[*column]).collect(),
        }
    }

    /// Rounds whole `rows`. `nearest` takes a weight's place among them and a value, and gives one it can have.
    #[inline(always)]
    pub fn round(&self, rows: &mut [f32], nearest: impl Fn(usize, f32) -> f32) {
        let width = self.columns.len();
        for (tile, rows) in rows.chunks_mut(TILE_ROWS * width).enumerate() {
            let mut left = [[0f32; RANK]; TILE_ROWS];
            for &column in &self.order {
                let Column { factor, gain, .. } = &self.columns[column];
                for (place, left) in (column..rows.len()).step_by(width).zip(&mut left) {
                    let rounded = nearest(tile * TILE_ROWS * width + place, rows[place] - dot(gain, left));
                    add_scaled(left, rounded - rows[place], factor);
                    rows[place] = rounded;
                }
            }
        }
    }

    /// Scales each `block` weights of the `rounded` row so that its outputs come nearest to the `exact` row's.
    #[inline(always)]
    pub fn fit_scales(&self, rounded: &mut [f32], exact: &[f32], block: usize) {
        // The cost of changing the scales by `s` is `sᵀ·(diag(own) + Z·Zᵀ)·s - 2·wantedᵀ·s`.
        let count = rounded.len() / block;
        let (mut z, mut left) = (vec![[0f32; RANK]; count], [0f32; RANK]);
        let (mut own, mut wanted) = (vec![0f32; count], vec![0f32; count]);
        for (at, column) in self.columns.iter().enumerate() {
            let (weight, error) = (rounded[at], exact[at] - rounded[at]);
            add_scaled(&mut z[at / block], weight, &column.factor);
            add_scaled(&mut left, error, &column.factor);
            own[at / block] += column.own * weight * weight;
            wanted[at / block] += column.own * weight * error;
        }
        let mut residual: Vec<f32> = (0..count).map(|at| wanted[at] + dot(&z[at], &left)).collect();
        let (mut changes, mut direction, mut last_size) = (vec![0f32; count], vec![0f32; count], 0.0);
        for _ in 0..FITTING_ROUNDS.min(count + 1) {
            let size = sum([&residual, &own], |[residual, own]| ratio(residual * residual, own));
            let mut along = [0f32; RANK];
            for at in 0..count {
                direction[at] = ratio(residual[at], own[at]) + ratio(size, last_size) * direction[at];
                add_scaled(&mut along, direction[at], &z[at]);
            }
            let curvature = sum([&direction, &own], |[step, own]| own * step * step) + dot(&along, &along);
            let length = ratio(size, curvature);
            for at in 0..count {
                changes[at] += length * direction[at];
                residual[at] -= length * (own[at] * direction[at] + dot(&z[at], &along));
            }
            last_size = size;
        }
        for (weights, change) in rounded.chunks_mut(block).zip(changes) {
            weights.iter_mut().for_each(|weight| *weight *= 1.0 + change.clamp(-0.5, 0.5));
        }
    }
}

#[inline(always)]
fn dot(a: &[f32; RANK], b: &[f32; RANK]) -> f32 {
    sum([a, b], |[a, b]| a * b)
}

#[inline(always)]
fn add_scaled(total: &mut [f32; RANK], scale: f32, vector: &[f32; RANK]) {
    *total = std::array::from_fn(|at| total[at] + scale * vector[at]);
}

#[cfg(test)]
mod tests {
    use rand::rngs::ChaCha8Rng;
    use rand::{RngExt, SeedableRng};

    use super::*;

    #[test]
    fn outputs_on_unseen_inputs_keep_far_nearer_than_with_rounding_to_the_nearest() {
        let (width, mut rng) = (192, ChaCha8Rng::seed_from_u64(0));
        let mut random = |dims: [usize; 2]| {
            let values = (0..dims[0] * dims[1]).map(|_| rng.random_range(-1.0..1.0)).collect();
            floats::<Cpu, 2>(values, dims, DType::F32, &Default::default())
        };
        // Twelve common causes, and a little noise of each input's own.
        let (causes, weights) = (random([12, width]), to_floats(random([21, width]) * 8.0));
        let [seen, unseen] =
            [(); 2].map(|()| random([300, 12]).matmul(causes.clone()) + random([300, width]) * 0.1);
        let error = |rounded: &[f32]| {
            let errors = rounded.iter().zip(&weights).map(|(rounded, exact)| rounded - exact).collect();
            let errors = floats(errors, [21, width], DType::F32, &Default::default());
            to_floats(unseen.clone().matmul(errors.transpose()).square().sum())[0]
        };

        let (feedback, mut rounded) = (Feedback::new(seen).unwrap(), weights.clone());
        feedback.round(&mut rounded, |_, value| value.round());
        assert!(rounded.iter().all(|value| value.fract() == 0.0));
        let nearest: Vec<f32> = weights.iter().map(|value| value.round()).collect();
        assert!(error(&rounded) < 0.2 * error(&nearest), "{} against {}", error(&rounded), error(&nearest));

        let mut rescaled = nearest.clone();
        for (row, exact) in rescaled.chunks_mut(width).zip(weights.chunks(width)) {
            feedback.fit_scales(row, exact, 16);
        }
        assert!(error(&rescaled) < 0.5 * error(&nearest), "{} against {}", error(&rescaled), error(&nearest));
        // Scales that are simply wrong are put right.
        let mut row: Vec<f32> = (0..width).map(|at| weights[at] * [0.9, 1.0, 1.2][at / 64]).collect();
        feedback.fit_scales(&mut row, &weights[..width], 64);
        assert!(row.iter().zip(&weights).all(|(found, exact)| (found - exact).abs() < 1e-3));

        let columns: Vec<usize> = (0..width).map(|column| (column * 5 + 3) % width).collect();
        let arrange = |rows: &[f32]| -> Vec<f32> {
            rows.chunks(width).flat_map(|row| columns.iter().map(|column| row[*column])).collect()
        };
        let mut arranged = arrange(&weights);
        feedback.arranged(&columns).round(&mut arranged, |_, value| value.round());
        assert_eq!(arranged, arrange(&rounded));
        assert!(Feedback::new(unseen * 0.0).is_none());
    }
}
