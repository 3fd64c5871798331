// The JSON form of a plan. One list of fields for each struct serves both reading and writing.
// These keys and spellings are the file format: they can be added to, and never changed.
#pragma once

#include "plan/plan.h"

namespace ingot::plan {

inline constexpr std::array<std::string_view, 4> kStorageNames{"arena", "persistent", "scratch", "caller"};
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

void fields(auto& field, Symbol& symbol) {
  field("name", symbol.name);
  field("min", symbol.min);
  field("max", symbol.max);
}

void fields(auto& field, Guard& guard) {
  field("margin", guard.condition.margin);
  field("text", guard.text);
}

void fields(auto& field, Buffer& buffer) {
  field("storage", buffer.storage);
  field("offset", buffer.offset);
  field("bytes", buffer.bytes);
}

void fields(auto& field, Port& port) {
  field("name", port.name);
  field("dtype", port.dtype);
  field("shape", port.shape);
  field("order", port.order);
  field("buffer", port.buffer);
}

void fields(auto& field, Weight& weight) {
  field("names", weight.names);
  field("dtype", weight.dtype);
  field("shape", weight.shape);
  field("swappable", weight.swappable);
  field("buffer", weight.buffer);
}

void fields(auto& field, Pointer& pointer) {
  field("buffer", pointer.buffer);
  field("offset", pointer.offset);
}

void fields(auto& field, Integer& integer) {
  field("value", integer.value);
  field("bytes", integer.bytes);
}

void fields(auto& /*field*/, ErrorWord& /*word*/) {}

void fields(auto& field, TensorMap& map) {
  field("base", map.base);
  field("dtype", map.dtype);
  field("sizes", map.sizes);
  field("strides", map.strides);
  field("box", map.box);
  field("swizzle", map.swizzle);
  field("lower", map.lower);
  field("upper", map.upper);
  field("traversal", map.traversal);
}

void fields(auto& field, Setting& setting) {
  field("name", setting.name);
  field("value", setting.value);
}

void fields(auto& field, Kernel& kernel) {
  field("name", kernel.name);
  field("source", Blob{kernel.source});
  field("binary", Blob{kernel.binary});
  field("ptx", Blob{kernel.ptx});
  field("spilled_bytes", kernel.spilled_bytes);
  field("threads", kernel.threads);
  field("shared_bytes", kernel.shared_bytes);
  field("cluster", kernel.cluster);
  field("config", Optional<std::vector<Setting>>{kernel.config});
}

void fields(auto& field, Edge& edge) {
  field("launch", edge.launch);
  field("dependent", edge.dependent);
}

void fields(auto& field, Launch& launch) {
  field("kernel", launch.kernel);
  field("when", launch.when.margin);
  field("grid_x", launch.grid[0]);
  field("grid_y", launch.grid[1]);
  field("grid_z", launch.grid[2]);
  field("arguments", launch.arguments);
  field("after", launch.after);
  field("reads", launch.reads);
  field("writes", launch.writes);
  field("layers", launch.layers);
  field("summary", launch.summary);
  field("operations", Optional<Size>{launch.operations});
  field("traffic", Optional<Size>{launch.traffic});
  field("arithmetic", Optional<std::string>{launch.arithmetic});
}

void fields(auto& field, Plan& plan) {
  field("target", plan.target);
  field("symbols", plan.symbols);  // before any size, which is parsed over them
  field("guards", plan.guards);
  field("inputs", plan.inputs);
  field("outputs", plan.outputs);
  field("weights", plan.weights);
  field("graph", Blob{plan.graph});
  field("graph_text", Blob{plan.graph_text});
  field("metadata", plan.metadata);
  field("buffers", plan.buffers);
  field("arena_bytes", plan.arena_bytes);
  field("persistent_bytes", plan.persistent_bytes);
  field("scratch_bytes", plan.scratch_bytes);
  field("peak_live_bytes", plan.peak_live_bytes);
  field("kernels", plan.kernels);
  field("headers", plan.headers);
  field("strided_copy", plan.strided_copy);
  field("prepare", plan.prepare);
  field("run", plan.run);
  field("faults", plan.faults);
}

}  // namespace ingot::plan
