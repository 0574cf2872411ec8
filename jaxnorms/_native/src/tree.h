// A tree of boxes around points with few features, with which a query skips nearly all of them.
//
// The points are put in the order of a k-d tree. A panel of them has one box, a panel of those
// boxes has another, and so on, so a node's children are all measured in one step.
#pragma once

#include <algorithm>
#include <cmath>
#include <limits>
#include <tuple>
#include <vector>

#include "search_problem.h"

namespace jaxnorms {

template <class T>
class Tree {
 public:
  using Entry = Candidate<T>;

  // Each feature about doubles the panels that a query visits, and building takes about as long as
  // some hundreds of queries would without a tree.
  static bool Pays(const SearchProblem<T>& p) {
    return p.term != Term::kProduct && !p.unit && !p.own_masks && 1 <= p.depth &&
           p.depth <= kMostDepth && p.n >= 1024 &&
           p.m >= std::max<int64_t>(2048, (16 + p.k) << (p.depth + 2));
  }

  // A tree takes about 32 MB at most, so a larger set is searched a part at a time.
  static int64_t MostPoints(const SearchProblem<T>& p) {
    return (32 << 20) / ((2 * p.depth + 3) * sizeof(T));
  }

  // Of the usable points among [begin, end).
  Tree(Pool pool, const SearchProblem<T>& problem, const SearchSet<T>& set, int64_t begin,
       int64_t end)
      : p_(problem), set_(set) {
    const int64_t size = (end - begin) * depth_;
    const auto room = set.scale == 1 ? p_.y.Room(size) : Scratch<T>(size);
    const auto order = Scratch<Entry>(end - begin);
    const T* const points = p_.y.Read(set.first_point + begin, end - begin, room.get());
    const Rows rows{set.Scaled(points, size, room.get()), begin, depth_};
    int64_t count = 0;
    for (int64_t i = begin; i < end; ++i) {
      order[count].index = i;
      count += set.Usable(i) && !HasNan(rows[i], depth_);
    }
    Arrange(pool, rows, {order.get(), count});
    AddPoints(rows, order.get(), count);
    while (levels_.back().count > width_) AddBoxes();
  }

  // Offers the points to a query's heap, and returns how many panels it measured.
  int64_t Search(int64_t query, Entry* heap) const {
    T room[kMostDepth];
    const T* const x = set_.Scaled(set_.queries + query * depth_, depth_, room);
    if (levels_[0].count == 0 || HasNan(x, depth_)) return 0;
    return Visit(query, x, heap, levels_.size() - 1, 0);
  }

 private:
  struct Rows {
    const T* data;
    int64_t first, depth;
    const T* operator[](int64_t i) const { return data + (i - first) * depth; }
  };

  struct Stretch {
    Entry* entries;
    int64_t count;
  };

  // Panels of corners. The lowest level's boxes are the points, whose corners are one.
  struct Level {
    int64_t count;
    ScratchArray<T> low, high;
    ScratchArray<int32_t> least_index;  // of the points in each box

    const T* High() const { return high ? high.get() : low.get(); }
  };

  // Splits the largest stretches side by side, and then finishes each in its thread's cache.
  void Arrange(Pool pool, const Rows& rows, Stretch all) const {
    const int64_t work = all.count * 256;
    std::vector<Stretch> stretches{all};
    for (int64_t size = all.count; size > 4096; size /= 2) {
      std::vector<Stretch> halves(2 * stretches.size());
      ParallelFor(pool, stretches.size(), work, [&](int64_t i) {
        std::tie(halves[2 * i], halves[2 * i + 1]) = Split(rows, stretches[i]);
      });
      stretches = std::move(halves);
    }
    ParallelFor(pool, stretches.size(), work, [&](int64_t i) { SplitFully(rows, stretches[i]); });
  }

  void SplitFully(const Rows& rows, Stretch stretch) const {
    if (stretch.count <= width_) return;
    const auto [low, high] = Split(rows, stretch);
    SplitFully(rows, low);
    SplitFully(rows, high);
  }

  // Cuts across the widest feature, near the middle and between two boxes of the level below. Equal
  // points go by index, so a box of copies can be ruled out by its least one.
  std::pair<Stretch, Stretch> Split(const Rows& rows, Stretch stretch) const {
    const auto [entries, count] = stretch;
    if (count <= width_) return {stretch, {entries + count, 0}};
    const int64_t feature = WidestFeature(rows, stretch);
    for (int64_t i = 0; i < count; ++i) entries[i].key = rows[entries[i].index][feature];
    int64_t box = width_;
    while (box * width_ < count) box *= width_;
    const int64_t middle = CeilDiv(count, box) / 2 * box;
    std::nth_element(entries, entries + middle, entries + count);
    return {{entries, middle}, {entries + middle, count - middle}};
  }

  // This judges by a sample, and passes over the infinities that may pad the points.
  int64_t WidestFeature(const Rows& rows, Stretch stretch) const {
    int64_t widest = 0;
    T most = 0;
    for (int64_t d = 0; d < depth_; ++d) {
      T low = kInfinity, high = -kInfinity;
      for (int64_t i = 0; i < stretch.count; i += CeilDiv(stretch.count, 24)) {
        const T value = rows[stretch.entries[i].index][d];
        if (std::isfinite(value)) low = std::min(low, value), high = std::max(high, value);
      }
      if (high - low > most) widest = d, most = high - low;
    }
    return widest;
  }

  Level NewLevel(int64_t count, bool boxes) const {
    const int64_t size = CeilDiv(count, width_) * width_ * depth_;
    Level level{count, Scratch<T>(size), Scratch<T>(boxes ? size : 0), Scratch<int32_t>(count)};
    std::fill_n(level.low.get(), size, T{0});
    std::fill_n(level.high.get(), boxes ? size : 0, T{0});
    return level;
  }

  // Where a level holds feature d of box i.
  int64_t Place(int64_t i, int64_t d) const {
    return (i & -width_) * depth_ + d * width_ + (i & (width_ - 1));
  }

  void AddPoints(const Rows& rows, const Entry* order, int64_t count) {
    Level level = NewLevel(count, false);
    for (int64_t i = 0; i < count; ++i) {
      level.least_index[i] = order[i].index;
      for (int64_t d = 0; d < depth_; ++d) level.low[Place(i, d)] = rows[order[i].index][d];
    }
    levels_.push_back(std::move(level));
  }

  void AddBoxes() {
    const Level& below = levels_.back();
    Level level = NewLevel(CeilDiv(below.count, width_), true);
    for (int64_t i = 0; i < level.count; ++i) {
      const int64_t first = i * width_, children = std::min(width_, below.count - first);
      const int32_t* const indices = &below.least_index[first];
      level.least_index[i] = *std::min_element(indices, indices + children);
      for (int64_t d = 0; d < depth_; ++d) {
        const T *low = &below.low[Place(first, d)], *high = below.High() + Place(first, d);
        level.low[Place(i, d)] = *std::min_element(low, low + children);
        level.high[Place(i, d)] = *std::max_element(high, high + children);
      }
    }
    levels_.push_back(std::move(level));
  }

  // The distance to a box is that to its nearest point, by the same arithmetic as any distance.
  // Rounding keeps order, so no point in the box comes out nearer, and no margin is needed.
  int64_t Visit(int64_t query, const T* x, Entry* heap, int64_t height, int64_t first) const {
    const Level& level = levels_[height];
    alignas(64) T sums[kMaxPanelWidth];
    // A sum a little above a key can have the same root.
    const T bound = heap->key * (1 + 8 * std::numeric_limits<T>::epsilon());
    uint32_t lanes = p_.loops.boxes(p_.term, x, &level.low[first * depth_],
                                    level.High() + first * depth_, depth_, bound, sums);
    lanes &= ~uint32_t{0} >> (32 - std::min(width_, level.count - first));
    const int32_t* const indices = &level.least_index[first];
    if (height == 0) {
      for (; lanes; lanes &= lanes - 1) {
        const int j = __builtin_ctz(lanes);
        if (set_.Allows(query, indices[j])) Offer<T>(heap, p_.k, {p_.Key(sums[j]), indices[j]});
      }
      return 1;
    }
    int64_t visited = 1;
    while (lanes) {
      const int j = Nearest(sums, lanes);
      lanes &= ~(uint32_t{1} << j);
      // Only an infinite query gives NaN, which says nothing about the box's other points.
      const Entry box{std::isnan(sums[j]) ? 0 : p_.Key(sums[j]), indices[j]};
      if (box < *heap) visited += Visit(query, x, heap, height - 1, (first + j) * width_);
      else if (box.key > heap->key) break;
    }
    return visited;
  }

  // A sum that is NaN counts as the least.
  static int Nearest(const T* sums, uint32_t lanes) {
    int nearest = __builtin_ctz(lanes);
    for (T least = kInfinity; lanes; lanes &= lanes - 1) {
      const int j = __builtin_ctz(lanes);
      if (std::isnan(sums[j])) return j;
      nearest = sums[j] < least ? j : nearest;
      least = std::min(least, sums[j]);
    }
    return nearest;
  }

  static constexpr int64_t kMostDepth = 8;
  static constexpr T kInfinity = std::numeric_limits<T>::infinity();

  const SearchProblem<T>& p_;
  const SearchSet<T> set_;
  const int64_t depth_ = p_.depth, width_ = p_.width;
  std::vector<Level> levels_;
};

}  // namespace jaxnorms
