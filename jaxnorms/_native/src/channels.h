// An array seen as (outer, rows, channels, inner), in which a channel is all the elements that have
// one index on the first axis and one on the third.
#pragma once

#include <cstdint>

#include "loops.h"
#include "parallel.h"

namespace jaxnorms {

// `View` in channels.py has the same fields.
struct Channels {
  int64_t outer, rows, channels, inner;
  int64_t group;                 // this many neighbouring channels are summed together
  int64_t row_cuts, inner_cuts;  // these cut each channel into blocks, which the threads share

  int64_t Blocks() const { return row_cuts * inner_cuts; }
  int64_t Groups() const { return outer * channels / group; }
  int64_t Size() const { return outer * rows * channels * inner; }
  // A sweep that sums needs room for this many doubles: two for each block of each channel.
  int64_t SumsSize() const { return 2 * outer * Blocks() * channels; }
};

// Finds the moments of each group, and if `variances` is not null, its variance at their scale.
// Without a mean in `moments`, that is the mean of the squares.
void Measure(Pool pool, const Channels& view, Type type, const void* x, double eps, double* sums,
             const Moments& moments, float* variances);

}  // namespace jaxnorms
