// Renders kernels/attention/sm80.cuh.
#include "codegen/attention.h"

namespace ingot::codegen {
namespace {

struct Tiles {
  int queries, keys;

  std::string name() const { return formatted("{}x{}", queries, keys); }
};

int shared_bytes(const AttentionProblem& problem, const Tiles& tiles) {
  const auto pitch = [&](const Size& size) { return padded(size) * size_of(problem.inputs[0].dtype) + 16; };
  return (tiles.queries + 2 * tiles.keys) * pitch(problem.head_size()) +
         2 * tiles.keys * pitch(problem.value_size());
}

Rendered render(const AttentionProblem& problem, const Machine& machine, const Tiles& tiles) {
  Writer writer;
  render_element(writer, machine, problem.inputs[0].dtype);
  writer.configure(formatted("static constexpr int tile_keys = {}, head_size = {}, value_size = {};",
                             tiles.keys, padded(problem.head_size()), padded(problem.value_size())));
  writer.flag("has_bias", problem.has_bias());
  render_attention(writer, problem);
  const Names coordinates{"batch", "head", "row", "column"};
  for (int i = 0; i < 3; ++i) writer.address_functions({"qkv"[i]}, problem.inputs[i], coordinates);
  const int lanes = is_vector(problem.result.layout, 3, 2) ? 2 : 1;
  writer.member(formatted("static constexpr int lanes = {};", lanes));
  writer.write_function(problem.result, coordinates, lanes);
  const Size blocks = problem.batches() * problem.heads() * ceil_div(problem.queries(), tiles.queries);
  return writer.finish({"attention_" + tiles.name(), "attention/sm80.cuh", "attention", blocks,
                        tiles.queries * 2, shared_bytes(problem, tiles)});
}

// In clocks of the busiest multiprocessor. Each warp reads every key and value from shared memory.
double estimate_seconds(const AttentionProblem& problem, const SymbolValues& at, const Tiles& tiles) {
  const int64_t blocks = (problem.batches() * problem.heads()).evaluate(at) *
                         blocks_of(problem.queries().evaluate(at), tiles.queries);
  const double row_bytes =
      (padded(problem.head_size()) + padded(problem.value_size())) * size_of(problem.inputs[0].dtype);
  const double step = 200 + tiles.keys * row_bytes * (tiles.queries / 16.0 / 128 + 1.0 / 64);
  return (4000 + step * static_cast<double>(blocks_of(blocks, kMultiprocessors) *
                                            blocks_of(problem.keys().evaluate(at), tiles.keys))) /
         kClockHertz;
}

}  // namespace

std::vector<Candidate> sm80_attention_candidates(const std::shared_ptr<const AttentionProblem>& problem,
                                                 const SymbolValues& at, const Machine& machine) {
  std::vector<Candidate> candidates;
  for (const Tiles tiles : {Tiles{128, 64}, {128, 32}, {64, 64}, {64, 32}, {32, 16}}) {
    if (shared_bytes(*problem, tiles) > kPortableSharedBytes) continue;
    candidates.push_back({tiles.name(), estimate_seconds(*problem, at, tiles),
                          [=] { return render(*problem, machine, tiles); }});
  }
  return candidates;
}

}  // namespace ingot::codegen
