// From the router's choices to tasks. A slot is one choice of one token: `token * top_k + choice`.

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
INLINE void group(
    Routing routing, int slot_count, int size, int capacity, int* slots, int* matrices, int* padded_count) {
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
