// The k nearest points of each query. This file cuts a search into tasks. Ties go by index, so
// unlike a sum the result does not depend on how the work is cut.
#include <algorithm>

#include "parallel.h"
#include "scanner.h"
#include "search_results.h"
#include "tree.h"

namespace jaxnorms {
namespace {

int64_t Threads(Pool pool) { return std::max<int64_t>(1, pool->num_threads()); }

// A task takes a block of queries through a stretch of the points.
template <class T>
void SearchByScanning(Pool pool, const SearchProblem<T>& p) {
  using Entry = Candidate<T>;
  const int64_t n = p.n, k = p.k;
  const int64_t work = p.sets * p.m * (n * (p.depth + 4) + p.depth * 4) + p.queries.size_bytes();
  // Each block rounds the points again for its screen, and each stretch starts without bounds.
  const bool screened = Screen::Pays(p, n);
  const int64_t tasks_per_thread = screened ? 1 : 4;
  const int64_t tasks =
      std::clamp<int64_t>(work / kBytesPerThread, 1, Threads(pool) * tasks_per_thread);
  const int64_t least_blocks = CeilDiv(n, Scanner<T>::MostQueries(p));
  // A stretch of points is worth its own heaps only if it is far longer than they are. Under a
  // screen, it must also save more in rounding than its queries spend on finding bounds again.
  const int64_t least_stretch = k * (screened ? 8 * CeilDiv(n, least_blocks) : 256);
  const int64_t stretches =
      std::clamp<int64_t>(p.m / least_stretch, 1, CeilDiv(tasks, p.sets * least_blocks));
  // Whole rounds of tasks leave no thread idle at the end.
  const int64_t round = CeilDiv(tasks, p.sets * stretches);
  const int64_t wanted = CeilDiv(least_blocks, round) * round;
  const int64_t block = std::min(n, CeilDiv(n, wanted * p.width) * p.width);
  const int64_t blocks = CeilDiv(n, block);
  const int64_t items = p.sets * blocks * stretches, some = ItemsPerTask(work / items);
  const auto parts = Scratch<Entry>(stretches > 1 ? p.sets * n * stretches * k : 0);

  ParallelFor(pool, CeilDiv(items, some), work, [&](int64_t task) {
    Scanner<T> scanner(p, block);
    SearchResults<T> results(p);
    const auto heaps = Scratch<Entry>(block * k);
    for (int64_t item = task * some; item < std::min(items, (task + 1) * some); ++item) {
      const int64_t stretch = item % stretches, b = item / stretches / blocks;
      const int64_t first = item / stretches % blocks * block, count = std::min(block, n - first);
      const SearchSet<T> set = p.SetAt(b);
      std::fill_n(heaps.get(), count * k, Entry::None());
      scanner.Scan(set, first, count, p.m * stretch / stretches, p.m * (stretch + 1) / stretches,
                   heaps.get());
      for (int64_t i = 0; i < count; ++i) {
        if (!parts) results.Finish(set, first + i, &heaps[i * k], k);
        else std::copy_n(&heaps[i * k], k, &parts[((b * n + first + i) * stretches + stretch) * k]);
      }
    }
  });
  if (!parts) return;
  ParallelFor(pool, p.sets * blocks, p.sets * n * stretches * k * 256, [&](int64_t item) {
    SearchResults<T> results(p);
    const int64_t b = item / blocks, first = item % blocks * block;
    const SearchSet<T> set = p.SetAt(b);
    for (int64_t i = first; i < std::min(n, first + block); ++i) {
      results.Finish(set, i, &parts[(b * n + i) * stretches * k], stretches * k);
    }
  });
}

// Offers the points [begin, end) to all of a set's queries, which follows any earlier points.
template <class T>
void SearchOneTree(Pool pool, const SearchProblem<T>& p, const SearchSet<T>& set, int64_t begin,
                   int64_t end) {
  using Entry = Candidate<T>;
  const Tree<T> tree(pool, p, set, begin, end);
  const int64_t k = p.k, block = Scanner<T>::MostQueries(p);
  // A scan takes a panel in a fraction of the time, so it wins unless the tree skips most of them.
  const int64_t fair_share = CeilDiv(end - begin, 4 * p.width);
  ParallelFor(pool, CeilDiv(p.n, block), p.n * 4096, [&](int64_t task) {
    const int64_t first = task * block, count = std::min(block, p.n - first);
    SearchResults<T> results(p);
    const auto heaps = Scratch<Entry>(count * k);
    std::fill_n(heaps.get(), count * k, Entry::None());
    for (int64_t i = 0; begin > 0 && i < count; ++i) results.Resume(set, first + i, &heaps[i * k]);
    int64_t done = 0, visited = 0;
    for (; done < count && visited <= (done + 8) * fair_share; ++done) {
      visited += tree.Search(first + done, &heaps[done * k]);
    }
    measured_pairs += visited * p.width;
    if (done < count) {
      Scanner<T>(p, count).Scan(set, first + done, count - done, begin, end, &heaps[done * k]);
    }
    for (int64_t i = 0; i < count; ++i) {
      if (end < p.m) results.Park(set, first + i, &heaps[i * k]);
      else results.Finish(set, first + i, &heaps[i * k], k);
    }
  });
}

template <class T>
void SearchByTrees(Pool pool, const SearchProblem<T>& p) {
  const int64_t parts = CeilDiv(p.m, Tree<T>::MostPoints(p));
  // Many small sets take a thread each. Otherwise the threads share one tree at a time.
  const bool apart = p.sets >= Threads(pool) && p.m * Threads(pool) <= Tree<T>::MostPoints(p);
  ParallelFor(apart ? pool : nullptr, p.sets, p.sets * p.n * 4096, [&](int64_t b) {
    const SearchSet<T> set = p.SetAt(b);
    for (int64_t part = 0; part < parts; ++part) {
      SearchOneTree(apart ? nullptr : pool, p, set, p.m * part / parts, p.m * (part + 1) / parts);
    }
  });
}

void Nearest(Pool pool, ffi::AnyBuffer queries, ffi::AnyBuffer points, ffi::AnyBuffer where,
             ffi::AnyBuffer query_labels, ffi::AnyBuffer point_labels,
             ffi::Result<ffi::AnyBuffer> indices, ffi::Result<ffi::AnyBuffer> distances,
             int64_t term, bool root, bool unit) {
  WithWide(TypeOf(queries), [&](auto zero) {
    using T = decltype(zero);
    const SearchProblem<T> problem({queries, points, where, query_labels, point_labels, *indices,
                                    *distances, PairTermOf(term), root, unit});
    if (problem.sets * problem.n * problem.k == 0) return;
    Tree<T>::Pays(problem) ? SearchByTrees(pool, problem) : SearchByScanning(pool, problem);
  });
}

}  // namespace

// How many pairs the searches since the last call could not rule out without measuring them.
extern "C" __attribute__((visibility("default"))) int64_t jaxnorms_measured_pairs() {
  return measured_pairs.exchange(0);
}

JAXNORMS_HANDLER(jaxnorms_nearest, Nearest,
                 .Arg<ffi::AnyBuffer>()
                     .Arg<ffi::AnyBuffer>()
                     .Arg<ffi::AnyBuffer>()
                     .Arg<ffi::AnyBuffer>()
                     .Arg<ffi::AnyBuffer>()
                     .Ret<ffi::AnyBuffer>()
                     .Ret<ffi::AnyBuffer>()
                     .Attr<int64_t>("term")
                     .Attr<bool>("root")
                     .Attr<bool>("unit"));

}  // namespace jaxnorms
