// Products with trellis matrices, each of its own bit width, in one launch. `docs/formats.md` gives the format.
//
// A warp owns 32 rows. In each step of 128 columns, a lane loads one whole ring, and turns its windows straight into
// A operands. It needs SM80. The caller defines the codebook's WINDOW_n and MULTIPLIER_n, HOPPER and the block sizes.
// STEP_SIZES has a bit for each step size to compile, and FEWEST_TILES bounds the copies of `multiply_tiles`.
// HAS_FEW is 0 for a second copy, which is only for `multiply_many`, with other block sizes.

#define OPERAND "f16"
#include "numbers.cuh"
#include "products.cuh"
#include "barrier.cuh"
#include "overlap.cuh"
#if HOPPER
#include "hopper.cuh"
#endif
#include "routing.cuh"
#include "trellis_code.cuh"

constexpr int SLICES = 4;  // of a step. Each has 16 of a ring's pairs, and 32 columns
constexpr int FEW_SLOTS = 4, MANY_SLOTS = 8 * MANY_TILES;
constexpr int TILE_VECTORS = 128;  // the F16 inputs of eight slots, for one step
constexpr int ESCAPE_OFFSET = 128;

#include "trellis_rotate.cuh"

// ---- Decoding

template <int STEP_BITS>
struct Ring {
#define FOR_THIS_WIDTH(name)                                                                                  \
    (STEP_BITS == 3 ? name##_3 : STEP_BITS == 4 ? name##_4 : STEP_BITS == 5 ? name##_5 : STEP_BITS == 6 ? name##_6 \
                                               : STEP_BITS == 7 ? name##_7 : name##_8)
    static constexpr bool IS_ESCAPE = STEP_BITS == ESCAPE_STEP;
    static constexpr int WINDOW = FOR_THIS_WIDTH(WINDOW);
    static constexpr u32 MULTIPLIER = FOR_THIS_WIDTH(MULTIPLIER);
    static constexpr int WORDS = 2 * STEP_BITS, VECTORS = (WORDS + 3) / 4;
    u32 words[WORDS + 1];  // and the first again, to close the ring

    // `own` is the lane's first vector. A half width's last one has only two words.
    INLINE void load(const uint4* own, int vector) {
        u32* target = words + 4 * vector;
        if (4 * vector + 4 <= WORDS) {
            const uint4 four = load_once(own + 32 * vector);
            UNROLL for (int i = 0; i < 4; i++) target[i] = (&four.x)[i];
        } else {
            asm volatile("ld.global.nc.L1::no_allocate.v2.u32 {%0, %1}, [%2];" : "=r"(target[0]), "=r"(target[1])
                         : "l"(reinterpret_cast<const uint2*>(own + 32 * vector) - threadIdx.x % 32));
        }
    }

    // After this slice, the vector's registers are free for the next ring's.
    INLINE static constexpr int last_slice(int vector) {
        const int slice = (128 * (vector + 1) + (IS_ESCAPE ? 0 : 32 - WINDOW) - 1) / (16 * STEP_BITS);
        return slice < SLICES ? slice : SLICES - 1;
    }

    // The 32 bits that begin here. In assembly, so that the compiler does not take the shared shifts below apart.
    INLINE u32 from(int bit) const {
        u32 bits = words[bit / 32];
        if (bit % 32) asm("shf.r.wrap.b32 %0, %0, %1, %2;" : "+r"(bits) : "r"(words[bit / 32 + 1]), "r"(bit % 32));
        return bits;
    }

    // The nth pair's hash. The escape's is its two bytes, under two that count for nothing.
    INLINE u32 hash(int n) const {
        if (IS_ESCAPE) return words[n / 2] >> n % 2 * 16;
        // Where the width allows, one shift of the ring brings one window to the bottom and a later one to the top.
        constexpr int SPARE = 32 - WINDOW, GAP = SPARE % STEP_BITS ? 64 : SPARE / STEP_BITS;
        const int bit = n * STEP_BITS;
        bool is_on_top = (bit + WINDOW) % 32 == 0 || (bit % 32 && n / GAP % 2);
        return (is_on_top ? from(bit - SPARE) >> SPARE : from(bit) & (1 << WINDOW) - 1) * MULTIPLIER;
    }

    // The nth pair as two F16 numbers, with their offsets.
    INLINE u32 halves(int n) const {
        if (IS_ESCAPE) return __byte_perm(words[n / 2] ^ 0x80808080, 0, n % 2 ? 0x4342 : 0x4140);
        return project_sheared(hash(n));
    }
};

struct Matrices {
    const uint4* words;
    const uint2* row_scales;  // BF16
    const int2* table;        // for each matrix: where it starts, in 256 bytes, and its step's bits
    int units, steps;         // of 32 rows, and of 128 columns
};

// Calls `begin(step)`, then `use(step, slice, operands)` for its slices, while the next ring is on its way.
// The operands are hashes, or with HALVES, pairs of F16. The L2 cache is asked for the ring AHEAD steps on.
template <int STEP_BITS, bool HALVES, int AHEAD, class Begin, class Use>
INLINE void stream_width(const uint4* words, int first, int last, Begin begin, Use use) {
    typedef Ring<STEP_BITS> Own;
    constexpr int STEP_VECTORS = 16 * STEP_BITS;
    if (first >= last) return;
    Own ring;
    words += first * STEP_VECTORS + threadIdx.x % 32;
    UNROLL for (int vector = 0; vector < Own::VECTORS; vector++) ring.load(words, vector);
    _Pragma("unroll 1") for (int step = first; step < last; step++) {
        begin(step);
        words += STEP_VECTORS;
        if (AHEAD && step + AHEAD < last) prefetch_lines(words + (AHEAD - 1) * STEP_VECTORS, 2 * STEP_BITS);
        ring.words[Own::WORDS] = ring.words[0];
        // Where memory is the limit, the whole ring is copied, so that the next is asked for at once. Elsewhere the
        // copies would cost time, and each vector is replaced after its last use.
        constexpr bool IS_COPIED = !HALVES && !Own::IS_ESCAPE;
        const Own copy = ring, &held = IS_COPIED ? copy : ring;
        UNROLL for (int vector = 0; vector < Own::VECTORS; vector++)
            if (IS_COPIED && step + 1 < last) ring.load(words, vector);
        UNROLL for (int slice = 0; slice < SLICES; slice++) {
            u32 operands[16];
            UNROLL for (int n = 0; n < 16; n++) {  // from the order of the products' registers to the ring's
                const int pair = 16 * slice + (n & 9) + (n & 2) * 2 + (n & 4) / 2;
                operands[n] = HALVES ? held.halves(pair) : held.hash(pair);
            }
            if (!HALVES) use(step, slice, operands);  // the escape's operands are its words themselves
            UNROLL for (int vector = 0; vector < Own::VECTORS; vector++)
                if (!IS_COPIED && Own::last_slice(vector) == slice && step + 1 < last) ring.load(words, vector);
            if (HALVES) use(step, slice, operands);
        }
    }
}

template <bool HALVES, int AHEAD, class Begin, class Use>
INLINE void stream(const Matrices& m, int matrix, int unit, int first, int last, Begin begin, Use use) {
    const int2 entry = m.table[matrix];
    const uint4* words = m.words + ((long long)entry.x + unit * m.steps * entry.y) * 16;
#define WIDTH(step_bits)                                       \
    if constexpr (STEP_SIZES >> step_bits & 1)                 \
        if (entry.y == step_bits) return stream_width<step_bits, HALVES, AHEAD>(words, first, last, begin, use)
    WIDTH(6); WIDTH(5); WIDTH(7); WIDTH(4); WIDTH(8); WIDTH(3); WIDTH(ESCAPE_STEP);
}

// ---- Preparing the inputs

#define ROTATION                                                                                        \
    const uint4 *inputs, int slots_per_input, const uint4 *column_scales, const int2 *table, int steps, \
        uint4 *rotated, float2 *factors, int slot_count, int *slots, int *matrices, int *padded_count
#define ROW(slot, matrix)                                                                               \
    Row{inputs + (long long)(slot / slots_per_input) * steps * 16, column_scales + matrix * steps * 16, steps, \
        table[matrix].y == ESCAPE_STEP}

// A block for each slot. One more, if there is one, sorts the slots into tasks meanwhile.
extern "C" __global__ __launch_bounds__(1024) void rotate_few(
    ROTATION, const int* ids, const int* local_of, int stride, int experts, int capacity) {
    const Routing routing{ids, local_of, stride, experts};
    const int slot = gridDim.x - 1 - blockIdx.x;
    take_turn();
    if (slot == slot_count) return group(routing, slot_count, FEW_SLOTS, capacity, slots, matrices, padded_count);
    const int matrix = routing.local(slot);
    if (matrix < 0) return;
    const float factor = rotate_into_bytes(ROW(slot, matrix), rotated + (long long)slot * steps * 32);
    if (threadIdx.x == 0) factors[slot].x = factor;
}

// A block for each tile of the tasks, and a warp for each slot. They then lie in memory as `[task][step][tile]`.
extern "C" __global__ __launch_bounds__(256) void rotate_many(ROTATION) {
    const int task = blockIdx.y, place = task * MANY_SLOTS + blockIdx.x * 8 + threadIdx.x / 32;
    const int matrix = matrices[task], slot = slots[place];
    if (matrix < 0 || slot == slot_count) return;
    uint4* tile = rotated + ((long long)task * steps * MANY_TILES + blockIdx.x) * TILE_VECTORS;
    const float2 factor = rotate_into_halves(ROW(slot, matrix), tile, threadIdx.x / 32);
    if (threadIdx.x % 32 == 0) factors[place] = factor;
}

// ---- Products

// A task is a run of slots with one matrix. If the matrix is gated, a unit is 16 rows of gate and the same of up.
struct Work {
    const uint4* rotated;
    const float2* factors;
    uint2* outputs;
    const int* slots;
    int slot_count, is_gated;
    Activation activation;

    // A lane's four rows are neighbours.
    INLINE uint2 row_scales(const Matrices& m, int matrix, int unit) const {
        const int group = threadIdx.x % 32 / 4;
        const int place = is_gated ? (group / 4 * m.units + unit) * 4 + group % 4 : unit * 8 + group;
        return __ldg(m.row_scales + matrix * m.units * 8 + place);
    }
    template <bool IS_GATED>
    INLINE void store(const float (&values)[4], u32 slot, int units, int unit) const {
        constexpr u32 GROUPS = IS_GATED ? 4 : 8;
        uint2* place =
            outputs + (unit * GROUPS + threadIdx.x / 4 % GROUPS) + (unsigned long long)slot * (units * GROUPS);
        uint2 four = make_uint2(pair(values[0], values[1]), pair(values[2], values[3]));
        if (slot < slot_count) *place = four;
    }
};

INLINE float row_scale(uint2 four, int row) { return __uint_as_float((&four.x)[row / 2] >> row % 2 * 16 << 16); }

#define ARGUMENTS                                                                                                \
    const uint4 *words, const uint2 *row_scales, const int2 *table, int units, int steps, const uint4 *rotated,  \
        const float2 *factors, uint2 *outputs, const int *slots, const int *matrices, int slot_count,            \
        int is_gated, float alpha, float beta, float limit
#define UNPACK_ARGUMENTS                                                                                         \
    const Matrices m{words, row_scales, table, units, steps};                                                    \
    const Work work{rotated, factors, outputs, slots, slot_count, is_gated, {alpha, beta, limit}};               \
    const int lane = threadIdx.x % 32

INLINE void mma_bytes(int (&sums)[4], const u32* a, u32 b0, u32 b1) {
    asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// Where decoding and memory are the limits. The tensor cores take the hashes as I8, which leaves a shift, a mask and a
// multiplication for each pair. B's eight columns are four slots' high and low bytes. A lane reads the rotated `input`
// of one slot, and stores the slot `stored`, whose unit is `factor`. `split` warps share a unit's columns, to keep more
// loads in flight.
template <int WARPS>
INLINE void multiply_bytes(
    const Matrices& m, const Work& work, int matrix, int split, const uint4* input, int stored, float factor) {
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    const int unit = (blockIdx.x * WARPS + warp) / split, share = warp % split;
    const int first = m.steps * share / split, last = m.steps * (share + 1) / split;
    input += first * 32 + lane % 8;
    uint4 held[SLICES];
    int sums[2][4] = {};
    const uint2 scales = work.row_scales(m, matrix, min(unit, m.units - 1));
    if (unit < m.units)
        stream<false, 0>(m, matrix, unit, first, last,
            [&](int) {
                UNROLL for (int i = 0; i < SLICES; i++) held[i] = input[8 * i];
                input += 32;
            },
            [&](int, int slice, const u32* hashes) {
                UNROLL for (int i = 0; i < 2; i++) mma_bytes(sums[i], hashes + 4 * i, held[slice].x, held[slice].y);
                UNROLL for (int i = 0; i < 2; i++) mma_bytes(sums[i], hashes + 8 + 4 * i, held[slice].z, held[slice].w);
            });
    let_next_kernel_start();
    float values[4];
    UNROLL for (int i = 0; i < 4; i++)
        values[i] = (256.0f * sums[i / 2][i % 2 * 2] + sums[i / 2][i % 2 * 2 + 1]) * factor * row_scale(scales, i);

    __shared__ float partial[WARPS][4][32];
    if (split > 1) {
        UNROLL for (int i = 0; i < 4; i++) partial[warp][i][lane] = values[i];
        __syncthreads();
    }
    if (share || unit >= m.units) return;
    for (int other = 1; other < split; other++)
        UNROLL for (int i = 0; i < 4; i++) values[i] += partial[warp + other][i][lane];
    if (!work.is_gated) return work.store<false>(values, stored, m.units, unit);
    UNROLL for (int i = 0; i < 4; i++) values[i] = work.activation(values[i], __shfl_xor_sync(~0u, values[i], 16));
    if (lane < 16) work.store<true>(values, stored, m.units, unit);
}

#if HAS_FEW
// Tasks of four slots, which `rotate_few` has prepared.
extern "C" __global__ __launch_bounds__(32 * FEW_WARPS, FEW_BLOCKS) void multiply_few(ARGUMENTS, int split) {
    wait_for_last_kernel();
    UNPACK_ARGUMENTS;
    const int matrix = matrices[blockIdx.y], *task = slots + blockIdx.y * FEW_SLOTS;
    const int slot = task[lane / 8], stored = task[lane % 4];
    if (matrix < 0) return;
    // Padding reads the first slot's inputs, and its results are dropped.
    const uint4* input = rotated + (long long)(slot < slot_count ? slot : task[0]) * steps * 32;
    multiply_bytes<FEW_WARPS>(m, work, matrix, split, input, stored, stored < slot_count ? factors[stored].x : 0);
}

// For a token or two, where launches cost more than repeated work. Each slot is a task, and each block rotates it.
extern "C" __global__ __launch_bounds__(32 * FUSED_WARPS, FUSED_BLOCKS) void rotate_and_multiply(
    const uint4* words, const uint2* row_scales, const int2* table, int units, int steps, const uint4* inputs,
    int slots_per_input, const uint4* column_scales, uint2* outputs, const int* ids, const int* local_of, int stride,
    int experts, int is_gated, float alpha, float beta, float limit, int split) {
    __shared__ uint4 rotated[4 * FUSED_WARPS * 32];  // a warp rotates four steps
    wait_for_last_kernel();
    const Matrices m{words, row_scales, table, units, steps};
    const Work work{nullptr, nullptr, outputs, nullptr, (int)gridDim.y, is_gated, {alpha, beta, limit}};
    const int slot = blockIdx.y, matrix = Routing{ids, local_of, stride, experts}.local(slot);
    if (matrix < 0) return;
    const int2 entry = table[matrix];
    const int warp = threadIdx.x / 32, unit = min((int)(blockIdx.x * FUSED_WARPS + warp) / split, units - 1);
    const long long first_ring = entry.x + (long long)(unit * steps + steps * (warp % split) / split) * entry.y;
    prefetch_lines(words + first_ring * 16 + threadIdx.x % 32, 2 * entry.y);  // to arrive during the rotation
    const float factor = rotate_into_bytes(ROW(slot, matrix), rotated);
    __syncthreads();
    multiply_bytes<FUSED_WARPS>(m, work, matrix, split, rotated, threadIdx.x % 4 ? work.slot_count : slot, factor);
}
#endif

// Each step's inputs, in a ring of STAGES.
extern __shared__ __align__(1024) uint4 staged[][MANY_TILES][TILE_VECTORS];

#if HOPPER
// One thread has the copy engine fill the stages. Each has a barrier for being full, and one for being vacant again.
__shared__ unsigned long long stage_barriers[STAGES][2];

INLINE void start_stages() {
    if (threadIdx.x < 2 * STAGES)
        asm volatile("mbarrier.init.shared.b64 [%0], %1; fence.proxy.async.shared::cta;"
                     ::"r"(shared_address(stage_barriers[0] + threadIdx.x)),
                     "r"(threadIdx.x % 2 ? MANY_WARPS : 1) : "memory");
    __syncthreads();
}

template <int TILES>
struct Stages {
    static constexpr int SLACK = 4;  // the steps by which other warps may lag before they hold the copies up
    const uint4* inputs;
    int steps;
    // Through a shuffle, or the compiler would work these out again in every step, from a slow special register.
    u32 barriers = __shfl_sync(~0u, shared_address(stage_barriers), 0);
    u32 first_stage = __shfl_sync(~0u, descriptor<0>(staged), 0);

    INLINE u32 full(u32 step) const { return barriers + step % STAGES * 16; }
    INLINE u32 vacant(u32 step) const { return full(step) + 8; }
    INLINE static void wait(u32 barrier, u32 step) {
        asm volatile("{.reg .pred done; again: mbarrier.try_wait.parity.shared.b64 done, [%0], %1; @!done bra again;}"
                     ::"r"(barrier), "r"(step / STAGES % 2) : "memory");
    }
    INLINE void fetch(u32 step) const {
        if (threadIdx.x || step >= steps) return;
        if (step >= STAGES) wait(vacant(step), step - STAGES);
        asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %3;"
                     "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%1], [%2], %3, [%0];"
                     ::"r"(full(step)), "r"(shared_address(staged[step % STAGES])),
                     "l"(inputs + step * MANY_TILES * TILE_VECTORS), "n"(TILES * TILE_VECTORS * 16) : "memory");
    }
    INLINE void start() const {
        for (int step = 0; step < STAGES - SLACK; step++) fetch(step);
    }
    INLINE void begin(u32 step) const {
        asm volatile("{.reg .pred p; setp.ne.u32 p, %1, 0; @p mbarrier.arrive.shared.b64 _, [%0];}"
                     ::"r"(vacant(step - 1)), "r"((u32)(step && threadIdx.x % 32 == 0)) : "memory");
        fetch(step + STAGES - SLACK);
        wait(full(step), step);
        __syncwarp();
    }
    INLINE void multiply(Sums (&sums)[TILES], const u32* weights, u32 step, int slice) const {
        constexpr unsigned long long SWIZZLED_TILES = 1ull << 62 | (unsigned long long)TILE_VECTORS << 32;
        u32 place = first_stage + step % STAGES * MANY_TILES * TILE_VECTORS + slice / 2 * 64 + slice % 2 * 4;
        accumulate_tiles<32>(sums, weights, SWIZZLED_TILES | place);
    }
};
#else
INLINE void start_stages() { start_barrier(32 * MANY_WARPS); }

// All threads copy. Warps may be a step apart, and each fetches two steps ahead, so there are four STAGES.
template <int TILES>
struct Stages {
    const uint4* inputs;
    int steps;

    INLINE void fetch(u32 step) const {
        UNROLL for (int first = 0; first < TILES * TILE_VECTORS; first += 32 * MANY_WARPS)
            if (int i = first + threadIdx.x; i < TILES * TILE_VECTORS && step < steps)
                asm volatile("cp.async.cg.shared.global [%0], [%1], 16;"
                             ::"r"(shared_address(staged[step % STAGES][0] + i)),
                             "l"(inputs + step * MANY_TILES * TILE_VECTORS + i) : "memory");
    }
    INLINE void publish() const {
        asm volatile("cp.async.wait_all;" ::: "memory");
        arrive();
    }
    INLINE void start() const { fetch(0), fetch(1); }
    INLINE void begin(u32 step) const {
        if (step == 0) publish();
        wait_for_all(step);
        publish();
        fetch(step + 2);
    }
    INLINE void multiply(Sums (&sums)[TILES], const u32* weights, u32 step, int slice) const {
        const int slot = threadIdx.x % 8;
        const int place = slice / 2 * 64 + slot * 8 + (slice % 2 * 4 + threadIdx.x % 32 / 8 ^ slot);
        UNROLL for (int tile = 0; tile < TILES; tile++) {
            uint4 b;
            asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                         : "=r"(b.x), "=r"(b.y), "=r"(b.z), "=r"(b.w)
                         : "r"(shared_address(&staged[step % STAGES][tile][place])));
            accumulate(sums[tile], weights, b);
        }
    }
};
#endif

// The task's slots and their factors, for the end.
__shared__ int task_slots[MANY_SLOTS];
__shared__ float2 task_factors[MANY_SLOTS];

template <bool IS_GATED, int TILES>
INLINE void finish(const Work& work, const Sums (&sums)[TILES], uint2 scales, int units, int unit) {
    const bool is_up = threadIdx.x % 32 >= 16;
    UNROLL for (int tile = 0; tile < TILES; tile++) {
        const int place = 8 * tile + threadIdx.x % 4 * 2;
        float values[2][4];  // padding is stale memory, which spoils only its own results
        UNROLL for (int token = 0; token < 2; token++) {
            const float2 factor = task_factors[place + token];
            UNROLL for (int i = 0; i < 4; i++)
                values[token][i] =
                    fmaf(sums[tile][i / 2][i % 2 * 2 + token], factor.x, factor.y) * row_scale(scales, i);
            if (!IS_GATED) work.store<false>(values[token], task_slots[place + token], units, unit);
        }
        if (IS_GATED) {  // the lanes that hold gate finish the first token, and those that hold up the second
            UNROLL for (int i = 0; i < 4; i++) {
                float other = __shfl_xor_sync(~0u, is_up ? values[0][i] : values[1][i], 16);
                values[0][i] = work.activation(is_up ? other : values[0][i], is_up ? values[1][i] : other);
            }
            work.store<true>(values[0], task_slots[place + is_up], units, unit);
        }
    }
}

// There is a copy for each number of tiles, since a branch between tiles would expose the wait for each operand.
template <int TILES>
INLINE void multiply_tiles(const Matrices& m, const Work& work, int matrix, int tiles) {
    constexpr int FEWER = TILES - (TILES > 6 ? 1 : 2);  // below that, decoding is the limit and padding is free
    if constexpr (FEWER >= FEWEST_TILES)
        if (tiles <= FEWER) return multiply_tiles<FEWER>(m, work, matrix, tiles);
    const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);  // now known to be uniform
    const int unit = blockIdx.x * MANY_WARPS + warp;
    const Stages<TILES> stages{work.rotated + (long long)blockIdx.y * m.steps * MANY_TILES * TILE_VECTORS, m.steps};
    Sums sums[TILES] = {};
    const uint2 scales = work.row_scales(m, matrix, min(unit, m.units - 1));
    stages.start();
    stream<true, MANY_AHEAD>(m, matrix, min(unit, m.units - 1), 0, m.steps, [&](int step) { stages.begin(step); },
                 [&](int step, int slice, const u32* weights) { stages.multiply(sums, weights, step, slice); });
    if (unit >= m.units) return;
    if (work.is_gated) finish<true>(work, sums, scales, m.units, unit);
    else finish<false>(work, sums, scales, m.units, unit);
}

// Tasks of MANY_SLOTS, where the tensor cores are the limit. The block's warps share the inputs.
extern "C" __global__ __launch_bounds__(32 * MANY_WARPS, MANY_BLOCKS) void multiply_many(ARGUMENTS) {
    UNPACK_ARGUMENTS;
    const int matrix = matrices[blockIdx.y], first = blockIdx.y * MANY_SLOTS;
    if (threadIdx.x < MANY_SLOTS)
        task_slots[threadIdx.x] = slots[first + threadIdx.x], task_factors[threadIdx.x] = factors[first + threadIdx.x];
    if (matrix < 0) return;
    start_stages();
    int tiles = __popc(__ballot_sync(~0u, lane < MANY_TILES && task_slots[8 * lane] < slot_count));
    multiply_tiles<MANY_TILES>(m, work, matrix, tiles);
}
