//! One adapter's factor as a kernel sees it, with its dropout mask.

use std::ops::Range;

use cubecl::prelude::*;

use crate::Dropout;
use crate::cube::tile::{Tile, Tiling};
use crate::dropout::COLUMN_STEP;

/// `A` or `Bᵀ`: a `[rank, width]` matrix in the flat buffer, between a wide matrix and a narrow one.
pub(in crate::cube) struct Placement {
    pub offset: usize,
    /// Its columns of the wide matrix, which is a layer's input or output.
    pub wide: Range<usize>,
    /// Its columns of the narrow matrix.
    pub narrow: Range<usize>,
    pub scale: f32,
    /// The mask on the wide matrix.
    pub dropout: Option<Dropout>,
}

/// A [`Placement`] as a launch's scalars, so that one launch serves all parts of a projection.
#[derive(CubeType, CubeLaunch)]
pub(super) struct Factor {
    pub offset: usize,
    pub wide_start: usize,
    pub width: usize,
    pub narrow_start: usize,
    pub rank: usize,
    pub scale: f32,
    low_key: u32,
    high_key: u32,
    first_row: u32,
    threshold: u32,
    gain: f32,
}

pub(super) fn arguments<R: Runtime>(placements: &[Placement]) -> SequenceArg<R, Factor> {
    let mut factors = SequenceArg::new();
    for Placement { offset, wide, narrow, scale, dropout } in placements {
        let Dropout { key, first_row, threshold, gain } = dropout.unwrap_or_else(|| Dropout::new(0.0, &[]));
        let (width, rank) = (wide.len(), narrow.len());
        factors.push(FactorLaunch::new(
            *offset,
            wide.start,
            width,
            narrow.start,
            rank,
            *scale,
            key[0],
            key[1],
            first_row,
            threshold,
            gain,
        ));
    }
    factors
}

/// The factor at an index that is known only at run time.
#[cube]
pub(super) fn pick(factors: &Sequence<Factor>, wanted: usize) -> Factor {
    let mut sizes = Array::<usize>::new(5usize);
    let mut words = Array::<u32>::new(4usize);
    let mut scale = 0f32;
    let mut gain = 0f32;
    #[unroll]
    for index in 0..factors.len() {
        if wanted >= index {
            let factor = factors.index(index);
            sizes[0usize] = factor.offset;
            sizes[1usize] = factor.wide_start;
            sizes[2usize] = factor.width;
            sizes[3usize] = factor.narrow_start;
            sizes[4usize] = factor.rank;
            words[0usize] = factor.low_key;
            words[1usize] = factor.high_key;
            words[2usize] = factor.first_row;
            words[3usize] = factor.threshold;
            scale = factor.scale;
            gain = factor.gain;
        }
    }
    Factor {
        offset: sizes[0usize],
        wide_start: sizes[1usize],
        width: sizes[2usize],
        narrow_start: sizes[3usize],
        rank: sizes[4usize],
        scale,
        low_key: words[0usize],
        high_key: words[1usize],
        first_row: words[2usize],
        threshold: words[3usize],
        gain,
    }
}

/// The same hash as [`Dropout`]'s on the host.
#[cube]
fn mix32(value: u32) -> u32 {
    let once = (value ^ (value >> 16)) * 0x7feb_352du32;
    let twice = (once ^ (once >> 15)) * 0x846c_a68bu32;
    twice ^ (twice >> 16)
}

#[cube]
impl Factor {
    /// What dropout multiplies an element of the wide matrix by.
    pub fn mask(&self, row: usize, column: usize) -> f32 {
        let row_key = mix32((self.first_row + row as u32) ^ self.low_key) ^ self.high_key;
        select(mix32(row_key + column as u32 * COLUMN_STEP) < self.threshold, 0f32, self.gain)
    }
}

/// Fills `tile` with the factor from `first_rank` and the wide matrix's `first_column` on. What lies
/// outside the factor becomes zero.
#[cube]
pub(super) fn load_factor<E: Float>(
    tile: &mut Tile<E>,
    flat: &Array<f32>,
    factor: &Factor,
    first_rank: usize,
    first_column: usize,
    #[comptime] tiling: Tiling,
) {
    let count = comptime!(tile.rows * tile.width);
    let unroll = comptime!(tiling.unrolls(count));
    #[unroll(unroll)]
    for step in 0..comptime!(count / tiling.units()) {
        let index = step * comptime!(tiling.units()) + UNIT_POS as usize;
        let rank = first_rank + index / tile.width;
        // Columns before the factor's wrap around, and so count as outside too.
        let column = first_column + index % tile.width - factor.wide_start;
        let inside = rank < factor.rank && column < factor.width;
        let value = flat[factor.offset + select(inside, rank * factor.width + column, 0usize)];
        tile.set(index / tile.width, index % tile.width, E::cast_from(select(inside, value, 0f32)));
    }
}
