// The handlers that normalise in steps: a sweep for each channel's sums, and a sweep that writes.
#include "channels.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include "handler.h"

namespace jaxnorms {
namespace {

using Numbers = ffi::Span<const int64_t>;

// The most channels of one task. The padding keeps their numbers in different sets of the cache.
constexpr int64_t kPatchChannels = 512, kPadded = kPatchChannels + 16;
// The lanes of the widest vector.
constexpr int64_t kMostLanes = 16;

struct Stretch {
  int64_t begin, length;
};

Stretch Cut(int64_t size, int64_t cuts, int64_t i) {
  return {size * i / cuts, size * (i + 1) / cuts - size * i / cuts};
}

int64_t BlockSize(const Channels& view, int64_t block) {
  return Cut(view.rows, view.row_cuts, block / view.inner_cuts).length *
         Cut(view.inner, view.inner_cuts, block % view.inner_cuts).length;
}

// Where one of the two sums of a block stands, for the first of the channels of `outer`.
int64_t SumsAt(const Channels& view, int64_t outer, int64_t block, int which) {
  return ((outer * view.Blocks() + block) * 2 + which) * view.channels;
}

// An array that broadcasts over the channels: each of its numbers serves `repeat` neighbouring
// ones, and it starts again when it ends.
struct PerChannel {
  const float* numbers;
  int64_t size, repeat;

  // Writes the numbers of `count` channels, and perhaps a vector too many.
  void Expand(int64_t first, int64_t count, float* out) const {
    const auto repeat_each = ActiveLoops().repeat_each;
    if (size == 1) return repeat_each(numbers, 1, count, out);
    int64_t at = first / repeat % size, left = repeat - first % repeat;
    for (float* const end = out + count; out < end; left = repeat, at = at < size ? at : 0) {
      // The first number and the last may serve fewer channels than the others.
      const int64_t times = std::min<int64_t>(left, end - out);
      const int64_t some = times < repeat ? 1 : std::min<int64_t>((end - out) / repeat, size - at);
      if (times == 1) std::copy_n(numbers + at, some, out);
      else repeat_each(numbers + at, some, times, out);
      at += some, out += some * times;
    }
  }
};

// One sweep over a whole array.
struct Job {
  Sweep sweep;
  Channels view;
  Type type;
  const void *x, *dout = nullptr;
  void* out = nullptr;
  std::vector<PerChannel> parts = {};
  double* sums = nullptr;
  bool centred = true;

  // Sweeps that stretch of the first axis.
  void Run(Pool pool, Stretch outer) const {
    const int64_t block_bytes = BlockSize(view, 0) * SizeOf(type);
    const int64_t width =
        view.inner == 1 ? kPatchChannels : std::min(kPatchChannels, ItemsPerTask(block_bytes));
    const int64_t strips = CeilDiv(view.channels, width), blocks = view.Blocks();
    const int64_t patches = outer.length * blocks * strips;
    ParallelFor(pool, patches, 4 * view.Size() * SizeOf(type), [&](int64_t task) {
      // A sweep that writes follows one that sums, and starts with what that left in the cache.
      const int64_t i = sums ? task : patches - 1 - task, first = i % strips * width;
      RunPatch(outer.begin + i / strips / blocks, i / strips % blocks,
               {first, std::min(width, view.channels - first)});
    });
  }

  void RunPatch(int64_t outer, int64_t block, Stretch channels) const {
    const Stretch rows = Cut(view.rows, view.row_cuts, block / view.inner_cuts),
                  run = Cut(view.inner, view.inner_cuts, block % view.inner_cuts);
    const int64_t stride = view.channels * view.inner, count = channels.length;
    const int64_t start =
        (outer * view.rows + rows.begin) * stride + channels.begin * view.inner + run.begin;

    // Rows that do not fill whole vectors are read `fold` at a time, as one longer row. The numbers
    // are then repeated, which pays only if the rows are short or many.
    const int64_t fold =
        count != stride
            ? 1
            : std::min({kMostLanes / std::gcd(count, kMostLanes), kPatchChannels / count,
                        std::max(CeilDiv(4 * kMostLanes, count), rows.length / 64)});
    alignas(64) float numbers[kParts][kPadded];
    alignas(64) double totals[2][kPadded];
    const auto repeat = [&](float* part) {
      for (int64_t k = 1; k < fold; ++k) std::copy_n(part, count, part + k * count);
    };
    for (size_t k = 0; k < parts.size(); ++k) {
      parts[k].Expand(outer * view.channels + channels.begin, count, numbers[k]);
      repeat(numbers[k]);
    }
    if (sweep == Sweep::kMeasure)
      FindPivots(start, count, numbers[kPivot]), repeat(numbers[kPivot]);
    if (sums) {
      for (double* total : totals) std::fill_n(total, fold * count, 0.0);
    }

    const auto loop = [&](int64_t first_row, int64_t row_count, int64_t together) {
      const auto from = [&](const void* array) {
        return array ? Advance(array, type, start + first_row * stride) : nullptr;
      };
      Patch patch{from(x),           from(dout), from(out),  row_count, together * count,
                  together * stride, view.inner, run.length, {},        {totals[0], totals[1]}};
      std::copy_n(numbers, kParts, patch.parts);
      ActiveLoops().channels(type, sweep, patch);
    };
    // If they can, the folded rows start on a whole vector, so that none straddles two cache lines.
    int64_t head = std::min(fold, rows.length) - 1;
    while (head > 0 && (start + head * stride) % kMostLanes != 0) --head;
    if (head > 0) loop(0, head, 1);
    loop(head, (rows.length - head) / fold, fold);
    if (const int64_t left = (rows.length - head) % fold) loop(rows.length - left, left, 1);
    if (!sums) return;

    for (double* total : totals) {
      for (int64_t i = fold * count - 1; i >= count; --i) total[i - count] += total[i];
    }
    if (sweep == Sweep::kMeasure) {
      const double share = 1.0 / (rows.length * run.length);
      for (int64_t i = 0; i < count; ++i) {
        const double step = centred ? totals[0][i] * share : 0;
        totals[0][i] = numbers[kPivot][i] + step, totals[1][i] = totals[1][i] * share - step * step;
      }
    }
    for (int k : {0, 1}) {
      std::copy_n(totals[k], count, sums + SumsAt(view, outer, block, k) + channels.begin);
    }
  }

  // A block is measured from its first element, so that a constant one gives exact zeros.
  void FindPivots(int64_t start, int64_t count, float* pivots) const {
    if (!centred) return std::fill(pivots, pivots + count, 0.0f);
    const int64_t together = view.inner == 1 ? count : 1;
    for (int64_t i = 0; i < count; i += together) {
      ActiveLoops().f32.widen(type, Advance(x, type, start + i * view.inner), together, pivots + i);
    }
  }
};

// Calls task(group, each), where each(f) calls f(share, first sum, second sum) for every block of
// every channel of that group, in a fixed order. A block's share is of the group's elements.
template <class Task>
void ForEachGroup(Pool pool, const Channels& view, Stretch outers, const double* sums,
                  const Task& task) {
  std::vector<double> shares(view.Blocks());
  for (int64_t block = 0; block < view.Blocks(); ++block) {
    shares[block] = double(BlockSize(view, block)) / (view.rows * view.inner * view.group);
  }
  const int64_t groups = view.channels / view.group;
  const int64_t width = ItemsPerTask(16 * view.Blocks() * view.group);
  const int64_t strips = CeilDiv(groups, width);
  ParallelFor(pool, outers.length * strips, 32 * view.SumsSize(), [&](int64_t i) {
    const int64_t outer = outers.begin + i / strips, first = i % strips * width;
    for (int64_t group = first; group < std::min(groups, first + width); ++group) {
      task(outer * groups + group, [&](const auto& f) {
        for (int64_t block = 0; block < view.Blocks(); ++block) {
          const double* const own = sums + SumsAt(view, outer, block, 0) + group * view.group;
          for (int64_t k = 0; k < view.group; ++k) f(shares[block], own[k], own[view.channels + k]);
        }
      });
    }
  });
}

// The blocks are joined by their means and variances (Chan, Golub and LeVeque).
void MeasureSome(Pool pool, const Channels& view, Stretch outer, Type type, const void* x,
                 double eps, double* sums, const Moments& moments, float* variances) {
  const bool centred = moments.mean;
  Job{Sweep::kMeasure, view, type, x, nullptr, nullptr, {}, sums, centred}.Run(pool, outer);
  ForEachGroup(pool, view, outer, sums, [&](int64_t group, const auto& each) {
    double first = 0, step = 0, variance = 0;
    bool started = false;
    each([&](double share, double mean, double) {
      if (!started) first = mean, started = true;
      step += (mean - first) * share;
    });
    const double mean = first + step;
    each([&](double share, double own_mean, double own_variance) {
      variance += (own_variance + (own_mean - mean) * (own_mean - mean)) * share;
    });
    const double scale = variance + eps < kLow<float> ? kStep<float>
                         : variance <= kHigh<float>   ? 1
                                                      : 1 / kStep<float>;
    const double squares = (variance + eps) * scale * scale;
    static_cast<float*>(moments.scale)[group] = scale;
    static_cast<float*>(moments.inverse)[group] = squares <= 0 ? 0 : 1 / std::sqrt(squares);
    if (variances) variances[group] = variance * scale * scale;
    if (!centred) return;
    // The differences from a tiny pivot could be subnormal, where those from zero are not.
    const float pivot = std::fabs(mean) < 0x1p-103 ? 0 : mean;
    static_cast<float*>(moments.pivot)[group] = pivot;
    static_cast<float*>(moments.mean)[group] = (mean - pivot) * scale;
  });
}

// Gives each group's sums of normalized * dout and of dout.
void SumGradient(Pool pool, const Job& job, Stretch outer, float* dots, float* totals) {
  job.Run(pool, outer);
  const Channels& view = job.view;
  if (view.Blocks() * view.group == 1) {  // nothing is to be joined
    for (int64_t i = outer.begin; i < outer.begin + outer.length; ++i) {
      std::copy_n(job.sums + SumsAt(view, i, 0, 0), view.channels, dots + i * view.channels);
      std::copy_n(job.sums + SumsAt(view, i, 0, 1), view.channels, totals + i * view.channels);
    }
    return;
  }
  ForEachGroup(pool, view, outer, job.sums, [&](int64_t group, const auto& each) {
    double dot = 0, total = 0;
    each([&](double, double own_dot, double own_total) { dot += own_dot, total += own_total; });
    dots[group] = dot, totals[group] = total;
  });
}

// Calls steps(pool, stretch) for stretches of the first axis. If there are enough examples to share
// out, a thread takes a few through every step while they are in its cache. That changes no result.
template <class Steps>
void ForEachExample(Pool pool, const Job& job, const Steps& steps) {
  const int64_t count = job.view.outer, bytes = job.view.Size() * SizeOf(job.type);
  const int64_t threads = std::max<int64_t>(1, pool->num_threads());
  if (count < 3 * threads && count % threads != 0) return steps(pool, Stretch{0, count});
  const int64_t cuts = CeilDiv(count, ItemsPerTask(bytes / count));
  ParallelFor(pool, cuts, 4 * bytes, [&](int64_t i) { steps(nullptr, Cut(count, cuts, i)); });
}

Channels ChannelsOf(const ffi::AnyBuffer& x, Numbers sizes) {
  Require(sizes.size() == 7, "the view does not fit the array");
  const Channels view{sizes[0], sizes[1], sizes[2], sizes[3], sizes[4], sizes[5], sizes[6]};
  int64_t left = x.element_count();
  for (size_t i = 0; i < sizes.size(); ++i) {
    Require(sizes[i] > 0 && (i >= 4 || left % sizes[i] == 0), "the view does not fit the array");
    if (i < 4) left /= sizes[i];
  }
  Require(left == 1 && view.channels % view.group == 0 && view.row_cuts <= view.rows &&
              view.inner_cuts <= view.inner,
          "the view does not fit the array");
  Require(Widened(TypeOf(x)) == Type::kF32, "a buffer has the wrong dtype");
  return view;
}

// The job of a handler that is given the first `count` of the numbers that `Part` lists.
Job JobOf(Sweep sweep, const ffi::AnyBuffer& x, Numbers sizes, const ffi::RemainingArgs& parts,
          Numbers repeats, size_t count) {
  Job job{sweep, ChannelsOf(x, sizes), TypeOf(x), x.untyped_data()};
  Require(repeats.size() == count, "an attribute is missing");
  for (size_t k = 0; k < count; ++k) {
    const ffi::AnyBuffer part = Argument(parts, k);
    const int64_t size = part.element_count();
    Require(size > 0 && repeats[k] > 0, "the numbers do not fit the channels");
    job.parts.push_back({Checked<float>(part, size), size, repeats[k]});
  }
  return job;
}

void* Like(const Job& job, const ffi::AnyBuffer& buffer) {
  RequireArray(buffer, job.type, job.view.Size());
  return buffer.untyped_data();
}

// The results are room for the blocks' sums, the variances, and two or four moments.
void Statistics(Pool pool, ffi::AnyBuffer eps, ffi::AnyBuffer x, ffi::RemainingRets rets,
                Numbers sizes) {
  const Channels view = ChannelsOf(x, sizes);
  const auto result = [&](size_t i) {
    return i < 4 || rets.size() > 4 ? Checked<float>(Result(rets, i), view.Groups()) : nullptr;
  };
  Measure(pool, view, TypeOf(x), x.untyped_data(), *Checked<float>(eps, 1),
          Checked<double>(Result(rets, 0), view.SumsSize()),
          {result(2), result(3), result(4), result(5)}, result(1));
}

void Normalize(Pool pool, ffi::AnyBuffer x, ffi::RemainingArgs parts, ffi::RemainingRets rets,
               Numbers sizes, Numbers repeats) {
  Job job = JobOf(Sweep::kNormalize, x, sizes, parts, repeats, kBias + 1);
  job.out = Like(job, Result(rets, 0));
  job.Run(pool, {0, job.view.outer});
}

// The results are room for the blocks' sums, and each group's sums of normalized * dout and dout.
void GradientSums(Pool pool, ffi::AnyBuffer x, ffi::AnyBuffer dout, ffi::RemainingArgs parts,
                  ffi::RemainingRets rets, Numbers sizes, Numbers repeats) {
  Job job = JobOf(Sweep::kSumGradient, x, sizes, parts, repeats, kMean + 1);
  job.dout = Like(job, dout), job.sums = Checked<double>(Result(rets, 0), job.view.SumsSize());
  float *const dots = Checked<float>(Result(rets, 1), job.view.Groups()),
               *const totals = Checked<float>(Result(rets, 2), job.view.Groups());
  SumGradient(pool, job, {0, job.view.outer}, dots, totals);
}

void WriteGradient(Pool pool, ffi::AnyBuffer x, ffi::AnyBuffer dout, ffi::RemainingArgs parts,
                   ffi::RemainingRets rets, Numbers sizes, Numbers repeats) {
  Job job = JobOf(Sweep::kWriteGradient, x, sizes, parts, repeats, kParts);
  job.dout = Like(job, dout), job.out = Like(job, Result(rets, 0));
  job.Run(pool, {0, job.view.outer});
}

// The view of a whole layer, each of whose slices is `members` neighbouring groups of `view`.
Channels SlicesOf(Channels view, int64_t members) {
  Require(members > 0 && view.channels / view.group % members == 0, "the slices do not fit");
  view.group *= members;
  return view;
}

PerChannel PerSlice(const Channels& slices, const ffi::AnyBuffer& numbers) {
  return {Checked<float>(numbers, slices.Groups()), slices.Groups(), slices.group};
}

// Both steps of a centred layer. The results are the output, room for the blocks' sums, and the
// moments.
void ImageLayer(Pool pool, ffi::AnyBuffer eps, ffi::AnyBuffer x, ffi::RemainingArgs weights,
                ffi::RemainingRets rets, Numbers sizes, Numbers repeats, int64_t members) {
  Job job = JobOf(Sweep::kNormalize, x, sizes, weights, repeats, 2);
  const Channels slices = SlicesOf(job.view, members);
  job.out = Like(job, Result(rets, 0));
  double* const sums = Checked<double>(Result(rets, 1), slices.SumsSize());
  for (int k = kScale; k <= kMean; ++k) {
    job.parts.insert(job.parts.begin() + k, PerSlice(slices, Result(rets, 2 + k)));
  }
  const auto moment = [&](int k) { return Result(rets, 2 + k).untyped_data(); };
  const Moments moments{moment(kScale), moment(kInverse), moment(kPivot), moment(kMean)};
  const float floor = *Checked<float>(eps, 1);
  ForEachExample(pool, job, [&](Pool pool, Stretch outer) {
    MeasureSome(pool, slices, outer, job.type, job.x, floor, sums, moments, nullptr);
    job.Run(pool, outer);
  });
}

// The `parts` are the moments and the weight. The results are dx, room for the blocks' sums, each
// slice's `along` and `common`, and what `GradientSums` gives.
void ImageLayerBackward(Pool pool, ffi::AnyBuffer x, ffi::AnyBuffer dout, ffi::RemainingArgs parts,
                        ffi::RemainingRets rets, Numbers sizes, Numbers repeats, int64_t members) {
  Job summing = JobOf(Sweep::kSumGradient, x, sizes, parts, repeats, kWeight + 1);
  summing.dout = Like(summing, dout);
  const Channels view = summing.view, slices = SlicesOf(view, members);
  const PerChannel weight = summing.parts[kWeight];
  Require(members == 1 || (weight.repeat == view.group && weight.size % members == 0),
          "the numbers do not fit the channels");

  Job writing = summing;
  writing.sweep = Sweep::kWriteGradient, writing.out = Like(writing, Result(rets, 0));
  const float zero = 0;
  writing.parts.insert(writing.parts.end(), {PerSlice(slices, Result(rets, 2)),
                                             PerSlice(slices, Result(rets, 3)),
                                             {&zero, 1, 1},
                                             {&zero, 1, 1}});
  summing.parts.pop_back(), summing.sums = Checked<double>(Result(rets, 1), view.SumsSize());
  float *const along = Data<float>(Result(rets, 2)), *const common = Data<float>(Result(rets, 3));
  float* const dots = Checked<float>(Result(rets, 4), view.Groups());
  float* const totals = Checked<float>(Result(rets, 5), view.Groups());

  const int64_t per_example = view.channels / slices.group;
  const double share = 1.0 / (view.rows * view.inner * slices.group);
  ForEachExample(pool, summing, [&](Pool pool, Stretch outer) {
    SumGradient(pool, summing, outer, dots, totals);
    for (int64_t s = outer.begin * per_example; s < (outer.begin + outer.length) * per_example;
         ++s) {
      const float* const own = weight.numbers + s * slices.group / weight.repeat % weight.size;
      double dot = 0, total = 0;
      // A channel whose cotangent is zero adds nothing, whatever its weight.
      for (int64_t k = 0, i = s * members; k < members; ++k, ++i) {
        dot += dots[i] == 0 ? 0 : double{own[k]} * dots[i];
        total += totals[i] == 0 ? 0 : double{own[k]} * totals[i];
      }
      along[s] = dot * share, common[s] = total * share;
    }
    writing.Run(pool, outer);
  });
}

}  // namespace

void Measure(Pool pool, const Channels& view, Type type, const void* x, double eps, double* sums,
             const Moments& moments, float* variances) {
  MeasureSome(pool, view, {0, view.outer}, type, x, eps, sums, moments, variances);
}

JAXNORMS_HANDLER(
    jaxnorms_statistics, Statistics,
    .Arg<ffi::AnyBuffer>().Arg<ffi::AnyBuffer>().RemainingRets().Attr<Numbers>("view"));

#define JAXNORMS_PER_CHANNEL \
  .RemainingArgs().RemainingRets().Attr<Numbers>("view").Attr<Numbers>("repeats")
JAXNORMS_HANDLER(jaxnorms_normalize, Normalize, .Arg<ffi::AnyBuffer>() JAXNORMS_PER_CHANNEL);
JAXNORMS_HANDLER(jaxnorms_gradient_sums, GradientSums,
                 .Arg<ffi::AnyBuffer>().Arg<ffi::AnyBuffer>() JAXNORMS_PER_CHANNEL);
JAXNORMS_HANDLER(jaxnorms_gradient, WriteGradient,
                 .Arg<ffi::AnyBuffer>().Arg<ffi::AnyBuffer>() JAXNORMS_PER_CHANNEL);
JAXNORMS_HANDLER(jaxnorms_image_layer, ImageLayer,
                 .Arg<ffi::AnyBuffer>().Arg<ffi::AnyBuffer>()
                     JAXNORMS_PER_CHANNEL.Attr<int64_t>("members"));
JAXNORMS_HANDLER(jaxnorms_image_layer_backward, ImageLayerBackward,
                 .Arg<ffi::AnyBuffer>().Arg<ffi::AnyBuffer>()
                     JAXNORMS_PER_CHANNEL.Attr<int64_t>("members"));

}  // namespace jaxnorms
