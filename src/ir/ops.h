// The primitives. "Float" below is any mix of F16, BF16 and F32, computed in fp32, or F64 alone.
#pragma once

#include <array>
#include <string>
#include <tuple>
#include <variant>
#include <vector>

#include "ir/expr.h"

namespace ingot::ir {

// Lists the members to print and to store. Stored files use their names, so those cannot change.
#define INGOT_ATTRIBUTES(Struct, ...)                       \
  static constexpr std::string_view kNames = #__VA_ARGS__;  \
  auto attributes() { return std::tie(__VA_ARGS__); }       \
  auto attributes() const { return std::tie(__VA_ARGS__); } \
  bool operator==(const Struct&) const = default;

enum class Reduction { Sum, Mean, Product, Min, Max, ArgMin, ArgMax };  // Arg* give I64, the first on a tie

enum class Merge { Assign, Sum, Product, Min, Max };

// A sliding window over height and width.
struct Window {
  std::array<int64_t, 2> stride{1, 1}, dilation{1, 1}, pad_before{0, 0}, pad_after{0, 0};
  INGOT_ATTRIBUTES(Window, stride, dilation, pad_before, pad_after)
};

// The keys that a query sees: so many before and after its own place. Query i has the place i, or with
// `from_end`, i + keys - queries. A causal mask is an `after` of 0.
//
// In a cache, only the run knows where the keys end. A band from the end is then `placed`: the place of query
// i is i plus an input.
struct Band {
  static constexpr int64_t kAll = -1;
  int64_t before = kAll, after = kAll;
  bool from_end = false, placed = false;

  bool is_open() const { return before == kAll && after == kAll; }
  INGOT_ATTRIBUTES(Band, before, after, from_end, placed)
};

namespace op {

// `order` lists the axes from outermost to innermost as callers are expected to store them. It affects speed
// alone. Empty means row-major.
struct Input {
  std::string name;
  std::vector<int> order;
  INGOT_ATTRIBUTES(Input, name, order)
};

// The entry of Graph::weights with this first name.
struct Weight {
  std::string name;
  INGOT_ATTRIBUTES(Weight, name)
};

// 0, 1, 2, ... as I64, of rank 1. It takes no memory: kernels compute it where they would load it.
struct Iota {
  bool operator==(const Iota&) const = default;
};

// All inputs have the result's shape. With none, it fills the result.
struct Pointwise {
  Expr expr;
  INGOT_ATTRIBUTES(Pointwise, expr)
};

// The four views take their sizes from the node's shape.
struct Reshape {
  bool operator==(const Reshape&) const = default;
};

// Axis i of the result is axis order[i] of the input.
struct Permute {
  std::vector<int> order;
  INGOT_ATTRIBUTES(Permute, order)
};

// result[i] = input[start + i*step] along one axis. The step may be negative.
struct Slice {
  int axis = 0;
  Size start;
  int64_t step = 1;
  INGOT_ATTRIBUTES(Slice, axis, start, step)
};

// Repeats axes of size 1. The rank stays.
struct Broadcast {
  bool operator==(const Broadcast&) const = default;
};

// Surrounds the input with a constant. Both vectors have an entry for each axis, and none is negative.
struct Pad {
  Shape before, after;
  double value = 0;
  INGOT_ATTRIBUTES(Pad, before, after, value)
};

struct Concat {
  int axis = 0;
  INGOT_ATTRIBUTES(Concat, axis)
};

// Inputs: data [d0, ..., dn-1, rest...], then n integer indices of one shape I. Result: [I..., rest...].
// An index out of range is an error of the run that names the layer, and gives NaN if the data is float.
struct Gather {
  bool wrap_negative = false;
  INGOT_ATTRIBUTES(Gather, wrap_negative)
};

// A weighted sum of gathered floats. Inputs: data [d0, ..., dn-1, rest...], then weights and n integer
// indices of one shape [I..., T...], where T has `tap_axes` axes. Result: [I..., rest...], summed over T. A
// tap with an index out of range is left out.
struct Blend {
  int tap_axes = 1;
  INGOT_ATTRIBUTES(Blend, tap_axes)
};

// Inputs: data [batch, rows, width], updates [batch, n, width], and two I64 [batch, n]: the rows in ascending
// order, and which update goes to each of those. Updates to one row are merged into it in that order.
//
// With `sides`, whose product is the rows, the updates need no sorting. The last inputs are then integers
// [batch, n], one for each side, and updates are merged in their own order. An index out of range is an error
// of the run, as for Gather, and makes its batch NaN if the data is float.
struct Scatter {
  Merge kind = Merge::Assign;
  Shape sides;
  bool wrap_negative = false;
  INGOT_ATTRIBUTES(Scatter, kind, sides, wrap_negative)
};

// Inputs: data, updates, and integer indices [n]. The updates have the data's shape, but n along the axis,
// and replace its slices there; of equal indices the last wins. An index out of range is an error of the run,
// and makes the first slice NaN. Importers make it of floats that are state, where it can work in place.
struct Overwrite {
  int axis = 0;
  bool wrap_negative = false;
  INGOT_ATTRIBUTES(Overwrite, axis, wrap_negative)
};

// The I64 positions of the first `count` elements in a stable sort along the axis. NaN is the greatest.
struct Sort {
  int axis = 0;
  bool descending = false;
  Size count;
  INGOT_ATTRIBUTES(Sort, axis, descending, count)
};

// `axes` ascend and stay in the result with size 1. Mean needs floats. Over several axes, Arg* count in
// row-major order. Min and Max propagate NaN.
struct Reduce {
  Reduction kind = Reduction::Sum;
  std::vector<int> axes;
  INGOT_ATTRIBUTES(Reduce, kind, axes)
};

// Inclusive running Sum, Product, Min or Max.
struct Scan {
  Reduction kind = Reduction::Sum;
  int axis = 0;
  INGOT_ATTRIBUTES(Scan, kind, axis)
};

// Rescales floats by statistics over `axes`, which ascend. Scale and shift are pointwise nodes after it.
struct Normalize {
  enum class Kind { Standard, Rms, Softmax, LogSoftmax };
  Kind kind = Kind::Standard;
  std::vector<int> axes;
  double epsilon = 0;
  INGOT_ATTRIBUTES(Normalize, kind, axes, epsilon)
};

// Narrow weights and their scales -> floats [n, k], of the node's type. Each scale serves `group` elements of
// a row: 32, 64, 128, 256 or all. Rows of both inputs may be padded.
//
//   Bits  Elements          Scales                  An element is
//   8     F8 or Q8 [n, k]   F32 [n, groups]         element * scale
//   4     I32 [n, k / 8]    floats [n, groups, 2]   (nibble - zero point) * scale; the scale comes first
//
// A zero point is a whole number.
struct Dequantize {
  int64_t group = 0;
  bool is_given = false;     // by a checkpoint, and not made from wide weights
  bool is_deferred = false;  // it is not constant, so no wide copy is kept

  // Of a word's i-th nibble. Neighbours lie 16 bits apart, so one mask takes out a pair.
  static constexpr int shift_of(int i) { return i % 2 * 16 + i / 2 * 4; }
  INGOT_ATTRIBUTES(Dequantize, group, is_given, is_deferred)
};

// [batch..., m, k] x [batch..., n, k] -> [batch..., m, n]. The operands agree in type and batch axes. Here
// and in a convolution, operands of 8 bits give F32.
struct MatMul {
  bool operator==(const MatMul&) const = default;
};

// [n, h, w, c] x [out, kernel_h, kernel_w, c/groups] -> [n, out_h, out_w, out]. The operands agree in type.
// For a volume, all three have a depth before the height: see `suits_volume`.
struct Convolution {
  Window window;
  int64_t groups = 1;
  std::vector<int> depth;  // for a volume: the stride, the dilation, and the padding before and after

  // As the first side of a window.
  Window depth_window() const { return {{depth[0], 1}, {depth[1], 1}, {depth[2], 0}, {depth[3], 0}}; }
  INGOT_ATTRIBUTES(Convolution, groups, depth, window)
};

// [n, h, w, c] -> [n, out_h, out_w, c]. Max or Sum of the elements inside the input; padding is left out.
struct Pool {
  Reduction kind = Reduction::Max;
  std::array<int64_t, 2> size{1, 1};
  Window window;
  INGOT_ATTRIBUTES(Pool, kind, size, window)
};

// For each element of input 1, how many of input 0, which is a sorted vector, are not above it. Both hold
// integers of one type, and the result is I64.
struct Search {
  bool operator==(const Search&) const = default;
};

// Sequence i of a packed tensor is its rows from offsets[i] up to offsets[i + 1]. This gives a vector of
// integers as I32 once it is known to ascend within 0 to `rows`, by steps of at most `longest`. Anything else
// is an error of the run, and gives -1 throughout: all sequences are then empty, and attention gives NaN.
// The primitives below trust their offsets.
struct CheckOffsets {
  Size rows, longest;
  INGOT_ATTRIBUTES(CheckOffsets, rows, longest)
};

// Floats [rows, rest...] and offsets -> [sequences, rest...]. Sum, Mean, Min or Max.
struct ReduceSequences {
  Reduction kind = Reduction::Sum;
  INGOT_ATTRIBUTES(ReduceSequences, kind)
};

// softmax(score(scale * q k')) v. The inputs are, in this order:
//
//   Input       Present             Shape                                               Type
//   q           always              [batch, heads, queries, d]                          a float
//   k           always              [batch, heads, keys, d]                             as q
//   v           always              [batch, heads, keys, dv]                            as q
//   2 offsets   if packed           [batch + 1], for the queries and then for the keys  I32
//   layout      if block_size > 0   [batch, heads, blocks of queries, blocks of keys]   Bool or U8
//   place       if band.placed      [batch]                                             I64
//   operands    as `score` needs    [batch, heads, queries, keys]                       any
//
// If packed, q, k and v hold all sequences in a batch of 1, and each sequence attends to itself. For the
// other inputs, batch then counts sequences, and queries and keys count within one, up to `longest`.
// A block of 0 in the layout is hidden, and in a block of 2 `score` is left out. The first operand of `score`
// is the score itself, which is no input.
//
// Its kernels apply only an epilogue that scales each column to 8 bits. Any other costs a launch.
struct Attention {
  // Which queries get weights of zero, of those whose softmax is NaN.
  enum class Zeroed {
    Hidden,  // those whose scores are all minus infinity, as in scaled_dot_product_attention
    None,    // as a plain softmax
    All,     // as where(isnan(weights), 0, weights)
  };
  // With `is_narrow` it multiplies in 8 bits, where `can_round_attention`. Each scale takes a peak to the
  // type's largest value, or for weights to 256:
  //
  //   Operand                                             Type  A scale serves
  //   q                                                   Q8    a query
  //   k, less the mean of kSamples keys, evenly spaced    Q8    kTile keys
  //   v                                                   F8    kTile keys
  //   The softmax's weights, but not in their total       F8    kTile keys of a query
  struct Rounding {
    static constexpr int kTile = 128, kSamples = 64;
    static constexpr float kLeastPeak = 1e-9F;
  };
  double scale = 1;
  Band band;
  Shape longest;  // of queries and of keys; empty unless packed
  int64_t block_size = 0;
  Expr score;  // may be empty
  Zeroed zeroed = Zeroed::Hidden;
  bool is_narrow = false;

  bool is_packed() const { return !longest.empty(); }
  int layout_input() const { return is_packed() ? 5 : 3; }
  int place_input() const { return layout_input() + (block_size > 0 ? 1 : 0); }
  int first_score_input() const { return place_input() + (band.placed ? 1 : 0); }
  INGOT_ATTRIBUTES(Attention, scale, band, longest, block_size, score, zeroed, is_narrow)
};

// Inputs: float boxes [batch, n, 4] as (x1, y1, x2, y2), and I64 classes [batch, n]. Result: Bool [batch, n].
// A box stays if its class is not negative, and no earlier one of its class that stays overlaps it by more
// than `threshold` of their union.
struct Suppress {
  double threshold = 0.5;
  INGOT_ATTRIBUTES(Suppress, threshold)
};

// Inputs: float boxes [n, 4], I64 images [n], I64 levels [n], then features [batch, h, w, c] for each scale.
// Result: [n, size..., c], the mean of bilinear samples in each bin, as torchvision places them. A bin has
// `samples` of them along each side; for 0, one for each pixel that it spans. Images and levels are trusted.
struct RoiAlign {
  std::array<int64_t, 2> size{1, 1};
  std::vector<double> scales;
  int64_t samples = 0;
  bool aligned = false;
  INGOT_ATTRIBUTES(RoiAlign, size, scales, samples, aligned)
};

// Passes on a Bool. A false element is an error of the run with this message.
struct Check {
  std::string message;
  INGOT_ATTRIBUTES(Check, message)
};

// The user's kernel. It reads dense inputs, and writes a dense result of the node's type and shape.
struct Custom {
  std::string name, code;
  Size blocks;
  int threads = 256, shared_bytes = 0;
  INGOT_ATTRIBUTES(Custom, name, code, blocks, threads, shared_bytes)
};

}  // namespace op

using Op = std::variant<op::Input, op::Weight, op::Iota, op::Pointwise, op::Reshape, op::Permute, op::Slice,
                        op::Broadcast, op::Pad, op::Concat, op::Gather, op::Blend, op::Scatter, op::Overwrite,
                        op::Sort, op::Reduce, op::Scan, op::Normalize, op::MatMul, op::Convolution, op::Pool,
                        op::Search, op::CheckOffsets, op::ReduceSequences, op::Attention, op::Suppress,
                        op::RoiAlign, op::Check, op::Custom, op::Dequantize>;

std::string name_of(const Op& op);  // "matmul"; stored files use these names
bool takes_epilogue(const Op& op);  // whether its kernels can apply one to their result
std::string to_string(Reduction kind);
std::string to_string(Merge kind);
std::string to_string(op::Normalize::Kind kind);
std::string to_string(op::Attention::Zeroed zeroed);

}  // namespace ingot::ir
