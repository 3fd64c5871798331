#include "import/operation.h"

#include <iterator>
#include <sstream>

namespace ingot::importer {
namespace {

template <class T>
const T& expect(const Argument& argument, std::string_view expected) {
  constexpr std::array kKinds{"None",     "a boolean", "an integer", "a float",
                              "a string", "a type",    "a tensor",   "a list"};
  if (!argument.is<T>())
    refuse("an argument is {} where Ingot needs {}", kKinds.at(argument.value.index()), expected);
  return std::get<T>(argument.value);
}

}  // namespace

bool Argument::flag() const { return !is_none() && expect<bool>(*this, "a boolean"); }
Size Argument::size() const { return is<bool>() ? Size(flag() ? 1 : 0) : expect<Size>(*this, "an integer"); }

int64_t Argument::integer() const {
  if (!size().is_constant()) refuse("the argument {} is dynamic where Ingot needs a constant", size());
  return size().constant();
}

int Argument::axis() const { return static_cast<int>(integer()); }

double Argument::number() const {
  return is<Size>() || is<bool>() ? static_cast<double>(integer())
                                  : expect<double>(*this, "a constant number");
}

const std::string& Argument::text() const { return expect<std::string>(*this, "a string"); }
const Value& Argument::tensor() const { return expect<Value>(*this, "a tensor"); }

Term Argument::term() const {
  if (is<bool>()) return Term::boolean(flag());
  if (is<Size>()) return size();
  return is<double>() ? Term(number()) : Term(tensor());
}

DType Argument::dtype_or(DType fallback) const {
  return is_none() ? fallback : expect<DType>(*this, "a type");
}
Value Argument::tensor_or_null() const { return is_none() ? nullptr : tensor(); }
std::optional<Size> Argument::optional_size() const {
  return is_none() ? std::nullopt : std::optional(size());
}
std::optional<double> Argument::optional_number() const {
  return is_none() ? std::nullopt : std::optional(number());
}

Argument::List Argument::list() const {
  if (is<List>()) return std::get<List>(value);
  return is_none() ? List() : List(1, *this);
}

Shape Argument::sizes() const { return transformed(list(), std::mem_fn(&Argument::size)); }
Integers Argument::integers() const { return transformed(list(), std::mem_fn(&Argument::integer)); }
Axes Argument::axes() const { return transformed(list(), std::mem_fn(&Argument::axis)); }
std::vector<Value> Argument::tensors() const {
  return transformed(list(), std::mem_fn(&Argument::tensor_or_null));
}

Argument as_argument(const std::vector<Value>& values) {
  return {transformed(values, [](const Value& value) { return as_argument(value); })};
}

std::vector<std::string> words_of(std::string_view text) {
  std::istringstream words{std::string(text)};
  return {std::istream_iterator<std::string>(words), {}};
}

const Argument& Operation::operator[](int position) const {
  return position < std::ssize(arguments) ? arguments[position].second : kNone;
}

const Argument& Operation::operator[](std::string_view argument) const {
  for (const auto& [known, value] : arguments) {
    if (known == argument) return value;
  }
  return kNone;
}

}  // namespace ingot::importer
