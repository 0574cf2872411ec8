// Keeps a sum in range by scaling its terms.
#pragma once

#include <cmath>
#include <utility>

#include "loops.h"

namespace jaxnorms {

struct Range {
  bool squares;
  double low, high, step;

  // A plain sum cannot underflow.
  explicit Range(Type type, Term term = Term::kSquare)
      : squares(term == Term::kSquare),
        low(!squares             ? 0
            : type == Type::kF64 ? kLow<double>
                                 : kLow<float>),
        high(type == Type::kF64 ? kHigh<double> : kHigh<float>),
        step(type == Type::kF64 ? kStep<double> : kStep<float>) {}

  // Infinities of both signs on the way make a plain sum NaN.
  bool Outside(double sum) const { return (std::fabs(sum) < low) | !(std::fabs(sum) <= high); }

  // What to multiply the terms by before they are summed again.
  double Scale(double sum) const {
    return std::fabs(sum) < low ? step : Outside(sum) ? 1 / step : 1;
  }

  // Adds one scaled sum to another, at the scale of the larger.
  void Add(double& sum, double& scale, double more, double more_scale) const {
    if (more_scale < scale) std::swap(sum, more), std::swap(scale, more_scale);
    const double ratio = scale / more_scale;
    sum += squares ? more * ratio * ratio : more * ratio;
  }
};

// Two factors whose product is 1 / max(norm, eps), or 0 if both are, as in `Norm.direction`.
template <class T>
std::pair<T, T> UnitFactors(T root, T scale, T eps_root, T eps_scale, T eps) {
  const bool below = root <= (eps > 0 ? eps : 0) * scale;
  const T divisor = below ? eps_root : root, by = below ? eps_scale : scale;
  const T shift = by < 1 ? kRootStep<T> : 1;
  return {by * shift, divisor == 0 ? 0 : 1 / (divisor * shift)};
}

// Two factors whose product is max_norm / norm, or 1. As in `Norm.clip_factors`, neither
// underflows or is above 1. It has no branch, so that a loop over it can be vectorised.
template <class T>
std::pair<T, T> ClipFactors(T root, T scale, T max_norm) {
  constexpr bool wide = sizeof(T) == 8;
  const T numerator = max_norm * (scale > 1 ? scale : 1), down = scale < 1 ? scale : 1;
  const bool tiny = numerator / root * down < T(wide ? 0x1p-1022 : 0x1p-126);
  const T shift = tiny ? T(wide ? 0x1p511 : 0x1p63) : 1;
  const T a = numerator * shift / root * (down * shift), b = 1 / (shift * shift);
  const bool within = root <= max_norm * scale;
  return {within ? 1 : a, within ? 1 : b};
}

}  // namespace jaxnorms
