#include "convert/sparse.h"

#include <algorithm>
#include <complex>
#include <cstdlib>
#include <memory>

#include "convert/numbers.h"
#include "runtime/error.h"

namespace h5feed {
namespace {

// Past this many columns for each stored value, clearing the values one by one beats a memset.
constexpr int64_t kFewValues = 32;

// SciPy adds up the values of a column that is listed twice. For booleans, that is a logical or.
struct Flag {
  uint8_t set;
  void operator+=(Flag other) { set = set || other.set; }
};

[[noreturn]] void bad_column(int64_t column, int64_t row, int64_t read) {
  ReadError error(Fault::damaged, std::to_string(column));
  error.site = {-1, row, read};
  throw error;
}

template <class Value, class Column>
void deliver_rows(const SparseRows& rows, const Range* range, const Range* end, int64_t read) {
  // The system gives a very wide row only the pages that are touched.
  const std::unique_ptr<Value, decltype(&std::free)> memory(
      static_cast<Value*>(std::calloc(size_t(rows.width) + 1, sizeof(Value))), &std::free);
  Value* const dense = memory.get();
  if (!dense) throw std::bad_alloc();
  const auto column = [&](int64_t i) {
    const int64_t number = load<Column>(rows.columns + i * int64_t(sizeof(Column)));
    if (uint64_t(number) >= uint64_t(rows.width)) bad_column(number, range->array, read);
    return number;
  };
  while (range < end) {
    const int32_t row = range->array;
    const int64_t first = row < 0 ? 0 : rows.offsets[row],
                  stop = row < 0 ? 0 : rows.offsets[row + 1];
    // A whole row that needs no cast is made in its place in the output.
    const bool in_place =
        row >= 0 && range->box->direct() && range->size == rows.width * int64_t(sizeof(Value));
    Value* const target = in_place ? reinterpret_cast<Value*>(range->target()) : dense;
    if (in_place) std::fill_n(target, rows.width, Value{});
    for (int64_t i = first; i < stop; ++i) {
      target[column(i)] += load<Value>(rows.values + i * int64_t(sizeof(Value)));
    }
    if (in_place) {
      ++range;
      continue;
    }
    for (; range < end && (range->array == row || range->array < 0); ++range) {
      range->deliver(reinterpret_cast<std::byte*>(dense) + range->offset);
    }
    if ((stop - first) * kFewValues > rows.width) {
      std::fill_n(dense, rows.width, Value{});
    } else {
      for (int64_t i = first; i < stop; ++i) dense[column(i)] = Value{};
    }
  }
}

using Deliver = void (*)(const SparseRows&, const Range*, const Range*, int64_t);

// Signed integers are added as unsigned ones, which wrap round as NumPy's do.
template <class Column>
Deliver for_type(Type type) {
  if (type.kind == 'b') return deliver_rows<Flag, Column>;
  if (type.kind == 'u') type.kind = 'i';
  if (type == Type{'i', 1}) return deliver_rows<uint8_t, Column>;
  if (type == Type{'i', 2}) return deliver_rows<uint16_t, Column>;
  if (type == Type{'i', 4}) return deliver_rows<uint32_t, Column>;
  if (type == Type{'i', 8}) return deliver_rows<uint64_t, Column>;
  if (type == Type{'f', 4}) return deliver_rows<float, Column>;
  if (type == Type{'f', 8}) return deliver_rows<double, Column>;
  if (type == Type{'c', 8}) return deliver_rows<std::complex<float>, Column>;
  require(type == Type{'c', 16}, "the core cannot add values of this type");
  return deliver_rows<std::complex<double>, Column>;
}

}  // namespace

void SparseRows::validate(int64_t count) const {
  require(offsets.size > 0 && offsets.size <= INT32_MAX && offsets[0] >= 0 &&
              offsets[offsets.size - 1] <= count &&
              std::is_sorted(offsets.data, offsets.data + offsets.size),
          "the offsets of sparse rows are out of order");
  require(column_size == 4 || column_size == 8, "columns are int32 or int64");
  times(width, type.size);
  for_type<int32_t>(type);
}

void SparseRows::deliver(const Range* begin, const Range* end, int64_t read) const {
  (column_size == 4 ? for_type<int32_t>(type) : for_type<int64_t>(type))(*this, begin, end, read);
}

}  // namespace h5feed
