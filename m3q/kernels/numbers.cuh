// Pairs of 16-bit numbers, and the experts' activation. The caller defines BF16 as 1, or as 0 for F16.

typedef unsigned int u32;
#define INLINE __device__ __forceinline__
#define UNROLL _Pragma("unroll")

#if BF16
#define TYPE "bf16"
constexpr float MAGIC = 128;  // from here to twice this, the type counts in ones: a code can be or-ed in
#else
#define TYPE "f16"
constexpr float MAGIC = 1024;
#endif

INLINE u32 pair(float low, float high) {
    u32 both;
    asm("cvt.rn." TYPE "x2.f32 %0, %1, %2;" : "=r"(both) : "f"(high), "f"(low));
    return both;
}

INLINE uint4 narrowed(const float (&eight)[8]) {
    return {pair(eight[0], eight[1]), pair(eight[2], eight[3]), pair(eight[4], eight[5]), pair(eight[6], eight[7])};
}

// For a constant that the type holds exactly. Unlike `pair`, the compiler folds it.
INLINE u32 twice(float value) {
    u32 bits = __float_as_uint(value);
    return 0x10001 * (BF16 ? bits >> 16 : (bits >> 16 & 0x8000) | (((bits & 0x7fffffff) - (112 << 23)) >> 13));
}

INLINE float widened(u32 half) {
    if (BF16) return __uint_as_float(half << 16);
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"((unsigned short)half));
    return value;
}

INLINE u32 fma2(u32 a, u32 b, u32 c) {
    u32 result;
    asm("fma.rn." TYPE "x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
    return result;
}

struct Activation {
    float alpha, beta, limit;

    INLINE float operator()(float gate, float up) const {
        // Comparisons, because fminf would turn a NaN into the limit.
        gate = gate > limit ? limit : gate;
        up = up > limit ? limit : up < -limit ? -limit : up;
        return __fdividef(gate, 1 + __expf(-alpha * gate)) * (up + beta);
    }
};
