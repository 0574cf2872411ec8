// Powers of floats, for the norm of any order. Each works on a float or on a vector of them.
#pragma once

#include "loops.h"
#include "simd.h"

namespace jaxnorms {
namespace {

// x^order for a whole order below 8, as the product of those of x, x^2 and x^4 that it needs.
struct WholePower {
  float has_one, has_two, has_four;

  explicit WholePower(double order)
      : has_one(int(order) & 1), has_two(int(order) & 2), has_four(int(order) & 4) {}

  template <class V>
  JAXNORMS_INLINE V Of(V x) const {
    const V zero{}, one = zero + 1, square = x * x;
    return (zero < has_one ? x : one) * (zero < has_two ? square : one) *
           (zero < has_four ? square * square : one);
  }
};

// (x / unit)^order for any order above 0, an x of 0 or more, and a positive, finite unit. The ratio
// is never formed, so it can neither underflow nor have its rounding magnified by a high order.
struct AnyPower {
  // The order, and its two parts. The high one is so short that it multiplies an exponent exactly.
  float order, high, low;

  explicit AnyPower(double exact)
      : order(exact),
        high(BitCast<float>(BitCast<uint32_t>(order) & 0xfffff000u)),
        low(exact - high) {}

  template <class V>
  JAXNORMS_INLINE V Of(V x, V unit) const {
    constexpr bool scalar = std::is_same_v<V, float>;
    using Unsigned = std::conditional_t<scalar, uint32_t, Vector<uint32_t>>;
    using Signed = std::conditional_t<scalar, int32_t, Vector<int32_t>>;
    // A float of this size holds a whole number in its last bits, so adding it rounds to one.
    constexpr float kRounder = 0x1.8p23f;

    // The ratio is 2^exponent * a / b, where a / b is between 2 / 3 and 3 / 2.
    const Unsigned apart = BitCast<Unsigned>(x) - BitCast<Unsigned>(unit);
    const auto whole = BitCast<Unsigned>(BitCast<Signed>(apart + (1u << 22)) >> 23);
    const V exponent = BitCast<V>(whole + BitCast<uint32_t>(kRounder)) - kRounder;
    const Unsigned b_bits = (BitCast<Unsigned>(unit) & 0x7fffffu) | BitCast<uint32_t>(1.0f);
    const V a = BitCast<V>(b_bits + apart - (whole << 23)), b = BitCast<V>(b_bits);

    // The logarithm of a / b is 2 * atanh(s), whose series is short since s is at most 0.2.
    const V s = (a - b) / (a + b), z = s * s;
    const V series = 1 + z * (1 / 3.f + z * (1 / 5.f + z * (1 / 7.f + z * (1 / 9.f))));
    const V large = high * exponent, small = low * exponent + order * 2.88539008f * s * series;

    // The power is 2^(large + small). Its whole part goes into the exponent's bits.
    const V log = large + small, rounded = log + kRounder;
    const V f = (large - (rounded - kRounder) + small) * 0.693147181f;
    const V tail = 1 / 24.f + f * (1 / 120.f + f * (1 / 720.f + f * (1 / 5040.f)));
    const V fraction = 1 + f * (1 + f * (1 / 2.f + f * (1 / 6.f + f * tail)));
    V power = BitCast<V>(BitCast<Unsigned>(fraction) + (BitCast<Unsigned>(rounded) << 23));

    const V zero{}, infinity = zero + __builtin_inff();
    power = log > 127 ? infinity : power;
    power = log < -125 ? zero : power;
    power = x < 0x1p-126f ? zero : power;
    return x < infinity ? power : x;
  }
};

}  // namespace
}  // namespace jaxnorms
