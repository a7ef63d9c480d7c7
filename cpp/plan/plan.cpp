#include "plan/plan.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "io/read.h"
#include "runtime/error.h"

namespace h5feed {
namespace {

// Costs are in bytes copied.
constexpr int64_t kRangeCost = 512;
constexpr int64_t kFileCost = 8 << 10;
constexpr int64_t kDecodeCost = 16;  // for each decoded byte
constexpr int64_t kTaskCost = 1 << 20;
// A task announces its ranges together, so a longer one keeps the disk's queue deeper.
constexpr int64_t kColdTaskCost = 8 << 20;

// Calls `emit(begin, end)` for stretches of about `limit` each, and returns the total cost.
template <class T, class Cost, class Emit>
int64_t share_out(std::vector<T>& items, int64_t limit, Cost cost, Emit emit) {
  int64_t total = 0, sum = 0;
  T* begin = items.data();
  T* const end = begin + items.size();
  for (T* item = begin; item < end; ++item) {
    sum += cost(*item) + (item == begin || item->file != item[-1].file ? kFileCost : 0);
    if (sum < limit && item + 1 < end) continue;
    emit(begin, item + 1);
    begin = item + 1;
    total += sum;
    sum = 0;
  }
  return total;
}

int64_t range_cost(const Range& range) { return range.size + kRangeCost; }

template <class Body>
Task blaming(int64_t request, Body body) {
  return [request, body] {
    try {
      body();
    } catch (ReadError& error) {
      error.request = request;
      throw;
    }
  };
}

}  // namespace

class Plan::Planner {
 public:
  Planner(Plan& plan, Work& work, const Request& request)
      : plan_(plan), work_(work), request_(request), table_(*request.table) {}

  void run() {
    if (request_.count == 0) return;
    if (request_.arrays.size == 1) return add_array(request_.arrays[0], nullptr, request_.count);
    // Arrays are in file order, so this brings the records of each file together too.
    std::vector<int64_t> order(size_t(request_.count));
    std::iota(order.begin(), order.end(), 0);
    const int64_t* arrays = request_.arrays.data;
    std::sort(order.begin(), order.end(), [&](int64_t a, int64_t b) {
      return arrays[a] != arrays[b] ? arrays[a] < arrays[b] : a < b;
    });
    for (size_t i = 0, stop = 0; i < order.size(); i = stop) {
      while (stop < order.size() && arrays[order[stop]] == arrays[order[i]]) ++stop;
      add_array(arrays[order[i]], &order[i], int64_t(stop - i));
    }
  }

 private:
  // `records` is null for all of them, in order.
  void add_array(int64_t index, const int64_t* records, int64_t count) {
    if (index < 0 || index >= table_.count()) throw std::out_of_range("array out of range");
    index_ = int32_t(index);
    array_ = table_.array(index);
    form_ = &table_.form(array_);
    require(form_->storage != Storage::fallback, "this array has no native layout");
    require(!request_.rows.data || form_->ndim > 0, "a scalar has no rows");
    const bool resident = table_.resident && form_->storage == Storage::contiguous;
    const bool simple = form_->storage != Storage::chunked && !form_->fortran && !resident;
    prepare(simple);
    if (form_->storage == Storage::memory || record_size_ == 0) work_.unread.push_back(index_);

    std::vector<int64_t> rows, places;
    for (int64_t i = 0; i < count; ++i) {
      const int64_t record = records ? records[i] : i;
      const int64_t row = request_.rows.data ? request_.rows[record] : 0;
      if (request_.rows.data && (row < 0 || row >= array_[kShape])) {
        throw std::out_of_range("row out of range");
      }
      const int64_t place =
          request_.places.data ? request_.places[record] : times(record, record_size_);
      require(place >= 0 && place <= request_.out.size - record_size_, "the output is too small");
      if (simple) {
        stamp(array_[kOffset] + row * row_size_, place);
      } else if (request_.rows.data) {
        rows.push_back(row);
        places.push_back(place);
      } else {
        add_boxes(selection_, place);
      }
    }
    if (rows.empty()) return;
    Selection with_rows{Factor{{0}, count, 0, 1, rows.data(), places.data()}};
    with_rows.insert(with_rows.end(), selection_.begin(), selection_.end());
    add_boxes(with_rows, 0);
  }

  // Completes the selection for this array's shape, unless the last array had the same. A record
  // in C order is cut into ranges just once, as a stencil.
  void prepare(bool simple) {
    const int64_t first_axis = request_.rows.data ? 1 : 0;
    const int64_t* shape = array_ + kShape;
    const int64_t* last = std::exchange(prepared_, array_);
    if (last && last[kForm] == array_[kForm] &&
        std::equal(shape + first_axis, shape + form_->ndim, last + kShape + first_axis)) {
      return;
    }
    selection_ = request_.selection;
    record_size_ = complete(selection_, *form_, shape, first_axis);
    if (!simple) return;
    row_size_ = first_axis && shape[0] ? block_size(*form_, shape) / shape[0] : 0;
    stencil_.clear();
    for_each_chunk(selection_, *form_, shape, plan_.lists_, [&](int64_t, Box&& box) {
      cut_into_ranges(plan_.boxes_.emplace_back(std::move(box)), 0, 0, 0, stencil_);
    });
  }

  std::vector<Range>& ranges() {
    return form_->storage == Storage::memory ? work_.from_memory : work_.from_file;
  }

  void stamp(int64_t offset, int64_t place) {
    std::vector<Range>& list = ranges();
    if (list.empty()) list.reserve(size_t(request_.count) * stencil_.size());
    for (Range range : stencil_) {
      range.offset += offset;
      range.dst += place;
      range.file = int32_t(array_[kFile]);
      range.array = index_;
      Range* last = list.empty() ? nullptr : &list.back();
      if (last && last->offset + last->size == range.offset &&
          last->dst + last->size == range.dst && last->array == index_ && !last->box &&
          !range.box && last->size + range.size <= kMaxRange) {
        last->size += range.size;
      } else {
        list.push_back(range);
      }
    }
  }

  void add_boxes(const Selection& selection, int64_t place) {
    const auto file = int32_t(array_[kFile]);
    for_each_chunk(selection, *form_, array_ + kShape, plan_.lists_, [&](int64_t n, Box&& made) {
      Box& box = plan_.boxes_.emplace_back(std::move(made));
      box.dst += place;
      if (form_->storage == Storage::contiguous && table_.resident) {
        return add_chunk(0, array_[kOffset], block_size(*form_, array_ + kShape), 0, box);
      }
      if (form_->storage != Storage::chunked) {
        return cut_into_ranges(box, array_[kOffset], file, index_, ranges());
      }
      const int64_t* chunk = table_.find_chunk(array_, n);
      if (chunk == nullptr) {
        require(!form_->fill.empty(), "a chunk is missing, and there is no fill value");
        work_.fills.emplace_back(&box, form_);
        if (work_.unread.empty() || work_.unread.back() != index_) work_.unread.push_back(index_);
      } else if (form_->filters.empty()) {
        cut_into_ranges(box, chunk[kAddress], file, index_, work_.from_file);
      } else {
        add_chunk(n, chunk[kAddress], chunk[kStoredSize], uint32_t(chunk[kWord]), box);
      }
    });
  }

  void add_chunk(int64_t number, int64_t address, int64_t stored, uint32_t word, Box& box) {
    const int64_t* shape = form_->chunks.empty() ? array_ + kShape : form_->chunks.data();
    const ChunkKey key{table_.files->id(), array_[kFile], address,
                       form_->skip + block_size(*form_, shape)};
    const auto [found, fresh] = plan_.chunk_index_.try_emplace(key, plan_.chunks_.size());
    if (fresh) {
      plan_.chunks_.push_back({key,
                               &table_,
                               form_,
                               stored,
                               word,
                               int32_t(key.file),
                               index_,
                               number,
                               work_.request,
                               {}});
    }
    box.src += form_->skip;
    plan_.chunks_[found->second].uses.emplace_back(&box, work_.out.data);
  }

  Plan& plan_;
  Work& work_;
  const Request& request_;
  const Table& table_;
  // The array in hand.
  int32_t index_ = 0;
  const int64_t* array_ = nullptr;
  const Form* form_ = nullptr;
  // What `prepare` made, and for which array.
  const int64_t* prepared_ = nullptr;
  Selection selection_;
  int64_t record_size_ = 0, row_size_ = 0;
  std::vector<Range> stencil_;
};

void Plan::add(const Request& request) {
  const auto per_record = [&](const View<int64_t>& view) {
    return view.data == nullptr || view.size == request.count;
  };
  require((request.arrays.size == 1 || request.arrays.size == request.count) &&
              per_record(request.rows) && per_record(request.places),
          "arrays, rows and places differ in length");
  works_.push_back({request.table, request.out, int64_t(works_.size()), {}, {}, {}, {}});
  Planner(*this, works_.back(), request).run();
}

std::vector<Task> Plan::tasks() {
  std::vector<Task> tasks;
  add_chunk_tasks(tasks);
  for (Work& work : works_) {
    add_range_tasks(work, tasks);
    add_memory_tasks(work, tasks);
  }
  return tasks;
}

void Plan::add_range_tasks(Work& work, std::vector<Task>& tasks) {
  const int64_t limit = work.table->warmth.cold() ? kColdTaskCost : kTaskCost;
  cost_ += share_out(work.from_file, limit, range_cost, [&](Range* begin, Range* end) {
    tasks.push_back(blaming(work.request, [&work, begin, end] {
      read_ranges(*work.table->files, begin, end, work.out, work.table->warmth);
    }));
  });
}

void Plan::add_memory_tasks(Work& work, std::vector<Task>& tasks) {
  cost_ += share_out(work.from_memory, kTaskCost, range_cost, [&](Range* begin, Range* end) {
    tasks.push_back([&work, begin, end] {
      for (const Range* range = begin; range < end; ++range) {
        range->deliver(work.table->memory.data + range->offset, work.out.data);
      }
    });
  });
  if (work.unread.empty()) return;
  tasks.push_back(blaming(work.request, [&work] {
    for (const auto& [box, form] : work.fills) box->fill(form->fill, work.out.data);
    int32_t checked = -1;
    for (const int32_t array : work.unread) {
      const auto file = int32_t(work.table->array(array)[kFile]);
      if (std::exchange(checked, file) != file) check_file(*work.table->files, file, array);
    }
  }));
}

void Plan::add_chunk_tasks(std::vector<Task>& tasks) {
  const auto cost = [](const ChunkRead& chunk) {
    return kRangeCost + (chunk.form->filters.empty() ? 0 : chunk.key.size * kDecodeCost);
  };
  cost_ += share_out(chunks_, 4 * kTaskCost, cost, [&](ChunkRead* begin, ChunkRead* end) {
    tasks.push_back([begin, end] { read_chunks(begin, end); });
  });
}

}  // namespace h5feed
