// What Python calls directly: above all, the choice of the instruction set.
#include <atomic>

#ifdef __x86_64__
#include <cpuid.h>
#elif defined(JAXNORMS_DOTPROD) && defined(__linux__)
#include <sys/auxv.h>
#endif

#include "loops.h"
#include "scratch.h"

namespace jaxnorms {
namespace {

// These are indices into ISAS in library.py.
enum Level { kBaseline, kDotProd, kAvx2, kAvx512, kAvx512Vnni };

struct InstructionSet {
  Level level;
  const Loops* loops;
  const ScreenLoops* screen_loops;
};

// Some levels add nothing but products of bytes, which only the screen uses.
const InstructionSet kBuilt[] = {
#ifdef __x86_64__
    {kAvx2, &avx2_loops, &avx2_screen_loops},
    {kAvx512, &avx512_loops, &avx512_screen_loops},
    {kAvx512Vnni, &avx512_loops, &avx512vnni_screen_loops},
#else
    {kBaseline, &baseline_loops, &baseline_screen_loops},
#endif
#ifdef JAXNORMS_DOTPROD
    {kDotProd, &baseline_loops, &dotprod_screen_loops},
#endif
};

std::atomic<const InstructionSet*> active{kBuilt};

#ifdef __x86_64__
// This asks the processor itself, since in a build by Zig __builtin_cpu_supports is always false.
Level BestLevel() {
  const auto has = [](unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; };
  unsigned a, b, c, d;
  if (!__get_cpuid(1, &a, &b, &c, &d) || !has(c, bit_OSXSAVE | bit_FMA | bit_F16C))
    return kBaseline;
  if (!__get_cpuid_count(7, 0, &a, &b, &c, &d)) return kBaseline;
  // The system must also save the wider registers when it switches threads.
  constexpr unsigned kAvxRegisters = 0x06, kAvx512Registers = 0xe6;
  unsigned saved;
  asm volatile("xgetbv" : "=a"(saved), "=d"(d) : "c"(0));
  if (!has(b, bit_AVX2) || !has(saved, kAvxRegisters)) return kBaseline;
  const unsigned avx512 = bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL;
  if (!has(b, avx512) || !has(saved, kAvx512Registers)) return kAvx2;
  return has(c, bit_AVX512VNNI) ? kAvx512Vnni : kAvx512;
}
#elif defined(JAXNORMS_DOTPROD) && defined(__linux__)
Level BestLevel() { return getauxval(AT_HWCAP) & HWCAP_ASIMDDP ? kDotProd : kBaseline; }
#else
Level BestLevel() { return kBaseline; }
#endif

}  // namespace

const Loops& ActiveLoops() { return *active.load(std::memory_order_relaxed)->loops; }
const ScreenLoops& ActiveScreenLoops() {
  return *active.load(std::memory_order_relaxed)->screen_loops;
}

// Its name holds a hash of the sources, which the loader looks for.
extern "C" __attribute__((visibility("default"))) void JAXNORMS_SOURCES() {}

// The most scratch that was in use at once since the last call, in bytes.
extern "C" __attribute__((visibility("default"))) int64_t jaxnorms_scratch_peak() {
  return scratch_peak.exchange(0);
}

// Switches to the best level that the processor has, up to `cap`, and returns that level. It is -1
// if there is none, as on x86-64 without AVX2.
extern "C" __attribute__((visibility("default"))) int jaxnorms_select_isa(int cap) {
  const InstructionSet* best = nullptr;
  for (const InstructionSet& built : kBuilt) {
    if (built.level <= cap && built.level <= BestLevel()) best = &built;
  }
  if (best) active = best;
  return best ? best->level : -1;
}

}  // namespace jaxnorms
