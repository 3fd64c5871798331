#pragma once

#include "ir/expr.h"
#include "reference/tensor.h"

namespace ingot::reference {

// An expression over operands of one shape. It runs an instruction at a time over blocks that stay in the
// cache.
class Expression {
 public:
  Expression(const ir::Expr& expr, const std::vector<Tensor>& operands, const SymbolValues& symbols);

  // Computes `count` elements in row-major order from `first`, and writes them to `out` from `out_first`.
  void evaluate(int64_t first, int64_t count, const Elements& out, int64_t out_first) const;
  DType dtype() const { return expr_.instructions.back().dtype; }

 private:
  const ir::Expr& expr_;
  const SymbolValues& symbols_;
  std::vector<Elements> operands_;
};

}  // namespace ingot::reference
