#include "codegen/render/render.h"

#include <algorithm>

#include "base/interrupt.h"
#include "codegen/render/headers.h"

namespace ingot::codegen {
namespace {

// What several accesses share counts once.
Size traffic_of(const Program& program, const Footprint& footprint) {
  std::map<std::pair<int, bool>, std::vector<const Access*>> by_buffer;
  for (const Access& access : footprint.accesses) {
    std::vector<const Access*>& seen = by_buffer[{access.view.buffer, access.is_written}];
    if (std::ranges::none_of(seen, [&](const Access* other) { return other->view == access.view; }))
      seen.push_back(&access);
  }
  Size total = 0;
  for (const auto& [key, distinct] : by_buffer) {
    Size bytes = 0;
    for (const Access* access : distinct) bytes = bytes + access->bytes;
    total = total + min(bytes, program.buffers[key.first].used_bytes);
  }
  return total;
}

class PlanWriter {
 public:
  PlanWriter(const Program& program, plan::Plan& plan) : program_(program), plan_(plan) {}

  int add_kernel(plan::Kernel kernel) {
    const auto [entry, is_new] = by_source_.try_emplace(kernel.source, plan_.kernels.size());
    if (is_new) plan_.kernels.push_back(std::move(kernel));
    return entry->second;
  }

  // A step's launches follow each other, and a skipped launch hands on its edges. So an edge to the last of
  // them is an edge to whichever runs.
  void add_step(const Step& step, const std::vector<size_t>& after) {
    std::vector<plan::Launch>& launches = step.prepares() ? plan_.prepare : plan_.run;
    const auto first = std::ssize(launches);
    for (const Variant& variant : step.variants) {
      check_interrupt();
      plan::Launch launch = launch_of(step, variant);
      const auto same =
          std::find_if(launches.begin() + first, launches.end(), [&](const plan::Launch& other) {
            return other.kernel == launch.kernel && other.grid == launch.grid &&
                   other.arguments == launch.arguments;
          });
      if (same != launches.end()) {
        same->when = same->when | launch.when;
        continue;
      }
      const bool overlaps = program_.machine.target->has_dependent_launch;
      if (std::ssize(launches) > first) {
        launch.after = {{static_cast<int>(launches.size()) - 1, overlaps}};
      } else {
        for (const size_t earlier : after) launch.after.push_back({last_launches_[earlier], overlaps});
      }
      launches.push_back(std::move(launch));
    }
    last_launches_.push_back(static_cast<int>(launches.size()) - 1);
  }

 private:
  plan::Launch launch_of(const Step& step, const Variant& variant) {
    Rendered rendered = render(step, variant, variant.candidates.at(variant.chosen), variant.hints);
    const Footprint& footprint = variant.problem->footprint;
    plan::Launch& launch = rendered.launch;
    launch.kernel = add_kernel(std::move(rendered.kernel));
    launch.when = variant.when;
    launch.layers = step.layers;
    launch.summary = step.summary;
    launch.operations = footprint.operations;
    launch.traffic = traffic_of(program_, footprint);
    if (footprint.operations != 0) launch.arithmetic = to_string(footprint.rate);
    return std::move(launch);
  }

  const Program& program_;
  plan::Plan& plan_;
  std::map<std::string, int> by_source_;
  std::vector<int> last_launches_;  // by step
};

}  // namespace

Rendered render(const Step& step, const Variant& variant, const Candidate& candidate, const Hints& hints) {
  Rendered rendered;
  in_layers(step.layers, [&] { rendered = variant.problem->render(candidate, hints); });
  return rendered;
}

plan::Kernel render_strided_copy() {
  plan::Kernel kernel{.name = "ingot_strided_copy", .threads = 256, .includes = {"map/strided_copy.cuh"}};
  kernel.source = formatted(
      "#include \"{}\"\n\nstruct Config {{\n  static constexpr int threads = {};\n}};\n\n"
      "INGOT_KERNEL(Config::threads, 1) {}(INGOT_PARAMS ingot::StridedCopy copy) {{ "
      "ingot::strided_copy<Config>(copy); }}\n",
      kernel.includes[0], kernel.threads, kernel.name);
  return kernel;
}

void render_plan(const Program& program, const std::vector<std::vector<size_t>>& after, plan::Plan& plan) {
  PlanWriter writer(program, plan);
  for (size_t i = 0; i < program.steps.size(); ++i) writer.add_step(program.steps[i], after[i]);
  plan.strided_copy = writer.add_kernel(render_strided_copy());
  plan.headers = kernel_headers();
  plan.faults = program.faults;
}

}  // namespace ingot::codegen
