// Allreduce of a small array in one launch, with no barrier and no mapping of the user's arrays.
//
//   1. Each thread reads 16 bytes of x.
//   2. It pushes them into every peer's scratch as four packets of 4 data bytes and the block's epoch.
//      A packet is one 64-bit word, the largest unit that arrives whole, so it is its own flag.
//   3. It polls its own scratch for every peer's packets, reduces them in rank order and writes out.
//
// Epochs of odd and even parity use different slots. A rank can reach epoch e + 2 only after it has
// had every peer's packets of e + 1, which they sent after they had finished reading those of e.

constexpr uint32 kStampEvery = 1 << 16;

struct Work {
  Peers peers;
  const Element* x;
  Element* out;
  uint32 count;     // elements
  uint32 capacity;  // threads that the scratch has slots for
  uint64 scratch[WORDS];
};

struct alignas(16) PacketPair { uint64 first, second; };

__device__ void push(PacketPair* slot, uint32 first, uint32 second, uint32 epoch) {
  const uint64 stamp = uint64(epoch) << 32;
  asm volatile("st.relaxed.sys.global.v2.u64 [%0], {%1, %2};" ::"l"(slot), "l"(stamp | first), "l"(stamp | second)
               : "memory");
}

__device__ bool take(const PacketPair* slot, uint32& first, uint32& second, uint32 epoch) {
  uint64 a, b;
  asm volatile("ld.relaxed.sys.global.v2.u64 {%0, %1}, [%2];" : "=l"(a), "=l"(b) : "l"(slot) : "memory");
  first = a, second = b;
  return (a >> 32 == epoch) & (b >> 32 == epoch);
}

// A thread's two pairs lie `capacity` apart, so that a warp's accesses are contiguous.
__device__ PacketPair* slot_of(const Work& work, uint32 receiver, uint32 sender, uint32 epoch) {
  const uint32 set = (epoch & 1) * work.peers.size + sender;
  return (PacketPair*)work.scratch[receiver] + 2 * set * work.capacity + blockIdx.x * kThreads + threadIdx.x;
}

__device__ void send(const Work& work, uint32 receiver, uint32 sender, uint4 data, uint32 epoch) {
  PacketPair* slot = slot_of(work, receiver, sender, epoch);
  push(slot, data.x, data.y, epoch);
  push(slot + work.capacity, data.z, data.w, epoch);
}

__device__ bool receive(const Work& work, uint32 sender, uint4& data, uint32 epoch) {
  const PacketPair* slot = slot_of(work, work.peers.rank, sender, epoch);
  return take(slot, data.x, data.y, epoch) & take(slot + work.capacity, data.z, data.w, epoch);
}

// Steps 2 and 3. Return false if the job was aborted.
__device__ bool exchange(const Work& work, Vector& value, uint32 epoch) {
  constexpr int kBatch = 4;
  const uint32 rank = work.peers.rank, size = work.peers.size;
  const uint4 mine = reinterpret<uint4>(value);
  for (uint32 step = 1; step < size; step++)  // rotated, so that ranks begin with different peers
    send(work, rank + step - (rank + step < size ? 0 : size), rank, mine, epoch);

  Reduction<kPerVector> total;
  for (uint32 base = 0; base < size; base += kBatch) {
    uint4 terms[kBatch];
    uint32 late = 0;
    auto poll = [&] {  // a whole batch at once, so that the loads' latencies overlap
      bool all = true;
#pragma unroll
      for (int b = 0; b < kBatch; b++) {
        terms[b] = mine;
        if (base + b < size && base + b != rank && !receive(work, base + b, terms[b], epoch))
          all = false, late = base + b;
      }
      return all;
    };
    if (!await(work.peers, late, poll)) return false;
#pragma unroll
    for (int b = 0; b < kBatch; b++)
      if (base + b < size) total.add(reinterpret<Vector>(terms[b]), base + b == 0);
  }
  value = total.result(size);
  return true;
}

extern "C" __global__ void __launch_bounds__(kThreads, 1) packets(const __grid_constant__ Work work) {
  const uint32 first = (blockIdx.x * kThreads + threadIdx.x) * kPerVector;
  const bool whole = first + kPerVector <= work.count && (uint64(work.x) | uint64(work.out)) % 16 == 0;
  const BlockState state = work.peers.state[blockIdx.x];
  const uint32 epoch = state.epoch + 1;

  Vector value = {};
  if (whole) value = *(const Vector*)(work.x + first);
  else
#pragma unroll
    for (int i = 0; i < kPerVector; i++)
      if (first + i < work.count) value.at[i] = work.x[first + i];
  if (state.aborted) return;

  bool complete = true;
  if (first >= work.count) {
    // No peer writes this thread's slots now. Stamping both parities now and then bounds every slot's
    // age, so that no old packet passes for a new one after the epoch has wrapped.
    for (uint32 sender = 0; sender < work.peers.size && epoch % kStampEvery < 2; sender++)
      send(work, work.peers.rank, sender, {}, epoch);
  } else if ((complete = exchange(work, value, epoch))) {
    if (whole) *(Vector*)(work.out + first) = value;
    else
#pragma unroll
      for (int i = 0; i < kPerVector; i++)
        if (first + i < work.count) work.out[first + i] = value.at[i];
  }
  complete = __syncthreads_and(complete);
  if (threadIdx.x == 0) work.peers.state[blockIdx.x] = {epoch, !complete};
}
