// Exact distances between all pairs of points, and their gradients. Both sets have the same leading
// axes.
#include <algorithm>
#include <cmath>
#include <limits>

#include "parallel.h"
#include "points.h"

namespace jaxnorms {
namespace {

constexpr int64_t kTaskRows = 384;         // enough to hide the time that packing takes
constexpr int64_t kPanelBytes = 64 << 10;  // the panels of a task stay in the L2 cache
// The gradients of both sets are taken for so many points and features at a time, which stay in L2.
constexpr int64_t kSharedPoints = 512, kSharedFeatures = 48;
constexpr int64_t kFarRowBytes = 512;  // from here on, kPullRows rows may overflow a cache set
constexpr int64_t kRootRun = 128;      // a zero, as on a diagonal, slows only this many roots

template <class T>
struct Pairs {
  Points<T> x, y;
  Term term;
  int64_t n = x.count, m = y.count, depth = x.depth;

  Pairs(const ffi::AnyBuffer& xs, const ffi::AnyBuffer& ys, int64_t term)
      : x(xs), y(ys), term(PairTermOf(term)) {
    Require(y.sets == x.sets && y.depth == depth, "a buffer has the wrong size");
  }

  // A pair of features takes about as long as reading one byte.
  int64_t Work() const { return x.sets * (n * m * (depth + 4) + (n + m) * depth * sizeof(T)); }

  // A block of one set's distances. The rows of x and y count through all the sets.
  struct Part {
    int64_t x_row, rows, y_row, columns;
    T* out;
  };

  void InPanels(const Part& part) const {
    const auto& loops = PanelLoops<T>();
    const int64_t width = loops.panel_width, most = std::clamp<int64_t>(depth, 1, kDepthRun);
    const auto panels = Scratch<T>(CeilDiv(part.columns, width) * width * most);
    const auto x_room = x.Room(part.rows * most), y_room = y.Room(width * most);
    for (int64_t d = 0; d < depth || d == 0; d += most) {
      const int64_t run = std::min(most, depth - d);
      for (int64_t k = 0; k < part.columns; k += width) {
        const int64_t count = std::min(width, part.columns - k);
        const auto some = y.Read(part.y_row + k, count, d, run, y_room.get());
        Pack(some.data, some.stride, 1, count, run, width, &panels[k * run]);
      }
      const auto rows = x.Read(part.x_row, part.rows, d, run, x_room.get());
      loops.distances(term, rows.data, part.rows, rows.stride, panels.get(), part.columns, run,
                      d > 0, part.out, m);
    }
  }

  void AlongFeatures(const Part& part) const {
    const auto x_room = x.Room(part.rows * depth), y_room = y.Room(part.columns * depth);
    const T *many = x.Read(part.x_row, part.rows, x_room.get()),
            *few = y.Read(part.y_row, part.columns, y_room.get());
    int64_t count = part.rows, others = part.columns, stride = m, other_stride = 1;
    if (count < others)
      std::swap(many, few), std::swap(count, others), std::swap(stride, other_stride);
    for (int64_t j = 0; j < others; ++j) {
      double sums[kMaxAlong];
      Along(term, many, count, few + j * depth, depth, sums);
      for (int64_t i = 0; i < count; ++i) part.out[i * stride + j * other_stride] = sums[i];
    }
  }

  // Measures a pair again if its squares have left the range.
  void TakeRoots(const Part& part) const {
    const auto& loops = PanelLoops<T>();
    const Range range(kTypeOf<T>);
    const auto x_room = x.Room(depth), y_room = y.Room(depth);
    for (int64_t i = 0; i < part.rows; ++i) {
      T* const row = part.out + i * m;
      for (int64_t first = 0; first < part.columns; first += kRootRun) {
        const int64_t end = std::min(first + kRootRun, part.columns);
        if (loops.roots(row + first, end - first)) continue;
        const T* const point = x.Read(part.x_row + i, 1, x_room.get());
        for (int64_t j = first; j < end; ++j) {
          row[j] = range.Outside(row[j])
                       ? Squares(point, y.Read(part.y_row + j, 1, y_room.get()), depth).Root()
                       : std::sqrt(row[j]);
        }
      }
    }
  }

  void Distances(Pool pool, bool root, T* out) const {
    if (x.sets * n * m == 0) return;
    const bool along = std::min(n, m) < kFewPoints && depth >= 4 * kFewPoints;
    const int64_t width = PanelLoops<T>().panel_width;
    const int64_t panel_bytes = (std::min(depth, kDepthRun) + 8) * width * sizeof(T);
    const int64_t some = std::min(kMaxAlong, ItemsPerTask(depth * sizeof(T)));
    const int64_t rows = along ? some : kTaskRows;
    const int64_t columns = along ? some : CeilDiv(kPanelBytes, panel_bytes) * width;
    const int64_t down = CeilDiv(n, rows), across = CeilDiv(m, columns);
    ParallelFor(pool, x.sets * across * down, Work(), [&](int64_t task) {
      const int64_t b = task / down / across, j = task / down % across * columns;
      const int64_t i = task % down * rows;
      const Part part{b * n + i, std::min(rows, n - i), b * m + j, std::min(columns, m - j),
                      out + (b * n + i) * m + j};
      along ? AlongFeatures(part) : InPanels(part);
      if (root) TakeRoots(part);
    });
  }

  // The gradient's loop runs down the columns of some rows of y. Where those are a round number of
  // bytes apart, as at 768 features, they fall in a few sets of the cache and evict one another. So
  // long rows are copied to `room`, an odd number of cache lines apart.
  static constexpr int64_t kSpreadStride = kDepthRun + 64 / sizeof(T);

  typename Points<T>::Tile Spread(int64_t row, int64_t rows, int64_t feature, int64_t features,
                                  T* room) const {
    const auto tile = y.Read(row, rows, feature, features, nullptr);
    if (!room) return tile;
    for (int64_t i = 0; i < rows; ++i) {
      std::copy_n(tile.data + i * tile.stride, features, room + i * kSpreadStride);
    }
    return {room, kSpreadStride};
  }

  // Lays out the weights of `count` points of x and `rows` of y as panels, reading them in order.
  void PackWeights(const T* weights, bool transposed, int64_t count, int64_t rows, T* out) const {
    const int64_t width = PanelLoops<T>().panel_width;
    for (int64_t j = 0; !transposed && j < count; j += width) {
      Pack(weights + j * m, m, 1, std::min(width, count - j), rows, width, out + j * rows);
    }
    for (int64_t i = 0; transposed && i < rows; ++i) {
      for (int64_t j = 0; j < count; j += width) {
        Pack(weights + i * n + j, 1, n, std::min(width, count - j), 1, width,
             out + j * rows + i * width);
      }
    }
  }

  bool HasFiniteDifferences() const {
    int large = 0;
    for (const Points<T>& points : {x, y}) {
      const T* const values = static_cast<const T*>(points.data);
      for (int64_t i = 0; i < points.sets * points.count * depth; ++i) {
        large |= !(std::abs(values[i]) < std::numeric_limits<T>::max() / 2);
      }
    }
    return !large;
  }

  // Writes the gradient of x. If `shares` is not null, that gets the gradient of y from each of so
  // many `cuts` of x.
  void Pull(Pool pool, const T* weights, bool transposed, T* out, T* shares, int64_t cuts) const {
    Require(x.type == kTypeOf<T> && y.type == x.type, "a buffer has the wrong dtype");
    const auto& loops = PanelLoops<T>();
    const int64_t x_stride = transposed ? 1 : m, y_stride = transposed ? n : 1;
    const int64_t width = loops.panel_width, panels = CeilDiv(n, width);
    const int64_t points = shares ? std::min(kSharedPoints, panels * width) : width;
    const int64_t features = shares ? kSharedFeatures : kDepthRun;
    const int64_t down = shares ? cuts : panels, across = CeilDiv(depth, features);
    const bool finite = HasFiniteDifferences();
    ParallelFor(pool, x.sets * down * across, Work(), [&](int64_t task) {
      const int64_t b = task / across / down, cut = task / across % down;
      const int64_t feature = task % across * features, run = std::min(features, depth - feature);
      const auto own = Scratch<T>(points * run), sums = Scratch<T>(points * run);
      const auto packed = Scratch<T>(points * std::min(kPullRows, m));
      const bool far = depth * int64_t{sizeof(T)} >= kFarRowBytes;
      const auto room = Scratch<T>(far ? kPullRows * kSpreadStride : 0);
      T* const share = shares ? shares + (b * cuts + cut) * m * depth + feature : nullptr;
      for (int64_t i = 0; share && i < m; ++i) std::fill_n(share + i * depth, run, T{0});

      const int64_t end = std::min(n, panels * (cut + 1) / down * width);
      for (int64_t first = panels * cut / down * width; first < end; first += points) {
        const int64_t count = std::min(points, end - first), row = b * n + first;
        for (int64_t j = 0; j < count; j += width) {
          Pack(x.Read(row + j, 1, nullptr) + feature, depth, 1, std::min(width, count - j), run,
               width, &own[j * run]);
        }
        std::fill_n(sums.get(), points * run, T{0});
        for (int64_t i = 0; i < m; i += kPullRows) {
          const int64_t rows = std::min(kPullRows, m - i);
          PackWeights(weights + b * n * m + first * x_stride + i * y_stride, transposed, count,
                      rows, packed.get());
          const auto others = Spread(b * m + i, rows, feature, run, room.get());
          loops.pull({term, finite, own.get(), others.data, packed.get(), CeilDiv(count, width),
                      run, rows, others.stride, sums.get(), share ? share + i * depth : nullptr,
                      depth});
        }
        for (int64_t j = 0; j < count; ++j) {
          const T* const sum = &sums[j / width * width * run + j % width];
          for (int64_t d = 0; d < run; ++d) out[(row + j) * depth + feature + d] = sum[d * width];
        }
      }
    });
  }
};

void Pairwise(Pool pool, ffi::AnyBuffer x, ffi::AnyBuffer y, ffi::Result<ffi::AnyBuffer> out,
              int64_t term, bool root) {
  WithWide(TypeOf(*out), [&](auto zero) {
    using T = decltype(zero);
    const Pairs<T> pairs(x, y, term);
    pairs.Distances(pool, root, Checked<T>(*out, pairs.x.sets * pairs.n * pairs.m));
  });
}

// The first result is, for each j, the sum over i of weights[j][i] * (x[j] - y[i]), or with
// `transposed` of weights[i][j]. A second, of shape (..., cuts, m, depth), has the parts of y's.
void PairwiseBackward(Pool pool, ffi::AnyBuffer weights, ffi::AnyBuffer x, ffi::AnyBuffer y,
                      ffi::RemainingRets rets, int64_t term, bool transposed) {
  WithWide(TypeOf(Result(rets, 0)), [&](auto zero) {
    using T = decltype(zero);
    const Pairs<T> pairs(x, y, term);
    const bool both = rets.size() > 1;
    const int64_t cuts = both ? Extent(Result(rets, 1), Rank(y) - 2, Rank(y) - 1) : 0;
    pairs.Pull(pool, Checked<T>(weights, pairs.x.sets * pairs.n * pairs.m), transposed,
               Checked<T>(Result(rets, 0), x.element_count()),
               both ? Checked<T>(Result(rets, 1), cuts * y.element_count()) : nullptr, cuts);
  });
}

}  // namespace

JAXNORMS_HANDLER(jaxnorms_pairwise, Pairwise,
                 .Arg<ffi::AnyBuffer>()
                     .Arg<ffi::AnyBuffer>()
                     .Ret<ffi::AnyBuffer>()
                     .Attr<int64_t>("term")
                     .Attr<bool>("root"));

JAXNORMS_HANDLER(jaxnorms_pairwise_backward, PairwiseBackward,
                 .Arg<ffi::AnyBuffer>()
                     .Arg<ffi::AnyBuffer>()
                     .Arg<ffi::AnyBuffer>()
                     .RemainingRets()
                     .Attr<int64_t>("term")
                     .Attr<bool>("transposed"));

}  // namespace jaxnorms
