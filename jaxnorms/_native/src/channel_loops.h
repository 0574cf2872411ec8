// Loops over a patch of channels, for normalisation whose slices are not rows that stay in cache.
#pragma once

#include "layer_loops.h"
#include "loops.h"
#include "simd.h"

namespace jaxnorms {
namespace {

// What a sweep does with the element or vector at `i`, for channels whose numbers are part(k).
// Those are vectors where each lane is a channel, and otherwise scalars. No step has a branch, so a
// channel that needs a scale cannot change how its neighbours are rounded.
template <class T, Sweep kSweep, class PartOf>
JAXNORMS_INLINE auto StepOf(const Patch& patch, const PartOf& part) {
  const T* const x = static_cast<const T*>(patch.x);
  const T* const dout = static_cast<const T*>(patch.dout);
  T* const out = static_cast<T*>(patch.out);

  if constexpr (kSweep == Sweep::kMeasure) {
    // A double holds the square of any float, and has the digits to lose to a pivot that is far
    // out.
    return [x, pivot = ToDoubles(part(kPivot))](auto width, int64_t i) {
      const auto offset = ToDoubles(width.Load(x + i)) - pivot;
      return Pair<decltype(offset * offset)>{offset, offset * offset};
    };
  } else {
    const auto scale = part(kScale), inverse = part(kInverse), one = decltype(scale){} + 1;
    const auto down = scale < one ? scale : one, up = scale > one ? scale : one;
    const auto deviation = [=, pivot = part(kPivot) * down, mean = part(kMean)](auto value) {
      return (value * down - pivot) * up - mean;
    };
    if constexpr (kSweep == Sweep::kNormalize) {
      return [=, weight = part(kWeight), bias = part(kBias)](auto width, int64_t i) {
        Store(deviation(width.Load(x + i)) * inverse * weight + bias, out + i);
      };
    } else if constexpr (kSweep == Sweep::kSumGradient) {
      return [=](auto width, int64_t i) {
        const auto g = width.Load(dout + i);
        return Pair<decltype(+g)>{UnlessZero(g, deviation(width.Load(x + i)) * inverse) * g, g};
      };
    } else {
      constexpr float root = kRootStep<float>;
      const auto half = scale < one ? one / root : scale > one ? one * root : one;
      const auto along = part(kAlong), common = part(kCommon), slope = part(kSlope),
                 shift = part(kShift);
      // This is zero for a channel that gets no gradient through its statistics.
      const auto shared = Abs(along) + Abs(common) + Abs(slope) + Abs(shift);
      return [=, factor = inverse * half, weight = part(kWeight)](auto width, int64_t i) {
        const auto offset = deviation(width.Load(x + i)), g = width.Load(dout + i);
        const auto across = g * weight - offset * inverse * along - common;
        const auto dx = across * factor * half + (offset * slope + shift);
        Store(UnlessZero(Abs(g) + shared, dx), out + i);
      };
    }
  }
}

JAXNORMS_INLINE double AddedTo(const double* total, double sum) { return *total + sum; }
JAXNORMS_INLINE Doubles AddedTo(const double* totals, Doubles sums) {
  return Doubles{Many::Load(totals), Many::Load(totals + kLanes<double>)} + sums;
}

template <class T>
JAXNORMS_INLINE void AddTo(Pair<T>& sums, const Pair<T>& terms) {
  sums = {sums.first + terms.first, sums.second + terms.second};
}

// The address may lie beyond the array, so it is not formed as a pointer into that.
JAXNORMS_INLINE void Prefetch(const void* array, int64_t bytes) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(array) + bytes));
}

// Each lane is a channel. A vector's numbers are loaded once for several rows, and a processor does
// not foresee such steps, so the next rows are prefetched.
template <class T, Sweep kSweep>
JAXNORMS_HOT void AcrossChannels(const Patch patch) {
  constexpr int64_t kRows = Sums(kSweep) ? 8 : 4;
  for (int64_t first = 0; first < patch.rows; first += kRows) {
    const int64_t end = Min(patch.rows, first + kRows);
    // Takes the rows of one channel or a vector of them, and gives their new totals if it sums.
    const auto down = [&](auto width, int64_t channel) __attribute__((always_inline)) {
      const auto step =
          StepOf<T, kSweep>(patch, [&](int k) { return width.Load(patch.parts[k] + channel); });
      const auto at = [&](int64_t row) {
        const int64_t i = row * patch.row_stride + channel;
        const int64_t ahead = (i + kRows * patch.row_stride) * sizeof(T);
        Prefetch(patch.x, ahead);
        if (kSweep >= Sweep::kSumGradient) Prefetch(patch.dout, ahead);
        if (!Sums(kSweep)) Prefetch(patch.out, ahead);
        return step(width, i);
      };
      if constexpr (Sums(kSweep)) {
        auto sums = at(first);
        for (int64_t row = first + 1; row < end; ++row) AddTo(sums, at(row));
        const auto total = AddedTo(patch.sums[0] + channel, ToDoubles(sums.first));
        return Pair<decltype(total + total)>{
            total, AddedTo(patch.sums[1] + channel, ToDoubles(sums.second))};
      } else {
        for (int64_t row = first; row < end; ++row) at(row);
        return Pair<double>{};
      }
    };
    const auto save = [&](int64_t channel, const auto& totals) __attribute__((always_inline)) {
      if constexpr (Sums(kSweep)) {
        Write(patch.sums[0] + channel, totals.first), Write(patch.sums[1] + channel, totals.second);
      }
    };
    const int64_t last = patch.channels - kLanes<T>;
    if (last < 0) {
      for (int64_t i = 0; i < patch.channels; ++i) save(i, down(One{}, i));
      continue;
    }
    // The last vector may overlap the one before. It reads its totals before that one adds to them,
    // so both write the same.
    const auto last_totals = down(Many{}, last);
    for (int64_t i = 0; i < last; i += kLanes<T>) save(i, down(Many{}, i));
    save(last, last_totals);
  }
}

// Each channel has a run of elements in every row, and the vectors go along those.
template <class T, Sweep kSweep>
JAXNORMS_HOT void AlongChannels(const Patch patch) {
  for (int64_t row = 0; row < patch.rows; ++row) {
    for (int64_t channel = 0; channel < patch.channels; ++channel) {
      const auto step = StepOf<T, kSweep>(patch, [&](int k) { return patch.parts[k][channel]; });
      const int64_t start = row * patch.row_stride + channel * patch.channel_stride;
      const auto at = [&](auto width, int64_t i) { return step(width, start + i); };
      Pair<double> sums{};
      if constexpr (kSweep == Sweep::kMeasure) {
        Pair<Doubles> lanes{};
        EachOf<T>(patch.run, [&](auto width, int64_t i) {
          if constexpr (std::is_same_v<decltype(width), One>) AddTo(sums, at(width, i));
          else AddTo(lanes, at(width, i));
        });
        AddTo(sums, {lanes.first.Total(), lanes.second.Total()});
      } else if constexpr (kSweep == Sweep::kSumGradient) {
        sums = SumPairs<float>(patch.run, at);
      } else {
        EachOf<T>(patch.run, at);
      }
      if (Sums(kSweep)) patch.sums[0][channel] += sums.first, patch.sums[1][channel] += sums.second;
    }
  }
}

void RepeatEach(const float* numbers, int64_t size, int64_t times, float* out) {
  for (int64_t i = 0; i < size; ++i, out += times) {
    const Vector<float> copies = numbers[i] - Vector<float>{};
    for (int64_t k = 0; k < times; k += kLanes<float>) Write(out + k, copies);
  }
}

template <class T, Sweep kSweep>
void OverChannels(const Patch& patch) {
  patch.channel_stride == 1 ? AcrossChannels<T, kSweep>(patch) : AlongChannels<T, kSweep>(patch);
}

}  // namespace
}  // namespace jaxnorms
