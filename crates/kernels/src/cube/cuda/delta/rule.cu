// The delta rule, a chunk at a time. With S the memory before the chunk, eᵢ the decay from there to just after
// token i, Dᵢⱼ = βⱼ·eᵢ/eⱼ, and fⱼ the last row of D, the prediction errors R and the reads O are
//
//     R = X·(V - e∘KS)            X = (I + D∘KKᵀ under the diagonal)⁻¹
//     O = e∘QS + Y·(V - e∘KS)     Y = (D∘QKᵀ on and under it)·X
//
// and the next memory is e_last·S + Kᵀ(f∘R). `delta_solve` finds X and Y for all chunks at once, and only the
// products with S go from chunk to chunk. X and Y are found in f32 and S is summed in f32; operands have 16 bits.
// O does not go through R because under similar keys the errors mostly cancel, and their roundings would not.

// A token that decays by more leaves nothing that f32 could hold beside its own write. The bound keeps the sums
// of logarithms small, and so their differences exact enough.
#define LEAST_LOG_DECAY -32.0f
// The padding spreads a column over the banks.
#define SYSTEM_STRIDE (CHUNK + 4)

// One warp's work, two tokens a lane. Tokens past the end neither write nor decay.
INLINE void find_rates(Rates &rates, const half *x, u32 stride, u32 count, float rate, float bias) {
    float logs[2] = {}, strengths[2] = {};
    UNROLL for (int own = 0; own < 2; own++) {
        if (2 * LANE + own >= count) continue;
        const half *row = x + (2 * LANE + own) * stride;
        float step = widen(row[STEPS]) + bias;
        float log = -LOG2_E * rate * (fmaxf(step, 0.0f) + log1pf(exp2_fast(-LOG2_E * fabsf(step))));
        logs[own] = log < LEAST_LOG_DECAY ? LEAST_LOG_DECAY : log;
        strengths[own] = sigmoid(widen(row[STRENGTHS]));
    }
    logs[0] += sum_before(logs[0] + logs[1]);
    logs[1] += logs[0];
    float last = __shfl_sync(ALL_LANES, logs[1], 31);
    UNROLL for (int own = 0; own < 2; own++) {
        u32 token = 2 * LANE + own;
        rates.from_start[token] = exp2_fast(logs[own]);
        rates.to_end[token] = exp2_fast(last - logs[own]) * strengths[own];
        rates.logs[token] = logs[own];
        rates.strengths[token] = strengths[own];
    }
}

// One row of X or of Y, by substitution. `system` has X⁻¹ transposed above its diagonal, and Y·X⁻¹ in the rest.
INLINE void substitute(Solved &solved, const float *system, u32 row, bool of_reads) {
    float found[CHUNK];
    UNROLL for (int four = 0; four < CHUNK; four += 4) {
        float4 given = *(const float4 *)(system + row * SYSTEM_STRIDE + four);
        found[four] = given.x, found[four + 1] = given.y, found[four + 2] = given.z, found[four + 3] = given.w;
    }
    UNROLL for (int column = 0; column < CHUNK; column++)
        found[column] = of_reads && column <= row ? found[column] : column == row;
    UNROLL for (int column = CHUNK - 2; column >= 0; column--) {
        UNROLL for (int four = CHUNK - 4; four + 3 > column; four -= 4) {
            float4 entries = *(const float4 *)(system + column * SYSTEM_STRIDE + four);
            found[column] -= found[four + 3] * entries.w;
            if (four + 2 > column) found[column] -= found[four + 2] * entries.z;
            if (four + 1 > column) found[column] -= found[four + 1] * entries.y;
            if (four > column) found[column] -= found[four] * entries.x;
        }
    }
    uint4 *triangle = (uint4 *)(of_reads ? solved.to_reads : solved.to_errors);
    UNROLL for (int eight = 0; eight < CHUNK / 8; eight++) {
        const float *own = found + 8 * eight;
        uint4 words = {pack(own[0], own[1]), pack(own[2], own[3]), pack(own[4], own[5]), pack(own[6], own[7])};
        if (eight / 2 <= row / 16)
            triangle[triangle_tile(row / 16, eight / 2) * 32 + eight % 2 * 16 + row % 16] = words;
    }
}

// A block for each value head of each chunk.
extern "C" __global__ void __launch_bounds__(RULE_THREADS, 2 * SHARED_HUNDREDS)
    delta_solve(const half *x, u32 stride, const half *probes, const float *decay_rates, const float *decay_biases,
                const Chunk *chunks, Solved *all_solved) {
    u32 head = blockIdx.x % VALUES;
    Chunk chunk = chunks[blockIdx.x / VALUES];
    Solved &solved = all_solved[blockIdx.x];
    Sheet queries = {shared_address(shared)}, keys = {queries.base + SHEET_BYTES};
    Rates &rates = *(Rates *)(shared + 2 * SHEET_BYTES);

    probes += (u64)chunk.first * PROBE_WIDTH + head / GROUP * SIZE;
    queries.fetch<RULE_THREADS>(probes, PROBE_WIDTH, chunk.count);
    keys.fetch<RULE_THREADS>(probes + KEYS * SIZE, PROBE_WIDTH, chunk.count);
    copies_commit();
    if (WARP == 0)
        find_rates(rates, x + (u64)chunk.first * stride + head, stride, chunk.count, decay_rates[head],
                   decay_biases[head]);
    copies_wait<0>();
    __syncthreads();

    ((float2 *)&solved.rates)[threadIdx.x] = ((const float2 *)&rates)[threadIdx.x];
    constexpr int WARPS = RULE_THREADS / 32, TURNS = (TRIANGLE_TILES + WARPS - 1) / WARPS;
    Sums scores[TURNS] = {}, overlaps[TURNS] = {};
    UNROLL for (int turn = 0; turn < TURNS; turn++) {
        auto [row, column] = triangle_place(turn * WARPS + WARP);
        if (row == TILES) break;
        UNROLL for (int inner = 0; inner < HEAD_TILES; inner++) {
            Right written = right(keys, column, inner);
            multiply(scores[turn], left(queries, row, inner), written);
            multiply(overlaps[turn], left(keys, row, inner), written);
        }
    }
    __syncthreads();

    // It takes the place of the sheets.
    float *system = (float *)shared;
    UNROLL for (int turn = 0; turn < TURNS; turn++) {
        auto [row, column] = triangle_place(turn * WARPS + WARP);
        if (row == TILES) break;
        EACH(index) {
            u32 reader = 16 * row + row_of(index), writer = 16 * column + column_of(index);
            float weight = rates.between(reader, writer);
            if (writer <= reader) system[reader * SYSTEM_STRIDE + writer] = scores[turn][index] * weight;
            if (writer < reader) system[writer * SYSTEM_STRIDE + reader] = overlaps[turn][index] * weight;
        }
    }
    __syncthreads();
    substitute(solved, system, threadIdx.x % CHUNK, threadIdx.x >= CHUNK);
}

// `Walk::BLOCKS` blocks for each value head of each chain. Given `snapshots`, it keeps the memory before each
// chunk there, and puts the prediction errors in place of the values.
extern "C" __global__ void __launch_bounds__(RULE_THREADS, 1)
    delta_advance(const Chain *chains, const half *probes, const Solved *solved, half *values, float *memories,
                  half *reads, Snapshot *snapshots) {
    Walk walk(chains, memories);
    uint2 words[2 * TILES];
    walk.fetch(0, probes, solved, values, words);
    for (u32 chunk = 0; chunk < walk.chunks(); chunk++) {
        Left given[TILES], written[TILES];
        UNROLL for (int tile = 0; tile < TILES; tile++) given[tile] = Walk::turned(words, tile);
        copies_wait<0>();
        __syncthreads();
        if (chunk + 1 < walk.chunks()) walk.fetch(chunk + 1, probes, solved, values, words);
        Stage stage = Stage::of(chunk);

        Sums predicted[TILES] = {}, read[TILES] = {};
        UNROLL for (int inner = 0; inner < HEAD_TILES; inner++) {
            Left memory = narrowed(walk.memory[inner]);
            if (snapshots) walk.keep(snapshots, chunk, inner, memory);
            UNROLL for (int tile = 0; tile < TILES; tile++) {
                multiply(predicted[tile], memory, right(stage.keys, tile, inner));
                multiply(read[tile], memory, right(stage.queries, tile, inner));
            }
        }
        UNROLL for (int tile = 0; tile < TILES; tile++) {
            Sums known = scaled(predicted[tile], stage.rates.from_start + 16 * tile);
            Sums rest = widened(given[tile]), error = {};
            EACH(index) rest[index] -= known[index];
            given[tile] = narrowed(rest);
            UNROLL for (int inner = 0; inner <= tile; inner++)
                multiply(error, given[inner], right(stage.to_errors, tile, inner));
            if (snapshots) walk.store(values, chunk, tile, narrowed(error));
            written[tile] = narrowed(scaled(error, stage.rates.to_end + 16 * tile));
        }
        UNROLL for (int tile = 0; tile < TILES; tile++) {
            read[tile] = scaled(read[tile], stage.rates.from_start + 16 * tile);
            UNROLL for (int inner = 0; inner <= tile; inner++)
                multiply(read[tile], given[inner], right(stage.to_reads, tile, inner));
        }
        float decay = stage.rates.from_start[CHUNK - 1];
        UNROLL for (int tile = 0; tile < HEAD_TILES; tile++) EACH(index) walk.memory[tile][index] *= decay;
        UNROLL for (int inner = 0; inner < TILES; inner++) {
            UNROLL for (int tile = 0; tile < HEAD_TILES; tile++)
                multiply(walk.memory[tile], written[inner], right_transposed(stage.keys, inner, tile));
            walk.store(reads, chunk, inner, narrowed(read[inner]));
        }
    }
    walk.finish(memories);
}
