#pragma once

#include "common/scalar.cuh"

namespace ingot {

struct TilePlace {
  u32 batch, row, column;
};

// Tiles run in bands of rows, so that one wave of blocks shares its operands in L2.
template <u32 kBand>
INGOT_DEVICE TilePlace banded_tile(u32 index, u32 rows, u32 columns) {
  const u32 within = index % (rows * columns), band = within / (kBand * columns),
            i = within % (kBand * columns);
  const u32 height = smaller(kBand, rows - band * kBand);
  return {index / (rows * columns), band * kBand + i % height, i / height};
}

}  // namespace ingot
