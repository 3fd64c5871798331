// The forms of a primitive that particular kernels take, where the graph must know that.
#include <algorithm>

#include "ir/rules.h"

namespace ingot::ir {

bool can_round_attention(const Node& attention) {
  const op::Attention& op = *attention.as<op::Attention>();
  const Size& keys = attention.inputs[1]->shape[2];
  const auto fits = [](const Value& x) {
    const Size& size = x->shape[3];
    return size.is_constant() && divisible(size, 8) && size.max() > 96 && size.max() <= 128;
  };
  return attention.inputs.size() == 3 && op.band.is_open() && op.score.empty() && op.scale > 0 &&
         op.zeroed != op::Attention::Zeroed::All && (keys.min() > 0 || keys == attention.shape[2]) &&
         is_half(attention.inputs[0]->dtype) && std::ranges::all_of(attention.inputs, fits);
}

bool is_stem(const Node& convolution) {
  constexpr int64_t kMostChannels = 16, kLongestRow = 48, kLongestSide = 12, kLongestStride = 4;
  const auto* op = convolution.as<op::Convolution>();
  const Shape& filter = convolution.inputs[1]->shape;
  if (op->groups != 1 || !is_half(convolution.inputs[0]->dtype) || !product(filter).is_constant())
    return false;
  const int64_t rows = filter.end()[-3].constant(), columns = filter.end()[-2].constant(),
                channels = filter.back().constant();
  const int64_t row = channels * columns;
  return channels <= kMostChannels && rows * columns > 1 && (channels % 8 == 0 || row <= kLongestRow) &&
         rows * row <= kLongestSide * kLongestRow && rows <= kLongestSide &&
         op->window.dilation == Window{}.dilation && op->window.stride[0] <= kLongestStride &&
         op->window.stride[1] <= 2 * kLongestStride;
}

bool suits_volume(const op::Convolution& op, const Node& x, const Shape& filter) {
  constexpr int64_t kFarthest = 15, kLongestStride = 8;  // the limits of TMA's im2col in five dimensions
  constexpr int64_t kLongestSum = 1 << 16, kMostPixels = 1 << 30;
  if (op.groups != 1 || op.depth.size() != 4 || !(is_half(x.dtype) || x.dtype == DType::F32) ||
      !product(filter).is_constant() || filter[4] == 0 ||
      product({filter.begin() + 1, filter.end()}).max() > kLongestSum)
    return false;
  Size pixels = x.shape[0];
  for (int side = 0; side < 3; ++side) {
    const Window window = side == 0 ? op.depth_window() : op.window;
    const int i = std::max(side - 1, 0);
    const int64_t reach = (filter[1 + side].constant() - 1) * window.dilation[i];
    if (x.shape[1 + side].min() < 1 || window.stride[i] > kLongestStride ||
        std::max({reach, window.pad_before[i], window.pad_after[i]}) > kFarthest)
      return false;
    pixels = pixels * (x.shape[1 + side] + window.pad_before[i] + window.pad_after[i]);
  }
  return pixels.max() < kMostPixels;
}

}  // namespace ingot::ir
