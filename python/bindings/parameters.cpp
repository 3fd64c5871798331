// Runs a model whose last inputs are hundreds of PyTorch's parameters. A call looks at each, but keeps their
// descriptions from the call before, so it allocates nothing for them.

#include <algorithm>
#include <bit>

#include "tensor.h"
#include "threads.h"
#include "torch_tensor.h"

namespace ingot::python {
namespace {

// For one thread at a time.
class Parameters {
 public:
  // `positions` are among the arguments of `locate`, and so many other inputs come before the parameters.
  Parameters(std::vector<size_t> positions, size_t others)
      : positions_(std::move(positions)),
        known_(positions_.size()),
        views_(others + positions_.size()),
        others_(others) {}

  // False if one cannot be read in place, or has another type or shape than it had. With `is_checked` the
  // caller vouches for their types and shapes.
  bool locate(const nb::tuple& arguments, bool is_checked) {
    for (size_t i = 0; i < positions_.size(); ++i) {
      const nb::handle tensor = PyTuple_GetItem(arguments.ptr(), static_cast<Py_ssize_t>(positions_[i]));
      if (!tensor) throw nb::python_error();
      nb::dlpack::dltensor now;
      if (!peek(tensor, now)) return false;
      Known& known = known_[i];
      TensorView& view = views_[others_ + i];
      if (!is_checked) {
        if (now.dtype != known.dtype || !holds(view.shape, now.shape, now.ndim)) return false;
        if (now.data == view.data && now.device.device_type == known.device.device_type &&
            now.device.device_id == known.device.device_id && holds(view.strides, now.strides, now.ndim)) {
          continue;
        }
      }
      if (!holds_its_elements(tensor, now) || !describe(now, "", view).empty()) {
        known = {};
        return false;
      }
      known = {now.dtype, now.device};
    }
    return true;
  }

  // After `locate`, whose arguments the caller still holds.
  void run(runtime::Engine& engine, const nb::list& inputs, const nb::list& outputs, uintptr_t stream) {
    Borrowed read = borrow(engine, inputs, false);
    const Borrowed written = borrow(engine, outputs, true);
    if (read.views.size() != others_)
      throw Error(ErrorKind::Internal, "a call has too few or too many inputs");
    std::ranges::move(read.views, views_.begin());
    const WithoutGil unlocked;
    engine.run(views_, written.views, std::bit_cast<gpu::Stream>(stream));
  }

 private:
  struct Known {
    nb::dlpack::dtype dtype;
    nb::dlpack::device device;
  };

  // Quicker than memcmp on so few.
  static bool holds(const std::vector<int64_t>& known, const int64_t* values, int count) {
    return std::equal(known.begin(), known.end(), values, values + count, std::equal_to<>());
  }

  std::vector<size_t> positions_;
  std::vector<Known> known_;
  std::vector<TensorView> views_;  // of all inputs
  size_t others_;
};

}  // namespace

void bind_parameters(nb::module_& core) {
  nb::class_<Parameters>(core, "Parameters")
      .def(nb::init<std::vector<size_t>, size_t>())
      .def("locate", &Parameters::locate)
      .def("run", &Parameters::run);
}

}  // namespace ingot::python
