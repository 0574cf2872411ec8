// What Python calls directly: above all, the choice of the instruction set.
#include <algorithm>
#include <atomic>

#ifdef __x86_64__
#include <cpuid.h>
#endif

#include "loops.h"
#include "scratch.h"

namespace jaxnorms {
namespace {

std::atomic<const Loops*> active{&baseline_loops};

#ifdef __x86_64__
// This asks the processor itself, since in a build by Zig __builtin_cpu_supports is always false.
int BestLevel() {
  const auto has = [](unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; };
  unsigned a, b, c, d;
  if (!__get_cpuid(1, &a, &b, &c, &d) || !has(c, bit_OSXSAVE | bit_FMA | bit_F16C)) return 0;
  if (!__get_cpuid_count(7, 0, &a, &b, &c, &d)) return 0;
  // The system must also save the wider registers when it switches threads.
  constexpr unsigned kAvxRegisters = 0x06, kAvx512Registers = 0xe6;
  unsigned saved;
  asm volatile("xgetbv" : "=a"(saved), "=d"(d) : "c"(0));
  if (!has(b, bit_AVX2) || !has(saved, kAvxRegisters)) return 0;
  const unsigned avx512 = bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL;
  return has(b, avx512) && has(saved, kAvx512Registers) ? 2 : 1;
}
#endif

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
  const int level = std::min(cap, BestLevel());
  active = level == 2 ? &avx512_loops : level == 1 ? &avx2_loops : &baseline_loops;
  return level;
#else
  return 0;
#endif
}

}  // namespace jaxnorms
