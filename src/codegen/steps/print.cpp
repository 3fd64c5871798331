// The steps as text, for --dump-passes. By buffer, activations are a0, a1, ..., weights w0 and state s0.
#include "base/format.h"
#include "codegen/steps/step.h"

namespace ingot::codegen {
namespace {

std::string names_of(const Program& program, const auto& buffers) {
  std::vector<std::string> names;
  for (const int index : buffers) {
    const Buffer& buffer = program.buffers[index];
    names.push_back(formatted("{}{}", buffer.is_weight ? 'w' : buffer.is_state ? 's' : 'a', index));
  }
  return join(names, " ");
}

std::string describe_choice(const Program& program, const Variant& variant) {
  const Candidate& candidate = variant.candidates[variant.chosen];
  const Resources resources = variant.problem->resources(candidate);
  std::string text = formatted("{} x {} threads, {} shared bytes", resources.blocks, resources.threads,
                               resources.shared_bytes);
  if (variant.problem->family.is_tuned) {
    text = formatted("{} of {} candidates, {:.1f} us: {}", candidate.name, variant.candidates.size(),
                     candidate.estimate * 1e6, text);
  }
  if (const auto& next = variant.hints.next_weights)
    text += ", next weights " + names_of(program, std::vector{next->view.buffer});
  return text + (variant.hints.backwards ? ", backwards" : "");
}

std::string describe(const Program& program, const Variant& variant) {
  const Problem& problem = *variant.problem;
  std::string text = formatted("  {} ({}) reads {}, writes {}", problem.name, problem.family.header,
                               names_of(program, problem.footprint.buffers(false)),
                               names_of(program, problem.footprint.buffers(true)));
  if (!variant.when.always()) text += formatted("\n    if {} >= 0", variant.when.margin);
  if (!variant.candidates.empty()) return formatted("{}\n    {}\n", text, describe_choice(program, variant));
  if (variant.least > 0) text += formatted("\n    from {} rows", variant.least);
  if (variant.most < INT64_MAX) text += formatted("\n    up to {} rows", variant.most);
  return text + "\n";
}

}  // namespace

std::string to_string(const Program& program) {
  std::string text = formatted("inputs {}, outputs {}\n", names_of(program, program.inputs),
                               names_of(program, program.outputs));
  for (const Step& step : program.steps) {
    text += formatted("{} {}{}\n", step.prepares() ? "prepare" : "run", step.summary,
                      step.layers.empty() ? "" : "  # " + join(step.layers, ", "));
    for (const Variant& variant : step.variants) text += describe(program, variant);
  }
  return text;
}

}  // namespace ingot::codegen
