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

    load_tile<ROWS, QKV_WIDTH>(own, qkv + head * SIZE, rows(queries.first, queries.first + queries.count));
    load_tile<COLUMNS, KV_WIDTH>(keys, key_head, queries.keys(queries.first_seen()));
    copies_commit();

    Softmax softmax;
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
        softmax.weigh(scores, scale * LOG2_E);
        mix(softmax.mixed, scores, values);
    }

    UNROLL for (int index = 0; index < 2 * STRIPS; index++) {
        const float log_total = softmax.finish(index / 2, index % 2);
        const u32 row = warp_row() + row_of(index / 2, index % 2);
        if (row < queries.count && lane() % 4 == 0)
            log_sum_exp[(u64)(queries.first + row) * QUERY_HEADS + head] = log_total * (1 / LOG2_E);
    }
    store_rows<QUERY_WIDTH>(output + (u64)queries.first * QUERY_WIDTH + head * SIZE, queries.count, softmax.mixed, 1,
                            shared);
}
