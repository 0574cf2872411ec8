// Loops that add things up. Short runs are summed in the vector's type and runs are added in
// double, so that the error does not grow with the length of a sum.
#pragma once

#include "loops.h"
#include "power_loops.h"
#include "simd.h"

namespace jaxnorms {
namespace {

// How many terms one lane adds before its sum moves to a double.
constexpr int64_t kRun = 64;

// A row this long is cut into streams. Shorter rows are each a stream.
constexpr int64_t kLongRow = 4096;

// Reads the terms of a block, with its options fixed at compile time.
template <class T, Term kTerm, bool kSubtract, bool kScale>
struct Terms {
  using Scalar = Wide<T>;
  using Join = std::conditional_t<kTerm == Term::kLargest, Larger, Plus>;
  static constexpr bool kScaled = kScale;

  template <class Sum, class More>
  static JAXNORMS_INLINE void Add(Sum& sum, More more) {
    sum = Join::Of(sum, static_cast<Sum>(more));
  }

  const T *x, *y;
  int64_t x_stride, y_stride;
  std::conditional_t<kTerm == Term::kPower, AnyPower, WholePower> power;

  explicit Terms(const Block& block)
      : x(static_cast<const T*>(block.x)),
        y(static_cast<const T*>(block.y)),
        x_stride(block.x_stride),
        y_stride(block.y_stride),
        power(block.order) {}

  template <class Width, class Scale>
  JAXNORMS_INLINE auto At(int64_t row, int64_t column, [[maybe_unused]] Scale scale) const {
    auto value = Width::Load(x + row * x_stride + column);
    if constexpr (kTerm == Term::kPower) {
      value = power.Of(Abs(value), decltype(value){} + scale);
    } else if constexpr (kTerm == Term::kWholePower) {
      value = power.Of(Abs(value));
    } else if constexpr (kTerm == Term::kProduct) {
      value = value * scale * scale * Width::Load(y + row * y_stride + column);
    } else if constexpr (kSubtract) {
      const auto other = Width::Load(y + row * y_stride + column);
      if constexpr (kScale) {
        // Large values are scaled before they are subtracted, and small ones after.
        const Scale one = Scale{} + 1, down = scale < 1 ? scale : one, up = scale > 1 ? scale : one;
        value = (value * down - other * down) * up;
      } else {
        value -= other;
      }
    } else if constexpr (kScale) {
      value *= scale;
    }
    if constexpr (kTerm == Term::kAbs || kTerm == Term::kLargest) value = Abs(value);
    if constexpr (kTerm == Term::kSquare) value *= value;
    return value;
  }
};

struct Place {
  int64_t row, column;
};

// Sums kCount stretches of `length` terms, at least a vector each. Stretch k starts k steps from
// `first`, and is added to the sum of its row.
template <int kCount, class Terms>
JAXNORMS_INLINE void SumStretches(const Terms& terms, const double* row_scales, Place first,
                                  Place step, int64_t length, double* sums) {
  using S = typename Terms::Scalar;
  using Join = typename Terms::Join;
  constexpr int64_t n = kLanes<S>;
  const auto row = [&](int k) { return first.row + k * step.row; };
  S scales[kCount];
  for (int k = 0; k < kCount; ++k) scales[k] = Terms::kScaled ? row_scales[row(k)] : 1;
  const auto at = [&](auto width, int k, int64_t i) __attribute__((always_inline)) {
    const int64_t column = first.column + k * step.column + i;
    return terms.template At<decltype(width)>(row(k), column, scales[k]);
  };

  for (int64_t i = 0; i < length;) {
    Vector<S> even[kCount] = {}, odd[kCount] = {};
    const int64_t end = Min(length, i + 2 * n * kRun);
    for (; i + 2 * n <= end; i += 2 * n) {
      for (int k = 0; k < kCount; ++k) {
        Terms::Add(even[k], at(Half<0>{}, k, i));
        Terms::Add(odd[k], at(Half<1>{}, k, i));
      }
    }
    if (i + n <= end) {
      for (int k = 0; k < kCount; ++k) Terms::Add(even[k], at(Many{}, k, i));
      i += n;
    }
    if (i < end) {
      // The last vector ends where the stretch does, and drops the lanes already counted.
      for (int k = 0; k < kCount; ++k)
        Terms::Add(odd[k], KeepLast<S>(at(Many{}, k, end - n), end - i));
      i = end;
    }
    for (int k = 0; k < kCount; ++k)
      Terms::Add(sums[row(k)], AddLanes<S, Join>(Join::Of(even[k], odd[k])));
  }
}

// For rows that do not fill a vector.
template <class Terms>
void SumShortRows(const Terms terms, const Block& block, double* sums) {
  using S = typename Terms::Scalar;
  const int64_t rows = block.rows, columns = block.columns;
  for (int64_t row = 0; row < rows; ++row) {
    const S scale = Terms::kScaled ? block.scale[row] : 1;
    S sum = 0;
    for (int64_t i = 0; i < columns; ++i) Terms::Add(sum, terms.template At<One>(row, i, scale));
    Terms::Add(sums[row], sum);
  }
}

template <class Terms>
JAXNORMS_HOT void SumRows(const Terms terms, const Block& block, double* sums) {
  using S = typename Terms::Scalar;
  constexpr int64_t n = kLanes<S>;
  const int64_t rows = block.rows, columns = block.columns;
  const double* scales = block.scale;

  // One call of each width serves both cases, since every call is a copy of the loop to compile.
  const bool cut = columns >= kLongRow;
  const int64_t groups = cut ? rows : rows / kStreams;
  const int64_t length = cut ? (columns - n) / (2 * n * kStreams) * 2 * n : columns;
  const Place step = cut ? Place{0, length} : Place{groups, 0};
  for (int64_t row = 0; row < groups; ++row) {
    SumStretches<kStreams>(terms, scales, {row, 0}, step, length, sums);
  }
  // What is left is the end of each long row, or the last few short ones.
  const int64_t done = cut ? length * kStreams : 0;
  for (int64_t row = cut ? 0 : groups * kStreams; row < rows; ++row) {
    SumStretches<1>(terms, scales, {row, done}, {}, columns - done, sums);
  }
}

// Adds kRows rows, `apart` from each other, to the running sums. The last vector of sums ends where
// the rows do.
template <int kRows, class Terms, class S>
JAXNORMS_INLINE void AddRows(const Terms& terms, int64_t row, int64_t apart, int64_t columns,
                             const S* scales, Vector<S>* sums) {
  constexpr int64_t n = kLanes<S>;
  const auto add = [&](int64_t i, Vector<S>& total) __attribute__((always_inline)) {
    const Vector<S> scale = Terms::kScaled ? Many::Load(scales + i) : Vector<S>{};
    Vector<S> sum = terms.template At<Many>(row, i, scale);
    for (int k = 1; k < kRows; ++k)
      Terms::Add(sum, terms.template At<Many>(row + k * apart, i, scale));
    Terms::Add(total, sum);
  };
#pragma GCC unroll 2
  for (int64_t v = 0; v < columns / n; ++v) add(v * n, sums[v]);
  if (columns % n) add(columns - n, sums[columns / n]);
}

// For fewer columns than fill a vector.
template <class Terms>
void SumFewColumns(const Terms terms, const Block& block, double* sums) {
  const int64_t rows = block.rows, columns = block.columns;
  for (int64_t i = 0; i < columns; ++i) {
    const typename Terms::Scalar scale = Terms::kScaled ? block.scale[i] : 1;
    double sum = 0;
    for (int64_t row = 0; row < rows; ++row) Terms::Add(sum, terms.template At<One>(row, i, scale));
    Terms::Add(sums[i], sum);
  }
}

template <class Terms>
JAXNORMS_HOT void SumColumns(const Terms terms, const Block& block, double* sums) {
  using S = typename Terms::Scalar;
  constexpr int64_t n = kLanes<S>;
  const int64_t rows = block.rows, columns = block.columns;

  S scales[Terms::kScaled ? kMaxColumns : 1] = {};
  if constexpr (Terms::kScaled) {
    for (int64_t i = 0; i < columns; ++i) scales[i] = static_cast<S>(block.scale[i]);
  }
  Vector<S> parts[kMaxColumns / n];
  const int64_t whole = columns / n * n, overlap = whole + n - columns;
  for (int64_t row = 0; row < rows;) {
    for (int64_t v = 0; v * n < columns; ++v) parts[v] = Vector<S>{};
    const int64_t end = Min(rows, row + kStreams * kRun), apart = (end - row) / kStreams;
    for (int64_t k = 0; k < apart; ++k) {
      AddRows<kStreams>(terms, row + k, apart, columns, scales, parts);
    }
    for (row += apart * kStreams; row < end; ++row) {
      AddRows<1>(terms, row, 0, columns, scales, parts);
    }
    const S* lanes = reinterpret_cast<const S*>(parts);
    for (int64_t i = 0; i < whole; ++i) Terms::Add(sums[i], lanes[i]);
    for (int64_t i = whole; i < columns; ++i) Terms::Add(sums[i], lanes[i + overlap]);
  }
}

template <int kCount, class T>
JAXNORMS_HOT void AddExamples(const Example* examples, int64_t size, Wide<T>* sum) {
  const T* x[kCount];
  Wide<T> a[kCount], b[kCount];
  for (int k = 0; k < kCount; ++k) {
    x[k] = static_cast<const T*>(examples[k].x);
    a[k] = examples[k].a;
    b[k] = examples[k].b;
  }
  const auto add = [&](auto width, int64_t i) {
    auto total = width.Load(sum + i);
    for (int k = 0; k < kCount; ++k) total += width.Load(x[k] + i) * a[k] * b[k];
    Write(sum + i, total);
  };
  int64_t i = 0;
  for (; i + kLanes<T> <= size; i += kLanes<T>) add(Many{}, i);
  for (; i < size; ++i) add(One{}, i);
}

constexpr int64_t kPickedColumns = 256;

// Halving a long list keeps the error from growing with its length.
template <class T>
JAXNORMS_HOT void SumPicked(const T* x, int64_t stride, int64_t columns, const int64_t* picks,
                            const Wide<T>* weights, int64_t count, Wide<T>* out) {
  if (count > kRun) {
    const int64_t half = count / 2;
    Wide<T> rest[kPickedColumns];
    SumPicked(x, stride, columns, picks, weights, half, out);
    SumPicked(x, stride, columns, picks + half, weights ? weights + half : nullptr, count - half,
              rest);
    for (int64_t i = 0; i < columns; ++i) out[i] += rest[i];
    return;
  }
  const auto step = [&](auto width, int64_t i) {
    decltype(width.Load(x)) total{};
    for (int64_t k = 0; k < count; ++k) {
      total += width.Load(x + picks[k] * stride + i) * (weights ? weights[k] : 1);
    }
    Write(out + i, total);
  };
  int64_t i = 0;
  for (; i + kLanes<T> <= columns; i += kLanes<T>) step(Many{}, i);
  for (; i < columns; ++i) step(One{}, i);
}

}  // namespace
}  // namespace jaxnorms
