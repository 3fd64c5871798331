// Views, copies and indexing.
#include <algorithm>
#include <cmath>

#include "import/aten_table.h"

namespace ingot::importer {
namespace {

int dim(Op op) { return op["dim"].axis(); }

Value reversed_axes(const Value& x) {
  Axes order = all_axes(x);
  std::reverse(order.begin(), order.end());
  return ir::permute(x, order);
}

std::vector<Value> unbind(Op op) {
  const Size& size = size_of(op.x(), dim(op));
  if (!size.is_constant())
    refuse("unbinding {} gives a varying number of tensors; make that size static", size);
  std::vector<Value> parts;
  for (int64_t i = 0; i < size.constant(); ++i) parts.push_back(select(op.x(), dim(op), i));
  return parts;
}

Value roll(Op op) {
  const Shape shifts = op["shifts"].sizes();
  const Axes axes = op["dims"].axes();
  if (axes.empty())
    return ir::reshape(importer::roll(flatten(op.x(), 0, -1), 0, shifts.at(0)), op.x()->shape);
  Value x = op.x();
  for (size_t i = 0; i < axes.size(); ++i) x = importer::roll(x, axes[i], shifts.at(i));
  return x;
}

Value tile(Op op) {
  Shape counts = op[1].sizes();
  while (counts.size() < op.x()->shape.size()) counts.insert(counts.begin(), 1);
  return repeat(op.x(), counts);
}

Value pad_with_mode(Op op) {
  const std::string mode = op["mode"].is_none() ? "constant" : op["mode"].text();
  const Shape amounts = op["pad"].sizes();
  if (mode == "constant") return padded(op.x(), amounts, op["value"].optional_number().value_or(0));
  if (mode == "reflect") return padded(op.x(), amounts, Border::Reflect);
  return padded(op.x(), amounts, mode == "replicate" ? Border::Replicate : Border::Circular);
}

Value select_scatter(Op op) {
  const Size index = op["index"].size(), start = index.max() < 0 ? index + size_of(op.x(), dim(op)) : index;
  return replace_slice(op.x(), unsqueeze(op["src"].tensor(), dim(op)), dim(op), start, start + 1, 1);
}

Value diff(Op op) {
  std::vector<Value> parts{op["prepend"].tensor_or_null(), op.x(), op["append"].tensor_or_null()};
  std::erase(parts, nullptr);
  Value x = concatenate(parts, dim(op));
  for (int64_t i = 0; i < op["n"].integer(); ++i) {
    const Value later = slice_between(x, dim(op), 1, {}),
                earlier = ir::slice(x, dim(op), 0, size_of(later, dim(op)));
    x = build(call(x->dtype == DType::Bool ? Fn::Xor : Fn::Sub, {later, earlier}));
  }
  return x;
}

// floor(size * factor)
Size scaled(const Size& size, double factor) {
  if (size.is_constant()) return static_cast<int64_t>(static_cast<double>(size.constant()) * factor);
  constexpr int64_t kDenominator = 1024;
  const double numerator = factor * kDenominator;
  if (numerator != std::floor(numerator))
    refuse("cannot scale the dynamic size {} by {}; give a size", size, factor);
  return floor_div(size * static_cast<int64_t>(numerator), kDenominator);
}

// The overloads named "vec" have either sizes or factors; the others have sizes, then an optional factor for
// each.
Value upsample_nearest(Op op) {
  const Shape sizes = op["output_size"].sizes();
  const Argument::List factors = op["scale_factors"].list();
  Value x = move_axis(op.x(), 1, -1);
  for (int side = 0; side < op.x()->rank() - 2; ++side) {
    const Argument& factor = factors.empty() ? op[2 + side] : factors.at(side);
    const Size size = sizes.empty() ? scaled(x->shape[1 + side], factor.number()) : sizes.at(side);
    x = resize_nearest(x, 1 + side, size, factor.optional_number(),
                       op.name.find("exact") != std::string::npos, op.x()->rank() == 4);
  }
  return move_axis(x, -1, 1);
}

}  // namespace

Table shape_rows() {
  return {
      {"view reshape _unsafe_view", [](Op op) { return reshape_to(op.x(), op[1].sizes()); }},
      {"view_as reshape_as", [](Op op) { return reshape_to(op.x(), op[1].tensor()->shape); }},
      {"flatten.using_ints", [](Op op) { return flatten(op.x(), op[1].axis(), op[2].axis()); }},
      {"unflatten.int", [](Op op) { return unflatten(op.x(), dim(op), op["sizes"].sizes()); }},
      {"unsqueeze", [](Op op) { return unsqueeze(op.x(), dim(op)); }},
      {"squeeze", [](Op op) { return squeeze(op.x(), all_axes(op.x())); }},
      {"squeeze.dim squeeze.dims", [](Op op) { return squeeze(op.x(), op["dim"].axes()); }},
      {"permute", [](Op op) { return ir::permute(op.x(), op["dims"].axes()); }},
      {"transpose.int swapaxes", [](Op op) { return transpose(op.x(), op[1].axis(), op[2].axis()); }},
      {"t numpy_T matrix_H", [](Op op) { return reversed_axes(op.x()); }},
      {"mT", [](Op op) { return transpose(op.x(), -1, -2); }},
      {"movedim.int", [](Op op) { return move_axis(op.x(), op[1].axis(), op[2].axis()); }},
      {"expand broadcast_to", [](Op op) { return expand(op.x(), op[1].sizes()); }},
      {"expand_as", [](Op op) { return broadcast_to(op.x(), op[1].tensor()->shape); }},
      {"slice.Tensor",
       [](Op op) {
         return slice_between(op.x(), dim(op), op["start"].optional_size(), op["end"].optional_size(),
                              op["step"].integer());
       }},
      {"narrow", [](Op op) { return narrow(op.x(), dim(op), op["start"].size(), op["length"].size()); }},
      {"select.int", [](Op op) { return select(op.x(), dim(op), op["index"].size()); }},
      {"flip", [](Op op) { return flip(op.x(), op["dims"].axes()); }},
      {"split.Tensor", [](Op op) { return split_every(op.x(), dim(op), op[1].size()); }},
      {"split.sizes split_with_sizes", [](Op op) { return split(op.x(), dim(op), op[1].sizes()); }},
      {"chunk", [](Op op) { return chunk(op.x(), dim(op), op["chunks"].integer()); }},
      {"unbind.int", [](Op op) { return unbind(op); }},

      {"cat concat concatenate", [](Op op) { return concatenate(op[0].tensors(), dim(op)); }},
      {"stack", [](Op op) { return stack(op[0].tensors(), dim(op)); }},
      {"roll", [](Op op) { return roll(op); }},
      {"repeat", [](Op op) { return repeat(op.x(), op[1].sizes()); }},
      {"tile", [](Op op) { return tile(op); }},
      {"repeat_interleave.self_int",
       [](Op op) {
         if (op["dim"].is_none()) return repeat_each(flatten(op.x(), 0, -1), 0, op[1].size());
         return repeat_each(op.x(), dim(op), op[1].size());
       }},
      {"pad constant_pad_nd", [](Op op) { return pad_with_mode(op); }},
      {"slice_scatter",
       [](Op op) {
         return replace_slice(op.x(), op["src"].tensor(), dim(op), op["start"].optional_size(),
                              op["end"].optional_size(), op["step"].integer());
       }},
      {"select_scatter", [](Op op) { return select_scatter(op); }},
      {"diff", [](Op op) { return diff(op); }},

      {"tril", [](Op op) { return triangle(op.x(), op["diagonal"].size(), false); }},
      {"triu", [](Op op) { return triangle(op.x(), op["diagonal"].size(), true); }},
      {"embedding", [](Op op) { return ir::gather(op.x(), {op["indices"].tensor()}, false); }},
      {"index.Tensor _unsafe_index.Tensor", [](Op op) { return index(op.x(), op["indices"].tensors()); }},
      {"index_select", [](Op op) { return index_select(op.x(), dim(op), op["index"].tensor()); }},
      {"one_hot", [](Op op) { return one_hot(op.x(), op["num_classes"].size()); }},
      {"gather", [](Op op) { return gather_elements(op.x(), dim(op), op["index"].tensor()); }},
      {"upsample_nearest1d upsample_nearest1d.vec upsample_nearest2d upsample_nearest2d.vec "
       "_upsample_nearest_exact1d _upsample_nearest_exact1d.vec _upsample_nearest_exact2d "
       "_upsample_nearest_exact2d.vec",
       [](Op op) { return upsample_nearest(op); }},
  };
}

}  // namespace ingot::importer
