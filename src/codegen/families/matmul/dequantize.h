// Narrow weights as a wide matrix, for the kernels that cannot unpack them in registers.
#pragma once

#include "codegen/families/matmul/product.h"

namespace ingot::codegen {

class Dequantized : public Described {
 public:
  Dequantized(const Variants& kernel, Packed from) : Described(kernel), packed(std::move(from)) {}

  const Packed packed;
};

}  // namespace ingot::codegen
