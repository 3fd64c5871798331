// ingot._core.graph: the builder, which is ingot.Graph, and the sizes and values that it works with.

#include <nanobind/operators.h>

#include "base/format.h"
#include "bindings.h"

namespace ingot::python {
namespace {

nb::object to_python(const Size& size) {
  return size.is_constant() ? nb::cast(size.constant()) : nb::cast(size);
}

void bind_size(nb::module_& module) {
  nb::class_<Size>(module, "Size", "An integer expression over a graph's dimensions.")
      .def(nb::init_implicit<int64_t>())
      .def(nb::self + nb::self)
      .def(Size() + nb::self)
      .def(nb::self - nb::self)
      .def(Size() - nb::self)
      .def(nb::self * nb::self)
      .def(Size() * nb::self)
      .def(-nb::self)
      .def(nb::self == nb::self)
      .def(
          "__floordiv__", [](const Size& a, const Size& b) { return floor_div(a, b); }, nb::is_operator())
      .def(
          "__mod__", [](const Size& a, const Size& b) { return mod(a, b); }, nb::is_operator())
      .def("__hash__",
           [](const Size& a) {
             return a.is_constant() ? nb::hash(to_python(a)) : nb::hash(nb::cast(to_string(a)));
           })
      .def("__repr__", [](const Size& a) { return to_string(a); });
}

void bind_value(nb::module_& module) {
  nb::class_<Value>(module, "Value", "A tensor in a Graph.")
      .def_prop_ro("dtype", [](const Value& x) { return to_string(x.dtype()); })
      .def_prop_ro("shape",
                   [](const Value& x) { return nb::tuple(nb::cast(transformed(x.shape(), to_python))); })
      .def("__repr__", [](const Value& x) { return formatted("<Value {}{}>", x.dtype(), x.shape()); });
}

void bind_declarations(nb::class_<Graph>& type) {
  type.def("dim", &Graph::dim, "name"_a, "min"_a, "max"_a);
  type.def(
      "input",
      [](Graph& graph, const std::string& name, const std::string& dtype, const Shape& shape) {
        return graph.input(name, parse_dtype(dtype), shape);
      },
      "name"_a, "dtype"_a, "shape"_a);
  type.def(
      "weight",
      [](Graph& graph, const std::string& name, nb::handle value) {
        return graph.weight(name, to_host_tensor(value));
      },
      "name"_a, "value"_a);
  type.def(
      "unset_weight",
      [](Graph& graph, const std::string& name, const std::string& dtype, const std::vector<int64_t>& shape) {
        return graph.weight(name, parse_dtype(dtype), shape);
      },
      "name"_a, "dtype"_a, "shape"_a);
  type.def("output", &Graph::output, "name"_a, "value"_a);
  type.def("set_layer", &Graph::set_layer, "name"_a);
}

void bind_pointwise(nb::class_<Graph>& type) {
  for (const auto& [name, method] : {std::pair{"add", &Graph::add},
                                     {"sub", &Graph::sub},
                                     {"mul", &Graph::mul},
                                     {"div", &Graph::div},
                                     {"equal", &Graph::equal},
                                     {"less", &Graph::less}}) {
    type.def(name, method, "a"_a, "b"_a);
  }
  for (const auto& [name, method] : {std::pair{"relu", &Graph::relu},
                                     {"gelu", &Graph::gelu},
                                     {"silu", &Graph::silu},
                                     {"sigmoid", &Graph::sigmoid},
                                     {"tanh", &Graph::tanh},
                                     {"exp", &Graph::exp},
                                     {"log", &Graph::log},
                                     {"sqrt", &Graph::sqrt}}) {
    type.def(name, method, "x"_a);
  }
  type.def("where", &Graph::where, "condition"_a, "then"_a, "otherwise"_a);
  type.def(
      "cast",
      [](Graph& graph, const Value& x, const std::string& dtype) {
        return graph.cast(x, parse_dtype(dtype));
      },
      "x"_a, "dtype"_a);
}

void bind_shapes_and_reductions(nb::class_<Graph>& type) {
  type.def("arange", &Graph::arange, "length"_a);
  type.def("reshape", &Graph::reshape, "x"_a, "shape"_a);
  type.def("permute", &Graph::permute, "x"_a, "order"_a);
  type.def("slice", &Graph::slice, "x"_a, "axis"_a, "start"_a = nb::none(), "end"_a = nb::none(),
           "step"_a = 1);
  type.def("concat", &Graph::concat, "parts"_a, "axis"_a);
  type.def("embedding", &Graph::embedding, "indices"_a, "table"_a);
  for (const auto& [name, method] :
       {std::pair{"sum", &Graph::sum}, {"mean", &Graph::mean}, {"max", &Graph::max}}) {
    type.def(name, method, "x"_a, "axes"_a, "keep_dims"_a = false);
  }
  type.def("argmax", &Graph::argmax, "x"_a, "axis"_a, "keep_dims"_a = false);
  type.def("softmax", &Graph::softmax, "x"_a, "axis"_a = -1);
}

void bind_layers(nb::class_<Graph>& type) {
  const auto weight = "weight"_a = nb::none(), bias = "bias"_a = nb::none();
  type.def("layer_norm", &Graph::layer_norm, "x"_a, weight, bias, "epsilon"_a = 1e-5);
  type.def("rms_norm", &Graph::rms_norm, "x"_a, weight, "epsilon"_a = 1e-6);
  type.def("group_norm", &Graph::group_norm, "x"_a, "groups"_a, weight, bias, "epsilon"_a = 1e-5);
  type.def("batch_norm", &Graph::batch_norm, "x"_a, "mean"_a, "variance"_a, weight, bias, "epsilon"_a = 1e-5);
  type.def("matmul", &Graph::matmul, "a"_a, "b"_a);
  type.def("linear", &Graph::linear, "x"_a, "weight"_a, bias);
  using Pair = std::array<int64_t, 2>;
  type.def(
      "conv2d",
      [](Graph& graph, const Value& x, const Value& filter, const Graph::Optional& added, Pair stride,
         Pair padding, Pair dilation, int64_t groups) {
        return graph.conv2d(x, filter, added, {stride, padding, dilation, groups});
      },
      "x"_a, "weight"_a, bias, "stride"_a = Pair{1, 1}, "padding"_a = Pair{0, 0}, "dilation"_a = Pair{1, 1},
      "groups"_a = 1);
  type.def("max_pool2d", &Graph::max_pool2d, "x"_a, "size"_a, "stride"_a, "padding"_a = 0);
  type.def("avg_pool2d", &Graph::avg_pool2d, "x"_a, "size"_a, "stride"_a, "padding"_a = 0);
  type.def("attention", &Graph::attention, "q"_a, "k"_a, "v"_a, "mask"_a = nb::none(), "causal"_a = false,
           "scale"_a = nb::none());
}

}  // namespace

void bind_graph(nb::module_& core) {
  nb::module_ module = core.def_submodule("graph");
  bind_size(module);
  bind_value(module);
  nb::class_<Graph> graph(module, "Graph",
                          "Builds a model by hand. Operators have PyTorch's meaning and layouts.");
  graph.def(nb::init<>()).def("__str__", [](const Graph& self) { return to_string(self); });
  bind_declarations(graph);
  bind_pointwise(graph);
  bind_shapes_and_reductions(graph);
  bind_layers(graph);
  bind_import(module);
}

}  // namespace ingot::python
