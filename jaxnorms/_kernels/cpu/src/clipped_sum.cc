// Clips each example by its norm over all leaves and sums the examples, reading each from memory
// once: it takes the norms of a few examples, and adds them while they are still in cache.
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <tuple>
#include <vector>

#include "handler.h"
#include "parallel.h"
#include "range.h"

namespace jaxnorms {
namespace {

// Examples are summed in groups, a task each. Each group needs a sum of its own, which takes time
// and memory, so there are 4 to 16 groups, unless they would be tiny or so long that errors grow.
int64_t GroupSize(int64_t examples) {
  const int64_t least = std::clamp<int64_t>(CeilDiv(examples, 4), 8, 32);
  return std::clamp<int64_t>(CeilDiv(examples, 16), least, 1024);
}

// Zero or less where the system does not say.
int64_t L2CacheBytes() {
#ifdef _SC_LEVEL2_CACHE_SIZE
  return sysconf(_SC_LEVEL2_CACHE_SIZE);
#else
  return 0;
#endif
}

struct Leaf {
  Type type;
  const void* data;
  int64_t size;    // of one example
  int64_t offset;  // in a group's sum
  void* sum;       // null if the leaf only counts towards the norm

  const void* Row(int64_t i) const { return Advance(data, type, i * size); }
};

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
    for (const Leaf& leaf : leaves) {
      if (leaf.sum) std::fill_n(target(leaf), leaf.size, T{0});
    }
    const int64_t at_once = ExamplesAtOnce();
    for (int64_t i = begin; i < end;) {
      Example examples[kStreams];
      int64_t picked[kStreams], count = 0;
      for (; i < end && count < at_once; ++i) {
        RecordNorm(i);
        if (!where[i] || !std::isfinite(roots[i])) continue;
        std::tie(examples[count].a, examples[count].b) = ClipFactors(roots[i], scales[i], max_norm);
        picked[count++] = i;
      }
      for (const Leaf& leaf : leaves) {
        if (!leaf.sum) continue;
        for (int k = 0; k < count; ++k) examples[k].x = leaf.Row(picked[k]);
        ActiveLoops().add_examples(leaf.type, examples, count, leaf.size, target(leaf));
      }
    }
  }

  // Adding several examples at once saves passes over the sum. That does not pay where they would
  // overflow an L2 cache that holds the sum and one example. The order of additions is the same.
  int64_t ExamplesAtOnce() const {
    static const int64_t cache = L2CacheBytes();
    int64_t example = 0, sum = 0;
    for (const Leaf& leaf : leaves) {
      example += leaf.size * SizeOf(leaf.type);
      if (leaf.sum) sum += leaf.size * sizeof(T);
    }
    return sum + example <= cache && sum + kStreams * example > cache ? 1 : kStreams;
  }

  void RecordNorm(int64_t example) const {
    double squares = SumOfSquares(example, nullptr);
    const double scale = Range(leaves[0].type).Scale(squares);
    if (scale != 1) squares = SumOfSquares(example, &scale);
    roots[example] = std::sqrt(squares);
    scales[example] = scale;
  }

  double SumOfSquares(int64_t example, const double* scale) const {
    double squares = 0;
    for (const Leaf& leaf : leaves) {
      ActiveLoops().sum_rows(
          {leaf.type, Term::kSquare, leaf.Row(example), nullptr, scale, 1, leaf.size, 0, 0},
          &squares);
    }
    return squares;
  }

  void Run(Pool pool, int64_t examples, int64_t sum_size) const {
    const int64_t group = GroupSize(examples);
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
void ClippedSum(Pool pool, ffi::AnyBuffer max_norm, ffi::BufferR1<ffi::PRED> where,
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
      sum_size += CeilDiv(leaf.size, 16) * 16;  // keeps the next leaf aligned
    }
    leaves.push_back(leaf);
  }
  WithWide(wide, [&](auto zero) {
    using T = decltype(zero);
    Batch<T>{std::move(leaves), *Data<T>(max_norm), where.typed_data(), Data<T>(*roots),
             Data<T>(*scales)}
        .Run(pool, examples, sum_size);
  });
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
