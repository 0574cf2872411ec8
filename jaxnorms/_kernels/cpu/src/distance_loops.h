// Loops over all pairs of points. They are tiled in registers like a matrix product, with a
// subtraction before each multiply-add so that close points far from the origin do not cancel.
#pragma once

#include "simd.h"

namespace jaxnorms {
namespace {

template <class T>
constexpr int64_t kPanelWidth = 2 * kLanes<T>;

// Twelve sums, two vectors of the panel and two temporaries fill AVX2's sixteen registers.
constexpr int kTileRows = 6;

// How many features are summed in registers at a time, which bounds the rounding error.
constexpr int64_t kDepthRun = 256;

template <class T, int kRows>
struct Tile {
  Vector<T> sums[kRows][2];
};

template <int kRows, class T>
JAXNORMS_INLINE Tile<T, kRows> TileRun(const T* x, int64_t stride, const T* panel, int64_t depth,
                                       int64_t first) {
  Tile<T, kRows> tile{};
  for (int64_t d = first, end = Min(depth, first + kDepthRun); d < end; ++d) {
    const Vector<T> low = Many::Load(panel + d * kPanelWidth<T>);
    const Vector<T> high = Many::Load(panel + d * kPanelWidth<T> + kLanes<T>);
#pragma GCC unroll 8
    for (int i = 0; i < kRows; ++i) {
      const Vector<T> a = low - x[i * stride + d], b = high - x[i * stride + d];
      tile.sums[i][0] += a * a;
      tile.sums[i][1] += b * b;
    }
  }
  return tile;
}

// The squared distances from kRows rows of x to the points of one panel.
template <int kRows, class T>
JAXNORMS_INLINE Tile<T, kRows> TileDistances(const T* x, const T* panel, int64_t depth) {
  Tile<T, kRows> tile = TileRun<kRows>(x, depth, panel, depth, 0);
  for (int64_t first = kDepthRun; first < depth; first += kDepthRun) {
    const Tile<T, kRows> more = TileRun<kRows>(x, depth, panel, depth, first);
    for (int i = 0; i < kRows; ++i) {
      for (int k = 0; k < 2; ++k) tile.sums[i][k] += more.sums[i][k];
    }
  }
  return tile;
}

template <int kRows, class T>
void DistanceRows(const T* x, int64_t x_stride, const T* panels, int64_t columns, int64_t depth,
                  bool add, T* out, int64_t out_stride) {
  for (int64_t j = 0; j < columns; j += kPanelWidth<T>) {
    const auto tile = TileRun<kRows>(x, x_stride, panels + j * depth, depth, 0);
#pragma GCC unroll 8
    for (int i = 0; i < kRows; ++i) {
      T* row = out + i * out_stride + j;
      if (j + kPanelWidth<T> <= columns) {
        for (int k = 0; k < 2; ++k, row += kLanes<T>) {
          Write(row, add ? Many::Load(row) + tile.sums[i][k] : tile.sums[i][k]);
        }
      } else {
        T last[kPanelWidth<T>];
        Write(last, tile.sums[i][0]);
        Write(last + kLanes<T>, tile.sums[i][1]);
        for (int64_t k = 0; k < columns - j; ++k) row[k] = add ? row[k] + last[k] : last[k];
      }
    }
  }
}

// For a depth of up to kDepthRun.
template <class T>
void Distances(const T* x, int64_t rows, int64_t x_stride, const T* panels, int64_t columns,
               int64_t depth, bool add, T* out, int64_t out_stride) {
  int64_t i = 0;
  for (; i + kTileRows <= rows; i += kTileRows) {
    DistanceRows<kTileRows>(x + i * x_stride, x_stride, panels, columns, depth, add,
                            out + i * out_stride, out_stride);
  }
  for (; i < rows; ++i) {
    DistanceRows<1>(x + i * x_stride, x_stride, panels, columns, depth, add, out + i * out_stride,
                    out_stride);
  }
}

// The best code so far for each point of a panel. Distances are compared by their bits, which
// order as the numbers do and put NaN after infinity.
template <class T>
struct Best {
  using Integers = Vector<Bits<T>>;
  Integers keys[2], indices[2] = {};

  Best() { keys[0] = keys[1] = BitCast<Bits<T>>(static_cast<T>(__builtin_inf())) + 1 + Integers{}; }

  template <int kRows>
  JAXNORMS_INLINE void Update(const Tile<T, kRows>& tile, int64_t first_code) {
#pragma GCC unroll 8
    for (int i = 0; i < kRows; ++i) {
      const Integers code = static_cast<Bits<T>>(first_code + i) + Integers{};
      for (int k = 0; k < 2; ++k) {
        const auto key = BitCast<Integers>(Abs(tile.sums[i][k]));
        indices[k] = key < keys[k] ? code : indices[k];
        keys[k] = key < keys[k] ? key : keys[k];
      }
    }
  }
};

template <class T>
void Nearest(const T* panel, int64_t count, const T* codes, int64_t num_codes, int64_t depth,
             int32_t* indices, T* least) {
  Best<T> best;
  int64_t i = 0;
  for (; i + kTileRows <= num_codes; i += kTileRows) {
    best.Update(TileDistances<kTileRows>(codes + i * depth, panel, depth), i);
  }
  for (; i < num_codes; ++i) best.Update(TileDistances<1>(codes + i * depth, panel, depth), i);
  for (int64_t j = 0; j < count; ++j) {
    indices[j] = static_cast<int32_t>(best.indices[j / kLanes<T>][j % kLanes<T>]);
    least[j] = BitCast<T>(Bits<T>{best.keys[j / kLanes<T>][j % kLanes<T>]});
  }
}

template <int kFeatures, class T>
JAXNORMS_INLINE void PullFeatures(const T* panel, const T* others, const T* weights, int64_t rows,
                                  int64_t stride, T* out) {
  Vector<T> points[kFeatures][2], sums[kFeatures][2] = {};
  for (int d = 0; d < kFeatures; ++d) {
    for (int k = 0; k < 2; ++k) points[d][k] = Many::Load(panel + (2 * d + k) * kLanes<T>);
  }
  for (int64_t i = 0; i < rows; ++i) {
#pragma GCC unroll 8
    for (int d = 0; d < kFeatures; ++d) {
      for (int k = 0; k < 2; ++k) {
        const Vector<T> weight = Many::Load(weights + (2 * i + k) * kLanes<T>);
        sums[d][k] += weight * (points[d][k] - others[i * stride + d]);
      }
    }
  }
  for (int d = 0; d < kFeatures; ++d) {
    for (int k = 0; k < 2; ++k) {
      T* at = out + (2 * d + k) * kLanes<T>;
      Write(at, Many::Load(at) + sums[d][k]);
    }
  }
}

template <class T>
void Pull(const T* panel, const T* others, int64_t stride, const T* weights, int64_t rows,
          int64_t depth, T* out) {
  constexpr int64_t width = kPanelWidth<T>;
  int64_t d = 0;
  for (; d + 3 <= depth; d += 3) {
    PullFeatures<3>(panel + d * width, others + d, weights, rows, stride, out + d * width);
  }
  for (; d < depth; ++d) {
    PullFeatures<1>(panel + d * width, others + d, weights, rows, stride, out + d * width);
  }
}

}  // namespace
}  // namespace jaxnorms
