// A block's barrier whose halves are apart. With `__syncthreads`, the tensor cores ran dry at every step.

__shared__ unsigned long long barrier;

INLINE u32 shared_address(const void* place) { return __cvta_generic_to_shared(place); }

INLINE void start_barrier(int threads) {
    if (threadIdx.x == 0) asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(&barrier)), "r"(threads));
    __syncthreads();
}

INLINE void arrive() {
    asm volatile("{.reg .b64 state; mbarrier.arrive.shared.b64 state, [%0];}" ::"r"(shared_address(&barrier)) : "memory");
}

#if HOPPER
#define WAIT "try_wait"  // which sleeps
#else
#define WAIT "test_wait"
#endif

// Until every thread has arrived for the nth time, counting from 0. Call it between one's own arrivals.
INLINE void wait_for_all(int n) {
    asm volatile("{.reg .pred done; again: mbarrier." WAIT ".parity.shared.b64 done, [%0], %1; @!done bra again;}"
                 ::"r"(shared_address(&barrier)), "r"(n % 2) : "memory");
    __syncwarp();
}
