#include "codegen/render/tma.h"

namespace ingot::codegen {
namespace {

bool is_tma_mode(const Mode& mode, int alignment) {
  return mode.stride != 0 && mode.stride.min() >= 0 && divisible(mode.stride, alignment);
}

}  // namespace

bool tma_can_describe(const View& view) {
  const Layout& layout = view.layout;
  const Axis &rows = layout.axes[layout.rank() - 2], &columns = layout.axes.back();
  const int alignment = row_alignment(view.dtype);
  if (!divisible(layout.offset, alignment) || rows.size() > 1 || columns.size() > 1 ||
      (!rows.empty() && !is_tma_mode(rows[0], alignment)) || (!columns.empty() && columns[0].stride != 1)) {
    return false;
  }
  int outer_modes = 0;
  for (int axis = 0; axis < layout.rank() - 2; ++axis) {
    for (const Mode& mode : layout.axes[axis]) {
      if (mode.stride != 0 && (!is_tma_mode(mode, alignment) || ++outer_modes > 2)) return false;
    }
  }
  return true;
}

Size stride_bytes(DType dtype, const Axis& axis) {
  return axis.empty() ? 16 : bytes_for(dtype, axis[0].stride);
}

void render_tensor_map(Writer& writer, const std::string& name, const View& view, int box_columns,
                       int box_rows, bool is_written) {
  const Layout& layout = view.layout;
  const int rank = layout.rank();
  plan::TensorMap map{.base = base_of(view),
                      .dtype = view.dtype,
                      .sizes = {layout.size(rank - 1), layout.size(rank - 2)},
                      .strides = {stride_bytes(view.dtype, layout.axes[rank - 2])},
                      .box = {box_columns, box_rows, 1, 1},
                      .swizzle = static_cast<int>(bytes_for(view.dtype, int64_t{box_columns}))};
  Names selectors, coordinates;
  for (int axis = rank - 3; axis >= 0; --axis) {
    const Axis& modes = layout.axes[axis];
    selectors.insert(selectors.begin(), formatted("i{}", axis));
    for (size_t i = modes.size(); i-- > 0;) {
      if (modes[i].stride == 0) continue;
      map.sizes.push_back(modes[i].size);
      map.strides.push_back(stride_bytes(view.dtype, {modes[i]}));
      coordinates.push_back(formatted("static_cast<int>({})", writer.digit(selectors.front(), modes, i)));
    }
  }
  map.sizes.resize(4, 1);
  map.strides.resize(3, stride_bytes(view.dtype, {}));
  coordinates.resize(2, "0");
  writer.tensor_map(name, std::move(map), is_written);
  writer.function(formatted("Coordinates {}_at(int x, int y, {})", name, parameters(selectors)),
                  {formatted("return {{x, y, {}}};", join(coordinates, ", "))});
}

}  // namespace ingot::codegen
