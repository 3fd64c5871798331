#include <algorithm>
#include <deque>

#include "base/format.h"
#include "base/overloaded.h"
#include "base/types.h"
#include "ingot/ingot.h"
#include "runtime/engine.h"
#include "runtime/layout.h"
#include "runtime/weights.h"

struct ingot_model {
  std::shared_ptr<ingot::runtime::Engine> engine;
  std::vector<ingot_port> inputs, outputs, weights;
  ingot_memory_needs memory{};
  std::vector<ingot::plan::Port> weight_ports;
  std::deque<std::vector<int64_t>> shapes;  // that the ports point to
  ingot::GenerationOptions generation;
  std::string lacking;
};

namespace ingot::runtime {
namespace {

static_assert(INGOT_FLOAT8_E4M3FN == static_cast<int>(DType::F8) &&
              INGOT_FLOAT64 == static_cast<int>(DType::F64) && INGOT_FLOAT16 == static_cast<int>(DType::F16));
static_assert(INGOT_ERROR_INTERNAL == static_cast<int>(ErrorKind::Internal) + 1);

thread_local std::string last_error;

ingot_status failed(ingot_status status, const char* message) noexcept {
  try {
    last_error = message;
  } catch (const std::bad_alloc&) {
    last_error = "out of memory";  // short enough to need none
  }
  return status;
}

template <class Body>
ingot_status guarded(const Body& body) noexcept {
  try {
    body();
    return INGOT_OK;
  } catch (const Error& error) {
    return failed(static_cast<ingot_status>(static_cast<int>(error.kind()) + 1), error.what());
  } catch (const std::bad_alloc&) {
    return failed(INGOT_ERROR_DEVICE, "out of memory");
  } catch (const std::exception& error) {
    return failed(INGOT_ERROR_INTERNAL, error.what());
  } catch (...) {
    return failed(INGOT_ERROR_INTERNAL, "a callback threw an exception");
  }
}

template <class T>
T* required(T* pointer, std::string_view name) {
  if (pointer == nullptr) fail(ErrorKind::Input, "the argument '{}' is NULL", name);
  return pointer;
}

std::vector<TensorView> views_of(const Engine& engine, const ingot_tensor* tensors, size_t count) {
  const auto& device = engine.placement().device;
  std::vector<TensorView> views(count);
  for (size_t i = 0; i < count; ++i) {
    const ingot_tensor& tensor = required(tensors, "tensors")[i];
    if (ingot_dtype_size(tensor.dtype) == 0) fail(ErrorKind::Input, "tensor {} has no known type", i);
    views[i] = {tensor.data, static_cast<DType>(tensor.dtype)};
    if (tensor.rank > 0) views[i].shape.assign(required(tensor.shape, "shape"), tensor.shape + tensor.rank);
    if (tensor.strides != nullptr) views[i].strides.assign(tensor.strides, tensor.strides + tensor.rank);
    if (tensor.memory != INGOT_HOST) views[i].device = device ? device->description.ordinal : 0;
  }
  return views;
}

std::vector<ingot_port> describe(const std::vector<plan::Port>& ports,
                                 std::deque<std::vector<int64_t>>& shapes) {
  std::vector<ingot_port> described;
  for (const plan::Port& port : ports) {
    auto &low = shapes.emplace_back(), &high = shapes.emplace_back();
    for (const Size& size : port.shape) {
      low.push_back(std::max<int64_t>(size.min(), 0));
      high.push_back(size.max());
    }
    described.push_back(
        {port.name.c_str(), static_cast<ingot_dtype>(port.dtype), low.size(), low.data(), high.data()});
  }
  return described;
}

template <class Open>
ingot_status open_model(ingot_model** model, const Open& open) noexcept {
  return guarded([&] {
    *required(model, "model") = nullptr;
    auto opened = std::make_unique<ingot_model>();
    opened->engine = open();
    const plan::Plan& plan = opened->engine->plan();
    const plan::Plan& head = opened->engine->plans()[0];
    opened->weight_ports = settable_weights(head);
    opened->inputs = describe(plan.inputs, opened->shapes);
    opened->outputs = describe(plan.outputs, opened->shapes);
    opened->weights = describe(opened->weight_ports, opened->shapes);
    opened->memory = {head.persistent_bytes, head.arena_bytes, head.scratch_bytes, head.state_bytes};
    if (head.metadata.contains("generation")) opened->generation = opened->engine->generation_options();
    opened->lacking = join(opened->generation.lacking, ", ");
    *model = opened.release();
  });
}

Allocator allocator_of(const ingot_allocator& given) {
  required(given.allocate, "allocator->allocate");
  required(given.release, "allocator->release");
  return {[given](size_t bytes) { return given.allocate(given.user, bytes); },
          [given](void* memory, size_t bytes) { given.release(given.user, memory, bytes); }};
}

// Calls `pair` with each member of one and its like in the other, but for those that they hold differently.
template <class C, class Cpp, class Pair>
void pair_settings(C& c, Cpp& cpp, const Pair& pair) {
  pair(c.max_new_tokens, cpp.max_new_tokens), pair(c.max_length, cpp.max_length);
  pair(c.min_new_tokens, cpp.min_new_tokens), pair(c.min_length, cpp.min_length);
  pair(c.do_sample, cpp.do_sample), pair(c.temperature, cpp.temperature), pair(c.top_p, cpp.top_p);
  pair(c.repetition_penalty, cpp.repetition_penalty), pair(c.top_k, cpp.top_k), pair(c.seed, cpp.seed);
  pair(c.eos_token_id, cpp.eos_token_id), pair(c.forced_eos_token_id, cpp.forced_eos_token_id);
  pair(c.suppress_tokens, cpp.suppress_tokens), pair(c.begin_suppress_tokens, cpp.begin_suppress_tokens);
  pair(c.pad_token_id, cpp.pad_token_id), pair(c.forced_bos_token_id, cpp.forced_bos_token_id);
  pair(c.decoder_start_token_id, cpp.decoder_start_token_id);
}

GenerationOptions options_of(const ingot_generation& given) {
  GenerationOptions options;
  pair_settings(given, options,
                Overloaded{[](const auto& from, auto& to) { to = from; },
                           [](const ingot_tokens& from, std::vector<int64_t>& to) {
                             if (from.count > 0) to.assign(required(from.ids, "ids"), from.ids + from.count);
                           }});
  if (given.lacking != nullptr) options.lacking = {given.lacking};
  return options;
}

}  // namespace

extern "C" {

const char* ingot_version(void) { return INGOT_VERSION; }
int ingot_api_version(void) { return INGOT_API_VERSION; }
const char* ingot_last_error(void) { return last_error.c_str(); }

size_t ingot_dtype_size(ingot_dtype dtype) {
  return static_cast<unsigned>(dtype) <= INGOT_FLOAT8_E4M3FN ? size_of(static_cast<DType>(dtype)) : 0;
}

ingot_status ingot_load(const char* path, const char* device, ingot_model** model) {
  return open_model(model,
                    [&] { return Engine::load(required(path, "path"), device != nullptr ? device : ""); });
}

ingot_status ingot_load_with_allocator(const char* path, const char* device, const ingot_allocator* allocator,
                                       ingot_model** model) {
  return open_model(model, [&] {
    return Engine::load(required(path, "path"), device != nullptr ? device : "", false,
                        allocator_of(*required(allocator, "allocator")));
  });
}

ingot_status ingot_describe(const char* path, ingot_model** model) {
  return open_model(model, [&] { return Engine::load_without_device(required(path, "path")); });
}

ingot_status ingot_new_context(const ingot_model* model, ingot_model** context) {
  return open_model(context, [&] { return required(model, "model")->engine->new_context(); });
}

ingot_status ingot_entry(const ingot_model* model, const char* name, ingot_model** entry) {
  return open_model(entry, [&] { return required(model, "model")->engine->entry(required(name, "name")); });
}

const char* ingot_entry_name(const ingot_model* model, size_t index) {
  return model != nullptr && index < model->engine->plans().size()
             ? model->engine->plans()[index].entry.c_str()
             : nullptr;
}

void ingot_free(ingot_model* model) { delete model; }

size_t ingot_input_count(const ingot_model* model) { return model != nullptr ? model->inputs.size() : 0; }
size_t ingot_output_count(const ingot_model* model) { return model != nullptr ? model->outputs.size() : 0; }
size_t ingot_weight_count(const ingot_model* model) { return model != nullptr ? model->weights.size() : 0; }

const ingot_port* ingot_input(const ingot_model* model, size_t index) {
  return index < ingot_input_count(model) ? &model->inputs[index] : nullptr;
}

const ingot_port* ingot_output(const ingot_model* model, size_t index) {
  return index < ingot_output_count(model) ? &model->outputs[index] : nullptr;
}

const ingot_port* ingot_weight(const ingot_model* model, size_t index) {
  return index < ingot_weight_count(model) ? &model->weights[index] : nullptr;
}

const ingot_memory_needs* ingot_device_memory(const ingot_model* model) {
  return model != nullptr ? &model->memory : nullptr;
}

ingot_status ingot_output_shape(const ingot_model* model, const ingot_tensor* inputs, size_t input_count,
                                size_t index, int64_t* shape) {
  return guarded([&] {
    const Engine& engine = *required(model, "model")->engine;
    const auto shapes = engine.output_shapes(views_of(engine, inputs, input_count));
    if (index >= shapes.size())
      fail(ErrorKind::Input, "there is no output {}; the model has {}", index, shapes.size());
    if (!shapes[index].empty())
      std::copy(shapes[index].begin(), shapes[index].end(), required(shape, "shape"));
  });
}

ingot_status ingot_run(ingot_model* model, const ingot_tensor* inputs, size_t input_count,
                       const ingot_tensor* outputs, size_t output_count, void* stream) {
  return guarded([&] {
    Engine& engine = *required(model, "model")->engine;
    engine.run(views_of(engine, inputs, input_count), views_of(engine, outputs, output_count), stream);
  });
}

ingot_status ingot_synchronize(ingot_model* model) {
  return guarded([&] { required(model, "model")->engine->synchronize(); });
}

ingot_status ingot_reset(ingot_model* model, void* stream) {
  return guarded([&] { required(model, "model")->engine->reset(stream); });
}

ingot_status ingot_generation_of(const ingot_model* model, ingot_generation* generation) {
  return guarded([&] {
    required(model, "model")->engine->generation_options();  // which refuses a model that has none
    pair_settings(*required(generation, "generation"), model->generation,
                  Overloaded{[](auto& to, const auto& from) { to = from; },
                             [](ingot_tokens& to, const std::vector<int64_t>& from) {
                               to = {from.data(), from.size()};
                             }});
    generation->lacking = model->lacking.empty() ? nullptr : model->lacking.c_str();
  });
}

ingot_status ingot_generate(ingot_model* model, const ingot_prompt* prompt,
                            const ingot_generation* generation, ingot_token_callback callback, void* user,
                            void* stream) {
  return guarded([&] {
    Engine& engine = *required(model, "model")->engine;
    const auto view = [&](const ingot_tensor* tensor) {
      return tensor != nullptr ? std::optional(views_of(engine, tensor, 1)[0]) : std::nullopt;
    };
    const TensorView input =
        views_of(engine, required(required(prompt, "prompt")->input, "prompt->input"), 1)[0];
    required(callback, "callback");
    engine.generate(
        {input, view(prompt->mask), view(prompt->decoder_input), view(prompt->decoder_mask)},
        options_of(*required(generation, "generation")),
        [&](std::span<const int64_t> tokens) { return callback(user, tokens.data(), tokens.size()) != 0; },
        stream);
  });
}

ingot_status ingot_set_weights(ingot_model* model, const char* const* names, const ingot_tensor* tensors,
                               size_t count) {
  return guarded([&] {
    Engine& engine = *required(model, "model")->engine;
    const std::vector<TensorView> views = views_of(engine, tensors, count);
    Weights update;
    for (size_t i = 0; i < count; ++i) {
      const std::string name = required(required(names, "names")[i], "names[i]");
      const TensorView& view = views[i];
      const bool negative = std::ranges::any_of(view.shape, [](int64_t size) { return size < 0; });
      if (view.device != TensorView::kHost || negative ||
          (view.data == nullptr && count_elements(view.shape) != 0)) {
        fail(ErrorKind::Weight, "weight '{}' of shape {} is not a tensor in host memory", name, view.shape);
      }
      if (!update.emplace(name, to_host_tensor(view)).second)
        fail(ErrorKind::Weight, "weight '{}' is given twice", name);
    }
    engine.set_weights(update);
  });
}

ingot_status ingot_set_weights_from_file(ingot_model* model, const char* path) {
  return guarded([&] { required(model, "model")->engine->set_weights_from_files({required(path, "path")}); });
}

}  // extern "C"

}  // namespace ingot::runtime
