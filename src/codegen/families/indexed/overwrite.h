// Replaces slices of a tensor where it lies: kernels/indexed/overwrite.cuh.
#pragma once

#include "codegen/families/families.h"

namespace ingot::codegen {

struct Slices {
  ir::op::Overwrite op;
  View data, updates, indices;
  int fault = 0;
  bool has_distinct_indices = false;

  // `place_of(slice, is_valid)`, which reports an index that is out of range.
  void render_places(Writer& writer) const;
};

class Overwrite : public Described, public Slices {
 public:
  explicit Overwrite(const Slices& slices);
};

}  // namespace ingot::codegen
