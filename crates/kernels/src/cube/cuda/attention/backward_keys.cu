// The keys' and values' gradients: a block for each run of keys, key head, and one of SLICES of its columns.
//
// Where that makes too few blocks, `parts` is given, and a block takes one query head and not a whole group. A row
// of `parts` then gets every query head's key gradient, and then every value gradient.

// A run of keys from one span, and where its readers lie in the list.
struct Keys {
    u32 first, end, first_reader, end_reader;
};

// Query rows that see a range of key rows, each as far as its own row.
struct Reader {
    u32 first, end, first_key, end_key;
};

extern "C" __global__ void __launch_bounds__(THREADS)
    attend_backward_keys(const half *__restrict__ qkv, const half *__restrict__ d_output,
                         const float2 *__restrict__ row_terms, const Keys *__restrict__ list, half *__restrict__ d_qkv,
                         float *__restrict__ parts, u32 tokens, float scale) {
    constexpr int SLICE = SIZE / SLICES, TILE = COLUMNS * PITCH, STAGE = 2 * TILE + COLUMNS * sizeof(float2);
    const u32 members = parts ? 1 : GROUP, across = QUERY_HEADS / members * SLICES;
    const u32 first_head = blockIdx.x % across / SLICES * members, first_column = blockIdx.x % SLICES * SLICE;
    const Keys own = list[blockIdx.x / across];
    const u32 key_column = QUERY_WIDTH + first_head / GROUP * SIZE, first_key = own.first + warp_row();
    const u32 keys = shared_address(shared), values = keys + ROWS * PITCH, stages = values + ROWS * PITCH;
    const float sharpness = scale * LOG2_E;

    load_tile<ROWS, QKV_WIDTH>(keys, qkv + key_column, rows(own.first, own.end));
    load_tile<ROWS, QKV_WIDTH>(values, qkv + key_column + KEY_WIDTH, rows(own.first, own.end));
    float d_keys[STRIPS][SLICE / 8][4], d_values[STRIPS][SLICE / 8][4];
    clear(d_keys);
    clear(d_values);

    // The stages alternate across readers too, so a load never meets a tile that a slower warp still reads.
    u32 stage = 0;
    for (u32 turn = own.first_reader * members; turn < own.end_reader * members; turn++) {
        const Reader reader = ((const Reader *)list)[turn / members];
        const u32 head = first_head + turn % members;
        // Other spans' rows may lie between a prefix and its reader.
        const u32 reach = max(reader.first, reader.end_key) - reader.end_key + WINDOW;
        const u32 end = WINDOW ? min(reader.end, own.end + reach) : reader.end;
        if (reader.first >= end) continue;
        auto load_queries = [&](u32 target, u32 first_query) {
            const Run run = rows(first_query, end);
            load_tile<COLUMNS, QKV_WIDTH>(target, qkv + head * SIZE, run);
            load_tile<COLUMNS, QUERY_WIDTH>(target + TILE, d_output + head * SIZE, run);
            if (threadIdx.x < COLUMNS)
                copy_pair_async(target + 2 * TILE + threadIdx.x * sizeof(float2),
                                row_terms + (u64)head * tokens + run.row(threadIdx.x));
            copies_commit();
        };
        load_queries(stages + stage, reader.first);
        for (u32 first_query = reader.first; first_query < end; first_query += COLUMNS, stage ^= STAGE) {
            copies_wait<0>();
            __syncthreads();
            if (first_query + COLUMNS < end) load_queries(stages + (stage ^ STAGE), first_query + COLUMNS);
            if (first_key >= min(own.end, first_query + COLUMNS)) continue;

            float weights[STRIPS][COLUMNS / 8][4], d_scores[STRIPS][COLUMNS / 8][4];
            dots(weights, keys, stages + stage);
            const u32 end_key = first_key + 16 * STRIPS;
            const bool all_seen = reader.first_key <= first_key && end_key <= min(reader.end_key, first_query + 1) &&
                                  first_query + COLUMNS <= (WINDOW ? min(end, first_key + reach) : end);
            if (!all_seen) {
                UNROLL for (int strip = 0; strip < STRIPS; strip++)
                    UNROLL for (int square = 0; square < COLUMNS / 8; square++)
                        UNROLL for (int index = 0; index < 4; index++) {
                            const u32 key = first_key + row_of(strip, index / 2),
                                      query = first_query + column_of(square, index % 2);
                            const bool seen = reader.first_key <= key && key < reader.end_key && key <= query &&
                                              query < end && (!WINDOW || query < key + reach);
                            if (!seen) weights[strip][square][index] = MINUS_INFINITY;
                        }
            }
            dots(d_scores, values, stages + stage + TILE);
            const float2 *terms = (const float2 *)(shared + 2 * ROWS * PITCH + stage + 2 * TILE);
            UNROLL for (int square = 0; square < COLUMNS / 8; square++) {
                const float4 two = *(const float4 *)(terms + column_of(square, 0));
                UNROLL for (int strip = 0; strip < STRIPS; strip++)
                    UNROLL for (int index = 0; index < 4; index++) {
                        float &weight = weights[strip][square][index], &d_score = d_scores[strip][square][index];
                        weight = exp2_fast(weight * sharpness - (index % 2 ? two.z : two.x));
                        d_score = weight * (d_score - (index % 2 ? two.w : two.y));
                    }
            }
            mix(d_values, weights, stages + stage + TILE + 2 * first_column);
            mix(d_keys, d_scores, stages + stage + 2 * first_column);
        }
    }

    if (!parts) {
        half *target = d_qkv + (u64)own.first * QKV_WIDTH + key_column + first_column;
        store_rows<QKV_WIDTH>(target, own.end - own.first, d_keys, scale, shared);
        store_rows<QKV_WIDTH>(target + KEY_WIDTH, own.end - own.first, d_values, 1, shared + ROWS * PITCH);
        return;
    }
    UNROLL for (int strip = 0; strip < STRIPS; strip++)
        UNROLL for (int lower = 0; lower < 2; lower++) {
            const u32 key = first_key + row_of(strip, lower);
            if (key >= own.end) continue;
            float *row = parts + (u64)key * 2 * QUERY_WIDTH + first_head * SIZE + first_column;
            UNROLL for (int square = 0; square < SLICE / 8; square++) {
                const float *d_key = &d_keys[strip][square][2 * lower], *d_value = &d_values[strip][square][2 * lower];
                *(float2 *)(row + column_of(square, 0)) = {d_key[0] * scale, d_key[1] * scale};
                *(float2 *)(row + QUERY_WIDTH + column_of(square, 0)) = {d_value[0], d_value[1]};
            }
        }
}
