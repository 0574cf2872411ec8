// What the handlers on sets of points share. A set is (..., count, depth).
#pragma once

#include <algorithm>
#include <cmath>
#include <cstring>

#include "handler.h"
#include "range.h"

namespace jaxnorms {

constexpr int64_t kMaxPanelWidth = 32;
constexpr int64_t kFewPoints = 8;  // fewer would leave most of a panel empty

template <class T>
constexpr Type kTypeOf = sizeof(T) == 8 ? Type::kF64 : Type::kF32;

template <class T>
const DistanceLoops<T>& PanelLoops() {
  if constexpr (sizeof(T) == 8) return ActiveLoops().f64;
  else return ActiveLoops().f32;
}

inline Term PairTermOf(int64_t number) {
  const auto term = static_cast<Term>(number);
  Require(term == Term::kAbs || term == Term::kSquare || term == Term::kProduct, "unknown term");
  return term;
}

inline Type PointTypeOf(const ffi::AnyBuffer& x) {
  if (x.element_type() == ffi::S8) return Type::kS8;
  return x.element_type() == ffi::U8 ? Type::kU8 : TypeOf(x);
}

// Points of any float type or of 8 bits, which are read as T a tile at a time.
template <class T>
struct Points {
  Type type;
  const void* data;
  int64_t sets, count, depth;

  explicit Points(const ffi::AnyBuffer& x)
      : type(PointTypeOf(x)),
        data(x.untyped_data()),
        sets(Extent(x, 0, Rank(x) - 2)),
        count(Extent(x, Rank(x) - 2, Rank(x) - 1)),
        depth(Extent(x, Rank(x) - 1, Rank(x))) {}

  struct Tile {
    const T* data;
    int64_t stride;
  };

  ScratchArray<T> Room(int64_t size) const { return Scratch<T>(type == kTypeOf<T> ? 0 : size); }

  // Some features of some rows, which count through all the sets. They are in `room` if that is
  // not null, and must be unless they have type T.
  Tile Read(int64_t row, int64_t rows, int64_t feature, int64_t features, T* room) const {
    const auto at = [&](int64_t i) { return Advance(data, type, (row + i) * depth + feature); };
    if (!room) return {static_cast<const T*>(at(0)), depth};
    const bool whole = features == depth;
    const int64_t runs = whole ? 1 : rows, size = whole ? rows * depth : features;
    for (int64_t i = 0; i < runs; ++i) PanelLoops<T>().widen(type, at(i), size, room + i * size);
    return {room, features};
  }

  const T* Read(int64_t row, int64_t rows, T* room) const {
    return Read(row, rows, 0, depth, room).data;
  }
};

// panel[d][j] = from[j * point_stride + d * feature_stride], and zero for j >= count.
template <class T>
void Pack(const T* from, int64_t point_stride, int64_t feature_stride, int64_t count, int64_t depth,
          int64_t width, T* panel) {
  if (count < width) std::fill_n(panel, depth * width, T{0});
  if (point_stride == 1) {
    for (int64_t d = 0; d < depth; ++d) {
      // A copy whose length is known needs no call.
      int64_t j = 0;
      for (; j + 8 <= count; j += 8) {
        std::memcpy(panel + d * width + j, from + d * feature_stride + j, 8 * sizeof(T));
      }
      for (; j < count; ++j) panel[d * width + j] = from[d * feature_stride + j];
    }
    return;
  }
  for (int64_t j = 0; j < count; ++j) {
    for (int64_t d = 0; d < depth; ++d) {
      panel[d * width + j] = from[j * point_stride + d * feature_stride];
    }
  }
}

constexpr int64_t kMaxAlong = 256;

// The distances from `point` to at most kMaxAlong rows, with the vectors along the features.
template <class T>
void Along(Term term, const T* rows, int64_t count, const T* point, int64_t depth, double* out) {
  double ones[kMaxAlong];
  const bool product = term == Term::kProduct;
  std::fill_n(ones, product ? count : 0, 1.0);
  std::fill_n(out, count, 0.0);
  ActiveLoops().sum_rows(
      {kTypeOf<T>, term, rows, point, product ? ones : nullptr, count, depth, depth, 0}, out);
  for (int64_t i = 0; product && i < count; ++i) out[i] = -out[i];
}

// The sum of the squares of x - y, or of x if y is null, at a scale that keeps it in range.
struct Squares {
  double sum = 0, scale = 1;

  template <class T>
  Squares(const T* x, const T* y, int64_t depth) {
    Block block{kTypeOf<T>, Term::kSquare, x, y, nullptr, 1, depth, depth, 0};
    ActiveLoops().sum_rows(block, &sum);
    if ((scale = Range(kTypeOf<T>).Scale(sum)) == 1) return;
    sum = 0, block.scale = &scale;
    ActiveLoops().sum_rows(block, &sum);
  }

  double Root() const { return std::sqrt(sum) / scale; }
};

}  // namespace jaxnorms
