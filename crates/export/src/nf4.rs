//! Rounding a merged matrix to NF4 without losing the adapter's change.

use burn::tensor::TensorData;
use kernels::cpu::Isa;
use nf4_quant::Nf4Matrix;
use rayon::prelude::*;

use crate::encoding::{self, Block, Encoding};
use crate::feedback::TILE_ROWS;
use crate::matrix::{Form, Matrix, Order};
use crate::{Error, Result, dither};

/// Rounding to the nearest has the least error, so it stands if it keeps this share of the change.
const ENOUGH_KEPT: f64 = 0.95;

/// A block whose scale is its largest magnitude, so that quantising its rounded values gives them back.
struct Levels {
    scale: f32,
    /// The place of the largest weight, and its value.
    peak: (usize, f32),
}

impl Block<{ Nf4Matrix::BLOCK }> for Levels {
    #[inline(always)]
    fn fit(weights: &[f32; Nf4Matrix::BLOCK]) -> Self {
        let larger =
            |peak: (usize, f32), own: (usize, f32)| if own.1.abs() > peak.1.abs() { own } else { peak };
        let peak = weights.iter().copied().enumerate().fold((0, 0.0), larger);
        Self { scale: peak.1.abs(), peak }
    }

    #[inline(always)]
    fn round(&self, at: usize, weight: f32) -> (u8, f32) {
        let (levels, weight) = (Nf4Matrix::LEVELS, if at == self.peak.0 { self.peak.1 } else { weight });
        let code = levels.windows(2).filter(|pair| weight > self.scale * (pair[0] + pair[1]) / 2.0).count();
        (code as u8, self.scale * levels[code])
    }

    fn pack(&self, _: &[u8; Nf4Matrix::BLOCK], _: &mut Vec<u8>) {}
}

/// It is quantised from f32: a small change would not survive a stop at 16 bits.
fn round(matrix: &Matrix, is_stochastic: bool) -> Result<Nf4Matrix> {
    const BLOCK: usize = Nf4Matrix::BLOCK;
    let [rows, columns] = matrix.dims();
    let mut merged = matrix.rounded(&Order::of_rows(0..rows), Encoding::F32)?;
    let feedback = matrix.feedback.as_deref().filter(|_| columns.is_multiple_of(BLOCK));
    let exact = feedback.map(|_| merged.clone()).unwrap_or_default();
    if is_stochastic {
        Nf4Matrix::round_stochastically(&mut merged, |place| dither::noise(place) as f32 / u32::MAX as f32);
    }
    if let Some(feedback) = feedback {
        let tiles = merged.par_chunks_mut(TILE_ROWS * columns).zip(exact.par_chunks(TILE_ROWS * columns));
        tiles.for_each(|(rows, exact)| {
            Isa::current().run(
                #[inline(always)]
                || {
                    if !is_stochastic {
                        encoding::quantize::<BLOCK, Levels>(rows, Some(feedback), &mut Vec::new());
                    }
                    for (row, exact) in rows.chunks_mut(columns).zip(exact.chunks(columns)) {
                        feedback.fit_scales(row, exact, BLOCK);
                    }
                },
            );
        });
    }
    let packed = Nf4Matrix::quantize(&TensorData::new(merged, [rows, columns]));
    packed.map_err(|_| Error::NotFinite { name: matrix.name.clone() })
}

pub(crate) fn quantize(matrix: &Matrix) -> Result<Nf4Matrix> {
    if matrix.is_stochastic || matrix.feedback.is_some() {
        return round(matrix, matrix.is_stochastic);
    }
    let packed = round(matrix, matrix.holds_merge)?;
    if !matrix.starts_quantized() {
        return Ok(packed);
    }
    let kept = matrix.compare(&Form::Nf4(packed.clone()))?.drift().and_then(|drift| drift.change_kept);
    if kept.is_some_and(|kept| kept < ENOUGH_KEPT) { round(matrix, true) } else { Ok(packed) }
}
