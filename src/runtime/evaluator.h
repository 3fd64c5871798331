// How the runtime reaches the CPU evaluator, a library of its own that only `cpu` files need.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "ingot/size.h"
#include "ingot/tensor.h"

namespace ingot::runtime {

class Evaluator {
 public:
  virtual ~Evaluator() = default;
  // All of them, in the order of Plan::weights.
  virtual void set_weights(const std::vector<HostTensor>& weights) = 0;
  // Computes what depends on weights alone, which the first run would otherwise do.
  virtual void prepare() = 0;
  // The last inputs are the state, which it changes in place. The outputs are fresh memory. Several threads
  // may run at once.
  virtual std::vector<HostTensor> run(const std::vector<HostTensor>& inputs, const SymbolValues& symbols) = 0;
};

std::unique_ptr<Evaluator> load_evaluator(const std::string& serialized_graph);

}  // namespace ingot::runtime

// The caller owns the result.
extern "C" ingot::runtime::Evaluator* ingot_make_evaluator(const std::string& serialized_graph);
