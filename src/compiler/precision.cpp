#include "compiler/precision.h"

#include <algorithm>

#include "base/format.h"
#include "passes/wide_values.h"
#include "target/target.h"

namespace ingot::compiler {
namespace {

std::optional<DType> narrow_type(const std::string& name) {
  if (name == "int4") return DType::I32;
  return name == "fp8" ? std::optional(DType::F8) : name == "int8" ? std::optional(DType::Q8) : std::nullopt;
}

bool names_half(const std::string& precision) { return precision == "fp16" || precision == "bf16"; }

void check_instructions(const Options& options) {
  const Target* target = find_target(options.target);
  const auto has_them = [&](const Target& each) {
    return options.precision == "fp8" ? each.has_fp8 : each.has_int8;
  };
  if (target == nullptr || has_them(*target)) return;
  std::vector<std::string> others;
  for (const Target& each : all_targets()) {
    if (has_them(each)) others.emplace_back(each.name);
  }
  fail(ErrorKind::Compile, "the kernels for {} cannot multiply in {}; use precision '{}', or the target {}",
       target->name, options.precision, target->has_int8 ? "int8" : "bf16", join(others, " or "));
}

}  // namespace

void check_types(const Options& options) {
  const bool is_narrow = narrow_type(options.precision).has_value(),
             has_weights = !options.weight_precision.empty();
  const auto require = [](bool holds, const char* otherwise) {
    if (!holds) throw Error(ErrorKind::Compile, otherwise);
  };
  if (has_weights && !narrow_type(options.weight_precision))
    fail(ErrorKind::Compile, "weight_precision '{}' is unknown; use one of int8, fp8, int4",
         options.weight_precision);
  require(options.keep_fp32.empty() || is_narrow || names_half(options.precision),
          "keep_fp32 exempts layers from a conversion; give precision 'fp16' or 'bf16' with it");
  require(options.keep_16bit.empty() || is_narrow || has_weights,
          "keep_16bit exempts layers from narrow types; give precision 'fp8' or 'int8' with it, or "
          "weight_precision");
  require(!options.drop_wide_weights || is_narrow || has_weights,
          "drop_wide_weights keeps only the narrow form of weights; give precision 'fp8' or 'int8' with it, "
          "or weight_precision");
  require(!is_narrow || !has_weights,
          "precision 'fp8' and 'int8' give the weights that type too; leave out weight_precision");
  require(!options.measure || is_narrow,
          "calibration finds the scales of 8-bit activations; give precision 'fp8' or 'int8' with it");
  if (is_narrow) check_instructions(options);
}

std::optional<passes::Precision> conversion_of(const Options& options, const ir::Graph& graph) {
  if (options.precision == "fp32") return passes::Precision{DType::F32};
  if (names_half(options.precision))
    return passes::Precision{options.precision == "fp16" ? DType::F16 : DType::BF16, options.keep_fp32};
  if (!narrow_type(options.precision)) return std::nullopt;
  // What stays wide takes 16 bits: the model's own, or else the type that cannot overflow.
  std::set<DType> multiplied;
  for (const ir::Value& node : ir::topological_order(graph)) {
    if (passes::factors_of(*node) > 0 && node->inputs[0]->shape.back() != 1)
      multiplied.insert(node->inputs[0]->dtype);
  }
  if (!multiplied.contains(DType::F32) && options.keep_fp32.empty()) return std::nullopt;
  return passes::Precision{multiplied.contains(DType::F16) ? DType::F16 : DType::BF16, options.keep_fp32};
}

std::optional<passes::Quantization> quantization_of(const Options& options, const ir::Graph& graph) {
  const std::optional<DType> activations = narrow_type(options.precision),
                             weights = activations ? activations : narrow_type(options.weight_precision);
  const auto is_narrow = [](const ir::Value& node) { return node->is<ir::op::Dequantize>(); };
  if (!weights && std::ranges::none_of(ir::topological_order(graph), is_narrow)) return std::nullopt;
  std::vector<std::string> kept = options.keep_16bit;
  kept.insert(kept.end(), options.keep_fp32.begin(), options.keep_fp32.end());
  return passes::Quantization{activations, weights, kept, options.measure};
}

}  // namespace ingot::compiler
