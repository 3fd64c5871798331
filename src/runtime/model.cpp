#include "ingot/model.h"

#include "runtime/engine.h"
#include "runtime/layout.h"

namespace ingot {
namespace {

std::vector<Port> describe(const std::vector<plan::Port>& ports) {
  std::vector<Port> described;
  described.reserve(ports.size());
  for (const plan::Port& port : ports) described.push_back({port.name, port.dtype, port.shape});
  return described;
}

std::vector<TensorView> views_of(const std::vector<HostTensor>& tensors) {
  std::vector<TensorView> views;
  views.reserve(tensors.size());
  for (const HostTensor& tensor : tensors) views.push_back(view_of(tensor));
  return views;
}

}  // namespace

Model Model::load(const std::string& path, const std::string& device) {
  return Model(runtime::Engine::load(path, device));
}

void Model::save(const std::string& path, bool weights) const { engine_->save(path, weights); }

std::vector<Port> Model::inputs() const { return describe(engine_->plan().inputs); }
std::vector<Port> Model::outputs() const { return describe(engine_->plan().outputs); }

std::vector<std::vector<int64_t>> Model::output_shapes(const std::vector<TensorView>& inputs) const {
  return engine_->output_shapes(inputs);
}

std::vector<HostTensor> Model::run(const std::vector<HostTensor>& inputs) {
  const std::vector<TensorView> views = views_of(inputs);
  std::vector<HostTensor> outputs;
  for (std::vector<int64_t>& shape : output_shapes(views)) {
    outputs.push_back(HostTensor::allocate(engine_->plan().outputs[outputs.size()].dtype, std::move(shape)));
  }
  run(views, views_of(outputs));
  return outputs;
}

void Model::run(const std::vector<TensorView>& inputs, const std::vector<TensorView>& outputs, void* stream) {
  engine_->run(inputs, outputs, stream);
}

void Model::synchronize() { engine_->synchronize(); }

void Model::set_weights(const Weights& weights) {
  Weights copies = weights;
  for (auto& [name, tensor] : copies) {
    if (tensor.data) tensor = runtime::to_host_tensor(view_of(tensor));
  }
  engine_->set_weights(copies);
}

void Model::set_weights_from_file(const std::string& safetensors_path) {
  engine_->set_weights(safetensors_path);
}

}  // namespace ingot
