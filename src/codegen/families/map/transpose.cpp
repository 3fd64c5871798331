// Pointwise chains that transpose an operand: kernels/map/transpose.cuh.
#include <algorithm>

#include "codegen/families/map/map.h"

namespace ingot::codegen {
namespace {

constexpr Family kTranspose{"map/transpose.cuh", "transpose", false, Grouping::Light, 64};
constexpr int kTransposeThreads = 256;
constexpr int64_t kShortestSide = 16;  // below it, a plain warp already shares its sectors
constexpr size_t kFewOperands = 3;     // a thread holds them all for each of its rows

// The chain as [batch, rows, columns], if this operand is contiguous along the rows and not the columns.
std::optional<Epilogue> as_matrices(const Epilogue& epilogue, size_t operand) {
  if (!is_transposed(epilogue.operands[operand])) return std::nullopt;
  const Axis modes = epilogue.operands[operand].flattened().layout.axes[0];
  const auto rows = std::ranges::find(modes, Size(1), &Mode::stride);
  const std::optional<Epilogue> split =
      epilogue.reshaped(transformed(modes, [](const Mode& mode) { return mode.size; }));
  if (!split) return std::nullopt;
  const int row = static_cast<int>(rows - modes.begin()), column = static_cast<int>(modes.size()) - 1;
  std::vector<int> batch = axis_range(0, column);
  std::erase(batch, row);
  return split->regrouped({batch, {row}, {column}});
}

Variants lower_turned(const std::string& name, Epilogue epilogue, int operand) {
  const View turned = epilogue.take_operand(operand);
  const Shape shape = epilogue.result.layout.shape();
  const int lanes = widest_lanes({epilogue.result}, shape[2]);
  const int rows = std::min(widest_lanes({turned.regrouped({{0}, {2}, {1}})}, shape[1]),
                            epilogue.operands.size() <= kFewOperands ? 4 : 1);
  const int across = lanes * size_of(epilogue.result.dtype) >= 4 ? 8 : 16;
  const Size threads = shape[0] * floor_div(shape[1], rows) * ceil_div(shape[2], across * lanes) * across;

  return untuned(kTranspose, name + "_transposed", Footprint().read(turned).finish(epilogue),
                 {ceil_div(threads, kTransposeThreads), kTransposeThreads}, [=](Writer& writer) {
                   const Names coordinates{"batch", "row", "column"};
                   writer.constant("rows", rows);
                   writer.constant("across", across);
                   writer.lanes(lanes);
                   writer.size_function("rows", shape[1]);
                   writer.size_function("columns", shape[2]);
                   writer.size_function("threads", threads);
                   writer.load_function("turned", turned, coordinates, rows, 1);
                   render_epilogue(writer, epilogue, coordinates, lanes);
                 });
}

}  // namespace

bool is_transposed(const View& view) {
  const Axis modes = view.flattened().layout.axes[0];
  const auto rows = std::ranges::find(modes, Size(1), &Mode::stride);
  return !view.is_iota() && rows != modes.end() && modes.back().stride != 1 && modes.back().stride != 0 &&
         std::min(rows->size.max(), modes.back().size.max()) >= kShortestSide;
}

Variants lower_transpose(const std::string& name, const Epilogue& epilogue) {
  if (epilogue.live) return {};
  for (size_t i = 0; i < epilogue.operands.size(); ++i) {
    if (const std::optional<Epilogue> matrices = as_matrices(epilogue, i))
      return lower_turned(name, *matrices, static_cast<int>(i));
  }
  return {};
}

}  // namespace ingot::codegen
