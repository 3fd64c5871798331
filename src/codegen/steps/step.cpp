#include "codegen/steps/step.h"

#include <algorithm>

#include "base/format.h"
#include "base/types.h"

namespace ingot::codegen {

std::set<int> Step::buffers(bool written) const {
  std::set<int> found;
  for (const Variant& variant : variants) found.merge(variant.problem->footprint.buffers(written));
  return found;
}

View Program::allocate(DType dtype, const Layout& layout, bool is_weight) {
  // Whole vectors, since TMA and padded rows may touch what follows the last element.
  const int64_t bytes = round_up(bytes_for(dtype, Size(layout.span().max())), 16).constant();
  buffers.push_back(
      {dtype, std::max<int64_t>(bytes, 16), bytes_for(dtype, layout.distinct_elements()), is_weight});
  return {static_cast<int>(buffers.size()) - 1, dtype, layout, is_weight};
}

void Program::insert(std::multimap<size_t, Step> added) {
  for (size_t i = 0; i < steps.size(); ++i) added.emplace(i, std::move(steps[i]));
  steps.clear();
  for (auto& entry : added) steps.push_back(std::move(entry.second));
}

Uses::Uses(const Program& program)
    : readers(program.buffers.size()), writers(program.buffers.size()), is_output(program.buffers.size()) {
  for (size_t i = 0; i < program.steps.size(); ++i) {
    for (const int buffer : program.steps[i].buffers(false)) readers[buffer].push_back(i);
    for (const int buffer : program.steps[i].buffers(true)) writers[buffer].push_back(i);
  }
  for (const int buffer : program.outputs) is_output[buffer] = true;
  for (const State& state : program.states) {
    is_output[state.place.buffer] = true;
    if (state.next) is_output[state.next->buffer] = true;
  }
}

void in_layers(const std::vector<std::string>& layers, const std::function<void()>& work) {
  try {
    work();
  } catch (const Error& error) {
    if (layers.empty()) throw;
    fail(error.kind(), "layer '{}': {}", layers[0], error.what());
  }
}

void drop_unreachable(Program& program) {
  for (Step& step : program.steps)
    std::erase_if(step.variants, [](const Variant& each) { return each.when.never(); });
  std::erase_if(program.steps, [](const Step& step) { return step.variants.empty(); });
}

}  // namespace ingot::codegen
