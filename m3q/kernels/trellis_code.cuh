// The projection of `formats/trellis/code.py`, from a hash's four signed bytes to a pair of integers.

constexpr int ESCAPE_STEP = 16;  // the bits of a pair of I8 weights
// An integer from 0 to 2,047, read as F16, is itself times this: subnormals and the first binade have one spacing, and
// tensor cores flush neither. So integers become operands by an offset alone, and the sums are corrected for it.
constexpr float SUBNORMAL = 1.0f / (1 << 24);

// (1, 0, 1, -1) for the pair's first member, and (0, 1, 1, 1) for its second.
INLINE constexpr int coefficients(int member) { return member ? 0x01010100 : 0xff010001; }
INLINE constexpr int coefficient(int member, int byte) { return (signed char)(coefficients(member) >> 8 * byte); }

INLINE int project(u32 hash, int member) { return __dp4a((int)hash, coefficients(member), 0); }

// The pair (a, b) as the halves (a - 2b + SHEARED_OFFSET, b + OFFSET) of one word, in two instructions. Sheared like
// this, each byte's coefficient in the whole word fits 16 bits: 1, 65536 - 2, 65536 - 1 and 65536 - 3.
constexpr int SHEARED_OFFSET = 896, OFFSET = 384;  // which bring the halves above zero

INLINE u32 project_sheared(u32 hash) {
    u32 halves;
    asm("{.reg .b32 low; dp2a.lo.u32.s32 low, 0xfffe0001, %1, %2; dp2a.hi.u32.s32 %0, 0xfffdffff, %1, low;}"
        : "=r"(halves) : "r"(hash), "r"(OFFSET << 16 | SHEARED_OFFSET));
    return halves;
}
