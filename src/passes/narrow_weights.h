// Weights in 8 or 4 bits. They are constant nodes, so the prepare plan rounds them whenever weights are set.
#pragma once

#include <unordered_set>

#include "ir/term.h"
#include "passes/passes.h"

namespace ingot::passes {

constexpr double kLeastPeak = 1e-20;  // so that zeros have a scale

inline ir::Term wide(const ir::Term& x) { return as_type(x, DType::F32); }

// Each of these gives a deferred Dequantize. Every use of a matrix builds the same nodes, so entry points
// share one copy, whichever kernels read it.

// In F8 or Q8 with a scale for each row, or for I32 in 4 bits, with a scale and a zero point for each group.
ir::Value rounded_weights(const ir::Value& matrix, DType type);
// As a checkpoint has them, or null if it has them wide. Passes may have stacked, cut or converted them.
ir::Value given_weights(const ir::Value& matrix);

// Of one that has 8 bits and a scale for each row.
ir::Value elements_of(const ir::Node& dequantize);  // [n, k]
ir::Value scales_of(const ir::Node& dequantize);    // [n]
// The matrix that `rounded_weights` was given, perhaps in another shape.
ir::Value before_rounding(const ir::Node& dequantize);
// `precision` may have given a layer its weights in another type.
ir::Value before_casts(ir::Value x);

// The layers that narrow types apply to.
class NarrowLayers {
 public:
  NarrowLayers(const ir::Graph& graph, const Quantization& quantization);

  bool is_kept(const ir::Node& node) const;
  // A linear layer or dense convolution that is wide enough to gain, and that the user has not exempted.
  bool has(const ir::Value& node) const;
  // No product or norm lies between it and the inputs, or the outputs. Errors cost most there.
  bool is_first(const ir::Value& node) const { return !follows_.contains(node); }
  bool is_last(const ir::Value& node) const { return !precedes_.contains(node); }
  // Its time is that of reading its weights.
  bool has_few_rows(const ir::Value& node) const;

 private:
  std::vector<std::string> kept_;
  bool has_state_;
  std::unordered_set<ir::Value> follows_, precedes_;
};

}  // namespace ingot::passes
