// A mean over each image's pixels, two linear layers, and the pointwise work that applies their result to
// each channel take two launches instead of four or five. Each of those must be all that reads the one before
// it. With many images the layers are better as matmuls, so a dynamic model keeps both forms.
#include <algorithm>

#include "codegen/families/map/map.h"
#include "codegen/families/matmul/product.h"
#include "codegen/families/reduce/reduce.h"
#include "codegen/families/reduce/squeeze_excite.h"
#include "codegen/fuse/fuse.h"

namespace ingot::codegen {
namespace {

// The step that reads this one's result in one place, if nothing else does.
Step* only_reader(Program& program, const Uses& uses, const Step& step) {
  const int buffer = step.result.buffer;
  if (uses.is_output[buffer] || uses.readers[buffer].size() != 1 || uses.writers[buffer].size() != 1)
    return nullptr;
  Step& reader = program.steps[uses.readers[buffer][0]];
  const auto is_there = [&](const Access& access) { return access.view.buffer == buffer; };
  return reader.variants.size() == 1 &&
                 std::ranges::count_if(reader.variants[0].problem->footprint.accesses, is_there) == 1
             ? &reader
             : nullptr;
}

std::optional<SqueezeExcite::Layer> layer_on(const View& input, const Step* step) {
  const Matmul* matmul = step != nullptr ? step->as<Matmul>() : nullptr;
  if (matmul == nullptr) return std::nullopt;
  const Product& product = matmul->product;
  if (!product.is_plain_layer() || is_narrow(product.a.dtype) || product.a.flattened() != input.flattened() ||
      !has_tiled_kernels(product.epilogue.result.dtype))
    return std::nullopt;
  return SqueezeExcite::Layer{product.b.regrouped({{1}, {2}}), product.epilogue.regrouped({{1}, {2}})};
}

// As [images, any, channels], with the gates as its value. They must repeat along that middle axis alone.
std::optional<Epilogue> gated_work(const Step* step, const View& gates) {
  const Inlinable* map = step != nullptr ? step->as<Inlinable>() : nullptr;
  if (map == nullptr || map->elements.value || map->epilogue.live) return std::nullopt;
  const Shape shape = gates.layout.shape();
  const std::optional<Size> pixels = exact_div(product(map->epilogue.result.layout.shape()), product(shape));
  std::optional<Epilogue> work =
      pixels ? map->epilogue.reshaped({shape[0], *pixels, shape[1]}) : std::nullopt;
  if (!work) return std::nullopt;
  const View repeated =
      gates.with(broadcast(regroup(gates.layout, {{0}, {}, {1}}), work->result.layout.shape()));
  const auto operand = std::ranges::find(work->operands, repeated);
  if (operand == work->operands.end()) return std::nullopt;
  work->take_operand(static_cast<int>(operand - work->operands.begin()));
  return work;
}

}  // namespace

void fuse_squeeze_excite(Program& program) {
  const Uses uses(program);
  std::multimap<size_t, Step> added;
  for (Step& step : program.steps) {
    const auto* mean = step.variants.back().as<RowReduce>();
    if (mean == nullptr || step.prepares() || mean->kind != ir::Reduction::Mean ||
        !mean->epilogue.expr.empty() || mean->epilogue.live || !lies_across(mean->input) ||
        mean->input.layout.size(1).min() < 1)
      continue;
    Step* first = only_reader(program, uses, step);
    const auto hidden = layer_on(mean->epilogue.result, first);
    Step* second = hidden ? only_reader(program, uses, *first) : nullptr;
    const auto gates = hidden ? layer_on(hidden->epilogue.result, second) : std::nullopt;
    Step* last = gates ? only_reader(program, uses, *second) : nullptr;
    const std::optional<Epilogue> work = gates ? gated_work(last, gates->epilogue.result) : std::nullopt;
    if (!work || gates->weight.layout.size(1) != hidden->weight.layout.size(0) ||
        !has_tiled_kernels(mean->input.dtype))
      continue;
    const std::optional<Layout> image =
        reshape(mean->input.layout,
                {work->result.layout.size(0), hidden->weight.layout.size(1), mean->input.layout.size(1)});
    if (!image) continue;
    const SqueezeExcite fused{program.machine, mean->input.with(permute(*image, {0, 2, 1})), *hidden, *gates,
                              *work};
    const Condition pays = fused.pays();
    if (pays.never()) continue;

    const View parts = program.allocate(DType::F32, dense(fused.parts_shape()));
    const Condition when = last->variants[0].when & pays;
    Step squeeze{{{fused.squeeze(parts), when}},
                 parts,
                 step.layers,
                 formatted("mean + matmul, {}", fused.input.layout.shape())};
    ir::add_layers(squeeze.layers, first->layers);
    ir::add_layers(last->layers, second->layers);
    std::vector<Step*> replaced{&step, first, second, last};
    if (mean->totals) replaced.push_back(&program.steps[uses.writers[mean->totals->buffer][0]]);
    for (Step* each : replaced) {
      for (Variant& variant : each->variants) variant.when = variant.when & !pays;
    }
    last->variants.push_back({fused.excite(parts), when});
    added.emplace(first - program.steps.data(), std::move(squeeze));  // after its weights are prepared
  }
  program.insert(std::move(added));
}

}  // namespace ingot::codegen
