// The tiled kernels take up to 64 channels at a time, and an image has 3. One copy writes out the padding,
// and moves blocks of pixels into the channels. A whole row of taps is then contiguous, and codegen reads it
// as one. A patch embedding becomes a plain matmul.
//
// A block divides both the stride and the filter, so the filter gains no taps: their zero weights would carry
// a NaN or an infinity to outputs that never read it. Added channels are zero in both operands.
//
// The halo kernel reads a stem's input as it lies, so a target that has it leaves those alone.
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

Value widen(const Value& node) {
  const Window& window = node->as<op::Convolution>()->window;
  const Value &x = node->inputs[0], &filter = node->inputs[1];
  Window rest;
  std::array<int64_t, 2> block{}, taps{};
  std::array<Size, 2> pixels;
  for (int i = 0; i < 2; ++i) {
    const int64_t size = filter->shape[1 + i].constant();
    if (window.dilation[i] != 1 || window.pad_before[i] >= size) return node;
    block[i] = std::gcd(size, window.stride[i]);
    rest.stride[i] = window.stride[i] / block[i];
    taps[i] = size / block[i];
    pixels[i] = (node->shape[1 + i] - 1) * rest.stride[i] + taps[i];
  }
  // Each row of taps, and each row of the image, must start at a multiple of 16 bytes.
  const int64_t pitch = taps[1] > 1 ? rest.stride[1] : 1;
  pixels[1] = pixels[1] + (round_up(taps[1], pitch) - taps[1]);
  int64_t channels = x->shape[3].constant();
  while (channels * block[0] * block[1] * pitch % 8 != 0) ++channels;
  Node wide = *convolution(blocks_to_channels(x, block, pixels, window.pad_before, channels),
                           blocks_to_channels(filter, block, {taps[0], taps[1]}, {0, 0}, channels), rest, 1);
  wide.dtype = node->dtype;
  return make_node(std::move(wide));
}

}  // namespace

void widen_narrow_convolutions(Graph& graph, bool has_halo_kernel) {
  rewrite(graph, [&](const Value& /*old*/, const Value& node) {
    const auto* convolution = node->as<op::Convolution>();
    if (convolution == nullptr || node->rank() != 4 || convolution->groups != 1 ||
        !mixes(node->dtype, DType::F32))
      return node;
    const Shape& filter = node->inputs[1]->shape;
    const bool is_narrow =
        product(filter).is_constant() && filter[3].max() <= 16 && (filter[1] * filter[2]).max() > 1;
    return is_narrow && !(has_halo_kernel && is_stem(*node)) ? widen(node) : node;
  });
}

}  // namespace ingot::passes
