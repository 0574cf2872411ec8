// Vectors as wide as the instruction set being compiled for, and loads that widen 16-bit floats.
//
// Everything that the loops include has internal linkage and uses no function template of the
// standard library. Otherwise the linker could keep an AVX-512 copy for AVX2's loops to call.
#pragma once

#include <cstdint>
#include <type_traits>
#include <utility>

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define JAXNORMS_INLINE inline __attribute__((always_inline))

// Marks a function that holds a hot loop. It keeps a symbol of its own, by which a profiler names
// it and .ci/vectorised.py finds it in the disassembly.
#define JAXNORMS_HOT __attribute__((noinline))

namespace jaxnorms {
namespace {

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32;
#else
constexpr int kVectorBytes = 16;
#endif

template <class T, int kBytes>
struct VectorOf {
  typedef T type __attribute__((vector_size(kBytes)));
};
template <class T, int kBytes = kVectorBytes>
using Vector = typename VectorOf<T, kBytes>::type;

enum class F16 : uint16_t {};
enum class BF16 : uint16_t {};

// The type that T is computed in, and the integer of that size.
template <class T>
using Wide = std::conditional_t<sizeof(T) == 8, double, float>;
template <class T>
using Bits = std::conditional_t<sizeof(T) == 8, int64_t, int32_t>;
template <class T>
constexpr int64_t kLanes = kVectorBytes / sizeof(Wide<T>);

JAXNORMS_INLINE int64_t Min(int64_t a, int64_t b) { return a < b ? a : b; }

template <class To>
JAXNORMS_INLINE To Read(const void* from) {
  To to;
  __builtin_memcpy(&to, from, sizeof to);
  return to;
}

template <class From>
JAXNORMS_INLINE void Write(void* to, From from) {
  __builtin_memcpy(to, &from, sizeof from);
}

template <class To, class From>
JAXNORMS_INLINE To BitCast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  return Read<To>(&from);
}

// Works on scalars and vectors. Forms no subnormal float, which XLA's threads would flush.
template <class Float, class Unsigned>
JAXNORMS_INLINE Float HalfToFloat(Unsigned half) {
  const Unsigned magnitude = half & 0x7fffu;
  const Unsigned normal = (magnitude << 13) + (112u << 23);
  const Unsigned special = normal + (112u << 23);
  const Unsigned subnormal = BitCast<Unsigned>(BitCast<Float>(normal + (1u << 23)) - 0x1p-14f);
  const Unsigned bits = magnitude >= 0x7c00u ? special : magnitude < 0x400u ? subnormal : normal;
  return BitCast<Float>(bits | (half & 0x8000u) << 16);
}

JAXNORMS_INLINE Vector<uint32_t> ZeroExtend(const void* p) {
#if defined(__AVX512F__)
  return BitCast<Vector<uint32_t>>(_mm512_maskz_cvtepu16_epi32(0xffff, Read<__m256i>(p)));
#elif defined(__AVX2__)
  return BitCast<Vector<uint32_t>>(_mm256_cvtepu16_epi32(Read<__m128i>(p)));
#elif defined(__aarch64__)
  return vmovl_u16(Read<uint16x4_t>(p));
#else
  return __builtin_convertvector(Read<Vector<uint16_t, kVectorBytes / 2>>(p), Vector<uint32_t>);
#endif
}

// Loops are written once for all of these: `Many` loads a vector, and `One` a scalar.
struct Many {
  template <class T>
  static JAXNORMS_INLINE auto Load(const T* p) {
    return Read<Vector<T>>(p);
  }
  static JAXNORMS_INLINE Vector<float> Load(const BF16* p) {
    return BitCast<Vector<float>>(ZeroExtend(p) << 16);
  }
  static JAXNORMS_INLINE Vector<float> Load(const F16* p) {
#if defined(__AVX512F__)
    return _mm512_maskz_cvtph_ps(0xffff, Read<__m256i>(p));
#elif defined(__AVX2__)
    return _mm256_cvtph_ps(Read<__m128i>(p));
#elif defined(__aarch64__)
    return vcvt_f32_f16(Read<float16x4_t>(p));
#else
    return HalfToFloat<Vector<float>>(ZeroExtend(p));
#endif
  }
};

// Together, Half<0> and Half<1> load two vectors' worth of elements, in whatever order is fastest.
template <int kWhich>
struct Half {
  template <class T>
  static JAXNORMS_INLINE auto Load(const T* p) {
    return Many::Load(p + kWhich * kLanes<T>);
  }
  static JAXNORMS_INLINE Vector<float> Load(const BF16* p) {
    const auto pairs = Read<Vector<uint32_t>>(p);
    return BitCast<Vector<float>>(kWhich ? pairs & 0xffff0000u : pairs << 16);
  }
};

struct One {
  template <class T>
  static JAXNORMS_INLINE Wide<T> Load(const T* p) {
    return *p;
  }
  static JAXNORMS_INLINE float Load(const BF16* p) {
    return BitCast<float>(uint32_t{Read<uint16_t>(p)} << 16);
  }
  static JAXNORMS_INLINE float Load(const F16* p) {
#if defined(__AVX2__)
    return _cvtsh_ss(Read<uint16_t>(p));
#elif defined(__aarch64__)
    __fp16 half;
    __builtin_memcpy(&half, p, sizeof half);
    return half;
#else
    return HalfToFloat<float>(uint32_t{Read<uint16_t>(p)});
#endif
  }
};

// The bits of the nearest 16-bit float, and of the even one on a tie. For scalars and vectors.
template <class Unsigned, class Float>
JAXNORMS_INLINE Unsigned Narrow(Float x, BF16) {
  const auto bits = BitCast<Unsigned>(x);
  return x != x ? 0x7fc0u : (bits + 0x7fffu + (bits >> 16 & 1)) >> 16;
}

template <class Unsigned, class Float>
JAXNORMS_INLINE Unsigned Narrow(Float x, F16) {
  const auto bits = BitCast<Unsigned>(x);
  const Unsigned magnitude = bits & 0x7fffffffu;
  const Float size = BitCast<Float>(magnitude);
  const Unsigned normal = (magnitude - (112u << 23) + 0xfffu + (magnitude >> 13 & 1)) >> 13;
  // Floats from 0.5 to 1 are as far apart as subnormal halves are.
  const Unsigned subnormal = BitCast<Unsigned>(size + 0.5f) - BitCast<uint32_t>(0.5f);
  const Unsigned finite = size < 0x1p-14f ? subnormal : normal;
  const Unsigned special = size == size ? Unsigned{} + 0x7c00u : 0x7e00u;
  return (bits >> 16 & 0x8000u) | (size < 0x1p16f ? finite : special);
}

template <class T>
JAXNORMS_INLINE void Store(Wide<T> x, T* p) {
#ifdef __aarch64__
  if constexpr (std::is_same_v<T, F16>) {
    const __fp16 half = x;
    __builtin_memcpy(p, &half, sizeof half);
    return;
  }
#endif
  if constexpr (sizeof(T) == 2) *p = T(Narrow<uint32_t>(x, T{}));
  else *p = x;
}

template <class T>
JAXNORMS_INLINE void Store(Vector<Wide<T>> x, T* p) {
#if defined(__AVX512F__)
  if constexpr (std::is_same_v<T, F16>) return Write(p, _mm512_maskz_cvtps_ph(0xffff, x, 0));
#elif defined(__AVX2__)
  if constexpr (std::is_same_v<T, F16>) return Write(p, _mm256_cvtps_ph(x, 0));
  if constexpr (std::is_same_v<T, BF16>) {
    const auto bits = BitCast<__m256i>(Narrow<Vector<uint32_t>>(x, T{}));
    return Write(p,
                 _mm_packus_epi32(_mm256_castsi256_si128(bits), _mm256_extracti128_si256(bits, 1)));
  }
#elif defined(__aarch64__)
  if constexpr (std::is_same_v<T, F16>) return Write(p, vcvt_f16_f32(x));
  if constexpr (std::is_same_v<T, BF16>) return Write(p, vmovn_u32(Narrow<uint32x4_t>(x, T{})));
#endif
  if constexpr (sizeof(T) == 2) {
    using Shorts = Vector<uint16_t, kVectorBytes / 2>;
    Write(p, __builtin_convertvector(Narrow<Vector<uint32_t>>(x, T{}), Shorts));
  } else {
    Write(p, x);
  }
}

JAXNORMS_INLINE float Abs(float x) { return __builtin_fabsf(x); }
JAXNORMS_INLINE double Abs(double x) { return __builtin_fabs(x); }
JAXNORMS_INLINE Vector<float> Abs(Vector<float> x) {
  return BitCast<Vector<float>>(BitCast<Vector<int32_t>>(x) & INT32_MAX);
}
JAXNORMS_INLINE Vector<double> Abs(Vector<double> x) {
  return BitCast<Vector<double>>(BitCast<Vector<int64_t>>(x) & INT64_MAX);
}

// Zero where the cotangent is, so that a masked NaN or infinity adds nothing to a gradient.
template <class V>
JAXNORMS_INLINE V UnlessZero(V cotangent, V value) {
  return cotangent == 0 ? V{} : value;
}

template <class V>
JAXNORMS_INLINE V Sqrt(V x) {
#if defined(__AVX512F__)
  if constexpr (sizeof x[0] == 4) return _mm512_maskz_sqrt_ps(0xffff, x);
  else return _mm512_maskz_sqrt_pd(0xff, x);
#elif defined(__AVX2__)
  if constexpr (sizeof x[0] == 4) return _mm256_sqrt_ps(x);
  else return _mm256_sqrt_pd(x);
#elif defined(__aarch64__)
  if constexpr (sizeof x[0] == 4) return vsqrtq_f32(x);
  else return vsqrtq_f64(x);
#else
  for (unsigned i = 0; i < sizeof x / sizeof x[0]; ++i) x[i] = __builtin_sqrt(x[i]);
  return x;
#endif
}

// The two ways to combine terms, for scalars and vectors. Zero is the identity of both.
struct Plus {
  template <class V>
  static JAXNORMS_INLINE V Of(V a, V b) {
    return a + b;
  }
};

// For terms with no sign, whose bits order as they do and put NaN after infinity.
struct Larger {
  template <class V>
  static JAXNORMS_INLINE V Of(V a, V b) {
    // The choice is between the integers. Between two floats it would be a branch, often missed.
    using Word = std::conditional_t<std::is_floating_point_v<V>, Bits<V>, decltype(a < b)>;
    const auto i = BitCast<Word>(a), j = BitCast<Word>(b);
    return BitCast<V>(i < j ? j : i);
  }
};

template <class T, class Join = Plus, int kBytes = kVectorBytes>
JAXNORMS_INLINE T AddLanes(Vector<T, kBytes> v) {
  if constexpr (kBytes == 16) {
    if constexpr (sizeof(T) == 8) return Join::Of(v[0], v[1]);
    else return Join::Of(Join::Of(v[0], v[2]), Join::Of(v[1], v[3]));
  } else {
    struct Halves {
      Vector<T, kBytes / 2> low, high;
    };
    const auto halves = BitCast<Halves>(v);
    return AddLanes<T, Join, kBytes / 2>(Join::Of(halves.low, halves.high));
  }
}

// A vector of floats, as doubles.
struct Doubles {
  Vector<double> low, high;

  JAXNORMS_INLINE Doubles operator+(Doubles b) const { return {low + b.low, high + b.high}; }
  JAXNORMS_INLINE Doubles operator-(Doubles b) const { return {low - b.low, high - b.high}; }
  JAXNORMS_INLINE Doubles operator-(double b) const { return {low - b, high - b}; }
  JAXNORMS_INLINE Doubles operator*(Doubles b) const { return {low * b.low, high * b.high}; }
  JAXNORMS_INLINE double Total() const { return AddLanes<double>(low + high); }
};

JAXNORMS_INLINE double ToDoubles(double x) { return x; }
JAXNORMS_INLINE Doubles ToDoubles(Doubles x) { return x; }
JAXNORMS_INLINE Doubles ToDoubles(Vector<float> x) {
#if defined(__AVX512F__)
  return {_mm512_maskz_cvtps_pd(0xff, _mm512_maskz_extractf32x8_ps(0xff, x, 0)),
          _mm512_maskz_cvtps_pd(0xff, _mm512_maskz_extractf32x8_ps(0xff, x, 1))};
#elif defined(__AVX2__)
  return {_mm256_cvtps_pd(_mm256_castps256_ps128(x)), _mm256_cvtps_pd(_mm256_extractf128_ps(x, 1))};
#elif defined(__aarch64__)
  return {vcvt_f64_f32(vget_low_f32(x)), vcvt_high_f64_f32(x)};
#else
  return {Vector<double>{x[0], x[1]}, Vector<double>{x[2], x[3]}};
#endif
}

// Bit i is set unless a[i] >= b[i].
template <class V>
JAXNORMS_INLINE uint32_t LanesBelow(V a, V b) {
#if defined(__AVX512F__)
  if constexpr (sizeof a[0] == 4) return _mm512_cmp_ps_mask(a, b, _CMP_NGE_UQ);
  else return _mm512_cmp_pd_mask(a, b, _CMP_NGE_UQ);
#elif defined(__AVX2__)
  if constexpr (sizeof a[0] == 4) return _mm256_movemask_ps(_mm256_cmp_ps(a, b, _CMP_NGE_UQ));
  else return _mm256_movemask_pd(_mm256_cmp_pd(a, b, _CMP_NGE_UQ));
#elif defined(__aarch64__)
  // NEON cannot gather a mask, so each lane that qualifies keeps its own bit, and those are added.
  if constexpr (sizeof a[0] == 4) return vaddvq_u32(uint32x4_t{1, 2, 4, 8} & ~vcgeq_f32(a, b));
  else return vaddvq_u64(uint64x2_t{1, 2} & ~vcgeq_f64(a, b));
#else
  uint32_t bits = 0;
  for (unsigned i = 0; i < sizeof a / sizeof a[0]; ++i) bits |= uint32_t{!(a[i] >= b[i])} << i;
  return bits;
#endif
}

// Bit i is set if lane i of a comparison's result is. Such a lane is NaN if it is read as a float.
template <class Mask>
JAXNORMS_INLINE uint32_t Lanes(Mask mask) {
  using Floats = Vector<std::conditional_t<sizeof mask[0] == 4, float, double>>;
  return LanesBelow(BitCast<Floats>(mask), Floats{});
}

// Products of bytes, four to a word. A query's bytes are signed. x86 wants the other factor to be
// unsigned, so there and in the portable form a point's bytes have 128 added.
#if defined(__AVX512VNNI__) || defined(__ARM_FEATURE_DOTPROD)
constexpr bool kDotsOfFour = true;
#else
constexpr bool kDotsOfFour = false;
#endif
#ifdef __ARM_FEATURE_DOTPROD
constexpr uint32_t kPointOffsets = 0;
#else
constexpr uint32_t kPointOffsets = 0x80808080;
#endif

// One sum for each word, or one for each half of it. They wrap around.
using ByteSums = Vector<std::conditional_t<kDotsOfFour, uint32_t, uint16_t>>;

JAXNORMS_INLINE ByteSums AddProducts(ByteSums sums, Vector<uint32_t> point,
                                     Vector<uint32_t> query) {
#if defined(__AVX512VNNI__)
  // Around the intrinsic, GCC copies each sum to another register and back.
  asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(point), "v"(query));
  return sums;
#elif defined(__AVX512F__)
  return sums + ByteSums(_mm512_maddubs_epi16(__m512i(point), __m512i(query)));
#elif defined(__AVX2__)
  return sums + ByteSums(_mm256_maddubs_epi16(__m256i(point), __m256i(query)));
#elif defined(__ARM_FEATURE_DOTPROD)
  return ByteSums(vdotq_s32(int32x4_t(sums), int8x16_t(point), int8x16_t(query)));
#else
  const auto a = ByteSums(point), b = ByteSums(query);
  const auto high_byte = [](ByteSums v) { return ByteSums(Vector<int16_t>(v) >> 8); };
  return sums + (a & 0xff) * high_byte(b << 8) + (a >> 8) * high_byte(b);
#endif
}

JAXNORMS_INLINE Vector<int32_t> Totals(ByteSums sums) {
  using Ints = Vector<int32_t>;
  if constexpr (kDotsOfFour) return Ints(sums);
#if defined(__AVX512F__)
  return Ints(_mm512_madd_epi16(__m512i(sums), _mm512_set1_epi16(1)));
#elif defined(__AVX2__)
  return Ints(_mm256_madd_epi16(__m256i(sums), _mm256_set1_epi16(1)));
#else
  return (Ints(Vector<uint32_t>(sums) << 16) >> 16) + (Ints(sums) >> 16);
#endif
}

// The lanes of a and of b in turn, from lane kFirst of each on.
template <int kFirst, class V, int... kLane>
JAXNORMS_INLINE V Interleave(V a, V b, std::integer_sequence<int, kLane...>) {
  constexpr int n = sizeof...(kLane);
#ifdef __clang__
  return __builtin_shufflevector(a, b, (kFirst + kLane / 2 + kLane % 2 * n)...);
#else
  return __builtin_shuffle(a, b, decltype(a < b){(kFirst + kLane / 2 + kLane % 2 * n)...});
#endif
}

// Transposes a square of vectors. Each round moves one bit from a row's number to a lane's.
template <class V, int64_t kCount>
JAXNORMS_INLINE void Transpose(V (&rows)[kCount]) {
  constexpr std::make_integer_sequence<int, kCount> lanes;
#pragma GCC unroll 4
  for (int round = 0; round < __builtin_ctz(kCount); ++round) {
    V mixed[kCount];
#pragma GCC unroll 8
    for (int i = 0; i < kCount / 2; ++i) {
      mixed[2 * i] = Interleave<0>(rows[i], rows[i + kCount / 2], lanes);
      mixed[2 * i + 1] = Interleave<kCount / 2>(rows[i], rows[i + kCount / 2], lanes);
    }
#pragma GCC unroll 16
    for (int i = 0; i < kCount; ++i) rows[i] = mixed[i];
  }
}

// Zeroes all but the last `count` lanes.
template <class T>
JAXNORMS_INLINE Vector<T> KeepLast(Vector<T> v, int64_t count) {
  Vector<Bits<T>> lane{};
  for (int i = 0; i < kLanes<T>; ++i) lane[i] = i;
  return lane >= static_cast<Bits<T>>(kLanes<T> - count) ? v : Vector<T>{};
}

}  // namespace
}  // namespace jaxnorms
