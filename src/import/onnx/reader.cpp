#include <algorithm>
#include <unordered_set>

#include "import/onnx/table.h"

namespace ingot::importer::onnx {
namespace {

// The name of an input of the graph that reaches x, or null.
const std::string* input_behind(const Value& x) {
  std::unordered_set<const ir::Node*> seen;
  for (std::vector<const ir::Node*> stack{x.get()}; !stack.empty();) {
    const ir::Node* node = stack.back();
    stack.pop_back();
    if (const auto* input = node->as<ir::op::Input>()) return &input->name;
    for (const Value& operand : node->inputs) {
      if (seen.insert(operand.get()).second) stack.push_back(operand.get());
    }
  }
  return nullptr;
}

}  // namespace

const Argument& Reader::input(int position) const {
  return position < std::ssize(node.inputs) ? node.inputs[position] : kNone;
}

std::vector<Value> Reader::tensors() const {
  return transformed(node.inputs, [&](const Argument& each) { return each.tensor(); });
}

Elements Reader::elements(int position) const {
  if (!has(position)) return {};
  const Value& x = (*this)[position];
  if (const Elements* elements = contents_.read(x)) return *elements;
  if (const std::string* name = input_behind(x)) {
    refuse(
        "its input {} must be known when compiling, but depends on the data of the model's input '{}'; make "
        "that an initializer, or compute it from shapes",
        position, *name);
  }
  refuse(
      "its input {}, {}{}, must be known when compiling, but is not simple arithmetic on sizes and small "
      "constants; make the dimensions that it depends on static, or store it as an initializer",
      position, x->dtype, x->shape);
}

Shape Reader::sizes(int position) const {
  return transformed(elements(position), [&](const Number& element) {
    const std::optional<Size> size = as_whole(element);
    if (!size) refuse("its input {} must hold whole numbers", position);
    return *size;
  });
}

Integers Reader::integers(int position) const {
  return transformed(sizes(position), [&](const Size& size) {
    if (!size.is_constant())
      refuse("its input {} holds {}, which must not vary; make that static", position, size);
    return size.constant();
  });
}

std::vector<double> Reader::numbers(int position) const {
  return transformed(elements(position), [&](const Number& element) {
    const std::optional<double> value = as_constant(element);
    if (!value) refuse("its input {} must not vary with the dimensions; make those static", position);
    return *value;
  });
}

std::optional<Number> Reader::known(int position) const {
  const Elements* elements = contents_.peek((*this)[position]);
  return elements != nullptr && elements->size() == 1 ? std::optional(elements->front()) : std::nullopt;
}

std::optional<double> Reader::uniform(int position) const {
  const std::optional<Number> number = contents_.uniform((*this)[position]);
  return number ? as_constant(*number) : std::nullopt;
}

std::optional<Reader> Reader::dequantizer_of(const Value& x) const {
  const auto found = origins_.dequantizers.find(x);
  if (found == origins_.dequantizers.end()) return std::nullopt;
  return Reader(found->second, contents_, origins_);
}

const Argument& Reader::attribute(std::string_view name) const {
  const auto found = node.attributes.find(name);
  return found == node.attributes.end() ? kNone : found->second;
}

int64_t Reader::integer(std::string_view name, int64_t fallback) const {
  return has(name) ? attribute(name).integer() : fallback;
}

int64_t Reader::positive(std::string_view name, int64_t fallback) const {
  const int64_t value = integer(name, fallback);
  if (value < 1 || value > INT32_MAX) refuse("{} is {}; it must be positive and below 2^31", name, value);
  return value;
}

double Reader::number(std::string_view name, double fallback) const {
  return attribute(name).optional_number().value_or(fallback);
}

bool Reader::flag(std::string_view name, bool fallback) const {
  const int64_t value = integer(name, fallback ? 1 : 0);
  if (value != 0 && value != 1) refuse("{} is {}; it must be 0 or 1", name, value);
  return value == 1;
}

DType Reader::dtype(std::string_view name, DType fallback) const {
  return integer(name, 0) == 0 ? fallback : dtype_of(integer(name, 0));
}

std::string_view Reader::choice(std::string_view name,
                                std::initializer_list<std::string_view> choices) const {
  if (!has(name)) return *choices.begin();
  const std::string& given = attribute(name).text();
  if (!contains(choices, given))
    refuse("{} is '{}'; Ingot supports {}", name, given, join({choices.begin(), choices.end()}, ", "));
  return given;
}

Integers Reader::each(std::string_view name, size_t count, int64_t least) const {
  const Integers values = has(name) ? attribute(name).integers() : Integers(count, least);
  const auto is_wrong = [&](int64_t value) { return value < least || value > INT32_MAX; };
  if (values.size() != count || std::ranges::any_of(values, is_wrong))
    refuse("{} is {}; it must be {} integers of at least {}", name, values, count, least);
  return values;
}

int Reader::axis(int64_t fallback) const { return axis_of(x(), integer("axis", fallback)); }

Axes Reader::axes(int position, int rank) const {
  const Integers given = has("axes") ? attribute("axes").integers() : integers(position);
  Axes axes;
  for (const int64_t each : given) {
    const int axis = ir::resolve_axis(each, rank);
    if (contains(axes, axis)) refuse("the axes {} repeat", given);
    axes.push_back(axis);
  }
  return axes;
}

void Reader::check_precision(std::string_view name) const {
  const DType wanted = dtype(name, DType::F32), used = ir::computed_as(x()->dtype);
  if (!is_float(wanted) || wanted > used)
    refuse("{} is {}, but Ingot computes {} in {}; cast the input", name, wanted, x()->dtype, used);
}

void Reader::check_saturation(DType result) const {
  if (result == DType::F8 && !flag("saturate", true))
    refuse("saturate is 0, but Ingot clips what float8e4m3fn cannot hold; export with saturate=1");
}

const Value& with_rank(const Value& x, int rank, bool or_more) {
  if (or_more ? x->rank() < rank : x->rank() != rank)
    refuse("expected a tensor of {}{} dimensions, not {}", or_more ? "at least " : "", rank, x->shape);
  return x;
}

}  // namespace ingot::importer::onnx
