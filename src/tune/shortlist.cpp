#include "tune/shortlist.h"

#include <algorithm>

#include "ingot/error.h"
#include "tune/table.h"

namespace ingot::tune {

const codegen::Candidate& named(const codegen::Variant& variant, const std::string& name) {
  const auto found = std::ranges::find(variant.candidates, name, &codegen::Candidate::name);
  return found != variant.candidates.end() ? *found : variant.candidates.at(0);
}

const codegen::Candidate& untimed_choice(const codegen::Variant& variant) {
  return named(variant, tabled_choice(variant.problem));
}

bool holds_at(const Condition& condition, const SymbolValues& sample) {
  try {
    return condition.holds(sample);
  } catch (const Error&) {
    return false;
  }
}

RunEstimate::RunEstimate(const codegen::Program& program, const SymbolValues& sizes) {
  constexpr double kLaunch = 1.5e-6, kEachByteWritten = 1e-12;
  for (const codegen::Step& step : program.steps) {
    for (const codegen::Variant& variant : step.variants) {
      if (step.result.is_weight || !holds_at(variant.when, sizes)) continue;
      const Size elements = product(step.result.layout.shape());
      const int64_t bytes =
          holds_at(at_least(elements, 1), sizes) ? elements.evaluate(sizes) * size_of(step.result.dtype) : 0;
      const double own =
          std::max(variant.candidates[0].estimate, kLaunch + kEachByteWritten * static_cast<double>(bytes));
      by_problem[variant.problem] += own;
      seconds += own;
    }
  }
}

std::vector<const codegen::Candidate*> shortlist(const codegen::Variant& variant, const RunEstimate& run,
                                                 size_t most) {
  // Each problem has two, and they share these. A large model can wait for more.
  const auto further = static_cast<double>(std::max<size_t>(4 * most, 2 * run.by_problem.size()));
  const double share = run.by_problem.at(variant.problem) / run.seconds;
  const size_t count = std::min(most, 2 + static_cast<size_t>(share * further));
  std::vector listed{&untimed_choice(variant)};
  for (const codegen::Candidate& candidate : variant.candidates) {
    // The cost models err, but not by half.
    if (listed.size() >= count || candidate.estimate >= 1.5 * variant.candidates[0].estimate) break;
    if (&candidate != listed[0]) listed.push_back(&candidate);
  }
  return listed;
}

}  // namespace ingot::tune
