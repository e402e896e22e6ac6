// Tiles of attention heads, and their two products.
//
// Constants: QUERY_HEADS, KEY_HEADS, SIZE (of a head) and WINDOW (zero for none). A block of WARPS warps keeps
// ROWS rows, STRIPS strips of 16 for each warp, and tiles of COLUMNS other rows stream past.

constexpr int THREADS = 32 * WARPS, ROWS = 16 * STRIPS * WARPS, GROUP = QUERY_HEADS / KEY_HEADS;
constexpr int QUERY_WIDTH = QUERY_HEADS * SIZE, KEY_WIDTH = KEY_HEADS * SIZE, QKV_WIDTH = QUERY_WIDTH + 2 * KEY_WIDTH;

// A row's bytes in shared memory. The padding puts any eight rows in different banks.
constexpr int PITCH = 2 * SIZE + 16;

#define MINUS_INFINITY __uint_as_float(0xff800000u)

INLINE u32 lane() { return threadIdx.x % 32; }
INLINE u32 warp_row() { return threadIdx.x / 32 * (16 * STRIPS); }

// Where a lane's sums lie: `sums[strip][square][2 * lower + next]`.
INLINE u32 row_of(int strip, int lower) { return 16 * strip + 8 * lower + lane() / 4; }
INLINE u32 column_of(int square, int next) { return 8 * square + 2 * (lane() % 4) + next; }

// Positions `first..=last` of a sequence. Those below `split` start at row `before`, and the others at `after`.
struct Run {
    u32 first, last, split, before, after;

    // Positions past the end repeat the last.
    INLINE u32 row(u32 index) const {
        u32 position = min(first + index, last);
        return position + (position < split ? before : after);
    }
};

INLINE Run rows(u32 first, u32 end) { return {first, end - 1, 0, 0, 0}; }

// A run of queries from one span, as the host lists it.
struct Queries {
    u32 first, count, position, prefix_start, prefix_length, keys_start;

    // The position of the first tile of keys that any of them sees.
    INLINE u32 first_seen() const { return WINDOW ? (max(position + 1, WINDOW) - WINDOW) / COLUMNS * COLUMNS : 0; }

    INLINE Run keys(u32 from) const {
        return {from, position + count - 1, prefix_length, prefix_start, keys_start - prefix_length};
    }

    // Whether this warp has a query that comes at or after `key`.
    INLINE bool reach(u32 key) const { return warp_row() < count && key < position + warp_row() + 16 * STRIPS; }

    // Hides the keys that come after each of this warp's queries, or before its window.
    INLINE void mask(float (&scores)[STRIPS][COLUMNS / 8][4], u32 first_key) const {
        u32 own = position + warp_row();
        if (first_key + COLUMNS <= own + 1 && (!WINDOW || own + 16 * STRIPS <= first_key + WINDOW)) return;
        UNROLL for (int strip = 0; strip < STRIPS; strip++)
            UNROLL for (int square = 0; square < COLUMNS / 8; square++)
                UNROLL for (int index = 0; index < 4; index++) {
                    int age = own + row_of(strip, index / 2) - first_key - column_of(square, index % 2);
                    if (age < 0 || (WINDOW && age >= WINDOW)) scores[strip][square][index] = MINUS_INFINITY;
                }
    }
};

// Starts to copy one head of HEIGHT rows, which lie STRIDE values apart.
template <int HEIGHT, int STRIDE> INLINE void load_tile(u32 tile, const half *head, Run run) {
    constexpr int CHUNKS = SIZE / 8, STEP = THREADS / CHUNKS;
    u32 row = threadIdx.x / CHUNKS, chunk = threadIdx.x % CHUNKS;
    if (THREADS % CHUNKS && row >= STEP) return;
    u32 target = tile + row * PITCH + 16 * chunk;
    if (run.first + HEIGHT <= run.last + 1 && (run.first >= run.split || run.first + HEIGHT <= run.split)) {
        const half *source = head + (u64)(run.row(0) + row) * STRIDE + 8 * chunk;
        UNROLL for (int done = 0; done < HEIGHT; done += STEP)
            if (HEIGHT % STEP == 0 || row + done < HEIGHT) copy_async(target + done * PITCH, source + done * STRIDE);
    } else {
        _Pragma("unroll 1") for (int done = 0; row + done < HEIGHT; done += STEP)
            copy_async(target + done * PITCH, head + (u64)run.row(row + done) * STRIDE + 8 * chunk);
    }
}

template <int SQUARES> INLINE void clear(float (&sums)[STRIPS][SQUARES][4]) {
    UNROLL for (int strip = 0; strip < STRIPS; strip++)
        UNROLL for (int square = 0; square < SQUARES; square++)
            UNROLL for (int index = 0; index < 4; index++) sums[strip][square][index] = 0;
}

// Each of this warp's rows of `own` times each row of `passing`.
INLINE void dots(float (&sums)[STRIPS][COLUMNS / 8][4], u32 own, u32 passing) {
    own += (warp_row() + lane() % 16) * PITCH + lane() / 16 * 16;
    passing += (lane() % 8 + lane() / 16 * 8) * PITCH + lane() / 8 % 2 * 16;
    clear(sums);
    UNROLL for (int depth = 0; depth < SIZE; depth += 16) {
        u32 a[STRIPS][4], b[4];
        UNROLL for (int strip = 0; strip < STRIPS; strip++)
            load_squares(a[strip], own + 16 * strip * PITCH + 2 * depth);
        UNROLL for (int pair = 0; pair < COLUMNS / 16; pair++) {
            load_squares(b, passing + 16 * pair * PITCH + 2 * depth);
            UNROLL for (int strip = 0; strip < STRIPS; strip++) {
                mma(sums[strip][2 * pair], a[strip], b[0], b[1]);
                mma(sums[strip][2 * pair + 1], a[strip], b[2], b[3]);
            }
        }
    }
}

// Adds the rows of `passing`, weighted, to each row of `sums`.
template <int SQUARES>
INLINE void mix(float (&sums)[STRIPS][SQUARES][4], const float (&weights)[STRIPS][COLUMNS / 8][4], u32 passing) {
    passing += lane() % 16 * PITCH + lane() / 16 * 16;
    UNROLL for (int depth = 0; depth < COLUMNS / 16; depth++) {
        u32 a[STRIPS][4], b[4];
        UNROLL for (int strip = 0; strip < STRIPS; strip++)
            UNROLL for (int index = 0; index < 4; index++) {
                const float *square = weights[strip][2 * depth + index / 2];
                a[strip][index] = pack(square[index % 2 * 2], square[index % 2 * 2 + 1]);
            }
        UNROLL for (int pair = 0; pair < SQUARES / 2; pair++) {
            load_squares_transposed(b, passing + 16 * depth * PITCH + 32 * pair);
            UNROLL for (int strip = 0; strip < STRIPS; strip++) {
                mma(sums[strip][2 * pair], a[strip], b[0], b[1]);
                mma(sums[strip][2 * pair + 1], a[strip], b[2], b[3]);
            }
        }
    }
}

// Writes the block's first `count` rows. They pass through this warp's rows of `tile`, to leave as whole vectors.
template <int STRIDE, int SQUARES>
INLINE void store_rows(half *target, u32 count, const float (&sums)[STRIPS][SQUARES][4], float scale,
                       unsigned char *tile) {
    tile += warp_row() * PITCH;
    __syncwarp();
    UNROLL for (int strip = 0; strip < STRIPS; strip++)
        UNROLL for (int square = 0; square < SQUARES; square++)
            UNROLL for (int lower = 0; lower < 2; lower++) {
                const float *pair = &sums[strip][square][2 * lower];
                *(u32 *)(tile + row_of(strip, lower) * PITCH + 2 * column_of(square, 0)) =
                    pack(pair[0] * scale, pair[1] * scale);
            }
    __syncwarp();
    UNROLL for (int done = 0; done < 16 * STRIPS * SQUARES; done += 32) {
        u32 row = (done + lane()) / SQUARES, chunk = (done + lane()) % SQUARES;
        if (warp_row() + row < count)
            *(uint4 *)(target + (u64)(warp_row() + row) * STRIDE + 8 * chunk) =
                *(uint4 *)(tile + row * PITCH + 16 * chunk);
    }
}

// Over the four lanes that share a row.
INLINE float row_sum(float value) {
    value += __shfl_xor_sync(ALL_LANES, value, 1);
    return value + __shfl_xor_sync(ALL_LANES, value, 2);
}

INLINE float row_max(float value) {
    value = fmaxf(value, __shfl_xor_sync(ALL_LANES, value, 1));
    return fmaxf(value, __shfl_xor_sync(ALL_LANES, value, 2));
}

// A softmax that is taken a tile at a time, and the values that it has mixed so far.
struct Softmax {
    // Peaks are in powers of two. They start finite, so that a tile wholly before the window gets no weight.
    float mixed[STRIPS][SIZE / 8][4], peaks[STRIPS][2], totals[STRIPS][2];

    INLINE Softmax() {
        clear(mixed);
        UNROLL for (int index = 0; index < 2 * STRIPS; index++)
            peaks[index / 2][index % 2] = -1e20f, totals[index / 2][index % 2] = 0;
    }

    // Turns a tile's scores into weights on the scale of `mixed`.
    INLINE void weigh(float (&scores)[STRIPS][COLUMNS / 8][4], float sharpness) {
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
                scale_row(strip, lower, decay);
            }
    }

    // Divides a row by its total, and gives that total's logarithm in powers of two.
    INLINE float finish(int strip, int lower) {
        const float total = row_sum(totals[strip][lower]);
        scale_row(strip, lower, __fdividef(1, total));
        return peaks[strip][lower] + __log2f(total);
    }

    INLINE void scale_row(int strip, int lower, float factor) {
        UNROLL for (int index = 0; index < SIZE / 4; index++) mixed[strip][index / 2][2 * lower + index % 2] *= factor;
    }
};
