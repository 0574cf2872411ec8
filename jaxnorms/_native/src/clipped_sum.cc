// Clips each example by its norm over all leaves and sums the examples, reading each from memory
// once: it takes the norms of a few examples, and adds them while they are still in cache.
#include <algorithm>
#include <cmath>
#include <tuple>
#include <vector>

#include "handler.h"
#include "parallel.h"
#include "range.h"

namespace jaxnorms {
namespace {

constexpr int64_t kSpan = 4096;            // values of one example
constexpr int64_t kSharedBytes = 4 << 20;  // what all threads together keep in cache
constexpr int64_t kOwnBytes = 128 << 10;   // and what one does
constexpr int64_t kMostAtOnce = 64;        // examples

struct Leaf {
  Type type;
  const void* data;
  int64_t size;    // of one example
  int64_t stride;  // from one member of a vmap to the next, which is 0 if they share the leaf
  int64_t offset;  // in a group's sum
  void* sum;       // null if the leaf only counts towards the norm
};

// The same stretch of every example of a leaf.
struct Piece {
  const Leaf* leaf;
  int64_t first, size;

  const void* Of(int64_t member, int64_t example) const {
    return Advance(leaf->data, leaf->type, member * leaf->stride + example * leaf->size + first);
  }
};

// The examples of one member.
template <class T>
struct Batch {
  const std::vector<Piece>& pieces;
  int64_t member, example_bytes;
  T max_norm;
  const bool* where;
  T *roots, *scales;

  // Sums the examples [begin, end) into `sum`, or straight into the results if that is null. The
  // threads of a pool share out the pieces, and `squares` then has room for a sum of each.
  void SumGroup(Pool pool, int64_t begin, int64_t end, T* sum, double* squares) const {
    const int64_t count = pieces.size(), cached = pool ? kSharedBytes : kOwnBytes;
    const int64_t at_once =
        std::clamp<int64_t>(cached / (example_bytes + 1), kStreams, kMostAtOnce);
    for (int64_t first = begin; first < end || first == begin; first += at_once) {
      const int64_t rows = std::min(at_once, end - first), bytes = rows * example_bytes;
      double totals[kMostAtOnce] = {};
      if (squares) {
        ParallelFor(pool, count, bytes, [&](int64_t p) {
          std::fill_n(squares + p * rows, rows, 0.0);
          AddSquares(pieces[p], first, rows, nullptr, squares + p * rows);
        });
        for (int64_t p = 0; p < count; ++p) {
          for (int64_t i = 0; i < rows; ++i) totals[i] += squares[p * rows + i];
        }
      } else {
        for (const Piece& piece : pieces) AddSquares(piece, first, rows, nullptr, totals);
      }

      Example picked[kMostAtOnce];
      int64_t numbers[kMostAtOnce], counted = 0;
      for (int64_t i = first; i < first + rows; ++i) {
        RecordNorm(i, totals[i - first]);
        if (!where[i] || !std::isfinite(roots[i])) continue;
        std::tie(picked[counted].a, picked[counted].b) = ClipFactors(roots[i], scales[i], max_norm);
        numbers[counted++] = i;
      }
      ParallelFor(pool, count, bytes, [&](int64_t p) {
        const Piece& piece = pieces[p];
        if (!piece.leaf->sum) return;
        T* to = (sum ? sum + piece.leaf->offset : ResultOf(*piece.leaf)) + piece.first;
        if (first == begin) std::fill_n(to, piece.size, T{0});
        Example examples[kMostAtOnce];
        for (int k = 0; k < counted; ++k)
          examples[k] = {piece.Of(member, numbers[k]), picked[k].a, picked[k].b};
        ActiveLoops().add_examples(piece.leaf->type, examples, counted, piece.size, to);
      });
    }
  }

  T* ResultOf(const Leaf& leaf) const { return static_cast<T*>(leaf.sum) + member * leaf.size; }

  void AddSquares(const Piece& piece, int64_t first, int64_t rows, const double* scale,
                  double* sums) const {
    const Leaf& leaf = *piece.leaf;
    ActiveLoops().sum_rows({leaf.type, Term::kSquare, piece.Of(member, first), nullptr, scale, rows,
                            piece.size, leaf.size, 0},
                           sums);
  }

  void RecordNorm(int64_t example, double squares) const {
    const double scale = Range(sizeof(T) == 8 ? Type::kF64 : Type::kF32).Scale(squares);
    if (scale != 1) {
      squares = 0;
      for (const Piece& piece : pieces) AddSquares(piece, example, 1, &scale, &squares);
    }
    roots[example] = std::sqrt(squares);
    scales[example] = scale;
  }

  // The first group's sum goes in the results, and the others' in the rows of `sums`.
  void Run(Pool pool, int64_t examples, int64_t groups, T* sums, int64_t sum_size) const {
    if (groups == 1 && !pool) return SumGroup(nullptr, 0, examples, nullptr, nullptr);
    if (groups == 1) {
      const auto squares = Scratch<double>(pieces.size() * std::min(examples, kMostAtOnce));
      return SumGroup(pool, 0, examples, nullptr, squares.get());
    }
    ParallelFor(pool, groups, examples * example_bytes, [&](int64_t g) {
      SumGroup(nullptr, examples * g / groups, examples * (g + 1) / groups,
               g ? sums + (g - 1) * sum_size : nullptr, nullptr);
    });
    ParallelFor(pool, pieces.size(), groups * sum_size * sizeof(T), [&](int64_t p) {
      const auto [leaf, first, size] = pieces[p];
      if (!leaf->sum) return;
      T* out = ResultOf(*leaf) + first;
      double total[kSpan];
      std::copy_n(out, size, total);
      ActiveLoops().sum_columns({Widened(leaf->type), Term::kIdentity, sums + leaf->offset + first,
                                 nullptr, nullptr, groups - 1, size, sum_size, 0},
                                total);
      std::copy_n(total, size, out);
    });
  }
};

// Every buffer leads with an axis for the members of a vmap, of size 1 in an operand that they
// share. The first of the operands are summed, one into each of `sums`. The examples are cut into
// one more group than `scratch` has rows for a member.
void ClippedSum(Pool pool, ffi::AnyBuffer max_norm, ffi::BufferR2<ffi::PRED> where,
                ffi::RemainingArgs args, ffi::Result<ffi::AnyBuffer> roots,
                ffi::Result<ffi::AnyBuffer> scales, ffi::Result<ffi::AnyBuffer> scratch,
                ffi::RemainingRets sums) {
  const int64_t members = where.dimensions()[0], examples = where.dimensions()[1];
  const Type wide = Widened(TypeOf(Argument(args, 0)));
  RequireArray(max_norm, wide, members);
  RequireArray(*roots, wide, members * examples);
  RequireArray(*scales, wide, members * examples);
  Require(sums.size() <= args.size(), "there are more sums than operands");

  std::vector<Leaf> leaves;
  int64_t sum_size = 0;
  for (size_t i = 0; i < args.size(); ++i) {
    const auto x = Argument(args, i);
    const bool shared = Extent(x, 0, 1) == 1;
    Require(shared || Extent(x, 0, 1) == members, "the operands' batches differ");
    Require(Extent(x, 1, 2) == examples, "the operands' example axes differ");
    Require(Widened(TypeOf(x)) == wide, "float64 cannot be mixed with other dtypes");
    const int64_t size = Extent(x, 2, Rank(x));
    Leaf leaf{TypeOf(x), x.untyped_data(), size, shared ? 0 : examples * size, sum_size, nullptr};
    if (i < sums.size()) {
      const auto sum = Result(sums, i);
      RequireArray(sum, wide, members * size);
      leaf.sum = sum.untyped_data();
      sum_size += size;
    }
    leaves.push_back(leaf);
  }
  const int64_t groups = Extent(*scratch, 1, 2) + 1, scratch_size = (groups - 1) * sum_size;
  RequireArray(*scratch, wide, members * scratch_size);

  std::vector<Piece> pieces;
  int64_t example_bytes = 0;
  for (const Leaf& leaf : leaves) {
    example_bytes += leaf.size * SizeOf(leaf.type);
    for (int64_t i = 0; i < leaf.size; i += kSpan) {
      pieces.push_back({&leaf, i, std::min(kSpan, leaf.size - i)});
    }
  }
  // The threads share out small members, and work together on large ones.
  const int64_t member_bytes = examples * example_bytes;
  const bool apart = members > 1 && member_bytes < kSharedBytes;
  WithWide(wide, [&](auto zero) {
    using T = decltype(zero);
    ParallelFor(apart ? pool : nullptr, members, members * member_bytes, [&](int64_t m) {
      const int64_t first = m * examples;
      const Batch<T> batch{pieces,
                           m,
                           example_bytes,
                           Data<T>(max_norm)[m],
                           where.typed_data() + first,
                           Data<T>(*roots) + first,
                           Data<T>(*scales) + first};
      batch.Run(apart ? nullptr : pool, examples, groups, Data<T>(*scratch) + m * scratch_size,
                sum_size);
    });
  });
}

}  // namespace

JAXNORMS_HANDLER(jaxnorms_clipped_sum, ClippedSum,
                 .Arg<ffi::AnyBuffer>()
                     .Arg<ffi::BufferR2<ffi::PRED>>()
                     .RemainingArgs()
                     .Ret<ffi::AnyBuffer>()
                     .Ret<ffi::AnyBuffer>()
                     .Ret<ffi::AnyBuffer>()
                     .RemainingRets());

}  // namespace jaxnorms
