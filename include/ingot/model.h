#pragma once

#include <memory>
#include <string>
#include <vector>

#include "ingot/error.h"
#include "ingot/size.h"
#include "ingot/tensor.h"
#include "ingot/view.h"

namespace ingot {

namespace runtime {
class Engine;
}

// An input or output.
struct Port {
  std::string name;
  DType dtype = DType::F32;
  Shape shape;
};

// A compiled model. Copies refer to the same one. Any thread may call it; its calls take turns.
class Model {
 public:
  // `device` is "cuda:N", "cpu" or "emulator"; empty takes the first that fits the file.
  static Model load(const std::string& path, const std::string& device = "");
  void save(const std::string& path, bool weights = true) const;

  std::vector<Port> inputs() const;
  std::vector<Port> outputs() const;
  // It does not read the inputs' data.
  std::vector<std::vector<int64_t>> output_shapes(const std::vector<TensorView>& inputs) const;

  std::vector<HostTensor> run(const std::vector<HostTensor>& inputs);
  // `stream` is a CUstream or cudaStream_t. If all tensors are on the GPU, it returns once the work is
  // enqueued.
  void run(const std::vector<TensorView>& inputs, const std::vector<TensorView>& outputs,
           void* stream = nullptr);
  // Waits for every run so far, and throws for a fault in any of them, such as an index out of range.
  void synchronize();

  // Replaces some or all weights by checkpoint name with copies. A failure changes nothing.
  void set_weights(const Weights& weights);
  void set_weights_from_file(const std::string& safetensors_path);

  // For Ingot's own use.
  explicit Model(std::shared_ptr<runtime::Engine> engine) : engine_(std::move(engine)) {}

 private:
  std::shared_ptr<runtime::Engine> engine_;
};

}  // namespace ingot
