// How a block of the Hopper matmul divides its work and its shared memory. The compiler includes this too, to
// find how many stages fit.
#pragma once

namespace ingot {

// A block with one tile may use the ring's memory again, once it has multiplied.
enum class RingReuse { None, PartialSums, Strips };

struct MatmulBlock {
  int tile_m = 0, tile_n = 0;
  // Consumer warpgroups either split the rows of one tile or, in ping-pong, take tiles in turn, so that one's
  // epilogue hides behind the other's multiplications.
  int groups = 1;
  bool ping_pong = false;
  int split_k = 1;
  // So many blocks along each axis have neighbouring tiles, and each loads a share of their common operands.
  int multicast_m = 1, multicast_n = 1;
  // With a gate, the first half of a tile's columns are the matmul's and the second half the gate's. So a
  // thread has both sums for each of its results.
  bool gated = false;
  bool splits_floats = false;  // for tf32x3: a stage then ends with the rests of b
  int stages = 0, strip_buffers = 0, column_operands = 0, result_bytes = 2;
  RingReuse ring_reuse = RingReuse::None;
  bool unrolls = false;  // if it has one small tile
  bool stores_directly =
      false;         // for a single wave: TMA's stores would free the warps sooner, but land later
  int a_panels = 1;  // of a stage; 2 if a prologue makes halves from floats
  int prologue_operands = 0, prologue_columns = 0;  // the floats that a prologue keeps in shared memory
};

struct MatmulLayout : MatmulBlock {
  static constexpr int row_bytes = 128;  // of an operand in a stage: one span of the swizzle

  int tile_groups = ping_pong ? 1 : groups;
  int row_blocks = tile_m / tile_groups / 64;
  int warps = groups * 4;
  int multicast = multicast_m * multicast_n;
  int cluster = multicast * split_k;
  int out_n = gated ? tile_n / 2 : tile_n;
  int sums = row_blocks * tile_n / 2;  // of a thread
  bool has_one_tile = split_k > 1 || ring_reuse != RingReuse::None || stores_directly;
  // A third warpgroup, mostly idle, exists only to hand its registers to the consumers.
  bool trades_registers = groups == 2 && (sums > 96 || splits_floats);
  int threads = groups * 128 + (trades_registers || splits_floats ? 128 : 32);
  static constexpr int splitting_threads = 96;  // the warps after the producer's

  // Each warp stores its results in strips of 16 rows, through buffers of its own.
  int strip_width = out_n % 64 == 0 && split_k == 1 ? 64 : 32;
  int strips = row_blocks * out_n / strip_width;
  // Under split-k the strips of all warps are dealt out to the blocks, so that each warp finishes few.
  int finished_strips = (warps * strips + split_k - 1) / split_k;

  int a_bytes = a_panels * tile_m * row_bytes, b_bytes = tile_n * row_bytes, loaded_bytes = a_bytes + b_bytes;
  int stage_bytes = loaded_bytes + (splits_floats ? b_bytes : 0), ring_bytes = stages * stage_bytes;
  int strip_bytes = 16 * strip_width * result_bytes,
      strips_bytes = (warps * strip_buffers + split_k - 1) / split_k * strip_bytes;
  int partial_bytes = 16 * strip_width * (gated ? 2 : 1) * 4;  // one strip's sums
  int partials_bytes = finished_strips * (split_k - 1) * partial_bytes;
  int reused_bytes = ring_reuse == RingReuse::Strips        ? strips_bytes
                     : ring_reuse == RingReuse::PartialSums ? partials_bytes
                                                            : 0;

  // Offsets in shared memory, which starts with the ring.
  int strips_at = ring_reuse == RingReuse::Strips ? 0 : ring_bytes;
  int partials_at = ring_reuse == RingReuse::None ? ring_bytes + strips_bytes : 0;
  int columns_at = ring_bytes + strips_bytes + partials_bytes - reused_bytes;
  int prologue_at = columns_at + groups * column_operands * out_n * 4;
  int full_at = prologue_at + prologue_operands * prologue_columns * 4;  // the barriers start here
  int empty_at = full_at + 8 * stages;
  int split_at = empty_at + 8 * stages;
  int turn_at = split_at + (splits_floats ? 8 * stages : 0);
  int tile_operand_landed_at = turn_at + 8 * 2;
  int partials_landed_at = tile_operand_landed_at + 8 * warps;
  int votes_at = partials_landed_at + 8 * warps;
  int bytes = full_at + 384;  // room for the barriers of 12 stages, or of 8 that are split

  bool is_valid = (has_one_tile || !unrolls) && votes_at + 4 * warps <= bytes && reused_bytes <= ring_bytes &&
                  ((split_k == 1 && !splits_floats) || (row_blocks == 1 && !ping_pong));
};

}  // namespace ingot
