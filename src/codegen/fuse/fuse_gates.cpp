// A linear layer whose result only another's epilogue reads, on the same input, is computed by that one's
// kernel. GEGLU and SwiGLU then take one launch, and the gate never reaches memory.
#include <algorithm>

#include "codegen/families/matmul/sm90.h"
#include "codegen/fuse/fuse.h"
#include "passes/norm_folding.h"

namespace ingot::codegen {
namespace {

const Sm90Matmul* linear_of(const Step& step) {
  const auto has_narrow_weights = [](const ir::Node& node) {
    return node.is<ir::op::MatMul>() && node.inputs[1]->is<ir::op::Dequantize>();
  };
  return step.node && (passes::is_linear(*step.node) || has_narrow_weights(*step.node))
             ? step.as<Sm90Matmul>()
             : nullptr;
}

// Makes the epilogue apply the gate's own to this operand. A product of 8 bits has its scales there.
void take_over(Epilogue& epilogue, size_t operand, const Epilogue& gate) {
  if (gate.expr.empty()) return;
  ir::Expr expr;
  std::vector<int> own{expr.operand(0, *epilogue.value)};
  for (const View& view : epilogue.operands)
    own.push_back(expr.operand(static_cast<int>(own.size()), view.dtype));
  std::vector<int> theirs{own[operand + 1]};
  for (const View& view : gate.operands) {
    const auto place = std::ranges::find(epilogue.operands, view) - epilogue.operands.begin();
    if (place == std::ssize(epilogue.operands)) epilogue.operands.push_back(view);
    theirs.push_back(expr.operand(static_cast<int>(place) + 1, view.dtype));
  }
  own[operand + 1] = expr.append(gate.expr, theirs);
  expr.append(epilogue.expr, own);
  epilogue.expr = std::move(expr);
}

// The step that makes this operand of the matmul's epilogue, if it can be its gate.
Step* gate_for(Program& program, const Uses& uses, const Sm90Matmul& matmul, const View& operand) {
  const int buffer = operand.buffer;
  const auto is_there = [&](const Access& access) { return access.view.buffer == buffer; };
  if (std::ranges::count_if(matmul.footprint.accesses, is_there) != 1 || uses.writers[buffer].size() != 1 ||
      uses.readers[buffer].size() != 1 || uses.is_output[buffer])
    return nullptr;
  Step& step = program.steps[uses.writers[buffer][0]];
  const Sm90Matmul* gate = linear_of(step);
  const bool suits = gate != nullptr && gate->product.a == matmul.product.a &&
                     gate->product.epilogue.result == operand && !is_narrow(operand.dtype) &&
                     (gate->product.epilogue.expr.empty() || is_narrow(gate->product.a.dtype));
  return suits ? &step : nullptr;
}

}  // namespace

void fuse_gates(Program& program) {
  const Uses uses(program);
  for (Step& step : program.steps) {
    const Sm90Matmul* matmul = linear_of(step);
    for (size_t i = 0; matmul != nullptr && i < matmul->product.epilogue.operands.size(); ++i) {
      Step* gate = gate_for(program, uses, *matmul, matmul->product.epilogue.operands[i]);
      if (gate == nullptr) continue;
      Product product = matmul->product;
      product.gate = {i, linear_of(*gate)->product.b};
      product.epilogue.operands[i] = product.made_operand();
      take_over(product.epilogue, i, linear_of(*gate)->product.epilogue);
      step.variants[0].problem = std::make_shared<Sm90Matmul>(product);
      ir::add_layers(step.layers, gate->layers);
      gate->variants.clear();
      break;
    }
  }
}

}  // namespace ingot::codegen
