// Exact squared distances between all pairs of points, their gradients, and nearest codes.
// Points are (..., count, depth), and both sets have the same leading axes.
#include <algorithm>
#include <limits>

#include "handler.h"
#include "parallel.h"

namespace jaxnorms {
namespace {

constexpr int64_t kTaskRows = 96;
constexpr int64_t kPanelCacheBytes = 128 << 10;  // the panels of a task stay in the L2 cache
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

// One set of points, cut into panels that are packed on demand.
template <class T>
struct Panels {
  const T* points;
  int64_t count, depth, width, per_batch, total;
  ScratchPtr<T> storage;

  Panels(const T* points, int64_t batch, int64_t count, int64_t depth, int64_t width)
      : points(points),
        count(count),
        depth(depth),
        width(width),
        per_batch(CeilDiv(count, width)),
        total(batch * per_batch),
        storage(Scratch<T>(total * width * depth)) {}

  int64_t Batch(int64_t p) const { return p / per_batch; }
  int64_t First(int64_t p) const { return p % per_batch * width; }
  int64_t Count(int64_t p) const { return std::min(width, count - First(p)); }
  // The number of the panel's first point, counted over the whole batch.
  int64_t Point(int64_t p) const { return Batch(p) * count + First(p); }
  T* At(int64_t p) const { return storage.get() + p * width * depth; }

  const T* Packed(int64_t p) const {
    Pack(points + Point(p) * depth, depth, 1, Count(p), depth, width, At(p));
    return At(p);
  }
};

void Pairwise(Pool pool, ffi::AnyBuffer x, ffi::AnyBuffer y, ffi::Result<ffi::AnyBuffer> out) {
  const Shapes s(x, y);
  RequireArray(*out, s.type, s.batch * s.n * s.m);
  s.WithLoops([&](const auto& loops, auto zero) {
    using T = decltype(zero);
    const int64_t width = loops.panel_width;
    const Panels<T> panels(Data<T>(y), s.batch, s.m, s.depth, width);
    ParallelFor(pool, panels.total, 4 * y.size_bytes(), [&](int64_t p) { panels.Packed(p); });

    const int64_t columns = CeilDiv(kPanelCacheBytes, (s.depth + 1) * width * sizeof(T)) * width;
    const int64_t down = CeilDiv(s.n, kTaskRows), across = CeilDiv(s.m, columns);
    ParallelFor(pool, s.batch * across * down, s.Work(), [&](int64_t task) {
      const int64_t b = task / down / across, j = task / down % across * columns;
      const int64_t i = task % down * kTaskRows, row = b * s.n + i;
      loops.distances(Data<T>(x) + row * s.depth, std::min(kTaskRows, s.n - i),
                      panels.At(b * panels.per_batch + j / width), std::min(columns, s.m - j),
                      s.depth, Data<T>(*out) + row * s.m + j, s.m);
    });
  });
}

// out[j] = sum over i of weights[j][i] * (x[j] - y[i]). With `transposed`, weights[i][j].
void Pull(Pool pool, ffi::AnyBuffer weights, ffi::AnyBuffer x, ffi::AnyBuffer y,
          ffi::Result<ffi::AnyBuffer> out, bool transposed) {
  const Shapes s(x, y);
  RequireArray(weights, s.type, s.batch * s.n * s.m);
  RequireArray(*out, s.type, s.batch * s.n * s.depth);
  const int64_t x_stride = transposed ? 1 : s.m, y_stride = transposed ? s.n : 1;
  s.WithLoops([&](const auto& loops, auto zero) {
    using T = decltype(zero);
    const int64_t width = loops.panel_width, size = width * s.depth;
    const Panels<T> panels(Data<T>(x), s.batch, s.n, s.depth, width);
    const auto all_sums = Scratch<T>(panels.total * size);
    ParallelFor(pool, panels.total, s.Work(), [&](int64_t p) {
      const int64_t b = panels.Batch(p), count = panels.Count(p);
      const T* panel = panels.Packed(p);
      const T* strip = Data<T>(weights) + b * s.n * s.m + panels.First(p) * x_stride;
      T* sums = all_sums.get() + p * size;
      std::fill_n(sums, size, T{0});
      for (int64_t i = 0; i < s.m; i += kWeightRows) {
        const int64_t rows = std::min(kWeightRows, s.m - i);
        alignas(64) T packed[kWeightRows * kMaxPanelWidth];
        Pack(strip + i * y_stride, x_stride, y_stride, count, rows, width, packed);
        loops.pull(panel, Data<T>(y) + (b * s.m + i) * s.depth, packed, rows, s.depth, sums);
      }
      T* result = Data<T>(*out) + panels.Point(p) * s.depth;
      for (int64_t j = 0; j < count; ++j) {
        for (int64_t d = 0; d < s.depth; ++d) result[j * s.depth + d] = sums[d * width + j];
      }
    });
  });
}

void Nearest(Pool pool, ffi::AnyBuffer x, ffi::AnyBuffer codes,
             ffi::ResultBuffer<ffi::S32> indices) {
  const Shapes s(x, codes);
  Require(0 < s.m && s.m <= std::numeric_limits<int32_t>::max(), "need 1 to 2**31 - 1 codes");
  Require(static_cast<int64_t>(indices->element_count()) == s.batch * s.n,
          "a buffer has the wrong size");
  s.WithLoops([&](const auto& loops, auto zero) {
    using T = decltype(zero);
    const Panels<T> panels(Data<T>(x), s.batch, s.n, s.depth, loops.panel_width);
    ParallelFor(pool, panels.total, s.Work(), [&](int64_t p) {
      loops.nearest(panels.Packed(p), panels.Count(p),
                    Data<T>(codes) + panels.Batch(p) * s.m * s.depth, s.m, s.depth,
                    indices->typed_data() + panels.Point(p));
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
