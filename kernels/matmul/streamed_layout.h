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
};

struct StreamedLayout : StreamedShape {
  static constexpr int warps = 8, chunk = warps * 64;

  int box_bytes = width * chunk * 2;
  int stage_bytes = (gated ? 2 : 1) * box_bytes;
  int pitch = span * 2 + 16;  // of the inputs, so that ldmatrix finds eight rows in different banks
  int round_bytes = warps * rows * round * 16 * 4;

  int inputs = stages * stage_bytes;  // after the ring
  int sums = inputs + rows * pitch;
  int statistics = sums + 2 * round_bytes;
  int barriers = statistics + 2 * rows * warps * 4;
  int bytes = barriers + 2 * stages * 8;
};

}  // namespace ingot
