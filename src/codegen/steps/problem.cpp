#include "codegen/steps/problem.h"

#include <algorithm>
#include <array>

#include "base/types.h"
#include "ingot/error.h"

namespace ingot::codegen {

std::string to_string(Arithmetic arithmetic) {
  return std::array{"Tensor", "Tf32x3", "Ieee"}.at(static_cast<size_t>(arithmetic));
}

std::string to_string(Rate rate) {
  return std::array{"8-bit", "half", "tf32", "tf32x3", "fp32", "fp64"}.at(static_cast<size_t>(rate));
}

Epilogue Epilogue::regrouped(const std::vector<std::vector<int>>& groups) const {
  Epilogue epilogue = *this;
  for (View& operand : epilogue.operands) operand = operand.regrouped(groups);
  epilogue.result = result.regrouped(groups);
  return epilogue;
}

std::optional<Epilogue> Epilogue::reshaped(const Shape& shape) const {
  Epilogue epilogue = *this;
  const auto fits = [&](View& view) {
    const std::optional<Layout> layout = reshape(view.layout, shape);
    if (layout) view.layout = *layout;
    return layout.has_value();
  };
  if (!fits(epilogue.result) || !std::ranges::all_of(epilogue.operands, fits)) return std::nullopt;
  return epilogue;
}

View Epilogue::take_operand(int operand) {
  View taken = operands[operand];
  operands.erase(operands.begin() + operand);
  value = taken.dtype;
  for (ir::Instruction& instruction : expr.instructions) {
    if (instruction.fn == ir::Fn::Operand && instruction.operand <= operand)
      instruction.operand = instruction.operand == operand ? 0 : instruction.operand + 1;
  }
  return taken;
}

int instructions_in(const ir::Expr& expr) {
  int count = 0;
  for (const ir::Instruction& instruction : expr.instructions) {
    const bool is_transcendental = instruction.fn >= ir::Fn::Exp && instruction.fn <= ir::Fn::Gelu;
    if (!instruction.arguments.empty())
      count += is_transcendental || instruction.fn == ir::Fn::Div || instruction.fn == ir::Fn::Pow ? 8 : 1;
  }
  return count;
}

Footprint& Footprint::read(const View& view, const std::optional<Size>& picked) {
  if (view.inlined) {
    // The sizes and strides of the view itself may be arguments.
    integers += view.inlined->inputs.integers + (view.layout.is_static() ? 0 : 2 * view.layout.rank());
    return add(view.inlined->inputs);
  }
  const Size elements = view.layout.distinct_elements();
  if (view.buffer != View::kNoBuffer)
    accesses.push_back({view, false, bytes_for(view.dtype, picked ? min(elements, *picked) : elements)});
  return *this;
}

Footprint& Footprint::read(const std::vector<View>& views) {
  for (const View& view : views) read(view);
  return *this;
}

Footprint& Footprint::write(const View& view) {
  accesses.push_back({view, true, bytes_for(view.dtype, view.layout.distinct_elements())});
  return *this;
}

Footprint& Footprint::count(const std::optional<Live>& rows) {
  live = rows;
  return live ? read(live->count) : *this;
}

Footprint& Footprint::evaluate(const ir::Expr& expr) {
  for (const ir::Instruction& instruction : expr.instructions) {
    has_users_code = has_users_code || instruction.fn == ir::Fn::Custom;
    integers +=
        std::holds_alternative<Size>(instruction.scalar) && !std::get<Size>(instruction.scalar).is_constant()
            ? 1
            : 0;
  }
  return *this;
}

Footprint& Footprint::finish(const Epilogue& epilogue) {
  integers += epilogue.overflow_fault != 0 ? 2 : 0;  // its code, and where to report it
  return evaluate(epilogue.expr).read(epilogue.operands).write(epilogue.result);
}

Footprint& Footprint::multiply(Rate at, const std::function<Size()>& count_operations) {
  rate = at;
  try {
    operations = count_operations();
  } catch (const Error&) {
    operations = 0;
  }
  return *this;
}

Footprint& Footprint::add(const Footprint& other) {
  accesses.insert(accesses.end(), other.accesses.begin(), other.accesses.end());
  operations = operations + other.operations;
  rate = std::min(rate, other.rate);
  has_users_code = has_users_code || other.has_users_code;
  return *this;
}

std::set<int> Footprint::buffers(bool written) const {
  std::set<int> found;
  for (const Access& access : accesses) {
    if (access.is_written == written) found.insert(access.view.buffer);
  }
  return found;
}

void Variant::sort_candidates() { std::ranges::stable_sort(candidates, {}, &Candidate::estimate); }

}  // namespace ingot::codegen
