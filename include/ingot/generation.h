// Generating tokens with a model from `ingot.transformers.compile`. docs/generation.md has examples.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "ingot/view.h"

namespace ingot {

// They have the names and meanings of transformers' GenerationConfig. Lengths count the decoder's prompt too.
struct GenerationOptions {
  int64_t max_new_tokens = 0;  // 0 leaves it to max_length
  int64_t max_length = 0;      // 0 stops after 20 new tokens
  int64_t min_new_tokens = 0, min_length = 0;
  bool do_sample = false;
  double temperature = 1, top_p = 1, repetition_penalty = 1;
  int64_t top_k = 0;  // 0 for all
  uint64_t seed = 0;
  std::vector<int64_t> eos_token_id, suppress_tokens, begin_suppress_tokens, forced_eos_token_id;
  int64_t pad_token_id = -1, forced_bos_token_id = -1, decoder_start_token_id = -1;  // -1 for none
  // Settings of the model that only transformers' loop has, such as "num_beams". Generating is refused until
  // the caller has cleared this.
  std::vector<std::string> lacking;
};

// Tokens and masks are int64 [batch, length]. A mask is 0 at padding, which a decoder needs on the left.
struct Prompt {
  TensorView input;  // tokens, or what the encoder takes, such as audio features
  std::optional<TensorView> mask;
  // For an encoder-decoder: the decoder's first tokens, by default decoder_start_token_id.
  std::optional<TensorView> decoder_input, decoder_mask;
  bool is_encoded = false;  // `input` is the encoder's result
};

// Gets each step's token for every sequence, or the padding for one that has ended. False stops generating.
using TokenCallback = std::function<bool(std::span<const int64_t> tokens)>;

}  // namespace ingot
