// Loops that add things up. Short runs are summed in the vector's type and runs are added in
// double, so that the error does not grow with the length of a sum.
#pragma once

#include "loops.h"
#include "simd.h"

namespace jaxnorms {
namespace {

// How many terms one lane adds before its sum moves to a double.
constexpr int64_t kRun = 64;

// Reads the terms of a block, with its options fixed at compile time.
template <class T, Term kTerm, bool kSubtract, bool kScale>
struct Terms {
  using Scalar = Wide<T>;
  static constexpr bool kScaled = kScale;

  const T *x, *y;
  int64_t x_stride, y_stride;

  explicit Terms(const Block& block)
      : x(static_cast<const T*>(block.x)),
        y(static_cast<const T*>(block.y)),
        x_stride(block.x_stride),
        y_stride(block.y_stride) {}

  template <class Width, class Scale>
  JAXNORMS_INLINE auto At(int64_t row, int64_t column, [[maybe_unused]] Scale scale) const {
    auto value = Width::Load(x + row * x_stride + column);
    if constexpr (kSubtract) value -= Width::Load(y + row * y_stride + column);
    if constexpr (kScale) value *= scale;
    if constexpr (kTerm == Term::kAbs) value = Abs(value);
    if constexpr (kTerm == Term::kSquare) value *= value;
    return value;
  }
};

template <class Terms>
void SumRows(const Terms terms, const Block& block, double* sums) {
  using S = typename Terms::Scalar;
  constexpr int64_t n = kLanes<S>;
  const int64_t rows = block.rows, columns = block.columns;

  for (int64_t row = 0; row < rows; ++row) {
    const S scale = Terms::kScaled ? static_cast<S>(block.scale[row]) : 1;
    if (columns < n) {
      S sum = 0;
      for (int64_t i = 0; i < columns; ++i) sum += terms.template At<One>(row, i, scale);
      sums[row] += sum;
      continue;
    }
    const auto at = [&](int64_t i) { return terms.template At<Many>(row, i, scale); };
    double total = 0;
    Vector<S> sum{};
    int64_t i = 0;
    while (i + 4 * n <= columns) {
      if (i > 0) total += AddLanes<S>(sum);
      Vector<S> parts[4] = {};
      for (const int64_t end = Min(columns, i + 4 * n * kRun); i + 4 * n <= end; i += 4 * n) {
        for (int k = 0; k < 4; ++k) parts[k] += at(i + k * n);
      }
      sum = (parts[0] + parts[1]) + (parts[2] + parts[3]);
    }
    for (; i + n <= columns; i += n) sum += at(i);
    // The last vector ends where the row does, and drops the lanes that were already counted.
    if (i < columns) sum += KeepLast<S>(at(columns - n), columns - i);
    sums[row] += total + AddLanes<S>(sum);
  }
}

// Adds kRows rows to the running sums, whose last vector ends where the rows do.
template <int kRows, class Terms, class S>
JAXNORMS_INLINE void AddRows(const Terms& terms, int64_t row, int64_t columns, const S* scales,
                             Vector<S>* sums) {
  constexpr int64_t n = kLanes<S>;
  for (int64_t v = 0; v * n < columns; ++v) {
    const int64_t i = Min(v * n, columns - n);
    const Vector<S> scale = Terms::kScaled ? Many::Load(scales + i) : Vector<S>{};
    Vector<S> sum = terms.template At<Many>(row, i, scale);
    for (int k = 1; k < kRows; ++k) sum += terms.template At<Many>(row + k, i, scale);
    sums[v] += sum;
  }
}

template <class Terms>
void SumColumns(const Terms terms, const Block& block, double* sums) {
  using S = typename Terms::Scalar;
  constexpr int64_t n = kLanes<S>;
  const int64_t rows = block.rows, columns = block.columns;

  S scales[Terms::kScaled ? kMaxColumns : 1] = {};
  if constexpr (Terms::kScaled) {
    for (int64_t i = 0; i < columns; ++i) scales[i] = static_cast<S>(block.scale[i]);
  }
  if (columns < n) {
    for (int64_t i = 0; i < columns; ++i) {
      const S scale = scales[Terms::kScaled ? i : 0];
      double sum = 0;
      for (int64_t row = 0; row < rows; ++row) sum += terms.template At<One>(row, i, scale);
      sums[i] += sum;
    }
    return;
  }
  Vector<S> parts[kMaxColumns / n];
  const int64_t whole = columns / n * n, overlap = whole + n - columns;
  for (int64_t row = 0; row < rows;) {
    for (int64_t v = 0; v * n < columns; ++v) parts[v] = Vector<S>{};
    const int64_t end = Min(rows, row + 4 * kRun);
    for (; row + 4 <= end; row += 4) AddRows<4>(terms, row, columns, scales, parts);
    for (; row < end; ++row) AddRows<1>(terms, row, columns, scales, parts);
    const S* lanes = reinterpret_cast<const S*>(parts);
    for (int64_t i = 0; i < whole; ++i) sums[i] += lanes[i];
    for (int64_t i = whole; i < columns; ++i) sums[i] += lanes[i + overlap];
  }
}

template <class T>
double AddScaled(const T* x, const T* next, int64_t size, Wide<T> a, Wide<T> b, Wide<T>* sum) {
  using S = Wide<T>;
  constexpr int64_t n = kLanes<T>;
  const auto step = [&](auto width, int64_t i) {
    Write(sum + i, width.Load(sum + i) + width.Load(x + i) * a * b);
    const auto value = width.Load(next + i);
    return value * value;
  };
  double squares = 0;
  int64_t i = 0;
  while (i + 4 * n <= size) {
    Vector<S> parts[4] = {};
    for (const int64_t end = Min(size, i + 4 * n * kRun); i + 4 * n <= end; i += 4 * n) {
      for (int k = 0; k < 4; ++k) parts[k] += step(Many{}, i + k * n);
    }
    squares += AddLanes<S>((parts[0] + parts[1]) + (parts[2] + parts[3]));
  }
  for (; i < size; ++i) squares += step(One{}, i);
  return squares;
}

template <class T>
void SumPicked(const T* x, int64_t columns, const int64_t* picks, int64_t count, Wide<T>* out) {
  for (int64_t first = 0; first < count; first += kRun) {
    const int64_t end = Min(count, first + kRun);
    const auto step = [&](auto width, int64_t i) {
      auto sum = width.Load(x + picks[first] * columns + i);
      for (int64_t k = first + 1; k < end; ++k) sum += width.Load(x + picks[k] * columns + i);
      Write(out + i, first == 0 ? sum : sum + width.Load(out + i));
    };
    int64_t i = 0;
    for (; i + kLanes<T> <= columns; i += kLanes<T>) step(Many{}, i);
    for (; i < columns; ++i) step(One{}, i);
  }
}

}  // namespace
}  // namespace jaxnorms
