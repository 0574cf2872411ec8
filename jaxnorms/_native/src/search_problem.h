// A search's checked arguments, which every way of searching reads.
#pragma once

#include <algorithm>
#include <atomic>
#include <cmath>
#include <limits>

#include "candidates.h"
#include "points.h"

namespace jaxnorms {

// What the benchmarks and tests read, to see how much a search has skipped.
inline std::atomic<int64_t> measured_pairs{0};

template <class T>
bool HasNan(const T* point, int64_t depth) {
  return std::any_of(point, point + depth, [](T value) { return std::isnan(value); });
}

// The results are (..., queries, k). `where` is (..., 1 or queries, points), `query_labels` is
// (..., queries, 1) and `point_labels` is (..., 1, points). One that is not in use has an empty
// last axis. With `unit`, each point is scaled to length 1.
struct SearchArguments {
  ffi::AnyBuffer queries, points, where, query_labels, point_labels, indices, distances;
  Term term;
  bool root, unit;
};

// One matrix of queries, and the points that they are to be compared with.
template <class T>
struct SearchSet {
  const T* queries;
  int64_t first_point, first_result;
  const bool* shared_mask;  // null unless all the queries have the same one
  const bool* own_masks;    // null unless each has its own, of `mask_size` booleans
  int64_t mask_size;
  const int64_t *query_labels, *point_labels;  // or null
  T scale;  // a power of two, by which the scan and the tree multiply queries and points

  // `size` values times the scale, which are in `room` unless that is 1.
  const T* Scaled(const T* values, int64_t size, T* room) const {
    if (scale == 1) return values;
    std::transform(values, values + size, room, [this](T value) { return value * scale; });
    return room;
  }

  bool Usable(int64_t point) const { return !shared_mask || shared_mask[point]; }
  bool OwnMask(int64_t query, int64_t point) const {
    return !own_masks || own_masks[query * mask_size + point];
  }
  bool Allows(int64_t query, int64_t point) const {
    return Usable(point) && OwnMask(query, point) &&
           (!point_labels || query_labels[query] != point_labels[point]);
  }
};

template <class T>
class SearchProblem : public SearchArguments {
 public:
  explicit SearchProblem(const SearchArguments& arguments) : SearchArguments(arguments) {
    const int64_t rank = Rank(indices);
    for (const auto& operand : {queries, points, where, query_labels, point_labels}) {
      Require(Rank(operand) == rank, "the operands' ranks differ");
      for (int64_t axis = 0; axis < rank - 2; ++axis) {
        const int64_t size = operand.dimensions()[axis];
        Require(size == 1 || size == indices.dimensions()[axis], "the operands' shapes differ");
      }
    }
    Require(where.element_type() == ffi::PRED && query_labels.element_type() == ffi::S64 &&
                point_labels.element_type() == ffi::S64 && indices.element_type() == ffi::S32 &&
                x.type == kTypeOf<T>,
            "a buffer has the wrong dtype");
    const auto is = [](const auto& buffer, int64_t rows, int64_t columns) {
      return Rows(buffer) == rows && Columns(buffer) == columns;
    };
    Require(y.depth == depth && Rows(indices) == n &&
                (!masked || is(where, 1, m) || is(where, n, m)) &&
                (!labelled || (is(query_labels, n, 1) && is(point_labels, 1, m))),
            "a buffer has the wrong size");
    Require(m < kNoPoint, "there are too many points for int32 indices");
    Checked<T>(distances, sets * n * k);
  }

  SearchSet<T> SetAt(int64_t b) const {
    const bool* const mask = masked ? Matrix<bool>(where, b) : nullptr;
    return {Matrix<T>(queries, b),
            SetOf(points, b) * m,
            b * n,
            own_masks ? nullptr : mask,
            own_masks ? mask : nullptr,
            m,
            labelled ? Matrix<int64_t>(query_labels, b) : nullptr,
            labelled ? Matrix<int64_t>(point_labels, b) : nullptr,
            ScaleOf(SetOf(points, b) * m)};
  }

  // Two sums of squares can have the same root, and must then tie. The square of the root is one
  // key for them both, and its own root is that root again.
  T Key(T sum) const {
    if (!root) return sum;
    const T distance = std::sqrt(sum);
    return distance * distance;
  }

  const Points<T> x{queries}, y{points};
  const int64_t n = x.count, m = y.count, depth = x.depth;
  const int64_t sets = Extent(indices, 0, Rank(indices) - 2), k = Columns(indices);
  const bool masked = Columns(where) > 0, own_masks = masked && Rows(where) > 1;
  const bool labelled = Columns(point_labels) > 0;
  const DistanceLoops<T>& loops = PanelLoops<T>();
  const int64_t width = loops.panel_width;

 private:
  static int64_t Rows(const ffi::AnyBuffer& v) { return Extent(v, Rank(v) - 2, Rank(v) - 1); }
  static int64_t Columns(const ffi::AnyBuffer& v) { return Extent(v, Rank(v) - 1, Rank(v)); }

  // A query whose squares leave the range is searched again, point by point. So a set that is tiny
  // or huge throughout, going by a sample, is brought to a size near 1 first. The sample is of the
  // points alone, so that no query can change how another is rounded.
  T ScaleOf(int64_t first_point) const {
    constexpr int64_t kSamples = 8, kFeatures = 16;
    constexpr int kRange = std::numeric_limits<T>::max_exponent;
    if (term != Term::kSquare || unit || m < kSamples) return 1;
    const int64_t features = std::min(depth, kFeatures);
    int least = kRange, most = -kRange;
    for (int64_t i = 0; i < kSamples; ++i) {
      T row[kFeatures], size = 0;
      y.Read(first_point + i * m / kSamples, 1, 0, features, row);
      for (int64_t d = 0; d < features; ++d) size = std::max(size, std::abs(row[d]));
      if (!std::isnormal(size)) continue;
      least = std::min(least, std::ilogb(size)), most = std::max(most, std::ilogb(size));
    }
    const bool extreme = least <= most && (most < -kRange / 8 || least > kRange / 3);
    return extreme ? std::ldexp(T{1}, -std::min(most, kRange - 2)) : 1;
  }

  // The matrix of `v` that goes with set `b` of the results. Any leading axis may be broadcast.
  int64_t SetOf(const ffi::AnyBuffer& v, int64_t b) const {
    int64_t set = 0;
    for (int64_t axis = Rank(indices) - 3, stride = 1; axis >= 0; --axis) {
      set += b % v.dimensions()[axis] * stride;
      stride *= v.dimensions()[axis], b /= indices.dimensions()[axis];
    }
    return set;
  }

  template <class Element>
  const Element* Matrix(const ffi::AnyBuffer& v, int64_t b) const {
    return Data<Element>(v) + SetOf(v, b) * Rows(v) * Columns(v);
  }
};

}  // namespace jaxnorms
