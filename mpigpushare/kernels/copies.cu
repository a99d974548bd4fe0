// Many copies in one launch, each between two arrays of any strides: packing, messages and planned exchanges.
//
// A task is four words: its bytes; its shape, which is a count of words for the source and one for the target, and its
// pair; and the two addresses. A contiguous end has no more words. A strided one has the byte at which to start,
// counted in C order; the bytes of its innermost run; and the length and stride of each axis outside that.
// The tasks are cut into tiles, numbered through. A tile is one warp's, so one block runs many small tasks at once.
//
// With `counters` the launch is guarded by the abort word, and tells other ranks when it has finished:
//   1. For each pair, the first block clears a flag of this rank's, and counts the rank's arrival. Of the two ranks
//      the second to arrive runs the pair's tasks. A pair without a count always runs, as do the tasks of no pair.
//   2. Run the tasks.
//   3. The last block to finish sets the flags of the pairs that have run, and the counter.
// In steps 1 and 3, thread i deals with pair i, and thread 0 with the tasks of no pair and the counter.
// No kernel waits for another process: the ranks' streams wait for the flags.

constexpr uint32 kPairVerdicts = 6;  // the counters from here on, from pair 1
constexpr uint32 kHead = 4;          // words of a task
constexpr uint32 kLanes = 32, kWarps = kThreads / kLanes, kInFlight = 4;
constexpr uint64 kPassBytes = kInFlight * kLanes * 16;  // the most that a warp has in flight

using Addresses = uint64[kInFlight];

struct Pair {
  uint32* cleared;   // host word
  uint32* arrivals;  // on this GPU, and shared by the two ranks
  uint32* set[2];    // host words
};

struct Work {
  uint32* abort;
  uint32* counters;  // on this GPU
  uint32* counter;   // host word: it gets `tick`, or with pairs the time
  uint32 tick, tiles;  // at least as many as the tasks have
  uint16 tile_shift, tasks, pairs;
  uint16 spreads;  // whether neighbouring tiles go to different blocks, so that all share a slow task
  uint64 words[WORDS];  // the pairs, and then the tasks
};

// Where in a pass a thread's unit lies.
__device__ uint32 offset_of(uint32 u, uint32 unit) { return (u * kLanes + threadIdx.x % kLanes) * unit; }

// The source or the target of a task.
struct End {
  uint64 address;
  const uint64* words;
  uint32 count;

  // A unit must divide this.
  __device__ uint32 address_bits() const {
    uint32 bits = address;
#pragma unroll 1
    for (uint32 w = 1; w < count; w += 2) bits |= words[w] | words[0];
    return bits;
  }

  // Find the thread's units in the pass that begins at the `first` byte. Whenever an axis wraps, the address jumps by
  // the next one's stride less its own extent. Only `first` is divided: a unit's offset is a carry into it.
  __device__ void locate(uint64 first, uint32 unit, Addresses& addresses) const {
    uint32 carries[kInFlight];
    if (count) first += words[0];
    uint64 base = address + first, length = count ? words[1] : 0, stride = 1;
#pragma unroll
    for (uint32 u = 0; u < kInFlight; u++) addresses[u] = carries[u] = offset_of(u, unit);
#pragma unroll 1
    for (uint32 w = 2; w < count; w += 2) {
      const uint64 wraps = first / length, jump = words[w + 1] - length * stride;
      // A longer axis wraps at most once in a pass, and so does this period, at the same place.
      const uint32 period = min(length, kPassBytes);
      const uint32 phase = period - min(length - (first - wraps * length), kPassBytes);
      const uint32 inverse = __fdividef(0x1.0004p31f, period);  // rounded up, and exact for dividends below 2^13
#pragma unroll
      for (uint32 u = 0; u < kInFlight; u++) {
        carries[u] = __umulhi(2 * (phase + carries[u]), inverse);
        addresses[u] += carries[u] * jump;
      }
      base += wraps * jump;
      first = wraps, length = words[w], stride = words[w + 1];
    }
#pragma unroll
    for (uint32 u = 0; u < kInFlight; u++) addresses[u] += base;
  }
};

template <class Unit> __device__ void move(const Addresses& from, const Addresses& to, uint32 nbytes) {
  Unit units[kInFlight] = {};  // or the compiler keeps those of every width from pass to pass
#pragma unroll
  for (uint32 u = 0; u < kInFlight; u++)
    if (offset_of(u, sizeof(Unit)) < nbytes) units[u] = __ldcg((const Unit*)from[u]);
#pragma unroll
  for (uint32 u = 0; u < kInFlight; u++)
    if (offset_of(u, sizeof(Unit)) < nbytes) __stcg((Unit*)to[u], units[u]);
}

__device__ uint32 source_words(const uint64* task) { return uint16(task[1]); }
__device__ uint32 target_words(const uint64* task) { return uint16(task[1] >> 16); }

// Copy in the widest unit that both ends allow, and then the bytes that make no whole unit.
__device__ void run_tile(const uint64* task, uint64 first, uint32 nbytes) {
  const End source{task[2], task + kHead, source_words(task)};
  const End target{task[3], task + kHead + source.count, target_words(task)};
  const uint32 bits = source.address_bits() | target.address_bits() | 16;
#pragma unroll 1
  while (nbytes) {
    const uint32 unit = nbytes < (bits & -bits) ? 1 : bits & -bits;
    const uint32 now = min(nbytes & -unit, kInFlight * kLanes * unit);
    Addresses from, to;
    source.locate(first, unit, from);
    target.locate(first, unit, to);
    if (unit == 16) move<uint4>(from, to, now);
    else if (unit == 4) move<uint32>(from, to, now);
    else if (unit == 8) move<uint64>(from, to, now);
    else if (unit == 2) move<uint16>(from, to, now);
    else move<uint8>(from, to, now);
    first += now, nbytes -= now;
  }
}

// Step 2.
__device__ void run_tasks(const Work& work, const bool* runs) {
  const uint64* task = work.words + work.pairs * (sizeof(Pair) / 8);
  const uint32 warp = threadIdx.x / kLanes;
  uint32 tile = work.spreads ? warp * gridDim.x + blockIdx.x : blockIdx.x * kWarps + warp;
#pragma unroll 1
  for (uint32 left = work.tasks, first = 0; tile < work.tiles; tile += kWarps * gridDim.x) {
#pragma unroll 1
    for (uint32 count; left && tile - first >= (count = -(-int64(task[0]) >> work.tile_shift)); first += count, left--)
      task += kHead + source_words(task) + target_words(task);
    const uint64 start = uint64(tile - first) << work.tile_shift;
    if (left && (!work.counters || runs[task[1] >> 32]))
      run_tile(task, start, min(task[0] - start, 1ull << work.tile_shift));
  }
}

__device__ const Pair& own_pair(const Work& work) { return ((const Pair*)work.words)[threadIdx.x - 1]; }
__device__ uint32* own_verdict(const Work& work) {
  return work.counters + (threadIdx.x ? kPairVerdicts + threadIdx.x - 1 : kVerdict);
}

// Neither rank arrives again before its flag is set, so the count's parity says who is second.
__device__ bool is_second(const Pair& pair) {
  store_relaxed(pair.cleared, 0);
  if (!pair.arrivals) return true;
  fence_system();  // or it could undo the other rank's write
  uint32 before;
  asm volatile("atom.acquire.sys.global.add.u32 %0, [%1], 1;" : "=r"(before) : "l"(pair.arrivals) : "memory");
  return before & 1;
}

// Step 1. Return whether the thread's pair runs. As in `find_verdict`, the first block decides for all.
__device__ bool begin(const Work& work) {
  uint32 verdict = 0;
  if (blockIdx.x == 0) {
    uint64 clear_until;
    const bool aborted = __syncthreads_or(threadIdx.x == 0 && is_aborted(work.abort, work.counters, clear_until));
    if (threadIdx.x > work.pairs) return false;
    verdict = !aborted && (threadIdx.x == 0 || is_second(own_pair(work))) ? kDone : kSkip;
    if (gridDim.x > 1) store_within_grid(own_verdict(work), verdict, threadIdx.x && verdict == kDone);
    if (threadIdx.x == 0 && !aborted) *(uint64*)(work.counters + kClearUntil) = clear_until;
  }
  while (threadIdx.x <= work.pairs && !verdict) verdict = load_within_grid(own_verdict(work));
  return verdict == kDone;
}

// Step 3. Every block has read the verdicts by the time that it is counted, so the last may clear them.
__device__ void release(const Work& work, bool has_run) {
  __syncthreads();  // one thread's release then covers the whole block's writes
  if (gridDim.x > 1 && !__syncthreads_or(threadIdx.x == 0 && is_last_block(work.counters + kFinished))) return;
  if (has_run) {
    if (threadIdx.x || !work.pairs) fence_system();
    if (threadIdx.x == 0) store_relaxed(work.counter, work.pairs ? uint32(nanoseconds()) : work.tick);
    else for (uint32* flag : own_pair(work).set) store_relaxed(flag, 1);
  }
  if (gridDim.x > 1 && threadIdx.x <= work.pairs) *own_verdict(work) = 0;
}

extern "C" __global__ void __launch_bounds__(kThreads, 2) copies(const __grid_constant__ Work work) {
  __shared__ bool runs[kThreads];
  if (work.counters) {
    runs[threadIdx.x] = begin(work);
    __syncthreads();
  }
  run_tasks(work, runs);
  if (work.counters) release(work, runs[threadIdx.x]);
}
