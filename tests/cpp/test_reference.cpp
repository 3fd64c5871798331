// What PyTorch cannot check in the evaluator: fused forms, and cases that it leaves undefined or refuses.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cmath>
#include <cstring>
#include <limits>

#include "base/half.h"
#include "ingot/error.h"
#include "ir/build.h"
#include "runtime/evaluator.h"

namespace ingot::ir {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::ThrowsMessage;
using Floats = std::vector<float>;
using Integers = std::vector<int64_t>;

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr int64_t kLowest = std::numeric_limits<int64_t>::lowest();

template <class T>
HostTensor host_tensor(const std::vector<T>& values, const Integers& shape) {
  HostTensor tensor = HostTensor::allocate(std::is_same_v<T, float> ? DType::F32 : DType::I64, shape);
  std::memcpy(tensor.data.get(), values.data(), tensor.bytes());
  return tensor;
}

template <class T>
std::vector<T> values_of(const HostTensor& tensor) {
  const auto* first = static_cast<const T*>(tensor.data.get());
  return {first, first + tensor.elements()};
}

class Reference : public ::testing::Test {
 protected:
  template <class T>
  Value given(const std::vector<T>& values, Integers shape = {}) {
    if (shape.empty()) shape = {std::ssize(values)};
    const HostTensor& tensor = inputs.emplace_back(host_tensor(values, shape));
    const std::string name = "x" + std::to_string(inputs.size());
    return graph.inputs.emplace_back(input(name, tensor.dtype, {shape.begin(), shape.end()}));
  }

  std::unique_ptr<runtime::Evaluator> evaluator_of(const Value& y) {
    graph.outputs = {{"y", y}};
    return std::unique_ptr<runtime::Evaluator>(ingot_make_evaluator(serialize(graph)));
  }

  template <class T = float>
  std::vector<T> run(const Value& y, const SymbolValues& symbols = {}) {
    const DType dtype = std::is_same_v<T, float> ? DType::F32 : DType::I64;
    return values_of<T>(evaluator_of(cast(y, dtype))->run(inputs, symbols).at(0));
  }

  Graph graph;
  std::vector<HostTensor> inputs;
};

TEST(Half, EveryValueConvertsBackAndTiesGoToEven) {
  const auto widened = [](int bits) { return static_cast<float>(std::bit_cast<Float16>(uint16_t(bits))); };
  const auto rounded = [](float value) { return std::bit_cast<uint16_t>(Float16(value)); };
  for (int bits = 0; bits < 0x7C00; ++bits) {
    const int exponent = bits >> 10, fraction = bits & 0x3FF;
    const float spacing = std::ldexp(1.0F, std::max(exponent, 1) - 25);
    const float value = spacing * static_cast<float>(exponent == 0 ? fraction : fraction + 0x400);
    ASSERT_EQ(widened(bits), value);
    ASSERT_EQ(rounded(-value), bits | 0x8000);
    ASSERT_EQ(rounded(value + spacing / 2), bits + bits % 2);
    ASSERT_EQ(rounded(std::nextafter(value + spacing / 2, 0.0F)), bits);
  }
  EXPECT_EQ(widened(rounded(-1e9F)), -kInfinity);
  EXPECT_TRUE(std::isnan(widened(rounded(std::nanf("")))));
}

TEST_F(Reference, HalfStepsRoundOnlyAtCastsAndStores) {
  const Value x = cast(given(Floats{2048}), DType::F16);
  for (const bool rounds : {false, true}) {
    Expr expr;
    const int operand = expr.operand(0, DType::F16);
    int sum = expr.apply(Fn::Add, DType::F16, {operand, expr.scalar(1.0, DType::F16)});
    if (rounds) sum = expr.apply(Fn::Cast, DType::F16, {sum});
    expr.apply(Fn::Sub, DType::F16, {sum, operand});
    EXPECT_THAT(run(pointwise(expr, {x})), ElementsAre(rounds ? 0 : 1));
  }
}

TEST_F(Reference, EpilogueSeesTheResultBeforeRounding) {
  const Value a = cast(given(Floats{300, 1, 2, 3}, {2, 2}), DType::F16);
  Node node = *matmul(a, a);  // its first element is past fp16's range
  Expr& expr = node.epilogue.expr;
  expr.apply(Fn::Sub, DType::F16, {expr.operand(0, DType::F16), expr.operand(1, DType::F32)});
  node.epilogue.operands = {permute(given(Floats{90000, 600, 3, 10}, {2, 2}), {1, 0})};
  EXPECT_THAT(run(make_node(node)), ElementsAre(1, 600, 3, 3));
}

TEST_F(Reference, IntegersNeverTrap) {
  const Value a = given(Integers{7, kLowest, -7}), b = given(Integers{0, -1, 2});
  EXPECT_THAT(run<int64_t>(apply(Fn::Div, {a, b})), ElementsAre(0, kLowest, -3));
  EXPECT_THAT(run<int64_t>(apply(Fn::FloorDiv, {a, b})), ElementsAre(0, kLowest, -4));
  EXPECT_THAT(run<int64_t>(apply(Fn::Remainder, {a, b})), ElementsAre(0, 0, 1));
  EXPECT_THAT(run<int64_t>(given(Floats{-kInfinity, std::nanf(""), -2.9F})), ElementsAre(kLowest, 0, -2));
}

TEST_F(Reference, AttentionTakesAScoreFunctionAndGivesZerosForHiddenRows) {
  const Value zeros = given(Floats(3), {1, 1, 3, 1}), v = given(Floats{10, 20, 60}, {1, 1, 3, 1});
  const Value mask = apply(Fn::Less, {full({}, Size(0), DType::I64), iota(3)});  // hides the first key
  Expr score;
  const int raw = score.operand(0, DType::F32);
  score.apply(Fn::Select, DType::F32,
              {score.operand(1, DType::Bool), raw, score.scalar(double{-kInfinity}, DType::F32)});
  const Value operand = broadcast(reshape(mask, {1, 1, 1, 3}), {1, 1, 3, 3});
  EXPECT_THAT(run(attention({.band = {.after = 0}, .score = score}, {zeros, zeros, v, operand})),
              ElementsAre(0, 20, 40));
}

TEST_F(Reference, SizesThatTheRulesLetThroughAreCheckedWhenKnown) {
  const LayerScope scope({"head"});
  const Size n(graph.symbols.emplace_back(Symbol{"n", 1, 9}));
  const Value x = given(Floats{1, 2, 3, 4});
  EXPECT_THAT(run(slice(x, 0, n, 2, -1), {{"n", 2}}), ElementsAre(3, 2));
  for (const Value& y : {slice(x, 0, n, 2, -1), reshape(x, {n, 2}), gather(x, {iota(n)}, false)}) {
    EXPECT_THAT([&] { run(y, {{"n", 5}}); }, ThrowsMessage<Error>(HasSubstr("layer 'head'")));
  }
}

TEST_F(Reference, ConstantsFollowTheWeightsAndOutputsAreFresh) {
  const Value w = weight(graph.weights.emplace_back(Weight{{"w"}, DType::F32, {2}}));
  const auto evaluator = evaluator_of(apply(Fn::Neg, {w}));
  EXPECT_THAT([&] { evaluator->run({}, {}); }, ThrowsMessage<Error>(HasSubstr("'w' is not set")));
  for (const float value : {1.0F, 5.0F}) {
    evaluator->set_weights({host_tensor(Floats{value, 2}, {2})});
    *static_cast<float*>(evaluator->run({}, {}).at(0).data.get()) = 99;
    EXPECT_THAT(values_of<float>(evaluator->run({}, {}).at(0)), ElementsAre(-value, -2));
  }
}

}  // namespace
}  // namespace ingot::ir
