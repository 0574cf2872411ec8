// The k nearest points of each query. A task takes a block of queries through a stretch of the
// points, a tile at a time, and picks from each tile's distances while they are in cache.
#include <algorithm>
#include <cmath>
#include <limits>
#include <tuple>

#include "parallel.h"
#include "points.h"

namespace jaxnorms {
namespace {

constexpr int64_t kQueryBytes = 256 << 10;  // a block of queries stays in the L2 cache
constexpr int64_t kMostQueries = 256;
constexpr int64_t kTileBytes = 32 << 10;  // of points
constexpr int64_t kMostTileRows = 96;
constexpr int64_t kTasksPerThread = 4;
constexpr int32_t kNoPoint = std::numeric_limits<int32_t>::max();

template <class Key>
struct Candidate {
  Key key;
  int32_t index;

  // A place that nothing has taken yet comes last.
  static Candidate None() { return {Key(std::numeric_limits<double>::infinity()), kNoPoint}; }
  bool Taken() const { return index != kNoPoint; }
  bool operator<(const Candidate& other) const {
    return key < other.key || (key == other.key && index < other.index);
  }
};

// Puts `entry` in place of the worst of a heap of k, if it is better. A NaN key never is.
template <class Key>
void Offer(Candidate<Key>* heap, int64_t k, Candidate<Key> entry) {
  if (!(entry < heap[0])) return;
  int64_t at = 0;
  for (int64_t child; (child = 2 * at + 1) < k; at = child) {
    child += child + 1 < k && heap[child] < heap[child + 1];
    if (!(entry < heap[child])) break;
    heap[at] = heap[child];
  }
  heap[at] = entry;
}

// A squared distance that may be beyond the range of a double, as fraction * 2^exponent.
struct Unbounded {
  int exponent;
  double fraction;

  // From a sum of squares whose terms were multiplied by `scale`, a power of two.
  explicit Unbounded(double sum, double scale = 1) {
    fraction = std::frexp(sum, &exponent);
    exponent = sum == 0 ? -kFar : std::isfinite(sum) ? exponent - 2 * std::ilogb(scale) : kFar;
  }

  bool operator<(const Unbounded& other) const {
    return exponent != other.exponent ? exponent < other.exponent : fraction < other.fraction;
  }
  bool operator==(const Unbounded& other) const {
    return exponent == other.exponent && fraction == other.fraction;
  }

  double Value() const { return std::ldexp(fraction, exponent); }
  double Root() const {
    return std::ldexp(std::sqrt(std::ldexp(fraction, exponent % 2)), exponent / 2);
  }

  static constexpr int kFar = 1 << 20;  // the exponent of infinity and NaN; zero has -kFar
};

// The set of `x` that goes with set `b` of `out`. Any of its leading axes may be broadcast.
int64_t SetOf(const ffi::AnyBuffer& x, const ffi::AnyBuffer& out, int64_t b) {
  int64_t set = 0;
  for (int64_t axis = Rank(out) - 3, stride = 1; axis >= 0; --axis) {
    set += b % x.dimensions()[axis] * stride;
    stride *= x.dimensions()[axis], b /= out.dimensions()[axis];
  }
  return set;
}

struct Arguments {
  ffi::AnyBuffer queries, points, mask, indices, distances;
  Term term;
  bool root, unit;
};

template <class T>
class Search {
 public:
  using Entry = Candidate<T>;

  explicit Search(const Arguments& args) : a_(args), queries_(args.queries), points_(args.points) {
    const int64_t rank = Rank(a_.indices);
    sets_ = Extent(a_.indices, 0, rank - 2), k_ = Extent(a_.indices, rank - 1, rank);
    Require(Rank(a_.queries) == rank && Rank(a_.points) == rank && Rank(a_.mask) == rank - 1,
            "the operands' ranks differ");
    for (int64_t axis = 0; axis < rank - 2; ++axis) {
      for (const auto& x : {a_.queries, a_.points, a_.mask}) {
        const int64_t size = x.dimensions()[axis];
        Require(size == 1 || size == a_.indices.dimensions()[axis], "the operands' shapes differ");
      }
    }
    masked_ = Extent(a_.mask, rank - 2, rank - 1) > 0;
    Require(a_.mask.element_type() == ffi::PRED && a_.indices.element_type() == ffi::S32 &&
                queries_.type == kTypeOf<T>,
            "a buffer has the wrong dtype");
    Require(points_.depth == depth_ && Extent(a_.indices, rank - 2, rank - 1) == n_ &&
                (!masked_ || Extent(a_.mask, rank - 2, rank - 1) == m_),
            "a buffer has the wrong size");
    Require(m_ < kNoPoint, "there are too many points for int32 indices");
    Checked<T>(a_.distances, sets_ * n_ * k_);
    along_ = depth_ >= 16 && (m_ < kFewPoints || n_ < 4 || (n_ < width_ && depth_ > 4096));
  }

  // Ties go by index, so unlike a sum the result does not depend on how the work is cut.
  void Run(Pool pool) const {
    if (sets_ * n_ * k_ == 0) return;
    const int64_t work = sets_ * m_ * (n_ * (depth_ + 4) + depth_ * 4) + a_.queries.size_bytes();
    const int64_t tasks = std::clamp<int64_t>(
        work / kBytesPerThread, 1, std::max<int64_t>(1, pool->num_threads()) * kTasksPerThread);
    const int64_t query_bytes = depth_ * sizeof(T) + k_ * sizeof(Entry);
    const int64_t most =
        std::min(kMostQueries, CeilDiv(kQueryBytes, query_bytes * width_) * width_);
    // A stretch of points is worth its own heaps only if it is far longer than they are.
    const int64_t stretches =
        std::clamp<int64_t>(m_ / (256 * k_), 1, CeilDiv(tasks, sets_ * CeilDiv(n_, most)));
    const int64_t wanted = std::max(CeilDiv(n_, most), CeilDiv(tasks, sets_ * stretches));
    const int64_t block = std::min(n_, CeilDiv(n_, wanted * width_) * width_),
                  blocks = CeilDiv(n_, block);
    const int64_t items = sets_ * blocks * stretches, some = ItemsPerTask(work / items);
    const auto parts = Scratch<Entry>(stretches > 1 ? sets_ * n_ * stretches * k_ : 0);

    ParallelFor(pool, CeilDiv(items, some), work, [&](int64_t task) {
      Room room(*this, block);
      for (int64_t item = task * some; item < std::min(items, (task + 1) * some); ++item) {
        const int64_t stretch = item % stretches, b = item / stretches / blocks;
        const int64_t first = item / stretches % blocks * block,
                      count = std::min(block, n_ - first);
        const Set set = SetAt(b);
        const int64_t begin = m_ * stretch / stretches, end = m_ * (stretch + 1) / stretches;
        Scan(set, first, count, begin, end, k_ == 1 && !masked_ && !a_.unit && !along_, room);
        for (int64_t i = 0; i < count; ++i) {
          Entry* const heap = &room.heaps[i * k_];
          if (!parts) Finish(set, first + i, heap, k_, room);
          else std::copy_n(heap, k_, &parts[((b * n_ + first + i) * stretches + stretch) * k_]);
        }
      }
    });
    if (!parts) return;
    ParallelFor(pool, sets_ * blocks, sets_ * n_ * stretches * k_ * 256, [&](int64_t item) {
      Room room(*this, 0);
      const int64_t b = item / blocks, first = item % blocks * block;
      for (int64_t i = first; i < std::min(n_, first + block); ++i) {
        Finish(SetAt(b), i, &parts[(b * n_ + i) * stretches * k_], stretches * k_, room);
      }
    });
  }

 private:
  struct Set {
    const T* queries;
    int64_t first_point, first_result;
    const bool* mask;  // or null
  };

  struct Room {
    ScratchArray<T> panels, points;
    ScratchArray<Entry> heaps;
    T extra[kMostTileRows];              // for each point of the tile, what to add to its distances
    alignas(64) T bounds[kMostQueries];  // the worst distance of each heap, or NaN until it is full
    alignas(64) T beaten[kMostQueries];  // with k = 1, the best distance before the present one
    int32_t found[kMostQueries];
    int64_t counted_set = -1, finite_points = 0;  // what FinitePoints last worked out

    Room(const Search& s, int64_t block)
        : panels(Scratch<T>(s.along_ ? 0 : CeilDiv(block, s.width_) * s.width_ * s.depth_)),
          points(s.a_.unit ? Scratch<T>(s.rows_ * s.depth_) : s.points_.Room(s.rows_ * s.depth_)),
          heaps(Scratch<Entry>(block * s.k_)) {}
  };

  Set SetAt(int64_t b) const {
    const auto first = [&](const auto& x, int64_t size) { return SetOf(x, a_.indices, b) * size; };
    return {queries_.Read(first(a_.queries, n_), n_, nullptr), first(a_.points, m_), b * n_,
            masked_ ? Data<bool>(a_.mask) + first(a_.mask, m_) : nullptr};
  }

  // A masked point's distances become NaN. With `unit`, a zero point is as far as an orthogonal
  // one.
  const T* ReadTile(const Set& set, int64_t first, int64_t rows, Room& room) const {
    const T* const tile = points_.Read(set.first_point + first, rows, room.points.get());
    for (int64_t i = 0; i < rows; ++i) room.extra[i] = set.mask && !set.mask[first + i] ? kNaN : 0;
    if (!a_.unit) return tile;
    T a[kMostTileRows], b[kMostTileRows];
    for (int64_t i = 0; i < rows; ++i) {
      const Squares size(tile + i * depth_, static_cast<const T*>(nullptr), depth_);
      std::tie(a[i], b[i]) = UnitFactors<T>(std::sqrt(size.sum), size.scale, 0, 1, 0);
      room.extra[i] += size.sum == 0;
    }
    for (int64_t i = 0; i < rows; ++i) {
      T* const row = room.points.get() + i * depth_;
      for (int64_t d = 0; d < depth_; ++d) row[d] = row[d] * a[i] * b[i];
    }
    return tile;
  }

  // Fills the heaps of `count` queries from the points [begin, end). With `in_registers`, each
  // query's one best point is kept in a vector instead until the end.
  void Scan(const Set& set, int64_t first, int64_t count, int64_t begin, int64_t end,
            bool in_registers, Room& room) const {
    const T* const queries = set.queries + first * depth_;
    std::fill_n(room.heaps.get(), count * k_, Entry::None());
    for (int64_t j = 0; !along_ && j < count; j += width_) {
      Pack(queries + j * depth_, depth_, 1, std::min(width_, count - j), depth_, width_,
           room.panels.get() + j * depth_);
      std::fill_n(room.bounds + j, width_, kNaN);
      std::fill_n(room.beaten + j, width_, kNaN);
      std::fill_n(room.found + j, width_, kNoPoint);
    }
    for (int64_t point = begin; point < end; point += rows_) {
      const int64_t rows = std::min(rows_, end - point);
      const T* const tile = ReadTile(set, point, rows, room);
      for (int64_t j = 0; along_ && j < count; ++j) {
        double sums[kMostTileRows];
        Along(a_.term, tile, rows, queries + j * depth_, depth_, sums);
        for (int64_t i = 0; i < rows; ++i) {
          Offer<T>(&room.heaps[j * k_], k_, {Key(T(sums[i]) + room.extra[i]), int32_t(point + i)});
        }
      }
      for (int64_t j = 0; !along_ && j < count; j += width_) {
        ScanPanel(tile, point, rows, j, std::min(width_, count - j), in_registers, room);
      }
    }
    for (int64_t j = 0; in_registers && j < count; ++j) {
      const T key = Key(room.bounds[j]);
      // The vectors compare squares, and so miss the rare tie with an earlier point's root.
      if (Key(room.beaten[j]) == key) return Scan(set, first, count, begin, end, false, room);
      Offer<T>(&room.heaps[j], 1, {key, room.found[j]});
    }
  }

  // Two sums of squares can have the same root, and must then tie. The square of the root is one
  // key for them both, and its own root is that root again.
  T Key(T sum) const {
    if (!a_.root) return sum;
    const T root = std::sqrt(sum);
    return root * root;
  }

  void ScanPanel(const T* tile, int64_t point, int64_t rows, int64_t first, int64_t count,
                 bool in_registers, Room& room) const {
    alignas(64) T sums[kMostTileRows * kMaxPanelWidth];
    const int64_t columns = 2 * count <= width_ ? width_ / 2 : width_;
    if (columns < width_) std::fill_n(sums, rows * width_, T{0});
    for (int64_t d = 0; d < depth_ || d == 0; d += kDepthRun) {
      loops_.distances(a_.term, tile + d, rows, depth_,
                       room.panels.get() + first * depth_ + d * width_, columns,
                       std::min(kDepthRun, depth_ - d), d > 0, sums, width_);
    }
    T* const bounds = room.bounds + first;
    if (in_registers) {
      return loops_.least(sums, rows, point, bounds, room.beaten + first, room.found + first);
    }
    uint32_t lanes[kMostTileRows];
    const uint32_t real = ~uint32_t{0} >> (32 - count);
    if (!(loops_.below(sums, rows, bounds, lanes) & real)) return;
    for (int64_t i = 0; i < rows; ++i) {
      if (!(lanes[i] & real) || std::isnan(room.extra[i])) continue;
      for (uint32_t left = lanes[i] & real; left; left &= left - 1) {
        const int j = __builtin_ctz(left);
        Entry* const heap = &room.heaps[(first + j) * k_];
        Offer<T>(heap, k_, {Key(sums[i * width_ + j] + room.extra[i]), int32_t(point + i)});
        if (heap->Taken()) bounds[j] = heap->key;
      }
    }
  }

  // Writes the best k of a query's `count` candidates.
  void Finish(const Set& set, int64_t query, Entry* entries, int64_t count, Room& room) const {
    if (count > k_) std::nth_element(entries, entries + k_, entries + count);
    std::sort(entries, entries + k_);
    const T* const x = set.queries + query * depth_;
    const auto point = [&](int64_t i) {
      return points_.Read(set.first_point + i, 1, room.points.get());
    };
    const auto has_nan = [&](const T* v) {
      return std::any_of(v, v + depth_, [](T value) { return std::isnan(value); });
    };
    if (!entries->Taken() && has_nan(x)) {  // it gets the first usable points
      for (int32_t i = 0, taken = 0; i < m_ && taken < k_; ++i) {
        if ((!set.mask || set.mask[i]) && !has_nan(point(i))) entries[taken++] = {kNaN, i};
      }
      return Write(set.first_result + query, entries);
    }
    const auto doubtful = [&](const Entry& entry) {
      return Outside(entry) && !std::equal(x, x + depth_, point(entry.index));
    };
    if (a_.term != Term::kSquare || a_.unit || std::none_of(entries, entries + k_, doubtful) ||
        !IsFinite(x)) {
      return Write(set.first_result + query, entries);
    }
    SearchAgain(set, query, entries, room);
  }

  // Writes the best k of a query, some of whose `entries` have squares that left the range.
  void SearchAgain(const Set& set, int64_t query, Entry* entries, Room& room) const {
    const T* const x = set.queries + query * depth_;
    const auto point = [&](int64_t i) {
      return points_.Read(set.first_point + i, 1, room.points.get());
    };
    const auto heap = Scratch<Candidate<Unbounded>>(k_);
    std::fill_n(heap.get(), k_, Candidate<Unbounded>::None());
    const auto measure = [&](int32_t i) {
      const Squares squares(x, point(i), depth_);
      Offer(heap.get(), k_, {Unbounded(Key(T(squares.sum)), squares.scale), i});
    };
    // An entry that was in range keeps its distance, as it would have with a smaller k.
    int64_t finite = 0;
    for (const Entry* entry = entries; entry < entries + k_ && entry->Taken(); ++entry) {
      if (Outside(*entry)) measure(entry->index);
      else Offer(heap.get(), k_, {Unbounded(entry->key), entry->index});
      finite += IsFinite(point(entry->index));
    }
    // A point that was not chosen may have tied with the last entry, if that is out of range. It
    // cannot win if it is only padding, so a set of few finite points is not read again.
    if (Outside(entries[k_ - 1]) && (finite == k_ || finite < FinitePoints(set, room))) {
      std::sort(entries, entries + k_, [](Entry a, Entry b) { return a.index < b.index; });
      for (int32_t i = 0, chosen = 0; i < m_; ++i) {
        if (chosen < k_ && entries[chosen].index == i) ++chosen;
        else if (!set.mask || set.mask[i]) measure(i);
      }
    }
    std::sort(heap.get(), heap.get() + k_);
    Write(set.first_result + query, heap.get());
  }

  static bool Outside(const Entry& entry) {
    return entry.Taken() && Range(kTypeOf<T>).Outside(entry.key);
  }

  bool IsFinite(const T* point) const {
    return std::all_of(point, point + depth_, [](T value) { return std::isfinite(value); });
  }

  // How many of a set's points are finite and not masked.
  int64_t FinitePoints(const Set& set, Room& room) const {
    if (room.counted_set == set.first_result) return room.finite_points;
    room.counted_set = set.first_result, room.finite_points = 0;
    for (int64_t i = 0; i < m_; ++i) {
      room.finite_points += (!set.mask || set.mask[i]) &&
                            IsFinite(points_.Read(set.first_point + i, 1, room.points.get()));
    }
    return room.finite_points;
  }

  template <class AnyKey>
  void Write(int64_t row, const Candidate<AnyKey>* sorted) const {
    for (int64_t i = 0; i < k_; ++i) {
      Data<int32_t>(a_.indices)[row * k_ + i] = sorted[i].Taken() ? sorted[i].index : -1;
      Data<T>(a_.distances)[row * k_ + i] = Distance(sorted[i].key);
    }
  }

  T Distance(T key) const { return a_.root ? std::sqrt(key) : key; }
  T Distance(Unbounded key) const { return a_.root ? key.Root() : key.Value(); }

  static constexpr T kNaN = std::numeric_limits<T>::quiet_NaN();

  const Arguments& a_;
  const DistanceLoops<T>& loops_ = PanelLoops<T>();
  const Points<T> queries_, points_;
  const int64_t n_ = queries_.count, m_ = points_.count, depth_ = queries_.depth;
  const int64_t width_ = loops_.panel_width;
  // The rows of a tile, which the loops take six at a time.
  const int64_t rows_ =
      std::min({kMostTileRows, m_ + 1, CeilDiv(kTileBytes, 12 * sizeof(T) * depth_ + 1) * 12});
  int64_t sets_, k_;
  bool masked_, along_;
};

// The results are (..., queries, k), and a place that no point takes has index -1. The mask is
// (..., points), or empty for none. With `unit`, each point is scaled to length 1.
void Nearest(Pool pool, ffi::AnyBuffer queries, ffi::AnyBuffer points, ffi::AnyBuffer mask,
             ffi::Result<ffi::AnyBuffer> indices, ffi::Result<ffi::AnyBuffer> distances,
             int64_t term, bool root, bool unit) {
  const Arguments args{queries, points, mask, *indices, *distances, PairTermOf(term), root, unit};
  WithWide(TypeOf(queries), [&](auto zero) { Search<decltype(zero)>(args).Run(pool); });
}

}  // namespace

JAXNORMS_HANDLER(jaxnorms_nearest, Nearest,
                 .Arg<ffi::AnyBuffer>()
                     .Arg<ffi::AnyBuffer>()
                     .Arg<ffi::AnyBuffer>()
                     .Ret<ffi::AnyBuffer>()
                     .Ret<ffi::AnyBuffer>()
                     .Attr<int64_t>("term")
                     .Attr<bool>("root")
                     .Attr<bool>("unit"));

}  // namespace jaxnorms
