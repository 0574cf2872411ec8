// The handlers that finish a row at a time: normalisation layers, and the gradient of a scaling.
#include <algorithm>
#include <cstring>

#include "handler.h"
#include "parallel.h"

namespace jaxnorms {
namespace {

// An array of rows, and the arrays that go with it.
struct Rows {
  Type type, wide;
  int64_t columns, count, bytes;

  Rows(const ffi::AnyBuffer& x, int64_t columns)
      : type(TypeOf(x)), wide(Widened(type)), columns(columns), bytes(x.size_bytes()) {
    count = columns > 0 ? x.element_count() / columns : 0;
    Require(count > 0, "there are no rows");
    Like(x);
  }

  void* Like(const ffi::AnyBuffer& buffer) const {
    RequireArray(buffer, type, count * columns);
    return buffer.untyped_data();
  }

  void* PerRow(const ffi::AnyBuffer& buffer) const {
    RequireArray(buffer, wide, count);
    return buffer.untyped_data();
  }

  // Weights have a row for each of several equal runs of the rows. This is the length of a run.
  int64_t RunLength(const ffi::AnyBuffer& weights) const {
    const int64_t runs = weights.element_count() / columns;
    Require(runs > 0 && count % runs == 0, "the weights do not fit the rows");
    RequireArray(weights, wide, runs * columns);
    return count / runs;
  }

  void* Row(const void* array, int64_t row) const { return Advance(array, type, row * columns); }
  void* Wide(const void* array, int64_t i) const {
    return array ? Advance(array, wide, i) : nullptr;
  }
  Moments From(const Moments& m, int64_t row) const {
    return {Wide(m.scale, row), Wide(m.inverse, row), Wide(m.pivot, row), Wide(m.mean, row)};
  }

  // Cuts each run into `cuts` tasks, and calls task(number, first row, rows).
  template <class Task>
  void ForEach(Pool pool, int64_t run, int64_t cuts, const Task& task) const {
    ParallelFor(pool, count / run * cuts, 4 * bytes, [&](int64_t i) {
      const int64_t first = run * (i % cuts) / cuts, end = run * (i % cuts + 1) / cuts;
      task(i, i / cuts * run + first, end - first);
    });
  }

  int64_t Cuts(int64_t run) const { return CeilDiv(run, ItemsPerTask(bytes / count)); }
};

// The results are the normalised rows, and then their moments if those are wanted.
void Layer(Pool pool, ffi::AnyBuffer eps, ffi::AnyBuffer x, ffi::RemainingArgs weights,
           ffi::RemainingRets rets, int64_t columns) {
  const Rows rows(x, columns);
  const bool centred = weights.size() > 1;
  const auto scale = Argument(weights, 0);
  const int64_t run = rows.RunLength(scale);
  Require(!centred || rows.RunLength(Argument(weights, 1)) == run, "the weights' shapes differ");
  const void* bias = centred ? Argument(weights, 1).untyped_data() : nullptr;
  const double floor =
      WithWide(rows.wide, [&](auto zero) -> double { return *Checked<decltype(zero)>(eps, 1); });
  void* const out = rows.Like(Result(rets, 0));
  const auto part = [&](size_t i) {
    return rets.size() > 1 && (centred || i < 3) ? rows.PerRow(Result(rets, i)) : nullptr;
  };
  const Moments moments{part(1), part(2), part(3), part(4)};

  rows.ForEach(pool, run, rows.Cuts(run), [&](int64_t, int64_t first, int64_t count) {
    const int64_t at = first / run * columns;
    ActiveLoops().forward(rows.type, {rows.Row(x.untyped_data(), first), count, columns, floor,
                                      rows.Wide(scale.untyped_data(), at), rows.Wide(bias, at),
                                      rows.Row(out, first), rows.From(moments, first)});
  });
}

// What the two backward handlers share, for the rows of one task.
struct Gradient {
  Rows rows;
  const void *x, *dout;
  Moments moments;
  void *dx, *along;

  Gradient(const ffi::AnyBuffer& x, const ffi::AnyBuffer& dout, const ffi::RemainingArgs& parts,
           bool centred, const ffi::RemainingRets& rets, int64_t columns)
      : rows(x, columns),
        x(x.untyped_data()),
        dout(rows.Like(dout)),
        dx(rows.Like(Result(rets, 0))),
        along(rows.PerRow(Result(rets, 1))) {
    const auto part = [&](size_t i) {
      return centred || i < 2 ? rows.PerRow(Argument(parts, i)) : nullptr;
    };
    moments = {part(0), part(1), part(2), part(3)};
  }

  Backward For(int64_t first, int64_t count) const {
    Backward b{};
    b.x = rows.Row(x, first), b.dout = rows.Row(dout, first), b.dx = rows.Row(dx, first);
    b.rows = count, b.columns = rows.columns;
    b.moments = rows.From(moments, first), b.along = rows.Wide(along, first);
    return b;
  }
};

// After dx and `along` come each task's sums for the weights, of shape (runs, cuts, columns).
void LayerBackward(Pool pool, ffi::AnyBuffer x, ffi::AnyBuffer dout, ffi::AnyBuffer scale,
                   ffi::RemainingArgs moments, ffi::RemainingRets rets, int64_t columns) {
  const bool centred = moments.size() > 2;
  const Gradient gradient(x, dout, moments, centred, rets, columns);
  const Rows& rows = gradient.rows;
  const int64_t runs = Extent(Result(rets, 2), 0, 1), cuts = Extent(Result(rets, 2), 1, 2);
  const int64_t weights_run = rows.RunLength(scale);
  Require(runs > 0 && cuts > 0 && rows.count % runs == 0 && weights_run % (rows.count / runs) == 0,
          "the sums do not fit the rows");
  const auto sums = [&](size_t i) {
    RequireArray(Result(rets, i), rows.wide, runs * cuts * columns);
    return Result(rets, i).untyped_data();
  };
  void *const dweights = sums(2), *const dbias = centred ? sums(3) : nullptr;

  rows.ForEach(pool, rows.count / runs, cuts, [&](int64_t task, int64_t first, int64_t count) {
    Backward b = gradient.For(first, count);
    b.weights = rows.Wide(scale.untyped_data(), first / weights_run * columns);
    b.dweights = rows.Wide(dweights, task * columns), b.dbias = rows.Wide(dbias, task * columns);
    for (void* sum : {b.dweights, b.dbias}) {
      if (sum) std::memset(sum, 0, columns * SizeOf(rows.wide));
    }
    ActiveLoops().backward(rows.type, b);
  });
}

// For each row, `parts` has two factors of 1 / norm, whether to project, and two more factors.
void RescaleBackward(Pool pool, ffi::AnyBuffer x, ffi::AnyBuffer dout, ffi::RemainingArgs parts,
                     ffi::RemainingRets rets, int64_t columns) {
  const Gradient gradient(x, dout, parts, false, rets, columns);
  const Rows& rows = gradient.rows;
  const void *project = rows.PerRow(Argument(parts, 2)), *a = rows.PerRow(Argument(parts, 3)),
             *b = rows.PerRow(Argument(parts, 4));
  rows.ForEach(pool, rows.count, rows.Cuts(rows.count), [&](int64_t, int64_t first, int64_t count) {
    Backward some = gradient.For(first, count);
    some.project = rows.Wide(project, first), some.a = rows.Wide(a, first),
    some.b = rows.Wide(b, first);
    ActiveLoops().backward(rows.type, some);
  });
}

}  // namespace

JAXNORMS_HANDLER(
    jaxnorms_layer, Layer,
    .Arg<ffi::AnyBuffer>().Arg<ffi::AnyBuffer>().RemainingArgs().RemainingRets().Attr<int64_t>(
        "columns"));
JAXNORMS_HANDLER(jaxnorms_layer_backward, LayerBackward,
                 .Arg<ffi::AnyBuffer>()
                     .Arg<ffi::AnyBuffer>()
                     .Arg<ffi::AnyBuffer>()
                     .RemainingArgs()
                     .RemainingRets()
                     .Attr<int64_t>("columns"));
JAXNORMS_HANDLER(
    jaxnorms_rescale_backward, RescaleBackward,
    .Arg<ffi::AnyBuffer>().Arg<ffi::AnyBuffer>().RemainingArgs().RemainingRets().Attr<int64_t>(
        "columns"));

}  // namespace jaxnorms
