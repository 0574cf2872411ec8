// The handlers that are one reduction: sums, norms, and the clips that follow from a norm.
#include <algorithm>
#include <cmath>
#include <cstring>
#include <tuple>
#include <vector>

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

void Sum(Pool pool, ffi::RemainingArgs args, ffi::Result<ffi::AnyBuffer> out,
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

// Returns the `write` of a reduction that puts roots and scales in the first two results, and calls
// then(i, root, scale) for each.
template <class T, class Then>
auto NormWriter(const Reduction& reduction, const ffi::RemainingRets& rets, Then then) {
  T* const roots = Checked<T>(Result(rets, 0), reduction.results());
  T* const scales = Checked<T>(Result(rets, 1), reduction.results());
  return [=](int64_t at, int64_t count, const double* sums, const double* by) {
    for (int64_t i = 0; i < count; ++i) roots[at + i] = std::sqrt(static_cast<T>(sums[i]));
    std::copy_n(by, count, scales + at);
    for (int64_t i = at; i < at + count; ++i) then(i, roots[i], scales[i]);
  };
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

  void Write(double a, double b) const {
    if (a != 1 || b != 1) ActiveLoops().scale(type, x, size, a, b, out);
    else if (size > 0) std::memcpy(out, x, size * SizeOf(type));
  }
};

// After the norms come the two factors that clip each slice. If there is one slice, the operands
// whose positions are listed in `scaled` follow, clipped.
Job Factors(ffi::AnyBuffer max_norm, ffi::RemainingArgs args, ffi::RemainingRets rets,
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
  return WithWide(reduction.wide(), [&](auto zero) {
    using T = decltype(zero);
    const T bound = *Checked<T>(max_norm, 1);
    T* const a = Checked<T>(Result(rets, 2), reduction.results());
    T* const b = Checked<T>(Result(rets, 3), reduction.results());
    const auto write = NormWriter<T>(reduction, rets, [=](int64_t i, T root, T scale) {
      std::tie(a[i], b[i]) = ClipFactors(root, scale, bound);
    });
    auto run = [=](Pool pool) {
      reduction.Run(pool, true, write);
      for (const Scaled& array : scaled) array.Write(*a, *b);
    };
    return Job{Attribute<bool>(attributes, "background"), run};
  });
}

// The last result is the one operand, with each of its rows clipped.
void ClipRows(Pool pool, ffi::AnyBuffer max_norm, ffi::RemainingArgs args, ffi::RemainingRets rets,
              ffi::Dictionary attributes) {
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
    const auto write = NormWriter<T>(reduction, rets, [=](int64_t row, T root, T scale) {
      const auto [a, b] = ClipFactors(root, scale, bound);
      const T* __restrict from = x + row * length;
      T* __restrict to = out + row * length;
      if (a == 1 && b == 1) std::copy_n(from, length, to);
      else
        for (int64_t i = 0; i < length; ++i) to[i] = from[i] * a * b;
    });
    reduction.Run(pool, true, write);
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
