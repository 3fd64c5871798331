// Layer norm, RMS norm and softmax: kernels/norm/row_norm.cuh.
#pragma once

#include "codegen/families/families.h"

namespace ingot::codegen {

// A norm's result in 8 bits.
struct Narrowed {
  Epilogue rounding;  // of the result as it would be stored
  // From a row's peak to its scale, which is then the first operand of `rounding`. Its views have one axis.
  std::optional<Epilogue> scales;
  bool is_only_copy = false;  // the result itself is not stored
};

// The views are [rows, length].
struct NormOfRows {
  // What the epilogue starts from: the normalised element, an RMS norm's factor, the row's sum, or the
  // element as it is.
  enum class Value { Normalized, Factor, Sum, Input };

  ir::op::Normalize op;
  View input;
  Epilogue epilogue;
  Value value = Value::Normalized;
  std::optional<View> kept;  // where it stores an inlined input, for other readers
  std::optional<Narrowed> narrowed;
};

class RowNorm : public Problem, public NormOfRows {
 public:
  explicit RowNorm(const NormOfRows& norm, bool has_few_rows = false);

  Variants split(const Cuts& cuts) const override;
  Resources resources(const Candidate& candidate) const override;
  Rendered render(const Candidate& candidate, const Hints& hints) const override;
  bool can_reverse() const override;

 private:
  void render_narrowed(Writer& writer) const;

  bool has_few_rows_;  // latency then counts, so a row is spread over more threads and blocks
  int lanes_;
  int64_t vectors_;  // in a row
  int team_;         // threads for each row
};

// An RMS norm of short rows as a view. A whole warp must read it together, with each row in neighbouring
// lanes that take 8 elements each.
std::optional<View> inline_across_lanes(const NormOfRows& norm);

}  // namespace ingot::codegen
