// Loops over all pairs of points. They are tiled in registers like a matrix product, with a
// subtraction before each multiply-add so that close points far from the origin do not cancel.
#pragma once

#include "loops.h"
#include "simd.h"

namespace jaxnorms {
namespace {

template <class T>
constexpr int64_t kPanelWidth = 2 * kLanes<T>;

// Twelve sums, two vectors of the panel and two temporaries fill AVX2's sixteen registers.
constexpr int kTileRows = 6;

// Every distance is summed with this step, in the order of the features, so that it has the same
// bits whichever loop measures it.
template <Term kTerm, class V, class Other>
JAXNORMS_INLINE void AddTerm(V& sum, V a, Other b) {
  const V offset = a - b;
  if constexpr (kTerm == Term::kSquare) sum += offset * offset;
  else if constexpr (kTerm == Term::kAbs) sum += Abs(offset);
  else sum -= a * b;
}

// The distances from kRows rows of x to the points in the first kVectors vectors of a panel, of
// which `columns` are written.
template <Term kTerm, int kRows, int kVectors, class T>
JAXNORMS_INLINE void Tile(const T* x, int64_t stride, const T* panel, int64_t columns,
                          int64_t depth, bool add, T* out, int64_t out_stride) {
  Vector<T> sums[kRows][kVectors] = {};
  for (int64_t d = 0; d < depth; ++d) {
#pragma GCC unroll 8
    for (int i = 0; i < kRows; ++i) {
      for (int k = 0; k < kVectors; ++k) {
        AddTerm<kTerm>(sums[i][k], Many::Load(panel + (2 * d + k) * kLanes<T>), x[i * stride + d]);
      }
    }
  }
#pragma GCC unroll 8
  for (int i = 0; i < kRows; ++i) {
    for (int k = 0; k < kVectors; ++k) {
      T* const to = out + i * out_stride + k * kLanes<T>;
      if ((k + 1) * kLanes<T> <= columns) {
        Write(to, add ? Many::Load(to) + sums[i][k] : sums[i][k]);
      } else {
        T last[kLanes<T>];
        Write(last, sums[i][k]);
        for (int64_t j = 0; j < columns - k * kLanes<T>; ++j)
          to[j] = add ? to[j] + last[j] : last[j];
      }
    }
  }
}

template <Term kTerm, class T>
JAXNORMS_HOT void Tiles(const T* x, int64_t rows, int64_t x_stride, const T* panels,
                        int64_t columns, int64_t depth, bool add, T* out, int64_t out_stride) {
  const auto across = [&](auto count, int64_t i) {
    int64_t j = 0;
    for (; j + kLanes<T> < columns; j += kPanelWidth<T>) {
      Tile<kTerm, count, 2>(x + i * x_stride, x_stride, panels + j * depth, columns - j, depth, add,
                            out + i * out_stride + j, out_stride);
    }
    if (j < columns) {
      Tile<kTerm, count, 1>(x + i * x_stride, x_stride, panels + j * depth, columns - j, depth, add,
                            out + i * out_stride + j, out_stride);
    }
  };
  int64_t i = 0;
  for (; i + kTileRows <= rows; i += kTileRows) across(std::integral_constant<int, kTileRows>{}, i);
  for (; i < rows; ++i) across(std::integral_constant<int, 1>{}, i);
}

template <class T, class... Args>
void Distances(Term term, const T* x, Args... args) {
  if (term == Term::kSquare) Tiles<Term::kSquare>(x, args...);
  else if (term == Term::kAbs) Tiles<Term::kAbs>(x, args...);
  else Tiles<Term::kProduct>(x, args...);
}

// Each lane follows its own pair, so squares of their features are transposed.
template <Term kTerm, class T>
void SomePairs(const T* const* xs, const T* const* ys, int64_t depth, T* out) {
  Vector<T> total{};
  for (int64_t run = 0; run < depth; run += kDepthRun) {
    Vector<T> sum{};
    const int64_t end = Min(depth, run + kDepthRun);
    int64_t d = run;
    for (; d + kLanes<T> <= end; d += kLanes<T>) {
      Vector<T> x[kLanes<T>], y[kLanes<T>];
#pragma GCC unroll 16
      for (int j = 0; j < kLanes<T>; ++j) {
        x[j] = Many::Load(xs[j] + d), y[j] = Many::Load(ys[j] + d);
      }
      Transpose(x), Transpose(y);
#pragma GCC unroll 16
      for (int j = 0; j < kLanes<T>; ++j) AddTerm<kTerm>(sum, x[j], y[j]);
    }
    for (; d < end; ++d) {
      Vector<T> x{}, y{};
#pragma GCC unroll 16
      for (int j = 0; j < kLanes<T>; ++j) x[j] = xs[j][d], y[j] = ys[j][d];
      AddTerm<kTerm>(sum, x, y);
    }
    total = run ? total + sum : sum;
  }
  Write(out, total);
}

template <class T, class... Args>
void Pairs(Term term, const T* const* xs, Args... args) {
  if (term == Term::kSquare) SomePairs<Term::kSquare>(xs, args...);
  else SomePairs<Term::kProduct>(xs, args...);
}

template <Term kTerm, class T>
JAXNORMS_HOT uint32_t SomeBoxes(const T* x, const T* low, const T* high, int64_t depth, T bound,
                                T* out) {
  Vector<T> sums[2] = {};
  for (int64_t d = 0; d < depth; ++d) {
    for (int k = 0; k < 2; ++k) {
      const int64_t at = (2 * d + k) * kLanes<T>;
      const Vector<T> from = Many::Load(low + at), to = Many::Load(high + at);
      const Vector<T> value = x[d] - Vector<T>{}, above = value < from ? from : value;
      AddTerm<kTerm>(sums[k], value, to < above ? to : above);
    }
  }
  uint32_t lanes = 0;
  for (int k = 0; k < 2; ++k) {
    Write(out + k * kLanes<T>, sums[k]);
    lanes |= Lanes(~(sums[k] > bound)) << k * kLanes<T>;
  }
  return lanes;
}

template <class T, class... Args>
uint32_t Boxes(Term term, const T* x, Args... args) {
  if (term == Term::kSquare) return SomeBoxes<Term::kSquare>(x, args...);
  return SomeBoxes<Term::kAbs>(x, args...);
}

template <class T>
JAXNORMS_HOT void Unlike(const int64_t* panel_labels, const int64_t* row_labels, int64_t rows,
                         uint32_t* lanes) {
  for (int64_t i = 0; i < rows; ++i) {
    uint32_t same = 0;
    for (int64_t j = 0; j < kPanelWidth<T>; j += kLanes<double>) {
      same |= Lanes(Read<Vector<int64_t>>(panel_labels + j) == row_labels[i]) << j;
    }
    lanes[i] &= ~same;
  }
}

template <class T>
JAXNORMS_HOT bool Roots(T* sums, int64_t count) {
  Bits<T> outside = 0;
  for (int64_t j = 0; j < count; ++j) outside |= (sums[j] < T(kLow<T>)) | (sums[j] > T(kHigh<T>));
  if (outside) return false;
  for (int64_t j = 0; j < count; ++j)
    sums[j] = sizeof(T) == 8 ? T(__builtin_sqrt(sums[j])) : __builtin_sqrtf(sums[j]);
  return true;
}

template <class T>
JAXNORMS_HOT uint32_t Below(const T* tile, int64_t rows, const T* bounds, uint32_t* lanes) {
  const Vector<T> low = Many::Load(bounds), high = Many::Load(bounds + kLanes<T>);
  uint32_t any = 0;
  for (int64_t i = 0; i < rows; ++i, tile += kPanelWidth<T>) {
    any |= lanes[i] = LanesBelow(Many::Load(tile), low) |
                      LanesBelow(Many::Load(tile + kLanes<T>), high) << kLanes<T>;
  }
  return any;
}

template <class T>
JAXNORMS_HOT void Least(const T* tile, int64_t rows, int64_t first, T* least, T* before,
                        int32_t* found) {
  using Integers = Vector<Bits<T>>;
  Vector<T> keys[2] = {Many::Load(least), Many::Load(least + kLanes<T>)};
  Vector<T> beaten[2] = {Many::Load(before), Many::Load(before + kLanes<T>)};
  Integers at[2] = {Integers{} - 1, Integers{} - 1};
  for (int64_t i = 0; i < rows; ++i) {
    for (int k = 0; k < 2; ++k) {
      const Vector<T> key = Many::Load(tile + (2 * i + k) * kLanes<T>);
      const auto keep = (key >= keys[k]) | (key != key);
      at[k] = keep ? at[k] : Integers{} + static_cast<Bits<T>>(first + i);
      beaten[k] = keep ? beaten[k] : keys[k];
      keys[k] = keep ? keys[k] : key;
    }
  }
  for (int k = 0; k < 2; ++k, found += kLanes<T>) {
    using Found = Vector<int32_t, 4 * kLanes<T>>;
    const Found index = __builtin_convertvector(at[k], Found);
    Write(least + k * kLanes<T>, keys[k]);
    Write(before + k * kLanes<T>, beaten[k]);
    Write(found, index < 0 ? Read<Found>(found) : index);
  }
}

// Adds the lanes of each vector to its total.
template <int kFeatures, class T>
__attribute__((noinline)) void AddRows(const Vector<T> (*lanes)[kFeatures], int64_t rows, T* totals,
                                       int64_t stride) {
  for (int64_t i = 0; i < rows; ++i) {
    for (int d = 0; d < kFeatures; ++d) totals[i * stride + d] += AddLanes<T>(lanes[i][d]);
  }
}

// Both gradients come from the same differences. Those of the others stay in lanes until every
// panel has added to them. A pair whose weight is zero adds nothing, even if it is not finite, but
// seeing to that costs a step.
template <Term kTerm, int kFeatures, bool kFinite, bool kBoth, class T>
JAXNORMS_INLINE void PullFeatures(const Pulling<T>& p, int64_t first) {
  constexpr int64_t width = kPanelWidth<T>;
  const int64_t rows = p.rows, stride = p.stride;
  const T* weights = p.weights;
  Vector<T> lanes[kPullRows][kFeatures];
  if constexpr (kBoth) __builtin_memset(lanes, 0, rows * sizeof lanes[0]);
  for (int64_t panel = 0; panel < p.count; ++panel) {
    const int64_t at = (panel * p.depth + first) * width;
    Vector<T> points[2 * kFeatures], sums[2 * kFeatures] = {};
    for (int k = 0; k < 2 * kFeatures; ++k) points[k] = Many::Load(p.panels + at + k * kLanes<T>);
    const T* other = p.others + first;
    for (int64_t i = 0; i < rows; ++i, weights += width, other += stride) {
#pragma GCC unroll 12
      for (int k = 0; k < 2 * kFeatures; ++k) {
        const Vector<T> weight = Many::Load(weights + k % 2 * kLanes<T>);
        Vector<T> slope = points[k] - other[k / 2];
        if constexpr (kTerm == Term::kAbs) slope = slope > 0 ? 1 : slope < 0 ? -1 : slope;
        if constexpr (!kFinite) slope = UnlessZero(weight, slope);
        sums[k] += weight * slope;
        if constexpr (kBoth) lanes[i][k / 2] -= weight * slope;
      }
    }
    for (int k = 0; k < 2 * kFeatures; ++k) {
      T* const total = p.sums + at + k * kLanes<T>;
      Write(total, Many::Load(total) + sums[k]);
    }
  }
  if constexpr (kBoth) AddRows<kFeatures, T>(lanes, rows, p.other_sums + first, p.other_stride);
}

template <Term kTerm, bool kFinite, bool kBoth, class T>
JAXNORMS_HOT void PullAll(const Pulling<T> p) {
  int64_t d = 0;
  // One gradient needs the sums of six features to hide their latency, and AVX-512 has the room.
  if constexpr (kVectorBytes == 64 && kFinite && !kBoth) {
    for (; d + 6 <= p.depth; d += 6) PullFeatures<kTerm, 6, kFinite, kBoth>(p, d);
  }
  for (; d + 3 <= p.depth; d += 3) PullFeatures<kTerm, 3, kFinite, kBoth>(p, d);
  for (; d < p.depth; ++d) PullFeatures<kTerm, 1, kFinite, kBoth>(p, d);
}

template <Term kTerm, class T>
void PullBy(const Pulling<T>& p) {
  if (p.other_sums) p.finite ? PullAll<kTerm, true, true>(p) : PullAll<kTerm, false, true>(p);
  else p.finite ? PullAll<kTerm, true, false>(p) : PullAll<kTerm, false, false>(p);
}

template <class T>
void Pull(const Pulling<T>& p) {
  p.term == Term::kAbs ? PullBy<Term::kAbs>(p) : PullBy<Term::kSquare>(p);
}

}  // namespace
}  // namespace jaxnorms
