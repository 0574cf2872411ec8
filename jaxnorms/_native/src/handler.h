// What every FFI handler needs: checked access to buffers, and errors that reach Python.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>

#include "loops.h"
#include "pages.h"
#include "parallel.h"
#include "scratch.h"
#include "xla/ffi/api/ffi.h"

namespace jaxnorms {

namespace ffi = xla::ffi;

inline void Require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

// Of a handler's arguments, only the results need preparing.
template <class Other>
void Prepare(Other&) {}

inline void Prepare(ffi::Result<ffi::AnyBuffer>& result) {
  PreferHugePages(result->untyped_data(), result->size_bytes());
}

inline void Prepare(ffi::RemainingRets& results) {
  for (size_t i = 0; i < results.size(); ++i) {
    if (auto result = results.get<ffi::AnyBuffer>(i); result.has_value()) Prepare(*result);
  }
}

// Runs a handler's body, and turns a failed check or allocation into an error.
template <auto kBody>
struct Guarded;

template <class... Args, void (*kBody)(Pool, Args...)>
struct Guarded<kBody> {
  static ffi::Error Call(ffi::ThreadPool pool, Args... args) {
    try {
      (Prepare(args), ...);
      kBody(&pool, args...);
      return ffi::Error::Success();
    } catch (const std::exception& error) {
      return ffi::Error::InvalidArgument(std::string("jaxnorms: ") + error.what());
    }
  }
};

// Exports `body` under `name`. `binding` lists its arguments, apart from the pool.
#define JAXNORMS_HANDLER(name, body, binding)                                                      \
  extern "C" __attribute__((visibility("default"))) XLA_FFI_Error* name(XLA_FFI_CallFrame* frame); \
  XLA_FFI_DEFINE_HANDLER_SYMBOL(name, Guarded<body>::Call,                                         \
                                ffi::Ffi::Bind().Ctx<ffi::ThreadPool>() binding)

inline ffi::AnyBuffer Argument(const ffi::RemainingArgs& args, size_t i) {
  const auto buffer = args.get<ffi::AnyBuffer>(i);
  Require(i < args.size() && buffer.has_value(), "an operand is missing");
  return *buffer;
}

inline ffi::AnyBuffer Result(const ffi::RemainingRets& rets, size_t i) {
  auto buffer = rets.get<ffi::AnyBuffer>(i);
  Require(buffer.has_value(), "a result is missing");
  return **buffer;
}

template <class T>
T Attribute(const ffi::Dictionary& attributes, const char* name) {
  const auto value = attributes.get<T>(name);
  Require(value.has_value(), "an attribute is missing");
  return *value;
}

inline Type TypeOf(const ffi::AnyBuffer& buffer) {
  switch (buffer.element_type()) {
    case ffi::F16: return Type::kF16;
    case ffi::BF16: return Type::kBF16;
    case ffi::F32: return Type::kF32;
    case ffi::F64: return Type::kF64;
    default: throw std::invalid_argument("the dtype must be float16, bfloat16, float32 or float64");
  }
}

inline Type Widened(Type type) { return type == Type::kF64 ? Type::kF64 : Type::kF32; }

// Calls f with a zero of the C++ type that `type` is computed in.
template <class F>
auto WithWide(Type type, F f) {
  return type == Type::kF64 ? f(double{}) : f(float{});
}

inline int64_t SizeOf(Type type) {
  constexpr int64_t sizes[] = {2, 2, 4, 8, 1, 1};
  return sizes[static_cast<int>(type)];
}

inline int64_t Rank(const ffi::AnyBuffer& buffer) { return buffer.dimensions().size(); }

// The number of elements in the axes [first, last).
inline int64_t Extent(const ffi::AnyBuffer& buffer, int64_t first, int64_t last) {
  Require(0 <= first && first <= last && last <= Rank(buffer), "an operand has too few axes");
  int64_t extent = 1;
  for (int64_t i = first; i < last; ++i) extent *= buffer.dimensions()[i];
  return extent;
}

inline void RequireArray(const ffi::AnyBuffer& buffer, Type type, int64_t size) {
  Require(TypeOf(buffer) == type, "a buffer has the wrong dtype");
  Require(Extent(buffer, 0, Rank(buffer)) == size, "a buffer has the wrong size");
}

template <class T>
T* Data(const ffi::AnyBuffer& buffer) {
  return static_cast<T*>(buffer.untyped_data());
}

// The data of a float32 or float64 buffer that must have `size` elements.
template <class T>
T* Checked(const ffi::AnyBuffer& buffer, int64_t size) {
  RequireArray(buffer, sizeof(T) == 8 ? Type::kF64 : Type::kF32, size);
  return Data<T>(buffer);
}

// The address of element `index` of an array of `type`.
inline void* Advance(const void* array, Type type, int64_t index) {
  return static_cast<char*>(const_cast<void*>(array)) + index * SizeOf(type);
}

}  // namespace jaxnorms
