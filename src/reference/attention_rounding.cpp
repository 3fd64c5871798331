#include "reference/attention_rounding.h"

#include <algorithm>
#include <cmath>

#include "base/half.h"
#include "base/parallel.h"
#include "ir/ops.h"

namespace ingot::reference {
namespace {

using Rounding = ir::op::Attention::Rounding;

// Each run of `length` gets a scale that takes its peak to `largest`.
template <class Narrow>
void round_runs(std::span<float> values, size_t length, float largest,
                float least_peak = Rounding::kLeastPeak) {
  for (size_t first = 0; first < values.size(); first += length) {
    const std::span<float> run = values.subspan(first, std::min(length, values.size() - first));
    float peak = least_peak;
    for (const float value : run) peak = std::isnan(peak) || std::abs(value) <= peak ? peak : std::abs(value);
    for (float& value : run) value = float{Narrow(value * (largest / peak))} * (peak / largest);
  }
}

template <class Change>
Tensor with_each_head(const Tensor& x, const Change& change) {
  Tensor result = Tensor::allocate(DType::F32, x.shape);
  std::copy_n(x.data<float>(), x.elements(), result.data<float>());
  const int64_t elements = x.shape[2] * x.shape[3];
  parallel_for(x.shape[0] * x.shape[1],
               [&](int64_t i) { change(std::span(result.data<float>() + i * elements, elements)); });
  return result;
}

}  // namespace

Tensor rounded_queries(const Tensor& q) {
  return with_each_head(q, [&](std::span<float> head) { round_runs<Fixed8>(head, q.shape[3], 127); });
}

Tensor rounded_keys(const Tensor& k) {
  const int64_t size = k.shape[3];
  return with_each_head(k, [&](std::span<float> head) {
    std::vector<float> mean(size);
    for (int64_t sample = 0; sample < Rounding::kSamples; ++sample) {
      const int64_t key = (2 * sample + 1) * k.shape[2] / (2 * Rounding::kSamples);
      for (int64_t i = 0; i < size; ++i) mean[i] += head[key * size + i] / Rounding::kSamples;
    }
    for (size_t i = 0; i < head.size(); ++i) head[i] -= mean[i % size];
    round_runs<Fixed8>(head, Rounding::kTile * size, 127);
  });
}

Tensor rounded_values(const Tensor& v) {
  return with_each_head(
      v, [&](std::span<float> head) { round_runs<Float8>(head, Rounding::kTile * v.shape[3], 448); });
}

void round_weights(std::span<float> of_query) { round_runs<Float8>(of_query, Rounding::kTile, 256, 1e-30F); }

}  // namespace ingot::reference
