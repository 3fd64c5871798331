// What every pass over steps may assume, and must leave true.

#include "base/format.h"
#include "codegen/steps/step.h"

namespace ingot::codegen {
namespace {

void require(bool holds, const Step& step, std::string_view otherwise) {
  if (!holds) fail(ErrorKind::Internal, "the step '{}' {}; please report this", step.summary, otherwise);
}

// `has_values` says which buffers are given, or have been written by an earlier step.
void verify_access(const Program& program, const Step& step, const Access& access,
                   const std::vector<bool>& has_values) {
  const View& view = access.view;
  require(view.buffer >= 0 && view.buffer < std::ssize(program.buffers), step, "names no buffer");
  const Buffer& buffer = program.buffers[view.buffer];
  require(view.dtype == buffer.dtype && view.is_weight == buffer.is_weight, step, "mistakes a buffer's kind");
  if (access.is_written) {
    require(buffer.is_weight == step.prepares(), step, "writes both weights and activations");
    require(!contains(program.inputs, view.buffer), step, "writes an input");
  } else {
    require(buffer.is_weight || !step.prepares(), step, "prepares a weight from an activation");
    require(has_values[view.buffer] || access.bytes.max() == 0, step, "reads what no earlier step writes");
  }
}

void verify_choice(const Target& target, const Step& step, const Variant& variant) {
  const Resources resources = variant.problem->resources(variant.candidates.at(variant.chosen));
  require(resources.shared_bytes <= target.shared_bytes && resources.cluster <= target.largest_cluster, step,
          "asks for more than its target has");
  require(variant.problem->can_reverse() || !variant.hints.backwards, step, "cannot go backwards");
  require(variant.problem->streamed_weights() || !variant.hints.next_weights, step, "cannot prefetch");
}

}  // namespace

void verify(const Program& program) {
  std::vector<bool> has_values(program.buffers.size());
  for (const auto* given : {&program.inputs, &program.weights}) {
    for (const int buffer : *given) {
      if (buffer >= 0) has_values[buffer] = true;
    }
  }
  for (const State& state : program.states) has_values[state.place.buffer] = true;
  for (const Step& step : program.steps) {
    for (const Variant& variant : step.variants) {
      const Footprint& footprint = variant.problem->footprint;
      for (const Access& access : footprint.accesses) verify_access(program, step, access, has_values);
      require(footprint.buffers(true).contains(step.result.buffer), step, "does not write its result");
      if (!variant.candidates.empty()) verify_choice(*program.machine.target, step, variant);
    }
    for (const int buffer : step.buffers(true)) has_values[buffer] = true;
  }
  for (const int buffer : program.outputs) {
    if (!has_values[buffer] && program.buffers[buffer].used_bytes.max() > 0)
      fail(ErrorKind::Internal, "no step writes the output in buffer {}; please report this", buffer);
  }
}

}  // namespace ingot::codegen
