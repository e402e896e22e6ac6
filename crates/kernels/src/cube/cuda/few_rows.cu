// A projection of a few rows, straight from NF4. Weights are expanded only in registers, and rounded as the large
// products round them.
//
// Constants: PARTS (of the projection), TOKENS (at least the rows, in eights) and STRIPS (of 16 outputs in a block).

constexpr int WARPS = 8, THREADS = 32 * WARPS, SQUARES = TOKENS / 8;
// The weights that share a scale, and how many such steps a warp keeps in flight.
constexpr int STEP = 64, AHEAD = 4 / STRIPS;
// `floats` holds NF4's levels, the levels of nested scales, and then the scales.
constexpr int NESTED_LEVELS_AT = 16, SCALES_AT = NESTED_LEVELS_AT + 256, NESTED_BLOCK = 256;

struct Part {
    const uint2 *codes;
    const unsigned char *scale_codes;  // null unless the scales are nested
    const float *floats;
    const float *bias;  // or null
    float scale_offset;
    u32 first_block, first_column, outputs;
    // The adapter: where its A lies in the flat buffer, with Bᵀ after it, and its columns of `reduced`.
    u32 offset, first_rank, rank;
    float scale;
};

struct Parts {
    Part each[PARTS];
};

// `reduced = scale·x·Aᵀ`: a block for each of its columns and eight of its rows.
extern "C" __global__ void __launch_bounds__(THREADS)
    few_rows_down(const u32 *__restrict__ x, const float *__restrict__ factors, const __grid_constant__ Parts parts,
                  half *__restrict__ reduced, u32 tokens, u32 inputs) {
    u32 index = 0;
    UNROLL for (u32 other = 1; other < PARTS; other++) index += blockIdx.x >= parts.each[other].first_rank;
    const Part &part = parts.each[index];
    const float *a = factors + part.offset + (blockIdx.x - part.first_rank) * inputs;
    const u32 first = 8 * blockIdx.y;
    float sums[8] = {}, *each = (float *)shared;
    _Pragma("unroll 4") for (u32 pair = threadIdx.x; pair < inputs / 2; pair += THREADS) {
        const u32 weights = pack(a[2 * pair], a[2 * pair + 1]);
        UNROLL for (u32 token = 0; token < 8; token++) {
            const u32 values = x[min(first + token, tokens - 1) * (inputs / 2) + pair];
            sums[token] += first_of(values) * first_of(weights) + second_of(values) * second_of(weights);
        }
    }
    UNROLL for (u32 token = 0; token < 8; token++) {
        UNROLL for (int step = 16; step > 0; step /= 2) sums[token] += __shfl_xor_sync(ALL_LANES, sums[token], step);
        if (threadIdx.x % 32 == 0) each[token * WARPS + threadIdx.x / 32] = sums[token];
    }
    __syncthreads();
    if (threadIdx.x >= min(8, tokens - first)) return;
    float sum = 0;
    UNROLL for (u32 warp = 0; warp < WARPS; warp++) sum += each[threadIdx.x * WARPS + warp];
    reduced[(first + threadIdx.x) * gridDim.x + blockIdx.x] = (half)pack(sum * part.scale, 0);
}

// A lane's 16 weights of one row and step.
struct Packed {
    uint2 codes;
    float scale;
    u32 scale_code;
};

// `output = x·Wᵀ + reduced·Bᵀ + bias`. The outputs are the tensor cores' rows and the tokens their columns, and the
// warps share out the sum.
extern "C" __global__ void __launch_bounds__(THREADS, TOKENS == 8 ? 3 : 1)
    few_rows(const uint4 *__restrict__ x, const half *__restrict__ reduced, const float *__restrict__ factors,
             const __grid_constant__ Parts parts, half *__restrict__ output, u32 tokens, u32 inputs, u32 ranks,
             u32 outputs) {
    u32 index = 0;
    UNROLL for (u32 other = 1; other < PARTS; other++) index += blockIdx.x >= parts.each[other].first_block;
    const Part &part = parts.each[index];
    const u32 warp = threadIdx.x / 32, across = threadIdx.x % 4, down = threadIdx.x % 32 / 4;
    const u32 first_row = (blockIdx.x - part.first_block) * (16 * STRIPS), steps = inputs / STEP;
    // Rows and tokens past the end repeat the last, and are not written.
    auto row_at = [&](int eighth) { return min(first_row + 8 * eighth + down, part.outputs - 1); };
    auto token_at = [&](int square) { return min(8 * square + down, tokens - 1); };
    auto fetch = [&](Packed(&packed)[2 *STRIPS], u32 step) {
        if (step >= steps) return;
        UNROLL for (int eighth = 0; eighth < 2 * STRIPS; eighth++) {
            const u32 block = row_at(eighth) * steps + step;
            packed[eighth].codes = __ldg(part.codes + 4 * block + across);
            packed[eighth].scale = __ldg(part.floats + SCALES_AT + (part.scale_codes ? block / NESTED_BLOCK : block));
            packed[eighth].scale_code = part.scale_codes ? __ldg(part.scale_codes + block) : 0;
        }
    };
    Packed packed[AHEAD][2 * STRIPS];
    UNROLL for (int ahead = 0; ahead < AHEAD; ahead++) fetch(packed[ahead], warp + ahead * WARPS);
    float *levels = (float *)shared, *each = levels + SCALES_AT;
    for (u32 place = threadIdx.x; place < SCALES_AT; place += THREADS) levels[place] = part.floats[place];

    float sums[STRIPS][SQUARES][4] = {};
    for (u32 first_rank = 16 * (WARPS - 1 - warp); first_rank < part.rank; first_rank += 16 * WARPS) {
        const float *b = factors + part.offset + part.rank * inputs;
        const u32 rank = first_rank + 4 * across;
        auto factor = [&](int eighth, u32 at) { return at < part.rank ? b[at * part.outputs + row_at(eighth)] : 0; };
        auto input = [&](int square, u32 at) {
            return at < part.rank ? reduced[token_at(square) * ranks + part.first_rank + at] : 0u;
        };
        u32 a[STRIPS][4];
        UNROLL for (int place = 0; place < 4 * STRIPS; place++) {
            const int eighth = place / 4 * 2 + place % 2, at = place & 2;
            a[place / 4][place % 4] = pack(factor(eighth, rank + at), factor(eighth, rank + at + 1));
        }
        UNROLL for (int square = 0; square < SQUARES; square++) {
            const u32 b0 = input(square, rank) | input(square, rank + 1) << 16,
                      b1 = input(square, rank + 2) | input(square, rank + 3) << 16;
            UNROLL for (int strip = 0; strip < STRIPS; strip++) mma(sums[strip][square], a[strip], b0, b1);
        }
    }
    __syncthreads();

    // A product does not mind the order of its terms, so each lane takes 16 neighbouring ones from both sides.
    for (u32 first_step = warp; first_step < steps; first_step += AHEAD * WARPS) {
        UNROLL for (int ahead = 0; ahead < AHEAD; ahead++) {
            const u32 step = first_step + ahead * WARPS;
            if (step >= steps) break;
            UNROLL for (int word = 0; word < 2; word++) {
                u32 a[STRIPS][2][4];
                UNROLL for (int eighth = 0; eighth < 2 * STRIPS; eighth++) {
                    const Packed &own = packed[ahead][eighth];
                    const float scale = part.scale_codes
                                            ? levels[NESTED_LEVELS_AT + own.scale_code] * own.scale + part.scale_offset
                                            : own.scale;
                    // Each byte becomes the place of a level: its high nibble's, which comes first, or its low one's.
                    const u32 codes = word ? own.codes.y : own.codes.x, high = codes >> 2 & 0x3c3c3c3c,
                              low = codes << 2 & 0x3c3c3c3c;
                    auto level = [&](u32 places, int byte) {
                        return *(const float *)(shared + __byte_perm(places, 0, 0x4440 + byte));
                    };
                    UNROLL for (int byte = 0; byte < 4; byte++)
                        a[eighth / 2][byte / 2][byte % 2 * 2 + eighth % 2] =
                            pack(level(high, byte) * scale, level(low, byte) * scale);
                }
                UNROLL for (int square = 0; square < SQUARES; square++) {
                    const uint4 values = x[token_at(square) * (inputs / 8) + 8 * step + 2 * across + word];
                    UNROLL for (int strip = 0; strip < STRIPS; strip++) {
                        mma(sums[strip][square], a[strip][0], values.x, values.y);
                        mma(sums[strip][square], a[strip][1], values.z, values.w);
                    }
                }
            }
            fetch(packed[ahead], step + AHEAD * WARPS);
        }
    }

    // `each` is `[warps, tokens, 16]`, with rows of 20 so that a warp's stores fall in different banks.
    UNROLL for (int strip = 0; strip < STRIPS; strip++) {
        if (strip > 0) __syncthreads();
        UNROLL for (int place = 0; place < 4 * SQUARES; place++)
            each[(warp * TOKENS + place / 4 * 8 + 2 * across + place % 2) * 20 + (place & 2) * 4 + down] =
                sums[strip][place / 4][place % 4];
        __syncthreads();
        const u32 row = first_row + 16 * strip + threadIdx.x % 16;
        for (u32 token = threadIdx.x / 16; token < tokens && row < part.outputs; token += THREADS / 16) {
            float sum = part.bias ? part.bias[row] : 0;
            UNROLL for (u32 other = 0; other < WARPS; other++)
                sum += each[(other * TOKENS + token) * 20 + threadIdx.x % 16];
            output[token * outputs + part.first_column + row] = (half)pack(sum, 0);
        }
    }
}
