// What all of the delta layer's kernels share. `KEYS` and `VALUES` count its heads.

#define SIZE 128
#define CHUNK 64
#define GROUP (VALUES / KEYS)
#define PROBE_WIDTH (2 * KEYS * SIZE)
#define VALUE_WIDTH (VALUES * SIZE)
// The input's columns: those that are convolved, and where the later sections start.
#define CHANNELS (PROBE_WIDTH + VALUE_WIDTH)
#define STRENGTHS (CHANNELS + VALUE_WIDTH)
#define STEPS (STRENGTHS + VALUES)
#define WIDTH (STEPS + VALUES)

// A multiprocessor's shared memory in whole hundreds of KiB, which bounds the blocks that it can hold.
#define SHARED_HUNDREDS (__CUDA_ARCH__ == 900 || __CUDA_ARCH__ / 100 == 10 ? 2 : 1)

#define LANE (threadIdx.x % 32)
#define WARP (threadIdx.x / 32)

INLINE float sigmoid(float x) {
    float open;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(open) : "f"(1.0f + exp2_fast(-LOG2_E * x)));
    return open;
}

// The sum over the lanes whose numbers differ only in the bits from `FIRST` to `LAST`.
template <int FIRST = 1, int LAST = 16> INLINE float sum_across(float value) {
    UNROLL for (int bit = FIRST; bit <= LAST; bit *= 2) value += __shfl_xor_sync(ALL_LANES, value, bit);
    return value;
}

// The sum over the lanes before this one.
INLINE float sum_before(float value) {
    UNROLL for (int step = 1; step < 32; step *= 2) {
        float earlier = __shfl_up_sync(ALL_LANES, value, step);
        if (LANE >= step) value += earlier;
    }
    value = __shfl_up_sync(ALL_LANES, value, 1);
    return LANE ? value : 0.0f;
}

// What the gradients inside a head were multiplied by, to stay within f16's range.
INLINE float gradient_scale(const float *scales, u32 head) { return BF16 ? 1.0f : scales[head]; }
