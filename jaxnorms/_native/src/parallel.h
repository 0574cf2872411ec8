// Runs numbered tasks on XLA's thread pool.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <memory>
#include <new>
#include <thread>

#include "xla/ffi/api/ffi.h"

namespace jaxnorms {

// Null means the calling thread alone.
using Pool = xla::ffi::ThreadPool*;

// A thread is worth waking for about this much reading, or work that takes as long.
constexpr int64_t kBytesPerThread = 512 << 10;

inline int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }

// How many of some items to give a task, so that it reads enough to be worth handing out.
inline int64_t ItemsPerTask(int64_t item_bytes) { return CeilDiv(64 << 10, item_bytes + 1); }

// Calls task(0) ... task(count - 1), which may fail only to allocate. Callers cut work into tasks
// by shape alone, so results do not depend on the number of threads. The calling thread takes tasks
// too, and waits only for those that another thread has begun: a busy pool cannot deadlock it.
template <class Task>
void ParallelFor(Pool pool, int64_t count, int64_t bytes, const Task& task) {
  int64_t threads = pool ? std::min(count, bytes / kBytesPerThread) : 1;
  if (threads > 1) threads = std::min(threads, pool->num_threads());
  if (threads <= 1) {
    for (int64_t i = 0; i < count; ++i) task(i);
    return;
  }
  // A helper may start after this function has returned. It then finds no task left, and touches
  // nothing but the counters that it co-owns.
  struct Counters {
    std::atomic<int64_t> next{0}, done{0};
    std::atomic<bool> failed{false};
  };
  const auto counters = std::make_shared<Counters>();
  auto work = [counters, count, task = &task] {
    int64_t done = 0;
    for (int64_t i; (i = counters->next.fetch_add(1, std::memory_order_relaxed)) < count; ++done) {
      try {
        (*task)(i);
      } catch (const std::bad_alloc&) {
        counters->failed = true;
      }
    }
    counters->done.fetch_add(done, std::memory_order_release);
  };
  for (int64_t i = 1; i < threads; ++i) pool->Schedule(decltype(work)(work));
  work();
  while (counters->done.load(std::memory_order_acquire) < count) std::this_thread::yield();
  if (counters->failed) throw std::bad_alloc();
}

}  // namespace jaxnorms
