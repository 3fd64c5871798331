// Looks at hundreds of PyTorch's tensors for signs of a write. DLPack would be quicker, but counts as a write
// itself.

#include <vector>

#include "bindings.h"

namespace ingot::python {
namespace {

// nanobind's own call adds a tenth to these methods.
nb::object invoke(nb::handle function, nb::handle argument = {}) {
  PyObject* pointer = argument.ptr();
  PyObject* result = PyObject_Vectorcall(function.ptr(), &pointer, argument ? 1 : 0, nullptr);
  if (result == nullptr) throw nb::python_error();
  return nb::steal(result);
}

class Glance {
 public:
  Glance(const nb::tuple& tensors, const nb::type_object& tensor_type, nb::callable is_marked)
      : is_marked_(std::move(is_marked)),
        storage_of_(tensor_type.attr("untyped_storage")),
        offset_of_(tensor_type.attr("storage_offset")) {
    for (const nb::handle tensor : tensors) {
      const bool has_version = !nb::cast<bool>(tensor.attr("is_inference")());
      seen_.push_back(
          {nb::weakref(storage_of_(tensor)), offset_of(tensor), has_version ? version_of(tensor) : kNone});
    }
  }

  bool is_unchanged(const nb::tuple& tensors) const {
    if (tensors.size() != seen_.size()) return false;
    auto seen = seen_.begin();
    for (const nb::handle tensor : tensors) {
      const auto& [storage, offset, version] = *seen++;
      if (!invoke(is_marked_, tensor).is(Py_True) || !invoke(storage_of_, tensor).is(invoke(storage)) ||
          offset_of(tensor) != offset || (version != kNone && version_of(tensor) != version)) {
        return false;
      }
    }
    return true;
  }

 private:
  static constexpr int64_t kNone = -1;

  struct Seen {
    nb::weakref storage;
    int64_t offset, version;
  };

  int64_t offset_of(nb::handle tensor) const { return nb::cast<int64_t>(invoke(offset_of_, tensor)); }
  static int64_t version_of(nb::handle tensor) {
    static const nb::handle kVersion = PyUnicode_InternFromString("_version");
    return nb::cast<int64_t>(nb::getattr(tensor, kVersion));
  }

  nb::object is_marked_, storage_of_, offset_of_;
  std::vector<Seen> seen_;
};

nb::bytes identities(const nb::tuple& objects) {
  const auto addresses = transformed(objects, [](nb::handle object) { return object.ptr(); });
  return nb::bytes(static_cast<const void*>(addresses.data()), addresses.size() * sizeof(void*));
}

}  // namespace

void bind_glance(nb::module_& core) {
  core.def("identities", &identities);
  nb::class_<Glance>(core, "Glance")
      .def(nb::init<const nb::tuple&, const nb::type_object&, nb::callable>())
      .def("is_unchanged", &Glance::is_unchanged);
}

}  // namespace ingot::python
