// Products with matrices of 2, 3, 4 or 8 bits, each of its own width, in one launch.
//
// A warp owns 32 rows. It streams their codes from memory to registers, in the order that `tiles.py` gives them,
// and decodes them straight into the A operand of an m16n8k16 product; tokens are the B operand, eight to a tile.
// It needs SM80. The caller defines GROUP, HOPPER and the block sizes.

#include "numbers.cuh"
#include "products.cuh"
#include "barrier.cuh"
#if HOPPER
#include "hopper.cuh"
#endif

constexpr int STEP = 128, SLICE = 32;  // columns
constexpr int SLICES = STEP / SLICE, SCALES = STEP / GROUP;

// ---- Decoding

// MAGIC plus the masked bits of each half.
INLINE u32 biased(u32 word, u32 mask) {
    u32 result;
    asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(result) : "r"(word), "r"(mask * 0x10001), "r"(twice(MAGIC)));
    return result;
}

// The signed codes of a lane's nth pair, exactly.
template <int BITS>
INLINE u32 codes(const u32* words, int n) {
    if (BITS == 8) {  // two's complement, since BF16 has room for only seven bits at once
        u32 word = words[n / 2] >> n % 2 * 8;
        return fma2(biased(word, 0x80), twice(-1), biased(word, 0x7f));
    }
    constexpr int PER_WORD = 16 / BITS, PER_SHIFT = 7 / BITS + (BITS == 8);
    bool is_scattered = BITS == 3 && n == 15;  // over the top bits of three words
    int place = is_scattered ? 0 : n % PER_WORD, offset = place % PER_SHIFT * BITS;
    u32 word = is_scattered ? (words[0] >> 15 & 0x10001) | (words[1] >> 14 & 0x20002) | (words[2] >> 13 & 0x40004)
                            : words[n / PER_WORD] >> (place * BITS - offset);
    float down = 1.0f / (1 << offset);  // a multiplication that is needed anyway saves a shift
    return fma2(biased(word, ((1 << BITS) - 1) << offset), twice(down), twice(-MAGIC * down - (1 << BITS) / 2));
}

struct Matrices {
    const uint4* words;
    const uint2* scales;
    const int2* table;  // for each matrix: where it starts, in vectors of 32 lanes, and its width
    int units, steps;   // of 32 rows, and of 128 columns
};

// Calls `begin(step)`, then `use(step, slice, codes, scales)` for its slices, while the next codes are on their way.
// PREFETCH asks for one step more, which pays where few warps fit on a processor.
template <int BITS, bool PREFETCH, class Begin, class Use>
INLINE void stream_width(const uint4* words, const uint2* scales, int first, int last, Begin begin, Use use) {
    constexpr int VECTORS = BITS == 8 ? 4 : BITS, CHUNKS = BITS / VECTORS;
    uint4 coming[VECTORS];
    uint2 coming_scales[SCALES];
    words += first * BITS * 32, scales += first * SCALES * 8;
    auto request = [&](bool with_scales) {
        UNROLL for (int i = 0; i < VECTORS; i++, words += 32) coming[i] = load_once(words);
        UNROLL for (int i = 0; i < SCALES * with_scales; i++, scales += 8) coming_scales[i] = __ldg(scales);
    };
    if (first < last) request(true);
    _Pragma("unroll 1") for (int step = first; step < last; step++) {
        begin(step);
        uint2 held_scales[SCALES];
        UNROLL for (int i = 0; i < SCALES; i++) held_scales[i] = coming_scales[i];
        UNROLL for (int chunk = 0; chunk < CHUNKS; chunk++) {
            u32 held[VECTORS * 4];
            UNROLL for (int i = 0; i < VECTORS; i++) reinterpret_cast<uint4*>(held)[i] = coming[i];
            if (chunk + 1 < CHUNKS || step + 1 < last) request(chunk + 1 == CHUNKS);
            if (PREFETCH && threadIdx.x % 32 < 4 * VECTORS && step + 3 < last)  // a lane for each line of 128 bytes
                asm volatile("prefetch.global.L2 [%0];" ::"l"(words + BITS * 32 + threadIdx.x % 32 * 7));
            UNROLL for (int i = 0; i < SLICES / CHUNKS; i++) {
                int slice = chunk * SLICES / CHUNKS + i;
                u32 decoded[16];
                UNROLL for (int n = 0; n < 16; n++) decoded[n] = codes<BITS>(held + i * BITS, n);
                use(step, slice, decoded, held_scales[slice * SLICE / GROUP]);
            }
        }
    }
}

template <bool PREFETCH, class Begin, class Use>
INLINE void stream(const Matrices& m, int matrix, int unit, int first, int last, Begin begin, Use use) {
    int2 entry = m.table[matrix];
    int lane = threadIdx.x % 32, bits = entry.y;
    const uint4* words = m.words + ((long long)entry.x + unit * m.steps * bits) * 32 + lane;
    const uint2* scales = m.scales + ((long long)matrix * m.units + unit) * m.steps * SCALES * 8 + lane / 4;
    if (bits == 2) stream_width<2, PREFETCH>(words, scales, first, last, begin, use);
    else if (bits == 3) stream_width<3, PREFETCH>(words, scales, first, last, begin, use);
    else if (bits == 4) stream_width<4, PREFETCH>(words, scales, first, last, begin, use);
    else stream_width<8, PREFETCH>(words, scales, first, last, begin, use);
}

// ---- Products

// A task is a run of slots with one matrix, as `group_slots` lists them.
struct Work {
    const uint4* inputs;
    u32* outputs;
    const int* slots;  // null for a plain linear layer, whose tasks take the tokens in order
    const int* matrices;
    int slot_count, slots_per_input, is_gated;
    Activation activation;

    INLINE int matrix() const { return slots ? matrices[blockIdx.y] : 0; }
    INLINE int slot(int task_size, int place) const {
        int index = blockIdx.y * task_size + place;
        return slots ? slots[index] : index;
    }
    INLINE const uint4* input(int slot, int steps) const {
        return inputs + (long long)(slot / slots_per_input) * steps * (STEP / 8) + threadIdx.x % 4;
    }
};

// A lane's rows are four neighbours, or else two of gate and the same two of up.
INLINE void store(const Work& work, const Sums& sums, int slot, int token, int units, int unit) {
    if (slot >= work.slot_count) return;
    long long place = ((long long)slot * units + unit) * 8 + threadIdx.x % 32 / 4;
    float a = sums[0][token], b = sums[0][token + 2], c = sums[1][token], d = sums[1][token + 2];
    if (work.is_gated) work.outputs[place] = pair(work.activation(a, c), work.activation(b, d));
    else reinterpret_cast<uint2*>(work.outputs)[place] = make_uint2(pair(a, b), pair(c, d));
}

#define ARGUMENTS                                                                                                  \
    const uint4 *words, const uint2 *scales, const int2 *table, int units, int steps, const uint4 *inputs,         \
        u32 *outputs, const int *slots, const int *matrices, int slot_count, int slots_per_input, int is_gated,    \
        float alpha, float beta, float limit
#define UNPACK_ARGUMENTS                                                                                           \
    const Matrices m{words, scales, table, units, steps};                                                          \
    const Work work{inputs, outputs, slots, matrices, slot_count, slots_per_input, is_gated, {alpha, beta, limit}}; \
    const int lane = threadIdx.x % 32, matrix = work.matrix()

// Tasks of eight slots, where memory is the limit. `split` warps share a unit's columns, to keep more loads in flight.
extern "C" __global__ __launch_bounds__(32 * FEW_WARPS, FEW_BLOCKS) void multiply_few(ARGUMENTS, int split) {
    UNPACK_ARGUMENTS;
    int slot = work.slot(8, lane / 4), stored[2] = {work.slot(8, lane % 4 * 2), work.slot(8, lane % 4 * 2 + 1)};
    if (matrix < 0) return;
    int warp = threadIdx.x / 32, unit = (blockIdx.x * FEW_WARPS + warp) / split, share = warp % split;
    const uint4* input = work.input(slot, steps);
    uint4 held[SLICES] = {};
    Sums sums = {}, unscaled = {};
    if (unit < units)
        stream<false>(m, matrix, unit, steps * share / split, steps * (share + 1) / split,
            [&](int step) {
                UNROLL for (int i = 0; i < SLICES; i++)
                    if (slot < slot_count) held[i] = __ldg(input + (step * SLICES + i) * 4);
            },
            [&](int, int slice, const u32* decoded, uint2 four) {  // there are fewer sums to scale than weights
                UNROLL for (int i = 0; i < 8 * (slice * SLICE % GROUP == 0); i++) unscaled[i / 4][i % 4] = 0;
                accumulate(unscaled, decoded, held[slice]);
                UNROLL for (int i = 0; i < 8 * ((slice + 1) * SLICE % GROUP == 0); i++)
                    sums[i / 4][i % 4] += unscaled[i / 4][i % 4] * widened((i & 4 ? four.y : four.x) >> (i & 2) * 8);
            });

    __shared__ float partial[FEW_WARPS][8][32];
    if (split > 1) {
        UNROLL for (int i = 0; i < 8; i++) partial[warp][i][lane] = sums[i / 4][i % 4];
        __syncthreads();
    }
    if (share || unit >= units) return;
    for (int other = 1; other < split; other++)
        UNROLL for (int i = 0; i < 8; i++) sums[i / 4][i % 4] += partial[warp + other][i][lane];
    UNROLL for (int token = 0; token < 2; token++) store(work, sums, stored[token], token, units, unit);
}

constexpr int MANY_SLOTS = 8 * MANY_TILES;
// Each step's inputs, in a ring. A lane's operand is one vector: no bank conflict. Warps may be a step apart, and each
// fetches two steps ahead, so it has four STAGES.
extern __shared__ __align__(128) uint4 staged[][MANY_TILES][SLICES][32];

// There is a copy for each number of tiles, since a branch between tiles would expose the wait for each operand.
template <int TILES>
INLINE void multiply_tiles(const Matrices& m, const Work& work, int matrix, int tiles) {
    constexpr int FEWER = TILES - (TILES > 6 ? 1 : 2);  // below that, memory is the limit and padding is free
    if constexpr (FEWER > 0)
        if (tiles <= FEWER) return multiply_tiles<FEWER>(m, work, matrix, tiles);
    constexpr int COPIES = (TILES + MANY_WARPS - 1) / MANY_WARPS;
    const int lane = threadIdx.x % 32, warp = __shfl_sync(~0u, threadIdx.x / 32, 0);  // now known to be uniform
    const int unit = blockIdx.x * MANY_WARPS + warp;
    const uint4* sources[COPIES];
    UNROLL for (int i = 0; i < COPIES; i++) {
        int tile = warp + i * MANY_WARPS;
        int slot = tile < TILES ? work.slot(MANY_SLOTS, 8 * tile + lane / 4) : work.slot_count;
        sources[i] = slot < work.slot_count ? work.input(slot, m.steps) : nullptr;  // stale results are never stored
    }
    auto fetch = [&](int step) {
        UNROLL for (int i = 0; i < COPIES; i++)
            UNROLL for (int slice = 0; slice < SLICES; slice++) {
                u32 target = shared_address(&staged[step % STAGES][warp + i * MANY_WARPS][slice][lane]);
                if (sources[i] && step < m.steps)
                    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(target),
                                 "l"(sources[i] + (step * SLICES + slice) * 4) : "memory");
            }
    };
    auto publish = [&](int step) {
        asm volatile("cp.async.wait_all;" ::: "memory");
#if HOPPER
        UNROLL for (int i = 0; i < COPIES; i++)
            if (int tile = warp + i * MANY_WARPS; tile < TILES) into_blocks(staged[step % STAGES][tile], lane);
        asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
        arrive();
    };

    Sums sums[TILES] = {};
    fetch(0), fetch(1);
    stream<true>(m, matrix, min(unit, m.units - 1), 0, m.steps,
        [&](int step) {
            if (step == 0) publish(0);
            wait_for_all(step);
            publish(step + 1);
            fetch(step + 2);
        },
        [&](int step, int slice, const u32* decoded, uint2 four) {
            u32 weights[16];
            UNROLL for (int n = 0; n < 16; n++)
                weights[n] = fma2(decoded[n], __byte_perm(n & 4 ? four.y : four.x, 0, n & 1 ? 0x3232 : 0x1010), 0x80008000);
#if HOPPER
            accumulate_tiles(sums, weights, descriptor<sizeof(staged[0][0])>(staged[step % STAGES][0][slice]));
#else
            UNROLL for (int tile = 0; tile < TILES; tile++)
                accumulate(sums[tile], weights, staged[step % STAGES][tile][slice][lane]);
#endif
        });
    if (unit >= m.units) return;
    int stored[TILES][2];
    UNROLL for (int i = 0; i < 2 * TILES; i++)
        stored[i / 2][i % 2] = work.slot(MANY_SLOTS, i / 2 * 8 + lane % 4 * 2 + i % 2);
    UNROLL for (int i = 0; i < 2 * TILES; i++) store(work, sums[i / 2], stored[i / 2][i % 2], i % 2, m.units, unit);
}

// Tasks of MANY_SLOTS, where the tensor cores are the limit. The block's warps share the inputs.
extern "C" __global__ __launch_bounds__(32 * MANY_WARPS, MANY_BLOCKS) void multiply_many(ARGUMENTS) {
    UNPACK_ARGUMENTS;
    start_barrier(32 * MANY_WARPS);
    int tiles = __popc(__ballot_sync(~0u, lane < MANY_TILES && work.slot(MANY_SLOTS, 8 * lane) < slot_count));
    if (matrix >= 0) multiply_tiles<MANY_TILES>(m, work, matrix, tiles);
}
