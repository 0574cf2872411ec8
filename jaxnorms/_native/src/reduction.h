// Sums over the middle axis of arrays viewed as (outer, reduced, inner).
//
// The results are cut into tiles. The reduced axes of all operands, laid end to end, are cut into
// slabs, so that many small arrays and one large one balance alike. A task is one slab of one tile.
#pragma once

#include <algorithm>
#include <utility>
#include <vector>

#include "handler.h"
#include "parallel.h"
#include "range.h"

namespace jaxnorms {

constexpr int64_t kTaskSize = 1 << 16;  // elements
constexpr int64_t kMinSlab = 256;       // keeps the partial sums far smaller than the input
constexpr int64_t kEnoughTasks = 256;   // for any machine; more slabs would only need more scratch
constexpr int64_t kNarrow = 64;         // columns; narrower rows are read kSideBySide at a time
constexpr int64_t kSideBySide = 16;

// The handlers' attributes. Operands keep their first `leading` and last `trailing` axes.
// If `paired`, they are x and y, for terms of x - y or x * y. The outer axis of x is then
// (..., repeats, period), and that of y is (..., 1, period).
struct View {
  bool paired;
  int64_t leading, trailing, repeats, period;
};

inline View ViewOf(const ffi::Dictionary& attributes) {
  return {Attribute<bool>(attributes, "paired"), Attribute<int64_t>(attributes, "leading"),
          Attribute<int64_t>(attributes, "trailing"), Attribute<int64_t>(attributes, "repeats"),
          Attribute<int64_t>(attributes, "period")};
}

struct Operand {
  Type type;
  const void* x;
  const void* y;           // or null
  int64_t start, reduced;  // its stretch of the joined reduced axis
};

// A run of results: `outers` whole inner axes, or part of one.
struct Tile {
  int64_t outer, outers, column, columns;
  int64_t size() const { return outers * columns; }
};

// What one task reads: the stretch [begin, end) of the reduced axis, for a tile of results.
struct Slab {
  Tile tile;
  int64_t first_result, begin, end;
};

// What is summed in one read of a slab. The first three are as in a Block.
struct Pass {
  Term term;
  const double* scales = nullptr;
  double order = 0;
  bool of_y = false;  // whether the terms are those of y alone
};

inline void AddSums(Term term, const double* more, int64_t size, double* sums) {
  for (int64_t i = 0; i < size; ++i) {
    if (term != Term::kLargest) sums[i] += more[i];
    else if (sums[i] < more[i] || more[i] != more[i]) sums[i] = more[i];
  }
}

inline void SumNarrowColumns(const Loops& loops, Block block, double* sums) {
  const int64_t columns = block.columns, wide_rows = block.rows / kSideBySide;
  double wide_sums[kNarrow * kSideBySide], wide_scales[kNarrow * kSideBySide];
  Block wide = block;
  wide.rows = wide_rows;
  wide.columns = wide.x_stride = wide.y_stride = columns * kSideBySide;
  std::fill_n(wide_sums, wide.columns, 0.0);
  if (block.scale) {
    for (int64_t k = 0; k < kSideBySide; ++k)
      std::copy_n(block.scale, columns, wide_scales + k * columns);
    wide.scale = wide_scales;
  }
  loops.sum_columns(wide, wide_sums);
  for (int64_t k = 0; k < kSideBySide; ++k)
    AddSums(block.term, wide_sums + k * columns, columns, sums);
  block.rows -= wide_rows * kSideBySide;
  block.x = Advance(block.x, block.type, wide_rows * wide.columns);
  if (block.y) block.y = Advance(block.y, block.type, wide_rows * wide.columns);
  loops.sum_columns(block, sums);
}

class Reduction {
 public:
  Reduction(const ffi::RemainingArgs& args, Term term, View view)
      : Reduction(args, 0, view.paired ? 1 : args.size(), term, view) {}

  // Of the operands [begin, end).
  Reduction(const ffi::RemainingArgs& args, size_t begin, size_t end, Term term, View view)
      : term_(term), view_(view) {
    const auto first = Argument(args, begin);
    wide_ = Widened(TypeOf(first));
    outer_ = Extent(first, 0, view.leading);
    inner_ = Extent(first, Rank(first) - view.trailing, Rank(first));
    operands_.reserve(end - begin);
    for (size_t i = begin; i < end; ++i) {
      const auto x = Argument(args, i);
      const int64_t stop = Rank(x) - view.trailing, reduced = Extent(x, view.leading, stop);
      Require(Extent(x, 0, view.leading) == outer_ && Extent(x, stop, Rank(x)) == inner_,
              "the operands' shapes differ");
      Require(Widened(TypeOf(x)) == wide_, "float64 cannot be mixed with other dtypes");
      operands_.push_back({TypeOf(x), x.untyped_data(), nullptr, length_, reduced});
      length_ += reduced;
      bytes_ += x.size_bytes();
    }
    if (view.paired && outer_ > 0) {
      Require(args.size() == 2 && (term == Term::kSquare || term == Term::kProduct),
              "this term takes one operand");
      Require(view.repeats > 0 && view.period > 0 && outer_ % view.repeats == 0 &&
                  outer_ / view.repeats % view.period == 0,
              "y does not broadcast to x");
      const auto y = Argument(args, 1);
      RequireArray(y, operands_[0].type, outer_ / view.repeats * length_ * inner_);
      operands_[0].y = y.untyped_data();
      bytes_ += y.size_bytes();
    }
  }

  Type wide() const { return wide_; }
  int64_t bytes() const { return bytes_; }
  int64_t results() const { return outer_ * inner_; }

  // Calls write(first result, count, sums, scales) for runs that cover the results. With `rescale`,
  // sums that leave the range are taken again with scaled terms.
  template <class Write>
  void Run(Pool pool, bool rescale, const Write& write) const {
    const Range range(wide_, term_);
    const auto measure = [&](const Slab& slab, double* sums, double* scales) {
      Sum(slab, {term_}, sums);
      if (!rescale) std::fill_n(scales, slab.tile.size(), 1.0);
      else if (ChooseScales(sums, slab.tile.size(), scales)) SumAgain(slab, scales, sums);
    };
    const auto join = [&](double& sum, double& scale, double more, double more_scale) {
      if (rescale) range.Add(sum, scale, more, more_scale);
      else AddSums(term_, &more, 1, &sum);
    };
    RunPairs(pool, measure, join, write);
  }

  // Each result is a pair of numbers, such as a sum and its scale. measure(slab, firsts, seconds)
  // finds them for one slab, and join(first, second, next first, next second) adds the next slab's.
  template <class Measure, class Join, class Write>
  void RunPairs(Pool pool, const Measure& measure, const Join& join, const Write& write) const {
    if (results() == 0) return;
    const int64_t across = CeilDiv(inner_, kMaxColumns), columns = CeilDiv(inner_, across);
    const int64_t slabs = std::clamp<int64_t>(length_ / std::max(kMinSlab, kTaskSize / columns), 1,
                                              CeilDiv(kEnoughTasks, outer_ * across));
    const int64_t slab_length = std::max<int64_t>(1, CeilDiv(length_, slabs));
    const int64_t outers =
        std::clamp<int64_t>(kTaskSize / (slab_length * columns), 1, kMaxColumns / columns);
    const int64_t results = this->results(), partials = slabs > 1 ? slabs * results : 0;
    const auto all_firsts = Scratch<double>(partials), all_seconds = Scratch<double>(partials);

    ParallelFor(pool, CeilDiv(outer_, outers) * slabs * across, bytes_, [&](int64_t task) {
      const int64_t slab = task / across % slabs;
      Tile tile{task / across / slabs * outers, 0, task % across * columns, 0};
      tile.outers = std::min(outers, outer_ - tile.outer);
      tile.columns = std::min(columns, inner_ - tile.column);
      if (tile.columns <= 0) return;
      const int64_t begin = slab * slab_length, at = tile.outer * inner_ + tile.column;

      double firsts[kMaxColumns], seconds[kMaxColumns];
      measure(Slab{tile, at, begin, begin + slab_length}, firsts, seconds);
      if (slabs == 1) {
        write(at, tile.size(), firsts, seconds);
      } else {
        std::copy_n(firsts, tile.size(), &all_firsts[slab * results + at]);
        std::copy_n(seconds, tile.size(), &all_seconds[slab * results + at]);
      }
    });
    if (slabs == 1) return;

    for (int64_t at = results; at < partials; at += results) {
      for (int64_t i = 0; i < results; ++i) {
        join(all_firsts[i], all_seconds[i], all_firsts[at + i], all_seconds[at + i]);
      }
    }
    write(0, results, all_firsts.get(), all_seconds.get());
  }

  // The loop that scales may round otherwise, so a sum that needs no scale keeps its first value.
  void SumAgain(const Slab& slab, const double* scales, double* sums) const {
    double scaled[kMaxColumns];
    Sum(slab, {term_, scales}, scaled);
    for (int64_t i = 0; i < slab.tile.size(); ++i) sums[i] = scales[i] == 1 ? sums[i] : scaled[i];
  }

  // Reads a slab once, for one sum for each of its results.
  void Sum(const Slab& slab, const Pass& pass, double* sums) const {
    std::fill_n(sums, slab.tile.size(), 0.0);
    auto operand = std::partition_point(operands_.begin(), operands_.end(), [&](const Operand& o) {
      return o.start + o.reduced <= slab.begin;
    });
    for (; operand != operands_.end() && operand->start < slab.end; ++operand) {
      const int64_t first = std::max<int64_t>(0, slab.begin - operand->start);
      const int64_t count = std::min(operand->reduced, slab.end - operand->start) - first;
      if (count > 0) SumOperand(*operand, slab.tile, first, count, pass, sums);
    }
  }

 private:
  // Returns whether any scale is not 1.
  bool ChooseScales(const double* sums, int64_t size, double* scales) const {
    const Range range(wide_, term_);
    bool outside = false;
    for (int64_t i = 0; i < size; ++i) outside |= range.Outside(sums[i]);
    for (int64_t i = 0; i < size; ++i) scales[i] = outside ? range.Scale(sums[i]) : 1;
    return outside;
  }

  void SumOperand(const Operand& operand, const Tile& tile, int64_t first, int64_t count,
                  const Pass& pass, double* sums) const {
    const int64_t step = operand.reduced * inner_, offset = first * inner_ + tile.column;
    const bool broadcast = operand.y && view_.repeats > 1;
    for (int64_t i = 0; i < tile.outers;) {
      // Take the outer positions over which y moves at one pace.
      const int64_t outer = tile.outer + i;
      int64_t outers = inner_ == 1 ? tile.outers - i : 1, y_outer = outer, y_step = step;
      if (broadcast) {
        const int64_t run = view_.period == 1 ? view_.repeats : view_.period;
        outers = std::min(outers, run - outer % run);
        y_outer = outer / (view_.repeats * view_.period) * view_.period + outer % view_.period;
        y_step = view_.period == 1 ? 0 : step;
      }
      const int64_t at = i * tile.columns;
      const void* x = Advance(operand.x, operand.type, outer * step + offset);
      const void* y =
          operand.y ? Advance(operand.y, operand.type, y_outer * step + offset) : nullptr;
      const double* scale = pass.scales ? pass.scales + at : nullptr;
      const int64_t x_step = pass.of_y ? y_step : step;
      if (pass.of_y) x = std::exchange(y, nullptr);
      if (inner_ == 1) {
        loops_.sum_rows(
            {operand.type, pass.term, x, y, scale, outers, count, x_step, y_step, pass.order},
            sums + at);
      } else {
        const Block block{operand.type, pass.term,    x,      y,      scale,
                          count,        tile.columns, inner_, inner_, pass.order};
        if (inner_ < kNarrow && count >= 8 * kSideBySide)
          SumNarrowColumns(loops_, block, sums + at);
        else loops_.sum_columns(block, sums + at);
      }
      i += outers;
    }
  }

  const Loops& loops_ = ActiveLoops();
  Term term_;
  View view_;
  Type wide_;
  int64_t outer_, inner_, length_ = 0, bytes_ = 0;
  std::vector<Operand> operands_;
};

}  // namespace jaxnorms
