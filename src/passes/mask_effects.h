// What a padding mask of zeros and ones makes of the values that are computed from it.
#pragma once

#include <map>
#include <tuple>

#include "passes/fold.h"
#include "passes/token_axes.h"

namespace ingot::passes {

// What a value holds at some tokens, if the mask alone decides that.
struct Effect {
  Known value;
  bool is_exact = true;  // else it is a low number plus an activation, which is taken to be far smaller

  Known exact() const { return is_exact ? value : std::nullopt; }
  bool is_low() const;  // enough for a softmax or a maximum to ignore it
};

// It takes unknown arguments to be finite, so that a product with zero is zero.
Effect effect_of(const ir::Instruction& instruction, const std::vector<Effect>& arguments);

class MaskEffects {
 public:
  // `mask` is an input, [batch, length].
  explicit MaskEffects(ir::Value mask) : mask_(std::move(mask)), padded_{mask_->shape[0], mask_->shape[1]} {}

  // At the tokens where the mask has this value.
  Effect at(const ir::Value& x, TokenAxes axes, bool is_real);
  // Whether the attention's keys are the mask's tokens, and it gives the padded ones no weight.
  bool hides_padding(const ir::Value& attention);
  // The attention as it is among real tokens, without the mask.
  ir::Value among_real_tokens(const ir::Value& attention);

 private:
  ir::Value mask_;
  PaddedBatch padded_;
  std::map<std::tuple<ir::Value, TokenAxes, bool>, Effect> known_;
};

}  // namespace ingot::passes
