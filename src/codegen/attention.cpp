// Renders kernels/attention/: the Hopper kernel for halves, else the plain one.
#include <algorithm>
#include <memory>

#include "codegen/epilogue.h"
#include "codegen/tma.h"

namespace ingot::codegen {
namespace {

struct Problem {
  ir::op::Attention op;
  std::vector<View> inputs;  // q, k, v, then the bias's operands
  View result;

  Size batches() const { return result.layout.size(0); }
  Size heads() const { return result.layout.size(1); }
  Size queries() const { return result.layout.size(2); }
  Size keys() const { return inputs[1].layout.size(2); }
  Size head_size() const { return inputs[0].layout.size(3); }
  Size value_size() const { return result.layout.size(3); }
  // The maximum of unscaled scores is the maximum of scaled ones only under a positive scale.
  bool has_bias() const { return !op.bias.empty() || !(op.scale > 0); }
};

struct Tiles {
  int groups = 1, keys = 64, resident = 1;
  int stages = 0, shared_bytes = 0;
};

int64_t blocks_of(int64_t count, int64_t block) { return (count + block - 1) / block; }
int padded(const Size& size) { return static_cast<int>(round_up(size.max(), 16).constant()); }

void render_common(Writer& writer, const Problem& problem) {
  const DType dtype = problem.inputs[0].dtype;
  writer.configure(
      formatted("static constexpr {} scale = {};", computed_type(dtype), literal(problem.op.scale, dtype)));
  writer.flag("causal", problem.op.causal);
  writer.size_function("heads", problem.heads());
  writer.size_function("queries", problem.queries());
  writer.size_function("keys", problem.keys());
  const Names coordinates{"batch", "head", "query", "key"};
  Names operands;
  for (size_t i = 3; i < problem.inputs.size(); ++i) {
    operands.push_back(formatted("widen({}.lane[0])", writer.load(problem.inputs[i], coordinates, 1)));
  }
  writer.function(formatted("{} bias({})", computed_type(dtype), parameters(coordinates)),
                  problem.op.bias.empty() ? Names{"return 0;"}
                                          : render_expr(writer, problem.op.bias, operands, DType::F64));
}

Rendered render_plain(const Problem& problem) {
  constexpr int kThreads = 128;
  const DType dtype = problem.inputs[0].dtype;
  const int64_t held = std::clamp<int64_t>(blocks_of(problem.value_size().max(), 32), 1, 8);
  Writer writer;
  writer.configure(formatted("using Number = {};", computed_type(dtype)));
  writer.constant("held", held);
  render_common(writer, problem);
  writer.size_function("batches", problem.batches());
  writer.size_function("head_size", problem.head_size());
  writer.size_function("value_size", problem.value_size());
  const Names coordinates{"batch", "head", "row", "column"};
  for (int i = 0; i < 3; ++i) writer.load_function({"qkv"[i]}, problem.inputs[i], coordinates, 1);
  writer.write_function(problem.result, coordinates, 1);
  const Size warps =
      problem.batches() * problem.heads() * problem.queries() * ceil_div(problem.value_size(), held * 32);
  return writer.finish({"plain_attention", "attention/plain.cuh", "plain_attention",
                        ceil_div(warps, kThreads / 32), kThreads, kThreads * sum_bytes(dtype)});
}

std::string name_of(const Tiles& tiles) {
  return formatted("{}x{}_resident{}", tiles.groups * 64, tiles.keys, tiles.resident);
}

Rendered render_sm90(const Problem& problem, const Tiles& tiles) {
  Writer writer;
  writer.configure(formatted("using Half = {};", stored_type(problem.result.dtype)));
  writer.configure(formatted(
      "static constexpr int groups = {}, tile_keys = {}, stages = {}, head_size = {}, value_size = {};",
      tiles.groups, tiles.keys, tiles.stages, padded(problem.head_size()), padded(problem.value_size())));
  writer.flag("has_bias", problem.has_bias());
  render_tensor_map(writer, "q", problem.inputs[0], 64, 64);
  render_tensor_map(writer, "k", problem.inputs[1], 64, tiles.keys);
  render_tensor_map(writer, "v", problem.inputs[2], 64, tiles.keys);
  render_tensor_map(writer, "out", problem.result, 64, 16, true);
  render_common(writer, problem);
  const Size blocks =
      problem.batches() * problem.heads() * ceil_div(problem.queries(), int64_t{tiles.groups} * 64);
  return writer.finish({"attention_" + name_of(tiles), "attention/sm90.cuh", "attention", blocks,
                        tiles.groups * 128, tiles.shared_bytes, 1, tiles.resident});
}

// Gives the ring what kernels/attention/sm90.cuh leaves. False if registers or shared memory do not suffice.
bool fit(const Problem& problem, int64_t most_keys, Tiles& tiles) {
  const int value_size = padded(problem.value_size());
  const int registers = tiles.keys * 3 / 4 + value_size / 2 + (problem.has_bias() ? 44 : 36);
  if (registers > std::min(255, 512 / (tiles.groups * tiles.resident) / 8 * 8)) return false;
  const int key_panels = (padded(problem.head_size()) + 63) / 64, value_panels = (value_size + 63) / 64;
  const int fixed = tiles.groups * std::max(key_panels, value_panels) * 64 * 128 + 128;
  const int stage = (key_panels + value_panels) * tiles.keys * 128;
  const int useful = static_cast<int>(std::min<int64_t>(blocks_of(most_keys, tiles.keys), 4));
  tiles.stages = std::min(((kSharedBytes + 1024) / tiles.resident - 1024 - fixed) / stage, useful);
  tiles.shared_bytes = fixed + tiles.stages * stage;
  return tiles.stages >= std::min(useful, 2);
}

// In clocks of the busiest multiprocessor.
double estimate_seconds(const Problem& problem, const SymbolValues& at, const Tiles& tiles) {
  const int64_t blocks = (problem.batches() * problem.heads()).evaluate(at) *
                         blocks_of(problem.queries().evaluate(at), int64_t{tiles.groups} * 64);
  const auto rounds = static_cast<double>(blocks_of(blocks, kMultiprocessors));
  const double together = std::min<double>(rounds, tiles.resident);
  const double steps =
      static_cast<double>(blocks_of(problem.keys().evaluate(at), tiles.keys)) * (problem.op.causal ? 0.7 : 1);
  const double width = padded(problem.head_size()) + padded(problem.value_size());
  const double multiply = tiles.keys * width / 32,
               softmax = 100 + tiles.keys * (problem.has_bias() ? 6 : 4.5);
  const double alone = 2500 + steps * (multiply + softmax + 200);
  const double crowded =
      steps * std::max(tiles.groups * std::max(multiply, softmax), tiles.keys * width * 2 / 44) + 500;
  return (2500 + rounds * (std::max(crowded, alone / together) + 0.3 * std::min(crowded, alone / together))) /
         kClockHertz;
}

}  // namespace

bool attention_can_write(const View& result) { return !is_half(result.dtype) || tma_can_describe(result); }

Variants lower_attention(const Site& site) {
  const auto problem = std::make_shared<Problem>(
      Problem{*site.node->as<ir::op::Attention>(), site.inputs, site.finish.result});
  const auto suits = [](const Size& size) { return size.min() > 0 && size.max() <= 256; };
  if (problem->result.dtype != site.inputs[0].dtype || !tma_can_describe(problem->result) ||
      !suits(problem->head_size()) || !suits(problem->value_size()) ||
      !divisible(problem->value_size(), kTmaAlignment) || problem->keys().min() < 1) {
    return only(render_plain(*problem));
  }
  for (int i = 0; i < 3; ++i) problem->inputs[i] = tma_operand(site.inputs[i], site);

  constexpr int64_t kShort = 128;
  const Size keys = problem->keys();
  Variants variants = split_range(keys, {kShort}, {product(site.node->shape), keys, problem->head_size()});
  for (Variant& variant : variants) {
    const SymbolValues& at = variant.sample;
    const int64_t most_keys = &variant == &variants.back() ? keys.max() : kShort;
    variant.problem = formatted(
        "attention {}x{}x{} size={},{}{}{}", (problem->batches() * problem->heads()).evaluate(at),
        problem->queries().evaluate(at), keys.evaluate(at), problem->head_size().max(),
        problem->value_size().max(), problem->op.causal ? " causal" : "", problem->has_bias() ? " bias" : "");
    for (const auto& [groups, resident] :
         {std::pair{1, 2}, {1, 3}, {1, 4}, {2, 1}, {2, 2}, {3, 1}, {4, 1}, {1, 1}}) {
      for (const int tile_keys : {64, 80, 96, 112, 128}) {
        Tiles tiles{groups, tile_keys, resident};
        if (int64_t{groups - 1} * 64 >= problem->queries().max() || !fit(*problem, most_keys, tiles))
          continue;
        variant.candidates.push_back({name_of(tiles), estimate_seconds(*problem, at, tiles),
                                      [problem, tiles] { return render_sm90(*problem, tiles); }});
      }
    }
    sort_candidates(variant);
  }
  return variants;
}

}  // namespace ingot::codegen
