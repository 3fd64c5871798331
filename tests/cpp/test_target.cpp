// The table of targets, and that codegen goes by it and by the device.
#include "codegen/families/attention/attention.h"
#include "codegen/families/matmul/sm90.h"
#include "codegen_testing.h"

namespace ingot::codegen {
namespace {

TEST(Targets, RowsAreFoundByName) {
  for (const Target& target : all_targets()) {
    EXPECT_EQ(&target_named(target.name), &target);
    EXPECT_LE(target.portable_shared_bytes, target.shared_bytes);
    EXPECT_LE(target.shared_bytes, target.card.shared_bytes);
  }
  EXPECT_EQ(find_target("cpu"), nullptr);
  EXPECT_THAT([] { target_named("sm_1"); }, ThrowsMessage<Error>(HasSubstr("'sm_1' is unknown")));
}

TEST(Targets, AGpuRunsItsOwnTargetAndPortableEarlierOnes) {
  EXPECT_THAT(targets_for("sm_90"), ElementsAre("sm_90", "sm_80"));
  for (const char* gpu : {"sm_80", "sm_86", "sm_120"}) EXPECT_THAT(targets_for(gpu), ElementsAre("sm_80"));
  EXPECT_THAT(targets_for("gfx90a"), ElementsAre("gfx90a"));
  for (const char* gpu : {"sm_75", "gfx1100", ""}) EXPECT_THAT(targets_for(gpu), IsEmpty());
  EXPECT_EQ(default_target(Vendor::Nvidia).name, "sm_80");
  EXPECT_EQ(default_target(Vendor::Amd).name, "gfx942");
}

using Machines = BackEnd;

TEST_F(Machines, EveryCandidateFitsItsTarget) {
  const Value x = input({512, 4096}), heads = input({2, 8, 512, 128});
  for (const Target& target : all_targets()) {
    machine = {&target};
    for (const Variant& variant :
         launched(after("split_ranges", {linear(x, 1024), ir::attention({}, {heads, heads, heads})}))) {
      EXPECT_GT(variant.candidates.size(), 1);
      for (const Candidate& candidate : variant.candidates) {
        const Resources resources = variant.problem->resources(candidate);
        EXPECT_LE(resources.shared_bytes, target.shared_bytes) << target.name << " " << candidate.name;
        EXPECT_LE(resources.cluster, target.largest_cluster) << target.name << " " << candidate.name;
        EXPECT_EQ(resources.threads % target.wave_threads, 0) << target.name << " " << candidate.name;
      }
    }
  }
}

TEST_F(Machines, PersistentGridsFillTheDevice) {
  const Value y = linear(input({16384, 1024}), 4096);
  for (const std::optional<int> count : {std::optional<int>(), {114}, {60}}) {
    machine = machine_of("sm_90", count);
    const Variant variant = launched(after("split_ranges", {y})).at(0);
    ASSERT_GT(variant.candidates.size(), 1);
    for (const Candidate& candidate : variant.candidates) {
      const Resources resources = variant.problem->resources(candidate);
      EXPECT_EQ(resources.blocks, count.value_or(132) * resources.resident) << candidate.name;
    }
  }
}

TEST_F(Machines, SplitsFollowTheDevice) {
  const Value memory = input({1, 12, 16384, 64}),
              y = ir::attention({}, {input({1, 12, 1, 64}), memory, memory});
  for (const char* target : {"sm_90", "sm_80"}) {
    for (const int count : {132, 114, 30}) {
      machine = machine_of(target, count);
      EXPECT_EQ(after("split_keys", {y}).steps.at(0).as<FastAttention>()->attention.splits, 2 * count / 12);
    }
  }
}

}  // namespace
}  // namespace ingot::codegen
