// Cuts each variant into the ranges of sizes that get a kernel of their own, and gives each its candidates.
#include "base/interrupt.h"
#include "codegen/schedule/schedule.h"

namespace ingot::codegen {
namespace {

void add_ranges(const Program& program, const Variant& whole, Variants& ranges) {
  for (Variant& range :
       whole.problem->split({.example = program.example, .least = whole.least, .most = whole.most})) {
    range.when = range.when & whole.when;
    // Strides and offsets may depend on dimensions that the step's own sizes do not.
    for (const Symbol& symbol : program.symbols) range.sample.try_emplace(symbol.name, symbol.max);
    if (const std::optional<Live>& live = range.problem->footprint.live)
      range.contents.push_back(
          {live->count, [all = live->bound.evaluate(range.sample)](int64_t) { return all; }});
    ranges.push_back(std::move(range));
  }
}

}  // namespace

void split_ranges(Program& program) {
  for (Step& step : program.steps) {
    check_interrupt();
    Variants ranges;
    in_layers(step.layers, [&] {
      for (const Variant& whole : step.variants) add_ranges(program, whole, ranges);
    });
    step.variants = std::move(ranges);
  }
}

}  // namespace ingot::codegen
