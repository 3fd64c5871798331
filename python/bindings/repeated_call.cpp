// Recognises a call of an operator that is like an earlier one, and runs it again on other addresses.

#include <bit>

#include "tensor.h"
#include "threads.h"
#include "torch_tensor.h"

namespace ingot::python {
namespace {

// Arguments as words. Each starts with its type, so True differs from 1.
class CallKey {
 public:
  CallKey() { words_.reserve(128); }

  // False for a value that a key cannot stand for.
  bool add(nb::handle value) {
    PyObject* object = value.ptr();
    words_.push_back(std::bit_cast<intptr_t>(Py_TYPE(object)));
    if (value.is_none()) return true;
    if (is_plain_torch(value)) return add_tensor(value);
    if (PyTuple_CheckExact(object)) {
      words_.push_back(PyTuple_Size(object));
      for (const nb::handle item : nb::borrow<nb::tuple>(value)) {
        if (!add(item)) return false;
      }
      return true;
    }
    if (PyUnicode_CheckExact(object)) {
      words_.push_back(PyUnicode_GetLength(object));
      for (Py_ssize_t i = 0; i < PyUnicode_GetLength(object); ++i)
        words_.push_back(PyUnicode_ReadChar(object, i));
      return true;
    }
    if (PyFloat_CheckExact(object)) {
      words_.push_back(std::bit_cast<int64_t>(PyFloat_AsDouble(object)));
      return true;
    }
    if (!PyBool_Check(object) && !PyLong_CheckExact(object)) return false;
    int overflow = 0;
    words_.push_back(PyLong_AsLongLongAndOverflow(object, &overflow));
    return overflow == 0;
  }

  nb::bytes bytes() const { return nb::bytes(words_.data(), words_.size() * sizeof(int64_t)); }

 private:
  bool add_tensor(nb::handle tensor) {
    static const nb::handle kRequiresGrad = PyUnicode_InternFromString("requires_grad");
    nb::dlpack::dltensor found;
    if (!peek(tensor, found)) return false;
    words_.insert(words_.end(),
                  {std::bit_cast<int64_t>(found.device), std::bit_cast<int32_t>(found.dtype), found.ndim});
    words_.insert(words_.end(), found.shape, found.shape + found.ndim);
    words_.insert(words_.end(), found.strides, found.strides + found.ndim);
    bool is_contiguous = true;
    int64_t stride = 1;
    for (int axis = found.ndim; axis-- > 0; stride *= found.shape[axis])
      is_contiguous = is_contiguous && (found.shape[axis] == 1 || found.strides[axis] == stride);
    if (!holds_its_elements(tensor, found)) return false;
    // Kernels may read any other as a part of a dense tensor around it, which must lie within the storage.
    if (!is_contiguous) words_.insert(words_.end(), {storage_offset(tensor), storage_bytes(tensor)});
    words_.push_back(tensor.attr(kRequiresGrad).is(Py_True) ? 1 : 0);
    return true;
  }

  std::vector<int64_t> words_;
};

nb::object call_key(const nb::tuple& arguments) {
  CallKey key;
  return key.add(arguments) ? nb::object(key.bytes()) : nb::none();
}

// A run of a model with one output. Each input lies at a fixed distance from one of the operator's arguments.
class RepeatedCall {
 public:
  // `sources` has the position of that argument for each of the first inputs. The other inputs are empty.
  RepeatedCall(std::shared_ptr<runtime::Engine> engine, const nb::list& inputs, const nb::tuple& arguments,
               const std::vector<size_t>& sources)
      : engine_(std::move(engine)),
        inputs_(borrow(*engine_, inputs, false).views),
        symbols_(engine_->check_inputs(inputs_)) {
    for (const size_t position : sources) {
      const intptr_t input = std::bit_cast<intptr_t>(inputs_.at(sources_.size()).data);
      sources_.emplace_back(position, input - address_of(arguments[position]));
    }
  }

  // `arguments` must have the same key as those that it was made from.
  void run(const nb::tuple& arguments, const nb::list& outputs, uintptr_t stream) const {
    std::vector<TensorView> inputs = inputs_;
    for (size_t i = 0; i < sources_.size(); ++i)
      inputs[i].data = std::bit_cast<void*>(address_of(arguments[sources_[i].first]) + sources_[i].second);
    const Borrowed written = borrow(*engine_, outputs, true);
    const WithoutGil unlocked;
    engine_->run({inputs, written.views, symbols_, std::bit_cast<gpu::Stream>(stream)});
  }

 private:
  static intptr_t address_of(nb::handle tensor) {
    nb::dlpack::dltensor found;
    if (!peek(tensor, found)) throw Error(ErrorKind::Internal, "a repeated call has lost one of its tensors");
    return std::bit_cast<intptr_t>(found.data);
  }

  std::shared_ptr<runtime::Engine> engine_;
  std::vector<TensorView> inputs_;
  SymbolValues symbols_;
  std::vector<std::pair<size_t, intptr_t>> sources_;  // a position, and the distance in bytes
};

}  // namespace

void bind_repeated_call(nb::module_& core) {
  core.def("call_key", &call_key);
  nb::class_<RepeatedCall>(core, "RepeatedCall")
      .def(nb::init<std::shared_ptr<runtime::Engine>, const nb::list&, const nb::tuple&,
                    const std::vector<size_t>&>())
      .def("run", &RepeatedCall::run);
}

}  // namespace ingot::python
