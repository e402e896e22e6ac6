// A router's choices, the rows sorted by expert, and their gradients. An entry is one choice of one token.
//
// Constants: EXPERTS, the ACTIVE ones of a token, whether their weights are RENORMALISED, and the TOKENS of a block.

constexpr u32 THREADS = 512, PER_LANE = (EXPERTS + 31) / 32;

INLINE float sum_of_lanes(float value) {
    UNROLL for (u32 distance = 16; distance > 0; distance /= 2) value += __shfl_xor_sync(ALL_LANES, value, distance);
    return value;
}

// The softmax and its largest values, a warp for each token. `counts` gets each block's entries for each expert.
extern "C" __global__ void __launch_bounds__(THREADS)
    route_choose(const half *logits, u32 stride, u32 tokens, float *probabilities, u32 *chosen, float *weights,
                 u32 *counts) {
    u32 *entries = (u32 *)shared;
    const u32 lane = threadIdx.x % 32, first = blockIdx.x * TOKENS, count = min(TOKENS, tokens - first);
    for (u32 own = threadIdx.x / 32; own < count; own += THREADS / 32) {
        const u64 token = first + own;
        float values[PER_LANE], largest = __uint_as_float(0xff800000), total = 0;
        UNROLL for (u32 i = 0; i < PER_LANE; i++) {
            values[i] = widen(logits[token * stride + min(32 * i + lane, EXPERTS - 1u)]);
            largest = fmaxf(largest, values[i]);
        }
        UNROLL for (u32 distance = 16; distance > 0; distance /= 2)
            largest = fmaxf(largest, __shfl_xor_sync(ALL_LANES, largest, distance));
        UNROLL for (u32 i = 0; i < PER_LANE; i++)
            total += values[i] = 32 * i + lane < EXPERTS ? expf(values[i] - largest) : 0;
        total = sum_of_lanes(total);

        // Probabilities order as their bits do, so even NaNs choose different experts. The lower of two equals wins.
        u64 keys[PER_LANE];
        UNROLL for (u32 i = 0; i < PER_LANE; i++) {
            const u32 expert = 32 * i + lane;
            const float probability = values[i] / total;
            if (expert < EXPERTS) probabilities[token * EXPERTS + expert] = probability;
            keys[i] = expert < EXPERTS ? (u64)__float_as_uint(probability) << 32 | ~expert : 0;
        }
        float share = 0;
        _Pragma("unroll 1") for (u32 choice = 0; choice < ACTIVE; choice++) {
            u64 best = 0;
            UNROLL for (u32 i = 0; i < PER_LANE; i++) best = max(best, keys[i]);
            UNROLL for (u32 distance = 16; distance > 0; distance /= 2)
                best = max(best, __shfl_xor_sync(ALL_LANES, best, distance));
            UNROLL for (u32 i = 0; i < PER_LANE; i++) keys[i] = keys[i] == best ? 0 : keys[i];
            share += __uint_as_float(best >> 32);
            if (lane == choice % 32) {
                entries[own * ACTIVE + choice] = chosen[token * ACTIVE + choice] = ~(u32)best;
                weights[token * ACTIVE + choice] = __uint_as_float(best >> 32);
            }
        }
        if (RENORMALISED)
            for (u32 choice = lane; choice < ACTIVE; choice += 32) weights[token * ACTIVE + choice] /= share;
    }
    __syncthreads();
    for (u32 expert = threadIdx.x; expert < EXPERTS; expert += THREADS) {
        u32 found = 0;
        for (u32 entry = 0; entry < count * ACTIVE; entry++) found += entries[entry] == expert;
        counts[blockIdx.x * EXPERTS + expert] = found;
    }
}

// A counting sort that keeps the tokens' order: each entry's row, each row's token, and each expert's first row.
extern "C" __global__ void __launch_bounds__(THREADS)
    route_sort(const u32 *chosen, const u32 *counts, u32 tokens, u32 *rows, u32 *row_tokens, u32 *starts) {
    u32 *entries = (u32 *)shared, *totals = entries + TOKENS * ACTIVE, *firsts = totals + EXPERTS;
    const u32 first = blockIdx.x * TOKENS * ACTIVE, count = min(TOKENS * ACTIVE, tokens * ACTIVE - first);
    for (u32 entry = threadIdx.x; entry < count; entry += THREADS) entries[entry] = chosen[first + entry];
    for (u32 expert = threadIdx.x; expert < EXPERTS; expert += THREADS) {
        u32 total = 0, before = 0;
        _Pragma("unroll 16") for (u32 block = 0; block < gridDim.x; block++) {
            const u32 found = counts[block * EXPERTS + expert];
            total += found, before += block < blockIdx.x ? found : 0;
        }
        totals[expert] = total, firsts[expert] = before;
    }
    __syncthreads();
    for (u32 expert = threadIdx.x; expert < EXPERTS; expert += THREADS) {
        u32 start = 0;
        for (u32 other = 0; other < expert; other++) start += totals[other];
        firsts[expert] += start;
        if (blockIdx.x == 0) starts[expert] = start;
    }
    if (blockIdx.x == 0 && threadIdx.x == 0) starts[EXPERTS] = tokens * ACTIVE;
    __syncthreads();
    for (u32 entry = threadIdx.x; entry < count; entry += THREADS) {
        const u32 expert = entries[entry];
        u32 row = firsts[expert];
        for (u32 other = 0; other < entry; other++) row += entries[other] == expert;
        rows[first + entry] = row, row_tokens[row] = (first + entry) / ACTIVE;
    }
}

// Adds to `sums`, which has each expert's load and then each one's probability. A block takes one expert.
extern "C" __global__ void __launch_bounds__(THREADS)
    route_balance(const float *probabilities, const u32 *row_tokens, const u32 *starts, u32 tokens,
                  const float *repeats, u32 first_token, float *sums) {
    const u32 expert = blockIdx.x, thread = threadIdx.x;
    float load = 0, probability = 0;
    for (u32 row = starts[expert] + thread; row < starts[expert + 1]; row += THREADS)
        load += repeats[first_token + row_tokens[row]];
    for (u32 token = thread; token < tokens; token += THREADS)
        probability += repeats[first_token + token] * probabilities[(u64)token * EXPERTS + expert];
    float2 *partial = (float2 *)shared;
    load = sum_of_lanes(load), probability = sum_of_lanes(probability);
    if (thread % 32 == 0) partial[thread / 32] = make_float2(load, probability);
    __syncthreads();
    if (thread > 0) return;
    for (u32 warp = 1; warp < THREADS / 32; warp++) load += partial[warp].x, probability += partial[warp].y;
    sums[expert] += load, sums[EXPERTS + expert] += probability;
}

// The logits' gradient, a warp for each token. That of the balance loss for a probability is `scale·repeats·load`.
extern "C" __global__ void __launch_bounds__(THREADS)
    route_backward(const float *probabilities, const u32 *chosen, const float *weights, const float *d_weights,
                   u32 stride, u32 tokens, const float *loads, const float *repeats, u32 first_token, float scale,
                   half *d_logits) {
    const u32 lane = threadIdx.x % 32;
    const u64 token = blockIdx.x * (THREADS / 32) + threadIdx.x / 32;
    if (token >= tokens) return;
    probabilities += token * EXPERTS, chosen += token * ACTIVE, weights += token * ACTIVE, d_weights += token * stride;
    float share = 1, mean = 0;
    if (RENORMALISED) {
        share = 0;
        for (u32 choice = 0; choice < ACTIVE; choice++)
            share += probabilities[chosen[choice]], mean += weights[choice] * d_weights[choice];
    }
    float values[PER_LANE], d_values[PER_LANE], along = 0;
    UNROLL for (u32 i = 0; i < PER_LANE; i++) {
        const u32 expert = 32 * i + lane;
        values[i] = expert < EXPERTS ? probabilities[expert] : 0;
        d_values[i] = loads && expert < EXPERTS ? loads[expert] * (scale * repeats[first_token + token]) : 0;
    }
    for (u32 choice = 0; choice < ACTIVE; choice++) {
        const float d_value = (d_weights[choice] - mean) / share;
        UNROLL for (u32 i = 0; i < PER_LANE; i++) d_values[i] += chosen[choice] == 32 * i + lane ? d_value : 0;
    }
    UNROLL for (u32 i = 0; i < PER_LANE; i++) along += values[i] * d_values[i];
    along = sum_of_lanes(along);
    UNROLL for (u32 i = 0; i < PER_LANE; i++)
        if (32 * i + lane < EXPERTS)
            d_logits[token * EXPERTS + 32 * i + lane] = (half)pack(values[i] * (d_values[i] - along), 0);
}
