// DLPack, in and out.
#pragma once

#include <memory>
#include <string>

#include "bindings.h"
#include "runtime/engine.h"

namespace ingot::python {

// Python's tensors, seen without a copy. It keeps their memory alive, and must be destroyed under the GIL.
struct Borrowed {
  std::vector<nb::ndarray<nb::ro>> arrays;
  std::vector<nb::object> torch_tensors;
  std::vector<TensorView> views;
  std::string_view gpu;  // "cuda" or "hip": the only kind to take, if it is set

  // Errors call it `role 'name'`.
  void add(nb::handle tensor, std::string_view role, std::string_view name, bool writable);
};

// Fills `view`, whose vectors it reuses. Gives what is wrong with the tensor, or else nothing. `gpu` is as
// above.
std::string describe(const nb::dlpack::dltensor& tensor, std::string_view gpu, TensorView& view);
// The only kind of GPU whose tensors the engine takes; empty if it is not on one.
std::string_view gpu_kind(const runtime::Engine& engine);
Borrowed borrow(const runtime::Engine& engine, const nb::list& tensors, bool are_outputs);

// An object with __dlpack__ over a row-major tensor, whose memory `owner` holds.
nb::object lend(const TensorView& tensor, std::shared_ptr<void> owner, bool is_hip = false);

}  // namespace ingot::python
