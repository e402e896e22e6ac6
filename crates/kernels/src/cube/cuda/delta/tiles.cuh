// 16 by 16 tiles on tensor cores, and the forms in which a chunk's matrices are stored.

#define TILES (CHUNK / 16)
#define HEAD_TILES (SIZE / 16)
#define SHEET_BYTES (CHUNK * SIZE * 2)
#define TRIANGLE_TILES (TILES * (TILES + 1) / 2)
#define TRIANGLE_BYTES (TRIANGLE_TILES * 512)

// Four 8 by 8 squares: down and then across in a left operand, across and then down in a right one.
struct Left {
    u32 squares[4];
};
struct Right {
    u32 squares[4];
};

// A lane's eight values of a tile. `row_of` and `column_of` place them.
struct Sums {
    float halves[2][4];
    INLINE float &operator[](int index) { return halves[index / 4][index % 4]; }
};

#define EACH(index) UNROLL for (int index = 0; index < 8; index++)
INLINE u32 row_of(int index) { return LANE / 4 + index / 2 % 2 * 8; }
INLINE u32 column_of(int index) { return LANE % 4 * 2 + index / 4 * 8 + index % 2; }

INLINE Left narrowed(Sums sums) {
    return {{pack(sums[0], sums[1]), pack(sums[2], sums[3]), pack(sums[4], sums[5]), pack(sums[6], sums[7])}};
}

INLINE Sums widened(Left tile) {
    Sums sums;
    EACH(index) sums[index] = index % 2 ? second_of(tile.squares[index / 2]) : first_of(tile.squares[index / 2]);
    return sums;
}

// Each column times its own of 16 factors.
INLINE Sums scaled(Sums sums, const float *factors, float sign = 1.0f) {
    float2 pairs[2] = {*(const float2 *)(factors + column_of(0)), *(const float2 *)(factors + column_of(4))};
    EACH(index) sums[index] *= sign * (index % 2 ? pairs[index / 4].y : pairs[index / 4].x);
    return sums;
}

// sums += left · rightᵀ
INLINE void multiply(Sums &sums, const Left &left, const Right &right) {
    mma(sums.halves[0], left.squares, right.squares[0], right.squares[1]);
    mma(sums.halves[1], left.squares, right.squares[2], right.squares[3]);
}

INLINE u32 transpose(u32 square) {
    u32 turned;
    asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(turned) : "r"(square));
    return turned;
}

// One head of a chunk's tokens, in shared memory. A row's 16-byte pieces are swizzled across the banks.
struct Sheet {
    u32 base;

    INLINE u32 address(u32 row, u32 column, u32 down, u32 across) const {
        return base + (16 * row + 8 * down + LANE % 8) * 256 + ((2 * column + across) ^ LANE % 8) * 16;
    }

    // Starts to copy `count` rows, and zeros after them, whose addresses are not read.
    template <int THREADS> INLINE void fetch(const half *first, u32 stride, u32 count) const {
        u32 row = threadIdx.x / 16, piece = threadIdx.x % 16;
        u32 target = base + row * 256 + (piece ^ row % 8) * 16;
        first += row * stride + piece * 8;
        UNROLL for (int step = 0; step < CHUNK; step += THREADS / 16)
            copy_async(target + step * 256, first + step * stride, step < (int)(count - row));
    }
};

INLINE u32 triangle_tile(u32 row, u32 column) { return row * (row + 1) / 2 + column; }

// The other way round, up to one row past the triangle.
INLINE uint2 triangle_place(u32 tile) {
    u32 row = (tile >= 1) + (tile >= 3) + (tile >= 6) + (tile >= 10);
    return {row, tile - triangle_tile(row, 0)};
}

// The tiles on and under the diagonal of a [CHUNK, CHUNK] matrix, each as a left operand's squares.
struct Triangle {
    u32 base;

    INLINE u32 address(u32 row, u32 column, u32 down, u32 across) const {
        return base + triangle_tile(row, column) * 512 + (down + 2 * across) * 128 + LANE % 8 * 16;
    }
};

INLINE void store_tile(u32 *triangle, u32 row, u32 column, Left tile) {
    UNROLL for (int square = 0; square < 4; square++)
        triangle[triangle_tile(row, column) * 128 + square * 32 + LANE] = tile.squares[square];
}

// A tile of a sheet or a triangle as an operand, and the same tile transposed.
template <class Matrix> INLINE Left left(Matrix matrix, u32 row, u32 column) {
    Left tile;
    load_squares(tile.squares, matrix.address(row, column, LANE / 8 % 2, LANE / 16));
    return tile;
}

template <class Matrix> INLINE Right right(Matrix matrix, u32 row, u32 column) {
    Right tile;
    load_squares(tile.squares, matrix.address(row, column, LANE / 16, LANE / 8 % 2));
    return tile;
}

template <class Matrix> INLINE Left left_transposed(Matrix matrix, u32 row, u32 column) {
    Left tile;
    load_squares_transposed(tile.squares, matrix.address(row, column, LANE / 16, LANE / 8 % 2));
    return tile;
}

template <class Matrix> INLINE Right right_transposed(Matrix matrix, u32 row, u32 column) {
    Right tile;
    load_squares_transposed(tile.squares, matrix.address(row, column, LANE / 8 % 2, LANE / 16));
    return tile;
}

template <int THREADS, int BYTES> INLINE void fetch_bytes(u32 target, const void *source) {
    UNROLL for (int step = 0; step < BYTES; step += THREADS * 16) {
        u32 offset = step + threadIdx.x * 16;
        if (step + THREADS * 16 <= BYTES || offset < BYTES) copy_async(target + offset, (const char *)source + offset);
    }
}

struct Chunk {
    u32 first, count;
};

// One value head's factors for each token of a chunk. rule.cu has the letters.
struct Rates {
    // e and f.
    float from_start[CHUNK], to_end[CHUNK];
    // log₂ e and β.
    float logs[CHUNK], strengths[CHUNK];

    // D, on and under the diagonal.
    INLINE float between(u32 reader, u32 writer) const {
        return exp2_fast(logs[reader] - logs[writer]) * strengths[writer];
    }
};

// All that is known of one value head's chunk without its memory: the triangles X and Y.
struct Solved {
    u32 to_errors[TRIANGLE_BYTES / 4], to_reads[TRIANGLE_BYTES / 4];
    Rates rates;
};

// A memory or its gradient in 16 bits, by tile of values, tile of keys, value, and lane of a quad.
struct Snapshot {
    uint2 words[HEAD_TILES][HEAD_TILES][16][4];
};
