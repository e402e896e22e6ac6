// From a row of logits to a token: a block for each draw, which follows the host's `Sampler`.
//
// Nothing is sorted. A token's `key` is its logit's distance below the largest, whose bits are in the order of
// likelihood, and a filter's limit is found by narrowing a range of keys. Weights are whole numbers, so no sum depends
// on its order.

constexpr u32 THREADS = 1024, WARPS = THREADS / 32, WAYS = 8, NO_TOKEN = 0xffffffffu, LAST_KEY = 0x7fffffffu;
constexpr float UNIT = 1099511627776.0f;  // 2^40, the likeliest token's weight

struct Draw {
    u32 row;
    float temperature;
    u32 top_k;
    float top_p, min_p;
    u32 uniform_low, uniform_high;
};

struct Drawn {
    u32 token;
    float log_prob;
};

// Every thread gets `values` joined over the block.
template <int COUNT, typename T, typename Join> INLINE void over_block(T (&values)[COUNT], Join join) {
    T *each = (T *)shared;
    auto over_warp = [&](T value) {
        UNROLL for (int step = 16; step > 0; step /= 2) value = join(value, __shfl_xor_sync(ALL_LANES, value, step));
        return value;
    };
    __syncthreads();
    UNROLL for (int index = 0; index < COUNT; index++) {
        const T value = over_warp(values[index]);
        if (threadIdx.x % 32 == 0) each[index * WARPS + threadIdx.x / 32] = value;
    }
    __syncthreads();
    UNROLL for (int index = 0; index < COUNT; index++)
        values[index] = over_warp(each[index * WARPS + threadIdx.x % 32]);
}

INLINE u64 plus(u64 a, u64 b) { return a + b; }

struct Row {
    const float *logits;
    u32 count;
    float largest, sharpness;

    INLINE u32 key(u32 token) const { return __float_as_uint(largest - logits[token]) & LAST_KEY; }
    INLINE float share(u32 key) const { return exp2_fast(-__uint_as_float(key) * sharpness); }
    INLINE u64 weight(u32 key) const { return __float2ull_rz(share(key) * UNIT); }

    // The sum of `measure` over all tokens' keys.
    template <typename Measure> INLINE u64 total(Measure measure) const {
        u64 sum[1] = {0};
        _Pragma("unroll 8") for (u32 token = threadIdx.x; token < count; token += THREADS)
            sum[0] += measure(key(token));
        over_block(sum, plus);
        return sum[0];
    }

    // The key at which `measure`, added up from the likeliest token, passes `target`. That is lowered by all that
    // comes before the key.
    template <typename Measure> INLINE u32 key_at(u64 &target, Measure measure) const {
        u32 low = 0;
        _Pragma("unroll 1") for (int shift = 30; shift >= 0; shift -= 3) {
            u64 parts[WAYS - 1] = {};
            _Pragma("unroll 4") for (u32 token = threadIdx.x; token < count; token += THREADS) {
                const u32 own = key(token), part = (own - low) >> shift;
                if (own < low || part >= WAYS - 1) continue;
                const u64 amount = measure(own);
                UNROLL for (u32 way = 0; way < WAYS - 1; way++) parts[way] += part == way ? amount : 0;
            }
            over_block(parts, plus);
            bool is_found = false;
            UNROLL for (u32 way = 0; way < WAYS - 1; way++) {
                is_found |= target < parts[way];
                if (!is_found) target -= parts[way], low += 1u << shift;
            }
        }
        return low;
    }

    // The token at which `measure`, added up in the vocabulary's order, passes `target`.
    template <typename Measure> INLINE u32 token_at(u64 target, Measure measure) const {
        const u32 lane = threadIdx.x % 32, warp = threadIdx.x / 32;
        u64 *each = (u64 *)shared;
        // Each round leaves one warp's share of the range.
        for (u32 first = 0, length = count;;) {
            const u32 part = (length + WARPS - 1) / WARPS, end = first + min(length, (warp + 1) * part);
            u64 sum = 0;
            _Pragma("unroll 8") for (u32 token = first + warp * part + lane; token < end; token += 32)
                sum += measure(key(token));
            UNROLL for (int step = 16; step > 0; step /= 2) sum += __shfl_xor_sync(ALL_LANES, sum, step);
            __syncthreads();
            if (lane == 0) each[warp] = sum;
            __syncthreads();
            u32 skipped = 0;
            while (skipped + 1 < WARPS && target >= each[skipped]) target -= each[skipped++];
            skipped = min(skipped * part, length - 1);
            first += skipped, length = min(part, length - skipped);
            if (length == 1) return first;
        }
    }
};

extern "C" __global__ void __launch_bounds__(THREADS)
    draw(const float *__restrict__ logits, const Draw *__restrict__ draws, Drawn *__restrict__ drawn, u32 vocabulary) {
    const Draw draw = draws[blockIdx.x];
    const float infinity = __uint_as_float(0x7f800000u);
    Row row = {logits + (u64)draw.row * vocabulary, vocabulary, 0,
               LOG2_E / (draw.temperature > 0 ? draw.temperature : 1)};
    float largest[1] = {-infinity};
    _Pragma("unroll 8") for (u32 token = threadIdx.x; token < vocabulary; token += THREADS)
        largest[0] = fmaxf(largest[0], fabsf(row.logits[token]) < infinity ? row.logits[token] : infinity);
    over_block(largest, [](float a, float b) { return fmaxf(a, b); });
    if (largest[0] == infinity) {
        if (threadIdx.x == 0) drawn[blockIdx.x] = {NO_TOKEN, 0};
        return;
    }
    row.largest = largest[0];

    auto weight = [&](u32 key) { return row.weight(key); };
    const u64 whole = row.total(weight), uniform = (u64)draw.uniform_high << 32 | draw.uniform_low;
    u32 last_key = LAST_KEY, key = 0;
    u64 kept = whole, target = 0;
    if (draw.temperature > 0 && draw.top_k > 0 && draw.top_k < vocabulary) {
        u64 before = draw.top_k - 1;
        last_key = row.key_at(before, [](u32) { return 1ull; });
        kept = row.total([&](u32 key) { return key <= last_key ? row.weight(key) : 0; });
    }
    auto filtered = [&](u32 key) { return key <= last_key && row.share(key) >= draw.min_p ? row.weight(key) : 0; };
    const bool is_ranked = draw.temperature == 0 || draw.top_p < 1;
    if (draw.temperature > 0) {
        if (is_ranked) {
            // The nucleus ends with the token that holds the last unit that it needs.
            const u64 last_unit = max(__double2ull_ru((double)kept * draw.top_p), 1ull) - 1;
            u64 within = last_unit;
            const u64 each = row.weight(row.key_at(within, weight));
            kept = last_unit - within % each + each;
        }
        if (draw.min_p > 0) kept = min(kept, row.total(filtered));
        target = __umul64hi(kept, uniform);
        if (is_ranked) key = row.key_at(target, weight);
    }
    const u64 each = row.weight(key);
    const u32 token = row.token_at(target, [&](u32 own) { return !is_ranked ? filtered(own) : own == key ? each : 0; });
    if (threadIdx.x == 0)
        drawn[blockIdx.x] = {token, (-__uint_as_float(row.key(token)) * row.sharpness - log2f(whole / UNIT)) / LOG2_E};
}
