#include "runtime/generator.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "base/format.h"
#include "base/interrupt.h"
#include "base/json.h"
#include "base/lists.h"
#include "runtime/engine.h"
#include "runtime/layout.h"

namespace ingot::runtime {
namespace {

constexpr int64_t kDefaultNewTokens = 20;

// int64 [batch, length] on the host.
struct TokenRows {
  std::vector<int64_t> values;
  int64_t batch = 0, length = 0;

  static TokenRows filled(int64_t batch, int64_t length, int64_t value) {
    return {std::vector(batch * length, value), batch, length};
  }
  std::span<const int64_t> row(int64_t index) const {
    return std::span(values).subspan(index * length, length);
  }
  TensorView columns(int64_t first, int64_t count) {
    return {values.data() + first, DType::I64, {batch, count}, {length, 1}};
  }
};

TokenRows read_rows(const TensorView& tensor, std::string_view name) {
  if (tensor.dtype != DType::I64 || tensor.shape.size() != 2 || std::ranges::min(tensor.shape) < 1 ||
      tensor.device != TensorView::kHost || tensor.data == nullptr) {
    fail(ErrorKind::Input, "{} is {}{}, but must be int64 [batch, length] in host memory, and not empty",
         name, tensor.dtype, tensor.shape);
  }
  TokenRows rows = TokenRows::filled(tensor.shape[0], tensor.shape[1], 0);
  copy_on_host(tensor, rows.columns(0, rows.length));
  return rows;
}

TokenRows read_mask(const std::optional<TensorView>& given, int64_t batch, int64_t length) {
  TokenRows mask = given ? read_rows(*given, "the mask") : TokenRows::filled(batch, length, 1);
  if (mask.batch != batch || mask.length != length)
    fail(ErrorKind::Input, "the mask is {}, but its tokens are [{}, {}]", given->shape, batch, length);
  return mask;
}

}  // namespace

// One call of generate.
class Generator::Loop {
 public:
  Loop(Generator& memory, Engine& engine, const GenerationOptions& options)
      : memory_(memory), engine_(engine), options_(options), stream_(memory.stream_.get()) {}

  void start(const Prompt& prompt) {
    const bool has_encoder = engine_.find_entry("encode").has_value();
    if (!has_encoder && (prompt.decoder_input || prompt.decoder_mask || prompt.is_encoded))
      fail(ErrorKind::Input, "the model has no encoder; pass the decoder's tokens as the input");
    if (prompt.input.shape.size() < 2)
      fail(ErrorKind::Input, "the input is {}, and lacks a batch axis", prompt.input.shape);
    prompt_ = !has_encoder ? read_rows(prompt.input, "the prompt")
              : prompt.decoder_input
                  ? read_rows(*prompt.decoder_input, "the decoder's prompt")
                  : TokenRows::filled(prompt.input.shape[0], 1, options_.decoder_start_token_id);
    TokenRows mask =
        read_mask(has_encoder ? prompt.decoder_mask : prompt.mask, prompt_.batch, prompt_.length);
    check_prompt(mask);
    engine_.reset(stream_);
    std::vector<TensorView> inputs(2);
    if (has_encoder) encode(prompt, inputs);
    const size_t prefill = engine_.entry_named("prefill");
    const int64_t chunk = engine_.plans()[prefill].inputs.at(0).shape.at(1).max();
    write_settings(mask);
    for (int64_t first = 0; first < prompt_.length; first += chunk) {
      check_interrupt();
      const int64_t count = std::min(chunk, prompt_.length - first);
      inputs[0] = prompt_.columns(first, count), inputs[1] = mask.columns(first, count);
      engine_.run(prefill, inputs, std::array{logits()}, stream_);
    }
  }

  // The next step is enqueued before the host waits for a token, so the device never waits for the host.
  HostTensor finish(const TokenCallback& callback) {
    const size_t decode = engine_.entry_named("decode"), chooser = engine_.entry_named(choosing_entry());
    const bool runs_ahead = memory_.device_ && !memory_.device_->traits.is_emulated;
    const auto advance = [&] {
      engine_.run(decode, std::array{memory_.tokens_.as({prompt_.batch, 1})}, std::array{logits()}, stream_);
    };
    has_ended_.assign(prompt_.batch, false);
    for (int64_t step = 0;; ++step) {
      choose(chooser, step);
      const bool is_last = prompt_.length + step + 1 == std::min(end_, memory_.longest_);
      if (runs_ahead && !is_last) advance();
      const std::span<const int64_t> tokens = take_tokens();
      if ((callback && !callback(tokens)) || !contains(has_ended_, false) ||
          prompt_.length + step + 1 == end_)
        break;
      if (is_last) {
        fail(ErrorKind::Input,
             "the answer has not ended after {} tokens with its prompt, the most that the model "
             "was compiled for; set max_new_tokens, or compile it for more tokens",
             memory_.longest_);
      }
      check_interrupt();
      if (!runs_ahead) advance();
    }
    return sequences();
  }

 private:
  TensorView logits() const { return memory_.logits_.as({prompt_.batch, memory_.vocabulary_}); }

  void check_prompt(const TokenRows& mask) {
    const Size& batch = engine_.plans()[engine_.entry_named("decode")].inputs.at(0).shape.at(0);
    if (prompt_.batch < batch.min() || prompt_.batch > batch.max()) {
      fail(ErrorKind::Input, "the batch has {} sequences, but the model was compiled for {} to {}",
           prompt_.batch, batch.min(), batch.max());
    }
    const int64_t room = memory_.longest_ - prompt_.length;
    if (room < std::max<int64_t>(options_.max_new_tokens, 1)) {
      fail(ErrorKind::Input,
           "the prompt has {} tokens{}, but the model was compiled for {} in all; ask for fewer, or compile "
           "it for more tokens",
           prompt_.length,
           options_.max_new_tokens > 0 ? formatted(" and max_new_tokens is {}", options_.max_new_tokens) : "",
           memory_.longest_);
    }
    end_ = options_.max_new_tokens > 0 ? prompt_.length + options_.max_new_tokens
           : options_.max_length > 0   ? options_.max_length
                                       : prompt_.length + kDefaultNewTokens;
    if (end_ <= prompt_.length)
      fail(ErrorKind::Input, "the prompt has {} tokens, and max_length is {}; set max_new_tokens",
           prompt_.length, end_);
    for (int64_t row = 0; row < mask.batch; ++row) {
      if (mask.row(row).back() == 0)
        fail(ErrorKind::Input,
             "sequence {} of the prompt ends with padding; pad a decoder's prompts on the left", row);
    }
  }

  // Adds what prefill takes of the encoder.
  void encode(const Prompt& prompt, std::vector<TensorView>& inputs) {
    const size_t entry = engine_.entry_named("encode");
    const bool takes_mask = engine_.plans()[entry].inputs.size() > 1;
    std::vector<TensorView> source{prompt.input};
    if (takes_mask) {
      source_mask_ = read_mask(prompt.mask, prompt.input.shape[0], prompt.input.shape[1]);
      source.push_back(source_mask_.columns(0, source_mask_.length));
    }
    if (!prompt.is_encoded) {
      const plan::Port& result = engine_.plans()[entry].outputs.at(0);
      const TensorView encoded =
          memory_.encoded_.as(evaluate(result.shape, engine_.check_inputs(entry, source)));
      engine_.run(entry, source, std::array{encoded}, stream_);
      source[0] = encoded;
    }
    inputs.insert(inputs.end(), source.begin(), source.end());
  }

  template <class T>
  void write(const Slab& slab, const std::vector<T>& values) const {
    const auto bytes = static_cast<int64_t>(values.size() * sizeof(T));
    if (!memory_.device_) return static_cast<void>(std::memcpy(slab.view.data, values.data(), bytes));
    memory_.device_->upload(std::bit_cast<gpu::Address>(slab.view.data), values.data(), bytes, stream_);
  }

  bool cuts_by_rank() const { return options_.top_k > 0 && options_.top_k < memory_.vocabulary_; }

  const char* choosing_entry() const {
    if (!options_.do_sample || (!cuts_by_rank() && options_.top_p == 1)) return "choose";
    return cuts_by_rank() && 2 * options_.top_k <= kFewCandidates ? "choose_among_few" : "choose_among_all";
  }

  // In the order that src/compiler/generation.cpp reads them.
  void write_settings(const TokenRows& mask) {
    const int64_t vocabulary = memory_.vocabulary_;
    const std::vector<double> settings{
        options_.repetition_penalty, options_.do_sample ? options_.temperature : 1,
        options_.do_sample ? 1.0 : 0.0, static_cast<double>(cuts_by_rank() ? options_.top_k : vocabulary),
        options_.top_p};
    write(memory_.settings_, transformed(settings, [](double value) { return static_cast<float>(value); }));
    write(memory_.keys_[0], std::vector{options_.seed});
    if (options_.repetition_penalty == 1) return;
    std::vector<uint8_t> seen(prompt_.batch * vocabulary);
    for (int64_t row = 0; row < prompt_.batch; ++row) {
      const auto padding = std::ranges::find_if(mask.row(row), std::identity()) - mask.row(row).begin();
      for (const int64_t token : prompt_.row(row).subspan(padding)) {
        if (token >= 0 && token < vocabulary) seen[row * vocabulary + token] = 1;
      }
    }
    write(memory_.seen_[0], seen);
  }

  // The host knows the step, so the rules that depend on it only change which tokens are marked.
  void mark_tokens(int64_t step) {
    const int64_t length = prompt_.length + step;
    const bool forces_first = options_.forced_bos_token_id >= 0 && prompt_.length == 1;
    const std::array rules{
        options_.min_new_tokens > 0 ? step < options_.min_new_tokens : length < options_.min_length,
        forces_first && step == 0, !options_.forced_eos_token_id.empty() && length == end_ - 1,
        step == (forces_first ? 1 : 0)};
    if (step > 0 && rules == rules_) return;
    const auto [is_too_short, starts, ends, begins] = rules_ = rules;
    std::vector marks(memory_.vocabulary_, starts || ends ? Mark::Suppressed : Mark::Allowed);
    const auto mark = [&](bool applies, const std::vector<int64_t>& tokens, Mark as) {
      for (const int64_t token : tokens) {
        if (applies && token >= 0 && token < memory_.vocabulary_) marks[token] = as;
      }
    };
    mark(is_too_short, options_.eos_token_id, Mark::Suppressed);
    mark(starts && !ends, {options_.forced_bos_token_id}, Mark::Forced);
    mark(ends, options_.forced_eos_token_id, Mark::Forced);
    mark(true, options_.suppress_tokens, Mark::Suppressed);
    mark(begins, options_.begin_suppress_tokens, Mark::Suppressed);
    if (marks != marks_) write(memory_.marks_, marks_ = std::move(marks));
  }

  void choose(size_t entry, int64_t step) {
    mark_tokens(step);
    const int64_t batch = prompt_.batch, now = step % 2;
    const auto seen = [&](int64_t which) { return memory_.seen_.at(which).as({batch, memory_.vocabulary_}); };
    engine_.run(entry,
                std::array{logits(), memory_.marks_.view, memory_.settings_.view, seen(now),
                           memory_.keys_.at(now).view},
                std::array{memory_.tokens_.as({batch, 1}), memory_.reported_.as({batch, 1}), seen(1 - now),
                           memory_.keys_.at(1 - now).view},
                stream_);
    if (memory_.device_) memory_.device_->record(memory_.event_, stream_);
  }

  // A sequence that has ended goes on in the device's batch, and what it makes is dropped here.
  std::span<const int64_t> take_tokens() {
    if (memory_.device_) memory_.device_->wait_on_host(memory_.event_);
    for (int64_t row = 0; row < prompt_.batch; ++row) {
      const int64_t token = memory_.chosen_[row];
      if (has_ended_[row]) {
        answers_.push_back(options_.pad_token_id >= 0 ? options_.pad_token_id
                                                      : options_.eos_token_id.front());
        continue;
      }
      if (token < 0) {
        engine_.synchronize();  // which raises the cause, if a kernel knows it
        fail(ErrorKind::Input,
             "the logits of sequence {} are NaN after {} new tokens; if the model is in fp16, use bf16", row,
             std::ssize(answers_) / prompt_.batch);
      }
      answers_.push_back(token);
      has_ended_[row] = contains(options_.eos_token_id, token);
    }
    engine_.raise_faults();
    return std::span(answers_).last(prompt_.batch);
  }

  HostTensor sequences() const {
    const int64_t steps = std::ssize(answers_) / prompt_.batch;
    HostTensor result = HostTensor::allocate(DType::I64, {prompt_.batch, prompt_.length + steps});
    auto* next = static_cast<int64_t*>(result.data.get());
    for (int64_t row = 0; row < prompt_.batch; ++row) {
      next = std::ranges::copy(prompt_.row(row), next).out;
      for (int64_t step = 0; step < steps; ++step) *next++ = answers_[step * prompt_.batch + row];
    }
    return result;
  }

  Generator& memory_;
  Engine& engine_;
  const GenerationOptions& options_;
  gpu::Stream stream_;
  TokenRows prompt_, source_mask_;
  int64_t end_ = 0;  // the length that was asked for
  std::array<bool, 4> rules_{};
  std::vector<Mark> marks_;
  std::vector<int64_t> answers_;  // as [steps, batch]
  std::vector<bool> has_ended_;
};

Generator::Slab Generator::allocate(DType dtype, const Shape& shape) {
  const std::vector<int64_t> largest = transformed(shape, [](const Size& size) { return size.max(); });
  const int64_t bytes = bytes_for(dtype, count_elements(largest));
  if (!device_) {
    const HostTensor tensor = HostTensor::allocate(dtype, largest);
    std::memset(tensor.data.get(), 0, bytes);
    return {view_of(tensor), tensor.data};
  }
  const gpu::Memory memory = device_->allocate(bytes);
  device_->fill(memory.address, 0, bytes, stream_.get());
  return {{std::bit_cast<void*>(memory.address), dtype, largest, {}, device_->description.ordinal},
          memory.owner};
}

Generator::Generator(const Engine& engine) : device_(engine.placement().device) {
  if (device_) stream_ = device_->create_stream(), event_ = device_->create_event();
  const plan::Plan& choice = engine.plans()[engine.entry_named("choose")];
  const auto like = [&](const plan::Port& port) { return allocate(port.dtype, port.shape); };
  const Shape& logits = choice.inputs.at(0).shape;
  vocabulary_ = logits.at(1).max();
  longest_ = Json::parse(engine.plans()[0].metadata.at("generation")).at("tokens");
  // Sized by what the loop itself writes and reads. The entries check their ports against that.
  logits_ = allocate(DType::F32, logits), tokens_ = allocate(DType::I64, {logits[0]});
  marks_ = allocate(DType::U8, {vocabulary_}), settings_ = allocate(DType::F32, {5});
  for (Slab& seen : seen_) seen = allocate(DType::Bool, logits);
  for (Slab& key : keys_) key = allocate(DType::I64, {1});
  if (const auto encoder = engine.find_entry("encode"))
    encoded_ = like(engine.plans()[*encoder].outputs.at(0));
  if (device_) {
    const gpu::Memory mapped = device_->allocate_mapped(bytes_for(DType::I64, logits[0].max()));
    reported_ = {{std::bit_cast<void*>(mapped.address), DType::I64, {}, {}, device_->description.ordinal},
                 mapped.owner};
    chosen_ = static_cast<const int64_t*>(mapped.host);
  } else {
    reported_ = allocate(DType::I64, {logits[0]});
    chosen_ = static_cast<const int64_t*>(reported_.view.data);
  }
}

HostTensor Generator::generate(Engine& engine, const Prompt& prompt, const GenerationOptions& options,
                               const TokenCallback& callback, gpu::Stream stream) {
  check_generation_options(options, vocabulary_);
  if (device_ && prompt.input.device != TensorView::kHost) {
    device_->record(event_, stream);
    device_->wait_on_stream(event_, stream_.get());
  }
  Loop loop(*this, engine, options);
  loop.start(prompt);
  return loop.finish(callback);
}

}  // namespace ingot::runtime
