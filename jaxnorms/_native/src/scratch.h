// Memory that a handler needs for a while. XLA does not see it, so the benchmarks ask for its peak.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <new>

#include "pages.h"

namespace jaxnorms {

inline std::atomic<int64_t> scratch_bytes{0}, scratch_peak{0};

constexpr std::align_val_t kCacheLine{64};

struct FreeScratch {
  int64_t bytes;
  void operator()(void* p) const {
    operator delete(p, kCacheLine);
    scratch_bytes -= bytes;
  }
};

template <class T>
using ScratchArray = std::unique_ptr<T[], FreeScratch>;

// Uninitialised, and aligned so that no vector straddles two cache lines.
template <class T>
ScratchArray<T> Scratch(int64_t size) {
  if (size == 0) return nullptr;
  const int64_t bytes = size * sizeof(T);
  T* const data = static_cast<T*>(operator new(bytes, kCacheLine));
  PreferHugePages(data, bytes);
  const int64_t live = scratch_bytes += bytes;
  for (int64_t peak = scratch_peak;
       peak < live && !scratch_peak.compare_exchange_weak(peak, live);) {
  }
  return {data, {bytes}};
}

}  // namespace jaxnorms
