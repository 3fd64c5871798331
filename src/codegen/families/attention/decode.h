// Attention of one query over a cache: kernels/attention/decode.cuh.
#pragma once

#include "codegen/families/attention/attention.h"
#include "codegen/families/indexed/overwrite.h"

namespace ingot::codegen {

struct Decoding {
  Attention attention;  // its queries may be inlined
  // The new key and value, if the kernel stores them. Their views have the axes of the attention's keys.
  std::vector<Slices> writes;
  bool reads_early = false;  // no earlier kernel of the run writes its keys, values or place
};

bool suits_decoding(const Attention& attention);
Variants decode_attention(const Decoding& decoding);

}  // namespace ingot::codegen
