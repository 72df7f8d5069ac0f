// What surrounds the experts' products. A slot is one choice of one token: `token * top_k + choice`.

#include "numbers.cuh"

struct Routing {
    const int* ids;
    const int* local_of;  // by global id; -1 for an expert that is elsewhere
    int stride, experts;  // a stride of two reads the low halves of I64 ids

    INLINE int local(int slot) const {
        int id = ids[slot * stride];
        return (u32)id < experts ? local_of[id] : -1;  // a padding row may hold any id
    }
};

// Sorts the slots into tasks of `size`, padded with `slot_count`. Unused tasks get the matrix -1. One block does it.
extern "C" __global__ __launch_bounds__(1024) void group_slots(
    const int* ids, const int* local_of, int stride, int experts, int slot_count, int size, int capacity, int* slots,
    int* matrices, int* padded_count) {
    const Routing routing{ids, local_of, stride, experts};
    __shared__ int counts[1024], warp_totals[32];
    int self = threadIdx.x, lane = self % 32, first = self < slot_count ? routing.local(self) : -1;
    auto local = [&](int slot) { return slot == self ? first : routing.local(slot); };
    counts[self] = 0;
    __syncthreads();
    _Pragma("unroll 4") for (int slot = self; slot < slot_count; slot += blockDim.x)
        if (int matrix = local(slot); matrix >= 0) atomicAdd(&counts[matrix], 1);
    __syncthreads();

    int count = counts[self], tasks = (count + size - 1) / size, end = tasks;
    UNROLL for (int gap = 1; gap < 32; gap *= 2) {
        int earlier = __shfl_up_sync(~0u, end, gap);
        if (lane >= gap) end += earlier;
    }
    if (lane == 31) warp_totals[self / 32] = end;
    __syncthreads();
    int warp_total = lane < blockDim.x / 32 ? warp_totals[lane] : 0, total = __reduce_add_sync(~0u, warp_total);
    end += __reduce_add_sync(~0u, lane < self / 32 ? warp_total : 0);
    counts[self] = (end - tasks) * size;
    for (int task = end - tasks; task < end; task++) matrices[task] = self;
    for (int task = total + self; task < capacity; task += blockDim.x) matrices[task] = -1;
    for (int place = self; place < total * size; place += blockDim.x) slots[place] = slot_count;
    if (self == 0) *padded_count = total * size;
    __syncthreads();
    _Pragma("unroll 4") for (int slot = self; slot < slot_count; slot += blockDim.x)
        if (int matrix = local(slot); matrix >= 0) slots[atomicAdd(&counts[matrix], 1)] = slot;
}

// Each token's weighted sum over those of its slots that are here. `vectors` is a row's length, in eights.
extern "C" __global__ void sum_slots(
    const int* ids, const int* local_of, int stride, int experts, const float* weights, int top_k, const uint4* rows,
    int vectors, uint4* outputs) {
    const Routing routing{ids, local_of, stride, experts};
    long long token = blockIdx.x;
    int vector = blockIdx.y * blockDim.x + threadIdx.x;
    if (vector >= vectors) return;
    float sums[8] = {};
    _Pragma("unroll 4") for (int choice = 0; choice < top_k; choice++) {
        long long slot = token * top_k + choice;
        uint4 row = __ldg(rows + slot * vectors + vector);
        float weight = __ldg(weights + slot);
        bool is_here = routing.local(slot) >= 0;  // if not, nothing was written to the row
        UNROLL for (int i = 0; i < 8; i++)
            sums[i] += is_here ? weight * widened((&row.x)[i / 2] >> i % 2 * 16) : 0;
    }
    outputs[token * vectors + vector] =
        make_uint4(pair(sums[0], sums[1]), pair(sums[2], sums[3]), pair(sums[4], sums[5]), pair(sums[6], sums[7]));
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
