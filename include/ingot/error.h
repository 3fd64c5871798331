#pragma once

#include <stdexcept>
#include <string>

namespace ingot {

enum class ErrorKind {
  Compile,   // a graph or option that Ingot cannot compile
  Input,     // a call's tensors do not fit the model
  Weight,    // weights are unset, unknown or of the wrong shape
  File,      // a file cannot be read or written
  Device,    // the GPU, its driver or the kernel compiler is missing or failed
  Internal,  // a fault of Ingot's own
};

// Every failure in Ingot. The message names the layer or input, the values and the remedy.
class Error : public std::runtime_error {
 public:
  Error(ErrorKind kind, const std::string& message) : std::runtime_error(message), kind_(kind) {}
  ErrorKind kind() const { return kind_; }

 private:
  ErrorKind kind_;
};

}  // namespace ingot
