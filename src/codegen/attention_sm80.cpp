// Renders kernels/attention/sm80.cuh.
#include "codegen/attention.h"

namespace ingot::codegen {
namespace {

struct AmpereTiles {
  int queries, keys;

  std::string name() const { return formatted("{}x{}", queries, keys); }
};

int shared_bytes(const AttentionProblem& problem, const AmpereTiles& tiles) {
  const auto pitch = [&](int columns) { return columns * size_of(problem.inputs[0].dtype) + 16; };
  return (tiles.queries + 2 * tiles.keys) * pitch(padded(problem.head_size())) +
         2 * tiles.keys * pitch(problem.part_width()) + problem.list_bytes(tiles.keys);
}

Rendered render(const AttentionProblem& problem, const Machine& machine, const AmpereTiles& tiles) {
  Writer writer;
  render_element(writer, machine, problem.inputs[0].dtype);
  render_query_block(writer, problem, tiles.keys, true);
  const Names coordinates{"batch", "head", "row", "column"};
  for (int i = 0; i < 3; ++i) writer.address_functions({"qkv"[i]}, problem.inputs[i], coordinates);
  return writer.finish({"attention_" + tiles.name(), "attention/sm80.cuh", "attention",
                        problem.blocks(tiles.queries), tiles.queries * 2, shared_bytes(problem, tiles)});
}

// In clocks of the busiest multiprocessor. Each warp reads every key and value from shared memory.
double estimate_seconds(const AttentionProblem& problem, const SymbolValues& at, const AmpereTiles& tiles) {
  const AttentionWork work = work_at(problem, at);
  const int64_t blocks = work.heads * blocks_of(work.queries, tiles.queries);
  const double row_bytes =
      (padded(problem.head_size()) + problem.part_width()) * size_of(problem.inputs[0].dtype);
  const double step = 200 + tiles.keys * row_bytes * (tiles.queries / 16.0 / 128 + 1.0 / 64);
  return (4000 + step * static_cast<double>(blocks_of(blocks, kMultiprocessors) *
                                            blocks_of(work.keys, tiles.keys))) /
         kClockHertz;
}

}  // namespace

std::vector<Candidate> sm80_attention_candidates(const std::shared_ptr<const AttentionProblem>& problem,
                                                 const SymbolValues& at, const Machine& machine) {
  std::vector<Candidate> candidates;
  for (const AmpereTiles tiles : {AmpereTiles{128, 64}, {128, 32}, {64, 64}, {64, 32}, {32, 64}, {32, 16}}) {
    // Only a split is so short of queries that 32 of them should take long tiles.
    if (problem->parts ? tiles.queries != 32 : tiles.keys > tiles.queries) continue;
    if (shared_bytes(*problem, tiles) > kPortableSharedBytes) continue;
    candidates.push_back({tiles.name(), estimate_seconds(*problem, at, tiles),
                          [=] { return render(*problem, machine, tiles); }});
  }
  return candidates;
}

}  // namespace ingot::codegen
