// Picks the family of attention kernels for each range of sizes.
#include "codegen/attention.h"

#include <algorithm>

#include "codegen/tma.h"

namespace ingot::codegen {
namespace {

using Shared = std::shared_ptr<const AttentionProblem>;

// The share of a layout's blocks that are taken to be visible, since it may not be known before a run.
constexpr int64_t kBlocksPerVisible = 8;

bool suits_tiles(const AttentionProblem& problem) {
  const DType dtype = problem.inputs[0].dtype;
  return has_tiled_kernels(dtype) && problem.head_size().min() > 0 && problem.value_size().min() > 0 &&
         problem.head_size().max() * size_of(dtype) <= 1024 && problem.keys().max() > 0;
}

// The Hopper kernel stores by TMA too. Where that cannot work, Ampere's serves.
bool runs_on_wgmma(const AttentionProblem& problem, const Machine& machine) {
  const DType dtype = problem.inputs[0].dtype;
  return machine.has_wgmma_for(dtype) && problem.result.dtype == dtype && tma_can_describe(problem.result) &&
         divisible(problem.value_size(), row_alignment(dtype));
}

// Sequences of equal length, and a scattered layout.
std::vector<Content> contents_at(const AttentionProblem& problem, const SymbolValues& at) {
  std::vector<Content> contents;
  const int64_t sequences = std::max<int64_t>(problem.sequences().evaluate(at), 1);
  for (int side = 0; side < 2 && problem.op.is_packed(); ++side) {
    const int64_t rows = std::min(problem.inputs[side].layout.size(2).evaluate(at),
                                  sequences * problem.op.longest[side].evaluate(at));
    contents.push_back({problem.inputs[3 + side], [=](int64_t i) { return i * rows / sequences; }});
  }
  if (problem.op.block_size > 0) {
    contents.push_back({problem.inputs[problem.op.layout_input()], [](int64_t i) {
                          constexpr uint64_t kGoldenRatio = 0x9e3779b97f4a7c15;
                          return int64_t{static_cast<uint64_t>(i) * kGoldenRatio <
                                         UINT64_MAX / kBlocksPerVisible};
                        }});
  }
  return contents;
}

void add_candidates(Variant& variant, const Shared& problem, const Machine& machine, int64_t most_keys) {
  const SymbolValues& at = variant.sample;
  const ir::op::Attention& op = problem->op;
  const DType dtype = problem->inputs[0].dtype;
  const bool on_wgmma = runs_on_wgmma(*problem, machine);
  const AttentionWork work = work_at(*problem, at);
  variant.problem = formatted("attention {} {} {}x{}x{} size={},{} band={},{} blocks={} score={}{}",
                              on_wgmma ? "wgmma" : to_string(machine.arithmetic_for(dtype)), dtype,
                              work.heads, work.queries, work.keys, problem->head_size().max(),
                              problem->value_size().max(), op.band.before, op.band.after, op.block_size,
                              op.score.steps.size(), op.is_packed() ? " packed" : "");
  if (on_wgmma && !problem->parts) variant.attention = problem;
  variant.contents = contents_at(*problem, at);
  variant.candidates = on_wgmma ? sm90_attention_candidates(problem, at, most_keys)
                                : tiled_attention_candidates(problem, at, machine);
  sort_candidates(variant);
  if (variant.candidates.empty() && !problem->parts)
    variant.candidates = {{.render = [problem] { return render_plain_attention(*problem); }}};
}

// A few queries against many keys would leave most multiprocessors idle. For those sizes this emits a kernel
// whose blocks share the keys, and puts the merge of their parts in the place of the usual variants.
void split_keys(AttentionProblem problem, const Site& site, Variants& variants) {
  constexpr int64_t kMostBlocks = int64_t{2} * kMultiprocessors, kMostSplits = 32, kLeastKeys = 256;
  const int64_t most_queries = runs_on_wgmma(problem, site.machine) ? 64 : 32;
  const Size heads = problem.batches() * problem.heads(), keys = problem.keys();
  const Condition pays = at_most(problem.queries(), most_queries) & at_most(3 * heads, kMostBlocks) &
                         at_least(keys, 4 * kLeastKeys);
  // A band from the top left leaves few queries few keys.
  const bool sees_few = problem.op.band.after != ir::Band::kAll && !problem.op.band.from_end;
  if (pays.never() || problem.queries() == keys || sees_few || problem.op.is_packed() ||
      problem.result.is_weight)
    return;

  problem.splits =
      max(min(min(floor_div(kMostBlocks, max(heads, 1)), floor_div(keys, kLeastKeys)), kMostSplits), 1);
  problem.parts = site.allocate(DType::F32, dense({std::min(kMostBlocks, heads.max() * kMostSplits), 1,
                                                   std::min(most_queries, problem.queries().max()),
                                                   round_up(problem.value_size().max(), 8) + 8}));
  Variant split{.when = pays, .sample = variants.back().sample};
  add_candidates(split, std::make_shared<AttentionProblem>(problem), site.machine, keys.max());
  if (split.candidates.empty()) return;
  split.candidates.resize(1);
  site.emit({split}, *problem.parts);
  for (Variant& variant : variants) variant.when = variant.when & !pays;
  variants.push_back(render_merge(problem).at(0));
  variants.back().when = pays;
}

}  // namespace

AttentionWork work_at(const AttentionProblem& problem, const SymbolValues& at) {
  const ir::op::Attention& op = problem.op;
  const int64_t sequences = problem.sequences().evaluate(at);
  const int64_t share = op.is_packed() ? std::max<int64_t>(sequences, 1) : 1;
  int64_t keys = problem.keys().evaluate(at) / share;
  if (op.band.before != ir::Band::kAll && op.band.after != ir::Band::kAll)
    keys = std::min(keys, std::min(op.band.before, keys) + std::min(op.band.after, keys) + 128);
  return {sequences * problem.heads().evaluate(at) * problem.value_parts(),
          problem.queries().evaluate(at) / share, blocks_of(keys, op.block_size > 0 ? kBlocksPerVisible : 1)};
}

bool attention_can_write(const View& result) {
  return !is_half(result.dtype) || tma_can_describe(result) ||
         !divisible(result.layout.size(3), row_alignment(result.dtype));
}

Variants lower_attention(const Site& site) {
  const auto problem = std::make_shared<AttentionProblem>(AttentionProblem{
      *site.node->as<ir::op::Attention>(), site.inputs, site.finish.result, site.finish.live});
  if (const int64_t longest = std::max(problem->keys().max(), problem->queries().max());
      longest >= kLongestSequence) {
    fail(ErrorKind::Compile, "attention may have {} tokens, and the limit is {}; narrow the dynamic ranges",
         longest, kLongestSequence - 1);
  }
  if (site.machine.cdna) {  // a step is 64 bytes, and shared memory holds values of 512
    problem->head_step = 64 / size_of(site.inputs[0].dtype);
    problem->most_columns = 8 * problem->head_step;
  }
  const auto plain = [&] { return only(render_plain_attention(*problem)); };
  if (!suits_tiles(*problem)) return plain();
  for (int i = 0; i < 3; ++i) problem->inputs[i] = tma_operand(site.inputs[i], site);
  // Neighbouring lanes read neighbouring keys of a bias. One from a table has its heads innermost.
  for (size_t i = problem->op.first_score_input(); i < site.inputs.size(); ++i) {
    const Layout& layout = site.inputs[i].layout;
    if (site.inputs[i].buffer != View::kNoBuffer && varies_along(layout, 2) && varies_along(layout, 3) &&
        layout.axes[3].back().stride.min() > 1)
      problem->inputs[i] = tma_operand(site.inputs[i], site);
  }

  const Size keys = problem->longest_keys();
  const Shape sizes{product(site.node->shape), problem->keys(), problem->head_size(), problem->sequences(),
                    product(problem->op.longest)};
  Variants variants;
  for (const Variant& range : split_range(keys, {.wanted = {64, 128}, .example = site.example}, sizes)) {
    // Small blocks serve best while each can have a multiprocessor to itself.
    SymbolValues lengths;
    for (const Symbol& symbol : keys.symbols()) lengths[symbol.name] = range.sample.at(symbol.name);
    for (Variant variant : split_range(
             problem->runs(64), {.wanted = {kMultiprocessors}, .example = site.example}, sizes, lengths)) {
      variant.when = range.when & variant.when;
      add_candidates(variant, problem, site.machine, range.most);
      variants.push_back(std::move(variant));
    }
  }
  split_keys(*problem, site, variants);
  return unless_empty(problem->keys(), problem->result, variants, plain);
}

}  // namespace ingot::codegen
