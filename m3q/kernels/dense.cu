// Products with one matrix of WIDTH bits, for any number of tokens, from one copy of it. See `integer.cuh`.

#include "integer.cuh"

#define MATRIX const uint4 *words, const uint2 *scales, int units, int steps

// A lane's first words and scales of one unit, from a given step on.
struct Unit {
    const uint4* words;
    const uint2* scales;

    INLINE Unit(const uint4* all_words, const uint2* all_scales, long long step)
        : words(all_words + step * WIDTH * 32 + threadIdx.x % 32),
          scales(all_scales + step * SCALES * 8 + threadIdx.x % 32 / 4) {}
};

// Where memory is the limit. A block has one unit, and its warps share the columns, to keep many loads in flight.
template <int TILES>
INLINE void multiply_few(MATRIX, const uint4* inputs, int tokens, u32* outputs) {
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, warps = blockDim.x / 32;
    const int first = steps * warp / warps, count = steps * (warp + 1) / warps - first;
    const uint4* input = inputs + (lane / 4 * steps + first) * (STEP / 8) + lane % 4;
    uint4 held[TILES][SLICES] = {};
    Sums sums[TILES] = {}, unscaled[TILES];
    const Unit own(words, scales, (long long)blockIdx.x * steps + first);
    stream_width<WIDTH, false>(own.words, own.scales, 0, count,
        [&](int step) {
            UNROLL for (int tile = 0; tile < TILES; tile++)
                UNROLL for (int i = 0; i < SLICES; i++)
                    if (8 * tile + lane / 4 < tokens)
                        held[tile][i] = input[tile * steps * STEP + (step * SLICES + i) * 4];
        },
        [&](int, int slice, const u32* decoded, uint2 four) {
            UNROLL for (int tile = 0; tile < TILES; tile++)
                accumulate_scaled(sums[tile], unscaled[tile], slice, decoded, four, held[tile][slice]);
        });
    let_next_kernel_start();

    // By warp, token and four rows, padded against bank conflicts.
    const auto partial = reinterpret_cast<float4(*)[8 * TILES][8 + 1]>(staged);
    UNROLL for (int i = 0; i < 2 * TILES; i++)
        partial[warp][i / 2 * 8 + lane % 4 * 2 + i % 2][lane / 4] = own_rows(sums[i / 2], i % 2);
    __syncthreads();
    for (int place = threadIdx.x; place < 16 * tokens; place += blockDim.x) {
        float low = 0, high = 0;
        _Pragma("unroll 4") for (int other = 0; other < warps; other++) {
            const float2 two = reinterpret_cast<float2*>(partial[other][place / 16])[place % 16];
            low += two.x, high += two.y;
        }
        outputs[(place / 16 * units + blockIdx.x) * 16 + place % 16] = pair(low, high);
    }
}

extern "C" __global__ __launch_bounds__(32 * WARPS_FOR_8, 1) void multiply_8(
    MATRIX, const uint4* inputs, int tokens, u32* outputs) {
    multiply_few<1>(words, scales, units, steps, inputs, tokens, outputs);
}

extern "C" __global__ __launch_bounds__(32 * WARPS_FOR_16, 1) void multiply_16(
    MATRIX, const uint4* inputs, int tokens, u32* outputs) {
    multiply_few<2>(words, scales, units, steps, inputs, tokens, outputs);
}

// A block has MANY_WARPS units, MANY_SLOTS tokens, and one of `splits` runs of the columns.
template <int TILES>
INLINE void multiply_tiles(MATRIX, const uint4* inputs, int tokens, uint2* outputs, int splits) {
    const int lane = threadIdx.x % 32, warp = __shfl_sync(~0u, threadIdx.x / 32, 0);  // now known to be uniform
    const int unit = blockIdx.y / splits * MANY_WARPS + warp, split = blockIdx.y % splits;
    const int first = steps * split / splits, count = steps * (split + 1) / splits - first;
    const int first_token = blockIdx.x * MANY_SLOTS;
    const Unit own(words, scales, (long long)min(unit, units - 1) * steps + first);
    for (int step = 0; step < min(count, 2); step++) prefetch_lines(own.words + step * WIDTH * 32, 4 * WIDTH);
    take_turn();
    Sums sums[TILES] = {};
    multiply_staged(sums, warp, count,
        [&](int place) {
            const int token = first_token + place;
            return token < tokens ? inputs + (token * steps + first) * (STEP / 8) + lane % 4 : nullptr;
        },
        [&](auto begin, auto use) { stream_width<WIDTH, true>(own.words, own.scales, 0, count, begin, use); });
    if (unit >= units) return;
    UNROLL for (int i = 0; i < 2 * TILES; i++) {
        const int token = first_token + i / 2 * 8 + lane % 4 * 2 + i % 2;
        const int place = ((split * tokens + token) * units + unit) * 8 + lane / 4;
        const float4 four = own_rows(sums[i / 2], i % 2);
        if (token < tokens) outputs[place] = make_uint2(pair(four.x, four.y), pair(four.z, four.w));
    }
}

// Where the tensor cores count too. `outputs` is `[splits][tokens][rows]`, for `add_up` if splits > 1.
extern "C" __global__ __launch_bounds__(32 * MANY_WARPS, 1) void multiply_many(
    MATRIX, const uint4* inputs, int tokens, uint2* outputs, int splits) {
    start_barrier(32 * MANY_WARPS);
    if (tokens - blockIdx.x * MANY_SLOTS <= MANY_SLOTS / 2)
        multiply_tiles<MANY_TILES / 2>(words, scales, units, steps, inputs, tokens, outputs, splits);
    else multiply_tiles<MANY_TILES>(words, scales, units, steps, inputs, tokens, outputs, splits);
}

// `count` is the number of outputs, in eights. The order is fixed, so that results repeat exactly.
extern "C" __global__ void add_up(const uint4* partials, int splits, int count, uint4* outputs) {
    take_turn();
    const int place = blockIdx.x * blockDim.x + threadIdx.x;
    if (place >= count) return;
    float sums[8] = {};
    for (int first = 0; first < splits; first += 8) {
        uint4 loaded[8] = {};  // all at once, to wait for memory only once
        UNROLL for (int n = 0; n < 8; n++)
            if (first + n < splits) loaded[n] = partials[(first + n) * count + place];
        UNROLL for (int n = 0; n < 8; n++)
            UNROLL for (int i = 0; i < 8; i++) sums[i] += widened((&loaded[n].x)[i / 2] >> i % 2 * 16);
    }
    outputs[place] = narrowed(sums);
}

// Writes the weights as a plain matrix, for cuBLAS. A warp has one step of one unit.
extern "C" __global__ void decode(MATRIX, uint4* weights) {
    const int lane = threadIdx.x % 32, tile = (blockIdx.x * blockDim.x + threadIdx.x) / 32;
    if (tile >= units * steps) return;
    uint4* target = weights + ((tile / steps * 32 + lane / 4 * 4) * steps + tile % steps) * (STEP / 8) + lane % 4;
    const Unit own(words, scales, tile);
    const auto write = [&](int, int slice, const u32* decoded, uint2 four) {
        UNROLL for (int row = 0; row < 4; row++) {
            const auto two = [&](int n) { return scaled(decoded, row / 2 * 4 + row % 2 + n, four); };
            target[row * steps * (STEP / 8) + slice * 4] = make_uint4(two(0), two(2), two(8), two(10));
        }
    };
    stream_width<WIDTH, false>(own.words, own.scales, 0, 1, [](int) {}, write);
}
