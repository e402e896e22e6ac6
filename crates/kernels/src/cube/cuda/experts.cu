// The grouped product: each sorted row times its own expert's matrix, plus that expert's adapter.
//
// The weights are the tensor cores' left operand, and the rows their right one. A warp takes 32 columns of the result
// and all of a tile's rows. So each weight is decoded once a tile, in the registers that multiply with it, and a tile
// of few rows wastes little. A sum may take its terms in any order, so a lane has neighbouring values on both axes:
// lane 4g + q has columns 4g..4g + 4 of its warp's, and depths 16q..16q + 16 of a step's 64.
//
// Constants: NF4 (or 16-bit weights), ROWS of a tile, WARPS, STAGES of the pipeline, and ALIGNED.

constexpr u32 THREADS = 32 * WARPS, COLUMNS = 32 * WARPS, STEP = 64;
// A stage of the pipeline has a step's rows, weights and scales.
constexpr u32 WEIGHTS_AT = ROWS * 2 * STEP, SCALES_AT = WEIGHTS_AT + COLUMNS * (NF4 ? STEP / 2 : 2 * STEP);
constexpr u32 STAGE = SCALES_AT + (NF4 ? 4 * COLUMNS : 0);

// NF4's 16 levels and the scales' 256.
constexpr u32 LEVELS = 16 + 256;
__shared__ float all_levels[LEVELS];

// One expert's `[outputs, inputs]`. Only NF4 has more than `values`, and only nested scales have codes.
struct Matrix {
    const unsigned char *values, *scale_codes;
    // The levels, and then the scales.
    const float *floats;
    float offset;
    u32 unused;
};

struct Operands {
    Input x;
    half *output;
    u32 columns;
    // The adapters' term is `reduced·factor`, with an expert's `[rank, columns]` every `factor_stride`.
    const half *reduced;
    const float *factor;
    u32 factor_stride, rank;
};

// A scale on its way from global memory.
struct Scale {
    u32 code;
    float value;
};

template <typename T> INLINE T &shared_at(u32 offset) { return *(T *)(shared + offset); }

// The levels of a word's eight codes. Each byte has its first in the high nibble.
INLINE void look_up(float (&levels)[8], u32 word) {
    const u32 offsets[2] = {word >> 2 & 0x3c3c3c3c, word << 2 & 0x3c3c3c3c};
    UNROLL for (u32 i = 0; i < 8; i++)
        levels[i] = *(const float *)((const char *)all_levels + __byte_perm(offsets[i % 2], 0, 0x4440 + i / 2));
}

// One block's work on `GROUPS` times 8 rows: `x·Wᵀ`, or `x·W` if `BACKWARD`.
template <bool BACKWARD, u32 GROUPS> struct Product {
    static constexpr u32 ROW_COPIES = (GROUPS * 64 + THREADS - 1) / THREADS;
    // A chunk is 16 bytes of weights. A step's are `ACROSS` to a row.
    static constexpr u32 PER_CHUNK = NF4 ? 32 : 8, ACROSS = (BACKWARD ? COLUMNS : STEP) / PER_CHUNK;
    static constexpr u32 COPIES = STEP / PER_CHUNK;

    const Operands &operands;
    const Matrix &matrix;
    const Tile &tile;
    const u32 first_column;
    const u32 thread = threadIdx.x, warp = thread / 32, lane = thread % 32, g = lane / 4, q = lane % 4;
    const u32 column = first_column + 32 * warp + 4 * g;
    // What this thread copies in the first step, and the scale that it decodes.
    const half *rows[ROW_COPIES];
    u32 chunks[COPIES], first_block;
    float sums[2][GROUPS][4] = {};

    // Eight depths of a lane's four columns, two in each word.
    typedef u32 Weights[4][4];

    // Rows past the tile's end repeat its last, and so do columns. Neither are stored.
    INLINE u32 sorted_row(u32 row) { return tile.first + min(row, tile.count - 1); }

    INLINE void find_sources() {
        const u32 columns = operands.columns, depth = operands.x.columns;
        UNROLL for (u32 i = 0; i < ROW_COPIES; i++)
            rows[i] = operands.x.row(sorted_row((i * THREADS + thread) / 8)) + thread % 8 * 8;
        UNROLL for (u32 i = 0; i < COPIES; i++) {
            const u32 row = (i * THREADS + thread) / ACROSS, across = thread % ACROSS * PER_CHUNK;
            const u32 output = first_column + row / 32 * 32 + row % 8 * 4 + row / 8 % 4;
            chunks[i] = (BACKWARD ? row * columns + min(first_column + across, columns - PER_CHUNK)
                                  : min(output, columns - 1) * depth + across) /
                        PER_CHUNK;
        }
        first_block = (BACKWARD ? thread % 64 * columns + min(first_column + thread, columns - 1)
                                : min(first_column + thread, columns - 1) * depth) /
                      64;
    }

    // Starts copying a step's rows and weights to `stage`, or zeros past the last depth.
    INLINE void fetch(u32 step, u32 stage) {
        const u32 base = shared_address(shared) + stage;
        const int remaining = operands.x.columns - step * STEP;
        UNROLL for (u32 i = 0; i < ROW_COPIES; i++)
            if ((i + 1) * THREADS <= GROUPS * 64 || i * THREADS + thread < GROUPS * 64)
                copy_async(base + 16 * (i * THREADS + (thread ^ thread / 8 % 2)), rows[i] + step * STEP,
                           (int)(thread % 8 * 8) < remaining);
        const uint4 *source = (const uint4 *)matrix.values + step * COPIES * (BACKWARD ? operands.columns : 1);
        UNROLL for (u32 i = 0; i < COPIES; i++) {
            const u32 row = i * (THREADS / ACROSS) + thread / ACROSS, across = thread % ACROSS;
            // Each has its place where the lanes that read together meet in no bank.
            u32 place = i * THREADS + (NF4 ? thread : thread ^ (BACKWARD ? row / 16 * 2 : row % 2));
            if (NF4 && BACKWARD) place = across * STEP + (((row & 14) * 4 + row / 16 * 2 + row % 2) ^ across % 8);
            copy_async(base + WEIGHTS_AT + 16 * place, source + chunks[i],
                       (int)(BACKWARD ? row : across * PER_CHUNK) < remaining);
        }
        copies_commit();
    }

    // A step has a scale for each thread. One past the last depth is the matrix's first, and only meets zeros.
    INLINE Scale fetch_scale(u32 step) {
        if (!NF4) return {};
        const bool inside = step * STEP + (BACKWARD ? thread % 64 : 0) < operands.x.columns;
        const bool nested = matrix.scale_codes;
        const u32 block = inside ? first_block + step * (BACKWARD ? operands.columns : 1) : 0;
        return {nested ? __ldg(matrix.scale_codes + block) : 0u,
                __ldg(matrix.floats + LEVELS + (nested ? block / 256 : block))};
    }

    INLINE void store_scale(Scale scale, u32 stage) {
        if (!NF4) return;
        // Rounded twice, as on the host.
        const float nested = __fadd_rn(__fmul_rn(all_levels[16 + scale.code], scale.value), matrix.offset);
        shared_at<float>(stage + SCALES_AT + 4 * thread) = matrix.scale_codes ? nested : scale.value;
    }

    // What the four quarters of half a step's decoding share.
    struct Codes {
        u32 words[4];
        float scales[8];
    };

    INLINE Codes read_codes(u32 stage, u32 part) {
        const u32 values = stage + WEIGHTS_AT, scales = stage + SCALES_AT;
        Codes codes;
        if (NF4 && BACKWARD) {
            load_squares_transposed(codes.words, shared_address(shared) + values +
                                                     16 * (warp * STEP + 32 * part + (lane ^ warp % 8)));
            UNROLL for (u32 i = 0; i < 8; i += 4)
                *(float4 *)(codes.scales + i) =
                    shared_at<float4>(scales + 4 * (warp / 2 * STEP + 16 * q + 8 * part + i));
        } else if (NF4) {
            UNROLL for (u32 j = 0; j < 4; j++)
                codes.words[j] = (&shared_at<u32>(values + 1024 * warp + 8 * lane))[64 * j + part];
            *(float4 *)codes.scales = shared_at<float4>(scales + 4 * (32 * warp + 4 * g));
        }
        return codes;
    }

    // One quarter of the weights of half a step: a pair of depths if `BACKWARD`, and otherwise a column.
    INLINE void decode(Weights &weights, const Codes &codes, u32 stage, u32 part, u32 quarter) {
        if (NF4) {
            float levels[8];
            look_up(levels, codes.words[quarter]);
            const float *scales = codes.scales + (BACKWARD ? 2 : 1) * quarter;
            UNROLL for (u32 i = 0; i < 4; i++) {
                if (BACKWARD)
                    weights[i][quarter] = pack(levels[i] * scales[0], levels[4 + i] * scales[1]);
                else
                    weights[quarter][i] = pack(levels[2 * i] * scales[0], levels[2 * i + 1] * scales[0]);
            }
        } else if (BACKWARD) {
            const u32 at =
                stage + WEIGHTS_AT + (16 * q + 8 * part + 2 * quarter) * 2 * COLUMNS + ((64 * warp + 8 * g) ^ 32 * q);
            const uint2 upper = shared_at<uint2>(at), lower = shared_at<uint2>(at + 2 * COLUMNS);
            UNROLL for (u32 j = 0; j < 4; j++)
                weights[j][quarter] =
                    __byte_perm(j < 2 ? upper.x : upper.y, j < 2 ? lower.x : lower.y, j % 2 ? 0x7632 : 0x5410);
        } else {
            *(uint4 *)weights[quarter] = eight_of(stage + WEIGHTS_AT + 64 * STEP * warp, 8 * quarter, part);
        }
    }

    // A lane's depths of row `first_row + g`, in one half of a step.
    INLINE uint4 eight_of(u32 at, u32 first_row, u32 part) {
        return (&shared_at<uint4>(at + g * 2 * STEP + 16 * ((2 * q + part) ^ g % 2)))[first_row * STEP / 8];
    }

    // Adds the terms of words `word` and `word + 1`, where a group's rows have `first` and `second`.
    INLINE void add(u32 group, const Weights &weights, u32 word, u32 first, u32 second) {
        UNROLL for (u32 j = 0; j < 4; j += 2) {
            const u32 left[4] = {weights[j][word], weights[j + 1][word], weights[j][word + 1],
                                 weights[j + 1][word + 1]};
            mma(sums[j / 2][group], left, first, second);
        }
    }

    // Multiplies by one half of a step, and meanwhile decodes the next half, which lies in `next_stage`.
    INLINE void multiply(const Weights &weights, u32 stage, u32 part, Weights &next, u32 next_stage) {
        const Codes codes = read_codes(next_stage, 1 - part);
        UNROLL for (u32 quarter = 0; quarter < 4; quarter++) {
            UNROLL for (u32 group = quarter * GROUPS / 4; group < (quarter + 1) * GROUPS / 4; group++) {
                const uint4 x = eight_of(stage, 8 * group, part);
                add(group, weights, 0, x.x, x.y);
                add(group, weights, 2, x.z, x.w);
            }
            decode(next, codes, next_stage, 1 - part, quarter);
        }
    }

    INLINE void add_adapter() {
        const float *factor = operands.factor + (u64)tile.expert * operands.factor_stride + column;
        const u32 width = padded(operands.rank);
        _Pragma("unroll 1") for (u32 first = 0; first < width; first += 16) {
            Weights weights;
            UNROLL for (u32 word = 0; word < 2; word++) {
                const u32 rank = first + 4 * q + 2 * word, columns = operands.columns;
                const float4 upper = load_factors(factor + rank * columns, rank < operands.rank && column < columns);
                const float4 lower =
                    load_factors(factor + (rank + 1) * columns, rank + 1 < operands.rank && column < columns);
                weights[0][word] = pack(upper.x, lower.x), weights[1][word] = pack(upper.y, lower.y);
                weights[2][word] = pack(upper.z, lower.z), weights[3][word] = pack(upper.w, lower.w);
            }
            UNROLL for (u32 group = 0; group < GROUPS; group++) {
                const uint2 x =
                    *(const uint2 *)(operands.reduced + (u64)sorted_row(8 * group + g) * width + first + 4 * q);
                add(group, weights, 0, x.x, x.y);
            }
        }
    }

    INLINE void store() {
        UNROLL for (u32 group = 0; group < GROUPS; group++)
            UNROLL for (u32 i = 0; i < 2; i++) {
                const u32 row = 8 * group + 2 * q + i;
                const float (&left)[4] = sums[0][group], (&right)[4] = sums[1][group];
                if (row < tile.count && column < operands.columns)
                    *(uint2 *)(operands.output + (u64)(tile.first + row) * operands.columns + column) =
                        make_uint2(pack(left[i], left[2 + i]), pack(right[i], right[2 + i]));
            }
    }

    INLINE void run() {
        find_sources();
        UNROLL for (u32 step = 0; step < STAGES - 1; step++) fetch(step, step * STAGE);
        const Scale first_scale = fetch_scale(0);
        Scale scale = fetch_scale(1);
        if (NF4)
            for (u32 i = thread; i < LEVELS; i += THREADS) all_levels[i] = __ldg(matrix.floats + i);
        add_adapter();
        __syncthreads();
        store_scale(first_scale, 0);
        copies_wait<STAGES - 2>();
        __syncthreads();

        constexpr u32 LAST = (STAGES - 1) * STAGE;
        u32 previous = LAST, stage = 0;
        Weights early, late;
        const Codes codes = read_codes(stage, 0);
        UNROLL for (u32 quarter = 0; quarter < 4; quarter++) decode(early, codes, stage, 0, quarter);
        _Pragma("unroll 1") for (u32 step = 0; step * STEP < operands.x.columns; step++) {
            const u32 next = stage == LAST ? 0 : stage + STAGE;
            multiply(early, stage, 0, late, stage);
            store_scale(scale, next);
            copies_wait<STAGES - 3>();
            __syncthreads();
            fetch(step + STAGES - 1, previous);
            scale = fetch_scale(step + 2);
            multiply(late, stage, 1, early, next);
            previous = stage, stage = next;
        }
        store();
        copies_wait<0>();
    }
};

// An expert's last tile is seldom full, and takes the smallest number of quarters that holds it.
template <bool BACKWARD>
INLINE void product(const Operands &operands, const Matrix *matrices, const u32 *starts, u32 experts) {
    const u32 across = (operands.columns + COLUMNS - 1) / COLUMNS, first_column = blockIdx.x % across * COLUMNS;
    const Tile tile = find_tile(starts, experts, blockIdx.x / across);
    if (tile.count == 0) return;
    const Matrix matrix = matrices[tile.expert];
    if constexpr (ROWS >= 64) {
        if (tile.count <= ROWS / 4) return Product<BACKWARD, ROWS / 32>{operands, matrix, tile, first_column}.run();
        if (tile.count <= ROWS / 2) return Product<BACKWARD, ROWS / 16>{operands, matrix, tile, first_column}.run();
        if (tile.count <= 3 * ROWS / 4)
            return Product<BACKWARD, 3 * ROWS / 32>{operands, matrix, tile, first_column}.run();
    }
    Product<BACKWARD, ROWS / 8>{operands, matrix, tile, first_column}.run();
}

#define ENTRY(name, BACKWARD) \
    extern "C" __global__ void __launch_bounds__(THREADS) \
        name(const Matrix *matrices, const u32 *starts, u32 experts, const half *x, const u32 *indices, u32 depth, \
             half *output, u32 columns, const half *reduced, const float *factors, u64 offset, u32 factor_stride, \
             u32 rank) { \
        product<BACKWARD>({{x, indices, depth}, output, columns, reduced, factors + offset, factor_stride, rank}, \
                          matrices, starts, experts); \
    }

ENTRY(experts_forward, false)
ENTRY(experts_backward, true)
