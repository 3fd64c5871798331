#include "codegen/pipeline.h"

#include "codegen/fuse/fuse.h"
#include "codegen/render/render.h"
#include "codegen/schedule/schedule.h"

namespace ingot::codegen {
namespace {

struct StepPass {
  const char* name;
  void (*run)(Program&);
  bool is_optional = true;
};

constexpr auto kStepPasses = std::to_array<StepPass>({
    {"fuse_gates", fuse_gates},
    {"fold_norms", fold_norms},
    {"fuse_squeeze_excite", fuse_squeeze_excite},
    {"fuse_row_statistics", fuse_row_statistics},
    {"fuse_norm_inputs", fuse_norm_inputs},
    {"fuse_quantizers", fuse_quantizers},
    {"store_cell_moments", store_cell_moments},
    {"fuse_pools", fuse_pools},
    {"chain_matmuls", chain_matmuls},
    {"fuse_cache_steps", fuse_cache_steps},
    {"share_key_heads", share_key_heads},
    {"stream_weights", stream_weights},
    // After the passes that give a linear layer another kernel.
    {"fuse_prologues", fuse_prologues},
    {"split_keys", split_keys},
    // The passes above change problems. Those below also see ranges and candidates.
    {"split_ranges", split_ranges, false},
    {"project_attention", project_attention},
    {"group_steps", group_steps},
    // After grouping, which needs steps with equal ranges.
    {"refine_ranges", refine_ranges},
    {"split_sums", split_sums},
    {"commit_states", commit_states, false},
    // Last, when the order is settled.
    {"prefetch_weights", prefetch_weights},
    {"alternate_directions", alternate_directions},
});

}  // namespace

void run_step_passes(Program& program, bool optimizes, const Observer& observe) {
  const auto end_stage = [&](const char* name) {
    drop_unreachable(program);
    // First, so that steps which the verifier refuses can be read.
    if (observe) observe(name, program);
    verify(program);
  };
  end_stage("lower");
  for (const auto& [name, run, is_optional] : kStepPasses) {
    if (is_optional && !optimizes) continue;
    run(program);
    end_stage(name);
  }
}

void write_plan(const Program& program, plan::Plan& plan) {
  plan_memory(program, plan);
  for (size_t i = 0; i < plan.inputs.size(); ++i) plan.inputs[i].buffer = program.inputs[i];
  for (size_t i = 0; i < plan.outputs.size(); ++i) plan.outputs[i].buffer = program.outputs[i];
  for (size_t i = 0; i < plan.weights.size(); ++i) {
    const int buffer = program.weights[i];
    plan.weights[i].buffer = buffer >= 0 && plan.buffers[buffer].bytes > 0 ? buffer : -1;
  }
  for (size_t i = 0; i < plan.states.size(); ++i) plan.states[i].buffer = program.states[i].place.buffer;
  render_plan(program, find_dependencies(program, plan.buffers), plan);
}

}  // namespace ingot::codegen
