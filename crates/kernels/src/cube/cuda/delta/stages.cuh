// What the kernels before and after the delta rule share. A warp takes one head of a few tokens, and a lane four
// of its columns.

#define STAGE_THREADS 128
#define TAPS 4
#define HEADS (CHANNELS / SIZE)
#define LENGTH_EPSILON 1e-6f
#define FOUR(index) UNROLL for (int index = 0; index < 4; index++)

struct Four {
    float values[4];
    INLINE float &operator[](int index) { return values[index]; }
};

INLINE uint2 load(const half *source) { return *(const uint2 *)source; }
INLINE Four widened(uint2 words) {
    return {first_of(words.x), second_of(words.x), first_of(words.y), second_of(words.y)};
}
INLINE void store(half *target, Four four) { *(uint2 *)target = {pack(four[0], four[1]), pack(four[2], four[3])}; }

INLINE Four load(const float *source) {
    float4 four = *(const float4 *)source;
    return {four.x, four.y, four.z, four.w};
}

INLINE float dot(Four a, Four b) { return sum_across(a[0] * b[0] + a[1] * b[1] + a[2] * b[2] + a[3] * b[3]); }

INLINE float inverse_root(float x) {
    float inverse;
    asm("rsqrt.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(x));
    return inverse;
}

struct Silu {
    Four values, derivatives;

    INLINE Silu(Four x) {
        FOUR(index) {
            float open = sigmoid(x[index]);
            values[index] = x[index] * open;
            derivatives[index] = open + values[index] * (1.0f - open);
        }
    }
};

// Tokens that follow one another. `history` has the three before them, oldest first: 0 for nothing, then the
// rows of `x`, then those of `recent`. `readers` is where the later tokens that see these lie among the pieces.
// Each of them is a piece whose `count` is its distance from the last of these.
struct Piece {
    u32 first, count, history[TAPS - 1], readers, readers_end;
};

// A lane's columns of the convolution as it moves along a piece.
struct Window {
    Four weights[TAPS], past[TAPS - 1];

    INLINE Window(const float *convolution) { FOUR(tap) weights[tap] = load(convolution + tap * CHANNELS); }

    INLINE void start(const Piece &piece, const half *x, u32 stride, u32 tokens = ~0u, const float *recent = nullptr) {
        UNROLL for (int tap = 0; tap < TAPS - 1; tap++) {
            u32 source = piece.history[tap];
            if (source > tokens)
                past[tap] = load(recent + (u64)(source - tokens - 1) * CHANNELS);
            else
                past[tap] = widened(source ? load(x + (u64)(source - 1) * stride) : uint2{});
        }
    }

    INLINE Silu next(uint2 words) {
        Four newest = widened(words), sums;
        FOUR(index) {
            sums[index] = weights[TAPS - 1][index] * newest[index];
            UNROLL for (int tap = 0; tap < TAPS - 1; tap++) sums[index] += weights[tap][index] * past[tap][index];
        }
        past[0] = past[1], past[1] = past[2], past[2] = newest;
        return sums;
    }
};

#define STAGE_ITEM (blockIdx.x * (STAGE_THREADS / 32) + WARP)
