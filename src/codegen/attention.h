#pragma once

#include <memory>

#include "codegen/writer.h"

namespace ingot::codegen {

struct AttentionProblem {
  ir::op::Attention op;
  std::vector<View> inputs;  // q, k, v, then the bias's operands
  View result;

  Size batches() const { return result.layout.size(0); }
  Size heads() const { return result.layout.size(1); }
  Size queries() const { return result.layout.size(2); }
  Size keys() const { return inputs[1].layout.size(2); }
  Size head_size() const { return inputs[0].layout.size(3); }
  Size value_size() const { return result.layout.size(3); }
  // The maximum of unscaled scores is the maximum of scaled ones only under a positive scale.
  bool has_bias() const { return !op.bias.empty() || !(op.scale > 0); }
};

// Tensor cores take head sizes in steps of 16.
inline int padded(const Size& size) { return static_cast<int>(round_up(size.max(), 16).constant()); }

// The members that all attention kernels need.
void render_attention(Writer& writer, const AttentionProblem& problem);

// The candidates for `at` these sizes, in a range of at most `most_keys`. TMA must be able to describe q, k
// and v.
std::vector<Candidate> sm90_attention_candidates(const std::shared_ptr<const AttentionProblem>& problem,
                                                 const SymbolValues& at, int64_t most_keys);
std::vector<Candidate> sm80_attention_candidates(const std::shared_ptr<const AttentionProblem>& problem,
                                                 const SymbolValues& at, const Machine& machine);

}  // namespace ingot::codegen
