// Asks for huge pages behind a large buffer that is about to be written.
#pragma once

#include <cstdint>

#ifdef __linux__
#include <sys/mman.h>
#endif

namespace jaxnorms {

// A large buffer is new memory on every run, and faulting it in 4 KB at a time takes longer than
// filling it. This is only advice, so it is harmless where huge pages are turned off.
inline void PreferHugePages([[maybe_unused]] void* data, [[maybe_unused]] int64_t bytes) {
#ifdef __linux__
  constexpr uintptr_t kHugePage = 2 << 20;
  if (bytes < int64_t{2 * kHugePage}) return;
  const auto address = reinterpret_cast<uintptr_t>(data);
  const uintptr_t begin = (address + kHugePage - 1) / kHugePage * kHugePage;
  const uintptr_t end = (address + bytes) / kHugePage * kHugePage;
  madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

}  // namespace jaxnorms
