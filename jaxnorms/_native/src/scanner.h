// Takes a block of queries through a stretch of the points, a tile at a time. A tile is screened
// where that pays, and is otherwise measured whole and picked from while it is in cache.
#pragma once

#include <algorithm>
#include <cmath>
#include <limits>
#include <optional>
#include <tuple>
#include <utility>

#include "screen.h"
#include "search_problem.h"

namespace jaxnorms {

template <class T>
class Scanner {
 public:
  using Entry = Candidate<T>;

  // A block of queries stays in the L2 cache. Under a screen it is larger, since each block has to
  // round the points again.
  static int64_t MostQueries(const SearchProblem<T>& p) {
    const int64_t scale = Screen::Pays(p, p.n) ? 8 : 1;
    const int64_t bytes = p.depth * sizeof(T) + p.k * sizeof(Entry);
    return std::min(256 * scale, CeilDiv(scale * (256 << 10), bytes * p.width) * p.width);
  }

  // For blocks of up to `queries`.
  Scanner(const SearchProblem<T>& problem, int64_t queries)
      : p_(problem),
        screened_(Screen::Pays(problem, queries)),
        padded_(CeilDiv(queries, width_) * width_),
        panels_(Scratch<T>(along_ ? 0 : padded_ * depth_)),
        points_(p_.unit ? Scratch<T>(tile_rows_ * depth_) : p_.y.Room(tile_rows_ * depth_)),
        bounds_(Scratch<T>(padded_)),
        beaten_(Scratch<T>(in_registers_ ? padded_ : 0)),
        found_(Scratch<int32_t>(in_registers_ ? padded_ : 0)),
        labels_(Scratch<int64_t>(p_.labelled ? padded_ : 0)),
        rests_(Scratch<Rest>(screened_ ? padded_ / width_ : 0)) {
    if (screened_) screen_.emplace(p_.term, depth_, width_, padded_);
  }

  ~Scanner() { measured_pairs += measured_; }

  // Offers the points [begin, end) to the heaps of `count` queries, which start at `first`.
  void Scan(const SearchSet<T>& set, int64_t first, int64_t count, int64_t begin, int64_t end,
            Entry* heaps) {
    set_ = set, first_ = first, count_ = count, heaps_ = heaps, begin_ = begin, end_ = end;
    if (set.scale != 1 && !scaled_) scaled_ = Scratch<T>((padded_ + tile_rows_) * depth_);
    queries_ = set.Scaled(set.queries + first * depth_, count * depth_, scaled_.get());
    if (!in_registers_ || !ScanForOne()) ScanForMany();
  }

 private:
  static constexpr T kNaN = std::numeric_limits<T>::quiet_NaN();

  // After the screen has failed a panel, that is measured plainly for a while, and for twice as
  // long each time. So data that defeats the screen costs little more than it would without one.
  struct Rest {
    int left = 0, length = 0;
    void Start() { left = length, length = std::clamp(2 * length, 1, 64); }
  };

  struct Pair {
    int64_t query, row;  // in the block and in the tile
  };

  const T* Query(int64_t j) const { return queries_ + j * depth_; }
  Entry* Heap(int64_t j) const { return heaps_ + j * p_.k; }
  int64_t Lanes(int64_t panel) const { return std::min(width_, count_ - panel); }
  uint32_t RealLanes(int64_t panel) const { return ~uint32_t{0} >> (32 - Lanes(panel)); }

  void StartBlock() {
    const int64_t padded = CeilDiv(count_, width_) * width_;
    std::fill_n(bounds_.get(), padded, kNaN);
    for (int64_t j = 0; !along_ && j < count_; j += width_) {
      Pack(Query(j), depth_, 1, Lanes(j), depth_, width_, panels_.get() + j * depth_);
    }
    for (int64_t j = 0; labels_ && j < padded; ++j) {
      labels_[j] = set_.query_labels[first_ + std::min(j, count_ - 1)];
    }
  }

  // Keeps each query's one best point in a vector until the end. The vectors compare squares, and
  // so miss the rare tie with an earlier point's root. If there was one, this returns false.
  bool ScanForOne() {
    StartBlock();
    std::fill_n(beaten_.get(), padded_, kNaN);
    std::fill_n(found_.get(), padded_, kNoPoint);
    for (point_ = begin_; point_ < end_; point_ += tile_rows_) {
      ReadTile();
      for (int64_t j = 0; j < count_; j += width_) {
        p_.loops.least(MeasurePanel(j), rows_, point_, &bounds_[j], &beaten_[j], &found_[j]);
      }
    }
    for (int64_t j = 0; j < count_; ++j) {
      if (p_.Key(beaten_[j]) == p_.Key(bounds_[j])) return false;
    }
    for (int64_t j = 0; j < count_; ++j) Offer<T>(Heap(j), 1, {p_.Key(bounds_[j]), found_[j]});
    return true;
  }

  void ScanForMany() {
    StartBlock();
    if constexpr (sizeof(T) == 4) {
      if (screened_) screen_->SetQueries(Query(0), count_);
    }
    // Nothing can be ruled out in the first tile.
    if (screened_) std::fill_n(rests_.get(), padded_ / width_, Rest{1, 0});
    for (point_ = begin_; point_ < end_; point_ += tile_rows_) {
      if (!ReadTile()) continue;
      for (int64_t j = 0; along_ && j < count_; ++j) ScanAlong(j);
      for (int64_t j = 0; !along_ && j < count_; j += width_) {
        if constexpr (sizeof(T) == 4) {
          if (screened_ && ScreenPanel(j)) continue;
        }
        ScanPanel(j);
      }
      Verify();
    }
  }

  // Says whether any point of the tile is usable.
  bool ReadTile() {
    rows_ = std::min(tile_rows_, end_ - point_), tile_is_rounded_ = false;
    const bool* const mask = set_.shared_mask;
    if (mask && std::find(mask + point_, mask + point_ + rows_, true) == mask + point_ + rows_) {
      return false;
    }
    tile_ = p_.y.Read(set_.first_point + point_, rows_, points_.get());
    if (scaled_) tile_ = set_.Scaled(tile_, rows_ * depth_, scaled_.get() + padded_ * depth_);
    std::fill_n(extra_, rows_, T{0});
    if (p_.unit) MakeUnits();
    return true;
  }

  // A zero point is as far as an orthogonal one.
  void MakeUnits() {
    T a[kMostTileRows], b[kMostTileRows];
    for (int64_t i = 0; i < rows_; ++i) {
      const Squares size(tile_ + i * depth_, static_cast<const T*>(nullptr), depth_);
      std::tie(a[i], b[i]) = UnitFactors<T>(std::sqrt(size.sum), size.scale, 0, 1, 0);
      extra_[i] = size.sum == 0;
    }
    for (int64_t i = 0; i < rows_; ++i) {
      T* const row = points_.get() + i * depth_;
      for (int64_t d = 0; d < depth_; ++d) row[d] = row[d] * a[i] * b[i];
    }
  }

  void Take(Pair pair, T sum) {
    Entry* const heap = Heap(pair.query);
    Offer<T>(heap, p_.k, {p_.Key(sum + extra_[pair.row]), int32_t(point_ + pair.row)});
    if (heap->Taken()) bounds_[pair.query] = heap->key;
  }

  void ScanAlong(int64_t query) {
    double sums[kMostTileRows];
    Along(p_.term, tile_, rows_, Query(query), depth_, sums);
    for (int64_t i = 0; i < rows_; ++i) {
      if (!(T(sums[i]) >= bounds_[query]) && set_.Allows(first_ + query, point_ + i)) {
        Take({query, i}, T(sums[i]));
      }
    }
    measured_ += rows_;
  }

  const T* MeasurePanel(int64_t panel) {
    const int64_t columns = 2 * Lanes(panel) <= width_ ? width_ / 2 : width_;
    if (columns < width_) std::fill_n(sums_, rows_ * width_, T{0});
    for (int64_t d = 0; d < depth_ || d == 0; d += kDepthRun) {
      p_.loops.distances(p_.term, tile_ + d, rows_, depth_,
                         panels_.get() + panel * depth_ + d * width_, columns,
                         std::min(kDepthRun, depth_ - d), d > 0, sums_, width_);
    }
    measured_ += rows_ * Lanes(panel);
    return sums_;
  }

  void ScanPanel(int64_t panel) {
    const T* const sums = MeasurePanel(panel);
    if (!(p_.loops.below(sums, rows_, &bounds_[panel], lanes_) & RealLanes(panel))) return;
    EachPair(panel, Filter(panel),
             [&](Pair pair) { Take(pair, sums[pair.row * width_ + pair.query - panel]); });
  }

  // Clears the lanes of pairs that are not allowed, lists the rows that have any left, and returns
  // how many rows that is.
  int64_t Filter(int64_t panel) {
    if (labels_) p_.loops.unlike(&labels_[panel], set_.point_labels + point_, rows_, lanes_);
    const uint32_t real = RealLanes(panel);
    int64_t count = 0;
    for (int64_t i = 0; i < rows_; ++i) {
      listed_[count] = i;
      lanes_[i] &= set_.Usable(point_ + i) ? real : 0;
      count += lanes_[i] != 0;
    }
    if (set_.own_masks) {
      EachPair(panel, count, [&](Pair pair) {
        const bool masked = !set_.OwnMask(first_ + pair.query, point_ + pair.row);
        lanes_[pair.row] &= ~(uint32_t{masked} << (pair.query - panel));
      });
    }
    return count;
  }

  template <class F>
  void EachPair(int64_t panel, int64_t listed, F f) const {
    for (const int64_t* row = listed_; row < listed_ + listed; ++row) {
      for (uint32_t left = lanes_[*row]; left; left &= left - 1) {
        f(Pair{panel + __builtin_ctz(left), *row});
      }
    }
  }

  // Returns false if the panel is better measured whole.
  bool ScreenPanel(int64_t panel) {
    Rest& rest = rests_[panel / width_];
    if (rest.left > 0) return --rest.left, false;
    if (!std::exchange(tile_is_rounded_, true)) screen_->SetPoints(tile_, rows_);
    const bool any = screen_->Survivors(panel, &bounds_[panel], lanes_) & RealLanes(panel);
    const int64_t listed = any ? Filter(panel) : 0;
    // Measuring the whole panel takes about as long as this many quick looks at one pair.
    int64_t budget = rows_ * width_ / 8;
    for (int64_t i = 0; i < listed; ++i) budget -= __builtin_popcount(lanes_[listed_[i]]);
    if (budget < 0) return rest.Start(), false;
    EachPair(panel, listed, [&](Pair pair) {
      ++measured_;
      const T least = screen_->LeastDistance(Query(pair.query), tile_ + pair.row * depth_);
      if (least >= bounds_[pair.query]) return;
      budget -= 3;
      waiting_[waiting_count_++] = pair;
      if (2 * waiting_count_ == width_) Verify();
    });
    if (budget < 0) rest.Start();
    else rest.length = 0;
    return true;
  }

  // Measures the pairs that wait, with the very arithmetic of a whole panel.
  void Verify() {
    if (waiting_count_ == 0) return;
    const T *queries[kMaxPanelWidth], *points[kMaxPanelWidth];
    for (int64_t i = 0; 2 * i < width_; ++i) {
      const Pair pair = waiting_[std::min(i, waiting_count_ - 1)];
      queries[i] = Query(pair.query), points[i] = tile_ + pair.row * depth_;
    }
    T sums[kMaxPanelWidth];
    p_.loops.pairs(p_.term, queries, points, depth_, sums);
    for (int64_t i = 0; i < waiting_count_; ++i) Take(waiting_[i], sums[i]);
    waiting_count_ = 0;
  }

  const SearchProblem<T>& p_;
  const bool screened_;
  const int64_t depth_ = p_.depth, width_ = p_.width;
  // With few queries the vectors run along the features, and no panels are made. So they do with
  // few points, if the features are so many that packing the queries would take longer.
  const bool along_ = (p_.n < 4 && depth_ >= 16) || (p_.m < kFewPoints && depth_ >= 128) ||
                      (p_.n < width_ && depth_ > kMostScreenDepth);
  const bool in_registers_ =
      p_.k == 1 && !p_.masked && !p_.labelled && !p_.unit && !along_ && !screened_;
  // The loops take six rows at a time. As floats or as bytes, a tile is about as large as L1.
  const int64_t tile_rows_ =
      std::min({kMostTileRows, p_.m + 1,
                CeilDiv(screened_ ? 256 << 10 : 32 << 10, 12 * sizeof(T) * depth_ + 1) * 12});
  const int64_t padded_;

  // The block of queries. A bound is the worst distance of a heap, or NaN until that is full.
  SearchSet<T> set_;
  int64_t first_, count_, begin_, end_;
  const T* queries_;
  Entry* heaps_;
  ScratchArray<T> scaled_;  // for a set with a scale, its queries and then its tile
  const ScratchArray<T> panels_, points_, bounds_;
  const ScratchArray<T> beaten_;  // with k = 1, the best distance before the present one
  const ScratchArray<int32_t> found_;
  const ScratchArray<int64_t> labels_;

  // The tile of points, and what one panel has made of it.
  const T* tile_;
  int64_t point_, rows_;
  T extra_[kMostTileRows];  // for each point, what to add to its distances
  alignas(64) T sums_[kMostTileRows * kMaxPanelWidth];
  uint32_t lanes_[kMostTileRows];
  int64_t listed_[kMostTileRows];

  std::optional<Screen> screen_;
  const ScratchArray<Rest> rests_;
  bool tile_is_rounded_;
  Pair waiting_[kMaxPanelWidth];
  int64_t waiting_count_ = 0, measured_ = 0;
};

}  // namespace jaxnorms
