#include <functional>

#include "passes/passes.h"

namespace ingot::passes {

void optimize(ir::Graph& graph, const std::optional<Precision>& precision) {
  if (precision) check_kept_layers(graph, *precision);
  const std::vector<std::function<void(ir::Graph&)>> pipeline{
      simplify,
      sink_views,
      merge_duplicates,
      [&](ir::Graph& g) { fold_batch_norm(g, precision); },
      merge_parallel_matmuls,
      // After the folds, so that they happen at the checkpoint's precision.
      [&](ir::Graph& g) { precision ? convert_precision(g, *precision) : void(); },
      widen_narrow_convolutions,
      simplify,
      sink_views,
      merge_duplicates,
      fuse_pointwise,
      fuse_attention_masks,
      merge_duplicates,
      fuse_epilogues,
  };
  for (const auto& pass : pipeline) {
    pass(graph);
    ir::verify(graph);
  }
}

}  // namespace ingot::passes
