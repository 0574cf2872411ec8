// Loops that finish a row while it is in cache: one pass for its sums, and one to write it.
#pragma once

#include "loops.h"
#include "simd.h"

namespace jaxnorms {
namespace {

// Rows take each pass a few at a time, so that the end of one's sums overlaps the next one's.
constexpr int64_t kRowsAtOnce = 8;
constexpr int64_t kRowBytesAtOnce = 8 << 10;

template <class T>
struct Pair {
  T first, second;
};

// Calls step(width, i) for vectors, and then for the scalars that are left.
template <class S, class Step>
JAXNORMS_INLINE void EachOf(int64_t columns, const Step& step) {
  int64_t i = 0;
  for (; i + kLanes<S> <= columns; i += kLanes<S>) step(Many{}, i);
  for (; i < columns; ++i) step(One{}, i);
}

// The sums of the pairs that terms(width, i) gives. As in sum_loops.h, runs are added in double.
template <class S, class Terms>
JAXNORMS_INLINE Pair<double> SumPairs(int64_t columns, const Terms& terms) {
  constexpr int64_t n = kLanes<S>;
  Pair<double> sums{};
  const auto add = [&](auto& to, auto width, int64_t i) __attribute__((always_inline)) {
    const auto pair = terms(width, i);
    to.first += pair.first;
    to.second += pair.second;
  };
  int64_t i = 0;
  while (i + n <= columns) {
    Pair<Vector<S>> even{}, odd{};
    const int64_t end = Min(columns, i + 128 * n);
    for (; i + 2 * n <= end; i += 2 * n) add(even, Many{}, i), add(odd, Many{}, i + n);
    if (i + n <= end) add(even, Many{}, i), i += n;
    sums.first += AddLanes<S>(even.first + odd.first);
    sums.second += AddLanes<S>(even.second + odd.second);
  }
  Pair<S> rest{};
  for (; i < columns; ++i) add(rest, One{}, i);
  return {sums.first + rest.first, sums.second + rest.second};
}

// Reads (x - pivot) * scale - mean. Nearly every row has a scale of 1, and skips that step.
template <class T, bool kCentred>
struct Row {
  using S = Wide<T>;
  const T* x;
  S scale, inverse, pivot, mean;

  template <class F>
  JAXNORMS_INLINE auto WithReader(const F& f) const {
    const T* const x = this->x;
    const S pivot = this->pivot, mean = this->mean;
    if (scale == 1) {
      return f([=](auto width, int64_t i) {
        if constexpr (kCentred) return width.Load(x + i) - pivot - mean;
        else return width.Load(x + i);
      });
    }
    const S down = scale < 1 ? scale : 1, up = scale > 1 ? scale : 1;
    return f([=](auto width, int64_t i) {
      return (width.Load(x + i) * down - pivot * down) * up - mean;
    });
  }

  // Moves the mean to the middle of the row. Returns how far, and the variance.
  JAXNORMS_INLINE Pair<double> Centre(int64_t columns, double share) {
    const Pair<double> sums = WithReader([&](const auto& read) {
      return SumPairs<S>(columns, [&](auto width, int64_t i) {
        const auto value = read(width, i);
        return Pair<decltype(+value)>{kCentred ? value : decltype(value){}, value * value};
      });
    });
    const double step = sums.first * share;
    mean += step;
    return {step, sums.second * share - step * step};
  }

  // Takes the sums again if the pivot is so far out that they cancel, or if they leave the range.
  JAXNORMS_HOT double Recentre(int64_t columns, double share, S new_scale) {
    scale = new_scale, mean = 0;
    const double variance = Centre(columns, share).second;
    if (!kCentred) return variance;
    // A difference from a far pivot is rounded at the pivot's size, so the pivot itself must move.
    // It stays if the differences from its new place could be subnormal.
    constexpr S least = sizeof(S) == 8 ? S(0x1p-970) : S(0x1p-103);
    if (const S step = mean / scale; step >= least || step <= -least) {
      pivot = scale < 1 ? (pivot * scale + mean) / scale : pivot + step;
      mean = 0;
    }
    return Centre(columns, share).second;
  }
};

template <class S>
JAXNORMS_INLINE S& At(const void* array, int64_t i) {
  return static_cast<S*>(const_cast<void*>(array))[i];
}

// Row r of the moments, for reading x.
template <class T, bool kCentred>
JAXNORMS_INLINE Row<T, kCentred> RowOf(const T* x, const Moments& m, int64_t r) {
  using S = Wide<T>;
  return {x, At<S>(m.scale, r), At<S>(m.inverse, r), kCentred ? At<S>(m.pivot, r) : 0,
          kCentred ? At<S>(m.mean, r) : 0};
}

template <class T, bool kCentred>
JAXNORMS_HOT void ForwardRows(const Forward& f) {
  using S = Wide<T>;
  constexpr double low = kLow<S>, high = kHigh<S>;
  constexpr S step = kStep<S>;
  const int64_t columns = f.columns,
                at_once = Min(kRowsAtOnce, kRowBytesAtOnce / (columns * sizeof(T)) + 1);
  const double share = 1.0 / columns;
  const S *weights = static_cast<const S*>(f.weights), *bias = static_cast<const S*>(f.bias);

  for (int64_t first = 0; first < f.rows; first += at_once) {
    const int64_t count = Min(at_once, f.rows - first);
    Row<T, kCentred> rows[kRowsAtOnce];
    for (int64_t k = 0; k < count; ++k) {
      auto& row = rows[k];
      const T* x = static_cast<const T*>(f.x) + (first + k) * columns;
      if (f.steps == Steps::kWrite) {
        row = RowOf<T, kCentred>(x, f.moments, 0);
        continue;
      }
      row = {x, 1, 0, kCentred ? One::Load(x) : 0, 0};
      auto [moved, variance] = row.Centre(columns, share);
      double squares = variance + f.eps;
      if (!(low <= squares && variance <= high && moved * moved <= 8 * squares)) {
        const double size = variance + moved * moved;
        const S scale = size + f.eps < low ? step : size <= high ? 1 : 1 / step;
        variance = row.Recentre(columns, share, scale);
        squares = variance + f.eps * scale * scale;
      }
      row.inverse = squares <= 0 ? 0 : 1 / __builtin_sqrt(squares);
    }
    for (int64_t k = 0; k < count; ++k) {
      const auto row = rows[k];
      T* out = static_cast<T*>(f.out) + (first + k) * columns;
      row.WithReader([&](const auto& read) {
        EachOf<S>(columns, [&](auto width, int64_t i) {
          auto value = read(width, i) * row.inverse * width.Load(weights + i);
          if constexpr (kCentred) value += width.Load(bias + i);
          Store(value, out + i);
        });
      });
      if (!f.moments.scale || f.steps == Steps::kWrite) continue;
      At<S>(f.moments.scale, first + k) = row.scale;
      At<S>(f.moments.inverse, first + k) = row.inverse;
      if constexpr (kCentred) {
        At<S>(f.moments.pivot, first + k) = row.pivot;
        At<S>(f.moments.mean, first + k) = row.mean;
      }
    }
  }
}

// Whether a row's cotangent is all zeros. Such a row adds nothing, even if it holds NaN.
template <class T>
JAXNORMS_HOT bool IsMasked(const T* dout, int64_t columns) {
  return SumPairs<Wide<T>>(columns, [&](auto width, int64_t i) {
           const auto size = Abs(width.Load(dout + i));
           return Pair<decltype(+size)>{size, {}};
         }).first == 0;
}

template <class T, bool kCentred, bool kLayer>
JAXNORMS_HOT void BackwardRows(const Backward& b) {
  using S = Wide<T>;
  const int64_t columns = b.columns,
                at_once = Min(kRowsAtOnce, kRowBytesAtOnce / (2 * columns * sizeof(T)) + 1);
  const double share = kLayer && b.steps == Steps::kBoth ? 1.0 / columns : 1;
  const S* weights = static_cast<const S*>(b.weights);
  S *dweights = static_cast<S*>(b.dweights), *dbias = static_cast<S*>(b.dbias);

  const auto row_at = [&](int64_t r) {
    return RowOf<T, kCentred>(static_cast<const T*>(b.x) + r * columns, b.moments, r);
  };
  const auto weighted = [=](auto width, const T* dout, int64_t i) {
    if constexpr (kLayer) return width.Load(dout + i) * width.Load(weights + i);
    else return width.Load(dout + i);
  };

  for (int64_t first = 0; first < b.rows; first += at_once) {
    const int64_t count = Min(at_once, b.rows - first);
    Pair<double> sums[kRowsAtOnce] = {};
    for (int64_t k = 0; k < count; ++k) {
      if (b.steps == Steps::kWrite) {
        sums[k] = {b.sums[0], b.sums[1]};
        continue;
      }
      const auto row = row_at(first + k);
      const T* dout = static_cast<const T*>(b.dout) + (first + k) * columns;
      sums[k] = row.WithReader([&](const auto& read) {
        return SumPairs<S>(columns, [&](auto width, int64_t i) {
          const auto g = weighted(width, dout, i);
          return Pair<decltype(+g)>{kCentred ? g : decltype(g){}, read(width, i) * row.inverse * g};
        });
      });
      if (__builtin_isnan(sums[k].second) && IsMasked(dout, columns)) sums[k] = {};
    }
    if (b.steps == Steps::kSum) return Write(b.sums, sums[0]);
    for (int64_t k = 0, r = first; k < count; ++k, ++r) {
      const auto row = row_at(r);
      const T* dout = static_cast<const T*>(b.dout) + r * columns;
      T* dx = static_cast<T*>(b.dx) + r * columns;
      const S mean = sums[k].first * share, along = At<S>(b.along, r) = sums[k].second * share;
      if (mean == 0 && along == 0 && IsMasked(dout, columns)) {
        __builtin_memset(dx, 0, columns * sizeof(T));
        continue;
      }
      const S half = row.scale < 1 ? 1 / kRootStep<S> : row.scale > 1 ? kRootStep<S> : 1;
      const S factor = kLayer ? row.inverse * half : At<S>(b.a, r),
              last = kLayer ? half : At<S>(b.b, r);
      if (!kLayer && At<S>(b.project, r) == 0) {
        EachOf<S>(columns, [&](auto width, int64_t i) {
          Store(width.Load(dout + i) * factor * last, dx + i);
        });
        continue;
      }
      row.WithReader([&](const auto& read) {
        EachOf<S>(columns, [&](auto width, int64_t i) {
          const auto out = read(width, i) * row.inverse, plain = width.Load(dout + i);
          auto across = weighted(width, dout, i) - out * along;
          if constexpr (kCentred) across -= mean;
          if constexpr (kLayer) Write(dweights + i, width.Load(dweights + i) + plain * out);
          if constexpr (kCentred) Write(dbias + i, width.Load(dbias + i) + plain);
          Store(across * factor * last, dx + i);
        });
      });
    }
  }
}

}  // namespace
}  // namespace jaxnorms
