// What comes before and after the delta rule. Queries get a length of 1, like keys, and the gate's epsilon makes
// up for their scale.

// The rows that a warp asks for before it waits for any.
#define BATCH 8

// A warp for each head of queries, keys and values of each piece.
extern "C" __global__ void __launch_bounds__(STAGE_THREADS)
    delta_convolve(const half *x, u32 stride, u32 tokens, const float *recent, const float *convolution,
                   const Piece *pieces, u32 count, half *probes, half *values) {
    if (STAGE_ITEM / HEADS >= count) return;
    Piece piece = pieces[STAGE_ITEM / HEADS];
    u32 column = STAGE_ITEM % HEADS * SIZE + 4 * LANE;
    bool is_probe = column < PROBE_WIDTH;
    u32 width = is_probe ? PROBE_WIDTH : VALUE_WIDTH;
    half *target = (is_probe ? probes + column : values + column - PROBE_WIDTH) + (u64)piece.first * width;
    Window window(convolution + column);
    window.start(piece, x + column, stride, tokens, recent + column);
    x += (u64)piece.first * stride + column;
    for (u32 first = 0; first < piece.count; first += BATCH) {
        uint2 words[BATCH];
        UNROLL for (int row = 0; row < BATCH; row++) words[row] = load(x + min(first + row, piece.count - 1) * stride);
        UNROLL for (int row = 0; row < BATCH; row++) {
            Four active = window.next(words[row]).values;
            float inverse = inverse_root(dot(active, active) + LENGTH_EPSILON);
            FOUR(index) active[index] *= is_probe ? inverse : 1.0f;
            if (first + row < piece.count) store(target + (first + row) * width, active);
        }
    }
}

// A warp for each value head of each `BATCH` tokens. The output takes the place of the reads.
extern "C" __global__ void __launch_bounds__(STAGE_THREADS)
    delta_gate(const half *x, u32 stride, u32 tokens, const float *norm, float epsilon, half *reads) {
    u32 first = STAGE_ITEM / VALUES * BATCH, column = STAGE_ITEM % VALUES * SIZE + 4 * LANE;
    if (first >= tokens) return;
    Four weight = load(norm + 4 * LANE);
    uint2 words[BATCH] = {}, gates[BATCH] = {};
    UNROLL for (int row = 0; row < BATCH; row++)
        if (first + row < tokens) {
            words[row] = load(reads + (u64)(first + row) * VALUE_WIDTH + column);
            gates[row] = load(x + (u64)(first + row) * stride + CHANNELS + column);
        }
    UNROLL for (int row = 0; row < BATCH; row++) {
        Four read = widened(words[row]), gate = Silu(widened(gates[row])).values;
        float inverse = inverse_root(dot(read, read) * (1.0f / SIZE) + epsilon);
        FOUR(index) read[index] *= inverse * weight[index] * gate[index];
        if (first + row < tokens) store(reads + (u64)(first + row) * VALUE_WIDTH + column, read);
    }
}
