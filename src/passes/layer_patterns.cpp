#include "passes/layer_patterns.h"

#include <fnmatch.h>

#include <algorithm>
#include <cctype>

namespace ingot::passes {
namespace {

bool is_separator(char c) { return c == '.' || c == '/'; }
bool is_digit(char c) { return std::isdigit(static_cast<unsigned char>(c)) != 0; }

// A name may hold a glob's own characters, so it also matches as it is.
bool names_start(const std::string& pattern, const std::string& name) {
  if (name.starts_with(pattern) && (name.size() == pattern.size() || is_separator(name[pattern.size()])))
    return true;
  return pattern.find_first_of("*?[") != std::string::npos &&
         (fnmatch(pattern.c_str(), name.c_str(), 0) == 0 ||
          fnmatch((pattern + "[./]*").c_str(), name.c_str(), 0) == 0);
}

// With a star for each index but a last part's, which tells apart the layers of one block.
std::string without_indices(const std::string& layer) {
  std::string pattern;
  for (auto at = layer.begin(); at != layer.end(); ++at) {
    const auto end = std::find_if_not(at, layer.end(), is_digit);
    if (end != at && end != layer.end() && is_separator(*end) &&
        (at == layer.begin() || is_separator(at[-1]))) {
      pattern += '*';
      at = end - 1;
    } else {
      if (std::string_view("*?[\\").find(*at) != std::string_view::npos) pattern += '\\';
      pattern += *at;
    }
  }
  return pattern;
}

}  // namespace

bool names_layer(const std::string& pattern, const std::string& layer) {
  if (names_start(pattern, layer)) return true;
  if (pattern.empty() || is_digit(pattern[0])) return false;
  for (size_t i = 0; i < layer.size(); ++i) {
    if (is_separator(layer[i]) && names_start(pattern, layer.substr(i + 1))) return true;
  }
  return false;
}

bool names_node(const std::string& pattern, const ir::Node& node) {
  return std::ranges::any_of(node.layers,
                             [&](const std::string& layer) { return names_layer(pattern, layer); });
}

bool has_layer(const ir::Graph& graph, const std::string& pattern) {
  const std::vector<ir::Value> order = topological_order(graph);
  return std::ranges::any_of(order, [&](const ir::Value& node) { return names_node(pattern, *node); });
}

bool is_in_layers(const ir::Node& node, const std::set<std::string>& layers) {
  return node.layers.empty() ? layers.contains("")
                             : std::ranges::any_of(node.layers, [&](const std::string& layer) {
                                 return layers.contains(layer);
                               });
}

LayerFamilies::LayerFamilies(const ir::Graph& graph) {
  for (const ir::Value& node : topological_order(graph)) {
    for (const std::string& layer : node->layers) members_[without_indices(layer)].insert(layer);
  }
}

std::string LayerFamilies::of(const std::string& layer) const {
  const auto found = members_.find(without_indices(layer));
  return found != members_.end() && found->second.size() > 1 ? found->first : layer;
}

}  // namespace ingot::passes
