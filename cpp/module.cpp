// The binding: the only file that includes pybind11. src/h5feed/_core.pyi documents it.
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "codecs/lookup3.h"
#include "io/gather.h"
#include "io/read.h"
#include "plan/plan.h"
#include "runtime/buffers.h"
#include "runtime/error.h"
#include "runtime/fork.h"
#include "runtime/interpreter.h"
#include "runtime/pool.h"

namespace py = pybind11;

namespace h5feed {
namespace {

// Below this cost, waking another thread takes longer than it saves.
constexpr int64_t kWorthSharing = 3 << 19;
constexpr std::chrono::milliseconds kSignalInterval{50};

PyObject* fault_type = nullptr;

void raise_fault(const ReadError& error) {
  const py::tuple details = py::make_tuple(int(error.fault), error.what(), error.code, error.file,
                                           error.array, error.chunk, error.request);
  PyErr_SetObject(fault_type, details.ptr());
}

View<int64_t> integers(const py::handle& object) {
  if (object.is_none()) return {};
  require(py::array_t<int64_t, py::array::c_style>::check_(object), "expected packed int64");
  const auto array = py::reinterpret_borrow<py::array>(object);
  return {static_cast<const int64_t*>(array.data()), array.size()};
}

void require_plain(const py::array& array) {
  constexpr uint64_t kHoldsObjects = 1;
  require((array.flags() & py::array::c_style) && !(array.dtype().flags() & kHoldsObjects),
          "expected a C-contiguous array without objects");
}

Form make_form(const py::handle& item) {
  auto [storage, itemsize, ndim, fortran, chunks, filters, fill, skip] =
      item.cast<std::tuple<int, int64_t, int64_t, bool, std::vector<int64_t>,
                           std::vector<std::pair<int, int64_t>>, std::string, int64_t>>();
  require(storage >= 0 && storage <= int(Storage::fallback), "unknown storage");
  Form form{Storage(storage), itemsize, ndim, fortran, chunks, {}, fill, skip};
  for (const auto& [id, parameter] : filters) form.filters.push_back({id, parameter});
  return form;
}

Factor make_factor(const py::handle& item) {
  const auto parts = item.cast<py::tuple>();
  Factor factor{parts[0].cast<std::vector<int64_t>>(), parts[1].cast<int64_t>(),
                parts[2].cast<int64_t>(), parts[3].cast<int64_t>()};
  const View<int64_t> points = integers(parts[4]);
  require(!points.data || points.size == times(factor.count, int64_t(factor.axes.size())),
          "a factor has the wrong number of points");
  factor.points = points.data;
  return factor;
}

struct BoundTable : Table {
  BoundTable(std::shared_ptr<Files> all_files, const py::list& all_forms, py::array array_rows,
             py::array chunk_rows, py::array bytes, bool keep_resident)
      : owners{array_rows, chunk_rows, bytes} {
    require(all_files && array_rows.ndim() == 2, "expected files, and a row for each array");
    require_plain(bytes);
    files = std::move(all_files);
    for (const py::handle form : all_forms) forms.push_back(make_form(form));
    arrays = integers(array_rows);
    width = array_rows.shape(1);
    chunks = integers(chunk_rows);
    memory = {static_cast<const std::byte*>(bytes.data()), bytes.nbytes()};
    resident = keep_resident;
    validate();
  }

  py::array owners[3];
};

// One small record of contiguous arrays, with none of the planning that a batch needs.
class RecordReader {
 public:
  RecordReader(py::object table, py::dtype dtype, std::vector<py::ssize_t> shape)
      : owner_(std::move(table)),
        table_(owner_.cast<const BoundTable&>()),
        dtype_(std::move(dtype)),
        shape_(std::move(shape)) {
    require_plain(py::array(dtype_, 0));
  }

  // A bare CPython function: pybind11's dispatch would add a fifth to the cost of a small read.
  static py::object bind(py::object table, py::dtype dtype, std::vector<py::ssize_t> shape) {
    static PyMethodDef definition{"read", PyCFunction(reinterpret_cast<void (*)()>(&call)),
                                  METH_FASTCALL, nullptr};
    const py::capsule self(new RecordReader(std::move(table), std::move(dtype), std::move(shape)),
                           [](void* reader) { delete static_cast<RecordReader*>(reader); });
    PyObject* function = PyCFunction_New(&definition, self.ptr());
    if (function == nullptr) throw py::error_already_set();
    return py::reinterpret_steal<py::object>(function);
  }

 private:
  static PyObject* call(PyObject* self, PyObject* const* arguments, Py_ssize_t count) {
    try {
      require(count == 2, "expected an array and a row");
      const int64_t index = PyLong_AsLongLong(arguments[0]), row = PyLong_AsLongLong(arguments[1]);
      if (PyErr_Occurred()) return nullptr;
      const auto* reader = static_cast<const RecordReader*>(PyCapsule_GetPointer(self, nullptr));
      return reader->read(index, row).release().ptr();
    } catch (const ReadError& error) {
      raise_fault(error);
    } catch (py::error_already_set& error) {
      error.restore();
    } catch (const std::exception& error) {
      PyErr_SetString(PyExc_ValueError, error.what());
    }
    return nullptr;
  }

  py::array read(int64_t index, int64_t row) const {
    const auto& numpy = py::detail::npy_api::get();
    auto out = py::reinterpret_steal<py::array>(
        numpy.PyArray_NewFromDescr_(numpy.PyArray_Type_, dtype_.inc_ref().ptr(), int(shape_.size()),
                                    shape_.data(), nullptr, nullptr, 0, nullptr));
    if (!out) throw py::error_already_set();
    require(index >= 0 && index < table_.count(), "array out of range");
    const int64_t* array = table_.array(index);
    const Form& form = table_.form(array);
    const int64_t size = out.nbytes();
    require(form.storage == Storage::contiguous && !form.fortran && size > 0 && size <= kMaxRange &&
                times(row, size) + size <= block_size(form, array + kShape),
            "not a small record of a contiguous array");
    auto* bytes = static_cast<std::byte*>(out.mutable_data());
    without_gil([&] {
      read_one(*table_.files, int32_t(array[kFile]), int32_t(index), array[kOffset] + row * size,
               size, bytes);
    });
    return out;
  }

  py::object owner_;
  const Table& table_;
  py::dtype dtype_;
  std::vector<py::ssize_t> shape_;
};

// Joining needs the GIL released: a thread may be waiting for it in order to inflate.
struct BoundPool : Pool {
  ~BoundPool() { join(); }
  void join() {
    without_gil([&] { close(); });
  }
};

// Keeps the tables and outputs alive until no thread can touch them.
class BoundJob {
 public:
  ~BoundJob() {
    if (started_ && born_ != generation()) {
      new std::shared_ptr<Job>(std::move(job_));  // abandoned: see fork.h
      static_cast<void>(plan_.release());
    } else if (job_) {
      without_gil([&] { job_->cancel(); });
    }
  }

  void add(const py::object& table, const py::object& arrays, const py::object& rows,
           const py::tuple& factors, py::array out, const py::object& places) {
    require(!started_, "the job has started");
    require_plain(out);
    Request request;
    request.table = &table.cast<const BoundTable&>();
    request.arrays = integers(arrays);
    request.rows = integers(rows);
    request.places = integers(places);
    request.count = rows.is_none() ? request.arrays.size : request.rows.size;
    for (const py::handle factor : factors) request.selection.push_back(make_factor(factor));
    request.out = {static_cast<std::byte*>(out.mutable_data()), out.nbytes()};
    owners_.insert(owners_.end(), {table, out});
    plan_->add(request);
  }

  void start(const py::object& bound_pool, size_t threads, bool ahead) {
    require(!started_, "the job has started");
    auto& pool = bound_pool.cast<BoundPool&>();
    if (ahead) {
      owners_.push_back(bound_pool);
      later_ = &pool;
    }
    started_ = true;
    born_ = generation();
    job_ = std::make_shared<Job>(plan_->tasks());
    if (threads > 0 && (ahead || plan_->cost() >= kWorthSharing)) pool.submit(job_, threads);
  }

  void wait() {
    require(started_ && born_ == generation(), "the job was not started in this process");
    for (bool done = false; !done;) {
      without_gil([&] {
        const auto deadline = std::chrono::steady_clock::now() + kSignalInterval;
        // Going to sleep and being woken costs more than a small batch does, so while the last
        // tasks of this job run elsewhere, work on the jobs that follow it.
        while (job_->work() || (later_ && job_->running() && later_->help())) {
          if (std::chrono::steady_clock::now() > deadline) return;
        }
        done = job_->wait(kSignalInterval);
      });
      if (!done && PyErr_CheckSignals() != 0) throw py::error_already_set();
    }
  }

 private:
  std::vector<py::object> owners_;
  std::unique_ptr<Plan> plan_ = std::make_unique<Plan>();
  std::shared_ptr<Job> job_;
  Pool* later_ = nullptr;
  bool started_ = false;
  uint64_t born_ = 0;
};

// The capsule is the base of every view of the block, so it dies with the last of them.
py::array take_buffer(const std::shared_ptr<Buffers>& buffers, size_t size) {
  struct Loan {
    std::weak_ptr<Buffers> lender;
    Buffers::Block block;
  };
  const Buffers::Block block = buffers->take(size);
  const py::capsule owner(new Loan{buffers, block}, [](void* pointer) {
    const std::unique_ptr<Loan> loan(static_cast<Loan*>(pointer));
    const auto lender = loan->lender.lock();
    lender ? lender->give_back(loan->block) : Buffers::release(loan->block);
  });
  return py::array_t<uint8_t>(py::ssize_t(size), static_cast<uint8_t*>(block.data), owner);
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
           [](Files& files, int32_t file) { without_gil([&] { check_file(files, file, -1); }); })
      .def("gathers", [](Files& files,
                         int64_t file) { return can_gather() && files.acquire(file)->mappable(); })
      .def("duplicate", [](Files& files, int64_t file) { return files.acquire(file)->duplicate(); })
      .def("forget_chunks", [](Files& files) { ChunkCache::instance().forget(files.id()); })
      .def("close", &Files::close);

  py::class_<BoundTable>(module, "Table")
      .def(py::init<std::shared_ptr<Files>, py::list, py::array, py::array, py::array, bool>());

  py::class_<BoundPool>(module, "Pool").def(py::init<>()).def("close", &BoundPool::join);

  py::class_<BoundJob>(module, "Job")
      .def(py::init<>())
      .def("add", &BoundJob::add)
      .def("start", &BoundJob::start)
      .def("wait", &BoundJob::wait);

  py::class_<Buffers, std::shared_ptr<Buffers>>(module, "Buffers")
      .def(py::init<size_t, size_t>())
      .def("take", &take_buffer);

  module.def("record_reader", &RecordReader::bind);
  module.def("generation", &generation);
  module.def("lookup3", &lookup3);
  module.def("known_filters", &known_filters);
  module.def("set_cache_budget", &ChunkCache::set_budget);
  module.def("shrink_descriptors", &Files::shrink);
  module.def("stop_threads", [] { without_gil(Pool::stop_all); });
  module.def("borrow_inflate", [](py::handle zlib, py::handle raw, py::handle crc32) {
    borrow_inflate(zlib.ptr(), raw.ptr(), crc32.ptr());
  });
}
