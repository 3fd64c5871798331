#include "ingot/model.h"

#include "base/format.h"
#include "base/lists.h"
#include "runtime/engine.h"
#include "runtime/layout.h"
#include "runtime/weights.h"

namespace ingot {
namespace {

std::vector<Port> public_ports(const std::vector<plan::Port>& ports) {
  return transformed(ports, [](const plan::Port& port) { return Port{port.name, port.dtype, port.shape}; });
}

}  // namespace

Model Model::load(const std::string& path, const std::string& device, const Allocator& allocator) {
  if (!allocator.allocate != !allocator.release)
    fail(ErrorKind::Input, "an allocator needs both 'allocate' and 'release'");
  return Model(runtime::Engine::load(path, device, false, allocator));
}

Model Model::describe(const std::string& path) { return Model(runtime::Engine::load_without_device(path)); }

Model Model::new_context() const { return Model(engine_->new_context()); }

std::vector<std::string> Model::entries() const {
  return transformed(engine_->plans(), std::mem_fn(&plan::Plan::entry));
}

Model Model::entry(const std::string& name) const { return Model(engine_->entry(name)); }

void Model::save(const std::string& path, bool weights) const { engine_->save(path, weights); }

std::vector<Port> Model::inputs() const { return public_ports(engine_->plan().inputs); }
std::vector<Port> Model::outputs() const { return public_ports(engine_->plan().outputs); }
std::vector<Port> Model::weights() const {
  return public_ports(runtime::settable_weights(engine_->plans()[0]));
}

DeviceMemory Model::device_memory() const {
  const plan::Plan& plan = engine_->plans()[0];
  return {plan.persistent_bytes, plan.arena_bytes, plan.scratch_bytes, plan.state_bytes};
}

std::vector<std::vector<int64_t>> Model::output_shapes(const std::vector<TensorView>& inputs) const {
  return engine_->output_shapes(inputs);
}

std::vector<HostTensor> Model::run(const std::vector<HostTensor>& inputs) {
  const std::vector<TensorView> views = transformed(inputs, view_of);
  std::vector<HostTensor> outputs;
  for (std::vector<int64_t>& shape : output_shapes(views)) {
    outputs.push_back(HostTensor::allocate(engine_->plan().outputs[outputs.size()].dtype, std::move(shape)));
  }
  run(views, transformed(outputs, view_of));
  return outputs;
}

void Model::run(const std::vector<TensorView>& inputs, const std::vector<TensorView>& outputs, void* stream) {
  engine_->run(inputs, outputs, stream);
}

void Model::synchronize() { engine_->synchronize(); }

void Model::reset(void* stream) { engine_->reset(stream); }

GenerationOptions Model::generation_options() const { return engine_->generation_options(); }

HostTensor Model::generate(const Prompt& prompt, const GenerationOptions& options,
                           const TokenCallback& callback, void* stream) {
  return engine_->generate(prompt, options, callback, stream);
}

void Model::set_weights(const Weights& weights) {
  Weights copies = weights;
  for (auto& [name, tensor] : copies) {
    if (tensor.data) tensor = runtime::to_host_tensor(view_of(tensor));
  }
  engine_->set_weights(copies);
}

void Model::set_weights_from_file(const std::string& path) { engine_->set_weights_from_files({path}); }

}  // namespace ingot
