// Writes the candidates that a query ends with, and searches again where they cannot be trusted.
#pragma once

#include <algorithm>
#include <cmath>
#include <limits>

#include "search_problem.h"

namespace jaxnorms {

template <class T>
class SearchResults {
 public:
  using Entry = Candidate<T>;

  explicit SearchResults(const SearchProblem<T>& problem) : p_(problem) {}

  // Writes the best k of a query's `count` candidates. A place that no point takes has index -1.
  void Finish(const SearchSet<T>& set, int64_t query, Entry* entries, int64_t count) {
    // Among a few centres, the steps below would take longer than the search.
    if (count == 1 && entries->Taken() && !Outside(*entries) && set.scale == 1) {
      return Write(set.first_result + query, entries);
    }
    if (count > k_) std::nth_element(entries, entries + k_, entries + count);
    std::sort(entries, entries + k_);
    const T* const x = set.queries + query * depth_;
    if (!entries->Taken() && HasNan(x, depth_)) {  // it gets the first usable points
      for (int32_t i = 0, taken = 0; i < p_.m && taken < k_; ++i) {
        if (!set.Allows(query, i) || HasNan(Point(set, i), depth_)) continue;
        entries[taken++] = {std::numeric_limits<T>::quiet_NaN(), i};
      }
      return Write(set.first_result + query, entries);
    }
    const auto doubtful = [&](const Entry& entry) {
      return Outside(entry) && !std::equal(x, x + depth_, Point(set, entry.index));
    };
    // A query that its set's scale has made infinite can have missed any point.
    const bool lost = set.scale > 1 && !IsFinite(x, set.scale);
    if (p_.term == Term::kSquare && !p_.unit &&
        (lost || std::any_of(entries, entries + k_, doubtful)) && IsFinite(x)) {
      return SearchAgain(set, query, entries, lost);
    }
    Write(set.first_result + query, entries, set.scale);
  }

  // Between the parts of a search, a query's heap waits where its results will be.
  void Park(const SearchSet<T>& set, int64_t query, const Entry* heap) const {
    for (int64_t i = 0, at = (set.first_result + query) * k_; i < k_; ++i, ++at) {
      Data<T>(p_.distances)[at] = heap[i].key, Data<int32_t>(p_.indices)[at] = heap[i].index;
    }
  }

  void Resume(const SearchSet<T>& set, int64_t query, Entry* heap) const {
    for (int64_t i = 0, at = (set.first_result + query) * k_; i < k_; ++i, ++at) {
      heap[i] = {Data<T>(p_.distances)[at], Data<int32_t>(p_.indices)[at]};
    }
  }

 private:
  const T* Point(const SearchSet<T>& set, int64_t i) const {
    return p_.y.Read(set.first_point + i, 1, room_.get());
  }

  // Writes the best k of a query, some of whose `entries` have squares that left the range.
  void SearchAgain(const SearchSet<T>& set, int64_t query, Entry* entries, bool lost) {
    const auto heap = Scratch<Candidate<Unbounded>>(k_);
    std::fill_n(heap.get(), k_, Candidate<Unbounded>::None());
    const auto measure = [&](int32_t i) {
      const Squares squares(set.queries + query * depth_, Point(set, i), depth_);
      Offer(heap.get(), k_, {Unbounded(p_.Key(T(squares.sum)), squares.scale), i});
    };
    // An entry that was in range keeps its distance, as it would have with a smaller k.
    int64_t finite = 0;
    for (const Entry* entry = entries; entry < entries + k_ && entry->Taken(); ++entry) {
      if (Outside(*entry)) measure(entry->index);
      else Offer(heap.get(), k_, {Unbounded(entry->key, set.scale), entry->index});
      finite += IsFinite(Point(set, entry->index));
    }
    // A point that was not chosen may have tied with the last entry, if that is out of range. It
    // cannot win if it is only padding, so a set of few finite points is not read again.
    if (lost || (Outside(entries[k_ - 1]) && (finite == k_ || finite < FinitePoints(set)))) {
      std::sort(entries, entries + k_, [](Entry a, Entry b) { return a.index < b.index; });
      for (int32_t i = 0, chosen = 0; i < p_.m; ++i) {
        if (chosen < k_ && entries[chosen].index == i) ++chosen;
        else if (set.Allows(query, i)) measure(i);
      }
    }
    std::sort(heap.get(), heap.get() + k_);
    Write(set.first_result + query, heap.get());
  }

  static bool Outside(const Entry& entry) {
    return entry.Taken() && Range(kTypeOf<T>).Outside(entry.key);
  }

  bool IsFinite(const T* point, T scale = 1) const {
    return std::all_of(point, point + depth_, [=](T v) { return std::isfinite(v * scale); });
  }

  // How many of a set's points are finite, and not masked for all of its queries.
  int64_t FinitePoints(const SearchSet<T>& set) {
    if (counted_set_ == set.first_result) return finite_points_;
    counted_set_ = set.first_result, finite_points_ = 0;
    for (int64_t i = 0; i < p_.m; ++i) finite_points_ += set.Usable(i) && IsFinite(Point(set, i));
    return finite_points_;
  }

  // The keys are of points that were multiplied by `scale`.
  template <class AnyKey>
  void Write(int64_t row, const Candidate<AnyKey>* sorted, T scale = 1) const {
    const double back = 1 / double{scale}, again = p_.root ? 1 : back;
    for (int64_t i = 0; i < k_; ++i) {
      Data<int32_t>(p_.indices)[row * k_ + i] = sorted[i].Taken() ? sorted[i].index : -1;
      Data<T>(p_.distances)[row * k_ + i] = Distance(sorted[i].key) * back * again;
    }
  }

  T Distance(T key) const { return p_.root ? std::sqrt(key) : key; }
  T Distance(Unbounded key) const { return p_.root ? key.Root() : key.Value(); }

  const SearchProblem<T>& p_;
  const int64_t depth_ = p_.depth, k_ = p_.k;
  const ScratchArray<T> room_ = p_.y.Room(depth_);
  int64_t counted_set_ = -1, finite_points_ = 0;  // what FinitePoints last worked out
};

}  // namespace jaxnorms
