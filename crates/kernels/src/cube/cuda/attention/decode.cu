// Attention for one new token of each sequence. The keys are cut into pieces, and a warp takes one piece and one key
// head. Its rows are that head's group of query heads, in every sequence that shares the piece.
//
// A query has SLOTS slots in `parts`, `[queries, slots, heads, SIZE + 4]`, which each hold a piece's output and then
// its log-denominator in powers of two. The list starts with how many of them each query uses.

constexpr int PART = SIZE + 4;

// Sequences that follow one another, and rows of the cache that they all see. An unused one has no sequences.
struct Piece {
    u32 first_query, queries, first_key, end_key, slot;
};

extern "C" __global__ void __launch_bounds__(THREADS)
    attend_pieces(const half *__restrict__ qkv, const half *__restrict__ cache, const u32 *__restrict__ list,
                  float *__restrict__ parts, u32 tokens, float scale) {
    const Piece piece = ((const Piece *)(list + tokens))[blockIdx.x / KEY_HEADS];
    if (piece.queries == 0) return;
    const u32 first_head = blockIdx.x % KEY_HEADS * GROUP, count = piece.queries * GROUP;
    const half *key_head = cache + first_head / GROUP * SIZE;
    const u32 own = shared_address(shared), keys = own + ROWS * PITCH, values = keys + COLUMNS * PITCH;
    auto load = [&](u32 tile, const half *head, u32 first_key) {
        if (first_key < piece.end_key) load_tile<COLUMNS, 2 * KEY_WIDTH>(tile, head, rows(first_key, piece.end_key));
        copies_commit();
    };

    for (u32 place = lane(); place < ROWS * (SIZE / 8); place += 32) {
        const u32 row = place / (SIZE / 8), chunk = place % (SIZE / 8), source = min(row, count - 1);
        const half *query =
            qkv + (u64)(piece.first_query + source / GROUP) * QKV_WIDTH + (first_head + source % GROUP) * SIZE;
        copy_async(own + row * PITCH + 16 * chunk, query + 8 * chunk);
    }
    load(keys, key_head, piece.first_key);
    load(values, key_head + KEY_WIDTH, piece.first_key);
    Softmax softmax;
    for (u32 first_key = piece.first_key; first_key < piece.end_key; first_key += COLUMNS) {
        float scores[STRIPS][COLUMNS / 8][4];
        copies_wait<1>();
        __syncwarp();
        dots(scores, own, keys);
        __syncwarp();
        load(keys, key_head, first_key + COLUMNS);
        UNROLL for (int index = 0; index < COLUMNS / 2; index++)
            if (first_key + column_of(index / 4, index % 2) >= piece.end_key)
                scores[0][index / 4][index % 4] = MINUS_INFINITY;
        softmax.weigh(scores, scale * LOG2_E);
        copies_wait<1>();
        __syncwarp();
        mix(softmax.mixed, scores, values);
        __syncwarp();
        load(values, key_head + KEY_WIDTH, first_key + COLUMNS);
    }

    UNROLL for (int lower = 0; lower < 2; lower++) {
        const float log_total = softmax.finish(0, lower);
        const u32 row = row_of(0, lower);
        if (row >= count) continue;
        float *part = parts + ((u64)((piece.first_query + row / GROUP) * SLOTS + piece.slot) * QUERY_HEADS +
                               first_head + row % GROUP) *
                                  PART;
        UNROLL for (int square = 0; square < SIZE / 8; square++)
            *(float2 *)(part + column_of(square, 0)) = {softmax.mixed[0][square][2 * lower],
                                                        softmax.mixed[0][square][2 * lower + 1]};
        if (lane() % 4 == 0) part[SIZE] = log_total;
    }
}

// Joins the pieces: a warp for each query and head.
extern "C" __global__ void __launch_bounds__(THREADS)
    attend_join(const float *__restrict__ parts, const u32 *__restrict__ list, half *__restrict__ output,
                float *__restrict__ log_sum_exp) {
    static_assert(SLOTS <= 32, "a lane weighs each slot");
    const u32 query = blockIdx.x / QUERY_HEADS, used = list[query];
    parts += ((u64)query * SLOTS * QUERY_HEADS + blockIdx.x % QUERY_HEADS) * PART;
    const float log_total = lane() < used ? parts[lane() * QUERY_HEADS * PART + SIZE] : MINUS_INFINITY;
    float peak = log_total;
    UNROLL for (int step = 16; step > 0; step /= 2) peak = fmaxf(peak, __shfl_xor_sync(ALL_LANES, peak, step));
    float weight = exp2_fast(log_total - peak), total = weight;
    UNROLL for (int step = 16; step > 0; step /= 2) total += __shfl_xor_sync(ALL_LANES, total, step);
    weight = __fdividef(weight, total);
    if (lane() == 0) log_sum_exp[blockIdx.x] = (peak + __log2f(total)) * (1 / LOG2_E);
    UNROLL for (int done = 0; done < SIZE; done += 128) {
        const u32 column = min(done + 4 * lane(), SIZE - 4);
        float4 sum = {};
        _Pragma("unroll 4") for (u32 slot = 0; slot < used; slot++) {
            const float share = __shfl_sync(ALL_LANES, weight, slot);
            const float4 part = *(const float4 *)(parts + slot * QUERY_HEADS * PART + column);
            sum = {sum.x + share * part.x, sum.y + share * part.y, sum.z + share * part.z, sum.w + share * part.w};
        }
        if (done + 4 * lane() < SIZE)
            *(uint2 *)(output + (u64)blockIdx.x * SIZE + column) = {pack(sum.x, sum.y), pack(sum.z, sum.w)};
    }
}
