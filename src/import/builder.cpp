// The public ingot::Graph, over the composites.

#include "base/overloaded.h"
#include "import/composites/composites.h"
#include "ingot/graph.h"

namespace ingot {

using ir::Fn, ir::Term;

namespace {

importer::Sliding square(int64_t size, int64_t stride, int64_t padding) {
  if (2 * padding > size)
    fail(ErrorKind::Compile, "padding {} is more than half a window of {}", padding, size);
  return {{stride, stride}, {1, 1}, {padding, padding}, {padding, padding}};
}

}  // namespace

struct Graph::State {
  ir::Graph graph;
  std::string layer;

  // Builds what `composite` makes of the arguments, once they have the importer's types.
  template <class Composite, class... Args>
  Value operator()(const Composite& composite, const Args&... arguments) {
    const ir::Scope scope(graph, layer);
    return Value(ir::build(composite(inner(arguments)...)));
  }

  Value unary(Fn fn, const Value& x) {
    return (*this)([&](const Term& term) { return ir::call(fn, {term}); }, x);
  }

  Value binary(Fn fn, const Operand& a, const Operand& b) {
    return (*this)([&](const Term& left, const Term& right) { return ir::call(fn, {left, right}); }, a, b);
  }

  Value declare(ir::Weight weight) {
    for (const ir::Weight& other : graph.weights) {
      if (other.names == weight.names) fail(ErrorKind::Compile, "two weights are named '{}'", other.names[0]);
    }
    Value value(ir::weight(weight));
    graph.weights.push_back(std::move(weight));
    return value;
  }

  template <class T>
  static const T& inner(const T& argument) {
    return argument;
  }
  static ir::Value inner(const Value& x) { return x.ir(); }
  static ir::Value inner(const Optional& x) { return x ? x->ir() : nullptr; }
  static Term inner(const Operand& x) {
    return std::visit(Overloaded{[](const Value& value) { return Term(value.ir()); },
                                 [](int64_t integer) { return Term(Size(integer)); },
                                 [](const auto& number) { return Term(number); }},
                      x);
  }
};

DType Value::dtype() const { return node_->dtype; }
const Shape& Value::shape() const { return node_->shape; }

Graph::Graph() : state_(std::make_unique<State>()) {}
Graph::Graph(const Graph& other) : state_(std::make_unique<State>(*other.state_)) {}
Graph::~Graph() = default;

Graph& Graph::operator=(const Graph& other) {
  if (this != &other) *state_ = *other.state_;
  return *this;
}

const ir::Graph& Graph::ir() const { return state_->graph; }
ir::Graph& Graph::ir() { return state_->graph; }
std::string to_string(const Graph& graph) { return to_string(graph.ir()); }

Size Graph::dim(const std::string& name, int64_t min, int64_t max) {
  const Symbol symbol{name, min, max};
  Size size(symbol);
  for (const Symbol& other : ir().symbols) {
    if (other.name == name) fail(ErrorKind::Compile, "two dimensions are named '{}'", name);
  }
  if (!size.is_constant()) ir().symbols.push_back(symbol);
  return size;
}

Value Graph::input(const std::string& name, DType dtype, const Shape& shape) {
  return Value(ir().inputs.emplace_back(ir::input(name, dtype, shape)));
}

Value Graph::weight(const std::string& name, const HostTensor& value) {
  return state_->declare({{name}, value.dtype, value.shape, true, value});
}

Value Graph::weight(const std::string& name, DType dtype, const std::vector<int64_t>& shape) {
  return state_->declare({{name}, dtype, shape});
}

void Graph::output(const std::string& name, const Value& value) {
  ir().outputs.push_back({name, value.ir()});
}
void Graph::set_layer(const std::string& name) { state_->layer = name; }

Value Graph::add(const Operand& a, const Operand& b) { return state_->binary(Fn::Add, a, b); }
Value Graph::sub(const Operand& a, const Operand& b) { return state_->binary(Fn::Sub, a, b); }
Value Graph::mul(const Operand& a, const Operand& b) { return state_->binary(Fn::Mul, a, b); }
Value Graph::div(const Operand& a, const Operand& b) { return (*state_)(std::divides<>(), a, b); }
Value Graph::equal(const Operand& a, const Operand& b) { return state_->binary(Fn::Equal, a, b); }
Value Graph::less(const Operand& a, const Operand& b) { return state_->binary(Fn::Less, a, b); }

Value Graph::where(const Value& condition, const Operand& then, const Operand& otherwise) {
  return (*state_)(ir::where, condition, then, otherwise);
}

Value Graph::cast(const Value& x, DType dtype) { return (*state_)(ir::cast, x, dtype); }

Value Graph::relu(const Value& x) { return state_->binary(Fn::Max, x, int64_t{0}); }
Value Graph::gelu(const Value& x) { return state_->unary(Fn::Gelu, x); }
Value Graph::silu(const Value& x) { return (*state_)(importer::silu, x); }
Value Graph::sigmoid(const Value& x) { return state_->unary(Fn::Sigmoid, x); }
Value Graph::tanh(const Value& x) { return state_->unary(Fn::Tanh, x); }
Value Graph::exp(const Value& x) { return state_->unary(Fn::Exp, x); }
Value Graph::log(const Value& x) { return state_->unary(Fn::Log, x); }
Value Graph::sqrt(const Value& x) { return state_->unary(Fn::Sqrt, x); }

Value Graph::arange(const Size& length) {
  return (*state_)([&] { return importer::arange(Size(0), length, Size(1), DType::I64); });
}

Value Graph::reshape(const Value& x, const Shape& shape) { return (*state_)(importer::reshape_to, x, shape); }
Value Graph::permute(const Value& x, const std::vector<int>& order) {
  return (*state_)(ir::permute, x, order);
}

Value Graph::slice(const Value& x, int axis, const std::optional<Size>& start, const std::optional<Size>& end,
                   int64_t step) {
  return (*state_)(importer::slice_between, x, axis, start, end, step);
}

Value Graph::concat(const std::vector<Value>& parts, int axis) {
  return (*state_)(importer::concatenate, transformed(parts, std::mem_fn(&Value::ir)), axis);
}

Value Graph::embedding(const Value& indices, const Value& table) {
  return (*state_)(ir::gather, table, std::vector{indices.ir()}, false);
}

Value Graph::sum(const Value& x, const std::vector<int>& axes, bool keep_dims) {
  return (*state_)(importer::reduce_over, ir::Reduction::Sum, x, axes, keep_dims);
}

Value Graph::mean(const Value& x, const std::vector<int>& axes, bool keep_dims) {
  return (*state_)(importer::reduce_over, ir::Reduction::Mean, x, axes, keep_dims);
}

Value Graph::max(const Value& x, const std::vector<int>& axes, bool keep_dims) {
  return (*state_)(importer::reduce_over, ir::Reduction::Max, x, axes, keep_dims);
}

Value Graph::argmax(const Value& x, int axis, bool keep_dims) {
  return (*state_)(importer::reduce_over, ir::Reduction::ArgMax, x, std::vector{axis}, keep_dims);
}

Value Graph::softmax(const Value& x, int axis) {
  return (*state_)(importer::softmax, importer::NormKind::Softmax, x, axis);
}

Value Graph::layer_norm(const Value& x, const Optional& weight, const Optional& bias, double epsilon) {
  return (*state_)(importer::layer_norm, importer::NormKind::Standard, x, 1, weight, bias, epsilon);
}

Value Graph::rms_norm(const Value& x, const Optional& weight, double epsilon) {
  return (*state_)(importer::layer_norm, importer::NormKind::Rms, x, 1, weight, nullptr, epsilon);
}

Value Graph::group_norm(const Value& x, int64_t groups, const Optional& weight, const Optional& bias,
                        double epsilon) {
  return (*state_)(importer::group_norm, x, groups, weight, bias, epsilon);
}

Value Graph::batch_norm(const Value& x, const Value& mean, const Value& variance, const Optional& weight,
                        const Optional& bias, double epsilon) {
  return (*state_)(importer::batch_norm, x, mean, variance, weight, bias, epsilon);
}

Value Graph::matmul(const Value& a, const Value& b) { return (*state_)(importer::matrix_product, a, b); }

Value Graph::linear(const Value& x, const Value& weight, const Optional& bias) {
  return (*state_)(importer::linear, x, weight, bias);
}

Value Graph::conv2d(const Value& x, const Value& weight, const Optional& bias,
                    const ConvolutionOptions& options) {
  const auto both = [](const std::array<int64_t, 2>& pair) { return importer::Integers{pair[0], pair[1]}; };
  const importer::Sliding sliding{both(options.stride), both(options.dilation), both(options.padding),
                                  both(options.padding)};
  return (*state_)(importer::convolution, x, weight, bias, sliding, options.groups);
}

Value Graph::max_pool2d(const Value& x, int64_t size, int64_t stride, int64_t padding) {
  return (*state_)(importer::max_pool, x, importer::Integers{size, size}, square(size, stride, padding),
                   false);
}

Value Graph::avg_pool2d(const Value& x, int64_t size, int64_t stride, int64_t padding) {
  return (*state_)(importer::average_pool, x, importer::Integers{size, size}, square(size, stride, padding),
                   false, true, std::nullopt);
}

Value Graph::attention(const Value& q, const Value& k, const Value& v, const Optional& mask, bool causal,
                       std::optional<double> scale) {
  return (*state_)(importer::scaled_attention, q, k, v, mask, causal, scale);
}

}  // namespace ingot
