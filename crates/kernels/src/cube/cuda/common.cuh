// What the kernels in CUDA C++ share: Ampere's tensor-core and copy instructions. It includes no header, so a
// module compiles in a second or two. The constant `BF16` chooses between bf16 and f16.

typedef unsigned short half;
typedef unsigned int u32;
typedef unsigned long long u64;

#define INLINE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define ALL_LANES 0xffffffffu
#define LOG2_E 1.4426950408889634f

#if BF16
#define HALF "bf16"
#else
#define HALF "f16"
#endif

extern __shared__ __align__(128) unsigned char shared[];

INLINE u32 shared_address(const void *pointer) { return (u32)__cvta_generic_to_shared(pointer); }

// Two neighbouring values in one word, the first in its low half.
INLINE u32 pack(float first, float second) {
    u32 pair;
    asm("cvt.rn." HALF "x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
    return pair;
}

INLINE float widen(half value) {
#if BF16
    return __uint_as_float((u32)value << 16);
#else
    float wide;
    asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(value));
    return wide;
#endif
}

INLINE float first_of(u32 pair) { return widen((half)pair); }
INLINE float second_of(u32 pair) { return widen((half)(pair >> 16)); }

INLINE float exp2_fast(float x) {
    float power;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x));
    return power;
}

// sums[16, 8] += a[16, 16] · b[16, 8]. A lane holds rows lane/4 and lane/4 + 8 of `sums`, at columns 2(lane%4) and the
// next.
INLINE void mma(float (&sums)[4], const u32 (&a)[4], u32 b0, u32 b1) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32." HALF "." HALF ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
        "{%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// Four 8 by 8 squares from shared memory. Lane 8s + r gives the address of row r of square s.
INLINE void load_squares(u32 (&squares)[4], u32 address) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(squares[0]), "=r"(squares[1]), "=r"(squares[2]), "=r"(squares[3])
                 : "r"(address));
}

INLINE void load_squares_transposed(u32 (&squares)[4], u32 address) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(squares[0]), "=r"(squares[1]), "=r"(squares[2]), "=r"(squares[3])
                 : "r"(address));
}

// Starts a copy of 16 aligned bytes to shared memory, or of zeros unless `inside`.
INLINE void copy_async(u32 target, const void *source, bool inside = true) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(target), "l"(source), "r"(inside ? 16 : 0)
                 : "memory");
}

// The same for 8 aligned bytes.
INLINE void copy_pair_async(u32 target, const void *source) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 8;" ::"r"(target), "l"(source) : "memory");
}

// Closes a group of this thread's copies.
INLINE void copies_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until at most `PENDING` of this thread's groups are unfinished. Other threads see the rest after a barrier.
template <int PENDING> INLINE void copies_wait() { asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory"); }
