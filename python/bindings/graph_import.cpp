// What front ends need to transcribe a foreign graph.

#include "bindings.h"
#include "import/aten/aten.h"
#include "import/onnx/onnx.h"

namespace ingot::python {
namespace {

using importer::Argument;

// A type as an operator's argument, where a string would be ambiguous.
struct TypeArgument {
  DType dtype;
};

Argument to_argument(nb::handle object) {
  if (object.is_none()) return {};
  if (nb::isinstance<nb::bool_>(object)) return {nb::cast<bool>(object)};
  if (nb::isinstance<nb::float_>(object)) return {nb::cast<double>(object)};
  if (nb::isinstance<nb::str>(object)) return {nb::cast<std::string>(object)};
  if (nb::isinstance<Value>(object)) return {nb::cast<const Value&>(object).ir()};
  if (nb::isinstance<TypeArgument>(object)) return {nb::cast<TypeArgument>(object).dtype};
  if (nb::isinstance<nb::list>(object)) return {transformed(nb::borrow<nb::list>(object), to_argument)};
  Size size;
  if (!nb::try_cast(object, size)) fail(ErrorKind::Compile, "{} is not supported", nb::repr(object).c_str());
  return {size};
}

nb::object from_result(const Argument& result) {
  if (result.is_none()) return nb::none();
  if (result.is<ir::Value>()) return nb::cast(Value(result.tensor()));
  return nb::cast(transformed(result.list(), from_result));
}

nb::object add_aten(Graph& graph, const std::string& name, const nb::dict& arguments,
                    const std::string& layer) {
  importer::Operation operation{name, {}, layer};
  for (const auto& [key, value] : arguments)
    operation.arguments.emplace_back(nb::cast<std::string>(key), to_argument(value));
  return from_result(import_aten(graph.ir(), operation));
}

Value add_input(Graph& graph, const std::string& name, const std::string& dtype, const Shape& shape,
                std::vector<int> order) {
  if (std::ranges::is_sorted(order)) order.clear();
  return Value(graph.ir().inputs.emplace_back(ir::input(name, parse_dtype(dtype), shape, order)));
}

// Returns the padded stand-in that the model reads in place of `values`, which is an input, as `offsets` is.
Value add_jagged(Graph& graph, const Value& values, const Value& offsets, const Size& length) {
  Shape shape = values.ir()->shape;
  graph.ir().jagged = {length.symbols().at(0), shape.at(0), offsets.ir()};
  shape[0] = length;
  shape.insert(shape.begin(), offsets.ir()->shape.at(0) - 1);
  return Value(ir::input(values.ir()->as<ir::op::Input>()->name, values.ir()->dtype, shape, {}));
}

Value add_weight(Graph& graph, const std::vector<std::string>& names, const std::string& dtype,
                 const std::vector<int64_t>& shape, bool swappable, nb::handle value) {
  const ir::Weight weight{names, parse_dtype(dtype), shape, swappable,
                          value.is_none() ? HostTensor{} : to_host_tensor(value)};
  return Value(ir::weight(graph.ir().weights.emplace_back(weight)));
}

// `first` is a weight, or null for zeros.
Value add_state(Graph& graph, const std::string& name, const std::string& dtype, const Shape& shape,
                const Value* first) {
  graph.ir().states.push_back({ir::input(name, parse_dtype(dtype), shape), nullptr,
                               first != nullptr ? first->ir()->as<ir::op::Weight>()->name : ""});
  return Value(graph.ir().states.back().now);
}

void update_state(Graph& graph, const Value& state, const Value& next) {
  const ir::Value& now = state.ir();
  const ir::Scope scope(graph.ir(), now->as<ir::op::Input>()->name);
  // Another shape is left for the verifier to name.
  const bool is_alike = next.ir()->rank() == now->rank() && product(now->shape) == product(next.ir()->shape);
  std::ranges::find(graph.ir().states, now, &ir::State::now)->next =
      is_alike ? ir::conform(next.ir(), now->shape) : next.ir();
}

Value conform(Graph& graph, const Value& x, const Shape& shape, const std::string& layer) {
  const ir::Scope scope(graph.ir(), layer);
  return Value(ir::conform(x.ir(), shape));
}

// DLPack cannot carry NumPy's bfloat16, so all of ONNX's tensors come as bytes.
HostTensor from_bytes(nb::handle bytes, int64_t type, const std::vector<int64_t>& shape) {
  const HostTensor given = to_host_tensor(bytes), tensor{importer::onnx::dtype_of(type), shape, given.data};
  if (tensor.bytes() != given.bytes())
    fail(ErrorKind::File, "{} bytes do not make a {}{}", given.bytes(), tensor.dtype, shape);
  return tensor;
}

void bind_onnx(nb::module_& module) {
  using importer::onnx::Importer;
  module.def("onnx_operators", &importer::onnx::supported_operators);
  module.def("onnx_dtype", [](int64_t type) { return to_string(importer::onnx::dtype_of(type)); });
  module.def("parse_size", [](const Graph& graph, const std::string& text) {
    return parse_size(text, graph.ir().symbols);
  });
  nb::class_<Importer>(module, "OnnxImporter")
      .def(
          "__init__", [](Importer* self, Graph& graph) { new (self) Importer(graph.ir()); },
          nb::keep_alive<1, 2>())
      .def("add_tensor",
           [](Importer& self, const std::string& name, int64_t type, const std::vector<int64_t>& shape,
              nb::handle bytes, bool is_initializer) {
             const HostTensor tensor = from_bytes(bytes, type, shape);
             return Value(is_initializer ? self.add_initializer(name, tensor)
                                         : self.add_constant(name, tensor));
           })
      .def("add_nibbles",
           [](Importer& self, const std::string& name, const std::vector<int64_t>& shape, nb::handle bytes,
              bool is_signed) {
             return Value(self.add_nibbles(name, to_host_tensor(bytes), shape, is_signed));
           })
      .def("add",
           [](Importer& self, const std::string& type, int version, const nb::list& inputs,
              const nb::dict& attributes, const std::vector<bool>& outputs, const std::string& layer) {
             importer::onnx::Node node{type, version, to_argument(inputs).list(), {}, outputs, layer};
             for (const auto& [key, value] : attributes)
               node.attributes[nb::cast<std::string>(key)] = to_argument(value);
             return from_result({self.add(node)});
           })
      .def("settle",
           [](Importer& self, nb::handle x, bool guarded, const std::string& layer) {
             return self.settle(to_argument(x).tensor(), guarded, layer);
           })
      .def("finish", &Importer::finish);
}

nb::object add_conditional(Graph& graph, const Value& condition, const nb::callable& then,
                           const nb::callable& otherwise, const nb::list& outer, const std::string& layer) {
  const ir::Scope scope(graph.ir(), layer);
  const auto branch = [](const nb::callable& build) {
    return [&build] { return to_argument(build()).tensors(); };
  };
  return from_result(importer::as_argument(
      importer::either(condition.ir(), branch(then), branch(otherwise), to_argument(outer).tensors())));
}

void bind_condition(nb::module_& module) {
  nb::class_<Condition>(module, "Condition")
      .def_prop_ro("always", &Condition::always)
      .def_ro("margin", &Condition::margin)
      .def("__invert__", [](const Condition& a) { return !a; })
      .def("__and__", [](const Condition& a, const Condition& b) { return a & b; })
      .def("__or__", [](const Condition& a, const Condition& b) { return a | b; });
  module.def("at_least", &at_least);
  module.def("largest", [](const Size& size) { return size.max(); });
  module.def("minimum", [](const Size& a, const Size& b) { return min(a, b); });
  module.def("maximum", [](const Size& a, const Size& b) { return max(a, b); });
}

}  // namespace

void bind_import(nb::module_& module) {
  bind_condition(module);
  bind_onnx(module);
  nb::class_<TypeArgument>(module, "DType").def("__init__", [](TypeArgument* self, const std::string& name) {
    new (self) TypeArgument{parse_dtype(name)};
  });
  module.def("supports_aten", &importer::supports_aten);
  module.def("aten_names", &importer::aten_names);
  module.def("add_aten", &add_aten);
  module.def("add_conditional", &add_conditional);
  module.def("add_input", &add_input);
  module.def("add_jagged", &add_jagged);
  module.def("add_weight", &add_weight, "graph"_a, "names"_a, "dtype"_a, "shape"_a, "swappable"_a,
             "value"_a.none());
  module.def("add_state", &add_state, "graph"_a, "name"_a, "dtype"_a, "shape"_a, "first"_a.none());
  module.def("update_state", &update_state);
  module.def("ignore_padded_queries", [](Graph& graph) { graph.ir().ignores_padded_queries = true; });
  module.def("guards_of",
             [](const Graph& graph) { return transformed(graph.ir().guards, std::mem_fn(&Guard::text)); });
  module.def("add_guard", [](Graph& graph, const Condition& condition, const std::string& text) {
    ir::add_guard(graph.ir(), {condition, text});
  });
  module.def("set_example",
             [](Graph& graph, const Size& size, int64_t value) { ir::set_example(graph.ir(), size, value); });
  module.def("conform", &conform);
}

}  // namespace ingot::python
