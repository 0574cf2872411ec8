// The handlers that are one reduction: sums, norms, and the clips that follow from a norm.
#include <algorithm>
#include <cmath>
#include <tuple>

#include "handler.h"
#include "range.h"
#include "reduction.h"

namespace jaxnorms {
namespace {

View ViewOf(const ffi::Dictionary& attributes) {
  return {Attribute<bool>(attributes, "subtract"), Attribute<int64_t>(attributes, "leading"),
          Attribute<int64_t>(attributes, "trailing"), Attribute<int64_t>(attributes, "repeats"),
          Attribute<int64_t>(attributes, "period")};
}

void Sum(ffi::ThreadPool pool, ffi::RemainingArgs args, ffi::Result<ffi::AnyBuffer> out,
         ffi::Dictionary attributes) {
  const auto term = static_cast<Term>(Attribute<int64_t>(attributes, "term"));
  const Reduction reduction(args, term, ViewOf(attributes));
  const double divisor = Attribute<double>(attributes, "divisor");
  const Type type = TypeOf(*out);
  RequireArray(*out, type, reduction.results());
  reduction.Run(pool, false, [&](int64_t at, int64_t count, const double* sums, const double*) {
    ActiveLoops().store(type, sums, count, divisor, Advance(out->untyped_data(), type, at));
  });
}

template <class T>
T* Checked(const ffi::AnyBuffer& buffer, int64_t size) {
  RequireArray(buffer, sizeof(T) == 8 ? Type::kF64 : Type::kF32, size);
  return Data<T>(buffer);
}

// Writes roots and scales to the first two results, and calls then(i, root, scale) for each.
template <class T, class Then>
void WriteNorms(ffi::ThreadPool& pool, const Reduction& reduction, const ffi::RemainingRets& rets,
                const Then& then) {
  T* const roots = Checked<T>(Result(rets, 0), reduction.results());
  T* const scales = Checked<T>(Result(rets, 1), reduction.results());
  reduction.Run(pool, true, [&](int64_t at, int64_t count, const double* sums, const double* by) {
    for (int64_t i = 0; i < count; ++i) roots[at + i] = std::sqrt(static_cast<T>(sums[i]));
    std::copy_n(by, count, scales + at);
    for (int64_t i = at; i < at + count; ++i) then(i, roots[i], scales[i]);
  });
}

void Norm(ffi::ThreadPool pool, ffi::RemainingArgs args, ffi::RemainingRets rets,
          ffi::Dictionary attributes) {
  const Reduction reduction(args, Term::kSquare, ViewOf(attributes));
  WithWide(reduction.wide(),
           [&](auto zero) { WriteNorms<decltype(zero)>(pool, reduction, rets, [](auto...) {}); });
}

// The last two results are the factors that clip each slice.
void Factors(ffi::ThreadPool pool, ffi::AnyBuffer max_norm, ffi::RemainingArgs args,
             ffi::RemainingRets rets, ffi::Dictionary attributes) {
  const Reduction reduction(args, Term::kSquare, ViewOf(attributes));
  WithWide(reduction.wide(), [&](auto zero) {
    using T = decltype(zero);
    const T bound = *Checked<T>(max_norm, 1);
    T* const a = Checked<T>(Result(rets, 2), reduction.results());
    T* const b = Checked<T>(Result(rets, 3), reduction.results());
    WriteNorms<T>(pool, reduction, rets, [&](int64_t i, T root, T scale) {
      std::tie(a[i], b[i]) = ClipFactors(root, scale, bound);
    });
  });
}

// The last result is the one operand, with each of its rows clipped.
void ClipRows(ffi::ThreadPool pool, ffi::AnyBuffer max_norm, ffi::RemainingArgs args,
              ffi::RemainingRets rets, ffi::Dictionary attributes) {
  const View view = ViewOf(attributes);
  Require(args.size() == 1 && view.trailing == 0, "only the rows of one array can be clipped");
  const Reduction reduction(args, Term::kSquare, view);
  const auto operand = Argument(args, 0);
  const int64_t length = Extent(operand, view.leading, Rank(operand));
  WithWide(reduction.wide(), [&](auto zero) {
    using T = decltype(zero);
    const T bound = *Checked<T>(max_norm, 1);
    const T* const x = Checked<T>(operand, reduction.results() * length);
    T* const out = Checked<T>(Result(rets, 2), reduction.results() * length);
    WriteNorms<T>(pool, reduction, rets, [=](int64_t row, T root, T scale) {
      const auto [a, b] = ClipFactors(root, scale, bound);
      const T* __restrict from = x + row * length;
      T* __restrict to = out + row * length;
      if (a == 1 && b == 1) std::copy_n(from, length, to);
      else
        for (int64_t i = 0; i < length; ++i) to[i] = from[i] * a * b;
    });
  });
}

}  // namespace

JAXNORMS_HANDLER(jaxnorms_sum, Sum, .RemainingArgs().Ret<ffi::AnyBuffer>().Attrs());
JAXNORMS_HANDLER(jaxnorms_norm, Norm, .RemainingArgs().RemainingRets().Attrs());
JAXNORMS_HANDLER(jaxnorms_clip_factors, Factors,
                 .Arg<ffi::AnyBuffer>().RemainingArgs().RemainingRets().Attrs());
JAXNORMS_HANDLER(jaxnorms_clip_rows, ClipRows,
                 .Arg<ffi::AnyBuffer>().RemainingArgs().RemainingRets().Attrs());

}  // namespace jaxnorms
