// The tiled kernels take up to 64 channels at a time, and an image has 3. One copy writes out the padding,
// and moves blocks of pixels into the channels. A whole row of taps is then contiguous, and codegen reads it
// as one. A patch embedding becomes a plain matmul.
//
// A block divides both the stride and the filter, so the filter gains no taps: their zero weights would carry
// a NaN or an infinity to outputs that never read it. Added channels are zero in both operands.
//
// On Hopper a stem's time is that of loading its rows of taps. So there an odd number of rows still goes in
// pairs, and the kernel leaves out the half pair that is too much. Likewise an odd number of columns gains
// one, since TMA takes half as long again over a row that ends within a sector.
#include <numeric>

#include "ir/rules.h"
#include "passes/rewrite.h"

namespace ingot::passes {

using namespace ir;

namespace {

// [n, h, w, c] with `before` rows and columns of zeros, cut or padded to `blocks` blocks and `channels`
// channels, then with each block as one pixel.
Value blocks_to_channels(Value x, const std::array<int64_t, 2>& block, const std::array<Size, 2>& blocks,
                         const std::array<int64_t, 2>& before, int64_t channels) {
  Shape after{0, 0, 0, channels - x->shape[3]};
  for (int i = 0; i < 2; ++i) {
    const Size room = blocks[i] * block[i] - before[i];
    x = slice(x, 1 + i, 0, min(x->shape[1 + i], room));
    after[1 + i] = room - x->shape[1 + i];
  }
  const Size n = x->shape[0];
  x = pad(x, {0, before[0], before[1], 0}, after);
  x = permute(reshape(x, {n, blocks[0], block[0], blocks[1], block[1], channels}), {0, 1, 3, 2, 4, 5});
  return reshape(x, {n, blocks[0], blocks[1], block[0] * block[1] * channels});
}

bool pairs_rows(const Node& node) {
  constexpr int64_t kLongestStride = 8, kMostTaps = 64, kMostPixels = 1 << 30;  // for that kernel
  const auto& [down, across] = node.as<op::Convolution>()->window.stride;
  const Shape& filter = node.inputs[1]->shape;
  const int64_t rows = filter[1].constant(), columns = filter[2].constant();
  return is_half(node.inputs[0]->dtype) && filter[3].max() <= 4 && down % 2 == 0 && rows > 1 &&
         std::gcd(rows, down) == 1 && std::gcd(columns, across) == 1 &&
         std::max(down, across) <= kLongestStride && std::max(rows, columns) <= kMostTaps &&
         product(node.shape).max() < kMostPixels;
}

Value widen(const Value& node, bool is_paired) {
  const Window& window = node->as<op::Convolution>()->window;
  const Value &x = node->inputs[0], &filter = node->inputs[1];
  Window rest;
  std::array<int64_t, 2> block{}, taps{};
  std::array<Size, 2> pixels;
  const int64_t columns = filter->shape[2].constant();
  const bool has_spare = is_paired && columns > 1 && columns % 2 == 1;
  for (int i = 0; i < 2; ++i) {
    const int64_t size = filter->shape[1 + i].constant();
    if (window.dilation[i] != 1 || window.pad_before[i] >= size) return node;
    block[i] = is_paired && i == 0 ? 2 : std::gcd(size, window.stride[i]);
    rest.stride[i] = window.stride[i] / block[i];
    taps[i] = ceil_div(size, block[i]).constant() + (i == 1 && has_spare ? 1 : 0);
    pixels[i] = (node->shape[1 + i] - 1) * rest.stride[i] + taps[i];
  }
  // Each row of taps, and each row of the image, must start at a multiple of 16 bytes.
  const int64_t pitch = taps[1] > 1 && !is_paired ? rest.stride[1] : 1;
  pixels[1] = pixels[1] + (round_up(taps[1], pitch) - taps[1]);
  int64_t channels = x->shape[3].constant();
  while (channels * block[0] * block[1] * pitch % 8 != 0) ++channels;
  Node wide = *convolution(blocks_to_channels(x, block, pixels, window.pad_before, channels),
                           blocks_to_channels(filter, block, {taps[0], taps[1]}, {0, 0}, channels), rest, 1);
  wide.dtype = node->dtype;
  std::get<op::Convolution>(wide.op).half_last_row = is_paired;
  std::get<op::Convolution>(wide.op).spare_last_column = has_spare;
  return make_node(std::move(wide));
}

}  // namespace

void widen_narrow_convolutions(Graph& graph, bool has_wgmma) {
  rewrite(graph, [&](const Value& /*old*/, const Value& node) {
    const auto* convolution = node->as<op::Convolution>();
    if (convolution == nullptr || node->rank() != 4 || convolution->groups != 1 ||
        !mixes(node->dtype, DType::F32))
      return node;
    const Shape& filter = node->inputs[1]->shape;
    const bool is_narrow =
        product(filter).is_constant() && filter[3].max() <= 16 && (filter[1] * filter[2]).max() > 1;
    return is_narrow ? widen(node, has_wgmma && pairs_rows(*node)) : node;
  });
}

}  // namespace ingot::passes
