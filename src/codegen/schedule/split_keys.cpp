// A few queries against many keys would leave most multiprocessors idle. At those sizes several blocks share
// the keys of a head, and a second step merges their parts.
#include <algorithm>

#include "codegen/families/attention/attention.h"
#include "codegen/schedule/schedule.h"

namespace ingot::codegen {

void split_keys(Program& program) {
  constexpr int64_t kMostSplits = 32, kLeastKeys = 256;
  const int64_t most_blocks = int64_t{2} * program.machine.multiprocessors();
  std::multimap<size_t, Step> added;
  for (size_t i = 0; i < program.steps.size(); ++i) {
    Step& step = program.steps[i];
    const auto* whole = step.variants[0].as<FastAttention>();
    if (whole == nullptr || step.prepares() || whole->attention.factors) continue;
    Attention attention = whole->attention;
    const int64_t most_queries = attention.runs_on_wgmma() ? 64 : 32;
    const Size heads = attention.batches() * attention.heads(), keys = attention.keys();
    const Condition pays = at_most(attention.queries(), most_queries) & at_most(3 * heads, most_blocks) &
                           at_least(keys, 4 * kLeastKeys);
    // A band from the top left leaves few queries few keys.
    const bool sees_few = attention.op.band.after != ir::Band::kAll && !attention.op.band.from_end;
    if (pays.never() || attention.queries() == keys || sees_few || attention.op.is_packed()) continue;

    attention.splits =
        max(min(min(floor_div(most_blocks, max(heads, 1)), floor_div(keys, kLeastKeys)), kMostSplits), 1);
    attention.parts = program.allocate(DType::F32, dense({std::min(most_blocks, heads.max() * kMostSplits), 1,
                                                          std::min(most_queries, attention.queries().max()),
                                                          round_up(attention.value_size().max(), 8) + 8}));
    const Variant split{fast_attention(attention)[0].problem, pays & has_elements(step.result)};
    if (split.problem->split({}).empty()) continue;  // no tiles fit
    added.emplace(i, Step{{split}, *attention.parts, step.layers, step.summary});
    step.variants[0].when = step.variants[0].when & !pays;
    step.variants.push_back({merge_splits(attention)[0].problem, split.when});
  }
  program.insert(std::move(added));
}

}  // namespace ingot::codegen
