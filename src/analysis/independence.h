// Compares a run of joined requests with each request's own run, one primitive after another. Whatever it
// cannot follow counts as a difference.
//
// Where padding is hidden by a finite number, such as -10000, it assumes that activations are far smaller.
// Where padding is multiplied by zero, it assumes that they are finite; but see `find_hidden_nan`.
#pragma once

#include <unordered_map>

#include "analysis/facts.h"
#include "ir/graph.h"

namespace ingot::analysis {

// How requests are joined. Inputs are padded with zeros.
struct Premise {
  JoinedSizes sizes;
  ir::Value mask;     // null, or an input that has a 1 in every row of a padded request
  ir::Value offsets;  // null, or an input that runs from 0 to the request's number of packed tokens
};

class Independence {
 public:
  Independence(const ir::Graph& graph, Premise premise);

  const Fact& operator[](const ir::Value& x) const { return facts_.at(x); }
  // The first node on the way to `x` whose result is not the same as in a request's own run.
  ir::Value cause_of(const ir::Value& x) const;

 private:
  struct Unproven {};
  static void require(bool condition);
  static bool holds_flags(const ir::Node& node);  // each element is 0 or 1

  Fact follow(const ir::Value& node) const;
  Fact fresh(const Shape& shape, Level level, Relation relation = Relation::Same) const;
  Fact apply(const ir::Expr& expr, std::optional<Fact> first, const std::vector<ir::Value>& operands,
             const Shape& shape) const;
  // The factors on which tensors that are read side by side agree, along one axis.
  std::vector<Factor> common(const std::vector<ir::Value>& values, int axis) const;
  bool is_whole(const std::vector<Factor>& factors, Role role, const Size& size) const;
  bool softmax_ignores(const PlacedFactor& length) const;
  void require_same(const std::vector<ir::Value>& values) const;
  Level level_after(const ir::Node& node) const;

  Fact of_input(const ir::Value& node) const;
  Fact of_iota(const ir::Node& node) const;
  Fact of_view(const ir::Node& node) const;
  Fact of_slice(const ir::Node& node) const;
  Fact along(const ir::Node& node, const std::vector<int>& axes) const;
  Fact of_reduce(const ir::Node& node) const;
  Fact of_softmax(const ir::Node& node) const;
  Fact of_matmul(const ir::Node& node) const;
  Fact of_gather(const ir::Node& node) const;
  bool picks_its_own(const ir::Value& data, int axis, const Fact& index) const;
  Fact of_search(const ir::Node& node) const;
  Fact of_sequences(const ir::Node& node) const;
  Fact of_attention(const ir::Node& node) const;
  Fact of_packed_attention(const ir::Node& node) const;

  const Premise premise_;
  const JoinedSizes& sizes_ = premise_.sizes;
  // Set if remove_padding has packed rows of this length. That pass alone makes a counted dimension, so the
  // nodes that move tokens into and out of one are its own, and keep each row's tokens to that row.
  std::optional<Size> row_length_;
  std::unordered_map<ir::Value, Fact> facts_;
};

// Padding that is multiplied by zero still counts if it is not finite. A server sees the NaN in an answer,
// and runs that request again alone. But a comparison or an argmax on the way would hide it.
// The first node that may hide a NaN which came from a pole at the padding, as in 0 / 0 or log(0); or null.
ir::Value find_hidden_nan(const std::vector<ir::Value>& order, const Independence& facts);

}  // namespace ingot::analysis
