// Small graphs for the back end's tests, and questions to ask of their steps.
#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "base/format.h"
#include "codegen/lower/lower.h"
#include "codegen/pipeline.h"
#include "codegen/render/writer.h"
#include "ir/build.h"
#include "ir/term.h"
#include "passes/passes.h"

namespace ingot::codegen {

using ir::Value;
using NormKind = ir::op::Normalize::Kind;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::ThrowsMessage;

inline Machine machine_of(std::string_view target, std::optional<int> multiprocessors = {}) {
  return {&target_named(target), multiprocessors};
}

inline Value add(const Value& a, const Value& b) { return ir::apply(ir::Fn::Add, {a, b}); }
inline Value negate(const Value& x) { return ir::apply(ir::Fn::Neg, {x}); }
inline Value layer_norm(const Value& x) { return ir::normalize(NormKind::Standard, x, {-1}, 1e-5); }

// Declares inputs, weights and symbols as they are used.
class BackEnd : public ::testing::Test {
 public:
  Value input(const Shape& shape, DType dtype = DType::F16) {
    for (const Size& size : shape) {
      for (const Symbol& symbol : size.symbols()) {
        if (!contains(graph.symbols, symbol)) graph.symbols.push_back(symbol);
      }
    }
    return graph.inputs.emplace_back(ir::input(formatted("x{}", graph.inputs.size()), dtype, shape));
  }

  Value weight(std::vector<int64_t> shape, DType dtype = DType::F16) {
    graph.weights.push_back({{formatted("w{}", graph.weights.size())}, dtype, std::move(shape)});
    return ir::weight(graph.weights.back());
  }

  Value linear(const Value& x, int64_t columns) {
    return ir::matmul(x, weight({columns, x->shape.back().constant()}, x->dtype));
  }

  // Epilogues are fused, and no other graph pass runs.
  Program lowered(const std::vector<Value>& outputs, size_t parameters = 0) const {
    ir::Graph whole = graph;
    for (const Value& value : outputs)
      whole.outputs.push_back({formatted("y{}", whole.outputs.size()), value});
    passes::fuse_epilogues(whole);
    return lower(whole, machine, parameters);
  }

  // The steps as the pipeline has them after this pass.
  Program after(std::string_view pass, const std::vector<Value>& outputs) const {
    Program program = lowered(outputs);
    std::optional<Program> seen;
    run_step_passes(program, true, [&](const std::string& name, const Program& now) {
      if (name == pass) seen = now;
    });
    return seen.value();
  }

  Machine machine = machine_of("sm_90");
  ir::Graph graph;
};

// The variants that a run launches at these sizes. No step may have two.
inline std::vector<Variant> launched(const Program& program, const SymbolValues& at = {}) {
  std::vector<Variant> found;
  for (const Step& step : program.steps) {
    const size_t before = found.size();
    for (const Variant& variant : step.variants) {
      if (!step.prepares() && variant.when.holds(at)) found.push_back(variant);
    }
    EXPECT_LE(found.size(), before + 1) << step.summary;
  }
  return found;
}

inline Names kernels(const Program& program, const SymbolValues& at = {}) {
  Names names;
  for (const Variant& variant : launched(program, at)) names.push_back(variant.problem->name);
  return names;
}

inline Names preparing_kernels(const Program& program) {
  Names names;
  for (const Step& step : program.steps) {
    if (step.prepares()) names.push_back(step.variants[0].problem->name);
  }
  return names;
}

// The plan of finished steps, without binaries.
inline plan::Plan plan_of(const Program& program) {
  plan::Plan plan;
  write_plan(program, plan);
  return plan;
}

}  // namespace ingot::codegen
