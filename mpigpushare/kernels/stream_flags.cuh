// A kernel's part where ranks wait on their streams. No kernel waits for another process here.
//
// Each rank has a flag in host memory for each executor. It is READY while the rank's stream waits, until
// the executor's kernel has made it DONE. The executor is either fixed, and launches once its stream has
// seen every flag READY, or it is the last to arrive:
//   1. Every rank launches the same grid, and has its stream wait for DONE behind it.
//   2. The first block makes the rank's own flag READY, and then counts the rank as arrived.
//   3. The grid that completes the count does all the work. The others leave at once.
//   4. Its last block to finish makes every flag DONE.
// The count wraps to zero, and no rank arrives again before its flag is DONE. So no value depends on the
// number of the call, and a graph can replay it.

constexpr uint32 kReady = 1, kDone = 2, kFlagStride = 16;
constexpr uint32 kFinished = 0, kVerdict = 1, kDraws = 2;  // counters
constexpr uint32 kExecute = 1, kSkip = 2;                  // verdicts; zero while there is none

struct Flags {
  uint32* flags;     // host words, one per rank
  uint32* progress;  // host word that tells the watchdog that rounds complete
  uint32* counters;  // on this GPU
  uint32* arrivals;  // on this GPU, and shared by its ranks
};

// These three order the blocks of one grid, for which the GPU's scope is enough.
__device__ uint32 load_within_grid(const uint32* word) {
  uint32 value;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(word) : "memory");
  return value;
}

__device__ void store_within_grid(uint32* word, uint32 value) {
  asm volatile("st.release.gpu.global.u32 [%0], %1;" ::"l"(word), "r"(value) : "memory");
}

__device__ bool is_last_block(uint32* count) {
  const uint32 last = gridDim.x - 1;
  uint32 before;
  asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;" : "=r"(before) : "l"(count), "r"(last) : "memory");
  return before == last;
}

// Step 2. The release keeps this rank's READY before the executor's DONE, which it would otherwise undo.
__device__ bool is_last_rank(const Peers& peers, const Flags& flags) {
  const uint32 last = peers.size - 1;
  uint32 before;
  store_relaxed(flags.flags + peers.rank * kFlagStride, kReady);
  asm volatile("atom.acq_rel.sys.global.inc.u32 %0, [%1], %2;" : "=r"(before) : "l"(flags.arrivals), "r"(last) : "memory");
  return before == last;
}

// Say whether this grid executes. Once the watchdog has released the streams, the peers' arrays are not ours.
//
// Reads of one host word take a microsecond each, one after another, so the first block decides for all; no
// block is scheduled before it. A round's later launches do not `decide`, and find the verdict of its first.
__device__ bool executes(const Peers& peers, const Flags& flags, bool decide, bool arrive) {
  uint32 verdict = 0;
  if (threadIdx.x == 0) {
    if (decide && blockIdx.x == 0) {
      // The abort word is read last: a released rank arrives again, and may have completed the count.
      verdict = (!arrive || is_last_rank(peers, flags)) && !load_relaxed(peers.abort) ? kExecute : kSkip;
      store_within_grid(flags.counters + kVerdict, verdict);
    }
    while (!verdict) verdict = load_within_grid(flags.counters + kVerdict);
  }
  return __syncthreads_or(verdict == kExecute);
}

// Step 4. Every block has read the verdict by the time that it is counted, so the last may clear it.
__device__ void finish_round(const Peers& peers, const Flags& flags, bool executed) {
  __syncthreads();  // one thread's release then covers the whole block's writes
  if (threadIdx.x || (gridDim.x > 1 && !is_last_block(flags.counters + kFinished))) return;
  if (executed) {
    fence_system();
    for (uint32 r = 0; r < peers.size; r++) store_relaxed(flags.flags + r * kFlagStride, kDone);
    store_relaxed(flags.progress, uint32(nanoseconds()));
  }
  flags.counters[kVerdict] = 0;
}
