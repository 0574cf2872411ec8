// Chooses the instruction set at run time.
#include <atomic>

#include "loops.h"

namespace jaxnorms {
namespace {

std::atomic<const Loops*> active{&baseline_loops};

}  // namespace

const Loops& ActiveLoops() { return *active.load(std::memory_order_relaxed); }

// Switches to the best level that the processor has, up to `cap`, and returns that level.
// Levels are indices into ISAS in __init__.py.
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
