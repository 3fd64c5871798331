// One function for each primitive. They infer the result's shape and type; axes may count from the end.
#pragma once

#include "ir/graph.h"

namespace ingot::ir {

Value input(std::string name, DType dtype, Shape shape, std::vector<int> order = {});
Value weight(const Weight& declared);
Value iota(const Size& length);
Value full(Shape shape, Scalar value, DType dtype);

// Broadcasts the operands against each other as NumPy does. The result has the type of the last instruction.
Value pointwise(Expr expr, std::vector<Value> operands);
// One function, without promotion: comparisons give Bool, the rest the widest type among the operands.
Value apply(Fn fn, std::vector<Value> operands);
Value cast(const Value& x, DType dtype);  // x itself if it has that type

// Views return x itself where they change nothing, and merge with a view of the same kind under them.
Value reshape(const Value& x, Shape shape);
Value permute(const Value& x, std::vector<int> order);
Value slice(const Value& x, int axis, const Size& start, const Size& length, int64_t step = 1);
Value broadcast(const Value& x, Shape shape);  // adds leading axes as needed

Value pad(const Value& x, Shape before, Shape after, double value = 0);
Value concat(std::vector<Value> parts, int axis);
Value gather(const Value& data, std::vector<Value> indices, bool wrap_negative);  // broadcasts the indices
Value blend(const Value& data, const Value& weights, std::vector<Value> indices, int tap_axes);  // likewise
Value scatter(op::Scatter op, const Value& data, const Value& updates, std::vector<Value> indices);
Value overwrite(op::Overwrite op, const Value& data, const Value& updates, const Value& indices);
Value sort(const Value& x, int axis, bool descending, const Size& count);
Value reduce(Reduction kind, const Value& x, std::vector<int> axes);
Value scan(Reduction kind, const Value& x, int axis);
Value normalize(op::Normalize::Kind kind, const Value& x, std::vector<int> axes, double epsilon = 0);
Value matmul(const Value& a, const Value& b);  // b is [batch..., n, k]
Value convolution(const Value& x, const Value& filter, const Window& window, int64_t groups,
                  std::vector<int> depth = {});
Value pool(Reduction kind, const Value& x, std::array<int64_t, 2> size, const Window& window);
Value search(const Value& sorted, const Value& values);
Value check_offsets(const Value& offsets, const Size& rows, const Size& longest);
Value reduce_sequences(Reduction kind, const Value& x, const Value& offsets);
Value attention(op::Attention op, std::vector<Value> inputs);
Value suppress(const Value& boxes, const Value& classes, double threshold);
Value roi_align(op::RoiAlign op, std::vector<Value> inputs);
Value checked(const Value& condition, std::string message);

// Shorthands over those.
Value stored_as(const Value& x,
                DType dtype);  // the same computation, rounded to another float of up to 32 bits
Value move_axis(const Value& x, int from, int to);
Value along(const Value& vector, int axis, int rank);  // shaped to broadcast along one axis
Value positions(const Value& x, int axis);  // each element's index along the axis, shaped to broadcast
Value never_empty(const Value& x,
                  int axis);  // with an element to read along the axis, where there may be none
Value index_select(const Value& x, int axis, const Value& indices);

std::vector<int> all_axes(const Value& x);
std::vector<int> inverse(const std::vector<int>& order);

}  // namespace ingot::ir
