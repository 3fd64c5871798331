#pragma once

#include <functional>

#include "import/onnx/onnx.h"

namespace ingot::importer::onnx {

// What a row sees of its node. Inputs go by position and attributes by name. Each accessor refuses what is
// absent or of another kind.
class Reader {
 public:
  Reader(const Node& node, Contents& contents, const Origins& origins)
      : node(node), contents_(contents), origins_(origins) {}

  const Argument& input(int position) const;
  bool has(int position) const { return !input(position).is_none(); }
  const Value& operator[](int position) const { return input(position).tensor(); }
  const Value& x() const { return (*this)[0]; }
  Value optional(int position) const { return input(position).tensor_or_null(); }
  std::vector<Value> tensors() const;
  bool wants(size_t output) const { return output < node.outputs.size() && node.outputs[output]; }

  // An input's elements, which must be known at import. An absent one has none.
  Elements elements(int position) const;
  Shape sizes(int position) const;
  Integers integers(int position) const;
  std::vector<double> numbers(int position) const;
  Size size(int position) const { return only(sizes(position), position); }
  int64_t integer(int position) const { return only(integers(position), position); }
  double number(int position) const { return only(numbers(position), position); }
  // For shortcuts: an input's one element, if that is known without fixing a weight.
  std::optional<Number> known(int position) const;
  // The number that fills an input, if one does. A weight of any size is then fixed at it.
  std::optional<double> uniform(int position) const;

  // Whether an input is of 4 bits in the model. It is int8 or uint8 here.
  bool has_nibbles(int position) const { return origins_.nibbles.contains((*this)[position]); }
  std::optional<Reader> dequantizer_of(const Value& x) const;  // the DequantizeLinear that made it

  const Argument& attribute(std::string_view name) const;
  bool has(std::string_view name) const { return !attribute(name).is_none(); }
  int64_t integer(std::string_view name, int64_t fallback) const;
  int64_t positive(std::string_view name, int64_t fallback = 0) const;
  double number(std::string_view name, double fallback) const;
  bool flag(std::string_view name, bool fallback = false) const;
  DType dtype(std::string_view name, DType fallback) const;
  // One of `choices`, the first by default.
  std::string_view choice(std::string_view name, std::initializer_list<std::string_view> choices) const;
  // `count` integers of at least `least`, which is also their default.
  Integers each(std::string_view name, size_t count, int64_t least) const;
  int axis(int64_t fallback) const;  // the attribute, as an axis of input 0 from the start
  // The attribute of older versions or this input, as distinct axes from the start.
  Axes axes(int position, int rank) const;
  // Statistics and softmax are fp32 or the type of input 0, whichever is wider. Refuses a wish for more.
  void check_precision(std::string_view name) const;
  void check_saturation(DType result) const;  // a conversion to a float of 8 bits always saturates

  const Node& node;

 private:
  template <class T>
  T only(const std::vector<T>& values, int position) const {
    if (values.size() != 1) refuse("its input {} must have one element, not {}", position, values.size());
    return values[0];
  }

  Contents& contents_;
  const Origins& origins_;
};

using Op = const Reader&;

inline Argument::List as_outputs(const Argument& only) { return {only}; }
inline Argument::List as_outputs(const Value& value) { return {as_argument(value)}; }
inline Argument::List as_outputs(const Term& term) { return {as_argument(term)}; }
inline Argument::List as_outputs(const std::vector<Value>& values) { return as_argument(values).list(); }

// Operators and the attributes that they may have, both separated by spaces, and a function that imports
// them.
struct Row {
  template <class Import>
  Row(std::string_view name, std::string_view attributes, Import import)
      : name(name), attributes(attributes), run([import](Op op) { return as_outputs(import(op)); }) {}

  std::string_view name, attributes;
  std::function<Argument::List(Op)> run;
};

using Table = std::vector<Row>;

Table pointwise_rows();
Table shape_rows();
Table creation_rows();
Table indexing_rows();
Table reduction_rows();
Table layer_rows();
Table window_rows();
Table resize_rows();
Table attention_rows();
Table recurrent_rows();
Table quantized_rows();
Table quantized_weight_rows();
Table detection_rows();
Table sequence_rows();

// What several tables use.
const Value& with_rank(const Value& x, int rank, bool or_more = false);
Value convolve(Op op, Value x, const Value& weight, const Value& bias);  // by the attributes of Conv

}  // namespace ingot::importer::onnx
