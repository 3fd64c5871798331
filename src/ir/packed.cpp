#include "ir/packed.h"

#include "ir/build.h"
#include "ir/term.h"

namespace ingot::ir {
namespace {

// Elements come in lines of 128 bytes, and scales in vectors of 16.
Value padded_rows(const Value& x, int64_t multiple) {
  Shape after(x->rank(), 0);
  after[1] = round_up(x->shape[1], multiple) - x->shape[1];
  return after[1] == 0 ? x : pad(x, Shape(x->rank(), 0), after);
}

Value words_of(const Value& nibbles) {
  const Shape shape{nibbles->shape[0], floor_div(nibbles->shape[1], 8)};
  const Value eights = reshape(nibbles, {shape[0], shape[1], 8});
  Term word = as_type(0, DType::I32);
  for (int i = 0; i < 8; ++i)
    word = word + as_type(slice(eights, 2, i, 1), DType::I32) * (1 << op::Dequantize::shift_of(i));
  return reshape(build(word, DType::I32), shape);
}

}  // namespace

bool suits_dequantize(int64_t depth, int64_t group) {
  return group >= 32 && group % 32 == 0 && depth % group == 0 && (group == depth || 256 % group == 0);
}

Value pack_weights(const op::Dequantize& op, const Value& levels, const Value& scales,
                   const Value& zero_points, DType dtype) {
  if (!zero_points)
    return make_node(
        {op, {padded_rows(levels, 128), padded_rows(cast(scales, DType::F32), 4)}, dtype, levels->shape});
  const Shape single{scales->shape[0], scales->shape[1], 1};
  const Value pairs = concat({reshape(scales, single), reshape(cast(zero_points, scales->dtype), single)}, 2);
  return make_node({op, {padded_rows(words_of(levels), 32), padded_rows(pairs, 4)}, dtype, levels->shape});
}

}  // namespace ingot::ir
