// Products with experts of 2, 3, 4 or 8 bits, each of its own width, in one launch. See `integer.cuh`.
// HAS_FEW is 0 for a second copy, which has only `multiply_many`, with other block sizes.

#include "integer.cuh"
#include "routing.cuh"

struct Matrices {
    const uint4* words;
    const uint2* scales;
    const int2* table;  // for each matrix: where it starts, in vectors of 32 lanes, and its width
    int units, steps;   // of 32 rows, and of 128 columns
};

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

// A task is a run of slots with one matrix, as `group_slots` lists them.
struct Work {
    const uint4* inputs;
    u32* outputs;
    const int* slots;
    int slot_count, slots_per_input, is_gated;
    Activation activation;

    INLINE int slot(int task_size, int place) const { return slots[blockIdx.y * task_size + place]; }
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
    const Work work{inputs, outputs, slots, slot_count, slots_per_input, is_gated, {alpha, beta, limit}};          \
    const int lane = threadIdx.x % 32

#if HAS_FEW
// Tasks of eight slots, where memory is the limit. `split` warps share a unit's columns, to keep more loads in flight.
// With no list of tasks, each slot is one, which saves sorting them.
extern "C" __global__ __launch_bounds__(32 * FEW_WARPS, FEW_BLOCKS) void multiply_few(
    ARGUMENTS, int split, const int* ids, const int* local_of, int stride, int experts) {
    wait_for_last_kernel();
    UNPACK_ARGUMENTS;
    const int matrix = slots ? matrices[blockIdx.y] : Routing{ids, local_of, stride, experts}.local(blockIdx.y);
    auto slot_at = [&](int place) { return slots ? work.slot(8, place) : place ? slot_count : (int)blockIdx.y; };
    const int slot = slot_at(lane / 4), stored[2] = {slot_at(lane % 4 * 2), slot_at(lane % 4 * 2 + 1)};
    if (matrix < 0) return;
    int warp = threadIdx.x / 32, unit = (blockIdx.x * FEW_WARPS + warp) / split, share = warp % split;
    const uint4* input = work.input(slot, steps);
    uint4 held[SLICES] = {};
    Sums sums = {}, unscaled = {};
    if (unit < units)
        stream<false>(m, matrix, unit, steps * share / split, steps * (share + 1) / split,
            [&](int step) {
                UNROLL for (int i = 0; i < SLICES; i++)
                    if (slot < slot_count) held[i] = input[(step * SLICES + i) * 4];
            },
            [&](int, int slice, const u32* decoded, uint2 four) {
                accumulate_scaled(sums, unscaled, slice, decoded, four, held[slice]);
            });
    let_next_kernel_start();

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
#endif

// There is a copy for each number of tiles, since a branch between tiles would expose the wait for each operand.
template <int TILES>
INLINE void multiply_tiles(const Matrices& m, const Work& work, int matrix, int tiles) {
    constexpr int FEWER = TILES - (TILES > 6 ? 1 : 2);  // below that, memory is the limit and padding is free
    if constexpr (FEWER > 0)
        if (tiles <= FEWER) return multiply_tiles<FEWER>(m, work, matrix, tiles);
    const int lane = threadIdx.x % 32, warp = __shfl_sync(~0u, threadIdx.x / 32, 0);  // now known to be uniform
    const int unit = blockIdx.x * MANY_WARPS + warp;
    Sums sums[TILES] = {};
    multiply_staged(sums, warp, m.steps,
        [&](int place) {
            const int slot = work.slot(MANY_SLOTS, place);
            return slot < work.slot_count ? work.input(slot, m.steps) : nullptr;
        },
        [&](auto begin, auto use) { stream<true>(m, matrix, min(unit, m.units - 1), 0, m.steps, begin, use); });
    if (unit >= m.units) return;
    int stored[TILES][2];
    UNROLL for (int i = 0; i < 2 * TILES; i++)
        stored[i / 2][i % 2] = work.slot(MANY_SLOTS, i / 2 * 8 + lane % 4 * 2 + i % 2);
    UNROLL for (int i = 0; i < 2 * TILES; i++) store(work, sums[i / 2], stored[i / 2][i % 2], i % 2, m.units, unit);
}

// Tasks of MANY_SLOTS, where the tensor cores are the limit. The block's warps share the inputs.
extern "C" __global__ __launch_bounds__(32 * MANY_WARPS, MANY_BLOCKS) void multiply_many(ARGUMENTS) {
    UNPACK_ARGUMENTS;
    const int matrix = matrices[blockIdx.y];
    start_barrier(32 * MANY_WARPS);
    int tiles = __popc(__ballot_sync(~0u, lane < MANY_TILES && work.slot(MANY_SLOTS, 8 * lane) < slot_count));
    if (matrix >= 0) multiply_tiles<MANY_TILES>(m, work, matrix, tiles);
}
