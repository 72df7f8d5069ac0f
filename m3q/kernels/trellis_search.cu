// The Viterbi search of `formats/trellis/viterbi.py`, with the same results. It needs SM80.
//
// A block searches 16 rings at once. An m16n8k8 product gives the costs of 8 windows for all of them: the rings'
// (-2x, -2y, 1, 256), scaled by their row's weight w, times the windows' terms (a, b, (a² + b²) % 256, (a² + b²) / 256),
// added to the costs of the windows' origins. All are integers that the types hold exactly, unless a ring is mostly
// out of range. That leaves only the minimum to compute.
// The caller defines THREADS, BLOCKS, SEAM_STEPS and LARGEST_TARGET.

#include "numbers.cuh"
#include "trellis_code.cuh"

constexpr int RINGS = 16, ROWS = 4, STEPS = 64, WARPS = THREADS / 32;
constexpr float UNREACHABLE = 1e30f;

struct Code {
    int step_bits, state_bits;
    u32 multiplier;
    int first_term;

    INLINE int states() const { return 1 << state_bits; }
};

struct Target {
    u32 operand;    // w (-2x, -2y) in F16
    float squared;  // w (x² + y²), which the products leave out, and which is added to the costs before its step
};

__shared__ Target targets[STEPS][RINGS + 1];
__shared__ u32 units[ROWS][RINGS];  // w (1, 256) in F16
__shared__ int ends[RINGS], partial[WARPS][16][32];

// Costs are not negative, so they compare as integers, for which SM90 has a minimum of three.
INLINE void relax(int (&least)[2], const u32 (&rings)[2], u32 terms, const float (&origins)[4]) {
    float costs[4];
    asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%7, %8, %9, %10};"
        : "=f"(costs[0]), "=f"(costs[1]), "=f"(costs[2]), "=f"(costs[3])
        : "r"(rings[0]), "r"(rings[1]), "r"(terms), "f"(origins[0]), "f"(origins[1]), "f"(origins[2]), "f"(origins[3]));
    UNROLL for (int i = 0; i < 2; i++)
        least[i] = min(min(least[i], __float_as_int(costs[2 * i])), __float_as_int(costs[2 * i + 1]));
}

// From the costs `[state][ring]` before a step, to those after it, which lie next in memory. A warp's job is the 32
// states that differ in their top five bits alone. A lane has two rings and eight of them, which share their origins.
INLINE void advance(const Code& code, const uint4* terms, float* costs, int step, bool is_last) {
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, quarter = lane % 4, ring = lane / 4;
    u32 rings[2][2];  // a register of terms holds two sets of windows, and zeros here select one
    UNROLL for (int i = 0; i < 2; i++) {
        const u32 own = lane % 2 ? units[step % ROWS][ring + 8 * i] : targets[step][ring + 8 * i].operand;
        rings[0][i] = quarter < 2 ? own : 0, rings[1][i] = quarter < 2 ? 0 : own;
    }
    // Where there are fewer jobs than warps, several warps share a job's origins.
    const int job_bits = code.state_bits - 5, jobs = 1 << job_bits;
    const int origin_count = min(jobs, WARPS) * (1u << code.step_bits) / WARPS;
    const int first = (warp >> job_bits) * origin_count;
    for (int job = warp & jobs - 1; job < jobs; job += WARPS) {
        const int state = quarter * jobs + job;
        const uint4* own_terms = terms + (u32)(((job << code.step_bits) + first) * 16 + lane);
        int least[8][2];
        UNROLL for (int i = 0; i < 16; i++) least[i / 2][i % 2] = 0x7f000000;
        _Pragma("unroll 1") for (int origin = first; origin < first + origin_count; origin += 8, own_terms += 4 * 32) {
            const float* before =
                costs + (u32)(((state << code.step_bits) + origin & code.states() - 1) * RINGS + ring);
            UNROLL for (int i = 0; i < 4; i++, before += 2 * RINGS) {
                const float origins[4] = {before[0], before[RINGS], before[8], before[RINGS + 8]};
                const uint4 four = __ldg(own_terms + 32 * i);
                UNROLL for (int top = 0; top < 8; top++) relax(least[top], rings[top % 2], (&four.x)[top / 2], origins);
            }
        }
        if (jobs < WARPS) {
            UNROLL for (int i = 0; i < 16; i++) partial[warp][i][lane] = least[i / 2][i % 2];
            __syncthreads();
            if (first) break;
            for (int other = warp + jobs; other < WARPS; other += jobs)
                UNROLL for (int i = 0; i < 16; i++)
                    least[i / 2][i % 2] = min(least[i / 2][i % 2], partial[other][i][lane]);
        }
        float ahead[2];
        UNROLL for (int i = 0; i < 2; i++) ahead[i] = is_last ? 0 : targets[(step + 1) % STEPS][ring + 8 * i].squared;
        float* after = costs + (u32)((code.states() + state) * RINGS + ring);
        UNROLL for (int top = 0; top < 8; top++, after += 4 * jobs * RINGS)
            UNROLL for (int i = 0; i < 2; i++) after[8 * i] = __int_as_float(least[top][i]) + ahead[i];
    }
    __syncthreads();
}

// On the way back, each ring has a team of neighbouring threads.
constexpr int TEAM = THREADS / RINGS;

// The lowest index of the least cost, for all of the team.
template <class Cost>
INLINE int cheapest(int count, Cost cost) {
    unsigned long long best = ~0ull;
    _Pragma("unroll 4") for (int index = threadIdx.x % TEAM; index < count; index += TEAM)
        best = min(best, (unsigned long long)__float_as_uint(cost(index)) << 32 | index);
    UNROLL for (int gap = 1; gap < TEAM; gap *= 2) best = min(best, __shfl_xor_sync(~0u, best, gap));
    return (u32)best;
}

// The window by which the team's ring reached `state`, given the costs before that step.
INLINE int step_back(const Code& code, const float* costs, int step, int state) {
    const int ring = threadIdx.x / TEAM, first = state << code.step_bits, size = code.states() * RINGS;
    if (step >= 2)  // each step waits for the last, so it should not wait for memory too
        for (int i = 32 * threadIdx.x; i < size; i += 32 * THREADS)
            asm volatile("prefetch.global.L2 [%0];" ::"l"(costs - 2 * size + i));
    const u32 operand = targets[step][ring].operand;
    const int x = widened(operand), y = widened(operand >> 16), w = widened(units[step % ROWS][ring]);
    return first + cheapest(1 << code.step_bits, [&](int index) {
        const u32 hash = (first + index) * code.multiplier;
        const int a = project(hash, 0), b = project(hash, 1);
        return costs[(first + index & code.states() - 1) * RINGS + ring] + (a * (w * a + x) + b * (w * b + y));
    });
}

INLINE float on_grid(float value) {
    return value == value ? fminf(fmaxf(rintf(value), -LARGEST_TARGET), LARGEST_TARGET) : 0;
}

// `all_targets` is `[lists][ring_count][128]`, and list n has code n % batch. Each block has its own `[STEPS + 1]`
// `[most_states][RINGS]` of `scratch`: all costs are kept, so the way back needs no pointers.
extern "C" __global__ __launch_bounds__(THREADS, BLOCKS) void search(
    const float2* all_targets, const int* all_doublings, int lists, int ring_count, const Code* codes, int batch,
    const uint4* all_terms, float* scratch, int most_states, int* all_windows) {
    const int groups = (ring_count + RINGS - 1) / RINGS, ring = threadIdx.x / TEAM;
    float* const costs = scratch + (long long)blockIdx.x * (STEPS + 1) * most_states * RINGS;
    for (int group = blockIdx.x; group < lists * groups; group += gridDim.x) {
        const Code code = codes[group / groups % batch];
        const int count = min(RINGS, ring_count - group % groups * RINGS), size = code.states() * RINGS;
        const long long start = ((long long)(group / groups) * ring_count + group % groups * RINGS) * STEPS;
        const uint4* terms = all_terms + code.first_term;
        int* windows = all_windows + start;

        __syncthreads();
        for (int i = threadIdx.x; i < RINGS * STEPS; i += THREADS) {
            const float2 given = i < count * STEPS ? all_targets[start + i] : make_float2(0, 0);
            const float x = on_grid(given.x), y = on_grid(given.y);
            const float w = i < count * STEPS ? 1 << all_doublings[(start + i) / STEPS * ROWS + i % ROWS] : 1;
            targets[i % STEPS][i / STEPS] = {pair(-2 * w * x, -2 * w * y), w * (x * x + y * y)};
            if (i % STEPS < ROWS) units[i % STEPS][i / STEPS] = pair(w, 256 * w);
            auto octet = [](float value) { return min(max((int)value, -128), 127) & 0xff; };
            if (code.step_bits == ESCAPE_STEP && i < count * STEPS) windows[i] = octet(x) | octet(y) << 8;
        }
        if (code.step_bits == ESCAPE_STEP) continue;
        __syncthreads();

        for (int i = threadIdx.x; i < size; i += THREADS) costs[i] = targets[STEPS - SEAM_STEPS][i % RINGS].squared;
        __syncthreads();
        for (int done = 0; done < 2 * SEAM_STEPS; done++)
            advance(code, terms, costs + done * size, (STEPS - SEAM_STEPS + done) % STEPS, done + 1 == 2 * SEAM_STEPS);
        int state = cheapest(code.states(), [&](int end) { return costs[2 * SEAM_STEPS * size + end * RINGS + ring]; });
        for (int step = SEAM_STEPS - 1; step >= 0; step--)
            state = step_back(code, costs + (SEAM_STEPS + step) * size, step, state) & code.states() - 1;
        if (threadIdx.x % TEAM == 0) ends[ring] = state;
        __syncthreads();

        for (int i = threadIdx.x; i < size; i += THREADS)
            costs[i] = i / RINGS == ends[i % RINGS] ? targets[0][i % RINGS].squared : UNREACHABLE;
        __syncthreads();
        for (int step = 0; step < STEPS; step++) advance(code, terms, costs + step * size, step, step + 1 == STEPS);
        for (int step = STEPS - 1; step >= 0; step--) {
            const int window = step_back(code, costs + step * size, step, state);
            if (threadIdx.x % TEAM == 0 && ring < count) windows[ring * STEPS + step] = window;
            state = window & code.states() - 1;
        }
    }
}
