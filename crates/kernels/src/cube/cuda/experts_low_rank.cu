// The narrow products of the experts' adapters. A factor is `A` or `Bᵀ`: f32 `[rank, columns]`, one for each expert
// every `factor_stride` values. A block takes `RANKS` of its rows, 16 or 32.
//
// Constants: RANKS, ROWS of a tile of `experts_reduce`, its WARPS, and ALIGNED.

// `reduced = scale·x·factorᵀ`. The warps share out the columns, so that even one row keeps a block busy.
extern "C" __global__ void __launch_bounds__(32 * WARPS)
    experts_reduce(const u32 *starts, u32 experts, const half *values, const u32 *indices, u32 columns,
                   const float *factors, u64 offset, u32 factor_stride, u32 rank, float scale, half *reduced) {
    constexpr u32 GROUPS = ROWS / 8, PITCH = RANKS + 4;
    const Tile tile = find_tile(starts, experts, blockIdx.x);
    if (tile.count == 0) return;
    const u32 warp = threadIdx.x / 32, g = threadIdx.x % 32 / 4, q = threadIdx.x % 4, first_rank = blockIdx.y * RANKS;
    const float *factor = factors + offset + (u64)tile.expert * factor_stride;
    const Input x = {values, indices, columns};
    const half *rows[GROUPS];
    UNROLL for (u32 group = 0; group < GROUPS; group++)
        rows[group] = x.row(tile.first + min(8 * group + g, tile.count - 1));

    float sums[RANKS / 16][GROUPS][4] = {};
    for (u32 first = 32 * warp; first < columns; first += 32 * WARPS) {
        // A lane takes eight neighbouring columns of both operands.
        const u32 column = first + 8 * q;
        uint4 inputs[GROUPS];
        UNROLL for (u32 group = 0; group < GROUPS; group++)
            inputs[group] = column < columns ? *(const uint4 *)(rows[group] + column) : make_uint4(0, 0, 0, 0);
        u32 left[RANKS / 16][2][4];
        UNROLL for (u32 i = 0; i < RANKS / 8; i++)
            UNROLL for (u32 part = 0; part < 2; part++) {
                const u32 row = first_rank + 8 * i + g;
                const float4 four =
                    load_factors(factor + row * columns + column + 4 * part, row < rank && column < columns);
                left[i / 2][part][i % 2] = pack(four.x, four.y), left[i / 2][part][2 + i % 2] = pack(four.z, four.w);
            }
        UNROLL for (u32 i = 0; i < RANKS / 16; i++)
            UNROLL for (u32 group = 0; group < GROUPS; group++) {
                mma(sums[i][group], left[i][0], inputs[group].x, inputs[group].y);
                mma(sums[i][group], left[i][1], inputs[group].z, inputs[group].w);
            }
    }

    float (*partial)[ROWS][PITCH] = (float (*)[ROWS][PITCH])shared;
    UNROLL for (u32 i = 0; i < RANKS / 16; i++)
        UNROLL for (u32 group = 0; group < GROUPS; group++)
            UNROLL for (u32 j = 0; j < 4; j++)
                partial[warp][8 * group + 2 * q + j % 2][16 * i + j / 2 * 8 + g] = sums[i][group][j];
    __syncthreads();
    for (u32 pair = threadIdx.x; pair < tile.count * RANKS / 2; pair += 32 * WARPS) {
        const u32 row = 2 * pair / RANKS, own = 2 * pair % RANKS;
        float first = 0, second = 0;
        UNROLL for (u32 other = 0; other < WARPS; other++)
            first += partial[other][row][own], second += partial[other][row][own + 1];
        *(u32 *)(reduced + (u64)(tile.first + row) * padded(rank) + first_rank + own) =
            pack(first * scale, second * scale);
    }
}

// Adds `narrowᵀ·wide`, over one expert's rows, to 128 columns of a factor's gradient. One block takes all those rows
// in order, so the sum repeats.
INLINE void add_gradient(const Input &wide, u32 first_column, const half *narrow, u32 rank, u32 first_row, u32 end,
                         float *gradient) {
    constexpr u32 STEP = 32, STAGES = 4, WIDE_PITCH = 2 * 128 + 16, NARROW_PITCH = 2 * RANKS + 16;
    constexpr u32 NARROW_AT = STEP * WIDE_PITCH, STAGE = NARROW_AT + STEP * NARROW_PITCH;
    const u32 thread = threadIdx.x, warp = thread / 32, lane = thread % 32, first_rank = blockIdx.z * RANKS;
    const u32 columns = wide.columns;
    const auto stage_of = [&](u32 step) { return shared_address(shared) + step % STAGES * STAGE; };
    const auto fetch = [&](u32 step) {
        const u32 stage = stage_of(step), first = first_row + step * STEP, column = first_column + thread % 16 * 8;
        const half *rows[STEP / 8];
        UNROLL for (u32 i = 0; i < STEP / 8; i++) rows[i] = wide.row(min(first + 8 * i + thread / 16, end - 1));
        UNROLL for (u32 i = 0; i < STEP / 8; i++) {
            const u32 row = 8 * i + thread / 16;
            copy_async(stage + row * WIDE_PITCH + thread % 16 * 16, rows[i] + min(column, columns - 8),
                       first + row < end);
        }
        const u32 row = thread / (RANKS / 8), chunk = thread % (RANKS / 8);
        const half *source = narrow + (u64)min(first + row, end - 1) * padded(rank) + first_rank + 8 * chunk;
        if (row < STEP) copy_async(stage + NARROW_AT + row * NARROW_PITCH + 16 * chunk, source, first + row < end);
        copies_commit();
    };

    float sums[RANKS / 16][4][4] = {};
    UNROLL for (u32 step = 0; step < STAGES - 1; step++) fetch(step);
    for (u32 step = 0; first_row + step * STEP < end; step++) {
        copies_wait<STAGES - 2>();
        __syncthreads();
        fetch(step + STAGES - 1);
        UNROLL for (u32 first = 0; first < STEP; first += 16) {
            const u32 stage = stage_of(step);
            u32 left[RANKS / 16][4], right[4];
            UNROLL for (u32 i = 0; i < RANKS / 16; i++)
                load_squares_transposed(left[i], stage + NARROW_AT + (first + lane / 16 * 8 + lane % 8) * NARROW_PITCH +
                                                     32 * i + lane / 8 % 2 * 16);
            UNROLL for (u32 group = 0; group < 4; group += 2) {
                load_squares_transposed(right, stage + (first + lane % 16) * WIDE_PITCH + 64 * warp +
                                                   16 * (group + lane / 16));
                UNROLL for (u32 i = 0; i < RANKS / 16; i++) {
                    mma(sums[i][group], left[i], right[0], right[1]);
                    mma(sums[i][group + 1], left[i], right[2], right[3]);
                }
            }
        }
    }
    copies_wait<0>();

    // All are read before any is written, so that the reads overlap.
    UNROLL for (u32 writes = 0; writes < 2; writes++)
        UNROLL for (u32 i = 0; i < RANKS / 16; i++)
            UNROLL for (u32 group = 0; group < 4; group++)
                UNROLL for (u32 j = 0; j < 4; j++) {
                    const u32 row = first_rank + 16 * i + j / 2 * 8 + lane / 4;
                    const u32 column = first_column + 32 * warp + 8 * group + lane % 4 * 2 + j % 2;
                    if (row >= rank || column >= columns) continue;
                    if (writes)
                        gradient[row * columns + column] = sums[i][group][j];
                    else
                        sums[i][group][j] += gradient[row * columns + column];
                }
}

// Adds both factors' gradients: the first blocks along x take `A`'s, and the others `Bᵀ`'s. y is the expert.
extern "C" __global__ void __launch_bounds__(128)
    experts_gradients(const u32 *starts, const half *x, const u32 *indices, u32 inputs, const half *d_reduced,
                      const half *d_output, u32 outputs, const half *reduced, float *gradients, u64 offset,
                      u32 factor_stride, u32 rank) {
    const u32 first_row = starts[blockIdx.y], end = starts[blockIdx.y + 1], a_blocks = (inputs + 127) / 128;
    if (first_row == end) return;
    const bool is_a = blockIdx.x < a_blocks;
    const Input wide = {is_a ? x : d_output, is_a ? indices : nullptr, is_a ? inputs : outputs};
    float *gradient = gradients + offset + (u64)blockIdx.y * factor_stride + (is_a ? 0 : rank * inputs);
    add_gradient(wide, 128 * (is_a ? blockIdx.x : blockIdx.x - a_blocks), is_a ? d_reduced : reduced, rank, first_row,
                 end, gradient);
}
