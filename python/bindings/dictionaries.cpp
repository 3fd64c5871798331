// Notices changes to thousands of dictionaries and lists. Python would touch every value to count a
// reference, and take longer over a U-Net than the GPU does.

#include <array>
#include <utility>
#include <vector>

#include "bindings.h"

namespace ingot::python {
namespace {

class Dictionaries {
 public:
  explicit Dictionaries(std::vector<nb::dict> dictionaries, const std::vector<nb::list>& lists)
      : dictionaries_(std::move(dictionaries)) {
    for (const nb::list& list : lists)
      lists_.emplace_back(list, nb::steal<nb::tuple>(PyList_AsTuple(list.ptr())));
    for (const nb::dict& dictionary : dictionaries_) {
      for (const auto [key, value] : dictionary) items_.emplace_back(nb::borrow(key), nb::borrow(value));
      ends_.push_back(items_.size());
    }
  }

  bool are_unchanged() const {
    size_t item = 0;
    for (size_t i = 0; i < dictionaries_.size(); ++i) {
      PyObject *key = nullptr, *value = nullptr;
      for (Py_ssize_t at = 0; PyDict_Next(dictionaries_[i].ptr(), &at, &key, &value) != 0; ++item) {
        if (item == ends_[i] || key != items_[item].first.ptr() || value != items_[item].second.ptr())
          return false;
      }
      if (item != ends_[i]) return false;
    }
    for (const auto& [list, items] : lists_) {
      if (list.size() != items.size()) return false;
      for (Py_ssize_t i = 0; i < std::ssize(items); ++i) {
        if (PyList_GetItem(list.ptr(), i) != PyTuple_GetItem(items.ptr(), i)) return false;
      }
    }
    return true;
  }

  // A module's dictionary leads back to whatever watches it, so the collector must see these references.
  static int traverse(PyObject* self, visitproc visit, void* arg) {
    Py_VISIT(Py_TYPE(self));
    if (!nb::inst_ready(self)) return 0;
    const Dictionaries& held = *nb::inst_ptr<Dictionaries>(self);
    for (const nb::dict& dictionary : held.dictionaries_) Py_VISIT(dictionary.ptr());
    for (const auto& [key, value] : held.items_) {
      Py_VISIT(key.ptr());
      Py_VISIT(value.ptr());
    }
    for (const auto& [list, items] : held.lists_) {
      Py_VISIT(list.ptr());
      Py_VISIT(items.ptr());
    }
    return 0;
  }

 private:
  std::vector<std::pair<nb::list, nb::tuple>> lists_;  // each with the items that it had
  std::vector<nb::dict> dictionaries_;
  std::vector<std::pair<nb::object, nb::object>> items_;  // held, so that no address is used again
  std::vector<size_t> ends_;                              // of each dictionary's items
};

}  // namespace

void bind_dictionaries(nb::module_& core) {
  static const std::array<PyType_Slot, 2> kSlots{
      {{Py_tp_traverse, reinterpret_cast<void*>(&Dictionaries::traverse)}, {0, nullptr}}};
  nb::class_<Dictionaries>(core, "Dictionaries", nb::type_slots(kSlots.data()))
      .def(nb::init<std::vector<nb::dict>, const std::vector<nb::list>&>())
      .def("are_unchanged", &Dictionaries::are_unchanged);
}

}  // namespace ingot::python
