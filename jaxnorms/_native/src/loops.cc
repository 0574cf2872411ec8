// Fills the table of loops for one instruction set. The build names it with JAXNORMS_LOOPS.
#include "loops.h"

#include "channel_loops.h"
#include "distance_loops.h"
#include "layer_loops.h"
#include "short_row_loops.h"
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
    if constexpr (sizeof(T) < 8) {
      if (block.term == Term::kPower) return f(Terms<T, Term::kPower, false, true>(block));
      if (block.term == Term::kWholePower)
        return f(Terms<T, Term::kWholePower, false, false>(block));
    }
    if (block.term == Term::kIdentity && block.scale)
      f(Terms<T, Term::kIdentity, false, true>(block));
    else if (block.term == Term::kIdentity) f(Terms<T, Term::kIdentity, false, false>(block));
    else if (block.term == Term::kProduct) f(Terms<T, Term::kProduct, false, true>(block));
    else if (block.term == Term::kAbs && block.y) f(Terms<T, Term::kAbs, true, false>(block));
    else if (block.term == Term::kAbs) f(Terms<T, Term::kAbs, false, false>(block));
    else if (block.term == Term::kLargest) f(Terms<T, Term::kLargest, false, false>(block));
    else if (block.y && block.scale) f(Terms<T, Term::kSquare, true, true>(block));
    else if (block.y) f(Terms<T, Term::kSquare, true, false>(block));
    else if (block.scale) f(Terms<T, Term::kSquare, false, true>(block));
    else f(Terms<T, Term::kSquare, false, false>(block));
  });
}

void AnySumRows(const Block& block, double* sums) {
  WithTerms(block, [&](auto terms) {
    if (block.columns < kLanes<typename decltype(terms)::Scalar>) SumShortRows(terms, block, sums);
    else SumRows(terms, block, sums);
  });
}

void AnySumColumns(const Block& block, double* sums) {
  WithTerms(block, [&](auto terms) {
    if (block.columns < kLanes<typename decltype(terms)::Scalar>) SumFewColumns(terms, block, sums);
    else SumColumns(terms, block, sums);
  });
}

void AnyAddExamples(Type type, const Example* examples, int64_t count, int64_t size, void* sum) {
  WithType(type, [&](auto element) {
    using T = decltype(element);
    const auto total = static_cast<Wide<T>*>(sum);
    int64_t k = 0;
    for (; k + kStreams <= count; k += kStreams) {
      AddExamples<kStreams, T>(examples + k, size, total);
    }
    for (; k < count; ++k) AddExamples<1, T>(examples + k, size, total);
  });
}

void AnySumPicked(Type type, const void* x, int64_t columns, const int64_t* picks,
                  const void* weights, int64_t count, void* out) {
  WithType(type, [&](auto element) {
    using T = decltype(element);
    for (int64_t i = 0; i < columns; i += kPickedColumns) {
      SumPicked(static_cast<const T*>(x) + i, columns, Min(kPickedColumns, columns - i), picks,
                static_cast<const Wide<T>*>(weights), count, static_cast<Wide<T>*>(out) + i);
    }
  });
}

// A row's last vector runs on into the rows after it, which then write those values again. Rows
// that stay as they are take no branch, since short ones would often mispredict it.
template <class T>
JAXNORMS_HOT void ScaleRows(const T* x, int64_t rows, int64_t columns, const Wide<T>* as,
                            const Wide<T>* bs, T* out) {
  for (int64_t row = 0; row < rows; ++row) {
    const Wide<T> a = as[row], b = bs[row];
    const Wide<T> keep = (a == 1) & (b == 1);
    const auto step = [=](auto width, int64_t i) {
      const auto value = width.Load(x + i);
      Store(decltype(value){} < keep ? value : value * a * b, out + i);
    };
    const int64_t end = (row + 1) * columns, stop = Min(end, rows * columns - kLanes<T> + 1);
    int64_t i = row * columns;
    for (; i < stop; i += kLanes<T>) step(Many{}, i);
    for (; i < end; ++i) step(One{}, i);
  }
}

void AnyScale(Type type, const void* x, int64_t rows, int64_t columns, const void* a, const void* b,
              void* out) {
  WithType(type, [&](auto element) {
    using T = decltype(element);
    ScaleRows(static_cast<const T*>(x), rows, columns, static_cast<const Wide<T>*>(a),
              static_cast<const Wide<T>*>(b), static_cast<T*>(out));
  });
}

void AnyStore(Type type, const double* values, const double* scales, int64_t size, double divisor,
              void* out) {
  WithType(type, [&](auto element) {
    using T = decltype(element);
    for (int64_t i = 0; i < size; ++i) {
      const double value = scales ? values[i] / (divisor * scales[i]) : values[i];
      Store(static_cast<Wide<T>>(value), static_cast<T*>(out) + i);
    }
  });
}

template <class T>
JAXNORMS_HOT void NarrowAll(const float* values, int64_t size, T* out) {
  EachOf<T>(size, [&](auto width, int64_t i) { Store(width.Load(values + i), out + i); });
}

void AnyNarrow(Type type, const float* values, int64_t size, void* out) {
  if (type == Type::kF16) NarrowAll(values, size, static_cast<F16*>(out));
  else NarrowAll(values, size, static_cast<BF16*>(out));
}

void AnyForward(Type type, const Forward& rows) {
  WithType(type, [&](auto element) {
    using T = decltype(element);
    const bool centred = rows.bias || rows.moments.mean;
    if (rows.columns < kShortRow<T> && rows.steps == Steps::kBoth) {
      centred ? ForwardShortRows<T, true>(rows) : ForwardShortRows<T, false>(rows);
    } else {
      centred ? ForwardRows<T, true>(rows) : ForwardRows<T, false>(rows);
    }
  });
}

void AnyBackward(Type type, const Backward& rows) {
  WithType(type, [&](auto element) {
    using T = decltype(element);
    const bool centred = rows.moments.mean;
    if (rows.weights && rows.columns < kShortRow<T> && rows.steps == Steps::kBoth) {
      return centred ? BackwardShortRows<T, true>(rows) : BackwardShortRows<T, false>(rows);
    }
    if (centred) BackwardRows<T, true, true>(rows);
    else if (rows.weights) BackwardRows<T, false, true>(rows);
    else BackwardRows<T, false, false>(rows);
  });
}

void AnyChannels(Type type, Sweep sweep, const Patch& patch) {
  WithType(type, [&](auto element) {
    using T = decltype(element);
    if constexpr (sizeof(T) < 8) {
      if (sweep == Sweep::kMeasure) OverChannels<T, Sweep::kMeasure>(patch);
      else if (sweep == Sweep::kNormalize) OverChannels<T, Sweep::kNormalize>(patch);
      else if (sweep == Sweep::kSumGradient) OverChannels<T, Sweep::kSumGradient>(patch);
      else OverChannels<T, Sweep::kWriteGradient>(patch);
    }
  });
}

template <class T>
JAXNORMS_HOT void Widen(const T* x, int64_t size, float* out) {
  EachOf<T>(size, [&](auto width, int64_t i) { Write(out + i, width.Load(x + i)); });
}

template <class To>
void AnyWiden(Type type, const void* from, int64_t size, To* out) {
  const auto widen = [&](auto element) {
    using T = decltype(element);
    const T* const x = static_cast<const T*>(from);
    if constexpr (sizeof(T) == 2 && sizeof(To) == 4) return Widen(x, size, out);
    for (int64_t i = 0; i < size; ++i) out[i] = One::Load(x + i);
  };
  if (type == Type::kS8) widen(int8_t{});
  else if (type == Type::kU8) widen(uint8_t{});
  else WithType(type, widen);
}

template <class T>
constexpr DistanceLoops<T> kDistanceLoops = {kPanelWidth<T>, Distances<T>, Below<T>, Least<T>,
                                             Unlike<T>,      Pairs<T>,     Boxes<T>, Pull<T>,
                                             Roots<T>,       AnyWiden<T>};

}  // namespace

const Loops JAXNORMS_LOOPS = {AnySumRows,
                              AnySumColumns,
                              AnyAddExamples,
                              AnySumPicked,
                              AnyScale,
                              AnyStore,
                              AnyNarrow,
                              AnyForward,
                              AnyBackward,
                              AnyChannels,
                              RepeatEach,
                              kDistanceLoops<float>,
                              kDistanceLoops<double>};

}  // namespace jaxnorms
