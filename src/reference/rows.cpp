// The primitives that work on rows: the elements along some axes. Sums of floats are kept in double.
#include "base/format.h"
#include "reference/primitives.h"
#include "reference/softmax.h"

namespace ingot::reference {
namespace {

using ir::Reduction;

template <class T>
using Total = std::conditional_t<std::integral<T>, T, double>;

// A view of a tensor as `count` rows of `length`.
struct Rows {
  Elements elements;
  int64_t count = 1, length = 1;

  static Rows of(const Tensor& x, const std::vector<int>& axes) {
    std::vector<int> order;
    int64_t count = 1, length = 1;
    for (int axis = 0; axis < x.rank(); ++axis) {
      const bool along = std::binary_search(axes.begin(), axes.end(), axis);
      (along ? length : count) *= x.shape[axis];
      if (!along) order.push_back(axis);
    }
    order.insert(order.end(), axes.begin(), axes.end());
    return {Elements(x.permuted(order)), count, length};
  }

  // Calls body(index, values) with a copy of each row.
  template <class T, class Body>
  void for_each(const Body& body) const {
    for_each_block(count, length, [&](int64_t first, int64_t rows) {
      std::vector<T> row(length);
      for (int64_t i = first; i < first + rows; ++i) {
        elements.read(i * length, length, row.data());
        body(i, std::span<T>(row));
      }
    });
  }
};

// The result whose rows are the input's after `change`.
template <class T, class Change>
Tensor change_rows(const Call& call, const std::vector<int>& axes, const Change& change) {
  Tensor result = call.allocate();
  const Rows out = Rows::of(result, axes);
  Rows::of(call.inputs[0], axes).for_each<T>([&](int64_t i, std::span<T> row) {
    change(row);
    out.elements.write(i * out.length, out.length, row.data());
  });
  return result;
}

template <class T>
Total<T> sum(std::span<T> row) {
  return std::accumulate(row.begin(), row.end(), Total<T>{0}, scalar::add<Total<T>>);
}

// The first NaN, else the first extreme.
template <class T>
int64_t position_of_extreme(std::span<T> row, bool is_max) {
  int64_t best = 0;
  for (int64_t i = 1; i < std::ssize(row) && !std::isnan(row[best]); ++i) {
    if (std::isnan(row[i]) || (is_max ? row[i] > row[best] : row[i] < row[best])) best = i;
  }
  return best;
}

template <class T>
T reduce(Reduction kind, std::span<T> row) {
  switch (kind) {
    case Reduction::Sum: return static_cast<T>(sum(row));
    case Reduction::Mean:
      return static_cast<T>(static_cast<double>(sum(row)) / static_cast<double>(row.size()));
    case Reduction::Product:
      return static_cast<T>(std::accumulate(row.begin(), row.end(), Total<T>{1}, scalar::mul<Total<T>>));
    default: return row[position_of_extreme(row, kind == Reduction::Max)];
  }
}

template <class T>
void standardize(std::span<T> row, bool centre, double epsilon) {
  const auto length = static_cast<double>(row.size());
  const double mean = centre ? sum(row) / length : 0;
  double squares = 0;
  for (const T x : row) squares += (x - mean) * (x - mean);
  const double scale = 1 / std::sqrt(squares / length + epsilon);
  for (T& x : row) x = static_cast<T>((x - mean) * scale);
}

template <class T>
void log_softmax(std::span<T> row) {
  const T peak = largest(row);
  double total = 0;
  for (const T x : row) total += std::exp(x - peak);
  const auto shift = static_cast<T>(std::log(total));
  for (T& x : row) x = x - peak - shift;
}

template <class T>
Tensor normalize(const ir::op::Normalize& op, const Call& call) {
  using Kind = ir::op::Normalize::Kind;
  return change_rows<T>(call, op.axes, [&](std::span<T> row) {
    if (op.kind == Kind::Softmax) return softmax(row);
    if (op.kind == Kind::LogSoftmax) return log_softmax(row);
    standardize(row, op.kind == Kind::Standard, op.epsilon);
  });
}

}  // namespace

Tensor evaluate(const ir::op::Reduce& op, const Call& call) {
  const Tensor& x = call.inputs[0];
  const Rows rows = Rows::of(x, op.axes);
  if (op.kind >= Reduction::Min && rows.length == 0 && rows.count > 0) {
    call.refuse(formatted("axes {} of {} are empty, so they have no {}", op.axes, x.shape, op.kind));
  }
  const bool gives_position = op.kind >= Reduction::ArgMin;
  Tensor result = gives_position ? Tensor::allocate(DType::I64, call.shape) : call.allocate();
  with_lane(x.dtype, [&]<class T>(T) {
    rows.for_each<T>([&](int64_t i, std::span<T> row) {
      if (gives_position) {
        result.data<int64_t>()[i] = position_of_extreme(row, op.kind == Reduction::ArgMax);
      } else {
        result.data<T>()[i] = reduce(op.kind, row);
      }
    });
  });
  return result;
}

Tensor evaluate(const ir::op::Sort& op, const Call& call) {
  const Tensor& x = call.inputs[0];
  if (call.shape[op.axis] > x.shape[op.axis])
    call.refuse(formatted("axis {} of {} has fewer than {} elements", op.axis, x.shape, call.shape[op.axis]));
  Tensor result = Tensor::allocate(DType::I64, call.shape);
  const Rows out = Rows::of(result, {op.axis});
  with_lane(x.dtype, [&]<class T>(T) {
    const auto is_below = [](T a, T b) { return a < b || (std::isnan(b) && !std::isnan(a)); };
    Rows::of(x, {op.axis}).for_each<T>([&](int64_t i, std::span<T> row) {
      std::vector<int64_t> order(row.size());
      std::iota(order.begin(), order.end(), int64_t{0});
      std::ranges::stable_sort(order, [&](int64_t a, int64_t b) {
        return op.descending ? is_below(row[b], row[a]) : is_below(row[a], row[b]);
      });
      out.elements.write(i * out.length, out.length, order.data());
    });
  });
  return result;
}

Tensor evaluate(const ir::op::Scan& op, const Call& call) {
  return with_lane(call.inputs[0].dtype, [&]<class T>(T) {
    return change_rows<T>(call, {op.axis}, [&](std::span<T> row) {
      Total<T> total = 0;
      for (size_t i = 0; i < row.size(); ++i) {
        total = i == 0 ? row[i] : scalar::merge(op.kind, total, Total<T>{row[i]});
        row[i] = static_cast<T>(total);
      }
    });
  });
}

Tensor evaluate(const ir::op::Normalize& op, const Call& call) {
  return call.inputs[0].dtype == DType::F64 ? normalize<double>(op, call) : normalize<float>(op, call);
}

}  // namespace ingot::reference
