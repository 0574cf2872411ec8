// The handlers that finish a row at a time: normalisation layers, and the gradient of a scaling.
#include <algorithm>
#include <cstring>

#include "channels.h"
#include "handler.h"
#include "parallel.h"

namespace jaxnorms {
namespace {

// A longer row is cut into pieces of this length, which the threads share.
constexpr int64_t kPiece = 1 << 15;
// With this many rows every thread has its own, and reads it again while it is nearer in cache.
constexpr int64_t kEnoughRows = 128;

// The first row of a task, where each run of rows is cut into `cuts` tasks.
int64_t FirstRow(int64_t task, int64_t run, int64_t cuts) {
  return task / cuts * run + run * (task % cuts) / cuts;
}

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
      const int64_t first = FirstRow(i, run, cuts);
      task(i, first, FirstRow(i + 1, run, cuts) - first);
    });
  }

  int64_t Cuts(int64_t run) const { return CeilDiv(run, ItemsPerTask(bytes / count)); }

  int64_t Pieces() const { return CeilDiv(columns, kPiece); }
  int64_t PieceLength(int64_t piece) const { return std::min(kPiece, columns - piece * kPiece); }
  void* Piece(const void* array, int64_t row, int64_t piece) const {
    return Advance(array, type, row * columns + piece * kPiece);
  }

  // Calls task(row, piece) for each piece of each row.
  template <class Task>
  void ForEachPiece(Pool pool, const Task& task) const {
    ParallelFor(pool, count * Pieces(), bytes, [&](int64_t i) { task(i % count, i / count); });
  }

  // The moments in the results from `first` on. A layer that is not centred has only two.
  Moments MomentsIn(const ffi::RemainingRets& rets, size_t first, bool centred) const {
    const auto part = [&](size_t i) {
      return centred || i < 2 ? PerRow(Result(rets, first + i)) : nullptr;
    };
    return {part(0), part(1), part(2), part(3)};
  }
};

// The results are the normalised rows, and then their moments if those are wanted. Long rows
// need room for those, to be cut into pieces.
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
  const Moments moments = rets.size() > 1 ? rows.MomentsIn(rets, 1, centred) : Moments{};

  if (rows.Pieces() > 1 && rows.count < kEnoughRows && rows.wide == Type::kF32 && moments.scale) {
    const Channels view{1, 1, rows.count, columns, 1, 1, rows.Pieces()};
    const auto sums = Scratch<double>(view.SumsSize());
    Measure(pool, view, rows.type, x.untyped_data(), floor, sums.get(), moments, nullptr);
    return rows.ForEachPiece(pool, [&](int64_t row, int64_t piece) {
      const int64_t at = row / run * columns + piece * kPiece;
      ActiveLoops().forward(
          rows.type, {rows.Piece(x.untyped_data(), row, piece), 1, rows.PieceLength(piece), floor,
                      rows.Wide(scale.untyped_data(), at), rows.Wide(bias, at),
                      rows.Piece(out, row, piece), rows.From(moments, row), Steps::kWrite});
    });
  }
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

  Backward For(int64_t first, int64_t count, int64_t piece = 0) const {
    Backward b{};
    b.x = rows.Piece(x, first, piece), b.dout = rows.Piece(dout, first, piece);
    b.dx = rows.Piece(dx, first, piece);
    b.rows = count, b.columns = rows.PieceLength(piece);
    b.moments = rows.From(moments, first), b.along = rows.Wide(along, first);
    return b;
  }

  // Cuts each `run` of rows into `cuts` tasks, and long rows into pieces as well. For a task's
  // rows, start(task, piece) is called first, and then complete(call, task, first row, piece) fills
  // in what is particular to the handler. A row's sums are multiplied by `share`.
  template <class Start, class Complete>
  void Run(Pool pool, int64_t run, int64_t cuts, double share, const Start& start,
           const Complete& complete) const {
    const int64_t pieces = rows.Pieces();
    if (pieces == 1) {
      return rows.ForEach(pool, run, cuts, [&](int64_t task, int64_t first, int64_t count) {
        Backward b = For(first, count);
        start(task, 0), complete(b, task, first, 0);
        ActiveLoops().backward(rows.type, b);
      });
    }
    const auto sums = Scratch<double>(2 * rows.count * pieces);
    const auto step = [&](Steps steps, int64_t task, int64_t row, int64_t piece, double* row_sums) {
      Backward b = For(row, 1, piece);
      double unused;  // One piece of each row reports `along`.
      b.steps = steps, b.sums = row_sums, b.along = piece == 0 ? b.along : &unused;
      complete(b, task, row, piece);
      ActiveLoops().backward(rows.type, b);
    };
    rows.ForEachPiece(pool, [&](int64_t row, int64_t piece) {
      step(Steps::kSum, 0, row, piece, &sums[2 * (row * pieces + piece)]);
    });
    for (int64_t row = 0; row < rows.count; ++row) {
      double* const own = &sums[2 * row * pieces];
      for (int64_t i = 2; i < 2 * pieces; ++i) own[i % 2] += own[i];
      own[0] *= share, own[1] *= share;
    }
    ParallelFor(pool, rows.count / run * cuts * pieces, rows.bytes, [&](int64_t i) {
      const int64_t task = i / pieces, piece = i % pieces;
      start(task, piece);
      for (int64_t row = FirstRow(task, run, cuts); row < FirstRow(task + 1, run, cuts); ++row) {
        step(Steps::kWrite, task, row, piece, &sums[2 * row * pieces]);
      }
    });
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

  const auto own = [&](void* sum, int64_t task, int64_t piece) {
    return rows.Wide(sum, task * columns + piece * kPiece);
  };
  const auto zero = [&](int64_t task, int64_t piece) {
    for (void* sum : {dweights, dbias}) {
      if (sum) std::memset(own(sum, task, piece), 0, rows.PieceLength(piece) * SizeOf(rows.wide));
    }
  };
  gradient.Run(pool, rows.count / runs, cuts, 1.0 / columns, zero,
               [&](Backward& b, int64_t task, int64_t row, int64_t piece) {
                 b.weights = own(scale.untyped_data(), row / weights_run, piece);
                 b.dweights = own(dweights, task, piece), b.dbias = own(dbias, task, piece);
               });
}

// For each row, `parts` has two factors of 1 / norm, whether to project, and two more factors.
void RescaleBackward(Pool pool, ffi::AnyBuffer x, ffi::AnyBuffer dout, ffi::RemainingArgs parts,
                     ffi::RemainingRets rets, int64_t columns) {
  const Gradient gradient(x, dout, parts, false, rets, columns);
  const Rows& rows = gradient.rows;
  const void *project = rows.PerRow(Argument(parts, 2)), *a = rows.PerRow(Argument(parts, 3)),
             *b = rows.PerRow(Argument(parts, 4));
  gradient.Run(
      pool, rows.count, rows.Cuts(rows.count), 1, [](int64_t, int64_t) {},
      [&](Backward& some, int64_t, int64_t row, int64_t) {
        some.project = rows.Wide(project, row);
        some.a = rows.Wide(a, row), some.b = rows.Wide(b, row);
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
