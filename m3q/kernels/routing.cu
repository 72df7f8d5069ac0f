// What surrounds the experts' products.

#include "numbers.cuh"
#include "overlap.cuh"
#include "routing.cuh"

extern "C" __global__ __launch_bounds__(1024) void group_slots(
    const int* ids, const int* local_of, int stride, int experts, int slot_count, int size, int capacity, int* slots,
    int* matrices, int* padded_count) {
    wait_for_last_kernel();
    group({ids, local_of, stride, experts}, slot_count, size, capacity, slots, matrices, padded_count);
}

// Each token's weighted sum over those of its slots that are here. `vectors` is a row's length, in eights.
extern "C" __global__ void sum_slots(
    const int* ids, const int* local_of, int stride, int experts, const float* weights, int top_k, const uint4* rows,
    int vectors, uint4* outputs) {
    const Routing routing{ids, local_of, stride, experts};
    long long token = blockIdx.x;
    int vector = blockIdx.y * blockDim.x + threadIdx.x;
    take_turn();
    if (vector >= vectors) return;
    float sums[8] = {};
    _Pragma("unroll 4") for (int choice = 0; choice < top_k; choice++) {
        long long slot = token * top_k + choice;
        uint4 row = rows[slot * vectors + vector];
        float weight = weights[slot];
        bool is_here = routing.local(slot) >= 0;  // if not, nothing was written to the row
        UNROLL for (int i = 0; i < 8; i++)
            sums[i] += is_here ? weight * widened((&row.x)[i / 2] >> i % 2 * 16) : 0;
    }
    outputs[token * vectors + vector] = narrowed(sums);
}

// For a back end that leaves gate and up side by side. `pairs` is the width of each, in twos.
extern "C" __global__ void activate(const u32* gate_up, int pairs, float alpha, float beta, float limit, u32* outputs) {
    const Activation activation{alpha, beta, limit};
    long long slot = blockIdx.x;
    int place = blockIdx.y * blockDim.x + threadIdx.x;
    if (place >= pairs) return;
    u32 gate = gate_up[2 * slot * pairs + place], up = gate_up[(2 * slot + 1) * pairs + place];
    outputs[slot * pairs + place] =
        pair(activation(widened(gate), widened(up)), activation(widened(gate >> 16), widened(up >> 16)));
}
