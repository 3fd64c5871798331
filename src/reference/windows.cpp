// The primitives that slide a window over an image.
#include "reference/gemm.h"
#include "reference/primitives.h"
#include "reference/scalar.h"

namespace ingot::reference {
namespace {

// The windows over dense images or volumes, channels last, one for each pixel of the result.
template <class T>
struct Windows {
  const Tensor& x;
  const Sizes& result_shape;
  std::array<int64_t, 2> size;
  const ir::Window& window;
  int64_t planes = 1;  // of a window
  ir::Window depth{};

  // Calls body(position in the window, channels) for the positions that are inside the input.
  template <class Body>
  void for_each_position(int64_t pixel, const Body& body) const {
    const bool is_volume = x.shape.size() == 5;
    const auto side = [](const Sizes& shape, int from_end) { return shape[shape.size() - from_end]; };
    const int64_t height = side(x.shape, 3), width = side(x.shape, 2), in_depth = is_volume ? x.shape[1] : 1;
    const int64_t out_width = side(result_shape, 2), out_height = side(result_shape, 3),
                  out_depth = is_volume ? result_shape[1] : 1;
    const int64_t image = pixel / out_width / out_height;
    const int64_t front = image % out_depth * depth.stride[0] - depth.pad_before[0];
    const int64_t top = pixel / out_width % out_height * window.stride[0] - window.pad_before[0];
    const int64_t left = pixel % out_width * window.stride[1] - window.pad_before[1];
    for (int64_t i = 0; i < planes * size[0]; ++i) {
      const int64_t plane = front + i / size[0] * depth.dilation[0],
                    row = top + i % size[0] * window.dilation[0];
      if (plane < 0 || plane >= in_depth || row < 0 || row >= height) continue;
      const T* pixels = x.data<const T>() +
                        ((image / out_depth * in_depth + plane) * height + row) * width * x.shape.back();
      for (int64_t j = 0; j < size[1]; ++j) {
        const int64_t column = left + j * window.dilation[1];
        if (column >= 0 && column < width) body(i * size[1] + j, pixels + column * x.shape.back());
      }
    }
  }
};

int64_t pixels_in(const Sizes& shape) { return count_elements({shape.begin(), shape.end() - 1}); }

}  // namespace

// For each group, a product of the windows, laid out as rows, and the filters.
Tensor evaluate(const ir::op::Convolution& op, const Call& call) {
  Tensor result = call.allocate();
  const Tensor x = dense(call.inputs[0], result.dtype), filter = dense(call.inputs[1], result.dtype);
  const int64_t channels = filter.shape.back(),
                depth = count_elements({filter.shape.begin() + 1, filter.shape.end()});
  const int64_t outputs = filter.shape[0], group_outputs = outputs / op.groups;
  with_lane(result.dtype, [&]<class T>(T) {
    Windows<T> windows{x, call.shape, {filter.shape.end()[-3], filter.shape.end()[-2]}, op.window};
    if (!op.depth.empty()) windows.planes = filter.shape[1], windows.depth = op.depth_window();
    for_each_tile(op.groups, pixels_in(call.shape), group_outputs, [&](const Tile& tile) {
      std::vector<T> rows(tile.rows * depth);
      for (int64_t i = 0; i < tile.rows; ++i) {
        windows.for_each_position(tile.row + i, [&](int64_t position, const T* pixel) {
          std::copy_n(pixel + tile.product * channels, channels,
                      rows.data() + i * depth + position * channels);
        });
      }
      const int64_t output = tile.product * group_outputs + tile.column;
      multiply_transposed<T>(
          {rows.data(), tile.rows, depth, depth},
          {filter.data<T>() + output * depth, tile.columns, depth, depth},
          {result.data<T>() + tile.row * outputs + output, tile.rows, tile.columns, outputs});
    });
  });
  return result;
}

Tensor evaluate(const ir::op::Pool& op, const Call& call) {
  Tensor result = call.allocate();
  const Tensor x = dense(call.inputs[0], result.dtype);
  const int64_t channels = x.shape[3];
  const bool is_max = op.kind == ir::Reduction::Max;
  with_lane(result.dtype, [&]<class T>(T) {
    const Windows<T> windows{x, call.shape, op.size, op.window};
    for_each_block(pixels_in(call.shape), channels, [&](int64_t first, int64_t count) {
      for (int64_t i = first; i < first + count; ++i) {
        T* out = result.data<T>() + i * channels;
        std::fill_n(out, channels, is_max ? scalar::kLowest<T> : T{0});
        windows.for_each_position(i, [&](int64_t /*position*/, const T* pixel) {
          std::transform(out, out + channels, pixel, out,
                         [&](T a, T b) { return is_max ? scalar::max(a, b) : scalar::add(a, b); });
        });
      }
    });
  });
  return result;
}

}  // namespace ingot::reference
