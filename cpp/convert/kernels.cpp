#include "convert/kernels.h"

#include <algorithm>

#include "convert/numbers.h"
#include "runtime/error.h"

namespace h5feed {
namespace {

// A size that is known at compile time makes memcpy one instruction, and a known `Step` (from the
// source into a packed target) lets the loop be vectorised. Zero means that it is not known.
template <int64_t Size, int64_t Step = 0>
void move(const std::byte* __restrict from, int64_t from_step, std::byte* __restrict to,
          int64_t to_step, int64_t count, int64_t size) {
  using Word = std::conditional_t<Size == 1, uint8_t, std::conditional_t<Size == 2, Half, float>>;
  if constexpr (Step != 0) {
    for (int64_t i = 0; i < count; ++i) {
      const Word word = load<Word>(from + i * Step * Size);
      std::memcpy(to + i * Size, &word, Size);
    }
  } else {
#pragma GCC unroll 4
    for (int64_t i = 0; i < count; ++i) {
      std::memcpy(to + i * to_step, from + i * from_step, size_t(Size ? Size : size));
    }
  }
}

template <class Word>
void repeat(const std::byte* from, int64_t, std::byte* to, int64_t, int64_t count, int64_t) {
  const Word word = load<Word>(from);
  for (size_t i = 0; i < size_t(count); ++i) std::memcpy(to + i * sizeof word, &word, sizeof word);
}

// What is not asked for is left out by the compiler.
template <class To, class From, bool Stores, bool Checks>
bool convert_each(const std::byte* __restrict from, std::byte* __restrict to, int64_t count) {
  Misfit<From> misfit = 0;
  for (size_t i = 0; i < size_t(count); ++i) {
    const To value = convert<To>(load<From>(from + i * sizeof(From)), misfit);
    if (Stores) std::memcpy(to + i * sizeof(To), &value, sizeof(To));
  }
  return Checks && misfit != 0;
}

inline bool any_infinite_half(const std::byte* values, int64_t count) {
  uint16_t found = 0;
  for (size_t i = 0; i < size_t(count); ++i) {
    found |= uint16_t((load<uint16_t>(values + 2 * i) & 0x7FFF) == 0x7C00);
  }
  return found != 0;
}

// Where checking each value in full would slow the loop down, a cheaper test comes first.
template <class To, class From>
bool convert_all(const std::byte* __restrict from, std::byte* __restrict to, int64_t count) {
  constexpr bool from_float = std::is_floating_point_v<From>;
  if constexpr (std::is_integral_v<From> && std::is_integral_v<To>) {
    std::make_unsigned_t<From> bits = 0;
#pragma GCC unroll 2
    for (size_t i = 0; i < size_t(count); ++i) {
      const From value = load<From>(from + i * sizeof(From));
      const To result = To(value);
      bits |= above_least<To>(value);
      std::memcpy(to + i * sizeof(To), &result, sizeof(To));
    }
    return exceeds<To, From>(bits);
  } else if constexpr (from_float && std::is_integral_v<To> && sizeof(To) == 8) {
    // AVX2 can compare four such values at once, but converts them one by one.
    if (convert_each<To, From, false, true>(from, to, count)) return true;
    for (size_t i = 0; i < size_t(count); ++i) {
      const To value = To(load<From>(from + i * sizeof(From)));
      std::memcpy(to + i * sizeof(To), &value, sizeof(To));
    }
    return false;
  } else if constexpr (from_float && std::is_same_v<To, float> && sizeof(From) > 4) {
    uint32_t infinite = 0;
    for (size_t i = 0; i < size_t(count); ++i) {
      const float value = float(load<From>(from + i * sizeof(From)));
      infinite |= -uint32_t(std::fabs(value) == INFINITY);
      std::memcpy(to + i * sizeof value, &value, sizeof value);
    }
    return infinite && convert_each<To, From, false, true>(from, to, count);
  } else if constexpr (std::is_same_v<To, Half> && sizeof(From) > 2) {
    convert_each<To, From, true, false>(from, to, count);
    return any_infinite_half(to, count) && convert_each<To, From, false, true>(from, to, count);
  } else {
    return convert_each<To, From, true, true>(from, to, count);
  }
}

uint16_t swapped(uint16_t word) { return __builtin_bswap16(word); }
uint32_t swapped(uint32_t word) { return __builtin_bswap32(word); }
uint64_t swapped(uint64_t word) { return __builtin_bswap64(word); }
struct Words {
  uint64_t first, second;
};
Words swapped(Words words) { return {swapped(words.second), swapped(words.first)}; }

template <class Word, size_t Parts>
bool swap_all(const std::byte* from, std::byte* to, int64_t count) {
  for (size_t i = 0; i < size_t(count) * Parts; ++i) {
    const Word word = swapped(load<Word>(from + i * sizeof(Word)));
    std::memcpy(to + i * sizeof(Word), &word, sizeof(Word));
  }
  return false;
}

template <class Word>
Convert swap_for(bool complex) {
  return complex ? best<swap_all<Word, 2>>() : best<swap_all<Word, 1>>();
}

template <class To>
bool from_bfloat(const std::byte* from, std::byte* to, int64_t count) {
  if constexpr (std::is_same_v<To, BFloat>) return std::memcpy(to, from, size_t(count) * 2), false;
  constexpr int64_t kBlock = 256;
  uint32_t singles[kBlock];
  bool misfit = false;
  for (int64_t done = 0; done < count; done += kBlock) {
    const int64_t steps = std::min(kBlock, count - done);
    for (int64_t i = 0; i < steps; ++i)
      singles[i] = uint32_t{load<uint16_t>(from + 2 * (done + i))} << 16;
    misfit |= convert_all<To, float>(reinterpret_cast<std::byte*>(singles),
                                     to + done * int64_t{sizeof(To)}, steps);
  }
  return misfit;
}

template <class T>
void affine(std::byte* bytes, const std::byte* offset_bytes, const std::byte* scale_bytes,
            int64_t step, int64_t count) {
  T* __restrict values = reinterpret_cast<T*>(bytes);
  const T* offsets = reinterpret_cast<const T*>(offset_bytes);
  const T* scales = reinterpret_cast<const T*>(scale_bytes);
  if (step == 0) {
    for (int64_t i = 0; i < count; ++i) values[i] = (values[i] + *offsets) * *scales;
  } else if (step == 1) {
    for (int64_t i = 0; i < count; ++i) values[i] = (values[i] + offsets[i]) * scales[i];
  } else {
    for (int64_t i = 0; i < count; ++i) {
      values[i] = (values[i] + offsets[i * step]) * scales[i * step];
    }
  }
}

template <class T>
void unpack(std::byte* bytes, const Packing& packing, int64_t count) {
  T* __restrict values = reinterpret_cast<T*>(bytes);
  const T nan = std::numeric_limits<T>::quiet_NaN(), low = T(packing.low), high = T(packing.high);
  if (packing.bounded()) {
    for (int64_t i = 0; i < count; ++i) {
      values[i] = (values[i] < low) | (values[i] > high) ? nan : values[i];
    }
  }
  for (const double each : packing.missing) {
    const T missing = T(each);
    for (int64_t i = 0; i < count; ++i) values[i] = values[i] == missing ? nan : values[i];
  }
  const T scale = T(packing.scale), offset = T(packing.offset);
  for (int64_t i = 0; i < count; ++i) values[i] = values[i] * scale + offset;
}

template <class T, class From>
void mask(const std::byte* from, std::byte* bytes, const Packing& packing, int64_t count) {
  T* __restrict values = reinterpret_cast<T*>(bytes);
  const std::string& limits = packing.stored_limits;
  const From low = load<From>(&limits[0]), high = load<From>(&limits[sizeof(From)]);
  const T nan = std::numeric_limits<T>::quiet_NaN();
  const auto where = [&](auto is_missing) {
    for (size_t i = 0; i < size_t(count); ++i) {
      values[i] = is_missing(load<From>(from + i * sizeof(From))) ? nan : values[i];
    }
  };
  where([=](From value) { return (value < low) | (value > high); });
  for (size_t at = 2 * sizeof(From); at + sizeof(From) <= limits.size(); at += sizeof(From)) {
    where([missing = load<From>(&limits[at])](From value) { return value == missing; });
  }
}

template <class T>
Mask mask_for(Type from) {
  if (from == Type{'i', 4}) return mask<T, int32_t>;
  if (from == Type{'i', 8}) return mask<T, int64_t>;
  if (from == Type{'u', 4}) return mask<T, uint32_t>;
  if (from == Type{'u', 8}) return mask<T, uint64_t>;
  require(from == Type{'f', 8}, "this type needs no limits of its own");
  return mask<T, double>;
}

// Calls `visit` with a value of the C++ type, for the types that are both read and written.
template <class Visit>
Convert with_type(Type type, Visit visit) {
  if (type == Type{'b', 1}) return visit(Bool{});
  if (type == Type{'i', 1}) return visit(int8_t{});
  if (type == Type{'i', 2}) return visit(int16_t{});
  if (type == Type{'i', 4}) return visit(int32_t{});
  if (type == Type{'i', 8}) return visit(int64_t{});
  if (type == Type{'u', 1}) return visit(uint8_t{});
  if (type == Type{'u', 2}) return visit(uint16_t{});
  if (type == Type{'u', 4}) return visit(uint32_t{});
  if (type == Type{'u', 8}) return visit(uint64_t{});
  if (type == Type{'f', 2}) return visit(Half{});
  if (type == Type{'f', 4}) return visit(float{});
  if (type == Type{'f', 8}) return visit(double{});
  if (type == Type{'c', 8}) return visit(std::complex<float>{});
  require(type == Type{'c', 16}, "the core cannot cast this type");
  return visit(std::complex<double>{});
}

}  // namespace

Move move_kernel(int64_t size, int64_t from_step, int64_t to_step) {
  if (to_step == size && from_step == 0) {  // padding
    if (size == 1) return best<repeat<uint8_t>>();
    if (size == 2) return best<repeat<uint16_t>>();
    if (size == 4) return best<repeat<uint32_t>>();
    if (size == 8) return best<repeat<uint64_t>>();
  }
  if (to_step == size) {  // flips, and one channel of an RGB image
    if (size == 1 && from_step == -1) return best<move<1, -1>>();
    if (size == 2 && from_step == -2) return best<move<2, -1>>();
    if (size == 4 && from_step == -4) return best<move<4, -1>>();
    if (size == 1 && from_step == 3) return best<move<1, 3>>();
  }
  constexpr Move kBySize[] = {move<0>, move<1>, move<2>, move<3>, move<4>,
                              move<0>, move<6>, move<0>, move<8>};
  return kBySize[size <= 8 ? size : 0];
}

Convert convert_kernel(Type from, Type to) {
  const auto from_type = [to](auto source) {
    const auto to_type = [](auto target) {
      return best<convert_all<decltype(target), decltype(source)>>();
    };
    return to.kind == 'B' ? to_type(BFloat{}) : with_type(to, to_type);
  };
  using Long = long double;
  if (from == Type{'V', 2}) {  // NumPy has no bfloat16, and saves one as two opaque bytes
    const auto to_type = [](auto target) { return Convert(from_bfloat<decltype(target)>); };
    return to.kind == 'B' ? to_type(BFloat{}) : with_type(to, to_type);
  }
  if (from.kind == 'M') return from_type(Time{});
  if (from == Type{'f', sizeof(Long)}) return from_type(Long{});
  if (from == Type{'c', 2 * sizeof(Long)}) return from_type(std::complex<Long>{});
  return with_type(from, from_type);
}

Convert swap_kernel(Type type) {
  const bool complex = type.kind == 'c';
  const int64_t size = complex ? type.size / 2 : type.size;
  if (size == 2) return swap_for<uint16_t>(complex);
  if (size == 4) return swap_for<uint32_t>(complex);
  if (size == 8) return swap_for<uint64_t>(complex);
  require(size == 16, "the core cannot swap this type");
  return swap_for<Words>(complex);
}

Unpack unpack_kernel(Type type) {
  return type.size == 4 ? best<unpack<float>>() : best<unpack<double>>();
}

Mask mask_kernel(Type from, Type type, const Packing& packing) {
  require(int64_t(packing.stored_limits.size()) >= 2 * from.size, "the limits are too few");
  return type.size == 4 ? mask_for<float>(from) : mask_for<double>(from);
}

bool has_fraction(const std::byte* values, int64_t count) {
  const auto* first = reinterpret_cast<const double*>(values);
  return std::any_of(first, first + count, [](double value) { return value != std::trunc(value); });
}

Affine affine_kernel(Type type) {
  return type.size == 4 ? best<affine<float>>() : best<affine<double>>();
}

}  // namespace h5feed
