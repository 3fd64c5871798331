// ingot::Graph, and the forms of the composites that passes match on.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cstring>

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
