// A kernel's part where ranks wait on their streams. No kernel waits for another process here.
//
// A rank's stream waits for a flag in host memory, which the executor's kernel sets when it has finished. A fixed
// executor launches once its stream has seen every flag READY, and makes them DONE. Otherwise the last to arrive
// executes:
//   1. Every rank launches the same grid, and has its stream wait for the round's bit behind it.
//   2. The first block flips the rank's bit in a mask: on in even rounds, and off in odd ones.
//   3. The grid that makes the mask full, or empty, does all the work. The others leave at once.
//   4. Its last block to finish writes the round's bit, EVEN or ODD, to every flag.
// No rank arrives again before it has seen that. A captured graph cannot know the round's parity, so its kernel
// CLEARs the rank's flag before step 2, which costs a trip over PCIe, and its stream waits for either bit.

constexpr uint32 kDone = 2, kEven = 1, kOdd = 2, kFlagStride = 16;
constexpr uint32 kAwaited = 1;  // the word after a rank's flag tells the watchdog for which bit it waits
constexpr uint32 kFinished = 0, kVerdict = 1, kDraws = 2, kClearUntil = 4;  // counters; the last has 64 bits
constexpr uint64 kAbortDelay = 1 << 20;  // nanoseconds, by more than which the abort word comes before any release
constexpr uint32 kSkip = 4;  // a verdict is this, or what to write to the flags; zero while there is none

struct Flags {
  uint32* flags;     // host words, one per rank
  uint32* progress;  // host word: it tells the watchdog that rounds complete, or with no peers is a counter
  uint32* counters;  // on this GPU
  uint64* arrivals;  // the mask: on this GPU, and shared by its ranks
};

// These three order the blocks of one grid, for which the GPU's scope is enough.
__device__ uint32 load_within_grid(const uint32* word) {
  uint32 value;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(word) : "memory");
  return value;
}

__device__ void store_within_grid(uint32* word, uint32 value, bool release) {
  if (release) asm volatile("st.release.gpu.global.u32 [%0], %1;" ::"l"(word), "r"(value) : "memory");
  else store_relaxed(word, value);
}

__device__ bool is_last_block(uint32* count) {
  const uint32 last = gridDim.x - 1;
  uint32 before;
  asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;" : "=r"(before) : "l"(count), "r"(last) : "memory");
  return before == last;
}

// Step 2. Return the verdict. The stream's earlier work has ended, so only a cleared flag needs a release.
__device__ uint32 arrive(const Peers& peers, const Flags& flags, bool clear) {
  uint32* flag = flags.flags + peers.rank * kFlagStride;
  const uint64 own = 1ull << peers.rank, all = ~0ull >> (64 - peers.size);
  if (clear) {
    store_relaxed(flag, 0);
    fence_system();  // or it could undo the executor's write
  }
  uint64 mask;
  asm volatile("atom.acquire.sys.global.xor.b64 %0, [%1], %2;" : "=l"(mask) : "l"(flags.arrivals), "l"(own) : "memory");
  mask ^= own;
  const uint32 bit = mask & own ? kEven : kOdd;
  store_relaxed(flag + kAwaited, bit);
  return mask == (bit == kEven ? all : 0) ? bit : kSkip;
}

// Reading a host word takes over a microsecond, so calls in quick succession rely on an earlier one's read.
__device__ uint32 is_aborted(const uint32* abort, const uint32* counters, uint64& clear_until) {
  const uint64 now = nanoseconds();
  clear_until = *(const uint64*)(counters + kClearUntil);
  if (clear_until - now - 1 < kAbortDelay) return 0;
  clear_until = now + kAbortDelay;
  return load_relaxed(abort);
}

// Return the grid's verdict, in its first threads. Once the watchdog has released the streams, the peers' arrays are
// not ours. A released rank that arrives again only undoes its own bit, so the abort word can be read meanwhile.
//
// Reads of one host word take a microsecond each, one after another, so the first block decides for all; no
// block is scheduled before it. A round's later launches do not `decide`, and find the verdict of its first.
__device__ uint32 find_verdict(const Peers& peers, const Flags& flags, bool decide, bool arrives, bool clear) {
  uint32 verdict = 0;
  if (threadIdx.x) return kSkip;
  if (decide && blockIdx.x == 0) {
    uint64 clear_until;
    const uint32 aborted = is_aborted(peers.abort, flags.counters, clear_until);
    verdict = arrives ? arrive(peers, flags, clear) : kDone;
    if (aborted) verdict = kSkip;
    else *(uint64*)(flags.counters + kClearUntil) = clear_until;
    store_within_grid(flags.counters + kVerdict, verdict, gridDim.x > 1 && verdict != kSkip);
  }
  while (!verdict) verdict = load_within_grid(flags.counters + kVerdict);
  return verdict;
}

// Step 4. Every block has read the verdict by the time that it is counted, so the last may clear it.
__device__ void finish_round(const Peers& peers, const Flags& flags, uint32 verdict, uint32 tick) {
  __syncthreads();  // one thread's release then covers the whole block's writes
  if (threadIdx.x || (gridDim.x > 1 && !is_last_block(flags.counters + kFinished))) return;
  if (verdict != kSkip) {
    fence_system();
    for (uint32 r = 0; r < peers.size; r++) store_relaxed(flags.flags + r * kFlagStride, verdict);
    store_relaxed(flags.progress, peers.size ? uint32(nanoseconds()) : tick);
  }
  flags.counters[kVerdict] = 0;
}
