// ingot::Graph, and the forms of the composites that passes match on.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cmath>
#include <cstring>
#include <span>

#include "ingot/compile.h"
#include "ir/graph.h"

namespace ingot {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

HostTensor floats(const std::vector<float>& values, const std::vector<int64_t>& shape) {
  HostTensor tensor = HostTensor::allocate(DType::F32, shape);
  std::memcpy(tensor.data.get(), values.data(), tensor.bytes());
  return tensor;
}

// The primitives on the way from y back to the input, through first operands.
std::string spine(const Value& y) {
  std::string names;
  for (ir::Value node = y.ir(); !node->inputs.empty(); node = node->inputs[0]) {
    const auto* pointwise = node->as<ir::op::Pointwise>();
    const std::string name =
        pointwise != nullptr ? to_string(pointwise->expr.instructions.back().fn) : ir::name_of(node->op);
    names.insert(0, names.empty() ? name : name + " ");
  }
  return names;
}

TEST(Builder, CompositesHaveTheFormsThatPassesExpect) {
  Graph graph;
  const Value x = graph.input("x", DType::F16, {graph.dim("batch", 1, 4), 8, 8, 8});
  const Value vector = graph.weight("vector", DType::F16, {8});
  const Value filter = graph.weight("filter", DType::F16, {8, 8, 3, 3});
  EXPECT_EQ(spine(graph.linear(x, graph.weight("matrix", DType::F16, {8, 8}), vector)),
            "reshape matmul add reshape");
  EXPECT_EQ(spine(graph.conv2d(x, filter, vector)), "permute convolution add permute");
  EXPECT_EQ(spine(graph.batch_norm(x, vector, vector, vector, vector)), "mul add");
  EXPECT_EQ(spine(graph.layer_norm(x, vector, vector)), "normalize mul add");
  EXPECT_EQ(spine(graph.group_norm(x, 2, vector, vector)),
            "permute reshape normalize reshape permute mul add");
  EXPECT_EQ(spine(graph.relu(graph.silu(x))), "mul max");
  EXPECT_EQ(graph.batch_norm(x, vector, vector).dtype(), DType::F16);
}

TEST(Builder, PromotesTypesAsPyTorchDoes) {
  Graph graph;
  const Value half = graph.input("half", DType::F16, {2}), bytes = graph.input("bytes", DType::U8, {2});
  EXPECT_EQ(graph.add(half, graph.input("scalar", DType::F64, {})).dtype(), DType::F16);
  EXPECT_EQ(graph.add(half, graph.cast(half, DType::BF16)).dtype(), DType::F32);
  EXPECT_EQ(graph.add(bytes, graph.cast(half, DType::I8)).dtype(), DType::I16);
  EXPECT_EQ(graph.mul(bytes, 3).dtype(), DType::U8);
  EXPECT_EQ(graph.mul(bytes, 0.5).dtype(), DType::F32);
  EXPECT_EQ(graph.div(bytes, bytes).dtype(), DType::F32);
}

TEST(Builder, CalibrationFixesTheScalesOfInt8) {
  constexpr int64_t kSide = 64;
  std::vector<float> identity(kSide * kSide), ramp(kSide * kSide), ones(kSide, 1);
  for (int64_t i = 0; i < kSide; ++i) identity[i * (kSide + 1)] = 1;
  for (size_t i = 0; i < ramp.size(); ++i) ramp[i] = static_cast<float>(i % 7) - 3;
  Graph graph;
  const Value scale = graph.weight("scale", floats(ones, {kSide}));
  const auto normed = [&](const Value& x) { return graph.layer_norm(x, scale, {}); };
  const Value x = graph.input("x", DType::F32, {kSide, kSide});
  graph.output("y", normed(graph.linear(normed(x), graph.weight("w", floats(identity, {kSide, kSide})))));
  const HostTensor input = floats(ramp, {kSide, kSide});
  Model exact = compile(graph, {.target = "cpu"}),
        narrow = compile(graph, {.target = "cpu",
                                 .precision = "int8",
                                 .calibration = {{{input.data.get(), DType::F32, input.shape}}}});
  const HostTensor expected = exact.run({input}).at(0), got = narrow.run({input}).at(0);
  const auto values = [](const HostTensor& y) {
    return std::span(static_cast<const float*>(y.data.get()), y.elements());
  };
  EXPECT_TRUE(std::ranges::equal(values(got), values(expected),
                                 [](float a, float b) { return std::abs(a - b) < 0.02; }));
  EXPECT_FALSE(std::ranges::equal(values(got), values(expected)));
}

TEST(Builder, SizesThatMayNotFitAreCheckedOnEachCall) {
  Graph graph;
  const Value x = graph.input("x", DType::F32, {graph.dim("n", 1, 8)});
  graph.set_layer("pairs");
  graph.output("y", graph.linear(graph.reshape(x, {-1, 2}), graph.weight("w", floats({10, 1}, {1, 2}))));
  Model model = compile(graph, {.target = "cpu"});
  const HostTensor y = model.run({floats({1, 2, 3, 4}, {4})}).at(0);
  const auto* values = static_cast<const float*>(y.data.get());
  EXPECT_THAT(std::vector(values, values + y.elements()), ElementsAre(12, 34));
  EXPECT_THAT([&] { model.run({floats({1, 2, 3}, {3})}); }, ThrowsMessage<Error>(HasSubstr("layer 'pairs'")));
}

}  // namespace
}  // namespace ingot
