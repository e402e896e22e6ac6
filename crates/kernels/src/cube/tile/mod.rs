//! The two small products from which attention and the adapters' kernels are built.
//!
//! Operands are [`Tile`]s in shared memory. Results are [`Block`]s in registers, always in the layout
//! of NVIDIA's `mma` accumulators, so the code around the products is the same on every [`Engine`].

mod cmma;
mod mma;
mod scalar;
mod tiling;

use cubecl::prelude::*;

use super::matrix::Rows;
pub(super) use tiling::{Engine, Tiling};

/// Which rows of a matrix fill a tile: a run of positions, of which those from `split` on lie elsewhere.
#[derive(CubeType, Clone, Copy)]
pub(super) struct Run {
    pub first: usize,
    /// Later positions repeat this one, so that no read needs a guard.
    pub last: usize,
    pub split: usize,
    /// What is added to a position to get its row, before and after the split.
    pub before: usize,
    pub after: usize,
}

#[cube]
impl Run {
    /// The rows `first..end`.
    pub fn rows(first: usize, end: usize) -> Run {
        Run { first, last: end - 1, split: 0usize, before: 0usize, after: 0usize }
    }

    pub fn row(&self, index: usize) -> usize {
        let position = min(self.first + index, self.last);
        position + select(position < self.split, self.before, self.after)
    }
}

/// A row-major matrix in shared memory.
#[derive(CubeType)]
pub(super) struct Tile<E: Float> {
    data: SharedMemory<E>,
    #[cube(comptime)]
    pub rows: usize,
    #[cube(comptime)]
    pub width: usize,
    #[cube(comptime)]
    stride: usize,
    #[cube(comptime)]
    tiling: Tiling,
}

#[cube]
impl<E: Float> Tile<E> {
    pub fn new(#[comptime] rows: usize, #[comptime] width: usize, #[comptime] tiling: Tiling) -> Tile<E> {
        let stride = comptime!(tiling.stride(width));
        let data = SharedMemory::<E>::new_aligned(comptime!(rows * stride), 32usize);
        Tile::<E> { data, rows, width, stride, tiling }
    }

    pub fn get(&self, row: usize, column: usize) -> E {
        self.data[row * self.stride + column]
    }

    pub fn set(&mut self, row: usize, column: usize, value: E) {
        self.data[row * self.stride + column] = value;
    }

    /// The tile from one element on, for the instructions that load a whole matrix.
    fn at(&self, row: usize, column: usize) -> Slice<E> {
        self.data.slice(row * self.stride + column, comptime!(self.rows * self.stride))
    }

    /// Writes a block's rows, from `first_row` on.
    pub fn put(&mut self, block: &Block, first_row: usize) {
        #[unroll]
        for index in 0..block.count {
            self.set(first_row + block.row(index), block.column(index), E::cast_from(block.values[index]));
        }
    }
}

/// Reads a row's `column`th vector.
#[cube]
pub(super) fn get_vector<E: Float, N: Size>(tile: &Tile<E>, row: usize, column: usize) -> Vector<E, N> {
    let size = N::value();
    let mut vector = Vector::<E, N>::empty();
    if comptime!(tile.tiling.reinterprets) {
        let vectors = tile.data.to_slice().into_vectorized().with_vector_size::<N>();
        vector = Vector::cast_from(vectors[row * comptime!(tile.stride / size) + column]);
    } else {
        #[unroll]
        for index in 0..size {
            vector[index] = tile.get(row, column * size + index);
        }
    }
    vector
}

/// Writes a row's `column`th vector.
#[cube]
pub(super) fn set_vector<E: Float, N: Size>(
    tile: &mut Tile<E>,
    row: usize,
    column: usize,
    vector: Vector<E, N>,
) {
    let size = N::value();
    if comptime!(tile.tiling.reinterprets) {
        let mut vectors = tile.data.to_slice_mut().into_vectorized().with_vector_size::<N>();
        vectors[row * comptime!(tile.stride / size) + column] = Vector::cast_from(vector);
    } else {
        #[unroll]
        for index in 0..size {
            tile.set(row, column * size + index, vector[index]);
        }
    }
}

/// Fills `tile` with `width` columns of `source` from `first_column` on, and the rest with zeros.
#[cube]
pub(super) fn load<E: Float, N: Size>(
    tile: &mut Tile<E>,
    source: &Rows<Vector<E, N>>,
    run: &Run,
    first_column: usize,
    #[comptime] width: usize,
) {
    let size = N::value();
    let count = comptime!(tile.rows * tile.width / size);
    let units = comptime!(tile.tiling.units());
    // Only `mma` leaves enough registers to have all loads in flight.
    if comptime!(tile.tiling.engine == Engine::Mma && tile.tiling.unrolls(count)) {
        #[unroll]
        for step in 0..comptime!(count.div_ceil(units)) {
            let index = step * units + UNIT_POS as usize;
            if comptime!(count.is_multiple_of(units)) || index < count {
                load_vector(tile, source, run, first_column, index, width);
            }
        }
    } else {
        for index in range_stepped(UNIT_POS as usize, count, units) {
            load_vector(tile, source, run, first_column, index, width);
        }
    }
}

#[cube]
fn load_vector<E: Float, N: Size>(
    tile: &mut Tile<E>,
    source: &Rows<Vector<E, N>>,
    run: &Run,
    first_column: usize,
    index: usize,
    #[comptime] width: usize,
) {
    let size = N::value();
    let row = index / comptime!(tile.width / size);
    let column = index % comptime!(tile.width / size);
    let mut vector = Vector::<E, N>::new(E::new(0.0));
    if comptime!(width == tile.width) || column < comptime!(width / size) {
        vector = source.get(run.row(row), first_column / size + column);
    }
    set_vector(tile, row, column, vector);
}

/// Writes the first `rows` rows and `width` columns of `tile` to `target`.
#[cube]
pub(super) fn store<E: Float, N: Size>(
    tile: &Tile<E>,
    target: &mut Rows<Vector<E, N>>,
    first_row: usize,
    rows: usize,
    first_column: usize,
    #[comptime] width: usize,
) {
    let size = N::value();
    let vectors = comptime!(width / size);
    for index in range_stepped(UNIT_POS as usize, rows * vectors, comptime!(tile.tiling.units())) {
        let row = index / vectors;
        let column = index % vectors;
        target.set(first_row + row, first_column / size + column, get_vector::<E, N>(tile, row, column));
    }
}

/// One plane's rows of an f32 matrix, spread over its lanes' registers.
///
/// Four neighbouring lanes share a row, each holding two of every eight columns. A lane has
/// [`Tiling::height`] such rows, its slots. Indices must be known at compile time.
#[derive(CubeType)]
pub(super) struct Block {
    pub values: Array<f32>,
    /// The values that a lane holds.
    #[cube(comptime)]
    pub count: usize,
    #[cube(comptime)]
    width: usize,
    #[cube(comptime)]
    tiling: Tiling,
}

#[cube]
impl Block {
    pub fn zeros(#[comptime] width: usize, #[comptime] tiling: Tiling) -> Block {
        let count = comptime!(width / 4 * tiling.height());
        let mut values = Array::<f32>::new(count);
        #[unroll]
        for index in 0..count {
            values[index] = 0f32;
        }
        Block { values, count, width, tiling }
    }

    pub fn slot(&self, index: usize) -> usize {
        index / 2 % comptime!(self.tiling.height())
    }

    pub fn row(&self, index: usize) -> usize {
        slot_row(self.slot(index), self.tiling)
    }

    pub fn column(&self, index: usize) -> usize {
        index / comptime!(2 * self.tiling.height()) * 8 + UNIT_POS as usize % 4 * 2 + index % 2
    }
}

/// The row, within its plane's, that this lane holds in `slot`.
#[cube]
pub(super) fn slot_row(slot: usize, #[comptime] tiling: Tiling) -> usize {
    UNIT_POS as usize % tiling.lanes / 4 + slot * comptime!(tiling.lanes / 4)
}

/// This plane's number in the cube.
#[cube]
pub(super) fn plane(#[comptime] tiling: Tiling) -> usize {
    UNIT_POS as usize / tiling.lanes
}

/// This plane's first row in a tile that has rows for every plane.
#[cube]
pub(super) fn plane_row(#[comptime] tiling: Tiling) -> usize {
    plane(tiling) * tiling.rows
}

/// Multiplies. Every unit of the cube must make each call, as some engines wait for the whole cube.
#[derive(CubeType)]
pub(super) struct Multiplier<E: Float> {
    /// Where a block goes to become an operand, for engines that cannot read it from registers.
    operand: Tile<E>,
    /// Where a cooperative matrix goes to become a block.
    result: SharedMemory<f32>,
    #[cube(comptime)]
    tiling: Tiling,
}

#[cube]
impl<E: Float> Multiplier<E> {
    /// `depth` is the width of the weights that [`mix`](Self::mix) will get.
    pub fn new(#[comptime] depth: usize, #[comptime] tiling: Tiling) -> Multiplier<E> {
        let operand = Tile::<E>::new(comptime!(tiling.operand_rows()), depth, tiling);
        let result = SharedMemory::<f32>::new_aligned(comptime!(tiling.result_len()), 32usize);
        Multiplier::<E> { operand, result, tiling }
    }

    /// `output += left·rightᵀ`, for this plane's rows of `left`.
    pub fn dots(&mut self, left: &Tile<E>, right: &Tile<E>, output: &mut Block) {
        match comptime!(self.tiling.engine) {
            Engine::Mma => mma::dots(left, right, output),
            Engine::Cmma => cmma::multiply(left, right, 0usize, &mut self.result, output, true),
            Engine::Scalar => scalar::multiply(left, right, 0usize, output, true),
        }
    }

    /// `output += weights·right`, for the columns of `right` from `first_column` on.
    pub fn mix(&mut self, weights: &Block, right: &Tile<E>, first_column: usize, output: &mut Block) {
        if comptime!(self.tiling.engine != Engine::Mma) {
            sync_cube();
            self.operand.put(weights, plane_row(self.tiling));
            sync_cube();
        }
        match comptime!(self.tiling.engine) {
            Engine::Mma => mma::mix(weights, right, first_column, output),
            Engine::Cmma => {
                cmma::multiply(&self.operand, right, first_column, &mut self.result, output, false)
            }
            Engine::Scalar => scalar::multiply(&self.operand, right, first_column, output, false),
        }
    }
}
