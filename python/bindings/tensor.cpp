#include "tensor.h"

#include <algorithm>

#include "base/format.h"
#include "base/types.h"
#include "runtime/layout.h"
#include "threads.h"
#include "torch_tensor.h"

namespace ingot::python {
namespace {

using Code = nb::dlpack::dtype_code;

nb::dlpack::dtype dlpack_type(DType type) {
  Code code = is_signed_integer(type) ? Code::Int : is_integer(type) ? Code::UInt : Code::Bool;
  if (is_float(type)) code = type == DType::BF16 ? Code::Bfloat : Code::Float;
  if (is_narrow(type)) code = type == DType::F8 ? Code::Float8_E4M3FN : Code::Int;
  return {static_cast<uint8_t>(code), static_cast<uint8_t>(bits_of(type)), 1};
}

bool try_import(nb::handle tensor, bool writable, nb::ndarray<nb::ro>& array) {
  if (!writable) return nb::try_cast(tensor, array, false);
  nb::ndarray<> mutable_array;
  if (!nb::try_cast(tensor, mutable_array, false)) return false;
  array = nb::ndarray<nb::ro>(mutable_array);
  return true;
}

}  // namespace

std::string describe(const nb::dlpack::dltensor& tensor, std::string_view gpu, TensorView& view) {
  const auto* type = std::ranges::find_if(kTypeTraits, [&](const TypeTraits& row) {
    return row.bits == tensor.dtype.bits && dlpack_type(row.type) == tensor.dtype;
  });
  if (type == kTypeTraits.end()) return "has a type that Ingot does not support; convert it";
  view.data = tensor.data;
  view.dtype = type->type;
  view.shape.assign(tensor.shape, tensor.shape + tensor.ndim);
  view.strides.assign(tensor.strides, tensor.strides + tensor.ndim);
  switch (tensor.device.device_type) {
    case nb::device::cpu::value:
    case nb::device::cuda_host::value:
    case nb::device::rocm_host::value: view.device = TensorView::kHost; return "";
    case nb::device::cuda::value:
    case nb::device::cuda_managed::value:
    case nb::device::rocm::value: view.device = tensor.device.device_id; break;
    default: return "is neither on the host nor on a GPU of NVIDIA's or AMD's; move it";
  }
  const std::string_view kind = tensor.device.device_type == nb::device::rocm::value ? "hip" : "cuda";
  if (gpu.empty() || kind == gpu) return "";
  return formatted("is on {}:{}, but the model is on a GPU of the other vendor; move it", kind, view.device);
}

void Borrowed::add(nb::handle tensor, std::string_view role, std::string_view name, bool writable) {
  const auto refuse = [&](std::string_view complaint) {
    fail(ErrorKind::Input, "{}{} {}", role, name.empty() ? "" : formatted(" '{}'", name), complaint);
  };
  nb::dlpack::dltensor found;
  nb::ndarray<nb::ro> array;
  if (is_plain_torch(tensor) && peek(tensor, found)) {
    torch_tensors.push_back(nb::borrow(tensor));
  } else if (try_import(tensor, writable, array) && array.is_valid()) {
    found = {const_cast<void*>(array.data()),         {array.device_type(), array.device_id()},
             static_cast<int32_t>(array.ndim()),      array.dtype(),
             const_cast<int64_t*>(array.shape_ptr()), const_cast<int64_t*>(array.stride_ptr())};
    arrays.push_back(std::move(array));
  } else {
    refuse(formatted(
        "is a {} that is not a {}tensor of numbers; pass one from PyTorch, NumPy or another library "
        "with DLPack",
        nb::inst_name(tensor).c_str(), writable ? "writable " : ""));
  }
  const std::string complaint = describe(found, gpu, views.emplace_back());
  if (!complaint.empty()) refuse(complaint);
}

std::string_view gpu_kind(const runtime::Engine& engine) {
  const std::string_view name = engine.placement().name;
  const size_t colon = name.find(':');
  return colon == std::string_view::npos ? "" : name.substr(0, colon);
}

Borrowed borrow(const runtime::Engine& engine, const nb::list& tensors, bool are_outputs) {
  const std::vector<plan::Port>& ports = are_outputs ? engine.plan().outputs : engine.plan().inputs;
  Borrowed borrowed{.gpu = gpu_kind(engine)};
  borrowed.views.reserve(tensors.size());
  for (const nb::handle tensor : tensors) {
    const size_t i = borrowed.views.size();
    const std::string_view name = i < ports.size() ? ports[i].name : std::string_view();
    borrowed.add(tensor, are_outputs ? "output" : "input", name, are_outputs);
  }
  return borrowed;
}

HostTensor to_host_tensor(nb::handle tensor, bool borrows) {
  Borrowed borrowed;
  // It knows the tensors that PyTorch would export without any memory behind them.
  borrowed.add(nb::module_::import_("ingot._runtime.tensors").attr("lend")(tensor, 0), "a value", "", false);
  const TensorView& view = borrowed.views.front();
  if (view.device != TensorView::kHost) {
    fail(ErrorKind::Input, "a value is on GPU {}; move it to the host", view.device);
  }
  if (view.data == nullptr && count_elements(view.shape) != 0) fail(ErrorKind::Input, "a value has no data");
  if (borrows && view.data != nullptr && runtime::is_dense(view)) {
    const auto owner = std::make_shared<nb::ndarray<nb::ro>>(borrowed.arrays.front());
    return {view.dtype, view.shape, {owner, view.data}};
  }
  const WithoutGil unlocked;
  return runtime::to_host_tensor(view);
}

nb::object lend(const TensorView& tensor, std::shared_ptr<void> owner, bool is_hip) {
  using Owner = std::shared_ptr<void>;
  const nb::capsule capsule(new Owner(std::move(owner)),
                            [](void* held) noexcept { delete static_cast<Owner*>(held); });
  const std::vector<size_t> shape(tensor.shape.begin(), tensor.shape.end());
  const bool on_host = tensor.device == TensorView::kHost;
  return nb::cast(nb::ndarray<nb::array_api>(tensor.data, shape.size(), shape.data(), capsule, nullptr,
                                             dlpack_type(tensor.dtype),
                                             on_host  ? nb::device::cpu::value
                                             : is_hip ? nb::device::rocm::value
                                                      : nb::device::cuda::value,
                                             on_host ? 0 : tensor.device));
}

void bind_tensor(nb::module_& core) {
  // A view of the first `shape` elements along each axis.
  core.def("corner", [](const nb::ndarray<>& whole, const std::vector<size_t>& shape) {
    return nb::ndarray<nb::array_api>(whole.data(), shape.size(), shape.data(), nb::cast(whole),
                                      whole.stride_ptr(), whole.dtype(), whole.device_type(),
                                      whole.device_id());
  });
  // DLPack cannot carry NumPy's bfloat16, so that comes as a view of 16-bit integers.
  core.def("as_bfloat16", [](const nb::ndarray<const int16_t, nb::device::cpu>& bits) {
    const std::vector<size_t> shape(bits.shape_ptr(), bits.shape_ptr() + bits.ndim());
    return nb::ndarray<nb::array_api>(const_cast<int16_t*>(bits.data()), shape.size(), shape.data(),
                                      nb::cast(bits), bits.stride_ptr(), dlpack_type(DType::BF16),
                                      nb::device::cpu::value);
  });
  core.def("convert_floats", [](nb::handle tensor, const std::string& dtype) {
    const HostTensor from = to_host_tensor(tensor);
    const DType to = parse_dtype(dtype);
    if (!converts_freely(from.dtype, to)) fail(ErrorKind::Input, "cannot convert {} to {}", from.dtype, to);
    const HostTensor converted = runtime::convert_floats(from, to);
    return lend(view_of(converted), converted.data);
  });
}

}  // namespace ingot::python
