// The gradients of stages.cu.

#define GATE_BATCH 4

INLINE float largest_across(float value) {
    UNROLL for (int bit = 1; bit < 32; bit *= 2) value = fmaxf(value, __shfl_xor_sync(ALL_LANES, value, bit));
    return value;
}

// A warp for each value head of each `GATE_BATCH` tokens. It puts the reads' gradients in their place, and fills
// the gates' columns of `dx`. Given `peaks`, which only f16 needs, it writes nothing but its own peak there.
extern "C" __global__ void __launch_bounds__(STAGE_THREADS)
    delta_gate_backward(const half *x, u32 stride, u32 tokens, const float *norm, float epsilon, const half *d_output,
                        u32 d_stride, const float *scales, float *peaks, half *reads, half *dx) {
    u32 first = STAGE_ITEM / VALUES * GATE_BATCH, head = STAGE_ITEM % VALUES, column = head * SIZE + 4 * LANE;
    if (first >= tokens) return;
    bool measures = !BF16 && peaks;
    float scale = measures ? 1.0f : gradient_scale(scales, head), peak = 0.0f;
    Four weight = load(norm + 4 * LANE);
    uint2 words[GATE_BATCH] = {}, gates[GATE_BATCH] = {}, d_words[GATE_BATCH] = {};
    UNROLL for (int row = 0; row < GATE_BATCH; row++)
        if (first + row < tokens) {
            words[row] = load(reads + (u64)(first + row) * VALUE_WIDTH + column);
            gates[row] = load(x + (u64)(first + row) * stride + CHANNELS + column);
            d_words[row] = load(d_output + (u64)(first + row) * d_stride + column);
        }
    UNROLL for (int row = 0; row < GATE_BATCH; row++) {
        Four read = widened(words[row]), upstream = widened(d_words[row]), d_read, d_gate;
        Silu gate(widened(gates[row]));
        float inverse = inverse_root(dot(read, read) * (1.0f / SIZE) + epsilon);
        FOUR(index) {
            read[index] *= inverse;
            d_read[index] = upstream[index] * weight[index] * gate.values[index];
            d_gate[index] = upstream[index] * weight[index] * gate.derivatives[index] * read[index];
        }
        float along = dot(d_read, read) * (1.0f / SIZE);
        FOUR(index) {
            float across = d_read[index] - read[index] * along;
            // Where the reads are large, their gradients are small and it is the products of the two that matter.
            peak = fmaxf(peak, fabsf(across) * fmaxf(inverse, 1.0f));
            d_read[index] = across * inverse * scale;
        }
        if (measures || first + row >= tokens) continue;
        store(reads + (u64)(first + row) * VALUE_WIDTH + column, d_read);
        store(dx + (u64)(first + row) * WIDTH + CHANNELS + column, d_gate);
    }
    if (!measures) return;
    peak = largest_across(peak);
    if (LANE == 0) peaks[STAGE_ITEM] = peak;
}

// A warp for each value head. The norm's gradient can be a hundred times the output's, which loss scaling has
// put near f16's limit. A power of two that brings its peak to between 4 and 8 leaves room for the rule's sums.
extern "C" __global__ void __launch_bounds__(32) delta_peak(const float *peaks, u32 rows, float *scales) {
    float peak = 1e-20f;
    for (u32 row = LANE; row < rows; row += 32) peak = fmaxf(peak, peaks[row * VALUES + blockIdx.x]);
    peak = fminf(largest_across(peak), 1e20f);
    if (LANE == 0) scales[blockIdx.x] = 4.0f / __uint_as_float(__float_as_uint(peak) & 0x7f800000u);
}

#define CONVOLVE_BATCH (GROUP <= 2 ? 4 : 2)

// The gradients that reach one head of the convolution: those of the `MEMBERS` value heads that it serves.
template <int MEMBERS> struct Served {
    uint2 words[MEMBERS];

    INLINE void fetch(const half *found, u64 row) {
        UNROLL for (int member = 0; member < MEMBERS; member++)
            words[member] = load(found + row * VALUE_WIDTH + member * SIZE);
    }

    // The gradient of the convolution's sums.
    template <bool IS_PROBE> INLINE Four before(Silu active, const float (&unscales)[MEMBERS]) const {
        Four found = {};
        UNROLL for (int member = 0; member < MEMBERS; member++) FOUR(index)
        found[index] += widened(words[member])[index] * unscales[member];
        if (IS_PROBE) {
            float inverse = inverse_root(dot(active.values, active.values) + LENGTH_EPSILON);
            float along = dot(found, active.values) * inverse * inverse;
            FOUR(index) found[index] = (found[index] - along * active.values[index]) * inverse;
        }
        FOUR(index) found[index] *= active.derivatives[index];
        return found;
    }
};

// Every pointer is at the lane's columns. `head` is the first value head that is served.
template <bool IS_PROBE>
INLINE void convolve_backward(const half *x, u32 stride, Window window, const Piece *pieces, const Piece piece,
                              const half *found, const float *scales, u32 head, half *dx) {
    constexpr int MEMBERS = IS_PROBE ? GROUP : 1;
    float unscales[MEMBERS];
    UNROLL for (int member = 0; member < MEMBERS; member++)
        unscales[member] = 1.0f / gradient_scale(scales, head + member);
    // The gradients so far of the last three tokens, oldest first.
    Four pending[TAPS - 1] = {};
    window.start(piece, x, stride);
    u32 end = piece.first + piece.count;
    for (u32 first = piece.first; first < end; first += CONVOLVE_BATCH) {
        uint2 words[CONVOLVE_BATCH];
        Served<MEMBERS> served[CONVOLVE_BATCH];
        UNROLL for (int row = 0; row < CONVOLVE_BATCH; row++) {
            u64 token = min(first + row, end - 1);
            words[row] = load(x + token * stride);
            served[row].fetch(found, token);
        }
        UNROLL for (int row = 0; row < CONVOLVE_BATCH; row++) {
            Four d_sums = served[row].template before<IS_PROBE>(window.next(words[row]), unscales), done;
            if (first + row >= end) continue;
            FOUR(index) {
                done[index] = pending[0][index] + window.weights[0][index] * d_sums[index];
                pending[0][index] = pending[1][index] + window.weights[1][index] * d_sums[index];
                pending[1][index] = pending[2][index] + window.weights[2][index] * d_sums[index];
                pending[2][index] = window.weights[3][index] * d_sums[index];
            }
            if (first + row >= piece.first + TAPS - 1) store(dx + (u64)(first + row - (TAPS - 1)) * WIDTH, done);
        }
    }
    for (u32 place = piece.readers; place < piece.readers_end; place++) {
        Piece reader = pieces[place];
        Served<MEMBERS> served;
        served.fetch(found, reader.first);
        uint2 words = load(x + (u64)reader.first * stride);
        window.start(reader, x, stride);
        Four d_sums = served.template before<IS_PROBE>(window.next(words), unscales);
        UNROLL for (int row = 0; row < TAPS - 1; row++)
            UNROLL for (int tap = 0; tap <= row; tap++)
                if (reader.count == row - tap + 1)
                    FOUR(index) pending[row][index] += window.weights[tap][index] * d_sums[index];
    }
    UNROLL for (int row = 0; row < TAPS - 1; row++)
        if (piece.count + row >= TAPS - 1) store(dx + (u64)(end + row - (TAPS - 1)) * WIDTH, pending[row]);
}

// A warp for each head of queries, keys and values of each piece. The three gradients are all by value head.
extern "C" __global__ void __launch_bounds__(STAGE_THREADS)
    delta_convolve_backward(const half *x, u32 stride, const float *convolution, const Piece *pieces, u32 count,
                            const half *d_queries, const half *d_keys, const half *d_values, const float *scales,
                            half *dx) {
    if (STAGE_ITEM / HEADS >= count) return;
    Piece piece = pieces[STAGE_ITEM / HEADS];
    u32 own = STAGE_ITEM % HEADS, column = own * SIZE + 4 * LANE;
    u32 head = own < 2 * KEYS ? own % KEYS * GROUP : own - 2 * KEYS;
    const half *found = (own < KEYS ? d_queries : own < 2 * KEYS ? d_keys : d_values) + head * SIZE + 4 * LANE;
    Window window(convolution + column);
    if (own < 2 * KEYS)
        convolve_backward<true>(x + column, stride, window, pieces, piece, found, scales, head, dx + column);
    else
        convolve_backward<false>(x + column, stride, window, pieces, piece, found, scales, head, dx + column);
}
