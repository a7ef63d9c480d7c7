// The binding: the only file that includes pybind11. src/h5feed/_core.pyi documents it.
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <sys/mman.h>

#include <cstring>

#include "codecs/lookup3.h"
#include "convert/moments.h"
#include "store/gather.h"
#include "store/header.h"
#include "store/ranges.h"
#include "plan/crc.h"
#include "plan/plan.h"
#include "runtime/buffers.h"
#include "runtime/fork.h"
#include "runtime/gil.h"
#include "runtime/overlap.h"
#include "runtime/pool.h"

namespace py = pybind11;

namespace h5feed {
namespace {

// Below this cost, waking another thread takes longer than it saves.
constexpr int64_t kWorthSharing = 3 << 19;
constexpr std::chrono::milliseconds kSignalInterval{20};

PyObject* fault_type = nullptr;

void raise_fault(const ReadError& error) {
  const py::tuple details = py::make_tuple(int(error.fault), error.what(), error.code,
                                           error.site.array, error.site.chunk, error.site.read);
  PyErr_SetObject(fault_type, details.ptr());
}

py::array plain_array(py::handle object, bool packed = true) {
  constexpr uint64_t kHoldsObjects = 1;
  require(py::isinstance<py::array>(object), "expected an array");
  auto array = py::reinterpret_borrow<py::array>(object);
  require(
      (!packed || (array.flags() & py::array::c_style)) && !(array.dtype().flags() & kHoldsObjects),
      "expected a C-contiguous array without objects");
  return array;
}

const std::byte* bytes_of(const py::array& array) {
  return static_cast<const std::byte*>(array.data());
}

View<int64_t> integers(py::handle object) {
  require(py::array_t<int64_t, py::array::c_style>::check_(object), "expected packed int64");
  const auto array = py::reinterpret_borrow<py::array>(object);
  return {static_cast<const int64_t*>(array.data()), array.size()};
}

PerSample per_sample(py::handle object, int64_t count) {
  if (PyLong_Check(object.ptr())) return {object.cast<int64_t>()};
  const View<int64_t> each = integers(object);
  require(each.size == count, "expected a number for each sample");
  return {0, each.data};
}

AxisSelection make_axis(const py::tuple& item, int64_t count) {
  AxisSelection axis;
  axis.axes = item[0].cast<std::vector<int64_t>>();
  axis.length = per_sample(item[1], count);
  axis.start = per_sample(item[2], count);
  axis.step = per_sample(item[3], count);
  if (!item[4].is_none()) {
    const View<int64_t> points = integers(item[4]);
    const int64_t each = times(axis.length.shared, int64_t(axis.axes.size()));
    require(!axis.length.each && (points.size == each || points.size == times(each, count)),
            "an axis has the wrong number of points");
    axis.points = points.data;
    axis.points_pitch = points.size == each ? 0 : each;
  }
  require(axis.points || axis.axes.size() <= 1, "only points can lie on several axes");
  axis.low = per_sample(item[5], count);
  axis.high = per_sample(item[6], count);
  axis.edge = item[7].cast<bool>();
  axis.scale_step = per_sample(item[8], count);
  return axis;
}

Type type_of(const py::dtype& dtype) {
  return {dtype.kind() == 'm' ? 'M' : dtype.kind(), dtype.itemsize()};
}

Cast make_cast(const py::tuple& output, const py::dtype& stored) {
  Cast cast;
  py::array out = plain_array(output[0], false);
  const auto item = output[1].cast<py::tuple>();
  const auto strides = item[2].cast<std::vector<int64_t>>();
  const py::dtype source = item[0].is_none() ? stored : item[0].cast<py::dtype>();
  const char other_order = __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__ ? '>' : '<';
  require(size_t(out.ndim()) == 1 + strides.size(),
          "the output and the member differ in their axes");
  cast.member = item[1].cast<int64_t>();
  cast.from = type_of(source);
  cast.to = item[3].cast<bool>() ? Type{'B', 2} : type_of(out.dtype());
  cast.swapped = source.byteorder() == other_order;
  cast.out = static_cast<std::byte*>(out.mutable_data());
  cast.pitch = out.strides(0);
  cast.length = out.shape(0);
  int64_t reach = cast.member + cast.from.size;
  for (size_t i = 0; i < strides.size(); ++i) {
    const auto axis = py::ssize_t(i + 1);
    cast.inner.push_back({out.shape(axis), strides[i], out.strides(axis)});
    reach += times(std::max<int64_t>(out.shape(axis) - 1, 0), strides[i]);
  }
  require(cast.member >= 0 && reach <= stored.itemsize() && cast.to.size == out.itemsize(),
          "a member lies outside its element");
  if (!item[4].is_none()) {
    const py::array fill = plain_array(item[4]);
    require(fill.itemsize() == cast.to.size && fill.size() > 0, "the fill has the wrong type");
    cast.fill = bytes_of(fill), cast.fill_count = fill.size();
  }
  if (!item[5].is_none()) {
    const py::array table = plain_array(item[5]);
    cast.scale_type = type_of(table.dtype());
    require(cast.scale_type == Type{'f', 4} || cast.scale_type == Type{'f', 8}, "bad scales");
    cast.scale_count = table.size() / 2;
    cast.offsets = bytes_of(table);
    cast.scales = cast.offsets + cast.scale_count * table.itemsize();
  }
  require(cast.fill_count <= 1 || cast.fill_count == cast.scale_count, "bad number of fill values");
  if (!item[7].is_none()) {
    cast.unpacked = type_of(item[7].cast<py::dtype>());
    require(cast.unpacked == Type{'f', 4} || cast.unpacked == Type{'f', 8}, "bad unpacked type");
  }
  cast.raw =
      !cast.scales && !cast.unpacked.size && cast.to.kind != 'B' && source.equal(out.dtype());
  return cast;
}

Packing make_packing(py::handle packing) {
  if (packing.is_none()) return {};
  const auto number = [&](const char* name) { return packing.attr(name).cast<double>(); };
  return {number("scale"),
          number("offset"),
          packing.attr("missing").cast<std::vector<double>>(),
          number("low"),
          number("high"),
          packing.attr("stored_limits").cast<std::string>(),
          packing.attr("whole").cast<bool>()};
}

struct BoundTable : Table {
  BoundTable(std::shared_ptr<Files> all_files, const py::list& all_encodings, py::array array_rows,
             py::array chunk_rows, py::array bytes, py::array virtual_numbers,
             py::object source_table, bool keep_resident)
      : owners{array_rows, chunk_rows, plain_array(bytes), virtual_numbers, source_table} {
    require(all_files && array_rows.ndim() == 2, "expected files, and a row for each array");
    files = std::move(all_files);
    for (const py::handle item : all_encodings) {
      auto [storage, itemsize, ndim, fortran, chunk_shape, filters, fill, skip, bytewise, base,
            packing, has_crc] =
          item.cast<std::tuple<int, int64_t, int64_t, bool, std::vector<int64_t>,
                               std::vector<std::pair<int, std::vector<int64_t>>>, std::string,
                               int64_t, bool, int64_t, py::object, bool>>();
      require(storage >= 0 && storage <= int(Storage::fallback), "unknown storage");
      encodings.push_back({Storage(storage),
                           itemsize,
                           ndim,
                           fortran,
                           chunk_shape,
                           {},
                           fill,
                           skip,
                           bytewise,
                           base,
                           make_packing(packing),
                           has_crc});
      for (const auto& [id, value] : filters) encodings.back().filters.push_back({id, value});
    }
    arrays = integers(array_rows);
    width = array_rows.shape(1);
    chunks = integers(chunk_rows);
    memory = {bytes_of(bytes), bytes.nbytes()};
    virtuals = integers(virtual_numbers);
    sources = source_table.cast<const BoundTable*>();
    resident = keep_resident;
    validate();
    const auto has_crc = [](const Encoding& each) { return each.has_crc; };
    if (std::any_of(encodings.begin(), encodings.end(), has_crc)) {
      crc_checked = std::vector<std::atomic<bool>>(size_t(count()));
    }
  }

  // A table of one array that is already in memory, and belongs to no file.
  BoundTable(const py::array& values, const py::object& packing) : owners{plain_array(values)} {
    row.insert(row.end(), values.shape(), values.shape() + values.ndim());
    encodings.push_back({Storage::memory, values.itemsize(), values.ndim(), false, {}, {}, {}, 0});
    encodings[0].packing = make_packing(packing);
    arrays = {row.data(), width = int64_t(row.size())};
    memory = {bytes_of(values), values.nbytes()};
  }

  // A table of one sparse matrix, from the three arrays of the CSR format.
  BoundTable(const py::array& offsets, const py::array& columns, const py::array& values,
             int64_t matrix_width)
      : owners{offsets, plain_array(columns), plain_array(values)} {
    sparse = {integers(offsets),  bytes_of(columns),       bytes_of(values),
              columns.itemsize(), type_of(values.dtype()), matrix_width};
    sparse.validate(std::min(columns.size(), values.size()));
    row.insert(row.end(), {offsets.size() - 1, matrix_width});
    encodings.push_back(
        {Storage::sparse, values.itemsize(), 2, false, {1, matrix_width}, {}, {}, 0});
    arrays = {row.data(), width = int64_t(row.size())};
  }

  std::vector<py::object> owners;
  std::vector<int64_t> row = std::vector<int64_t>(kShape);
};

// Reads consecutive rows of a contiguous array with one pread. Planning would take longer than that
// read, and so would pybind11's dispatch, which is why this is a bare CPython function.
struct RowReader {
  py::object table;
  py::dtype dtype;
  std::vector<py::ssize_t> shape;  // a place for the number of rows, and then the shape of one
  const Table& layouts = table.cast<const BoundTable&>();

  py::array read(int64_t number, int64_t row, int64_t count) {
    const auto& numpy = py::detail::npy_api::get();
    const int single = count < 0;
    shape[0] = count;
    auto out = py::reinterpret_steal<py::array>(numpy.PyArray_NewFromDescr_(
        numpy.PyArray_Type_, dtype.inc_ref().ptr(), int(shape.size()) - single,
        shape.data() + single, nullptr, nullptr, 0, nullptr));
    if (!out) throw py::error_already_set();
    require(number >= 0 && number < layouts.count() && count != 0, "no such rows");
    const int64_t* array = layouts.array(number);
    const Encoding& encoding = layouts.encoding(array);
    const Bytes bytes{static_cast<std::byte*>(out.mutable_data()), out.nbytes()};
    const int64_t start = times(row, single ? bytes.size : bytes.size / count);
    require(encoding.storage == Storage::contiguous && !encoding.fortran &&
                start + bytes.size <= block_size(encoding, array + kShape),
            "these are not rows of a contiguous array");
    without_gil([&] {
      const Site site{array[kFile], number};
      read_one(*layouts.files, site, array[kOffset] + start, bytes);
      if (layouts.awaits_crc(number) && bytes.size == block_size(encoding, array + kShape)) {
        check_crc(layouts, site, bytes);
      }
    });
    return out;
  }

  static PyObject* call(PyObject* self, PyObject* const* arguments, Py_ssize_t given) {
    try {
      int64_t numbers[] = {-1, -1, -1};
      for (int i = 0; i < given && i < 3; ++i) numbers[i] = PyLong_AsLongLong(arguments[i]);
      if (PyErr_Occurred()) return nullptr;
      auto* reader = static_cast<RowReader*>(PyCapsule_GetPointer(self, nullptr));
      return reader->read(numbers[0], numbers[1], numbers[2]).release().ptr();
    } catch (const ReadError& error) {
      raise_fault(error);
    } catch (py::error_already_set& error) {
      error.restore();
    } catch (const std::exception& error) {
      PyErr_SetString(PyExc_ValueError, error.what());
    }
    return nullptr;
  }
};

py::object row_reader(py::object table, py::dtype dtype, std::vector<py::ssize_t> shape) {
  static PyMethodDef definition{"read", PyCFunction(reinterpret_cast<void (*)()>(&RowReader::call)),
                                METH_FASTCALL, nullptr};
  plain_array(py::array(dtype, 0));
  shape.insert(shape.begin(), 0);
  const py::capsule self(new RowReader{std::move(table), std::move(dtype), std::move(shape)},
                         [](void* reader) { delete static_cast<RowReader*>(reader); });
  PyObject* function = PyCFunction_New(&definition, self.ptr());
  if (function == nullptr) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(function);
}

// Everything that running tasks may touch.
struct Running {
  const uint64_t born = generation();
  std::vector<py::object> owners;
  Plan plan;
  std::shared_ptr<Tasks> tasks;
  std::atomic<bool> misfit{false};
};

// Reads that were dropped while a thread still ran one of their tasks. The GIL guards this list.
auto& abandoned = *new std::list<std::unique_ptr<Running>>;

// Frees the abandoned reads whose last task has ended. It never waits.
void release_abandoned() {
  std::list<std::unique_ptr<Running>> ended;  // freeing an owner can abandon other reads
  for (auto each = abandoned.begin(); each != abandoned.end();) {
    const auto current = each++;
    if ((*current)->born != generation() || (*current)->tasks->idle()) {
      ended.splice(ended.end(), abandoned, current);
    }
  }
  for (auto& each : ended) {
    if (each->born == generation()) continue;
    each->owners.clear();
    static_cast<void>(each.release());  // a thread of the parent may have been changing the rest
  }
}

class Reads {
 public:
  ~Reads() {
    if (!state_->tasks) return;
    if (state_->born == generation()) state_->tasks->cancel();
    abandoned.push_back(std::move(state_));
    release_abandoned();
  }

  void add(const py::object& table, const py::dtype& dtype, int64_t count, const py::object& arrays,
           const py::tuple& selection, const py::tuple& outputs, const py::object& places,
           const py::object& scale_start) {
    require(!state_->tasks, "the reads have started");
    state_->owners.insert(state_->owners.end(), {table, outputs});
    Read read;
    read.table = &table.cast<const BoundTable&>();
    read.count = count;
    read.arrays = per_sample(arrays, count);
    read.itemsize = dtype.itemsize();
    for (const py::handle axis : selection)
      read.selection.push_back(make_axis(axis.cast<py::tuple>(), count));
    for (const py::handle output : outputs) {
      read.casts.push_back(make_cast(output.cast<py::tuple>(), dtype));
      read.casts.back().misfit = &state_->misfit;
    }
    read.places = per_sample(places, count);
    read.scale_start = per_sample(scale_start, count);
    state_->plan.add(std::move(read));
  }

  void locate(const py::object& table, const py::object& arrays, const py::array& elements,
              int64_t unit, py::array runs) {
    require(!state_->tasks, "the reads have started");
    state_->owners.insert(state_->owners.end(), {table, arrays, elements, runs});
    const int64_t count = plain_array(elements).nbytes() / HeapObject::kStoredSize;
    require(integers(runs).size == 2 * count, "expected two numbers for each element");
    auto* out = static_cast<int64_t*>(runs.mutable_data());
    state_->plan.add(HeapLookup{&table.cast<const BoundTable&>(), count, per_sample(arrays, count),
                                bytes_of(elements), unit, out, out + count});
  }

  bool done() const { return state_->tasks && state_->tasks->done(); }

  void start(const std::shared_ptr<Pool>& pool, size_t threads) {
    if (state_->tasks) return;
    state_->tasks = state_->plan.tasks();
    pool_ = pool;
    if (threads > 0) submit(*pool, threads);
  }

  bool wait() {
    require(state_->tasks && state_->born == generation(),
            "the reads were not started in this process");
    Tasks& tasks = *state_->tasks;
    const std::shared_ptr<Pool> pool = pool_.lock();
    for (bool done = false; !done;) {
      without_gil([&] {
        const auto deadline = std::chrono::steady_clock::now() + kSignalInterval;
        // Going to sleep and being woken costs more than a small batch does. So while other threads
        // finish the last of these tasks, work on the batches that follow.
        while (tasks.work() || (pool && !tasks.idle() && pool->help())) {
          if (std::chrono::steady_clock::now() > deadline) return;
        }
        done = tasks.idle(kSignalInterval);
      });
      if (!done && PyErr_CheckSignals() != 0) throw py::error_already_set();
    }
    tasks.rethrow();
    return state_->misfit;
  }

  bool run(Pool& pool, size_t threads) {
    require(!state_->tasks, "the reads have started");
    state_->tasks = state_->plan.tasks();
    if (state_->plan.cost() >= kWorthSharing || slow()) submit(pool, threads);
    try {
      return wait();
    } catch (const py::error_already_set&) {  // the caller's buffers must not change after this
      state_->tasks->cancel();
      without_gil([&] {
        while (!state_->tasks->idle(kSignalInterval)) continue;
      });
      throw;
    }
  }

  std::pair<int64_t, double> cost() const {
    return state_->tasks ? state_->tasks->cost() : std::pair<int64_t, double>{};
  }

  bool slow() const { return state_->plan.slow(); }

 private:
  void submit(Pool& pool, size_t threads) {
    if (slow()) return start_waiting(state_->tasks, threads + 1);
    if (threads > 0) pool.submit(state_->tasks, threads);
  }

  std::unique_ptr<Running> state_ = std::make_unique<Running>();
  std::weak_ptr<Pool> pool_;
};

// The capsule is the base of every view of the block, so it dies with the last of them.
py::array take_buffer(size_t size) {
  static auto& buffers = *new Buffers(16, 128 << 20);
  release_abandoned();
  auto* block = new Buffers::Block(buffers.take(size));
  const py::capsule owner(block, [](void* pointer) {
    buffers.give_back(*std::unique_ptr<Buffers::Block>(static_cast<Buffers::Block*>(pointer)));
  });
  return py::array_t<uint8_t>(py::ssize_t(size), static_cast<uint8_t*>(block->data), owner);
}

// Unlike Python's `mmap`, this holds no descriptor, so a program can keep any number of batches.
py::array map_shared(int descriptor, size_t size) {
  void* data = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
  if (data == MAP_FAILED) throw std::bad_alloc();
  const py::capsule owner(new Buffers::Block{data, size}, [](void* pointer) {
    const std::unique_ptr<Buffers::Block> block(static_cast<Buffers::Block*>(pointer));
    munmap(block->data, block->size);
  });
  return py::array_t<uint8_t>(py::ssize_t(size), static_cast<uint8_t*>(data), owner);
}

void copy_to_row(py::array rows, int64_t row, py::handle source) {
  require(plain_array(rows).ndim() > 0 && 0 <= row && row < rows.shape(0), "there is no such row");
  const int64_t size = rows.nbytes() / rows.shape(0);
  const std::byte* bytes;
  if (py::isinstance<py::int_>(source)) {
    bytes = reinterpret_cast<const std::byte*>(source.cast<uintptr_t>());
  } else {
    const py::array values = plain_array(source);
    require(values.nbytes() == size, "the values do not fill one row");
    bytes = bytes_of(values);
  }
  std::byte* const out = static_cast<std::byte*>(rows.mutable_data()) + row * size;
  if (rows.nbytes() < kStreamedOutput) return void(std::memcpy(out, bytes, size_t(size)));
  stream(out, bytes, size_t(size));
  publish_streamed();
}

py::array moments(const py::array& values) {
  require(plain_array(values).ndim() == 3, "expected three axes");
  py::array_t<double> out({values.shape(1), py::ssize_t(sizeof(Moments) / sizeof(double))});
  auto* results = reinterpret_cast<Moments*>(out.mutable_data());
  const Type type = type_of(values.dtype());
  const py::ssize_t* shape = values.shape();
  const std::byte* bytes = bytes_of(values);
  without_gil([&] { find_moments(bytes, type, shape[0], shape[1], shape[2], results); });
  return out;
}

std::shared_ptr<Files> make_files(std::vector<std::string> paths, const py::array& identities) {
  const View<int64_t> numbers = integers(identities);
  std::vector<Identity> list;
  for (int64_t i = 0; i + 3 <= numbers.size; i += 3) {
    list.push_back({uint64_t(numbers[i]), numbers[i + 1], numbers[i + 2]});
  }
  return {new Files(std::move(paths), std::move(list)), [](Files* files) {
            ChunkCache::instance().forget(files->id());
            delete files;
          }};
}

void translate(std::exception_ptr pointer) {
  try {
    if (pointer) std::rethrow_exception(pointer);
  } catch (const ReadError& error) {
    raise_fault(error);
  }
}

}  // namespace
}  // namespace h5feed

PYBIND11_MODULE(_core, module) {
  using namespace h5feed;

  fault_type = PyErr_NewException("h5feed._core.Fault", nullptr, nullptr);
  module.attr("Fault") = py::handle(fault_type);
  py::register_local_exception_translator(translate);

  py::class_<Files, std::shared_ptr<Files>>(module, "Files")
      .def(py::init(&make_files))
      .def("check",
           [](Files& files, int32_t file) { without_gil([&] { read_one(files, {file}); }); })
      .def("redirect",
           [](Files& files, int64_t file, std::string path, int64_t inode, int64_t size,
              int64_t mtime_ns) {
             without_gil(
                 [&] { files.redirect(file, std::move(path), {uint64_t(inode), size, mtime_ns}); });
           })
      .def("gathers", [](Files& files,
                         int64_t file) { return can_gather() && files.acquire(file)->mappable(); })
      .def("duplicate", [](Files& files, int64_t file) { return files.acquire(file)->duplicate(); })
      .def("forget_chunks", [](Files& files) { ChunkCache::instance().forget(files.id()); })
      .def("close", &Files::close);

  py::class_<BoundTable>(module, "Table")
      .def(py::init<std::shared_ptr<Files>, py::list, py::array, py::array, py::array, py::array,
                    py::object, bool>())
      .def(py::init<py::array, py::object>())
      .def(py::init<py::array, py::array, py::array, int64_t>());

  py::class_<Pool, std::shared_ptr<Pool>>(module, "Pool").def(py::init<>());

  py::class_<Reads>(module, "Reads")
      .def(py::init<>())
      .def("add", &Reads::add)
      .def("locate", &Reads::locate)
      .def("start", &Reads::start)
      .def("done", &Reads::done)
      .def("slow", &Reads::slow)
      .def("wait", &Reads::wait)
      .def("run", &Reads::run)
      .def("cost", &Reads::cost);

  module.def("release_abandoned", [](const py::args&) { release_abandoned(); });
  module.def("take_buffer", &take_buffer);
  module.def("copy_to_row", &copy_to_row);
  module.def("moments", &moments);
  module.def("row_reader", &row_reader);
  module.def("map_shared", &map_shared);
  module.def("generation", &generation);
  module.def("children", &children);
  module.def("lookup3", &lookup3);
  module.def("plain_header", [](int descriptor, int64_t base, uint64_t address, py::handle names) {
    const auto found = plain_header(descriptor, base, address, integers(names));
    if (!found) return py::object(py::none());
    return py::object(py::make_tuple(py::bytes(found->rest), py::tuple(py::cast(found->shape)),
                                     found->address, found->size));
  });
  module.def("keeps_inodes", [](const std::string& path) {
    bool keeps = true;
    without_gil([&] { keeps = keeps_inodes(path); });
    return keeps;
  });
  module.def("allow_mapping", &allow_mapping);
  module.def("load_codec", &load_codec);
  module.def("set_cache_budget", &ChunkCache::set_budget);
  module.def("shrink_descriptors", &Files::shrink);
  module.def("use_vector_loops", &use_vector_loops);
}
