// The queries' gradient: a block for each head and run of queries, with two tiles of keys and values in turn.
//
// It also writes `row_terms`, `[heads, tokens]`, for the keys' kernel: each query's log-denominator in powers of two,
// and its output's dot product with that output's gradient.
extern "C" __global__ void __launch_bounds__(THREADS)
    attend_backward_queries(const half *__restrict__ qkv, const half *__restrict__ output,
                            const half *__restrict__ d_output, const float *__restrict__ log_sum_exp,
                            const Queries *__restrict__ list, float2 *__restrict__ row_terms, half *__restrict__ d_qkv,
                            u32 tokens, float scale) {
    constexpr int TILE = COLUMNS * PITCH;
    const u32 head = blockIdx.x % QUERY_HEADS;
    const Queries queries = list[blockIdx.x / QUERY_HEADS];
    const half *key_head = qkv + QUERY_WIDTH + head / GROUP * SIZE;
    const u32 own = shared_address(shared), upstream = own + ROWS * PITCH, stages = upstream + ROWS * PITCH;
    const u32 end = queries.position + queries.count;
    const Run run = rows(queries.first, queries.first + queries.count);
    const float sharpness = scale * LOG2_E;
    auto load_keys = [&](u32 stage, u32 first_key) {
        load_tile<COLUMNS, QKV_WIDTH>(stages + stage, key_head, queries.keys(first_key));
        load_tile<COLUMNS, QKV_WIDTH>(stages + stage + TILE, key_head + KEY_WIDTH, queries.keys(first_key));
    };

    load_tile<ROWS, QKV_WIDTH>(own, qkv + head * SIZE, run);
    load_tile<ROWS, QUERY_WIDTH>(upstream, d_output + head * SIZE, run);
    load_keys(0, queries.first_seen());
    copies_commit();

    float totals[STRIPS][2], means[STRIPS][2];
    UNROLL for (int strip = 0; strip < STRIPS; strip++)
        UNROLL for (int lower = 0; lower < 2; lower++) {
            const u32 index = warp_row() + row_of(strip, lower);
            const u64 place = (u64)run.row(index) * QUERY_HEADS + head;
            float overlap = 0;
            UNROLL for (int done = 0; done < SIZE; done += 32) {
                const u32 column = done + lane() % 4 * 8;
                if (SIZE % 32 && column >= SIZE) continue;
                const uint4 a = *(const uint4 *)(output + place * SIZE + column),
                            b = *(const uint4 *)(d_output + place * SIZE + column);
                const u32 pairs[4][2] = {{a.x, b.x}, {a.y, b.y}, {a.z, b.z}, {a.w, b.w}};
                UNROLL for (auto &pair : pairs)
                    overlap += first_of(pair[0]) * first_of(pair[1]) + second_of(pair[0]) * second_of(pair[1]);
            }
            totals[strip][lower] = log_sum_exp[place] * LOG2_E;
            means[strip][lower] = row_sum(overlap);
            if (index < queries.count && lane() % 4 == 0)
                row_terms[(u64)head * tokens + queries.first + index] = {totals[strip][lower], means[strip][lower]};
        }

    float gradient[STRIPS][SIZE / 8][4];
    clear(gradient);
    for (u32 first_key = queries.first_seen(), stage = 0; first_key < end; first_key += COLUMNS, stage ^= 2 * TILE) {
        copies_wait<0>();
        __syncthreads();
        if (first_key + COLUMNS < end) load_keys(stage ^ 2 * TILE, first_key + COLUMNS);
        copies_commit();
        if (!queries.reach(first_key)) continue;

        float scores[STRIPS][COLUMNS / 8][4], d_scores[STRIPS][COLUMNS / 8][4];
        dots(scores, own, stages + stage);
        queries.mask(scores, first_key);
        dots(d_scores, upstream, stages + stage + TILE);
        UNROLL for (int strip = 0; strip < STRIPS; strip++)
            UNROLL for (int square = 0; square < COLUMNS / 8; square++)
                UNROLL for (int index = 0; index < 4; index++) {
                    const float weight = exp2_fast(scores[strip][square][index] * sharpness - totals[strip][index / 2]);
                    d_scores[strip][square][index] =
                        weight * (d_scores[strip][square][index] - means[strip][index / 2]);
                }
        mix(gradient, d_scores, stages + stage);
    }
    store_rows<QKV_WIDTH>(d_qkv + (u64)queries.first * QKV_WIDTH + head * SIZE, queries.count, gradient, scale, shared);
}
