// What is known of a tensor in a joined run, at the elements that belong to one request.
#pragma once

#include "analysis/factors.h"
#include "ir/expr.h"
#include "passes/mask_effects.h"

namespace ingot::analysis {

// How an element compares with the one in the request's own run.
enum class Relation {
  Same,
  Position,  // the same, and a place within the request's length

  // Indices that move with the request. They may only pick from tensors that move likewise.
  RowNumber,
  RowStart,     // row * length
  FlatIndex,    // row * length + position
  TokenNumber,  // along a packed axis
  FirstToken,   // the TokenNumber at which the element's row starts

  // The offsets of packed rows, which have no factors.
  UncheckedOffsets,
  Offsets,
  InnerOffsets,  // all but the first and the last

  // The nodes by which passes::propagate_faults makes the outputs of a faulty run NaN.
  Count,      // of true elements, so no lower than in the request's own run
  AllHold,    // if it is true, it is in the request's own run
  SameOrNan,  // only an output may be this

  Unknown,
};

inline bool is_same(Relation relation) { return relation <= Relation::Position; }

// The values at some of the elements.
struct Level {
  passes::Effect effect;
  bool may_be_large = false;  // as large as the numbers that masks add, unlike an activation
};

struct PlacedFactor : Factor {
  // For a Length: the values where it is padding, and where the mask is 1.
  Level at_padding, at_ones;
};

struct Fact {
  Relation relation = Relation::Same;
  std::vector<PlacedFactor> factors;
  Level everywhere;

  void add(const Factor& factor) { factors.push_back({factor, everywhere, everywhere}); }
  void add(const std::vector<Factor>& more) {
    for (const Factor& factor : more) add(factor);
  }
  std::vector<Factor> all() const { return {factors.begin(), factors.end()}; }
  std::vector<Factor> on(int axis) const;
  // With `everywhere` for its levels if the tensor lacks it.
  PlacedFactor find(const Factor& factor) const;
};

// The result of an expression, which has these factors, as have all operands that vary along them.
// `row_length` is the length by which a flat index is counted, if there is one.
Fact evaluate(const ir::Expr& expr, const std::vector<Fact>& operands, const std::vector<Factor>& factors,
              const JoinedSizes& sizes, const std::optional<Size>& row_length);

bool is_large(double value);

}  // namespace ingot::analysis
