// The file, and the parts of the runtime that need no device.
#include <cmath>
#include <cstring>
#include <fstream>

#include "device_testing.h"
#include "plan/checksum.h"
#include "plan/disk.h"
#include "plan/file.h"
#include "plan/plan.h"
#include "plan/safetensors.h"
#include "runtime/layout.h"
#include "runtime/prepare.h"
#include "runtime/signature.h"

namespace ingot::testing {
namespace {

using plan::Storage;
using ::testing::HasSubstr;

const Symbol kBatch{"batch", 1, 8}, kHalf{"half", 0, 10};

plan::Plan example_plan() {
  const Size batch(kBatch);
  plan::Plan plan{
      .target = "sm_90", .symbols = {kBatch}, .guards = {{equal(mod(batch, 2), 0), "batch % 2 == 0"}}};
  plan.inputs = {{"x", DType::F16, {batch, 8}, {1, 0}, 0}};
  plan.weights = {{{"w", "tied"}, DType::I16, {3}, true, 1}};
  plan.metadata = {{"structure", "{\"a\": 1}"}};
  plan.buffers = {{Storage::Arena, 0, 128}, {Storage::Persistent, 256, 6}};
  plan.arena_bytes = plan.persistent_bytes = 512;
  plan.kernels = {{"k", "source", std::string("\0\xff", 2), 128, 1024, 2}};
  const plan::TensorMap map{{0, 16}, DType::F16, {8, batch}, {16}, {8, 4}, 0};
  plan.run = {{},
              {0,
               at_least(batch, 4),
               {ceil_div(batch, 3), 1, 1},
               {plan::Pointer{1}, plan::Integer{-batch, 8}, plan::ErrorWord{}, map},
               {{0, false}},
               {1},
               {0},
               {"layer"},
               "summary"}};
  return plan;
}

class PlanFile : public ::testing::Test {
 protected:
  void SetUp() override {
    const HostTensor weight = HostTensor::allocate(DType::I16, {3});
    std::memcpy(weight.data.get(), "abcdef", 6);
    plan::write_file(path_, {example_plan()}, {weight});
    bytes_ = plan::read_bytes(path_).bytes;
  }
  void TearDown() override { std::remove(path_.c_str()); }

  std::string load(const std::string& bytes) {
    std::ofstream(path_, std::ios::binary) << bytes;
    return failure_of([&] { plan::read_file(path_); });
  }

  const std::string path_ = formatted("{}plan_{}.ingot", ::testing::TempDir(), getpid());
  std::string bytes_;
};

TEST_F(PlanFile, KeepsEverything) {
  const plan::File file = plan::read_file(path_);
  const plan::Launch& launch = file.plans[0].run.at(1);
  EXPECT_EQ(launch.grid[0], ceil_div(Size(kBatch), 3));
  EXPECT_EQ(std::get<plan::TensorMap>(launch.arguments.at(3)).sizes, (Shape{8, Size(kBatch)}));
  EXPECT_FALSE(launch.after.at(0).dependent);
  EXPECT_EQ(file.plans[0].kernels.at(0).binary, std::string("\0\xff", 2));
  EXPECT_EQ(plan::bytes_of(file.weights.at(0)), "abcdef");
  plan::write_file(path_, file.plans, file.weights);
  EXPECT_EQ(plan::read_bytes(path_).bytes, bytes_);
}

TEST_F(PlanFile, RefusesEveryTruncation) {
  for (size_t size = 0; size < bytes_.size(); ++size) {
    ASSERT_THAT(load(bytes_.substr(0, size)), HasSubstr(path_)) << size;
  }
}

TEST_F(PlanFile, RefusesEveryDamagedByte) {
  for (size_t i = 0; i < bytes_.size(); ++i) {
    std::string damaged = bytes_;
    damaged[i] ^= 1;
    ASSERT_THAT(load(damaged), HasSubstr(path_)) << i;
  }
}

TEST_F(PlanFile, RefusesALaterFormat) {
  bytes_.replace(bytes_.find("\"ingot.format\":\"2\""), 18, "\"ingot.format\":\"3\"");
  EXPECT_THAT(load(bytes_), HasSubstr("it has format 3, and this Ingot reads formats 1 and 2; update Ingot"));
}

TEST_F(PlanFile, RefusesNumbersThatWouldWrap) {
  const std::string threads = R"(\"threads\":128)";
  bytes_.replace(bytes_.find(threads) + threads.size() - 3, 3, "1e9");
  const auto read = [&] { plan::read_file({.bytes = bytes_}, plan::Checksums::Ignore); };
  EXPECT_THAT(failure_of(read), HasSubstr("where an integer of 32 bits belongs"));
}

TEST(ParseSize, RefusesWhatWouldTakeForEver) {
  std::string power = "batch", remainders = "batch";
  for (int i = 0; i < 60; ++i) power += "*batch", remainders += "%(half + 1)*batch";
  for (const std::string& text : {power, remainders})
    EXPECT_THAT(failure_of([&] { parse_size(text, {kBatch, kHalf}); }), HasSubstr("too complex"));
}

TEST(Checksum, IsXxh64) {
  EXPECT_EQ(plan::checksum(""), "ef46db3751d8e999");
  EXPECT_EQ(plan::checksum("a"), "d24ec4f1a98c6e5b");
  EXPECT_EQ(plan::checksum("Nobody inspects the spammish repetition"), "fbcea83c8a378bf1");
}

TEST(Validate, RefusesBadIndicesAndPlaces) {
  const std::vector<std::function<void(plan::Plan&)>> damages{
      [](auto& plan) { plan.buffers[1].bytes = 257; },
      [](auto& plan) { plan.buffers[0].offset = 16; },
      [](auto& plan) { plan.inputs[0].buffer = 1; },
      [](auto& plan) {
        plan.inputs[0].order = {1, 1};
      },
      [](auto& plan) { plan.weights[0].shape = {4}; },
      [](auto& plan) { plan.kernels[0].threads = 0; },
      [](auto& plan) { plan.run[1].kernel = 1; },
      [](auto& plan) { plan.run[1].after[0].launch = 1; },
      [](auto& plan) { plan.run[1].arguments[0] = plan::Pointer{2}; },
      [](auto& plan) {
        plan.run[1].arguments[0] = plan::Pointer{1, 7 * Size(kBatch)};
      },
      [](auto& plan) { plan.buffers.push_back(plan.buffers[1]); },
      [](auto& plan) { plan.symbols.push_back(kBatch); },
      [](auto& plan) { plan.prepare = plan.run; }};
  plan::validate({example_plan()});
  for (const auto& damage : damages) {
    plan::Plan plan = example_plan();
    damage(plan);
    EXPECT_THAT(failure_of([&] { plan::validate({plan}); }), HasSubstr("the plan is invalid"));
  }
}

TEST(Validate, RefusesEntriesThatDisagree) {
  plan::Plan first = example_plan();
  first.state_bytes = 256;
  first.buffers.push_back({plan::Storage::State, 0, 16});
  first.states = {{"count", DType::I32, {4}, -1, static_cast<int>(first.buffers.size()) - 1}};
  plan::Plan second = first;
  second.entry = "step", second.weights.clear(), second.prepare.clear();
  plan::validate({first, second});
  const std::vector<std::pair<std::function<void(plan::Plan&)>, std::string>> damages{
      {[](auto& plan) { plan.entry = "forward"; }, "names two entries"},
      {[](auto& plan) { plan.state_bytes = 512; }, "does not share"},
      {[](auto& plan) { plan.states[0].shape = {5}; }, "does not fit its buffer"},
      {[](auto& plan) { plan.states[0].shape = {3}; }, "differs between entries"},
      {[](auto& plan) { plan.states[0].first = 7; }, "starts as no weight"}};
  for (const auto& [damage, message] : damages) {
    plan::Plan damaged = second;
    damage(damaged);
    EXPECT_THAT(failure_of([&] { plan::validate({first, damaged}); }), HasSubstr(message));
  }
}

std::string solve(const std::vector<Shape>& declared, const std::vector<std::vector<int64_t>>& given) {
  plan::Plan plan{.guards = {{at_most(Size(kBatch), 7), "batch < 8"}}};
  std::vector<TensorView> inputs;
  for (size_t i = 0; i < declared.size(); ++i) {
    plan.inputs.push_back({formatted("x{}", i), DType::F32, declared[i]});
    inputs.push_back({nullptr, DType::F32, given[i]});
  }
  std::string values;
  const std::string error = failure_of([&] {
    for (const auto& [name, value] : runtime::Signature(plan).solve(inputs))
      values += formatted("{}={} ", name, value);
  });
  return values.empty() ? error : values;
}

TEST(Signature, SolvesForSymbols) {
  const Size batch(kBatch), half(kHalf);
  EXPECT_EQ(solve({{batch * half}, {2 * half + 1, 20 - batch}}, {{15}, {11, 17}}), "batch=3 half=5 ");
  EXPECT_EQ(solve({{batch * half, batch}}, {{15, 3}}), "batch=3 half=5 ");
  EXPECT_EQ(
      solve({{batch, 2 * half + 1}}, {{1, 4}}),
      "input 'x0': dimension 1 (2*half + 1) is 4, but the model was compiled for 1 to 21 in steps of 2");
  EXPECT_EQ(solve({{2 * batch}, {batch}}, {{6}, {2}}),
            "input 'x0': dimension 0 (2*batch) is 6, but must be 4, since dimension 0 of input 'x1' sets "
            "batch to 2");
  EXPECT_THAT(solve({{batch}}, {{8}}), HasSubstr("batch is 8, but the model was traced only for batch < 8"));
  EXPECT_THAT(solve({{floor_div(batch, 2)}}, {{1}}), HasSubstr("do not determine dimension 'batch'"));
}

TEST(Prepare, RerunsOnlyWhatAChangeAffects) {
  // Weights 0 to 2. A scale (3) is made of weight 0, and folded into weights 1 and 2, which are stacked (4).
  plan::Plan plan;
  plan.buffers.assign(6, {Storage::Scratch});
  plan.buffers[4].storage = plan.buffers[5].storage = Storage::Persistent;
  plan.weights = {{.buffer = 0}, {.buffer = 1}, {.buffer = 2}};
  plan.prepare = {{.reads = {0}, .writes = {3}},
                  {.reads = {1, 3}, .writes = {4}},
                  {.reads = {2, 3}, .writes = {4}},
                  {.writes = {5}}};
  using Marks = std::vector<bool>;
  const auto affected = [&](const Marks& changed) {
    return runtime::Preparation::after_change(plan, changed).launches;
  };
  EXPECT_EQ(affected({true, false, false}), (Marks{true, true, true, false}));
  EXPECT_EQ(affected({false, false, true}), (Marks{true, false, true, false}));
  EXPECT_EQ(affected({false, false, false}), Marks(4));
}

TEST(ConvertFloats, KeepsEveryHalf) {
  for (const DType dtype : {DType::F16, DType::BF16}) {
    const HostTensor halves = HostTensor::allocate(dtype, {65536});
    for (int i = 0; i < 65536; ++i) static_cast<uint16_t*>(halves.data.get())[i] = i;
    const HostTensor wide = runtime::convert_floats(halves, DType::F32),
                     back = runtime::convert_floats(wide, dtype);
    for (int i = 0; i < 65536; ++i) {
      const bool is_nan = std::isnan(static_cast<const float*>(wide.data.get())[i]);
      ASSERT_EQ(static_cast<const uint16_t*>(back.data.get())[i], is_nan ? 0x7FFF : i);
    }
  }
}

}  // namespace
}  // namespace ingot::testing
