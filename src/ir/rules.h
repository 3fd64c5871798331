// What makes a node legal, and the type and shape of its result.
#pragma once

#include "base/format.h"
#include "ir/graph.h"

namespace ingot::ir {

struct Type {
  DType dtype;
  Shape shape;
};

// The result of the node's primitive, before any epilogue; throws if the inputs do not suit it. Leaves, views
// and Pointwise take from the node itself what their inputs do not decide.
Type infer(const Node& node);
// That, the epilogue, and that the node's own type and shape follow from them.
void check(const Node& node);
// The type of an expression whose operands are `types`, then `operands`, which must all have `shape`.
DType check_expr(const Expr& expr, std::vector<DType> types, const std::vector<Value>& operands,
                 const Shape& shape);

// The type that instructions of this type compute in: F32 for narrower floats, else the type itself.
inline DType computed_as(DType dtype) { return is_storage(dtype) ? DType::F32 : dtype; }
inline bool mixes(DType a, DType b) { return computed_as(a) == computed_as(b); }
bool is_comparison(Fn fn);
// How many positions a window takes along `axis`: 0 for height, 1 for width.
Size window_positions(const Size& input, const Size& size, const Window& window, int axis);
Shape scores_shape(const Node& attention);        // [batch, heads, queries, keys]
bool can_round_attention(const Node& attention);  // dense, in halves, and with heads of 104 to 128
Shape layout_shape(const Shape& scores, int64_t block_size);
// Counts a negative axis from the end.
int resolve_axis(int64_t axis, int rank);
std::vector<Size> sizes_in(const Node& node);

// A message of the run. It starts with the node's layer, or else with its operator.
std::string in_layer(const Node& node, const std::string& message);

[[noreturn]] void refuse_in_layer(const std::string& message);

// A Compile error that names the current LayerScope's layer.
template <class... Args>
[[noreturn]] void refuse(detail::Pattern<Args...> pattern, const Args&... arguments) {
  refuse_in_layer(formatted<Args...>(pattern, arguments...));
}

// Whether a convolution in halves has a small window over few channels, as a network's first layer has.
bool is_stem(const Node& convolution);
// Whether every target's tiled kernel can convolve this volume. Importers turn any other into images.
bool suits_volume(const op::Convolution& op, const Node& x, const Shape& filter);

}  // namespace ingot::ir
