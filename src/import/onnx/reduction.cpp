
#include "import/onnx/table.h"

namespace ingot::importer::onnx {
namespace {

// The minimum or maximum of nothing is the type's other end.
Value extreme_of_none(Reduction kind, const Shape& shape, DType dtype) {
  const bool is_max = kind == Reduction::Max;
  if (is_float(dtype)) return ir::full(shape, is_max ? -kInfinity : kInfinity, dtype);
  return ir::full(shape, Size(is_max ? min_integer(dtype) : max_integer(dtype)), dtype);
}

// The axes stay.
Value over(Reduction kind, const Value& x, const Axes& axes) {
  if (axes.empty()) return x;
  Shape shape = x->shape;
  Size count = 1;
  for (const int axis : axes) count = count * shape[axis], shape[axis] = 1;
  if (count == 0 && kind >= Reduction::Min) return extreme_of_none(kind, shape, x->dtype);
  if (kind == Reduction::Mean && !is_float(x->dtype))
    return build(call(Fn::Div, {over(Reduction::Sum, x, axes), count}));
  return reduce_over(kind, x, axes, true);
}

// Halves are summed as fp32, since what is made of the sum may fit their range where it does not.
Term sum(const Term& x, const Axes& axes) {
  return over(Reduction::Sum, build(x, ir::computed_as(x.dtype())), axes);
}
Term real(const Value& x) { return is_float(x->dtype) ? x : as_type(x, DType::F64); }

Term l1(const Value& x, const Axes& axes) { return sum(call(Fn::Abs, {x}), axes); }
Term l2(const Value& x, const Axes& axes) { return call(Fn::Sqrt, {sum(power(real(x), 2), axes)}); }
Term sum_square(const Value& x, const Axes& axes) { return sum(Term(x) * x, axes); }
Term log_sum(const Value& x, const Axes& axes) { return call(Fn::Log, {sum(real(x), axes)}); }

Term log_sum_exp(const Value& x, const Axes& axes) {
  const Term peak = over(Reduction::Max, build(real(x)), axes);
  const Value shift = build(where(is_less(call(Fn::Abs, {peak}), kInfinity), peak, 0));
  return call(Fn::Log, {sum(call(Fn::Exp, {real(x) - shift}), axes)}) + shift;
}

template <Reduction kind>
Term plain(const Value& x, const Axes& axes) {
  return over(kind, x, axes);
}

Value dropping(Op op, const Value& y, const Axes& axes) {
  return op.flag("keepdims", true) ? y : squeeze(y, axes);
}

auto reduction(Term (*formula)(const Value&, const Axes&)) {
  return [formula](Op op) {
    Axes axes = op.axes(1, op.x()->rank());
    if (axes.empty() && !op.flag("noop_with_empty_axes")) axes = all_axes(op.x());
    return dropping(op, build(formula(op.x(), axes), op.x()->dtype), axes);
  };
}

auto position_of(Reduction kind) {
  return [kind](Op op) {
    const Axes axes{op.axis(0)};
    if (!op.flag("select_last_index")) return dropping(op, reduce_over(kind, op.x(), axes, true), axes);
    const Value from_end = reduce_over(kind, flip(op.x(), axes), axes, true);
    return dropping(op, build(Term(size_of(op.x(), axes[0]) - 1) - from_end), axes);
  };
}

auto cumulative(Reduction kind) {
  return [kind](Op op) {
    const int axis = axis_of(op.x(), op.integer(1));
    const Axes flipped = op.flag("reverse") ? Axes{axis} : Axes{};
    Value x = flip(op.x(), flipped);
    if (op.flag("exclusive")) {
      Shape before(x->rank());
      before[axis] = 1;
      x = ir::slice(ir::pad(x, before, Shape(x->rank()), kind == Reduction::Product ? 1 : 0), axis, 0,
                    x->shape[axis]);
    }
    return flip(ir::cast(running(kind, x, axis), x->dtype), flipped);
  };
}

// Before opset 13 these operators work on all axes from the given one.
Axes softmax_axes(Op op) {
  return op.node.version < 13 ? axes_from(op.axis(1), op.x()->rank()) : Axes{op.axis(-1)};
}

Value hardmax(Op op) {
  const Axes axes = softmax_axes(op);
  const Value x = flatten(op.x(), axes.front(), axes.back());
  const Value first = reduce_over(Reduction::ArgMax, x, {axes.front()}, true);
  return ir::reshape(build(is_equal(first, positions(x, axes.front())), x->dtype), op.x()->shape);
}

Value lp_normalization(Op op) {
  const int64_t order = op.integer("p", 2);
  if (order != 1 && order != 2) refuse("p is {}; it must be 1 or 2", order);
  const Value norm = build((order == 1 ? l1 : l2)(op.x(), {op.axis(-1)}));
  return build(where(is_equal(norm, 0), 0, Term(op.x()) / norm), op.x()->dtype);
}

Value mean_variance_normalization(Op op) {
  Axes axes = op.has("axes") ? op.axes(1, op.x()->rank()) : Axes{0, 2, 3};
  if (axes.empty()) axes = all_axes(op.x());
  const Value x = ir::cast(op.x(), ir::computed_as(op.x()->dtype));
  const Value deviation = build(call(Fn::Sqrt, {variance(x, axes, 0, true)}) + op.number("epsilon", 1e-9));
  return build((Term(x) - reduce_over(Reduction::Mean, x, axes, true)) / deviation, op.x()->dtype);
}

Axes sides(Op op) { return axes_from(2, with_rank(op.x(), 3, true)->rank()); }

}  // namespace

Table reduction_rows() {
  constexpr std::string_view kReduce = "axes keepdims noop_with_empty_axes";
  return {
      {"ReduceSum", kReduce, reduction(plain<Reduction::Sum>)},
      {"ReduceMean", kReduce, reduction(plain<Reduction::Mean>)},
      {"ReduceProd", kReduce, reduction(plain<Reduction::Product>)},
      {"ReduceMin", kReduce, reduction(plain<Reduction::Min>)},
      {"ReduceMax", kReduce, reduction(plain<Reduction::Max>)},
      {"ReduceL1", kReduce, reduction(l1)},
      {"ReduceL2", kReduce, reduction(l2)},
      {"ReduceSumSquare", kReduce, reduction(sum_square)},
      {"ReduceLogSum", kReduce, reduction(log_sum)},
      {"ReduceLogSumExp", kReduce, reduction(log_sum_exp)},
      {"ArgMin", "axis keepdims select_last_index", position_of(Reduction::ArgMin)},
      {"ArgMax", "axis keepdims select_last_index", position_of(Reduction::ArgMax)},
      {"CumSum", "exclusive reverse", cumulative(Reduction::Sum)},
      {"CumProd", "exclusive reverse", cumulative(Reduction::Product)},
      {"Softmax", "axis", [](Op op) { return ir::normalize(NormKind::Softmax, op.x(), softmax_axes(op)); }},
      {"LogSoftmax", "axis",
       [](Op op) { return ir::normalize(NormKind::LogSoftmax, op.x(), softmax_axes(op)); }},
      {"Hardmax", "axis", hardmax},
      {"LpNormalization", "axis p", lp_normalization},
      {"MeanVarianceNormalization", "axes epsilon", mean_variance_normalization},
      {"GlobalAveragePool", "", [](Op op) { return over(Reduction::Mean, op.x(), sides(op)); }},
      {"GlobalMaxPool", "", [](Op op) { return over(Reduction::Max, op.x(), sides(op)); }},
      {"GlobalLpPool", "p",
       [](Op op) { return vector_norm(op.x(), static_cast<double>(op.positive("p", 2)), sides(op), true); }},
  };
}

}  // namespace ingot::importer::onnx
