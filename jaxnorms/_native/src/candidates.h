// The best points that a search has found for a query so far.
#pragma once

#include <cmath>
#include <cstdint>
#include <limits>

namespace jaxnorms {

constexpr int32_t kNoPoint = std::numeric_limits<int32_t>::max();

template <class Key>
struct Candidate {
  Key key;
  int32_t index;

  // A place that nothing has taken yet comes last.
  static Candidate None() { return {Key(std::numeric_limits<double>::infinity()), kNoPoint}; }
  bool Taken() const { return index != kNoPoint; }
  bool operator<(const Candidate& other) const {
    return key < other.key || (key == other.key && index < other.index);
  }
};

// Puts `entry` in place of the worst of a heap of k, if it is better. A NaN key never is.
template <class Key>
void Offer(Candidate<Key>* heap, int64_t k, Candidate<Key> entry) {
  if (!(entry < heap[0])) return;
  int64_t at = 0;
  for (int64_t child; (child = 2 * at + 1) < k; at = child) {
    child += child + 1 < k && heap[child] < heap[child + 1];
    if (!(entry < heap[child])) break;
    heap[at] = heap[child];
  }
  heap[at] = entry;
}

// A squared distance that may be beyond the range of a double, as fraction * 2^exponent.
struct Unbounded {
  int exponent;
  double fraction;

  // From a sum of squares whose terms were multiplied by `scale`, a power of two.
  explicit Unbounded(double sum, double scale = 1) {
    fraction = std::frexp(sum, &exponent);
    exponent = sum == 0 ? -kFar : std::isfinite(sum) ? exponent - 2 * std::ilogb(scale) : kFar;
  }

  bool operator<(const Unbounded& other) const {
    return exponent != other.exponent ? exponent < other.exponent : fraction < other.fraction;
  }
  bool operator==(const Unbounded& other) const {
    return exponent == other.exponent && fraction == other.fraction;
  }

  double Value() const { return std::ldexp(fraction, exponent); }
  double Root() const {
    return std::ldexp(std::sqrt(std::ldexp(fraction, exponent % 2)), exponent / 2);
  }

  static constexpr int kFar = 1 << 20;  // the exponent of infinity and NaN; zero has -kFar
};

}  // namespace jaxnorms
