// The handlers that are one reduction: sums, norms, and the clips that follow from a norm.
#include <algorithm>
#include <cmath>
#include <tuple>
#include <vector>

#include "handler.h"
#include "range.h"
#include "reduction.h"

namespace jaxnorms {
namespace {

Term TermOf(const ffi::Dictionary& attributes) {
  const auto term = static_cast<Term>(Attribute<int64_t>(attributes, "term"));
  Require(Term::kIdentity <= term && term <= Term::kLargest, "unknown term");
  return term;
}

void Store(Pool pool, const Reduction& reduction, const ffi::AnyBuffer& out,
           const double* divisor) {
  const Type type = TypeOf(out);
  RequireArray(out, type, reduction.results());
  reduction.Run(
      pool, divisor, [&](int64_t at, int64_t count, const double* sums, const double* by) {
        ActiveLoops().store(type, sums, divisor ? by : nullptr, count, divisor ? *divisor : 1,
                            Advance(out.untyped_data(), type, at));
      });
}

void Sum(Pool pool, ffi::RemainingArgs args, ffi::Result<ffi::AnyBuffer> out,
         ffi::Dictionary attributes) {
  Store(pool, Reduction(args, TermOf(attributes), ViewOf(attributes)), *out, nullptr);
}

// One result for each operand: its sums, or with `root` the square roots of those.
void LeafSums(Pool pool, ffi::RemainingArgs args, ffi::RemainingRets rets,
              ffi::Dictionary attributes) {
  const Term term = TermOf(attributes);
  const bool root = Attribute<bool>(attributes, "root");
  const View view{false, Attribute<int64_t>(attributes, "leading"), 0, 1, 1};
  std::vector<std::pair<Reduction, void*>> small, large;
  int64_t small_bytes = 0;
  for (size_t i = 0; i < args.size(); ++i) {
    Reduction reduction(args, i, i + 1, term, view);
    RequireArray(Result(rets, i), reduction.wide(), reduction.results());
    const bool shared = reduction.bytes() >= 16 * kBytesPerThread;
    small_bytes += shared ? 0 : reduction.bytes();
    (shared ? large : small).emplace_back(std::move(reduction), Result(rets, i).untyped_data());
  }
  const auto run = [&](Pool pool, const Reduction& reduction, void* out) {
    reduction.Run(pool, root, [&](int64_t at, int64_t count, const double* sums, const double* by) {
      WithWide(reduction.wide(), [&](auto zero) {
        for (int64_t i = 0; i < count; ++i) {
          static_cast<decltype(zero)*>(out)[at + i] = root ? std::sqrt(sums[i]) / by[i] : sums[i];
        }
      });
    });
  };
  for (const auto& [reduction, out] : large) run(pool, reduction, out);
  ParallelFor(pool, small.size(), small_bytes,
              [&](int64_t i) { run(nullptr, small[i].first, small[i].second); });
}

void Mean(Pool pool, ffi::RemainingArgs args, ffi::Result<ffi::AnyBuffer> out,
          ffi::Dictionary attributes) {
  const double divisor = Attribute<double>(attributes, "divisor");
  Store(pool, Reduction(args, Term::kIdentity, ViewOf(attributes)), *out, &divisor);
}

void DotWithDirection(Pool pool, ffi::AnyBuffer scales, ffi::RemainingArgs args,
                      ffi::Result<ffi::AnyBuffer> out, ffi::Dictionary attributes) {
  const View view = ViewOf(attributes);
  Require(view.paired, "a product takes two operands");
  const Reduction reduction(args, Term::kProduct, view);
  const Type type = TypeOf(*out);
  RequireArray(*out, type, reduction.results());
  const double* const all_scales = Checked<double>(scales, reduction.results());
  const auto measure = [&](const Slab& slab, double* sums, double* sizes) {
    const int64_t count = slab.tile.size();
    reduction.Sum(slab, {Term::kProduct, all_scales + slab.first_result}, sums);
    std::fill_n(sizes, count, 1.0);
    if (std::none_of(sums, sums + count, [](double sum) { return std::isnan(sum); })) return;
    // Where the cotangent y is all zeros, x adds nothing, even if it holds NaN.
    reduction.Sum(slab, {Term::kAbs, nullptr, 0, true}, sizes);
    for (int64_t i = 0; i < count; ++i) sums[i] = sizes[i] == 0 ? 0 : sums[i];
  };
  const auto join = [](double& sum, double&, double more, double) { sum += more; };
  const auto write = [&](int64_t at, int64_t count, const double* sums, const double*) {
    ActiveLoops().store(type, sums, nullptr, count, 1, Advance(out->untyped_data(), type, at));
  };
  reduction.RunPairs(pool, measure, join, write);
}

// The results are the sums of x * y, and those of y, which is read again while it is in cache.
void WeightedSums(Pool pool, ffi::RemainingArgs args, ffi::RemainingRets rets,
                  ffi::Dictionary attributes) {
  const View view = ViewOf(attributes);
  Require(view.paired, "a product takes two operands");
  const Reduction reduction(args, Term::kProduct, view);
  float* const out_totals = Checked<float>(Result(rets, 0), reduction.results());
  float* const out_weights = Checked<float>(Result(rets, 1), reduction.results());
  const auto measure = [&](const Slab& slab, double* totals, double* weights) {
    std::fill_n(weights, slab.tile.size(), 1.0);  // Until the second pass, these are the scales.
    reduction.Sum(slab, {Term::kProduct, weights}, totals);
    reduction.Sum(slab, {Term::kIdentity, nullptr, 0, true}, weights);
  };
  const auto join = [](double& total, double& weight, double more, double more_weight) {
    total += more, weight += more_weight;
  };
  reduction.RunPairs(pool, measure, join,
                     [&](int64_t at, int64_t count, const double* totals, const double* weights) {
                       std::copy_n(totals, count, out_totals + at);
                       std::copy_n(weights, count, out_weights + at);
                     });
}

constexpr int64_t kRun = 256;

// Returns the `write` of a reduction that puts roots and scales in the first two results, and calls
// then(first, count, roots, scales) for runs of at most kRun of them.
template <class T, class Then>
auto NormWriter(const Reduction& reduction, const ffi::RemainingRets& rets, Then then) {
  T* const roots = Checked<T>(Result(rets, 0), reduction.results());
  T* const scales = Checked<T>(Result(rets, 1), reduction.results());
  return [=](int64_t at, int64_t count, const double* sums, const double* by) {
    for (int64_t i = 0; i < count; ++i) roots[at + i] = std::sqrt(static_cast<T>(sums[i]));
    std::copy_n(by, count, scales + at);
    for (int64_t i = at; i < at + count; i += kRun) {
      then(i, std::min(kRun, at + count - i), roots + i, scales + i);
    }
  };
}

template <class T>
void WriteFactors(int64_t count, const T* roots, const T* scales, T bound, T* a, T* b) {
  for (int64_t i = 0; i < count; ++i)
    std::tie(a[i], b[i]) = ClipFactors(roots[i], scales[i], bound);
}

void Norm(Pool pool, ffi::RemainingArgs args, ffi::RemainingRets rets, ffi::Dictionary attributes) {
  const Reduction reduction(args, Term::kSquare, ViewOf(attributes));
  WithWide(reduction.wide(), [&](auto zero) {
    reduction.Run(pool, true, NormWriter<decltype(zero)>(reduction, rets, [](auto...) {}));
  });
}

// An operand that is scaled here rather than by XLA.
struct Scaled {
  Type type;
  const void* x;
  int64_t size;
  void* out;
};

// After the norms come the two factors that clip each slice. If there is one slice, the operands
// whose positions are listed in `scaled` follow, clipped.
void Factors(Pool pool, ffi::AnyBuffer max_norm, ffi::RemainingArgs args, ffi::RemainingRets rets,
             ffi::Dictionary attributes) {
  const Reduction reduction(args, Term::kSquare, ViewOf(attributes));
  std::vector<Scaled> scaled;
  for (const int64_t i : Attribute<ffi::Span<const int64_t>>(attributes, "scaled")) {
    Require(reduction.results() == 1, "only whole arrays can be scaled");
    const auto x = Argument(args, i), out = Result(rets, 4 + scaled.size());
    const int64_t size = x.element_count();
    RequireArray(out, TypeOf(x), size);
    scaled.push_back({TypeOf(x), x.untyped_data(), size, out.untyped_data()});
  }
  WithWide(reduction.wide(), [&](auto zero) {
    using T = decltype(zero);
    const T bound = *Checked<T>(max_norm, 1);
    T* const a = Checked<T>(Result(rets, 2), reduction.results());
    T* const b = Checked<T>(Result(rets, 3), reduction.results());
    const auto then = [=](int64_t at, int64_t count, const T* roots, const T* scales) {
      WriteFactors(count, roots, scales, bound, a + at, b + at);
    };
    reduction.Run(pool, true, NormWriter<T>(reduction, rets, then));
    for (const Scaled& s : scaled) ActiveLoops().scale(s.type, s.x, 1, s.size, a, b, s.out);
  });
}

// A piece of a long row spans whole huge pages, so that threads seldom wait for the same fault.
constexpr int64_t kPieceToScale = 1 << 20;

// The last result is the one operand, with each of its rows clipped to `max_norm`. With `unit`,
// each is divided by its norm instead, or by `max_norm` if that is larger.
void ScaleRows(Pool pool, ffi::AnyBuffer max_norm, ffi::RemainingArgs args, ffi::RemainingRets rets,
               ffi::Dictionary attributes) {
  const View view = ViewOf(attributes);
  Require(args.size() == 1 && view.trailing == 0, "only the rows of one array can be scaled");
  const Reduction reduction(args, Term::kSquare, view);
  const auto x = Argument(args, 0), out = Result(rets, 2);
  const Type type = TypeOf(x);
  const int64_t length = Extent(x, view.leading, Rank(x));
  RequireArray(out, type, x.element_count());
  WithWide(type, [&](auto zero) {
    using T = decltype(zero);
    const T bound = *Checked<T>(max_norm, 1);
    const bool unit = Attribute<bool>(attributes, "unit");
    const T eps_scale = Range(type).Scale(bound * bound), eps_root = bound * eps_scale;
    const auto then = [&](int64_t row, int64_t rows, const T* roots, const T* scales) {
      T a[kRun], b[kRun];
      if (unit) {
        for (int64_t i = 0; i < rows; ++i) {
          std::tie(a[i], b[i]) = UnitFactors(roots[i], scales[i], eps_root, eps_scale, bound);
        }
      } else {
        WriteFactors(rows, roots, scales, bound, a, b);
      }
      // Takes `count` of the rows, or a piece of one, from row `row + i` and this column on.
      const auto scale = [&](int64_t i, int64_t count, int64_t column, int64_t columns) {
        const int64_t at = (row + i) * length + column;
        ActiveLoops().scale(type, Advance(x.untyped_data(), type, at), count, columns, a + i, b + i,
                            Advance(out.untyped_data(), type, at));
      };
      if (length <= kTaskSize) return scale(0, rows, 0, length);
      const int64_t pieces = CeilDiv(length, kPieceToScale);
      ParallelFor(pool, rows * pieces, rows * length * SizeOf(type), [&](int64_t task) {
        const int64_t column = task % pieces * kPieceToScale;
        scale(task / pieces, 1, column, std::min(kPieceToScale, length - column));
      });
    };
    reduction.Run(pool, true, NormWriter<T>(reduction, rets, then));
  });
}

}  // namespace

JAXNORMS_HANDLER(jaxnorms_sum, Sum, .RemainingArgs().Ret<ffi::AnyBuffer>().Attrs());
JAXNORMS_HANDLER(jaxnorms_leaf_sums, LeafSums, .RemainingArgs().RemainingRets().Attrs());
JAXNORMS_HANDLER(jaxnorms_mean, Mean, .RemainingArgs().Ret<ffi::AnyBuffer>().Attrs());
JAXNORMS_HANDLER(jaxnorms_dot_with_direction, DotWithDirection,
                 .Arg<ffi::AnyBuffer>().RemainingArgs().Ret<ffi::AnyBuffer>().Attrs());
JAXNORMS_HANDLER(jaxnorms_weighted_sums, WeightedSums, .RemainingArgs().RemainingRets().Attrs());
JAXNORMS_HANDLER(jaxnorms_norm, Norm, .RemainingArgs().RemainingRets().Attrs());
JAXNORMS_HANDLER(jaxnorms_clip_factors, Factors,
                 .Arg<ffi::AnyBuffer>().RemainingArgs().RemainingRets().Attrs());
JAXNORMS_HANDLER(jaxnorms_scale_rows, ScaleRows,
                 .Arg<ffi::AnyBuffer>().RemainingArgs().RemainingRets().Attrs());

}  // namespace jaxnorms
