#pragma once

#include <span>

#include "ingot/view.h"
#include "plan/plan.h"

namespace ingot::runtime {

// Checks a call's tensors against a plan, and finds the value of each symbol from their shapes.
class Signature {
 public:
  explicit Signature(const plan::Plan& plan);

  // It reads types and shapes, never data.
  // `symbols` has those that are `left_to_state`.
  SymbolValues solve(std::span<const TensorView> inputs, SymbolValues symbols = {}) const;
  void check_outputs(std::span<const TensorView> outputs, const SymbolValues& symbols) const;

  const std::vector<Symbol> of_state;
  std::vector<Symbol> left_to_state;  // those of them that no input gives

 private:
  // The size of one input's axis is slope*symbol + offset, where those two use only earlier symbols.
  struct Equation {
    Symbol symbol;
    size_t input = 0, axis = 0;
    Size slope, offset;
  };

  void add_equations(std::vector<Symbol>& unknown, bool bare_symbols_only);
  int64_t solve(const Equation& equation, int64_t size, const SymbolValues& known) const;
  [[noreturn]] void refuse_size(size_t input, size_t axis, int64_t size, const SymbolValues& symbols) const;

  const plan::Plan& plan_;
  std::vector<Equation> equations_;
};

std::vector<int64_t> evaluate(const Shape& shape, const SymbolValues& symbols);
// Each symbol at the top of its range.
SymbolValues largest_symbols(const plan::Plan& plan);

}  // namespace ingot::runtime
