// Keeps a sum of squares in range by scaling its terms. norm.py explains the constants.
#pragma once

#include <utility>

#include "loops.h"

namespace jaxnorms {

struct Range {
  double low, high, step;

  explicit Range(Type type)
      : low(type == Type::kF64 ? 0x1p-544 : 0x1p-68),
        high(type == Type::kF64 ? 0x1p800 : 0x1p100),
        step(type == Type::kF64 ? 0x1p672 : 0x1p84) {}

  bool Outside(double squares) const { return (squares < low) | (squares > high); }

  // What to multiply the terms by before they are squared and summed again.
  double Scale(double squares) const {
    return squares > high ? 1 / step : squares < low ? step : 1;
  }
};

// Adds one scaled sum of squares to another, at the scale of the larger.
inline void AddScaledSquares(double& squares, double& scale, double more, double more_scale) {
  if (more_scale < scale) {
    const double ratio = more_scale / scale;
    squares = squares * ratio * ratio + more;
    scale = more_scale;
  } else {
    const double ratio = scale / more_scale;
    squares += more * ratio * ratio;
  }
}

// Two factors whose product is max_norm / norm, or 1. As in `Norm.ratio`, neither underflows.
// It has no branch, so that a loop over it can be vectorised.
template <class T>
std::pair<T, T> ClipFactors(T root, T scale, T max_norm) {
  constexpr bool wide = sizeof(T) == 8;
  const T numerator = max_norm * (scale > 1 ? scale : 1), down = scale < 1 ? scale : 1;
  const bool tiny = numerator / root * down < T(wide ? 0x1p-800 : 0x1p-100);
  const T shift = tiny ? T(wide ? 0x1p504 : 0x1p63) : 1;
  const T a = numerator * shift / root * (down * shift), b = 1 / (shift * shift);
  const bool within = root <= max_norm * scale;
  return {within ? 1 : a, within ? 1 : b};
}

}  // namespace jaxnorms
