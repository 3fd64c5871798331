// Layer norm, RMS norm and softmax: kernels/norm/row_norm.cuh.
#pragma once

#include "codegen/families/families.h"

namespace ingot::codegen {

class RowNorm : public Problem {
 public:
  // The views are [rows, length].
  RowNorm(ir::op::Normalize norm, View rows, Epilogue end, bool has_few_rows = false);

  Variants split(const Cuts& cuts) const override;
  Resources resources(const Candidate& candidate) const override;
  Rendered render(const Candidate& candidate, const Hints& hints) const override;
  bool can_reverse() const override;

  const ir::op::Normalize op;
  const View input;
  const Epilogue epilogue;

 private:
  bool has_few_rows_;  // latency then counts, so a row is spread over more threads and blocks
  int lanes_;
  int64_t vectors_;  // in a row
  int team_;         // threads for each row
};

}  // namespace ingot::codegen
