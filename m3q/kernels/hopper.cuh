// Hopper's asynchronous products, in which four warps share one read of the B operand. Each kernel has a fallback.

// Shared memory holds B as 8 × 8 blocks: 128 bytes from one to the next along a row, and TILE_BYTES between tiles.
template <int TILE_BYTES>
INLINE unsigned long long descriptor(const void* first_block) {
    return shared_address(first_block) % (1 << 18) / 16 | 128 / 16 << 16 | (TILE_BYTES / 16ull) << 32;
}

// Rewrites each slice's 32 vectors as four such blocks, each holding one word of every lane.
template <int SLICES>
INLINE void into_blocks(uint4 (&slices)[SLICES][32], int lane) {
    uint4 own[SLICES];
    UNROLL for (int i = 0; i < SLICES; i++) own[i] = slices[i][lane];
    __syncwarp();
    UNROLL for (int i = 0; i < SLICES; i++)
        asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
                     ::"r"(shared_address(&slices[i][lane])), "r"(own[i].x), "r"(own[i].y), "r"(own[i].z), "r"(own[i].w)
                     : "memory");
}

// The instruction names each of its sums, so there is a spelling for each number of tiles.
#define TILE(n) "+f"(sums[n][half][0]), "+f"(sums[n][half][1]), "+f"(sums[n][half][2]), "+f"(sums[n][half][3])
#define SUMS_2 TILE(0), TILE(1)
#define SUMS_4 SUMS_2, TILE(2), TILE(3)
#define SUMS_6 SUMS_4, TILE(4), TILE(5)
#define SUMS_7 SUMS_6, TILE(6)
#define SUMS_8 SUMS_7, TILE(7)
#define SUMS_9 SUMS_8, TILE(8)
#define SUMS_10 SUMS_9, TILE(9)
#define NAMES_2 "%5, %6, %7, %8, %9, %10, %11, %12"
#define NAMES_4 NAMES_2 ", %13, %14, %15, %16, %17, %18, %19, %20"
#define NAMES_6 NAMES_4 ", %21, %22, %23, %24, %25, %26, %27, %28"
#define NAMES_7 NAMES_6 ", %29, %30, %31, %32"
#define NAMES_8 NAMES_7 ", %33, %34, %35, %36"
#define NAMES_9 NAMES_8 ", %37, %38, %39, %40"
#define NAMES_10 NAMES_9 ", %41, %42, %43, %44"
#define WGMMA(tiles, tokens)                                                                                   \
    if constexpr (TILES == tiles)                                                                              \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #tokens "k16.f32." OPERAND "." OPERAND " {"               \
                 NAMES_##tiles "}, {%0, %1, %2, %3}, %4, 1, 1, 1, 0;"                                          \
                 : "+r"(a[0]), "+r"(a[1]), "+r"(a[2]), "+r"(a[3]), "+l"(b), SUMS_##tiles)

// What `accumulate` does, for all tiles at once. Other warps decode while these wait; waiting later gains nothing.
// The second 16 columns of B lie COLUMN_BYTES after the first.
template <int COLUMN_BYTES = 256, int TILES>
INLINE void accumulate_tiles(float (&sums)[TILES][2][4], const u32* weights, unsigned long long first_block) {
    u32 held[16];
    UNROLL for (int i = 0; i < 16; i++) asm volatile("" : "+r"(held[i] = weights[i]));  // ready before the fence
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
    UNROLL for (int product = 0; product < 4; product++) {
        u32* a = held + 4 * product;
        int half = product % 2;
        unsigned long long b = first_block + product / 2 * (COLUMN_BYTES / 16);
        WGMMA(2, 16); WGMMA(4, 32); WGMMA(6, 48); WGMMA(7, 56); WGMMA(8, 64); WGMMA(9, 72); WGMMA(10, 80);
    }
    asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;" ::: "memory");
    UNROLL for (int i = 0; i < 8 * TILES; i++) asm volatile("" : "+f"(sums[i / 8][i / 4 % 2][i % 4]));  // not read before
}
