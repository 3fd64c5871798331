#include <nanobind/ndarray.h>

#include "base/format.h"
#include "bindings.h"
#include "runtime/layout.h"

namespace nb = nanobind;

namespace ingot::python {

HostTensor to_host_tensor(nb::handle tensor) {
  const auto a = nb::cast<nb::ndarray<nb::ro>>(tensor, false);
  const char* kinds[] = {"int", "uint", "float", "", "bfloat", "complex"};
  const DType dtype = a.dtype().code == 6
                          ? DType::Bool
                          : parse_dtype(formatted("{}{}", kinds[a.dtype().code], +a.dtype().bits));
  return runtime::to_host_tensor({const_cast<void*>(a.data()),
                                  dtype,
                                  {a.shape_ptr(), a.shape_ptr() + a.ndim()},
                                  {a.stride_ptr(), a.stride_ptr() + a.ndim()}});
}

}  // namespace ingot::python
