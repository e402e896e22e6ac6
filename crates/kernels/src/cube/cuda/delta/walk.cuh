// What the two kernels that go from chunk to chunk share.

#define RULE_THREADS 128

// Tokens that follow one another. It starts from the sum of some rows of the f32 memories, and ends in the row
// before `target`, unless that is 0.
struct Chain {
    u32 first, count, first_chunk, sources, sources_end, target;
};

// What a block reads of one chunk, in one of two stages of shared memory.
struct Stage {
    Sheet queries, keys;
    Triangle to_errors, to_reads;
    const Rates &rates;

    static constexpr u32 BYTES = 2 * SHEET_BYTES + sizeof(Solved);

    INLINE static Stage of(u32 chunk) {
        const unsigned char *start = shared + chunk % 2 * BYTES;
        u32 base = shared_address(start), solved = base + 2 * SHEET_BYTES;
        const Rates &rates = ((const Solved *)(start + 2 * SHEET_BYTES))->rates;
        return {{base}, {base + SHEET_BYTES}, {solved}, {solved + TRIANGLE_BYTES}, rates};
    }
};

// A warp's walk along a chain. The rule never mixes a memory's values, so a warp has 16 of them to itself, and
// holds every matrix transposed: a row for each value. No result then passes through shared memory.
struct Walk {
    Chain chain;
    u32 head, value_tile;
    Sums memory[HEAD_TILES];

    static constexpr u32 BLOCKS = HEAD_TILES / (RULE_THREADS / 32);

    INLINE Walk(const Chain *chains, const float *memories)
        : chain(chains[blockIdx.x / BLOCKS / VALUES]), head(blockIdx.x / BLOCKS % VALUES),
          value_tile(blockIdx.x % BLOCKS * (RULE_THREADS / 32) + WARP), memory() {
        _Pragma("unroll 1") for (u32 row = chain.sources; row < chain.sources_end; row++) {
            const float *source = memories + corner(row);
            UNROLL for (int tile = 0; tile < HEAD_TILES; tile++)
                EACH(index) memory[tile][index] += source[place(tile, index)];
        }
    }

    INLINE void finish(float *memories) {
        if (!chain.target) return;
        float *target = memories + corner(chain.target - 1);
        UNROLL for (int tile = 0; tile < HEAD_TILES; tile++)
            EACH(index) target[place(tile, index)] = memory[tile][index];
    }

    // The value in a lane's upper row; its lower row has the next but one. In this order a lane's share of a
    // token is four neighbouring values.
    INLINE static u32 value() { return LANE / 8 * 4 + LANE / 4 % 2; }
    INLINE u64 corner(u32 row) const {
        return (((u64)row * VALUES + head) * SIZE + column_of(0)) * SIZE + 16 * value_tile + value();
    }
    INLINE static u32 place(int tile, int index) {
        return (16 * tile + index / 4 * 8 + index % 2) * SIZE + index / 2 % 2 * 2;
    }

    INLINE u32 chunks() const { return (chain.count + CHUNK - 1) / CHUNK; }
    INLINE u32 count(u32 chunk) const { return min(chain.count - chunk * CHUNK, CHUNK); }
    INLINE u64 item(u32 chunk) const { return (u64)(chain.first_chunk + chunk) * VALUES + head; }
    INLINE u64 share(u32 chunk) const {
        return (u64)(chain.first + chunk * CHUNK + LANE / 4) * VALUE_WIDTH + head * SIZE + 16 * value_tile +
               LANE % 4 * 4;
    }

    // Starts to read a chunk: its stage, and the warp's share of `rows`.
    INLINE void fetch(u32 chunk, const half *probes, const Solved *solved, const half *rows,
                      uint2 (&words)[2 * TILES]) const {
        Stage stage = Stage::of(chunk);
        probes += (u64)(chain.first + chunk * CHUNK) * PROBE_WIDTH + head / GROUP * SIZE;
        stage.queries.fetch<RULE_THREADS>(probes, PROBE_WIDTH, count(chunk));
        stage.keys.fetch<RULE_THREADS>(probes + KEYS * SIZE, PROBE_WIDTH, count(chunk));
        fetch_bytes<RULE_THREADS, sizeof(Solved)>(stage.to_errors.base, solved + item(chunk));
        copies_commit();
        rows += share(chunk);
        UNROLL for (int eight = 0; eight < 2 * TILES; eight++) {
            bool inside = 8 * eight + LANE / 4 < count(chunk);
            words[eight] = inside ? *(const uint2 *)(rows + 8 * eight * VALUE_WIDTH) : uint2{};
        }
    }

    INLINE static Left turned(const uint2 (&words)[2 * TILES], int tile) {
        uint2 first = words[2 * tile], second = words[2 * tile + 1];
        return {{transpose(first.x), transpose(first.y), transpose(second.x), transpose(second.y)}};
    }

    INLINE void store(half *rows, u32 chunk, int tile, Left found) const {
        UNROLL for (int own = 0; own < 2; own++) {
            uint2 words = {transpose(found.squares[2 * own]), transpose(found.squares[2 * own + 1])};
            u32 row = 16 * tile + 8 * own;
            if (row + LANE / 4 < count(chunk)) *(uint2 *)(rows + share(chunk) + row * VALUE_WIDTH) = words;
        }
    }

    INLINE void keep(Snapshot *snapshots, u32 chunk, int tile, Left found) const {
        auto words = snapshots[item(chunk)].words[value_tile][tile];
        words[value()][LANE % 4] = {found.squares[0], found.squares[2]};
        words[value() + 2][LANE % 4] = {found.squares[1], found.squares[3]};
    }
};
