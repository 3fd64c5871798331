// Packed tensors: conversions to and from padded ones, and pooling.
#include "import/composites/indexing.h"

namespace ingot::importer {
namespace {

Value where_rows(const Value& condition, const Value& rows, double otherwise) {
  Shape shape = condition->shape;
  shape.resize(rows->rank(), 1);
  return build(where(ir::reshape(condition, shape), rows, as_type(otherwise, rows->dtype)));
}

}  // namespace

Value checked_offsets(const Value& offsets, const Size& rows, const Size& longest) {
  if (offsets->rank() != 1 || offsets->shape[0].max() < 1 ||
      (offsets->dtype != DType::I32 && offsets->dtype != DType::I64)) {
    refuse(
        "offsets are {}{}; give a vector of int32 or int64, with one more element than there are sequences",
        offsets->dtype, offsets->shape);
  }
  require(at_least(offsets->shape[0], 1), formatted("{} >= 1", offsets->shape[0]));
  return ir::check_offsets(offsets, rows, longest);
}

Value to_padded(const Value& values, const Value& offsets, const Size& length, double padding) {
  const Value checked = checked_offsets(offsets, size_of(values, 0), length);
  const Size sequences = checked->shape[0] - 1;
  const Term row = Term(unsqueeze(ir::slice(checked, 0, 0, sequences), 1)) + ir::iota(length);
  const Value is_real = build(is_less(row, unsqueeze(ir::slice(checked, 0, 1, sequences), 1)));
  return where_rows(is_real, ir::gather(never_empty(values, 0), {build(where(is_real, row, 0))}, false),
                    padding);
}

Value from_padded(const Value& padded, const Value& offsets, const Size& tokens) {
  const Value checked = checked_offsets(offsets, tokens, size_of(padded, 1));
  require_equal(size_of(padded, 0) + 1, checked->shape[0]);
  const Value row = ir::iota(tokens), span = ir::search(checked, ir::cast(row, DType::I32));
  const Value is_real = build(call(Fn::And, {is_less(0, span), is_less(span, checked->shape[0])}));
  const Value sequence = build(where(is_real, span - Term(1), 0));
  const Value place = build(where(is_real, Term(row) - ir::gather(checked, {sequence}, false), 0));
  return where_rows(is_real, ir::gather(never_empty(never_empty(padded, 0), 1), {sequence, place}, false), 0);
}

Value pool_sequences(Reduction kind, const Value& values, const Value& offsets) {
  if (!is_float(values->dtype)) refuse("the values are {}; convert them to floats", values->dtype);
  return ir::reduce_sequences(kind, values, checked_offsets(offsets, size_of(values, 0), size_of(values, 0)));
}

}  // namespace ingot::importer
