// The innermost loops of a copy. The compiler vectorises the portable ones: once for the build's
// own target (NEON on ARM), and on x86 once more for AVX2, which is chosen at run time.
#pragma once

#include "convert/cast.h"

namespace h5feed {

// Whether the AVX2 loops are in use. Tests turn them off, to check the portable loops too.
bool vector_loops();
void use_vector_loops(bool use);

#ifdef __x86_64__
template <auto Kernel, class Result, class... Arguments>
__attribute__((target("avx2"), flatten)) Result with_avx2(Arguments... arguments) {
  return Kernel(arguments...);
}
#endif

// The kernel as it is compiled for this CPU.
template <auto Kernel>
decltype(Kernel) best() {
#ifdef __x86_64__
  if (vector_loops()) return with_avx2<Kernel>;
#endif
  return Kernel;
}

// Copies `count` pieces of `size` bytes, with a stride on each side.
using Move = void (*)(const std::byte* from, int64_t from_step, std::byte* to, int64_t to_step,
                      int64_t count, int64_t size);
Move move_kernel(int64_t size, int64_t from_step, int64_t to_step);

// Converts `count` packed values. Returns whether any does not fit the target type.
using Convert = bool (*)(const std::byte* from, std::byte* to, int64_t count);
Convert convert_kernel(Type from, Type to);
// Reverses the bytes of each value. It also works in place.
Convert swap_kernel(Type type);

// Computes (value + offset) * scale in place. `step` is the stride in the offsets and scales.
using Affine = void (*)(std::byte* values, const std::byte* offsets, const std::byte* scales,
                        int64_t step, int64_t count);
Affine affine_kernel(Type type);

// Unpacks `count` values in place.
using Unpack = void (*)(std::byte* values, const Packing& packing, int64_t count);
Unpack unpack_kernel(Type type);

// Puts NaN in `values` wherever the packing's `stored_limits` rule out the stored value in `from`.
using Mask = void (*)(const std::byte* from, std::byte* values, const Packing& packing,
                      int64_t count);
Mask mask_kernel(Type from, Type type, const Packing& packing);

// Whether any of `count` doubles is not a whole number.
bool has_fraction(const std::byte* values, int64_t count);

// Loads, converts, unpacks, scales and stores `rows` of one `line` each, without leaving the
// registers. Returns whether any value does not fit the target type.
using Fused = bool (*)(const Cast& cast, const Packing& packing, const Loop& rows, const Loop& line,
                       const std::byte* from, std::byte* to, int64_t scale);
// Null where there is no such loop for these types and strides.
Fused fused_kernel(const Cast& cast, const Packing& packing, const Loop& line);

// Like memcpy, but writes past the CPU's cache.
void stream(std::byte* to, const std::byte* from, size_t size);

}  // namespace h5feed
