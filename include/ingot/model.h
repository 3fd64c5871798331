#pragma once

#include <memory>
#include <string>
#include <vector>

#include "ingot/allocator.h"
#include "ingot/error.h"
#include "ingot/generation.h"
#include "ingot/size.h"
#include "ingot/tensor.h"
#include "ingot/view.h"

namespace ingot {

namespace runtime {
class Engine;
}

// An input, output or weight.
struct Port {
  std::string name;
  DType dtype = DType::F32;
  Shape shape;
};

// Bytes of device memory, at the largest shape.
struct DeviceMemory {
  int64_t weights = 0;  // shared by all contexts
  int64_t arena = 0;    // for each context
  int64_t scratch = 0;  // only while weights are set
  int64_t state = 0;    // for each context
};

// A compiled model. Copies refer to the same one. Any thread may call it; its calls take turns.
class Model {
 public:
  // `device` is "cuda:N", "hip:N", "cpu" or "emulator"; empty takes the first that fits the file.
  static Model load(const std::string& path, const std::string& device = "", const Allocator& allocator = {});
  // Reads a file and touches no device. The result answers questions, and cannot run.
  static Model describe(const std::string& path);
  // A model on the same kernels and weights with an arena and state of its own, whose calls can overlap this
  // one's.
  Model new_context() const;
  // A file may have several entry points over one set of weights and state. A loaded model calls the first.
  std::vector<std::string> entries() const;
  Model entry(const std::string& name) const;  // in the same context
  void save(const std::string& path, bool weights = true) const;

  std::vector<Port> inputs() const;
  std::vector<Port> outputs() const;
  std::vector<Port> weights() const;  // those that can be set; a tied one under each of its names
  DeviceMemory device_memory() const;
  // It does not read the inputs' data.
  std::vector<std::vector<int64_t>> output_shapes(const std::vector<TensorView>& inputs) const;

  std::vector<HostTensor> run(const std::vector<HostTensor>& inputs);
  // `stream` is a CUstream or hipStream_t. If all tensors are on the GPU, it returns once the work is
  // enqueued.
  void run(const std::vector<TensorView>& inputs, const std::vector<TensorView>& outputs,
           void* stream = nullptr);
  // Waits for every run so far, and throws for a fault in any of them, such as an index out of range.
  void synchronize();
  // Gives this context's state its first values again, in the order of `stream`.
  void reset(void* stream = nullptr);

  GenerationOptions generation_options() const;  // the model's own, to pass on or change
  // Gives the decoder's prompt and the new tokens, as int64 [batch, length]. It resets the state first. An
  // encoder's input may be on the GPU, and is then read after the work on `stream`.
  HostTensor generate(const Prompt& prompt, const GenerationOptions& options,
                      const TokenCallback& callback = {}, void* stream = nullptr);

  // Replaces some or all weights by checkpoint name with copies, in every context. Each run sees all the old
  // weights or all the new, and a failure changes nothing.
  void set_weights(const Weights& weights);
  // From a .safetensors file, or the folder or index of a sharded checkpoint.
  void set_weights_from_file(const std::string& path);

  // For Ingot's own use.
  explicit Model(std::shared_ptr<runtime::Engine> engine) : engine_(std::move(engine)) {}

 private:
  std::shared_ptr<runtime::Engine> engine_;
};

}  // namespace ingot
