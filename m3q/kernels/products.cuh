// What the kernels that multiply by packed weights share. A warp owns 32 rows, as two A operands of m16n8k16.

#ifndef OPERAND
#define OPERAND TYPE  // of the tensor cores' operands, where it is not that of the layer's inputs
#endif

INLINE uint4 load_once(const uint4* place) {
    uint4 vector;
    asm volatile("ld.global.nc.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(vector.x), "=r"(vector.y), "=r"(vector.z), "=r"(vector.w) : "l"(place));
    return vector;
}

INLINE void mma(float (&sums)[4], const u32* a, u32 b0, u32 b1) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32." OPERAND "." OPERAND ".f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

typedef float Sums[2][4];  // of a lane's four rows, for two tokens

INLINE void accumulate(Sums& sums, const u32* weights, uint4 inputs) {
    UNROLL for (int tile = 0; tile < 2; tile++) mma(sums[tile], weights + 4 * tile, inputs.x, inputs.y);
    UNROLL for (int tile = 0; tile < 2; tile++) mma(sums[tile], weights + 8 + 4 * tile, inputs.z, inputs.w);
}
