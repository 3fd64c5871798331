// What a pass is written with.
#pragma once

#include <functional>
#include <unordered_map>

#include "passes/passes.h"
#include "passes/views.h"

namespace ingot::passes {

// Gets a node of the old graph, and the same node over its operands' replacements. Returns its replacement.
using Rule = std::function<ir::Value(const ir::Value& old, const ir::Value& node)>;

// Applies the rule to every node, operands first. New nodes belong to the layers of the node that they
// replace.
void rewrite(ir::Graph& graph, const Rule& rule);

// `node` over other operands: its inputs, then its epilogue's. Views merge with those under them.
ir::Value with_operands(const ir::Value& node, std::vector<ir::Value> operands);

class Users {
 public:
  explicit Users(const ir::Graph& graph);
  // Each once. A null entry stands for the graph's outputs.
  const std::vector<ir::Value>& of(const ir::Value& value) const { return users_.at(value); }
  ir::Value only(const ir::Value& value) const { return of(value).size() == 1 ? of(value)[0] : nullptr; }

 private:
  std::unordered_map<ir::Value, std::vector<ir::Value>> users_;
};

// Whether `fuse_epilogues` will move this node into a kernel that feeds it.
bool is_epilogue(const ir::Value& pointwise, const Users& users);

// The longest path from an input. Of two values, the deeper is ready later.
class Depths {
 public:
  int of(const ir::Value& value);

 private:
  std::unordered_map<ir::Value, int> depths_;
};

}  // namespace ingot::passes
