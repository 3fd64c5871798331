// Non-maximum suppression and RoIAlign.
#include <cmath>

#include "reference/primitives.h"

namespace ingot::reference {
namespace {

template <class T>
T overlap(const T* a, const T* b) {
  const auto common = [&](int side) {
    return std::max(std::min(a[side + 2], b[side + 2]) - std::max(a[side], b[side]), T{0});
  };
  const auto area = [](const T* box) { return (box[2] - box[0]) * (box[3] - box[1]); };
  const T shared = common(0) * common(1);
  return shared / (area(a) + area(b) - shared);
}

template <class T>
void suppress(const ir::op::Suppress& op, const Call& call, int64_t* stays) {
  const Tensor boxes = dense(call.inputs[0], lane_of(call.inputs[0].dtype));
  const std::vector<int64_t> classes = integers_of(call.inputs[1]);
  parallel_for(call.shape[0], [&](int64_t batch) {
    std::vector<int64_t> kept;
    for (int64_t i = batch * call.shape[1]; i < (batch + 1) * call.shape[1]; ++i) {
      stays[i] = classes[i] >= 0 && std::ranges::none_of(kept, [&](int64_t earlier) {
                   return classes[earlier] == classes[i] &&
                          overlap(boxes.data<T>() + 4 * earlier, boxes.data<T>() + 4 * i) >
                              static_cast<T>(op.threshold);
                 });
      if (stays[i] != 0) kept.push_back(i);
    }
  });
}

template <class T>
struct Tap {
  int64_t pixel;
  T weight;
};

// The pixels that one bin's samples read along one side, weighted for their mean.
template <class T>
std::vector<Tap<T>> taps_of(const ir::op::RoiAlign& op, T low, T high, T scale, int side, int64_t bin,
                            int64_t pixels) {
  const T shift = op.aligned ? 0.5 : 0, start = low * scale - shift, extent = high * scale - shift - start;
  const T length = (op.aligned ? extent : std::max(extent, T{1})) / static_cast<T>(op.size[side]);
  const T samples = op.samples > 0 ? static_cast<T>(op.samples) : std::ceil(length);
  const T first = start + static_cast<T>(bin) * length;
  // A bin may be far larger than the image. Its samples are then over half a pixel apart.
  const T skipped = op.samples > 0 ? 0 : std::max(std::floor((-1 - first) * samples / length) - 2, T{0});
  const int64_t most = op.samples > 0 ? op.samples : 2 * pixels + 8;
  std::vector<Tap<T>> taps;
  for (int64_t i = 0; i < most && skipped + static_cast<T>(i) < samples && pixels > 0; ++i) {
    const T at = first + (skipped + static_cast<T>(i) + T{0.5}) * length / samples;
    if (!(at >= -1 && at <= static_cast<T>(pixels))) continue;
    const T inside = std::clamp(at, T{0}, static_cast<T>(pixels - 1)), rest = inside - std::floor(inside);
    const auto pixel = static_cast<int64_t>(inside);
    taps.push_back({pixel, (1 - rest) / samples});
    taps.push_back({std::min(pixel + 1, pixels - 1), rest / samples});
  }
  return taps;
}

template <class T>
void roi_align(const ir::op::RoiAlign& op, const Call& call, const Tensor& result) {
  const Tensor boxes = dense(call.inputs[0], result.dtype);
  const std::vector<int64_t> images = integers_of(call.inputs[1]), levels = integers_of(call.inputs[2]);
  std::vector<Tensor> features;
  for (size_t i = 3; i < call.inputs.size(); ++i) features.push_back(dense(call.inputs[i], result.dtype));
  const int64_t channels = call.shape[3], bins = op.size[0] * op.size[1];
  std::fill_n(result.data<T>(), result.elements(), T{0});
  parallel_for(call.shape[0], [&](int64_t i) {
    const Tensor& feature = features.at(levels[i]);
    const int64_t height = feature.shape[1], width = feature.shape[2];
    const T *box = boxes.data<T>() + 4 * i, scale = static_cast<T>(op.scales[levels[i]]);
    for (int64_t bin = 0; bin < bins; ++bin) {
      T* sum = result.data<T>() + (i * bins + bin) * channels;
      const auto columns = taps_of(op, box[0], box[2], scale, 1, bin % op.size[1], width);
      for (const Tap<T>& row : taps_of(op, box[1], box[3], scale, 0, bin / op.size[1], height)) {
        for (const Tap<T>& column : columns) {
          const T* pixel =
              feature.data<T>() + ((images[i] * height + row.pixel) * width + column.pixel) * channels;
          for (int64_t c = 0; c < channels; ++c) sum[c] += row.weight * column.weight * pixel[c];
        }
      }
    }
  });
}

}  // namespace

Tensor evaluate(const ir::op::Suppress& op, const Call& call) {
  Tensor result = Tensor::allocate(DType::I64, call.shape);
  auto* stays = result.data<int64_t>();
  call.inputs[0].dtype == DType::F64 ? suppress<double>(op, call, stays) : suppress<float>(op, call, stays);
  return result;
}

Tensor evaluate(const ir::op::RoiAlign& op, const Call& call) {
  Tensor result = call.allocate();
  result.dtype == DType::F64 ? roi_align<double>(op, call, result) : roi_align<float>(op, call, result);
  return result;
}

}  // namespace ingot::reference
