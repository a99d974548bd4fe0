// What the kernels use of CUDA, for a C++ compiler. It includes nothing, which keeps the build short.

#define __device__
#define __global__
#define __grid_constant__
#define __launch_bounds__(...)
#define memcpy __builtin_memcpy

namespace shim {
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
constexpr u32 kSlotBytes = 512, kSharedBytes = 4 * kSlotBytes;

struct Index { u32 x; };
struct Place { Index thread, block, grid; char* shared; };
extern Place place;  // of the thread that runs
extern u64 steps;    // the clock

void yield();
u32 barrier(bool vote);  // gives kAny and kAll of the block's votes
constexpr u32 kAny = 1, kAll = 2;

// Other threads may run before each of these.
u32 load(const u32* word);
void store(u32* word, u32 value);
u32 increment(u32* word, u32 last);
u32 add(u32* word, u32 term);
u64 flip(u64* word, u64 bits);
void load_pair(const void* pair, u64& first, u64& second);
void store_pair(void* pair, u64 first, u64 second);

float from_half(u16 bits);
u16 to_half(float x, int fraction_bits);

template <class T, u32 Slot> T& shared() {
  static_assert(sizeof(T) <= kSlotBytes && kSlotBytes * Slot < kSharedBytes);
  return *(T*)(place.shared + kSlotBytes * Slot);
}
}  // namespace shim

#ifndef SHIM_RUNTIME
#define threadIdx shim::place.thread
#define blockIdx shim::place.block
#define gridDim shim::place.grid

struct alignas(16) uint4 { unsigned x, y, z, w; };

inline void __syncthreads() { shim::barrier(true); }
inline int __syncthreads_and(int vote) { return !!(shim::barrier(vote) & shim::kAll); }
inline int __syncthreads_or(int vote) { return !!(shim::barrier(vote) & shim::kAny); }
inline unsigned atomicInc(unsigned* word, unsigned last) { return shim::increment(word, last); }
inline long clock() { return shim::steps << 20; }
inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }
inline unsigned __umulhi(unsigned a, unsigned b) { return shim::u64(a) * b >> 32; }
inline float __fdividef(float a, float b) { return a / b; }
inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
template <class T> T min(T a, T b) { return a < b ? a : b; }
template <class T> T __ldcg(const T* address) { return *address; }
template <class T> void __stcg(T* address, T value) { *address = value; }
#endif
