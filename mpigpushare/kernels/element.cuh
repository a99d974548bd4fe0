// The arithmetic of one element type and one operation. It must match transport/reducer.py bit for bit.
//
// ELEMENT is the stored type and OPERATION one of the names below. No header is included, so NVRTC
// needs no toolkit beside it.

using uint8 = unsigned char;
using uint16 = unsigned short;
using uint32 = unsigned int;
using uint64 = unsigned long long;
using int8 = signed char;
using int16 = short;
using int32 = int;
using int64 = long long;
using float32 = float;
using float64 = double;
struct float16 { uint16 bits; };
struct bfloat16 { uint16 bits; };
template <class Real> struct alignas(2 * sizeof(Real)) Complex { Real re, im; };
using complex64 = Complex<float>;
using complex128 = Complex<double>;

enum class Operation { sum, prod, min, max, avg, scaled_sum, band, bor, bxor, land, lor };
constexpr Operation operation = Operation::OPERATION;
using Element = ELEMENT;

// Half types accumulate in float32 and round once.
template <class T> __device__ T widen(T x) { return x; }
__device__ float widen(bfloat16 x) { return __uint_as_float(uint32(x.bits) << 16); }
__device__ float widen(float16 x) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
  return wide;
}

template <class T> __device__ void narrow(T x, T& stored) { stored = x; }
__device__ void narrow(float x, float16& stored) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(stored.bits) : "f"(x)); }
__device__ void narrow(float x, bfloat16& stored) {
#if __CUDA_ARCH__ >= 800
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(stored.bits) : "f"(x));
#else
  uint32 bits = __float_as_uint(x);
  stored.bits = x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
#endif
}

using Accumulator = decltype(widen(Element()));

template <class T> __device__ T multiply(T a, T b) { return a * b; }
__device__ uint16 multiply(uint16 a, uint16 b) { return uint32(a) * b; }  // as int it could overflow
template <class R> __device__ Complex<R> multiply(Complex<R> a, Complex<R> b) {
  return {a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re};
}

template <class T> __device__ T combine(T a, T b) {
  if constexpr (operation == Operation::sum || operation == Operation::avg || operation == Operation::scaled_sum)
    return a + b;
  else if constexpr (operation == Operation::prod) return multiply(a, b);
  else if constexpr (operation == Operation::min) return a < b || a != a ? a : b;  // a NaN stays
  else if constexpr (operation == Operation::max) return a > b || a != a ? a : b;
  else if constexpr (operation == Operation::band) return a & b;
  else if constexpr (operation == Operation::bor) return a | b;
  else if constexpr (operation == Operation::bxor) return a ^ b;
  else if constexpr (operation == Operation::land) return a != 0 && b != 0;
  else return a != 0 || b != 0;
}

// A scaled sum is divided by the next power of two: it rounds as the sum does, and cannot overflow.
template <class T> __device__ T finish(T total, uint32 terms) {
  if constexpr (operation == Operation::avg) return total / T(terms);
  else if constexpr (operation == Operation::scaled_sum) return total / T(1u << (32 - __clz(terms - 1)));
  else if constexpr (operation == Operation::land || operation == Operation::lor) return total != 0;
  else return total;
}

// Elements that travel in one memory access.
template <int Count> struct alignas(Count * sizeof(Element)) Pack { Element at[Count]; };
constexpr int kPerVector = 16 / sizeof(Element);
using Vector = Pack<kPerVector>;

template <class To, class From> __device__ To reinterpret(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

// The running reduction of packs, from the left.
template <int Count> struct Reduction {
  Accumulator at[Count];

  __device__ void add(Pack<Count> term, bool first) {
#pragma unroll
    for (int i = 0; i < Count; i++) at[i] = first ? widen(term.at[i]) : combine(at[i], widen(term.at[i]));
  }

  __device__ Pack<Count> result(uint32 terms) const {
    Pack<Count> stored;
#pragma unroll
    for (int i = 0; i < Count; i++) narrow(finish(at[i], terms), stored.at[i]);
    return stored;
  }
};
