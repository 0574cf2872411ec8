// Fills the table of loops for one instruction set. The build names it with JAXNORMS_LOOPS.
#include "loops.h"

#include "distance_loops.h"
#include "sum_loops.h"

namespace jaxnorms {
namespace {

template <class F>
auto WithType(Type type, F f) {
  if (type == Type::kF16) return f(F16{});
  if (type == Type::kBF16) return f(BF16{});
  if (type == Type::kF32) return f(float{});
  return f(double{});
}

template <class F>
void WithTerms(const Block& block, F f) {
  WithType(block.type, [&](auto element) {
    using T = decltype(element);
    if (block.term == Term::kIdentity) f(Terms<T, Term::kIdentity, false, false>(block));
    else if (block.term == Term::kAbs) f(Terms<T, Term::kAbs, false, false>(block));
    else if (block.y && block.scale) f(Terms<T, Term::kSquare, true, true>(block));
    else if (block.y) f(Terms<T, Term::kSquare, true, false>(block));
    else if (block.scale) f(Terms<T, Term::kSquare, false, true>(block));
    else f(Terms<T, Term::kSquare, false, false>(block));
  });
}

void AnySumRows(const Block& block, double* sums) {
  WithTerms(block, [&](auto terms) { SumRows(terms, block, sums); });
}

void AnySumColumns(const Block& block, double* sums) {
  WithTerms(block, [&](auto terms) { SumColumns(terms, block, sums); });
}

void AnyAddExamples(Type type, const Examples& examples, int64_t size, void* sum) {
  WithType(type, [&](auto element) {
    using T = decltype(element);
    AddExamples<T>(examples, size, static_cast<Wide<T>*>(sum));
  });
}

void AnySumPicked(Type type, const void* x, int64_t columns, const int64_t* picks, int64_t count,
                  void* out) {
  WithType(type, [&](auto element) {
    using T = decltype(element);
    SumPicked(static_cast<const T*>(x), columns, picks, count, static_cast<Wide<T>*>(out));
  });
}

void AnyScale(Type type, const void* x, int64_t size, double a, double b, void* out) {
  WithType(type, [&](auto element) {
    using T = decltype(element);
    const auto step = [=, a = Wide<T>(a), b = Wide<T>(b)](auto width, int64_t i) {
      Store(width.Load(static_cast<const T*>(x) + i) * a * b, static_cast<T*>(out) + i);
    };
    int64_t i = 0;
    for (; i + kLanes<T> <= size; i += kLanes<T>) step(Many{}, i);
    for (; i < size; ++i) step(One{}, i);
  });
}

void AnyStore(Type type, const double* values, int64_t size, double divisor, void* out) {
  WithType(type, [&](auto element) {
    using T = decltype(element);
    // Rounding comes first, so that a mean overflows where its sum does, as it would in XLA.
    for (int64_t i = 0; i < size; ++i) {
      const double sum = values[i], rounded = static_cast<Wide<T>>(sum);
      Store(divisor == 1 ? sum : rounded / divisor, static_cast<T*>(out) + i);
    }
  });
}

template <class T>
constexpr DistanceLoops<T> kDistanceLoops = {kPanelWidth<T>, Distances<T>, Nearest<T>, Pull<T>};

}  // namespace

const Loops JAXNORMS_LOOPS = {
    AnySumRows, AnySumColumns, AnyAddExamples,        AnySumPicked,
    AnyScale,   AnyStore,      kDistanceLoops<float>, kDistanceLoops<double>};

}  // namespace jaxnorms
