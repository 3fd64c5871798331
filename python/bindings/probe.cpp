// ingot._core.probe: a graph's layers, and the graphs and engines that `ingot verify` compares.
#include "compiler/probe.h"

#include <cstring>

#include "compiler/api.h"
#include "passes/layer_patterns.h"
#include "plan/file.h"
#include "threads.h"

namespace ingot::python {
namespace {

Graph holding(ir::Graph graph) {
  Graph holder;
  holder.ir() = std::move(graph);
  return holder;
}

// One for each entry.
std::vector<Graph> graphs_in_file(const std::string& path) {
  const plan::File file = plan::read_file(path);
  return transformed(file.plans, [&](const plan::Plan& plan) {
    ir::Graph graph = compiler::without_overflow_checks(ir::deserialize(plan.graph));
    if (graph.weights.size() != file.weights.size())
      throw Error(ErrorKind::File, "the graph and the plan of '" + path + "' have different weights");
    for (size_t i = 0; i < file.weights.size(); ++i) graph.weights[i].value = file.weights[i];
    return holding(std::move(graph));
  });
}

// Calls `visit` for each weight of `graph` that has a value of the same name, type and shape in `other`.
template <class Visit>
void match_weights(ir::Graph& graph, const ir::Graph& other, Visit visit) {
  std::map<std::string, const HostTensor*> values;
  for (const ir::Weight& weight : other.weights) {
    for (const std::string& name : weight.names) values[name] = &weight.value;
  }
  for (ir::Weight& weight : graph.weights) {
    const auto found = values.find(weight.names[0]);
    if (found == values.end()) continue;
    const HostTensor& value = *found->second;
    if (value.data && value.dtype == weight.dtype && value.shape == weight.shape) visit(weight, value);
  }
}

Graph graph_of_plan(const plan::Plan& plan, const Graph& source) {
  ir::Graph graph = compiler::without_overflow_checks(ir::deserialize(plan.graph));
  match_weights(graph, source.ir(),
                [](ir::Weight& weight, const HostTensor& value) { weight.value = value; });
  return holding(std::move(graph));
}

void fill_unset(Graph& graph, runtime::Engine& engine, const Graph& source) {
  Weights update;
  match_weights(graph.ir(), source.ir(), [&](ir::Weight& weight, const HostTensor& value) {
    if (!weight.value.data) update[weight.names[0]] = weight.value = value;
  });
  if (!update.empty()) engine.set_weights(update);
}

std::vector<std::string> differing_weights(Graph& graph, const Graph& source) {
  std::vector<std::string> names;
  match_weights(graph.ir(), source.ir(), [&](const ir::Weight& weight, const HostTensor& value) {
    if (weight.value.data && std::memcmp(weight.value.data.get(), value.data.get(), value.bytes()) != 0)
      names.push_back(weight.names[0]);
  });
  return names;
}

auto describe_probed(const Graph& graph) {
  return transformed(compiler::probed_values(graph.ir()), [](const compiler::Probed& x) {
    return nb::make_tuple(x.node->layers, ir::name_of(x.node->op), to_string(x.node->dtype), x.sources,
                          x.is_output);
  });
}

std::vector<std::string> families_of(const Graph& graph, const std::vector<std::string>& layers) {
  const passes::LayerFamilies families(graph.ir());
  std::vector<std::string> patterns;
  for (const std::string& layer : layers) ir::add_layers(patterns, {families.of(layer)});
  return patterns;
}

std::shared_ptr<runtime::Engine> engine_of_graph(const Graph& graph,
                                                 const std::map<std::string, const Graph*>& others,
                                                 const std::string& target, const std::string& precision,
                                                 const std::string& device,
                                                 const std::map<std::string, std::string>& metadata) {
  std::vector<compiler::Entry> entries{{"forward", graph.ir()}};
  for (const auto& [name, other] : others) entries.push_back({name, other->ir()});
  return compiler::make_engine(
      std::move(entries),
      {{.target = target, .precision = precision, .optimize = false, .is_stored = true}, device, metadata});
}

}  // namespace

void bind_probe(nb::module_& core) {
  nb::module_ probe = core.def_submodule("probe");
  probe.def("graphs_in_file", &graphs_in_file)
      .def("graph_of_plan", &graph_of_plan)
      .def("fill_unset", &fill_unset)
      .def("differing_weights", &differing_weights)
      .def("has_layer", [](const Graph& graph,
                           const std::string& pattern) { return passes::has_layer(graph.ir(), pattern); })
      .def("families_of", &families_of)
      .def("values", &describe_probed)
      .def("widened", [](const Graph& graph) { return holding(compiler::widened(graph.ir())); })
      .def("compared_with_widened",
           [](const Graph& graph) { return holding(compiler::compared_with_widened(graph.ir())); })
      .def("rounded_one_by_one",
           [](const Graph& graph) {
             std::optional<ir::Graph> all = compiler::rounded_one_by_one(graph.ir());
             return all ? std::optional(holding(std::move(*all))) : std::nullopt;
           })
      .def("cut_at",
           [](const Graph& graph, size_t probed) {
             std::optional<ir::Graph> cut = compiler::cut_at(graph.ir(), probed);
             return cut ? std::optional(holding(std::move(*cut))) : std::nullopt;
           })
      .def("engine", &engine_of_graph, Unlocked());
}

}  // namespace ingot::python
