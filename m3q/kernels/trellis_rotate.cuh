// Scales and rotates one slot's inputs, and writes them as the B operand that a kernel of `trellis.cu` reads.
// Each row is brought into range by a factor of its own, so inputs may be as large or as small as BF16 allows.

struct Row {
    const uint4* inputs;
    const uint4* scales;  // F16, and at most 1 in magnitude
    int steps;
    bool is_escape;
};

INLINE float widened_half(u32 half) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"((unsigned short)half));
    return value;
}

// ---- For `multiply_few`, where latency counts: a block has the row, and a thread 16 of its values.

// A thread has the four values at 4 × (thread % 8) in each of a step's four rings: those that meet in one product.
INLINE void rotate_in_registers(float (&values)[16], const Row& row) {
    const int first = threadIdx.x / 8 * 32 + threadIdx.x % 8;
    UNROLL for (int ring = 0; ring < 4; ring++) {
        uint2 four = {}, scales = {};
        if (threadIdx.x / 8 < row.steps) {
            four = reinterpret_cast<const uint2*>(row.inputs)[first + 8 * ring];
            scales = reinterpret_cast<const uint2*>(row.scales)[first + 8 * ring];
        }
        UNROLL for (int i = 0; i < 4; i++)
            values[4 * ring + i] =
                widened((&four.x)[i / 2] >> i % 2 * 16) * widened_half((&scales.x)[i / 2] >> i % 2 * 16);
    }
    UNROLL for (int gap = 1; gap < 16; gap *= 2)
        UNROLL for (int i = 0; i < 16; i++)
            if (!(i & gap)) {
                float low = values[i], high = values[i + gap];
                values[i] = low + high, values[i + gap] = low - high;
            }
    UNROLL for (int gap = 1; gap < 8; gap *= 2) {
        float sign = threadIdx.x & gap ? -1 : 1;
        UNROLL for (int i = 0; i < 16; i++) values[i] = fmaf(values[i], sign, __shfl_xor_sync(~0u, values[i], gap));
    }
}

// The largest magnitude in the block, or NaN if there is one.
INLINE float peak_of_block(const float (&values)[16]) {
    __shared__ u32 peaks[32];
    u32 peak = __float_as_uint(1e-30f);
    UNROLL for (int i = 0; i < 16; i++) peak = max(peak, __float_as_uint(values[i]) & 0x7fffffff);
    peak = __reduce_max_sync(~0u, peak);
    if (threadIdx.x % 32 == 0) peaks[threadIdx.x / 32] = peak;
    __syncthreads();
    return __uint_as_float(__reduce_max_sync(~0u, threadIdx.x % 32 < blockDim.x / 32 ? peaks[threadIdx.x % 32] : 0));
}

// The hashes' bytes will be multiplied as they are, so the projection is applied here instead: a pair of inputs becomes
// four 16-bit integers, kept as high and low signed bytes. A step is `[slice][high, low][ring]` vectors.
// Returns what one unit is worth.
INLINE float rotate_into_bytes(const Row& row, uint4* rotated) {
    float values[16];
    rotate_in_registers(values, row);
    const float unit = peak_of_block(values) * (row.is_escape ? 1.0f / 32000 : 2.0f / 32000), inverse = 1 / unit;
    const int step = threadIdx.x / 8, product = threadIdx.x % 8;
    UNROLL for (int ring = 0; ring < 4; ring++) {
        u32 high[2], low[2];
        UNROLL for (int half = 0; half < 2; half++) {
            float x = values[4 * ring + 2 * half] * inverse, y = values[4 * ring + 2 * half + 1] * inverse;
            u32 shifted[4];  // by 128, so that the high byte is right when the low one is read as signed
            UNROLL for (int i = 0; i < 4; i++) {
                float projected = coefficient(0, i) * x + coefficient(1, i) * y;
                if (row.is_escape) projected = i == 0 ? x : i == 1 ? y : 0;
                shifted[i] = __float_as_uint(projected + (12582912.0f + 128));  // from 1.5 × 2^23, F32 counts in ones
            }
            u32 first = __byte_perm(shifted[0], shifted[1], 0x5140);
            u32 second = __byte_perm(shifted[2], shifted[3], 0x5140);
            low[half] = __byte_perm(first, second, 0x5410) ^ 0x80808080;
            high[half] = __byte_perm(first, second, 0x7632);
        }
        uint2* place = reinterpret_cast<uint2*>(rotated + step * 32 + product / 2 * 8 + ring) + product % 2;
        if (step < row.steps) place[0] = make_uint2(high[0], high[1]), place[8] = make_uint2(low[0], low[1]);
    }
    return unit;
}

// ---- For `multiply_many`, where throughput counts: a warp has the row, and the tensor cores rotate it.

INLINE u32 half_pair(float low, float high) {
    u32 both;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(both) : "f"(high), "f"(low));
    return both;
}

// The exponent of the row's largest input.
INLINE int peak_exponent(const Row& row) {
    u32 peaks = 0;
    _Pragma("unroll 4") for (int i = threadIdx.x % 32; i < row.steps * 16; i += 32) {
        uint4 eight = __ldg(row.inputs + i);
        UNROLL for (int j = 0; j < 4; j++)
            asm("max." TYPE "x2 %0, %0, %1;" : "+r"(peaks) : "r"((&eight.x)[j] & 0x7fff7fff));
    }
    u32 peak = __reduce_max_sync(~0u, max(peaks & 0xffff, peaks >> 16));
    return max((int)(__float_as_uint(widened(peak)) >> 23) - 127, -100);
}

// A 16 × 16 piece of the Hadamard matrix, times `gain`, as an A operand. The functions give each row and each column
// its bits of an index into two steps' values. Each odd output also gets `shear` times the even one before it.
template <class Output, class Input>
INLINE void hadamard_piece(u32 (&piece)[4], float gain, float shear, Output of_row, Input of_column) {
    UNROLL for (int i = 0; i < 4; i++) {
        const int output = of_row(threadIdx.x % 32 / 4 + i % 2 * 8);
        float entries[2];
        UNROLL for (int member = 0; member < 2; member++) {
            const int input = of_column(threadIdx.x % 4 * 2 + member + i / 2 * 8);
            float entry = __popc(input & output & 126) % 2 ? -gain : gain;
            if (output % 2) entry *= input % 2 ? shear - 1 : shear + 1;
            entries[member] = (input ^ output) & 128 ? 0 : entry;
        }
        piece[i] = half_pair(entries[0], entries[1]);
    }
}

// Moves the four bits of `index` to these places.
template <int A, int B, int C, int D>
struct Bits {
    INLINE int operator()(int index) const {
        return (index & 1) << A | (index >> 1 & 1) << B | (index >> 2 & 1) << C | (index >> 3) << D;
    }
};

INLINE uint2 mma_halves(const u32 (&a)[4], u32 b0, u32 b1) {
    uint2 product;
    asm("mma.sync.aligned.m16n8k16.row.col.f16.f16.f16.f16 {%0, %1}, {%2, %3, %4, %5}, {%6, %7}, {%8, %8};"
        : "=r"(product.x), "=r"(product.y) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1), "r"(0));
    return product;
}

// Two steps at a time, in two products: one rotates along bits 0, 2, 3 and 5 of the index, and one along 1, 4 and 6.
// The first also undoes the shear of `project_sheared`: (a - 2b) x + b (y + 2x) is a x + b y.
// The bits are dealt so that a lane begins with a vector of the inputs, and ends with a vector of the B operand.
// A tile's step is `[half][8 slots][8 vectors]`, in the order of Hopper's 128-byte swizzle.
// Returns the factor and the addend that turn a sum of products into the true one.
INLINE float2 rotate_into_halves(const Row& row, uint4* tile, int slot) {
    const int lane = threadIdx.x % 32, exponent = peak_exponent(row);
    const float down = __uint_as_float(127 + 14 - exponent << 23);  // to below 2^15
    u32 first[4], second[4];
    hadamard_piece(first, 1.0f / 32, row.is_escape ? 0 : 2, Bits<0, 2, 3, 5>(), Bits<0, 3, 5, 2>());
    hadamard_piece(second, 1.0f / 8, 0, Bits<1, 4, 7, 6>(), Bits<4, 6, 7, 1>());
    const int read = (Bits<3, 5, 4, 6>()(lane % 16) + lane / 16 * 128) / 8;
    const int written = Bits<2, 3, 1, 4>()(lane % 16) / 2;
    tile += lane / 16 * MANY_TILES * TILE_VECTORS + written / 8 * 64 + slot * 8 + (written % 8 ^ slot);
    const u32 offsets = row.is_escape ? half_pair(ESCAPE_OFFSET, ESCAPE_OFFSET) : half_pair(SHEARED_OFFSET, OFFSET);
    float totals[4] = {};  // of the weights' offsets times the values, as these are rounded
    for (int step = 0; step < row.steps; step += 2 * ROTATED_AT_ONCE) {
        uint4 inputs[ROTATED_AT_ONCE] = {}, scales[ROTATED_AT_ONCE] = {};
        UNROLL for (int n = 0; n < ROTATED_AT_ONCE; n++)
            if (int place = 16 * step + 32 * n + read; place < 16 * row.steps)
                inputs[n] = __ldg(row.inputs + place), scales[n] = __ldg(row.scales + place);
        UNROLL for (int n = 0; n < ROTATED_AT_ONCE; n++) {
            u32 scaled[4];
            UNROLL for (int i = 0; i < 4; i++) {
                const u32 both = (&inputs[n].x)[i];
                const u32 halves = half_pair(widened(both) * down, widened(both >> 16) * down);
                asm("mul.f16x2 %0, %1, %2;" : "=r"(scaled[i]) : "r"(halves), "r"((&scales[n].x)[i]));
            }
            const uint2 even = mma_halves(first, scaled[0], scaled[2]), odd = mma_halves(first, scaled[1], scaled[3]);
            const uint2 low = mma_halves(second, even.x, odd.x), high = mma_halves(second, even.y, odd.y);
            const u32 rings[4] = {low.x, high.x, low.y, high.y};
            mma(totals, rings, offsets, offsets);
            if (step + 2 * n + lane / 16 < row.steps)
                tile[(step + 2 * n) * MANY_TILES * TILE_VECTORS] = make_uint4(rings[0], rings[1], rings[2], rings[3]);
        }
    }
    float total = totals[0] + totals[2];
    UNROLL for (int gap = 4; gap < 32; gap *= 2) total += __shfl_xor_sync(~0u, total, gap);
    const float unit = 32 * 8 / down;
    return make_float2(unit / SUBNORMAL, -total * unit);
}
