// Each pass over steps: where it applies, and its near misses.
#include "codegen/families/attention/attention.h"
#include "codegen/families/group/grouped.h"
#include "codegen/families/matmul/sm90.h"
#include "codegen/families/norm/group_norm.h"
#include "codegen_testing.h"

namespace ingot::codegen {
namespace {

const Product& product_of(const Variant& variant) {
  return dynamic_cast<const Sm90Matmul&>(*variant.problem).product;
}
Size dimension(const std::string& name, int64_t most) { return Size(Symbol{name, 1, most}); }

using FuseGates = BackEnd;

TEST_F(FuseGates, OneKernelComputesBothLayers) {
  const Value x = input({32, 64});
  const Program program = after("fuse_gates", {add(linear(x, 128), linear(x, 128))});
  ASSERT_EQ(program.steps.size(), 1);
  EXPECT_TRUE(product_of(launched(program)[0]).gate);
  EXPECT_EQ(program.steps[0].buffers(false),
            (std::set{program.inputs[0], program.weights[0], program.weights[1]}));
}

TEST_F(FuseGates, NearMisses) {
  const Value x = input({32, 64}), gate = linear(x, 128);
  const auto steps = [&](const std::vector<Value>& outputs) {
    return after("fuse_gates", outputs).steps.size();
  };
  EXPECT_EQ(steps({add(linear(x, 128), gate), gate}), 2) << "the gate is an output";
  EXPECT_EQ(steps({add(linear(x, 128), gate), layer_norm(gate)}), 3) << "another step reads the gate";
  EXPECT_EQ(steps({add(linear(input({32, 64}), 128), gate)}), 2) << "the inputs differ";
  EXPECT_EQ(steps({add(ir::matmul(x, input({128, 64})), gate)}), 2) << "one is no linear layer";
  machine = machine_of("sm_80");
  EXPECT_EQ(steps({add(linear(x, 128), gate)}), 2) << "the kernel takes no gate";
}

using ChainMatmuls = BackEnd;

TEST_F(ChainMatmuls, TheHiddenTensorIsStoredOnlyForOtherReaders) {
  const Value hidden = linear(input({20000, 64}), 256), y = linear(hidden, 64);
  for (const std::vector<Value>& outputs : {std::vector{y}, std::vector{y, hidden}}) {
    const Program program = after("chain_matmuls", outputs);
    ASSERT_THAT(kernels(program), ElementsAre("chained_matmuls"));
    EXPECT_EQ(program.steps.back().buffers(true).size(), outputs.size());
  }
}

TEST_F(ChainMatmuls, DynamicRowsKeepBothForms) {
  const Value x = input({dimension("rows", 100000), 64});
  const Program program = after("refine_ranges", {linear(linear(x, 256), 64)});
  for (const int64_t rows : {1, 16383, 16384, 100000})
    EXPECT_EQ(launched(program, {{"rows", rows}}).size(), rows < 16384 ? 2 : 1) << rows;
}

TEST_F(ChainMatmuls, ALayerJoinsOneChainAtMost) {
  const Value y = linear(linear(linear(input({20000, 64}), 128), 256), 64);
  EXPECT_THAT(kernels(after("chain_matmuls", {y})), ElementsAre("chained_matmuls", "matmul"));
}

using FoldNorms = BackEnd;

TEST_F(FoldNorms, TheMatmulsAroundANormDoItsWork) {
  const Program program = after("fold_norms", {linear(layer_norm(linear(input({32, 64}), 128)), 64)});
  ASSERT_THAT(kernels(program), ElementsAre("matmul", "matmul"));
  EXPECT_THAT(preparing_kernels(program), ElementsAre("sum"));
  const Product writer = product_of(launched(program)[0]), reader = product_of(launched(program)[1]);
  EXPECT_EQ(reader.a, writer.epilogue.result);
  EXPECT_EQ(reader.norm.value().parts, writer.moments.value().view);
}

TEST_F(FoldNorms, AnRmsNormOrAResidualNeedsNoColumnSums) {
  const Value hidden = linear(input({32, 128}), 128), branch = linear(linear(hidden, 128), 128);
  for (const Value& y :
       {linear(ir::normalize(NormKind::Rms, hidden, {1}), 64), add(branch, layer_norm(hidden))}) {
    const Program program = after("fold_norms", {y});
    EXPECT_THAT(kernels(program), ::testing::Each("matmul"));
    EXPECT_FALSE(product_of(launched(program).back()).norm.value().centres_a);
    EXPECT_THAT(preparing_kernels(program), IsEmpty());
  }
}

TEST_F(FoldNorms, DynamicRowsKeepBothForms) {
  const Value x = input({dimension("rows", 4096), 64});
  const Program program = after("refine_ranges", {linear(layer_norm(linear(x, 128)), 64)});
  for (const int64_t rows : {1, 500, 1024, 1025, 4096}) {
    const std::vector<Variant> run = launched(program, {{"rows", rows}});
    const bool folds = rows <= 1024;
    ASSERT_EQ(run.size(), folds ? 2 : 3) << rows;
    EXPECT_EQ(product_of(run.front()).moments.has_value(), folds) << rows;
    EXPECT_EQ(product_of(run.back()).norm.has_value(), folds) << rows;
  }
}

TEST_F(FoldNorms, NearMisses) {
  const Value x = input({32, 64}), norm = layer_norm(linear(x, 128));
  const auto keeps_norm = [&](const std::vector<Value>& outputs) {
    return contains(kernels(after("fold_norms", outputs)), "norm");
  };
  EXPECT_TRUE(keeps_norm({linear(norm, 64), norm})) << "it is an output";
  EXPECT_TRUE(keeps_norm({linear(norm, 64), ir::reduce(ir::Reduction::Sum, norm, {0})})) << "a sum reads it";
  EXPECT_TRUE(keeps_norm({add(linear(norm, 128), norm)})) << "one kernel reads it twice";
  EXPECT_TRUE(keeps_norm({linear(ir::slice(norm, 0, 0, 16), 64)})) << "the reader takes only some rows";
  EXPECT_TRUE(keeps_norm({linear(negate(norm), 64)})) << "it has an epilogue";
  EXPECT_TRUE(keeps_norm({linear(layer_norm(x), 64)})) << "no matmul writes its input";
  for (const int64_t width : {72, 8224})
    EXPECT_TRUE(keeps_norm({linear(layer_norm(linear(x, width)), 64)})) << width;
  EXPECT_TRUE(keeps_norm({linear(layer_norm(linear(input({1025, 64}), 128)), 64)})) << "too many rows";
  EXPECT_TRUE(keeps_norm({linear(layer_norm(linear(input({1024, 64}), 128)), 4096)})) << "too many results";
}

class StoreCellMoments : public BackEnd {
 public:
  Value convolved(int64_t side) {
    return ir::convolution(input({1, side, side, 64}), weight({128, 1, 1, 64}), {}, 1);
  }
  Program normed(const Value& image) const {
    const Value groups = ir::reshape(image, {1, image->shape[1] * image->shape[2], 32, 4});
    return after("store_cell_moments", {ir::normalize(NormKind::Standard, groups, {1, 3}, 1e-5)});
  }
  static std::optional<View> cells_of(const Program& program) {
    return program.steps.at(program.steps.size() - 2).as<GroupMoments>()->norm.cells;
  }
};

TEST_F(StoreCellMoments, TheNormReadsWhatTheConvolutionStores) {
  const Program program = normed(convolved(256));
  ASSERT_THAT(kernels(program), ElementsAre("matmul", "group_moments", "group_norm"));
  EXPECT_EQ(cells_of(program), product_of(launched(program)[0]).moments.value().view);
  EXPECT_TRUE(program.steps[2].buffers(false).contains(program.steps[1].result.buffer));
}

TEST_F(StoreCellMoments, NearMisses) {
  EXPECT_FALSE(cells_of(normed(convolved(240)))) << "the image fits in L2";
  EXPECT_FALSE(cells_of(normed(convolved(257)))) << "it has no whole number of cells";
  EXPECT_FALSE(cells_of(normed(input({1, 256, 256, 128})))) << "no convolution writes it";
}

class SplitKeys : public BackEnd {
 public:
  Program attend(const Size& heads, const Size& queries, const Size& keys, const ir::Band& band = {}) {
    const Value memory = input({1, heads, keys, 64});
    return after("split_ranges",
                 {ir::attention({.band = band}, {input({1, heads, queries, 64}), memory, memory})});
  }
};

TEST_F(SplitKeys, FewQueriesShareOutManyKeys) {
  const Program program = attend(8, 1, dimension("keys", 8192));
  EXPECT_THAT(kernels(program, {{"keys", 1023}}), ElementsAre("attention"));
  EXPECT_THAT(kernels(program, {{"keys", 1024}}), ElementsAre("attention", "merge_attention"));
  const Attention& first = program.steps.at(0).as<FastAttention>()->attention;
  EXPECT_EQ(first.splits.evaluate({{"keys", 1024}}), 4);
  EXPECT_EQ(first.splits.evaluate({{"keys", 8192}}), 32);
}

TEST_F(SplitKeys, NearMisses) {
  EXPECT_EQ(attend(8, 64, 4096).steps.size(), 2);
  EXPECT_EQ(attend(8, 65, 4096).steps.size(), 1) << "too many queries";
  EXPECT_EQ(attend(128, 1, 4096).steps.size(), 1) << "the heads fill the GPU";
  EXPECT_EQ(attend(8, 1, 4096, {.after = 0}).steps.size(), 1) << "the band hides most keys";
  EXPECT_EQ(attend(8, 1, 4096, {.after = 0, .from_end = true}).steps.size(), 2);
}

using SplitRanges = BackEnd;

TEST_F(SplitRanges, EverySizeHasExactlyOneVariant) {
  const Size batch = dimension("batch", 9), length = dimension("length", 300);
  const Value rows = input({batch * length, 256}), heads = input({batch, 4, length, 64});
  for (const Target& target : all_targets()) {
    machine = {&target};
    for (const Value& y : {linear(rows, 768), layer_norm(rows), ir::attention({}, {heads, heads, heads})}) {
      const Program program = after("refine_ranges", {y});
      ASSERT_GT(program.steps.at(0).variants.size(), 1);
      for (int64_t b = 1; b <= 9; b += 4) {
        for (int64_t n = 1; n <= 300; ++n)
          ASSERT_EQ(launched(program, {{"batch", b}, {"length", n}}).size(), 1) << b << " x " << n;
      }
    }
  }
}

TEST_F(SplitRanges, ARangeEndsAtTheExample) {
  graph.example = {{"rows", 200}};
  const Program program = after("split_ranges", {linear(input({dimension("rows", 2048), 64}), 64)});
  for (const Variant& variant : program.steps.at(0).variants) {
    EXPECT_EQ(variant.is_exact, variant.most == 200);
    EXPECT_TRUE(variant.when.holds(variant.sample));
    EXPECT_TRUE(std::ranges::is_sorted(variant.candidates, {}, &Candidate::estimate));
  }
  EXPECT_TRUE(launched(program, graph.example).at(0).is_exact);
}

TEST_F(SplitRanges, ItRunsWithoutOptimising) {
  Program program = lowered({linear(input({32, 64}), 64)});
  Names stages;
  run_step_passes(program, false, [&](const std::string& name, const Program&) { stages.push_back(name); });
  EXPECT_THAT(stages, ElementsAre("lower", "split_ranges", "commit_states"));
  ASSERT_EQ(program.steps.at(0).variants.size(), 1);
  EXPECT_GT(program.steps[0].variants[0].candidates.size(), 1);
}

using RefineRanges = BackEnd;

TEST_F(RefineRanges, CutsOnlyWhereOtherTilesAreBetter) {
  const Value y = linear(input({dimension("rows", 8192), 3072}), 768);
  const Program before = after("group_steps", {y}), program = after("refine_ranges", {y});
  const Variants& ranges = program.steps.at(0).variants;
  ASSERT_GT(ranges.size(), before.steps[0].variants.size());
  for (size_t i = 1; i < ranges.size(); ++i) {
    const int64_t limit = ranges[i - 1].most;
    EXPECT_EQ(ranges[i].least, limit + 1);
    EXPECT_EQ(launched(program, {{"rows", limit}}).at(0).most, limit);
    EXPECT_EQ(launched(program, {{"rows", limit + 1}}).at(0).least, limit + 1);
    const bool is_new = launched(before, {{"rows", limit}}).at(0).most != limit;
    EXPECT_TRUE(!is_new || ranges[i - 1].candidates[0].name != ranges[i].candidates[0].name) << limit;
  }
}

TEST_F(RefineRanges, NearMisses) {
  EXPECT_EQ(after("refine_ranges", {linear(input({8192, 3072}), 768)}).steps.at(0).variants.size(), 1);
  machine = machine_of("sm_80");
  const Value y = linear(input({dimension("rows", 8192), 3072}), 768);
  EXPECT_EQ(after("refine_ranges", {y}).steps[0].variants.size(),
            after("group_steps", {y}).steps[0].variants.size());
}

class ProjectAttention : public BackEnd {
 public:
  static constexpr int kSequences = 24;

  Value project(const Size& length) { return linear(input({kSequences * length, 256}), 3 * 256); }
  static Value attend(const Value& projected, int64_t head_size = 64, std::array<int, 3> thirds = {0, 1, 2}) {
    const Shape shape{kSequences, floor_div(projected->shape[0], kSequences), 256 / head_size, head_size};
    std::vector<Value> operands;
    for (const int third : thirds)
      operands.push_back(
          ir::permute(ir::reshape(ir::slice(projected, 1, third * 256, 256), shape), {0, 2, 1, 3}));
    return ir::permute(ir::attention({}, operands), {0, 2, 1, 3});
  }
  bool fuses(const std::vector<Value>& outputs) const {
    return contains(kernels(after("project_attention", outputs)), "projected_attention");
  }
};

TEST_F(ProjectAttention, TheProjectionsNeverReachMemory) {
  const Program program = after("project_attention", {attend(project(128))});
  ASSERT_THAT(kernels(program), ElementsAre("projected_attention"));
  EXPECT_EQ(program.steps[0].buffers(false), (std::set{program.inputs[0], program.weights[0]}));
  EXPECT_EQ(program.steps[0].buffers(true), std::set{program.outputs[0]});
}

TEST_F(ProjectAttention, EachLengthRunsOneFormOrTheOther) {
  const Program program = after("project_attention", {attend(project(dimension("length", 300)))});
  const Names fused{"projected_attention"}, apart{"matmul", "attention"};
  for (int64_t n = 1; n <= 300; ++n) {
    const Names names = kernels(program, {{"length", n}});
    ASSERT_TRUE(names == apart || (names == fused && n > 32 && n <= 256)) << n;
  }
  EXPECT_EQ(kernels(program, {{"length", 128}}), fused);
}

TEST_F(ProjectAttention, NearMisses) {
  const Value projected = project(128);
  EXPECT_TRUE(fuses({attend(projected, 32, {2, 0, 1})}));
  EXPECT_FALSE(fuses({attend(projected), projected})) << "the projection is an output";
  EXPECT_FALSE(fuses({attend(projected), layer_norm(projected)})) << "another step reads it";
  EXPECT_FALSE(fuses({attend(project(32))})) << "the sequences are too short";
  EXPECT_FALSE(fuses({attend(projected, 128)})) << "the heads are too wide";
  EXPECT_FALSE(fuses({attend(projected, 64, {0, 0, 2})})) << "the queries are the keys";
}

using GroupSteps = BackEnd;

TEST_F(GroupSteps, BranchesShareALaunchAtEachDepth) {
  std::vector<Value> towers;
  for (const int64_t width : {32, 64, 96})
    towers.push_back(linear(linear(layer_norm(input({16, 64})), width), 32));
  const Program program = after("group_steps", towers);
  ASSERT_THAT(kernels(program), ElementsAre("grouped_norm", "grouped_matmul", "grouped_matmul"));
  EXPECT_EQ(program.steps[2].buffers(true), std::set(program.outputs.begin(), program.outputs.end()));
}

TEST_F(GroupSteps, NearMisses) {
  const Value x = input({16, 64}), large = input({8192, 4096}), heads = input({1, 1, 16, 64});
  const auto steps = [&](const std::vector<Value>& outputs) {
    return after("group_steps", outputs).steps.size();
  };
  EXPECT_EQ(steps({linear(linear(x, 64), 64)}), 2) << "one reads the other";
  EXPECT_EQ(steps({linear(x, 64), layer_norm(x)}), 2) << "their kernels are of different classes";
  EXPECT_EQ(steps({linear(large, 4096), linear(large, 4096)}), 2) << "each fills the GPU";
  EXPECT_EQ(
      steps({ir::attention({}, {heads, heads, heads}), ir::attention({.scale = 2}, {heads, heads, heads})}),
      2);
}

// As a member of a struct: with the most padding that can come before it, and its count of blocks.
int64_t packed_bytes(const std::vector<plan::Argument>& arguments) {
  int64_t bytes = 0, widest = 4;
  for (const plan::Argument& argument : arguments) {
    const auto* integer = std::get_if<plan::Integer>(&argument);
    const bool is_map = std::holds_alternative<plan::TensorMap>(argument);
    const int64_t alignment = is_map ? 64 : integer != nullptr ? integer->bytes : 8;
    bytes = blocks_of(bytes, alignment) * alignment + (is_map ? 128 : alignment);
    widest = std::max(widest, alignment);
  }
  return (widest - 4) + blocks_of(bytes, widest) * widest + 4;
}

TEST_F(GroupSteps, AGroupStaysWithinItsTargetsParameters) {
  std::vector<Value> branches(100);
  for (Value& branch : branches) branch = add(linear(input({16, 64}), 32), weight({32}));
  for (const Target& target : all_targets()) {
    machine = {&target};
    const plan::Plan plan = plan_of(after("group_steps", branches));
    EXPECT_LT(plan.run.size(), 10) << target.name;
    for (const plan::Launch& launch : plan.run)
      EXPECT_LE(packed_bytes(launch.arguments), target.parameter_bytes);
  }
}

class ParameterBytes : public BackEnd {
 public:
  // One of each problem that can be grouped.
  std::vector<Value> problems(const Size& a, const Size& b, const Size& c) {
    const Value image = input({a, b + 2, c + 2, 64}), rows = input({a * b, 64});
    const Value turned = ir::permute(image, {2, 0, 1, 3}), indices = input({a, c}, DType::I64);
    const Value offsets = ir::check_offsets(input({c + 1}, DType::I32), a * b, b);
    const Value positions =
        ir::broadcast(ir::reshape(ir::slice(ir::iota(a + b * c), 0, a, b * c), {b, c}), {a, b, c});
    const Value order = input({a, c}, DType::I64);
    return {
        add(add(linear(rows, 64), weight({64})), input({a * b, 64})),
        linear(layer_norm(linear(rows, 64)), 32),
        add(linear(rows, 36), linear(rows, 36)),
        ir::matmul(turned, input({c + 2, a, 24, 64})),
        ir::convolution(image, weight({32, 3, 3, 64}), {}, 1),
        ir::pool(ir::Reduction::Max, turned, {1, 2}, {}),
        ir::pad(turned, {a, b, c, 0}, {c, 1, a, 0}),
        ir::permute(image, {0, 3, 1, 2}),
        add(ir::reshape(turned, {a, b + 2, c + 2, 64}), image),
        ir::build(ir::Term(ir::permute(positions, {2, 1, 0})) * a + b * c),
        ir::gather(turned, {indices, indices}, true),
        ir::blend(turned, input({a, c}), {indices, indices}, 1),
        ir::scatter({ir::Merge::Sum}, input({a, b, 8}), input({a, c, 8}), {indices, order}),
        ir::scatter({ir::Merge::Sum, {b}}, input({a, b, 8}), input({a, c, 8}), {indices}),
        ir::search(input({b}, DType::I64), indices),
        ir::checked(input({a, b}, DType::Bool), "false"),
        ir::reduce(ir::Reduction::Sum, turned, {0, 2}),
        ir::reduce_sequences(ir::Reduction::Mean, rows, offsets),
        ir::scan(ir::Reduction::Sum, turned, 1),
        ir::normalize(NormKind::Softmax, turned, {1, 3}),
    };
  }

  void expect_bounds(const std::vector<Value>& outputs) {
    for (const char* target : {"sm_90", "gfx942"}) {
      machine = machine_of(target);
      int checked = 0;
      for (const Step& step : after("split_ranges", outputs).steps) {
        for (const Variant& variant : step.variants) {
          const Problem& problem = *variant.problem;
          if (problem.family.grouping == Grouping::Never) continue;
          const plan::Launch launch = problem.render(variant.candidates[0], {}).launch;
          EXPECT_LE(packed_bytes(launch.arguments), parameter_bytes_of(problem))
              << target << ": " << step.summary;
          ++checked;
        }
      }
      EXPECT_GE(checked, outputs.size());
    }
  }
};

TEST_F(ParameterBytes, BoundStaticArguments) { expect_bounds(problems(3, 20, 7)); }
TEST_F(ParameterBytes, BoundDynamicArguments) {
  expect_bounds(problems(dimension("a", 4), dimension("b", 30), dimension("c", 9)));
}
TEST_F(ParameterBytes, BoundArgumentsOf64Bits) {
  expect_bounds(problems(dimension("a", 256), dimension("b", 512), dimension("c", 512)));
}

using Neighbours = BackEnd;

TEST_F(Neighbours, AMatmulPrefetchesTheNextOnesWeights) {
  const Value first = linear(input({2048, 512}), 512), second = linear(layer_norm(first), 4096);
  const Program program = after("prefetch_weights", {linear(second, 4096)});
  const std::vector<Variant> run = launched(program);
  ASSERT_THAT(kernels(program), ElementsAre("matmul", "norm", "matmul", "matmul"));
  EXPECT_EQ(run[0].hints.next_weights.value().view.buffer, program.weights[1]);
  EXPECT_EQ(run[0].hints.next_weights.value().bytes, 4096 * 512 * 2);
  EXPECT_FALSE(run[1].hints.next_weights);
  EXPECT_EQ(run[2].hints.next_weights.value().bytes, 6 << 20);  // only the start of a large one
  EXPECT_FALSE(run[3].hints.next_weights);
}

TEST_F(Neighbours, AnActivationIsNeverPrefetched) {
  const Value first = linear(input({64, 64}), 64), y = ir::matmul(first, input({64, 64}));
  EXPECT_FALSE(launched(after("prefetch_weights", {y})).at(0).hints.next_weights);
  Program with_parameter = lowered({y}, 1);
  run_step_passes(with_parameter, true);
  EXPECT_TRUE(launched(with_parameter).at(0).hints.next_weights);
}

TEST_F(Neighbours, AReaderOfALargeResultStartsWhereItsWriterEnded) {
  const auto directions = [&](int64_t rows) {
    const Value y = linear(linear(layer_norm(linear(input({rows, 512}), 512)), 512), 512);
    std::vector<bool> backwards;
    for (const Variant& variant : launched(after("alternate_directions", {y})))
      backwards.push_back(variant.hints.backwards);
    return backwards;
  };
  EXPECT_THAT(directions(16384), ElementsAre(false, true, false, true));
  EXPECT_THAT(directions(2048), ElementsAre(false, false, false, false));
}

}  // namespace
}  // namespace ingot::codegen
