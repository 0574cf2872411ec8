// What Python calls directly: above all, the choice of the instruction set.
#include <atomic>

#include "loops.h"
#include "scratch.h"

namespace jaxnorms {
namespace {

std::atomic<const Loops*> active{&baseline_loops};

}  // namespace

const Loops& ActiveLoops() { return *active.load(std::memory_order_relaxed); }

// Its name holds a hash of the sources, which the loader looks for.
extern "C" __attribute__((visibility("default"))) void JAXNORMS_SOURCES() {}

// The most scratch that was in use at once since the last call, in bytes.
extern "C" __attribute__((visibility("default"))) int64_t jaxnorms_scratch_peak() {
  return scratch_peak.exchange(0);
}

// Switches to the best level that the processor has, up to `cap`, and returns that level.
// Levels are indices into ISAS in library.py.
extern "C" __attribute__((visibility("default"))) int jaxnorms_select_isa(
    [[maybe_unused]] int cap) {
#ifdef __x86_64__
  // Every processor with AVX2 has F16C, which older compilers cannot ask about.
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  const int level = cap >= 2 && avx512 ? 2 : cap >= 1 && avx2 ? 1 : 0;
  active = level == 2 ? &avx512_loops : level == 1 ? &avx2_loops : &baseline_loops;
  return level;
#else
  return 0;
#endif
}

}  // namespace jaxnorms
