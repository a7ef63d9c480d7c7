// The binding: the only file that includes pybind11. It turns Python's objects into the core's, by
// the names of their attributes. src/h5feed/_core.pyi documents it.
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <cstring>
#include <map>
#include <numeric>

#include "codecs/lookup3.h"
#include "convert/moments.h"
#include "http/client.h"
#include "plan/rows.h"
#include "program/program.h"
#include "program/ticket.h"
#include "runtime/fork.h"
#include "runtime/gil.h"
#include "store/gather.h"
#include "store/header.h"
#include "store/heap.h"
#include "store/remote.h"

namespace py = pybind11;
using namespace py::literals;

namespace h5feed {
namespace {

// Errors

PyObject *fault_type = nullptr, *misfit_type = nullptr, *shape_error_type = nullptr;

void raise_fault(const ReadError& error) {
  const py::tuple details = py::make_tuple(int(error.fault), error.what(), error.code,
                                           error.site.array, error.site.chunk, error.site.table);
  PyErr_SetObject(fault_type, details.ptr());
}

void translate(std::exception_ptr pointer) {
  try {
    if (pointer) std::rethrow_exception(pointer);
  } catch (const ReadError& error) {
    raise_fault(error);
  } catch (const ShapeError& error) {
    PyErr_SetObject(shape_error_type,
                    py::make_tuple(error.field, error.transform, error.slot, error.shape).ptr());
  }
}

// Arrays

using Owners = std::vector<py::object>;

// The attribute of that name. Making a string for each look-up would take longer than a small read.
#define ATTRIBUTE(owner, name)                                      \
  py::object((owner).attr([] {                                      \
    static PyObject* const text = PyUnicode_InternFromString(name); \
    return py::handle(text);                                        \
  }()))
#define NUMBER(owner, name) ATTRIBUTE(owner, name).cast<int64_t>()
#define NUMBERS(owner, name) ATTRIBUTE(owner, name).cast<Numbers>()
#define FLAG(owner, name) ATTRIBUTE(owner, name).cast<bool>()

bool holds_objects(const py::dtype& dtype) { return dtype.flags() & 1; }

py::array plain_array(py::handle object, bool packed = true) {
  require(py::isinstance<py::array>(object), "expected an array");
  auto array = py::reinterpret_borrow<py::array>(object);
  require((!packed || (array.flags() & py::array::c_style)) && !holds_objects(array.dtype()),
          "expected a C-contiguous array without objects");
  return array;
}

const std::byte* bytes_of(const py::array& array) {
  return static_cast<const std::byte*>(array.data());
}

// None gives an empty view.
template <class T = int64_t>
View<T> view_of(py::handle object) {
  if (object.is_none()) return {};
  require(py::array_t<T, py::array::c_style>::check_(object),
          "expected a packed array of another type");
  const auto array = py::reinterpret_borrow<py::array>(object);
  return {static_cast<const T*>(array.data()), array.size()};
}

template <class T = int64_t>
View<T> borrow(const py::object& object, Owners& owners) {
  return view_of<T>(owners.emplace_back(object));
}

Numbers numbers_of(py::handle object) {
  const View<int64_t> view = view_of(object);
  return {view.data, view.data + view.size};
}

py::array array_of(const Numbers& numbers) {
  return py::array_t<int64_t>(py::ssize_t(numbers.size()), numbers.data());
}

// The capsule is the base of every view of the memory, so it dies with the last of them.
py::array array_on(const Buffer& buffer, const py::dtype& dtype, const Numbers& shape) {
  const py::capsule owner(new Buffer(buffer),
                          [](void* each) { delete static_cast<Buffer*>(each); });
  return py::array(dtype, shape, buffer.get(), owner);
}

py::array bytes_on(const Buffer& buffer, int64_t size) {
  return array_on(buffer, py::dtype::of<uint8_t>(), {size});
}

Type type_of(const py::dtype& dtype) {
  return {dtype.kind() == 'm' ? 'M' : dtype.kind(), dtype.itemsize()};
}

bool is_swapped(const py::dtype& dtype) {
  return dtype.byteorder() == (__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__ ? '>' : '<');
}

Type float_type(const py::dtype& dtype) {
  require(dtype.kind() == 'f' && (dtype.itemsize() == 4 || dtype.itemsize() == 8),
          "expected float32 or float64");
  return type_of(dtype);
}

// Tables

Packing make_packing(py::handle packing) {
  if (packing.is_none()) return {};
  const auto real = [&](const char* name) { return packing.attr(name).cast<double>(); };
  return {real("scale"),
          real("offset"),
          packing.attr("missing").cast<std::vector<double>>(),
          real("low"),
          real("high"),
          packing.attr("stored_limits").cast<std::string>(),
          packing.attr("whole").cast<bool>()};
}

Encoding make_encoding(py::handle given) {
  const py::object decoding = ATTRIBUTE(given, "decoding"),
                   packing = ATTRIBUTE(decoding, "packing");
  Encoding encoding{
      Storage(std::clamp<int64_t>(NUMBER(given, "storage"), 0, int64_t(Storage::fallback))),
      NUMBER(given, "itemsize"),
      NUMBER(given, "ndim"),
      FLAG(given, "fortran"),
      NUMBERS(given, "chunks"),
      {},
      ATTRIBUTE(given, "fill").cast<std::string>(),
      NUMBER(given, "skip"),
      FLAG(given, "bytewise"),
      NUMBER(given, "heap_base"),
      make_packing(packing)};
  for (const py::handle text : ATTRIBUTE(given, "terminated")) {
    const auto [start, size] =
        encoding.packing.terminated.emplace_back(text.cast<std::pair<int64_t, int64_t>>());
    require(start >= 0 && size > 0 && size <= encoding.itemsize - start,
            "a text lies outside its element");
  }
  for (const py::handle filter : ATTRIBUTE(given, "filters")) {
    const auto [id, values] = filter.cast<std::pair<int, Numbers>>();
    encoding.filters.push_back({id, values});
  }
  const py::dtype dtype = ATTRIBUTE(given, "viewed_dtype");
  encoding.type = type_of(dtype), encoding.swapped = is_swapped(dtype);
  if (!packing.is_none()) encoding.unpacked = float_type(decoding.attr("unpacked_in"));
  if (encoding.storage != Storage::fallback) {
    encoding.has_crc = FLAG(given, "has_crc");
    return encoding;
  }
  const auto recipe = given.attr("recipe").attr("name").cast<std::string>();
  if (recipe == "SPARSE") encoding.storage = Storage::sparse;
  if (recipe == "SPARSE" || recipe == "RAGGED") encoding.row_bounds = RowBounds::offsets;
  if (recipe == "RAGGED_BY_ENDS") encoding.row_bounds = RowBounds::ends;
  if (recipe == "RAGGED_BY_RANGES") encoding.row_bounds = RowBounds::ranges;
  return encoding;
}

struct BoundTable : Table {
  BoundTable(int64_t its_id, std::shared_ptr<Store> all_files, const py::tuple& all_encodings,
             const py::array& array_rows, const py::array& chunk_rows, const py::array& bytes,
             const py::array& virtual_numbers, const py::object& source_table, bool keep_resident,
             bool is_direct)
      : owners{plain_array(bytes), source_table} {
    require(all_files && array_rows.ndim() == 2, "expected files, and a row for each array");
    id = its_id, files = std::move(all_files);
    for (const py::handle each : all_encodings) encodings.push_back(make_encoding(each));
    arrays = borrow(array_rows, owners), width = array_rows.shape(1);
    chunks = borrow(chunk_rows, owners);
    memory = {bytes_of(bytes), bytes.nbytes()};
    virtuals = borrow(virtual_numbers, owners);
    sources = source_table.cast<const BoundTable*>();
    resident = keep_resident, always_direct = is_direct;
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

  Owners owners;
  Numbers row = Numbers(kShape);
};

const Table& table_of(const py::object& table, Owners& owners) {
  return owners.emplace_back(table).cast<const BoundTable&>();
}

// Reads

PerSample per_sample(py::handle object, int64_t count) {
  if (PyLong_Check(object.ptr())) return object.cast<int64_t>();
  Numbers each = numbers_of(object);
  require(int64_t(each.size()) == count, "expected a number for each sample");
  return PerSample(std::move(each));
}

py::object to_python(const PerSample& numbers) {
  return numbers.varies() ? py::object(array_of(numbers.each())) : py::int_(numbers[0]);
}

AxisSelection make_axis(py::handle given, int64_t count) {
  AxisSelection axis;
  axis.axes = NUMBERS(given, "axes");
  axis.length = per_sample(ATTRIBUTE(given, "length"), count);
  axis.start = per_sample(ATTRIBUTE(given, "start"), count);
  axis.step = per_sample(ATTRIBUTE(given, "step"), count);
  if (const py::object points = ATTRIBUTE(given, "points"); !points.is_none()) {
    axis.points = std::make_shared<const Numbers>(numbers_of(points));
    const int64_t size = int64_t(axis.points->size()),
                  each = times(axis.length[0], int64_t(axis.axes.size()));
    require(!axis.length.varies() && (size == each || size == times(each, count)),
            "an axis has the wrong number of points");
    axis.points_pitch = size == each ? 0 : each;
  }
  require(axis.points || axis.axes.size() <= 1, "only points can lie on several axes");
  axis.low = per_sample(ATTRIBUTE(given, "low"), count);
  axis.high = per_sample(ATTRIBUTE(given, "high"), count);
  axis.edge = FLAG(given, "edge");
  axis.scale_step = per_sample(ATTRIBUTE(given, "scale_step"), count);
  axis.pitch = per_sample(ATTRIBUTE(given, "pitch"), count);
  return axis;
}

py::dict to_python(const AxisSelection& axis, int64_t count) {
  py::object points = py::none();
  if (axis.points) {
    Numbers shape{axis.length[0], int64_t(axis.axes.size())};
    if (axis.points_pitch) shape.insert(shape.begin(), count);
    points = array_of(*axis.points).reshape(shape);
  }
  return py::dict("axes"_a = py::tuple(py::cast(axis.axes)), "length"_a = to_python(axis.length),
                  "start"_a = to_python(axis.start), "step"_a = to_python(axis.step),
                  "points"_a = points, "low"_a = to_python(axis.low),
                  "high"_a = to_python(PerSample::combine(
                      [](int64_t high) { return std::min(high, kMaxSize); }, axis.high)),
                  "edge"_a = axis.edge, "scale_step"_a = to_python(axis.scale_step),
                  "pitch"_a = to_python(axis.pitch));
}

Cast make_cast(py::handle output, const py::dtype& stored) {
  const auto [buffer, given] = output.cast<std::pair<py::object, py::object>>();
  py::array out = plain_array(buffer, false);
  const Numbers strides = NUMBERS(given, "strides");
  const py::object member = ATTRIBUTE(given, "dtype");
  const py::dtype source = member.is_none() ? stored : py::dtype(member);
  require(size_t(out.ndim()) == 1 + strides.size(),
          "the output and the member differ in their axes");
  Cast cast;
  cast.member = NUMBER(given, "offset");
  cast.from = type_of(source);
  cast.to = FLAG(given, "bfloat16") ? Type{'B', 2} : type_of(out.dtype());
  cast.swapped = is_swapped(source);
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
  if (const py::object values = ATTRIBUTE(given, "fill"); !values.is_none()) {
    const py::array fill = plain_array(values);
    require(fill.itemsize() == cast.to.size && fill.size() > 0, "the fill has the wrong type");
    cast.fill = bytes_of(fill), cast.fill_count = fill.size();
  }
  if (const py::object values = ATTRIBUTE(given, "scales"); !values.is_none()) {
    const py::array table = plain_array(values);
    cast.scale_type = float_type(table.dtype());
    cast.scale_count = table.size() / 2;
    cast.offsets = bytes_of(table);
    cast.scales = cast.offsets + cast.scale_count * table.itemsize();
  }
  require(cast.fill_count <= 1 || cast.fill_count == cast.scale_count, "bad number of fill values");
  if (const py::object type = ATTRIBUTE(given, "unpacked_in"); !type.is_none())
    cast.unpacked = float_type(type);
  cast.raw =
      !cast.scales && !cast.unpacked.size && cast.to.kind != 'B' && source.equal(out.dtype());
  return cast;
}

Read make_read(py::handle given, const Table& table) {
  const py::dtype dtype = ATTRIBUTE(given, "dtype");
  Read read;
  read.table = &table, read.count = NUMBER(given, "size"), read.itemsize = dtype.itemsize();
  read.arrays = per_sample(ATTRIBUTE(given, "arrays"), read.count);
  for (const py::handle axis : ATTRIBUTE(given, "selection"))
    read.selection.push_back(make_axis(axis, read.count));
  if (!holds_objects(dtype)) {
    for (const py::handle output : ATTRIBUTE(given, "outputs"))
      read.casts.push_back(make_cast(output, dtype));
  }
  read.places = per_sample(ATTRIBUTE(given, "places"), read.count);
  read.scale_start = per_sample(ATTRIBUTE(given, "scale_start"), read.count);
  return read;
}

py::dict to_python(const Read& read) {
  py::list selection;
  for (const AxisSelection& axis : read.selection) selection.append(to_python(axis, read.count));
  py::object own = py::none();
  if (read.own) {
    const Cast& cast = read.casts[0];
    own = read.label == Read::kOwn
              ? array_on(read.own, py::dtype(cast.to.kind + std::to_string(cast.to.size)),
                         {cast.length})
              : bytes_on(read.own, cast.length * cast.pitch);
  }
  return py::dict(
      "table"_a = read.table->id, "label"_a = read.label, "own"_a = own, "output"_a = read.output,
      "size"_a = read.count, "arrays"_a = to_python(read.arrays), "selection"_a = selection,
      "places"_a = to_python(read.places), "scale_start"_a = to_python(read.scale_start));
}

py::list wait_for(Ticket& ticket) {
  py::list deferred;
  for (const Read& read : ticket.wait()) deferred.append(to_python(read));
  if (deferred.empty() && ticket.misfit()) {
    PyErr_SetNone(misfit_type);
    throw py::error_already_set();
  }
  return deferred;
}

std::unique_ptr<Ticket> plan_reads(const py::list& reads, const py::list& tables) {
  const auto owners = std::make_shared<Owners>();
  const auto all = std::make_shared<std::vector<Read>>();
  for (const py::handle given : reads) {
    owners->push_back(py::reinterpret_borrow<py::object>(given));
    const size_t number = all->size();
    all->emplace_back(make_read(given, table_of(tables[number], *owners))).label = int64_t(number);
  }
  const auto begin = [all](Plan& plan) {
    for (Read& read : *all) plan.add(std::move(read));
  };
  return std::make_unique<Ticket>(begin, nullptr, owners);
}

// `find` is `find_runs` or `find_values`, given all but its last argument.
template <class Find>
std::unique_ptr<Ticket> plan_search(py::array out, const std::shared_ptr<Owners>& owners,
                                    Find find) {
  require(borrow(out, *owners).size == 2 * out.shape(1), "expected two rows");
  auto* const numbers = static_cast<int64_t*>(out.mutable_data());
  const auto keep = [numbers](Plan&, const Runs& runs) {
    std::copy(runs.lengths.begin(), runs.lengths.end(),
              std::copy(runs.starts.begin(), runs.starts.end(), numbers));
  };
  return std::make_unique<Ticket>([=](Plan& plan) { find(plan, keep); }, nullptr, owners);
}

std::unique_ptr<Ticket> plan_runs(const py::object& given, py::handle arrays, py::handle rows,
                                  const py::array& out) {
  const auto owners = std::make_shared<Owners>();
  const int64_t count = out.shape(1);
  return plan_search(out, owners,
                     [=, table = &table_of(given, *owners), each = per_sample(arrays, count),
                      at = per_sample(rows, count)](Plan& plan, WithRuns then) {
                       find_runs(plan, *table, each, at, count, 0, false, std::move(then));
                     });
}

std::unique_ptr<Ticket> plan_values(const py::object& given, py::handle arrays,
                                    const py::array& elements, int64_t unit, const py::array& out) {
  const auto owners = std::make_shared<Owners>(Owners{plain_array(elements)});
  const int64_t count = out.shape(1);
  require(elements.nbytes() == count * HeapObject::kStoredSize,
          "expected an element for each value");
  return plan_search(out, owners,
                     [=, table = &table_of(given, *owners), each = per_sample(arrays, count),
                      bytes = bytes_of(elements)](Plan& plan, WithRuns then) {
                       find_values(plan, *table, each, bytes, count, unit, false, std::move(then));
                     });
}

// This is a bare CPython function, because pybind11's dispatch would take longer than the read.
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
    require(count != 0, "no such rows");
    const Bytes bytes{static_cast<std::byte*>(out.mutable_data()), out.nbytes()};
    const int64_t start = times(row, single ? bytes.size : bytes.size / count);
    without_gil([&] { read_rows(layouts, number, start, bytes); });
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

// Programs

Grid make_grid(py::handle given, Owners& owners) {
  const auto array = [&](const char* name) { return borrow(given.attr(name), owners); };
  const Grid grid{NUMBER(given, "length"), NUMBER(given, "entries"), NUMBERS(given, "strides"),
                  array("offsets"),        array("counts"),          array("firsts"),
                  array("lasts"),          array("listed"),          array("episodes")};
  grid.validate();
  return grid;
}

py::tuple find_samples(py::handle given, py::handle numbers) {
  Owners owners;
  const Samples samples = make_grid(given, owners).samples(numbers_of(numbers));
  py::array_t<int64_t> out({int64_t(samples.positions.size()) + 1, samples.count});
  int64_t* next = out.mutable_data();
  for (int64_t i = 0; i < samples.count; ++i) *next++ = samples.entries[i];
  for (const PerSample& axis : samples.positions) {
    for (int64_t i = 0; i < samples.count; ++i) *next++ = axis[i];
  }
  return py::make_tuple(out[py::int_(0)], out[py::slice(1, out.shape(0), 1)]);
}

struct BoundMap : IndexMap {
  BoundMap(std::string its_place, int64_t its_length, const py::object& its_chosen,
           int64_t its_start, int64_t its_step, const std::vector<std::shared_ptr<BoundMap>>& parts,
           Numbers numbers)
      : owner(its_chosen) {
    place = std::move(its_place), length = its_length, start = its_start, step = its_step;
    chosen = view_of(owner), inners = {parts.begin(), parts.end()},
    first_numbers = std::move(numbers);
    require((!chosen.size || chosen.size == length) && first_numbers.size() == inners.size(),
            "the parts of a map do not agree");
    int64_t first = 0;
    for (const auto& inner : inners)
      first_indices.push_back(std::exchange(first, first + inner->length));
  }

  // None unless the indices are packed int64, or a list of ints.
  py::object numbers(py::handle indices) const {
    Numbers each;
    if (PyList_CheckExact(indices.ptr())) {
      each.reserve(py::len(indices));
      for (const py::handle index : py::reinterpret_borrow<py::list>(indices)) {
        int overflow = !PyLong_CheckExact(index.ptr());
        if (!overflow) each.push_back(PyLong_AsLongLongAndOverflow(index.ptr(), &overflow));
        if (overflow) return py::none();
      }
    } else if (py::array_t<int64_t, py::array::c_style>::check_(indices) &&
               py::reinterpret_borrow<py::array>(indices).ndim() == 1) {
      each = numbers_of(indices);
    } else {
      return py::none();
    }
    replace_with_numbers(each);
    return array_of(each);
  }

  py::object owner;
};

Step make_step(py::handle given) {
  static const auto& kinds = *new std::map<std::string, Step::Kind>{
      {"crop", Step::Kind::crop},       {"flip", Step::Kind::flip},
      {"permute", Step::Kind::permute}, {"scale", Step::Kind::scale},
      {"agree", Step::Kind::agree},     {"box", Step::Kind::box},
      {"turn", Step::Kind::turn},       {"insert", Step::Kind::insert},
      {"resize", Step::Kind::resize},   {"warp", Step::Kind::warp}};
  static const auto& places =
      *new std::map<std::string, Step::Place>{{"start", Step::Place::start},
                                              {"center", Step::Place::center},
                                              {"random", Step::Place::random}};
  return {kinds.at(given.attr("kind").cast<std::string>()),
          NUMBER(given, "transform"),
          NUMBERS(given, "axes"),
          NUMBER(given, "column"),
          NUMBER(given, "size"),
          NUMBER(given, "padding"),
          places.at(given.attr("place").cast<std::string>()),
          given.attr("probability").cast<double>(),
          NUMBERS(given, "shape"),
          std::max<int64_t>(NUMBER(given, "unit"), 1),
          given.attr("ranges").cast<std::vector<double>>(),
          FLAG(given, "linear"),
          given.attr("fill").cast<double>()};
}

std::vector<Pass> make_passes(py::handle all) {
  std::vector<Pass> passes;
  for (const py::handle given : all) {
    const py::dtype dtype = given.attr("dtype");
    const py::array model(py::dtype(given.attr("result")), Numbers{1});
    Pass& pass =
        passes.emplace_back(Pass{FLAG(given, "bfloat16") ? Type{'B', 2} : type_of(dtype),
                                 {},
                                 make_cast(py::make_tuple(model, given.attr("cast")), dtype)});
    for (const py::handle step : given.attr("steps")) pass.steps.push_back(make_step(step));
    require(passes.size() == 1 || passes.end()[-2].cast.to.size == pass.type.size,
            "two passes differ in their types");
  }
  return passes;
}

struct BoundPasses {
  explicit BoundPasses(const py::list& all)
      : owner(all), passes(make_passes(all)), result(all[all.size() - 1].attr("result")) {}

  py::object apply(const py::array& sample, py::handle draws, py::handle lengths, int64_t slot,
                   const py::object& rows, int64_t row) const {
    require(plain_array(sample).itemsize() == passes[0].type.size &&
                uintptr_t(sample.data()) % size_t(std::min<int64_t>(sample.itemsize(), 8)) == 0,
            "the sample has another type");
    const View<double> values = view_of<double>(draws);
    const View<int64_t> used = view_of(lengths);
    const int64_t width = values.size ? py::reinterpret_borrow<py::array>(draws).shape(1) : 0;
    require(
        slot >= 0 && (slot + 1) * width <= values.size && (!used.size || used.size == values.size),
        "expected draws for the sample");
    SamplePasses planned(passes, {sample.shape(), sample.shape() + sample.ndim()},
                         {values.data, const_cast<int64_t*>(used.data), width}, slot);
    const Numbers& shape = planned.shape();
    const int64_t size = std::accumulate(shape.begin(), shape.end(), int64_t{1}, times);
    py::array out = rows.is_none() ? py::array() : plain_array(rows);
    const bool fits = !rows.is_none() && out.ndim() > 0 && out.dtype().equal(result) &&
                      Numbers(out.shape() + 1, out.shape() + out.ndim()) == shape;
    if (!fits) out = array_on(take_buffer(times(size, result.itemsize())), result, shape);
    const Destination to{static_cast<std::byte*>(out.mutable_data()), out.size(),
                         fits ? times(row, size) : 0};
    const std::byte* const from = bytes_of(sample);
    std::atomic<bool> misfit{false};
    without_gil([&] { planned.run(from, to, misfit), publish_streamed(); });
    return fits ? py::object(py::none()) : out;
  }

  py::object owner;
  std::vector<Pass> passes;
  py::dtype result;
};

struct BoundProgram : Program {
  // The dtype of a buffer, and the axes that each element adds.
  using Element = std::pair<py::dtype, Numbers>;

  BoundProgram(const py::list& all_grids, const py::list& all_fields) : owners{all_fields} {
    int64_t first = 0;
    for (const py::handle each : all_grids)
      firsts.push_back(
          std::exchange(first, first + grids.emplace_back(make_grid(each, owners)).length));
    for (const py::handle field : all_fields) {
      std::vector<FieldPlan>& plans = fields.emplace_back();
      for (const py::handle each : field) plans.push_back(make_plan(each));
    }
    validate();
  }

  FieldPlan make_plan(py::handle given) {
    FieldPlan plan;
    plan.dataset = NUMBER(given, "dataset"), plan.table = &table_of(given.attr("table"), owners);
    if (const py::object ragged = given.attr("ragged"); !ragged.is_none())
      plan.ragged = &table_of(ragged, owners);
    plan.variant_of = borrow<int32_t>(given.attr("variant_of"), owners);
    plan.direct = FLAG(given, "direct"), plan.pads_episodes = FLAG(given, "pads_episodes");
    plan.starts = borrow(given.attr("starts"), owners);
    const Numbers outputs = NUMBERS(given, "outputs");
    for (const py::handle each : given.attr("variants")) {
      const int64_t output = outputs.at(plan.variants.size());
      plan.variants.emplace_back(make_variant(each)).output = output;
    }
    return plan;
  }

  Variant make_variant(py::handle given) {
    const py::dtype dtype = given.attr("dtype");
    Variant variant;
    variant.label = int64_t(elements.size());
    variant.itemsize = dtype.itemsize(), variant.holds_objects = holds_objects(dtype);
    for (const py::handle axis : given.attr("axes"))
      variant.axes.push_back(
          {make_axis(axis.attr("selection"), 1), NUMBER(axis, "follows"), NUMBER(axis, "unit")});
    variant.hidden = size_t(NUMBER(given, "hidden")), variant.shape = NUMBERS(given, "lengths");
    for (const py::handle step : given.attr("steps")) variant.steps.push_back(make_step(step));
    if (const py::object columns = given.attr("columns"); !columns.is_none()) {
      variant.columns = std::make_shared<const ColumnChoice>(view_of(columns));
    }
    variant.join_axis = NUMBER(given, "join_axis"),
    variant.join_start = NUMBER(given, "join_start");
    variant.passes = make_passes(given.attr("passes"));
    std::vector<Element>& own = elements.emplace_back();
    for (const py::handle target : given.attr("targets")) {
      own.emplace_back(target.attr("dtype"), NUMBERS(target, "shape"));
      variant.targets.push_back(make_target(target, dtype));
    }
    if (variant.passes.empty()) return variant;
    variant.first_target = make_target(given.attr("first_target"), dtype);
    require(variant.first_target.element_size == variant.passes[0].type.size &&
                variant.targets.at(0).element_size == variant.passes.back().cast.to.size,
            "the passes do not fit the buffers");
    return variant;
  }

  // The casts are made for a buffer of one element, and each batch moves them to its own.
  static Target make_target(py::handle given, const py::dtype& stored) {
    Numbers shape = NUMBERS(given, "shape");
    shape.insert(shape.begin(), 1);
    const py::array model(py::dtype(given.attr("dtype")), shape);
    Target target{holds_objects(model.dtype()) ? -1 : model.nbytes(), {}};
    if (holds_objects(stored)) return target;
    for (const py::handle output : given.attr("outputs")(model)) {
      Cast cast = make_cast(output, stored);
      const int64_t offset = std::exchange(cast.out, nullptr) - bytes_of(model);
      cast.pitch = model.nbytes();
      target.casts.emplace_back(std::move(cast), offset);
    }
    return target;
  }

  Owners owners;
  std::vector<std::vector<Element>> elements;  // by the variants' labels
};

struct BatchTicket : Ticket {
  BatchTicket(const std::shared_ptr<Batch>& its_batch, const std::shared_ptr<Owners>& owners,
              const BoundProgram& its_program, py::object given)
      : Ticket([batch = its_batch.get()](Plan& plan) { batch->begin(plan); }, its_batch, owners,
               &its_program.pace),
        program(its_program),
        batch(*its_batch),
        given_buffers(std::move(given)) {}

  py::list buffers(size_t field, const Piece& piece) {
    if (!given_buffers.is_none()) {
      if (const py::list given = py::list(given_buffers)[field]; !given.empty()) return given;
    }
    py::list arrays;
    for (const auto& [dtype, inner] : program.elements[size_t(piece.variant->label)]) {
      Numbers shape{piece.size};
      if (piece.shapes.size() == 1) {
        shape = {int64_t(piece.slots.size())};
        shape.insert(shape.end(), piece.shapes[0].begin(), piece.shapes[0].end());
      }
      shape.insert(shape.end(), inner.begin(), inner.end());
      if (const Buffer& buffer = piece.buffers[arrays.size()]) {
        arrays.append(array_on(buffer, dtype, shape));
        continue;
      }
      py::object& made = objects[&piece.buffers[arrays.size()]];
      arrays.append(made ? made : made = py::array(dtype, shape));
    }
    return arrays;
  }

  py::list arrays(const py::list& fields) {
    py::list found;
    for (const py::handle each : fields) {
      const auto field = each.cast<size_t>();
      found.append(buffers(field, batch.pieces(field).at(0))[0]);
    }
    return found;
  }

  py::list pieces(size_t field) {
    py::list found;
    for (const Piece& piece : batch.pieces(field)) {
      found.append(py::dict("label"_a = piece.variant->label, "slots"_a = array_of(piece.slots),
                            "shapes"_a = piece.shapes, "buffers"_a = buffers(field, piece)));
    }
    return found;
  }

  const BoundProgram& program;
  const Batch& batch;
  py::object given_buffers;
  std::map<const Buffer*, py::object> objects;  // the buffers that the core cannot make
};

std::unique_ptr<BatchTicket> submit(const py::object& self, py::handle numbers,
                                    const py::object& draws, const py::object& lengths,
                                    const py::object& buffers) {
  Ticket::release_abandoned();
  const auto owners = std::make_shared<Owners>(Owners{self, buffers});
  const auto& program = self.cast<const BoundProgram&>();
  Numbers each = numbers_of(numbers);
  const View<double> values = borrow<double>(draws, *owners);
  const View<int64_t> used = borrow(lengths, *owners);
  const int64_t width = draws.is_none() ? 0 : py::array(draws).shape(1);
  require(values.size == width * int64_t(each.size()) && (!used.size || used.size == values.size),
          "expected draws for each sample");
  std::vector<std::vector<Bytes>> given;
  for (const py::handle field : buffers.is_none() ? py::list() : py::list(buffers)) {
    std::vector<Bytes>& own = given.emplace_back();
    for (const py::handle buffer : field) {
      py::array array = plain_array(buffer);
      own.push_back({static_cast<std::byte*>(array.mutable_data()), array.nbytes()});
    }
  }
  const auto batch = std::make_shared<Batch>(
      program, std::move(each), Draws{values.data, const_cast<int64_t*>(used.data), width},
      std::move(given));
  return std::make_unique<BatchTicket>(batch, owners, program, buffers);
}

// The rest

void copy_to_row(py::array rows, int64_t row, const py::array& values) {
  require(plain_array(rows).ndim() > 0 && 0 <= row && row < rows.shape(0), "there is no such row");
  const int64_t size = rows.nbytes() / rows.shape(0);
  require(plain_array(values).nbytes() == size, "the values do not fill one row");
  std::byte* const out = static_cast<std::byte*>(rows.mutable_data()) + row * size;
  if (rows.nbytes() < kStreamedOutput) return void(std::memcpy(out, values.data(), size_t(size)));
  stream(out, bytes_of(values), size_t(size));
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

std::shared_ptr<Store> make_files(std::vector<std::string> paths, const py::array& identities,
                                  const std::vector<std::shared_ptr<Remote>>& remotes) {
  const View<int64_t> numbers = view_of(identities);
  std::vector<Identity> list;
  for (int64_t i = 0; i + 3 <= numbers.size; i += 3) {
    list.push_back({uint64_t(numbers[i]), numbers[i + 1], numbers[i + 2]});
  }
  return {new Store(std::move(paths), std::move(list), {remotes.begin(), remotes.end()}),
          [](Store* files) {
            ChunkCache::instance().forget(files->id());
            delete files;
          }};
}

py::bytes read_bytes(Store& store, int64_t file, int64_t offset, int64_t size) {
  require(offset >= 0 && size >= 0, "a range is negative");
  const py::bytes out(nullptr, size_t(size));
  const Bytes bytes{reinterpret_cast<std::byte*>(PyBytes_AS_STRING(out.ptr())), size};
  without_gil([&] { read_one(store, {file}, offset, bytes); });
  return out;
}

py::object find_decoded(const Store& files, int64_t file, int64_t address, int64_t size) {
  const ChunkCache::Chunk chunk = ChunkCache::instance().find({files.id(), file, address, size});
  return chunk ? py::object(bytes_on(Buffer(chunk, chunk->data()), size)) : py::none();
}

void keep_decoded(const Store& files, int64_t file, int64_t address, const py::array& values) {
  const std::byte* const bytes = bytes_of(plain_array(values));
  const int64_t size = values.nbytes();
  without_gil([&] {
    ChunkCache::instance().get({files.id(), file, address, size},
                               [&](Scratch& out) { std::copy_n(bytes, size, out.reserve(size)); });
  });
}

// URLs

PyObject* sign = nullptr;
std::atomic<bool> is_leaving{false};

void attend() {
  if (PyErr_CheckSignals() != 0) throw py::error_already_set();
  if (is_leaving) throw Cancelled();
  if (!sign) return;
  for (const int64_t signer : Remote::take_signers()) py::handle{sign}(signer);
}

using VersionTuple = std::tuple<int64_t, std::string, std::string, bool>;

std::shared_ptr<Remote> make_remote(std::string url, std::vector<std::string> headers,
                                    std::string certificates, const std::string& resolved,
                                    const VersionTuple& version, int64_t signer, double seconds) {
  const auto& [size, etag, modified, has_ranges] = version;
  return std::make_shared<Remote>(
      Address{std::move(url), std::move(headers), std::move(certificates)}, resolved,
      Version{size, etag, modified, has_ranges}, signer, seconds);
}

py::tuple probe(Remote& remote, int64_t size) {
  std::string start;
  without_gil([&] { start = remote.probe(size); });
  const Version& found = remote.version();
  return py::make_tuple(py::make_tuple(found.size, py::bytes(found.etag), py::bytes(found.modified),
                                       found.has_ranges),
                        py::bytes(start));
}

py::list read_remote(const Remote& remote, const std::vector<std::pair<int64_t, int64_t>>& wanted) {
  py::list results;
  std::vector<std::pair<int64_t, Bytes>> ranges;
  for (const auto& [offset, size] : wanted) {
    require(offset >= 0 && size >= 0, "a range is negative");
    const py::bytes out(nullptr, size_t(size));
    ranges.push_back({offset, {reinterpret_cast<std::byte*>(PyBytes_AS_STRING(out.ptr())), size}});
    results.append(out);
  }
  without_gil([&] { remote.read(ranges); });
  return results;
}

}  // namespace
}  // namespace h5feed

PYBIND11_MODULE(_core, module) {
  using namespace h5feed;
  const auto exception = [&](const std::string& name) {
    PyObject* const type = PyErr_NewException(("h5feed._core." + name).c_str(), nullptr, nullptr);
    module.attr(name.c_str()) = py::handle(type);
    return type;
  };
  fault_type = exception("Fault"), misfit_type = exception("Misfit"),
  shape_error_type = exception("ShapeError");
  py::register_local_exception_translator(translate);

  attend_to_python = attend;

  py::class_<Remote, std::shared_ptr<Remote>>(module, "Remote")
      .def(py::init(&make_remote))
      .def("probe", &probe)
      .def("read", &read_remote)
      .def("download", [](Remote& remote,
                          int descriptor) { without_gil([&] { remote.download(descriptor); }); })
      .def("resolved", [](const Remote& remote) { return py::bytes(remote.resolved()); })
      .def("set_origin", &Remote::set_origin);
  py::class_<Store, std::shared_ptr<Store>>(module, "Store")
      .def(py::init(&make_files))
      .def("check",
           [](Store& files, int32_t file) { without_gil([&] { read_one(files, {file}); }); })
      .def("redirect",
           [](Store& files, int64_t file, std::string path, int64_t inode, int64_t size,
              int64_t mtime_ns) {
             without_gil(
                 [&] { files.redirect(file, std::move(path), {uint64_t(inode), size, mtime_ns}); });
           })
      .def("gathers", [](Store& files,
                         int64_t file) { return can_gather() && files.acquire(file)->mappable(); })
      .def("read", &read_bytes)
      .def("forget_chunks", [](Store& files) { ChunkCache::instance().forget(files.id()); })
      .def("find_decoded", &find_decoded)
      .def("keep_decoded", &keep_decoded)
      .def("close", &Store::close);
  py::class_<BoundTable>(module, "Table")
      .def(py::init<int64_t, std::shared_ptr<Store>, py::tuple, py::array, py::array, py::array,
                    py::array, py::object, bool, bool>())
      .def(py::init<py::array, py::object>());
  py::class_<Pool, std::shared_ptr<Pool>>(module, "Pool").def(py::init<>());
  py::class_<Ticket>(module, "Ticket")
      .def("start", &Ticket::start)
      .def("wait", &wait_for)
      .def("resume", &Ticket::resume)
      .def("cost", [](const Ticket& ticket) {
        const Cost cost = ticket.cost();
        return std::tuple(cost.traffic.bytes, cost.traffic.direct_bytes, cost.traffic.requests,
                          cost.traffic.retries, cost.seconds, cost.planning_seconds);
      });
  py::class_<BatchTicket, Ticket>(module, "BatchTicket")
      .def("arrays", &BatchTicket::arrays)
      .def("pieces", &BatchTicket::pieces);
  py::class_<BoundPasses>(module, "Passes")
      .def(py::init<py::list>())
      .def("apply", &BoundPasses::apply);
  py::class_<BoundProgram>(module, "Program")
      .def(py::init<py::list, py::list>())
      .def("submit", &submit)
      .def("pace", [](const BoundProgram& program) { return int(program.pace.load()); });
  py::class_<BoundMap, std::shared_ptr<BoundMap>>(module, "IndexMap")
      .def(py::init<std::string, int64_t, py::object, int64_t, int64_t,
                    std::vector<std::shared_ptr<BoundMap>>, Numbers>(),
           "place"_a, "length"_a, "chosen"_a = py::none(), "start"_a = 0, "step"_a = 1,
           "inners"_a = py::tuple(), "first_numbers"_a = py::tuple())
      .def("numbers", &BoundMap::numbers);

  module.def("plan_reads", &plan_reads);
  module.def("plan_runs", &plan_runs);
  module.def("plan_values", &plan_values);
  module.def("find_samples", &find_samples);
  module.def("release_abandoned", [](const py::args&) { Ticket::release_abandoned(); });
  module.def("take_buffer", [](int64_t size) { return bytes_on(take_buffer(size), size); });
  module.def("map_shared", [](int descriptor, int64_t size) {
    return bytes_on(map_shared(descriptor, size), size);
  });
  module.def("copy_to_row", &copy_to_row);
  module.def("moments", &moments);
  module.def("row_reader", &row_reader);
  module.def("load_curl", [](const std::string& path, py::function signer) {
    load_curl(path);
    sign = signer.release().ptr();
  });
  module.def("requests_made", [] { return std::pair(traffic.requests, traffic.retries); });
  module.def("end_waits", [](bool end) { is_leaving = end; });
  module.def("generation", &generation);
  module.def("children", &children);
  module.def("lookup3", &lookup3);
  module.def("plain_header", [](int descriptor, int64_t base, uint64_t address, py::handle names) {
    const auto found = plain_header(descriptor, base, address, view_of(names));
    if (!found) return py::object(py::none());
    return py::object(py::make_tuple(py::bytes(found->rest), py::tuple(py::cast(found->shape)),
                                     found->address, found->size));
  });
  module.def("keeps_inodes", [](const std::string& path) {
    bool keeps = true;
    without_gil([&] { keeps = keeps_inodes(path); });
    return keeps;
  });
  module.def("is_on_local_disk", &is_on_local_disk);
  module.def("use_cached_pages", &use_cached_pages);
  module.def("allow_mapping", &allow_mapping);
  module.def("load_codec", &load_codec);
  module.def("set_cache_budget", &ChunkCache::set_budget);
  module.def("shrink_descriptors", &Store::shrink);
  module.def("use_vector_loops", &use_vector_loops);
}
