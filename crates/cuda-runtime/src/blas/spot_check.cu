// Works out scattered elements of a product again, a warp for each, and says which of them are wrong.

// The first values of `Verdict`, and of `Element`.
enum { RIGHT, WRONG, UNKNOWN };
enum { F32, F16, BF16 };

__device__ float element(const void *matrix, unsigned kind, unsigned long long index) {
    if (kind == F32) return ((const float *)matrix)[index];
    unsigned short bits = ((const unsigned short *)matrix)[index];
    if (kind == BF16) return __uint_as_float((unsigned)bits << 16);
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

// `output` should hold `times` times `x·weight + bias`. The weight's element (k, column) lies k·k_step +
// column·column_step in.
extern "C" __global__ void spot_check(const void *x, const void *weight, const void *bias, const void *output,
                                      unsigned char *verdicts, unsigned kind, unsigned output_kind, unsigned rows,
                                      unsigned depth, unsigned columns, unsigned long long x_stride,
                                      unsigned long long k_step, unsigned long long column_step,
                                      unsigned long long output_stride, unsigned times) {
    // The first four are the corners, where ragged tiles lie.
    unsigned sample = blockIdx.x;
    unsigned row = sample < 4 ? sample % 2 * (rows - 1) : __umulhi(sample * 0x9e3779b9u, rows);
    unsigned column = sample < 4 ? sample / 2 * (columns - 1) : __umulhi(sample * 0x6a09e667u, columns);
    float sum = 0, size = 0;
    for (unsigned k = threadIdx.x; k < depth; k += 32) {
        float term = element(x, kind, row * x_stride + k) * element(weight, kind, k * k_step + column * column_step);
        sum += term;
        size += fabsf(term);
    }
    for (int step = 16; step > 0; step /= 2) {
        sum += __shfl_xor_sync(0xffffffffu, sum, step);
        size += __shfl_xor_sync(0xffffffffu, size, step);
    }
    if (threadIdx.x > 0) return;
    float expected = times * (sum + (bias ? element(bias, output_kind, column) : 0));
    float found = element(output, output_kind, row * output_stride + column);
    // A few roundings of the result, another order of summation, and f16's smallest step.
    float tolerance = fabsf(expected) / 64 + size * times * 1e-4f + (output_kind == F16 ? 2e-7f : 1e-37f);
    bool is_telling = size > 0 && size < 1e37f && (output_kind != F16 || fabsf(expected) < 6e4f);
    verdicts[sample] = !is_telling ? UNKNOWN : fabsf(found - expected) <= tolerance ? RIGHT : WRONG;
}
