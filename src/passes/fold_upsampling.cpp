// A convolution of an image whose pixels were each doubled both ways becomes four convolutions of the image
// itself, one for each place in a 2 x 2 block of the result. Taps that would read the same pixel are added up
// in the prepare plan, so a 3 x 3 filter costs 4 products in place of 9, and the large image is never stored.
//
// It assumes that such sums fit the filter's type. An infinite pixel spoils the same results as before, but
// under taps of both signs it gives an infinity where the written form gives NaN.
#include "passes/rewrite.h"

namespace ingot::passes {

using namespace ir;

namespace {

// With fewer, the time goes into reading the filters, of which this makes more.
constexpr int64_t kFewestPixels = 512;

// What `x` repeats each element of, twice along the axis. Null if it is no such view.
Value undoubled(const Value& x, int axis) {
  if (!x || !x->is<op::Reshape>() || !x->inputs[0]->is<op::Broadcast>()) return nullptr;
  const Value &repeated = x->inputs[0], &source = repeated->inputs[0];
  const auto inside = [](const Value& of, int outer) {
    return product({of->shape.begin() + outer + 1, of->shape.end()});
  };
  const std::optional<Size> half = exact_div(x->shape[axis], 2);
  if (!half || product(source->shape) * 2 != product(x->shape)) return nullptr;
  for (int i = 0; i < repeated->rank(); ++i) {
    if (source->shape[i] == repeated->shape[i] || inside(repeated, i) != inside(x, axis)) continue;
    Shape shape = x->shape;
    shape[axis] = *half;
    return reshaped(source, shape);
  }
  return nullptr;
}

Value every_other(Value x, const std::array<int64_t, 2>& place) {
  for (int i = 0; i < 2; ++i) {
    Shape shape = x->shape;
    shape[1 + i] = floor_div(shape[1 + i], 2);
    x = apply_view({.op = op::Slice{1 + i, place[i], 2}, .shape = shape}, x);
  }
  return x;
}

// [n, h, 1, w, 1, c]: the results at this place of each block.
Value convolve_place(const Node& node, const Value& image, const std::array<int64_t, 2>& place) {
  const Window& given = node.as<op::Convolution>()->window;
  const Value& filter = node.inputs[1];
  Window window;
  Shape before(4, 0), after(4, 0), taps = filter->shape;
  for (int i = 0; i < 2; ++i) {
    window.pad_before[i] = (given.pad_before[i] - place[i] + 1) / 2;
    window.pad_after[i] = (given.pad_after[i] + place[i]) / 2;
    taps[1 + i] = window.pad_before[i] + 1 + window.pad_after[i];
    before[1 + i] = (given.pad_before[i] + place[i]) % 2;
    after[1 + i] = taps[1 + i] * 2 - filter->shape[1 + i] - before[1 + i];
  }
  const Value pairs = reshape(pad(filter, before, after), {taps[0], taps[1], 2, taps[2], 2, taps[3]});
  Node part = node;
  part.op = op::Convolution{window};
  part.inputs = {image, reshape(reduce(Reduction::Sum, pairs, {2, 4}), taps)};
  part.shape = {image->shape[0], image->shape[1], image->shape[2], taps[0]};
  for (Value& operand : part.epilogue.operands) operand = every_other(operand, place);
  return reshape(make_node(part), {part.shape[0], part.shape[1], 1, part.shape[2], 1, part.shape[3]});
}

}  // namespace

void fold_upsampling(Graph& graph) {
  rewrite(graph, [](const Value& /*old*/, const Value& node) {
    const auto* convolution = node->as<op::Convolution>();
    if (convolution == nullptr || node->rank() != 4 || convolution->groups != 1 ||
        !is_float(node->inputs[0]->dtype) || is_narrow(node->inputs[0]->dtype) ||
        !node->inputs[1]->is_constant) {
      return node;
    }
    const Window& window = convolution->window;
    const Value& large = node->inputs[0];
    const bool keeps_size =
        window == Window{.pad_before = window.pad_before, .pad_after = window.pad_after} &&
        node->shape[1] == large->shape[1] && node->shape[2] == large->shape[2];
    const Value image = keeps_size ? undoubled(undoubled(large, 2), 1) : nullptr;
    if (!image || (image->shape[0] * image->shape[1] * image->shape[2]).max() < kFewestPixels) return node;
    const auto row = [&](int64_t i) {
      return concat({convolve_place(*node, image, {i, 0}), convolve_place(*node, image, {i, 1})}, 4);
    };
    return reshape(concat({row(0), row(1)}, 2), node->shape);
  });
}

}  // namespace ingot::passes
