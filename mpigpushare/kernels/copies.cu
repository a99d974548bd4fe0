// Many copies in one launch, each between two arrays of any strides: packing, messages and planned exchanges.
//
// A task is four words: its bytes; its shape, which is a count of words for the source and one for the target, and its
// pair; and the two addresses. A contiguous end has no more words. A strided one has the byte at which to start,
// counted in C order; the bytes of its innermost run; and the length and stride of each axis outside that.
//
// With `counters` the launch is guarded by the abort word, and tells other ranks when it has finished:
//   1. For each pair, the first block clears a flag of this rank's, and counts the rank's arrival. Of the two ranks
//      the second to arrive runs the pair's tasks. A pair without a count always runs, as do the tasks of no pair.
//   2. Run the tasks.
//   3. The last block to finish sets the flags of the pairs that have run, and the clock.
// No kernel waits for another process: the ranks' streams wait for the flags.

constexpr uint32 kRuns = 6;  // the counters from here on say which pairs run, from pair 1
constexpr uint32 kHead = 4;  // words of a task

struct Pair {
  uint32* cleared;   // host word
  uint32* arrivals;  // on this GPU, and shared by the two ranks
  uint32* set[2];    // host words
};

struct Work {
  uint32* abort;
  uint32* counters;  // on this GPU
  uint32* clock;     // host word: it gets `tick`, or with pairs the time
  uint32 tick, tiles;  // at least as many as the tasks have
  uint16 tile_shift, tasks, pairs;
  uint64 words[WORDS];  // the pairs, and then the tasks
};

struct End {
  char* start;
  const uint64* words;
  uint32 count;

  __device__ char* at(uint64 byte) const {
    if (!count) return start + byte;
    byte += words[0];
    char* address = start + byte % words[1];
    uint64 rest = byte / words[1];
    for (uint32 w = 2; w + 2 < count; w += 2) {
      address += int64(rest % words[w]) * int64(words[w + 1]);
      rest /= words[w];
    }
    return address + int64(rest) * int64(words[count - 1]);
  }

  // A unit must divide this.
  __device__ uint32 address_bits() const {
    uint32 bits = uint64(start) | (count ? words[0] : 0);
    for (uint32 w = 1; w < count; w += 2) bits |= words[w];
    return bits;
  }
};

// Copy the whole units between two bytes.
template <class Unit> __device__ void copy(const End& source, const End& target, uint64 first, uint64 end) {
  constexpr int kInFlight = 4, kStep = kThreads * sizeof(Unit);
  for (uint64 i = first + threadIdx.x * sizeof(Unit); i + sizeof(Unit) <= end; i += kInFlight * kStep) {
    Unit units[kInFlight];
#pragma unroll
    for (int u = 0; u < kInFlight; u++)
      if (i + u * kStep + sizeof(Unit) <= end) units[u] = __ldcg((const Unit*)source.at(i + u * kStep));
#pragma unroll
    for (int u = 0; u < kInFlight; u++)
      if (i + u * kStep + sizeof(Unit) <= end) __stcg((Unit*)target.at(i + u * kStep), units[u]);
  }
}

__device__ uint32 source_words(const uint64* task) { return uint16(task[1]); }
__device__ uint32 target_words(const uint64* task) { return uint16(task[1] >> 16); }

__device__ void run_tile(const uint64* task, uint64 first, uint64 end) {
  const End source{(char*)task[2], task + kHead, source_words(task)};
  const End target{(char*)task[3], task + kHead + source.count, target_words(task)};
  const uint32 bits = source.address_bits() | target.address_bits() | 16, unit = bits & -bits;
  if (unit == 16) copy<uint4>(source, target, first, end);
  else if (unit == 8) copy<uint64>(source, target, first, end);
  else if (unit == 4) copy<uint32>(source, target, first, end);
  else if (unit == 2) copy<uint16>(source, target, first, end);
  copy<uint8>(source, target, unit == 1 ? first : end & ~uint64(unit - 1), end);
}

__device__ bool runs(const Work& work, uint32 pair) { return !pair || load_relaxed(work.counters + kRuns + pair - 1); }

__device__ void run_tasks(const Work& work) {
  const uint64* task = work.words + work.pairs * (sizeof(Pair) / 8);
  uint32 left = work.tasks;
  for (uint32 tile = blockIdx.x, first = 0; tile < work.tiles; tile += gridDim.x) {
    for (uint32 count; left && tile - first >= (count = -(-int64(task[0]) >> work.tile_shift)); first += count, left--)
      task += kHead + source_words(task) + target_words(task);
    const uint64 start = uint64(tile - first) << work.tile_shift;
    if (left && runs(work, task[1] >> 32)) run_tile(task, start, min(task[0], start + (1ull << work.tile_shift)));
  }
}

// Step 1 for one pair. Neither rank arrives again before its flag is set, so the count's parity says who is second.
__device__ bool is_second(const Pair& pair) {
  store_relaxed(pair.cleared, 0);
  if (!pair.arrivals) return true;
  fence_system();  // or it could undo the other rank's write
  uint32 before;
  asm volatile("atom.acquire.sys.global.add.u32 %0, [%1], 1;" : "=r"(before) : "l"(pair.arrivals) : "memory");
  return before & 1;
}

// Step 1. Return whether to go on. As in `find_verdict`, the first block decides for all.
__device__ bool begin(const Work& work) {
  uint32 verdict = 0;
  if (blockIdx.x == 0) {
    uint64 clear_until = 0;
    const bool aborted = __syncthreads_or(threadIdx.x == 0 && is_aborted(work.abort, work.counters, clear_until));
    if (!aborted && threadIdx.x < work.pairs)
      store_relaxed(work.counters + kRuns + threadIdx.x, is_second(((const Pair*)work.words)[threadIdx.x]));
    __syncthreads();
    if (threadIdx.x == 0) {
      if (!aborted) *(uint64*)(work.counters + kClearUntil) = clear_until;
      store_within_grid(work.counters + kVerdict, aborted ? kSkip : kDone, gridDim.x > 1);
    }
    return !aborted;
  }
  while (threadIdx.x == 0 && !verdict) verdict = load_within_grid(work.counters + kVerdict);
  return __syncthreads_or(verdict == kDone);
}

// Step 3.
__device__ void finish(const Work& work, bool has_run) {
  __syncthreads();  // one thread's release then covers the whole block's writes
  if (gridDim.x > 1 && !__syncthreads_or(threadIdx.x == 0 && is_last_block(work.counters + kFinished))) return;
  if (threadIdx.x == 0) work.counters[kVerdict] = 0;
  if (!has_run) return;
  if (threadIdx.x < work.pairs && runs(work, threadIdx.x + 1)) {
    const Pair& pair = ((const Pair*)work.words)[threadIdx.x];
    fence_system();
    store_relaxed(pair.set[0], 1);
    store_relaxed(pair.set[1], 1);
  }
  if (threadIdx.x == 0) {
    if (work.pairs) store_relaxed(work.clock, uint32(nanoseconds()));
    else store_release(work.clock, work.tick);
  }
}

extern "C" __global__ void __launch_bounds__(kThreads, 2) copies(const __grid_constant__ Work work) {
  const bool goes_on = !work.counters || begin(work);
  if (goes_on) run_tasks(work);
  if (work.counters) finish(work, goes_on);
}
