#include "import/aten/table.h"

namespace ingot::importer {
namespace {

// No axes means all of them.
Axes axes(Op op) {
  const Axes given = op["dim"].axes();
  return given.empty() || op.x()->rank() == 0 ? all_axes(op.x()) : given;
}

bool keep(Op op) { return op["keepdim"].flag(); }

// A `dtype` argument converts the input first, and is the type of the result.
Value typed_input(Op op) { return ir::cast(op.x(), op["dtype"].dtype_or(op.x()->dtype)); }
Value typed_result(Op op, const Value& y) { return ir::cast(y, op["dtype"].dtype_or(y->dtype)); }

template <Reduction kind>
constexpr auto kReduce =
    [](Op op) { return typed_result(op, reduce_over(kind, typed_input(op), axes(op), keep(op))); };
template <Reduction kind>
constexpr auto kScan =
    [](Op op) { return typed_result(op, running(kind, typed_input(op), op["dim"].axis())); };

// Counting, unlike a maximum, has a result for an empty axis too.
Value any_equals(Op op, bool wanted) {
  const Axes over = op["dim"].is<Argument::List>() ? op["dim"].axes() : axes(op);
  const Term truth = as_type(op.x(), DType::Bool);
  const Value found = build(wanted ? truth : call(Fn::Not, {truth}), DType::I64);
  const Value count = reduce_over(Reduction::Sum, found, over, keep(op));
  return build(wanted ? is_unequal(count, 0) : is_equal(count, 0),
               op.x()->dtype == DType::U8 ? DType::U8 : DType::Bool);
}

Value variance(Op op) {
  const Argument& given = op["unbiased"].is_none() ? op["correction"] : op["unbiased"];
  return importer::variance(op.x(), axes(op), given.optional_number().value_or(1), keep(op));
}

Value log_sum_exp(Op op) {
  const Value x = build(to_float(op.x()));
  const Term peak = reduce_over(Reduction::Max, x, axes(op), true);
  const Value shift = build(where(is_less(call(Fn::Abs, {peak}), kInfinity), peak, 0));
  const Value powers = build(call(Fn::Exp, {Term(x) - shift}), ir::computed_as(x->dtype));
  const Value result =
      build(call(Fn::Log, {reduce_over(Reduction::Sum, powers, axes(op), true)}) + shift, x->dtype);
  return keep(op) ? result : squeeze(result, axes(op));
}

// The values, and where each last was.
template <Reduction kind>
constexpr auto kRunningExtreme = [](Op op) {
  const Value& x = op.x();
  if (x->rank() == 0) return std::vector{x, ir::full({}, Size(0), DType::I64)};
  const int axis = op["dim"].axis();
  const Value extremes = running(kind, x, axis);
  const Term is_latest = call(Fn::Or, {is_equal(x, extremes), is_unequal(x, x)});
  return std::vector{ir::cast(extremes, x->dtype),
                     running(Reduction::Max, build(where(is_latest, positions(x, axis), 0)), axis)};
};

template <NormKind kind>
constexpr auto kSoftmax = [](Op op) {
  const Value x = op["half_to_float"].flag() ? ir::cast(op.x(), DType::F32) : typed_input(op);
  return softmax(kind, x, op["dim"].axis());
};

}  // namespace

Table reduction_rows() {
  return {
      {"sum sum.dim_IntList", kReduce<Reduction::Sum>},
      {"mean mean.dim", kReduce<Reduction::Mean>},
      {"prod prod.dim_int", kReduce<Reduction::Product>},
      {"min amin", kReduce<Reduction::Min>},
      {"max amax", kReduce<Reduction::Max>},
      {"argmin", kReduce<Reduction::ArgMin>},
      {"argmax", kReduce<Reduction::ArgMax>},
      {"min.dim",
       [](Op op) {
         return std::vector{kReduce<Reduction::Min>(op), kReduce<Reduction::ArgMin>(op)};
       }},
      {"max.dim",
       [](Op op) {
         return std::vector{kReduce<Reduction::Max>(op), kReduce<Reduction::ArgMax>(op)};
       }},
      {"any any.dim any.dims", [](Op op) { return any_equals(op, true); }},
      {"all all.dim all.dims", [](Op op) { return any_equals(op, false); }},
      {"var var.dim var.correction", [](Op op) { return ir::cast(variance(op), op.x()->dtype); }},
      {"std std.dim std.correction",
       [](Op op) { return build(call(Fn::Sqrt, {variance(op)}), op.x()->dtype); }},
      {"var_mean var_mean.dim var_mean.correction",
       [](Op op) {
         return std::vector{ir::cast(variance(op), op.x()->dtype), kReduce<Reduction::Mean>(op)};
       }},
      {"linalg_vector_norm norm.Scalar norm.ScalarOpt_dim",
       [](Op op) {
         return vector_norm(typed_input(op), op[1].optional_number().value_or(2), axes(op), keep(op));
       }},
      {"logsumexp", log_sum_exp},
      {"cumsum", kScan<Reduction::Sum>},
      {"cumprod", kScan<Reduction::Product>},
      {"cummin", kRunningExtreme<Reduction::Min>},
      {"cummax", kRunningExtreme<Reduction::Max>},
      {"softmax.int _softmax", kSoftmax<NormKind::Softmax>},
      {"log_softmax.int _log_softmax", kSoftmax<NormKind::LogSoftmax>},
  };
}

}  // namespace ingot::importer
