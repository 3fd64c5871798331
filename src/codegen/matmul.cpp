#include "codegen/matmul.h"

#include "codegen/epilogue.h"
#include "codegen/tma.h"

namespace ingot::codegen {

Variants lower_product(const Machine& machine, const Product& product) {
  // A panel of 64 channels would reach into the next group, whose infinities no zero weight can cancel.
  const bool mixes_groups =
      product.patches && product.batches() != 1 && !divisible(product.b.layout.size(2), 64);
  return machine.has_wgmma_for(product.a.dtype) && !mixes_groups ? lower_sm90_product(product)
                                                                 : lower_tiled_product(machine, product);
}

Variants split_by_rows(const Product& product) {
  Cuts cuts{.wanted = {64, 128, 256, 512, 768, 1024, 2048, 4096, 8192, 16384, 65536},
            .example = product.example};
  if (product.norm) cuts.needed.insert(product.norm->most_rows);
  if (product.finish.moments) cuts.needed.insert(product.finish.moments->most_rows);
  return split_range(product.rows(), cuts, product.sizes());
}

bool suits_tiles(const Finish& finish, const Size& k) {
  constexpr int64_t kLimit = int64_t{1} << 30;
  const Layout& result = finish.result.layout;
  // Rounding errors add up along k. The plain kernel sums in slabs, which keeps a very long fp32 sum
  // accurate.
  const int64_t longest = is_half(*finish.value) ? kLimit : 1 << 16;
  return has_tiled_kernels(*finish.value) && k.max() > 0 && k.max() <= longest &&
         result.size(2).max() < kLimit && (result.size(0) * result.size(1)).max() < kLimit;
}

Variants lower_plain_product(const std::string& name, const Finish& finish, const Size& k,
                             const std::function<void(Writer&)>& operands) {
  const Layout& result = finish.result.layout;
  const auto blocks = [&](int tile) {
    return result.size(0) * ceil_div(result.size(1), tile) * ceil_div(result.size(2), tile);
  };
  const int share = blocks(64).max() >= kMultiprocessors ? 4 : 2;
  Writer writer;
  writer.configure(formatted("using Number = {};", sum_type(*finish.value)));
  writer.constant("share", share);
  writer.size_function("m", result.size(1));
  writer.size_function("n", result.size(2));
  writer.size_function("k", k);
  operands(writer);
  render_finish(writer, finish, {"batch", "row", "column"}, 1);
  const int shared_bytes = 2 * 16 * (16 * share + 1) * sum_bytes(*finish.value);
  return only(writer.finish(
      {"plain_" + name, "matmul/plain.cuh", "plain_matmul", blocks(16 * share), 256, shared_bytes}));
}

bool is_wgmma_linear(const Machine& machine, const ir::Node& node) {
  if (!node.is<ir::op::MatMul>() || node.rank() != 2 || node.is_constant || !node.inputs[1]->is_constant)
    return false;
  const ir::Node& a = *node.inputs[0];
  return machine.has_wgmma_for(a.dtype) &&
         suits_tiles({.value = a.dtype, .result = {.layout = dense({1, node.shape[0], node.shape[1]})}},
                     a.shape[1]);
}

bool is_gate(const Machine& machine, const ir::Node& matmul, const ir::Node& operand) {
  return is_wgmma_linear(machine, matmul) && is_wgmma_linear(machine, operand) &&
         matmul.inputs[0] == operand.inputs[0] && operand.epilogue.expr.empty();
}

Variants lower_matmul(const Site& site) {
  const int rank = site.node->rank();
  const std::vector<std::vector<int>> groups{axis_range(0, rank - 2), {rank - 2}, {rank - 1}};
  const View a = site.inputs[0].regrouped(groups), b = site.inputs[1].regrouped(groups);
  const Finish finish = site.finish.regrouped(groups);
  const Size k = a.layout.size(2);
  const auto plain = [&] {
    return lower_plain_product("matmul", finish, k, [&](Writer& writer) {
      writer.load_function("a", a, {"batch", "row", "depth"}, 1);
      writer.load_function("b", b, {"batch", "row", "depth"}, 1);
    });
  };
  if (!suits_tiles(finish, k)) return plain();
  // A transposed weight is laid out anew when it is set, since every tile shape can read it that way.
  const View transposed = b.regrouped({{0}, {2}, {1}});
  const bool is_transposed = site.machine.has_wgmma_for(b.dtype) && !tma_can_describe(b) && !b.is_weight &&
                             tma_can_describe(transposed);
  Product product{tma_operand(a, site), is_transposed ? transposed : tma_operand(b, site), finish,
                  is_transposed};
  if (site.gate) product.gate = {site.gate->operand, tma_operand(site.gate->b.regrouped(groups), site)};
  product.example = site.example;
  if ((product.norm = site.norm)) {
    const View input = site.norm->input.regrouped(groups);
    product.norm->input = site.norm->operand ? input : tma_operand(input, site);
  }
  return unless_empty(k, finish.result, lower_product(site.machine, product), plain);
}

}  // namespace ingot::codegen
