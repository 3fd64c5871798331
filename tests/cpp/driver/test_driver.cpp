// What the runtime asks of the CUDA driver, and what it says when the driver cannot serve.
#include <bit>
#include <cstring>
#include <thread>

#include "gpu/gpus.h"
#include "on_mock.h"
#include "runtime/engine.h"
#include "runtime/graph_cache.h"

namespace ingot::testing {
namespace {

using runtime::Engine;
using ::testing::AllOf;
using ::testing::Contains;
using ::testing::ElementsAre;
using ::testing::HasSubstr;

// x [n] is doubled in place, and from 100 elements on doubled twice. A negative first element is a fault.
plan::Plan doubling_plan() {
  const Symbol symbol{"n", 0, 1000};
  const Size n(symbol);
  plan::Plan plan{.target = "sm_90", .symbols = {symbol}};
  plan.inputs = {{"x", DType::I32, {n}, {}, 0}};
  plan.outputs = {{"y", DType::I32, {n}, {}, 0}};
  plan.buffers = {{plan::Storage::Arena, 0, 4000}};
  plan.arena_bytes = 4096;
  plan.kernels = {
      {"twice", "", "binary", 32}, {"idle", "", "binary", 32, 0, 2}, {"filler", "", "binary", 32}};
  plan.strided_copy = 1;
  plan.faults = {"layer 'first': a negative element"};
  const std::vector<plan::Argument> arguments{plan::Pointer{0}, plan::Integer{n, 8}, plan::ErrorWord{}};
  plan.run = {{.grid = {n, 1, 1}, .arguments = arguments},
              {.when = at_least(n, 100), .arguments = arguments, .after = {{0, false}}},
              {.kernel = 1, .grid = {2 * n, 1, 1}, .after = {{1, true}}}};
  // A short run would be launched without a graph.
  for (int last = 2; last < 4; ++last)
    plan.run.push_back({.kernel = 2, .grid = {n, 1, 1}, .after = {{last, false}}});
  return plan;
}

void twice(const void* parameters) {
  struct {
    int* x;
    int64_t n;
    uint32_t* error_word;
  } p{};
  std::memcpy(&p, parameters, sizeof(p));
  if (p.x[0] < 0) *p.error_word = 1;
  for (int64_t i = 0; i < p.n; ++i) p.x[i] <<= 1;  // a product of unset memory could overflow
}

gpu::Stream stream(uintptr_t number) { return std::bit_cast<gpu::Stream>(number); }

class Driver : public OnMock {
 protected:
  Driver() { mock_cuda.kernels["twice"] = twice; }

  static std::unique_ptr<Engine> make(const std::string& device = "", plan::Plan plan = doubling_plan()) {
    return std::make_unique<Engine>(plan::File{{std::move(plan)}}, runtime::place("sm_90", device));
  }

  // The driver's log of one call.
  std::vector<std::string> call(Engine& engine, int64_t n, uintptr_t on = 0, int device = 0) {
    mock_cuda.log.clear();
    engine.run(std::array{TensorView{x_.data(), DType::I32, {n}, {}, device}},
               std::array{TensorView{y_.data(), DType::I32, {n}, {}, device}}, stream(on));
    std::erase_if(mock_cuda.log, [](const std::string& line) { return line.find("filler") != line.npos; });
    return mock_cuda.log;
  }

  static bool has_replay(const std::vector<std::string>& log) {
    return std::ranges::any_of(log, [](const std::string& line) { return line.starts_with("replay"); });
  }

  // The log of the first call that finds its graph, which another thread builds.
  std::vector<std::string> warm_call(Engine& engine, int64_t n, uintptr_t on = 0, int device = 0) {
    for (int tries = 0; tries < 100'000 && !has_replay(call(engine, n, on, device)); ++tries)
      std::this_thread::sleep_for(std::chrono::microseconds(100));
    return mock_cuda.log;
  }

  std::vector<int> x_ = std::vector<int>(1000, 3), y_ = std::vector<int>(1000);
};

// The driver is opened once, so these need a process that has not done so.
void exit_with_message() {
  std::fputs(runtime::place("sm_90", "").refusal.c_str(), stderr);
  std::exit(0);
}

TEST(DriverDeathTest, NamesWhatIsMissing) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  EXPECT_EXIT((mock_cuda.version = 11080, exit_with_message()), ::testing::ExitedWithCode(0),
              "supports CUDA 11.8, but Ingot needs 12.4 or later; update the driver");
  EXPECT_EXIT((mock_cuda.gpus.clear(), exit_with_message()), ::testing::ExitedWithCode(0),
              "CUDA_VISIBLE_DEVICES");
}

TEST_F(Driver, RefusesAnotherGpuByName) {
  mock_cuda.gpus = {{"Tesla T4", 75}};
  const auto names_it =
      AllOf(HasSubstr("for sm_90"), HasSubstr("tensor cores"), HasSubstr("cuda:0 is Tesla T4 (sm_75)"));
  EXPECT_THAT(failure_of([] { make("cuda:0"); }), names_it);
  EXPECT_THAT(failure_of([] { make("cuda:1"); }), HasSubstr("there is no cuda:1"));

  const auto compiled = make();
  EXPECT_THAT(failure_of([&] { call(*compiled, 1); }), names_it);
  const std::string path = ::testing::TempDir() + "other_gpu.ingot";
  compiled->save(path, true);
  EXPECT_THAT(failure_of([&] { Engine::load(path, ""); }), names_it);
  mock_cuda.gpus.emplace_back("NVIDIA H200", 90);
  EXPECT_EQ(Engine::load(path, "")->placement().name, "cuda:1");
  std::remove(path.c_str());
}

TEST_F(Driver, RefusesWhatDoesNotFit) {
  plan::Plan plan = doubling_plan();
  plan.persistent_bytes = 40 << 20;
  plan.arena_bytes = 30 << 20;
  EXPECT_THAT(failure_of([&] { make("", plan); }),
              AllOf(HasSubstr("40 MiB for weights, 30 MiB for its arena"), HasSubstr("24 of 80 MiB free")));
  plan.kernels[1].shared_bytes = 300'000;
  EXPECT_THAT(failure_of([&] { make("", plan); }), HasSubstr("needs 300000 bytes of shared memory"));
}

TEST_F(Driver, ANewShapeIsLaunchedDirectly) {
  const auto engine = make();
  EXPECT_THAT(call(*engine, 100, 5),
              ElementsAre("copy 400 on 5", "launch twice x 100, dependent on 5", "launch twice x 1 on 5",
                          "launch idle x 200, cluster 2 on 5", "copy 400 on 5", "record on 5"));
  EXPECT_EQ(y_[99], 12);
}

TEST_F(Driver, AWarmCallIsOneGraphBetweenCopies) {
  const auto engine = make();
  // The driver may have given the handle to a new stream meanwhile.
  EXPECT_THAT(warm_call(*engine, 100, 5), ElementsAre("wait on 5", "copy 400 on 5", "replay on 5 of cuda:0",
                                                      "copy 400 on 5", "record on 5"));
  EXPECT_THAT(mock_cuda.replayed, ElementsAre("twice x 100", "twice x 1", "idle x 200, cluster 2",
                                              "filler x 100", "filler x 100"));
  y_[99] = 0;
  EXPECT_EQ(call(*engine, 100, 6).front(), "wait on 6");
  EXPECT_EQ(y_[99], 12);
}

TEST_F(Driver, SkippedLaunchesPassOnTheirEdges) {
  const auto engine = make();
  warm_call(*engine, 7);
  EXPECT_THAT(mock_cuda.replayed,
              ElementsAre("twice x 7", "idle x 14, cluster 2", "filler x 7", "filler x 7"));
  EXPECT_EQ(y_[6], 6);
  EXPECT_THAT(call(*engine, 0), ElementsAre("record on 0"));
}

TEST_F(Driver, AGraphLeavesBranchesSideBySide) {
  plan::Plan plan = doubling_plan();
  plan.run[3].after = {{0, false}};
  plan.run[4].after = {{2, false}, {3, false}};
  const auto engine = make("", plan);
  warm_call(*engine, 100);
  EXPECT_EQ(mock_cuda.edges, (std::vector<std::vector<int>>{{}, {0}, {1}, {0}, {2, 3}}));
  warm_call(*engine, 7);
  EXPECT_EQ(mock_cuda.edges, (std::vector<std::vector<int>>{{}, {0}, {0}, {1, 2}}));
}

TEST_F(Driver, RareShapesLeaveNothingBehind) {
  const auto engine = make();
  const int before = mock_cuda.objects;
  for (int round = 0; round < 3; ++round) {
    for (int n = 1; n <= 1000; ++n) EXPECT_FALSE(has_replay(call(*engine, n)));
  }
  EXPECT_EQ(mock_cuda.objects, before);
}

TEST_F(Driver, AGraphMakesWayOnlyWhenItHasLongBeenIdle) {
  constexpr int kMost = runtime::GraphCache::kMostGraphs;
  const auto engine = make();
  const int before = mock_cuda.objects;
  for (int n = 1; n <= kMost; ++n) warm_call(*engine, n);
  for (int round = 0; round < 20; ++round) {
    for (int n = 1; n <= kMost; ++n) EXPECT_TRUE(has_replay(call(*engine, n)));
    EXPECT_FALSE(has_replay(call(*engine, 500)));
  }
  EXPECT_TRUE(has_replay(warm_call(*engine, 500)));
  EXPECT_FALSE(has_replay(call(*engine, 1)));
  EXPECT_TRUE(has_replay(call(*engine, 2)));
  EXPECT_EQ(mock_cuda.objects - before, 2 * kMost);  // each with its source
}

TEST_F(Driver, GoesOnWithoutAGraphThatTheDriverRefuses) {
  mock_cuda.refuses_graphs = true;
  const auto engine = make();
  for (int round = 0; round < 50; ++round) {
    y_[6] = 0;
    EXPECT_FALSE(has_replay(call(*engine, 7)));
    EXPECT_EQ(y_[6], 6);
    std::this_thread::yield();
  }
}

// Its kernels work on the output, which is apart from the input, as in a compiled plan.
plan::Plan plan_with_two_buffers() {
  plan::Plan plan = doubling_plan();
  plan.buffers.push_back({plan::Storage::Arena, 4096, 4000});
  plan.arena_bytes = 8192;
  plan.inputs[0].buffer = 1;
  return plan;
}

TEST_F(Driver, AShortRunWorksOnTheCallersTensors) {
  plan::Plan plan = plan_with_two_buffers();
  plan.run.resize(3);
  const auto engine = make("", plan);
  y_[6] = 4;
  EXPECT_THAT(call(*engine, 7, 5), ElementsAre("launch twice x 7, dependent on 5",
                                               "launch idle x 14, cluster 2 on 5", "record on 5"));
  EXPECT_EQ(y_[6], 8);
}

// A chain of dependent launches, each on one block more than the last. `readers` has the launch that reads
// each input, and the last launch writes the output.
plan::Plan chain_plan(const std::vector<int>& readers) {
  constexpr int kLaunches = 12;
  plan::Plan plan{.target = "sm_90"};
  plan.kernels = {{"step", "", "binary", 32}};
  for (int i = 0; i < kLaunches; ++i) {
    plan.run.push_back({.grid = {i + 1, 1, 1}});
    if (i > 0) plan.run.back().after = {{i - 1, true}};
  }
  const auto add_port = [&](std::vector<plan::Port>& ports) {
    ports.push_back({"x", DType::I32, {4}, {}, static_cast<int>(plan.buffers.size())});
    plan.buffers.push_back({plan::Storage::Arena, plan.arena_bytes, 16});
    plan.arena_bytes += 256;
    return ports.back().buffer;
  };
  for (const int reader : readers) plan.run[reader].reads.push_back(add_port(plan.inputs));
  plan.run.back().writes = {add_port(plan.outputs)};
  return plan;
}

TEST_F(Driver, AGraphFollowsTheCallersTensors) {
  plan::Plan plan = chain_plan({1});
  plan.run[1].arguments = {plan::TensorMap{{0}, DType::I32, {4}, {}, {4}, 0}};
  const auto engine = make("", plan);
  warm_call(*engine, 4);
  EXPECT_THAT(mock_cuda.replayed, Contains("step x 12, dependent"));
  EXPECT_THAT(call(*engine, 4), ElementsAre("replay on 0 of cuda:0", "record on 0"));
  x_ = std::vector<int>(4);
  EXPECT_THAT(call(*engine, 4),
              ElementsAre(HasSubstr("tiled"), "update step x 2", "replay on 0 of cuda:0", "record on 0"));
}

TEST_F(Driver, ARunThatReadsParametersEarlyStartsAfterTheCallersWork) {
  plan::Plan plan = chain_plan({2});
  plan.buffers[0].storage = plan::Storage::Caller;
  plan.run[0].grid[0] = 0;
  const std::vector<std::string> log = call(*make("", plan), 4);
  EXPECT_THAT(std::span(log).first(2),
              ElementsAre("launch step x 2 on 0", "launch step x 3, dependent on 0"));
}

TEST_F(Driver, APortThatManyLaunchesUseIsCopied) {
  plan::Plan plan = chain_plan({0});
  for (plan::Launch& launch : plan.run) launch.reads = {0};
  const auto engine = make("", plan);
  EXPECT_THAT(warm_call(*engine, 4), ElementsAre("copy 16 on 0", "replay on 0 of cuda:0", "record on 0"));
}

TEST_F(Driver, LaunchesDirectlyInsideACapture) {
  const auto engine = make("", plan_with_two_buffers());
  call(*engine, 7, 5);
  mock_cuda.capturing = stream(9);
  EXPECT_THAT(call(*engine, 7, 9),
              ElementsAre("launch twice x 7, dependent on 9", "launch idle x 14, cluster 2 on 9"));
  EXPECT_THAT(failure_of([&] { call(*engine, 7, 9, TensorView::kHost); }),
              HasSubstr("all its tensors on the GPU"));
  mock_cuda.captured_objects.clear();
}

TEST_F(Driver, NamesCallsAndLaunchesForProfilers) {
  plan::Plan plan = plan_with_two_buffers();
  plan.run.resize(1);
  plan.run[0].layers = {"first"};
  plan.run[0].summary = "double";
  const auto engine = make("", plan);
  mock_cuda.traces = true;
  EXPECT_THAT(call(*engine, 7), ElementsAre("{ run", "{ first: double", "launch twice x 7, dependent on 0",
                                            "}", "record on 0", "}"));
}

TEST_F(Driver, AProfileCostsAFixedNumberOfRuns) {
  const auto runs_for = [&](int launches) {
    plan::Plan plan = doubling_plan();
    plan.run.resize(1);
    plan.run.resize(launches, {.kernel = 2});
    int runs = 0;
    mock_cuda.kernels["twice"] = [&](const void*) { ++runs; };
    const auto timings = make("", plan)->profile(std::array{TensorView{x_.data(), DType::I32, {1}}}, nullptr);
    EXPECT_EQ(timings.size(), launches);
    EXPECT_EQ(timings.back().launch, launches - 1);
    return runs;
  };
  EXPECT_LE(runs_for(60), runs_for(6));
}

TEST_F(Driver, TakesHostTensorsOfAnyStrides) {
  const auto engine = make();
  x_ = {1, 2, 3, 4, 5};
  engine->run(std::array{TensorView{&x_[4], DType::I32, {3}, {-2}}},
              std::array{TensorView{y_.data(), DType::I32, {3}, {2}}}, nullptr);
  EXPECT_EQ(std::vector(y_.begin(), y_.begin() + 5), (std::vector{10, 0, 6, 0, 2}));
  EXPECT_EQ(mock_cuda.log.back(), "synchronize");
}

TEST_F(Driver, ReportsAFaultOnceAndGoesOn) {
  const auto engine = make();
  const std::string earlier = "in an earlier call: layer 'first': a negative element";
  x_[0] = -1;
  EXPECT_EQ(failure_of([&] { call(*engine, 1, 0, TensorView::kHost); }), "layer 'first': a negative element");
  call(*engine, 1);
  EXPECT_EQ(failure_of([&] { engine->synchronize(); }), earlier);
  call(*engine, 1);
  x_[0] = 4;
  EXPECT_EQ(failure_of([&] { call(*engine, 1); }), earlier);
  call(*engine, 1);
  engine->synchronize();
  EXPECT_EQ(y_[0], 8);
}

TEST_F(Driver, EachModelUsesItsOwnDevice) {
  const auto first = make("cuda:0"), second = make("cuda:1");
  EXPECT_THAT(warm_call(*second, 1, 0, 1), Contains("replay on 0 of cuda:1"));
  EXPECT_THAT(warm_call(*first, 1, 0, 0), Contains("replay on 0 of cuda:0"));
  EXPECT_THAT(failure_of([&] { call(*first, 1, 0, 1); }),
              HasSubstr("'x' is on cuda:1, but the model is on cuda:0"));
}

TEST_F(Driver, EncodesTensorMaps) {
  const auto device = gpu::open_device("cuda:0");
  const auto has_bit_85 = [&](const plan::TensorMap& map) {
    const gpu::BoundLaunch bound = gpu::bind(*device, {.arguments = {map}}, nullptr, {}, {.buffers = {256}});
    return (std::to_integer<int>(bound.arguments.at(85 / 8)) >> 85 % 8 & 1) != 0;
  };
  const auto images = [](int count) {
    return plan::TensorMap{
        {}, DType::F16, {64, 8, 8, count}, {128, 1024, 8192}, {64, 96}, 128, {-1, -2}, {-3, -4}, {2, 3}};
  };
  EXPECT_FALSE(has_bit_85(images(15)));
  EXPECT_TRUE(has_bit_85(images(16)));
  EXPECT_EQ(mock_cuda.log.back(), "im2col -1 -2 -3 -4 64 96 1 2 3 1");
  EXPECT_TRUE(has_bit_85({{}, DType::BF16, {32, 5000}, {64}, {32, 48}, 64}));
  EXPECT_EQ(mock_cuda.log.back(), "tiled, last size 5000, last box 48, swizzle 2");
}

}  // namespace
}  // namespace ingot::testing
