// Pull, reduce, push: the kernel behind every collective.
//
// A launch carries tasks. A task is a length, perhaps 0, the addresses to read, in rank order, and the addresses
// to write. It is a reduction; with PREFIX, target i gets the reduction of sources 0 to i; with COPY there is
// one source, and ELEMENT only says how aligned it is. PAIRS tunes a reduction for two sources, and STRIPES
// has a grid work on all its tasks at once.
//
// Where ranks wait in the kernel, all launch the same grid:
//   1. ENTER: each block meets the block of the same number on every rank.
//   2. Run the tasks.
//   3. LEAVE: the blocks meet again.
// Where ranks wait on their streams (stream_flags.cuh):
//   1. GUARD, on a fixed executor, or ARRIVE, on every rank: decide whether to execute. If the tasks take
//      several launches, the others FOLLOW.
//   2. Run the tasks.
//   3. RELEASE the ranks' streams: by their flags, or in an ordinary call, which has no peers, by a counter.

constexpr uint32 kEnter = 1, kLeave = 2, kGuard = 4, kRelease = 8, kArrive = 16, kFollow = 32;
constexpr uint32 kInPlace = 64;  // of a reduction: every task's targets are its sources, listed once
constexpr uint32 kClear = 128;   // with ARRIVE

struct Work {
  Peers peers;
  Flags flags;
  uint32 duties, tiles;  // at least as many as the tasks have
  uint32 tick, unused;
  uint16 tile_shift, tasks, sources, targets;
  uint64 words[WORDS];  // with ENTER or LEAVE, each rank's flags; then the tasks
};

// The words of a task that come between its length and its targets.
__device__ uint32 listed_sources(const Work& work) { return work.duties & kInPlace ? 0 : work.sources; }

// A vector stays four words until it is used. Taking it apart would wait for it, before the next load has begun.
template <int Count> __device__ auto load(uint64 address, uint64 index) {
  if constexpr (sizeof(Pack<Count>) == 16) return __ldcg((const uint4*)address + index);
  else return ((const Pack<Count>*)address)[index];
}

template <int Count> __device__ void store(uint64 address, uint64 index, Pack<Count> value) {
  if constexpr (sizeof(Pack<Count>) == 16) __stcg((uint4*)address + index, reinterpret<uint4>(value));
  else ((Pack<Count>*)address)[index] = value;
}

// Reduce the packs first, first + kThreads, ... below end. A thread reads a pack from every source before
// it writes it to any target, so a target may be a source. It loads Unroll packs of Batch sources together.
template <int Count, int Batch, int Unroll>
__device__ void reduce(const Work& work, const uint64* sources, uint64 first, uint64 end) {
  const uint64* targets = sources + listed_sources(work);
  for (uint64 i = first; i < end; i += Unroll * kThreads) {
    Reduction<Count> totals[Unroll];
#pragma unroll 1
    for (uint32 base = 0; base < work.sources; base += Batch) {
      decltype(load<Count>(0, 0)) terms[Batch][Unroll];
#pragma unroll
      for (int b = 0; b < Batch; b++)
#pragma unroll
        for (int u = 0; u < Unroll; u++)
          if (base + b < work.sources && i + u * kThreads < end)
            terms[b][u] = load<Count>(sources[base + b], i + u * kThreads);
#pragma unroll
      for (int b = 0; b < Batch; b++)
#pragma unroll
        for (int u = 0; u < Unroll; u++)
          if (base + b < work.sources && i + u * kThreads < end) {
            totals[u].add(reinterpret<Pack<Count>>(terms[b][u]), base + b == 0);
            if (PREFIX) store(targets[base + b], i + u * kThreads, totals[u].result(base + b + 1));
          }
    }
    if (PREFIX) continue;
    Pack<Count> results[Unroll];
#pragma unroll
    for (int u = 0; u < Unroll; u++) results[u] = totals[u].result(work.sources);
#pragma unroll 1
    for (uint32 t = 0; t < work.targets; t++)
#pragma unroll
      for (int u = 0; u < Unroll; u++)
        if (i + u * kThreads < end) store(targets[t], i + u * kThreads, results[u]);
  }
}

template <class Unit>
__device__ void copy(const Work& work, const uint64* source, uint64 first, uint64 end) {
  constexpr int kInFlight = sizeof(Unit) >= 16 ? 4 : sizeof(Unit) == 8 ? 8 : 16;
  for (uint64 i = first; i < end; i += kInFlight * kThreads) {
    Unit units[kInFlight];
#pragma unroll
    for (int u = 0; u < kInFlight; u++)
      if (i + u * kThreads < end) units[u] = __ldcg((const Unit*)source[0] + i + u * kThreads);
#pragma unroll 1
    for (uint32 t = 1; t <= work.targets; t++)
#pragma unroll
      for (int u = 0; u < kInFlight; u++)
        if (i + u * kThreads < end) __stcg((Unit*)source[t] + i + u * kThreads, units[u]);
  }
}

__device__ void run_tile(const Work& work, const uint64* task, uint64 start) {
  const uint64 end = min(task[0], start + (1ull << work.tile_shift));
  uint32 address_bits = 0;
  for (uint32 i = 1; i <= listed_sources(work) + work.targets; i++) address_bits |= task[i];
  const uint64 vectors_end = (address_bits % 16 ? start : end) / 16;
  const uint64 vector = start / 16 + threadIdx.x, element = vectors_end * kPerVector + threadIdx.x;
#if COPY
  copy<uint4>(work, task + 1, vector, vectors_end);
  copy<Element>(work, task + 1, element, end / sizeof(Element));
#else
  // Four vector loads in flight a thread measure best; eight are slower.
  if constexpr (PAIRS && sizeof(Element) > 1) reduce<kPerVector, 2, 2>(work, task + 1, vector, vectors_end);
  else reduce<kPerVector, 4, 1>(work, task + 1, vector, vectors_end);
  reduce<1, 4, (sizeof(Element) < 16 ? 2 : 1)>(work, task + 1, element, end / sizeof(Element));
#endif
}

// The tasks are cut into tiles, numbered through. A block draws its next tile while it works on one, which
// keeps the blocks close together in memory and none idle at the end: 6% faster than fixed shares.
// With STRIPES the tiles form as many equal runs as there are tasks, and are drawn from each run in turn.
__device__ void run_tasks(const Work& work, const uint64* const tasks) {
  __shared__ uint32 drawn[2];
  const bool draws = work.flags.counters && work.tiles > gridDim.x;
  const uint32 stripe = STRIPES && work.tiles ? (work.tiles - 1) / work.tasks + 1 : 0;
  const uint32 tiles = STRIPES ? stripe * work.tasks : work.tiles;
  const uint64* task = tasks;
  uint32 left = work.tasks;
  for (uint32 tile = blockIdx.x, first = 0, turn = 0; tile < tiles; turn ^= 1) {
    // There are as many draws as tiles, so the last one wraps the counter to zero for the next launch.
    uint32 next = tile;
    if (draws && threadIdx.x == 0) next = atomicInc(work.flags.counters + kDraws, tiles - 1);
    if (STRIPES) tile = tile % work.tasks * stripe + tile / work.tasks, task = tasks, first = 0, left = work.tasks;
    for (uint32 count; left && tile - first >= (count = -(-int64(task[0]) >> work.tile_shift)); first += count, left--)
      task += 1 + listed_sources(work) + work.targets;
    if (left) run_tile(work, task, uint64(tile - first) << work.tile_shift);
    if (draws) {
      if (threadIdx.x == 0) drawn[turn] = next;
      __syncthreads();
      next = drawn[turn];
    }
    tile = next + gridDim.x;
  }
}

// Meet this block's namesakes. A flag only counts up, so a peer that is one meeting ahead does no harm.
template <bool Publish> __device__ bool meet(const Work& work, uint32 epoch) {
  const Peers& peers = work.peers;
  const uint32 peer = threadIdx.x, row = blockIdx.x * peers.size;
  bool met = true;
  if (Publish) __syncthreads();  // one thread's release then covers the whole block's writes
  if (peer < peers.size && peer != peers.rank) {
    uint32* theirs = (uint32*)work.words[peer] + row + peers.rank;
    const uint32* mine = (const uint32*)work.words[peers.rank] + row + peer;
    if (Publish) store_release(theirs, epoch);
    else store_relaxed(theirs, epoch);
    met = await(peers, peer, [&] { return int32(load_acquire(mine) - epoch) >= 0; });
  }
  return __syncthreads_and(met);
}

// Left to itself the compiler fits two blocks a multiprocessor if it nearly can, and spills with 2-byte elements.
constexpr int kLeastBlocks = !COPY && sizeof(Element) == 2;

extern "C" __global__ void __launch_bounds__(kThreads, kLeastBlocks) slices(const __grid_constant__ Work work) {
  const bool meets = work.duties & (kEnter | kLeave);
  BlockState state = work.peers.state ? work.peers.state[blockIdx.x] : BlockState{};

  // Safe to touch a peer's arrays: its kernel has begun, or it is READY or has arrived, so its stream's earlier work
  // is complete and visible. For the same reason this meeting has nothing to release.
  if (work.duties & kEnter && !state.aborted) state.aborted = !meet<false>(work, ++state.epoch);
  bool runs = !state.aborted;
  uint32 verdict = kSkip;
  if (work.duties & (kGuard | kArrive | kFollow)) {
    verdict = find_verdict(work.peers, work.flags, !(work.duties & kFollow), work.duties & kArrive, work.duties & kClear);
    runs = __syncthreads_or(verdict != kSkip);
  }
  if (runs) run_tasks(work, work.words + (meets ? work.peers.size : 0));
  // Safe to reuse x and read out: this kernel ends only when all its blocks have met their namesakes,
  // and those are all the blocks that any peer has.
  if (work.duties & kLeave && runs) state.aborted = !meet<true>(work, ++state.epoch);

  if (meets && threadIdx.x == 0) work.peers.state[blockIdx.x] = state;
  if (work.duties & kRelease) finish_round(work.peers, work.flags, verdict, work.tick);
}
