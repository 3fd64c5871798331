// Which products store moments for the norms that follow them, and which norms then need no launch.
#pragma once

#include <unordered_map>

#include "codegen/families.h"

namespace ingot::codegen {

// Lowering asks about each node in turn. A product's kernel may decline, so a norm's fate is settled only
// then.
class MomentPlan {
 public:
  using Allocate = std::function<View(const Shape&)>;  // fp32, in the arena
  MomentPlan(const Machine& machine, const ir::Graph& graph, const std::vector<ir::Value>& order,
             Allocate allocate);

  std::optional<MomentsWanted> wanted_from(const ir::Value& product);
  std::optional<View> cells_for(const ir::Value& group_norm) const;
  // Leaves few rows of the norm to its users, if its moments have been stored and none of them has another to
  // apply.
  std::optional<FoldedNorm> fold(const ir::Value& norm, const View& input);
  std::optional<FoldedNorm> applied_by(const ir::Value& matmul) const;

 private:
  struct Request {
    int cell_width = 0;
    int64_t most_rows = INT64_MAX;
    std::optional<View> stored;
  };

  Allocate allocate_;
  std::unordered_map<ir::Value, std::vector<ir::Value>> users_;  // of each norm that might be folded
  std::unordered_map<ir::Value, Request> requests_;              // by product
  std::unordered_map<ir::Value, FoldedNorm> folded_;             // by the matmul that applies it
};

}  // namespace ingot::codegen
