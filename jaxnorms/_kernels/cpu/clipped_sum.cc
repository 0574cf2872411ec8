// Clips each example by its norm over all leaves and sums the examples, reading each from memory
// once: the loop that adds one example from cache also takes the norm of the next.
#include <algorithm>
#include <cmath>
#include <vector>

#include "handler.h"
#include "parallel.h"
#include "range.h"

namespace jaxnorms {
namespace {

// Examples are summed in groups, a task each. A group needs a sum of its own, so there are at
// most 16 groups, unless they would grow so long that their rounding errors do.
constexpr int64_t kMinGroup = 16, kMaxGroup = 1024, kGroups = 16;

struct Leaf {
  Type type;
  const void* data;
  int64_t size;    // of one example
  int64_t offset;  // in a group's sum
  void* sum;       // null if the leaf only counts towards the norm

  const void* Example(int64_t i) const { return Advance(data, type, i * size); }
};

double SumOfSquares(const Leaf& leaf, int64_t example, const double* scale) {
  double squares = 0;
  ActiveLoops().sum_rows(
      {leaf.type, Term::kSquare, leaf.Example(example), nullptr, scale, 1, leaf.size, 0, 0},
      &squares);
  return squares;
}

template <class T>
struct Batch {
  std::vector<Leaf> leaves;
  T max_norm;
  const bool* where;
  T *roots, *scales;

  // Sums the examples [begin, end) into `sum`, or straight into the results if that is null.
  void SumGroup(int64_t begin, int64_t end, T* sum) const {
    const auto target = [&](const Leaf& leaf) {
      return sum ? sum + leaf.offset : static_cast<T*>(leaf.sum);
    };
    double next_squares = 0;
    for (const Leaf& leaf : leaves) {
      if (leaf.sum) std::fill_n(target(leaf), leaf.size, T{0});
      if (begin < end) next_squares += SumOfSquares(leaf, begin, nullptr);
    }
    for (int64_t i = begin; i < end; ++i) {
      RecordNorm(i, next_squares);
      const bool counts = where[i] && std::isfinite(roots[i]);
      const auto [a, b] = ClipFactors(roots[i], scales[i], max_norm);
      const int64_t next = std::min(i + 1, end - 1);
      next_squares = 0;
      for (const Leaf& leaf : leaves) {
        next_squares += counts && leaf.sum ? ActiveLoops().add_scaled(leaf.type, leaf.Example(i),
                                                                      leaf.Example(next), leaf.size,
                                                                      a, b, target(leaf))
                                           : SumOfSquares(leaf, next, nullptr);
      }
    }
  }

  void RecordNorm(int64_t example, double sum) const {
    const double scale = Range(leaves[0].type).Scale(sum);
    if (scale != 1) {
      sum = 0;
      for (const Leaf& leaf : leaves) sum += SumOfSquares(leaf, example, &scale);
    }
    roots[example] = std::sqrt(sum);
    scales[example] = scale;
  }

  void Run(ffi::ThreadPool& pool, int64_t examples, int64_t sum_size) const {
    const int64_t group = std::clamp(CeilDiv(examples, kGroups), kMinGroup, kMaxGroup);
    const int64_t groups = std::max<int64_t>(1, CeilDiv(examples, group));
    const auto sums = Scratch<T>((groups - 1) * sum_size);
    ParallelFor(pool, groups, examples * sum_size * sizeof(T), [&](int64_t g) {
      SumGroup(g * group, std::min(examples, (g + 1) * group),
               g ? sums.get() + (g - 1) * sum_size : nullptr);
    });

    constexpr int64_t kPiece = 1024;
    std::vector<std::pair<const Leaf*, int64_t>> pieces;
    for (const Leaf& leaf : leaves) {
      for (int64_t i = 0; leaf.sum && i < leaf.size; i += kPiece) pieces.emplace_back(&leaf, i);
    }
    ParallelFor(pool, pieces.size(), groups * sum_size * sizeof(T), [&](int64_t piece) {
      const auto [leaf, first] = pieces[piece];
      const int64_t size = std::min(kPiece, leaf->size - first);
      T* out = static_cast<T*>(leaf->sum) + first;
      double total[kPiece];
      std::copy_n(out, size, total);
      if (groups > 1) {
        ActiveLoops().sum_columns(
            {Widened(leaf->type), Term::kIdentity, &sums[leaf->offset + first], nullptr, nullptr,
             groups - 1, size, sum_size, 0},
            total);
      }
      std::copy_n(total, size, out);
    });
  }
};

// The first of the operands are summed, one into each of `sums`.
void ClippedSum(ffi::ThreadPool pool, ffi::AnyBuffer max_norm, ffi::BufferR1<ffi::PRED> where,
                ffi::RemainingArgs args, ffi::Result<ffi::AnyBuffer> roots,
                ffi::Result<ffi::AnyBuffer> scales, ffi::RemainingRets sums) {
  const int64_t examples = where.element_count();
  const Type wide = Widened(TypeOf(Argument(args, 0)));
  RequireArray(max_norm, wide, 1);
  RequireArray(*roots, wide, examples);
  RequireArray(*scales, wide, examples);
  Require(sums.size() <= args.size(), "there are more sums than operands");

  std::vector<Leaf> leaves;
  int64_t sum_size = 0;
  for (size_t i = 0; i < args.size(); ++i) {
    const auto x = Argument(args, i);
    Require(Extent(x, 0, 1) == examples, "the operands' example axes differ");
    Require(Widened(TypeOf(x)) == wide, "float64 cannot be mixed with other dtypes");
    Leaf leaf{TypeOf(x), x.untyped_data(), Extent(x, 1, Rank(x)), sum_size, nullptr};
    if (i < sums.size()) {
      const auto sum = Result(sums, i);
      RequireArray(sum, wide, leaf.size);
      leaf.sum = sum.untyped_data();
      sum_size += leaf.size;
    }
    leaves.push_back(leaf);
  }
  const auto run = [&](auto zero) {
    using T = decltype(zero);
    Batch<T>{std::move(leaves), *Data<T>(max_norm), where.typed_data(), Data<T>(*roots),
             Data<T>(*scales)}
        .Run(pool, examples, sum_size);
  };
  wide == Type::kF64 ? run(double{}) : run(float{});
}

}  // namespace

JAXNORMS_HANDLER(jaxnorms_clipped_sum, ClippedSum,
                 .Arg<ffi::AnyBuffer>()
                     .Arg<ffi::BufferR1<ffi::PRED>>()
                     .RemainingArgs()
                     .Ret<ffi::AnyBuffer>()
                     .Ret<ffi::AnyBuffer>()
                     .RemainingRets());

}  // namespace jaxnorms
