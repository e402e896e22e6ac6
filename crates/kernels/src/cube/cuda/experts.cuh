// What the experts' kernels share. Rows are sorted by expert, and expert e has rows `starts[e]..starts[e + 1]`.

// Some neighbouring rows of one expert.
struct Tile {
    u32 expert, first, count;
};

// A matrix whose width is a multiple of 8. If it has `indices`, sorted row r is its row `indices[r]`.
struct Input {
    const half *values;
    const u32 *indices;
    u32 columns;

    INLINE const half *row(u32 sorted) const { return values + (u64)(indices ? indices[sorted] : sorted) * columns; }
};

// The `index`th tile, where each expert's rows are cut into tiles of `ROWS`. The host does not know how many there
// are, and launches the most there can be. Those past the last are empty. A whole warp must call this.
INLINE Tile find_tile(const u32 *starts, u32 experts, u32 index) {
    const u32 lane = threadIdx.x % 32, share = (experts + 31) / 32;
    const u32 from = min(lane * share, experts), to = min(from + share, experts);
    u32 own = 0;
    for (u32 expert = from; expert < to; expert++) own += (starts[expert + 1] - starts[expert] + ROWS - 1) / ROWS;
    u32 end = own;
    UNROLL for (u32 distance = 1; distance < 32; distance *= 2) {
        const u32 before = __shfl_up_sync(ALL_LANES, end, distance);
        if (lane >= distance) end += before;
    }
    // It wraps around in the lanes after the one that has the tile.
    u32 remaining = index - (end - own);
    Tile tile = {0, 0, 0};
    for (u32 expert = from; expert < to; expert++) {
        const u32 first = starts[expert], count = starts[expert + 1] - first, tiles = (count + ROWS - 1) / ROWS;
        if (remaining < tiles) tile = {expert, first + remaining * ROWS, min(ROWS, count - remaining * ROWS)};
        remaining -= tiles;
    }
    UNROLL for (u32 distance = 1; distance < 32; distance *= 2) {
        tile.expert |= __shfl_xor_sync(ALL_LANES, tile.expert, distance);
        tile.first |= __shfl_xor_sync(ALL_LANES, tile.first, distance);
        tile.count |= __shfl_xor_sync(ALL_LANES, tile.count, distance);
    }
    return tile;
}

// Four of an adapter's values, or zeros unless `inside`. An adapter can start anywhere in its buffer.
INLINE float4 load_factors(const float *values, bool inside) {
    if (!inside) return make_float4(0, 0, 0, 0);
    return ALIGNED ? *(const float4 *)values : make_float4(values[0], values[1], values[2], values[3]);
}

// The width of the adapters' reduced rows, which end in zeros.
INLINE u32 padded(u32 rank) { return (rank + 15) / 16 * 16; }
