//! Flash attention that loads each tile while it multiplies the one before.

use burn::tensor::DType;
use burn_cubecl::CubeRuntime;

use super::{Card, Grid, Module};
use crate::cube::lists::{List, list, runs};
use crate::cube::matrix::Matrix;
use crate::cube::pieces::{Pieces, SLOTS};
use crate::{Heads, Spans};

/// A block's warps, each one's strips of 16 rows, and the rows of a tile that streams past.
#[derive(Debug, Clone, Copy)]
struct Tiles {
    warps: usize,
    strips: usize,
    columns: usize,
}

impl Tiles {
    fn rows(self) -> usize {
        16 * self.strips * self.warps
    }
}

/// One kernel at one shape.
struct Kernel<'a> {
    module: Module<'a>,
    tiles: Tiles,
    shared_bytes: usize,
}

impl Kernel<'_> {
    fn grid(&self, spans: &Spans, across: usize) -> Grid {
        let blocks = [runs(spans, self.tiles.rows()) * across, 1, 1];
        Grid { blocks, threads: 32 * self.tiles.warps, shared_bytes: self.shared_bytes }
    }
}

/// Attention on a card that has these kernels, for heads that they take.
pub(in crate::cube) struct Attention {
    card: Card,
    heads: Heads,
}

impl Attention {
    pub fn of<R: CubeRuntime>(qkv: &Matrix<R>, heads: Heads) -> Option<Self> {
        Some(Self { card: Card::of(qkv).filter(|_| matches!(heads.size, 64 | 80 | 96 | 128 | 256))?, heads })
    }

    /// The kernel with as many of `tiles`' columns as fit. It keeps `copies` of its own rows, and of two passing tiles.
    fn kernel(
        &self,
        (name, file): (&'static str, &'static str),
        mut tiles: Tiles,
        copies: usize,
        constant: (&'static str, usize),
    ) -> Kernel<'_> {
        let Heads { queries, keys, size, window } = self.heads;
        let bytes = |tiles: Tiles| {
            copies * ((tiles.rows() + 2 * tiles.columns) * (2 * size + 16) + 8 * tiles.columns)
        };
        while bytes(tiles) > self.card.shared_bytes() {
            // A head of 256 on a card with 99 KiB needs both.
            if tiles.columns > 16 { tiles.columns /= 2 } else { tiles.warps /= 2 }
        }
        let constants = [
            ("QUERY_HEADS", queries),
            ("KEY_HEADS", keys),
            ("SIZE", size),
            ("WINDOW", window.unwrap_or(0).min(1 << 30)),
            ("WARPS", tiles.warps),
            ("STRIPS", tiles.strips),
            ("COLUMNS", tiles.columns),
            constant,
        ];
        let module = self.card.module(name, &[include_str!("tiles.cuh"), file], &constants);
        Kernel { module, tiles, shared_bytes: bytes(tiles) }
    }

    /// # Safety
    /// The matrices must have the heads' widths, and a row for each of the spans' queries and keys.
    pub unsafe fn forward<R: CubeRuntime>(
        &self,
        qkv: &Matrix<R>,
        cache: Option<&Matrix<R>>,
        spans: &Spans,
        [output, log_sum_exp]: [&Matrix<R>; 2],
    ) {
        let (heads, qkv, cache) =
            (self.heads, &qkv.clone().into_dense(), cache.cloned().map(Matrix::into_dense));
        if let Some(cache) = cache.as_ref().filter(|_| spans.is_decoding() && heads.group() <= 16) {
            // SAFETY: the caller vouches for the same matrices.
            return unsafe { self.decode(qkv, cache, spans, [output, log_sum_exp]) };
        }
        let is_long = spans.tokens() > 64 * spans.as_slice().len() && heads.size <= 128;
        let tiles = match is_long {
            // Where tensor cores outrun shared memory, two strips share each read of a key.
            true if self.card.shared_bytes() > 128 << 10 => Tiles { warps: 4, strips: 2, columns: 48 },
            true => Tiles { warps: 8, strips: 1, columns: 64 },
            false => Tiles { warps: 4, strips: 1, columns: 64 },
        };
        let cached = ("CACHED", usize::from(cache.is_some()));
        let kernel = self.kernel(("attend", include_str!("forward.cu")), tiles, 1, cached);
        let arguments = vec![
            qkv.pointer_using(output.values()),
            cache.as_ref().unwrap_or(qkv).pointer_using(spans.keys_seen() * 2 * heads.key_width()),
            list(qkv, spans, List::Queries(kernel.tiles.rows())).pointer_using(0),
            output.pointer(),
            log_sum_exp.pointer(),
            heads.score_scale().into(),
        ];
        // SAFETY: the list names only the spans' rows.
        unsafe { kernel.module.launch("attend", kernel.grid(spans, heads.queries), arguments) };
    }

    /// [`forward`](Self::forward), for spans of one query.
    unsafe fn decode<R: CubeRuntime>(
        &self,
        qkv: &Matrix<R>,
        cache: &Matrix<R>,
        spans: &Spans,
        [output, log_sum_exp]: [&Matrix<R>; 2],
    ) {
        let (heads, tokens) = (self.heads, qkv.rows());
        let tiles = Tiles { warps: 1, strips: 1, columns: if heads.size <= 128 { 64 } else { 32 } };
        let kernel = self.kernel(("attend_pieces", include_str!("decode.cu")), tiles, 1, ("SLOTS", SLOTS));
        let resident = self.card.shared_bytes() / kernel.shared_bytes * self.card.processors();
        let pieces = Pieces {
            sharing: 16 / heads.group(),
            wanted: resident.div_ceil(heads.keys),
            window: heads.window,
        };
        let list = list(qkv, spans, List::Pieces(pieces));
        let parts = qkv.empty([tokens * SLOTS, heads.queries * (heads.size + 4)], DType::F32);
        let keys_read = if tracing::enabled!(tracing::Level::TRACE) { pieces.keys_read(spans) } else { 0 };
        let grid = |blocks, shared_bytes| Grid { blocks: [blocks, 1, 1], threads: 32, shared_bytes };
        let for_pieces = vec![
            qkv.pointer_using(output.values()),
            cache.pointer_using(keys_read * cache.columns()),
            list.pointer(),
            parts.pointer_using(parts.values() / SLOTS),
            tokens.into(),
            heads.score_scale().into(),
        ];
        let for_join = vec![
            parts.pointer_using(parts.values() / SLOTS),
            list.pointer(),
            output.pointer(),
            log_sum_exp.pointer(),
        ];
        // SAFETY: the list names only the spans' rows, and slots that `parts` has.
        unsafe {
            let blocks = pieces.capacity(tokens) * heads.keys;
            kernel.module.launch("attend_pieces", grid(blocks, kernel.shared_bytes), for_pieces);
            kernel.module.launch("attend_join", grid(tokens * heads.queries, 0), for_join);
        }
    }

    /// Writes `d_qkv`, from `qkv`, the output, its log-denominators and its gradient. Where there are too few keys to fill the card, it leaves their gradients out, and returns each
    /// query head's part of them.
    ///
    /// # Safety
    /// As for [`forward`](Self::forward).
    pub unsafe fn backward<R: CubeRuntime>(
        &self,
        operands: [&Matrix<R>; 4],
        spans: &Spans,
        d_qkv: &Matrix<R>,
    ) -> Option<Matrix<R>> {
        let [qkv, output, log_sum_exp, d_output] = &operands.map(|matrix| matrix.clone().into_dense());
        let (heads, tokens) = (self.heads, qkv.rows());
        let (slices, columns) = if heads.size <= 128 { (1, 64) } else { (2, 32) };
        let (tiles, sliced) = (Tiles { warps: 4, strips: 1, columns }, ("SLICES", slices));
        let queries =
            self.kernel(("attend_backward_queries", include_str!("backward_queries.cu")), tiles, 2, sliced);
        let keys = self.kernel(("attend_backward_keys", include_str!("backward_keys.cu")), tiles, 2, sliced);
        let row_terms = qkv.empty([heads.queries, 2 * tokens], DType::F32);
        // The longest block does twice the average's work, and a multiprocessor holds two.
        let is_split = heads.group() > 1
            && 2 * keys.grid(spans, heads.keys * slices).blocks[0] < 7 * self.card.processors();
        let parts = is_split.then(|| qkv.scratch([tokens, 2 * heads.query_width()], DType::F32));
        let across = slices * if is_split { heads.queries } else { heads.keys };
        let for_queries = vec![
            qkv.pointer(),
            output.pointer(),
            d_output.pointer(),
            log_sum_exp.pointer(),
            list(qkv, spans, List::Queries(queries.tiles.rows())).pointer_using(0),
            row_terms.pointer(),
            d_qkv.pointer_using(output.values()),
            tokens.into(),
            heads.score_scale().into(),
        ];
        let for_keys = vec![
            qkv.pointer(),
            d_output.pointer(),
            row_terms.pointer(),
            list(qkv, spans, List::Keys(keys.tiles.rows())).pointer_using(0),
            d_qkv.pointer_using(if is_split { 0 } else { 2 * tokens * heads.key_width() }),
            parts.as_ref().map(Matrix::pointer).into(),
            tokens.into(),
            heads.score_scale().into(),
        ];
        // SAFETY: the lists name only the spans' rows, and the two other buffers were just made for them.
        unsafe {
            queries.module.launch("attend_backward_queries", queries.grid(spans, heads.queries), for_queries);
            keys.module.launch("attend_backward_keys", keys.grid(spans, across), for_keys);
        }
        parts
    }
}
