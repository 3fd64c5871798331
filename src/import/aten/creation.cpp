// Tensors made from numbers. Where PyTorch would choose the type by default, the front end passes its choice.
#include <cmath>

#include "import/aten/table.h"

namespace ingot::importer {
namespace {

DType dtype(Op op) { return op["dtype"].dtype_or(op[0].is<Value>() ? op.x()->dtype : DType::F32); }

Value filled(Op op, const Term& value) {
  const Shape shape = op["size"].is_none() ? op.x()->shape : op["size"].sizes();
  return ir::broadcast(build(value, dtype(op)), not_negative(shape));
}

// Floats that are whole count as integers, so that `arange(0.0, length)` may have a dynamic length.
std::optional<Size> whole(const Argument& argument) {
  if (!argument.is<double>()) return argument.size();
  const double number = argument.number();
  if (number != std::floor(number) || std::abs(number) > 0x1p53) return std::nullopt;
  return static_cast<int64_t>(number);
}

Value arange(Op op) {
  const Argument start = op["start"].is_none() ? Argument{Size(0)} : op["start"];
  const Argument step = op["step"].is_none() ? Argument{Size(1)} : op["step"];
  const auto first = whole(start), last = whole(op["end"]), stride = whole(step);
  if (first && last && stride) return importer::arange(*first, *last, *stride, dtype(op));
  return importer::arange(start.number(), op["end"].number(), step.number(), dtype(op));
}

// Each half counts from its own end, so that both ends are exact. For integers the ends are truncated first.
Value linspace(Op op) {
  const DType type = dtype(op), wide = is_float(type) ? ir::computed_as(type) : DType::F64;
  const auto limit = [&](const Term& given) {
    return as_type(is_float(type) ? given : as_type(given, type), wide);
  };
  const Size count = op["steps"].size();
  const Term start = limit(op["start"].term()), end = limit(op["end"].term()), i = ir::iota(count);
  const Term step = (end - start) / max(count - 1, 1);
  const Term rising = start + step * as_type(i, wide),
             falling = end - step * as_type(Term(count - 1) - i, wide);
  return build(where(is_less(i, max(floor_div(count, 2), 1)), rising, falling), type);
}

Value eye(Op op) {
  const Size rows = op["n"].size(), columns = op["m"].optional_size().value_or(rows);
  return build(is_equal(along(ir::iota(rows), 0, 2), ir::iota(columns)), dtype(op));
}

}  // namespace

Table creation_rows() {
  return {
      {"zeros zeros_like new_zeros zero empty.memory_format empty_like new_empty empty_strided",
       [](Op op) { return filled(op, Term::boolean(false)); }},
      {"ones ones_like new_ones", [](Op op) { return filled(op, Term::boolean(true)); }},
      {"full full_like new_full", [](Op op) { return filled(op, op["fill_value"].term()); }},
      {"fill.Scalar fill.Tensor", [](Op op) { return filled(op, op["value"].term()); }},
      {"scalar_tensor", [](Op op) { return build(op[0].term(), dtype(op)); }},
      {"arange arange.start arange.start_step", arange},
      {"linspace linspace.Tensor_Tensor linspace.Tensor_Scalar linspace.Scalar_Tensor", linspace},
      {"eye eye.m", eye},
  };
}

}  // namespace ingot::importer
