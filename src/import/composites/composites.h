// Operators made of primitives, written once for every importer and the builder. They have PyTorch's meaning
// and layouts, need a Scope, and take a null Value for an absent tensor. Axes may count from the end.
// Their names differ from those in ir/build.h, which argument-dependent lookup would otherwise mix in.
#pragma once

#include <limits>
#include <optional>

#include "ir/term.h"

namespace ingot::importer {

using Axes = std::vector<int>;
using Integers = std::vector<int64_t>;
using ir::as_type, ir::build, ir::call, ir::maximum, ir::minimum, ir::to_float, ir::where;
using ir::common_shape, ir::joined, ir::refuse, ir::require, ir::require_equal;
using ir::Fn, ir::Reduction, ir::Scope, ir::Term, ir::Value;
using ir::is_at_most, ir::is_equal, ir::is_less, ir::is_unequal;

constexpr double kInfinity = std::numeric_limits<double>::infinity();

// activations.cpp
Term sigmoid(const Term& x);
Term silu(const Term& x);
Term gelu_tanh(const Term& x);
Term hard_sigmoid(const Term& x, double slope, double offset = 0.5);
Term leaky_relu(const Term& x, const Term& slope);
Term elu(const Term& x, double alpha, double scale, double input_scale);
Term softplus(const Term& x, double beta, double threshold);
Term sign(const Term& x);
Term power(const Term& x, double exponent);  // of a float
Term shifted(const Term& x, const Term& bits,
             bool left);  // arithmetic; from the type's width on, all bits leave

// shapes.cpp
int axis_of(const Value& x, int64_t axis);
const Size& size_of(const Value& x, int64_t axis);
Axes axes_from(int first, int end);
Shape not_negative(Shape sizes);                // requires that of each
Value reshape_to(const Value& x, Shape shape);  // one size may be -1
Value flatten(const Value& x, int first, int last);
Value unflatten(const Value& x, int axis, const Shape& sizes);  // one size may be -1
Value unsqueeze(const Value& x, int axis);
Value squeeze(const Value& x, const Axes& axes);  // leaves those that are not of size 1
Value transpose(const Value& x, int a, int b);
Value expand(const Value& x, Shape shape);  // -1 keeps a size
// As Python slices: the bounds may count from the end, and are clamped.
Value slice_between(const Value& x, int axis, const std::optional<Size>& start,
                    const std::optional<Size>& end, int64_t step = 1);
Value narrow(const Value& x, int axis, const Size& start, const Size& length);
Value select(const Value& x, int axis, const Size& index);
Value flip(Value x, const Axes& axes);
std::vector<Value> split(const Value& x, int axis, const Shape& lengths);
std::vector<Value> split_every(const Value& x, int axis, const Size& length);
std::vector<Value> chunk(const Value& x, int axis, int64_t count);

// copies.cpp
Value concatenate(std::vector<Value> parts, int axis);
Value stack(std::vector<Value> parts, int axis);
Value roll(const Value& x, int axis, const Size& shift);
Value repeat(const Value& x, const Shape& counts);
Value repeat_each(const Value& x, int axis, const Size& count);
// The amounts are pairs, before and after, from the last axis backwards. Negative ones crop.
Value padded(Value x, const Shape& amounts, double value);
enum class Border { Reflect, Replicate, Circular };
Value padded(Value x, const Shape& amounts, Border border);
// x, with the elements that `slice_between` would take replaced.
Value replace_slice(const Value& x, const Value& part, int axis, const std::optional<Size>& start,
                    const std::optional<Size>& end, int64_t step);

// indexing.cpp
Value arange(const Size& start, const Size& end, const Size& step, DType dtype);
Value arange(double start, double end, double step, DType dtype);
Value triangle(const Value& x, const Size& diagonal, bool upper);
Value index(const Value& x, const std::vector<Value>& indices);  // NumPy's x[i, :, j]; null stands for ':'
Value gather_elements(Value x, int axis, const Value& indices, bool wrap_negative = false);
Value one_hot(const Value& classes, const Size& count);
// `scale` is the factor that the user gave, if any. `centred` samples at the middle of each pixel. With
// `copies_same_size`, an axis that keeps its size is copied whatever the factor, as in PyTorch's 2-D CUDA
// kernel.
Value resize_nearest(const Value& x, int axis, const Size& size, std::optional<double> scale, bool centred,
                     bool copies_same_size);

// `size` elements every `step` along the axis. Each window becomes a new last axis.
Value unfold(const Value& x, int axis, int64_t size, int64_t step, int64_t dilation = 1);
Value diagonal(const Value& x, int64_t offset, int first, int second);  // it becomes the last axis

// scatter.cpp: updates to one place apply in their order, so with Assign the last stays.
using ir::Merge;
// Where the first `count` elements are in a stable sort. NaN is the greatest.
Value sorted_positions(const Value& x, int axis, bool descending, const Size& count);
Value scatter_elements(const Value& x, int axis, const Value& indices, const Value& updates, Merge merge,
                       bool wrap_negative);
// x, with the elements that `index` would take replaced. The updates broadcast to those.
Value index_copy(const Value& x, int axis, const Value& indices, const Value& updates);
Value index_put(const Value& x, const std::vector<Value>& indices, const Value& updates, Merge merge);

// selections.cpp: results whose size depends on the data. It is a new dimension of the graph, which
// `bound_counted` later replaces by its bound.
Value nonzero(const Value& x);  // I64 [found, x's rank], in row-major order
// The results of a conditional, whose sides these functions build. Both are computed, but faults on the side
// that is not taken stay silent. `outer` holds what the sides read from outside themselves.
using Branch = std::function<std::vector<Value>()>;
std::vector<Value> either(const Value& condition, const Branch& if_true, const Branch& if_false,
                          const std::vector<Value>& outer);

// resample.cpp
struct Filter {
  enum class Kind { Nearest, Linear, Cubic };
  Kind kind = Kind::Linear;
  double sharpness = -0.75;       // of the cubic
  bool excludes_outside = false;  // taps outside are dropped and the others rescaled; else the edge repeats
};
struct Resampled {
  int axis = 0;
  Value centres;  // a vector of floats: where each result lies in the source, whose pixel i is at i
  // For antialiasing, how much wider the filter is, from 1 up to `most_stretch`.
  std::optional<Term> stretch;
  double most_stretch = 1;
};
Value resample(const Value& x, const std::vector<Resampled>& axes, const Filter& filter);  // not Nearest
enum class Outside { Zeros, Border, Reflection };
// [batch, channels, sides...] at a grid [batch, sides..., coordinates from the last side backwards].
Value grid_sample(const Value& x, const Value& grid, Filter::Kind kind, Outside outside, bool align_corners);

// detection.cpp: a box is (x1, y1, x2, y2).
struct Suppression {
  Value order, kept;  // [batch, n]: the boxes by falling score, and whether each of those stays
};
// Boxes are [batch, n, 4] and the rest [batch, n]. Boxes of different `classes`, if given, never suppress
// each other. Those that are not `eligible`, if given, neither stay nor suppress.
Suppression suppress(const Value& boxes, const Value& scores, const Value& classes, const Value& eligible,
                     double threshold);
// Features are [batch, channels, h, w], one for each scale; boxes are [n, 4], and the rest [n]. `levels` is
// null for a single scale. Gives [n, channels, size...].
Value roi_align(const std::vector<Value>& features, const ir::op::RoiAlign& options, const Value& boxes,
                const Value& images, const Value& levels);

// reductions.cpp
// Sums and products of integers are I64.
Value reduce_over(Reduction kind, const Value& x, const Axes& axes, bool keep_dims);
Value running(Reduction kind, const Value& x, int axis);
Value variance(const Value& x, const Axes& axes, double correction, bool keep_dims);  // F32 for halves
Value vector_norm(const Value& x, double order, const Axes& axes, bool keep_dims);

// norms.cpp
using NormKind = ir::op::Normalize::Kind;
Value softmax(NormKind kind, const Value& x, int axis);
Value layer_norm(NormKind kind, const Value& x, int axes, const Value& weight, const Value& bias,
                 double epsilon);
Value group_norm(const Value& x, int64_t groups, const Value& weight, const Value& bias, double epsilon);
// Without `mean` and `variance`, it uses the batch's own.
Value batch_norm(const Value& x, const Value& mean, const Value& variance, const Value& weight,
                 const Value& bias, double epsilon);

// products.cpp
Shape leading(const Value& x, int kept);  // all but the last `kept` sizes
Value with_batch(const Value& matrices, const Shape& batch);
Value linear(const Value& x, const Value& weight, const Value& bias);
// (levels - zero_points) * scales, of [n, k] and [n, groups]. With zero points, `bits` bounds the levels.
Value dequantized_weight(const Value& levels, const Value& scales, const Value& zero_points, int64_t bits,
                         DType dtype);
Value scaled_product(const Value& a, const Value& b, const Value& a_scales, const Value& b_scales,
                     const Value& bias, DType dtype);
Value matrix_product(const Value& a, const Value& b);

// einsum.cpp: as NumPy's, with operands contracted from left to right.
Value einsum(std::string_view equation, const std::vector<Value>& operands);

// attention.cpp
struct AttentionOptions {
  ir::Band band;
  Value mask, bias;  // booleans and floats that broadcast to [batch..., queries, keys]
  std::optional<double> scale, softcap;
  Value layout;  // booleans that broadcast to [batch..., blocks of queries, blocks of keys], or have more
                 // blocks
  int64_t block_size = 0;
};
struct Packing {
  Value offsets, key_offsets;  // the second may be null
  std::optional<Size> longest;
};
Value dense_attention(const Value& q, const Value& k, const Value& v, const AttentionOptions& options);
Value scaled_attention(const Value& q, const Value& k, const Value& v, const Value& mask, bool causal,
                       std::optional<double> scale);
// Operands are [tokens, heads, size]. For the options, the batch is the sequences.
Value packed_attention(const Value& q, const Value& k, const Value& v, const Packing& packing,
                       const AttentionOptions& options);

// packed.cpp: rows outside all sequences are zero in a packed result.
Value checked_offsets(const Value& offsets, const Size& rows, const Size& longest);
Value to_padded(const Value& values, const Value& offsets, const Size& length, double padding);
Value from_padded(const Value& padded, const Value& offsets, const Size& tokens);
Value pool_sequences(Reduction kind, const Value& values, const Value& offsets);

// windows.cpp: x is [batch, channels, sides...] with one to three sides; the batch may be absent.
// Each vector has an entry for each side.
struct Sliding {
  Integers stride, dilation, pad_before, pad_after;
};
Value convolution(const Value& x, const Value& weight, const Value& bias, const Sliding& sliding,
                  int64_t groups);
// The weight is [in, out/groups, sides...]. The padding is cut from the result; where negative, it adds
// zeros.
Value transposed_convolution(const Value& x, const Value& weight, const Value& bias, const Sliding& sliding,
                             int64_t groups);
// Where each maximum lies among its channel's pixels, counted in row-major order.
Value max_pool_positions(const Value& x, const Integers& size, const Sliding& sliding, bool ceil_mode);
Value max_pool(const Value& x, const Integers& size, const Sliding& sliding, bool ceil_mode);
Value average_pool(const Value& x, const Integers& size, const Sliding& sliding, bool ceil_mode,
                   bool count_padding, std::optional<int64_t> divisor = {});
Value adaptive_pool(Reduction kind, const Value& x, const Shape& sides);  // Mean or Max

}  // namespace ingot::importer
