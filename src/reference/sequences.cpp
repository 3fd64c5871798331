// The primitives of packed tensors, attention aside.
#include <algorithm>

#include "base/format.h"
#include "reference/primitives.h"
#include "reference/scalar.h"

namespace ingot::reference {

Tensor evaluate(const ir::op::Search& /*op*/, const Call& call) {
  const std::vector<int64_t> sorted = integers_of(call.inputs[0]), values = integers_of(call.inputs[1]);
  Tensor result = call.allocate();
  std::transform(values.begin(), values.end(), result.data<int64_t>(), [&](int64_t value) {
    return std::upper_bound(sorted.begin(), sorted.end(), value) - sorted.begin();
  });
  return result;
}

Tensor evaluate(const ir::op::CheckOffsets& op, const Call& call) {
  const std::vector<int64_t> offsets = integers_of(call.inputs[0]);
  const int64_t rows = op.rows.evaluate(call.symbols), longest = op.longest.evaluate(call.symbols);
  for (size_t i = 0; i < offsets.size(); ++i) {
    if (offsets[i] < 0 || offsets[i] > rows)
      call.refuse(formatted("offset {} is {}, outside the {} tokens", i, offsets[i], rows));
    const int64_t length = i == 0 ? 0 : offsets[i] - offsets[i - 1];
    if (length < 0) call.refuse(formatted("the offsets decrease, from {} to {}", offsets[i - 1], offsets[i]));
    if (length > longest) {
      call.refuse(
          formatted("the offsets give sequence {} a length of {}, above the stated maximum length of {}",
                    i - 1, length, longest));
    }
  }
  return dense(call.inputs[0], DType::I32);
}

Tensor evaluate(const ir::op::ReduceSequences& op, const Call& call) {
  using ir::Reduction;
  Tensor result = call.allocate();
  if (result.elements() == 0) return result;
  const std::vector<int64_t> offsets = integers_of(call.inputs[1]);
  const int64_t width = result.elements() / call.shape[0];
  const Elements rows(call.inputs[0]);
  const Reduction kind = op.kind == Reduction::Mean ? Reduction::Sum : op.kind;
  const double identity =
      kind == Reduction::Sum ? 0 : scalar::kLowest<double> * (kind == Reduction::Max ? 1 : -1);
  with_lane(result.dtype, [&]<class T>(T) {
    parallel_for(call.shape[0], [&](int64_t sequence) {
      std::vector<T> row(width);
      std::vector<double> states(width, identity);
      for (int64_t at = offsets[sequence]; at < offsets[sequence + 1]; ++at) {
        rows.read(at * width, width, row.data());
        std::transform(states.begin(), states.end(), row.begin(), states.begin(),
                       [&](double state, double x) { return scalar::merge(kind, state, x); });
      }
      const auto count =
          static_cast<double>(op.kind == Reduction::Mean ? offsets[sequence + 1] - offsets[sequence] : 1);
      std::transform(states.begin(), states.end(), result.data<T>() + sequence * width,
                     [&](double state) { return static_cast<T>(state / count); });
    });
  });
  return result;
}

}  // namespace ingot::reference
