// With grouped queries, several query heads read one head of keys and values. Where each has few queries,
// they become the rows of one head, so that a block loads the keys once for all of them.
#include <algorithm>

#include "codegen/families/attention/attention.h"
#include "codegen/fuse/fuse.h"
#include "codegen/render/tma.h"

namespace ingot::codegen {
namespace {

// [batch, heads, rows, columns] as [batch, heads / group, group * rows, columns].
std::optional<View> with_heads_as_rows(const View& view, int64_t group) {
  const Shape shape = view.layout.shape();
  const auto split = reshape(view.layout, {shape[0], floor_div(shape[1], group), group, shape[2], shape[3]});
  return split ? std::optional(view.with(regroup(*split, {{0}, {1}, {2, 3}, {4}}))) : std::nullopt;
}

std::optional<Attention> shared(Attention attention) {
  constexpr int64_t kFewQueries = 32;  // half of the smallest tile
  const ir::op::Attention& op = attention.op;
  // The last query of a causal band from the end sees every key.
  const bool sees_all = op.band.is_open() || (op.band.from_end && !op.band.placed &&
                                              op.band.before == ir::Band::kAll && attention.queries() == 1);
  const int64_t group = repeats_of(attention.inputs[1]);
  if (group == 1 || repeats_of(attention.inputs[2]) != group || attention.queries().max() > kFewQueries ||
      !sees_all || op.is_packed() || op.block_size > 0)
    return std::nullopt;
  attention.op.band = {};
  for (const int i : {1, 2}) attention.inputs[i].layout.axes[1].pop_back();
  std::vector<View*> by_query{&attention.result, attention.inputs.data()};
  for (size_t i = op.first_score_input(); i < attention.inputs.size(); ++i)
    by_query.push_back(&attention.inputs[i]);
  for (View* view : by_query) {
    const std::optional<View> merged = with_heads_as_rows(*view, group);
    if (!merged) return std::nullopt;
    *view = *merged;
  }
  return tma_can_describe(attention.inputs[0]) && attention_can_write(attention.result)
             ? std::optional(attention)
             : std::nullopt;
}

}  // namespace

void share_key_heads(Program& program) {
  for (Step& step : program.steps) {
    const auto* kernel = step.variants[0].as<FastAttention>();
    if (const auto attention = kernel != nullptr ? shared(kernel->attention) : std::nullopt)
      step.variants[0].problem = fast_attention(*attention)[0].problem;
  }
}

}  // namespace ingot::codegen
