#include "import/onnx/contents.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <utility>

namespace ingot::importer::onnx {
namespace {

using ir::Fn;
using Place = std::vector<int64_t>;
using Result = std::optional<Number>;

bool is_small(const ir::Node& node) {
  const auto is_short = [](const Size& size) {
    return size.is_constant() && size.max() <= Contents::kMostElements;
  };
  double count = 1;
  for (const Size& size : node.shape) count *= static_cast<double>(size.max());
  return std::ranges::all_of(node.shape, is_short) && count <= Contents::kMostElements;
}

Place place_of(int64_t index, const Shape& shape) {
  Place place(shape.size());
  for (size_t axis = shape.size(); axis-- > 0; index /= shape[axis].constant())
    place[axis] = index % shape[axis].constant();
  return place;
}

// One element of a node, from those of its inputs.
struct Element {
  const ir::Node& node;
  const std::vector<const Elements*>& inputs;
  int64_t index;

  Place place() const { return place_of(index, node.shape); }

  Result at(size_t input, const Place& place) const {
    int64_t offset = 0;
    for (size_t axis = 0; axis < place.size(); ++axis) {
      const int64_t size = node.inputs[input]->shape[axis].constant();
      if (place[axis] < 0 || place[axis] >= size) return std::nullopt;
      offset = offset * size + place[axis];
    }
    return (*inputs[input])[offset];
  }

  Result operator()(const ir::op::Iota& /*op*/) const { return Size(index); }
  Result operator()(const ir::op::Reshape& /*op*/) const { return (*inputs[0])[index]; }

  Result operator()(const ir::op::Pointwise& op) const {
    const auto rule = [](const ir::Instruction& instruction, const std::vector<Result>& arguments) -> Result {
      if (!std::ranges::all_of(arguments, &Result::has_value)) return std::nullopt;
      if (instruction.fn != Fn::Scalar)
        return compute(instruction.fn, instruction.dtype,
                       transformed(arguments, [](const Result& x) { return *x; }));
      const Number scalar = std::visit([](const auto& x) { return Number(x); }, instruction.scalar);
      return compute(Fn::Cast, ir::computed_as(instruction.dtype), {scalar});
    };
    const Result value = ir::interpret(
        op.expr, transformed(inputs, [&](const Elements* all) { return Result((*all)[index]); }), rule);
    return value && is_half(node.dtype) ? compute(Fn::Cast, node.dtype, {*value}) : value;
  }

  Result operator()(const ir::op::Permute& op) const {
    const Place to = place();
    Place from(to.size());
    for (size_t axis = 0; axis < to.size(); ++axis) from[op.order[axis]] = to[axis];
    return at(0, from);
  }

  Result operator()(const ir::op::Slice& op) const {
    if (!op.start.is_constant()) return std::nullopt;
    Place from = place();
    from[op.axis] = op.start.constant() + from[op.axis] * op.step;
    return at(0, from);
  }

  Result operator()(const ir::op::Broadcast& /*op*/) const {
    Place from = place();
    for (size_t axis = 0; axis < from.size(); ++axis) from[axis] %= node.inputs[0]->shape[axis].constant();
    return at(0, from);
  }

  Result operator()(const ir::op::Concat& op) const {
    Place from = place();
    size_t part = 0;
    for (; from[op.axis] >= node.inputs[part]->shape[op.axis].constant(); ++part)
      from[op.axis] -= node.inputs[part]->shape[op.axis].constant();
    return at(part, from);
  }

  Result operator()(const ir::op::Gather& op) const {
    const Place to = place();
    const auto rest = to.begin() + node.inputs[1]->rank();
    Place from;
    for (size_t i = 1; i < inputs.size(); ++i) {
      const Size given = std::get<Size>(at(i, {to.begin(), rest}).value());
      if (!given.is_constant()) return std::nullopt;
      const bool wraps = op.wrap_negative && given.constant() < 0;
      from.push_back(given.constant() + (wraps ? node.inputs[0]->shape[i - 1].constant() : 0));
    }
    from.insert(from.end(), rest, to.end());
    return at(0, from);
  }

  // Of integers alone: a sum of floats depends on its order.
  Result operator()(const ir::op::Reduce& op) const {
    using enum ir::Reduction;
    if (is_float(node.inputs[0]->dtype) || op.kind >= ArgMin) return std::nullopt;
    const Fn pick = op.kind == Min ? Fn::Min : Fn::Max, gather = op.kind == Sum ? Fn::Add : Fn::Mul;
    Result result = op.kind >= Min ? std::nullopt : Result(Size(op.kind == Product));
    const Place to = place();
    for (int64_t i = 0; i < std::ssize(*inputs[0]); ++i) {
      Place from = place_of(i, node.inputs[0]->shape);
      for (const int axis : op.axes) from[axis] = 0;
      if (from != to) continue;
      const Number& next = (*inputs[0])[i];
      result = result ? compute(op.kind >= Min ? pick : gather, node.dtype, {*result, next}) : next;
      if (!result) break;
    }
    return result;
  }

  template <class Op>
  Result operator()(const Op& /*op*/) const {
    return std::nullopt;
  }
};

std::optional<ir::Scalar> as_scalar(const Number& number) {
  if (const auto* real = std::get_if<double>(&number)) return *real;
  const std::optional<Size> whole = as_whole(number);
  return whole ? std::optional<ir::Scalar>(*whole) : std::nullopt;
}

bool is_same(const Number& a, const Number& b) {
  const auto *x = std::get_if<double>(&a), *y = std::get_if<double>(&b);
  return as_scalar(a) == as_scalar(b) && (x == nullptr || std::signbit(*x) == std::signbit(*y));
}

// It must have elements.
bool is_uniform(const HostTensor& tensor) {
  const auto* bytes = static_cast<const char*>(tensor.data.get());
  const int64_t width = size_of(tensor.dtype);
  return std::memcmp(bytes, bytes + width, tensor.bytes() - width) == 0;
}

}  // namespace

Value Contents::add_weight(const std::string& name, const HostTensor& value, bool swappable) {
  std::string unique = name;
  while (!weights_.emplace(unique, graph_.weights.size()).second) unique += formatted("#{}", weights_.size());
  return ir::weight(
      graph_.weights.emplace_back(ir::Weight{{unique}, value.dtype, value.shape, swappable, value}));
}

Contents::Known Contents::evaluate_node(const ir::Node& node) const {
  const int64_t count = product(node.shape).constant();
  Known known{Elements()};
  if (count == 0) return known;
  if (const auto* name = node.as<ir::op::Weight>()) {
    const ir::Weight& weight = graph_.weights[weights_.at(name->name)];
    for (int64_t i = 0; i < count; ++i) known.elements->push_back(element_of(weight.value, i));
    known.is_swappable = weight.swappable;
    return known;
  }
  std::vector<const Elements*> inputs;
  for (const Value& input : node.inputs) {
    const Known& given = known_.at(input);
    if (!given.elements) return {};
    inputs.push_back(&*given.elements);
    known.is_swappable |= given.is_swappable;
  }
  for (int64_t i = 0; i < count; ++i) {
    const Result element = std::visit(Element{node, inputs, i}, node.op);
    if (!element) return {};
    known.elements->push_back(*element);
  }
  return known;
}

const Contents::Known& Contents::evaluate(const Value& x) {
  for (std::vector<Value> stack{x}; !stack.empty();) {
    const Value node = stack.back();
    const size_t waiting = stack.size();
    if (!known_.contains(node) && is_small(*node)) {
      for (const Value& input : node->inputs) {
        if (!known_.contains(input)) stack.push_back(input);
      }
      if (stack.size() > waiting) continue;
      known_[node] = evaluate_node(*node);
    }
    known_.try_emplace(node);
    stack.pop_back();
  }
  return known_.at(x);
}

const Elements* Contents::peek(const Value& x) {
  const Known& known = evaluate(x);
  return known.elements && !known.is_swappable ? &*known.elements : nullptr;
}

const Elements* Contents::read(const Value& x) {
  if (!evaluate(x).elements) return nullptr;
  for (std::vector<Value> stack{x}; !stack.empty();) {
    const Value node = std::move(stack.back());
    stack.pop_back();
    if (!std::exchange(known_.at(node).is_swappable, false)) continue;
    if (const auto* weight = node->as<ir::op::Weight>())
      graph_.weights[weights_.at(weight->name)].swappable = false;
    stack.insert(stack.end(), node->inputs.begin(), node->inputs.end());
  }
  return peek(x);
}

std::optional<Number> Contents::uniform(const Value& x) {
  if (const auto* name = x->as<ir::op::Weight>()) {
    ir::Weight& weight = graph_.weights[weights_.at(name->name)];
    if (weight.value.elements() == 0 || !is_uniform(weight.value)) return std::nullopt;
    weight.swappable = false;
    return element_of(weight.value, 0);
  }
  if (!x->is<ir::op::Pointwise>() || x->expr().instructions.size() != 1 || !x->inputs.empty())
    return std::nullopt;
  return std::visit([](const auto& number) { return Number(number); }, x->expr().instructions[0].scalar);
}

Value Contents::folded(const Value& x) {
  const Elements* elements = x->inputs.empty() ? nullptr : peek(x);
  if (elements == nullptr || elements->empty()) return x;
  const Number& first = elements->front();
  const std::optional<ir::Scalar> scalar = as_scalar(first);
  const bool is_filled = std::all_of(elements->begin() + 1, elements->end(),
                                     [&](const Number& other) { return is_same(first, other); });
  return scalar && is_filled ? ir::full(x->shape, *scalar, x->dtype) : x;
}

Value as_literal(const HostTensor& tensor) {
  const Shape shape(tensor.shape.begin(), tensor.shape.end());
  const int64_t count = tensor.elements();
  if (count == 0) return ir::full(shape, Size(0), tensor.dtype);
  if (is_uniform(tensor)) return ir::full(shape, as_scalar(element_of(tensor, 0)).value(), tensor.dtype);
  if (tensor.dtype != DType::I64) return nullptr;
  for (int64_t i = 0; i < count; ++i) {
    if (std::get<Size>(element_of(tensor, i)) != i) return nullptr;
  }
  return ir::reshape(ir::iota(count), shape);
}

Value integer_vector(const Shape& sizes) {
  const auto parts = transformed(sizes, [](const Size& size) { return ir::full({1}, size, DType::I64); });
  return parts.empty() ? ir::iota(0) : ir::concat(parts, 0);
}

}  // namespace ingot::importer::onnx
