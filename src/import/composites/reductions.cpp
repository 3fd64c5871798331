#include <cmath>

#include "import/composites/composites.h"

namespace ingot::importer {
namespace {

Value widened(const Value& x) { return is_float(x->dtype) ? x : ir::cast(x, DType::I64); }

// A sum of halves may not fit their range, though what is made of it does.
Value unrounded(const Value& x) { return stored_as(x, ir::computed_as(x->dtype)); }

Value drop_unless(bool keep_dims, const Value& x, const Axes& axes) {
  return keep_dims ? x : squeeze(x, axes);
}

}  // namespace

Value reduce_over(Reduction kind, const Value& x, const Axes& axes, bool keep_dims) {
  if (x->rank() == 0) return ir::reshape(reduce_over(kind, ir::reshape(x, {1}), {0}, true), {});
  if (kind >= Reduction::Min) {
    for (const int axis : axes) {
      require(at_least(size_of(x, axis), 1), formatted("{} >= 1 for its {}", size_of(x, axis), kind));
    }
  }
  const bool accumulates = kind == Reduction::Sum || kind == Reduction::Product;
  return drop_unless(keep_dims, ir::reduce(kind, accumulates ? widened(x) : x, axes), axes);
}

Value running(Reduction kind, const Value& x, int axis) {
  return x->rank() == 0 ? widened(x) : ir::scan(kind, widened(x), axis);
}

// In two passes: a plain sum of squares cancels badly where the mean is large.
Value variance(const Value& x, const Axes& axes, double correction, bool keep_dims) {
  Size count = 1;
  for (const int axis : axes) count = count * size_of(x, axis);
  const DType dtype = ir::computed_as(x->dtype);
  const Term deviation = Term(x) - unrounded(ir::reduce(Reduction::Mean, x, axes));
  const Value squares = ir::reduce(Reduction::Sum, build(deviation * deviation, dtype), axes);
  return drop_unless(keep_dims, build(squares / maximum(as_type(count, dtype) - correction, 0)), axes);
}

Value vector_norm(const Value& x, double order, const Axes& axes, bool keep_dims) {
  const Term magnitude = call(Fn::Abs, {x});
  if (std::isinf(order)) {
    return reduce_over(order > 0 ? Reduction::Max : Reduction::Min, build(magnitude), axes, keep_dims);
  }
  const Term each = order == 0 ? is_unequal(x, 0) : power(order == 2 ? x : magnitude, order);
  const Value sum = ir::reduce(Reduction::Sum, build(each, ir::computed_as(x->dtype)), axes);
  return drop_unless(keep_dims, build(order == 0 ? sum : power(sum, 1 / order), x->dtype), axes);
}

}  // namespace ingot::importer
