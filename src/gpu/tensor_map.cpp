#include "gpu/tensor_map.h"

#include "base/format.h"

namespace ingot::gpu {
namespace {

int64_t within(const char* what, int64_t value, int64_t low, int64_t high) {
  if (value < low || value > high) {
    fail(ErrorKind::Internal, "a tensor map's {} is {}, outside {} to {}", what, value, low, high);
  }
  return value;
}

int64_t aligned(const char* what, int64_t bytes) {
  if (bytes % 16 != 0)
    fail(ErrorKind::Internal, "a tensor map's {} is {}, not a multiple of 16", what, bytes);
  return bytes;
}

void resolve_im2col(const plan::TensorMap& map, TensorMapShape& shape) {
  const int64_t sides = within("rank for im2col", shape.rank, 4, 5) - 2, farthest = sides == 2 ? 127 : 15;
  within("number of im2col box sizes", std::ssize(map.box), 2, 2);
  for (const auto* each : {&map.lower, &map.upper, &map.traversal})
    within("number of im2col parameters", std::ssize(*each), sides, sides);
  shape.box[0] = within("number of channels", map.box[0], 1, 256);
  shape.box[1] = within("number of pixels", map.box[1], 1, 1024);
  for (int i = 0; i < sides; ++i) {
    shape.lower[i] = static_cast<int8_t>(within("lower corner", map.lower[i], -farthest - 1, farthest));
    shape.upper[i] = static_cast<int8_t>(within("upper corner", map.upper[i], -farthest - 1, farthest));
    shape.traversal[i] = static_cast<int8_t>(within("traversal stride", map.traversal[i], 1, 8));
  }
}

}  // namespace

uint64_t TensorMapShape::span_bytes() const {
  uint64_t bytes = sizes[0] * element_bytes;
  for (int i = 1; i < rank; ++i) bytes += (sizes[i] - 1) * strides[i - 1];
  return bytes;
}

TensorMapShape fixed_part_of(const plan::TensorMap& map) {
  TensorMapShape shape;
  shape.rank = within("rank", std::ssize(map.sizes), 1, TensorMapShape::kMaxRank);
  shape.dtype = map.dtype;
  shape.element_bytes = size_of(map.dtype);
  shape.rounds_to_tf32 = map.rounds_to_tf32 && map.dtype == DType::F32;
  shape.im2col = !map.lower.empty();
  within("number of strides", std::ssize(map.strides), shape.rank - 1, shape.rank - 1);
  if (shape.im2col) {
    resolve_im2col(map, shape);
  } else {
    within("number of box sizes", std::ssize(map.box), shape.rank, shape.rank);
    for (int i = 0; i < shape.rank; ++i) shape.box[i] = within("box size", map.box[i], 1, 256);
  }

  if (map.swizzle != 0 && map.swizzle != 32 && map.swizzle != 64 && map.swizzle != 128) {
    fail(ErrorKind::Internal, "a tensor map's swizzle is {}, not 0, 32, 64 or 128", map.swizzle);
  }
  shape.swizzle = map.swizzle;
  const int64_t row_bytes = aligned("box row in bytes", int64_t{shape.box[0]} * shape.element_bytes);
  if (map.swizzle != 0) within("swizzled box row in bytes", row_bytes, 16, map.swizzle);
  return shape;
}

void check_limits(const TensorMapShape& shape) {
  aligned("address", static_cast<int64_t>(shape.base));
  for (int i = 0; i < shape.rank; ++i) {
    within("size", static_cast<int64_t>(shape.sizes[i]), 1, int64_t{1} << 32);
    if (i > 0)
      within("stride", aligned("stride", static_cast<int64_t>(shape.strides[i - 1])), 0,
             (int64_t{1} << 40) - 1);
  }
  for (int i = 0; shape.im2col && i < shape.rank - 2; ++i)
    within("bounding box", static_cast<int64_t>(shape.sizes[i + 1]) + shape.upper[i] - shape.lower[i], 1,
           INT64_MAX);
}

}  // namespace ingot::gpu
