// How a kernel waits for other ranks. Every flag has system scope: peers are other processes, on any GPU.

constexpr int kThreads = 512;
constexpr uint32 kCyclesPerLook = 1 << 22;  // a few milliseconds
constexpr uint32 kLooksPerAbortCheck = 16;   // reading host memory is slow, and delays the waiter

// What one block remembers between launches. It lives on the GPU, so a replayed graph counts too.
struct alignas(8) BlockState {
  uint32 epoch;    // may wrap
  uint32 aborted;  // once set, queued launches return at once
};

// The start of the argument of every kernel that deals with peers.
struct Peers {
  uint32* abort;      // host word that the watchdog sets
  uint32* stalled;    // host words, one per peer, that tell the watchdog who is awaited, and for how long
  BlockState* state;  // one per block
  uint32 rank, size;
};

__device__ uint32 load_relaxed(const uint32* flag) {
  uint32 value;
  asm volatile("ld.relaxed.sys.global.u32 %0, [%1];" : "=r"(value) : "l"(flag) : "memory");
  return value;
}

__device__ uint32 load_acquire(const uint32* flag) {
  uint32 value;
  asm volatile("ld.acquire.sys.global.u32 %0, [%1];" : "=r"(value) : "l"(flag) : "memory");
  return value;
}

__device__ void store_relaxed(uint32* flag, uint32 value) {
  asm volatile("st.relaxed.sys.global.u32 [%0], %1;" ::"l"(flag), "r"(value) : "memory");
}

__device__ void store_release(uint32* flag, uint32 value) {
  asm volatile("st.release.sys.global.u32 [%0], %1;" ::"l"(flag), "r"(value) : "memory");
}

__device__ void fence_system() { asm volatile("fence.acq_rel.sys;" ::: "memory"); }

__device__ uint64 nanoseconds() {
  uint64 now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

// Poll until `arrived` holds; return false if the job was aborted first. A trap instead would take
// down every client of an MPS server. `arrived` may change `peer`, the rank that is awaited.
//
// The watchdog is told how long the wait has lasted, in units of 2^20 ns, plus one. All blocks of a stuck
// grid agree on that, whatever their epochs.
template <class Test> __device__ bool await(const Peers& peers, const uint32& peer, Test arrived) {
  uint64 start = 0;
  for (uint32 since = clock(), looks = 0; !arrived();) {
    if (uint32(clock()) - since < kCyclesPerLook) continue;
    since = clock();
    const uint64 now = nanoseconds();
    if (!start) start = now;
    store_relaxed(peers.stalled + peer, 1 + uint32((now - start) >> 20));
    if (++looks % kLooksPerAbortCheck == 0 && load_relaxed(peers.abort)) return false;
  }
  return true;
}
