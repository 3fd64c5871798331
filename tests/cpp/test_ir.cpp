// Shape rules, the verifier, the printer and stored graphs.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <functional>
#include <limits>

#include "ingot/error.h"
#include "ir/build.h"
#include "ir/rules.h"

namespace ingot::ir {
namespace {

using ::testing::HasSubstr;

const Symbol kBatch{"batch", 1, 8}, kSide{"side", 8, 64};
const Size batch(kBatch), side(kSide);

Value half(const Shape& shape) { return input("x", DType::F16, shape); }

std::string refusal(const std::function<void()>& action) {
  try {
    action();
  } catch (const Error& error) {
    return error.what();
  }
  return "no error";
}

Value with_relu_epilogue(const Value& x) {
  Node node = *x;
  Expr& expr = node.epilogue.expr;
  expr.apply(Fn::Max, x->dtype, {expr.operand(0, x->dtype), expr.scalar(0.0, x->dtype)});
  return make_node(node);
}

TEST(Rules, InferShapes) {
  const Value image = half({batch, side, 9, 6});
  const Window window{.stride = {2, 1}, .dilation = {1, 2}, .pad_before = {1, 0}, .pad_after = {1, 1}};
  const std::vector<std::pair<Value, std::string>> rows{
      {convolution(image, half({4, 3, 3, 3}), window, 2), "[batch, (side + 1)//2, 6, 4]"},
      {pool(Reduction::Max, image, {2, 2}, {}), "[batch, side - 1, 8, 6]"},
      {matmul(half({batch, 5, 7}), half({batch, side, 7})), "[batch, 5, side]"},
      {gather(image, {input("i", DType::I32, {3, 1}), iota(2)}, false), "[3, 2, 9, 6]"},
      {concat({image, image}, 1), "[batch, 2*side, 9, 6]"},
      {pad(half({batch}), {1}, {side}), "[batch + side + 1]"},
      {reduce(Reduction::ArgMax, image, {-1, 1}), "[batch, 1, 9, 1]"},
      {apply(Fn::Less, {half({side, 1}), half({batch, 1, 3})}), "[batch, side, 3]"},
  };
  for (const auto& [value, shape] : rows) EXPECT_EQ(to_string(value->shape), shape);
}

TEST(Rules, RefuseWhatIsProvablyWrong) {
  const LayerScope scope({"encoder.dense"});
  const Value x = half({batch, 6}), ids = input("ids", DType::I64, {batch, 6});
  const std::vector<std::pair<std::function<void()>, std::string>> rows{
      {[&] {
         matmul(x, half({4, 5}));
       },
       "layer 'encoder.dense': matmul of float16[batch, 6], float16[4, 5]"},
      {[&] {
         reshape(x, {batch, 7});
       },
       "6*batch elements do not fill [batch, 7]"},
      {[&] { slice(x, 1, 4, 3); }, "index 6 is outside axis 1"},
      {[&] {
         permute(x, {1, 1});
       },
       "[1, 1] is not an order"},
      {[&] {
         broadcast(x, {side, 6});
       },
       "only sizes of 1"},
      {[&] {
         apply(Fn::Add, {x, half({side, 6})});
       },
       "do not broadcast"},
      {[&] {
         apply(Fn::Add, {x, ids});
       },
       "cannot mix float16 and int64"},
      {[&] { apply(Fn::Exp, {ids}); }, "exp does not take int64"},
      {[&] { gather(x, {x}, false); }, "indices must be integers"},
      {[&] { reduce(Reduction::Sum, x, {2}); }, "no axis 2"},
      {[&] {
         pool(Reduction::Max, half({1, 2, 2, 1}), {3, 3}, {});
       },
       "does not fit"},
      {[&] { with_relu_epilogue(reshape(x, {batch * 6})); }, "cannot have an epilogue"},
  };
  for (const auto& [action, message] : rows) EXPECT_THAT(refusal(action), HasSubstr(message));
}

TEST(Rules, RefuseAnEpilogueThatNoKernelWouldApply) {
  const Value x = half({batch, 2, side, 8}), offsets = input("offsets", DType::I32, {3});
  const Value custom = make_node({op::Custom{"f", "", 1}, {x}, x->dtype, x->shape});
  for (const Value& value : {check_offsets(offsets, 8, 8), concat({x, x}, 0), apply(Fn::Neg, {x}), custom, x})
    EXPECT_THAT(refusal([&] { with_relu_epilogue(value); }), HasSubstr("cannot have an epilogue"));
  for (const Value& value : {matmul(x, x), reduce(Reduction::Sum, x, {1}), attention({}, {x, x, x})})
    EXPECT_FALSE(with_relu_epilogue(value)->epilogue.expr.empty());
}

TEST(Rules, AcceptWhatGuardsMayMakeRight) {
  EXPECT_EQ(reshape(half({side}), {floor_div(side, 2), 2})->rank(), 2);
  EXPECT_EQ(slice(half({side}), 0, 0, 16)->shape, Shape{16});
}

TEST(Rules, ARebuiltNodeMayChangeAmongFloatsButKeepsItsShape) {
  Node node = *matmul(half({2, 3}), half({4, 3}));
  node.dtype = DType::F32;
  EXPECT_EQ(make_node(node)->dtype, DType::F32);
  node.inputs[0] = half({5, 3});
  EXPECT_THAT(refusal([&] { make_node(node); }), HasSubstr("gives float16[5, 4], not float32[2, 4]"));
}

TEST(Builders, ViewsMergeOrVanish) {
  const Value x = half({batch, 1, 12});
  EXPECT_EQ(permute(permute(x, {1, 2, 0}), inverse({1, 2, 0})), x);
  EXPECT_EQ(reshape(reshape(x, {batch * 12}), x->shape), x);
  EXPECT_EQ(slice(slice(x, 2, 11, 12, -1), 2, 11, 12, -1), x);
  EXPECT_EQ(slice(slice(x, 2, 1, 5, 2), 2, 1, 2, 3)->op, Op(op::Slice{2, 3, 6}));
}

TEST(Builders, ConstantsAreFreeOfInputsAndSymbols) {
  const Value w = weight({{"w"}, DType::F32, {8}});
  EXPECT_TRUE(apply(Fn::Add, {w, cast(iota(8), DType::F32)})->is_constant);
  EXPECT_FALSE(apply(Fn::Add, {w, half({8})})->is_constant);
  EXPECT_FALSE(slice(w, 0, batch - 1, 1)->is_constant);
  EXPECT_FALSE(full({2}, batch, DType::I64)->is_constant);
}

TEST(Graph, VerifyFindsWhatIsNotDeclared) {
  const Weight declared{{"w"}, DType::F16, {4}};
  const Value x = half({batch, 4});
  const Graph whole{{kBatch}, {}, {x}, {declared}, {{"y", apply(Fn::Add, {x, weight(declared)})}}};
  verify(whole);
  const std::vector<std::pair<std::function<void(Graph&)>, std::string>> rows{
      {[](Graph& graph) { graph.symbols[0].max = 9; }, "dimension 'batch'"},
      {[](Graph& graph) { graph.inputs.clear(); }, "input 'x'"},
      {[](Graph& graph) { graph.weights[0].shape = {5}; }, "weight 'w' is float16[5]"},
      {[](Graph& graph) { graph.outputs.push_back(graph.outputs[0]); }, "two outputs are named 'y'"},
  };
  for (const auto& [damage, message] : rows) {
    Graph graph = whole;
    damage(graph);
    EXPECT_THAT(refusal([&] { verify(graph); }), HasSubstr(message));
  }
}

TEST(Graph, LongChainsDoNotOverflowTheStack) {
  constexpr size_t kLength = 100'000;
  Value x = half({});
  for (size_t i = 0; i < kLength; ++i) x = apply(Fn::Neg, {x});
  EXPECT_EQ(topological_order({.outputs = {{"y", x}}}).size(), kLength + 1);
}

Graph with_every_primitive() {
  const LayerScope scope({"block", "block.inner"});
  const Weight filter{{"filter", "tied"}, DType::F16, {8, 3, 3, 4}, false};
  const Value x = input("x", DType::F16, {batch, 4, side, 8}, {0, 2, 3, 1});
  const Window window{{2, 1}, {1, 1}, {1, 0}, {0, 1}};
  Value y = with_relu_epilogue(convolution(permute(x, {0, 2, 3, 1}), weight(filter), window, 1));
  y = pad(pool(Reduction::Sum, y, {1, 2}, {}), {0, 0, batch, 0}, {0, 0, 0, 0},
          -std::numeric_limits<double>::infinity());
  const Value offsets = check_offsets(search(iota(side), iota(batch + 1)), batch, side);
  y = reduce_sequences(Reduction::Mean, y, offsets);
  const Shape scores{y->shape[0], y->shape[1], y->shape[2], y->shape[2]};
  Expr score;
  score.apply(Fn::Tanh, DType::F32, {score.operand(0, DType::F32)});
  y = attention({.scale = 0.1, .band = {3, 0, true}, .block_size = 16, .score = score},
                {y, y, y, full(layout_shape(scores, 16), Size(1), DType::Bool)});
  y = normalize(op::Normalize::Kind::Rms, scan(Reduction::Product, matmul(y, y), 1), {2, 3}, 1e-12);
  y = concat({y, slice(y, 0, batch - 1, batch, -1)}, 0);
  y = gather(reshape(y, {product(y->shape)}), {reduce(Reduction::ArgMin, y, {1})}, true);
  y = apply(Fn::Add, {y, full({}, std::numeric_limits<double>::quiet_NaN(), DType::F16)});
  return {{kBatch, kSide}, {{equal(mod(side, 8), 0), "side % 8 == 0"}}, {x}, {filter}, {{"y", y}}};
}

TEST(Graph, StoredTextReadsBackTheSame) {
  const Graph graph = with_every_primitive();
  const std::string stored = serialize(graph), text = to_string(graph);
  const Graph read = deserialize(stored);
  EXPECT_EQ(serialize(read), stored);
  EXPECT_EQ(to_string(read), text);
  EXPECT_FALSE(read.weights.at(0).swappable);
  for (const char* part : {"guard side % 8 == 0", "then max(_, 0)  # block, block.inner", "value=-inf", "nan",
                           "score=tanh(_)", "epsilon=1e-12", "step=-1", "pad_after=[0, 1]"}) {
    EXPECT_THAT(text, HasSubstr(part));
  }
}

TEST(Graph, DamagedStoredTextIsRefused) {
  const std::string stored = serialize(with_every_primitive());
  const std::vector<std::array<std::string, 3>> rows{{"\"matmul\"", "\"fft\"", "uses \"fft\""},
                                                     {"\"version\":1", "\"version\":2", "version 2"},
                                                     {"\"inputs\":[0]", "\"inputs\":[999]", "cannot read"},
                                                     {"{", "", "cannot read"}};
  for (const auto& [from, to, message] : rows) {
    const std::string damaged = std::string(stored).replace(stored.find(from), from.size(), to);
    EXPECT_THAT(refusal([&] { deserialize(damaged); }), HasSubstr(message));
  }
}

}  // namespace
}  // namespace ingot::ir
