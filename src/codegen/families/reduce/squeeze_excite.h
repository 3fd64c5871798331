// A mean over pixels, two linear layers, and pointwise work with their result:
// kernels/reduce/squeeze_excite.cuh.
#pragma once

#include "codegen/families/families.h"

namespace ingot::codegen {

struct SqueezeExcite {
  struct Layer {
    View weight;        // [results, inputs], and settled
    Epilogue epilogue;  // [images, results]; nothing is stored
  };

  Machine machine;
  View input;  // [images, pixels, channels]
  Layer first, second;
  Epilogue work;  // [images, any, channels]; its value is the second layer's

  // Where the kernels can hold the weights, and reading those for each image costs less than launches would.
  Condition pays() const;
  Shape parts_shape() const;  // of what the first launch stores, in F32
  std::shared_ptr<const Problem> squeeze(const View& parts) const;
  std::shared_ptr<const Problem> excite(const View& parts) const;
};

}  // namespace ingot::codegen
