// Attention's score function, taken apart into the masks, biases and scales that follow one another.
#pragma once

#include <limits>
#include <optional>

#include "passes/expr_builder.h"

namespace ingot::passes {

constexpr int kQueryAxis = 2, kKeyAxis = 3;
constexpr double kHidden = -std::numeric_limits<double>::infinity();

// A fill or addend this low hides keys as minus infinity does, provided that each query sees another.
inline double hiding_fill(DType dtype) {
  return dtype == DType::F16 ? -60000 : dtype == DType::F64 ? -1e300 : -1e38;
}

struct Stage {
  enum class Kind {
    Keep,   // the score where `instruction` is true, and else `number`
    Lower,  // the same, but `number` is added
    Add,    // `instruction`
    Scale,  // by `number`, which is positive
  };
  Kind kind;
  int instruction = -1;
  double number = 0;
  DType dtype = DType::F32;  // that the model has the masked scores in

  bool hides() const { return kind == Kind::Keep && number == kHidden; }
};

class Score {
 public:
  // `read` gives the instruction for one of the attention's operands.
  using Reader = std::function<int(ExprBuilder&, const ir::Value&)>;
  // With `hides_low`, a very low fill or addend counts as minus infinity.
  Score(const ir::Value& attention, const Reader& read, bool hides_low = false);

  // Stages before this one may be undone: a finite fill after a mask shows the hidden keys again.
  size_t first_final() const;
  bool starts_raw() const { return builder.operand_at(core_) == raw_; }
  // The attention, with `op`, `layout`, `place` and the stages as they now are.
  ir::Value to_node();

  ExprBuilder builder;
  std::vector<Stage> stages;  // in the order in which they apply
  ir::op::Attention op;
  ir::Value layout, place;

 private:
  bool peel();
  void add_mask(Stage mask, bool shows);
  void add_addend(int addend, DType dtype);

  bool hides_low_;
  ir::Value node_, raw_;
  int core_;  // what the first stage starts from
};

}  // namespace ingot::passes
