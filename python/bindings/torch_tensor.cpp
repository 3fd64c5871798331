#include "torch_tensor.h"

#include <algorithm>
#include <utility>

namespace ingot::python {
namespace {

// The start of DLPackExchangeAPI, in version 1 of DLPack.
struct ExchangeTable {
  uint32_t major, minor;
  const ExchangeTable* previous;  // for an older version, or null
  const void *allocate, *export_owned, *import_owned;
  int (*export_borrowed)(void* object, nb::dlpack::dltensor* tensor);
};

// What it holds is never released, since the interpreter may be gone by then.
struct Torch {
  nb::handle tensor, parameter;
  nb::handle is_neg, storage_offset, untyped_storage, nbytes;  // the names of methods
  const ExchangeTable* table = nullptr;                        // null until `use_torch`
} torch_api;

void use_torch(const nb::type_object& tensor, const nb::type_object& parameter) {
  const nb::object capsule = nb::getattr(tensor, "__dlpack_c_exchange_api__", nb::none());
  constexpr const char* kName = "dlpack_exchange_api";
  if (PyCapsule_IsValid(capsule.ptr(), kName) == 0) return;
  const auto* table = static_cast<const ExchangeTable*>(PyCapsule_GetPointer(capsule.ptr(), kName));
  while (table != nullptr && table->major != 1) table = table->previous;
  if (table == nullptr || table->export_borrowed == nullptr) return;
  const auto name = PyUnicode_InternFromString;
  torch_api = {tensor.inc_ref(),        parameter.inc_ref(), name("is_neg"), name("storage_offset"),
               name("untyped_storage"), name("nbytes"),      table};
}

nb::object call_method(nb::handle object, nb::handle name) { return object.attr(name)(); }

bool are_plain(const nb::list& tensors) {
  nb::dlpack::dltensor found;
  return std::all_of(tensors.begin(), tensors.end(), [&](nb::handle x) { return peek_checked(x, found); });
}

}  // namespace

bool is_plain_torch(nb::handle tensor) {
  return tensor.type().is(torch_api.tensor) || tensor.type().is(torch_api.parameter);
}

bool peek(nb::handle tensor, nb::dlpack::dltensor& found) {
  if (torch_api.table == nullptr) return false;
  if (torch_api.table->export_borrowed(tensor.ptr(), &found) != 0) {
    PyErr_Clear();
    return false;
  }
  found.data = static_cast<std::byte*>(found.data) + std::exchange(found.byte_offset, 0);
  return true;
}

int64_t storage_offset(nb::handle tensor) {
  return nb::cast<int64_t>(call_method(tensor, torch_api.storage_offset));
}

int64_t storage_bytes(nb::handle tensor) {
  return nb::cast<int64_t>(call_method(call_method(tensor, torch_api.untyped_storage), torch_api.nbytes));
}

bool holds_its_elements(nb::handle tensor, const nb::dlpack::dltensor& found) {
  if (call_method(tensor, torch_api.is_neg).is(Py_True)) return false;
  if (std::find(found.shape, found.shape + found.ndim, 0) != found.shape + found.ndim) return true;
  // The address of a tensor without memory is only its offset.
  const int64_t offset = storage_offset(tensor), width = found.dtype.bits / 8;
  if (reinterpret_cast<intptr_t>(found.data) == offset * width || found.data == nullptr) return false;
  if (offset == 0) return true;
  int64_t last = offset;
  for (int axis = 0; axis < found.ndim; ++axis) last += (found.shape[axis] - 1) * found.strides[axis];
  return (last + 1) * width <= storage_bytes(tensor);
}

void bind_torch_tensor(nb::module_& core) {
  core.def("use_torch", &use_torch);
  core.def("are_plain", &are_plain);
}

}  // namespace ingot::python
