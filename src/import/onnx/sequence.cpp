// Sequences and optionals exist only at import, so their lengths and the places in them must be known.
#include "import/onnx/table.h"

namespace ingot::importer::onnx {
namespace {

Argument::List sequence(Op op) {
  if (!op.input(0).is<Argument::List>()) refuse("its input 0 must be a sequence");
  return op.input(0).list();
}

// `last` is the greatest place allowed, and the default.
int64_t place_in(Op op, int position, int64_t length, int64_t last) {
  const int64_t place = op.has(position) ? op.integer(position) : last;
  if (place < -length || place > last) refuse("there is no place {} in a sequence of {}", place, length);
  return place < 0 ? place + length : place;
}

Argument element(Op op) {
  const Argument::List list = sequence(op);
  return list[place_in(op, 1, std::ssize(list), std::ssize(list) - 1)];
}

Argument inserted(Op op) {
  Argument::List list = sequence(op);
  list.insert(list.begin() + place_in(op, 2, std::ssize(list), std::ssize(list)), Argument{op[1]});
  return {list};
}

Argument erased(Op op) {
  Argument::List list = sequence(op);
  list.erase(list.begin() + place_in(op, 1, std::ssize(list), std::ssize(list) - 1));
  return {list};
}

Argument split_to_sequence(Op op) {
  const int axis = op.axis(0);
  if (op.has(1) && op[1]->rank() > 0) return as_argument(split(op.x(), axis, op.sizes(1)));
  const Size length = op.has(1) ? op.size(1) : 1;
  require(at_least(length, 1), formatted("parts of {} >= 1", length));
  std::vector<Value> parts = split_every(op.x(), axis, length);
  if (!op.has(1) && !op.flag("keepdims", true)) {
    for (Value& part : parts) part = squeeze(part, {axis});
  }
  return as_argument(parts);
}

Value concat_from_sequence(Op op) {
  const std::vector<Value> parts = Argument{sequence(op)}.tensors();
  if (parts.empty()) refuse("the sequence is empty");
  if (!op.flag("new_axis")) return concatenate(parts, axis_of(parts[0], op.integer("axis", 0)));
  return stack(parts, ir::resolve_axis(op.integer("axis", 0), parts[0]->rank() + 1));
}

Argument optional_element(Op op) {
  if (!op.has(0)) refuse("its input is empty");
  return op.input(0);
}

}  // namespace

Table sequence_rows() {
  return {
      {"SequenceEmpty", "dtype", [](Op /*op*/) { return Argument{Argument::List{}}; }},
      {"SequenceConstruct", "", [](Op op) { return as_argument(op.tensors()); }},
      {"SequenceLength", "", [](Op op) { return ir::full({}, Size(std::ssize(sequence(op))), DType::I64); }},
      {"SequenceAt", "", element},
      {"SequenceInsert", "", inserted},
      {"SequenceErase", "", erased},
      {"SplitToSequence", "axis keepdims", split_to_sequence},
      {"ConcatFromSequence", "axis new_axis", concat_from_sequence},
      {"OptionalHasElement", "", [](Op op) { return Term::boolean(op.has(0)); }},
      {"OptionalGetElement", "", optional_element},
  };
}

}  // namespace ingot::importer::onnx
