// Reads PyTorch's tensors through DLPack's table of C functions. That needs no capsule and no header of
// PyTorch's, and takes tens of nanoseconds.
#pragma once

#include "bindings.h"

namespace ingot::python {

// Exactly a Tensor or a Parameter. A subclass may compute its own elements.
bool is_plain_torch(nb::handle tensor);

// The result points into the tensor, and holds until Python code next runs. False if it has no strided
// memory.
bool peek(nb::handle tensor, nb::dlpack::dltensor& found);

// DLPack also describes a negated view, and a view of freed storage, as if they were ordinary tensors.
bool holds_its_elements(nb::handle tensor, const nb::dlpack::dltensor& found);

inline bool peek_checked(nb::handle tensor, nb::dlpack::dltensor& found) {
  return is_plain_torch(tensor) && peek(tensor, found) && holds_its_elements(tensor, found);
}

int64_t storage_offset(nb::handle tensor);  // in elements
int64_t storage_bytes(nb::handle tensor);

}  // namespace ingot::python
