// The handlers for lists of rows: merging those with equal ids, and writing them to a table.
#include <algorithm>
#include <cstring>
#include <limits>
#include <numeric>
#include <vector>

#include "handler.h"
#include "parallel.h"

namespace jaxnorms {
namespace {

template <class F>
void WithIdType(const ffi::AnyBuffer& ids, F f) {
  Require(ids.element_type() == ffi::S32 || ids.element_type() == ffi::S64,
          "ids must be int32 or int64");
  ids.element_type() == ffi::S64 ? f(int64_t{}) : f(int32_t{});
}

// The positions of the ids in [0, height), in the order of their ids. A radix sort is stable, so
// duplicates are always added in the same order, and it takes a tenth of a comparison sort's time.
template <class Id>
std::vector<int64_t> SortedPositions(const Id* ids, int64_t count, int64_t height) {
  std::vector<int64_t> order;
  order.reserve(count);
  Id largest = 0;
  bool sorted = true;
  for (int64_t i = 0; i < count; ++i) {
    if (ids[i] < 0 || ids[i] >= height) continue;
    order.push_back(i);
    sorted &= ids[i] >= largest;
    largest = std::max(largest, ids[i]);
  }
  if (sorted) return order;

  std::vector<int64_t> next(order.size());
  for (int shift = 0; largest > 0; shift += 8, largest >>= 8) {
    int64_t starts[257] = {};
    for (const int64_t i : order) ++starts[(ids[i] >> shift & 255) + 1];
    std::partial_sum(starts, starts + 257, starts);
    for (const int64_t i : order) next[starts[ids[i] >> shift & 255]++] = i;
    order.swap(next);
  }
  return order;
}

template <class Id>
void MergeOne(Pool pool, const Id* ids, int64_t count, int64_t height, Type type,
              const void* values, int64_t columns, Id* out_ids, char* out_values) {
  const std::vector<int64_t> order = SortedPositions(ids, count, height);
  std::vector<int64_t> starts;
  for (size_t k = 0; k < order.size(); ++k) {
    if (k > 0 && ids[order[k]] == ids[order[k - 1]]) continue;
    out_ids[starts.size()] = ids[order[k]];
    starts.push_back(k);
  }
  const int64_t distinct = starts.size(), row_bytes = columns * SizeOf(Widened(type));
  starts.push_back(order.size());
  std::fill(out_ids + distinct, out_ids + count, static_cast<Id>(height));
  if (columns == 0) return;

  const int64_t rows = ItemsPerTask(row_bytes);
  ParallelFor(pool, CeilDiv(count, rows), count * row_bytes, [&](int64_t task) {
    const int64_t end = std::min(count, (task + 1) * rows);
    int64_t i = task * rows;
    for (; i < std::min(end, distinct); ++i) {
      ActiveLoops().sum_picked(type, values, columns, &order[starts[i]], starts[i + 1] - starts[i],
                               out_values + i * row_bytes);
    }
    std::memset(out_values + i * row_bytes, 0, (end - i) * row_bytes);
  });
}

// ids is (..., count) and values is (..., count, *row). Each list of ids is merged on its own.
void Merge(Pool pool, ffi::AnyBuffer ids, ffi::AnyBuffer values,
           ffi::Result<ffi::AnyBuffer> out_ids, ffi::Result<ffi::AnyBuffer> out_values,
           int64_t height) {
  const int64_t rank = Rank(ids), lists = Extent(ids, 0, rank - 1);
  const int64_t count = Extent(ids, rank - 1, rank), columns = Extent(values, rank, Rank(values));
  const Type type = TypeOf(values);
  Require(out_ids->element_type() == ids.element_type() &&
              out_ids->element_count() == ids.element_count(),
          "the merged ids must be like the ids");
  RequireArray(values, type, lists * count * columns);
  RequireArray(*out_values, Widened(type), lists * count * columns);

  WithIdType(ids, [&](auto zero) {
    using Id = decltype(zero);
    Require(0 <= height && height <= std::numeric_limits<Id>::max(), "height does not fit the ids");
    for (int64_t at = 0; at < lists * count; at += count) {
      MergeOne(pool, Data<Id>(ids) + at, count, height, type,
               Advance(values.untyped_data(), type, at * columns), columns, Data<Id>(*out_ids) + at,
               Data<char>(*out_values) + at * columns * SizeOf(Widened(type)));
    }
  });
}

// table[ids] = values, in place. Ids out of range are skipped.
void SetRows(Pool, ffi::AnyBuffer table, ffi::AnyBuffer ids, ffi::AnyBuffer values,
             ffi::Result<ffi::AnyBuffer> out) {
  const Type type = TypeOf(table);
  const int64_t height = Extent(table, 0, 1), columns = Extent(table, 1, Rank(table));
  const int64_t count = ids.element_count();
  RequireArray(values, type, count * columns);
  RequireArray(*out, type, height * columns);
  Require(out->untyped_data() == table.untyped_data(), "the result must alias the table");
  WithIdType(ids, [&](auto zero) {
    for (int64_t i = 0; i < count && columns > 0; ++i) {
      const int64_t id = Data<decltype(zero)>(ids)[i];
      if (id < 0 || id >= height) continue;
      std::memmove(Advance(out->untyped_data(), type, id * columns),
                   Advance(values.untyped_data(), type, i * columns), columns * SizeOf(type));
    }
  });
}

}  // namespace

JAXNORMS_HANDLER(
    jaxnorms_set_rows, SetRows,
    .Arg<ffi::AnyBuffer>().Arg<ffi::AnyBuffer>().Arg<ffi::AnyBuffer>().Ret<ffi::AnyBuffer>());

JAXNORMS_HANDLER(jaxnorms_merge, Merge,
                 .Arg<ffi::AnyBuffer>()
                     .Arg<ffi::AnyBuffer>()
                     .Ret<ffi::AnyBuffer>()
                     .Ret<ffi::AnyBuffer>()
                     .Attr<int64_t>("height"));

}  // namespace jaxnorms
