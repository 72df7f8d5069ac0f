// What the kernels for integers share: `mixed.cu` for experts, and `dense.cu` for linear layers.
//
// A warp owns 32 rows. It streams their codes from memory to registers, in the order that `tiles.py` gives them,
// and decodes them straight into the A operand of an m16n8k16 product; tokens are the B operand, eight to a tile.
// It needs SM80. The caller defines GROUP, HOPPER and the block sizes.

#include "numbers.cuh"
#include "products.cuh"
#include "barrier.cuh"
#include "overlap.cuh"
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

// Whole codes leave the top bits of each half free. Taken from word to word, those are a bit stream of the last pairs.
template <int BITS>
INLINE u32 scattered(const u32* words, int n) {
    constexpr int SPARE = 16 % BITS;
    u32 both = 0;
    UNROLL for (int i = 0; i < BITS; i++) {
        const int start = i * SPARE - n * BITS, low = max(start, 0), high = min(start + SPARE, BITS);
        if (low < high) both |= words[i] >> (16 - SPARE - start) & ((1 << high) - (1 << low)) * 0x10001;
    }
    return both;
}

// The signed codes of a lane's nth pair, exactly.
template <int BITS>
INLINE u32 codes(const u32* words, int n) {
    if (BITS == 8) {  // two's complement, since BF16 has room for only seven bits at once
        u32 word = words[n / 2] >> n % 2 * 8;
        return fma2(biased(word, 0x80), twice(-1), biased(word, 0x7f));
    }
    constexpr int PER_WORD = 16 / BITS, WHOLE = PER_WORD * BITS, PER_SHIFT = 7 / BITS + (BITS == 8);
    int place = n < WHOLE ? n % PER_WORD : 0, offset = place % PER_SHIFT * BITS;
    u32 word = n < WHOLE ? words[n / PER_WORD] >> (place * BITS - offset) : scattered<BITS>(words, n - WHOLE);
    float down = 1.0f / (1 << offset);  // a multiplication that is needed anyway saves a shift
    return fma2(biased(word, ((1 << BITS) - 1) << offset), twice(down), twice(-MAGIC * down - (1 << BITS) / 2));
}

// Calls `begin(step)`, then `use(step, slice, codes, scales)` for its slices, while the next codes are on their way.
// PREFETCH asks the L2 cache for a step more, which pays only where few warps fit on a processor.
// `words` and `scales` are the lane's first. They are asked for before the last kernel has finished.
template <int BITS, bool PREFETCH, class Begin, class Use>
INLINE void stream_width(const uint4* words, const uint2* scales, int first, int last, Begin begin, Use use) {
    constexpr int CHUNKS = BITS == 6 || BITS == 8 ? 2 : 1, VECTORS = BITS / CHUNKS;  // halves save registers
    uint4 coming[VECTORS];
    uint2 coming_scales[SCALES];
    words += first * BITS * 32, scales += first * SCALES * 8;
    auto request = [&](bool with_scales) {
        UNROLL for (int i = 0; i < VECTORS; i++, words += 32) coming[i] = load_once(words);
        UNROLL for (int i = 0; i < SCALES * with_scales; i++, scales += 8) coming_scales[i] = __ldg(scales);
    };
    if (first < last) request(true);
    wait_for_last_kernel();
    _Pragma("unroll 1") for (int step = first; step < last; step++) {
        begin(step);
        uint2 held_scales[SCALES];
        UNROLL for (int i = 0; i < SCALES; i++) held_scales[i] = coming_scales[i];
        UNROLL for (int chunk = 0; chunk < CHUNKS; chunk++) {
            u32 held[VECTORS * 4];
            UNROLL for (int i = 0; i < VECTORS; i++) reinterpret_cast<uint4*>(held)[i] = coming[i];
            if (chunk + 1 < CHUNKS || step + 1 < last) request(chunk + 1 == CHUNKS);
            if (PREFETCH && step + 3 < last) prefetch_lines(words + BITS * 32, 4 * VECTORS);
            UNROLL for (int i = 0; i < SLICES / CHUNKS; i++) {
                int slice = chunk * SLICES / CHUNKS + i;
                u32 decoded[16];
                UNROLL for (int n = 0; n < 16; n++) decoded[n] = codes<BITS>(held + i * BITS, n);
                use(step, slice, decoded, held_scales[slice * SLICE / GROUP]);
            }
        }
    }
}

// `four` holds the scales of a lane's rows.
INLINE u32 scaled(const u32* decoded, int n, uint2 four) {
    return fma2(decoded[n], __byte_perm(n & 4 ? four.y : four.x, 0, n & 1 ? 0x3232 : 0x1010), 0x80008000);
}

// ---- Products

// For few tokens, where there are fewer sums to scale than weights. `unscaled` holds those of the present group.
INLINE void accumulate_scaled(Sums& sums, Sums& unscaled, int slice, const u32* decoded, uint2 four, uint4 inputs) {
    UNROLL for (int i = 0; i < 8 * (slice * SLICE % GROUP == 0); i++) unscaled[i / 4][i % 4] = 0;
    accumulate(unscaled, decoded, inputs);
    UNROLL for (int i = 0; i < 8 * ((slice + 1) * SLICE % GROUP == 0); i++)
        sums[i / 4][i % 4] += unscaled[i / 4][i % 4] * widened((i & 4 ? four.y : four.x) >> (i & 2) * 8);
}

constexpr int MANY_SLOTS = 8 * MANY_TILES;
// Each step's inputs, in a ring. A lane's operand is one vector: no bank conflict. Warps may be a step apart, and each
// fetches two steps ahead, so it has four STAGES.
extern __shared__ __align__(128) uint4 staged[][MANY_TILES][SLICES][32];

// For many tokens, which the block's warps share. `source(place)` gives a lane's first vector of a token's inputs, or
// null, and `stream(begin, use)` runs `stream_width` from step 0 to `steps`.
template <int TILES, class Source, class Stream>
INLINE void multiply_staged(Sums (&sums)[TILES], int warp, int steps, Source source, Stream stream) {
    constexpr int COPIES = (TILES + MANY_WARPS - 1) / MANY_WARPS;
    const int lane = threadIdx.x % 32;
    const uint4* sources[COPIES];
    UNROLL for (int i = 0; i < COPIES; i++) {
        int tile = warp + i * MANY_WARPS;
        sources[i] = tile < TILES ? source(8 * tile + lane / 4) : nullptr;  // stale results are never stored
    }
    auto fetch = [&](int step) {
        UNROLL for (int i = 0; i < COPIES; i++)
            UNROLL for (int slice = 0; slice < SLICES; slice++) {
                u32 target = shared_address(&staged[step % STAGES][warp + i * MANY_WARPS][slice][lane]);
                if (sources[i] && step < steps)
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

    fetch(0), fetch(1);
    stream(
        [&](int step) {
            if (step == 0) publish(0);
            wait_for_all(step);
            publish(step + 1);
            fetch(step + 2);
        },
        [&](int step, int slice, const u32* decoded, uint2 four) {
            u32 weights[16];
            UNROLL for (int n = 0; n < 16; n++) weights[n] = scaled(decoded, n, four);
#if HOPPER
            accumulate_tiles(sums, weights, descriptor<sizeof(staged[0][0])>(staged[step % STAGES][0][slice]));
#else
            UNROLL for (int tile = 0; tile < TILES; tile++)
                accumulate(sums[tile], weights, staged[step % STAGES][tile][slice][lane]);
#endif
        });
}

// The sums of a lane's four rows, for one of its two tokens.
INLINE float4 own_rows(const Sums& sums, int token) {
    return make_float4(sums[0][token], sums[0][token + 2], sums[1][token], sums[1][token + 2]);
}
