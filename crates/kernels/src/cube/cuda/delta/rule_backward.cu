// The gradients of rule.cu. With dS the gradient of the memory after a chunk,
//
//     dV = Xᵀ·(f∘K·dS) + Yᵀ·dO                  G = D∘(dO·Rᵀ) on and under the diagonal
//     dQ = e∘dO·Sᵀ + G·K                        H = -D∘(dV·Rᵀ) under it
//     dK = f∘R·dSᵀ - e∘dV·Sᵀ + H·K + Hᵀ·K + Gᵀ·Q
//
// and that of the memory before it is e_last·dS + Qᵀ(e∘dO) - Kᵀ(e∘dV). Only dV and dS go from chunk to chunk.

// `Walk::BLOCKS` blocks for each value head of each chain, which they walk from its end.
extern "C" __global__ void __launch_bounds__(RULE_THREADS, 1)
    delta_retreat(const Chain *chains, const half *probes, const Solved *solved, const half *d_reads, float *d_memories,
                  half *d_values, Snapshot *d_snapshots) {
    Walk walk(chains, d_memories);
    uint2 words[2 * TILES];
    walk.fetch(walk.chunks() - 1, probes, solved, d_reads, words);
    for (u32 chunk = walk.chunks(); chunk--;) {
        Left d_read[TILES], d_errors[TILES], d_predicted[TILES];
        UNROLL for (int tile = 0; tile < TILES; tile++) d_read[tile] = Walk::turned(words, tile);
        copies_wait<0>();
        __syncthreads();
        if (chunk) walk.fetch(chunk - 1, probes, solved, d_reads, words);
        Stage stage = Stage::of(chunk);

        Sums d_written[TILES] = {};
        UNROLL for (int inner = 0; inner < HEAD_TILES; inner++) {
            Left d_memory = narrowed(walk.memory[inner]);
            walk.keep(d_snapshots, chunk, inner, d_memory);
            UNROLL for (int tile = 0; tile < TILES; tile++)
                multiply(d_written[tile], d_memory, right(stage.keys, tile, inner));
        }
        UNROLL for (int tile = 0; tile < TILES; tile++)
            d_errors[tile] = narrowed(scaled(d_written[tile], stage.rates.to_end + 16 * tile));
        UNROLL for (int tile = 0; tile < TILES; tile++) {
            Sums d_value = {};
            UNROLL for (int inner = tile; inner < TILES; inner++) {
                multiply(d_value, d_read[inner], right_transposed(stage.to_reads, inner, tile));
                multiply(d_value, d_errors[inner], right_transposed(stage.to_errors, inner, tile));
            }
            walk.store(d_values, chunk, tile, narrowed(d_value));
            d_predicted[tile] = narrowed(scaled(d_value, stage.rates.from_start + 16 * tile, -1.0f));
            d_read[tile] = narrowed(scaled(widened(d_read[tile]), stage.rates.from_start + 16 * tile));
        }
        float decay = stage.rates.from_start[CHUNK - 1];
        UNROLL for (int tile = 0; tile < HEAD_TILES; tile++) EACH(index) walk.memory[tile][index] *= decay;
        UNROLL for (int inner = 0; inner < TILES; inner++) {
            UNROLL for (int tile = 0; tile < HEAD_TILES; tile++)
                multiply(walk.memory[tile], d_read[inner], right_transposed(stage.queries, inner, tile));
            UNROLL for (int tile = 0; tile < HEAD_TILES; tile++)
                multiply(walk.memory[tile], d_predicted[inner], right_transposed(stage.keys, inner, tile));
        }
    }
    walk.finish(d_memories);
}

#define PROBE_THREADS (32 * HEAD_TILES)

// A token's decay acts on all that is written before it and read from it on. These are the shares of its
// logarithm's gradient, which are summed in a fixed order. What cancels there is the same f32 on both sides.
struct DecayShares {
    // Of G∘QKᵀ and H∘KKᵀ under the diagonal: each tile's sums by reader and by writer.
    float readers[2][TRIANGLE_TILES][16], writers[2][TRIANGLE_TILES][16];
    // By warp: what a token reads from S, what it leaves to the next memory, and S·dS.
    float from_start[HEAD_TILES][CHUNK], to_end[HEAD_TILES][CHUNK], through[HEAD_TILES];
};

// One warp's work, two tokens a lane. `x` and `dx` are at the head's column of the chunk's first row.
INLINE void decay_gradients(const DecayShares &shares, const Rates &rates, const half *x, u32 stride, half *dx,
                            u32 count, float factor, float bias) {
    float through = 0.0f, reading[2] = {}, leaving[2] = {};
    UNROLL for (int warp = 0; warp < HEAD_TILES; warp++) through += shares.through[warp];
    UNROLL for (int own = 0; own < 2; own++) {
        u32 token = 2 * LANE + own, tile = token / 16;
        UNROLL for (int warp = 0; warp < HEAD_TILES; warp++) {
            reading[own] += shares.from_start[warp][token];
            leaving[own] += shares.to_end[warp][token];
        }
        UNROLL for (int kind = 0; kind < 2; kind++)
            UNROLL for (int other = 0; other < TILES; other++) {
                if (other <= tile) reading[own] += shares.readers[kind][triangle_tile(tile, other)][token % 16];
                if (other >= tile) reading[own] -= shares.writers[kind][triangle_tile(other, tile)][token % 16];
            }
    }
    float later = __shfl_xor_sync(ALL_LANES, sum_before(__shfl_xor_sync(ALL_LANES, reading[0] + reading[1], 31)), 31);
    float both = through * rates.from_start[CHUNK - 1] + sum_before(leaving[0] + leaving[1]) + later + reading[1];
    UNROLL for (int own = 0; own < 2; own++) {
        u32 token = 2 * LANE + own;
        if (token >= count) continue;
        float d_log = both + (own ? leaving[0] : reading[0]);
        dx[token * WIDTH + STEPS] = pack(d_log * factor * sigmoid(widen(x[token * stride + STEPS]) + bias), 0.0f);
    }
}

// Neighbouring lanes swap half of their values, so that each stores 8 bytes of a row.
INLINE void store_rows(half *rows, u32 first, u32 count, Left tile) {
    bool odd = LANE % 2;
    UNROLL for (int down = 0; down < 2; down++) {
        u32 near = tile.squares[down], far = tile.squares[down + 2], row = first + row_of(2 * down);
        u32 other = __shfl_xor_sync(ALL_LANES, odd ? near : far, 1);
        uint2 words = {odd ? other : near, odd ? far : other};
        if (row < count) *(uint2 *)(rows + row * VALUE_WIDTH + odd * 8 + (LANE & 2) * 2) = words;
    }
}

// A block for each value head of each chunk. It puts that head's share of dQ in place of `d_reads` and of dK in
// place of `errors`, and fills the strengths' and the decays' columns of `dx`.
extern "C" __global__ void __launch_bounds__(PROBE_THREADS, SHARED_HUNDREDS)
    delta_probe(const half *x, u32 stride, const half *probes, const float *decay_rates, const float *decay_biases,
                const Chunk *chunks, const Solved *solved, const Snapshot *snapshots, const Snapshot *d_snapshots,
                const half *d_values, const float *scales, half *d_reads, half *errors, half *dx) {
    u32 head = blockIdx.x % VALUES, base = shared_address(shared);
    Chunk chunk = chunks[blockIdx.x / VALUES];
    Sheet queries = {base}, keys = {base + SHEET_BYTES}, d_read = {base + 2 * SHEET_BYTES};
    Sheet d_value = {base + 3 * SHEET_BYTES}, error = {base + 4 * SHEET_BYTES};
    unsigned char *triangles = shared + 5 * SHEET_BYTES;
    Triangle d_scores = {shared_address(triangles)}, d_overlaps = {d_scores.base + TRIANGLE_BYTES};
    Rates &rates = *(Rates *)(triangles + 2 * TRIANGLE_BYTES);
    DecayShares &shares = *(DecayShares *)(&rates + 1);

    u64 corner = (u64)chunk.first * VALUE_WIDTH + head * SIZE;
    probes += (u64)chunk.first * PROBE_WIDTH + head / GROUP * SIZE;
    dx += (u64)chunk.first * WIDTH + head;
    queries.fetch<PROBE_THREADS>(probes, PROBE_WIDTH, chunk.count);
    keys.fetch<PROBE_THREADS>(probes + KEYS * SIZE, PROBE_WIDTH, chunk.count);
    d_read.fetch<PROBE_THREADS>(d_reads + corner, VALUE_WIDTH, chunk.count);
    d_value.fetch<PROBE_THREADS>(d_values + corner, VALUE_WIDTH, chunk.count);
    error.fetch<PROBE_THREADS>(errors + corner, VALUE_WIDTH, chunk.count);
    fetch_bytes<PROBE_THREADS, sizeof(Rates)>(shared_address(&rates), &solved[blockIdx.x].rates);
    copies_commit();

    // A warp has 16 keys of S and dS to itself. They arrive while G and H are found.
    Right memory[HEAD_TILES], d_memory[HEAD_TILES];
    UNROLL for (int tile = 0; tile < HEAD_TILES; tile++)
        UNROLL for (int down = 0; down < 2; down++) {
            uint2 words = snapshots[blockIdx.x].words[tile][WARP][row_of(2 * down)][LANE % 4];
            uint2 d_words = d_snapshots[blockIdx.x].words[tile][WARP][row_of(2 * down)][LANE % 4];
            memory[tile].squares[down] = words.x, memory[tile].squares[down + 2] = words.y;
            d_memory[tile].squares[down] = d_words.x, d_memory[tile].squares[down + 2] = d_words.y;
        }
    float unscale = 1.0f / gradient_scale(scales, head);
    copies_wait<0>();
    __syncthreads();

    _Pragma("unroll 1") for (u32 job = WARP; job < 2 * TRIANGLE_TILES; job += HEAD_TILES) {
        u32 of_keys = job % 2, tile = job / 2;
        auto [row, column] = triangle_place(tile);
        Sums overlaps = {}, found = {};
        _Pragma("unroll 2") for (int inner = 0; inner < HEAD_TILES; inner++) {
            multiply(overlaps, left(of_keys ? keys : queries, row, inner), right(keys, column, inner));
            multiply(found, left(of_keys ? d_value : d_read, row, inner), right(error, column, inner));
        }
        EACH(index) {
            u32 reader = 16 * row + row_of(index), writer = 16 * column + column_of(index);
            // dVᵢ·Rᵢ is the gradient of log βᵢ.
            if (of_keys && writer == reader && reader < chunk.count)
                dx[reader * WIDTH + STRENGTHS] = pack(found[index] * (1.0f - rates.strengths[reader]) * unscale, 0.0f);
            float weight = writer + of_keys <= reader ? rates.between(reader, writer) : 0.0f;
            found[index] *= of_keys ? -weight : weight;
            overlaps[index] *= writer < reader ? found[index] : 0.0f;
        }
        store_tile((u32 *)(triangles + of_keys * TRIANGLE_BYTES), row, column, narrowed(found));
        UNROLL for (int index = 0; index < 4; index += 2) {
            float sum = overlaps[index] + overlaps[index + 1] + overlaps[index + 4] + overlaps[index + 5];
            sum = sum_across<1, 2>(sum);
            if (LANE % 4 == 0) shares.readers[of_keys][tile][row_of(index)] = sum;
        }
        EACH(index) if (index % 4 < 2) {
            float sum = sum_across<4, 16>(overlaps[index] + overlaps[index + 2]);
            if (LANE < 4) shares.writers[of_keys][tile][column_of(index)] = sum;
        }
    }

    float through = 0.0f;
    UNROLL for (int tile = 0; tile < HEAD_TILES; tile++)
        UNROLL for (int square = 0; square < 4; square++) {
            u32 &pair = memory[tile].squares[square], &d_pair = d_memory[tile].squares[square];
            pair = transpose(pair), d_pair = transpose(d_pair);
            through += first_of(pair) * first_of(d_pair) + second_of(pair) * second_of(d_pair);
        }
    through = sum_across(through);
    if (LANE == 0) shares.through[WARP] = through;
    __syncthreads();

    _Pragma("unroll 1") for (u32 row = 0; 16 * row < CHUNK; row++) {
        Sums d_query = {}, d_predicting = {}, d_key = {};
        UNROLL for (int inner = 0; inner < HEAD_TILES; inner++) {
            multiply(d_query, left(d_read, row, inner), memory[inner]);
            multiply(d_predicting, left(d_value, row, inner), memory[inner]);
            multiply(d_key, left(error, row, inner), d_memory[inner]);
        }
        Left query = left(queries, row, WARP), key = left(keys, row, WARP);
        UNROLL for (int down = 0; down < 2; down++) {
            u32 token = 16 * row + row_of(2 * down);
            float reading = 0.0f, leaving = 0.0f;
            EACH(index) if (index / 2 % 2 == down) {
                d_query[index] *= rates.from_start[token];
                d_predicting[index] *= rates.from_start[token];
                d_key[index] *= rates.to_end[token];
                reading += d_query[index] * widened(query)[index] - d_predicting[index] * widened(key)[index];
                leaving += d_key[index] * widened(key)[index];
                d_key[index] -= d_predicting[index];
            }
            reading = sum_across<1, 2>(reading), leaving = sum_across<1, 2>(leaving);
            if (LANE % 4 == 0) shares.from_start[WARP][token] = reading, shares.to_end[WARP][token] = leaving;
        }
        _Pragma("unroll 1") for (u32 other = 0; other < TILES; other++) {
            Right others = right_transposed(keys, other, WARP);
            if (other <= row) {
                multiply(d_query, left(d_scores, row, other), others);
                multiply(d_key, left(d_overlaps, row, other), others);
            }
            if (other >= row) {
                multiply(d_key, left_transposed(d_overlaps, other, row), others);
                multiply(d_key, left_transposed(d_scores, other, row), right_transposed(queries, other, WARP));
            }
        }
        store_rows(d_reads + corner + 16 * WARP, 16 * row, chunk.count, narrowed(d_query));
        store_rows(errors + corner + 16 * WARP, 16 * row, chunk.count, narrowed(d_key));
    }
    __syncthreads();
    if (WARP == 0)
        decay_gradients(shares, rates, x + (u64)chunk.first * stride + head, stride, dx, chunk.count,
                        -decay_rates[head] * unscale, decay_biases[head]);
}
