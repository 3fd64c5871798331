// How a block of streamed.cuh divides its shared memory. The compiler includes this too.
#pragma once

namespace ingot {

struct StreamedShape {
  int rows = 1;    // that it has room for
  int width = 16;  // the columns of a group
  int round = 1;   // groups
  int span = 512;  // so much of each input row is in shared memory at once
  int stages = 1;
  bool gated = false;
  int bits = 16;   // of a weight
  int scales = 0;  // words of them for each column of a stage; a multiple of 4
};

struct StreamedLayout : StreamedShape {
  static constexpr int warps = 8;

  int line = 1024 / bits;  // a warp's share of k in a stage: 128 bytes of weights
  int chunk = warps * line;
  int box_bytes = width * warps * 128;
  int stage_bytes = (gated ? 2 : 1) * box_bytes;
  int scale_box_bytes = width * scales * 4, scale_box_pitch = (scale_box_bytes + 127) / 128 * 128;
  int loaded_bytes = stage_bytes + (gated ? 2 : 1) * scale_box_bytes;
  int pitch =
      span * 2 + 256 / bits;  // of the inputs, so that the rows that a warp loads lie in different banks
  int round_bytes = warps * rows * round * 16 * 4;

  int scales_at = stages * stage_bytes;  // after the ring
  int inputs = scales_at + stages * (gated ? 2 : 1) * scale_box_pitch;
  int sums = inputs + rows * pitch;
  int statistics = sums + 2 * round_bytes;
  int barriers = statistics + 2 * rows * warps * 4;
  int bytes = barriers + 2 * stages * 8;
};

}  // namespace ingot
