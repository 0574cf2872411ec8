// Layers of rows that are too short for vectors along them. Each lane takes one row instead.
#pragma once

#include "layer_loops.h"

namespace jaxnorms {
namespace {

// Shorter rows than this would spend most of their time on scalars and on adding up lanes.
template <class T>
constexpr int64_t kShortRow = 2 * kLanes<T>;

// Up to one row for each lane, transposed, so that a vector holds one column.
template <class T>
struct Columns {
  using S = Wide<T>;
  static constexpr int64_t kRoom = (kShortRow<T> + 2) * kLanes<T>;
  Vector<S> at[kShortRow<T>];

  // The lanes that have no row hold zeros.
  __attribute__((noinline)) void Load(const T* x, int64_t rows, int64_t columns) {
    S flat[kRoom];
    EachOf<S>(rows * columns, [&](auto width, int64_t i) { Write(flat + i, width.Load(x + i)); });
    for (int64_t i = rows * columns; i < kLanes<T> * (columns + 1); i += kLanes<T>) {
      Write(flat + i, Vector<S>{});
    }
    for (int64_t c = 0; c < columns; c += kLanes<T>) {
      Vector<S> square[kLanes<T>];
#pragma GCC unroll 16
      for (int k = 0; k < kLanes<T>; ++k) square[k] = Many::Load(flat + k * columns + c);
      Transpose(square);
#pragma GCC unroll 16
      for (int k = 0; k < kLanes<T>; ++k) at[c + k] = square[k];
    }
  }

  __attribute__((noinline)) void Save(T* out, int64_t rows, int64_t columns) const {
    S flat[kRoom];
    // A row's last vector runs on into the rows after it, which are therefore written later.
    for (int64_t c = (columns - 1) / kLanes<T> * kLanes<T>; c >= 0; c -= kLanes<T>) {
      Vector<S> square[kLanes<T>];
#pragma GCC unroll 16
      for (int k = 0; k < kLanes<T>; ++k) square[k] = at[c + k];
      Transpose(square);
#pragma GCC unroll 16
      for (int k = 0; k < kLanes<T>; ++k) Write(flat + k * columns + c, square[k]);
    }
    EachOf<S>(rows * columns, [&](auto width, int64_t i) { Store(width.Load(flat + i), out + i); });
  }
};

// These two move a number for each of `count` rows, from row `first` on.
template <class S>
JAXNORMS_INLINE Vector<S> LoadLanes(const void* array, int64_t first, int64_t count) {
  if (count == kLanes<S>) return Many::Load(&At<S>(array, first));
  Vector<S> lanes{};
  __builtin_memcpy(&lanes, &At<S>(array, first), count * sizeof(S));
  return lanes;
}

template <class S>
JAXNORMS_INLINE void SaveLanes(Vector<S> lanes, void* array, int64_t first, int64_t count) {
  if (count == kLanes<S>) Write(&At<S>(array, first), lanes);
  else __builtin_memcpy(&At<S>(array, first), &lanes, count * sizeof(S));
}

// Adds the lanes of each column to its total.
template <class S>
__attribute__((noinline)) void AddColumns(const Vector<S>* lanes, int64_t columns, void* totals) {
  for (int64_t c = 0; c < columns; ++c) At<S>(totals, c) += AddLanes<S>(lanes[c]);
}

template <class T, bool kCentred>
JAXNORMS_HOT void ForwardShortRows(const Forward& f) {
  using S = Wide<T>;
  using V = Vector<S>;
  const int64_t columns = f.columns;
  const S share = 1.0 / columns, eps = f.eps;
  const S *weights = static_cast<const S*>(f.weights), *bias = static_cast<const S*>(f.bias);

  for (int64_t first = 0; first < f.rows; first += kLanes<T>) {
    const int64_t count = Min(kLanes<T>, f.rows - first);
    const T* const x = static_cast<const T*>(f.x) + first * columns;
    T* const out = static_cast<T*>(f.out) + first * columns;
    Columns<T> v;
    v.Load(x, count, columns);
    const V pivot = kCentred ? v.at[0] : V{};
    V mean{}, squares{};
    for (int64_t c = 0; kCentred && c < columns; ++c) mean += v.at[c] -= pivot;
    mean *= share;
    for (int64_t c = 0; c < columns; ++c) {
      v.at[c] -= mean;
      squares += v.at[c] * v.at[c];
    }
    squares = squares * share + eps;
    const V inverse = 1 / Sqrt(squares);
    for (int64_t c = 0; c < columns; ++c) {
      v.at[c] = v.at[c] * inverse * weights[c];
      if constexpr (kCentred) v.at[c] += bias[c];
    }
    v.Save(out, count, columns);

    const Moments& m = f.moments;
    if (m.scale) SaveLanes<S>(V{} + 1, m.scale, first, count);
    if (m.inverse) SaveLanes<S>(inverse, m.inverse, first, count);
    if (m.pivot) SaveLanes<S>(pivot, m.pivot, first, count);
    if (m.mean) SaveLanes<S>(mean, m.mean, first, count);

    // A row that left the range, or whose pivot is an outlier, is taken again on its own.
    uint32_t again = LanesBelow(squares, V{} + S(kLow<S>)) |
                     LanesBelow(V{} + S(kHigh<S>), squares) | LanesBelow(8 * squares, mean * mean);
    for (again &= ~uint32_t{0} >> (32 - count); again; again &= again - 1) {
      const int k = __builtin_ctz(again);
      const auto own = [&](void* array) { return array ? &At<S>(array, first + k) : nullptr; };
      ForwardRows<T, kCentred>({x + k * columns,
                                1,
                                columns,
                                f.eps,
                                weights,
                                bias,
                                out + k * columns,
                                {own(m.scale), own(m.inverse), own(m.pivot), own(m.mean)}});
    }
  }
}

template <class T, bool kCentred>
JAXNORMS_HOT void BackwardShortRows(const Backward& b) {
  using S = Wide<T>;
  using V = Vector<S>;
  const int64_t columns = b.columns;
  const S share = 1.0 / columns;
  const S* weights = static_cast<const S*>(b.weights);
  const V one = V{} + 1;
  V dweights[kShortRow<T>] = {}, dbias[kShortRow<T>] = {};

  for (int64_t first = 0; first < b.rows; first += kLanes<T>) {
    const int64_t count = Min(kLanes<T>, b.rows - first);
    const auto moment = [&](const void* array) { return LoadLanes<S>(array, first, count); };
    const V scale = moment(b.moments.scale), inverse = moment(b.moments.inverse);
    const V pivot = kCentred ? moment(b.moments.pivot) : V{};
    const V mean = kCentred ? moment(b.moments.mean) : V{};
    const V down = scale < 1 ? scale : one, up = scale > 1 ? scale : one;
    const V half = scale < 1 ? one / kRootStep<S> : scale > 1 ? one * kRootStep<S> : one;

    Columns<T> out, g;
    out.Load(static_cast<const T*>(b.x) + first * columns, count, columns);
    g.Load(static_cast<const T*>(b.dout) + first * columns, count, columns);
    // A row whose cotangent is all zeros adds nothing, even if it holds NaN.
    V size{}, g_mean{}, along{};
    for (int64_t c = 0; c < columns; ++c) size += Abs(g.at[c]);
    const auto unless_masked = [&](V value) { return size == 0 ? V{} : value; };
    for (int64_t c = 0; c < columns; ++c) {
      out.at[c] = unless_masked(((out.at[c] * down - pivot * down) * up - mean) * inverse);
      dweights[c] += g.at[c] * out.at[c];
      if constexpr (kCentred) dbias[c] += g.at[c];
      g.at[c] *= weights[c];
      if constexpr (kCentred) g_mean += g.at[c];
      along += out.at[c] * g.at[c];
    }
    g_mean *= share, along = unless_masked(along * share);
    for (int64_t c = 0; c < columns; ++c) {
      g.at[c] = unless_masked((g.at[c] - out.at[c] * along - g_mean) * (inverse * half) * half);
    }
    g.Save(static_cast<T*>(b.dx) + first * columns, count, columns);
    SaveLanes<S>(along, b.along, first, count);
  }
  AddColumns<S>(dweights, columns, b.dweights);
  if constexpr (kCentred) AddColumns<S>(dbias, columns, b.dbias);
}

}  // namespace
}  // namespace jaxnorms
