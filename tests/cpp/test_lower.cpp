// Graph to steps, and the checks that hold steps to what they declare.
#include "codegen/families/families.h"
#include "codegen/families/matmul/sm90.h"
#include "codegen_testing.h"

namespace ingot::codegen {
namespace {

using Lowering = BackEnd;

TEST_F(Lowering, ViewsCostNoStep) {
  const Value turned = ir::permute(input({6, 4, 8}), {1, 0, 2});
  const Value merged = ir::reshape(ir::slice(turned, 0, 1, 2), {1, 12, 8});
  const Program program = lowered({negate(ir::broadcast(merged, {3, 12, 8}))});
  ASSERT_THAT(kernels(program), ElementsAre("pointwise"));
  const View read = program.steps[0].variants[0].problem->footprint.accesses[0].view;
  EXPECT_EQ(read.buffer, program.inputs[0]);
  EXPECT_EQ(read.layout, (Layout{8, {{{3, 0}}, {{2, 8}, {6, 32}}, {{8, 1}}}}));
}

TEST_F(Lowering, PartsOfAConcatenationAreWrittenInPlace) {
  const Value x = input({32, 64});
  const Program program = lowered({ir::concat({linear(x, 64), negate(x)}, 1)});
  ASSERT_THAT(kernels(program), ElementsAre("matmul", "pointwise"));
  for (int i = 0; i < 2; ++i) {
    EXPECT_EQ(program.steps[i].result.buffer, program.outputs[0]);
    EXPECT_EQ(program.steps[i].result.layout, (Layout{64 * i, {{{32, 128}}, {{64, 1}}}}));
  }
}

TEST_F(Lowering, APlaceIsHandedBackThroughViews) {
  const Value heads = ir::reshape(linear(input({32, 64}), 128), {32, 2, 64});
  const Program program = lowered({ir::permute(heads, {1, 0, 2})});
  ASSERT_THAT(kernels(program), ElementsAre("matmul"));
  EXPECT_EQ(program.steps[0].result.buffer, program.outputs[0]);
}

TEST_F(Lowering, CopiesOnlyWhereItMust) {
  const Value x = input({32, 64}), y = negate(x);
  EXPECT_THAT(kernels(lowered({x})), ElementsAre("copy"));
  EXPECT_THAT(kernels(lowered({y, y})), ElementsAre("pointwise", "copy"));
  // A matmul writes whole rows.
  EXPECT_THAT(kernels(lowered({ir::permute(linear(x, 64), {1, 0})})),
              ElementsAre("matmul", "copy_transposed"));
  // No layout describes this cut through a merged axis.
  const Value merged = ir::reshape(ir::permute(input({3, 5}), {1, 0}), {15});
  EXPECT_THAT(kernels(lowered({negate(ir::slice(merged, 0, 1, 7))})), ElementsAre("copy", "pointwise"));
}

TEST_F(Lowering, OddRowsAreCopiedOnceForTma) {
  const Value x = input({32, 20});
  const Program program = lowered({linear(x, 64), linear(x, 32)});
  EXPECT_THAT(kernels(program), ElementsAre("copy", "matmul", "matmul"));
  EXPECT_THAT(preparing_kernels(program), ElementsAre("copy", "copy"));
}

TEST_F(Lowering, WorkOnWeightsAlonePrepares) {
  weight({4});
  const Program program = lowered({ir::matmul(input({32, 64}), negate(weight({16, 64})))});
  EXPECT_THAT(preparing_kernels(program), ElementsAre("pointwise"));
  ASSERT_THAT(kernels(program), ElementsAre("matmul"));
  EXPECT_EQ(program.steps[1].as<Sm90Matmul>()->product.b.buffer, program.steps[0].result.buffer);
  EXPECT_EQ(program.weights[0], -1);
}

TEST_F(Lowering, AFootprintHasEveryOperandWithItsBytes) {
  const Size rows(Symbol{"rows", 1, 100});
  const Program program = lowered({add(linear(input({rows, 64}), 32), weight({32}))});
  const Footprint& footprint = program.steps.at(0).variants[0].problem->footprint;
  std::vector<std::tuple<int, bool, Size>> accesses;
  for (const Access& each : footprint.accesses)
    accesses.emplace_back(each.view.buffer, each.is_written, each.bytes);
  EXPECT_THAT(accesses, ElementsAre(std::tuple(program.inputs[0], false, 128 * rows),
                                    ::testing::FieldsAre(::testing::AnyOfArray(program.weights), false, 4096),
                                    ::testing::FieldsAre(::testing::AnyOfArray(program.weights), false, 64),
                                    std::tuple(program.outputs[0], true, 64 * rows)));
  EXPECT_EQ(footprint.operations, 2 * rows * 64 * 32);
}

TEST_F(Lowering, AGatherCountsOnlyTheRowsThatItPicks) {
  const Program program = lowered({ir::gather(weight({1000, 8}), {input({3}, DType::I64)}, false)});
  EXPECT_EQ(program.steps.at(0).variants[0].problem->footprint.accesses[0].bytes, 3 * 8 * 2);
  EXPECT_THAT(program.faults, ElementsAre(HasSubstr("out of range")));
}

TEST_F(Lowering, CountedRowsAreLaidOutForTheirBound) {
  const Symbol live{"live", 0, 64};
  graph.counted.push_back({live, 64, input({1}, DType::I32)});
  const Value rows = ir::slice(input({64, 32}), 0, 0, Size(live));
  const Program program = after("group_steps", {linear(rows, 32), linear(rows, 64)});
  ASSERT_THAT(kernels(program), ElementsAre("matmul", "matmul"));  // never a group
  for (const Step& step : program.steps) {
    EXPECT_EQ(step.result.layout.size(0), 64);
    EXPECT_TRUE(step.buffers(false).contains(program.inputs[0]));
    EXPECT_TRUE(step.variants[0].problem->footprint.live);
  }
}

TEST_F(Lowering, EmptyTensorsLaunchNothing) {
  const Size rows(Symbol{"rows", 0, 8}), depth(Symbol{"depth", 0, 8});
  EXPECT_THAT(after("split_ranges", {linear(input({0, 64}), 32)}).steps, IsEmpty());
  const Program program =
      after("split_ranges", {ir::matmul(input({rows, 8 * depth}), input({16, 8 * depth}))});
  EXPECT_THAT(kernels(program, {{"rows", 0}, {"depth", 1}}), IsEmpty());
  EXPECT_THAT(kernels(program, {{"rows", 1}, {"depth", 1}}), ElementsAre("matmul"));
  EXPECT_THAT(kernels(program, {{"rows", 1}, {"depth", 0}}), ElementsAre("plain_matmul"));
}

TEST_F(Lowering, AResultThatNoStepWritesMayBeReadIfItIsEmpty) {
  for (const Shape& shape : {Shape{0, 4}, Shape{4, 0}, Shape{0, 0}, Shape{3, 0, 2}}) {
    const Value empty = negate(input(shape));
    for (const Value& x : {empty, ir::move_axis(empty, 0, 1), ir::reshape(empty, {2, 0})}) {
      const Shape ones(x->rank(), 1);
      for (const Value& y : {ir::reduce(ir::Reduction::Sum, x, ir::all_axes(x)), ir::pad(x, ones, ones)})
        EXPECT_EQ(plan_of(after("alternate_directions", {y})).run.size(), 1) << to_string(x->shape);
    }
  }
}

// Rendering comes after lowering has ended, and refuses what a footprint lacks. The families that can be
// grouped are rendered in the tests of their parameters.
TEST_F(Lowering, EveryOtherFamilyRendersFromItsProblemAlone) {
  const Size n(Symbol{"n", 0, 4});
  const Value image = input({n, 16, 16, 32}), boxes = input({n, 4}), places = input({n}, DType::I64);
  const Value doubles = input({n, 2, 8, 16}, DType::F64), memory = input({1, 2, 1024 * n, 64});
  const auto convolve = [&](int64_t groups) {
    return ir::convolution(image, weight({32, 3, 3, 32 / groups}), {}, groups);
  };
  const auto group_norm = [&](int64_t pixels) {
    return ir::normalize(NormKind::Standard, input({n, pixels, 8, 4}), {1, 3});
  };
  const std::vector<Value> outputs{
      convolve(32),
      convolve(16),
      ir::convolution(doubles, weight({8, 1, 1, 16}, DType::F64), {}, 1),
      ir::matmul(doubles, doubles),
      ir::attention({}, {doubles, doubles, doubles}),
      ir::attention({}, {input({1, 2, 1, 64}), memory, memory}),
      group_norm(64),
      group_norm(1 << 16),
      ir::sort(input({n, 5000}), 1, true, 10),
      ir::suppress(input({n, 9, 4}), input({n, 9}, DType::I64), 0.5),
      ir::roi_align({.scales = {1, 0.5}}, {boxes, places, places, image, image}),
      ir::make_node({ir::op::Custom{.name = "mine", .blocks = n}, {boxes}, DType::F16, {n}})};
  for (const Target& target : all_targets()) {
    machine = {&target};
    const Program program = after("alternate_directions", outputs);
    std::set<int> written;
    for (const plan::Launch& launch : plan_of(program).run)
      written.insert(launch.writes.begin(), launch.writes.end());
    EXPECT_THAT(written, ::testing::IsSupersetOf(program.outputs)) << target.name;
  }
}

TEST_F(Lowering, ErrorsNameTheLayer) {
  const ir::LayerScope scope({"head"});
  const Value boxes = input({1, 1 << 20, 4}), classes = input({1, 1 << 20}, DType::I64);
  EXPECT_THAT([&] { lowered({ir::suppress(boxes, classes, 0.5)}); },
              ThrowsMessage<Error>(HasSubstr("layer 'head': non-maximum suppression")));
  const Program huge = after("split_ranges", {negate(ir::broadcast(input({1}), {int64_t{1} << 50}))});
  EXPECT_THAT([&] { plan_of(huge); }, ThrowsMessage<Error>(HasSubstr("layer 'head': a kernel would need")));
}

TEST_F(Lowering, AUsersKernelWithoutBlocksIsRefused) {
  const Value y = ir::make_node({ir::op::Custom{.name = "idle", .blocks = 0}, {input({4})}, DType::F16, {4}});
  EXPECT_THAT([&] { after("lower", {y}); }, ThrowsMessage<Error>(HasSubstr("idle asks for 0 blocks")));
}

class Verifier : public BackEnd {
 public:
  // The program with another kernel in its last step.
  Program with(const Footprint& footprint, const Resources& resources = {1}) const {
    Program changed = program;
    changed.steps.back().variants = untuned({}, "test", footprint, resources, [](Writer& /*writer*/) {});
    changed.steps.back().variants[0].candidates = {{}};
    return changed;
  }

  static void expect_refusal(const Program& wrong, const std::string& message) {
    EXPECT_THAT([&] { verify(wrong); }, ThrowsMessage<Error>(HasSubstr(message)));
  }

  Program program =
      after("split_ranges", {layer_norm(layer_norm(layer_norm(input({4, 8})))), negate(input({4, 8}))});
  View given{program.inputs[0], DType::F16, dense({4, 8})}, result = program.steps.back().result;
};

TEST_F(Verifier, RefusesWrongAccesses) {
  EXPECT_NO_THROW(verify(with(Footprint().read(given).write(result))));
  expect_refusal(with(Footprint().read(given)), "does not write its result");
  expect_refusal(with(Footprint().write(given).write(result)), "writes an input");
  expect_refusal(with(Footprint().read(result).write(result)), "reads what no earlier step writes");
  expect_refusal(with(Footprint().read({99, DType::F16, given.layout})), "names no buffer");
  expect_refusal(with(Footprint().read({given.buffer, DType::F32, given.layout})),
                 "mistakes a buffer's kind");
}

TEST_F(Verifier, KeepsWeightsAndActivationsApart) {
  const View prepared = program.allocate(DType::F16, given.layout, true);
  expect_refusal(with(Footprint().write(result).write(prepared)), "writes both weights and activations");
  program.steps.back().result = prepared;
  expect_refusal(with(Footprint().read(given).write(prepared)), "prepares a weight from an activation");
}

TEST_F(Verifier, RefusesWhatTheKernelOrTargetCannotDo) {
  const Footprint writes = Footprint().write(result);
  expect_refusal(with(writes, {.blocks = 1, .shared_bytes = 1 << 20}), "more than its target has");
  expect_refusal(with(writes, {.blocks = 16, .cluster = 16}), "more than its target has");
  Hints& hints = program.steps[0].variants[0].hints;
  hints = {.backwards = true};
  expect_refusal(program, "cannot go backwards");
  hints = {.next_weights = Access{given}};
  expect_refusal(program, "cannot prefetch");
}

TEST_F(Verifier, RefusesStepsOutOfOrderOrMissing) {
  Program swapped = program;
  std::swap(swapped.steps[0], swapped.steps[1]);
  expect_refusal(swapped, "reads what no earlier step writes");
  program.steps.pop_back();
  expect_refusal(program, "no step writes the output");
}

TEST_F(Verifier, TheWriterRefusesAnUndeclaredBuffer) {
  const Variants variants = untuned({}, "test", Footprint().read(given).write(result), {1}, nullptr);
  const Candidate candidate;
  const Hints hints;
  Writer writer(*variants[0].problem, candidate, hints);
  writer.pointer(given, false), writer.pointer(result, true);
  EXPECT_EQ(writer.finish().launch.arguments.size(), 2);
  const auto refuses = ThrowsMessage<Error>(HasSubstr("does not declare"));
  EXPECT_THAT([&] { writer.pointer(program.steps[0].result, false); }, refuses);
  EXPECT_THAT([&] { writer.pointer(given, true); }, refuses);
  EXPECT_THAT([&] { writer.load(result, {"i", "j"}, 1); }, refuses);
  EXPECT_THAT([&] { writer.tensor_map("out", {.base = {given.buffer}}, true); }, refuses);
}

}  // namespace
}  // namespace ingot::codegen
