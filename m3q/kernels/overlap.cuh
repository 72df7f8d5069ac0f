// Programmatic dependent launch. From SM90 on, a kernel may start while the one before it still runs, and so hide its
// launch. `Library.launch` allows that with `overlaps`; otherwise these instructions do nothing.

// Call it before writing anything, or reading what the last kernel wrote. That must then not be read with `__ldg`,
// which the compiler may move ahead of this.
INLINE void wait_for_last_kernel() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Call it only after the wait, so that the next kernel may rely on all but this one having finished.
INLINE void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

INLINE void take_turn() { wait_for_last_kernel(), let_next_kernel_start(); }

// The warp asks the L2 cache for up to 32 lines of 128 bytes. `own` is the first vector, plus the lane.
INLINE void prefetch_lines(const uint4* own, int lines) {
    if (threadIdx.x % 32 < lines) asm volatile("prefetch.global.L2 [%0];" ::"l"(own + threadIdx.x % 32 * 7));
}
