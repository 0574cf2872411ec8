// Exact squared distances between all pairs of points, their gradients, and nearest codes.
// Points are (..., count, depth), and both sets have the same leading axes.
#include <algorithm>
#include <limits>
#include <tuple>

#include "handler.h"
#include "parallel.h"
#include "range.h"

namespace jaxnorms {
namespace {

constexpr int64_t kTaskRows = 384;         // enough to hide the time that packing takes
constexpr int64_t kPanelBytes = 64 << 10;  // the panels of a task stay in the L2 cache
constexpr int64_t kTaskDepth = 256;        // features that are packed at a time
constexpr int64_t kFewPoints = 8;          // fewer would leave most of a panel empty
constexpr int64_t kWeightRows = 64;
constexpr int64_t kMaxPanelWidth = 32;

struct Shapes {
  Type type;
  int64_t batch, n, m, depth;

  Shapes(const ffi::AnyBuffer& x, const ffi::AnyBuffer& y) : type(TypeOf(x)) {
    const int64_t rank = Rank(x);
    Require(type == Widened(type), "points must be float32 or float64");
    batch = Extent(x, 0, rank - 2);
    n = Extent(x, rank - 2, rank - 1);
    m = Extent(y, rank - 2, rank - 1);
    depth = Extent(x, rank - 1, rank);
    RequireArray(y, type, batch * m * depth);
  }

  // A pair of features takes about as long as reading one byte.
  int64_t Work() const { return batch * n * m * (depth + 4); }

  template <class F>
  void WithLoops(F f) const {
    type == Type::kF64 ? f(ActiveLoops().f64, double{}) : f(ActiveLoops().f32, float{});
  }
};

// panel[d][j] = from[j * point_stride + d * feature_stride], and zero for j >= count.
template <class T>
void Pack(const T* from, int64_t point_stride, int64_t feature_stride, int64_t count, int64_t depth,
          int64_t width, T* panel) {
  if (count < width) std::fill_n(panel, depth * width, T{0});
  if (point_stride == 1) {
    for (int64_t d = 0; d < depth; ++d) {
      std::copy_n(from + d * feature_stride, count, panel + d * width);
    }
    return;
  }
  for (int64_t j = 0; j < count; ++j) {
    for (int64_t d = 0; d < depth; ++d) {
      panel[d * width + j] = from[j * point_stride + d * feature_stride];
    }
  }
}

void Pairwise(Pool pool, ffi::AnyBuffer x, ffi::AnyBuffer y, ffi::Result<ffi::AnyBuffer> out) {
  const Shapes s(x, y);
  RequireArray(*out, s.type, s.batch * s.n * s.m);
  s.WithLoops([&](const auto& loops, auto zero) {
    using T = decltype(zero);
    const int64_t width = loops.panel_width, most = std::clamp<int64_t>(s.depth, 1, kTaskDepth);
    const int64_t columns =
        std::min(CeilDiv(kPanelBytes, (most + 8) * width * sizeof(T)), CeilDiv(s.m + 1, width)) *
        width;
    const int64_t down = CeilDiv(s.n, kTaskRows), across = CeilDiv(s.m, columns);
    ParallelFor(pool, s.batch * across * down, s.Work(), [&](int64_t task) {
      const int64_t b = task / down / across, j = task / down % across * columns;
      const int64_t i = task % down * kTaskRows, row = b * s.n + i;
      const int64_t count = std::min(columns, s.m - j);
      const auto panels = Scratch<T>(columns * most);
      for (int64_t d = 0; d < s.depth || d == 0; d += most) {
        const int64_t depth = std::min(most, s.depth - d);
        for (int64_t k = 0; k < count; k += width) {
          Pack(Data<T>(y) + (b * s.m + j + k) * s.depth + d, s.depth, 1, std::min(width, count - k),
               depth, width, &panels[k * depth]);
        }
        loops.distances(Data<T>(x) + row * s.depth + d, std::min(kTaskRows, s.n - i), s.depth,
                        panels.get(), count, depth, d > 0, Data<T>(*out) + row * s.m + j, s.m);
      }
    });
  });
}

// out[j] = 2 * sum over i of weights[j][i] * (x[j] - y[i]). With `transposed`, weights[i][j].
void Pull(Pool pool, ffi::AnyBuffer weights, ffi::AnyBuffer x, ffi::AnyBuffer y,
          ffi::Result<ffi::AnyBuffer> out, bool transposed) {
  const Shapes s(x, y);
  RequireArray(weights, s.type, s.batch * s.n * s.m);
  RequireArray(*out, s.type, s.batch * s.n * s.depth);
  const int64_t x_stride = transposed ? 1 : s.m, y_stride = transposed ? s.n : 1;
  s.WithLoops([&](const auto& loops, auto zero) {
    using T = decltype(zero);
    const int64_t width = loops.panel_width;
    const int64_t down = CeilDiv(s.n, width), across = CeilDiv(s.depth, kTaskDepth);
    ParallelFor(pool, s.batch * down * across, s.Work(), [&](int64_t task) {
      const int64_t b = task / across / down, first = task / across % down * width;
      const int64_t feature = task % across * kTaskDepth,
                    at = (b * s.n + first) * s.depth + feature;
      const int64_t count = std::min(width, s.n - first),
                    depth = std::min(kTaskDepth, s.depth - feature);
      alignas(64) T panel[kTaskDepth * kMaxPanelWidth], sums[kTaskDepth * kMaxPanelWidth];
      Pack(Data<T>(x) + at, s.depth, 1, count, depth, width, panel);
      std::fill_n(sums, depth * width, T{0});
      const T* strip = Data<T>(weights) + b * s.n * s.m + first * x_stride;
      for (int64_t i = 0; i < s.m; i += kWeightRows) {
        const int64_t rows = std::min(kWeightRows, s.m - i);
        alignas(64) T packed[kWeightRows * kMaxPanelWidth];
        Pack(strip + i * y_stride, x_stride, y_stride, count, rows, width, packed);
        loops.pull(panel, Data<T>(y) + (b * s.m + i) * s.depth + feature, s.depth, packed, rows,
                   depth, sums);
      }
      for (int64_t j = 0; j < count; ++j) {
        for (int64_t d = 0; d < depth; ++d)
          Data<T>(*out)[at + j * s.depth + d] = 2 * sums[d * width + j];
      }
    });
  });
}

// The nearest code and the distance to it, with the vectors running along the features.
template <class T>
std::pair<int32_t, double> SearchOne(const Shapes& s, const T* point, const T* codes,
                                     double scale) {
  constexpr int64_t kCodes = 256;
  double sums[kCodes], scales[kCodes], least = std::numeric_limits<double>::quiet_NaN();
  std::fill_n(scales, std::min(kCodes, s.m), scale);
  int32_t found = 0;
  for (int64_t first = 0; first < s.m; first += kCodes) {
    const int64_t count = std::min(kCodes, s.m - first);
    std::fill_n(sums, count, 0.0);
    ActiveLoops().sum_rows({s.type, Term::kSquare, codes + first * s.depth, point,
                            scale == 1 ? nullptr : scales, count, s.depth, s.depth, 0},
                           sums);
    for (int64_t i = 0; i < count; ++i) {
      if (!(sums[i] >= least) && sums[i] == sums[i]) least = sums[i], found = first + i;
    }
  }
  return {found, least};
}

void Nearest(Pool pool, ffi::AnyBuffer x, ffi::AnyBuffer codes,
             ffi::ResultBuffer<ffi::S32> indices) {
  const Shapes s(x, codes);
  Require(0 < s.m && s.m <= std::numeric_limits<int32_t>::max(), "need 1 to 2**31 - 1 codes");
  Require(static_cast<int64_t>(indices->element_count()) == s.batch * s.n,
          "a buffer has the wrong size");
  s.WithLoops([&](const auto& loops, auto zero) {
    using T = decltype(zero);
    const bool panels = s.n >= kFewPoints && (s.m >= kFewPoints || s.depth < 4 * kFewPoints);
    const int64_t width = panels ? loops.panel_width : 1, down = CeilDiv(s.n, width);
    const int64_t total = s.batch * down, some = ItemsPerTask(width * s.m * (s.depth + 4));
    const Range range(s.type);
    ParallelFor(pool, CeilDiv(total, some), s.Work() + x.size_bytes(), [&](int64_t task) {
      const auto panel = Scratch<T>(panels ? width * s.depth : 0);
      for (int64_t p = task * some; p < std::min(total, (task + 1) * some); ++p) {
        const int64_t first = p / down * s.n + p % down * width;
        const int64_t count = std::min(width, s.n - p % down * width);
        const T *points = Data<T>(x) + first * s.depth,
                *own = Data<T>(codes) + p / down * s.m * s.depth;
        int32_t* found = indices->typed_data() + first;
        T least[kMaxPanelWidth];
        if (panels) {
          Pack(points, s.depth, 1, count, s.depth, width, panel.get());
          loops.nearest(panel.get(), count, own, s.m, s.depth, found, least);
        } else {
          std::tie(*found, *least) = SearchOne(s, points, own, 1);
        }
        // Other codes may have tied with one whose distance is out of range.
        for (int64_t j = 0; j < count; ++j, points += s.depth) {
          if (range.Outside(least[j]) && least[j] == least[j] &&
              !std::equal(points, points + s.depth, own + found[j] * s.depth)) {
            found[j] = SearchOne(s, points, own, range.Scale(least[j])).first;
          }
        }
      }
    });
  });
}

}  // namespace

JAXNORMS_HANDLER(jaxnorms_pairwise, Pairwise,
                 .Arg<ffi::AnyBuffer>().Arg<ffi::AnyBuffer>().Ret<ffi::AnyBuffer>());

JAXNORMS_HANDLER(jaxnorms_pull, Pull,
                 .Arg<ffi::AnyBuffer>()
                     .Arg<ffi::AnyBuffer>()
                     .Arg<ffi::AnyBuffer>()
                     .Ret<ffi::AnyBuffer>()
                     .Attr<bool>("transposed"));

JAXNORMS_HANDLER(jaxnorms_nearest, Nearest,
                 .Arg<ffi::AnyBuffer>().Arg<ffi::AnyBuffer>().Ret<ffi::Buffer<ffi::S32>>());

}  // namespace jaxnorms
