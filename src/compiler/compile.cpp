#include "compiler/compile.h"

#include "base/format.h"
#include "base/interrupt.h"
#include "codegen/lower/lower.h"
#include "codegen/pipeline.h"
#include "compiler/drop_wide_weights.h"
#include "compiler/link.h"
#include "compiler/precision.h"
#include "ir/rules.h"
#include "passes/layer_patterns.h"
#include "passes/passes.h"
#include "tune/binaries.h"
#include "tune/compilers.h"
#include "tune/tune.h"

namespace ingot::compiler {
namespace {

constexpr int kShortlist = 12;

// All that a plan has on every target.
plan::Plan describe(const ir::Graph& graph, const std::string& target) {
  plan::Plan plan{.target = target, .symbols = graph.symbols, .guards = graph.guards};
  for (const ir::Value& input : graph.inputs) {
    const auto& declared = *input->as<ir::op::Input>();
    plan.inputs.push_back(
        {declared.name, input->dtype, input->shape, target == "cpu" ? std::vector<int>{} : declared.order});
  }
  for (const auto& [name, value] : graph.outputs) plan.outputs.push_back({name, value->dtype, value->shape});
  for (const ir::Weight& weight : graph.weights)
    plan.weights.push_back({weight.names, weight.dtype, weight.shape, weight.swappable});
  for (const ir::State& state : graph.states) {
    const auto is_first = [&](const ir::Weight& weight) { return weight.names[0] == state.first; };
    const auto first =
        state.first.empty() ? -1 : std::ranges::find_if(graph.weights, is_first) - graph.weights.begin();
    plan.states.push_back({state.name(), state.now->dtype, state.now->shape, static_cast<int>(first)});
  }
  plan.graph = ir::serialize(graph);
  plan.graph_text = to_string(graph);
  return plan;
}

// [[output, [axes...]], ...]
std::string as_json(const std::vector<passes::CountedOutput>& counted) {
  const auto entry = [](const passes::CountedOutput& each) {
    return formatted("[{}, {}]", each.output, each.axes);
  };
  return formatted("[{}]", join(transformed(counted, entry), ", "));
}

void refuse_device_code(const ir::Graph& graph) {
  for (const ir::Value& node : ir::topological_order(graph)) {
    const auto is_custom = [](const ir::Instruction& each) { return each.fn == ir::Fn::Custom; };
    if (node->is<ir::op::Custom>() || node->expr().any_of(is_custom)) {
      const ir::LayerScope scope(node->layers);
      ir::refuse(
          "a custom operator is device code, which the target 'cpu' cannot run; pass a GPU target, with "
          "device='emulator' where there is no GPU");
    }
  }
}

codegen::Machine machine_for(const Target& target, const Options& options) {
  codegen::Machine machine{&target, options.multiprocessors};
  if (machine.has_mfma()) return machine;  // which multiplies whole floats
  if (options.precision == "tf32") machine.fp32 = codegen::Arithmetic::Tensor;
  if (options.precision == "tf32x3") machine.fp32 = codegen::Arithmetic::Tf32x3;
  return machine;
}

tune::Options tuning_of(const Options& options) {
  return {options.timer, options.shortlist.value_or(kShortlist), options.choose, options.progress};
}

// `plan.faults` has those of the entries before it.
void add_kernels(const ir::Graph& graph, const Target& target, const Options& options, plan::Plan& plan) {
  const auto observe = [&](const std::string& stage, const codegen::Program& now) {
    check_interrupt();
    if (options.dump) options.dump(stage + ".steps", to_string(now));
  };
  codegen::Program program =
      codegen::lower(graph, machine_for(target, options), options.parameters, options.optimize, plan.faults);
  codegen::run_step_passes(program, options.optimize, observe);
  tune::choose_candidates(program, graph.guards, tuning_of(options));
  observe("tune", program);
  codegen::write_plan(program, plan);
}

passes::Abilities abilities_of(const Target* target, const ir::Graph& graph) {
  if (target == nullptr) return {};
  // With state, the kernels for few rows compute the norms, and every entry reads the same prepared weights.
  return {target->has_wgmma && graph.states.empty(), target->cores == MatrixCores::Mma, target->has_wgmma,
          target->has_int8, target->has_wgmma};
}

void run_graph_passes(Entry& entry, const Options& options) {
  ir::Graph& graph = entry.graph;
  const Target* target = find_target(options.target);
  if (target == nullptr) refuse_device_code(graph);
  if (!graph.states.empty() && (graph.jagged || options.remove_padding))
    fail(ErrorKind::Compile,
         "a model with state can take neither nested tensors nor remove_padding; pad its inputs");
  const auto observe = [&](const std::string& stage, const ir::Graph& now) {
    check_interrupt();
    if (options.dump) options.dump(stage + ".graph", to_string(now));
  };
  std::vector<passes::CountedOutput> counted;
  if (!options.is_stored) {
    observe("import", graph);
    counted = passes::legalize(graph, observe);
  } else {
    ir::verify(graph);
  }
  passes::check_kept_layers(graph, "keep_16bit", options.keep_16bit);
  if (options.optimize)
    passes::optimize(graph, conversion_of(options, graph), quantization_of(options, graph),
                     options.remove_padding, abilities_of(target, graph), observe);
  if (!counted.empty()) entry.metadata["counted_outputs"] = as_json(counted);
}

plan::Plan plan_for(const Entry& entry, const Options& options, std::vector<std::string> faults) {
  plan::Plan plan = describe(entry.graph, options.target);
  plan.entry = entry.name, plan.metadata = entry.metadata, plan.faults = std::move(faults);
  if (const Target* target = find_target(options.target)) add_kernels(entry.graph, *target, options, plan);
  return plan;
}

// A layer to keep need be in only one of several entries.
Options options_for(const Entry& entry, const std::vector<Entry>& entries, Options options) {
  if (entries.size() == 1) return options;
  if (options.dump)
    options.dump = [dump = options.dump, name = entry.name](const auto& stage, const auto& text) {
      dump(name + "-" + stage, text);
    };
  if (entry.keeps_types)
    options.precision.clear(), options.weight_precision.clear(), options.remove_padding = false;
  for (std::vector<std::string>* kept : {&options.keep_fp32, &options.keep_16bit}) {
    std::erase_if(*kept, [&](const std::string& pattern) {
      const auto has_it = [&](const Entry& each) { return passes::has_layer(each.graph, pattern); };
      return entry.keeps_types || (!has_it(entry) && std::ranges::any_of(entries, has_it));
    });
  }
  return options;
}

}  // namespace

plan::File compile(std::vector<Entry> entries, const Options& options) {
  check_types(options);
  if (entries.size() > 1 && options.measure)
    fail(ErrorKind::Compile, "calibration takes a model with one entry point");
  if (entries.size() > 1) share_declarations(entries);
  const std::vector<Options> own =
      transformed(entries, [&](const Entry& entry) { return options_for(entry, entries, options); });
  for (size_t i = 0; i < entries.size(); ++i) run_graph_passes(entries[i], own[i]);
  if (options.drop_wide_weights) drop_wide_weights(entries);
  plan::File file{.weights = transformed(entries.at(0).graph.weights, std::mem_fn(&ir::Weight::value))};
  for (size_t i = 0; i < entries.size(); ++i)
    file.plans.push_back(
        plan_for(entries[i], own[i], i == 0 ? std::vector<std::string>{} : file.plans.back().faults));
  link(file.plans);
  if (const Target* target = find_target(options.target)) {
    std::vector<plan::Kernel*> kernels;
    for (plan::Plan& plan : file.plans) {
      for (plan::Kernel& kernel : plan.kernels) kernels.push_back(&kernel);
    }
    tune::compile_all(kernels, *target, "compiling kernels", tuning_of(options));
  }
  return file;
}

std::string kernel_compiler_version(const std::string& target) {
  return target_named(target).vendor == Vendor::Amd ? tune::amd_compiler_version() : tune::nvrtc_version();
}

}  // namespace ingot::compiler
