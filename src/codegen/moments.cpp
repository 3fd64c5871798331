#include "codegen/moments.h"

#include <algorithm>

#include "codegen/folded_norm.h"
#include "passes/passes.h"

namespace ingot::codegen {
namespace {

constexpr int64_t kWidestFolded = 8192;  // the merge is unrolled

// What the norm reads, before any reshape.
const ir::Value& source_of(const ir::Value& norm) {
  const ir::Value& x = norm->inputs[0];
  return x->is<ir::op::Reshape>() ? x->inputs[0] : x;
}

// Whether it is one matrix with rows of this width, from one kernel. Where k can be 0, another takes its
// place.
bool is_whole_product(const Machine& machine, const ir::Node& node, const Size& width) {
  const auto* convolution = node.as<ir::op::Convolution>();
  const bool is_whole =
      convolution != nullptr
          ? convolution->groups == 1 && (node.inputs[0]->shape[1] * node.inputs[0]->shape[2]).min() > 0
          : node.is<ir::op::MatMul>() && node.rank() == 2 && node.inputs[0]->shape[1].min() > 0;
  return is_whole && !node.is_constant && machine.has_wgmma_for(node.dtype) && node.shape.back() == width;
}

bool is_bare_row_norm(const ir::Node& node) {
  using Kind = ir::op::Normalize::Kind;
  const auto* norm = node.as<ir::op::Normalize>();
  return norm != nullptr && (norm->kind == Kind::Standard || norm->kind == Kind::Rms) && node.rank() == 2 &&
         norm->axes == std::vector{1} && node.epilogue.expr.empty() && node.dtype == node.inputs[0]->dtype &&
         node.shape[1].is_constant() && divisible(node.shape[1], kPartWidth) &&
         node.shape[1].max() <= kWidestFolded;
}

// Among the operands of its epilogue.
std::optional<size_t> place_in_epilogue(const ir::Node& user, const ir::Value& norm) {
  const std::vector<ir::Value>& operands = user.epilogue.operands;
  const auto found = std::find(operands.begin(), operands.end(), norm);
  return found == operands.end() ? std::nullopt : std::optional<size_t>(found - operands.begin());
}

bool can_apply(const Machine& machine, const ir::Node& user, const ir::Value& norm) {
  const auto operands = user.operands();
  return is_wgmma_linear(machine, user) && std::count(operands.begin(), operands.end(), norm) == 1;
}

int64_t most_rows_for(const ir::Value& norm, const std::vector<ir::Value>& users) {
  int64_t columns = 0;
  for (const ir::Value& user : users) columns += user->inputs[0] == norm ? user->shape[1].constant() : 0;
  return passes::most_folded_rows(columns);
}

}  // namespace

MomentPlan::MomentPlan(const Machine& machine, const ir::Graph& graph, const std::vector<ir::Value>& order,
                       Allocate allocate)
    : allocate_(std::move(allocate)) {
  for (const ir::Value& node : order) {
    if (const int width = cell_width_for(*node);
        width > 0 && is_whole_product(machine, *source_of(node), node->shape[2] * node->shape[3])) {
      requests_.try_emplace(source_of(node), Request{width});
    }
    if (is_bare_row_norm(*node) && is_whole_product(machine, *source_of(node), node->shape[1])) users_[node];
    for (const ir::Value& operand : node->operands()) {
      if (!users_.contains(operand)) continue;
      users_[operand].push_back(node);
      if (!can_apply(machine, *node, operand)) users_.erase(operand);
    }
  }
  for (const ir::Value& root : ir::roots_of(graph)) users_.erase(root);
  std::erase_if(users_, [](const auto& entry) {
    return entry.first->shape[0].min() > most_rows_for(entry.first, entry.second);
  });
  for (const auto& entry : users_) requests_[source_of(entry.first)] = {.most_rows = 0};
  for (const auto& [norm, users] : users_) {
    int64_t& most = requests_.at(source_of(norm)).most_rows;
    most = std::max(most, most_rows_for(norm, users));
  }
}

std::optional<MomentsWanted> MomentPlan::wanted_from(const ir::Value& product) {
  if (!requests_.contains(product)) return std::nullopt;
  Request& request = requests_.at(product);
  const Size width = product->shape.back(),
             rows = ingot::product({product->shape.begin(), product->shape.end() - 1});
  const Shape shape = request.cell_width > 0
                          ? Shape{2, floor_div(rows, kCellPixels), floor_div(width, request.cell_width)}
                          : Shape{floor_div(width, kPartWidth), rows, 2};
  return MomentsWanted{request.cell_width, request.most_rows, [this, &request, shape] {
                         return request.stored ? *request.stored : request.stored.emplace(allocate_(shape));
                       }};
}

std::optional<View> MomentPlan::cells_for(const ir::Value& group_norm) const {
  const int width = cell_width_for(*group_norm);
  const auto found = width > 0 ? requests_.find(source_of(group_norm)) : requests_.end();
  const bool suits = found != requests_.end() && found->second.cell_width == width &&
                     found->first->shape.back() == group_norm->shape[2] * group_norm->shape[3];
  return suits ? found->second.stored : std::nullopt;
}

std::optional<FoldedNorm> MomentPlan::fold(const ir::Value& norm, const View& input) {
  if (!users_.contains(norm)) return std::nullopt;
  const std::optional<View>& parts = requests_.at(source_of(norm)).stored;
  const std::vector<ir::Value>& users = users_.at(norm);
  const auto is_taken = [&](const ir::Value& user) { return folded_.contains(user); };
  if (!parts || std::any_of(users.begin(), users.end(), is_taken)) return std::nullopt;
  const auto& op = *norm->as<ir::op::Normalize>();
  FoldedNorm folded{input, *parts, most_rows_for(norm, users), op.kind == ir::op::Normalize::Kind::Rms,
                    op.epsilon};
  for (const ir::Value& user : users) (folded_[user] = folded).operand = place_in_epilogue(*user, norm);
  return folded;
}

std::optional<FoldedNorm> MomentPlan::applied_by(const ir::Value& matmul) const {
  return folded_.contains(matmul) ? std::optional(folded_.at(matmul)) : std::nullopt;
}

}  // namespace ingot::codegen
