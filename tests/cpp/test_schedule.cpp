// Where buffers lie, and what each step waits for.
#include <random>

#include "codegen/schedule/schedule.h"
#include "codegen_testing.h"

namespace ingot::codegen {
namespace {

using Edges = std::vector<std::vector<size_t>>;

bool overlap(const plan::Buffer& a, const plan::Buffer& b) {
  return a.storage == b.storage && a.offset < b.offset + b.bytes && b.offset < a.offset + a.bytes;
}

class Scheduler : public BackEnd {
 public:
  static plan::Plan placed(const Program& program) {
    plan::Plan plan;
    plan_memory(program, plan);
    return plan;
  }

  // As if no memory were reused.
  static Edges data_edges(const Program& program) {
    return find_dependencies(program, std::vector<plan::Buffer>(program.buffers.size()));
  }

  // Each layer reads one earlier result, and adds another if their widths agree.
  Program random_layers(unsigned seed) {
    std::mt19937 random(seed);
    graph = {};
    std::vector<Value> values{input({64, 64})};
    const auto pick = [&] {
      return values[values.size() - 1 - random() % std::min<size_t>(values.size(), 5)];
    };
    for (int i = 0; i < 40; ++i) {
      const Value y = linear(pick(), 64 << random() % 3), residual = pick();
      values.push_back(residual->shape == y->shape ? add(y, residual) : y);
    }
    return lowered({values.end() - 4, values.end()});
  }
};

TEST_F(Scheduler, NoTwoLiveBuffersOverlap) {
  for (unsigned seed = 0; seed < 10; ++seed) {
    const Program program = random_layers(seed);
    const plan::Plan plan = placed(program);
    // Replays the run, and notes which buffers still hold their values.
    std::set<int> intact(program.inputs.begin(), program.inputs.end());
    for (const Step& step : program.steps) {
      const plan::Buffer& place = plan.buffers[step.result.buffer];
      EXPECT_GE(place.bytes, program.buffers[step.result.buffer].bytes);
      EXPECT_LE(place.offset + place.bytes, plan.arena_bytes);
      std::erase_if(intact, [&](int buffer) { return overlap(plan.buffers[buffer], place); });
      intact.insert(step.result.buffer);
      for (const int buffer : step.buffers(false))
        ASSERT_TRUE(program.buffers[buffer].is_weight || intact.contains(buffer));
    }
    for (const int buffer : program.outputs) EXPECT_TRUE(intact.contains(buffer));
  }
}

TEST_F(Scheduler, AChainNeedsRoomForTwoResults) {
  Value x = input({64, 64});
  for (int i = 0; i < 8; ++i) x = linear(x, 64);
  const plan::Plan plan = placed(lowered({x}));
  EXPECT_EQ(plan.arena_bytes, 2 * 64 * 64 * 2);
  EXPECT_EQ(plan.peak_live_bytes, plan.arena_bytes);
  EXPECT_EQ(plan.persistent_bytes, 8 * 64 * 64 * 2);
}

TEST_F(Scheduler, ParametersStayWithTheCaller) {
  const Value x = input({64, 64}), parameter = input({64, 64});
  const Program program = lowered({ir::matmul(x, parameter)}, 1);
  const plan::Plan plan = placed(program);
  EXPECT_EQ(plan.buffers[program.inputs[0]].storage, plan::Storage::Arena);
  EXPECT_EQ(plan.buffers[program.inputs[1]].storage, plan::Storage::Caller);
  EXPECT_EQ(plan.arena_bytes, 2 * 64 * 64 * 2);
}

TEST_F(Scheduler, OnlyTheWeightsThatARunReadsAreKept) {
  const Program program = lowered({ir::matmul(input({64, 64}), negate(weight({64, 64})))});
  const plan::Plan plan = placed(program);
  EXPECT_EQ(plan.buffers[program.weights[0]].storage, plan::Storage::Scratch);
  EXPECT_EQ(plan.buffers[program.steps[0].result.buffer].storage, plan::Storage::Persistent);
  EXPECT_THAT(find_dependencies(program, plan.buffers), ElementsAre(IsEmpty(), IsEmpty()));
}

TEST_F(Scheduler, BranchesAreIndependent) {
  const Value x = input({64, 64});
  const Program program = lowered({ir::matmul(linear(x, 64), linear(x, 64))});
  EXPECT_EQ(find_dependencies(program, placed(program).buffers), (Edges{{}, {}, {1, 0}}));
}

TEST_F(Scheduler, WritersOfOneBuffersPartsAreIndependent) {
  const Value x = input({64, 64});
  const Program program = lowered({linear(ir::concat({linear(x, 64), linear(x, 64)}, 1), 64)});
  EXPECT_EQ(find_dependencies(program, placed(program).buffers), (Edges{{}, {}, {1, 0}}));
}

TEST_F(Scheduler, AnImpliedEdgeIsLeftOut) {
  const Value first = linear(input({64, 64}), 64);
  EXPECT_EQ(data_edges(lowered({ir::matmul(first, linear(linear(first, 64), 64))})),
            (Edges{{}, {0}, {1}, {2}}));
}

TEST_F(Scheduler, ReusedMemoryAddsAnEdge) {
  const Value a = input({64, 64}), b = input({64, 64});
  const Program program = lowered({linear(a, 64), linear(b, 64)});
  const plan::Plan plan = placed(program);
  ASSERT_TRUE(overlap(plan.buffers[program.inputs[0]], plan.buffers[program.outputs[1]]));
  EXPECT_EQ(data_edges(program), (Edges{{}, {}}));
  EXPECT_EQ(find_dependencies(program, plan.buffers), (Edges{{}, {0}}));
}

TEST_F(Scheduler, EdgesOrderEveryConflict) {
  for (unsigned seed = 0; seed < 5; ++seed) {
    const Program program = random_layers(seed);
    const plan::Plan plan = placed(program);
    const auto clobbers = [&](size_t writer, size_t other) {
      std::set<int> touched = program.steps[other].buffers(false);
      touched.insert(program.steps[other].result.buffer);
      const plan::Buffer& written = plan.buffers[program.steps[writer].result.buffer];
      return std::ranges::any_of(touched, [&](int buffer) { return overlap(plan.buffers[buffer], written); });
    };
    std::vector<std::set<size_t>> ancestors;
    for (const std::vector<size_t>& edges : find_dependencies(program, plan.buffers)) {
      std::set<size_t> before;
      for (const size_t edge : edges) before.insert(ancestors[edge].begin(), ancestors[edge].end());
      for (const size_t edge : edges) EXPECT_TRUE(before.insert(edge).second) << "it is implied";
      const size_t step = ancestors.size();
      for (size_t other = 0; other < step; ++other)
        EXPECT_TRUE(before.contains(other) || !(clobbers(step, other) || clobbers(other, step)));
      ancestors.push_back(before);
    }
  }
}

TEST_F(Scheduler, LaunchesOverlapOnlyWhereTheTargetAllows) {
  const Value y = linear(linear(input({64, 64}), 64), 64);
  for (const Target& target : all_targets()) {
    machine = {&target};
    const plan::Plan plan = plan_of(after("alternate_directions", {y}));
    EXPECT_THAT(plan.run.at(0).after, IsEmpty());
    EXPECT_THAT(plan.run.at(1).after, ElementsAre(::testing::FieldsAre(0, target.has_dependent_launch)));
  }
}

}  // namespace
}  // namespace ingot::codegen
