// Views and copies.

#include "import/aten/table.h"

namespace ingot::importer {
namespace {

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
  if (op["n"].integer() == 0) return op.x();  // without what it would prepend and append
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
      {"t numpy_T matrix_H",
       [](Op op) {
         return ir::permute(op.x(), transformed(all_axes(op.x()), [](int i) { return -1 - i; }));
       }},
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
      {"unbind.int", unbind},

      {"cat concat concatenate", [](Op op) { return concatenate(op[0].tensors(), dim(op)); }},
      {"stack", [](Op op) { return stack(op[0].tensors(), dim(op)); }},
      {"roll", roll},
      {"repeat", [](Op op) { return repeat(op.x(), op[1].sizes()); }},
      {"tile", tile},
      {"repeat_interleave.self_int",
       [](Op op) {
         if (op["dim"].is_none()) return repeat_each(flatten(op.x(), 0, -1), 0, op[1].size());
         return repeat_each(op.x(), dim(op), op[1].size());
       }},
      {"pad constant_pad_nd", pad_with_mode},
      {"reflection_pad1d reflection_pad2d reflection_pad3d",
       [](Op op) { return padded(op.x(), op[1].sizes(), Border::Reflect); }},
      {"replication_pad1d replication_pad2d replication_pad3d",
       [](Op op) { return padded(op.x(), op[1].sizes(), Border::Replicate); }},
      {"slice_scatter",
       [](Op op) {
         return replace_slice(op.x(), op["src"].tensor(), dim(op), op["start"].optional_size(),
                              op["end"].optional_size(), op["step"].integer());
       }},
      {"select_scatter", select_scatter},
      {"diff", diff},

      {"tril", [](Op op) { return triangle(op.x(), op["diagonal"].size(), false); }},
      {"triu", [](Op op) { return triangle(op.x(), op["diagonal"].size(), true); }},
  };
}

}  // namespace ingot::importer
