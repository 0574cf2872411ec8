// Holds a block of queries and a tile of points as bytes, to find the pairs that are worth
// measuring.
#pragma once

#include <algorithm>
#include <cmath>

#include "search_problem.h"

namespace jaxnorms {

constexpr int64_t kMostTileRows = 96;

class Screen {
 public:
  // Whether to screen blocks of that many queries. With fewer queries or features, rounding the
  // points costs more than it saves. With fewer points, too many are among the best so far.
  template <class T>
  static bool Pays(const SearchProblem<T>& p, int64_t queries) {
    return sizeof(T) == 4 && p.term != Term::kAbs && kLeastScreenDepth <= p.depth &&
           p.depth <= kMostScreenDepth && queries >= 64 && p.m >= 400 + 100 * p.k &&
           p.m * p.depth >= 48 << 10;
  }

  // For blocks of up to `queries`, a multiple of `width`.
  Screen(Term term, int64_t depth, int64_t width, int64_t queries)
      : term_(term),
        depth_(depth),
        width_(width),
        centre_(Scratch<float>(depth)),
        room_(Scratch<float>(kScreenRows * (depth + kScreenPadding))),
        steps_(Scratch<float>(queries)),
        errors_(Scratch<float>(queries)),
        norms_(Scratch<float>(queries)),
        panels_(Scratch<uint32_t>(queries / width * panel_size_)),
        rows_(Scratch<uint32_t>(kMostTileRows * words_ + kScreenPadding)) {}

  void SetQueries(const float* queries, int64_t count) {
    FindCentre(queries, count);
    for (int64_t first = 0; first < count; first += width_) {
      const int64_t real = std::min(width_, count - first);
      Round(queries + first * depth_, real, true);
      for (int64_t j = 0; j < width_; ++j) {
        const Rounded query = j < real ? rounded_[j] : Rounded{};
        steps_[first + j] = query.step;
        errors_[first + j] = query.error;
        norms_[first + j] = query.size;
      }
      loops_.pack_queries(rows_.get(), words_, real, depth_, Panel(first));
    }
  }

  void SetPoints(const float* tile, int64_t rows) {
    count_ = rows;
    Round(tile, rows, false);
    const int64_t padding = CeilDiv(rows, kScreenRows) * kScreenRows - rows;
    std::fill_n(rounded_ + rows, padding, Rounded{});
    std::fill_n(rows_.get() + rows * words_, padding * words_, 0);
  }

  // For the panel that starts at query `first`, sets bit j of lanes[i] unless point i is proven to
  // be no nearer to query j than bounds[j]. Returns the bits of all the rows together.
  uint32_t Survivors(int64_t first, const float* bounds, uint32_t* lanes) const {
    return loops_.survivors({term_, depth_, Panel(first), &steps_[first], &errors_[first],
                             &norms_[first], bounds, rows_.get(), rounded_, count_},
                            lanes);
  }

  // A far closer bound for one pair, or NaN.
  float LeastDistance(const float* query, const float* point) const {
    return loops_.least_distance(term_, query, point, depth_);
  }

 private:
  uint32_t* Panel(int64_t first) const { return &panels_[first / width_ * panel_size_]; }

  void Round(const float* rows, int64_t count, bool are_queries) {
    loops_.round_rows({term_, are_queries, rows, centre_.get(), count, depth_, room_.get(),
                       rows_.get(), rounded_});
  }

  // Any centre gives a true bound, which is tighter the nearer the points are to it. This is the
  // mean of some queries, without those that are far larger than most. A product has no centre.
  void FindCentre(const float* queries, int64_t count) {
    std::fill_n(centre_.get(), depth_, 0.f);
    if (term_ == Term::kProduct) return;
    constexpr int64_t kMostSamples = 48;
    const int64_t samples = std::min(count, kMostSamples);
    const auto sample = [&](int64_t i) { return queries + i * count / samples * depth_; };
    float squares[kMostSamples], finite[kMostSamples];
    for (int64_t i = 0; i < samples; ++i) squares[i] = LeastDistance(sample(i), centre_.get());
    const int64_t usable =
        std::copy_if(squares, squares + samples, finite, [](float v) { return v == v; }) - finite;
    if (usable == 0) return;
    std::nth_element(finite, finite + usable / 2, finite + usable);
    const auto ordinary = [&](float v) { return v <= 16 * std::fabs(finite[usable / 2]); };
    const float share = 1.f / std::count_if(squares, squares + samples, ordinary);
    for (int64_t i = 0; i < samples; ++i) {
      if (!ordinary(squares[i])) continue;
      const float* const query = sample(i);
      for (int64_t d = 0; d < depth_; ++d) centre_[d] += share * query[d];
    }
  }

  const ScreenLoops& loops_ = ActiveScreenLoops();
  const Term term_;
  const int64_t depth_, width_, words_ = CeilDiv(depth_, 4);
  const int64_t panel_size_ = loops_.panel_size(depth_);
  const ScratchArray<float> centre_, room_, steps_, errors_, norms_;
  const ScratchArray<uint32_t> panels_, rows_;
  Rounded rounded_[kMostTileRows];
  int64_t count_ = 0;
};

}  // namespace jaxnorms
