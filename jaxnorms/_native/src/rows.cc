// The handlers for lists of row ids: summing bags of rows, merging equal ids, and writing to a
// table.
#include <algorithm>
#include <cstring>
#include <limits>
#include <numeric>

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

// As an unsigned number, a negative id is beyond any height. One comparison takes no branch.
bool InTable(int64_t id, int64_t height) { return uint64_t(id) < uint64_t(height); }

// The entries of a list whose ids are in [0, height), as runs of equal ids in ascending order.
struct Runs {
  ScratchArray<int64_t> order,
      starts;  // the entries' positions, and where each run begins in those
  int64_t entries = 0, count = 0;

  template <class Id>
  Runs(const Id* ids, int64_t size, int64_t height) : order(Scratch<int64_t>(size)) {
    for (int64_t i = 0; i < size; ++i) {
      order[entries] = i;
      entries += InTable(ids[i], height);
    }
    Sort(ids, std::min<int64_t>(height, std::numeric_limits<Id>::max()));
    starts = Scratch<int64_t>(entries + 1);
    for (int64_t k = 0; k < entries; ++k) {
      starts[count] = k;
      count += k == 0 || ids[order[k]] != ids[order[k - 1]];
    }
    starts[count] = entries;
  }

  // A radix sort is stable, so duplicates are always added in the same order, and it takes a tenth
  // of a comparison sort's time.
  template <class Id>
  void Sort(const Id* ids, int64_t height) {
    const int64_t* const first = order.get();
    if (std::is_sorted(first, first + entries, [=](auto i, auto j) { return ids[i] < ids[j]; }))
      return;
    auto next = Scratch<int64_t>(entries);
    for (int shift = 0; shift < 64 && (height - 1) >> shift > 0; shift += 8) {
      int64_t places[257] = {};
      for (int64_t k = 0; k < entries; ++k) ++places[(ids[order[k]] >> shift & 255) + 1];
      std::partial_sum(places, places + 257, places);
      for (int64_t k = 0; k < entries; ++k) next[places[ids[order[k]] >> shift & 255]++] = order[k];
      order.swap(next);
    }
  }
};

// What the entries of a list add: entry i adds weights[i] * values[i / bag], or else values[i].
struct Entries {
  Type type;
  const void *values, *weights;
  int64_t size, bag, columns;

  int64_t RowBytes() const { return columns * SizeOf(Widened(type)); }

  Entries List(int64_t i) const {
    return {type,
            Advance(values, type, i * size / bag * columns),
            weights ? Advance(weights, Widened(type), i * size) : nullptr,
            size,
            bag,
            columns};
  }

  // Writes the sum of run i to row place(i) of `out`, and leaves `runs.order` of no further use.
  template <class Place>
  void Sum(Pool pool, Runs& runs, const Place& place, Type out_type, char* out) const {
    if (columns == 0) return;
    const bool narrow = out_type != Widened(type);
    WithWide(type, [&](auto zero) {
      using T = decltype(zero);
      const auto sorted = Scratch<T>(weights ? runs.entries : 0);
      const int64_t some = ItemsPerTask(RowBytes());
      ParallelFor(pool, CeilDiv(runs.count, some), runs.entries * RowBytes(), [&](int64_t task) {
        const auto wide = Scratch<float>(narrow ? columns : 0);
        for (int64_t i = task * some; i < std::min(runs.count, (task + 1) * some); ++i) {
          const int64_t first = runs.starts[i], end = runs.starts[i + 1], row = place(i);
          for (int64_t k = first; weights && k < end; ++k) {
            sorted[k] = static_cast<const T*>(weights)[runs.order[k]];
            runs.order[k] /= bag;
          }
          ActiveLoops().sum_picked(
              type, values, columns, &runs.order[first], weights ? &sorted[first] : nullptr,
              end - first, narrow ? static_cast<void*>(wide.get()) : out + row * RowBytes());
          if (narrow) {
            ActiveLoops().narrow(out_type, wide.get(), columns,
                                 Advance(out, out_type, row * columns));
          }
        }
      });
    });
  }
};

// For `lists` lists, from ids, values and perhaps weights. With weights, the last axis of the ids
// is a bag. `columns` values make a row.
Entries EntriesOf(const ffi::RemainingArgs& args, int64_t lists, int64_t columns) {
  const auto ids = Argument(args, 0), values = Argument(args, 1);
  const int64_t total = ids.element_count();
  Require(lists > 0 && total % lists == 0, "the ids do not fit the results");
  Entries entries{TypeOf(values), values.untyped_data(), nullptr, total / lists, 1, columns};
  if (args.size() > 2) {
    RequireArray(Argument(args, 2), Widened(entries.type), total);
    entries.weights = Argument(args, 2).untyped_data();
    entries.bag = Extent(ids, Rank(ids) - 1, Rank(ids));
  }
  Require(entries.bag > 0 && entries.size % entries.bag == 0, "the bags do not fit the lists");
  RequireArray(values, entries.type, total / entries.bag * columns);
  return entries;
}

void Zero(Pool pool, char* data, int64_t bytes) {
  ParallelFor(pool, CeilDiv(bytes, kBytesPerThread), bytes, [=](int64_t i) {
    std::memset(data + i * kBytesPerThread, 0,
                std::min(kBytesPerThread, bytes - i * kBytesPerThread));
  });
}

// The results are (..., size) and (..., size, *row), and each list is merged on its own. If it has
// more than `size` distinct ids, its values are NaN.
void Merge(Pool pool, ffi::RemainingArgs args, ffi::Result<ffi::AnyBuffer> out_ids,
           ffi::Result<ffi::AnyBuffer> out, int64_t height) {
  const auto ids = Argument(args, 0);
  const int64_t rank = Rank(*out_ids), lists = Extent(*out_ids, 0, rank - 1);
  const int64_t size = Extent(*out_ids, rank - 1, rank), columns = Extent(*out, rank, Rank(*out));
  if (lists * size == 0) return;
  const Entries all = EntriesOf(args, lists, columns);
  Require(out_ids->element_type() == ids.element_type(), "the merged ids must be like the ids");
  RequireArray(*out, Widened(all.type), lists * size * columns);

  WithIdType(ids, [&](auto zero) {
    using Id = decltype(zero);
    Require(0 <= height && height <= std::numeric_limits<Id>::max(), "height does not fit the ids");
    for (int64_t list = 0; list < lists; ++list) {
      const Id* const own = Data<Id>(ids) + list * all.size;
      char* const sums = Data<char>(*out) + list * size * all.RowBytes();
      Runs runs(own, all.size, height);
      for (int64_t i = 0; i < size; ++i) {
        Data<Id>(*out_ids)[list * size + i] =
            i < runs.count ? own[runs.order[runs.starts[i]]] : height;
      }
      if (columns == 0) continue;
      if (runs.count > size) {
        std::memset(sums, 0xff, size * all.RowBytes());  // a NaN of either width
      } else {
        all.List(list).Sum(pool, runs, [](int64_t i) { return i; }, TypeOf(*out), sums);
        Zero(pool, sums + runs.count * all.RowBytes(), (size - runs.count) * all.RowBytes());
      }
    }
  });
}

// As Merge of one list, but the result is the whole table. Sums in float may be rounded to 16 bits.
void BagBackward(Pool pool, ffi::RemainingArgs args, ffi::Result<ffi::AnyBuffer> out) {
  const int64_t height = Extent(*out, 0, 1);
  const Entries entries = EntriesOf(args, 1, Extent(*out, 1, Rank(*out)));
  Require(Widened(TypeOf(*out)) == Widened(entries.type), "a buffer has the wrong dtype");
  Zero(pool, Data<char>(*out), out->size_bytes());
  WithIdType(Argument(args, 0), [&](auto zero) {
    const auto* const ids = Data<decltype(zero)>(Argument(args, 0));
    Runs runs(ids, entries.size, height);
    const auto place = [&](int64_t i) { return ids[runs.order[runs.starts[i]]]; };
    entries.Sum(pool, runs, place, TypeOf(*out), Data<char>(*out));
  });
}

// out[i] = the sum over j of weights[i][j] * table[ids[i][j]]. Ids out of range are skipped.
void Bag(Pool pool, ffi::AnyBuffer table, ffi::AnyBuffer ids, ffi::AnyBuffer weights,
         ffi::Result<ffi::AnyBuffer> out) {
  const Type type = TypeOf(table);
  const int64_t height = Extent(table, 0, 1), columns = Extent(table, 1, Rank(table));
  const int64_t bags = Extent(ids, 0, Rank(ids) - 1), bag = Extent(ids, Rank(ids) - 1, Rank(ids));
  const int64_t bag_bytes = bag * columns * SizeOf(type), some = ItemsPerTask(bag_bytes);
  WithIdType(ids, [&](auto id) {
    WithWide(type, [&](auto zero) {
      using T = decltype(zero);
      const T* const all = Checked<T>(weights, bags * bag);
      T* const sums = Checked<T>(*out, bags * columns);
      ParallelFor(pool, CeilDiv(bags, some), bags * bag_bytes, [&](int64_t task) {
        const auto picks = Scratch<int64_t>(bag);
        const auto kept = Scratch<T>(bag);
        for (int64_t i = task * some; i < std::min(bags, (task + 1) * some); ++i) {
          int64_t count = 0;
          for (int64_t j = i * bag; j < (i + 1) * bag; ++j) {
            picks[count] = Data<decltype(id)>(ids)[j], kept[count] = all[j];
            count += InTable(picks[count], height);
          }
          ActiveLoops().sum_picked(type, table.untyped_data(), columns, picks.get(), kept.get(),
                                   count, sums + i * columns);
        }
      });
    });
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
      if (!InTable(id, height)) continue;
      std::memmove(Advance(out->untyped_data(), type, id * columns),
                   Advance(values.untyped_data(), type, i * columns), columns * SizeOf(type));
    }
  });
}

}  // namespace

JAXNORMS_HANDLER(
    jaxnorms_set_rows, SetRows,
    .Arg<ffi::AnyBuffer>().Arg<ffi::AnyBuffer>().Arg<ffi::AnyBuffer>().Ret<ffi::AnyBuffer>());

JAXNORMS_HANDLER(
    jaxnorms_merge, Merge,
    .RemainingArgs().Ret<ffi::AnyBuffer>().Ret<ffi::AnyBuffer>().Attr<int64_t>("height"));
JAXNORMS_HANDLER(jaxnorms_bag_backward, BagBackward, .RemainingArgs().Ret<ffi::AnyBuffer>());
JAXNORMS_HANDLER(
    jaxnorms_bag, Bag,
    .Arg<ffi::AnyBuffer>().Arg<ffi::AnyBuffer>().Arg<ffi::AnyBuffer>().Ret<ffi::AnyBuffer>());

}  // namespace jaxnorms
