// The generation loop. It runs a model's entry points by their names, which docs/file-format.md lists.
#pragma once

#include <span>

#include "gpu/device.h"
#include "ingot/generation.h"

namespace ingot::runtime {

class Engine;

// Under the key "generation" of a model's metadata, and in Python's calls. What is missing or null keeps its
// default.
GenerationOptions parse_generation_options(const std::string& json);
void check_generation_options(const GenerationOptions& options, int64_t vocabulary);

// What the entries that choose a token take to know of each one.
enum class Mark : uint8_t { Allowed, Suppressed, Forced };
// `choose_among_few` sorts so many of the best scores, which leaves room for ties at a top_k of half that.
constexpr int64_t kFewCandidates = 128;

// The tensors that pass between the entries of one context. They never move, so its graphs need no update.
class Generator {
 public:
  explicit Generator(const Engine& engine);

  // Gives the decoder's prompt and what follows it, as [batch, length]. Tensors of the prompt that are on the
  // device are read after the work on `stream`.
  HostTensor generate(Engine& engine, const Prompt& prompt, const GenerationOptions& options,
                      const TokenCallback& callback, gpu::Stream stream);

 private:
  class Loop;

  // On the device, if the model has one.
  struct Slab {
    TensorView view;
    std::shared_ptr<void> owner;

    TensorView as(std::vector<int64_t> shape) const {
      return {view.data, view.dtype, std::move(shape), {}, view.device};
    }
  };
  Slab allocate(DType dtype, const Shape& shape);

  std::shared_ptr<gpu::Device> device_;
  gpu::OwnStream stream_;
  gpu::Event event_;
  int64_t vocabulary_ = 0, longest_ = 0;
  Slab encoded_, logits_, tokens_, marks_, settings_;
  std::array<Slab, 2> seen_, keys_;  // each choice reads one and writes the other
  Slab reported_;                    // the tokens again, where the host can read them
  const int64_t* chosen_ = nullptr;  // that is, here
};

}  // namespace ingot::runtime
