cmake_minimum_required(VERSION 3.18)
project(jaxnorms LANGUAGES CXX)

set(JAXNORMS_SANITIZE "" CACHE STRING "Value for -fsanitize, such as address,undefined")

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
add_compile_options(-Wall -Wextra -ffp-contract=fast -fno-math-errno -fno-trapping-math)
# GCC may otherwise split the multiply-adds of some loops, which would then round unlike the others.
add_compile_options($<$<CXX_COMPILER_ID:GNU>:--param=avoid-fma-max-bits=0>)
if(JAXNORMS_SANITIZE)  # optimising the instrumented loops takes longer than it saves in the tests
  add_compile_options(-fsanitize=${JAXNORMS_SANITIZE} -fno-sanitize-recover=all -g1 -O0)
  add_link_options(-fsanitize=${JAXNORMS_SANITIZE})
endif()

include(CheckCXXSymbolExists)
include(CheckLinkerFlag)
find_package(Threads REQUIRED)
find_package(Python REQUIRED COMPONENTS Interpreter)
execute_process(
  COMMAND ${Python_EXECUTABLE} -c "import jaxlib; print(jaxlib.__path__[0])"
  OUTPUT_VARIABLE JAXLIB_DIR OUTPUT_STRIP_TRAILING_WHITESPACE)

add_library(
  jaxnorms MODULE
  channels.cc clipped_sum.cc distance.cc isa.cc layer.cc powers.cc reduce.cc rows.cc search.cc)
# XLA's headers take longer to compile than most handlers, so all share one unit.
set_target_properties(jaxnorms PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
target_include_directories(jaxnorms SYSTEM PRIVATE ${JAXLIB_DIR}/include)
target_link_libraries(jaxnorms PRIVATE Threads::Threads)

# The system's C++ runtime may be older than the compiler's, so the library takes its own copy where
# the compiler has one. It exports only its own names, so that no other library binds to that copy.
if(CMAKE_SYSTEM_NAME STREQUAL "Linux" AND NOT JAXNORMS_SANITIZE)
  file(WRITE ${CMAKE_BINARY_DIR}/exports.map "{ global: jaxnorms_*; local: *; };")
  target_link_options(jaxnorms PRIVATE LINKER:--version-script=${CMAKE_BINARY_DIR}/exports.map
                                       LINKER:--gc-sections)
  check_linker_flag(CXX -static-libstdc++ HAS_STATIC_RUNTIME)
  if(HAS_STATIC_RUNTIME)
    target_link_options(jaxnorms PRIVATE -static-libstdc++)
  endif()
endif()

# The loader refuses a library whose sources are not the ones beside it.
file(GLOB sources CONFIGURE_DEPENDS *.cc *.h)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${sources})
foreach(source ${sources})
  file(SHA256 ${source} digest)
  string(APPEND digests ${digest})
endforeach()
string(SHA256 digest ${digests})
target_compile_definitions(jaxnorms PRIVATE JAXNORMS_SOURCES=jaxnorms_sources_${digest})

# The loops are compiled once for each instruction set, and isa.cc picks one at run time.
function(add_loops isa sources)
  foreach(source ${sources})
    add_library(${isa}_${source} OBJECT ${source}.cc)
    target_compile_definitions(${isa}_${source} PRIVATE JAXNORMS_LOOPS=${isa}_${source})
    target_compile_options(${isa}_${source} PRIVATE ${ARGN})
    target_link_libraries(jaxnorms PRIVATE ${isa}_${source})
  endforeach()
endfunction()

check_cxx_symbol_exists(__x86_64__ "" FOR_X86_64)  # the target may not be this machine's processor
check_cxx_symbol_exists(__aarch64__ "" FOR_ARM64)
if(FOR_X86_64)
  set(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mf16c)
  add_loops(avx2 "loops;screen_loops" -mavx2 -mfma -mf16c)
  add_loops(avx512 "loops;screen_loops" ${avx512})
  add_loops(avx512vnni screen_loops ${avx512} -mavx512vnni)
else()
  add_loops(baseline "loops;screen_loops")
endif()
if(FOR_ARM64 AND CMAKE_SYSTEM_NAME STREQUAL "Linux")  # Apple's baseline has these products
  # GCC's intrinsics need the architecture's name, which Zig's Clang does not take.
  add_loops(dotprod screen_loops
            $<IF:$<CXX_COMPILER_ID:GNU>,-march=armv8.2-a+dotprod,-mcpu=generic+dotprod>)
  target_compile_definitions(jaxnorms PRIVATE JAXNORMS_DOTPROD)
endif()

install(TARGETS jaxnorms LIBRARY DESTINATION jaxnorms/_native)
