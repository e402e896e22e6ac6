// Flash attention: a block for each head and run of queries. A tile's values load while its keys are multiplied, and
// the next keys while the values are.
//
// `kv` is `qkv` itself, or with CACHED a cache whose rows hold all key heads and then all value heads.
extern "C" __global__ void __launch_bounds__(THREADS)
    attend(const half *__restrict__ qkv, const half *__restrict__ kv, const Queries *__restrict__ list,
           half *__restrict__ output, float *__restrict__ log_sum_exp, float scale) {
    constexpr int KV_WIDTH = CACHED ? 2 * KEY_WIDTH : QKV_WIDTH;
    const u32 head = blockIdx.x % QUERY_HEADS;
    const Queries queries = list[blockIdx.x / QUERY_HEADS];
    const half *key_head = kv + (CACHED ? 0 : QUERY_WIDTH) + head / GROUP * SIZE;
    const u32 own = shared_address(shared), keys = own + ROWS * PITCH, values = keys + COLUMNS * PITCH;
    const u32 end = queries.position + queries.count;
    const float sharpness = scale * LOG2_E;

    load_tile<ROWS, QKV_WIDTH>(own, qkv + head * SIZE, rows(queries.first, queries.first + queries.count));
    load_tile<COLUMNS, KV_WIDTH>(keys, key_head, queries.keys(queries.first_seen()));
    copies_commit();

    // Peaks are in powers of two. They start finite, so that a tile wholly before the window gets no weight.
    float mixed[STRIPS][SIZE / 8][4], peaks[STRIPS][2], totals[STRIPS][2];
    clear(mixed);
    UNROLL for (int strip = 0; strip < STRIPS; strip++)
        UNROLL for (int lower = 0; lower < 2; lower++) peaks[strip][lower] = -1e20f, totals[strip][lower] = 0;

    for (u32 first_key = queries.first_seen(); first_key < end; first_key += COLUMNS) {
        copies_wait<0>();
        __syncthreads();
        load_tile<COLUMNS, KV_WIDTH>(values, key_head + KEY_WIDTH, queries.keys(first_key));
        copies_commit();
        const bool is_busy = queries.reach(first_key);
        float scores[STRIPS][COLUMNS / 8][4];
        if (is_busy) dots(scores, own, keys);
        copies_wait<0>();
        __syncthreads();
        if (first_key + COLUMNS < end) load_tile<COLUMNS, KV_WIDTH>(keys, key_head, queries.keys(first_key + COLUMNS));
        copies_commit();
        if (!is_busy) continue;

        queries.mask(scores, first_key);
        UNROLL for (int strip = 0; strip < STRIPS; strip++)
            UNROLL for (int lower = 0; lower < 2; lower++) {
                float largest = MINUS_INFINITY, sum = 0;
                UNROLL for (int index = 0; index < COLUMNS / 4; index++)
                    largest = fmaxf(largest, scores[strip][index / 2][2 * lower + index % 2]);
                const float peak = fmaxf(peaks[strip][lower], row_max(largest) * sharpness);
                const float decay = exp2_fast(peaks[strip][lower] - peak);
                UNROLL for (int index = 0; index < COLUMNS / 4; index++) {
                    float &score = scores[strip][index / 2][2 * lower + index % 2];
                    sum += score = exp2_fast(score * sharpness - peak);
                }
                peaks[strip][lower] = peak;
                totals[strip][lower] = totals[strip][lower] * decay + sum;
                UNROLL for (int index = 0; index < SIZE / 4; index++) mixed[strip][index / 2][2 * lower + index % 2] *= decay;
            }
        mix(mixed, scores, values);
    }

    UNROLL for (int strip = 0; strip < STRIPS; strip++)
        UNROLL for (int lower = 0; lower < 2; lower++) {
            const float total = row_sum(totals[strip][lower]), share = __fdividef(1, total);
            const u32 row = warp_row() + row_of(strip, lower);
            if (row < queries.count && lane() % 4 == 0)
                log_sum_exp[(u64)(queries.first + row) * QUERY_HEADS + head] = (peaks[strip][lower] + __log2f(total)) * (1 / LOG2_E);
            UNROLL for (int index = 0; index < SIZE / 4; index++) mixed[strip][index / 2][2 * lower + index % 2] *= share;
        }
    store_rows<QUERY_WIDTH>(output + (u64)queries.first * QUERY_WIDTH + head * SIZE, queries.count, mixed, 1, shared);
}
