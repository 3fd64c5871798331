// A model that comes quantised multiplies tensors of the form (levels - zero) * scale, where the levels are
// Q8. Here the product is taken of the levels, and the zero points and scales move into its epilogue. The
// kernel that makes an activation then stores only its levels.
//
// Where int8 instructions do not apply, the operands are levels - zero in F16, which holds those exactly. No
// operand is rounded either way. It assumes that the scales are finite.
#include <cmath>

#include "ir/rules.h"
#include "passes/formula.h"
#include "passes/narrow_weights.h"
#include "passes/rewrite.h"

namespace ingot::passes {

using namespace ir;

namespace {

// Of products of two levels: with more, F32 may not hold their sum exactly, or I32 at all.
constexpr int64_t kMostExactTerms = 1 << 10, kMostLevelTerms = 1 << 16;
constexpr int64_t kLevelsInChunk = 16;  // the kernels load rows in such pieces

// (levels - zero) * scale. All three have one shape, and the last two may be null.
struct Quantized {
  Value levels, zero, scale;

  Term centred() const { return zero ? wide(levels) - wide(zero) : wide(levels); }
};

Value tensor_for(const Formula& x, const Shape& shape) {
  return x.number() ? full(shape, x.number().value_or(0), DType::F32) : x.value();
}

// `otherwise` if there is no tensor, and NaN unless it is a literal.
double literal_in(const Value& x, double otherwise) {
  return x ? Formula(without_broadcast(x)).number().value_or(NAN) : otherwise;
}

std::optional<Quantized> form_in(Formula x, const Shape& shape, bool may_scale) {
  Quantized found;
  const auto take = [&](Fn fn, Value& argument) {
    if (x.is(fn) && (argument = tensor_for(x[1], shape))) x = x[0];
  };
  if (may_scale) take(Fn::Mul, found.scale);
  take(Fn::Sub, found.zero);
  found.levels = x.value();
  const double zero = literal_in(found.zero, 0);
  const bool zero_is_level =
      (zero == std::floor(zero) && std::abs(zero) <= 128) || found.zero->dtype == DType::Q8;
  return found.levels && found.levels->dtype == DType::Q8 && zero_is_level ? std::optional(found)
                                                                           : std::nullopt;
}

std::optional<Quantized> quantized_form(const Value& tensor) {
  if (const Value given = given_weights(tensor)) {
    if (given->inputs[0]->dtype != DType::Q8 || given->as<op::Dequantize>()->group != given->shape[1])
      return std::nullopt;
    return Quantized{elements_of(*given), nullptr, broadcast(along(scales_of(*given), 0, 2), given->shape)};
  }
  const Value x = before_casts(tensor);
  if (!x->is_view() || x->dtype == DType::Q8) {
    const Formula whole(x);
    const bool counts = x->dtype == DType::I32 && whole.is(Fn::Cast);
    return form_in(counts ? whole[0] : whole, x->shape, !counts);
  }
  std::optional<Quantized> found = quantized_form(x->inputs[0]);
  if (!found) return found;
  for (Value* part : {&found->levels, &found->zero, &found->scale})
    *part = *part ? apply_view(*x, *part) : nullptr;
  return found;
}

// A matmul or convolution of two such tensors.
class LevelProduct {
 public:
  LevelProduct(Value node, Quantized a, Quantized b)
      : node_(std::move(node)),
        convolution_(node_->as<op::Convolution>()),
        a_(std::move(a)),
        b_(std::move(b)) {}

  // In F32, or exactly in I32. Null if it must stay as it is.
  Value result(DType dtype, bool has_int8) const {
    if (!leave_sum(&Quantized::scale)) return nullptr;
    const bool is_narrow = has_int8 && suits_int8() && (dtype == DType::F32 || exact_channels() > 0);
    if (!is_narrow && dtype == DType::I32) return nullptr;
    const Term sums = is_narrow ? sums_in_int8(dtype)
                                : product_of(build(as_type(a_.centred(), DType::F16)),
                                             build(as_type(b_.centred(), DType::F16)));
    const Value left = outside_sum(0, a_.scale), right = outside_sum(1, b_.scale);
    const Value scale = left && right ? build(wide(left) * wide(right)) : left ? left : right;
    return build(scale ? sums * wide(scale) : sums, dtype);
  }

 private:
  // A scale or zero point of an operand, shaped to broadcast to the result. Null if it varies within a sum.
  Value outside_sum(int operand, const Value& parameter) const {
    if (!parameter) return nullptr;
    const int rank = node_->rank();
    if (const Instruction* filling = filling_of(without_broadcast(parameter)))
      return full(Shape(rank, 1), filling->scalar, parameter->dtype);
    const Value& small = without_broadcast(parameter);
    Shape shape = small->shape;
    if (convolution_ != nullptr ? product({shape.begin() + 1, shape.end()}) != 1 : shape.back() != 1)
      return nullptr;
    if (operand == 1) std::swap(shape.back(), shape[convolution_ != nullptr ? 0 : rank - 2]);
    return reshaped(small, shape);
  }

  bool leave_sum(Value Quantized::*parameter) const {
    return (!(a_.*parameter) || outside_sum(0, a_.*parameter)) &&
           (!(b_.*parameter) || outside_sum(1, b_.*parameter));
  }

  int64_t channels() const { return b_.levels->shape.back().constant(); }
  int64_t taps() const {
    return convolution_ != nullptr ? (b_.levels->shape[1] * b_.levels->shape[2]).constant() : 1;
  }
  int64_t exact_channels() const { return kMostExactTerms / taps() / kLevelsInChunk * kLevelsInChunk; }

  bool suits_int8() const {
    const bool is_dense =
        convolution_ != nullptr ? convolution_->groups == 1 && node_->rank() == 4 : node_->rank() == 2;
    return is_dense && b_.levels->is_constant && leave_sum(&Quantized::zero) && channels() > kLevelsInChunk &&
           channels() % kLevelsInChunk == 0 && taps() > 0 && channels() * taps() <= kMostLevelTerms;
  }

  Value product_of(const Value& a, const Value& b) const {
    return make_node({node_->op, {a, b}, DType::F32, node_->shape});
  }

  // sum (a - za)(b - zb) = sum ab - za sum b - zb sum (a - za), over the taps that lie inside the image.
  Term sums_in_int8(DType dtype) const {
    if (a_.zero && is_padded() && !has_small_borders()) return padded().sums_in_int8(dtype);
    const int last = node_->rank() - 1;
    const int64_t step =
        dtype == DType::I32 && channels() * taps() > kMostExactTerms ? exact_channels() : channels();
    const auto part_from = [&](int64_t start) {
      const int64_t length = std::min(step, channels() - start);
      return as_type(product_of(slice(a_.levels, last, start, length), slice(b_.levels, last, start, length)),
                     dtype);
    };
    Term sums = part_from(0);
    for (int64_t start = step; start < channels(); start += step) sums = sums + part_from(start);
    const auto times = [&](const Value& x, const Value& y) { return as_type(x, dtype) * as_type(y, dtype); };
    // A node of its own, which is constant if the zero point is.
    if (a_.zero) sums = sums - build(times(outside_sum(0, a_.zero), sums_of_weights()));
    return b_.zero ? sums - times(outside_sum(1, b_.zero), sums_of_inputs()) : sums;
  }

  bool is_padded() const {
    const std::array<int64_t, 2> none{};
    return convolution_ != nullptr &&
           (convolution_->window.pad_before != none || convolution_->window.pad_after != none);
  }

  // Kernels pad with the level 0, not with the zero point, so near a border the sums of weights differ from
  // pixel to pixel. A table of them must be constant and stay in L2, or a padded copy is cheaper.
  bool has_small_borders() const {
    constexpr int64_t kLargestTable = 1 << 20;
    const Size table = product({node_->shape.begin() + 1, node_->shape.end()});
    return table.is_constant() && table.max() <= kLargestTable;
  }

  LevelProduct padded() const {
    Node node = *node_;
    Window& window = std::get<op::Convolution>(node.op).window;
    const Shape before{0, window.pad_before[0], window.pad_before[1], 0},
        after{0, window.pad_after[0], window.pad_after[1], 0};
    window.pad_before = window.pad_after = {};
    node.inputs[0] = pad(node.inputs[0], before, after);
    const Value centred = pad(build(a_.centred()), before, after),
                zero = broadcast(outside_sum(0, a_.zero), centred->shape);
    const Quantized image{build(as_type(centred + wide(zero), DType::Q8)), zero, nullptr};
    return {make_node(std::move(node)), image, b_};
  }

  Value sums_of_weights() const {
    const Value weights = cast(b_.levels, DType::I32);
    std::vector<int> summed = all_axes(weights);
    summed.erase(summed.begin());
    if (!is_padded()) return reshape(reduce(Reduction::Sum, weights, summed), {weights->shape[0]});
    const Value inside = full({1, a_.levels->shape[1], a_.levels->shape[2], 1}, Size(1), DType::I32);
    return convolution(inside, reduce(Reduction::Sum, weights, {3}), convolution_->window, 1);
  }

  Value sums_of_inputs() const {
    Value sums = reduce(Reduction::Sum, build(a_.centred()), {node_->rank() - 1});
    if (convolution_ == nullptr || (taps() == 1 && convolution_->window == Window{})) return sums;
    return pool(Reduction::Sum, sums, {b_.levels->shape[1].constant(), b_.levels->shape[2].constant()},
                convolution_->window);
  }

  Value node_;
  const op::Convolution* convolution_;
  Quantized a_, b_;
};

bool is_product(const Value& x) {
  return (x->is<op::MatMul>() || x->is<op::Convolution>()) && !x->is_constant;
}

Value product_of_levels(const Value& node, DType dtype, bool has_int8) {
  const std::optional<Quantized> a = quantized_form(node->inputs[0]), b = quantized_form(node->inputs[1]);
  return a && b ? LevelProduct(node, *a, *b).result(dtype, has_int8) : nullptr;
}

// Whether it only makes a float of an integer product, whose sums then need not be exact.
bool converts_sums(const Value& x) {
  return x && computed_as(x->dtype) == DType::F32 && before_casts(x) != x && is_product(x->inputs[0]) &&
         x->inputs[0]->dtype == DType::I32;
}

bool is_moderate(double scale) { return scale > 1e-30 && scale < 1e30; }

// The greatest value is that of the greatest level.
Value pool_of_levels(const Value& node) {
  const auto& [kind, size, window] = *node->as<op::Pool>();
  const std::optional<Quantized> x = quantized_form(node->inputs[0]);
  if (!x || kind != Reduction::Max || !is_float(node->dtype)) return nullptr;
  for (int i = 0; i < 2; ++i) {
    const bool may_be_empty = window.dilation[i] != 1 || x->levels->shape[1 + i].min() == 0 ||
                              std::max(window.pad_before[i], window.pad_after[i]) >= size[i];
    if (may_be_empty) return nullptr;
  }
  const double zero = literal_in(x->zero, 0), scale = literal_in(x->scale, 1);
  if (std::isnan(zero) || !is_moderate(scale) || computed_as(node->dtype) != DType::F32) return nullptr;
  const auto literal = [&](double number) { return full(node->shape, number, DType::F32); };
  Value steps = pool(kind, x->levels, size, window);
  if (zero != 0) steps = apply(Fn::Sub, {steps, literal(zero)});
  return stored_as(apply(Fn::Mul, {steps, literal(scale)}), node->dtype);
}

// Quantisers repeat a tensor's Q and DQ after each reshape and pooling. Those give the same levels again.
Value repeated_levels(const Value& node) {
  Formula x(node);
  if (!x.is(Fn::Cast)) return nullptr;
  x = x[0];
  const std::optional<double> zero = x.is(Fn::Add) ? x[1].number() : 0;
  if (x.is(Fn::Add)) x = x[0];
  if (!x.is(Fn::Round) || !x[0].is(Fn::Div) || !x[0][0].value()) return nullptr;
  const std::optional<Quantized> source = quantized_form(x[0][0].value());
  if (!source || zero != literal_in(source->zero, 0)) return nullptr;
  const double scale = literal_in(source->scale, 1);
  return is_moderate(scale) && x[0][1].number() == scale ? source->levels : nullptr;
}

}  // namespace

void multiply_levels(Graph& graph, bool has_int8) {
  const Users users(graph);
  const auto replacement = [&](const Value& old, const Value& node) -> Value {
    if (node->is<op::Pool>()) return pool_of_levels(node);
    if (node->dtype == DType::Q8) return repeated_levels(node);
    if (is_product(node) && node->dtype == DType::I32)
      return converts_sums(users.only(old)) ? nullptr : product_of_levels(node, DType::I32, has_int8);
    const bool converts = converts_sums(node);
    if (!converts && (!is_product(node) || computed_as(node->dtype) != DType::F32)) return nullptr;
    const Value result = product_of_levels(converts ? node->inputs[0] : node, DType::F32, has_int8);
    return result ? cast(result, node->dtype) : nullptr;
  };
  rewrite(graph, [&](const Value& old, const Value& node) {
    const Value changed = replacement(old, node);
    return changed ? changed : node;
  });
}

}  // namespace ingot::passes
