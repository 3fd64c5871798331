// The JSON form of a plan.
// These keys and spellings are the file format: they can be added to, and never changed.
#pragma once

#include "base/json.h"
#include "plan/plan.h"

namespace ingot::plan {

inline constexpr std::array<std::string_view, 5> kStorageNames{"arena", "persistent", "scratch", "caller",
                                                               "state"};
inline constexpr std::array<std::string_view, 4> kArgumentNames{"pointer", "integer", "error_word",
                                                                "tensor_map"};

// A string that is kept in a byte tensor. The JSON holds that tensor's name.
struct Blob {
  std::string& bytes;
};

// A member that older files lack. It then keeps its default.
template <class T>
struct Optional {
  T& member;
};

void fields(auto& field, Buffer& object) { INGOT_FIELDS(storage, offset, bytes); }

void fields(auto& field, Port& object) { INGOT_FIELDS(name, dtype, shape, order, buffer); }

void fields(auto& field, Weight& object) { INGOT_FIELDS(names, dtype, shape, swappable, buffer); }

void fields(auto& field, State& object) { INGOT_FIELDS(name, dtype, shape, first, buffer); }

void fields(auto& field, Pointer& object) { INGOT_FIELDS(buffer, offset); }

void fields(auto& field, Integer& object) { INGOT_FIELDS(value, bytes); }

void fields(auto& /*field*/, ErrorWord& /*word*/) {}

void fields(auto& field, TensorMap& object) {
  INGOT_FIELDS(base, dtype, sizes, strides, box, swizzle, lower, upper, traversal);
  field("rounds_to_tf32", Optional<bool>{object.rounds_to_tf32});
}

void fields(auto& field, Setting& object) { INGOT_FIELDS(name, value); }

void fields(auto& field, Kernel& object) {
  INGOT_FIELDS(name, spilled_bytes, threads, shared_bytes, cluster);
  field("source", Blob{object.source});
  field("binary", Blob{object.binary});
  field("ptx", Blob{object.ptx});
  field("config", Optional<std::vector<Setting>>{object.config});
  field("skips_l1", Optional<bool>{object.skips_l1});
}

void fields(auto& field, Edge& object) { INGOT_FIELDS(launch, dependent); }

void fields(auto& field, Launch& object) {
  INGOT_FIELDS(kernel, arguments, after, reads, writes, layers, summary);
  field("when", object.when.margin);
  field("grid_x", object.grid[0]);
  field("grid_y", object.grid[1]);
  field("grid_z", object.grid[2]);
  field("operations", Optional<Size>{object.operations});
  field("traffic", Optional<Size>{object.traffic});
  field("arithmetic", Optional<std::string>{object.arithmetic});
}

void fields(auto& field, Plan& object) {
  field("symbols", object.symbols);  // before any size, which is parsed over them
  INGOT_FIELDS(target, guards, inputs, outputs, weights, metadata, buffers, arena_bytes, persistent_bytes,
               scratch_bytes, peak_live_bytes, kernels, headers, strided_copy, prepare, run, faults);
  field("entry", Optional<std::string>{object.entry});
  field("states", Optional<std::vector<State>>{object.states});
  field("state_bytes", Optional<int64_t>{object.state_bytes});
  field("graph", Blob{object.graph});
  field("graph_text", Blob{object.graph_text});
}

}  // namespace ingot::plan
