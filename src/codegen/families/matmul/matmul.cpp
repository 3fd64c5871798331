#include "codegen/families/matmul/sm90.h"
#include "codegen/render/epilogue.h"
#include "codegen/render/tma.h"
#include "codegen/steps/ranges.h"

namespace ingot::codegen {

Footprint Product::footprint() const {
  Footprint touched;
  // A stride may skip pixels.
  touched.read(a, patches ? std::optional(m() * taps() * a.layout.shape().back()) : std::nullopt).read(b);
  if (gate) touched.read(gate->b);
  if (packed) touched.read(packed->elements).read(packed->scales);
  if (gate && gate->packed) touched.read(gate->packed->elements).read(gate->packed->scales);
  if (norm) touched.read(norm->parts);
  if (moments) touched.write(moments->view);
  if (prologue) {
    touched.read(prologue->input).read(prologue->columns).evaluate(prologue->expr);
    touched.integers += prologue->overflow_fault != 0 ? 2 : 0;
  }
  return touched.count(live()).finish(epilogue).multiply(
      machine.tiled_rate(a.dtype), [&] { return (gate ? 4 : 2) * rows() * n() * taps() * depth(); });
}

Variants Product::split_by_rows(const Cuts& cuts) const {
  return split_range(rows(), cuts.wanting({64, 128, 256, 512, 768, 1024, 2048, 4096, 8192, 16384, 65536}),
                     sizes());
}

Variants lower_product(const Product& product) {
  // A panel would reach into the next group, whose infinities no zero weight can cancel.
  const bool mixes_groups =
      product.patches && product.batches() != 1 && !divisible(product.depth(), panel_width(product.a.dtype));
  return product.machine.target->has_wgmma && product.arithmetic() != Arithmetic::Ieee && !mixes_groups
             ? only<Sm90Matmul>(product)
             : lower_tiled_product(product);
}

bool suits_tiles(const NodeContext& context, const Epilogue& epilogue, const Size& k) {
  constexpr int64_t kLimit = int64_t{1} << 30;
  const Layout& result = epilogue.result.layout;
  // Rounding errors add up along k. The plain kernel sums in slabs, which keeps a very long fp32 sum
  // accurate.
  const int64_t longest = is_half(*epilogue.value) ? kLimit : 1 << 16;
  return context.machine.multiplies(context.inputs[0].dtype) && k.max() > 0 && k.max() <= longest &&
         result.size(2).max() < kLimit && (result.size(0) * result.size(1)).max() < kLimit;
}

Variants lower_plain_product(const Machine& machine, const std::string& name, Footprint inputs,
                             const Epilogue& epilogue, const Size& k, std::function<void(Writer&)> operands) {
  const Shape shape = epilogue.result.layout.shape();
  const auto blocks = [&](int tile) {
    return shape[0] * ceil_div(shape[1], tile) * ceil_div(shape[2], tile);
  };
  const int share = blocks(64).max() >= machine.multiprocessors() ? 4 : 2;
  const int shared_bytes = 2 * 16 * (16 * share + 1) * sum_bytes(*epilogue.value);
  return untuned({"matmul/plain.cuh", "plain_matmul"}, "plain_" + name, inputs.finish(epilogue),
                 {blocks(16 * share), 256, shared_bytes},
                 [=, operands = std::move(operands)](Writer& writer) {
                   writer.alias("Number", sum_type(*epilogue.value));
                   writer.constant("share", share);
                   writer.size_function("m", shape[1]);
                   writer.size_function("n", shape[2]);
                   writer.size_function("k", k);
                   operands(writer);
                   render_epilogue(writer, epilogue, {"batch", "row", "column"}, 1);
                 });
}

Variants lower_op(const ir::op::MatMul& /*op*/, const NodeContext& context) {
  const int rank = context.node->rank();
  const std::vector<std::vector<int>> groups{axis_range(0, rank - 2), {rank - 2}, {rank - 1}};
  const View a = context.inputs[0].regrouped(groups), b = context.inputs[1].regrouped(groups);
  const Epilogue epilogue = context.epilogue.regrouped(groups);
  const Size k = a.layout.size(2);
  const auto plain = [&] {
    const auto operations = [&] { return is_float(a.dtype) ? 2 * product(context.node->shape) * k : 0; };
    return lower_plain_product(context.machine, "matmul",
                               Footprint().read(a).read(b).multiply(plain_rate(a.dtype), operations),
                               epilogue, k, [=](Writer& writer) {
                                 writer.load_function("a", a, {"batch", "row", "depth"}, 1);
                                 writer.load_function("b", b, {"batch", "row", "depth"}, 1);
                               });
  };
  if (!suits_tiles(context, epilogue, k)) return plain();
  // A transposed weight is laid out anew when it is set, since every tile shape can read it that way.
  const View transposed = b.regrouped({{0}, {2}, {1}});
  const bool is_transposed = context.machine.has_wgmma_for(b.dtype) && !tma_can_describe(b) && !b.is_weight &&
                             tma_can_describe(transposed);
  const auto needs_copy = [](const View& view) { return !view.is_weight && !tma_can_describe(view); };
  if (needs_copy(a) || (needs_copy(b) && !is_transposed)) {
    if (Variants small = lower_small_matrices({context.machine, a, b, epilogue}); !small.empty())
      return small;
  }
  const Product product{context.machine, tma_operand(a, context),
                        is_transposed ? transposed : tma_operand(b, context), epilogue, is_transposed};
  return unless_empty(k, epilogue.result, lower_product(product), plain);
}

}  // namespace ingot::codegen
