// A row norm also stores its result in 8 bits, where a layer reads it so. And scaling by rows takes one
// launch, or none after a norm: the kernel that holds a row finds its peak, stores its scale, and rounds it.
#include <algorithm>
#include <functional>

#include "codegen/families/map/map.h"
#include "codegen/families/norm/row_norm.h"
#include "codegen/fuse/fuse.h"
#include "passes/views.h"

namespace ingot::codegen {
namespace {

// The node that finds the scales, if this one divides its rows by those.
ir::Value row_scales_of(const ir::Node& rounding) {
  if (rounding.inputs.size() != 2 || rounding.rank() != 2) return nullptr;
  const ir::Value& scales = passes::without_broadcast(rounding.inputs[1]);
  const auto* reduce = scales->as<ir::op::Reduce>();
  if (reduce == nullptr || *reduce != ir::op::Reduce{ir::Reduction::Max, {1}} ||
      !scales->epilogue.operands.empty())
    return nullptr;
  const ir::Node& sizes = *scales->inputs[0];
  return sizes.inputs == std::vector{rounding.inputs[0]} && sizes.is<ir::op::Pointwise>() &&
                 sizes.expr().instructions.size() == 2 && sizes.expr().instructions[1].fn == ir::Fn::Abs
             ? scales
             : nullptr;
}

class QuantizerFuser {
 public:
  explicit QuantizerFuser(Program& program) : program_(program), uses_(program) {}

  void run() {
    for (size_t i = 0; i < program_.steps.size(); ++i) {
      const Step& step = program_.steps[i];
      const auto* work = step.as<Inlinable>();
      if (work != nullptr && !work->elements.value && !step.prepares() && step.node &&
          is_narrow(step.result.dtype) && !work->epilogue.operands.empty())
        fuse(i, work->epilogue, row_scales_of(*step.node));
    }
    // A norm now reads factors that were prepared after it.
    if (has_fused_)
      std::stable_partition(program_.steps.begin(), program_.steps.end(), std::mem_fn(&Step::prepares));
  }

 private:
  void fuse(size_t index, const Epilogue& work, const ir::Value& scales) {
    const auto is_weight = [](const View& view) { return view.is_weight; };
    if (scales ? work.result.layout.shape() != program_.steps[index].node->shape
               : !std::all_of(work.operands.begin() + 1, work.operands.end(), is_weight))
      return;
    const View input = work.operands[0];
    const bool has_writer = input.buffer != View::kNoBuffer && uses_.writers[input.buffer].size() == 1;
    const size_t writer = has_writer ? uses_.writers[input.buffer][0] : index;
    const auto* norm = program_.steps[writer].as<RowNorm>();
    std::optional<Epilogue> rows = norm != nullptr ? work.reshaped(norm->input.layout.shape()) : std::nullopt;
    const bool follows_norm = rows && !norm->narrowed && rows->operands[0] == norm->epilogue.result &&
                              (!scales || rows->result.layout.shape() == work.result.layout.shape());
    if (!follows_norm && !scales) return;

    NormOfRows fused = follows_norm ? NormOfRows(*norm)
                                    : NormOfRows{{},
                                                 input,
                                                 {.value = input.dtype, .result = input, .live = work.live},
                                                 NormOfRows::Value::Input};
    Narrowed narrowed{follows_norm ? *rows : work};
    narrowed.rounding.take_operand(0);
    // Scales by row may have readers before this step, so it moves to the place of the step that found them.
    size_t place = follows_norm ? writer : index;
    if (scales) {
      View& found = narrowed.rounding.operands[0];
      narrowed.scales = {
          scales->epilogue.expr, DType::F32, {}, found.with({found.layout.offset, {found.layout.axes[0]}})};
      if (!follows_norm) place = uses_.writers[found.buffer].back();
      for (const size_t each : std::vector(uses_.writers[found.buffer])) drop(each, input);
      found = {.layout = found.layout};
    }
    drop(index, input);
    narrowed.is_only_copy =
        !follows_norm || (uses_.readers[input.buffer].empty() && !uses_.is_output[input.buffer] &&
                          fused.epilogue.overflow_fault == 0);
    fused.narrowed = narrowed, has_fused_ = true;
    Step& step = program_.steps[place];
    const Step& rounding = program_.steps[index];
    if (narrowed.is_only_copy) step.result = rounding.result;
    step.summary = follows_norm ? formatted("{}, rounded", step.summary)
                                : formatted("round rows, {}", input.layout.shape());
    step.variants = {{std::make_shared<RowNorm>(fused), has_elements(rounding.result)}};
    for (const int buffer : step.buffers(false)) uses_.readers[buffer].push_back(place);
  }

  // Also drops the steps that only it needed, back to the writers of `input`.
  void drop(size_t index, const View& input) {
    const std::set<int> read = program_.steps[index].buffers(false);
    const std::set<int> needed = Footprint().read(input).buffers(false);
    program_.steps[index].variants.clear();
    for (const int buffer : read) {
      std::erase(uses_.readers[buffer], index);
      if (needed.contains(buffer) || !uses_.readers[buffer].empty() || uses_.is_output[buffer] ||
          program_.buffers[buffer].is_weight)
        continue;
      for (const size_t writer : uses_.writers[buffer]) drop(writer, input);
    }
  }

  Program& program_;
  Uses uses_;
  bool has_fused_ = false;
};

}  // namespace

void fuse_quantizers(Program& program) { QuantizerFuser(program).run(); }

}  // namespace ingot::codegen
