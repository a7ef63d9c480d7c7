// Splits a read's selections into boxes, and places each box as ranges of a file or a chunk.
#include <algorithm>
#include <cstdlib>
#include <optional>
#include <utility>

#include "plan/plan.h"
#include "plan/sparse.h"
#include "runtime/error.h"
#include "runtime/sort.h"

namespace h5feed {
namespace {

constexpr int64_t kDecodeCost = 16;  // for each decoded byte, counted in bytes copied

struct BoxKey {
  std::vector<Loop> loops;
  Box::Source source;
  const std::byte* fill_value;
  const Packing* packing;

  bool operator==(const BoxKey& other) const {
    return loops == other.loops && source == other.source && fill_value == other.fill_value &&
           packing == other.packing;
  }
  size_t operator()(const BoxKey& key) const {
    size_t hash = size_t(key.source) + uintptr_t(key.packing);
    for (const Loop& loop : key.loops) {
      hash = hash * 1000003 + size_t(loop.count) * 131 + size_t(loop.dst) + uintptr_t(loop.list);
    }
    return hash;
  }
};

}  // namespace

class Plan::Planner {
 public:
  Planner(Plan& plan, PlannedRead& planned, Read& read, Planner* sources = nullptr)
      : plan_(plan),
        planned_(planned),
        read_(read),
        table_(*planned.table),
        sources_(sources),
        given_(read.selection.size()) {
    const auto reshapes = [](const AxisSelection& axis) { return axis.reshapes(); };
    rigid_ = !read.scale_start.varies() &&
             std::none_of(read.selection.begin(), read.selection.end(), reshapes);
    for (const AxisSelection& axis : read.selection) {
      has_lines_ |= axis.length.varies() || axis.low.varies() || axis.high.varies();
    }
    for (const Cast& cast : planned.casts) {
      room_ = std::min(room_, cast.length);
      has_lines_ &= cast.inner.empty();
    }
  }

  void run() {
    // Arrays are numbered in file order, so sorting by array brings each file's samples together.
    std::vector<int64_t> order;
    if (read_.arrays.varies()) order = stable_order({read_.arrays.each().data(), read_.count});
    for (int64_t i = 0; i < read_.count; ++i) {
      const int64_t sample = order.empty() ? i : order[size_t(i)];
      if (i == 0 || read_.arrays[sample] != number_) enter_array(read_.arrays[sample]);
      if (!last_.box || !add_shifted(sample)) add_sample(sample);
      elements_ += double(size_);
      if (i == 0 && add_rows()) {
        elements_ *= double(read_.count);
        break;
      }
    }
    leave_array();
  }

 private:
  bool is_sparse() const { return encoding_->storage == Storage::sparse; }

  void leave_array() {
    if (array_ && !reads_file_ && table_.files) planned_.unread.push_back(int32_t(number_));
    // Repeats and padding count too, which at worst checks an array that was not read whole.
    const double bytes = std::exchange(elements_, 0) * double(read_.itemsize);
    if (array_ && table_.awaits_crc(number_) &&
        bytes >= double(block_size(*encoding_, array_ + kShape))) {
      planned_.unchecked.push_back(int32_t(number_));
    }
  }

  void enter_array(int64_t number) {
    if (number < 0 || number >= table_.count()) throw std::out_of_range("array out of range");
    leave_array();
    const int64_t* before = std::exchange(array_, table_.array(number));
    const int64_t* shape = array_ + kShape;
    number_ = number, reads_file_ = false, splits_hold_ = false, chunk_read_ = SIZE_MAX;
    if (before && before[kEncoding] == array_[kEncoding] && !virtual_) {
      // The number of rows moves no byte, so episodes of any length share their boxes.
      const int64_t from = rows_are_given_ && !encoding_->fortran;
      if (std::equal(shape + from, shape + encoding_->ndim, before + kShape + from)) {
        if (from) grid_[0].extent = shape[0];
        if (from && encoding_->chunks.empty() && !is_sparse())
          grid_[0].chunk = std::max<int64_t>(shape[0], 1);
        return;
      }
    }
    last_.box = nullptr;
    make_grid();
    complete_selection();
    use_packing(encoding_->packing);
  }

  // Unless the cast unpacks, numbers are copied alike, and all arrays share their boxes.
  void use_packing(const Packing& packing) {
    if (key_.packing == &packing) return;
    if (key_.packing && !planned_.casts[0].unpacked.size &&
        key_.packing->terminated == packing.terminated)
      return;
    key_.packing = &packing, lines_[0] = lines_[1] = nullptr;
  }

  void make_grid() {
    encoding_ = &table_.encoding(array_);
    require(encoding_->storage != Storage::fallback, "this array has no native layout");
    require(encoding_->itemsize == read_.itemsize, "the arrays differ in their dtype");
    const int64_t* shape = array_ + kShape;
    const size_t ndim = size_t(encoding_->ndim);
    grid_.resize(ndim);
    int64_t pitch = 1, stride = encoding_->bytewise ? 1 : encoding_->itemsize;
    virtual_.reset();
    if (encoding_->storage == Storage::virtual_array) {
      virtual_ = table_.virtual_array(array_);
      for (size_t i = ndim; i-- > 0; pitch *= grid_[i].borders.size - 1) {
        grid_[i] = {shape[i], 0, 1, pitch, 0, virtual_->borders[i]};
      }
      return;
    }
    if (is_sparse()) {  // each row is a chunk
      const int64_t width = read_.columns ? read_.columns->count : shape[1];
      grid_ = {{shape[0], 1, 0, 1}, {width, std::max<int64_t>(width, 1), stride, 0}};
      return;
    }
    for (size_t i = ndim; i-- > 0;) {
      const int64_t chunk = encoding_->chunks.empty() ? shape[i] : encoding_->chunks[i];
      grid_[i] = {shape[i], std::max<int64_t>(chunk, 1), 0, pitch};
      pitch *= (shape[i] - 1) / grid_[i].chunk + 1;
    }
    for (size_t i = 0; i < ndim; ++i) {
      GridAxis& axis = grid_[encoding_->fortran ? i : ndim - 1 - i];
      axis.stride = std::exchange(stride, stride * axis.chunk);
    }
  }

  // Appends each axis of the array that the selection leaves out, whole.
  void complete_selection() {
    read_.selection.resize(given_);
    uint64_t used = 0;
    rows_are_given_ = false;
    for (const AxisSelection& each : read_.selection) {
      for (const int64_t axis : each.axes) {
        require(axis >= 0 && axis < encoding_->ndim && !(used >> axis & 1), "bad axis");
        used |= uint64_t{1} << axis;
        rows_are_given_ |= axis == 0 && each.axes.size() == 1 && each.length[0] >= 0;
      }
    }
    read_.selection.reserve(given_ + size_t(encoding_->ndim));
    for (int64_t axis = 0; axis < encoding_->ndim; ++axis) {
      if (!(used >> axis & 1)) read_.selection.emplace_back().axes = {axis};
    }
    splits_.resize(read_.selection.size());
  }

  int64_t place_of(int64_t sample) const {
    const int64_t place = read_.places[0] < 0 ? times(sample, size_) : read_.places[sample];
    require(place >= 0 && place <= room_ - span_, "the output is too small");
    return place;
  }

  // The usual case: this sample is the last one's box, at another start within an unchunked array.
  bool add_shifted(int64_t sample) {
    int64_t src = last_.offset;
    for (size_t i = 0; i < given_; ++i) {
      const AxisSelection& each = read_.selection[i];
      if (each.axes.size() != 1) continue;
      const GridAxis& axis = grid_[size_t(each.axes[0])];
      const int64_t shift = each.start[sample] - each.start[last_sample_];
      if (splits_[i].lowest + shift < 0 || splits_[i].highest + shift >= axis.extent) return false;
      src += shift * axis.stride;
    }
    place_box(*last_.box, nullptr, 0, src, place_of(sample) + last_.dst, last_.scale);
    return true;
  }

  // Called after the first sample. If all the others are its box at other rows of the same array,
  // this leaves it to the tasks to list their ranges, because small rows are bound by planning.
  bool add_rows() {
    if (given_ != 1 || read_.arrays.varies() || !last_.box) return false;
    const AxisSelection& rows = read_.selection[0];
    if (rows.axes.size() != 1 || !rows.start.varies() || read_.places[0] >= 0 ||
        encoding_->storage != Storage::contiguous || table_.resident ||
        planned_.from_file.size() != 1 || last_.box->ranges().size() != 1) {
      return false;
    }
    place_of(read_.count - 1);
    const GridAxis& axis = grid_[size_t(rows.axes[0])];
    std::vector<int64_t> starts = rows.start.each();
    const uint64_t least = uint64_t(starts[0] - splits_[0].lowest);
    const uint64_t spare = uint64_t(axis.extent - 1 - splits_[0].highest + splits_[0].lowest);
    for (const int64_t start : starts) {
      if (uint64_t(start) - least > spare) return false;
    }
    planned_.rows = {planned_.from_file[0], std::move(starts), axis.stride, size_};
    planned_.from_file.clear();
    return true;
  }

  void add_sample(int64_t sample) {
    const size_t axes = splits_.size();
    bool shiftable = rigid_ && encoding_->chunks.empty() && encoding_->storage < Storage::chunked;
    strides_.resize(axes);
    size_ = span_ = 1, last_.box = nullptr;
    for (size_t i = axes; i-- > 0;) {
      const AxisSelection& each = read_.selection[i];
      Split& result = splits_[i];
      if (!splits_hold_ || each.start.varies() || each.reshapes()) {
        before_.swap(result.segments);
        split(each, sample, grid_, planned_.lists, result);
        const auto same = [](const Segment& a, const Segment& b) { return a.loop == b.loop; };
        if (each.scale_step.varies() || each.length.varies() || each.pitch.varies() ||
            !std::equal(before_.begin(), before_.end(), result.segments.begin(),
                        result.segments.end(), same)) {
          recent_.clear();
        }
      }
      shiftable = shiftable && result.segments.size() == 1 && result.lowest >= 0 &&
                  (each.axes.size() == 1 ? result.highest < grid_[size_t(each.axes[0])].extent
                                         : !each.start.varies());
      strides_[i] = each.pitch[sample] ? each.pitch[sample] : size_;
      size_ = times(size_, result.length);
      span_ = times(span_ + times(std::max<int64_t>(result.length - 1, 0), strides_[i]), 1);
    }
    if (size_ == 0) span_ = 0;
    if (!std::exchange(splits_hold_, true)) recent_.clear();
    const int64_t place = place_of(sample);
    if (size_ == 0 || read_.itemsize == 0) return;
    if (planned_.casts[0].scales) check_scales(sample);

    add_boxes(sample, place, {}, shiftable);
  }

  // Where the axes of a source that the virtual array lacks put every box.
  struct Origin {
    int64_t chunk, src;
  };

  // Each choice of one segment on every axis is a box.
  void add_boxes(int64_t sample, int64_t place, Origin origin, bool shiftable) {
    const size_t axes = splits_.size();
    chosen_.assign(axes, 0);
    for (size_t nth = 0, more = 1; more; ++nth) {
      if (nth == recent_.size()) recent_.push_back(nullptr);
      const Range box = add_box(sample, place, origin, recent_[nth]);
      if (shiftable && key_.source == Box::Source::block) last_ = box, last_sample_ = sample;
      more = false;
      for (size_t i = axes; i-- > 0 && !more;) {
        more = ++chosen_[i] < splits_[i].segments.size();
        if (!more) chosen_[i] = 0;
      }
    }
  }

  // Plans the box that the planner of a virtual array has chosen, which lies in one of its cells.
  // The source's grid is laid over the virtual array's axes, and the box is split again by that.
  void add_cell(const Planner& outer, int64_t cell, int64_t sample, int64_t place) {
    const VirtualArray& whole = *outer.virtual_;
    const int64_t mapping = whole.cells[cell];
    array_ = table_.array(number_ = whole.source(mapping)), chunk_read_ = SIZE_MAX;
    make_grid();
    use_packing(*outer.key_.packing);
    mapped_.clear();
    for (const GridAxis& axis : outer.grid_) mapped_.push_back({axis.extent, axis.extent, 0, 0});
    Origin origin{};
    for (size_t i = 0; i < grid_.size(); ++i) {
      const auto [along, shift] = whole.axis(mapping, int64_t(i));
      int64_t first = 0, stop = 1;
      if (along >= 0) {
        const GridAxis& axis = outer.grid_[size_t(along)];
        const int64_t* border = axis.borders.data + cell / axis.pitch % (axis.borders.size - 1);
        first = border[0], stop = border[1];
        mapped_[size_t(along)] = {axis.extent, grid_[i].chunk, grid_[i].stride, grid_[i].pitch,
                                  shift};
      }
      require(first + shift >= 0 && stop + shift <= grid_[i].extent, "a mapping leaves its source");
      if (along >= 0) continue;
      const GridAxis::Place fixed = grid_[i].place(shift);
      origin.chunk += fixed.chunk * grid_[i].pitch;
      origin.src += fixed.offset * grid_[i].stride;
    }
    splits_.resize(outer.splits_.size());
    for (size_t i = 0; i < splits_.size(); ++i) {
      const Segment& within = outer.splits_[i].segments[outer.chosen_[i]];
      split(read_.selection[i], sample, mapped_, planned_.lists, splits_[i], &within);
    }
    strides_ = outer.strides_;
    recent_.clear();
    add_boxes(sample, place, origin, false);
  }

  void check_scales(int64_t sample) const {
    const Cast& cast = planned_.casts[0];
    int64_t least = read_.scale_start[sample], most = least;
    for (size_t i = 0; i < given_; ++i) {
      const AxisSelection& each = read_.selection[i];
      int64_t low = 0, high = splits_[i].length;
      if (cast.fill_count <= 1) {  // the padding then has no scales
        low = std::max(low, each.low[sample]), high = std::min(high, each.high[sample]);
      }
      if (low >= high) return;
      const int64_t step = each.scale_step[sample];
      times(high, std::abs(step));
      least += std::min(low * step, (high - 1) * step);
      most += std::max(low * step, (high - 1) * step);
    }
    require(least >= 0 && most < cast.scale_count, "the scales are too few");
  }

  // Plans the box of the chosen segments, and returns it with its place within the sample.
  // `recent` is the box that the last sample read for this choice, if it is still of use.
  Range add_box(int64_t sample, int64_t place, Origin origin, const Box*& recent) {
    Range range{origin.src, 0, 0, read_.scale_start[sample], nullptr};
    int64_t number = origin.chunk;
    key_.source = Box::Source::block, key_.fill_value = nullptr;
    for (size_t i = 0; i < splits_.size(); ++i) {
      const Segment& segment = splits_[i].segments[chosen_[i]];
      if (segment.chunk == Segment::kPadding) key_.source = Box::Source::padding;
      number += segment.chunk;
      range.offset += segment.src;
      range.dst += segment.first * strides_[i];
      range.scale += segment.first * read_.selection[i].scale_step[sample];
    }
    const int64_t* chunk = nullptr;
    if (key_.source == Box::Source::padding) {
      const auto has_fill = [](const Cast& cast) { return cast.fill != nullptr; };
      if (!std::all_of(planned_.casts.begin(), planned_.casts.end(), has_fill)) {
        throw std::out_of_range("index out of range");
      }
    } else if (virtual_ && virtual_->cells[number] >= 0) {
      sources_->add_cell(*this, number, sample, place);
      return range;
    } else if (virtual_ || (encoding_->storage == Storage::chunked &&
                            !(chunk = table_.find_chunk(array_, number)))) {
      require(!encoding_->fill.empty(), "a chunk is missing, and there is no fill value");
      key_.source = Box::Source::fill_value;
      key_.fill_value = reinterpret_cast<const std::byte*>(encoding_->fill.data());
    }
    const bool reads = key_.source == Box::Source::block;
    if ((range.size = line_size(sample))) {
      const Box*& line = lines_[reads];
      if (!line)
        line = &planned_.boxes.emplace_back(planned_.casts, *key_.packing, read_.itemsize,
                                            key_.source);
      range.box = line;
    } else {
      range.box = reads ? recent = recent ? recent : find_box(sample) : find_box(sample);
    }
    if (reads) {
      place_box(*range.box, chunk, number, range.offset, place + range.dst, range.scale,
                range.size);
    } else {
      planned_.from_memory.emplace_back(0, range.size, place + range.dst, range.scale, range.box, 0,
                                        -1);
    }
    return range;
  }

  // If samples differ in length and the chosen segments make one line, its bytes. Otherwise zero.
  int64_t line_size(int64_t sample) const {
    if (!has_lines_ || key_.source == Box::Source::fill_value) return 0;
    int64_t count = 1;
    for (size_t i = splits_.size(); i-- > 0;) {
      const Loop& loop = splits_[i].segments[chosen_[i]].loop;
      if (loop.count == 1) continue;
      const bool packed = key_.source == Box::Source::padding || loop.src == count * read_.itemsize;
      const bool scaled = read_.selection[i].scale_step[sample] != 0;
      if (!packed || scaled || loop.list || loop.dst * strides_[i] != count) return 0;
      count *= loop.count;
    }
    return count >= Box::kShortestLine && count <= kMaxRange / read_.itemsize
               ? count * read_.itemsize
               : 0;
  }

  // The box of the chosen segments, from the source in `key_`.
  const Box* find_box(int64_t sample) {
    key_.loops.clear();
    for (size_t i = 0; i < splits_.size(); ++i) {
      const Loop& loop = splits_[i].segments[chosen_[i]].loop;
      if (loop.count == 1) continue;
      key_.loops.push_back({loop.count, key_.source == Box::Source::block ? loop.src : 0,
                            loop.dst * strides_[i],
                            loop.dst * read_.selection[i].scale_step[sample], loop.list});
    }
    if (first_box_ && key_ == first_key_) return first_box_;
    if (!first_box_) first_key_ = key_;  // most reads have only one, and need no hash table
    const Box*& box = first_box_ ? boxes_[key_] : first_box_;
    if (!box) {
      box = &planned_.boxes.emplace_back(planned_.casts, *key_.packing, read_.itemsize, key_.loops,
                                         key_.source, key_.fill_value);
    }
    return box;
  }

  // `chunk` is its row in the chunk table, or null for an array without chunks. A line has a
  // `size`.
  void place_box(const Box& box, const int64_t* chunk, int64_t number, int64_t src, int64_t dst,
                 int64_t scale, int64_t size = 0) {
    const bool in_memory = encoding_->storage == Storage::memory;
    reads_file_ |= !in_memory;
    if (is_sparse()) return place_in_row(box, number, src, dst, scale, size);
    if (chunk ? !encoding_->filters.empty() : table_.resident && !in_memory) {
      cached_chunk(chunk, number).uses.emplace_back(encoding_->skip + src, size, dst, scale, &box);
      return;
    }
    std::vector<Range>& ranges = in_memory ? planned_.from_memory : planned_.from_file;
    if (ranges.empty()) ranges.reserve(size_t(read_.count));
    src += chunk ? chunk[kAddress] : array_[kOffset];
    append_box(ranges, box, src, dst, scale, size, int32_t(number_));
  }

  void append_box(std::vector<Range>& ranges, const Box& box, int64_t src, int64_t dst,
                  int64_t scale, int64_t size, int32_t array) {
    const auto file = int32_t(array_[kFile]);
    if (size) return append(ranges, {0, size, 0, 0, &box}, src, dst, scale, file, array);
    for (const Range& part : box.ranges()) append(ranges, part, src, dst, scale, file, array);
  }

  void place_in_row(const Box& box, int64_t row, int64_t src, int64_t dst, int64_t scale,
                    int64_t size) {
    SparseRead& sparse = planned_.sparse;
    if (sparse.rows.empty() || sparse.rows.back() != row || sparse.arrays.back() != number_) {
      require(sparse.rows.size() < INT32_MAX, "too many sparse rows");
      sparse.arrays.push_back(number_), sparse.rows.push_back(row);
    }
    append_box(sparse.ranges, box, src, dst, scale, size, int32_t(sparse.rows.size() - 1));
  }

  // A filtered chunk, or a whole small array, which is read through the chunk cache.
  ChunkRead& cached_chunk(const int64_t* chunk, int64_t number) {
    std::vector<ChunkRead>& chunks = plan_.chunks_;
    if (chunk_read_ != SIZE_MAX && chunks[chunk_read_].number == number) return chunks[chunk_read_];
    const int64_t* shape = encoding_->chunks.empty() ? array_ + kShape : encoding_->chunks.data();
    const ChunkKey key{table_.files->id(), array_[kFile], chunk ? chunk[kAddress] : array_[kOffset],
                       encoding_->skip + block_size(*encoding_, shape)};
    chunk_read_ = plan_.chunk_index_.try_emplace(key, chunks.size()).first->second;
    if (chunk_read_ < chunks.size()) return chunks[chunk_read_];
    return chunks.emplace_back(ChunkRead{key,
                                         table_.files.get(),
                                         &table_.warmth,
                                         table_.access(read_.direct).direct,
                                         &encoding_->filters,
                                         chunk ? chunk[kStoredSize] : key.size,
                                         chunk ? uint32_t(chunk[kWord]) : 0,
                                         int32_t(key.file),
                                         int32_t(number_),
                                         number,
                                         table_.id,
                                         encoding_->filters.empty() ? 0 : key.size * kDecodeCost,
                                         {}});
  }

  Plan& plan_;
  PlannedRead& planned_;
  Read& read_;
  const Table& table_;
  Planner* const sources_;  // plans the reads from the sources of virtual arrays
  const size_t given_;      // how many axes the selection came with
  bool rigid_;              // whether samples differ only in where they start
  bool has_lines_ = false;
  const Box* lines_[2] = {};  // of padding, and of stored elements
  int64_t room_ = INT64_MAX;
  BoxKey first_key_{};
  const Box* first_box_ = nullptr;
  std::unordered_map<BoxKey, const Box*, BoxKey> boxes_;

  // The current array.
  int64_t number_ = 0;
  const int64_t* array_ = nullptr;
  const Encoding* encoding_ = nullptr;
  std::optional<VirtualArray> virtual_;
  std::vector<GridAxis> grid_, mapped_;
  bool rows_are_given_ = false, reads_file_ = false;
  double elements_ = 0;           // that the samples so far take from it
  size_t chunk_read_ = SIZE_MAX;  // the entry of `chunks_` that it used last

  // The last sample that was split. If it was a single box, `last_` is that box.
  std::vector<Split> splits_;
  bool splits_hold_ = false;  // whether they are of the current array
  std::vector<int64_t> strides_;
  std::vector<size_t> chosen_;
  std::vector<Segment> before_;
  std::vector<const Box*> recent_;  // its boxes, which serve the next sample too if the loops agree
  BoxKey key_{};
  int64_t size_ = 0, span_ = 0;  // its elements, and how many of the output's those reach over
  int64_t last_sample_ = 0;
  Range last_{};
};

void Plan::add_native(Read& read) {
  require(read.casts.size() == 1 || !read.casts[0].scales, "bad casts");
  for (Cast& cast : read.casts) cast.misfit = &misfit_;
  const Table& table = *read.table;
  PlannedRead& planned =
      reads_.emplace_back(PlannedRead{&table, read.direct, std::move(read.casts)});
  std::optional<Planner> sources;
  if (table.virtuals.size && table.sources) {
    sources.emplace(
        *this, reads_.emplace_back(PlannedRead{table.sources, read.direct, planned.casts}), read);
  }
  Planner(*this, planned, read, sources ? &*sources : nullptr).run();
  if (planned.sparse.rows.empty()) return;
  planned.sparse.table = &table, planned.sparse.columns = read.columns,
  planned.sparse.direct = read.direct;
  add_sparse(*this, planned.sparse);
}

}  // namespace h5feed
