// Sizes that decide a shape must be provably equal. Bounds and element counts are refused only where they are
// provably wrong: they may hold under the graph's guards, which Size does not know.
#include "ir/rules.h"

#include <algorithm>
#include <numeric>

#include "ir/attributes.h"
#include "ir/packed.h"

namespace ingot::ir {
namespace {

// One overload for each primitive.
struct Rules {
  const Node& node;

  template <class... Args>
  [[noreturn]] void illegal(detail::Pattern<Args...> pattern, const Args&... arguments) const {
    const auto types =
        transformed(node.inputs, [](const Value& x) { return formatted("{}{}", x->dtype, x->shape); });
    refuse("{}{}{}: {}", name_of(node.op), types.empty() ? "" : " of ", join(types, ", "),
           formatted<Args...>(pattern, arguments...));
  }

  void expect_inputs(int count, bool or_more = false) const {
    if (or_more ? std::ssize(node.inputs) < count : std::ssize(node.inputs) != count) {
      illegal("expected {}{} inputs", or_more ? "at least " : "", count);
    }
  }

  const Node& only_input() const {
    expect_inputs(1);
    return *node.inputs[0];
  }

  // The first `count` inputs have one type and this rank.
  void expect_alike(int count, int rank) const {
    for (int i = 0; i < count; ++i) {
      if (node.inputs[i]->rank() != rank) illegal("expected {} dimensions", rank);
      if (node.inputs[i]->dtype != node.inputs[0]->dtype) illegal("the types differ; cast one of them");
    }
  }

  void expect_equal(std::string_view what, const Size& a, const Size& b) const {
    if (a != b) illegal("{} differ, {} and {}", what, a, b);
  }

  void expect_axes(const std::vector<int>& axes, int rank) const {
    for (size_t i = 0; i < axes.size(); ++i) {
      if (axes[i] < (i == 0 ? 0 : axes[i - 1] + 1) || axes[i] >= rank) {
        illegal("axes {} must be distinct, ascending and below {}", axes, rank);
      }
    }
  }

  void expect_permutation(const std::vector<int>& order, int rank) const {
    std::vector<int> axes(rank);
    std::iota(axes.begin(), axes.end(), 0);
    if (!std::is_permutation(order.begin(), order.end(), axes.begin(), axes.end())) {
      illegal("{} is not an order of {} axes", order, rank);
    }
  }

  Shape slide(const Shape& x, const std::array<Size, 2>& size, const Window& window,
              const Size& channels) const {
    Shape shape{x[0], 0, 0, channels};
    for (int i = 0; i < 2; ++i) {
      if (size[i].min() < 1 || window.stride[i] < 1 || window.dilation[i] < 1 || window.pad_before[i] < 0 ||
          window.pad_after[i] < 0) {
        illegal("window size {}, stride {} and dilation {} must be positive, and padding {}, {} not negative",
                size[i], window.stride[i], window.dilation[i], window.pad_before[i], window.pad_after[i]);
      }
      shape[1 + i] = window_positions(x[1 + i], size[i], window, i);
      if (shape[1 + i].max() < 1) illegal("a window of {} does not fit a side of {}", size[i], x[1 + i]);
    }
    return shape;
  }

  Type operator()(const op::Input& op) const {
    expect_inputs(0);
    if (!op.order.empty()) expect_permutation(op.order, node.rank());
    return {node.dtype, node.shape};
  }

  Type operator()(const op::Weight& /*op*/) const {
    expect_inputs(0);
    return {node.dtype, node.shape};
  }

  Type operator()(const op::Iota& /*op*/) const {
    expect_inputs(0);
    if (node.rank() != 1) illegal("expected one dimension, not {}", node.shape);
    return {DType::I64, node.shape};
  }

  Type operator()(const op::Pointwise& op) const {
    return {check_expr(op.expr, {}, node.inputs, node.shape), node.shape};
  }

  Type operator()(const op::Reshape& /*op*/) const {
    const Node& x = only_input();
    if (equal(product(x.shape), product(node.shape)).never()) {
      illegal("{} elements do not fill {}", product(x.shape), node.shape);
    }
    return {x.dtype, node.shape};
  }

  Type operator()(const op::Permute& op) const {
    const Node& x = only_input();
    expect_permutation(op.order, x.rank());
    return {x.dtype, transformed(op.order, [&](int axis) { return x.shape[axis]; })};
  }

  Type operator()(const op::Slice& op) const {
    const Node& x = only_input();
    expect_axes({op.axis}, std::min(x.rank(), node.rank()));
    if (op.step == 0) illegal("the step is 0");
    const Size& length = node.shape[op.axis];
    for (const Size& index : {op.start, op.start + (length - 1) * op.step}) {
      if (length.min() > 0 && (index.max() < 0 || at_least(index, x.shape[op.axis]).always())) {
        illegal("index {} is outside axis {}", index, op.axis);
      }
    }
    Shape shape = x.shape;
    shape[op.axis] = length;
    return {x.dtype, shape};
  }

  Type operator()(const op::Broadcast& /*op*/) const {
    const Node& x = only_input();
    const auto fits = [](const Size& from, const Size& to) { return from == 1 || from == to; };
    if (!std::equal(x.shape.begin(), x.shape.end(), node.shape.begin(), node.shape.end(), fits)) {
      illegal("only sizes of 1 can grow to give {}", node.shape);
    }
    return {x.dtype, node.shape};
  }

  Type operator()(const op::Pad& op) const {
    const Node& x = only_input();
    Shape shape = x.shape;
    if (op.before.size() != shape.size() || op.after.size() != shape.size()) {
      illegal("padding {} and {} needs an entry for each axis", op.before, op.after);
    }
    for (size_t i = 0; i < shape.size(); ++i) {
      if (op.before[i].max() < 0 || op.after[i].max() < 0) {
        illegal("padding {} and {} is negative", op.before, op.after);
      }
      shape[i] = op.before[i] + shape[i] + op.after[i];
    }
    return {x.dtype, shape};
  }

  Type operator()(const op::Concat& op) const {
    expect_inputs(1, true);
    const Node& first = *node.inputs[0];
    expect_alike(static_cast<int>(node.inputs.size()), first.rank());
    expect_axes({op.axis}, first.rank());
    Shape shape = first.shape;
    shape[op.axis] = 0;
    for (const Value& part : node.inputs) {
      shape[op.axis] = shape[op.axis] + part->shape[op.axis];
      for (int i = 0; i < first.rank(); ++i) {
        if (i != op.axis) expect_equal(formatted("the sizes of axis {}", i), shape[i], part->shape[i]);
      }
    }
    return {first.dtype, shape};
  }

  // The indices are the inputs from `first` on. The result has their axes but the last `summed`.
  Type gathered(int first, int summed) const {
    expect_inputs(first + 1, true);
    const Node& data = *node.inputs[0];
    const int count = static_cast<int>(node.inputs.size()) - first;
    if (count > data.rank()) illegal("there are more indices than axes");
    Shape shape = node.inputs[1]->shape;
    for (int i = first; i < first + count; ++i) {
      const Node& index = *node.inputs[i];
      if (!is_integer(index.dtype)) illegal("indices must be integers");
      if (index.shape != shape) illegal("the indices differ in shape");
    }
    if (summed < 0 || summed > std::ssize(shape)) illegal("the indices lack {} axes of taps", summed);
    shape.resize(shape.size() - summed);
    shape.insert(shape.end(), data.shape.begin() + count, data.shape.end());
    return {data.dtype, shape};
  }

  void expect_type(int input, DType dtype, const Shape& shape) const {
    if (!mixes(node.inputs[input]->dtype, dtype) || node.inputs[input]->shape != shape)
      illegal("input {} must be {}{}", input, dtype, shape);
  }

  Type operator()(const op::Gather& /*op*/) const { return gathered(1, 0); }

  Type operator()(const op::Blend& op) const {
    Type type = gathered(2, op.tap_axes);
    if (!is_float(type.dtype) || !mixes(type.dtype, node.inputs[1]->dtype)) illegal("expected floats");
    return type;
  }

  Type operator()(const op::Scatter& op) const {
    expect_inputs(op.sides.empty() ? 4 : 2 + op.sides.size());
    const Node &data = *node.inputs[0], &updates = *node.inputs[1];
    if (data.rank() != 3 || updates.rank() != 3) illegal("expected 3 dimensions");
    expect_type(1, data.dtype, {data.shape[0], updates.shape[1], data.shape[2]});
    if (!op.sides.empty() && product(op.sides) != data.shape[1])
      illegal("the sides {} do not make its rows", op.sides);
    for (int i = 2; i < std::ssize(node.inputs); ++i) {
      const DType given = node.inputs[i]->dtype;
      expect_type(i, !op.sides.empty() && is_integer(given) ? given : DType::I64,
                  {data.shape[0], updates.shape[1]});
    }
    return {data.dtype, data.shape};
  }

  Type operator()(const op::Overwrite& op) const {
    expect_inputs(3);
    const Node &data = *node.inputs[0], &indices = *node.inputs[2];
    expect_axes({op.axis}, data.rank());
    if (!is_float(data.dtype) || !is_integer(indices.dtype) || indices.rank() != 1)
      illegal("expected floats, and a vector of integers");
    Shape updates = data.shape;
    updates[op.axis] = indices.shape[0];
    expect_type(1, data.dtype, updates);
    return {data.dtype, data.shape};
  }

  Type operator()(const op::Sort& op) const {
    const Node& x = only_input();
    expect_axes({op.axis}, x.rank());
    Shape shape = x.shape;
    if (at_most(op.count, shape[op.axis]).never()) illegal("there are fewer than {} elements", op.count);
    if (shape[op.axis].max() >= INT32_MAX) illegal("a sort takes fewer than {} elements", INT32_MAX);
    shape[op.axis] = op.count;
    return {DType::I64, shape};
  }

  Type operator()(const op::Reduce& op) const {
    const Node& x = only_input();
    expect_axes(op.axes, x.rank());
    const bool picks = op.kind >= Reduction::Min;
    if (op.kind == Reduction::Mean ? !is_float(x.dtype) : !picks && x.dtype == DType::Bool) {
      illegal("{} does not take {}; cast it first", op.kind, x.dtype);
    }
    Shape shape = x.shape;
    for (const int axis : op.axes) {
      if (picks && shape[axis] == 0) illegal("axis {} is empty, so it has no {}", axis, op.kind);
      shape[axis] = 1;
    }
    return {op.kind >= Reduction::ArgMin ? DType::I64 : x.dtype, shape};
  }

  Type operator()(const op::Scan& op) const {
    const Node& x = only_input();
    expect_axes({op.axis}, x.rank());
    if (op.kind == Reduction::Mean || op.kind >= Reduction::ArgMin || x.dtype == DType::Bool) {
      illegal("expected a sum, product, minimum or maximum of numbers, not {} of {}", op.kind, x.dtype);
    }
    return {x.dtype, x.shape};
  }

  Type operator()(const op::Normalize& op) const {
    const Node& x = only_input();
    expect_axes(op.axes, x.rank());
    if (!is_float(x.dtype)) illegal("expected floats");
    return {x.dtype, x.shape};
  }

  Type operator()(const op::Dequantize& op) const {
    expect_inputs(2);
    const Node &elements = *node.inputs[0], &scales = *node.inputs[1];
    const bool has_nibbles = elements.dtype == DType::I32;
    if (node.rank() != 2 || elements.rank() != 2 || scales.rank() != (has_nibbles ? 3 : 2) ||
        !(product(node.shape) + product(elements.shape) + product(scales.shape)).is_constant())
      illegal("expected matrices of fixed sizes");
    if (has_nibbles ? (!is_half(scales.dtype) && scales.dtype != DType::F32) || scales.shape[2] != 2
                    : !is_narrow(elements.dtype) || scales.dtype != DType::F32)
      illegal("the types of elements and scales do not match");
    const int64_t depth = node.shape[1].constant();
    if (!suits_dequantize(depth, op.group)) illegal("groups of {} do not suit rows of {}", op.group, depth);
    if (elements.shape[1].constant() * (has_nibbles ? 8 : 1) < depth ||
        scales.shape[1].constant() < depth / op.group)
      illegal("they are too short for rows of {}", depth);
    expect_equal("the rows", elements.shape[0], scales.shape[0]);
    return {computed_as(node.dtype) == DType::F32 ? node.dtype : DType::F32, {elements.shape[0], depth}};
  }

  static DType product_type(DType operands) { return is_narrow(operands) ? DType::F32 : operands; }

  Type operator()(const op::MatMul& /*op*/) const {
    expect_inputs(2);
    const Node &a = *node.inputs[0], &b = *node.inputs[1];
    const int rank = std::max(a.rank(), 2);
    expect_alike(2, rank);
    if (a.dtype == DType::Bool) illegal("expected numbers");
    for (int i = 0; i < rank - 2; ++i) expect_equal("the batch sizes", a.shape[i], b.shape[i]);
    expect_equal("the inner sizes", a.shape.back(), b.shape.back());
    Shape shape = a.shape;
    shape.back() = b.shape[rank - 2];
    return {product_type(a.dtype), shape};
  }

  Type convolve_volume(const op::Convolution& op, const Node& x, const Shape& filter) const {
    if (!suits_volume(op, x, filter)) illegal("no kernel takes this volume");
    expect_equal("the channels of input and filter", x.shape[4], filter[4]);
    Shape shape = slide({x.shape[0], x.shape[2], x.shape[3]}, {filter[2], filter[3]}, op.window, filter[0]);
    shape.insert(shape.begin() + 1, slide({1, x.shape[1], 1}, {filter[1], 1}, op.depth_window(), 1)[1]);
    return {x.dtype, shape};
  }

  Type operator()(const op::Convolution& op) const {
    expect_inputs(2);
    expect_alike(2, op.depth.empty() ? 4 : 5);
    const Node& x = *node.inputs[0];
    const Shape& filter = node.inputs[1]->shape;
    if (!op.depth.empty()) return convolve_volume(op, x, filter);
    if (x.dtype == DType::Bool) illegal("expected numbers");
    if (op.groups < 1 || !divisible(filter[0], op.groups)) {
      illegal("{} output channels do not make {} groups", filter[0], op.groups);
    }
    expect_equal("the channels of input and filter", x.shape[3], filter[3] * op.groups);
    return {product_type(x.dtype), slide(x.shape, {filter[1], filter[2]}, op.window, filter[0])};
  }

  Type operator()(const op::Pool& op) const {
    const Node& x = only_input();
    expect_alike(1, 4);
    if ((op.kind != Reduction::Sum && op.kind != Reduction::Max) || x.dtype == DType::Bool) {
      illegal("expected a sum or maximum of numbers, not {} of {}", op.kind, x.dtype);
    }
    return {x.dtype, slide(x.shape, {op.size[0], op.size[1]}, op.window, x.shape[3])};
  }

  void expect_offsets(const Node& offsets) const {
    if (offsets.dtype != DType::I32 || offsets.rank() != 1) illegal("offsets must be a vector of int32");
  }

  Type operator()(const op::Search& /*op*/) const {
    expect_inputs(2);
    const Node &sorted = *node.inputs[0], &values = *node.inputs[1];
    if (sorted.rank() != 1 || sorted.dtype != values.dtype || is_float(sorted.dtype))
      illegal("expected a vector of integers, and values of its type");
    return {DType::I64, values.shape};
  }

  Type operator()(const op::CheckOffsets& op) const {
    const Node& x = only_input();
    if (x.rank() != 1 || !is_integer(x.dtype)) illegal("expected a vector of integers");
    if (op.rows.max() > INT32_MAX)
      illegal("there may be {} tokens; the limit is {}", op.rows.max(), INT32_MAX);
    return {DType::I32, x.shape};
  }

  Type operator()(const op::ReduceSequences& op) const {
    expect_inputs(2);
    expect_offsets(*node.inputs[1]);
    const Node& x = *node.inputs[0];
    if (!is_float(x.dtype) || x.rank() == 0 || op.kind == Reduction::Product || op.kind >= Reduction::ArgMin)
      illegal("expected a sum, mean, minimum or maximum of rows of floats");
    Shape shape = x.shape;
    shape[0] = node.inputs[1]->shape[0] - 1;
    return {x.dtype, shape};
  }

  Type operator()(const op::Attention& op) const {
    expect_inputs(op.first_score_input(), !op.score.empty());
    expect_alike(3, 4);
    const DType dtype = node.inputs[0]->dtype;
    const Shape &q = node.inputs[0]->shape, &k = node.inputs[1]->shape, &v = node.inputs[2]->shape;
    if (!is_float(dtype)) illegal("expected floats");
    for (const Shape& other : {k, v}) {
      expect_equal("the batch sizes", q[0], other[0]);
      expect_equal("the numbers of heads", q[1], other[1]);
    }
    expect_equal("the head sizes of queries and keys", q[3], k[3]);
    expect_equal("the numbers of keys and values", k[2], v[2]);
    if (std::min(op.band.before, op.band.after) < Band::kAll) illegal("the band has a negative width");
    if (op.is_packed()) {
      if (op.longest.size() != 2 || q[0] != 1) illegal("packed operands need a batch of 1, and two lengths");
      for (const int i : {3, 4}) expect_offsets(*node.inputs[i]);
      expect_equal("the numbers of offsets", node.inputs[3]->shape[0], node.inputs[4]->shape[0]);
    }
    if (op.band.placed) {
      if (op.is_packed() || !op.band.from_end) illegal("only a dense band from the end can be placed");
      expect_type(op.place_input(), DType::I64, {q[0]});
    }
    if (op.is_narrow && !can_round_attention(node)) illegal("it cannot multiply in 8 bits");
    const Shape scores = scores_shape(node);
    if (op.block_size != 0) {
      if (op.block_size < 0 || op.block_size % 16 != 0) illegal("the block size must be a multiple of 16");
      const Node& layout = *node.inputs[op.layout_input()];
      const Shape blocks = layout_shape(scores, op.block_size);
      if ((layout.dtype != DType::Bool && layout.dtype != DType::U8) || layout.shape != blocks)
        illegal("the layout must be bool{}", blocks);
    }
    const std::vector<Value> operands(node.inputs.begin() + op.first_score_input(), node.inputs.end());
    if (!op.score.empty() && !mixes(check_expr(op.score, {dtype}, operands, scores), dtype))
      illegal("the scores must stay {}", computed_as(dtype));
    return {dtype, {q[0], q[1], q[2], v[3]}};
  }

  Type operator()(const op::Suppress& /*op*/) const {
    expect_inputs(2);
    const Node& boxes = *node.inputs[0];
    if (!is_float(boxes.dtype) || boxes.rank() != 3 || boxes.shape[2] != 4)
      illegal("expected boxes of 4 floats");
    expect_type(1, DType::I64, {boxes.shape[0], boxes.shape[1]});
    return {DType::Bool, node.inputs[1]->shape};
  }

  Type operator()(const op::RoiAlign& op) const {
    expect_inputs(3 + std::max(static_cast<int>(op.scales.size()), 1));
    const Node &boxes = *node.inputs[0], &first = *node.inputs[3];
    if (!is_float(boxes.dtype) || boxes.rank() != 2 || boxes.shape[1] != 4)
      illegal("expected boxes of 4 floats");
    if (op.scales.empty() || std::min(op.size[0], op.size[1]) < 1 || op.samples < 0)
      illegal("expected a scale and a positive size");
    for (const int i : {1, 2}) expect_type(i, DType::I64, {boxes.shape[0]});
    for (int i = 3; i < std::ssize(node.inputs); ++i) {
      const Shape& shape = node.inputs[i]->shape;
      if (shape.size() != 4) illegal("expected features of 4 dimensions");
      expect_type(i, boxes.dtype, {first.shape[0], shape[1], shape[2], first.shape[3]});
    }
    return {first.dtype, {boxes.shape[0], op.size[0], op.size[1], first.shape[3]}};
  }

  Type operator()(const op::Check& /*op*/) const {
    expect_type(0, DType::Bool, only_input().shape);
    return {DType::Bool, node.inputs[0]->shape};
  }

  Type operator()(const op::Custom& op) const {
    if (op.threads < 1 || op.threads > 1024) illegal("a block has 1 to 1024 threads, not {}", op.threads);
    return {node.dtype, node.shape};
  }
};

}  // namespace

Type infer(const Node& node) { return std::visit(Rules{node}, node.op); }

void check(const Node& node) {
  const Rules rules{node};
  for (const Size& size : node.shape) {
    if (size.max() < 0) rules.illegal("the shape {} has a negative size", node.shape);
  }
  Type type = infer(node);
  const Epilogue& epilogue = node.epilogue;
  const bool has_epilogue = !epilogue.expr.empty() || !epilogue.operands.empty();
  if (has_epilogue) {
    // Nothing fuses into attention, but quantisation gives it an epilogue that rounds its result.
    if (!takes_epilogue(node.op) && !node.is<op::Attention>()) rules.illegal("it cannot have an epilogue");
    type.dtype = check_expr(epilogue.expr, {type.dtype}, epilogue.operands, type.shape);
  }
  if (!node.overflow.empty() &&
      (node.dtype != DType::F16 ||
       !(takes_epilogue(node.op) || node.is<op::Pointwise>() || node.is<op::Dequantize>())))
    rules.illegal("it rounds nothing to float16, so it cannot overflow");
  const bool copies = node.is_view() || node.is<op::Concat>() || (node.is<op::Pad>() && !has_epilogue);
  if (node.shape != type.shape || (copies ? node.dtype != type.dtype : !mixes(node.dtype, type.dtype))) {
    rules.illegal("it gives {}{}, not {}{}", type.dtype, type.shape, node.dtype, node.shape);
  }
}

bool is_comparison(Fn fn) { return fn >= Fn::Equal && fn <= Fn::LessEqual; }

Size window_positions(const Size& input, const Size& size, const Window& window, int axis) {
  const Size extent = (size - 1) * window.dilation[axis] + 1;
  return floor_div(input + window.pad_before[axis] + window.pad_after[axis] - extent, window.stride[axis]) +
         1;
}

Shape scores_shape(const Node& attention) {
  const Shape &q = attention.inputs[0]->shape, &longest = attention.as<op::Attention>()->longest;
  if (longest.empty()) return {q[0], q[1], q[2], attention.inputs[1]->shape[2]};
  return {attention.inputs[3]->shape[0] - 1, q[1], longest[0], longest[1]};
}

Shape layout_shape(const Shape& scores, int64_t block_size) {
  return {scores[0], scores[1], ceil_div(scores[2], block_size), ceil_div(scores[3], block_size)};
}

int resolve_axis(int64_t axis, int rank) {
  if (axis < -rank || axis >= rank) refuse("there is no axis {} in a tensor of {} dimensions", axis, rank);
  return static_cast<int>(axis < 0 ? axis + rank : axis);
}

std::vector<Size> sizes_in(const Node& node) {
  std::vector<Size> sizes;
  for_each_size(node, [&](const Size& size) { sizes.push_back(size); });
  return sizes;
}

std::string in_layer(const Node& node, const std::string& message) {
  if (node.layers.empty()) return formatted("{}: {}", name_of(node.op), message);
  return formatted("layer '{}': {}", node.layers.front(), message);
}

void refuse_in_layer(const std::string& message) {
  const std::vector<std::string>& layers = LayerScope::current();
  if (layers.empty() || layers.front().empty()) throw Error(ErrorKind::Compile, message);
  fail(ErrorKind::Compile, "layer '{}': {}", layers.front(), message);
}

}  // namespace ingot::ir
