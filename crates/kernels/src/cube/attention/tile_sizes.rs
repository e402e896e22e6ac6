//! Tile sizes for attention, fitted to a device's shared memory.

use burn_cubecl::CubeRuntime;

use crate::Heads;
use crate::cube::matrix::Matrix;
use crate::cube::tile::{Engine, Tiling};

/// A kernel's shape. Its cube keeps a row for each row of `tiling`, and `columns` others stream past.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct TileSizes {
    pub tiling: Tiling,
    pub columns: usize,
    pub heads: Heads,
    /// The head's size, padded with zeros to whole tensor-core squares.
    pub width: usize,
}

impl TileSizes {
    pub fn forward<R: CubeRuntime>(qkv: &Matrix<R>, heads: Heads) -> Option<Self> {
        Self::fit(qkv, heads, if heads.size <= 128 { 64 } else { 32 }, 1)
    }

    /// The backward kernels keep two tiles and two blocks of scores, so fewer columns suit them.
    pub fn backward<R: CubeRuntime>(qkv: &Matrix<R>, heads: Heads) -> Option<Self> {
        Self::fit(qkv, heads, 32, 2)
    }

    /// The largest sizes that fit with `kept` tiles, if any do.
    fn fit<R: CubeRuntime>(qkv: &Matrix<R>, heads: Heads, columns: usize, kept: usize) -> Option<Self> {
        let (tiling, width) = (Tiling::new(qkv.client(), qkv.dtype()), heads.size.next_multiple_of(16));
        let (columns, fewest) = match tiling.engine {
            Engine::Mma => (columns, 16),
            Engine::Cmma => (if width <= 128 { 32 } else { 16 }, 16),
            Engine::Scalar => (32, 8),
        };
        let smaller = |sizes: &Self| {
            let mut next = *sizes;
            // With `mma`, fewer planes would each keep more loads in flight than they have registers for.
            let keeps_planes =
                sizes.tiling.engine == Engine::Mma || sizes.columns >= sizes.tiling.cube_rows();
            if sizes.columns > fewest && keeps_planes {
                next.columns /= 2;
            } else {
                next.tiling.planes /= 2;
            }
            (next.tiling.planes > 0).then_some(next)
        };
        let available = qkv.client().properties().hardware.max_shared_memory_size;
        std::iter::successors(Some(Self { tiling, columns, heads, width }), smaller)
            .find(|sizes| sizes.shared_bytes(kept) <= available)
    }

    fn shared_bytes(&self, kept: usize) -> usize {
        let tiling = &self.tiling;
        kept * tiling.tile_bytes(tiling.cube_rows(), self.width)
            + 2 * tiling.tile_bytes(self.columns, self.width)
            + tiling.multiplier_bytes(self.columns)
            + 2 * self.columns * size_of::<f32>()
    }

    /// The columns of a head whose key and value gradients fit one cube's registers together.
    pub fn slice(&self) -> usize {
        // The other engines need registers of their own to pass blocks through shared memory.
        let most = if self.tiling.engine == Engine::Mma { 256 } else { 128 };
        let fits = |slice: &usize| self.width.is_multiple_of(*slice) && slice * self.tiling.height() <= most;
        (16..=self.width).rev().filter(|slice| slice.is_multiple_of(16)).find(fits).unwrap_or(16)
    }
}
